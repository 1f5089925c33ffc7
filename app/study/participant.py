"""Reads a participant's log of the screen content."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, groupby
from math import inf
from pathlib import Path

from gazecaps.app.calibration.checks import require_target_spread
from gazecaps.app.calibration.profile import Display
from gazecaps.app.calibration.target_table import (
    parse_display,
    parse_target_points_px,
    parse_time_span_s,
    parse_trajectories,
)
from gazecaps.app.calibration.targets import TargetTrajectory
from gazecaps.app.errors import DataError
from gazecaps.app.storage.tables import TableRow, read_table
from gazecaps.app.study.input_files import find_table
from gazecaps.app.study.lag import LOG_TIME_ADVICE
from gazecaps.app.study.stimuli import Stimulus, StimulusIndex

ROW_KINDS = ("calibration", "validation", "trial")
_MAX_GAP_IN_VALIDATION_S = 5.0
_MAX_LOG_DURATION_S = 86_400
_MAX_TRIAL_OVERLAP_S = 0.1
"""Consecutive trials may overlap by this much, because of rounding or timer jitter."""


@dataclass(frozen=True, slots=True, eq=False)
class StudyTrial:
    """One presentation of a stimulus. Times are on the log's clock."""

    number: int
    stimulus: Stimulus
    start_s: float
    end_s: float

    @property
    def duration_s(self) -> float:
        return self.end_s - self.start_s


@dataclass(frozen=True, slots=True, eq=False)
class ParticipantTargets:
    """The part of a log that tracking depends on. It is pickled for worker processes."""

    display: Display
    calibration: list[TargetTrajectory]
    validation_blocks: list[list[TargetTrajectory]]
    starts_with_calibration: bool
    """Whether every calibration target precedes the validations and trials."""

    @property
    def validation(self) -> list[TargetTrajectory]:
        """The targets of all validation blocks."""
        return list(chain.from_iterable(self.validation_blocks))


@dataclass(frozen=True, slots=True, eq=False)
class Participant:
    name: str
    targets: ParticipantTargets
    trials: list[StudyTrial]
    log_end_s: float


def read_participant(directory: Path, stimulus_index: StimulusIndex) -> Participant:
    """Parse and validate the log in `directory`. Raise `DataError` if it is unusable."""
    log_path = find_table(directory, "log")
    if log_path is None:
        raise DataError(f"{directory} has no log.csv.")
    rows = sorted(read_table(log_path, ["kind"]), key=parse_time_span_s)
    log_end_s = max(parse_time_span_s(row)[1] for row in rows)
    if log_end_s > _MAX_LOG_DURATION_S:
        raise DataError(
            f"{log_path} ends at {log_end_s:.0f} s, and the limit is {_MAX_LOG_DURATION_S} s. "
            f"{LOG_TIME_ADVICE}"
        )
    targets = _parse_targets(rows, log_path)
    trials = _parse_trials(_filter_rows(rows, "trial"), stimulus_index)
    return Participant(directory.name, targets, trials, log_end_s)


def _parse_kind(row: TableRow) -> str:
    kind = row.get_text("kind").lower()
    if kind not in ROW_KINDS:
        raise DataError(
            f"{row.location}: kind must be calibration, validation or trial, got {kind!r}."
        )
    return kind


def _filter_rows(rows: Sequence[TableRow], kind: str) -> list[TableRow]:
    return [row for row in rows if _parse_kind(row) == kind]


def _parse_targets(rows: Sequence[TableRow], log_path: Path) -> ParticipantTargets:
    """Parse the screen and the targets from `rows`, which are sorted by time."""
    calibration_rows = _filter_rows(rows, "calibration")
    display = _parse_log_display(rows, log_path)
    calibration_points_px = parse_target_points_px(calibration_rows, display.size_px)
    require_target_spread(calibration_points_px, display.size_px, f"for calibration in {log_path}")

    blocks = [parse_trajectories(block, display.size_px) for block in _split_validations(rows)]
    last_calibration_start_s = parse_time_span_s(calibration_rows[-1])[0]
    other_starts_s = [
        parse_time_span_s(row)[0] for row in rows if _parse_kind(row) != "calibration"
    ]
    return ParticipantTargets(
        display=display,
        calibration=parse_trajectories(calibration_rows, display.size_px),
        validation_blocks=[block for block in blocks if block],
        starts_with_calibration=min(other_starts_s, default=inf) >= last_calibration_start_s,
    )


def _parse_log_display(rows: Sequence[TableRow], log_path: Path) -> Display:
    """Parse the screen size, taking each column from the first row that has a value in it."""
    screen_cells: dict[str, str] = {}
    for row in rows:
        for column in row.cells:
            if "screen" in column and row.has_number(column):
                screen_cells.setdefault(column, row.get_text(column))
    return parse_display(TableRow(str(log_path), screen_cells, rows[0].decimal_marks))


def _split_validations(rows: Sequence[TableRow]) -> list[list[TableRow]]:
    """Group the validation rows into blocks, separated by other rows or by a long gap."""
    blocks: list[list[TableRow]] = []
    for kind, consecutive_rows in groupby(rows, _parse_kind):
        if kind != "validation":
            continue
        previous_end_s = -inf
        for row in consecutive_rows:
            start_s, end_s = parse_time_span_s(row)
            if start_s - previous_end_s > _MAX_GAP_IN_VALIDATION_S:
                blocks.append([])
            blocks[-1].append(row)
            previous_end_s = end_s
    return blocks


def _parse_trials(rows: Sequence[TableRow], stimulus_index: StimulusIndex) -> list[StudyTrial]:
    trials: list[StudyTrial] = []
    for number, row in enumerate(rows, 1):
        trial = StudyTrial(number, stimulus_index.find_stimulus(row), *parse_time_span_s(row))
        if trial.duration_s == 0:
            raise DataError(f"{row.location}: a trial requires start_s and end_s.")
        if trials and _has_overlap(trials[-1], trial):
            raise DataError(
                f"{row.location}: the trial from {trial.start_s:g} s to {trial.end_s:g} s overlaps "
                f"the one from {trials[-1].start_s:g} s to {trials[-1].end_s:g} s. "
                "Remove the duplicated row, or correct its times."
            )
        trials.append(trial)
    return trials


def _has_overlap(earlier: StudyTrial, later: StudyTrial) -> bool:
    overlap_s = min(earlier.end_s, later.end_s) - later.start_s
    return overlap_s > min(_MAX_TRIAL_OVERLAP_S, earlier.duration_s / 2, later.duration_s / 2)
