"""Estimates the constant time offset between a log and its video from the gaze at targets."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gazecaps.app.calibration.targets import TargetTrajectory
from gazecaps.app.errors import CalibrationError
from gazecaps.app.geometry import Floats
from gazecaps.app.results import Face

MAX_LAG_S = 3.0
REACTION_TIME_S = 0.2
LOG_TIME_ADVICE = "start_s and end_s must be seconds from the video's first frame."
_CANDIDATE_LAGS_S = np.linspace(-MAX_LAG_S, MAX_LAG_S, 241)
_IS_REACTION_TIME = (_CANDIDATE_LAGS_S >= -0.05) & (_CANDIDATE_LAGS_S <= 0.4)
"""Marks the candidate lags that the reaction time of the eyes can explain."""
_MIN_FRAME_COUNT = 20
_MIN_CORRELATION = 0.6
_MAX_RESIDUAL = 1 - _MIN_CORRELATION**2
_MAX_RESIDUAL_RATIO_FOR_SHIFT = 0.8
"""The log is shifted only if that reduces the residual to this fraction or less."""
_TIE_RESIDUAL_RATIO = 1.001


@dataclass(frozen=True, slots=True)
class LagEstimate:
    lag_s: float | None = None
    """The delay from a logged target to the gaze, including reaction time. None if unknown."""
    shift_s: float = 0.0
    """The offset to add to the log's times. Zero if reaction time explains `lag_s`."""


class _TargetTimeline:
    """The position of the displayed target as a function of log time."""

    def __init__(self, trajectories: Sequence[TargetTrajectory]) -> None:
        ordered = sorted(trajectories, key=lambda trajectory: trajectory.time_s[0])
        self._starts_s = np.array([trajectory.time_s[0] for trajectory in ordered])
        self._ends_s = np.array([trajectory.time_s[-1] for trajectory in ordered])
        times_s = np.concatenate([trajectory.time_s for trajectory in ordered])
        self._times_s = np.maximum.accumulate(times_s)
        self._points_px = np.vstack([trajectory.point_px for trajectory in ordered])

    def find_displayed(self, times_s: Floats, margin_s: float = 0.0) -> NDArray[np.bool_]:
        """Return a mask of the `times_s` that are within `margin_s` of a displayed target."""
        latest = np.searchsorted(self._starts_s - margin_s, times_s, "right") - 1
        return (latest >= 0) & (times_s < self._ends_s[latest] + margin_s)

    def interpolate_points_px(self, times_s: Floats) -> Floats:
        return np.transpose([np.interp(times_s, self._times_s, axis) for axis in self._points_px.T])


def intersect_camera_plane(face: Face) -> tuple[float, float]:
    """Return where the uncorrected gaze intersects the camera plane, or NaNs without a gaze.

    The unit is mm, with x to the viewer's right and y down, as on a screen.
    """
    if face.gaze is None:
        return math.nan, math.nan
    ray = face.gaze.direction_cam if face.uncorrected_cam is None else face.uncorrected_cam
    ray_x, ray_y, ray_z = ray.tolist()
    origin_x, origin_y, origin_z = face.origin_cam_mm.tolist()
    ray_length_mm = origin_z / max(-ray_z, 0.2)
    return -(origin_x + ray_x * ray_length_mm), origin_y + ray_y * ray_length_mm


def estimate_lag(
    trajectories: Sequence[TargetTrajectory], time_s: Floats, gaze_mm: Floats
) -> LagEstimate:
    """Find the lag that maximises the correlation between the targets and the gaze.

    `gaze_mm` has the result of `intersect_camera_plane` for each frame time in `time_s`.
    Raises `CalibrationError` if the best lag is at the limit of the search range.
    """
    residuals = _compute_residuals(trajectories, time_s, gaze_mm)
    if residuals.min() > _MAX_RESIDUAL:
        return LagEstimate()
    if residuals.min() > _MAX_RESIDUAL_RATIO_FOR_SHIFT * residuals[_IS_REACTION_TIME].min():
        residuals[~_IS_REACTION_TIME] = 1
    tied_indices = np.flatnonzero(residuals <= _TIE_RESIDUAL_RATIO * residuals.min())
    if tied_indices[0] == 0 or tied_indices[-1] == len(residuals) - 1:
        raise CalibrationError(
            f"The log and the video are offset by {MAX_LAG_S:g} s or more, which is the limit of "
            f"the lag search. {LOG_TIME_ADVICE}"
        )
    best_index = tied_indices[len(tied_indices) // 2]
    lag_s = round(float(_CANDIDATE_LAGS_S[best_index]), 3)
    if _IS_REACTION_TIME[best_index]:
        return LagEstimate(lag_s)
    return LagEstimate(lag_s, round(lag_s - REACTION_TIME_S, 3))


def is_following_targets(
    trajectories: Sequence[TargetTrajectory], time_s: Floats, gaze_mm: Floats
) -> bool:
    """Return whether the gaze correlates with the targets at any lag. See `estimate_lag`."""
    return bool(_compute_residuals(trajectories, time_s, gaze_mm).min() <= _MAX_RESIDUAL)


def shift_trajectories(
    trajectories: Sequence[TargetTrajectory], lag: LagEstimate
) -> list[TargetTrajectory]:
    """Convert `trajectories` from the log's clock to the video's."""
    return [
        TargetTrajectory(trajectory.time_s + lag.shift_s, trajectory.point_px)
        for trajectory in trajectories
    ]


def _compute_residuals(
    trajectories: Sequence[TargetTrajectory], time_s: Floats, gaze_mm: Floats
) -> Floats:
    """Return the residual at each of `_CANDIDATE_LAGS_S`."""
    timeline = _TargetTimeline(trajectories)
    is_usable = np.isfinite(gaze_mm[:, 0]) & timeline.find_displayed(time_s, MAX_LAG_S)
    if is_usable.sum() < _MIN_FRAME_COUNT:
        return np.ones(len(_CANDIDATE_LAGS_S))
    time_s = time_s[is_usable]
    gaze_mm = gaze_mm[is_usable]
    gaze_mm = gaze_mm.clip(*np.percentile(gaze_mm, (1, 99), 0))
    return np.array(
        [_compute_residual(timeline, time_s - lag_s, gaze_mm) for lag_s in _CANDIDATE_LAGS_S]
    )


def _compute_residual(timeline: _TargetTimeline, log_times_s: Floats, gaze_mm: Floats) -> float:
    """Return the fraction of the variance of `gaze_mm` that the targets do not explain."""
    is_displayed = timeline.find_displayed(log_times_s)
    if is_displayed.sum() < _MIN_FRAME_COUNT:
        return 1.0
    targets_px = timeline.interpolate_points_px(log_times_s[is_displayed])
    centred_targets = targets_px - targets_px.mean(0)
    centred_gaze = gaze_mm[is_displayed] - gaze_mm[is_displayed].mean(0)
    norm_product = np.linalg.norm(centred_targets) * np.linalg.norm(centred_gaze)
    correlation = float((centred_targets * centred_gaze).sum() / (norm_product + 1e-9))
    return 1 - max(correlation, 0) ** 2
