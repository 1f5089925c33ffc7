"""Detects that the two eyes point in different directions, as in strabismus.

The measure is the disparity: the offset of the iris from the midpoint of its eye's corners in the
eye on the image's left, minus that in the other eye. It varies between people by about as much as
a moderate deviation, so it is compared with the face's own baseline.
"""

import math

from gazecaps.app.gaze.estimator import EyeState
from gazecaps.app.results import Gaze

_DEG_PER_MM = math.degrees(1 / 12)
"""The rotation of an eyeball of radius 12 mm that moves its iris by 1 mm."""
_TYPICAL_DISPARITY_MM = (-2.2, 0.0)
_MAX_BASELINE_OFFSET_MM = (2.8, 1.0)
"""The baseline's range around the typical disparity. A constant deviation beyond it counts."""
# The difference between the two thresholds is hysteresis.
_ONSET_DEVIATION_DEG = 9.5
_RECOVERY_DEVIATION_DEG = 5.5
_MIN_ONSET_DURATION_S = 0.25
_BASELINE_TIME_CONSTANT_S = 60.0
# Beyond these limits, errors in the measured eye corners resemble a deviation.
_MAX_EXPECTED_ERROR_DEG = 6.0
_MAX_HEAD_ANGLE_DEG = 20.0


class EyeAlignmentMonitor:
    """Raises the expected error of one face's gaze while its eyes are misaligned."""

    def __init__(self) -> None:
        self._baseline_mm = list(_TYPICAL_DISPARITY_MM)
        self._baseline_weight = 0.0
        self._previous_time_s = -math.inf
        self._last_aligned_s = -math.inf
        self._misalignment_deg = 0.0

    def adjust_gaze(self, state: EyeState, time_s: float) -> Gaze | None:
        """Return `state.gaze`, with a larger `expected_error_deg` if the eyes are misaligned.

        Call it for each frame, except during blinks. The direction is never changed.
        """
        gaze = state.gaze
        if gaze is None or state.iris_disparity_mm is None:
            return gaze
        head_angle_deg = math.degrees(math.hypot(*state.view.head_rad.tolist()))
        is_reliable = (
            gaze.expected_error_deg <= _MAX_EXPECTED_ERROR_DEG
            and head_angle_deg <= _MAX_HEAD_ANGLE_DEG
        )
        if is_reliable or self._misalignment_deg:
            self._update_misalignment(state.iris_disparity_mm, time_s)
        else:
            self._last_aligned_s = time_s
        if not self._misalignment_deg:
            return gaze
        # The network averages the two eyes, so its error is half of the angle between them.
        expected_error_deg = math.hypot(gaze.expected_error_deg, self._misalignment_deg / 2)
        return Gaze(gaze.direction_cam, expected_error_deg)

    def _update_misalignment(self, disparity_mm: tuple[float, float], time_s: float) -> None:
        elapsed_s = time_s - self._previous_time_s
        self._previous_time_s = time_s
        if not self._baseline_weight:
            self._add_to_baseline(disparity_mm, elapsed_s)
        deviation_deg = self._measure_deviation_deg(disparity_mm)
        threshold_deg = _RECOVERY_DEVIATION_DEG if self._misalignment_deg else _ONSET_DEVIATION_DEG
        if deviation_deg < threshold_deg:
            self._misalignment_deg = 0.0
            self._last_aligned_s = time_s
            self._add_to_baseline(disparity_mm, elapsed_s)
        elif time_s - self._last_aligned_s >= _MIN_ONSET_DURATION_S:
            self._misalignment_deg = deviation_deg
            # A lasting change, as of the lighting, slowly becomes the baseline.
            weight = 1 - math.exp(-elapsed_s / _BASELINE_TIME_CONSTANT_S)
            self._move_baseline(disparity_mm, weight)

    def _measure_deviation_deg(self, disparity_mm: tuple[float, float]) -> float:
        """Return the angle between `disparity_mm` and the baseline.

        A disparity that is more typical than the baseline is a realignment, and gives 0.
        """
        baseline_offset_mm = math.dist(self._baseline_mm, _TYPICAL_DISPARITY_MM)
        if math.dist(disparity_mm, _TYPICAL_DISPARITY_MM) <= baseline_offset_mm:
            return 0.0
        return _DEG_PER_MM * math.dist(disparity_mm, self._baseline_mm)

    def _add_to_baseline(self, disparity_mm: tuple[float, float], elapsed_s: float) -> None:
        """Update the exponentially weighted mean of the aligned samples."""
        decay = math.exp(-elapsed_s / _BASELINE_TIME_CONSTANT_S)
        self._baseline_weight = self._baseline_weight * decay + 1
        self._move_baseline(disparity_mm, 1 / self._baseline_weight)

    def _move_baseline(self, disparity_mm: tuple[float, float], weight: float) -> None:
        for axis, typical_mm in enumerate(_TYPICAL_DISPARITY_MM):
            value_mm = (1 - weight) * self._baseline_mm[axis] + weight * disparity_mm[axis]
            limit_mm = _MAX_BASELINE_OFFSET_MM[axis]
            self._baseline_mm[axis] = min(
                max(value_mm, typical_mm - limit_mm), typical_mm + limit_mm
            )
