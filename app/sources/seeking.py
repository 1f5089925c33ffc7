"""Frame-accurate seeking in a video."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import suppress
from time import perf_counter
from typing import Any

import av
from av.container import InputContainer

PacketCallback = Callable[[Any], None]

_FIRST_PREVIEW_DELAY_S = 0.1
_PREVIEW_INTERVAL_S = 0.25
_FULL_DECODE_WINDOW_S = 0.5
"""Non-reference frames further than this before the target are not decoded."""
_TIMESTAMP_TOLERANCE_S = 1e-6
_BEYOND_ANY_END_S = 3e7


def decode_from_timestamp(
    container: InputContainer,
    stream: av.VideoStream,
    decode_frames: Callable[[PacketCallback], Iterator[av.VideoFrame]],
    target_s: float,
    first_timestamp_s: float,
) -> Iterator[tuple[av.VideoFrame, bool]]:
    """Yield `(frame, is_preview)` for the frame displayed at `target_s`, and all later frames.

    Decoding starts at the preceding keyframe. If that is slow, some frames before the target are
    yielded as previews. `decode_frames` decodes from the container's current position, and passes
    each packet to its callback first.
    """
    tick_s = float(stream.time_base or 1)
    codec = stream.codec_context

    def set_frame_skipping(packet: Any) -> None:
        is_early = packet.pts is not None and packet.pts * tick_s < target_s - _FULL_DECODE_WINDOW_S
        codec.skip_frame = "NONREF" if is_early else "DEFAULT"

    def is_after_target(frame: av.VideoFrame) -> bool:
        return (frame.time or 0) > target_s + _TIMESTAMP_TOLERANCE_S

    next_preview_s = perf_counter() + _FIRST_PREVIEW_DELAY_S
    # Without an index, a seek can overshoot the keyframe. Retry with exponential back-off.
    for attempt in itertools.count():
        seek_s = target_s - (2**attempt - 1)
        container.seek(round(seek_s / tick_s), stream=stream)
        frames = decode_frames(set_frame_skipping)
        current = next(frames, None)
        if (current and not is_after_target(current)) or seek_s < first_timestamp_s - 1:
            break
    if current is None:
        return
    for frame in frames:
        if is_after_target(frame):
            frames = itertools.chain([frame], frames)
            break
        current = frame
        if perf_counter() > next_preview_s:
            yield current, True
            next_preview_s = perf_counter() + _PREVIEW_INTERVAL_S
    for frame in itertools.chain([current], frames):
        yield frame, False


def find_last_timestamp_s(container: InputContainer, stream: av.VideoStream) -> float:
    """Return the last packet's timestamp, for a file with no declared duration.

    This moves the read position of `container`.
    """
    tick_s = float(stream.time_base or 1)
    last_pts = 0
    with suppress(av.FFmpegError):
        container.seek(round(_BEYOND_ANY_END_S / tick_s), stream=stream)
        for packet in container.demux(stream):
            last_pts = max(last_pts, packet.pts or 0)
    return last_pts * tick_s
