"""Drift correction: a constant angular offset, measured on a few targets and added to a profile."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gazecaps.app.calibration.checks import GazeTargetMismatchError
from gazecaps.app.calibration.profile import Profile
from gazecaps.app.calibration.samples import CalibrationSamples
from gazecaps.app.errors import CalibrationError, ProfileError
from gazecaps.app.geometry import Floats
from gazecaps.app.results import Face

_MIN_TARGET_COUNT = 3
"""At one target, a drift cannot be distinguished from a person who looks elsewhere."""
_MAX_DRIFT_DEG = 12.0
_MAX_RELATIVE_RESIDUAL = 0.5
"""The limit on each target's deviation from the drift, in units of the smallest target spacing."""


def estimate_drift_rad(
    profile: Profile, samples: CalibrationSamples, faces: Sequence[Face]
) -> Floats:
    """Return the pitch and yaw to add to the corrected gaze to align it with the targets.

    `faces` are the faces from which `samples` were built, as corrected by `profile`.

    Raises:
        CalibrationError: If the gaze did not follow the targets, or the drift is too large.
    """
    corrected = replace(samples, gaze_rad=samples.compute_face_angles_rad(faces))
    medians = corrected.compute_segment_medians()
    if len(medians) < _MIN_TARGET_COUNT:
        raise CalibrationError(
            f"Open eyes were detected at {len(medians)} targets, but drift correction requires "
            f"at least {_MIN_TARGET_COUNT}. Try again."
        )
    target_rad = medians.compute_target_angles_rad(profile.screen)
    offsets_rad = target_rad - medians.gaze_rad
    residuals_rad = np.linalg.norm(offsets_rad - np.median(offsets_rad, axis=0), axis=1)
    if residuals_rad.max() > _MAX_RELATIVE_RESIDUAL * _compute_min_spacing_rad(target_rad):
        raise GazeTargetMismatchError(
            "The gaze did not follow the targets: the largest residual is "
            f"{math.degrees(residuals_rad.max()):.1f}°, over {_MAX_RELATIVE_RESIDUAL:.0%} of the "
            "target spacing. Try again, and look at each target."
        )
    drift_rad = offsets_rad.mean(axis=0)
    drift_deg = math.degrees(np.linalg.norm(drift_rad))
    if drift_deg > _MAX_DRIFT_DEG:
        raise CalibrationError(
            f"The drift of {drift_deg:.0f}° exceeds the limit of {_MAX_DRIFT_DEG:.0f}°. "
            "Calibrate again."
        )
    return drift_rad


def apply_drift_correction(profile: Profile, drift_rad: Floats) -> Profile:
    """Return `profile` with `drift_rad` added to its correction and its history."""
    return replace(
        profile,
        correction=profile.correction.add_offset(drift_rad),
        drift_history_rad=(*profile.drift_history_rad, drift_rad),
    )


def revert_drift_correction(profile: Profile) -> Profile:
    """Return `profile` without its latest drift correction, or raise `ProfileError`."""
    if not profile.has_drift_correction:
        raise ProfileError(f"The profile {profile.name!r} has no drift correction to undo.")
    return replace(
        profile,
        correction=profile.correction.add_offset(-profile.drift_history_rad[-1]),
        drift_history_rad=profile.drift_history_rad[:-1],
    )


def compute_sample_drift_rad(
    samples: CalibrationSamples, drift_history_rad: Sequence[Floats]
) -> Floats:
    """Return, for each row, the sum of the drift corrections made after it was added.

    Adding this to a row's label makes it consistent with newer rows, so that a refit preserves
    the corrections.
    """
    total_rad = np.zeros((len(samples), 2))
    for index, drift_rad in enumerate(drift_history_rad):
        total_rad[samples.drift_count <= index] += drift_rad
    return total_rad


def _compute_min_spacing_rad(angles_rad: Floats) -> float:
    distances_rad = np.linalg.norm(angles_rad[:, None] - angles_rad, axis=2)
    return float(distances_rad[np.triu_indices(len(angles_rad), k=1)].min())
