"""Moves the eyelids by warping the portrait's skin. Lengths are millimetres, and y is downwards."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from gazecaps.export.synthesis.eye_landmarks import compute_lid_heights
from gazecaps.export.synthesis.fields import (
    BatchRng,
    VectorField,
    compute_falloff,
    compute_ramp,
    get_nasal_direction,
)
from gazecaps.export.synthesis.portraits import IRIS_TO_CENTRE_MM
from gazecaps.export.synthesis.scene import HeadScene


@dataclass(frozen=True, slots=True, eq=False)
class LidFields:
    """Per-pixel results of moving the lids."""

    texture_xy: VectorField  # The point of the portrait that each pixel shows.
    opening_mask: Tensor  # 1 where the eyeball is visible.
    below_upper_mm: Tensor
    above_lower_mm: Tensor
    nasal_position: Tensor  # -1 at the outer corner, and 1 at the inner corner.
    shading: Tensor  # The brightness factor from the lashes and the lids' slope.


class _LidCurves(NamedTuple):
    """The lids at each pixel's horizontal position, before and after they move."""

    t: Tensor  # -1 at the left corner, and 1 at the right corner.
    arch: Tensor  # 1 - t^2 between the corners, and 0 outside.
    old_upper_y: Tensor
    old_lower_y: Tensor
    upper_y: Tensor
    lower_y: Tensor
    below_upper: Tensor  # The pixel's distance from the moved lids.
    above_lower: Tensor


class _EyeShift(NamedTuple):
    """`SkinShift` as fields."""

    inner_corner: Tensor
    outer_corner: Tensor
    upper_lid: Tensor
    lower_lid: Tensor
    horizontal: Tensor


def move_lids(scene: HeadScene, portrait_xy: VectorField, rng: BatchRng) -> LidFields:
    """Move the corners and lids as `scene` describes, at the portrait coordinates `portrait_xy`."""
    corners_mm = scene.portraits.corners_mm
    centre_x, centre_y, _ = rng.to_vector_field(corners_mm.mean(2))
    half_width, half_rise, _ = rng.to_vector_field((corners_mm[:, :, 1] - corners_mm[:, :, 0]) / 2)
    shift = _EyeShift(*map(rng.to_field, scene.skin_shift))
    closure = rng.to_field(scene.closure)
    is_synthetic = rng.to_field(scene.has_synthetic_eyes)

    # The skin around the eye moves with the corners, and the lids move relative to that.
    x, y = portrait_xy
    unshifted_t = (x - centre_x) / half_width
    nasal_position = unshifted_t * get_nasal_direction(x.device)
    shift_x, shift_y = _interpolate_corner_shift(shift, unshifted_t, nasal_position, y - centre_y)
    x = x - shift_x
    y = y - shift_y

    t = (x - centre_x) / half_width
    coefficients = [rng.to_vector_field(scene.portraits.lids_mm[:, :, lid]) for lid in (0, 1)]
    old_heights = compute_lid_heights(t, centre_y, half_rise, coefficients)
    curves = _move_lid_curves(t, y, old_heights, shift, closure, rng)
    skin_y = _compute_skin_source_y(y, curves, is_synthetic, rng)
    opening_mask = _compute_opening_mask(curves, nasal_position, rng)

    photo_eye_x, photo_eye_y = _compute_photo_eye_source(scene, portrait_xy, x, curves, rng)
    photo_eye_mask = opening_mask * (1 - is_synthetic)
    return LidFields(
        texture_xy=(
            x.lerp_(photo_eye_x, photo_eye_mask),
            skin_y.lerp_(photo_eye_y, photo_eye_mask),
        ),
        opening_mask=opening_mask,
        below_upper_mm=curves.below_upper,
        above_lower_mm=curves.above_lower,
        nasal_position=nasal_position,
        shading=_compute_shading(scene, curves, closure, is_synthetic, rng),
    )


