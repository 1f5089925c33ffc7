"""The rendered test subject at a laptop, and the angular error of a screen point."""

from gazecaps.app.geometry import compute_angle_between_deg
from gazecaps.export.assets.rendered_subject import (
    EYE_POSITION_MM,
    SCREEN_SIZE_MM,
    compute_target_mm,
    render_subject,
)

__all__ = [
    "EYE_POSITION_MM",
    "SCREEN_SIZE_MM",
    "compute_error_deg",
    "compute_target_mm",
    "render_subject",
]


def compute_error_deg(expected_point, estimated_point, eye_position_mm=EYE_POSITION_MM):
    """Return the visual angle between two points, each in fractions of the screen size."""
    expected_direction = compute_target_mm(expected_point) - eye_position_mm
    estimated_direction = compute_target_mm(estimated_point) - eye_position_mm
    return compute_angle_between_deg(expected_direction, estimated_direction)
