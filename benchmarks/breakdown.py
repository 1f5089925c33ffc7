"""Gaze error on real people, by group: python -m benchmarks.breakdown DATA --frames REPOSITORY"""

from collections.abc import Iterator
from pathlib import Path

import click
import cv2
import numpy as np

from gazecaps.app.cli.options import EXISTING_DIRECTORY, MODEL_TYPE
from gazecaps.app.gaze.estimator import load_estimator
from gazecaps.app.geometry import Floats, Image, compute_angle_between_deg
from gazecaps.app.pipeline import Pipeline
from gazecaps.app.results import Face
from gazecaps.app.sources.image_io import read_image
from gazecaps.app.sources.listing import list_files
from gazecaps.export.evaluation.labels import GazeLabel, load_frame, read_labels
from gazecaps.export.evaluation.metrics import estimate_nearest_face
from gazecaps.export.training.data.portraits import is_held_out

GroupErrors = Iterator[tuple[str, Floats]]
"""Each group's name, and the error of each image in degrees: NaN if it has no gaze."""

WEBCAM_FOV_DEG = 56.0
_CHEEK_LANDMARKS = [50, 101, 118, 205, 280, 330, 347, 425]
_LONDON_PX_PER_MM = 2.4


def downscale_image(image: Image, factor: float) -> Image:
    return cv2.resize(image, None, fx=factor, fy=factor, interpolation=cv2.INTER_AREA)


def load_held_out_portraits(directory: Path) -> list[Image]:
    """Read the portraits in `directory` that training never uses."""
    return [read_image(path) for path in list_files(directory) if is_held_out(path.name)]


def measure_webcam_groups(
    pipeline: Pipeline, data_directory: Path, repository: Path
) -> GroupErrors:
    """Group each laptop-grid person's frames by head rotation and by resolution."""
    labels = read_labels(data_directory / "screen-targets/laptop-grid.csv")
    for person in sorted({label.person for label in labels}):
        rows = [
            _measure_webcam_frame(pipeline, load_frame(label.row, [repository]), label)
            for label in labels
            if label.person == person
        ]
        errors_deg, half_size_errors_deg, rotations_deg = np.array(rows).T
        yield f"Person {person}, head within 10° of the camera", errors_deg[rotations_deg < 10]
        yield f"Person {person}, head beyond 10°", errors_deg[rotations_deg >= 10]
        yield f"Person {person}, downscaled to 320x240", half_size_errors_deg


def measure_portrait_groups(pipeline: Pipeline, data_directory: Path) -> GroupErrors:
    """Group the held-out portraits by resolution, head rotation and cheek brightness."""
    london_images = load_held_out_portraits(data_directory / "portraits/london")
    congress_images = load_held_out_portraits(data_directory / "portraits/congress")
    for factor in (1, 1 / 2, 1 / 4, 1 / 6):
        images = (downscale_image(image, factor) for image in london_images)
        faces = (estimate_nearest_face(pipeline, image, None) for image in images)
        errors_deg = np.array([_compute_error_deg(face) for face in faces])
        yield f"London at {_LONDON_PX_PER_MM * factor:.1f} px/mm", errors_deg

    rows = []
    for image in london_images + congress_images:
        if face := estimate_nearest_face(pipeline, image, None):
            x, y = face.landmarks_px[_CHEEK_LANDMARKS].round().astype(int).T
            rows.append([_compute_error_deg(face), image[y, x].mean(), _compute_rotation_deg(face)])
    errors_deg, cheek_brightness, rotations_deg = np.array(rows).T
    yield "All portraits, head within 10°", errors_deg[rotations_deg < 10]
    yield "All portraits, head beyond 10°", errors_deg[rotations_deg >= 10]
    terciles = np.array_split(errors_deg[cheek_brightness.argsort()], 3)
    for name, tercile in zip(("darkest", "middle", "lightest"), terciles, strict=True):
        yield f"All portraits, {name} third of cheeks", tercile


def _measure_webcam_frame(pipeline: Pipeline, image: Image, label: GazeLabel) -> list[float]:
    """Return the error at full size, the error at half size, and the head rotation."""
    face = estimate_nearest_face(pipeline, image, WEBCAM_FOV_DEG)
    half_size_face = estimate_nearest_face(pipeline, downscale_image(image, 0.5), WEBCAM_FOV_DEG)
    rotation_deg = _compute_rotation_deg(face) if face else np.nan
    return [
        _compute_error_deg(face, label),
        _compute_error_deg(half_size_face, label),
        rotation_deg,
    ]


def _compute_error_deg(face: Face | None, label: GazeLabel | None = None) -> float:
    """Return the gaze error against `label`, or if it is None, the line to the camera."""
    if face is None or face.gaze is None:
        return np.nan
    origin_mm = face.origin_cam_mm
    true_direction = label.compute_true_direction(origin_mm) if label else -origin_mm
    assert true_direction is not None
    return float(compute_angle_between_deg(face.gaze.direction_cam, true_direction))


def _compute_rotation_deg(face: Face) -> float:
    """Return the angle by which the head is rotated away from the camera."""
    return float(compute_angle_between_deg(face.cam_from_head[:, 2], face.origin_cam_mm))


@click.command()
@click.argument("data_directory", metavar="DATA", type=EXISTING_DIRECTORY)
@click.option("--frames", "repository", type=EXISTING_DIRECTORY, required=True)
@click.option("--model", type=MODEL_TYPE)
def main(data_directory: Path, repository: Path, model: Path | None) -> None:
    """Run the benchmark on DATA (see docs/development.md) and the laptop-grid --frames."""
    pipeline = Pipeline(load_estimator(model))
    print("| Group | Images | With a gaze | Mean error |\n|---|---|---|---|")
    for name, errors_deg in (
        *measure_webcam_groups(pipeline, data_directory, repository),
        *measure_portrait_groups(pipeline, data_directory),
    ):
        gaze_count = np.isfinite(errors_deg).sum()
        print(f"| {name} | {len(errors_deg)} | {gaze_count} | {np.nanmean(errors_deg):.1f}° |")


if __name__ == "__main__":
    main()
