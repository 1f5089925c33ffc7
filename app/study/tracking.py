"""Calibrates, validates and tracks one participant, in one pass over the video if possible."""

import math
from array import array
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import msgspec
import numpy as np

from gazecaps.app.batch.jobs import BatchConfig, get_partial_path
from gazecaps.app.calibration.checks import GazeTargetMismatchError
from gazecaps.app.calibration.fitting import AccuracyMeasurement, fit_profile, validate_profile
from gazecaps.app.calibration.profile import Profile
from gazecaps.app.calibration.samples import CalibrationSamples
from gazecaps.app.calibration.schema import describe_profile
from gazecaps.app.calibration.targets import SampleCollector, TargetTrajectory
from gazecaps.app.errors import CalibrationError
from gazecaps.app.gaze.events import MIN_FIXATION_S, FrameGapEstimator
from gazecaps.app.geometry import Floats
from gazecaps.app.outputs.recording import OutputOptions, Recording
from gazecaps.app.outputs.sidecar import get_sidecar_path
from gazecaps.app.results import Event, Face, Result
from gazecaps.app.session.session import Session
from gazecaps.app.study.lag import (
    LOG_TIME_ADVICE,
    MAX_LAG_S,
    LagEstimate,
    estimate_lag,
    intersect_camera_plane,
    shift_trajectories,
)
from gazecaps.app.study.migrations import UnflaggedSource, is_noiseless_example_video
from gazecaps.app.study.participant import ParticipantTargets
from gazecaps.app.study.participant_identity import ParticipantIdentifier, ParticipantSelector
from gazecaps.app.study.tracking_result import (
    COLUMN_COUNT,
    FIXATION_ID_COLUMN,
    TIME_COLUMN,
    TrackingMetrics,
    TrackingResult,
)

_MIN_REPORTED_FROZEN_FRACTION = 0.2


@dataclass(frozen=True, slots=True)
class ParticipantJob:
    """The inputs and output paths of `track_participant`. Paths are absolute."""

    study_directory: Path
    video_path: Path
    targets: ParticipantTargets
    table_path: Path
    cache_path: Path
    cache_key: str
    targets_checksum: str


def track_participant(config: BatchConfig, job: ParticipantJob) -> int:
    """Write the participant's frame table and cache file, and return the number of frames.

    The table is written under a temporary name, and renamed when it is complete.
    """
    partial_path = get_partial_path(job.table_path)
    try:
        result = _track_video(config.get_session(), job, partial_path)
        result.save(job.cache_path)
        get_sidecar_path(partial_path).replace(get_sidecar_path(job.table_path))
        partial_path.replace(job.table_path)
    finally:
        partial_path.unlink(missing_ok=True)
        get_sidecar_path(partial_path).unlink(missing_ok=True)
    return len(result.frames)


def _track_video(session: Session, job: ParticipantJob, table_path: Path) -> TrackingResult:
    try:
        return _ParticipantTracker(session, job, None).track_video(table_path)
    except _WrongPrimaryUserError as error:
        selector = error.selector
    return _ParticipantTracker(session, job, selector).track_video(table_path)


class _WrongPrimaryUserError(Exception):
    """Another face was the primary user during the calibration. Restart with `selector`."""

    def __init__(self, selector: ParticipantSelector) -> None:
        self.selector = selector


