"""Ray-casts the eyeballs: sclera, iris, pupil and corneal reflections. Lengths are millimetres."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gazecaps.app.geometry import Floats, angles_to_direction, direction_to_angles
from gazecaps.export.synthesis.fields import (
    BatchRng,
    VectorField,
    compute_falloff,
    compute_ramp,
    get_channel_constant,
    sample_texture,
)
from gazecaps.export.synthesis.lids import LidFields
from gazecaps.export.synthesis.portraits import IRIS_SPAN, IRIS_TO_CENTRE_MM
from gazecaps.export.synthesis.scene import HeadScene, rotate_vectors

_CORNEA_CENTRE_MM = 5.3
"""The distance from the eyeball's centre forwards to the cornea's centre of curvature."""
_MEAN_IRIS_RADIUS_MM = 5.7


class _LightSource(NamedTuple):
    """The distribution of one light's reflection, relative to the cornea's centre."""

    size_mm: float
    mean_y_mm: float
    position_std_mm: float
    max_brightness: float
    probability: float


_LIGHT_SOURCES = (
    _LightSource(1.9, 0.55, 0.4, 0.8, 0.65),  # The screen beside the camera.
    _LightSource(1.3, -1.2, 1.6, 1.0, 0.4),  # A lamp.
    _LightSource(3.0, -0.5, 1.8, 0.3, 0.4),  # A window.
)


def compute_eye_axes(scene: HeadScene) -> tuple[Floats, Floats]:
    """Return each eyeball's centre and direction in view axes, with vergence applied."""
    pitch_rad, yaw_rad = direction_to_angles(scene.gaze).T
    eye_yaws_rad = yaw_rad[:, None] + scene.vergence_rad[:, None] * (-1, 1)
    eye_pitches_rad = np.broadcast_to(pitch_rad[:, None], eye_yaws_rad.shape)
    centres_mm = rotate_vectors(scene.view_from_portrait, scene.eyeball_mm)
    return centres_mm, angles_to_direction(eye_pitches_rad, eye_yaws_rad)


def draw_eyeballs(
    scene: HeadScene, x: Tensor, y: Tensor, photo: Tensor, lids: LidFields, rng: BatchRng
) -> Tensor:
    """Return the eyeballs' colour at the view coordinates `x` and `y`.

    `photo` is the warped portrait, which is used for scenes without synthetic eyes.
    """
    centres_mm, directions = compute_eye_axes(scene)
    centre_x, centre_y, _ = rng.to_vector_field(centres_mm)
    direction = rng.to_vector_field(directions)
    x = x - centre_x
    y = y - centre_y
    iris_bgr = rng.to_field(scene.portraits.iris_bgr / 255)
    is_synthetic = rng.to_field(scene.has_synthetic_eyes)
    # A photographed iris is clamped to this colour, since anything brighter is a reflection.
    max_iris_bgr = iris_bgr * 1.4 + 0.04

    u, v = _project_onto_iris_plane(scene, x, y, direction, rng)
    radial_distance = (u * u + v * v).sqrt_()
    iris_mask = compute_ramp(1 - radial_distance, rng.sample_uniform(0.1, 0.3))
    sclera = _draw_sclera(scene, x, y, iris_bgr, lids, rng)
    iris_texture = _sample_iris_texture(scene, iris_bgr, max_iris_bgr, rng)
    synthetic_eye = sclera.lerp_(_map_iris_texture(iris_texture, u, v, direction, rng), iris_mask)
    synthetic_eye *= _compute_lid_shadow(lids, rng)

    # A photograph's reflections would move with its iris, unlike real ones, so most are replaced.
    replaces_reflections = rng.sample_bernoulli(0.7)
    replaced_mask = compute_ramp(0.75 - radial_distance, 0.25) * replaces_reflections
    photo_eye = photo.lerp(photo.minimum(max_iris_bgr), replaced_mask)
    eye = photo_eye.lerp_(synthetic_eye, is_synthetic)
    lash_shadow = rng.to_field(scene.gaze[:, 1].clip(0)) * rng.sample_uniform(0, 0.8)
    eye *= 1 - lash_shadow

    cornea_x = x - _CORNEA_CENTRE_MM * direction[0]
    cornea_y = y - _CORNEA_CENTRE_MM * direction[1]
    reflectance = (0.3 + 0.7 * iris_mask) * is_synthetic.maximum(replaces_reflections)
    return eye.addcmul_(_draw_reflections(cornea_x, cornea_y, rng), reflectance)


def _project_onto_iris_plane(
    scene: HeadScene, x: Tensor, y: Tensor, direction: VectorField, rng: BatchRng
) -> tuple[Tensor, Tensor]:
    """Convert `x` and `y`, relative to the eyeball's centre, to the iris's plane, in iris radii."""
    direction_x, direction_y, direction_z = direction
    mean_radius = rng.to_field((scene.portraits.iris_radius_mm + _MEAN_IRIS_RADIUS_MM) / 2)
    radius = mean_radius * rng.sample_uniform(0.93, 1.06)
    iris_distance = IRIS_TO_CENTRE_MM + rng.sample_normal(0.25)
    offset_x = (x - iris_distance * direction_x) / radius
    offset_y = (y - iris_distance * direction_y) / radius
    # Undo the foreshortening along the direction in which the eye is rotated.
    cosine = direction_z.abs().clamp(min=0.25)
    stretch = (offset_x * direction_x + offset_y * direction_y) / (cosine * (1 + cosine))
    return offset_x + stretch * direction_x, offset_y + stretch * direction_y


