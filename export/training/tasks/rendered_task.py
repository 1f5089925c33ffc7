"""Training on rendered portraits. Each round renders a pool of samples and iterates over it."""

import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from gazecaps.app.gaze.normalise import CropSpec
from gazecaps.export.checkpoint import Checkpoint
from gazecaps.export.synthesis.fields import BatchRng
from gazecaps.export.synthesis.portrait_sampler import PortraitSampler
from gazecaps.export.synthesis.portraits import PortraitDataset
from gazecaps.export.synthesis.renderer import GazeSampleBatch
from gazecaps.export.synthesis.transfer import upload_array
from gazecaps.export.training.data.pools import drop_clean_images, render_pool, select_rows
from gazecaps.export.training.data.portraits import split_portraits
from gazecaps.export.training.losses import (
    compute_angular_error_deg,
    compute_auxiliary_loss,
    compute_paired_gaze_loss,
    compute_sample_weights,
    is_gaze_visible,
)
from gazecaps.export.training.settings import TrainingSettings
from gazecaps.export.training.tasks.base import TrainingTask
from gazecaps.models.capsules import CapsuleHead
from gazecaps.models.fast import AuxiliaryOutputs, FastGazeCaps

LINEAR_HEAD_SCALE = 0.1
"""The factor from a linear auxiliary head's output to radians."""

# Routing costs as much as the whole backbone. Until late in the run, the capsule head trains on a
# fraction of each batch, and a linear auxiliary head trains the backbone on all of it.
_EARLY_HEAD_FRACTION = 0.125
_LINEAR_HEAD_UNTIL = 0.9
_VALIDATION_BATCH_SIZE = 32


class RenderedTask[Batch](TrainingTask[Batch]):
    """The base of tasks that render `portraits`, and use each sample `passes` times."""

    validation_sample_count = 1024
    renders_pairs = True

    def __init__(
        self,
        initial_checkpoint: Checkpoint,
        settings: TrainingSettings,
        portraits: PortraitDataset,
        passes: int,
        device: torch.device,
    ) -> None:
        training_portraits, self._validation_portraits = split_portraits(portraits)
        metadata = {"portraits": len(training_portraits), "passes": passes}
        super().__init__(initial_checkpoint, settings, metadata)
        self._sampler = PortraitSampler(training_portraits, device)
        self._passes = passes
        self._device = device

    @torch.no_grad()
    def compute_validation_error(self) -> float | None:
        if not len(self._validation_portraits):
            return None
        samples = self._validation_samples
        images = samples.image.split(_VALIDATION_BATCH_SIZE)
        heads = samples.head.split(_VALIDATION_BATCH_SIZE)
        gaze = torch.cat([self._predict_gaze(*batch) for batch in zip(images, heads, strict=True)])
        errors_deg = compute_angular_error_deg(gaze, samples.gaze)
        return float(errors_deg[is_gaze_visible(samples)].mean())

    def get_examples(self, count: int) -> tuple[Tensor, Tensor]:
        samples = self._render_fixed_samples(self._sampler, count)
        return samples.image, samples.gaze

    def _predict_gaze(self, images: Tensor, head_rad: Tensor) -> Tensor:
        gaze, _ = self.initial_checkpoint.network(images, head_rad)
        return gaze

    def _render_round_pool(
        self, steps: range, part: int, batch_size: int, crop: CropSpec
    ) -> GazeSampleBatch:
        """Render enough samples to fill a batch of `batch_size` at each of `steps`."""
        count = math.ceil(len(steps) / self._passes) * batch_size
        seed = [1, self.settings.seed, steps.start, part]
        return drop_clean_images(render_pool(self._sampler, crop, count, seed, self.renders_pairs))

    def _create_shuffle_rng(self, steps: range, part: int) -> np.random.Generator:
        """Return the generator that orders the pool of the round of `steps`."""
        return np.random.default_rng([2, self.settings.seed, steps.start, part])

    def _create_jitter_rng(self, step: int, part: int, count: int) -> BatchRng:
        """Return the generator that jitters the `count` crops of one micro-batch."""
        rng = np.random.default_rng([3, self.settings.seed, step, part])
        return BatchRng(rng, count, self._device)

    def _render_fixed_samples(self, sampler: PortraitSampler, count: int) -> GazeSampleBatch:
        """Render `count` samples that are the same for every seed."""
        return render_pool(sampler, self.initial_checkpoint.crop, count, [0], self.renders_pairs)

    @cached_property
    def _validation_samples(self) -> GazeSampleBatch:
        sampler = PortraitSampler(self._validation_portraits, self._device)
        count = min(self.validation_sample_count, self.settings.samples)
        return self._render_fixed_samples(sampler, count)