class _ParticipantTracker:
    """Runs a fork of `session` over one participant's video.

    If `selector` is None, the participant is identified at the end of the calibration.
    """

    _profile: Profile
    _calibration_lag: LagEstimate

    def __init__(
        self, session: Session, job: ParticipantJob, selector: ParticipantSelector | None
    ) -> None:
        self._session = session.fork_session()
        self._is_identified = selector is not None
        if selector:
            self._session.primary_selector = selector
        self._job = job
        self._targets = job.targets
        self._calibration_end_s = max(target.time_s[-1] for target in job.targets.calibration)

    def track_video(self, table_path: Path) -> TrackingResult:
        """Write the frame table to `table_path`, and return the participant's samples."""
        outputs = OutputOptions(table=table_path)
        settings = self._session.describe_settings(outputs)
        frame_table = _FrameTableBuilder()
        validation_collector = _TargetSampleCollector(self._targets.validation)
        with (
            closing(Recording(outputs, settings, self._job.study_directory)) as recording,
            closing(self._generate_results()) as results,
        ):
            for frame_result in results:
                recording.write(frame_result)
                frame_table.add_result(frame_result)
                validation_collector.add_result(frame_result)
            settings["calibration"] = describe_profile(self._profile)
        lag = self._refine_lag(frame_table)
        metrics = _compute_metrics(self._profile, self._targets, validation_collector, lag)
        metrics = msgspec.structs.replace(metrics, last_frame_s=frame_table.last_frame_s)
        result = TrackingResult(
            frame_table.build_frames(), metrics, self._job.cache_key, self._job.targets_checksum
        )
        result.frames[:, FIXATION_ID_COLUMN] = _select_measured_fixations(result)
        return result

    def _run_session(self) -> Generator[Result, None, None]:
        source = self._session.open_source(str(self._job.video_path))
        if is_noiseless_example_video(self._job.video_path):
            source = UnflaggedSource(source)
        source_name = self._job.video_path.relative_to(self._job.study_directory).as_posix()
        return self._session.run(source, source_name=source_name)

    def _generate_results(self) -> Generator[Result, None, None]:
        """Yield one result per frame. Those after the calibration have screen points."""
        with closing(self._run_session()) as first_pass:
            calibration_results = self._run_calibration(first_pass)
            if self._targets.starts_with_calibration:
                yield from chain(calibration_results, first_pass)
                return
            deque(calibration_results, maxlen=0)
        yield from self._run_session()

    def _run_calibration(self, results: Iterator[Result]) -> Iterator[Result]:
        """Consume and yield `results` up to the end of the calibration, and set the profile.

        Results within `MAX_LAG_S` of that end may belong to a validation or trial. They are
        buffered, and yielded with the profile applied.
        """
        collector = _TargetSampleCollector(self._targets.calibration)
        frame_table = _FrameTableBuilder()
        identifier = ParticipantIdentifier(self._targets.calibration)
        buffered_results = []
        time_s = 0.0
        for result in results:
            collector.add_result(result)
            frame_table.add_result(result)
            time_s = result.frame.time_s
            if collector.is_near_target(time_s) and not result.frame.repeated:
                identifier.add_result(result)
            if time_s < self._calibration_end_s - MAX_LAG_S:
                yield result
            else:
                buffered_results.append(_drop_pixels(result))
            if time_s > self._calibration_end_s + MAX_LAG_S:
                break
        if self._calibration_end_s > time_s + MAX_LAG_S:
            raise CalibrationError(
                f"The video ends at {time_s:.1f} s, but the log's calibration ends at "
                f"{self._calibration_end_s:.1f} s. {LOG_TIME_ADVICE}"
            )
        if not self._is_identified:
            selector, was_primary = identifier.identify_participant()
            if not was_primary:
                raise _WrongPrimaryUserError(selector)
            self._session.primary_selector = selector
        self._calibration_lag = frame_table.estimate_lag(self._targets.calibration)
        self._profile = self._fit_profile(collector)
        self._session.replace_profile(None, self._profile)
        yield from map(self._session.profiles, buffered_results)

    def _fit_profile(self, collector: "_TargetSampleCollector") -> Profile:
        try:
            samples, _ = collector.extract_samples(self._targets.calibration, self._calibration_lag)
            context = collector.collector.build_context(
                "participant", self._targets.display, None, self._session.capture_settings
            )
            return fit_profile(samples, context, self._session.estimator).profile
        except GazeTargetMismatchError as error:
            raise CalibrationError(
                "The gaze did not follow the calibration targets. Check that log.csv belongs to "
                f"this video. {LOG_TIME_ADVICE}{collector.describe_frozen_frames()}"
            ) from error
        except CalibrationError as error:
            raise CalibrationError(f"{error}{collector.describe_frozen_frames()}") from error

    def _refine_lag(self, frame_table: "_FrameTableBuilder") -> LagEstimate:
        """Estimate the lag from all targets, with the calibration's estimate as the fallback."""
        if not self._targets.validation:
            return self._calibration_lag
        lag = frame_table.estimate_lag(self._targets.calibration + self._targets.validation)
        return self._calibration_lag if lag.lag_s is None else lag


