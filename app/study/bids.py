"""Exports a study as a BIDS 1.11 eye-tracking dataset."""

import csv
import gzip
import io
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from gazecaps import __version__
from gazecaps.app.outputs.csv_file import escape_formula
from gazecaps.app.study.participant import Participant
from gazecaps.app.study.tracking_result import TrackingMetrics, TrackingResult

_TASK_NAME = "study"
_MAX_LABEL_LENGTH = 64
_SAMPLE_INTERVALS_MS = (50, 25, 20, 10, 5)
"""Each divides 100 ms, as the default settings of fixation detectors require."""
_README = """Webcam eye tracking, estimated by GazeCaps.

Gaze is in screen pixels from the top left, and is not smoothed. Each sample holds the latest
video frame, so the sampling frequency is at least the camera's frame rate. participants.tsv has
each participant's accuracy, and whether they met the study's quality limits.
"""


def assign_subject_labels(participant_names: Iterable[str]) -> dict[str, str]:
    """Map each name to an alphanumeric BIDS label that is unique regardless of case.

    >>> assign_subject_labels(["p_1", "P1", "Zoë", "?"])
    {'p_1': 'sub-p1', 'P1': 'sub-P1n2', 'Zoë': 'sub-Zo', '?': 'sub-x'}
    """
    labels = {}
    used_labels = set()
    for name in participant_names:
        stem = re.sub("[^A-Za-z0-9]", "", name.removeprefix("sub-"))[:_MAX_LABEL_LENGTH] or "x"
        label = f"sub-{stem}"
        suffix_number = 1
        while label.lower() in used_labels:
            suffix_number += 1
            label = f"sub-{stem}n{suffix_number}"
        labels[name] = label
        used_labels.add(label.lower())
    return labels


def build_dataset_files(
    title: str, quality_rows: Sequence[dict[str, Any]], labels: Mapping[str, str]
) -> dict[str, bytes]:
    """Return the content of the dataset's top-level files, by relative path."""
    description = {
        "Name": title or "Study",
        "BIDSVersion": "1.11.0",
        "DatasetType": "raw",
        "GeneratedBy": [{"Name": "GazeCaps", "Version": __version__}],
    }
    column_descriptions = {
        "study_id": {"Description": "The name of the participant's directory in the study"},
        "accuracy": {"Description": "The mean gaze error at targets", "Units": "deg"},
        "included": {"Description": "1 if the study's quality limits were met"},
    }
    rows = [
        (
            labels[row["participant"]],
            _format_text_cell(row["participant"]),
            f"{row['accuracy_deg']:.2f}",
            int(row["included"]),
        )
        for row in quality_rows
    ]
    return {
        "dataset_description.json": _encode_json(description),
        "README": _README.encode(),
        "participants.tsv": _encode_tsv([("participant_id", *column_descriptions), *rows]),
        "participants.json": _encode_json(column_descriptions),
    }


def build_participant_files(
    label: str, participant: Participant, result: TrackingResult
) -> dict[str, bytes]:
    """Return the content of one participant's files, by relative path."""
    task_stem = f"{label}/beh/{label}_task-{_TASK_NAME}"
    recording_stem = f"{task_stem}_recording-eye1"
    interval_ms = _select_sample_interval_ms(result.frame_interval_s)
    files = {
        f"{recording_stem}_physio.tsv.gz": _compress_gzip(_encode_samples(result, interval_ms)),
        f"{recording_stem}_physio.json": _encode_sample_metadata(result.metrics, interval_ms),
        f"{task_stem}_events.tsv": _encode_screen_events(participant, result.metrics.shift_s),
        f"{task_stem}_events.json": _encode_screen_metadata(participant, result.metrics),
    }
    if eye_events := _list_eye_events(result):
        metadata = {
            "TaskName": _TASK_NAME,
            "Columns": ["onset", "duration", "trial_type"],
            "Description": "Fixations by dispersion, and blinks",
            "OnsetSource": "timestamp",
        }
        files[f"{recording_stem}_physioevents.tsv.gz"] = _compress_gzip(_encode_tsv(eye_events))
        files[f"{recording_stem}_physioevents.json"] = _encode_json(metadata)
    return files


def _select_sample_interval_ms(frame_interval_s: float) -> int:
    """Return the longest supported interval that does not exceed the frame interval."""
    for interval_ms in _SAMPLE_INTERVALS_MS:
        if interval_ms <= 1001 * frame_interval_s:
            return interval_ms
    return _SAMPLE_INTERVALS_MS[-1]


