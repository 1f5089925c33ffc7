"""Crops a rendered face as the pipeline would, including the tracker's errors."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gazecaps.app.gaze.normalise import CropSpec
from gazecaps.app.geometry import (
    Floats,
    compute_look_at_rotation,
    direction_to_angles,
    rotation_to_angles,
)
from gazecaps.export.synthesis.fields import BatchRng, RandomStreams
from gazecaps.export.synthesis.scene import HeadScene, rotate_vectors

_HEAD_ANGLE_SATURATION_RAD = 1.75
_POOR_TRACKING_ERROR_SCALE = 3.0


@dataclass(frozen=True, slots=True, eq=False)
class CropTransform:
    """The mapping between view coordinates and the crop, with one row per image."""

    crop: CropSpec
    half_centres_mm: Floats  # The view coordinates on which each half is centred.
    roll_rotation: Floats
    zoom: Floats
    magnification: Floats  # The factor of `zoom` that comes from spectacles.
    norm_from_view: Floats
    error_scale: Floats  # 1 for good tracking, and more for poor tracking.

    def build_view_grid_mm(self, rng: BatchRng) -> tuple[Tensor, Tensor]:
        """Return fields with the view's x and y at every pixel, on the device of `rng`."""
        u, v = build_half_grid(self.crop.width_px, self.crop.height_px, rng.device)
        px_per_mm = (self.zoom * self.crop.px_per_mm)[:, None]
        x_per_u, x_per_v = rng.to_vector_field(self.roll_rotation[:, :2, 0] / px_per_mm)
        y_per_u, y_per_v = rng.to_vector_field(self.roll_rotation[:, :2, 1] / px_per_mm)
        centre_x, centre_y = rng.to_vector_field(self.half_centres_mm)
        return centre_x + x_per_u * u + x_per_v * v, centre_y + y_per_u * u + y_per_v * v

    def view_to_crop_mm(self, points_mm: Floats) -> Floats:
        """Convert each eye's `points_mm` from view axes to offsets from its half's centre."""
        crop_from_view = self.roll_rotation[:, :2, :2] * self.zoom[:, None, None]
        return rotate_vectors(crop_from_view, points_mm - self.half_centres_mm[:, :, None])

    def compute_gaze_label_rad(self, scene: HeadScene) -> Floats:
        """Return the gaze of `scene` as pitch and yaw in the normalised frame."""
        angles_rad = direction_to_angles(rotate_vectors(self.norm_from_view, scene.gaze))
        # Behind a lens that shrinks it, an eye rotates by less than the angle to its target.
        return angles_rad / self.magnification[:, None]

    def sample_tracked_head_rad(self, scene: HeadScene, streams: RandomStreams) -> Floats:
        """Return the head's pitch and yaw with the bias and noise of the face mesh."""
        angles_rad = rotation_to_angles(self.norm_from_view @ scene.view_from_head)[:, :2]
        # The mesh underestimates large angles, and each face shape has its own gain and offset.
        angles_rad = _HEAD_ANGLE_SATURATION_RAD * np.tanh(angles_rad / _HEAD_ANGLE_SATURATION_RAD)
        angles_rad *= streams.person.rng.uniform(0.82, 1.07, angles_rad.shape)
        angles_rad += streams.person.rng.normal(0, np.radians([2.0, 1.2]), angles_rad.shape)
        noise_rad = streams.frame.rng.normal(0, np.radians(1.8), angles_rad.shape)
        return angles_rad + self.error_scale[:, None] * noise_rad


def build_half_grid(width_px: int, height_px: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return a row of x and a column of y, in pixels from the centre of one half of an image."""
    half_width_px = width_px // 2
    x = torch.arange(half_width_px, device=device) - (half_width_px - 1) / 2
    y = torch.arange(height_px, device=device) - (height_px - 1) / 2
    return x, y[:, None]


def sample_crop_transform(
    scene: HeadScene,
    eye_centres_mm: Floats,
    has_spectacles: Floats,
    crop: CropSpec,
    streams: RandomStreams,
) -> CropTransform:
    """Sample errors of position, scale and roll around the exact `crop`.

    `eye_centres_mm` is in view coordinates, and `has_spectacles` is 0 or 1 for each image.
    """
    count = len(eye_centres_mm)
    person_rng = streams.person.rng
    frame_rng = streams.frame.rng
    is_poorly_tracked = frame_rng.random(count) < 0.15 + 0.25 * has_spectacles
    error_scale = np.where(is_poorly_tracked, _POOR_TRACKING_ERROR_SCALE, 1.0)

    offset_mm = error_scale[:, None, None] * frame_rng.normal(0, (0.9, 1.4), (count, 1, 2))
    # The mesh's eye corners follow the iris, so its position in the crop must not reveal the gaze.
    corner_gain = person_rng.uniform(0, (0.3, 0.7), (count, 2))
    offset_mm += (scene.iris_displacement_mm * corner_gain)[:, None]
    magnification = 1 - has_spectacles * person_rng.uniform(-0.03, 0.14, count)
    log_zoom = person_rng.normal(0, 0.035, count) + frame_rng.normal(0, 0.02, count)
    zoom = np.exp(log_zoom) * magnification
    roll_rad = frame_rng.normal(0, np.radians(1.5), count) * error_scale**0.5
    roll_rotation = _build_roll_rotation(roll_rad)

    if crop.is_eye_crop:
        eye_offsets_mm = error_scale[:, None, None] * frame_rng.normal(0, 0.6, (count, 2, 2))
        half_centres_mm = eye_centres_mm + offset_mm + eye_offsets_mm
        norm_from_view = roll_rotation
    else:
        face_centres_mm = rotate_vectors(scene.view_from_portrait, scene.portraits.face_centre_mm)
        px_per_mm = crop.px_per_mm * zoom[:, None]
        quarter_width_mm = roll_rotation[:, 0, :2] * crop.width_px / 4 / px_per_mm
        half_offsets_mm = np.stack([-quarter_width_mm, quarter_width_mm], 1)
        half_centres_mm = face_centres_mm[:, None, :2] + offset_mm + half_offsets_mm
        centres_cam_mm = face_centres_mm + np.array([0, 0, crop.distance_mm])
        look_at = np.array([compute_look_at_rotation(centre) for centre in centres_cam_mm])
        norm_from_view = roll_rotation @ look_at
    return CropTransform(
        crop, half_centres_mm, roll_rotation, zoom, magnification, norm_from_view, error_scale
    )


def _build_roll_rotation(roll_rad: Floats) -> Floats:
    """Return the 3 x 3 rotations about z that undo `roll_rad`."""
    rotation = np.zeros((len(roll_rad), 3, 3))
    rotation[:, 0, 0] = np.cos(roll_rad)
    rotation[:, 0, 1] = np.sin(roll_rad)
    rotation[:, 1, 0] = -np.sin(roll_rad)
    rotation[:, 1, 1] = np.cos(roll_rad)
    rotation[:, 2, 2] = 1
    return rotation
