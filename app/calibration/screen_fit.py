"""Fits the screen pose jointly with an `AngleCorrection`, with Gaussian priors on both.

From one head position, a gaze estimate that is too low cannot be distinguished from a screen that
lies lower. So each likely `ScreenPrior` is fitted, and the most probable fit is selected.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from gazecaps.app.calibration import checks
from gazecaps.app.calibration.angle_correction import (
    POSTURE_TERM_COUNT,
    AngleCorrection,
    build_design_matrix,
)
from gazecaps.app.calibration.profile import Display
from gazecaps.app.calibration.samples import CalibrationSamples
from gazecaps.app.geometry import Floats, compute_angular_errors_deg
from gazecaps.app.geometry.sampling import select_evenly_spaced_indices
from gazecaps.app.geometry.screen import Screen


class CameraPosition(NamedTuple):
    """A camera position in screen widths and heights from the top left, and its probability."""

    x: float
    y: float
    probability: float


CAMERA_POSITIONS = {
    "top": CameraPosition(0.5, 0.0, 0.82),
    "bottom": CameraPosition(0.5, 1.0, 0.06),
    "left": CameraPosition(0.0, 0.5, 0.01),
    "right": CameraPosition(1.0, 0.5, 0.01),
    "top-left": CameraPosition(0.0, 0.0, 0.02),
    "top-right": CameraPosition(1.0, 0.0, 0.02),
    "bottom-left": CameraPosition(0.0, 1.0, 0.02),
    "bottom-right": CameraPosition(1.0, 1.0, 0.02),
    "elsewhere": CameraPosition(0.5, 0.0, 0.02),
}
_BEZEL_MM = 5.0
_DEFAULT_WIDTH_MM = 380.0
_SCREEN_AXES_CAM = np.array([[-1.0, 0, 0], [0, 1, 0]])
"""The screen's x and y in camera axes. The viewer's right is the camera's left."""

# Standard deviations of the screen's translation (mm) and rotation vector (radians).
_EDGE_POSE_STD = np.array([8, 8, 12, *np.radians([7, 3, 1.5])])
_FREE_POSE_STD = np.array([300, 200, 120, *np.radians([12, 25, 4])])
# Standard deviations of the logarithm of the screen size. A reported size may be wrong.
_REPORTED_SIZE_STD = 0.02
_UNKNOWN_SIZE_STD = 0.4
_SIZE_STD_PROBABILITIES = {_REPORTED_SIZE_STD: 0.99, _UNKNOWN_SIZE_STD: 0.01}
_OFFSET_SCALE_PROBABILITIES = {1.0: 0.85, 3.0: 0.15}
"""Some people have a constant gaze offset that is several times the typical one."""
_CORRECTION_WEIGHT_STD = np.array(
    [[math.radians(2.2)] * 2, [0.08, 0.04], [0.04, 0.08], [0.12, 0.04], [0.04, 0.12]]
    + [[math.radians(1.6)] * 2] * POSTURE_TERM_COUNT
)
"""For pitch and yaw, with a row for each column of `build_design_matrix`."""
_TRANSIENT_OFFSET_STD_RAD = math.radians(1.4)
"""Of an offset that lasts only as long as the calibration, from lighting or eyelid position."""
_TYPICAL_ERROR_DEG = 6.0
_EFFECTIVE_SAMPLE_COUNT = 12
"""A person's errors are correlated, so any number of samples counts as this many at most."""

# The layout of the parameter vector, in which each value is in its prior's standard deviations.
_SCREEN_PARAMETERS = slice(0, 7)
_TRANSIENT_PARAMETERS = slice(7, 9)
_WEIGHT_PARAMETERS = slice(9, None)

_IMPLAUSIBLE_SCREEN_COST = 5.0
"""A negative log probability. An implausible screen that is selected despite it is an error."""

_MAX_SEGMENT_COUNT = 96
_MIN_OUTLIER_DEG = 5.0
_OUTLIER_MEDIANS = 3.0
_OUTLIER_FRACTION_OF_MAX = 0.6
_MIN_INLIER_FRACTION = 0.7


