"""Fine-tunes `fast` on a user's labelled frames, while preserving its auxiliary outputs."""

import copy
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from gazecaps.app.sources.names import DEMO_CLIP_PATH, open_source
from gazecaps.export.checkpoint import Checkpoint
from gazecaps.export.synthesis.augmentation import jitter_crops
from gazecaps.export.synthesis.fields import BatchRng
from gazecaps.export.synthesis.portrait_sampler import PortraitSampler
from gazecaps.export.synthesis.portraits import PortraitPreprocessor
from gazecaps.export.synthesis.renderer import GazeSampleBatch
from gazecaps.export.synthesis.transfer import upload_array
from gazecaps.export.training.data.eye_crops import (
    WIDE_CROP,
    AugmentedPairSampler,
    EyeCropDataset,
    crop_margins,
)
from gazecaps.export.training.data.fine_tuning_data import FineTuningData, split_by_group
from gazecaps.export.training.data.pools import concatenate_columns, render_pool
from gazecaps.export.training.losses import compute_angular_error_deg, is_gaze_visible
from gazecaps.export.training.settings import TrainingSettings
from gazecaps.export.training.tasks.base import TrainingTask
from gazecaps.models.fast import AuxiliaryOutputs

_RENDERED_FRACTION = 0.25
_DEGRADATION_PROBABILITY = 0.3
_GAZE_DRIFT_WEIGHT = 0.3
_AUXILIARY_DRIFT_WEIGHT = 3
_VALIDATION_BATCH_SIZE = 64


class FineTuningBatch(NamedTuple):
    """`real_count` of the user's samples, followed by rendered ones."""

    samples: GazeSampleBatch
    real_count: int


class FineTuningTask(TrainingTask[FineTuningBatch]):
    """Trains on `data`, and on rendered samples that the initial weights label.

    The rendered samples supply the blinks and occlusions that a user's frames rarely contain.
    """

    def __init__(
        self,
        initial_checkpoint: Checkpoint,
        settings: TrainingSettings,
        data: FineTuningData,
        device: torch.device,
    ) -> None:
        self.training_crops, self.validation_crops = split_by_group(data.crops)
        # A copy of a profile's eye images would outlive `profiles erase`.
        self.allows_contact_sheet = not data.is_private
        metadata = {
            "dataset": data.dataset_name,
            "people": _list_recorded_people(data, self.training_crops),
            "data": f"{zlib.crc32(data.crops.gaze.round(3).tobytes()):08x}",
        }
        super().__init__(initial_checkpoint, settings, metadata)
        self._device = device
        self._initial_network = copy.deepcopy(initial_checkpoint.network).to(device).eval()
        with open_source(str(DEMO_CLIP_PATH)) as source:
            portrait = PortraitPreprocessor()(next(iter(source)).image, "demo")
        self._portrait_sampler = PortraitSampler(portrait, device)
        self._pair_sampler = AugmentedPairSampler(self.training_crops, device)

    def iterate_batches(self, steps: range, part: int) -> Iterator[FineTuningBatch]:
        rendered_count = 2 * int(_RENDERED_FRACTION * self.settings.part_size / 2)
        real_count = self.settings.part_size - rendered_count
        for step in steps:
            seed = [self.settings.seed, step, part]
            rng = BatchRng(np.random.default_rng(seed), self.settings.part_size, self._device)
            real = self._pair_sampler.sample_pairs(real_count, [1, *seed])
            is_degraded = rng.rng.random((real_count, 1, 1, 1)) < _DEGRADATION_PROBABILITY
            images = real.image.where(upload_array(is_degraded, self._device), real.clean)
            chunks = [real._replace(image=images)]
            if rendered_count:
                chunks.append(render_pool(self._portrait_sampler, WIDE_CROP, rendered_count, seed))
            samples = GazeSampleBatch(*concatenate_columns(chunks))
            samples = jitter_crops(samples, self.initial_checkpoint.crop, rng)
            yield FineTuningBatch(samples, real_count)

    def compute_loss(self, batch: FineTuningBatch, progress: float) -> Tensor:
        samples, real_count = batch
        # Evaluation mode keeps so few images from overwriting the batch statistics.
        network = self.initial_checkpoint.network.eval()
        gaze, outputs = network(samples.image, samples.head)
        with torch.no_grad():
            initial_gaze, initial_outputs = self._initial_network(samples.image, samples.head)
        auxiliary_drift = _compute_auxiliary_drift(outputs, initial_outputs)
        drifts_deg = compute_angular_error_deg(gaze, initial_gaze) * is_gaze_visible(samples)
        gaze_drift = drifts_deg[real_count:].sum() / len(gaze)
        error_deg = compute_angular_error_deg(gaze[:real_count], samples.gaze[:real_count]).mean()
        return (
            error_deg + _GAZE_DRIFT_WEIGHT * gaze_drift + _AUXILIARY_DRIFT_WEIGHT * auxiliary_drift
        )

    def compute_validation_error(self) -> float:
        return self._compute_mean_error_deg(self.initial_checkpoint.network)

    def compute_initial_error(self) -> float:
        """Return the validation error, in degrees, of the weights before fine-tuning."""
        return self._compute_mean_error_deg(self._initial_network)

    def get_examples(self, count: int) -> tuple[Tensor, Tensor]:
        indices = np.arange(min(count, len(self.training_crops)))
        images, _, gaze = self._upload_crops(self.training_crops[indices])
        return images, gaze

    @torch.no_grad()
    def _compute_mean_error_deg(self, network: nn.Module) -> float:
        network.eval()
        count = len(self.validation_crops)
        errors_deg = []
        for indices in np.array_split(np.arange(count), count // _VALIDATION_BATCH_SIZE + 1):
            images, head_rad, target = self._upload_crops(self.validation_crops[indices])
            gaze, _ = network(images, head_rad)
            errors_deg.append(compute_angular_error_deg(gaze, target))
        return float(torch.cat(errors_deg).mean())

    def _upload_crops(self, crops: EyeCropDataset) -> tuple[Tensor, Tensor, Tensor]:
        """Return the images without their margins, the head angles and the gaze of `crops`."""
        return (
            crop_margins(upload_array(crops.image, self._device)),
            upload_array(crops.head.astype(np.float32), self._device),
            upload_array(crops.gaze.astype(np.float32), self._device),
        )


def _list_recorded_people(data: FineTuningData, training_crops: EyeCropDataset) -> list[str]:
    """Return the names to store in the model, by which `evaluate` excludes its training data."""
    if data.is_private:
        return []
    if data.only_person:
        return [data.only_person]
    return sorted(set(training_crops.name.tolist()))


def _compute_auxiliary_drift(outputs: AuxiliaryOutputs, initial: AuxiliaryOutputs) -> Tensor:
    """Return the sum of the mean absolute changes of the auxiliary outputs since `initial`."""
    point_drift = (outputs.eye_points_mm - initial.eye_points_mm).abs().mean()
    gap_drift = (outputs.lid_gap_mm - initial.lid_gap_mm).abs().mean()
    occlusion_drift = (outputs.covered_logit - initial.covered_logit).abs().mean()
    uncertainty_drift = (outputs.error_deg.log() - initial.error_deg.log()).abs().mean()
    return point_drift + gap_drift + occlusion_drift + uncertainty_drift
