"""Finds the point of the portrait that each pixel of a rotated head shows."""

import torch
from torch import Tensor

from gazecaps.export.synthesis.fields import (
    BatchRng,
    VectorField,
    compute_falloff,
    resize_field,
    sample_texture,
)
from gazecaps.export.synthesis.portrait_sampler import PortraitBatch
from gazecaps.export.synthesis.scene import HeadScene

_COARSE_STRIDE_PX = 4
_NEAR_DEPTH_MM = -55.0
_STEP_LENGTH_MM = 5.5
_STEP_COUNT = 24
# The depth map describes the lids, which lie this far in front of a photographed iris.
_IRIS_BEHIND_LIDS_MM = 2.2
_EYE_REGION_RADIUS_MM = 14


def trace_surface(
    scene: HeadScene, x: Tensor, y: Tensor, rng: BatchRng
) -> tuple[VectorField, Tensor]:
    """Return the portrait's x and y at the view's `x` and `y`, and the depth on a coarse grid.

    The surface is smooth, so rays are marched only on the coarse grid. All values are millimetres.
    """
    view_from_portrait = scene.view_from_portrait
    view_axes = [rng.to_vector_field(view_from_portrait[:, row]) for row in range(3)]
    coarse_hw = [side // _COARSE_STRIDE_PX + 1 for side in x.shape[-2:]]
    coarse_depth = _march_rays(
        scene.portraits, resize_field(x, coarse_hw), resize_field(y, coarse_hw), view_axes
    )

    depth = resize_field(coarse_depth, x.shape[-2:])
    x_axis, y_axis, z_axis = view_axes
    portrait_x = x_axis[0] * x + y_axis[0] * y + z_axis[0] * depth
    portrait_y = x_axis[1] * x + y_axis[1] * y + z_axis[1] * depth

    # Continue the rays that hit a photographed eye as far as its iris.
    eye_x, eye_y, _ = rng.to_vector_field(scene.portraits.eyeball_mm)
    squared_distance = (portrait_x - eye_x).square_() + (portrait_y - eye_y).square_()
    extra_depth = compute_falloff(squared_distance / _EYE_REGION_RADIUS_MM**2)
    extra_depth *= rng.to_field((1 - scene.has_synthetic_eyes) * _IRIS_BEHIND_LIDS_MM)
    portrait_x.addcmul_(z_axis[0], extra_depth)
    portrait_y.addcmul_(z_axis[1], extra_depth)
    return (portrait_x, portrait_y), coarse_depth


def _march_rays(
    portraits: PortraitBatch, x: Tensor, y: Tensor, view_axes: list[VectorField]
) -> Tensor:
    """Return the view depth at which the ray through each `x` and `y` first hits the depth map.

    `view_axes` contains the view's three axes in the portrait's frame.
    """
    # The steps along each ray take the place of the channel axis.
    step_indices = torch.arange(_STEP_COUNT, device=x.device).view(-1, 1, 1)
    step_depths = _NEAR_DEPTH_MM + _STEP_LENGTH_MM * step_indices
    ray_x, ray_y, ray_z = (
        torch.addcmul(per_x * x + per_y * y, per_depth, step_depths)
        for per_x, per_y, per_depth in zip(*view_axes, strict=True)
    )
    half_span_mm = portraits.span_mm / 2
    depth_maps = portraits.depth_mm[:, None]
    surface_z = sample_texture(depth_maps, ray_x / half_span_mm, ray_y / half_span_mm)
    penetration = (ray_z - surface_z.view_as(ray_z)).cummax(2).values

    # Each step counts for the fraction of it that lies before the first hit.
    at_step_start = penetration[:, :, :-1]
    at_step_end = penetration[:, :, 1:]
    step_fractions = (-at_step_start / (at_step_end - at_step_start + 1e-6)).clamp_(0, 1)
    return _NEAR_DEPTH_MM + _STEP_LENGTH_MM * step_fractions.sum(2, keepdim=True)
