"""Draws spectacles: frames, shadows, tinted lenses and reflections. Lengths are millimetres."""

from typing import NamedTuple

import torch
from torch import Tensor

from gazecaps.app.geometry import Floats
from gazecaps.export.synthesis.fields import (
    BatchRng,
    RandomStreams,
    VectorField,
    compute_falloff,
    compute_ramp,
    compute_rounded_box_distance,
)

# Anti-reflective coatings reflect blue, violet or green. Uncoated glass reflects white.
_COATINGS_BGR = (
    (1.0, 0.3, 0.05),
    (1.0, 0.15, 0.25),
    (0.4, 1.0, 0.05),
    (0.9, 1.0, 0.4),
    (1.0, 1.0, 1.0),
    (1.0, 0.85, 0.7),
    (1.0, 0.65, 0.75),
)
_EDGE_WIDTH_MM = 0.8
_SUNGLASSES_PROBABILITY = 0.04


class _LensFields(NamedTuple):
    """Coordinates in the plane of the lenses."""

    side: Tensor  # -1 on the head's left in the image, and 1 on its right.
    outward_x: Tensor  # From the lens's centre towards the temple.
    y: Tensor
    half_height: Tensor
    outline_distance: Tensor  # Negative inside the lens.
    mask: Tensor


def draw_spectacles(
    image: Tensor,
    x: Tensor,
    y: Tensor,
    view_from_head: Floats,
    looks_at_screen: Floats,
    streams: RandomStreams,
) -> tuple[Tensor, Tensor]:
    """Return `image` with spectacles, and the mask of lenses that are too dark to see through.

    `x` and `y` are view coordinates. A screen reflection is likelier where `looks_at_screen` is 1.
    """
    rng = streams.person
    head_axes = [rng.to_vector_field(view_from_head[..., axis]) for axis in range(3)]
    lens = _sample_lenses(x, y, head_axes, rng)
    frame_opacity, frame_thickness = _sample_frame(lens, rng)
    frame_shadow = _sample_frame_shadow(lens, frame_thickness, rng)
    is_sunglasses = rng.sample_bernoulli(_SUNGLASSES_PROBABILITY)
    light_tint = rng.sample_uniform(0, 1).square_() * 0.55
    tint = lens.mask * light_tint.lerp_(rng.sample_uniform(0.94, 1.0), is_sunglasses)
    glare = _sample_glare(lens, rng.to_field(looks_at_screen), streams.moment) * lens.mask
    coating = rng.to_field(rng.rng.choice(_COATINGS_BGR, (rng.count, 1)))
    coating = (coating + rng.sample_normal(0.12, channels=3)).clamp_(-0.1, 1)

    # Scattered light in the lens lowers the contrast of the eye behind it.
    haze = lens.mask * rng.sample_uniform(0, 0.7) * rng.sample_bernoulli(0.4)
    image = image.lerp(image.mean((3, 4), keepdim=True), haze)
    image = _draw_refracted_background(image, lens, head_axes[2][0], streams)
    image = image * ((1 - frame_shadow) * (1 - tint)) + glare * coating
    return image.lerp_(_sample_frame_colour(x, rng), frame_opacity), lens.mask * is_sunglasses


def _sample_lenses(
    x: Tensor, y: Tensor, head_axes: list[VectorField], rng: BatchRng
) -> _LensFields:
    """Intersect the rays at `x` and `y` with a plane in front of the eyes, and shape the lenses."""
    x_axis, y_axis, z_axis = head_axes
    plane_distance = rng.sample_uniform(15, 26)
    depth = (-plane_distance - z_axis[0] * x - z_axis[1] * y) / z_axis[2]
    plane_x = x_axis[0] * x + x_axis[1] * y + x_axis[2] * depth
    plane_y = y_axis[0] * x + y_axis[1] * y + y_axis[2] * depth

    half_width = rng.sample_uniform(22, 28)
    half_height = rng.sample_uniform(13, 24)
    half_bridge_width = rng.sample_uniform(7, 11)
    outward_x = (plane_x - rng.sample_normal(1.0)).abs_() - half_width - half_bridge_width
    lens_y = plane_y - rng.sample_uniform(0, 7)
    # Spectacles that have slid down the nose put their top rim across the eyes.
    lens_y = lens_y - rng.sample_bernoulli(0.22) * rng.sample_uniform(0, 13)
    lens_y += plane_x * rng.sample_normal(0.015)
    taper = 1 + lens_y * rng.sample_uniform(0, 0.008)
    corner_radius = torch.minimum(half_width, half_height) * rng.sample_uniform(0.35, 1.0)
    outline_distance = compute_rounded_box_distance(
        outward_x * taper, lens_y, half_width, half_height, corner_radius
    )
    mask = compute_ramp(-outline_distance, _EDGE_WIDTH_MM)
    return _LensFields(plane_x.sign(), outward_x, lens_y, half_height, outline_distance, mask)


