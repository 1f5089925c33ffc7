"""Rigid head motion between consecutive frames, from optical flow on a small greyscale view."""

import math
from dataclasses import dataclass
from functools import cache

import cv2
import numpy as np

from gazecaps.app.geometry import Floats, Image, build_resize_transform, compute_look_at_rotation
from gazecaps.app.geometry.camera import Camera
from gazecaps.app.geometry.head import Head, load_mean_face_mm
from gazecaps.app.geometry.pixels import Pixels, warp_to_grey
from gazecaps.app.tracking.config import TrackerConfig

# Brows, temples, cheeks and nose: textured skin, away from the eyelids and the lips.
_TRACKED_LANDMARKS = [107, 336, 105, 334, 70, 300, 143, 372, 205, 425, 129, 358, 6, 195, 4, 164]
_VIEW_SIZE_WH = (120, 96)
_VIEW_PX_PER_MM = 0.7
_VIEW_ORIGIN_PX = np.array([59.5, 38.0])
_RECENTRE_DISTANCE_MM = 8.0
_SUPERSAMPLING_FOCAL_RATIO = 2.5
_LUCAS_KANADE_OPTIONS = {"winSize": (16, 16), "maxLevel": 1, "criteria": (3, 8, 0.02)}
_OUTLIER_SCALE_MM = 0.5
_CUT_ERROR_FRACTION = 0.06
"""A median patch error above this fraction of the mean brightness indicates a cut."""
_CUT_BRIGHTNESS_OFFSET = 10
# The six parameters are the x and y translation, the change of scale, and a rotation vector.
# Together, these arrays give the 2 x 6 Jacobian of the image motion of a point (x, y, z).
_JACOBIAN_CONSTANT = np.array([1, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0.0])
_JACOBIAN_PER_XYZ = np.array(
    [
        [0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0, 1],
        [0, 0, 0, 0, 0, -1, 0, 0, 1, 0, 0, 0],
        [0, 0, 0, 0, 1, 0, 0, 0, 0, -1, 0, 0.0],
    ]
)
_RIDGE_PENALTY = np.diag([1e-3, 1e-3, 1, 30, 30, 1])  # Pitch and yaw cause only weak parallax.


@dataclass(frozen=True, slots=True, eq=False)
class RigidMotion:
    """The motion of a head between two frames."""

    rotation_cam: Floats
    """A 3 x 3 rotation about the head's origin."""
    translation_cam_mm: Floats
    angle_rad: float
    residual_mm: float
    """The typical deviation of the points from the fitted motion. It is infinite at a cut."""


