"""Per-participant data quality metrics, and the inclusion criteria."""

from dataclasses import asdict, dataclass
from typing import Any

import msgspec
import numpy as np

from gazecaps.app.geometry import Floats
from gazecaps.app.study.participant import Participant
from gazecaps.app.study.tracking_result import TrackingResult

QUALITY_COLUMNS: dict[str, int | None] = {
    "participant": None,
    "accuracy_deg": 2,
    "precision_deg": 2,
    "data_loss": 3,
    "fps": 1,
    "head_movement_mm": 1,
    "head_turn_deg": 1,
    "drift_deg": 2,
    "lag_s": 2,
    "shift_s": 2,
    "accuracy_px": 0,
    "accuracy_from": None,
    "included": 0,
    "reason": None,
}
"""The decimals of each column of quality.csv. None marks text."""
_VIDEO_END_TOLERANCE_S = 0.5


@dataclass(frozen=True, slots=True)
class QualityLimits:
    """The maximum of each quality column, or for `fps` the minimum. None disables a limit."""

    accuracy_deg: float | None = 5.0
    precision_deg: float | None = None
    data_loss: float | None = 0.3
    fps: float | None = None
    head_movement_mm: float | None = None
    drift_deg: float | None = None

    def get_active_limits(self) -> dict[str, float]:
        return {column: limit for column, limit in asdict(self).items() if limit is not None}

    def describe_violations(self, quality_row: dict[str, Any]) -> list[str]:
        """Return one message for each limit that `quality_row` does not meet."""
        violations = []
        for column, limit in self.get_active_limits().items():
            value = quality_row[column]
            if value is None:
                violations.append(f"{column} has a limit, but could not be measured")
            elif column == "fps" and value < limit:
                violations.append(f"{column} is under {limit:g}")
            elif column != "fps" and value > limit:
                violations.append(f"{column} is over {limit:g}")
        return violations


def build_quality_row(
    participant: Participant, result: TrackingResult, limits: QualityLimits, error_message: str
) -> dict[str, Any]:
    """Return the participant's row of quality.csv, with the extra values that the report uses.

    A non-empty `error_message` excludes the participant regardless of `limits`.
    """
    spans_s = _get_analysed_spans_s(participant, result)
    frame_durations_s = np.zeros(len(result.time_s))
    for start_s, end_s in spans_s:
        rows, overlaps_s = result.select_frames(start_s, end_s)
        frame_durations_s[rows] += overlaps_s
    total_duration_s = sum(end_s - start_s for start_s, end_s in spans_s)
    valid_duration_s = frame_durations_s[np.isfinite(result.screen_px[:, 0])].sum()
    is_analysed = frame_durations_s > 0
    head_angles_deg = np.degrees(np.arcsin(result.head_axis_xy[is_analysed]))

    quality_row = msgspec.structs.asdict(result.metrics) | {
        "participant": participant.name,
        "data_loss": max(1 - valid_duration_s / total_duration_s, 0),
        "fps": (len(result.time_s) - 1) / (result.time_s[-1] - result.time_s[0]),
        "head_movement_mm": _compute_rms_deviation(result.origin_mm[is_analysed]),
        "head_turn_deg": _compute_rms_deviation(head_angles_deg),
        "screen_size_px": participant.targets.display.size_px,
    }
    violations = limits.describe_violations(quality_row)
    if error_message:
        violations.append(error_message)
    return quality_row | {"included": not violations, "reason": "; ".join(violations)}


def describe_truncated_video(participant: Participant, result: TrackingResult) -> str:
    """Return an error message if the video ends before its log, or else an empty string."""
    last_frame_s = max(result.metrics.last_frame_s, result.time_s[-1])
    video_end_s = last_frame_s + result.frame_interval_s
    log_end_s = participant.log_end_s + result.metrics.shift_s
    if log_end_s <= video_end_s + _VIDEO_END_TOLERANCE_S:
        return ""
    return (
        f"The video ends at {video_end_s:.1f} s, before its log ends at {log_end_s:.1f} s. "
        "Use the complete video, or delete the log's rows after the video's end."
    )


def build_failure_row(participant_name: str, reason: str) -> dict[str, Any]:
    """Return the row of quality.csv for a participant who could not be analysed."""
    values = {"participant": participant_name, "included": False, "reason": reason}
    return dict.fromkeys(QUALITY_COLUMNS) | values


def _get_analysed_spans_s(
    participant: Participant, result: TrackingResult
) -> list[tuple[float, float]]:
    """Return the trials on the video's clock, or if there are none, all after the calibration."""
    shift_s = result.metrics.shift_s
    if participant.trials:
        return [(trial.start_s + shift_s, trial.end_s + shift_s) for trial in participant.trials]
    calibration_end_s = participant.targets.calibration[-1].time_s[-1] + shift_s
    return [(min(calibration_end_s, result.time_s[-1]), result.end_s[-1])]


def _compute_rms_deviation(points: Floats) -> float | None:
    """Return the RMS distance of the finite `points` from their mean, or None without any."""
    finite_points = points[np.isfinite(points[:, 0])]
    return float(np.sqrt(finite_points.var(0).sum())) if len(finite_points) else None
