"""Analyses a study: decides which participants need tracking, and writes all results."""

import json
import os
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from functools import partial
from pathlib import Path

import numpy as np

from gazecaps.app.batch.jobs import BatchConfig, collect_outcomes
from gazecaps.app.errors import DataError, GazeCapsError
from gazecaps.app.outputs.recording import OutputOptions
from gazecaps.app.sources.fingerprint import compute_file_fingerprint
from gazecaps.app.study import bids
from gazecaps.app.study.aoi_metrics import (
    AOI_COLUMNS,
    FIXATION_COLUMNS,
    TRANSITION_COLUMNS,
    TableRows,
    TrialGaze,
    TrialTables,
    build_trial_tables,
    extract_trial_gaze,
)
from gazecaps.app.study.input_files import find_table, find_video, list_participant_directories
from gazecaps.app.study.participant import (
    Participant,
    ParticipantTargets,
    read_participant,
)
from gazecaps.app.study.quality import (
    QUALITY_COLUMNS,
    QualityLimits,
    build_failure_row,
    build_quality_row,
    describe_truncated_video,
)
from gazecaps.app.study.report import render_report, write_stimulus_figures
from gazecaps.app.study.results_directory import ResultsDirectory
from gazecaps.app.study.stimuli import Stimulus, StimulusIndex, check_aoi_times
from gazecaps.app.study.tracking import ParticipantJob, track_participant
from gazecaps.app.study.tracking_result import TrackingResult, load_tracking_result

_TRACKING_REVISION = 2
"""Increment this when a change to study tracking invalidates the cached results."""
_MAX_NAMES_IN_WARNING = 5
_ABSOLUTE_DIRECTORY_PATTERN = re.compile(
    r"(?<=['\"])(?:[A-Za-z]:)?[\\/][^'\"]*[\\/]"  # In quotes, where it may contain spaces.
    r"|(?<!\S)(?:[A-Za-z]:)?[\\/]\S*[\\/]"
)
_AnalysedTrial = tuple[TrialGaze, TrialTables]


