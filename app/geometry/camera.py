"""Camera intrinsics, from a field of view or from a calibration file."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

import cv2
import numpy as np

from gazecaps.app.errors import DataError
from gazecaps.app.geometry import Floats, build_resize_transform
from gazecaps.app.geometry.camera_file import read_camera_file

DEFAULT_FOV_DEG = 60.0
_UNIT_SQUARE = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])
_ASPECT_TOLERANCE_PX = 1.5


@dataclass(frozen=True, slots=True, eq=False)
class Camera:
    """The intrinsics of a camera at one resolution, in OpenCV's conventions."""

    matrix: Floats
    distortion: Floats | None = None
    fisheye: bool = field(default=False, kw_only=True)
    """If true, `distortion` holds the four coefficients of OpenCV's equidistant model."""

    @property
    def focal_px(self) -> Floats:
        """The horizontal and vertical focal lengths."""
        return self.matrix.diagonal()[:2]

    def project_points(self, points_cam: Floats) -> Floats:
        """Return the pixel coordinates of 3D points in camera axes, along the last axis."""
        if self.distortion is None:
            return (points_cam[..., :2] / points_cam[..., 2:]) * self.focal_px + self.matrix[:2, 2]
        project: Any = cv2.fisheye.projectPoints if self.fisheye else cv2.projectPoints
        points = np.ascontiguousarray(points_cam.reshape(-1, 1, 3), float)
        points_px, _ = project(points, np.zeros(3), np.zeros(3), self.matrix, self.distortion)
        return np.asarray(points_px, float).reshape(*points_cam.shape[:-1], 2)

    def unproject_points(self, points_px: Floats) -> Floats:
        """Return the N x 3 points on the plane z = 1 that project to the N x 2 `points_px`."""
        rays = np.ones((len(points_px), 3))
        if self.distortion is None:
            rays[:, :2] = (points_px - self.matrix[:2, 2]) / self.focal_px
        else:
            undistort: Any = cv2.fisheye.undistortPoints if self.fisheye else cv2.undistortPoints
            points = np.ascontiguousarray(points_px[:, None])
            rays[:, :2] = undistort(points, self.matrix, self.distortion).reshape(-1, 2)
        return rays

    def compute_relative_pixel_angle(self, direction_cam: Floats) -> float:
        """Return the angle that a pixel spans at the unit `direction_cam`, relative to the centre.

        It is the geometric mean of the radial and the tangential ratio.
        """
        if not self.fisheye or self.distortion is None:
            return direction_cam[2] ** 1.5  # The ratios of a pinhole camera are cos² and cos.
        theta = max(math.atan2(math.hypot(*direction_cam[:2]), direction_cam[2]), 1e-6)
        terms = self.distortion.ravel() * theta ** np.array([2, 4, 6, 8])
        radius = theta * (1 + terms.sum())
        radius_derivative = 1 + terms @ (3, 5, 7, 9)
        return math.sqrt(abs(math.sin(theta) / (radius * radius_derivative)))

    def compute_homography(
        self, anchor_cam_mm: Floats, steps_cam_mm: Floats, anchor_px: Floats
    ) -> Floats:
        """Return the homography from the pixels of a planar patch to those of the frame.

        The patch shows `anchor_cam_mm` at `anchor_px`. The rows of `steps_cam_mm` are the 3D
        offsets of one pixel to the right and one pixel down. With lens distortion, the homography
        is exact at the corners of a square around the anchor.
        """
        corner_cam_mm = anchor_cam_mm - anchor_px @ steps_cam_mm
        if self.distortion is None:
            return self.matrix @ np.array([steps_cam_mm[0], steps_cam_mm[1], corner_cam_mm]).T
        square_px = anchor_px + anchor_px.max() * _UNIT_SQUARE
        projected_px = self.project_points(corner_cam_mm + square_px @ steps_cam_mm)
        homography = cv2.getPerspectiveTransform(
            square_px.astype(np.float32), projected_px.astype(np.float32)
        )
        return np.asarray(homography, float)

    def shift_origin(self, corner_px: Floats) -> "Camera":
        """Return the intrinsics for a larger image that contains this camera's at `corner_px`."""
        matrix = self.matrix.copy()
        matrix[:2, 2] += corner_px
        return replace(self, matrix=matrix)

    def to_json(self) -> dict[str, Any]:
        distortion = None if self.distortion is None else self.distortion.tolist()
        fields: dict[str, Any] = {"matrix": self.matrix.tolist(), "distortion": distortion}
        if self.fisheye:
            fields["fisheye"] = True
        return fields