class _TargetSampleCollector:
    """Collects the primary user's samples within `MAX_LAG_S` of any of `trajectories`.

    A frame that is repeated to pad the frame rate counts at most once per target. The repeats of
    a frozen camera do not count.
    """

    def __init__(self, trajectories: Sequence[TargetTrajectory]) -> None:
        self.collector = SampleCollector()
        spans_s = [(trajectory.time_s[0], trajectory.time_s[-1]) for trajectory in trajectories]
        self._remaining_spans_s = deque(sorted(spans_s))
        self._gap_estimator = FrameGapEstimator()
        self._last_measured: Result | None = None
        self._expiry_s = -math.inf
        self._frame_count = 0
        self._frozen_frame_count = 0

    def add_result(self, result: Result) -> None:
        frame = result.frame
        self._frame_count += 1
        if not frame.repeated:
            self._last_measured = result
            self._expiry_s = frame.time_s + self._gap_estimator.update(frame.time_s)
        elif self._last_measured and frame.time_s < self._expiry_s:
            result = replace(self._last_measured, frame=replace(frame, repeated=False))
        else:
            self._frozen_frame_count += 1
            return
        if self.is_near_target(frame.time_s):
            self.collector.write(result)

    def extract_samples(
        self, trajectories: Sequence[TargetTrajectory], lag: LagEstimate
    ) -> tuple[CalibrationSamples, list[Face]]:
        """Return the samples at `trajectories`, and the face of each sample."""
        samples, faces = self.collector.extract_samples(shift_trajectories(trajectories, lag))
        is_distinct = np.ones(len(samples), bool)
        for rows in samples.split_segments():
            is_distinct[rows[1:]] = np.diff(samples.gaze_rad[rows], axis=0).any(1)
        distinct_rows = np.flatnonzero(is_distinct)
        return samples[distinct_rows], [faces[row] for row in distinct_rows]

    def describe_frozen_frames(self) -> str:
        """Return a sentence for an error message if many frames were frozen, or else ""."""
        fraction = self._frozen_frame_count / max(self._frame_count, 1)
        if fraction < _MIN_REPORTED_FROZEN_FRACTION:
            return ""
        return f" The video is frozen: {fraction:.0%} of the frames in its calibration are repeats."

    def is_near_target(self, time_s: float) -> bool:
        """Return whether `time_s` is within `MAX_LAG_S` of a target. Times must not decrease."""
        spans_s = self._remaining_spans_s
        while spans_s and time_s > spans_s[0][1] + MAX_LAG_S:
            spans_s.popleft()
        return bool(spans_s) and time_s >= spans_s[0][0] - MAX_LAG_S


class _FrameTableBuilder:
    """Accumulates the `frames` array of a `TrackingResult`, and the uncorrected gaze points."""

    def __init__(self) -> None:
        self._values = array("d")
        self._gaze_mm = array("d")
        self._last_fixation_id = -1
        self.last_frame_s = 0.0

    def add_result(self, result: Result) -> None:
        """Append a row for `result`, unless its frame is a repeat."""
        self.last_frame_s = result.frame.time_s
        if result.frame.repeated:
            return
        face = result.primary
        if face is None:
            self._values.extend([result.frame.time_s] + [math.nan] * (COLUMN_COUNT - 1))
            self._gaze_mm.extend((math.nan, math.nan))
            return
        fixation = face.event if face.event and face.event.kind == "fixation" else None
        if fixation and fixation.id != self._last_fixation_id:
            self._label_earlier_frames(fixation, result.frame.time_s)
        screen_px = face.screen_px
        self._values.append(result.frame.time_s)
        self._values.extend((math.nan, math.nan) if screen_px is None else screen_px.tolist())
        self._values.append(fixation.id if fixation else math.nan)
        self._values.append(face.blink)
        self._values.extend(face.origin_cam_mm.tolist())
        self._values.extend(face.cam_from_head[:2, 2].tolist())
        self._gaze_mm.extend(intersect_camera_plane(face))

    def build_frames(self) -> Floats:
        return np.array(self._values).reshape(-1, COLUMN_COUNT)

    def estimate_lag(self, trajectories: Sequence[TargetTrajectory]) -> LagEstimate:
        gaze_mm = np.array(self._gaze_mm).reshape(-1, 2)
        return estimate_lag(trajectories, self.build_frames()[:, TIME_COLUMN], gaze_mm)

    def _label_earlier_frames(self, fixation: Event, detection_time_s: float) -> None:
        """Assign the id of `fixation` to the frames from its start to `detection_time_s`.

        If it starts at a repeated frame, the original of that frame is included.
        """
        labelled_time_s = detection_time_s
        offset = len(self._values) - COLUMN_COUNT
        while offset >= 0 and labelled_time_s > fixation.start_s:
            labelled_time_s = self._values[offset + TIME_COLUMN]
            self._values[offset + FIXATION_ID_COLUMN] = fixation.id
            offset -= COLUMN_COUNT
        self._last_fixation_id = fixation.id


