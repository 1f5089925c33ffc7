"""Geometry of the zoom step, which also cancels a constant offset of the gaze estimate."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from gazecaps.app.geometry import Floats

_MIN_FACTOR = 2.5
_MAX_FACTOR = 6.0


@dataclass(frozen=True, slots=True, eq=False)
class ZoomRegion:
    """A square of the screen (the source), displayed magnified in a larger square (the lens)."""

    source_corner_px: Floats
    """Top left corner of the source."""
    lens_corner_px: Floats
    """Top left corner of the lens."""
    lens_side_px: float
    factor: float
    initial_gaze_px: Floats
    """The gaze point when the zoom opened."""

    @classmethod
    def from_centre(
        cls, centre_px: Floats, gaze_px: Floats, radius_px: float, screen_size_px: tuple[int, int]
    ) -> Self:
        """Magnify about `radius_px` around `centre_px`, with both squares kept on the screen."""

        def compute_corner_px(side_px: float) -> Floats:
            return (centre_px - side_px / 2).clip(0, np.subtract(screen_size_px, side_px))

        lens_side_px = float(min(screen_size_px))
        factor = float(np.clip(lens_side_px / (2 * radius_px), _MIN_FACTOR, _MAX_FACTOR))
        return cls(
            source_corner_px=compute_corner_px(lens_side_px / factor),
            lens_corner_px=compute_corner_px(lens_side_px),
            lens_side_px=lens_side_px,
            factor=factor,
            initial_gaze_px=gaze_px,
        )

    @property
    def source_side_px(self) -> float:
        return self.lens_side_px / self.factor

    def source_to_lens_px(self, point_px: Floats) -> Floats:
        """Return the screen position at which the lens displays `point_px`."""
        return self.lens_corner_px + self.factor * (point_px - self.source_corner_px)

    def estimate_target_px(self, gaze_px: Floats, head_offset_px: Floats) -> Floats:
        """Return the source point that the user fixated both before the zoom and in the lens.

        `initial_gaze_px` and `gaze_px` have the same offset error, so their difference equals
        the displacement of the target by the zoom, which determines the target.

        >>> target, offset = np.array([900.0, 500.0]), np.array([80.0, -50.0])
        >>> zoom = ZoomRegion.from_centre(target + offset, target + offset, 150, (1920, 1080))
        >>> zoom.estimate_target_px(zoom.source_to_lens_px(target) + offset, np.zeros(2)).round()
        array([900., 500.])
        """
        displacement_px = gaze_px - self.initial_gaze_px
        origin_in_lens_px = self.source_to_lens_px(np.zeros(2))
        target_px = (displacement_px - origin_in_lens_px) / (self.factor - 1)
        return target_px + head_offset_px / self.factor

    def contains_point(self, point_px: Floats, margin_px: float) -> bool:
        """Return True if `point_px` is in the source square, extended by `margin_px`."""
        relative_px = point_px - self.source_corner_px
        limit_px = self.source_side_px + margin_px
        return bool(((relative_px >= -margin_px) & (relative_px <= limit_px)).all())

    def clamp_point(self, point_px: Floats) -> Floats:
        """Return the point of the source square that is nearest to `point_px`."""
        last_pixel_px = self.source_corner_px + self.source_side_px - 1
        return point_px.clip(self.source_corner_px, last_pixel_px)