def _sample_frame(lens: _LensFields, rng: BatchRng) -> tuple[Tensor, Tensor]:
    """Return the opacity of the rims, bridge and arms, and their thickness."""
    wire_thickness = rng.sample_uniform(0.5, 1.6)
    thickness = wire_thickness.lerp_(rng.sample_uniform(2, 5.5), rng.sample_bernoulli(0.55))
    half_thickness = thickness / 2
    rim_distance = (lens.outline_distance - half_thickness).abs_()
    rim_mask = compute_ramp(half_thickness - rim_distance, _EDGE_WIDTH_MM)
    is_half_rim = rng.sample_bernoulli(0.15)
    rim_mask *= 1 - compute_ramp(lens.y, 3.0) * is_half_rim
    bar_distance = (lens.y + lens.half_height * rng.sample_uniform(0.2, 0.7)).abs_()
    bar_mask = compute_ramp(half_thickness - bar_distance, _EDGE_WIDTH_MM) * (1 - lens.mask)
    opacity = torch.maximum(rim_mask, bar_mask) * rng.sample_uniform(0.75, 1.3).clamp_(max=1)
    return opacity, thickness


def _sample_frame_shadow(lens: _LensFields, thickness: Tensor, rng: BatchRng) -> Tensor:
    """Return the darkness, from 0 to 1, of the shadow that the top rim casts on the face."""
    shadow_distance = (lens.outline_distance + rng.sample_uniform(1, 9)) / (thickness + 2.5)
    shadow = compute_falloff(shadow_distance.square_())
    shadow *= compute_ramp(-lens.y, 8.0) * rng.sample_uniform(0, 0.45) * rng.sample_bernoulli(0.5)
    return shadow


def _sample_frame_colour(like: Tensor, rng: BatchRng) -> Tensor:
    """Return a colour field, usually dark, with smooth highlights, of the size of `like`."""
    dark_level = rng.sample_uniform(0, 0.15)
    level = dark_level.lerp_(rng.sample_uniform(0.15, 0.8), rng.sample_bernoulli(0.35))
    colour = level * (1 + rng.sample_normal(0.15, channels=3))
    highlights = rng.sample_smooth_noise((4, 7), like) * rng.sample_uniform(0, 0.15)
    return colour + highlights.clamp_(min=0)


def _draw_refracted_background(
    image: Tensor, lens: _LensFields, head_turn: Tensor, streams: RandomStreams
) -> Tensor:
    """Draw, in place, the background that a concave lens shows over the far temple.

    `head_turn` is the x of the head's z axis in view axes.
    """
    rng = streams.person
    edge_distance = lens.outward_x + lens.side * head_turn * rng.sample_uniform(-30, -10)
    edge_distance = edge_distance - rng.sample_uniform(20, 32)
    brightness = streams.camera.sample_uniform(0, 1)
    colour = brightness * streams.camera.sample_uniform(0.8, 1.1, channels=3)
    opacity = compute_ramp(edge_distance, 2.0) * lens.mask * rng.sample_bernoulli(0.5)
    return image.lerp_(colour, opacity)


def _sample_glare(lens: _LensFields, looks_at_screen: Tensor, rng: BatchRng) -> Tensor:
    """Return the intensity of a diffuse haze, a reflected screen and a reflected lamp."""
    x = lens.outward_x * lens.side
    haze = rng.sample_smooth_noise((2, 3), x) * 0.4 + 1
    glare = haze * rng.sample_uniform(0, 0.15) * rng.sample_bernoulli(0.4)
    coarse_pattern = rng.sample_smooth_noise((7, 9), x, halves=1) * 0.7
    pattern = coarse_pattern + rng.sample_smooth_noise((16, 20), x) * 0.5

    screen = _sample_reflection(x, lens, pattern, rng, max_half_width=21.0, max_brightness=0.8)
    glare = glare + screen * (rng.sample_uniform(0, 1) < 0.2 + 0.6 * looks_at_screen)
    lamp = _sample_reflection(x, lens, pattern, rng, max_half_width=5.0, max_brightness=1.2)
    glare = glare + lamp * rng.sample_bernoulli(0.4)
    return glare.clamp_(min=0)


def _sample_reflection(
    x: Tensor,
    lens: _LensFields,
    pattern: Tensor,
    rng: BatchRng,
    max_half_width: float,
    max_brightness: float,
) -> Tensor:
    """Return a rectangle modulated by `pattern`, which each curved lens shows at its own offset."""
    offset_x = x - rng.sample_normal(8) - rng.sample_uniform(-3, 9) * -lens.side
    offset_y = lens.y + 2 - rng.sample_normal(7) - rng.sample_normal(1, halves=2)
    offset_y = offset_y + offset_x * rng.sample_normal(0.12, halves=2)
    half_width = max_half_width * rng.sample_uniform(0.35, 1.0)
    half_height = half_width * rng.sample_uniform(0.45, 0.95)
    edge_width = rng.sample_uniform(0.8, 3.5)
    intensity = compute_ramp(half_width - offset_x.abs_(), edge_width)
    intensity *= compute_ramp(half_height - offset_y.abs_(), edge_width)
    brightness = rng.sample_uniform(0.2, 1).square_() * rng.sample_uniform(0.3, 1, halves=2)
    intensity *= (1 + pattern * rng.sample_uniform(0, 0.6)).clamp_(min=0)
    return intensity * (brightness * max_brightness)
