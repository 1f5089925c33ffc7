"""Compares the default tracking with --exact: python -m benchmarks.shortcuts VIDEO..."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import click
import cv2
import numpy as np

from gazecaps.app.cli.options import EXISTING_FILE, MODEL_TYPE
from gazecaps.app.gaze.estimator import load_estimator
from gazecaps.app.geometry import Floats, compute_angle_between_deg
from gazecaps.app.pipeline import Pipeline
from gazecaps.app.results import Face
from gazecaps.app.sources.names import open_source

_MAX_SAME_FACE_ANGLE_DEG = 2.0
_MIN_SACCADE_DEG = 8.0
_MAX_FRONTAL_ANGLE_DEG = 30.0
_COLUMNS = (
    *("Clip", "Gaze", "p99", "Facing the camera", "p99", "Head", "Origin"),
    *("Saccades late", "Blink frames differ", "Face found later"),
)


@dataclass(frozen=True, slots=True)
class _FacePair:
    """One face in one frame, as each mode measured it."""

    default: Face
    exact: Face


def _pair_faces(
    default_pipeline: Pipeline, exact_pipeline: Pipeline, video: Path
) -> tuple[list[_FacePair | None], int]:
    """Match the first face of `exact_pipeline` in each frame with one of `default_pipeline`.

    Returns the pair or None for each frame, and the number of exact faces that had no match.
    """
    pairs: list[_FacePair | None] = []
    unmatched_count = 0
    with open_source(str(video)) as source:
        for frame in source:
            default_faces = default_pipeline(frame).faces
            exact_faces = exact_pipeline(frame).faces
            pair = _find_pair(default_faces, exact_faces[0]) if exact_faces else None
            pairs.append(pair)
            if exact_faces and pair is None:
                unmatched_count += 1
    return pairs, unmatched_count


def _find_pair(default_faces: Sequence[Face], exact_face: Face) -> _FacePair | None:
    for face in default_faces:
        angle_deg = compute_angle_between_deg(face.origin_cam_mm, exact_face.origin_cam_mm)
        if angle_deg < _MAX_SAME_FACE_ANGLE_DEG:
            return _FacePair(face, exact_face)
    return None


def _get_direction(face: Face | None) -> Floats:
    """Return the gaze direction of `face`, or NaN if there is none."""
    return face.gaze.direction_cam if face and face.gaze else np.full(3, np.nan)


def _is_frontal(face: Face) -> bool:
    angle_deg = compute_angle_between_deg(face.cam_from_head[:, 2], face.origin_cam_mm)
    return bool(angle_deg < _MAX_FRONTAL_ANGLE_DEG)


def _compute_head_difference_deg(pair: _FacePair) -> float:
    rotation_vector, _ = cv2.Rodrigues(pair.default.cam_from_head.T @ pair.exact.cam_from_head)
    return float(np.degrees(np.linalg.norm(rotation_vector)))


def _compute_lateral_difference_mm(pair: _FacePair) -> float:
    """Return the distance between the two gaze origins, after scaling them to the same depth."""
    default_mm = pair.default.origin_cam_mm
    exact_mm = pair.exact.origin_cam_mm
    return float(np.linalg.norm(default_mm * exact_mm[2] / default_mm[2] - exact_mm))


def _format_gaze_cells(differences_deg: Floats) -> list[str]:
    mean_deg = np.nanmean(differences_deg)
    return [f"{mean_deg:.2f}°", f"{np.nanpercentile(differences_deg, 99):.1f}°"]


def _format_saccade_cell(default_directions: Floats, exact_directions: Floats) -> str:
    """Count the saccades in which the default mode moved less than half as far in that frame."""
    default_steps_deg = compute_angle_between_deg(default_directions[1:], default_directions[:-1])
    exact_steps_deg = compute_angle_between_deg(exact_directions[1:], exact_directions[:-1])
    is_saccade = exact_steps_deg > _MIN_SACCADE_DEG
    is_late = is_saccade & (default_steps_deg < exact_steps_deg / 2)
    return f"{is_late.sum()} of {is_saccade.sum()}"


def _format_cells(frame_pairs: list[_FacePair | None]) -> list[str]:
    """Return the table cells that compare the two modes on the matched faces."""
    default_directions = np.array(
        [_get_direction(pair.default if pair else None) for pair in frame_pairs]
    )
    exact_directions = np.array(
        [_get_direction(pair.exact if pair else None) for pair in frame_pairs]
    )
    differences_deg = compute_angle_between_deg(default_directions, exact_directions)
    is_frontal = [pair is not None and _is_frontal(pair.exact) for pair in frame_pairs]
    pairs = [pair for pair in frame_pairs if pair]
    blink_mismatch_count = sum(pair.default.blink != pair.exact.blink for pair in pairs)
    return [
        *_format_gaze_cells(differences_deg),
        *_format_gaze_cells(differences_deg[is_frontal]),
        f"{np.mean([_compute_head_difference_deg(pair) for pair in pairs]):.2f}°",
        f"{np.mean([_compute_lateral_difference_mm(pair) for pair in pairs]):.2f} mm",
        _format_saccade_cell(default_directions, exact_directions),
        f"{blink_mismatch_count} of {sum(pair.exact.blink for pair in pairs)}",
    ]


@click.command()
@click.argument("videos", type=EXISTING_FILE, nargs=-1, required=True)
@click.option("--model", type=MODEL_TYPE)
@click.option("--exact-model", type=MODEL_TYPE)
def main(videos: tuple[Path, ...], model: Path | None, exact_model: Path | None) -> None:
    """Compare both modes. For an int8 --model, pass its float32 version as --exact-model."""
    cv2.setNumThreads(1)
    default_pipeline = Pipeline(load_estimator(model))
    exact_pipeline = Pipeline(load_estimator(exact_model or model), exact=True)
    print("|", " | ".join(_COLUMNS), "|")
    print("|---" * len(_COLUMNS) + "|")
    for video in videos:
        pairs, unmatched_count = _pair_faces(default_pipeline, exact_pipeline, video)
        cells = [video.name, *_format_cells(pairs), f"{unmatched_count} of {len(pairs)}"]
        print("|", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
