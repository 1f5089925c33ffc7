"""Draws hands and hair in front of the eyes. `x` and `y` are view coordinates in millimetres."""

import torch
from torch import Tensor

from gazecaps.export.synthesis.fields import BatchRng, compute_ramp, get_channel_constant

_HAIR_BGR = (0.55, 0.75, 1.0)


def draw_hand(image: Tensor, x: Tensor, y: Tensor, rng: BatchRng) -> tuple[Tensor, Tensor]:
    """Cover one side of a random line with fingers or an object. Return the image and the mask."""
    angle_rad = rng.sample_uniform(0, 2 * torch.pi)
    normal_distance = x * angle_rad.cos() + y * angle_rad.sin()
    tangent_distance = y * angle_rad.cos() - x * angle_rad.sin()
    is_parallel_to_edge = rng.sample_bernoulli(0.5)
    along_fingers = normal_distance.lerp(tangent_distance, is_parallel_to_edge)
    across_fingers = tangent_distance.lerp(normal_distance, is_parallel_to_edge)

    finger_phase = across_fingers / rng.sample_uniform(5, 9) + rng.sample_uniform(0, 3)
    finger_phase = finger_phase + rng.sample_smooth_noise((2, 3), x) * 0.2
    finger_profile = finger_phase.sin_().abs_().sqrt_()
    edge_distance = normal_distance + 4 * finger_profile - rng.sample_uniform(-55, 25)
    mask = compute_ramp(edge_distance, rng.sample_uniform(1, 5))

    skin_colour = image.mean((1, 3, 4), keepdim=True) * rng.sample_uniform(0.7, 1.5)
    object_colour = rng.sample_uniform(0, 1) * rng.sample_uniform(0.6, 1, channels=3)
    colour = skin_colour.lerp(object_colour, rng.sample_bernoulli(0.3))
    shading = 1 - (1 - finger_profile) * rng.sample_uniform(0, 0.9)
    shading = shading + along_fingers * rng.sample_normal(0.003)
    coarse_noise = rng.sample_smooth_noise((4, 6), x) * rng.sample_uniform(0, 0.15)
    shading += coarse_noise + rng.sample_smooth_noise((14, 20), x) * 0.03

    cast_shadow = compute_ramp(edge_distance + 4, 10.0) * rng.sample_uniform(0, 0.5)
    return (image * (1 - cast_shadow)).lerp_(colour * shading, mask), mask


def draw_fringe(image: Tensor, x: Tensor, y: Tensor, rng: BatchRng) -> Tensor:
    """Return `image` with strands of hair on the forehead, the longest of which cross the eyes."""
    across_strands = x + y * rng.sample_normal(0.4) + y * y * rng.sample_normal(0.01)
    fine_strands = (across_strands * rng.sample_uniform(0.8, 2.2)).sin_()
    coarse_strands = (across_strands * rng.sample_uniform(0.2, 0.7)).sin_()
    strands = fine_strands + coarse_strands
    tip_y = rng.sample_uniform(-18, -7) + strands * rng.sample_uniform(1, 6)
    tip_y = tip_y + x * rng.sample_normal(0.1)
    colour = rng.sample_uniform(0.1, 0.8).square_() * get_channel_constant(_HAIR_BGR, x.device)
    opacity = compute_ramp(tip_y - y, 6.0) * rng.sample_uniform(0.6, 1)
    return image.lerp(colour * (1 + 0.12 * strands), opacity)