class StudyAnalysis:
    """One run of `study analyse`.

    The constructor deletes the results of withdrawn participants and validates the inputs. Then
    call `track_pending` and `write_results`, all while holding the results directory's lock.
    """

    def __init__(
        self,
        study_directory: Path,
        results_directory: ResultsDirectory,
        config: BatchConfig,
        ignore_cache: bool,
    ) -> None:
        self._study_directory = study_directory
        self._results_directory = results_directory
        self._config = config
        self._ignore_cache = ignore_cache
        self.errors: dict[str, str] = {}
        """The error message of each participant who failed, by name."""
        self.pending_jobs: dict[str, ParticipantJob] = {}
        """The participants who have no valid cached result, by name."""
        self._participants: dict[str, Participant] = {}
        self._names_without_video: set[str] = set()
        """The participants whose cached result cannot be reproduced."""

        directories = list_participant_directories(study_directory)
        self._names = [directory.name for directory in directories]
        results_directory.begin_run(self._names)
        self._stimulus_index = StimulusIndex(study_directory)
        if aoi_path := find_table(study_directory, "aois"):
            self._stimulus_index.load_aois(aoi_path)
        settings = config.get_session().describe_settings(OutputOptions())
        self._settings = settings | {"provider": None}
        for directory in directories:
            try:
                self._add_participant(directory)
            except (GazeCapsError, OSError) as error:
                self.errors[directory.name] = str(error)
        self._check_aoi_times()

    @property
    def cached_count(self) -> int:
        """The number of participants whose cached tracking result is reused."""
        return len(self._participants) - len(self.pending_jobs)

    @property
    def removed_video_count(self) -> int:
        """The number of participants whose cached result is reused because they have no video."""
        return len(self._names_without_video & self._participants.keys())

    def track_pending(self, executor: Executor | None) -> Iterator[str]:
        """Run `pending_jobs`, and yield each name when it is done or has an entry in `errors`."""
        calls = [
            (name, partial(track_participant, self._config, job))
            for name, job in self.pending_jobs.items()
        ]
        for name, outcome in zip(self.pending_jobs, collect_outcomes(calls, executor), strict=True):
            if isinstance(outcome, GazeCapsError):
                self.errors[name] = str(outcome)
            yield name

    def write_results(self, limits: QualityLimits, on_warning: Callable[[str], None]) -> TableRows:
        """Write the tables, figures, BIDS dataset and report. Return the rows of quality.csv."""
        title = self._study_directory.resolve().name
        labels = bids.assign_subject_labels(self._names)
        quality_rows = []
        trials: list[_AnalysedTrial] = []
        for name in self._names:
            if name in self.errors:
                quality_rows.append(build_failure_row(name, self._redact_paths(self.errors[name])))
                continue
            participant = self._participants[name]
            result = load_tracking_result(self._results_directory.get_cache_path(name))
            assert result
            self._results_directory.keep_tracking_files(name)
            if error_message := describe_truncated_video(participant, result):
                self.errors[name] = error_message
                on_warning(f"Error: {name}: {error_message}")
            quality_row = build_quality_row(participant, result, limits, error_message)
            quality_rows.append(quality_row)
            for trial in participant.trials:
                gaze = extract_trial_gaze(participant, trial, result, quality_row["included"])
                trials.append((gaze, build_trial_tables(gaze)))
            self._write_bids_files(bids.build_participant_files(labels[name], participant, result))

        if analysed_rows := [row for row in quality_rows if row["accuracy_deg"] is not None]:
            self._write_bids_files(bids.build_dataset_files(title, analysed_rows, labels))
        self._write_tables(quality_rows, [tables for _, tables in trials])
        self._write_report(title, quality_rows, limits, trials, on_warning)
        for name in self._names_without_video:
            self._results_directory.keep_tracking_files(name)
        self._results_directory.finish_run()
        return quality_rows

    def _check_aoi_times(self) -> None:
        spans_by_stimulus: dict[Stimulus, list[tuple[float, float]]] = {}
        for participant in self._participants.values():
            for trial in participant.trials:
                spans_by_stimulus.setdefault(trial.stimulus, []).append(
                    (trial.start_s, trial.end_s)
                )
        for stimulus, spans_s in spans_by_stimulus.items():
            check_aoi_times(stimulus, spans_s)

    def _add_participant(self, directory: Path) -> None:
        """Read the participant's inputs, and queue a job unless the cache can be used."""
        name = directory.name
        cached_result = load_tracking_result(self._results_directory.get_cache_path(name))
        if cached_result and any(directory.glob("[!.]*")):
            self._names_without_video.add(name)
        video_path = find_video(directory)
        if video_path:
            self._names_without_video.discard(name)
        elif cached_result is None:
            raise DataError(f"{directory} has no video, such as video.mp4 or video.webm.")
        participant = read_participant(directory, self._stimulus_index)

        if video_path:
            job = self._create_job(participant, video_path)
            is_cached = cached_result is not None and cached_result.cache_key == job.cache_key
            if self._ignore_cache or not (is_cached and job.table_path.is_file()):
                self.pending_jobs[name] = job
        elif cached_result and not _matches_targets(cached_result, participant.targets):
            raise DataError(
                f"{directory} has no video, and the targets in log.csv have changed since it was "
                "tracked. Restore the video or the earlier log.csv."
            )
        self._participants[name] = participant

    def _create_job(self, participant: Participant, video_path: Path) -> ParticipantJob:
        """Create the tracking job. Its cache key does not depend on trials, AOIs or limits."""
        targets_checksum = _compute_targets_checksum(participant.targets)
        video_record = [video_path.name, compute_file_fingerprint(video_path)]
        cache_inputs = [_TRACKING_REVISION, self._settings, targets_checksum, video_record]
        return ParticipantJob(
            study_directory=self._study_directory.absolute(),
            video_path=video_path.absolute(),
            targets=participant.targets,
            table_path=self._results_directory.get_table_path(participant.name),
            cache_path=self._results_directory.get_cache_path(participant.name),
            cache_key=_compute_checksum(cache_inputs),
            targets_checksum=targets_checksum,
        )

    def _write_bids_files(self, files: dict[str, bytes]) -> None:
        self._results_directory.write_files(
            {f"bids/{file_name}": content for file_name, content in files.items()}
        )

    def _write_tables(self, quality_rows: TableRows, trial_tables: Sequence[TrialTables]) -> None:
        aoi_rows = (row for tables in trial_tables for row in tables.aoi_rows)
        transition_rows = (row for tables in trial_tables for row in tables.transition_rows)
        fixation_rows = (row for tables in trial_tables for row in tables.fixation_rows)
        self._results_directory.write_table("quality.csv", QUALITY_COLUMNS, quality_rows)
        self._results_directory.write_table("aois.csv", AOI_COLUMNS, aoi_rows)
        self._results_directory.write_table("transitions.csv", TRANSITION_COLUMNS, transition_rows)
        self._results_directory.write_table("fixations.csv", FIXATION_COLUMNS, fixation_rows)

    def _write_report(
        self,
        title: str,
        quality_rows: TableRows,
        limits: QualityLimits,
        trials: Sequence[_AnalysedTrial],
        on_warning: Callable[[str], None],
    ) -> None:
        """Write the report and the figures, which show only included participants."""
        trials_by_stimulus: dict[Stimulus, list[_AnalysedTrial]] = {}
        for gaze, tables in trials:
            trials_by_stimulus.setdefault(gaze.trial.stimulus, []).append((gaze, tables))
        sections = []
        warnings: list[str] = []
        for stimulus in self._stimulus_index.stimuli:
            if stimulus_trials := trials_by_stimulus.get(stimulus):
                included = [(gaze, tables) for gaze, tables in stimulus_trials if gaze.is_included]
                sections.append(write_stimulus_figures(stimulus, included, self._results_directory))
                aoi_rows = [row for _, tables in stimulus_trials for row in tables.aoi_rows]
                warnings += _describe_small_aois(stimulus, aoi_rows)
        for warning in warnings:
            on_warning(warning)
        report = render_report(title, quality_rows, limits, warnings, sections)
        self._results_directory.write_files({"report.html": report})

    def _redact_paths(self, message: str) -> str:
        """Remove the absolute paths from `message`, because the results are shared."""
        base_directories = [
            (self._results_directory.path.absolute(), "results/"),
            (self._study_directory.absolute(), ""),
            (self._study_directory.resolve(), ""),
        ]
        for directory, replacement in base_directories:
            prefix = f"{directory}{os.sep}"
            escaped_prefix = repr(prefix)[1:-1]  # As in the message of an OSError.
            message = message.replace(prefix, replacement).replace(escaped_prefix, replacement)
        for subdirectory in ("participants", "stimuli"):
            message = message.replace(str(self._study_directory / subdirectory), subdirectory)
        return _ABSOLUTE_DIRECTORY_PATTERN.sub("", message)


