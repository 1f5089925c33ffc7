"""A heat map of gaze points, weighted by duration."""

import math

import cv2
import numpy as np

from gazecaps.app.geometry import Floats, Image

_COLUMN_COUNT = 96
_BLUR_SIGMA_CELLS = 2.8
_MAX_ALPHA = 170


def _build_palette_bgra() -> Image:
    levels = np.arange(256)
    colours_bgr = cv2.applyColorMap(levels.astype(np.uint8), cv2.COLORMAP_INFERNO).reshape(-1, 3)
    alphas = np.minimum(2 * levels, _MAX_ALPHA)
    return np.column_stack([colours_bgr, alphas]).astype(np.uint8)


_PALETTE_BGRA = _build_palette_bgra()


class HeatMap:
    """Accumulates dwell time on a coarse grid that covers a rectangle of `size_wh`."""

    def __init__(self, size_wh: tuple[float, float]) -> None:
        self._size_wh = size_wh
        row_count = max(round(_COLUMN_COUNT * size_wh[1] / size_wh[0]), 1)
        self.dwell_s = np.zeros((row_count, _COLUMN_COUNT))

    def add_points(self, points: Floats, durations_s: Floats) -> None:
        """Add `durations_s` at the (x, y) `points`. Points outside the rectangle are ignored."""
        ranges_yx = [(0, length) for length in self._size_wh[::-1]]
        histogram, _ = np.histogramdd(
            points[:, ::-1], self.dwell_s.shape, ranges_yx, weights=durations_s
        )
        self.dwell_s += histogram

    def apply_decay(self, elapsed_s: float, time_constant_s: float) -> None:
        """Decay the accumulated dwell time exponentially over `elapsed_s`."""
        self.dwell_s *= math.exp(-elapsed_s / time_constant_s)

    def render_bgra(self, saturation_s: float | None = None) -> Image:
        """Return the blurred grid as a BGRA image.

        The colour scale saturates at a fixation of `saturation_s`, or by default at the maximum.
        """
        blurred = cv2.GaussianBlur(
            self.dwell_s, (0, 0), _BLUR_SIGMA_CELLS, borderType=cv2.BORDER_CONSTANT
        )
        if saturation_s:
            full_scale = saturation_s / (2 * math.pi * _BLUR_SIGMA_CELLS**2)
        else:
            full_scale = float(blurred.max()) + 1e-12
        levels = 255 * np.minimum(blurred / full_scale, 1)
        return _PALETTE_BGRA[levels.astype(np.uint8)]
