"""Samples the head pose, gaze and eyelid positions of each rendered face, on the host."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from gazecaps.app.geometry import (
    Floats,
    angles_to_direction,
    angles_to_rotation,
    direction_to_angles,
    rotation_to_angles,
)
from gazecaps.export.synthesis.fields import RandomStreams
from gazecaps.export.synthesis.portrait_sampler import PortraitBatch, PortraitSampler
from gazecaps.export.synthesis.portraits import IRIS_TO_CENTRE_MM, PortraitDataset

# Ranges have the minimum in their first row and the maximum in their second, as pitch and yaw.
_SYNTHETIC_EYE_RANGE_RAD = np.radians([[-38, -42], [32, 42]])
# A photographed eye is flat and partly hidden, so it allows only small rotations.
_PHOTO_EYE_RANGE_RAD = np.radians([[-28, -21], [13, 21]])
# A head that is rendered at 60° hides as much of its eyes as one that faces a target at 75°.
_MAX_HEAD_ANGLES_RAD = np.radians([45, 62])
_PHOTO_EYE_PROBABILITY = 0.5
_WIDE_POSE_PROBABILITY = 0.24
_BLINK_PROBABILITY = 0.08
_WINK_PROBABILITY = 0.08
_SQUINT_PROBABILITY = 0.1
_HOODED_LID_PROBABILITY = 0.2
_IRIS_TO_RESTING_LID_MM = 5.4
# The eye's pitch axis is nearer to the iris than its yaw axis, by this factor.
_VERTICAL_RADIUS_RATIO = 0.82
# Eyeball depth is measured against the tracker's head angles, which underestimate real ones.
_EYEBALL_DEPTH_BIAS_MM = 0.6
# The minimum and maximum fraction of the iris's displacement by which each part of `SkinShift`
# moves. The upper lid rests on the eyeball, the lower lid and the outer corner are attached to
# its muscles, and the inner corner is attached to bone.
_SKIN_GAIN_RANGE = np.array([[0.0, 0.2, 0.95, 0.35, 0.0], [0.28, 0.6, 1.5, 0.8, 0.22]])


class SkinShift(NamedTuple):
    """Displacements in millimetres, each batch x 1. All but `horizontal` are positive downwards."""

    inner_corner: Floats
    outer_corner: Floats
    upper_lid: Floats
    lower_lid: Floats
    horizontal: Floats


@dataclass(frozen=True, slots=True, eq=False)
class HeadScene:
    """One row per image, in view axes: those of a distant camera aimed between the eyes."""

    portraits: PortraitBatch
    view_from_head: Floats
    gaze: Floats  # A unit vector.
    has_synthetic_eyes: Floats  # 1 ray-casts an eyeball; 0 translates the photographed iris.
    vergence_rad: Floats
    skin_shift: SkinShift
    closure: Floats  # Of each eye, from 0 for open to 1 for closed.

    @property
    def view_from_portrait(self) -> Floats:
        """The rotation from each portrait's frame to view axes."""
        return self.view_from_head @ self.portraits.head.mT

    @property
    def iris_displacement_mm(self) -> Floats:
        """The x and y by which the irises have moved, in the portrait's frame."""
        return _compute_iris_displacement_mm(self.portraits, self.view_from_head, self.gaze)

    @property
    def eyeball_mm(self) -> Floats:
        """Each eyeball's centre in the portrait's frame, offset to give `iris_displacement_mm`."""
        offset_y_mm = self.iris_displacement_mm[:, 1] * (1 - 1 / _VERTICAL_RADIUS_RATIO)
        centres_mm = self.portraits.eyeball_mm + offset_y_mm[:, None, None] * (0, 1, 0)
        return centres_mm - (0, 0, _EYEBALL_DEPTH_BIAS_MM)

    @property
    def lid_gap_mm(self) -> Floats:
        """The distance between the lids at the centre of each eye."""
        upper_mm, lower_mm = np.moveaxis(self.portraits.lids_mm[..., 0], -1, 0)
        gap_mm = lower_mm + self.skin_shift.lower_lid - upper_mm - self.skin_shift.upper_lid
        return gap_mm.clip(0) * (1 - self.closure)


