"""A correction of the gaze from angles alone. The screen fit and format 1 profiles use it."""

from dataclasses import dataclass, replace

import numpy as np

from gazecaps.app.geometry import (
    Floats,
    angles_to_direction,
    compute_look_at_rotation,
    direction_to_angles,
)
from gazecaps.app.results import Face

_POSTURE_SPACING_RAD = np.radians(10.0)
_POSTURE_CENTRES_RAD = _POSTURE_SPACING_RAD * np.array(
    [(pitch, yaw) for pitch in (-1, 0, 1) for yaw in (-1, 0, 1)]
)
POSTURE_TERM_COUNT = len(_POSTURE_CENTRES_RAD)
TERM_COUNT = 5 + POSTURE_TERM_COUNT
"""The columns of `build_design_matrix`."""


@dataclass(frozen=True, slots=True, eq=False)
class AngleCorrection:
    """A linear model of the gaze error. `ScreenModel.fit` fits it jointly with the screen pose."""

    mean_angles_rad: Floats
    """The mean gaze pitch, gaze yaw, head pitch and head yaw during calibration."""
    weights: Floats
    """`TERM_COUNT` x 2."""

    def predict(self, face: Face, direction_cam: Floats) -> Floats:
        """Return the corrected `direction_cam` of `face`, in camera axes."""
        norm_from_cam, angles_rad = normalise_angles(
            direction_cam, face.origin_cam_mm, face.cam_from_head
        )
        corrected_rad = angles_rad[:2] + self.predict_offset_rad(angles_rad)
        return angles_to_direction(*corrected_rad) @ norm_from_cam

    def predict_offset_rad(self, angles_rad: Floats) -> Floats:
        """Return the pitch and yaw to add, for gaze and head angles along the last axis."""
        return build_design_matrix(angles_rad - self.mean_angles_rad) @ self.weights

    def add_offset(self, offset_rad: Floats) -> "AngleCorrection":
        """Return a copy whose predicted pitch and yaw are greater by `offset_rad`."""
        weights = self.weights.copy()
        weights[0] += offset_rad
        return replace(self, weights=weights)


def normalise_angles(
    direction_cam: Floats, origin_cam_mm: Floats, cam_from_head: Floats
) -> tuple[Floats, Floats]:
    """Return the rotation to the normalised frame, and the gaze and head angles in that frame."""
    norm_from_cam = compute_look_at_rotation(origin_cam_mm, cam_from_head[:, 0])
    directions_norm = np.array([direction_cam, -cam_from_head[:, 2]]) @ norm_from_cam.T
    return norm_from_cam, direction_to_angles(directions_norm).ravel()


def build_design_matrix(centred_angles_rad: Floats) -> Floats:
    """Return a constant, the four angles, and nine radial basis functions of the head angles.

    The basis functions model the part of the error that applies only near a calibrated posture.
    """
    head_rad = centred_angles_rad[..., None, 2:]
    scaled_offsets = (head_rad - _POSTURE_CENTRES_RAD) / _POSTURE_SPACING_RAD
    posture_terms = np.exp(-np.square(scaled_offsets).sum(axis=-1))
    constant = np.ones_like(posture_terms[..., :1])
    return np.concatenate([constant, centred_angles_rad, posture_terms], axis=-1)
