"""Converts MediaPipe's face networks to ONNX, and computes the mean face from portraits."""

import zipfile
from collections.abc import Sequence
from pathlib import Path

import click
import numpy as np
import onnx

from gazecaps.app.geometry import Floats, compute_look_at_rotation, fit_similarity
from gazecaps.app.geometry.head import EYE_CORNERS, MEAN_FACE_PATH, RIGID_LANDMARKS
from gazecaps.app.sources.image_io import read_image
from gazecaps.app.sources.listing import list_files
from gazecaps.app.tracking.detection_scheduler import find_faces
from gazecaps.export.assets.tflite_to_onnx import convert_tflite_to_onnx
from gazecaps.models.weights import WEIGHTS_DIRECTORY

_DETECTOR_OUTPUTS = ("boxes", "logits")
# By shipped name: the path in the wheel, the input range, and the output names.
NETWORKS = {
    "detector_near": ("face_detection/face_detection_short_range", (-1, 1), _DETECTOR_OUTPUTS),
    "detector_far": ("face_detection/face_detection_full_range_sparse", (-1, 1), _DETECTOR_OUTPUTS),
    "mesh": ("face_landmark/face_landmark", (0, 1), ("landmarks", "presence_logit")),
    "iris": ("iris_landmark/iris_landmark", (0, 1), ("contours", "iris")),
}
_OUTER_EYE_CORNER_DISTANCE_MM = 91.0
_PROCRUSTES_ITERATION_COUNT = 3


def convert_from_wheel(wheel_path: Path, name: str) -> onnx.ModelProto:
    """Read the network `name`, a key of NETWORKS, from a MediaPipe wheel and convert it."""
    member_path, input_range, output_names = NETWORKS[name]
    with zipfile.ZipFile(wheel_path) as archive:
        flatbuffer = archive.read(f"mediapipe/modules/{member_path}.tflite")
    return convert_tflite_to_onnx(flatbuffer, input_range, output_names)


def compute_mean_face_mm(meshes_px: Sequence[Floats]) -> Floats:
    """Average face meshes by generalised Procrustes analysis.

    The meshes must face the camera on average: their mean pitch becomes zero pitch. The line
    between the outer eye corners sets yaw, roll and scale.
    """
    shapes = [mesh - mesh[RIGID_LANDMARKS].mean(0) for mesh in meshes_px]
    shapes = [shape / np.linalg.norm(shape[RIGID_LANDMARKS]) for shape in shapes]
    mean_shape = np.mean(shapes, axis=0)
    for _ in range(_PROCRUSTES_ITERATION_COUNT):
        mean_shape = np.mean([_align_shape(shape, mean_shape) for shape in shapes], axis=0)
    eye_axis = mean_shape[EYE_CORNERS[1, 1]] - mean_shape[EYE_CORNERS[0, 0]]
    rotation = compute_look_at_rotation(np.cross(eye_axis, (0, 1, 0)), eye_axis)
    mean_shape = (mean_shape - mean_shape[EYE_CORNERS.ravel()].mean(0)) @ rotation.T
    return mean_shape * _OUTER_EYE_CORNER_DISTANCE_MM / np.linalg.norm(eye_axis)


def _align_shape(shape: Floats, reference: Floats) -> Floats:
    scale, rotation = fit_similarity(reference[RIGID_LANDMARKS], shape[RIGID_LANDMARKS])
    return shape @ rotation / scale


@click.command()
@click.argument("wheel", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("portraits", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(wheel: Path, portraits: Path) -> None:
    """Overwrite the shipped tracker networks and mean face.

    WHEEL is the mediapipe 0.10.21 wheel. PORTRAITS is a directory of frontal portraits.
    """
    for name in NETWORKS:
        onnx.save(convert_from_wheel(wheel, name), WEIGHTS_DIRECTORY / f"{name}.onnx")
    faces_by_image = (find_faces(read_image(path)) for path in list_files(portraits))
    meshes_px = [faces[0].landmarks_px for faces in faces_by_image if faces]
    np.save(MEAN_FACE_PATH, compute_mean_face_mm(meshes_px).astype(np.float32))
