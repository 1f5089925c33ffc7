"""One trial's gaze in stimulus coordinates, and its metrics per area of interest (AOI)."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gazecaps.app.geometry import Floats
from gazecaps.app.study.participant import Participant, StudyTrial
from gazecaps.app.study.stimuli import AoiBox, Stimulus
from gazecaps.app.study.tracking_result import TrackingResult

# The decimals of each column. None marks text.
_KEY_COLUMNS: dict[str, int | None] = {"participant": None, "trial": 0, "stimulus": None}
AOI_COLUMNS = _KEY_COLUMNS | {
    "aoi": None,
    "dwell_s": 3,
    "fixations": 0,
    "first_fixation_s": 3,
    "fixation_s": 3,
    "transitions": 0,
    "data_loss": 3,
    "too_small": 0,
    "included": 0,
    "off_screen_s": 3,
}
TRANSITION_COLUMNS = _KEY_COLUMNS | {"from_aoi": None, "to_aoi": None, "count": 0, "included": 0}
FIXATION_COLUMNS = _KEY_COLUMNS | {
    "start_s": 3,
    "duration_s": 3,
    "x_px": 1,
    "y_px": 1,
    "aoi": None,
    "included": 0,
}

TableRows = list[dict[str, Any]]


class _ScreenIntervals(NamedTuple):
    """Gaze samples or fixations, in screen pixels."""

    start_s: Floats
    duration_s: Floats
    point_px: Floats


@dataclass(frozen=True, slots=True, eq=False)
class GazeIntervals:
    """Gaze samples or fixations, in stimulus pixels and seconds from trial onset."""

    start_s: Floats
    duration_s: Floats
    point_px: Floats
    is_off_screen: NDArray[np.bool_]
    """True where the gaze is farther outside the screen than the participant's error."""

    def __len__(self) -> int:
        return len(self.start_s)

    def compute_hit_mask(self, boxes: Sequence[AoiBox]) -> NDArray[np.bool_]:
        """Return which intervals are inside a box that is active at their midpoint.

        A box includes its left and top edges, and excludes the other two.
        """
        is_hit = np.zeros(len(self), bool)
        midpoints_s = self.start_s + self.duration_s / 2
        for box in boxes:
            rows = slice(*np.searchsorted(midpoints_s, [box.start_s, box.end_s]))
            offsets_px = self.point_px[rows] - (box.x_px, box.y_px)
            is_inside = (offsets_px >= 0) & (offsets_px < (box.width_px, box.height_px))
            is_hit[rows] |= is_inside.all(1)
        return is_hit & ~self.is_off_screen


@dataclass(frozen=True, slots=True, eq=False)
class TrialGaze:
    """One participant's valid gaze samples and fixations during one trial."""

    participant_name: str
    trial: StudyTrial
    samples: GazeIntervals
    fixations: GazeIntervals
    has_fixation_metrics: bool
    """False if the frame rate is too low to detect fixations."""
    error_px: float
    """The participant's accuracy, in stimulus pixels."""
    is_included: bool


@dataclass(frozen=True, slots=True, eq=False)
class TrialTables:
    """One trial's rows of aois.csv, transitions.csv and fixations.csv."""

    aoi_rows: TableRows
    transition_rows: TableRows
    fixation_rows: TableRows


def extract_trial_gaze(
    participant: Participant, trial: StudyTrial, result: TrackingResult, is_included: bool
) -> TrialGaze:
    """Select the frames of `trial` that have a gaze, and convert them to stimulus pixels."""
    screen_size_px = participant.targets.display.size_px
    onset_s = trial.start_s + result.metrics.shift_s
    rows, durations_s = result.select_frames(onset_s, onset_s + trial.duration_s)
    is_valid = np.isfinite(result.screen_px[rows, 0]) & (durations_s > 1e-6)
    start_s = (result.time_s[rows][is_valid] - onset_s).clip(0)
    samples = _ScreenIntervals(start_s, durations_s[is_valid], result.screen_px[rows][is_valid])
    fixation_ids = result.fixation_id[rows][is_valid]
    if not result.can_resolve_fixations:
        fixation_ids = np.full(len(start_s), np.nan)
    fixations = _merge_fixations(samples, fixation_ids)
    error_px = result.metrics.accuracy_px
    return TrialGaze(
        participant_name=participant.name,
        trial=trial,
        samples=_map_to_stimulus(samples, trial.stimulus, screen_size_px, error_px),
        fixations=_map_to_stimulus(fixations, trial.stimulus, screen_size_px, error_px),
        has_fixation_metrics=result.can_resolve_fixations,
        error_px=error_px / trial.stimulus.compute_display_scale(screen_size_px),
        is_included=is_included,
    )


