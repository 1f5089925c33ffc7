"""Fits, extends and validates profiles in memory. `ProfileStore` saves them."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from gazecaps.app.calibration.day_count import estimate_day_count
from gazecaps.app.calibration.drift import compute_sample_drift_rad
from gazecaps.app.calibration.personal_model import PersonalModel
from gazecaps.app.calibration.profile import CalibrationQuality, CaptureSettings, Display, Profile
from gazecaps.app.calibration.samples import CalibrationSamples
from gazecaps.app.calibration.screen_fit import ScreenModel
from gazecaps.app.gaze.estimator import GazeEstimator
from gazecaps.app.geometry import Floats, compute_angle_between_deg, compute_angular_errors_deg
from gazecaps.app.geometry.camera import CalibratedLens
from gazecaps.app.geometry.screen import Screen
from gazecaps.app.results import Face

# The error that other postures add to the cross-validated error, in quadrature. It is
# larger if the samples cover few postures or a small part of the screen.
_GENERALISATION_ERROR_DEG = 1.2
_NARROW_GENERALISATION_ERROR_DEG = 2.4
# The error that other days add to a calibration of one day, in quadrature. Its variance is
# inversely proportional to the number of days. Chosen on MPIIFaceGaze's even-numbered people.
_OTHER_DAY_ERROR_DEG = 3.5

_MIN_PRECISION_FRAMES = 4
_PRECISION_OUTLIER_MEDIANS = 4
_INFERENCE_BATCH_SIZE = 16


@dataclass(frozen=True, slots=True, eq=False)
class CalibrationContext:
    """The profile name, camera and monitor of a calibration."""

    name: str
    device: str
    """The name of the live camera. Empty for recorded frames."""
    lens: CalibratedLens
    display: Display
    camera_at: str | None = None
    """A key of `CAMERA_POSITIONS`, or None to estimate the position."""
    capture: CaptureSettings | None = None

    @classmethod
    def from_profile(cls, profile: Profile) -> "CalibrationContext":
        return cls(
            profile.name,
            profile.device,
            profile.lens,
            profile.display,
            profile.quality.camera_at,
            profile.capture,
        )


@dataclass(frozen=True, slots=True, eq=False)
class AccuracyMeasurement:
    """The overall quality, and the error at each target segment."""

    quality: CalibrationQuality
    target_px: Floats
    gaze_px: Floats
    """The median gaze point of each segment. NaN if its ray does not meet the screen's plane."""
    error_deg: Floats

    def get_finite_errors(self) -> tuple[Floats, Floats, Floats]:
        """Return `target_px`, `gaze_px` and `error_deg` of the segments that have a gaze point."""
        is_finite = np.isfinite(self.gaze_px[:, 0])
        return self.target_px[is_finite], self.gaze_px[is_finite], self.error_deg[is_finite]


@dataclass(frozen=True, slots=True, eq=False)
class CalibrationResult:
    """A profile that is not saved yet, with all its samples and its cross-validated errors."""

    profile: Profile
    samples: CalibrationSamples
    measurement: AccuracyMeasurement
    base_profile: Profile | None = None
    """The stored profile that this result extends, if any."""
    added_samples: CalibrationSamples | None = None
    """The samples that `base_profile` lacks."""


def fit_profile(
    samples: CalibrationSamples, context: CalibrationContext, estimator: GazeEstimator
) -> CalibrationResult:
    """Fit the screen pose and a personal model to `samples`, as a new calibration.

    Raises:
        GazeTargetMismatchError: If the gaze did not follow the targets.
        CalibrationError: If the samples are invalid for another reason, which the message names.
    """
    calibration_id = f"{zlib.crc32(samples.image.tobytes()):08x}"
    return _fit_models(samples, context, estimator, calibration_id)


