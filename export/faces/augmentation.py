"""Identity-preserving augmentations. Each takes and returns a batch of 8-bit BGR images."""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from gazecaps.app.tracking.frontal import FRONTAL_CROP, compute_face_surface_mm
from gazecaps.export.synthesis import webcam
from gazecaps.export.synthesis.fields import (
    BatchRng,
    RandomStreams,
    compute_ramp,
    resize_field,
    sample_texture,
)
from gazecaps.export.synthesis.occluders import draw_fringe
from gazecaps.export.synthesis.renderer import join_halves
from gazecaps.export.synthesis.spectacles import draw_spectacles

_MAX_SHIFT_PX = 2
_EYE_CENTRES_MM = [[[-31.0, 0.0], [31.0, 0.0]]]
_LIGHTING_GRID_HW = (21, 9)


class _WholeFaceRng(BatchRng):
    """Samples noise that is continuous across the renderer's two image halves.

    The halves are usually separate eyes, but here they meet at the midline of the face.
    """

    def sample_smooth_noise(
        self, cells_hw: tuple[int, int], like: Tensor, halves: int = 2
    ) -> Tensor:
        height, width = like.shape[-2:]
        coarse_noise = self.sample_noise(1, cells_hw[0], 2 * cells_hw[1] - 1)
        noise = resize_field(coarse_noise, (height, 2 * width))
        return torch.stack(noise.chunk(2, 3), 1)


def augment_shift(images: Tensor, streams: RandomStreams) -> Tensor:
    """Translate by up to 2 px: the paper's "minor position shifting", for its 42 people."""
    count, height, width, _ = images.shape
    shifts_px = streams.frame.rng.integers(-_MAX_SHIFT_PX, _MAX_SHIFT_PX + 1, (2, count, 1))
    row_shifts, column_shifts = torch.from_numpy(shifts_px)
    rows = (torch.arange(height) + row_shifts).clamp(0, height - 1)
    columns = (torch.arange(width) + column_shifts).clamp(0, width - 1)
    return images[torch.arange(count)[:, None, None], rows[:, :, None], columns[:, None]]


def augment_shear(images: Tensor, streams: RandomStreams) -> Tensor:
    """Apply the paper's random shear, contrast and brightness, for its 158 people."""
    rng = streams.frame
    matrices = torch.eye(2, 3, device=rng.device).repeat(len(images), 1, 1)
    matrices[:, 0, 1] = rng.sample_uniform(-0.15, 0.15).flatten()
    contrast = rng.sample_uniform(0.8, 1.2)[:, 0]
    brightness = rng.sample_uniform(-25, 25)[:, 0]
    augmented = (_warp_affine(images, matrices) - 128.0) * contrast + 128 + brightness
    return augmented.round().clamp(0, 255).byte()


def augment_capture(images: Tensor, streams: RandomStreams, strong: bool = False) -> Tensor:
    """Simulate another capture of frontalised faces: pose, expression, lighting and occlusion.

    `strong` also adds spectacles and hair, and raises the probability of camera degradation.
    """
    streams = RandomStreams(*(_WholeFaceRng(rng.rng, rng.count, rng.device) for rng in streams))
    surface = _get_surface_fields(images.device)
    x, y, depth = (field.expand(len(images), -1, -1, -1, -1) for field in surface)
    halves = _deform_faces(images, x, y, depth, streams.moment)
    eyes_mm = streams.camera.to_field(_EYE_CENTRES_MM)
    coarse_depth = resize_field(depth, _LIGHTING_GRID_HW)
    halves = webcam.apply_lighting(halves, x, y, coarse_depth, eyes_mm, streams.camera)
    halves = _occlude_faces(halves, x, y, streams.moment)
    if strong:
        _add_hair_and_spectacles(halves, x, y, streams)
    rows, _ = streams.camera.sample_subset(0.85 if strong else 0.4)
    if len(rows):
        halves[rows] = webcam.apply_camera_degradation(
            halves[rows], FRONTAL_CROP.px_per_mm, streams.select_rows(rows)
        )
    return join_halves(halves)


