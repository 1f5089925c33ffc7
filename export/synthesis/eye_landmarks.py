"""Detects the eyelids and iris of a photographed eye with MediaPipe's iris network."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gazecaps.app.geometry import Floats, Image
from gazecaps.app.geometry.region import Region, compute_roll_rad
from gazecaps.app.inference.runtime import OnnxNetwork
from gazecaps.models.weights import WEIGHTS_DIRECTORY

IRIS_LANDMARKS = slice(16, 21)
_LOWER_LID_LANDMARKS = slice(1, 8)
_UPPER_LID_LANDMARKS = slice(9, 16)
_CORNER_LANDMARKS = [0, 8]
_CONTOUR_VALUE_COUNT = 16 * 3
_INPUT_SIZE_PX = 64
# Crop sizes in eye widths. The network was trained at 2.3, and averaging three reduces noise.
_CROP_SCALES = (2.1, 2.3, 2.5)


class EyeLandmarkDetector:
    """Finds 16 landmarks on the eyelids, the iris's centre, and 4 landmarks on its rim."""

    def __init__(self) -> None:
        self._network = OnnxNetwork(WEIGHTS_DIRECTORY / "iris.onnx")

    def __call__(self, image: Image, corners_px: Floats, is_image_right: bool) -> Floats:
        """Return the 21 landmarks, in pixels, of the eye whose corners are `corners_px`.

        The network reads only the eye on the image's left, so the image-right eye is mirrored.
        """
        eye_width_px = math.dist(*corners_px)
        roll_rad = compute_roll_rad(*corners_px)
        centre_px = corners_px.mean(0)
        regions = [Region(centre_px, scale * eye_width_px, roll_rad) for scale in _CROP_SCALES]
        crops = np.stack([region.crop_image(image, _INPUT_SIZE_PX) for region in regions])
        if is_image_right:
            crops = crops[:, :, ::-1].copy()

        outputs = self._network(image=crops)
        contour = outputs["contours"][:, :_CONTOUR_VALUE_COUNT]
        coordinates = np.concatenate([contour, outputs["iris"]], axis=1)
        crop_points_px = coordinates.reshape(len(regions), -1, 3)[..., :2] - 0.5
        if is_image_right:
            crop_points_px[..., 0] = _INPUT_SIZE_PX - 1 - crop_points_px[..., 0]
        estimates_px = [
            region.crop_to_frame(points_px, _INPUT_SIZE_PX)
            for region, points_px in zip(regions, crop_points_px, strict=True)
        ]
        return np.mean(estimates_px, axis=0)


def fit_lids(landmarks_mm: Floats) -> tuple[Floats, Floats]:
    """Return the eye corners, left first, and the coefficients of the upper and the lower lid.

    With t from -1 to 1 between the corners, a lid with the coefficients (a, b, c) lies
    (1 - t^2)(a + bt + ct^2) below the line between them.
    """
    corners_mm = landmarks_mm[_CORNER_LANDMARKS]
    corners_mm = corners_mm[np.argsort(corners_mm[:, 0])]
    centre_x, centre_y = corners_mm.mean(0)
    half_width, half_rise = (corners_mm[1] - corners_mm[0]) / 2
    coefficients = []
    for lid_mm in (landmarks_mm[_UPPER_LID_LANDMARKS], landmarks_mm[_LOWER_LID_LANDMARKS]):
        t = (lid_mm[:, 0] - centre_x) / half_width
        basis = (1 - t * t)[:, None] * np.vander(t, 3, increasing=True)
        offsets_mm = lid_mm[:, 1] - centre_y - half_rise * t
        coefficients.append(np.linalg.lstsq(basis, offsets_mm)[0])
    return corners_mm, np.array(coefficients)


def compute_lid_heights(
    t: Any, centre_y: Any, half_rise: Any, coefficients: Any
) -> tuple[Any, Any, Any]:
    """Return the y of the upper lid, the y of the lower lid, and 1 - t^2 at position `t`.

    `coefficients` is from `fit_lids`. The arguments may be arrays or tensors.
    """
    t = t.clip(-1, 1)
    baseline_y = centre_y + half_rise * t
    arch = 1 - t * t
    upper_y, lower_y = (baseline_y + arch * (a + t * (b + c * t)) for a, b, c in coefficients)
    return upper_y, lower_y, arch


def is_inside_lids(
    points_mm: Floats, corners_mm: Floats, coefficients: Floats, margin_mm: float
) -> NDArray[np.bool_]:
    """Return whether each of `points_mm` lies between the lids, at least `margin_mm` from both."""
    centre_x, centre_y = corners_mm.mean(0)
    half_width, half_rise = (corners_mm[1] - corners_mm[0]) / 2
    t = (points_mm[..., 0] - centre_x) / half_width
    upper_y, lower_y, _ = compute_lid_heights(t, centre_y, half_rise, coefficients)
    y = points_mm[..., 1]
    return (y > upper_y + margin_mm) & (y < lower_y - margin_mm)