@dataclass(frozen=True, slots=True)
class ScreenPrior:
    """One hypothesis about the screen's size, the camera's position and the person's offset."""

    size_px: tuple[int, int]
    size_mm: tuple[float, float]
    camera_at: str = "top"
    log_size_std: float = _REPORTED_SIZE_STD
    offset_scale: float = 1.0

    def build_screen(self, parameters: Floats | None = None) -> Screen:
        """Return the screen for `parameters`, or the most probable screen for None.

        `parameters` are a translation, a rotation about the camera and a log scale, in standard
        deviations.
        """
        if parameters is None:
            parameters = np.zeros(7)
        pose_std = _FREE_POSE_STD if self.camera_at == "elsewhere" else _EDGE_POSE_STD
        translation_mm, rotation_vector = np.split(parameters[:6] * pose_std, 2)
        size_mm = np.array(self.size_mm) * math.exp(parameters[6] * self.log_size_std)
        axes_cam = _SCREEN_AXES_CAM @ cv2.Rodrigues(rotation_vector)[0].T

        camera_xy = np.array(CAMERA_POSITIONS[self.camera_at][:2])
        corner_to_camera_mm = camera_xy * size_mm + _BEZEL_MM * (2 * camera_xy - 1)
        corner_cam_mm = translation_mm - corner_to_camera_mm @ axes_cam
        steps_cam_mm = axes_cam * (size_mm / self.size_px)[:, None]
        return Screen(self.size_px, corner_cam_mm, steps_cam_mm)


@dataclass(frozen=True, slots=True, eq=False)
class ScreenModel:
    """A screen pose, with the coarse gaze correction that was fitted together with it."""

    prior: ScreenPrior
    correction: AngleCorrection
    screen: Screen
    neg_log_evidence: float

    @staticmethod
    def fit(samples: CalibrationSamples, display: Display, camera_at: str | None) -> "ScreenModel":
        """Check `samples`, reject outliers and return the most probable model.

        `camera_at` is a key of `CAMERA_POSITIONS`, or None to try them all.

        Raises:
            CalibrationError: If `samples` fail one of the `checks`.
        """
        medians = samples.compute_segment_medians()
        checks.require_target_spread(medians.target_px, display.size_px, "with open eyes in view")
        medians = medians[select_evenly_spaced_indices(len(medians), _MAX_SEGMENT_COUNT)]
        checks.require_matching_axes(medians)

        model = _fit_best_prior(medians, display, camera_at)
        inliers = _reject_outliers(medians, model)
        checks.require_target_spread(inliers.target_px, display.size_px, "that were looked at")
        if len(inliers) < len(medians):
            checks.require_matching_axes(inliers)
            model = _fit_best_prior(inliers, display, camera_at)
        checks.require_gaze_follows_targets(inliers, model.screen)
        checks.require_plausible_screen(model.screen, inliers)
        checks.require_plausible_gain(model.screen, inliers)
        return model

    def predict(self, samples: CalibrationSamples) -> Floats:
        """Return the corrected gaze pitch and yaw of each row of `samples`."""
        return samples.gaze_rad + self.correction.predict_offset_rad(_stack_angles_rad(samples))


def _reject_outliers(samples: CalibrationSamples, model: ScreenModel) -> CalibrationSamples:
    """Return the inliers. Each pass removes only the largest errors, which bias the fit."""
    inliers = samples
    while True:
        target_rad = inliers.compute_target_angles_rad(model.screen)
        errors_deg = compute_angular_errors_deg(model.predict(inliers), target_rad)
        threshold_deg = max(
            _MIN_OUTLIER_DEG,
            _OUTLIER_MEDIANS * float(np.median(errors_deg)),
            _OUTLIER_FRACTION_OF_MAX * float(errors_deg.max()),
        )
        is_inlier = errors_deg <= threshold_deg
        if is_inlier.all() or is_inlier.sum() < _MIN_INLIER_FRACTION * len(samples):
            return inliers
        inliers = inliers[is_inlier]
        model = _fit_with_prior(inliers, model.prior)