def blend_faces(images: Tensor, other_images: Tensor, rng: BatchRng) -> Tensor:
    """Synthesise new identities by blending pairs of faces with smooth, symmetric weights."""
    half_hw = (FRONTAL_CROP.height_px, FRONTAL_CROP.width_px // 2)
    half_logits = resize_field(rng.sample_noise(1, 4, 2), half_hw)
    logits = torch.cat([half_logits, half_logits.flip(3)], 3).permute(0, 2, 3, 1)
    first = images.float()
    second = other_images.float()
    second = second * first.mean((1, 2), keepdim=True) / (second.mean((1, 2), keepdim=True) + 1)
    return first.lerp(second, (3 * logits).sigmoid()).clamp_(0, 255).byte()


# A run's metadata stores these keys.
AUGMENTATIONS: dict[str, Callable[[Tensor, RandomStreams], Tensor]] = {
    "shift": augment_shift,
    "shear": augment_shear,
    "retake": augment_capture,
}


def _warp_affine(images: Tensor, matrices: Tensor) -> Tensor:
    """Resample each image through its 2x3 matrix, in coordinates normalised to [-1, 1]."""
    images_nchw = images.permute(0, 3, 1, 2).float()
    grid = functional.affine_grid(matrices, list(images_nchw.shape), align_corners=False)
    warped = functional.grid_sample(images_nchw, grid, padding_mode="border", align_corners=False)
    return warped.round().byte().permute(0, 2, 3, 1)


@cache
def _get_surface_fields(device: torch.device) -> Tensor:
    """Return the mean face's x, y and depth in mm, each as a field in the renderer's layout."""
    surface = torch.as_tensor(compute_face_surface_mm(), dtype=torch.float32, device=device)
    return torch.stack(surface.permute(2, 0, 1).chunk(2, 2), 1)[:, None, :, None]


def _deform_faces(images: Tensor, x: Tensor, y: Tensor, depth: Tensor, rng: BatchRng) -> Tensor:
    """Apply residual head pose, non-rigid deformation, jaw movement and random mirroring.

    Return floating-point image halves in the renderer's layout.
    """
    roll = rng.sample_normal(0.03)
    yaw = rng.sample_normal(0.09)
    pitch = rng.sample_normal(0.07)
    source_x = x * (1 + rng.sample_normal(0.03)) - roll * y + yaw * depth + rng.sample_normal(1.3)
    source_y = y * (1 + rng.sample_normal(0.035)) + roll * x + pitch * depth
    source_y += rng.sample_normal(1.5)

    deformation_mm = 0.6 + compute_ramp(y - 45, 50.0)  # The lower face deforms most.
    jaw_mask = compute_ramp(y - 70, 16.0)
    noise_x = rng.sample_smooth_noise((6, 3), x)
    source_x += noise_x * deformation_mm + x.abs() * rng.sample_normal(0.04)
    noise_y = rng.sample_smooth_noise((6, 3), x)
    source_y += noise_y * deformation_mm + jaw_mask * rng.sample_normal(2.5)
    source_x *= 1 - 2 * rng.sample_bernoulli(0.5)

    half_width_mm = FRONTAL_CROP.width_px / 2 / FRONTAL_CROP.px_per_mm
    half_height_mm = FRONTAL_CROP.height_px / 2 / FRONTAL_CROP.px_per_mm
    textures = images.permute(0, 3, 1, 2).float() / 255
    resampled = sample_texture(
        textures, source_x / half_width_mm, (source_y - FRONTAL_CROP.drop_mm) / half_height_mm
    )
    return resampled.view(-1, 3, 2, *x.shape[-2:]).transpose(1, 2).contiguous()


def _occlude_faces(halves: Tensor, x: Tensor, y: Tensor, rng: BatchRng) -> Tensor:
    """Replace one cheek's edge with background, and on half of the faces a random rectangle."""
    side = 1 - 2 * rng.sample_bernoulli(0.5)
    background_mask = compute_ramp(x * side + 0.15 * y - rng.sample_uniform(42, 90), 5.0)

    half_width_mm = rng.sample_uniform(10, 40)
    centre_x_mm = rng.sample_normal(25)
    has_rectangle = rng.sample_bernoulli(0.5)
    half_height_mm = rng.sample_uniform(8, 30)
    centre_y_mm = rng.sample_uniform(-60, 100)
    rectangle_mask = compute_ramp(half_width_mm - (x - centre_x_mm).abs(), 4.0) * has_rectangle
    rectangle_mask *= compute_ramp(half_height_mm - (y - centre_y_mm).abs(), 4.0)

    colour = halves.mean((1, 3, 4), keepdim=True) * rng.sample_uniform(0.1, 1.7)
    tint = 1 + rng.sample_normal(0.15, channels=3) + 0.2 * rng.sample_smooth_noise((8, 4), x)
    return halves.lerp_(colour * tint, torch.maximum(background_mask, rectangle_mask))


def _add_hair_and_spectacles(halves: Tensor, x: Tensor, y: Tensor, streams: RandomStreams) -> None:
    """Draw a fringe on 10% of `halves` and spectacles on 30%, in place."""
    rows, rng = streams.moment.sample_subset(0.1)
    if len(rows):
        halves[rows] = draw_fringe(halves[rows], x[rows], y[rows], rng)
    rows, _ = streams.person.sample_subset(0.3)
    if len(rows):
        identity_rotations = np.tile(np.eye(3), (len(rows), 1, 1))
        row_streams = streams.select_rows(rows)
        halves[rows], _ = draw_spectacles(
            halves[rows], x[rows], y[rows], identity_rotations, np.ones(len(rows)), row_streams
        )