def build_posed_scene(
    dataset: PortraitDataset, view_from_head: Floats, gaze: Floats, closure: float = 0.0
) -> HeadScene:
    """Pose each portrait of `dataset` on the CPU, with average lid motion.

    A `closure` of 1 closes the eyes.
    """
    count = len(dataset)
    portraits = PortraitSampler(dataset, torch.device("cpu")).gather_batch(np.arange(count))
    iris_displacement_mm = _compute_iris_displacement_mm(portraits, view_from_head, gaze)
    return HeadScene(
        portraits=portraits,
        view_from_head=view_from_head,
        gaze=gaze,
        has_synthetic_eyes=np.ones(count),
        vergence_rad=np.zeros(count),
        skin_shift=_compute_skin_shift(iris_displacement_mm, _SKIN_GAIN_RANGE.mean(0)),
        closure=np.full((count, 2), closure),
    )


def sample_scene(
    portraits: PortraitBatch, looks_at_screen: Floats, streams: RandomStreams
) -> HeadScene:
    """Sample a scene. `looks_at_screen` is 1 for a person who reads a screen below the camera."""
    count = len(portraits)
    person_rng = streams.person.rng
    moment_rng = streams.moment.rng
    is_synthetic = person_rng.random((count, 1)) > _PHOTO_EYE_PROBABILITY
    view_from_head = _sample_head_rotation(portraits, is_synthetic, moment_rng)
    view_from_portrait = view_from_head @ portraits.head.mT

    portrait_gaze_rad = direction_to_angles(portraits.gaze)
    photo_gaze = _sample_gaze(
        view_from_portrait, portrait_gaze_rad, _PHOTO_EYE_RANGE_RAD, looks_at_screen, moment_rng
    )
    synthetic_gaze = _sample_gaze(
        view_from_head, 0.0, _SYNTHETIC_EYE_RANGE_RAD, looks_at_screen, moment_rng
    )
    gaze = np.where(is_synthetic, synthetic_gaze, photo_gaze)

    iris_displacement_mm = _compute_iris_displacement_mm(portraits, view_from_head, gaze)
    skin_gains = _sample_in_range(_SKIN_GAIN_RANGE, count, person_rng)
    skin_shift = _compute_skin_shift(iris_displacement_mm, skin_gains)
    skin_shift = _add_lid_variation(
        skin_shift, portraits, is_synthetic, view_from_portrait, streams
    )
    return HeadScene(
        portraits=portraits,
        view_from_head=view_from_head,
        gaze=gaze,
        has_synthetic_eyes=is_synthetic[:, 0].astype(float),
        skin_shift=skin_shift,
        closure=_sample_closure(count, moment_rng),
        # A screen is nearer than a photographer, and the optical axis is off the visual axis.
        vergence_rad=person_rng.normal(np.radians(1.5), np.radians(2.5), count),
    )


def rotate_vectors(rotations: Floats, vectors: Floats) -> Floats:
    """Apply each matrix of `rotations` to all vectors in the same row of `vectors`."""
    return np.einsum("nij,n...j->n...i", rotations, vectors)


def _sample_head_rotation(
    portraits: PortraitBatch, is_synthetic: NDArray[np.bool_], rng: np.random.Generator
) -> Floats:
    """Sample rotations from head to view axes. A photographed eye stays near its original pose."""
    count = len(portraits)
    synthetic_rad = rng.normal(0, np.radians([13, 18]), (count, 2))
    photo_rad = rng.normal(rotation_to_angles(portraits.head)[:, :2], np.radians([8, 11]))
    angles_rad = np.where(is_synthetic, synthetic_rad, photo_rad)
    angles_rad = angles_rad.clip(-_MAX_HEAD_ANGLES_RAD, _MAX_HEAD_ANGLES_RAD)
    is_wide_pose = is_synthetic & (rng.random((count, 1)) < _WIDE_POSE_PROBABILITY)
    wide_pose_rad = rng.uniform(-1, 1, (count, 2)) * _MAX_HEAD_ANGLES_RAD
    angles_rad = np.where(is_wide_pose, wide_pose_rad, angles_rad)
    return angles_to_rotation(angles_rad[:, 0], angles_rad[:, 1], np.zeros(count))


def _sample_gaze(
    view_from_local: Floats,
    rest_rad: Floats | float,
    range_rad: Floats,
    looks_at_screen: Floats,
    rng: np.random.Generator,
) -> Floats:
    """Sample gaze vectors in view axes, within `range_rad` of the local angles `rest_rad`."""
    count = len(view_from_local)
    free_rad = _sample_in_range(range_rad, count, rng) * rng.uniform(0.65, 1, (count, 1))
    # Head yaw correlates with the screen target. Head pitch depends on the seat instead.
    target_rad = rng.normal(np.radians([-9, 0]), np.radians([9, 12]), (count, 2))
    target_rad += rotation_to_angles(view_from_local)[:, :2] * (0, 0.35)
    local_target = rotate_vectors(view_from_local.mT, angles_to_direction(*target_rad.T))
    screen_rad = direction_to_angles(local_target) - rest_rad
    is_in_range = ((screen_rad > range_rad[0]) & (screen_rad < range_rad[1])).all(1)
    angles_rad = rest_rad + np.where((is_in_range * looks_at_screen)[:, None], screen_rad, free_rad)
    return rotate_vectors(view_from_local, angles_to_direction(*angles_rad.T))


