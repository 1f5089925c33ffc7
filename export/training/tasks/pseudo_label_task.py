"""Trains `fast` on three kinds of label at once: the renderer's, measured ones, and a teacher's.

The teacher labels both rendered and real images, so the labels do not distinguish the two. One
linear head regresses these pseudo-labels, and another the ground truth. Their errors differ from
person to person, so the capsule head regresses a blend of both heads.
"""

import copy
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from gazecaps.export.checkpoint import Checkpoint
from gazecaps.export.synthesis.augmentation import jitter_crops
from gazecaps.export.synthesis.portraits import PortraitDataset
from gazecaps.export.synthesis.renderer import GazeSampleBatch
from gazecaps.export.synthesis.transfer import get_constant, upload_array
from gazecaps.export.training.data.eye_crops import (
    WIDE_CROP,
    AugmentedPairSampler,
    EyeCropDataset,
    crop_margins,
)
from gazecaps.export.training.data.pools import (
    concatenate_columns,
    drop_clean_images,
    render_pool,
    select_rows,
)
from gazecaps.export.training.data.portraits import is_held_out
from gazecaps.export.training.losses import (
    compute_angular_error_deg,
    compute_auxiliary_loss,
    compute_consistency_loss,
    compute_eye_state_loss,
    compute_paired_gaze_loss,
    compute_sample_weights,
    compute_uncertainty_loss,
)
from gazecaps.export.training.settings import TrainingSettings
from gazecaps.export.training.tasks.rendered_task import LINEAR_HEAD_SCALE, RenderedTask
from gazecaps.export.training.teacher import IntelGazeTeacher
from gazecaps.models.capsules import CapsuleHead
from gazecaps.models.fast import AuxiliaryOutputs, FastGazeCaps

# Fractions of each batch. The rest is rendered.
_LABELLED_FRACTION = 1 / 8
_WARPED_FRACTION = 3 / 8
# The progress from which each image is cropped twice, and the capsule head sees every row.
_TWO_CROPS_FROM = 0.65
_FULL_HEAD_FROM = 0.92
_EARLY_HEAD_STRIDE = 8
# The head angles over which the pseudo-labels' loss, and their part in the blend, fade to zero.
_PSEUDO_LABEL_FADE_DEG = (35, 55)
_BLEND_FADE_DEG = (18, 40)
_MIN_TEACHER_LID_GAP_MM = 2.5
_CPU_LABELLING_BATCH_SIZE = 64
_GPU_LABELLING_BATCH_SIZE = 2048
# Both linear heads underestimate pitch, and read a neutral face as looking up.
_PITCH_GAIN = 1.08
_PITCH_OFFSET_DEG = -0.5


class PseudoLabelBatch(NamedTuple):
    """A batch of row pairs. With two crops per image, each pair precedes its second crops."""

    samples: GazeSampleBatch
    """Rendered rows, then labelled rows, then warped rows, whose gaze is NaN."""
    pseudo_labels: Tensor
    rendered_end: int
    labelled_end: int
    crops_per_image: int


class _PairCounts(NamedTuple):
    """The number of pairs of each kind per batch."""

    rendered: int
    labelled: int
    warped: int


