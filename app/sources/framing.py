"""The user's geometric preprocessing of each frame."""

import math
from dataclasses import dataclass, replace

import cv2

from gazecaps.app.errors import OptionError, SourceError
from gazecaps.app.geometry import Image
from gazecaps.app.geometry.pixels import rotate_quarter_turns
from gazecaps.app.sources.frame import Frame

_MAX_TILES = 100


@dataclass(frozen=True, slots=True)
class Framing:
    """Crops, rotates and mirrors a frame, in that order. The pipeline then applies `grid`."""

    crop: tuple[int, ...] | None = None
    """Left, top, width and height, in pixels."""
    rotate_deg: float = 0.0
    """Positive is clockwise."""
    grid: tuple[int, int] = (1, 1)
    """Columns and rows of tiles, each of which comes from a separate camera."""
    mirror: bool = False
    """Flips the image horizontally, to undo a camera or a program that mirrors it."""

    def __post_init__(self) -> None:
        crop = self.crop
        if crop is not None and (len(crop) != 4 or min(crop) < 0 or min(crop[2:]) < 1):
            raise OptionError(
                "crop must be four integers (left, top, width, height) with left and top >= 0 "
                f"and width and height >= 1, got {crop}."
            )
        if not math.isfinite(self.rotate_deg):
            raise OptionError(f"rotate_deg must be a finite number, got {self.rotate_deg}.")
        if len(self.grid) != 2 or min(self.grid) < 1 or math.prod(self.grid) > _MAX_TILES:
            raise OptionError(
                f"grid must be (columns, rows) with 1 to {_MAX_TILES} tiles, got {self.grid}."
            )

    def __call__(self, frame: Frame) -> Frame:
        if self.crop is None and not self.rotate_deg and not self.mirror:
            return frame
        image = self._rotate_image(self._crop_frame(frame))
        if self.mirror:
            image = cv2.flip(image, 1)
        return replace(frame, pixels=image)

    def _crop_frame(self, frame: Frame) -> Image:
        frame_height, frame_width, _ = frame.pixels.shape
        left, top, width, height = self.crop or (0, 0, frame_width, frame_height)
        if left + width > frame_width or top + height > frame_height:
            raise SourceError(
                f"crop {left},{top},{width},{height} extends outside {frame.source}, "
                f"which is {frame_width}x{frame_height}."
            )
        return frame.image[top : top + height, left : left + width]

    def _rotate_image(self, image: Image) -> Image:
        """Rotate by `rotate_deg`. The output has the size of the nearest quarter turn."""
        quarter_turns = round(self.rotate_deg / 90)
        image = rotate_quarter_turns(image, -quarter_turns)
        remainder_deg = self.rotate_deg - 90 * quarter_turns
        if not remainder_deg:
            return image
        height, width = image.shape[:2]
        centre_px = ((width - 1) / 2, (height - 1) / 2)
        rotation = cv2.getRotationMatrix2D(centre_px, -remainder_deg, 1)
        return cv2.warpAffine(image, rotation, (width, height))
