"""Labels frames with the target that was shown, allowing for the latency of eyes and camera."""

import itertools
import math
import threading
from dataclasses import dataclass
from datetime import date

import numpy as np

from gazecaps.app.calibration.checks import GazeTargetMismatchError
from gazecaps.app.calibration.fitting import CalibrationContext
from gazecaps.app.calibration.profile import CaptureSettings, Display
from gazecaps.app.calibration.samples import MAX_SAMPLES, CalibrationSamples, RowArray
from gazecaps.app.errors import CalibrationError
from gazecaps.app.geometry import Floats
from gazecaps.app.geometry.camera import CalibratedLens
from gazecaps.app.results import Face, Result

_SETTLING_S = 0.5
"""The time that the eyes need to reach a target after it appears."""
_MOVING_SEGMENT_S = 0.35
"""The duration of the segments into which a moving target's trajectory is divided."""
_NO_SEGMENT = -1

_CANDIDATE_LAGS_S = np.arange(-0.3, 1.0, 0.02)
_DEFAULT_LAG_S = 0.12
_MIN_LAG_FRAME_COUNT = 30
_SIGNIFICANT_RESIDUAL_RATIO = 0.9

# A trajectory ends where the target moves further than both limits allow, in screen widths.
_MAX_STEP_WIDTHS = 0.04
_MAX_SPEED_WIDTHS_PER_S = 1.2
_MAX_STEP_S = 0.2
_MAX_GAP_S = 0.5

_MAX_COLLECTED_FACES = 3 * MAX_SAMPLES


@dataclass(frozen=True, slots=True, eq=False)
class TargetTrajectory:
    """The positions of one target, from its appearance until it jumps or is hidden."""

    time_s: Floats
    point_px: Floats

    @property
    def is_moving(self) -> bool:
        return bool(np.ptp(self.point_px, axis=0).any())


def split_trajectories(time_s: Floats, point_px: Floats, width_px: int) -> list[TargetTrajectory]:
    """Split a log of target positions at each jump or gap. A NaN point means no target."""
    if len(time_s) < 2:
        return []
    trajectories = []
    for rows in np.split(np.arange(len(time_s)), _find_discontinuities(time_s, point_px, width_px)):
        if not np.isfinite(point_px[rows]).all():
            continue
        trajectory = TargetTrajectory(time_s[rows], point_px[rows])
        if not trajectory.is_moving:
            # A static target stays on the screen until the next entry of the log.
            next_row = min(int(rows[-1]) + 1, len(time_s) - 1)
            trajectory = TargetTrajectory(time_s[[*rows, next_row]], point_px[[*rows, rows[-1]]])
        trajectories.append(trajectory)
    return trajectories


class SampleCollector:
    """A result writer that collects the primary user's faces. Any thread may read them."""

    def __init__(self) -> None:
        self.latest_result: Result | None = None
        self.lag_s: float | None = None
        """The lag behind moving targets, as `extract_samples` last estimated it."""
        self._timed_faces: list[tuple[float, Face]] = []
        self._lock = threading.Lock()
        self._stride = 1
        self._face_counter = itertools.count()

    def write(self, result: Result) -> None:
        """Collect the primary face of `result`. Long runs are subsampled to bound the memory."""
        self.latest_result = result
        face = result.primary
        if result.frame.repeated or not (face and face.gaze and face.view):
            return
        if next(self._face_counter) % self._stride:
            return
        with self._lock:
            self._timed_faces.append((result.frame.time_s, face.drop_features()))
            if len(self._timed_faces) > _MAX_COLLECTED_FACES:
                self._timed_faces = self._timed_faces[::2]
                self._stride *= 2

    def close(self) -> None:
        pass

    def build_context(
        self,
        name: str,
        display: Display,
        camera_at: str | None,
        capture: CaptureSettings | None = None,
    ) -> CalibrationContext:
        """Return the context for the profile `name`, with the camera of the latest result.

        `capture` may be omitted for a profile that will not be saved.
        """
        result = self.latest_result
        if result is None:
            raise CalibrationError("Cannot calibrate: no frame was received from the source.")
        height, width, _ = result.frame.pixels.shape
        lens = CalibratedLens(result.camera, (width, height))
        return CalibrationContext(name, result.frame.device, lens, display, camera_at, capture)

    def extract_samples(
        self, trajectories: list[TargetTrajectory]
    ) -> tuple[CalibrationSamples, list[Face]]:
        """Return the samples collected during `trajectories`, and the face of each sample."""
        with self._lock:
            time_s = np.array([time_s for time_s, _ in self._timed_faces])
            faces = [face for _, face in self._timed_faces]
        moving = [trajectory for trajectory in trajectories if trajectory.is_moving]
        self.lag_s = _estimate_lag_s(moving, time_s, faces) if moving and faces else None
        target_px, segment_ids = _label_frames(trajectories, time_s, self.lag_s or 0.0)
        rows = np.flatnonzero(segment_ids != _NO_SEGMENT)
        labelled_faces = [faces[row] for row in rows]
        is_live = self.latest_result is not None and self.latest_result.frame.live
        samples = CalibrationSamples.from_faces(
            labelled_faces,
            target_px[rows],
            segment_ids[rows],
            day=date.today() if is_live else None,
        )
        return samples, labelled_faces