class PseudoLabelTask(RenderedTask[PseudoLabelBatch]):
    """Trains on renderings of `portraits` and on the real `crops`, all labelled by `teacher`."""

    def __init__(
        self,
        initial_checkpoint: Checkpoint,
        settings: TrainingSettings,
        portraits: PortraitDataset,
        crops: EyeCropDataset,
        teacher: IntelGazeTeacher,
        passes: int,
        device: torch.device,
    ) -> None:
        super().__init__(initial_checkpoint, settings, portraits, passes, device)
        assert isinstance(initial_checkpoint.network, FastGazeCaps)
        self._network = initial_checkpoint.network
        self._teacher = teacher
        is_validation = np.array([is_held_out(name) for name in crops.name])
        is_training = ~is_validation | is_validation.all()
        self._labelled_sampler = AugmentedPairSampler(crops[crops.label_mask], device)
        self._warped_sampler = AugmentedPairSampler(crops[~crops.label_mask & is_training], device)
        self.metadata = {
            **self.metadata,
            "teacher": teacher.fingerprint,
            "photographs": len(self._warped_sampler),
            "labelled": len(self._labelled_sampler),
        }
        self._initial_network = copy.deepcopy(self._network).to(device).eval()
        self._linear_heads = self._fit_linear_heads()
        self.modules.append(self._linear_heads)

    def iterate_batches(self, steps: range, part: int) -> Iterator[PseudoLabelBatch]:
        crops_per_image = 2 if steps.start >= _TWO_CROPS_FROM * self.settings.step_count else 1
        rows_per_pair = 2 * crops_per_image
        pair_counts = self._divide_pairs(self.settings.part_size // rows_per_pair)
        pass_count = math.ceil(self._passes / crops_per_image)
        steps_per_pass = math.ceil(len(steps) / pass_count)
        seed = [self.settings.seed, steps.start, part]
        pool = self._build_pool(pair_counts, steps_per_pass, seed)

        shuffle_rng = self._create_shuffle_rng(steps, part)
        pairs_by_step = _shuffle_pairs(pair_counts, steps_per_pass, pass_count, shuffle_rng)
        rows_by_pair = 2 * pairs_by_step[..., None] + np.tile([0, 1], crops_per_image)
        rows_by_step = upload_array(rows_by_pair.reshape(len(pairs_by_step), -1), self._device)
        for step, indices in zip(steps, rows_by_step, strict=False):
            *columns, pseudo_labels = select_rows(pool, indices)
            rng = self._create_jitter_rng(step, part, len(indices))
            yield PseudoLabelBatch(
                samples=jitter_crops(GazeSampleBatch(*columns), self.initial_checkpoint.crop, rng),
                pseudo_labels=pseudo_labels,
                rendered_end=rows_per_pair * pair_counts.rendered,
                labelled_end=rows_per_pair * (pair_counts.rendered + pair_counts.labelled),
                crops_per_image=crops_per_image,
            )

    def compute_loss(self, batch: PseudoLabelBatch, progress: float) -> Tensor:
        samples = batch.samples
        features, outputs = self._network.extract_features(samples.image, samples.head)
        with torch.autocast(self._device.type, enabled=False):
            linear_gaze = LINEAR_HEAD_SCALE * self._linear_heads(features)
            supervised_gaze, pseudo_gaze = linear_gaze.chunk(2, 1)
            loss = _compute_linear_head_loss(supervised_gaze, pseudo_gaze, outputs, batch)
            blended_gaze = _blend_gaze(supervised_gaze, pseudo_gaze, samples.head)
            loss = loss + self._compute_capsule_loss(features, blended_gaze, progress)
            loss = loss + _compute_mixed_auxiliary_loss(outputs, supervised_gaze, batch)
            if batch.crops_per_image == 2:
                residual = blended_gaze - samples.gaze.nan_to_num()
                loss = loss + 0.7 * compute_consistency_loss(residual, outputs, samples)
            return loss

    def _compute_capsule_loss(self, features: Tensor, target: Tensor, progress: float) -> Tensor:
        """Return the capsule head's loss. Until late in the run, it uses a subset of the rows."""
        is_late = progress >= _FULL_HEAD_FROM
        stride = 1 if is_late else _EARLY_HEAD_STRIDE
        weight = 1 if is_late else 0.15
        gaze = self._network.head(features[::stride])
        return compute_angular_error_deg(gaze, target[::stride].detach()).mean() * weight

    def _divide_pairs(self, pair_count: int) -> _PairCounts:
        labelled = int(_LABELLED_FRACTION * pair_count) if len(self._labelled_sampler) else 0
        warped = int(_WARPED_FRACTION * pair_count)
        return _PairCounts(pair_count - labelled - warped, labelled, warped)

    def _build_pool(
        self, pair_counts: _PairCounts, step_count: int, seed: Sequence[int]
    ) -> list[Tensor]:
        """Return the columns of `GazeSampleBatch` and the pseudo-labels, for `step_count` batches.

        The teacher labels the clean images, because glare and camera degradation raise its error.
        """
        rendered_count, labelled_count, warped_count = (
            2 * pair_count * step_count for pair_count in pair_counts
        )
        rendered = render_pool(self._sampler, WIDE_CROP, rendered_count, [1, *seed])
        rendered_labels = self._teacher(rendered.clean, rendered.head, WIDE_CROP)
        chunks = [(*drop_clean_images(rendered), rendered_labels)]
        if labelled_count:
            labelled = self._labelled_sampler.sample_pairs(labelled_count, [4, *seed])
            chunks.append((*drop_clean_images(labelled), self._label_pairs(labelled)))
        if warped_count:
            warped = self._warped_sampler.sample_pairs(warped_count, [5, *seed])
            warped = self._label_eye_state(warped)
            chunks.append((*drop_clean_images(warped), self._label_pairs(warped)))
        return concatenate_columns(chunks)

    def _label_pairs(self, samples: GazeSampleBatch) -> Tensor:
        """Return pseudo-labels for `samples`, whose pairs share one clean image."""
        labels = self._teacher(samples.clean[::2], samples.head[::2], WIDE_CROP)
        return labels.repeat_interleave(2, 0)

    @torch.no_grad()
    def _label_eye_state(self, samples: GazeSampleBatch) -> GazeSampleBatch:
        """Label with the initial weights: eye shape before degradation, and occlusion after it."""
        clean = self._predict_initial_outputs(samples.clean[::2], samples.head[::2])
        degraded = self._predict_initial_outputs(samples.image, samples.head)
        return samples._replace(
            eye_points_mm=clean.eye_points_mm.repeat_interleave(2, 0),
            lid_gap_mm=clean.lid_gap_mm.repeat_interleave(2)[:, None].repeat(1, 2),
            covered=samples.covered.maximum(degraded.covered_logit.sigmoid()),
        )

    def _predict_initial_outputs(self, wide_images: Tensor, head_rad: Tensor) -> AuxiliaryOutputs:
        is_cpu = self._device.type == "cpu"
        batch_size = _CPU_LABELLING_BATCH_SIZE if is_cpu else _GPU_LABELLING_BATCH_SIZE
        images = crop_margins(wide_images)
        batches = zip(images.split(batch_size), head_rad.split(batch_size), strict=True)
        outputs = [self._initial_network.extract_features(*batch)[1] for batch in batches]
        return AuxiliaryOutputs(*concatenate_columns(outputs))

    @torch.no_grad()
    def _fit_linear_heads(self) -> nn.Linear:
        """Return both linear heads, fitted by ridge regression to the initial capsule head."""
        network = self._network.to(self._device).eval()
        samples = self._render_fixed_samples(self._sampler, min(2048, self.settings.samples))
        batches = zip(samples.image.split(64), samples.head.split(64), strict=True)
        features = torch.cat([network.extract_features(*batch)[0] for batch in batches])
        inputs = torch.cat([features, torch.ones_like(features[:, :1])], 1)
        targets = 1 / LINEAR_HEAD_SCALE * network.head(features).repeat(1, 2)
        ridge = 10 * torch.eye(inputs.shape[1], device=self._device)
        solution = torch.linalg.solve(inputs.T @ inputs + ridge, inputs.T @ targets)
        heads = nn.Linear(CapsuleHead.FEATURES, 4)
        heads.load_state_dict({"weight": solution[:-1].T, "bias": solution[-1]})
        return heads


def _shuffle_pairs(
    pair_counts: _PairCounts, steps_per_pass: int, pass_count: int, rng: np.random.Generator
) -> NDArray[np.int64]:
    """Return the pool's pair indices for each step, with `pair_counts` of each kind in order."""
    first_pair = 0
    blocks = []
    for pair_count in pair_counts:
        pool_size = pair_count * steps_per_pass
        shuffled = np.concatenate([rng.permutation(pool_size) for _ in range(pass_count)])
        blocks.append(first_pair + shuffled.reshape(steps_per_pass * pass_count, pair_count))
        first_pair += pool_size
    return np.hstack(blocks)


def _compute_linear_head_loss(
    supervised_gaze: Tensor, pseudo_gaze: Tensor, outputs: AuxiliaryOutputs, batch: PseudoLabelBatch
) -> Tensor:
    """Return the loss of one head against the labels, and of the other against the teacher."""
    samples = batch.samples
    weights = compute_sample_weights(outputs, samples)
    rows = slice(batch.labelled_end)
    loss = compute_paired_gaze_loss(supervised_gaze[rows], samples.gaze[rows], weights[rows])
    reliability = _compute_fade_weight(samples.head, _PSEUDO_LABEL_FADE_DEG)
    reliability = reliability * (samples.lid_gap_mm.amin(1) > _MIN_TEACHER_LID_GAP_MM)
    return loss + compute_paired_gaze_loss(pseudo_gaze, batch.pseudo_labels, weights * reliability)


def _compute_mixed_auxiliary_loss(
    outputs: AuxiliaryOutputs, gaze: Tensor, batch: PseudoLabelBatch
) -> Tensor:
    """Return the loss of the auxiliary `outputs`, on the rows that have labels for each."""
    samples = batch.samples
    rendered_rows = slice(batch.rendered_end)
    rendered_outputs, rendered_samples = _slice_rows(outputs, samples, rendered_rows)
    rendered_loss = compute_auxiliary_loss(rendered_outputs, gaze[rendered_rows], rendered_samples)
    warped_rows = slice(batch.labelled_end, None)
    warped_loss = 0.75 * compute_eye_state_loss(*_slice_rows(outputs, samples, warped_rows))
    uncertainty = compute_uncertainty_loss(outputs.error_deg, gaze, samples.gaze.nan_to_num())
    labelled_loss = uncertainty[batch.rendered_end : batch.labelled_end].sum() / batch.rendered_end
    return rendered_loss + warped_loss + labelled_loss


def _slice_rows(
    outputs: AuxiliaryOutputs, samples: GazeSampleBatch, rows: slice
) -> tuple[AuxiliaryOutputs, GazeSampleBatch]:
    return (
        AuxiliaryOutputs(*(column[rows] for column in outputs)),
        GazeSampleBatch(*(column[rows] for column in samples)),
    )


def _blend_gaze(supervised_gaze: Tensor, pseudo_gaze: Tensor, head_rad: Tensor) -> Tensor:
    """Average both heads and correct the pitch. For a turned head, use `supervised_gaze` alone."""
    weight = _compute_fade_weight(head_rad, _BLEND_FADE_DEG)[:, None]
    mean_gaze = supervised_gaze.lerp(pseudo_gaze, weight / 2)
    extra_gain = get_constant((_PITCH_GAIN - 1, 0), mean_gaze.device)
    offset_rad = get_constant((math.radians(_PITCH_OFFSET_DEG), 0), mean_gaze.device)
    return mean_gaze + weight * (extra_gain * mean_gaze + offset_rad)


def _compute_fade_weight(head_rad: Tensor, range_deg: tuple[float, float]) -> Tensor:
    """Return a weight that falls from 1 to 0 as the head's angle crosses `range_deg`."""
    start_deg, end_deg = range_deg
    return ((end_deg - head_rad.norm(dim=1).rad2deg()) / (end_deg - start_deg)).clamp(0, 1)
