"""Checks that reject invalid calibration data, which a fit would absorb into a wrong model."""

import math

import numpy as np

from gazecaps.app.calibration.samples import CalibrationSamples
from gazecaps.app.errors import CalibrationError
from gazecaps.app.geometry import Floats, compute_angle_between_deg
from gazecaps.app.geometry.screen import Screen

MIN_TARGET_COUNT = 5
_MIN_TARGET_DEVIATION = 0.05
"""Of the targets in their narrowest direction, as a fraction of the screen size."""

# Correlations of gaze and targets. A webcam measures the vertical direction less accurately.
_MIN_X_CORRELATION = 0.5
_MIN_Y_CORRELATION = 0.25
_LOW_TRUE_Y_CORRELATION = 0.6
# Lower bounds on the spread of the gaze, so that a nearly constant gaze has no correlation.
_GAZE_NOISE_RAD = math.radians(1.5)
_MIN_GAZE_VARIANCE_RATIO = 0.1

_MAX_VIEWING_ANGLE_DEG = 55.0
_MIN_WIDTH_TO_DISTANCE = 0.08
_MAX_WIDTH_TO_DISTANCE = 3.0
_MAX_GAIN = 2.0
_GAIN_STANDARD_ERRORS = 3


class GazeTargetMismatchError(CalibrationError):
    """Open eyes were detected, but the gaze did not follow the targets."""


class AxisMismatchError(CalibrationError):
    """The gaze followed the targets, but with an inverted axis or with swapped axes."""


def require_target_spread(targets_px: Floats, size_px: tuple[int, int], qualifier: str) -> None:
    """Raise `CalibrationError` unless there are enough distinct targets, spread in both axes.

    `qualifier` follows "targets" in the message, and identifies the counted subset.
    """
    distinct = np.unique(np.reshape(targets_px, (-1, 2)), axis=0) / size_px
    if len(distinct) < MIN_TARGET_COUNT:
        raise CalibrationError(
            f"Too few targets {qualifier}: {len(distinct)}. "
            f"Calibration requires at least {MIN_TARGET_COUNT}."
        )
    min_variance, max_variance = np.linalg.eigvalsh(np.cov(distinct.T))
    if max_variance < _MIN_TARGET_DEVIATION**2:
        span_x_px, span_y_px = np.ptp(distinct, axis=0) * size_px
        raise CalibrationError(
            f"The targets {qualifier} span only {span_x_px:.0f}x{span_y_px:.0f} of the screen's "
            f"{size_px[0]}x{size_px[1]} pixels. x_px and y_px must be pixels, not percentages."
        )
    if min_variance < _MIN_TARGET_DEVIATION**2:
        raise CalibrationError(
            f"The {len(distinct)} targets {qualifier} lie on one line. "
            "They must vary in both x_px and y_px."
        )


def require_matching_axes(samples: CalibrationSamples) -> None:
    """Raise `AxisMismatchError` if the gaze follows the targets with inverted or swapped axes.

    The check precedes the fit, which could absorb the fault by rotating the screen.
    """
    correlations = _correlate_targets_with_gaze(samples)
    x_correlation, y_correlation = correlations.diagonal()
    cross_correlation = min(abs(correlations[0, 1]), abs(correlations[1, 0]))
    if cross_correlation > max(_MIN_X_CORRELATION, abs(x_correlation), abs(y_correlation)):
        raise AxisMismatchError(
            "The gaze moved vertically when the targets moved horizontally, so x and y are "
            "swapped, or the camera is rotated. Swap x_px and y_px, or use --rotate."
        )
    is_y_inverted = y_correlation < -_MIN_Y_CORRELATION
    if x_correlation < -_MIN_X_CORRELATION:
        message = (
            "The gaze moved left when the targets moved right, so the images are mirrored. "
            "Turn mirroring off in the camera or recorder, or add or remove --mirror."
        )
        if is_y_inverted:
            message += " It also moved up when they moved down: y_px must count from the top."
        raise AxisMismatchError(message)
    if is_y_inverted and x_correlation > _MIN_X_CORRELATION:
        raise AxisMismatchError(
            "The gaze moved up when the targets moved down, so y is counted from the bottom of "
            "the screen. y_px must count from the top: use the screen's height minus y_px."
        )


def require_gaze_follows_targets(samples: CalibrationSamples, screen: Screen) -> None:
    """Raise `GazeTargetMismatchError` unless the gaze correlates with the targets in both axes."""
    target_yaw_rad = samples.compute_target_angles_rad(screen)[:, 1]
    (target_variance, covariance), (_, gaze_variance) = np.cov(
        target_yaw_rad, samples.gaze_rad[:, 1]
    )
    gaze_variance = max(gaze_variance, _MIN_GAZE_VARIANCE_RATIO * target_variance)
    if covariance <= _MIN_X_CORRELATION * np.sqrt(target_variance * gaze_variance):
        raise GazeTargetMismatchError(
            "The gaze did not follow the targets: the horizontal correlation must exceed "
            f"{_MIN_X_CORRELATION}. Look at each target, with your face well lit."
        )
    if _correlate_targets_with_gaze(samples)[1, 1] < _compute_min_y_correlation(len(samples)):
        raise GazeTargetMismatchError(
            "The gaze did not follow the targets vertically: the correlation is below "
            f"{_compute_min_y_correlation(len(samples)):.2f}. Look at each target with your face "
            "well lit, and measure y_px from the top of the screen."
        )


