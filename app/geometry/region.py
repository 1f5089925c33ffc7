"""A rotated square region of interest, which is the input of a face network."""

import math
from dataclasses import dataclass

import numpy as np

from gazecaps.app.geometry import Floats, Image
from gazecaps.app.geometry.pixels import Pixels, warp_to_bgr

# Distances between centres are in units of the side length.
_SAME_FACE_DISTANCE = 0.25
_OVERLAP_DISTANCE = 0.55
_ALIGNED_DISTANCE = 0.07
_ALIGNED_SIZE_RATIOS = (0.82, 1.22)
_PROXIMITY_LOG_SIZE_SIGMA = 0.35


@dataclass(frozen=True, slots=True, eq=False)
class Region:
    """A square in frame pixels, rotated clockwise by `roll_rad` about its centre."""

    centre_px: Floats
    side_px: float
    roll_rad: float = 0.0

    def crop_image(self, pixels: Pixels, size_px: int, black_border: bool = False) -> Image:
        """Return the region of `pixels` as a BGR image of `size_px` squared."""
        frame_from_crop = self.compute_frame_from_crop(size_px)
        return warp_to_bgr(pixels, frame_from_crop, (size_px, size_px), black_border=black_border)

    def compute_frame_from_crop(self, size_px: int) -> Floats:
        """Return the 3 x 3 map from the pixels of a crop of `size_px` to those of the frame."""
        matrix = np.eye(3)
        matrix[:2, :2] = self._compute_linear_map(size_px)
        matrix[:2, 2] = self.crop_to_frame(np.zeros(2), size_px)
        return matrix

    def crop_to_frame(self, points_px: Floats, size_px: int) -> Floats:
        """Convert `points_px` in a crop of `size_px` to frame pixels."""
        centred_px = points_px - (size_px - 1) / 2
        return centred_px @ self._compute_linear_map(size_px).T + self.centre_px

    def rescale_coordinates(self, scale: float) -> "Region":
        """Return the same region in a frame that is resized by `scale`."""
        return Region((self.centre_px + 0.5) * scale - 0.5, self.side_px * scale, self.roll_rad)

    def is_same_face(self, other: "Region") -> bool:
        """Return whether the centre of `other` is too close to belong to a separate face."""
        return self._compute_relative_distance(other) < _SAME_FACE_DISTANCE

    def overlaps(self, other: "Region") -> bool:
        """Return whether the faces in this region and in `other` may occlude each other."""
        return self._compute_relative_distance(other) < _OVERLAP_DISTANCE

    def is_aligned_with(self, other: "Region") -> bool:
        """Return whether `other` is close enough in position and size for the same mesh result."""
        distance = math.dist(self.centre_px, other.centre_px) / self.side_px
        min_ratio, max_ratio = _ALIGNED_SIZE_RATIOS
        return distance < _ALIGNED_DISTANCE and min_ratio < other.side_px / self.side_px < max_ratio

    def compute_proximity(self, other: "Region") -> float:
        """Return a Gaussian similarity of position and size in (0, 1]. Equal regions score 1."""
        size_distance = math.log(other.side_px / self.side_px) / _PROXIMITY_LOG_SIZE_SIGMA
        return math.exp(-(self._compute_relative_distance(other) ** 2 + size_distance**2) / 2)

    def _compute_relative_distance(self, other: "Region") -> float:
        distance_px = math.dist(self.centre_px.tolist(), other.centre_px.tolist())
        return distance_px / max(self.side_px, other.side_px)

    def _compute_linear_map(self, size_px: int) -> Floats:
        scale = self.side_px / size_px
        cosine = scale * math.cos(self.roll_rad)
        sine = scale * math.sin(self.roll_rad)
        return np.array([[cosine, -sine], [sine, cosine]])


def compute_roll_rad(left_px: Floats, right_px: Floats) -> float:
    """Return the clockwise angle of the line from `left_px` to `right_px`."""
    return math.atan2(right_px[1] - left_px[1], right_px[0] - left_px[0])
