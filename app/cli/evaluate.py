import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import click

from gazecaps.app.cli.options import (
    EXISTING_DIRECTORY,
    EXISTING_PATH,
    add_session_options,
    open_session,
    print_warning,
)
from gazecaps.app.errors import DataError

if TYPE_CHECKING:
    from gazecaps.app.gaze.model import GazeModel
    from gazecaps.app.session.options import SessionOptions
    from gazecaps.export.evaluation.recordings import CalibrationProtocol

Report = dict[str, Any]
"""The overall metrics by JSON key, and under "people" the same metrics for each person."""

# The title and format of each metric that the text table shows, if the report has a value for it.
_COLUMNS = {
    "frames": ("frames", "{}"),
    "gaze_fraction": ("with gaze", "{:.1%}"),
    "uncalibrated_deg": ("uncalibrated", "{:.2f}°"),
    "screen_percent": ("screen", "{:.2f}%"),
    "offset_removed_deg": ("offset removed", "{:.2f}°"),
    "pitch_slope": ("pitch slope", "{:.2f}"),
    "yaw_slope": ("yaw slope", "{:.2f}"),
    "calibrated_deg": ("calibrated", "{:.2f}°"),
    "reported_deg": ("reported", "{:.2f}°"),
    "pictures": ("crops", "{}"),
    "error_deg": ("crop error", "{:.2f}°"),
}


