"""Dwell detection: the mean gaze point, its duration, and its fine adjustment by head rotation."""

import math
from collections import deque
from dataclasses import dataclass

import numpy as np

from gazecaps.app.geometry import Floats

MAX_FRAME_INTERVAL_S = 0.1
"""The most time that one frame can add to a dwell."""

# The dwell radius is a multiple of the measured scatter, clamped to this range.
_MIN_RADIUS_DEG = 1.3
_MAX_RADIUS_DEG = 3.0
_RADIUS_PER_SCATTER = 3.0
_INITIAL_SCATTER_DEG = 0.4
_SCATTER_UPDATE_WEIGHT = 0.02

_OUTLIER_COUNT_LIMIT = 3
_MEAN_WINDOW_S = 0.7
_MAX_SAMPLE_GAP_S = 0.35

# The head lags behind a large saccade, so its rotation is ignored at the start of a dwell.
_HEAD_START_DELAY_S = 0.35
_HEAD_GAIN = 0.6
_HEAD_DEAD_ZONE_DEG = 0.5
_HEAD_TIME_CONSTANT_S = 0.1
_HEAD_MOVING_DEG_PER_S = 1.5


@dataclass(frozen=True, slots=True, eq=False)
class GazeSample:
    """The gaze point and head rotation in one frame."""

    time_s: float
    point_px: Floats
    head_deg: Floats
    """Head rotation towards the screen's right edge and bottom edge."""
    px_per_deg: float
    """Screen pixels per degree of visual angle, at the user's distance."""


class DwellDetector:
    """Measures how long the gaze stays within a radius of its mean.

    A blink or up to two consecutive outliers do not end a dwell, and add no time to it.

    Attributes:
        gaze_px: Mean gaze point of the last `_MEAN_WINDOW_S` seconds of the dwell.
        head_offset_px: Adjustment of the point by head rotation since the dwell began.
        duration_s: Dwell time, excluding the time in which the head was adjusting the point.
    """

    def __init__(self) -> None:
        self.gaze_px: Floats = np.zeros(2)
        self.head_offset_px: Floats = np.zeros(2)
        self.duration_s = 0.0
        self._samples: deque[GazeSample] = deque()
        self._outliers: list[GazeSample] = []
        self._elapsed_s = 0.0
        self._scatter_deg = _INITIAL_SCATTER_DEG
        self._smoothed_head_deg: Floats = np.zeros(2)
        self._neutral_head_deg: Floats = np.zeros(2)

    @property
    def point_px(self) -> Floats:
        """The mean gaze point plus the head offset."""
        return self.gaze_px + self.head_offset_px

    def reset(self) -> None:
        """End the current dwell, so that the next sample starts a new one."""
        self._samples.clear()
        self.duration_s = 0.0

    def add_sample(self, sample: GazeSample) -> None:
        """Extend the dwell with `sample`, or start a new one after a gap or a saccade."""
        if not self._is_continuation(sample):
            self._start_dwell(sample)
            return
        distance_deg = math.dist(sample.point_px, self.gaze_px) / sample.px_per_deg
        if distance_deg > self._compute_radius_deg():
            self._outliers.append(sample)
            if len(self._outliers) >= _OUTLIER_COUNT_LIMIT:
                self._start_dwell(sample)
            return

        previous = self._outliers[-1] if self._outliers else self._samples[-1]
        interval_s = sample.time_s - previous.time_s
        self._outliers = []
        self._elapsed_s += interval_s
        self._scatter_deg += _SCATTER_UPDATE_WEIGHT * (distance_deg - self._scatter_deg)
        self._update_mean(sample)
        head_moving = self._update_head_offset(sample, interval_s)
        if not head_moving:
            self.duration_s += min(interval_s, MAX_FRAME_INTERVAL_S)

    def _is_continuation(self, sample: GazeSample) -> bool:
        if not self._samples:
            return False
        return 0 < sample.time_s - self._samples[-1].time_s <= _MAX_SAMPLE_GAP_S

    def _compute_radius_deg(self) -> float:
        radius_deg = _RADIUS_PER_SCATTER * self._scatter_deg
        return min(max(radius_deg, _MIN_RADIUS_DEG), _MAX_RADIUS_DEG)

    def _start_dwell(self, sample: GazeSample) -> None:
        self.gaze_px = sample.point_px
        self.head_offset_px = np.zeros(2)
        self.duration_s = 0.0
        self._samples = deque([sample])
        self._outliers = []
        self._elapsed_s = 0.0
        self._smoothed_head_deg = sample.head_deg
        self._neutral_head_deg = sample.head_deg

    def _update_mean(self, sample: GazeSample) -> None:
        self._samples.append(sample)
        while sample.time_s - self._samples[0].time_s > _MEAN_WINDOW_S:
            self._samples.popleft()
        self.gaze_px = np.mean([recent.point_px for recent in self._samples], axis=0)

    def _update_head_offset(self, sample: GazeSample, interval_s: float) -> bool:
        """Update `head_offset_px`. Return True if the head is still moving the point."""
        weight = 1 - math.exp(-interval_s / _HEAD_TIME_CONSTANT_S)
        head_change_deg = weight * (sample.head_deg - self._smoothed_head_deg)
        self._smoothed_head_deg = self._smoothed_head_deg + head_change_deg
        if self._elapsed_s < _HEAD_START_DELAY_S:
            self._neutral_head_deg = self._smoothed_head_deg

        rotation_deg = self._smoothed_head_deg - self._neutral_head_deg
        magnitude_deg = math.hypot(*rotation_deg) + 1e-9
        fraction_beyond_dead_zone = max(1 - _HEAD_DEAD_ZONE_DEG / magnitude_deg, 0)
        offset_px = _HEAD_GAIN * fraction_beyond_dead_zone * rotation_deg * sample.px_per_deg
        moved_deg = math.dist(offset_px, self.head_offset_px) / sample.px_per_deg / _HEAD_GAIN
        self.head_offset_px = offset_px
        return moved_deg > _HEAD_MOVING_DEG_PER_S * interval_s
