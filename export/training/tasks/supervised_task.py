"""The paper's recipe: mean squared error on a labelled dataset."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from gazecaps.app.geometry.sampling import select_evenly_spaced_indices
from gazecaps.export.checkpoint import Checkpoint, predict_in_batches
from gazecaps.export.datasets.dataset import GazeDataset
from gazecaps.export.datasets.scoring import compute_errors_deg
from gazecaps.export.synthesis.transfer import upload_array
from gazecaps.export.training.data.epochs import iterate_batch_indices
from gazecaps.export.training.settings import TrainingSettings
from gazecaps.export.training.tasks.base import TrainingTask

_VALIDATION_IMAGE_COUNT = 2048


class SupervisedTask(TrainingTask[tuple[Tensor, Tensor]]):
    """Trains on batches of face images and their pitch and yaw from `training_set`."""

    def __init__(
        self,
        initial_checkpoint: Checkpoint,
        settings: TrainingSettings,
        training_set: GazeDataset,
        validation_set: GazeDataset | None,
        device: torch.device,
    ) -> None:
        metadata = {
            "dataset": training_set.name,
            "data": training_set.fingerprint,
            "people": training_set.people,
        }
        super().__init__(initial_checkpoint, settings, metadata)
        self._training_set = training_set
        self._validation_set = validation_set
        self._device = device

    def iterate_batches(self, steps: range, part: int) -> Iterator[tuple[Tensor, Tensor]]:
        indices = iterate_batch_indices(len(self._training_set), self.settings, steps, part)
        for images, gaze in self._training_set.load_batches(indices):
            yield upload_array(images, self._device), upload_array(gaze, self._device)

    def compute_loss(self, batch: tuple[Tensor, Tensor], progress: float) -> Tensor:
        images, gaze = batch
        return functional.mse_loss(self.initial_checkpoint.network(images), gaze)

    def compute_validation_error(self) -> float | None:
        if not self._validation_set:
            return None
        indices = select_evenly_spaced_indices(len(self._validation_set), _VALIDATION_IMAGE_COUNT)
        predict_gaze = partial(predict_in_batches, self.initial_checkpoint.network)
        return float(compute_errors_deg(self._validation_set, predict_gaze, indices).mean())

    def get_examples(self, count: int) -> tuple[Tensor, Tensor]:
        images, gaze = self._training_set.load_evenly_spaced(count)
        return torch.from_numpy(images), torch.from_numpy(gaze)