def _add_lid_variation(
    skin_shift: SkinShift,
    portraits: PortraitBatch,
    is_synthetic: NDArray[np.bool_],
    view_from_portrait: Floats,
    streams: RandomStreams,
) -> SkinShift:
    """Add a squint, a resting position and parallax to the lids of `skin_shift`."""
    count = len(portraits)
    person_rng = streams.person.rng
    moment_rng = streams.moment.rng
    squint_mm = 1.3 * moment_rng.uniform(0, 1, (count, 1))
    squint_mm = squint_mm * (moment_rng.random((count, 1)) < _SQUINT_PROBABILITY)
    offsets_mm = _sample_resting_lid_offsets_mm(portraits, person_rng)
    offsets_mm = offsets_mm + moment_rng.normal(0, (0.35, 0.3), (count, 2))
    # A photographed eye can be narrowed, but has no pixels to reveal by widening.
    narrowing_mm = offsets_mm.clip((0, -np.inf), (np.inf, 0))
    upper_mm, lower_mm = np.where(is_synthetic, offsets_mm, narrowing_mm).T[..., None]
    # The upper lid is in front of the iris, so it hides more of it from a camera above.
    camera_elevation = view_from_portrait[:, 2:, 1].clip(0)
    upper_mm = upper_mm + camera_elevation * person_rng.uniform(0, 3, (count, 1))
    return skin_shift._replace(
        upper_lid=skin_shift.upper_lid + upper_mm + squint_mm,
        lower_lid=skin_shift.lower_lid + lower_mm - squint_mm,
    )


def _sample_resting_lid_offsets_mm(portraits: PortraitBatch, rng: np.random.Generator) -> Floats:
    """Sample how far each lid lies below the photograph's, where a smile raises the lower one."""
    count = len(portraits)
    lower_lid_y_mm = portraits.corners_mm[..., 1].mean(2) + portraits.lids_mm[:, :, 1, 0]
    iris_to_lid_mm = (lower_lid_y_mm - portraits.eyeball_mm[..., 1]).mean(1)
    smile_mm = (_IRIS_TO_RESTING_LID_MM - iris_to_lid_mm).clip(0)
    is_hooded = rng.random(count) < _HOODED_LID_PROBABILITY
    return np.column_stack([1.5 * is_hooded, smile_mm]) * rng.uniform(0, 1.2, (count, 2))


def _sample_closure(count: int, rng: np.random.Generator) -> Floats:
    """Sample blinks and winks: the closure of each eye, from 0 to 1."""
    closure = rng.uniform(0.4, 2.0, (count, 1)).clip(max=1)
    is_blinking = rng.random((count, 1)) < _BLINK_PROBABILITY
    does_eye_close = rng.random((count, 2)) > _WINK_PROBABILITY
    return closure * is_blinking * does_eye_close


def _sample_in_range(value_range: Floats, count: int, rng: np.random.Generator) -> Floats:
    return rng.uniform(value_range[0], value_range[1], (count, value_range.shape[1]))


def _compute_iris_displacement_mm(
    portraits: PortraitBatch, view_from_head: Floats, gaze: Floats
) -> Floats:
    gaze_in_portrait = rotate_vectors(portraits.head @ view_from_head.mT, gaze)
    gaze_change = (gaze_in_portrait - portraits.gaze)[:, :2]
    return IRIS_TO_CENTRE_MM * gaze_change * (1, _VERTICAL_RADIUS_RATIO)


def _compute_skin_shift(iris_displacement_mm: Floats, gains: Floats) -> SkinShift:
    """Scale the iris's displacement by `gains`, which has one column for each part of the skin."""
    axis_of_part = [1, 1, 1, 1, 0]
    shift = SkinShift(*(iris_displacement_mm[:, axis_of_part] * gains).T[..., None])
    # A muscle lowers the lower lid, but none raises it, so sclera shows under a raised iris.
    return shift._replace(lower_lid=np.maximum(shift.lower_lid, 0.55 * shift.lower_lid))