class HeadMotionEstimator:
    """Measures flow in a virtual camera, which is re-centred when the head moves off its axis."""

    _frame_from_view: Floats
    _supersampling: int

    def __init__(self, camera: Camera, config: TrackerConfig) -> None:
        self._camera = camera
        self._config = config
        self._velocity_px = np.zeros(2, np.float32)

    def set_reference(self, pixels: Pixels, head: Head, reset_view: bool) -> None:
        """Make `head` in `pixels` the reference for the next `estimate_motion`.

        Unless `reset_view` is true, `estimate_motion` must have been called with `pixels`.
        """
        origin = head.origin_cam_mm
        if reset_view or math.dist(origin.tolist(), self._centre_cam_mm) > _RECENTRE_DISTANCE_MM:
            self._centre_view(head)
            self._view_image = self._render_view(pixels)
        view_from_head = self._view_from_cam @ head.cam_from_head
        self._offsets_view_mm = _get_tracked_points_head_mm() @ view_from_head.T
        points_view_mm = self._offsets_view_mm + self._view_from_cam @ origin
        self._px_per_mm = self._focal_px / points_view_mm[:, 2:]
        points_px = points_view_mm[:, :2] * self._px_per_mm + _VIEW_ORIGIN_PX
        self._points_px = points_px.astype(np.float32)

    def rescale_coordinates(self, scale: float, camera: Camera) -> None:
        """Continue on frames that are resized by `scale`, and have the intrinsics `camera`."""
        self._camera = camera
        self._frame_from_view = build_resize_transform(scale) @ self._frame_from_view

    def estimate_motion(self, pixels: Pixels) -> RigidMotion:
        """Return the motion from the reference to `pixels`, starting from constant velocity."""
        previous_image = self._view_image
        self._view_image = self._render_view(pixels)
        points_px, is_found, patch_errors = cv2.calcOpticalFlowPyrLK(  # type: ignore[call-overload]
            previous_image,
            self._view_image,
            self._points_px,
            self._points_px + self._velocity_px,
            flags=cv2.OPTFLOW_USE_INITIAL_FLOW,
            **_LUCAS_KANADE_OPTIONS,
        )
        displacements_mm = ((points_px - self._points_px) / self._px_per_mm).reshape(-1, 1)
        parameters, residual_mm = _fit_rigid_motion(
            self._offsets_view_mm, displacements_mm, prior_weights=is_found.repeat(2) + 1e-6
        )
        if _is_cut(patch_errors, previous_image):
            residual_mm = math.inf

        x_mm, y_mm, scale_change, *rotation_view = parameters.tolist()
        is_rigid = residual_mm < self._config.max_flow_residual_mm
        self._velocity_px = np.array([x_mm, y_mm], np.float32) * (_VIEW_PX_PER_MM * is_rigid)
        translation_view = (x_mm, y_mm, -scale_change * self._focal_px / _VIEW_PX_PER_MM)
        rotation_vector, translation_cam_mm = (
            np.array([rotation_view, translation_view]) @ self._view_from_cam
        )
        rotation_cam = cv2.Rodrigues(rotation_vector)[0]
        return RigidMotion(
            rotation_cam, translation_cam_mm, math.hypot(*rotation_view), residual_mm
        )

    def _centre_view(self, head: Head) -> None:
        origin = head.origin_cam_mm
        self._centre_cam_mm = origin.tolist()
        self._focal_px = _VIEW_PX_PER_MM * math.hypot(*self._centre_cam_mm)
        self._view_from_cam = compute_look_at_rotation(origin, head.cam_from_head[:, 0])
        steps_cam_mm = self._view_from_cam[:2] / _VIEW_PX_PER_MM
        self._frame_from_view = self._camera.compute_homography(
            origin, steps_cam_mm, _VIEW_ORIGIN_PX
        )
        would_alias = self._camera.matrix[0, 0] > _SUPERSAMPLING_FOCAL_RATIO * self._focal_px
        self._supersampling = 2 if would_alias else 1

    def _render_view(self, pixels: Pixels) -> Image:
        return warp_to_grey(pixels, self._frame_from_view, _VIEW_SIZE_WH, self._supersampling)


def _is_cut(patch_errors: Floats, previous_image: Image) -> bool:
    median_error = sorted(patch_errors.ravel().tolist())[len(patch_errors) // 2]
    brightness = cv2.mean(previous_image)[0] + _CUT_BRIGHTNESS_OFFSET
    return median_error > _CUT_ERROR_FRACTION * brightness


def _fit_rigid_motion(
    points_mm: Floats, displacements_mm: Floats, prior_weights: Floats
) -> tuple[Floats, float]:
    """Return the six motion parameters and the residual, by reweighted least squares.

    The second iteration down-weights points that a blink or a smile has moved.
    """
    jacobian = (points_mm @ _JACOBIAN_PER_XYZ + _JACOBIAN_CONSTANT).reshape(-1, 6)
    weights = prior_weights
    for _ in range(2):
        weighted = jacobian.T * weights
        _, parameters = cv2.solve(weighted @ jacobian + _RIDGE_PENALTY, weighted @ displacements_mm)
        squared_errors = np.square(displacements_mm - jacobian @ parameters).ravel()
        weights = prior_weights / (_OUTLIER_SCALE_MM**2 + squared_errors) * _OUTLIER_SCALE_MM**2
    sorted_errors = sorted((squared_errors / prior_weights**2).tolist())
    return parameters.ravel(), math.sqrt(sorted_errors[len(sorted_errors) * 2 // 3])


@cache
def _get_tracked_points_head_mm() -> Floats:
    return load_mean_face_mm()[_TRACKED_LANDMARKS]
