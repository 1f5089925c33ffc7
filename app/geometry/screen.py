"""A screen as a plane in camera axes."""

from dataclasses import dataclass

import cv2
import numpy as np

from gazecaps.app.geometry import Floats


@dataclass(frozen=True, slots=True, eq=False)
class Screen:
    """The pose and size of a screen. Pixels count from its top left, as its viewer sees it."""

    size_px: tuple[int, int]
    corner_cam_mm: Floats
    """The position of pixel (0, 0)."""
    steps_cam_mm: Floats
    """2 x 3: the offsets of one pixel to the right and one pixel down."""

    def pixels_to_cam_mm(self, points_px: Floats) -> Floats:
        return self.corner_cam_mm + points_px @ self.steps_cam_mm

    def intersect_ray(self, origin_cam_mm: Floats, direction_cam: Floats) -> Floats | None:
        """Return the pixel where a ray meets the screen's plane, or None if it points away.

        The pixel may lie outside `size_px`.

        >>> steps = np.array([[-0.25, 0, 0], [0, 0.25, 0]])
        >>> laptop = Screen((1200, 800), np.array([150, 5, 0]), steps)
        >>> laptop.intersect_ray(np.array([0, 0, 600]), np.array([0, 105, -600])).round()
        array([600., 400.])
        """
        # The unknowns are x_px, y_px and the distance along the ray.
        coefficients = np.array([*self.steps_cam_mm, -direction_cam]).T
        offset_cam_mm = (origin_cam_mm - self.corner_cam_mm)[:, None].astype(float)
        is_solved, solution = cv2.solve(coefficients, offset_cam_mm)
        if not is_solved or not solution[2, 0] > 0:
            return None
        return solution[:2, 0].astype(float)
