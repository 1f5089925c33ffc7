"""Coordinate conventions, and conversions between angles, directions and rotations.

Camera axes are OpenCV's: x to image right, y down, z away from the camera, in millimetres.
Pixel coordinates are integers at pixel centres. Head axes equal camera axes when the head faces
the camera upright, so a face points along its own -z.
"""

import math
from typing import Any

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.floating[Any]]
Image = NDArray[Any]
"""An 8-bit BGR array of shape (height, width, 3)."""


def angles_to_direction(pitch_rad: ArrayLike, yaw_rad: ArrayLike) -> Floats:
    """Return unit vectors in camera axes, along the last axis.

    Zero points at the camera. Positive pitch is up, and positive yaw is towards image left.

    >>> angles_to_direction(math.radians(30), math.radians(90)).round(2) + 0
    array([-0.87, -0.5 ,  0.  ])
    """
    is_scalar = isinstance(pitch_rad, float) and isinstance(yaw_rad, float)
    backend: Any = math if is_scalar else np
    cos_pitch = backend.cos(pitch_rad)
    x = -cos_pitch * backend.sin(yaw_rad)
    y = -backend.sin(pitch_rad)
    z = -cos_pitch * backend.cos(yaw_rad)
    return np.array([x, y, z]) if is_scalar else np.stack([x, y, z], axis=-1)


def direction_to_angles(direction: Floats) -> Floats:
    """Return pitch and yaw in radians, along the last axis.

    >>> np.degrees(direction_to_angles(np.array([-1.0, 0.0, -1.0]))).round() + 0
    array([ 0., 45.])
    """
    if direction.ndim == 1:
        return np.array(compute_pitch_and_yaw(*direction.tolist()))
    angles = compute_pitch_and_yaw(direction[..., 0], direction[..., 1], direction[..., 2], np)
    return np.stack(angles, axis=-1)


def compute_pitch_and_yaw(x: Any, y: Any, z: Any, backend: Any = math) -> tuple[Any, Any]:
    """Return the pitch and yaw in radians of the direction (`x`, `y`, `z`).

    `backend` is `math` for scalars, where it is several times faster, or NumPy or torch for arrays.
    """
    return backend.atan2(-y, backend.hypot(x, z)), backend.atan2(-x, -z)


def compute_angle_between_deg(a: Floats, b: Floats) -> Floats:
    """Return the angle between vectors `a` and `b` of any length. It is accurate near zero."""
    cross_norm = np.linalg.norm(np.cross(a, b), axis=-1)
    dot_product = (a * b).sum(-1)
    return np.degrees(np.arctan2(cross_norm, dot_product))


def compute_angular_errors_deg(angles_a: Floats, angles_b: Floats) -> Floats:
    """Return the angle between each pair of rows of two N x 2 arrays of pitch and yaw (radians)."""
    directions_a = angles_to_direction(*angles_a.T)
    directions_b = angles_to_direction(*angles_b.T)
    return compute_angle_between_deg(directions_a, directions_b)


def angles_to_rotation(pitch_rad: ArrayLike, yaw_rad: ArrayLike, roll_rad: ArrayLike) -> Floats:
    """Return `cam_from_head` for a head that points along (pitch, yaw). Roll is clockwise."""
    z_axis = -angles_to_direction(pitch_rad, yaw_rad)
    yaw = np.asarray(yaw_rad)
    unrolled_x_axis = np.stack([np.cos(yaw), np.zeros_like(yaw), -np.sin(yaw)], axis=-1)
    roll = np.asarray(roll_rad)[..., None]
    x_axis = np.cos(roll) * unrolled_x_axis + np.sin(roll) * np.cross(z_axis, unrolled_x_axis)
    return np.stack([x_axis, np.cross(z_axis, x_axis), z_axis], axis=-1)


def rotation_to_angles(rotation: Floats) -> Floats:
    """Return pitch, yaw and roll in radians, along the last axis.

    >>> rotation_to_angles(angles_to_rotation(0.1, 0.2, 0.3)).round(3)
    array([0.1, 0.2, 0.3])
    """
    roll = np.arctan2(rotation[..., 1, 0], rotation[..., 1, 1])
    return np.concatenate([direction_to_angles(-rotation[..., 2]), roll[..., None]], axis=-1)


def compute_look_at_rotation(point: Floats, right: ArrayLike = (1.0, 0.0, 0.0)) -> Floats:
    """Return the rotation into axes whose z passes through `point`, with x closest to `right`."""
    # Python floats are several times faster than NumPy for a single 3-vector.
    z_axis = _normalise_vector(point.tolist())
    y_axis = _normalise_vector(_compute_cross_product(z_axis, np.asarray(right).tolist()))
    x_axis = _compute_cross_product(y_axis, z_axis)
    return np.array([x_axis, y_axis, z_axis])


def fit_similarity(source: Floats, target: Floats) -> tuple[float, Floats]:
    """Return the least-squares scale and rotation from `source` to `target` (Umeyama 1991).

    Both are N x 3 arrays of corresponding points.
    """
    source = source - source.mean(0)
    singular_values, u, vt = cv2.SVDecomp(target.T @ source)  # NumPy's SVD has more overhead.
    if cv2.determinant(u @ vt) < 0:  # Exclude reflections.
        u[:, 2] *= -1
        singular_values[2] *= -1
    scale = float(singular_values.sum() / (source * source).sum())
    return scale, u @ vt


def build_resize_transform(scale: float) -> Floats:
    """Return the 3 x 3 map from pixel coordinates to those of an image resized by `scale`."""
    offset = (scale - 1) / 2
    return np.array([[scale, 0, offset], [0, scale, offset], [0, 0, 1]])


def _normalise_vector(vector: list[float]) -> list[float]:
    x, y, z = vector
    length = math.hypot(x, y, z)
    return [x / length, y / length, z / length]


def _compute_cross_product(a: list[float], b: list[float]) -> list[float]:
    return [a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]]