def build_trial_tables(gaze: TrialGaze) -> TrialTables:
    """Compute the AOI metrics, transitions and fixations of one trial."""
    keys = {
        "participant": gaze.participant_name,
        "trial": gaze.trial.number,
        "stimulus": gaze.trial.stimulus.name,
        "included": gaze.is_included,
    }
    fixations = gaze.fixations
    fixation_aois = _assign_fixations(fixations, gaze.trial.stimulus.aois)
    transition_counts = Counter(
        (from_aoi, to_aoi)
        for from_aoi, to_aoi in pairwise(filter(None, fixation_aois))
        if from_aoi != to_aoi
    )
    entry_counts = Counter(to_aoi for _, to_aoi in transition_counts.elements())

    aoi_rows = [
        keys | {"aoi": name} | _compute_aoi_metrics(gaze, boxes, entry_counts[name])
        for name, boxes in gaze.trial.stimulus.aois.items()
    ]
    transition_rows = [
        keys | {"from_aoi": from_aoi, "to_aoi": to_aoi, "count": count}
        for (from_aoi, to_aoi), count in transition_counts.items()
    ]
    fixation_rows = [
        keys | {"start_s": start_s, "duration_s": duration_s, "x_px": x, "y_px": y, "aoi": aoi}
        for start_s, duration_s, (x, y), aoi in zip(
            fixations.start_s, fixations.duration_s, fixations.point_px, fixation_aois, strict=True
        )
    ]
    return TrialTables(aoi_rows, transition_rows, fixation_rows)


def _map_to_stimulus(
    intervals: _ScreenIntervals,
    stimulus: Stimulus,
    screen_size_px: tuple[int, int],
    error_px: float,
) -> GazeIntervals:
    """Convert to stimulus pixels. A point within `error_px` of the screen is moved onto it."""
    # Half a pixel inside the edge, so that rounding cannot move a point out of an AOI there.
    nearest_px = intervals.point_px.clip(0.5, np.array(screen_size_px) - 0.5)
    distances_px = np.linalg.norm(intervals.point_px - nearest_px, axis=1)
    is_off_screen = distances_px > error_px + 0.5
    points_px = np.where(is_off_screen[:, None], intervals.point_px, nearest_px)
    stimulus_px = stimulus.screen_to_stimulus_px(points_px, screen_size_px)
    return GazeIntervals(intervals.start_s, intervals.duration_s, stimulus_px, is_off_screen)


def _merge_fixations(samples: _ScreenIntervals, fixation_ids: Floats) -> _ScreenIntervals:
    """Merge the `samples` of each fixation id into one interval at their mean position."""
    rows = np.flatnonzero(np.isfinite(fixation_ids))
    group_starts = np.flatnonzero(np.diff(fixation_ids[rows], prepend=-1))
    sample_counts = np.diff(group_starts, append=len(rows))
    last_rows = rows[group_starts + sample_counts - 1]
    start_s = samples.start_s[rows[group_starts]]
    end_s = samples.start_s[last_rows] + samples.duration_s[last_rows]
    mean_px = np.add.reduceat(samples.point_px[rows], group_starts) / sample_counts[:, None]
    return _ScreenIntervals(start_s, end_s - start_s, mean_px)


def _assign_fixations(fixations: GazeIntervals, aois: dict[str, list[AoiBox]]) -> list[str | None]:
    """Return for each fixation the name of the smallest AOI that contains it, or None."""

    def compute_area(name: str) -> float:
        return max(box.width_px * box.height_px for box in aois[name])

    names = np.full(len(fixations), None)
    for name in sorted(aois, key=compute_area, reverse=True):
        names[fixations.compute_hit_mask(aois[name])] = name
    return names.tolist()


def _compute_aoi_metrics(
    gaze: TrialGaze, boxes: Sequence[AoiBox], entry_count: int
) -> dict[str, Any]:
    """Return one AOI's columns of aois.csv. A value that could not be measured is None."""
    samples = gaze.samples
    metrics: dict[str, Any] = dict.fromkeys(
        ("dwell_s", "off_screen_s", "fixations", "first_fixation_s", "fixation_s", "transitions")
    )
    metrics["data_loss"] = max(1 - samples.duration_s.sum() / gaze.trial.duration_s, 0)
    metrics["too_small"] = max(min(box.width_px, box.height_px) for box in boxes) < gaze.error_px
    if not len(samples):
        return metrics
    metrics["dwell_s"] = samples.duration_s[samples.compute_hit_mask(boxes)].sum()
    metrics["off_screen_s"] = samples.duration_s[samples.is_off_screen].sum()
    if not gaze.has_fixation_metrics:
        return metrics
    is_hit = gaze.fixations.compute_hit_mask(boxes)
    metrics["fixations"] = is_hit.sum()
    metrics["first_fixation_s"] = min(gaze.fixations.start_s[is_hit], default=None)
    metrics["fixation_s"] = gaze.fixations.duration_s[is_hit].sum()
    metrics["transitions"] = entry_count
    return metrics
