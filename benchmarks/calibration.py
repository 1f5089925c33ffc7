"""Calibrated error on real people: python -m benchmarks.calibration DATA --frames REPOSITORY...

Each person's first runs are used for calibration, and all their later runs for testing.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import click
import cv2
import numpy as np

from benchmarks.screen_targets import estimate_labelled_faces
from gazecaps.app.calibration.fitting import CalibrationContext, fit_profile
from gazecaps.app.calibration.personal_model import POSE_SIZE, PersonalModel
from gazecaps.app.calibration.profile import Display, Profile
from gazecaps.app.calibration.samples import CalibrationSamples
from gazecaps.app.cli.options import EXISTING_PATH, MODEL_TYPE
from gazecaps.app.errors import CalibrationError
from gazecaps.app.gaze.estimator import GazeEstimator, load_estimator
from gazecaps.app.geometry import Floats, compute_angle_between_deg
from gazecaps.app.geometry.camera import CalibratedLens
from gazecaps.app.results import Face
from gazecaps.export.evaluation.labels import GazeLabel

_CALIBRATION_RUN_COUNTS = {
    "laptop-grid": (1, 4, 8),
    "desktop-pursuit": (1, 4, 8),
    "video-pursuit": (1, 2, 4),
}
_SCREEN_WIDTH_PX = 1500
"""The runs have different resolutions, so all targets are rescaled to this width."""
_VIDEO_RUN_S = 6.7
_VIDEO_RUN_COUNT = 6

LabelledFace = tuple[GazeLabel, Face]


@dataclass(frozen=True, slots=True)
class CalibrationErrors:
    """Mean errors on the test runs, in degrees or in percent of the screen width."""

    offset_only: float
    personal_model: float
    reported_accuracy_deg: float


def get_target_px(label: GazeLabel) -> Floats:
    assert label.screen_point is not None
    return label.screen_point * _SCREEN_WIDTH_PX


def build_samples(labelled_faces: Sequence[LabelledFace]) -> CalibrationSamples:
    """Return samples in which each frame is a separate segment."""
    faces = [face for _, face in labelled_faces]
    targets_px = np.array([get_target_px(label) for label, _ in labelled_faces])
    return CalibrationSamples.from_faces(faces, targets_px, np.arange(len(faces)))


def build_context(label: GazeLabel, face: Face) -> CalibrationContext:
    row = label.row
    height_px = round(
        _SCREEN_WIDTH_PX * row.parse_number("screen_h_px") / row.parse_number("screen_w_px")
    )
    size_mm = None
    if label.screen_w_mm:
        size_mm = (label.screen_w_mm, label.screen_w_mm * height_px / _SCREEN_WIDTH_PX)
    display = Display("", (_SCREEN_WIDTH_PX, height_px), size_mm)
    return CalibrationContext("", "", CalibratedLens(face.camera, (640, 480)), display)


def build_offset_profile(profile: Profile, samples: CalibrationSamples) -> Profile:
    """Return a baseline with the screen of `profile` that removes only the mean error."""
    errors_rad = samples.compute_target_angles_rad(profile.screen) - samples.gaze_rad
    model = PersonalModel(
        offset_rad=errors_rad.mean(axis=0),
        pose_range=np.zeros((3, POSE_SIZE)),
        pose_weights=np.zeros((POSE_SIZE, 2)),
        mean_features=np.zeros(0),
        feature_weights=np.zeros((2, 0)),
        feature_radius=1.0,
    )
    return replace(profile, correction=model)


def measure_error(profile: Profile, labelled_faces: Sequence[LabelledFace]) -> float:
    """Return the mean error in degrees, or in percent of the width if the size is unknown."""
    errors = []
    for label, face in labelled_faces:
        point_px = profile.correct_face(face).screen_px
        if point_px is None:
            continue
        predicted_label = replace(label, screen_point=point_px / _SCREEN_WIDTH_PX)
        predicted_cam = predicted_label.compute_true_direction(face.origin_cam_mm)
        expected_cam = label.compute_true_direction(face.origin_cam_mm)
        if predicted_cam is None or expected_cam is None:
            distance_px = float(np.linalg.norm(point_px - get_target_px(label)))
            errors.append(100 * distance_px / _SCREEN_WIDTH_PX)
        else:
            errors.append(float(compute_angle_between_deg(predicted_cam, expected_cam)))
    return float(np.mean(errors))


def evaluate_calibration(
    calibration_faces: Sequence[LabelledFace],
    test_faces: Sequence[LabelledFace],
    estimator: GazeEstimator,
) -> CalibrationErrors:
    samples = build_samples(calibration_faces)
    profile = fit_profile(samples, build_context(*calibration_faces[0]), estimator).profile
    return CalibrationErrors(
        offset_only=measure_error(build_offset_profile(profile, samples), test_faces),
        personal_model=measure_error(profile, test_faces),
        reported_accuracy_deg=profile.quality.accuracy_deg,
    )


def split_runs(table: str, labelled_faces: Sequence[LabelledFace]) -> list[list[LabelledFace]]:
    """Split one person's frames into runs.

    Each pursuit video sweeps only one axis, so a run is the same time slice of all the videos.
    """
    if table == "video-pursuit":
        run_ids: list[object] = [
            label.row.parse_number("time_s") // _VIDEO_RUN_S for label, _ in labelled_faces
        ]
        runs: dict[object, list[LabelledFace]] = {index: [] for index in range(_VIDEO_RUN_COUNT)}
    else:
        run_ids = [label.run for label, _ in labelled_faces]
        runs = {run_id: [] for run_id in run_ids}
    for run_id, labelled_face in zip(run_ids, labelled_faces, strict=True):
        if run_id in runs:
            runs[run_id].append(labelled_face)
    return list(runs.values())


def format_result(runs: list[list[LabelledFace]], run_count: int, estimator: GazeEstimator) -> str:
    """Calibrate on the first `run_count` runs, and return the table cells of the result."""
    calibration_faces = [labelled_face for run in runs[:run_count] for labelled_face in run]
    test_faces = [labelled_face for run in runs[run_count:] for labelled_face in run]
    try:
        errors = evaluate_calibration(calibration_faces, test_faces, estimator)
    except CalibrationError as error:
        return str(error)
    return (
        f"{errors.offset_only:.2f} | {errors.personal_model:.2f} | "
        f"{errors.reported_accuracy_deg:.1f}°"
    )


@click.command()
@click.argument("data", type=EXISTING_PATH)
@click.option("--frames", type=EXISTING_PATH, multiple=True, required=True)
@click.option("--model", type=MODEL_TYPE)
@click.option(
    "--table",
    "tables",
    type=click.Choice(list(_CALIBRATION_RUN_COUNTS)),
    multiple=True,
    default=list(_CALIBRATION_RUN_COUNTS),
)
def main(data: Path, frames: tuple[Path, ...], model: Path | None, tables: tuple[str, ...]) -> None:
    cv2.setNumThreads(1)
    estimator = load_estimator(model)
    print("| Set | Person | Runs | Offset only | Personal model | Reported |")
    for table in tables:
        faces_by_person: dict[str, list[LabelledFace]] = {}
        for label, face in estimate_labelled_faces(data, table, frames, estimator):
            if face and face.gaze:
                faces_by_person.setdefault(label.person, []).append((label, face))
        for person, labelled_faces in faces_by_person.items():
            runs = split_runs(table, labelled_faces)
            for run_count in _CALIBRATION_RUN_COUNTS[table]:
                cells = format_result(runs, run_count, estimator)
                print(f"| {table} | {person} | {run_count} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
