"""Augments eye crops: shape, lighting, spectacles, camera degradation, and crop jitter."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from gazecaps.app.gaze.normalise import CropSpec
from gazecaps.app.geometry import Floats, angles_to_rotation
from gazecaps.export.synthesis import webcam
from gazecaps.export.synthesis.fields import BatchRng, RandomStreams
from gazecaps.export.synthesis.framing import build_half_grid
from gazecaps.export.synthesis.renderer import GazeSampleBatch, join_halves, split_halves
from gazecaps.export.synthesis.spectacles import draw_spectacles
from gazecaps.export.synthesis.transfer import get_constant, upload_array
from gazecaps.export.synthesis.warps import close_eyes, cover_eyes_with_skin, warp_eyes

_HALF_EYE_SPACING_MM = 31.5
_SPECTACLES_PROBABILITY = 0.3
_OCCLUSION_PROBABILITIES = {close_eyes: 0.13, cover_eyes_with_skin: 0.04}
# Standard deviations of the crop jitter.
_SHIFT_STD_MM = 0.6
_ZOOM_STD = 0.012
_ROLL_STD_RAD = np.radians(0.6)
_HEAD_STD_RAD = np.radians(0.8)
_GREYSCALE_PROBABILITY = 0.06


class AugmentedCrops(NamedTuple):
    """The result of `augment_eye_crops`."""

    image: Tensor
    clean: Tensor  # Before lighting, spectacles and camera degradation.
    covered: Tensor  # 1 for each eye that the augmentation covered with skin.


def augment_eye_crops(
    images: Tensor, head_rad: Floats, crop: CropSpec, streams: RandomStreams, warp: bool
) -> AugmentedCrops:
    """Augment the real 8-bit `images`, whose head pitch and yaw are `head_rad`.

    If `warp` is true, the gaze and the lids change too, so the images need new labels.
    """
    rng = streams.person
    count = len(images)
    image = split_halves(images).contiguous() / 255
    x_px, y_px = build_half_grid(crop.width_px, crop.height_px, rng.device)
    zero_field = torch.zeros_like(image[:, :, :1])
    x = x_px / crop.px_per_mm + zero_field
    y = y_px / crop.px_per_mm + zero_field
    covered = image.new_zeros(count, 2)
    if warp:
        covered = _occlude_some_eyes(image, x, y, crop.px_per_mm, rng)
        image = warp_eyes(image, x, y, crop.px_per_mm, rng)
    clean_image = join_halves(image)

    eye_centres_mm = np.zeros((count, 2, 2))
    eye_centres_mm[..., 0] = _HALF_EYE_SPACING_MM * np.cos(head_rad[:, 1:]) * (-1, 1)
    x = x + rng.to_field(eye_centres_mm[..., 0])
    flat_depth = x.new_zeros(count, 2, 1, 8, 8)
    eye_centres_xy = rng.to_field(eye_centres_mm)
    image = webcam.apply_lighting(image, x, y, flat_depth, eye_centres_xy, streams.camera)
    _draw_some_spectacles(image, x, y, head_rad, streams)
    image = webcam.apply_camera_degradation(image, crop.px_per_mm, streams)
    return AugmentedCrops(join_halves(image), clean_image, covered)


def jitter_crops(samples: GazeSampleBatch, crop: CropSpec, rng: BatchRng) -> GazeSampleBatch:
    """Resample the wider images of `samples` to `crop` with a random shift, zoom and roll.

    The labels are transformed to match, and some images are converted to greyscale.
    """
    shift_noise = rng.sample_noise(1, 1, 2) + 0.5 * rng.sample_noise(2, 1, 2)
    shift_mm = _SHIFT_STD_MM * shift_noise.clamp(-3.5, 3.5)
    roll_rad = _ROLL_STD_RAD * rng.sample_noise()
    zoom = (1 + _ZOOM_STD * rng.sample_noise())[:, None, None]
    # A row vector times this matrix is in the axes of the new crop.
    rotation_entries = [roll_rad.cos(), -roll_rad.sin(), roll_rad.sin(), roll_rad.cos()]
    rotation = torch.stack(rotation_entries, 1).view(-1, 2, 2)

    eyes = _resample_eyes(samples.image, crop, rotation.mT / zoom, shift_mm)
    eyes = eyes.lerp_(webcam.compute_luma(eyes), rng.sample_bernoulli(_GREYSCALE_PROBABILITY))
    return samples._replace(
        image=eyes.round_().clamp_(0, 255).byte().permute(0, 3, 1, 4, 2).flatten(2, 3),
        head=_roll_angles(samples.head, rotation) + _HEAD_STD_RAD * rng.sample_noise(2),
        gaze=_roll_angles(samples.gaze, rotation),
        eye_points_mm=(samples.eye_points_mm - shift_mm) @ (rotation * zoom)[:, None],
    )


def _occlude_some_eyes(
    image: Tensor, x: Tensor, y: Tensor, px_per_mm: float, rng: BatchRng
) -> Tensor:
    """Close or cover the eyes in some rows of `image`, in place. Return 1 for each covered eye.

    All real portraits have open eyes, so a network would learn that realistic eyes are open.
    """
    covered = image.new_zeros(len(image), 2)
    for occlude, probability in _OCCLUSION_PROBABILITIES.items():
        rows, subset_rng = rng.sample_subset(probability)
        if len(rows):
            indices = upload_array(rows, x.device)
            image[indices] = occlude(image[indices], x[indices], y[indices], px_per_mm, subset_rng)
            covered.index_fill_(0, indices, float(occlude is cover_eyes_with_skin))
    return covered


def _draw_some_spectacles(
    image: Tensor, x: Tensor, y: Tensor, head_rad: Floats, streams: RandomStreams
) -> None:
    """Draw spectacles on some rows of `image`, in place."""
    rows, _ = streams.person.sample_subset(_SPECTACLES_PROBABILITY)
    if not len(rows):
        return
    view_from_head = angles_to_rotation(head_rad[rows, 0], head_rad[rows, 1], np.zeros(len(rows)))
    looks_at_screen = np.ones(len(rows))
    indices = upload_array(rows, x.device)
    image[indices], _ = draw_spectacles(
        image[indices],
        x[indices],
        y[indices],
        view_from_head,
        looks_at_screen,
        streams.select_rows(rows),
    )


def _resample_eyes(
    images: Tensor, crop: CropSpec, source_from_crop: Tensor, shift_mm: Tensor
) -> Tensor:
    """Sample each half of `images` on the grid of `crop`, and return a field from 0 to 255.

    The grid's row vectors are multiplied by `source_from_crop`, and then moved by `shift_mm`.
    """
    _, height_px, width_px, _ = images.shape
    x_px, y_px = build_half_grid(crop.width_px, crop.height_px, images.device)
    per_x, per_y = source_from_crop[:, None, None, None].unbind(-2)
    source_px = x_px[:, None] * per_x + y_px[..., None] * per_y
    source_px = source_px + shift_mm[:, :, None] * crop.px_per_mm
    grid = source_px / get_constant((width_px / 4, height_px / 2), images.device)
    eyes = split_halves(images).flatten(0, 1).float()
    eyes = functional.grid_sample(
        eyes, grid.flatten(0, 1), mode="bicubic", padding_mode="border", align_corners=False
    )
    return eyes.unflatten(0, (-1, 2))


def _roll_angles(angles_rad: Tensor, rotation: Tensor) -> Tensor:
    """Return the pitch and yaw `angles_rad` after the in-plane `rotation` of the image."""
    pitch, yaw = angles_rad.unbind(1)
    in_plane = torch.stack([pitch.cos() * yaw.sin(), pitch.sin()], 1)
    x, y = (in_plane[:, None] @ rotation)[:, 0].T
    return torch.stack([y.asin(), torch.atan2(x, pitch.cos() * yaw.cos())], 1)
