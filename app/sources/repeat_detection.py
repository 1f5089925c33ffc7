"""Detection of repeated frames, from a frozen camera or a frame rate that was padded.

After lossy encoding, a repeat differs slightly from its original, and sometimes by as much as
consecutive frames of a motionless person in low-bitrate footage. Two thresholds separate them.
A frame is a repeat if its difference is small, and several recent frames were near-identical to
their predecessors. Real footage of a person does not meet the second condition.
"""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import cv2

from gazecaps.app.geometry import Image
from gazecaps.app.geometry.pixels import Pixels, YuvPlanes
from gazecaps.app.sources.frame import Frame

# Differences are absolute, in 8-bit levels, between consecutive frames.
_REPEAT_MAX_DIFFERENCE = 8
_NEAR_IDENTICAL_MAX_DIFFERENCE = 2
"""On a constant input, encoders can oscillate indefinitely by this much."""
_SPARSE_MAX_DIFFERENCE = 3
_SPARSE_MEAN_DIFFERENCE = 0.005
"""A frame within both sparse limits is also near-identical. Sensor noise gives a higher mean."""
_HISTORY_FRAMES = 30
_MIN_NEAR_IDENTICAL_FRAMES = 3
"""Repeats are flagged while the history has this many near-identical frames."""
_MAX_NEAR_IDENTICAL_AGE = 10
"""Flagging also stops this many frames after the last near-identical one."""
_COARSE_ROW_STEP = 8
_MIN_REPEATS_BEFORE_TRANSITION = 2
_MAX_PENDING_FRAMES = 6


class _PendingFrame(NamedTuple):
    frame: Frame
    difference: float


class RepeatDetector:
    """Compares each frame with the previous one, which it references without copying."""

    def __init__(self) -> None:
        self._previous: Image | None = None
        self._was_near_identical: deque[bool] = deque(maxlen=_HISTORY_FRAMES)
        self.difference = math.inf
        """The largest difference of the last frame. A large one is estimated from some rows."""

    def is_repeat(self, pixels: Pixels) -> bool:
        """Store `pixels`, and return whether they repeat the previous frame."""
        image = pixels.yuv[0] if isinstance(pixels, YuvPlanes) else pixels
        previous = self._previous
        self._previous = image
        if previous is None or previous.shape != image.shape:
            self._was_near_identical.clear()
            self.difference = math.inf
            return False
        self.difference = _compute_max_difference(image, previous)
        self._was_near_identical.append(_is_near_identical(image, previous, self.difference))
        return (
            self.difference <= _REPEAT_MAX_DIFFERENCE
            and sum(self._was_near_identical) >= _MIN_NEAR_IDENTICAL_FRAMES
            and any(islice(reversed(self._was_near_identical), _MAX_NEAR_IDENTICAL_AGE))
        )


def mark_repeated_frames(frames: Iterable[Frame]) -> Iterator[Frame]:
    """Yield `frames` in order, with `repeated` set on the repeats.

    Two kinds of frames in a file are buffered until later frames classify them: those with a small
    difference, which may start a run of repeats, and those just after a run, because bidirectional
    prediction spreads one new image over several frames. Live frames are never buffered. If
    `frames` raises, the buffer is yielded first.
    """
    detector = RepeatDetector()
    pending: list[_PendingFrame] = []
    run_length = 0  # Of the repeats that precede `pending`.
    try:
        for frame in frames:
            if detector.is_repeat(frame.pixels):
                run_length = 1 if pending else run_length + 1
                yield from _mark_frames_before_repeat(pending)
                pending.clear()
                yield replace(frame, repeated=True)
                continue
            pending.append(_PendingFrame(frame, detector.difference))
            is_undecided = (
                run_length >= _MIN_REPEATS_BEFORE_TRANSITION
                or detector.difference <= _REPEAT_MAX_DIFFERENCE
            )
            if frame.live or not is_undecided or len(pending) > _MAX_PENDING_FRAMES:
                yield from (item.frame for item in pending)
                pending.clear()
                run_length = 0
    except Exception:
        yield from (item.frame for item in pending)
        raise
    yield from (item.frame for item in pending)


def _mark_frames_before_repeat(pending: list[_PendingFrame]) -> Iterator[Frame]:
    """Mark `pending` as repeats, except the frame with the largest difference, if that is large."""
    largest = max(pending, key=lambda item: item.difference, default=None)
    for item in pending:
        is_new = item is largest and item.difference > _REPEAT_MAX_DIFFERENCE
        yield item.frame if is_new else replace(item.frame, repeated=True)


def _is_near_identical(image: Image, previous: Image, max_difference: float) -> bool:
    if max_difference <= _NEAR_IDENTICAL_MAX_DIFFERENCE:
        return True
    if max_difference > _SPARSE_MAX_DIFFERENCE:
        return False
    return cv2.norm(image, previous, cv2.NORM_L1) / image.size <= _SPARSE_MEAN_DIFFERENCE


def _compute_max_difference(image: Image, previous: Image) -> float:
    """Return the maximum difference of `image` from `previous`, testing a row subset first."""
    rows = slice(None, None, _COARSE_ROW_STEP)
    coarse_difference = cv2.norm(image[rows], previous[rows], cv2.NORM_INF)
    if coarse_difference > _REPEAT_MAX_DIFFERENCE:
        return coarse_difference
    return cv2.norm(image, previous, cv2.NORM_INF)
