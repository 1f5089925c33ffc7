"""Conversion of decoded video frames to `Pixels`."""

import math
import threading
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, partial
from typing import NamedTuple

import av
import cv2
import numpy as np
from av.video.reformatter import VideoReformatter

from gazecaps.app.geometry import Floats, Image
from gazecaps.app.geometry.pixels import Pixels, YuvPlanes, rotate_quarter_turns

_BT709_WEIGHTS = (0.2126, 0.0722)
_BT601_WEIGHTS = (0.299, 0.114)
_RED_AND_BLUE_WEIGHTS = {1: _BT709_WEIGHTS, 2: _BT601_WEIGHTS, 5: _BT601_WEIGHTS, 6: _BT601_WEIGHTS}
"""Luma weights, by FFmpeg's AVColorSpace value. 2 is "unspecified"."""
_AVCOL_RANGE_JPEG = 2


class _Orientation(NamedTuple):
    """The display transform of a frame: a horizontal flip, then anticlockwise quarter turns."""

    mirrored: bool
    quarter_turns: int


class FrameConverter:
    """Converts the frames of one stream to upright pixels with a square aspect ratio.

    8-bit YUV 4:2:0 is wrapped without a copy, so that crops are read directly from its planes.
    Other formats are converted to BGR.
    """

    def __init__(self, pixel_aspect_ratio: float) -> None:
        self._pixel_aspect_ratio = pixel_aspect_ratio
        # A reformatter caches its last configuration, so each operation has its own.
        self._reformatters: dict[tuple[str, str], VideoReformatter] = defaultdict(VideoReformatter)
        self._reformat_lock = threading.Lock()  # The window converts frames on another thread.
        self._orientation_cache: dict[int, _Orientation] = {}

    def __call__(self, frame: av.VideoFrame) -> Pixels:
        if frame.rotation not in self._orientation_cache:  # Reading side data is slow.
            self._orientation_cache[frame.rotation] = _read_orientation(frame)
        orientation = self._orientation_cache[frame.rotation]
        if orientation.mirrored or not self._can_wrap_planes(frame):
            return self._convert_to_bgr(frame, orientation)
        return self._wrap_planes(frame, orientation.quarter_turns)

    def _can_wrap_planes(self, frame: av.VideoFrame) -> bool:
        return (
            frame.format.name in ("yuv420p", "yuvj420p")
            and frame.colorspace in _RED_AND_BLUE_WEIGHTS
            and self._pixel_aspect_ratio == 1
            and frame.planes[0].line_size >= 0
        )

    def _wrap_planes(self, frame: av.VideoFrame, quarter_turns: int) -> YuvPlanes:
        planes = tuple(
            np.frombuffer(plane, np.uint8).reshape(plane.height, -1)[:, : plane.width]
            for plane in frame.planes
        )
        full_range = frame.format.name == "yuvj420p" or frame.color_range == _AVCOL_RANGE_JPEG
        bgr_from_yuv = _compute_bgr_from_yuv(frame.colorspace, full_range)
        return YuvPlanes(planes, bgr_from_yuv, quarter_turns, partial(self._reformat, frame))

    def _convert_to_bgr(self, frame: av.VideoFrame, orientation: _Orientation) -> Image:
        size_wh = (round(frame.width * self._pixel_aspect_ratio), frame.height)
        image = self._reformat(frame, "bgr24", size_wh)
        if orientation.mirrored:
            image = cv2.flip(image, 1)
        return rotate_quarter_turns(image, orientation.quarter_turns)

    def _reformat(self, frame: av.VideoFrame, pixel_format: str, size_wh: Sequence[int]) -> Image:
        """Resize to `size_wh`, then convert to `pixel_format`. Two steps are faster than one."""
        resizer = self._reformatters[pixel_format, "resize"]
        converter = self._reformatters[pixel_format, "convert"]
        with self._reformat_lock:
            resized = resizer.reformat(frame, size_wh[0], size_wh[1], threads=1)
            return converter.reformat(resized, format=pixel_format, threads=1).to_ndarray()


def _read_orientation(frame: av.VideoFrame) -> _Orientation:
    """Decompose the display matrix. PyAV's `rotation` reports a flip as a rotation of 180°."""
    display_matrix = frame.side_data.get("DISPLAYMATRIX")
    if display_matrix is None:
        return _Orientation(mirrored=False, quarter_turns=0)
    (a, b), (c, d) = np.frombuffer(bytes(display_matrix), np.int32).reshape(3, 3)[:2, :2].tolist()
    mirrored = a * d < b * c  # The determinant is negative.
    sign = -1 if mirrored else 1
    angle_rad = -math.atan2(sign * b, sign * a)
    return _Orientation(mirrored, round(angle_rad / (math.pi / 2)))


@cache
def _compute_bgr_from_yuv(colour_space: int, full_range: bool) -> Floats:
    """Return the 3 x 4 affine map from 8-bit YUV to BGR."""
    red_weight, blue_weight = _RED_AND_BLUE_WEIGHTS[colour_space]
    y_from_bgr = np.array([blue_weight, 1 - red_weight - blue_weight, red_weight])
    u_from_bgr = ((1, 0, 0) - y_from_bgr) / (2 - 2 * blue_weight)
    v_from_bgr = ((0, 0, 1) - y_from_bgr) / (2 - 2 * red_weight)
    gains = np.ones((3, 1)) if full_range else np.array([[219], [224], [224]]) / 255
    bgr_from_yuv = np.linalg.inv(gains * [y_from_bgr, u_from_bgr, v_from_bgr])
    black_yuv = (0 if full_range else 16, 128, 128)
    return np.column_stack([bgr_from_yuv, -bgr_from_yuv @ black_yuv])