def _select_measured_fixations(result: TrackingResult) -> Floats:
    """Return fixation ids that are based on distinct frames only, with NaN for other rows.

    Event detection includes repeated frames. Its fixations are therefore split where the
    camera froze, and discarded if their distinct frames span less than `MIN_FIXATION_S`.
    """
    rows = np.flatnonzero(np.isfinite(result.fixation_id))
    has_new_id = np.diff(result.fixation_id[rows]) != 0
    follows_gap = np.diff(result.time_s[rows]) > result.max_frame_duration_s + 1e-6
    fixation_ids = np.full(len(result.time_s), np.nan)
    for index, segment in enumerate(np.split(rows, np.flatnonzero(has_new_id | follows_gap) + 1)):
        if len(segment) and np.ptp(result.time_s[segment]) >= MIN_FIXATION_S - 1e-6:
            fixation_ids[segment] = index
    return fixation_ids


def _drop_pixels(result: Result) -> Result:
    """Replace the frame's pixels by a zero-stride array of the same shape, to save memory."""
    placeholder = np.broadcast_to(np.uint8(0), result.frame.pixels.shape)
    return replace(result, frame=replace(result.frame, pixels=placeholder))


def _compute_metrics(
    profile: Profile,
    targets: ParticipantTargets,
    collector: _TargetSampleCollector,
    lag: LagEstimate,
) -> TrackingMetrics:
    def measure_accuracy(trajectories: Sequence[TargetTrajectory]) -> AccuracyMeasurement | None:
        try:
            return validate_profile(profile, *collector.extract_samples(trajectories, lag))
        except CalibrationError:  # The targets have no usable samples.
            return None

    validation = measure_accuracy(targets.validation)
    quality = validation.quality if validation else profile.quality
    mm_per_px = math.hypot(*profile.screen.steps_cam_mm[0])
    px_per_deg = math.radians(quality.distance_mm) / mm_per_px
    block_measurements = map(measure_accuracy, targets.validation_blocks)
    drift_px = _compute_drift_px([block for block in block_measurements if block])
    validation_points_px = []
    if validation:
        target_px, gaze_px, _ = validation.get_finite_errors()
        validation_points_px = np.hstack([target_px, gaze_px]).round().tolist()
    return TrackingMetrics(
        accuracy_deg=quality.same_day_accuracy_deg,
        accuracy_px=quality.same_day_accuracy_deg * px_per_deg,
        accuracy_from="validation" if validation else "calibration",
        precision_deg=quality.precision_deg,
        drift_deg=None if drift_px is None else drift_px / px_per_deg,
        lag_s=lag.lag_s,
        shift_s=lag.shift_s,
        distance_mm=quality.distance_mm,
        screen_size_mm=[mm_per_px * length_px for length_px in profile.screen.size_px],
        validation_points_px=validation_points_px,
    )


def _compute_drift_px(blocks: Sequence[AccuracyMeasurement]) -> float | None:
    """Return the largest change in the mean gaze offset from the first block to a later one."""
    offsets_px = []
    for block in blocks:
        target_px, gaze_px, _ = block.get_finite_errors()
        if len(gaze_px):
            offsets_px.append(np.mean(gaze_px - target_px, 0))
    return max((math.dist(offsets_px[0], later) for later in offsets_px[1:]), default=None)
