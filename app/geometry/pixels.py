"""The pixel storage of a frame, and warps that read small crops without converting all of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from gazecaps.app.geometry import Floats, Image, build_resize_transform

_WARP_FLAGS = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
_CHROMA_FROM_LUMA = build_resize_transform(0.5)
_NEUTRAL_CHROMA = 128
_ROTATION_CODES = {1: cv2.ROTATE_90_COUNTERCLOCKWISE, 2: cv2.ROTATE_180, 3: cv2.ROTATE_90_CLOCKWISE}


@dataclass(frozen=True, eq=False)
class YuvPlanes:
    """A decoded YUV 4:2:0 frame: one luma plane, and two chroma planes at half resolution."""

    yuv: tuple[Image, ...]
    bgr_from_yuv: Floats
    """A 3 x 4 affine colour transform."""
    quarter_turns: int
    """The anticlockwise rotation that makes the planes upright."""
    reformat: Callable[[str, Sequence[int]], Image]
    """Returns the unrotated frame in an FFmpeg pixel format, at a (width, height)."""

    @cached_property
    def shape(self) -> tuple[int, int, int]:
        """The shape of the upright BGR image."""
        height, width = self.yuv[0].shape
        return (width, height, 3) if self.quarter_turns % 2 else (height, width, 3)

    @cached_property
    def bgr(self) -> Image:
        return self.convert_upright("bgr24", self.shape[1::-1])

    def convert_upright(self, pixel_format: str, size_wh: Sequence[int]) -> Image:
        """Return the upright frame in `pixel_format`, resized to `size_wh`."""
        stored_size_wh = size_wh[::-1] if self.quarter_turns % 2 else size_wh
        return rotate_quarter_turns(self.reformat(pixel_format, stored_size_wh), self.quarter_turns)

    def to_storage_transform(self, frame_from_crop: Floats) -> Floats:
        """Convert a 3 x 3 map into the upright frame to one into the unrotated luma plane."""
        height, width, _ = self.shape
        transform = frame_from_crop
        for _ in range(self.quarter_turns % 4):
            transform = np.array([[0, -1, height - 1], [1, 0, 0], [0, 0, 1]]) @ transform
            height, width = width, height
        return transform

    def __reduce__(self) -> tuple[Callable[[Image], Image], tuple[Image]]:
        """Pickle as a BGR array, because a decoder's frame cannot be pickled."""
        return np.asarray, (self.bgr,)


Pixels = Image | YuvPlanes


def rotate_quarter_turns(image: Image, quarter_turns: int) -> Image:
    """Return `image` rotated anticlockwise by `quarter_turns`, as a contiguous array."""
    if quarter_turns % 4:
        return cv2.rotate(image, _ROTATION_CODES[quarter_turns % 4])
    return np.ascontiguousarray(image)


def warp_to_bgr(
    pixels: Pixels,
    frame_from_crop: Floats,
    size_wh: tuple[int, int],
    supersampling: int = 1,
    black_border: bool = False,
) -> Image:
    """Return a BGR crop of `size_wh`, sampled through the 3 x 3 map `frame_from_crop`.

    Each output pixel averages `supersampling` squared samples. Samples outside the frame repeat
    its edge, or are black if `black_border` is true.
    """
    border_value = 0 if black_border else None
    if not isinstance(pixels, YuvPlanes):
        return _warp_array(pixels, frame_from_crop, size_wh, supersampling, border_value)
    luma, *chroma_planes = pixels.yuv
    luma_from_crop = pixels.to_storage_transform(frame_from_crop)
    chroma_from_crop = _CHROMA_FROM_LUMA @ luma_from_crop
    chroma_border_value = _NEUTRAL_CHROMA if black_border else None
    channels = [_warp_array(luma, luma_from_crop, size_wh, supersampling, border_value)]
    for plane in chroma_planes:
        channels.append(_warp_array(plane, chroma_from_crop, size_wh, 1, chroma_border_value))
    return cv2.transform(cv2.merge(channels), pixels.bgr_from_yuv)


def warp_to_grey(
    pixels: Pixels, frame_from_crop: Floats, size_wh: tuple[int, int], supersampling: int = 1
) -> Image:
    """Return a single-channel crop. The arguments are those of `warp_to_bgr`."""
    if isinstance(pixels, YuvPlanes):
        luma_from_crop = pixels.to_storage_transform(frame_from_crop)
        return _warp_array(pixels.yuv[0], luma_from_crop, size_wh, supersampling)
    crop = _warp_array(pixels, frame_from_crop, size_wh, supersampling)
    return cv2.cvtColor(crop, cv2.COLOR_BGR2GRAY)


def resize_to_bgra(pixels: Pixels, size_wh: Sequence[int]) -> Image:
    """Return the whole frame as a BGRA image of `size_wh`, for display."""
    if isinstance(pixels, YuvPlanes):
        return pixels.convert_upright("bgra", size_wh)
    is_strong_reduction = 2 * size_wh[1] < len(pixels)
    interpolation = cv2.INTER_AREA if is_strong_reduction else cv2.INTER_LINEAR
    resized = cv2.resize(pixels, size_wh, interpolation=interpolation)
    return cv2.cvtColor(resized, cv2.COLOR_BGR2BGRA)


def _warp_array(
    image: Image,
    image_from_crop: Floats,
    size_wh: tuple[int, int],
    supersampling: int,
    border_value: int | None = None,
) -> Image:
    """Warp `image`. If `border_value` is None, samples outside it repeat its edge."""
    if supersampling > 1:
        image_from_large_crop = image_from_crop @ build_resize_transform(1 / supersampling)
        large_size_wh = (supersampling * size_wh[0], supersampling * size_wh[1])
        large_crop = _warp_array(image, image_from_large_crop, large_size_wh, 1, border_value)
        return cv2.resize(large_crop, size_wh, interpolation=cv2.INTER_AREA)
    border_mode = cv2.BORDER_REPLICATE if border_value is None else cv2.BORDER_CONSTANT
    return cv2.warpPerspective(
        image, image_from_crop, size_wh, None, _WARP_FLAGS, border_mode, border_value or 0
    )