class FastRenderedTask(RenderedTask[GazeSampleBatch]):
    """Trains `fast` on pairs of rendered samples.

    A linear auxiliary head helps to train the backbone until the progress `auxiliary_until`.
    """

    def __init__(
        self,
        initial_checkpoint: Checkpoint,
        settings: TrainingSettings,
        portraits: PortraitDataset,
        passes: int,
        device: torch.device,
        auxiliary_until: float = _LINEAR_HEAD_UNTIL,
    ) -> None:
        super().__init__(initial_checkpoint, settings, portraits, passes, device)
        assert isinstance(initial_checkpoint.network, FastGazeCaps)
        self._network = initial_checkpoint.network
        self._auxiliary_until = auxiliary_until
        self._linear_head = nn.Linear(CapsuleHead.FEATURES, 2)
        nn.init.zeros_(self._linear_head.weight)
        nn.init.zeros_(self._linear_head.bias)
        self.modules.append(self._linear_head)

    def iterate_batches(self, steps: range, part: int) -> Iterator[GazeSampleBatch]:
        crop = self.initial_checkpoint.crop
        return self._iterate_pair_batches(steps, part, self.settings.part_size, crop)

    def compute_loss(self, batch: GazeSampleBatch, progress: float) -> Tensor:
        features, outputs = self._network.extract_features(batch.image, batch.head)
        with torch.autocast(self._device.type, enabled=False):
            if progress < self._auxiliary_until:
                gaze = LINEAR_HEAD_SCALE * self._linear_head(features)
                # A multiple of four keeps pairs, and their second crops, together.
                head_features = features[: 4 * math.ceil(_EARLY_HEAD_FRACTION * len(features) / 4)]
                loss = 0.85 * self._compute_gaze_loss(gaze, outputs, batch)
                capsule_gaze = self._network.head(head_features)
                loss = loss + 0.15 * self._compute_gaze_loss(capsule_gaze, outputs, batch)
            else:
                gaze = self._network.head(features)
                loss = self._compute_gaze_loss(gaze, outputs, batch)
            return loss + compute_auxiliary_loss(outputs, gaze, batch)

    def _iterate_pair_batches(
        self, steps: range, part: int, batch_size: int, crop: CropSpec
    ) -> Iterator[GazeSampleBatch]:
        """Render a pool, and yield a batch of shuffled pairs from it for each of `steps`."""
        pool = self._render_round_pool(steps, part, batch_size, crop)
        rng = self._create_shuffle_rng(steps, part)
        pair_count = len(pool.gaze) // 2
        pair_indices = np.concatenate([rng.permutation(pair_count) for _ in range(self._passes)])
        row_indices = upload_array(2 * pair_indices[:, None] + np.arange(2), self._device)
        for indices in row_indices.view(-1, batch_size)[: len(steps)]:
            yield GazeSampleBatch(*select_rows(pool, indices))

    def _compute_gaze_loss(
        self, gaze: Tensor, outputs: AuxiliaryOutputs, batch: GazeSampleBatch
    ) -> Tensor:
        """Return the loss of `gaze`, which estimates the first `len(gaze)` samples of `batch`."""
        count = len(gaze)
        weights = compute_sample_weights(outputs, batch)
        return compute_paired_gaze_loss(gaze, batch.gaze[:count], weights[:count])