def _draw_sclera(
    scene: HeadScene, x: Tensor, y: Tensor, iris_bgr: Tensor, lids: LidFields, rng: BatchRng
) -> Tensor:
    """Return the sclera in the portrait's colour, darker and redder towards the corners."""
    colour = rng.to_field(scene.portraits.sclera_bgr / 255) * rng.sample_uniform(0.4, 1.15)
    colour = colour.maximum(iris_bgr * 1.25)
    colour = colour * (1 + rng.sample_normal(0.025, channels=3))
    shading = 1.05 + x * rng.sample_normal(0.012) + y * rng.sample_normal(0.012)
    shading += rng.sample_smooth_noise((8, 12), x) * rng.sample_uniform(0, 0.07)
    redness = get_channel_constant((1.0, 1.0, 0.3), x.device) * rng.sample_uniform(0, 0.22)
    corner_absorption = rng.sample_uniform(0.05, 0.45, halves=2) + redness
    corner_weight = lids.nasal_position.square().clamp_(max=1)
    return colour * shading * (1 - corner_weight * corner_absorption)


def _sample_iris_texture(
    scene: HeadScene, iris_bgr: Tensor, max_iris_bgr: Tensor, rng: BatchRng
) -> Tensor:
    """Return the photographed or a procedural iris texture, with equal probability."""
    photo_texture = scene.portraits.iris_texture.permute(0, 1, 4, 2, 3) / 255
    size_px = photo_texture.shape[-1]
    u = ((torch.arange(size_px, device=rng.device) + 0.5) / size_px * 2 - 1) * IRIS_SPAN
    v = u[:, None]
    radial_distance = torch.hypot(u, v)

    texture = iris_bgr * rng.sample_uniform(0.6, 1.25)
    grain = 0.1 * rng.sample_noise(2, 1, size_px, size_px)
    vertical_gradient = v * rng.sample_uniform(0, 0.3)
    texture = texture * (1 + grain + vertical_gradient)
    limbus_mask = compute_ramp(radial_distance - 0.85, 0.3)
    texture = texture * (1 - limbus_mask * rng.sample_uniform(0, 0.5))
    pupil_mask = compute_ramp(rng.sample_uniform(0.22, 0.55) - radial_distance, 0.12)
    texture = texture * (1 - pupil_mask * rng.sample_uniform(0.55, 0.9))
    return texture.lerp(photo_texture.minimum(max_iris_bgr), rng.sample_bernoulli(0.5))


def _map_iris_texture(
    texture: Tensor, u: Tensor, v: Tensor, direction: VectorField, rng: BatchRng
) -> Tensor:
    """Sample `texture` at the iris coordinates `u` and `v`."""
    # Refraction in the cornea shifts the pupil towards the direction of gaze.
    refraction = rng.sample_uniform(-0.05, 0.15)
    texture_x = (u - refraction * direction[0]) / IRIS_SPAN
    texture_y = (v - refraction * direction[1]) / IRIS_SPAN
    colours = sample_texture(texture.flatten(0, 1), texture_x, texture_y)
    return colours.view(-1, 2, 3, *u.shape[-2:])


def _compute_lid_shadow(lids: LidFields, rng: BatchRng) -> Tensor:
    """Return the brightness factor from the shadows of both lids on the eyeball."""
    upper_shadow = (1 - lids.below_upper_mm / rng.sample_uniform(1.5, 5.0)).clamp_(0, 1)
    lower_shadow = (1 - lids.above_lower_mm).clamp_(0, 1) * rng.sample_uniform(0, 0.25)
    return 1 - upper_shadow * rng.sample_uniform(0.2, 0.75) - lower_shadow * (1 - upper_shadow)


def _draw_reflections(x: Tensor, y: Tensor, rng: BatchRng) -> Tensor:
    """Return the lights' reflections, at the same `x` and `y` relative to both corneas."""
    intensity = torch.zeros_like(x)
    for light in _LIGHT_SOURCES:
        half_width = light.size_mm * rng.sample_uniform(0.35, 1.25)
        offset_x = (x - rng.sample_normal(light.position_std_mm)) / half_width
        offset_y = y - light.mean_y_mm - rng.sample_normal(0.8 * light.position_std_mm)
        offset_y = offset_y / (half_width * rng.sample_uniform(0.6, 1.0))
        brightness = rng.sample_uniform(0.1, light.max_brightness)
        brightness = brightness * rng.sample_bernoulli(light.probability)
        intensity += compute_falloff(offset_x.square_() + offset_y.square_()) * brightness
    blue_tint = rng.sample_uniform(-0.15, 0.45) * get_channel_constant((1.0, 0.0, -1.0), x.device)
    return intensity * (1 + blue_tint)