class Lens(Protocol):
    """A description of a camera that is independent of the frame size."""

    def build_camera(self, width_px: int, height_px: int) -> Camera: ...

    def to_json(self) -> dict[str, Any]: ...


@dataclass(frozen=True, slots=True)
class FieldOfView:
    """A pinhole lens. Without `horizontal_deg`, `DEFAULT_FOV_DEG` spans the longer image side."""

    horizontal_deg: float | None = None

    def build_camera(self, width_px: int, height_px: int) -> Camera:
        span_px = width_px if self.horizontal_deg else max(width_px, height_px)
        fov_rad = math.radians(self.horizontal_deg or DEFAULT_FOV_DEG)
        focal_px = span_px / 2 / math.tan(fov_rad / 2)
        centre_x = (width_px - 1) / 2
        centre_y = (height_px - 1) / 2
        return Camera(np.array([[focal_px, 0, centre_x], [0, focal_px, centre_y], [0, 0, 1]]))

    def to_json(self) -> dict[str, Any]:
        return {"fov_deg": self.horizontal_deg}


@dataclass(frozen=True, slots=True, eq=False)
class CalibratedLens:
    """Intrinsics measured at `size_wh`. If that is None, they are used at any size, unscaled."""

    calibrated_camera: Camera
    size_wh: tuple[int, int] | None

    @classmethod
    def from_file(cls, path: Path) -> "CalibratedLens":
        """Read the calibration file at `path`. Raise `DataError` if it is invalid."""
        file = read_camera_file(path)
        return cls(Camera(file.matrix, file.distortion, fisheye=file.fisheye), file.size_wh)

    def build_camera(self, width_px: int, height_px: int) -> Camera:
        """Scale the intrinsics to a frame size. Raise `DataError` for another aspect ratio."""
        if self.size_wh is None:
            return self.calibrated_camera
        width, height = self.size_wh
        if not have_same_aspect_ratio(self.size_wh, (width_px, height_px)):
            raise DataError(
                f"Frame size {width_px}x{height_px} (aspect ratio {width_px / height_px:.3f}) does "
                f"not match the camera file, which has another aspect ratio ({width}x{height}, "
                f"{width / height:.3f}). Calibrate at {width_px}x{height_px}, or pass --fov."
            )
        matrix = build_resize_transform(width_px / width) @ self.calibrated_camera.matrix
        return replace(self.calibrated_camera, matrix=matrix)

    def to_json(self) -> dict[str, Any]:
        return self.calibrated_camera.to_json() | {"size_px": self.size_wh and list(self.size_wh)}


def have_same_aspect_ratio(a_wh: Sequence[int], b_wh: Sequence[int]) -> bool:
    """Return whether `a_wh` and `b_wh` have equal aspect ratios, up to even-pixel rounding."""
    ratio_difference = abs(a_wh[1] / a_wh[0] - b_wh[1] / b_wh[0])
    return ratio_difference * min(a_wh[0], b_wh[0]) <= _ASPECT_TOLERANCE_PX


def create_lens(fov_deg: float | None, camera_file: Path | None) -> Lens | None:
    """Return the lens that `camera_file` or else `fov_deg` describes, or None without either."""
    if camera_file:
        return CalibratedLens.from_file(camera_file)
    return FieldOfView(fov_deg) if fov_deg else None