def _compute_checksum(value: object) -> str:
    serialised = json.dumps(value, default=np.ndarray.tolist)
    return f"{zlib.crc32(serialised.encode()):08x}"


def _compute_targets_checksum(targets: ParticipantTargets) -> str:
    blocks = [
        [[trajectory.time_s, trajectory.point_px] for trajectory in block]
        for block in (targets.calibration, *targets.validation_blocks)
    ]
    screen = [targets.display.size_px, targets.display.size_mm]
    return _compute_checksum([screen, blocks, bool(targets.starts_with_calibration)])


def _matches_targets(result: TrackingResult, targets: ParticipantTargets) -> bool:
    return result.targets_checksum in ("", _compute_targets_checksum(targets))


def _describe_small_aois(stimulus: Stimulus, aoi_rows: TableRows) -> Iterator[str]:
    """Yield a warning for each AOI that is smaller than the error of some participant."""
    names_by_aoi: dict[str, list[str]] = {}
    for row in aoi_rows:
        if row["too_small"]:
            names_by_aoi.setdefault(row["aoi"], []).append(row["participant"])
    for aoi, names in names_by_aoi.items():
        unique_names = list(dict.fromkeys(names))
        name_list = ", ".join(unique_names[:_MAX_NAMES_IN_WARNING])
        if len(unique_names) > _MAX_NAMES_IN_WARNING:
            name_list += f" and {len(unique_names) - _MAX_NAMES_IN_WARNING} more"
        yield f"The area {aoi!r} of {stimulus.name} is smaller than the gaze error of {name_list}."