def _interpolate_corner_shift(
    shift: _EyeShift, t: Tensor, nasal_position: Tensor, below_centre: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the x and y displacement of the skin, which fades with the distance from the eye."""
    beyond_corner = (t.abs() - 0.9).clamp_(min=0)
    weight = compute_falloff((beyond_corner / 1.3).square_() + (below_centre / 24).square_())
    shift_x = shift.horizontal * weight * compute_ramp(1 - nasal_position, 1.5)
    outer_corner_weight = compute_ramp(-nasal_position, 2.0)
    shift_y = shift.inner_corner.lerp(shift.outer_corner, outer_corner_weight) * weight
    return shift_x, shift_y


def _move_lid_curves(
    t: Tensor,
    y: Tensor,
    old_heights: tuple[Tensor, Tensor, Tensor],
    shift: _EyeShift,
    closure: Tensor,
    rng: BatchRng,
) -> _LidCurves:
    """Apply `shift` and `closure` to `old_heights`, the result of `compute_lid_heights`."""
    old_upper_y, old_lower_y, arch = old_heights
    corner_shift = (shift.inner_corner + shift.outer_corner) / 2
    upper_shift = (shift.upper_lid - corner_shift).clamp(min=-3)
    lower_shift = shift.lower_lid - corner_shift
    shift_profile = arch.lerp(arch.sqrt(), rng.sample_uniform(0, 1))
    blink_rise = arch * closure * rng.sample_uniform(-0.7, 3.2)
    lower_y = old_lower_y + shift_profile * lower_shift - blink_rise
    open_upper_y = torch.minimum(old_upper_y + shift_profile * upper_shift, lower_y)
    upper_y = open_upper_y.lerp_(lower_y, closure)
    return _LidCurves(t, arch, old_upper_y, old_lower_y, upper_y, lower_y, y - upper_y, lower_y - y)


def _compute_skin_source_y(
    y: Tensor, curves: _LidCurves, is_synthetic: Tensor, rng: BatchRng
) -> Tensor:
    """Return the portrait's y from which each pixel takes its skin, as the lids stretch it."""
    upper_shift = curves.upper_y - curves.old_upper_y
    lower_shift = curves.lower_y - curves.old_lower_y
    crease_distance = rng.sample_uniform(2, 7) + 1.3 * upper_shift.abs()
    upper_source_y = y - upper_shift * (1 + (curves.below_upper + 1) / crease_distance).clamp_(0, 1)
    lower_source_y = y - lower_shift * (1 + curves.above_lower / 8).clamp_(0, 1)

    # Skin is never sampled inside the original opening, which would show the original iris.
    margin = curves.arch.sqrt() * is_synthetic
    upper_source_y = torch.minimum(upper_source_y, curves.old_upper_y - 0.2 * margin)
    lower_source_y = torch.maximum(lower_source_y, curves.old_lower_y + 0.6 * margin)
    return torch.where(curves.below_upper < curves.above_lower, upper_source_y, lower_source_y)


def _compute_opening_mask(curves: _LidCurves, nasal_position: Tensor, rng: BatchRng) -> Tensor:
    """Return 1 between the lids, except on the tear duct and where they nearly touch."""
    edge_width = rng.sample_uniform(0.6, 1.3)
    mask = compute_ramp(curves.below_upper, edge_width)
    mask *= compute_ramp(curves.above_lower, edge_width)
    mask *= compute_ramp(curves.lower_y - curves.upper_y - 0.5, 1.0)
    tear_duct_position = rng.sample_uniform(0.78, 0.95)
    mask *= compute_ramp(tear_duct_position - nasal_position, 0.2)
    return mask


def _compute_photo_eye_source(
    scene: HeadScene, portrait_xy: VectorField, skin_x: Tensor, curves: _LidCurves, rng: BatchRng
) -> tuple[Tensor, Tensor]:
    """Return the source x and y that translate a photographed iris and stretch the sclera."""
    portrait_x, portrait_y = portrait_xy
    iris_shift_x, iris_shift_y = rng.to_vector_field(scene.iris_displacement_mm)
    vergence_mm = IRIS_TO_CENTRE_MM * scene.vergence_rad[:, None] * (1.0, -1.0)
    iris_shift_x = iris_shift_x + rng.to_field(vergence_mm)
    iris_weight = (curves.arch * 1.6).clamp_(max=1)
    source_x = skin_x + (portrait_x - iris_shift_x - skin_x) * iris_weight
    skin_y = curves.below_upper + curves.upper_y
    source_y = skin_y.lerp_(portrait_y - iris_shift_y, iris_weight)
    return source_x, source_y.clamp_(curves.old_upper_y, curves.old_lower_y)


def _compute_shading(
    scene: HeadScene, curves: _LidCurves, closure: Tensor, is_synthetic: Tensor, rng: BatchRng
) -> Tensor:
    """Return the brightness factor from the lashes and from the slope of the lids."""
    downward_gaze = rng.to_field(scene.gaze[:, 1].clip(0))
    # Lashes point at the camera when the eye is wide open, and downwards as it closes.
    lash_length = rng.sample_uniform(0.0, 0.5) + closure.square() * rng.sample_uniform(0.2, 2.6)
    lash_length += downward_gaze * rng.sample_uniform(0, 2.5)
    lash_pattern = (curves.t * rng.sample_uniform(15, 40)).sin_()
    lash_length = lash_length * (1 + lash_pattern * rng.sample_uniform(0, 0.3))
    lash_distance = (curves.below_upper - 0.6 * lash_length) / (1 + lash_length)
    lash_opacity = compute_falloff(lash_distance.square_())
    open_darkness = rng.sample_uniform(0.1, 0.7) * (is_synthetic + 3 * downward_gaze).clamp_(max=1)
    darkness = open_darkness.lerp_(rng.sample_uniform(0.25, 0.95), closure.amax(1, True))
    lash_opacity *= curves.arch.sqrt() * darkness

    # In a downward gaze the lashes shade the lower lid's margin, and the upper lid faces the light.
    margin_shadow = compute_falloff(((curves.above_lower + 1) / 2.5).square_())
    margin_shadow = margin_shadow * rng.sample_uniform(0, 1.0)
    lid_highlight = compute_falloff(((curves.below_upper + 3.5) / 3).square_())
    lid_highlight = lid_highlight * rng.sample_uniform(-0.1, 0.7)
    brightness = 1 + (lid_highlight - margin_shadow) * curves.arch * rng.to_field(scene.gaze[:, 1])
    return (1 - lash_opacity) * brightness
