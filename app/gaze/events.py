"""Online detection of fixations and blinks."""

import math
from collections import deque
from itertools import count
from typing import NamedTuple

from gazecaps.app.geometry import Floats, compute_pitch_and_yaw
from gazecaps.app.results import Event

MAX_DISPERSION_DEG = 3.0
MIN_FIXATION_S = 0.1
MAX_GAP_S = 0.25
"""The longest interval without a gaze sample that does not end an event, at 8 FPS or more."""
MAX_FRAME_INTERVAL_S = 1.0
"""A longer interval between frames is an interruption, and not a low frame rate."""
_INTERVAL_HISTORY_LENGTH = 15
_MAX_BLINK_S = 0.5
_DEFAULT_FRAME_INTERVAL_S = 1 / 30
_MAX_WINDOW_SAMPLES = 256


class FrameGapEstimator:
    """Adapts the longest tolerated gap between samples to the current frame rate.

    >>> estimator = FrameGapEstimator()
    >>> [estimator.update(time_s) for time_s in (0.0, 0.5, 1.0)]
    [0.25, 1.0, 1.0]
    """

    def __init__(self) -> None:
        self._intervals_s: deque[float] = deque(maxlen=_INTERVAL_HISTORY_LENGTH)
        self._previous_time_s = -math.inf

    def update(self, time_s: float) -> float:
        """Add a frame time. Return twice the median frame interval, or `MAX_GAP_S` if greater."""
        interval_s = time_s - self._previous_time_s
        self._previous_time_s = time_s
        if 0 < interval_s <= MAX_FRAME_INTERVAL_S + 1e-3:
            self._intervals_s.append(interval_s)
        if not self._intervals_s:
            return MAX_GAP_S
        median_interval_s = sorted(self._intervals_s)[(len(self._intervals_s) - 1) // 2]
        return max(MAX_GAP_S, 2 * median_interval_s)


class _GazeSample(NamedTuple):
    time_s: float
    pitch_deg: float
    yaw_deg: float


class FixationDetector:
    """Dispersion-threshold identification (I-DT; Salvucci and Goldberg 2000).

    Samples form a fixation while their pitch range plus their yaw range is less than
    `MAX_DISPERSION_DEG`.
    """

    def __init__(self) -> None:
        self._window: deque[_GazeSample] = deque(maxlen=_MAX_WINDOW_SAMPLES)
        self._reset_bounds()
        self.start_s: float | None = None
        """The start time of the current fixation, or None if there is none."""

    def add_sample(self, time_s: float, pitch_deg: float, yaw_deg: float) -> None:
        """Extend, end or start a fixation with one gaze sample, and update `start_s`."""
        if self.start_s is not None:
            self._extend_bounds(pitch_deg, yaw_deg)
            if self._get_dispersion_deg() < MAX_DISPERSION_DEG:
                return
            self.end_fixation()
        self._window.append(_GazeSample(time_s, pitch_deg, yaw_deg))
        while self._compute_window_dispersion_deg() >= MAX_DISPERSION_DEG:
            self._window.popleft()
        window_start_s = self._window[0].time_s
        if time_s - window_start_s >= MIN_FIXATION_S - 1e-6:
            self.start_s = window_start_s

    def end_fixation(self) -> None:
        """End the current fixation and discard the buffered samples."""
        self.start_s = None
        self._window.clear()

    def _compute_window_dispersion_deg(self) -> float:
        self._reset_bounds()
        for sample in self._window:
            self._extend_bounds(sample.pitch_deg, sample.yaw_deg)
        return self._get_dispersion_deg()

    def _reset_bounds(self) -> None:
        self._min_pitch_deg = self._min_yaw_deg = math.inf
        self._max_pitch_deg = self._max_yaw_deg = -math.inf

    def _extend_bounds(self, pitch_deg: float, yaw_deg: float) -> None:
        self._min_pitch_deg = min(self._min_pitch_deg, pitch_deg)
        self._max_pitch_deg = max(self._max_pitch_deg, pitch_deg)
        self._min_yaw_deg = min(self._min_yaw_deg, yaw_deg)
        self._max_yaw_deg = max(self._max_yaw_deg, yaw_deg)

    def _get_dispersion_deg(self) -> float:
        return self._max_pitch_deg - self._min_pitch_deg + self._max_yaw_deg - self._min_yaw_deg


class EventIdCounters:
    """Event id sequences shared by the faces of one source. Closures use the blink sequence."""

    def __init__(self) -> None:
        self.fixation_ids = count()
        self.blink_ids = count()


class EyeEventDetector:
    """Detects the fixations, blinks and closures of one face."""

    def __init__(self, id_counters: EventIdCounters) -> None:
        self._id_counters = id_counters
        self._fixation_detector = FixationDetector()
        self._gap_estimator = FrameGapEstimator()
        self._last_frame_s = -math.inf
        self._last_gaze_s = -math.inf
        self._last_blink: Event | None = None
        self._last_fixation: Event | None = None

    def __call__(self, smooth_cam: Floats | None, blink: bool, time_s: float) -> Event | None:
        """Return the event in progress at `time_s`, with its duration so far, or None.

        `smooth_cam` is the smoothed gaze direction, or None if the frame has no gaze.
        """
        interval_s = time_s - self._last_frame_s
        self._last_frame_s = time_s
        max_gap_s = self._gap_estimator.update(time_s)
        if blink or time_s - self._last_gaze_s > max_gap_s:
            self._fixation_detector.end_fixation()
        if blink:
            self._last_blink = self._update_blink(time_s, interval_s, interval_s <= max_gap_s)
            return self._last_blink
        self._last_blink = None
        if smooth_cam is None:
            return None
        return self._update_fixation(smooth_cam, time_s)

    def _update_fixation(self, smooth_cam: Floats, time_s: float) -> Event | None:
        self._last_gaze_s = time_s
        pitch_rad, yaw_rad = compute_pitch_and_yaw(*smooth_cam.tolist())
        self._fixation_detector.add_sample(time_s, math.degrees(pitch_rad), math.degrees(yaw_rad))
        start_s = self._fixation_detector.start_s
        if start_s is None:
            return None
        if self._last_fixation and self._last_fixation.start_s == start_s:
            fixation_id = self._last_fixation.id
        else:
            fixation_id = next(self._id_counters.fixation_ids)
        self._last_fixation = Event("fixation", fixation_id, start_s, time_s)
        return self._last_fixation

    def _update_blink(self, time_s: float, interval_s: float, is_contiguous: bool) -> Event:
        """Extend the current blink, or start one that lasts for one frame interval."""
        previous = self._last_blink
        if previous and is_contiguous:
            is_closure = time_s - previous.start_s > _MAX_BLINK_S
            return Event(
                "closure" if is_closure else "blink", previous.id, previous.start_s, time_s
            )
        duration_s = interval_s if is_contiguous and interval_s > 0 else _DEFAULT_FRAME_INTERVAL_S
        return Event("blink", next(self._id_counters.blink_ids), time_s, time_s + duration_s)