def is_plausible_screen(screen: Screen, samples: CalibrationSamples) -> bool:
    """Return whether a person at the mean position of `samples` could use `screen`."""
    width_mm, distance_mm, viewing_angle_deg = _measure_viewing_geometry(screen, samples)
    return (
        _MIN_WIDTH_TO_DISTANCE <= width_mm / distance_mm <= _MAX_WIDTH_TO_DISTANCE
        and viewing_angle_deg <= _MAX_VIEWING_ANGLE_DEG
    )


def require_plausible_screen(screen: Screen, samples: CalibrationSamples) -> None:
    """Raise `CalibrationError` unless `is_plausible_screen` is true."""
    if is_plausible_screen(screen, samples):
        return
    width_mm, distance_mm, viewing_angle_deg = _measure_viewing_geometry(screen, samples)
    width_px, height_px = screen.size_px
    raise CalibrationError(
        f"The gaze matches the targets only on an implausible screen: {width_mm:.0f} mm wide, "
        f"{distance_mm:.0f} mm away and viewed {viewing_angle_deg:.0f}° off its axis. Check that "
        f"the targets are pixels of a {width_px}x{height_px} screen, from its top left."
    )


def require_plausible_gain(screen: Screen, samples: CalibrationSamples) -> None:
    """Raise `CalibrationError` if the gaze gain significantly exceeds `_MAX_GAIN`.

    The screen fit adapts to a wrong scale of both axes, but not of only one.
    """
    target_rad = samples.compute_target_angles_rad(screen)
    for axis, column_name in enumerate(("y_px", "x_px")):
        (gain, _), covariance = np.polyfit(
            target_rad[:, axis], samples.gaze_rad[:, axis], deg=1, cov=True
        )
        if gain - _GAIN_STANDARD_ERRORS * math.sqrt(covariance[0, 0]) > _MAX_GAIN:
            raise CalibrationError(
                f"The gaze moved {gain:.1f} times as far as the targets' {column_name}, which is "
                f"implausible (the limit is {_MAX_GAIN:g}). Check the unit of {column_name} "
                "and the screen resolution."
            )


def _measure_viewing_geometry(
    screen: Screen, samples: CalibrationSamples
) -> tuple[float, float, float]:
    """Return the screen's width and distance in mm, and the eyes' angle from its normal."""
    x_step_mm, y_step_mm = screen.steps_cam_mm
    centre_cam_mm = screen.pixels_to_cam_mm(np.array(screen.size_px) / 2)
    centre_to_eyes_mm = samples.origin_cam_mm.mean(axis=0) - centre_cam_mm
    front_normal = np.cross(y_step_mm, x_step_mm)
    return (
        float(np.linalg.norm(x_step_mm)) * screen.size_px[0],
        float(np.linalg.norm(centre_to_eyes_mm)),
        float(compute_angle_between_deg(front_normal, centre_to_eyes_mm)),
    )


def _correlate_targets_with_gaze(samples: CalibrationSamples) -> Floats:
    """Return the 2 x 2 correlations of the targets' x and y (rows) with the gaze's (columns).

    The gaze is measured where it meets the camera's plane, which compensates for head movement.
    """
    origins_mm = samples.origin_cam_mm
    directions = samples.compute_directions_cam(samples.gaze_rad)
    forward = -directions[:, 2:]
    # The intersection divided by the eyes' distance, as an angle so that it stays bounded.
    gaze_xy_rad = np.arctan2(
        origins_mm[:, :2] * forward + directions[:, :2] * origins_mm[:, 2:],
        origins_mm[:, 2:] * forward,
    )
    gaze_xy_rad[:, 0] *= -1  # The viewer's right is the camera's left.
    covariances = np.cov(samples.target_px, gaze_xy_rad, rowvar=False)
    target_std_px, gaze_std_rad = np.split(np.sqrt(covariances.diagonal()), 2)
    gaze_std_rad = np.maximum(gaze_std_rad, _GAZE_NOISE_RAD)
    return covariances[:2, 2:] / (np.outer(target_std_px, gaze_std_rad) + 1e-12)


def _compute_min_y_correlation(sample_count: int) -> float:
    """Return the required vertical correlation. It is lower for few samples, which are noisy.

    A person whose true correlation is `_LOW_TRUE_Y_CORRELATION` passes with a probability of at
    least 97.5%, by Fisher's transformation.
    """
    margin = 1.96 / math.sqrt(sample_count - 3)
    return min(math.tanh(math.atanh(_LOW_TRUE_Y_CORRELATION) - margin), _MIN_Y_CORRELATION)
