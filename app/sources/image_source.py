"""An image file as a source: a single image, a multi-page TIFF, or an animation."""

from collections.abc import Iterator
from pathlib import Path

from gazecaps.app.sources import image_io
from gazecaps.app.sources.frame import Frame, Source

_TIFF_SIGNATURES = (b"II", b"MM")
_NON_ANIMATED_SIGNATURES = (*_TIFF_SIGNATURES, b"\xff\xd8", b"BM", b"P")  # Also JPEG, BMP, PNM.
_ANIMATION_MARKERS = (b"GIF8", b"acTL", b"ANIM", b"ftypavis")  # GIF, APNG, WebP, AVIF.
_HEADER_BYTES = 65_536


class ImageFileSource(Source):
    """Yields TIFF pages as stills, since they have no timestamps, and an animation as a video."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._encoded = image_io.read_image_bytes(Path(name))
        self._first_image = image_io.decode_image(self._encoded, name)
        header = self._encoded[:_HEADER_BYTES]
        self._is_tiff = header.startswith(_TIFF_SIGNATURES)
        frame_count = image_io.count_frames(self._encoded, name) if _may_be_animated(header) else 1
        self._is_animation = frame_count > 1
        self.frame_count = None if self._is_tiff else frame_count

    def __iter__(self) -> Iterator[Frame]:
        encoded = self._encoded
        if self._is_animation:
            for index, (time_s, image) in enumerate(image_io.decode_animation(encoded, self._name)):
                yield Frame(image, self._name, index, time_s)
            return
        yield Frame(self._first_image, self._name, still=True)
        if self._is_tiff:
            page_bytes = self._first_image.size
            pages = image_io.decode_remaining_tiff_pages(encoded, self._name, page_bytes)
            for index, page in enumerate(pages, start=1):
                yield Frame(page, self._name, index, still=True)

    def close(self) -> None:
        self._encoded = b""


def _may_be_animated(header: bytes) -> bool:
    """Return whether `header` has an animation marker, without importing Pillow."""
    if header.startswith(_NON_ANIMATED_SIGNATURES):
        return False
    return any(marker in header for marker in _ANIMATION_MARKERS)
