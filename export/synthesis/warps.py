"""Smooth warps of photographed eyes, which change the gaze by an unknown amount.

`x` and `y` are millimetres from the centre of each half of the image.
"""

import torch
from torch import Tensor
from torch.nn import functional

from gazecaps.export.synthesis.fields import (
    BatchRng,
    compute_falloff,
    compute_ramp,
    get_nasal_direction,
)
from gazecaps.export.synthesis.transfer import get_constant

_IRIS_ABOVE_CORNERS_MM = 1.9
# The grid size and the standard deviation, in millimetres, of each octave of random displacement.
_NOISE_OCTAVES = (((4, 4), 0.7), ((8, 8), 0.35))


def warp_eyes(image: Tensor, x: Tensor, y: Tensor, px_per_mm: float, rng: BatchRng) -> Tensor:
    """Return `image` with the iris, lids and brows moved, and the eye scaled and tilted."""
    nasal_direction = get_nasal_direction(x.device)
    below_iris = y + _IRIS_ABOVE_CORNERS_MM
    iris_weight = compute_falloff((x / 13).square() + (below_iris / 12).square())
    eye_weight = compute_falloff((x / 27).square() + (below_iris / 17).square())
    lid_weight = compute_falloff((x / 17).square() + (below_iris / 16).square())
    brow_weight = compute_falloff(((below_iris + 18) / 14).square())

    shift_x = iris_weight * rng.sample_normal(1.2)
    widening = x * rng.sample_normal(0.08)
    spacing_change = nasal_direction * rng.sample_normal(0.7)
    shift_x = shift_x + eye_weight * (widening + spacing_change)

    shift_y = iris_weight * rng.sample_normal(0.5) + lid_weight * (0.4 + rng.sample_normal(1.0))
    tilt = x * nasal_direction * rng.sample_normal(0.07)
    narrowing = below_iris * (0.06 + rng.sample_normal(0.2))
    shift_y = shift_y + eye_weight * (tilt - narrowing)
    shift_y = shift_y + brow_weight * rng.sample_normal(1.5)

    shift_xy = torch.cat([shift_x, shift_y], 2)
    for cells_hw, std_mm in _NOISE_OCTAVES:
        noise_xy = [rng.sample_smooth_noise(cells_hw, x) for _ in range(2)]
        shift_xy += std_mm * torch.cat(noise_xy, 2)
    source_xy = torch.cat([x, y], 2) - shift_xy * rng.sample_uniform(0.1, 1.2)
    return _resample_image(image, source_xy, px_per_mm)


def close_eyes(image: Tensor, x: Tensor, y: Tensor, px_per_mm: float, rng: BatchRng) -> Tensor:
    """Return `image` with the upper lid and its lashes stretched down to the lower lid."""
    arch = (1 - (x / 17).square()).clamp_(min=0)
    above_lower_lid_mm = arch * rng.sample_uniform(2, 4.5) - y
    decay = (above_lower_lid_mm.clamp(min=0) / -18).exp_()
    shift_mm = arch * rng.sample_uniform(7, 13) * decay
    source_y = y - shift_mm * compute_ramp(above_lower_lid_mm, 1.0)
    return _resample_image(image, torch.cat([x, source_y], 2), px_per_mm)


def cover_eyes_with_skin(
    image: Tensor, x: Tensor, y: Tensor, px_per_mm: float, rng: BatchRng
) -> Tensor:
    """Return `image` with the cheek stretched over the eye, as an occluder of real skin texture."""
    cheek_y = 16 + y * rng.sample_uniform(0.15, 0.4)
    cheek = _resample_image(image, torch.cat([x, cheek_y], 2), px_per_mm)
    mask = compute_ramp(y + rng.sample_uniform(8, 25) + x * rng.sample_normal(0.2), 2.0)
    return image.lerp(cheek * rng.sample_uniform(0.75, 1.1), mask)


def _resample_image(image: Tensor, source_xy_mm: Tensor, px_per_mm: float) -> Tensor:
    """Sample each half of `image` at `source_xy_mm`, whose channels are x and y."""
    height_px, width_px = image.shape[-2:]
    half_size_mm = get_constant((width_px, height_px), image.device) / 2 / px_per_mm
    grid = source_xy_mm.flatten(0, 1).movedim(1, -1) / half_size_mm
    resampled = functional.grid_sample(
        image.flatten(0, 1), grid, padding_mode="border", align_corners=False
    )
    return resampled.view_as(image)
