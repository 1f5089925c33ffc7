"""Reading and writing image files. Every format is decoded to upright 8-bit BGR."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from gazecaps import MAX_MEGAPIXELS
from gazecaps.app.errors import SourceError
from gazecaps.app.geometry import Image
from gazecaps.app.storage.files import atomic_write

UNSUPPORTED_IMAGE_SUFFIXES = frozenset({".heic", ".heif"})
"""These files are listed as images, so that reading one gives a specific error."""
_MAX_FILE_BYTES = 2 * 10**9
_READ_FLAGS = cv2.IMREAD_ANYCOLOR | cv2.IMREAD_ANYDEPTH
_WHITE_LEVELS = (1, *(2**bits - 1 for bits in (8, 10, 12, 14, 16)))
_TIFF_BATCH_BYTES = 2 * 10**8
_DEFAULT_FRAME_DELAY_MS = 100

# Decoding failures are raised as `SourceError`; OpenCV would also log them.
cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)


def read_image(path: Path) -> Image:
    """Return the first image in the file at `path`, or raise `SourceError`."""
    return decode_image(read_image_bytes(path), str(path))


def write_image(image: Image, path: Path) -> None:
    """Write `image` atomically, in the format that the suffix of `path` selects."""
    _, encoded = cv2.imencode(path.suffix, image)
    with atomic_write(path) as partial_path:
        partial_path.write_bytes(encoded.tobytes())


def read_image_bytes(path: Path) -> bytes:
    """Return the contents of `path`. Raise `SourceError` if it is unreadable, HEIF or too large."""
    if path.suffix.lower() in UNSUPPORTED_IMAGE_SUFFIXES:
        raise SourceError(f"{path} is a HEIF image, which is not supported. Export it as JPEG.")
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise SourceError(
                f"{path} is {path.stat().st_size:,} bytes, which is larger than the limit of "
                f"{_MAX_FILE_BYTES // 10**9} GB."
            )
        return path.read_bytes()
    except OSError as error:
        raise SourceError(f"{path}: {error.strerror}.") from error


def decode_image(encoded: bytes, name: str) -> Image:
    """Decode the first image in `encoded`. `name` identifies it in error messages."""
    if not encoded:
        raise SourceError(f"{name} is empty.")
    if encoded[4:11] == b"ftypavi":  # OpenCV ignores the orientation of AVIF files.
        _, first_image = next(decode_animation(encoded, name))
        return first_image
    with _translate_opencv_errors(name):
        image = cv2.imdecode(np.frombuffer(encoded, np.uint8), _READ_FLAGS)
    if image is None:
        raise SourceError(f"{name} is not an image, or is damaged.")
    return _convert_to_bgr8(image)


def decode_remaining_tiff_pages(encoded: bytes, name: str, page_bytes: int) -> Iterator[Image]:
    """Yield the pages after the first. `page_bytes` is the decoded size of one page.

    Pages are decoded in batches, because each OpenCV call scans the file from its start.
    """
    batch_size = max(_TIFF_BATCH_BYTES // page_bytes, 1)
    first_page = 1
    while True:
        page_range = (first_page, first_page + batch_size)
        with _translate_opencv_errors(name):
            _, pages = cv2.imdecodemulti(
                np.frombuffer(encoded, np.uint8), _READ_FLAGS, range=page_range
            )
        yield from map(_convert_to_bgr8, pages)
        if len(pages) < batch_size:
            return
        first_page += batch_size


def count_frames(encoded: bytes, name: str) -> int:
    """Return the number of frames in a GIF, PNG, WebP or AVIF file."""
    with _open_with_pillow(encoded, name) as image:
        return int(getattr(image, "n_frames", 1))


def decode_animation(encoded: bytes, name: str) -> Iterator[tuple[float, Image]]:
    """Yield the timestamp in seconds and the image of each frame."""
    from PIL import ImageOps, ImageSequence

    with _open_with_pillow(encoded, name) as image:
        time_ms = 0.0
        for frame in ImageSequence.Iterator(image):
            rgb = np.asarray(ImageOps.exif_transpose(frame).convert("RGB"))
            yield time_ms / 1000, cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR)
            time_ms += frame.info.get("duration") or _DEFAULT_FRAME_DELAY_MS


@contextmanager
def _open_with_pillow(encoded: bytes, name: str) -> Iterator[Any]:
    import PIL.Image

    max_pixels = MAX_MEGAPIXELS * 10**6
    PIL.Image.MAX_IMAGE_PIXELS = max(PIL.Image.MAX_IMAGE_PIXELS or 0, max_pixels)
    try:
        with PIL.Image.open(io.BytesIO(encoded)) as image:
            if image.width * image.height > max_pixels:
                raise ValueError(
                    f"Image size {image.width}x{image.height} exceeds the limit of "
                    f"{MAX_MEGAPIXELS} megapixels."
                )
            yield image
    except Exception as error:  # Pillow's format plug-ins raise many exception types.
        raise _build_decoding_error(name) from error


@contextmanager
def _translate_opencv_errors(name: str) -> Iterator[None]:
    try:
        yield
    except cv2.error as error:
        raise _build_decoding_error(name) from error


def _build_decoding_error(name: str) -> SourceError:
    return SourceError(f"{name} is damaged, or exceeds the limit of {MAX_MEGAPIXELS} megapixels.")


def _convert_to_bgr8(image: NDArray[Any]) -> Image:
    if image.dtype != np.uint8:
        image = _scale_to_uint8(image)
    return cv2.cvtColor(image, cv2.COLOR_GRAY2BGR) if image.ndim == 2 else image


def _scale_to_uint8(image: NDArray[Any]) -> Image:
    """Scale by the smallest standard white level that is at least the maximum of `image`.

    Files do not declare their range, and cameras often fill only 10 or 12 of 16 bits.
    """
    if image.dtype.kind == "f":
        image = np.nan_to_num(image, posinf=0, neginf=0)
        peak = np.percentile(image[::4, ::4], 99) / 2  # HDR highlights may exceed white.
    else:
        peak = image.max()
    white_level = next((level for level in _WHITE_LEVELS if peak <= level), peak)
    return cv2.convertScaleAbs(image.astype(np.float32).clip(0), alpha=255 / float(white_level))
