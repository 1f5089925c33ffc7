"""Classifies the target of a face's gaze as the camera, another face or unknown."""

import math
from collections.abc import Sequence

import numpy as np

from gazecaps.app.geometry import Floats, compute_angle_between_deg
from gazecaps.app.results import Face

CAMERA_TARGET = "camera"
_CAMERA_TOLERANCE_DEG = 7.0
_MAX_EXPECTED_ERROR_FOR_CAMERA_DEG = 12.0
_FACE_TOLERANCE_RANGE_DEG = (8.0, 20.0)
_FACE_TOLERANCE_PER_EXPECTED_ERROR = 1.25
_MIN_MARGIN_DEG = 5.0
"""The best candidate must be closer to the gaze ray than the second best by this angle."""
_HEAD_RADIUS_MM = 90.0
_MAX_HEAD_RADIUS_DEG = 15.0
# Distance estimates assume an average face size, so a child's distance is overestimated.
_DISTANCE_FACTORS = np.geomspace(0.8, 1.25, 7)[:, None]


def classify_gaze_target(face: Face, faces: Sequence[Face]) -> str | None:
    """Return `camera` or `face N` for the gaze of `face`, among the `faces` of its frame.

    Return None if no candidate is within tolerance, or if the best two are ambiguous.
    """
    gaze = face.gaze
    if gaze is None:
        return None
    ray = gaze.direction_cam if face.smooth_direction_cam is None else face.smooth_direction_cam
    origin_mm = face.origin_cam_mm
    offsets_deg = {}
    camera_offset_deg = _compute_camera_offset_deg(origin_mm, ray)
    if camera_offset_deg <= _CAMERA_TOLERANCE_DEG:
        offsets_deg[CAMERA_TARGET] = camera_offset_deg
    for other_face in faces:
        # Faces in different grid tiles share no coordinate frame.
        if other_face is face or other_face.camera is not face.camera:
            continue
        offset_deg = _compute_head_offset_deg(origin_mm, ray, other_face.origin_cam_mm)
        tolerance_deg = _FACE_TOLERANCE_PER_EXPECTED_ERROR * gaze.expected_error_deg
        if offset_deg <= np.clip(tolerance_deg, *_FACE_TOLERANCE_RANGE_DEG):
            offsets_deg[f"face {other_face.face_id}"] = offset_deg
    if not offsets_deg:
        return None

    best, *alternatives = sorted(offsets_deg, key=offsets_deg.__getitem__)
    if alternatives and offsets_deg[alternatives[0]] - offsets_deg[best] < _MIN_MARGIN_DEG:
        return None
    if best == CAMERA_TARGET and gaze.expected_error_deg > _MAX_EXPECTED_ERROR_FOR_CAMERA_DEG:
        return None
    return best


def _compute_camera_offset_deg(origin_mm: Floats, ray: Floats) -> float:
    """Return the angle between `ray` and the line from `origin_mm` to the camera."""
    cosine = -float(ray @ origin_mm) / math.hypot(*origin_mm.tolist())
    return math.degrees(math.acos(min(max(cosine, -1), 1)))


def _compute_head_offset_deg(origin_mm: Floats, ray: Floats, head_mm: Floats) -> float:
    """Return the smallest angle from `ray` to the head's outline, over its plausible distances."""
    to_head_mm = head_mm * _DISTANCE_FACTORS - origin_mm
    radii_deg = np.degrees(np.arctan2(_HEAD_RADIUS_MM, np.linalg.norm(to_head_mm, axis=1)))
    centre_offsets_deg = compute_angle_between_deg(ray, to_head_mm)
    outline_offsets_deg = centre_offsets_deg - radii_deg.clip(max=_MAX_HEAD_RADIUS_DEG)
    return max(float(outline_offsets_deg.min()), 0.0)
