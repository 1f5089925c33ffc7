"""Contrast normalisation of network inputs, for faces that are underexposed or backlit.

In strong backlight, dark skin spans only a few 8-bit levels, which the networks miss.
"""

import cv2
import numpy as np

from gazecaps.app.geometry import Image

# The centre of an underexposed face has a luma within these limits, in 8-bit levels.
_MAX_MEAN = 115.0
_MAX_STD = 6.0
_MIN_STD = 0.3
"""Below this, a patch is uniform, and has no face to recover."""
_TARGET_MEAN = 120.0
_TARGET_STD = 25.0
_MAX_GAIN = 12.0
_DENOISE_KERNEL = (3, 3)


def is_underexposed(luma: Image) -> bool:
    """Return whether the single-channel patch `luma` is dark, and has low but non-zero contrast."""
    mean, std = _compute_mean_and_std(luma)
    return mean < _MAX_MEAN and _MIN_STD < std < _MAX_STD


def correct_underexposure(image: Image, face_side_px: int) -> Image:
    """Stretch the contrast of a square `image` if its central `face_side_px` is underexposed."""
    margin_px = (len(image) - face_side_px) // 2
    face = image[margin_px : margin_px + face_side_px, margin_px : margin_px + face_side_px]
    luma = cv2.cvtColor(face, cv2.COLOR_BGR2GRAY)
    if not is_underexposed(luma):
        return image
    mean, std = _compute_mean_and_std(luma)
    gain = min(_TARGET_STD / std, _MAX_GAIN)
    levels = (np.arange(256) - mean) * gain + _TARGET_MEAN
    lookup_table = levels.clip(0, 255).astype(np.uint8)
    return cv2.GaussianBlur(cv2.LUT(image, lookup_table), _DENOISE_KERNEL, 0)


def _compute_mean_and_std(luma: Image) -> tuple[float, float]:
    means, stds = cv2.meanStdDev(luma)
    return means.item(), stds.item()
