"""Trains `fast` to give the same outputs for slightly different crops of one image.

That reduces the jitter of the gaze, and lets the tracker skip the face mesh on some frames.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from gazecaps.export.synthesis.augmentation import jitter_crops
from gazecaps.export.synthesis.renderer import GazeSampleBatch
from gazecaps.export.training.data.eye_crops import WIDE_CROP
from gazecaps.export.training.data.pools import select_rows
from gazecaps.export.training.losses import compute_consistency_loss
from gazecaps.export.training.tasks.rendered_task import FastRenderedTask
from gazecaps.models.fast import AuxiliaryOutputs


class ConsistencyTask(FastRenderedTask):
    """Trains for crop consistency on groups of four rows: two crops of an image pair."""

    def iterate_batches(self, steps: range, part: int) -> Iterator[GazeSampleBatch]:
        image_count = self.settings.part_size // 2
        pair_rows = torch.arange(image_count, device=self._device).view(-1, 2)
        repeated_rows = pair_rows.repeat(1, 2).flatten()
        pair_batches = self._iterate_pair_batches(steps, part, image_count, WIDE_CROP)
        for step, pairs in zip(steps, pair_batches, strict=True):
            samples = GazeSampleBatch(*select_rows(pairs, repeated_rows))
            rng = self._create_jitter_rng(step, part, len(repeated_rows))
            yield jitter_crops(samples, self.initial_checkpoint.crop, rng)

    def _compute_gaze_loss(
        self, gaze: Tensor, outputs: AuxiliaryOutputs, batch: GazeSampleBatch
    ) -> Tensor:
        residual = gaze - batch.gaze[: len(gaze)]
        gaze_loss = super()._compute_gaze_loss(gaze, outputs, batch)
        return gaze_loss + compute_consistency_loss(residual, outputs, batch)