def _find_discontinuities(time_s: Floats, point_px: Floats, width_px: int) -> RowArray:
    """Return the indices of the log entries that start a new trajectory."""
    step_s = np.diff(time_s)
    step_widths = np.linalg.norm(np.diff(point_px, axis=0), axis=1) / width_px
    max_step_widths = np.maximum(
        _MAX_STEP_WIDTHS, _MAX_SPEED_WIDTHS_PER_S * np.minimum(step_s, _MAX_STEP_S)
    )
    is_continuous = step_widths <= max_step_widths  # False next to a NaN point.
    max_gap_s = max(_MAX_GAP_S, 3 * float(np.median(step_s)))
    moved_after_gap = (step_s > max_gap_s) & (step_widths > 0)
    return np.flatnonzero(~is_continuous | moved_after_gap) + 1


def _label_frames(
    trajectories: list[TargetTrajectory], time_s: Floats, moving_lag_s: float
) -> tuple[Floats, RowArray]:
    """Return the target and segment id at each of `time_s`. The id may be `_NO_SEGMENT`."""
    target_px = np.zeros((len(time_s), 2))
    segment_ids = np.full(len(time_s), _NO_SEGMENT)
    next_id = 0
    for trajectory in trajectories:
        start_s = trajectory.time_s[0]
        end_s = trajectory.time_s[-1]
        lag_s = moving_lag_s if trajectory.is_moving else 0.0
        settling_s = min(_SETTLING_S, (end_s - start_s) / 2)
        first_s = start_s + settling_s + max(lag_s - _DEFAULT_LAG_S, 0)
        last_s = end_s + min(lag_s, 0)
        rows = slice(*np.searchsorted(time_s, [first_s, last_s]))
        for axis in (0, 1):
            target_px[rows, axis] = np.interp(
                time_s[rows] - lag_s, trajectory.time_s, trajectory.point_px[:, axis]
            )
        segment_ids[rows] = next_id
        next_id += 1
        if trajectory.is_moving:
            segment_ids[rows] += ((time_s[rows] - start_s) // _MOVING_SEGMENT_S).astype(int)
            next_id += math.ceil((end_s - start_s) / _MOVING_SEGMENT_S)
    return target_px, segment_ids


def _estimate_lag_s(
    trajectories: list[TargetTrajectory], time_s: Floats, faces: list[Face]
) -> float:
    """Return the lag at which a linear function of target and head pose best predicts the gaze."""
    _, earliest_ids = _label_frames(trajectories, time_s, _CANDIDATE_LAGS_S[0])
    _, latest_ids = _label_frames(trajectories, time_s, _CANDIDATE_LAGS_S[-1])
    is_labelled = (earliest_ids != _NO_SEGMENT) & (latest_ids != _NO_SEGMENT)
    if is_labelled.sum() < _MIN_LAG_FRAME_COUNT:
        return _DEFAULT_LAG_S
    gaze_xy = np.array([face.gaze.direction_cam[:2] for face in faces if face.gaze])[is_labelled]
    head_terms = np.array([[*face.origin_cam_mm, *face.cam_from_head[:2, 2], 1] for face in faces])

    def compute_residual(lag_s: float) -> float:
        target_px, _ = _label_frames(trajectories, time_s, lag_s)
        design_matrix = np.hstack([target_px, head_terms])[is_labelled]
        weights = np.linalg.lstsq(design_matrix, gaze_xy)[0]
        return float(np.abs(gaze_xy - design_matrix @ weights).mean())

    residuals = np.array([compute_residual(lag_s) for lag_s in _CANDIDATE_LAGS_S])
    return _select_lag_s(residuals)


def _select_lag_s(residuals: Floats) -> float:
    """Return the lag with the lowest of `residuals`, unless it is at an end of the search range.

    A minimum at an end is either insignificant, as for a slow target, and gives the default lag;
    or the true lag lies outside the range, which raises `GazeTargetMismatchError`.
    """
    best_index = int(residuals.argmin())
    if 0 < best_index < len(residuals) - 1:
        return float(_CANDIDATE_LAGS_S[best_index])
    default_residual = np.interp(_DEFAULT_LAG_S, _CANDIDATE_LAGS_S, residuals)
    if residuals[best_index] > _SIGNIFICANT_RESIDUAL_RATIO * default_residual:
        return _DEFAULT_LAG_S
    raise GazeTargetMismatchError(
        "The gaze did not follow the moving target with any lag between "
        f"{_CANDIDATE_LAGS_S[0]:.1f} and {_CANDIDATE_LAGS_S[-1]:.1f} s. "
        "Target and frame timestamps must have the same time origin."
    )
