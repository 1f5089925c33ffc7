"""Intel's gaze-estimation-adas-0002, as a baseline. Needs `pip install --no-deps openvino`.

The eye corners and the ray origin come from our tracker. The head pose is Intel's own.
"""

import math
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import openvino

from gazecaps.app.geometry import Floats, Image, angles_to_rotation, compute_look_at_rotation
from gazecaps.app.geometry.head import EYE_CORNERS
from gazecaps.app.geometry.region import Region
from gazecaps.app.results import Face
from gazecaps.export.evaluation.metrics import GazeRay

_CROP_SIZE_PX = 60
_EYE_CROP_SCALE = 1.8
_FACE_BOX_SCALE = 1.2
_MIRROR = np.array([-1, 1, 1])


class IntelGazePipeline:
    """Runs the Open Model Zoo networks in `model_directory` on the CPU, in float32."""

    def __init__(self, model_directory: Path, thread_count: int = 0) -> None:
        core = openvino.Core()
        config = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": thread_count}

        def compile_network(name: str) -> Any:
            return core.compile_model(model_directory / f"{name}.xml", "CPU", config)

        self._detector = compile_network("face-detection-retail-0004")
        self._pose_network = compile_network("head-pose-estimation-adas-0001")
        self._landmark_network = compile_network("landmarks-regression-retail-0009")
        self._gaze_network = compile_network("gaze-estimation-adas-0002")

    def estimate_mirror_averaged(self, image: Image, face: Face | None) -> GazeRay | None:
        """Estimate the gaze with our face box, averaged over `image` and its mirror image."""
        if face is None:
            return None
        landmarks_px = face.landmarks_px
        direction = self._predict_direction(
            image, _crop_face(image, landmarks_px), landmarks_px[EYE_CORNERS]
        )
        mirrored_image = cv2.flip(image, 1)
        mirrored_px = (image.shape[1] - 1, 0) + landmarks_px * _MIRROR[:2]
        mirrored_direction = self._predict_direction(
            mirrored_image, _crop_face(mirrored_image, mirrored_px), mirrored_px[EYE_CORNERS[::-1]]
        )
        return _build_ray(face, direction + mirrored_direction * _MIRROR)

    def estimate_as_published(self, image: Image, face: Face | None) -> GazeRay | None:
        """Estimate the gaze as Intel's demo does, running each of the four networks once."""
        normalised_box = self._detector(_build_input(image, 300))[0][0, 0, 0, 3:].clip(0, 1)
        left, top, right, bottom = (normalised_box * (image.shape[1::-1] * 2)).astype(int)
        if face is None or right <= left or bottom <= top:
            return None
        face_image = image[top:bottom, left:right]
        self._landmark_network(_build_input(face_image, 48))  # Runs only for the speed benchmark.
        direction = self._predict_direction(image, face_image, face.landmarks_px[EYE_CORNERS])
        return _build_ray(face, direction)

    def _predict_direction(self, image: Image, face_image: Image, eye_corners_px: Floats) -> Floats:
        """Return the gaze direction in axes whose z points from the camera to the eyes."""
        pose = self._pose_network(_build_input(face_image, _CROP_SIZE_PX))
        yaw_deg, pitch_deg, roll_deg = (pose[name].item() for name in ("fc_y", "fc_p", "fc_r"))
        roll_rad = math.radians(roll_deg)
        inputs = {"head_pose_angles": np.array([[yaw_deg, pitch_deg, 0]], np.float32)}
        for side, corners_px in zip(("left", "right"), eye_corners_px, strict=True):
            region = Region(corners_px.mean(0), _EYE_CROP_SCALE * math.dist(*corners_px), roll_rad)
            eye_image = region.crop_image(image, _CROP_SIZE_PX)
            inputs[f"{side}_eye_image"] = _build_input(eye_image, _CROP_SIZE_PX)
        x, y, z = self._gaze_network(inputs)[0][0]
        return angles_to_rotation(0.0, 0.0, roll_rad) @ (x, -y, -abs(z))


def _crop_face(image: Image, landmarks_px: Floats) -> Image:
    top_left = landmarks_px.min(0)
    bottom_right = landmarks_px.max(0)
    side_px = _FACE_BOX_SCALE * float((bottom_right - top_left).max())
    return Region((top_left + bottom_right) / 2, side_px).crop_image(image, _CROP_SIZE_PX)


def _build_ray(face: Face, direction_view: Floats) -> GazeRay:
    direction_cam = direction_view @ compute_look_at_rotation(face.origin_cam_mm)
    return GazeRay(face.origin_cam_mm, direction_cam / np.linalg.norm(direction_cam))


def _build_input(image: Image, size_px: int) -> Any:
    """Resize `image` to a square, and convert it to a float32 NCHW batch of one."""
    return cv2.resize(image, (size_px, size_px)).transpose(2, 0, 1)[None].astype(np.float32)
