"""Renders batches of labelled crops from prepared portraits, on any torch device."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gazecaps.app.gaze.normalise import CropSpec
from gazecaps.app.geometry import Floats
from gazecaps.export.synthesis import webcam
from gazecaps.export.synthesis.eyeballs import compute_eye_axes, draw_eyeballs
from gazecaps.export.synthesis.fields import (
    BatchRng,
    RandomStreams,
    compute_falloff,
    sample_texture,
)
from gazecaps.export.synthesis.framing import sample_crop_transform
from gazecaps.export.synthesis.lids import move_lids
from gazecaps.export.synthesis.occluders import draw_fringe, draw_hand
from gazecaps.export.synthesis.portrait_sampler import PortraitSampler
from gazecaps.export.synthesis.portraits import IRIS_TO_CENTRE_MM
from gazecaps.export.synthesis.ray_marching import trace_surface
from gazecaps.export.synthesis.scene import HeadScene, rotate_vectors, sample_scene
from gazecaps.export.synthesis.spectacles import draw_spectacles
from gazecaps.export.synthesis.transfer import upload_array

_SCREEN_GAZE_PROBABILITY = 0.55
_SPECTACLES_PROBABILITY = 0.55
_HAND_PROBABILITY = 0.04
_FRINGE_PROBABILITY = 0.08
_SKIN_DARKENING_PROBABILITY = 0.25
_COVERAGE_RADIUS_MM = 8


class GazeSampleBatch(NamedTuple):
    """Images as the pipeline would crop them, with labels in the normalised frame."""

    image: Tensor  # batch x height x width x 3, 8-bit BGR
    head: Tensor  # Pitch and yaw in radians, with a tracker's errors.
    gaze: Tensor  # Pitch and yaw in radians.
    eye_points_mm: Tensor  # 2 eyes x (left corner, right corner, iris) x 2, from the half's centre.
    lid_gap_mm: Tensor  # Of each eye.
    covered: Tensor  # The occluded fraction of each eye.
    spectacles: Tensor  # Boolean.
    clean: Tensor  # The image before spectacles, occluders and camera degradation.


def render_batch(
    sampler: PortraitSampler, crop: CropSpec, streams: RandomStreams
) -> GazeSampleBatch:
    """Render random portraits of `sampler` with random poses, lighting, occluders and cameras."""
    rng = streams.person
    looks_at_screen = (rng.rng.random(rng.count) < _SCREEN_GAZE_PROBABILITY).astype(float)
    scene = sample_scene(sampler.sample_batch(rng.count, rng.rng), looks_at_screen, streams)
    has_spectacles = rng.rng.random(rng.count) < _SPECTACLES_PROBABILITY
    eye_points_mm = _compute_eye_points_mm(scene)
    eye_centres_mm = eye_points_mm[:, :, :2].mean(2)
    transform = sample_crop_transform(
        scene, eye_centres_mm, has_spectacles.astype(float), crop, streams
    )
    x, y = transform.build_view_grid_mm(rng)

    skin_darkening = rng.sample_uniform(0, 0.55) * rng.sample_bernoulli(_SKIN_DARKENING_PROBABILITY)
    image, depth = draw_face(scene, x, y, rng, skin_darkening)
    image = webcam.apply_lighting(image, x, y, depth, rng.to_field(eye_centres_mm), streams.camera)
    clean_image = join_halves(image)
    occlusion_mask = _draw_occluders(image, x, y, scene, has_spectacles, looks_at_screen, streams)
    head_rad = transform.sample_tracked_head_rad(scene, streams)
    image = webcam.apply_camera_degradation(image, crop.px_per_mm, streams)

    def upload_label(values: Floats) -> Tensor:
        return upload_array(values.astype(np.float32), rng.device)

    return GazeSampleBatch(
        image=join_halves(image),
        head=upload_label(head_rad),
        gaze=upload_label(transform.compute_gaze_label_rad(scene)),
        eye_points_mm=upload_label(transform.view_to_crop_mm(eye_points_mm)),
        lid_gap_mm=upload_label(scene.lid_gap_mm),
        covered=_measure_iris_coverage(occlusion_mask, x, y, eye_points_mm[:, :, 2], rng),
        spectacles=upload_array(has_spectacles, rng.device),
        clean=clean_image,
    )


def draw_face(
    scene: HeadScene, x: Tensor, y: Tensor, rng: BatchRng, skin_darkening: Tensor | float = 0.0
) -> tuple[Tensor, Tensor]:
    """Return the face's colour at the view coordinates `x` and `y`, and its coarse depth.

    Coordinates are millimetres. `skin_darkening`, from 0 to 1, leaves the eyeballs unchanged.
    """
    portrait_xy, depth = trace_surface(scene, x, y, rng)
    lids = move_lids(scene, portrait_xy, rng)
    textures = scene.portraits.texture.permute(0, 3, 1, 2).float()
    half_span_mm = scene.portraits.span_mm / 2
    texture_x, texture_y = lids.texture_xy
    colours = sample_texture(textures, texture_x / half_span_mm, texture_y / half_span_mm)
    skin = colours.view(-1, 3, 2, *x.shape[-2:]).transpose(1, 2).contiguous().div_(255)
    skin *= 1 - skin_darkening * rng.to_field(scene.has_synthetic_eyes)
    eyeballs = draw_eyeballs(scene, x, y, skin, lids, rng)
    face = skin.lerp_(eyeballs, lids.opening_mask)
    return face.mul_(lids.shading), depth


def join_halves(field: Tensor) -> Tensor:
    """Convert a colour `field` from 0 to 1 to 8-bit images of batch x height x width x 3."""
    quantised = (field * 255).round_().clamp_(0, 255).byte()
    return quantised.permute(0, 3, 1, 4, 2).flatten(2, 3)


def split_halves(images: Tensor) -> Tensor:
    """View `images` of batch x height x width x 3 in the layout of a field."""
    return images.unflatten(2, (2, -1)).permute(0, 2, 4, 1, 3)


def _draw_occluders(
    image: Tensor,
    x: Tensor,
    y: Tensor,
    scene: HeadScene,
    has_spectacles: NDArray[np.bool_],
    looks_at_screen: Floats,
    streams: RandomStreams,
) -> Tensor:
    """Draw hair, spectacles and hands on some rows of `image`, in place. Return the occlusion."""
    occlusion_mask = torch.zeros_like(x)
    rows, fringe_rng = streams.person.sample_subset(_FRINGE_PROBABILITY)
    if len(rows):
        indices = upload_array(rows, x.device)
        image[indices] = draw_fringe(image[indices], x[indices], y[indices], fringe_rng)

    rows = np.flatnonzero(has_spectacles)
    if len(rows):
        indices = upload_array(rows, x.device)
        image[indices], occlusion_mask[indices] = draw_spectacles(
            image[indices],
            x[indices],
            y[indices],
            scene.view_from_head[rows],
            looks_at_screen[rows],
            streams.select_rows(rows),
        )

    rows, hand_rng = streams.moment.sample_subset(_HAND_PROBABILITY)
    if len(rows):
        indices = upload_array(rows, x.device)
        image[indices], hand_mask = draw_hand(image[indices], x[indices], y[indices], hand_rng)
        occlusion_mask[indices] = torch.maximum(occlusion_mask[indices], hand_mask)
    return occlusion_mask


def _measure_iris_coverage(
    occlusion_mask: Tensor, x: Tensor, y: Tensor, irises_mm: Floats, rng: BatchRng
) -> Tensor:
    """Return the mean of `occlusion_mask` around each of `irises_mm`, as batch x 2."""
    iris_x, iris_y = rng.to_vector_field(irises_mm)
    squared_distance = (x - iris_x).square_() + (y - iris_y).square_()
    weight = compute_falloff(squared_distance / _COVERAGE_RADIUS_MM**2)
    return (occlusion_mask * weight).sum((2, 3, 4)) / (weight.sum((2, 3, 4)) + 1e-6)


def _compute_eye_points_mm(scene: HeadScene) -> Floats:
    """Return the view's x and y of each eye's left corner, right corner and iris."""
    corners_mm = scene.portraits.corners_mm.copy()
    shift = scene.skin_shift
    eyes = [0, 1]
    inner_corners = [1, 0]
    outer_corners = [0, 1]
    inner_shift_mm = np.hstack([shift.horizontal / 2, shift.inner_corner])
    outer_shift_mm = np.hstack([shift.horizontal, shift.outer_corner])
    corners_mm[:, eyes, inner_corners, :2] += inner_shift_mm[:, None]
    corners_mm[:, eyes, outer_corners, :2] += outer_shift_mm[:, None]
    view_corners_mm = rotate_vectors(scene.view_from_portrait, corners_mm)
    eyeballs_mm, directions = compute_eye_axes(scene)
    irises_mm = eyeballs_mm + IRIS_TO_CENTRE_MM * directions
    return np.concatenate([view_corners_mm, irises_mm[:, :, None]], axis=2)[..., :2]
