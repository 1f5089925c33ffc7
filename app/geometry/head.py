"""Head pose, estimated from the 3D landmarks of the face mesh and a mean face."""

from dataclasses import dataclass, field
from functools import cache

import numpy as np

from gazecaps.app.geometry import Floats, compute_look_at_rotation, fit_similarity
from gazecaps.app.geometry.camera import Camera
from gazecaps.models.weights import WEIGHTS_DIRECTORY

MEAN_FACE_PATH = WEIGHTS_DIRECTORY / "mean_face.npy"
EYE_CORNERS = np.array([[33, 133], [362, 263]])
"""Landmark indices by eye and by corner, each ordered from image left to image right."""
NOSE_CORNERS = np.array([240, 460])
MOUTH_CORNERS = np.array([61, 291])
RIGID_LANDMARKS = np.array(
    [
        *(33, 133, 362, 263, 130, 359, 243, 463),  # eye corners and their neighbours
        *(168, 6, 197, 195, 5, 4, 240, 460),  # nose
        *(10, 151, 109, 338, 67, 297, 54, 284),  # forehead
        *(127, 356, 234, 454, 143, 372, 116, 345, 118, 347),  # temples and cheekbones
    ]
)
"""Indices of the landmarks that speech, smiles and blinks do not move."""
_ALL_EYE_CORNERS = EYE_CORNERS.ravel()
_MIDPOINT_WEIGHTS = np.array([0.5, 0.5])


@dataclass(frozen=True, slots=True, eq=False)
class Head:
    """The pose and shape of a head."""

    cam_from_head: Floats
    eyes_cam_mm: Floats
    """2 x 3: the midpoint of the corners of each eye."""
    shape_mm: Floats
    """468 x 3: the landmarks in head axes, relative to the origin."""
    origin_cam_mm: Floats = field(init=False)
    """The midpoint of the two eyes."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "origin_cam_mm", _MIDPOINT_WEIGHTS @ self.eyes_cam_mm)

    @property
    def landmarks_cam_mm(self) -> Floats:
        return self.shape_mm @ self.cam_from_head.T + self.origin_cam_mm

    def with_eye_positions(self, eyes_cam_mm: Floats) -> "Head":
        return Head(self.cam_from_head, eyes_cam_mm, self.shape_mm)

    def apply_rigid_motion(self, rotation_cam: Floats, translation_cam_mm: Floats) -> "Head":
        """Return a copy with `rotation_cam` about its origin, then `translation_cam_mm` applied."""
        origin = self.origin_cam_mm
        eyes_cam_mm = (self.eyes_cam_mm - origin) @ rotation_cam.T + (origin + translation_cam_mm)
        return Head(rotation_cam @ self.cam_from_head, eyes_cam_mm, self.shape_mm)


@cache
def load_mean_face_mm() -> Floats:
    """Return the 468 x 3 mean landmarks in head axes, with the origin between the eyes."""
    return np.asarray(np.load(MEAN_FACE_PATH), float)


def estimate_head(landmarks_px: Floats, camera: Camera) -> Head:
    """Estimate the metric pose from 468 x 3 `landmarks_px`, assuming a face of average size."""
    points = _unproject_landmarks(landmarks_px, camera)
    mean_face_mm = load_mean_face_mm()
    scale, cam_from_head = fit_similarity(mean_face_mm[RIGID_LANDMARKS], points[RIGID_LANDMARKS])
    eyes_cam_mm = points[EYE_CORNERS].sum(1) / (2 * scale)
    shape_mm = (points / scale - eyes_cam_mm.sum(0) / 2) @ cam_from_head
    return Head(cam_from_head, eyes_cam_mm, shape_mm)


def _unproject_landmarks(landmarks_px: Floats, camera: Camera) -> Floats:
    """Return the landmarks in camera axes, scaled so that the eyes are at distance 1.

    The mesh input is a crop, so its depths are along the line of sight, not the optical axis.
    """
    rays = camera.unproject_points(landmarks_px[:, :2])
    eye_rays = rays[_ALL_EYE_CORNERS]
    eye_directions = eye_rays / np.sqrt((eye_rays * eye_rays).sum(1, keepdims=True))
    line_of_sight = eye_directions.sum(0) / 4
    depths_px = landmarks_px[:, 2] - landmarks_px[_ALL_EYE_CORNERS, 2].sum() / 4
    pixel_angle = camera.compute_relative_pixel_angle(line_of_sight)
    distances = 1 + depths_px / camera.focal_px[0] * pixel_angle
    ray_depths = rays @ compute_look_at_rotation(line_of_sight)[2]
    return rays * (distances / ray_depths)[:, None]