@click.command()
@click.argument("labels_path", metavar="LABELS", type=EXISTING_PATH)
@click.option(
    "--frames",
    "frame_directories",
    type=EXISTING_DIRECTORY,
    multiple=True,
    help="The directory or git repository with the frames.  [default: the table's directory]",
)
@click.option(
    "--calibration-frames",
    "calibration_frame_count",
    type=click.IntRange(5),
    metavar="N",
    help="MPIIFaceGaze: also calibrate on N frames of each person, and test on other frames.",
)
@click.option(
    "--calibration-days",
    type=click.Choice(["one", "all"]),
    help="Take those frames from one day and test on the other days, or take them from all days.  "
    "[default: one]",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
@add_session_options
def evaluate(
    labels_path: Path,
    frame_directories: tuple[Path, ...],
    calibration_frame_count: int | None,
    calibration_days: Literal["one", "all"] | None,
    as_json: bool,
    setup: "SessionOptions",
) -> None:
    """Measure a model's error on labelled frames.

    LABELS is a CSV or a public dataset's directory. Each row of a CSV names a frame (file, or a
    git blob) and gives its true gaze (pitch_deg, yaw_deg) or its target (x_px, y_px, screen_w_px,
    and screen_w_mm if known). The columns person, run and fov_deg are optional.

    A CSV's frames and MPIIFaceGaze's uncropped frames go through the whole pipeline, with any
    model. The other datasets are read as face crops, which need a model such as `paper`. People
    that the model was trained on are excluded.
    """
    from gazecaps.app.sources.framing import Framing
    from gazecaps.export.datasets import mpii_raw
    from gazecaps.export.datasets.layouts import detect_public_dataset
    from gazecaps.export.evaluation.recordings import CalibrationProtocol

    reader, root = detect_public_dataset(labels_path) or (None, labels_path)
    if calibration_days and not calibration_frame_count:
        raise click.UsageError(
            f"--calibration-days {calibration_days} needs --calibration-frames N."
        )
    if calibration_frame_count and reader is not mpii_raw:
        raise click.UsageError(
            f"--calibration-frames requires MPIIFaceGaze's uncropped frames, got {labels_path}."
        )
    if labels_path.is_dir() and setup.framing != Framing():
        raise click.UsageError(
            f"--crop, --rotate, --mirror and --grid apply only to a CSV, got {labels_path}."
        )

    if reader is mpii_raw:
        protocol = None
        if calibration_frame_count:
            protocol = CalibrationProtocol(calibration_frame_count, calibration_days or "one")
        report, model = _evaluate_mpiifacegaze(root, protocol, setup)
    elif labels_path.is_dir():
        report, model = _evaluate_face_crops(labels_path, setup)
    else:
        report, model = _evaluate_table(labels_path, frame_directories, setup)
    if as_json:
        click.echo(json.dumps(report | {"provider": model.provider}, indent=2))
    else:
        click.echo(f"Evaluated on the {model.device_name}.\n{_format_report(report)}")


def _evaluate_mpiifacegaze(
    root: Path, protocol: "CalibrationProtocol | None", setup: "SessionOptions"
) -> tuple[Report, "GazeModel"]:
    """Score the whole pipeline. A whole-face model is also scored on the dataset's own crops."""
    from gazecaps.export.datasets import mpii_raw
    from gazecaps.export.datasets.layouts import append_layout_to_errors, open_dataset
    from gazecaps.export.datasets.scoring import score_model
    from gazecaps.export.evaluation.recordings import average_recording_scores, score_recording

    with append_layout_to_errors(mpii_raw):
        recordings = mpii_raw.read_recordings(root, with_screens=protocol is not None)
    session = open_session(setup)
    model = session.estimator.model
    people = {recording.person for recording in recordings}
    test_people = _select_test_people(model, [mpii_raw.NAME], people, root)
    scores = {
        recording.person: score_recording(recording, session, protocol)
        for recording in recordings
        if recording.person in test_people
    }
    report = _build_report(average_recording_scores(list(scores.values())), scores, root)
    if protocol and report["calibrated_deg"] is None:
        raise DataError(
            f"No person in {root} could be calibrated and tested with --calibration-frames "
            f"{protocol.frame_count} and --calibration-days {protocol.days}."
        )
    if not model.crop.is_eye_crop:
        crop_report = score_model(open_dataset(root), model)
        for person, crop_score in crop_report.pop("people").items():
            report["people"][person] |= crop_score
        report |= crop_report
    return report, model


def _evaluate_face_crops(directory: Path, setup: "SessionOptions") -> tuple[Report, "GazeModel"]:
    from gazecaps.export.datasets.layouts import open_dataset
    from gazecaps.export.datasets.scoring import score_model

    dataset = open_dataset(directory)
    model = open_session(setup).estimator.model
    return score_model(dataset, model), model


def _evaluate_table(
    table_path: Path, frame_directories: Sequence[Path], setup: "SessionOptions"
) -> tuple[Report, "GazeModel"]:
    from tqdm import tqdm

    from gazecaps.app.geometry.camera import FieldOfView
    from gazecaps.app.sources.frame import Frame
    from gazecaps.export.evaluation.labels import load_frame, read_labels
    from gazecaps.export.evaluation.leakage import get_qualified_table_name
    from gazecaps.export.evaluation.metrics import average_scores, get_gaze_ray, score_people

    labels = read_labels(table_path)
    session = open_session(setup)
    model = session.estimator.model
    dataset_names = [table_path.name, get_qualified_table_name(table_path)]
    people = {label.person for label in labels}
    test_people = _select_test_people(model, dataset_names, people, table_path)
    test_labels = [label for label in labels if label.person in test_people]
    labelled_rays = []
    for label in tqdm(test_labels, unit=" frames", disable=None, delay=0.3):
        image = load_frame(label.row, frame_directories or [table_path.parent])
        lens = FieldOfView(label.fov_deg) if label.fov_deg else setup.lens
        result = session.fork_session(lens=lens).process_frame(Frame(image, still=True))
        labelled_rays.append((label, get_gaze_ray(result.nearest)))
    scores = score_people(labelled_rays)
    return _build_report(average_scores(list(scores.values())), scores, table_path), model


def _select_test_people(
    model: "GazeModel", dataset_names: Sequence[str], people: set[str], labels_path: Path
) -> set[str]:
    """Return `people` without the training subjects of `model`, and warn about any excluded."""
    from gazecaps.export.evaluation.leakage import find_training_people

    training_people = set[str]()
    for name in dataset_names:
        training_people |= find_training_people(model.info.training, name, people)
    if training_people == people:
        advice = " If the subjects differ, assign distinct names in a `person` column."
        raise DataError(
            f"The model was trained on everyone in {labels_path}."
            + (advice if labels_path.is_file() else "")
        )
    if training_people:
        names = ", ".join(sorted(training_people))
        print_warning(f"Excluded, because the model was trained on them: {names}.")
    return people - training_people


def _build_report(mean_score: Any, scores: Mapping[str, Any], labels_path: Path) -> Report:
    """Convert `mean_score` and `scores` to a report. Raise DataError if no frame has a gaze."""
    if not mean_score.with_gaze:
        raise DataError(f"No face with open eyes was detected in any frame of {labels_path}.")
    people = {person: asdict(score) for person, score in scores.items()}
    return asdict(mean_score) | {"people": people}


def _format_report(report: Report) -> str:
    """Format a row for each person and, if there are several, a row of overall metrics."""
    rows = list(report["people"].items())
    if len(rows) > 1:
        rows.append(("overall", report))
    keys = [key for key in _COLUMNS if _get_metric(report, key) is not None]
    lines = [["person", *(_COLUMNS[key][0] for key in keys)]]
    for name, metrics in rows:
        lines.append([name, *(_format_metric(metrics, key) for key in keys)])
    name_width, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    return "\n".join(
        "  ".join([name.ljust(name_width), *map(str.rjust, cells, widths)])
        for name, *cells in lines
    )


def _get_metric(metrics: Report, key: str) -> float | None:
    if key == "gaze_fraction" and "frames" in metrics:
        return metrics["with_gaze"] / metrics["frames"]
    return metrics.get(key)


def _format_metric(metrics: Report, key: str) -> str:
    value = _get_metric(metrics, key)
    return "-" if value is None else _COLUMNS[key][1].format(value)
