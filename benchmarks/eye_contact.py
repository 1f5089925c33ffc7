"""Measures how often `looks_at` is `camera`, for faces that do and do not look at the lens.

python -m benchmarks.eye_contact DATA --frames REPOSITORY...
"""

from pathlib import Path

import click
import numpy as np

from benchmarks.breakdown import load_held_out_portraits
from benchmarks.screen_targets import estimate_labelled_faces
from gazecaps.app.gaze.attention import CAMERA_TARGET
from gazecaps.app.gaze.estimator import load_estimator
from gazecaps.app.geometry import compute_angle_between_deg
from gazecaps.app.pipeline import Pipeline
from gazecaps.export.evaluation.metrics import estimate_nearest_face

_MIN_OFFSET_DEG = 15
_EXISTING_PATH = click.Path(exists=True, path_type=Path)


@click.command()
@click.argument("data_directory", metavar="DATA", type=_EXISTING_PATH)
@click.option("--frames", "repositories", type=_EXISTING_PATH, multiple=True, required=True)
@click.option("--model", "model_path", type=_EXISTING_PATH)
def main(data_directory: Path, repositories: tuple[Path, ...], model_path: Path | None) -> None:
    estimator = load_estimator(model_path)
    pipeline = Pipeline(estimator)
    faces_by_group = {
        f"Held-out {name} portraits": [
            estimate_nearest_face(pipeline, image, None)
            for image in load_held_out_portraits(data_directory / "portraits" / name)
        ]
        for name in ("london", "congress")
    }
    labelled_faces = estimate_labelled_faces(data_directory, "laptop-grid", repositories, estimator)
    for label, face in labelled_faces:
        true_direction = label.compute_true_direction(face.origin_cam_mm) if face else None
        if face is None or true_direction is None:
            continue
        if compute_angle_between_deg(true_direction, -face.origin_cam_mm) >= _MIN_OFFSET_DEG:
            group = f"Person {label.person}, {_MIN_OFFSET_DEG}° or more from the lens"
            faces_by_group.setdefault(group, []).append(face)
    for group, faces in faces_by_group.items():
        fraction = np.mean([face is not None and face.looks_at == CAMERA_TARGET for face in faces])
        print(f"| {group} | {len(faces)} | {fraction:.0%} |")


if __name__ == "__main__":
    main()