def _fit_best_prior(
    samples: CalibrationSamples, display: Display, camera_at: str | None
) -> ScreenModel:
    """Fit each candidate prior, and return the model with the highest posterior probability."""
    costs = {}
    for prior, probability in _generate_priors(display, camera_at):
        model = _fit_with_prior(samples, prior)
        costs[model] = model.neg_log_evidence - math.log(probability)
        if not checks.is_plausible_screen(model.screen, samples):
            costs[model] += _IMPLAUSIBLE_SCREEN_COST
    return min(costs, key=costs.__getitem__)


def _generate_priors(
    display: Display, camera_at: str | None
) -> Iterator[tuple[ScreenPrior, float]]:
    """Yield each candidate prior with its relative probability."""
    width_px, height_px = display.size_px
    size_mm = display.size_mm or (_DEFAULT_WIDTH_MM, _DEFAULT_WIDTH_MM * height_px / width_px)
    position_names = [camera_at] if camera_at else list(CAMERA_POSITIONS)
    size_stds = list(_SIZE_STD_PROBABILITIES) if display.size_mm else [_UNKNOWN_SIZE_STD]
    for position_name, size_std, offset_scale in itertools.product(
        position_names, size_stds, _OFFSET_SCALE_PROBABILITIES
    ):
        probability = (
            CAMERA_POSITIONS[position_name].probability
            * _SIZE_STD_PROBABILITIES[size_std]
            * _OFFSET_SCALE_PROBABILITIES[offset_scale]
        )
        prior = ScreenPrior(display.size_px, size_mm, position_name, size_std, offset_scale)
        yield prior, probability


def _fit_with_prior(samples: CalibrationSamples, prior: ScreenPrior) -> ScreenModel:
    """Return the maximum a posteriori model under `prior`, by nonlinear least squares."""
    from scipy.optimize import least_squares  # Slow to import, and tracking does not need it.

    angles_rad = _stack_angles_rad(samples)
    mean_angles_rad = angles_rad.mean(axis=0)
    design_matrix = build_design_matrix(angles_rad - mean_angles_rad)

    expected_error_deg = samples.expected_error_deg[:, None]
    redundancy = max(len(samples) / _EFFECTIVE_SAMPLE_COUNT, 1)
    noise_std_rad = np.radians(np.maximum(0.5 * expected_error_deg, 1.0)) * math.sqrt(redundancy)
    error_scale = max(float(np.median(expected_error_deg)) / _TYPICAL_ERROR_DEG, 0.8)
    weight_std = _CORRECTION_WEIGHT_STD * error_scale
    weight_std[0] *= prior.offset_scale

    def unpack_parameters(parameters: Floats) -> tuple[Screen, Floats]:
        weights = parameters[_WEIGHT_PARAMETERS].reshape(-1, 2) * weight_std
        return prior.build_screen(parameters[_SCREEN_PARAMETERS]), weights

    def compute_residuals(parameters: Floats) -> Floats:
        screen, weights = unpack_parameters(parameters)
        transient_rad = _TRANSIENT_OFFSET_STD_RAD * parameters[_TRANSIENT_PARAMETERS]
        corrected_rad = angles_rad[:, :2] + design_matrix @ weights + transient_rad
        errors = (corrected_rad - samples.compute_target_angles_rad(screen)) / noise_std_rad
        return np.concatenate([errors.ravel(), parameters])

    initial_parameters = np.zeros(_WEIGHT_PARAMETERS.start + weight_std.size)
    solution = least_squares(compute_residuals, initial_parameters, method="lm", ftol=1e-4)
    screen, weights = unpack_parameters(solution.x)
    # Laplace's approximation of the evidence, whose determinant penalises a wider prior.
    _, log_determinant = np.linalg.slogdet(solution.jac.T @ solution.jac)
    neg_log_evidence = float(solution.cost + log_determinant / 2)
    return ScreenModel(prior, AngleCorrection(mean_angles_rad, weights), screen, neg_log_evidence)


def _stack_angles_rad(samples: CalibrationSamples) -> Floats:
    return np.hstack([samples.gaze_rad, samples.head_rad])
