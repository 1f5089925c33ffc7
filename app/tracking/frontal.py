"""Face frontalisation: resampling a frame on the surface of the mean face."""

import math
from functools import cache

import cv2
import numpy as np

from gazecaps.app.gaze.normalise import CropSpec
from gazecaps.app.geometry import Floats, Image
from gazecaps.app.geometry.head import MOUTH_CORNERS, RIGID_LANDMARKS, load_mean_face_mm
from gazecaps.app.geometry.pixels import Pixels, warp_to_bgr

FRONTAL_CROP = CropSpec("frontal", 64, 80, 300.0, drop_mm=24.0)
_ANCHOR_LANDMARKS = np.concatenate([RIGID_LANDMARKS, MOUTH_CORNERS])
_SMOOTHING_SIGMA_MM = 9.0
_MAX_PATCH_SIDE_PX = 1.3 * FRONTAL_CROP.height_px
_MAX_SUPERSAMPLING = 3


def frontalise_face(pixels: Pixels, landmarks_px: Floats) -> Image:
    """Return the `FRONTAL_CROP` image of the face at `landmarks_px`.

    It uses no camera intrinsics, so photographs and webcam frames give comparable images.
    """
    anchors_px = landmarks_px[_ANCHOR_LANDMARKS, :2].astype(np.float32)
    surface_px = _compute_surface_from_anchors() @ anchors_px

    # `cv2.remap` does not filter, so a large face is first reduced to a small patch.
    left, top, width, height = cv2.boundingRect(surface_px)
    step_px = max(max(width, height) / _MAX_PATCH_SIDE_PX, 1.0)
    frame_from_patch = np.array([[step_px, 0, left], [0, step_px, top], [0, 0, 1]])
    patch_size_wh = (math.ceil(width / step_px) + 1, math.ceil(height / step_px) + 1)
    supersampling = min(math.ceil(step_px), _MAX_SUPERSAMPLING)
    patch = warp_to_bgr(pixels, frame_from_patch, patch_size_wh, supersampling)

    surface_patch_px = ((surface_px - (left, top)) / step_px).T.astype(np.float32, order="C")
    map_x, map_y = surface_patch_px.reshape(2, -1, FRONTAL_CROP.width_px)
    return cv2.remap(patch, map_x, map_y, cv2.INTER_CUBIC, None, cv2.BORDER_REPLICATE)


@cache
def compute_face_surface_mm() -> Floats:
    """Return the point of the mean face, in head axes, at each pixel of `FRONTAL_CROP`.

    The depth is a Gaussian-weighted mean of the landmarks' depths, made symmetric.
    """
    landmarks_mm = load_mean_face_mm()
    x_mm = _compute_pixel_offsets_mm(FRONTAL_CROP.width_px)
    y_mm = _compute_pixel_offsets_mm(FRONTAL_CROP.height_px) + FRONTAL_CROP.drop_mm
    x_weights = _compute_gaussian_weights(x_mm, landmarks_mm[:, 0])
    y_weights = _compute_gaussian_weights(y_mm, landmarks_mm[:, 1])
    depth_mm = (y_weights * landmarks_mm[:, 2]) @ x_weights.T / (y_weights @ x_weights.T)
    symmetric_depth_mm = (depth_mm + depth_mm[:, ::-1]) / 2
    return np.dstack([*np.meshgrid(x_mm, y_mm), symmetric_depth_mm])


def _compute_pixel_offsets_mm(pixel_count: int) -> Floats:
    return (np.arange(pixel_count) - (pixel_count - 1) / 2) / FRONTAL_CROP.px_per_mm


def _compute_gaussian_weights(positions_mm: Floats, centres_mm: Floats) -> Floats:
    return np.exp(-0.5 * ((positions_mm[:, None] - centres_mm) / _SMOOTHING_SIGMA_MM) ** 2)


@cache
def _compute_surface_from_anchors() -> Floats:
    """Return the matrix that fits an affine camera to the anchors and projects the surface."""
    anchors = np.insert(load_mean_face_mm()[_ANCHOR_LANDMARKS], 3, 1, axis=1)
    surface = np.insert(compute_face_surface_mm().reshape(-1, 3), 3, 1, axis=1)
    return (surface @ np.linalg.pinv(anchors)).astype(np.float32)