def refit_profile(
    profile: Profile,
    samples: CalibrationSamples,
    estimator: GazeEstimator,
    keep_screen: bool = False,
) -> CalibrationResult:
    """Fit `profile` again to its stored `samples`, for the model of `estimator`."""
    samples = _update_gaze_estimates(profile, samples, estimator)
    return _replace_models(profile, samples, estimator, keep_screen)


def extend_profile(
    profile: Profile,
    stored_samples: CalibrationSamples,
    new_samples: CalibrationSamples,
    estimator: GazeEstimator,
    keep_screen: bool = False,
) -> CalibrationResult:
    """Fit `profile` again to `stored_samples` and `new_samples`, which `estimator` produced."""
    stored_samples = _update_gaze_estimates(profile, stored_samples, estimator)
    drift_count = np.full(len(new_samples), len(profile.drift_history_rad))
    samples = stored_samples + replace(new_samples, drift_count=drift_count)
    return _replace_models(profile, samples, estimator, keep_screen)


def require_valid_extension(
    profile: Profile, new_samples: CalibrationSamples, context: CalibrationContext
) -> None:
    """Raise unless `context` matches `profile`, and `new_samples` alone pass every check.

    The stored samples would otherwise dominate the checks and mask invalid `new_samples`.
    """
    assert context.lens.size_wh
    profile.require_camera(context.device, context.lens.size_wh, None)
    profile.require_screen_size(context.display.size_px)
    if context.capture:
        profile.require_capture_settings(context.capture.framing, context.capture.eye)
    ScreenModel.fit(new_samples.limit_sample_count(), profile.display, context.camera_at)


def validate_profile(
    profile: Profile, samples: CalibrationSamples, faces: Sequence[Face]
) -> AccuracyMeasurement:
    """Measure `profile` on new `samples`, built from `faces` that it has corrected."""
    return _measure_accuracy(samples, samples.compute_face_angles_rad(faces), profile.screen)


def _update_gaze_estimates(
    profile: Profile, samples: CalibrationSamples, estimator: GazeEstimator
) -> CalibrationSamples:
    """Run `estimator` on the stored images, if `profile` was fitted for another model."""
    if profile.matches_model(estimator):
        return samples
    batch_count = len(samples) // _INFERENCE_BATCH_SIZE + 1
    batches_rad = []
    for rows in np.array_split(np.arange(len(samples)), batch_count):
        gaze_rad, _ = estimator.predict_from_crops(samples.image[rows], samples.head_rad[rows])
        if gaze_rad is None:
            raise profile.build_model_mismatch_error(estimator)
        batches_rad.append(gaze_rad)
    return replace(samples, gaze_rad=np.vstack(batches_rad))


def _replace_models(
    profile: Profile, samples: CalibrationSamples, estimator: GazeEstimator, keep_screen: bool
) -> CalibrationResult:
    return _fit_models(
        samples,
        CalibrationContext.from_profile(profile),
        estimator,
        profile.calibration_id,
        profile.drift_history_rad,
        profile.screen if keep_screen else None,
    )