def _encode_samples(result: TrackingResult, interval_ms: int) -> bytes:
    """Resample the screen points at `interval_ms` with a zero-order hold, as TSV."""
    timestamps_ms = np.arange(0, round(1000 * result.end_s[-1]), interval_ms)
    rows = np.searchsorted(result.time_s, timestamps_ms / 1000 + 1e-6, "right") - 1
    is_covered = timestamps_ms / 1000 < result.end_s[rows] + 1e-6
    cells = [f"{x:.1f}\t{y:.1f}".replace("nan", "n/a") for x, y in result.screen_px.tolist()]
    cells.append("n/a\tn/a")  # Index -1, for timestamps that no frame covers.
    cell_indices = np.where(is_covered, rows, -1)
    lines = (
        f"{timestamp_ms}\t{cells[index]}\n"
        for timestamp_ms, index in zip(timestamps_ms.tolist(), cell_indices.tolist(), strict=True)
    )
    return "".join(lines).encode()


def _encode_sample_metadata(metrics: TrackingMetrics, interval_ms: int) -> bytes:
    metadata = {
        "TaskName": _TASK_NAME,
        "SamplingFrequency": 1000 / interval_ms,
        "StartTime": 0,
        "Columns": ["timestamp", "x_coordinate", "y_coordinate"],
        "PhysioType": "eyetrack",
        "RecordedEye": "cyclopean",
        "SampleCoordinateSystem": "gaze-on-screen",
        "Manufacturer": "GazeCaps",
        "SoftwareVersions": __version__,
        "AverageCalibrationError": round(metrics.accuracy_deg, 2),
        "timestamp": {"Description": "Since the video's first frame", "Units": "ms"},
        "x_coordinate": {"Description": "From the screen's left", "Units": "pixel"},
        "y_coordinate": {"Description": "From the screen's top", "Units": "pixel"},
    }
    return _encode_json(metadata)


def _encode_screen_events(participant: Participant, shift_s: float) -> bytes:
    """Return the trials and targets on the video's clock, as TSV."""
    events = [
        (trial.start_s, trial.end_s, "trial", _format_text_cell(trial.stimulus.name))
        for trial in participant.trials
    ]
    for kind, trajectories in (
        ("calibration", participant.targets.calibration),
        ("validation", participant.targets.validation),
    ):
        events += [(target.time_s[0], target.time_s[-1], kind, "n/a") for target in trajectories]
    rows = [
        (f"{start_s + shift_s:.3f}", f"{end_s - start_s:.3f}", kind, stimulus_name)
        for start_s, end_s, kind, stimulus_name in sorted(events)
    ]
    return _encode_tsv([("onset", "duration", "trial_type", "stimulus"), *rows])


def _encode_screen_metadata(participant: Participant, metrics: TrackingMetrics) -> bytes:
    display = participant.targets.display
    size_mm = display.size_mm or metrics.screen_size_mm
    metadata = {
        "TaskName": _TASK_NAME,
        "StimulusPresentation": {
            "ScreenDistance": round(metrics.distance_mm / 1000, 3),
            "ScreenOrigin": ["top", "left"],
            "ScreenResolution": display.size_px,
            "ScreenSize": [round(length_mm / 1000, 4) for length_mm in size_mm],
        },
        "stimulus": {"Description": "A file in the study's stimuli, fitted to the screen"},
    }
    return _encode_json(metadata)


def _list_eye_events(result: TrackingResult) -> list[tuple[int, str, str]]:
    """Return the onset in ms, the duration in seconds and the type of each fixation and blink."""
    is_blink = result.blink
    # Blinks have no ids. Consecutive blink frames share the count of the other frames before them.
    event_ids = np.where(is_blink, np.cumsum(~is_blink), result.fixation_id)
    event_rows = np.flatnonzero(np.isfinite(event_ids)).tolist()
    events = []
    for (blink, _), group in groupby(event_rows, lambda row: (is_blink[row], event_ids[row])):
        rows = list(group)
        start_s = result.time_s[rows[0]]
        duration_s = result.end_s[rows[-1]] - start_s
        events.append(
            (round(1000 * start_s), f"{duration_s:.3f}", "blink" if blink else "fixation")
        )
    return events


def _format_text_cell(text: str) -> str:
    """Escape formulas in `text`, and replace control characters, which BIDS does not allow."""
    return escape_formula(re.sub("[\x00-\x1f]", " ", text))


def _encode_json(content: Mapping[str, Any]) -> bytes:
    return json.dumps(content, indent=2).encode()


def _encode_tsv(rows: Iterable[Iterable[object]]) -> bytes:
    buffer = io.StringIO()
    csv.writer(buffer, delimiter="\t", lineterminator="\n").writerows(rows)
    return buffer.getvalue().encode(errors="backslashreplace")


def _compress_gzip(content: bytes) -> bytes:
    return gzip.compress(content, 3, mtime=0)