def _fit_models(
    samples: CalibrationSamples,
    context: CalibrationContext,
    estimator: GazeEstimator,
    calibration_id: str | None,
    drift_history_rad: tuple[Floats, ...] = (),
    screen: Screen | None = None,
) -> CalibrationResult:
    """Fit the screen pose unless `screen` is given, and then the personal model."""
    samples = samples.limit_sample_count()
    drift_rad = compute_sample_drift_rad(samples, drift_history_rad)
    camera_at = context.camera_at or "top"
    if screen is None:
        drifted_samples = replace(samples, gaze_rad=samples.gaze_rad - drift_rad)
        screen_model = ScreenModel.fit(drifted_samples, context.display, context.camera_at)
        screen = screen_model.screen
        camera_at = screen_model.prior.camera_at

    target_rad = samples.compute_target_angles_rad(screen)
    model, validation = PersonalModel.fit(
        samples, target_rad + drift_rad, screen.size_px, estimator
    )
    inliers = validation.is_inlier
    held_out_rad = target_rad - validation.residuals_rad
    measurement = _measure_accuracy(samples[inliers], held_out_rad[inliers], screen)

    generalisation_error_deg = (
        _GENERALISATION_ERROR_DEG
        if validation.is_representative
        else _NARROW_GENERALISATION_ERROR_DEG
    )
    other_day_error_deg = _OTHER_DAY_ERROR_DEG / math.sqrt(estimate_day_count(samples))
    held_out_error_deg = measurement.quality.accuracy_deg
    same_day_accuracy_deg = math.hypot(held_out_error_deg, generalisation_error_deg)
    other_day_accuracy_deg = math.hypot(held_out_error_deg, other_day_error_deg)
    quality = replace(
        measurement.quality,
        accuracy_deg=max(other_day_accuracy_deg, same_day_accuracy_deg),
        same_day_accuracy_deg=same_day_accuracy_deg,
        precision_deg=_measure_precision_deg(samples, samples.gaze_rad),
        outlier_count=len(samples.split_segments()) - measurement.quality.target_count,
        camera_at=camera_at,
    )
    profile = Profile(
        context.name,
        estimator.fingerprint,
        context.device,
        lens=context.lens,
        display=context.display,
        correction=model,
        screen=screen,
        quality=quality,
        capture=context.capture,
        calibration_id=calibration_id,
        drift_history_rad=drift_history_rad,
        latest_day=samples.latest_day,
    )
    return CalibrationResult(profile, samples, replace(measurement, quality=quality))


def _measure_accuracy(
    samples: CalibrationSamples, corrected_rad: Floats, screen: Screen
) -> AccuracyMeasurement:
    """Measure the mean error of each segment's median of `corrected_rad`."""
    medians = replace(samples, gaze_rad=corrected_rad).compute_segment_medians()
    target_rad = medians.compute_target_angles_rad(screen)
    error_deg = compute_angular_errors_deg(medians.gaze_rad, target_rad)

    gaze_px = np.full((len(medians), 2), np.nan)
    for row, direction_cam in enumerate(medians.compute_directions_cam(medians.gaze_rad)):
        point_px = screen.intersect_ray(medians.origin_cam_mm[row], direction_cam)
        if point_px is not None:
            gaze_px[row] = point_px

    centre_cam_mm = screen.pixels_to_cam_mm(np.array(screen.size_px) / 2)
    distances_mm = np.linalg.norm(medians.origin_cam_mm - centre_cam_mm, axis=1)
    quality = CalibrationQuality(
        accuracy_deg=float(error_deg.mean()),
        same_day_accuracy_deg=float(error_deg.mean()),
        precision_deg=_measure_precision_deg(samples, corrected_rad),
        distance_mm=float(distances_mm.mean()),
        target_count=len(medians),
        outlier_count=0,
        camera_at="top",
    )
    return AccuracyMeasurement(quality, medians.target_px, gaze_px, error_deg)


def _measure_precision_deg(samples: CalibrationSamples, angles_rad: Floats) -> float | None:
    """Return the mean RMS scatter about the median at static targets, or None without any."""
    directions_cam = samples.compute_directions_cam(angles_rad)
    scatters_deg = []
    for rows in samples.split_segments():
        is_moving = np.ptp(samples.target_px[rows], axis=0).any()
        if is_moving or len(rows) < _MIN_PRECISION_FRAMES:
            continue
        median_cam = np.median(directions_cam[rows], axis=0)
        deviations_deg = compute_angle_between_deg(directions_cam[rows], median_cam)
        is_inlier = deviations_deg <= _PRECISION_OUTLIER_MEDIANS * np.median(deviations_deg)
        scatters_deg.append(np.sqrt(np.square(deviations_deg[is_inlier]).mean()))
    return float(np.mean(scatters_deg)) if scatters_deg else None
