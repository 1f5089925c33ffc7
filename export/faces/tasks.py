"""Training tasks for face networks: classification of known people, and face embedding."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from gazecaps.export.checkpoint import Checkpoint, predict_in_batches
from gazecaps.export.faces.augmentation import AUGMENTATIONS, augment_capture, blend_faces
from gazecaps.export.faces.dataset import FaceDataset
from gazecaps.export.faces.metrics import compute_accuracy
from gazecaps.export.synthesis.fields import RandomStreams
from gazecaps.export.training.data.epochs import iterate_batch_indices
from gazecaps.export.training.settings import TrainingSettings
from gazecaps.export.training.tasks.base import TrainingTask
from gazecaps.models.capsnet import compute_margin_loss

LabelledImages = tuple[Tensor, Tensor]
"""A batch of images, and the person index of each."""

_BLEND_PROBABILITY = 0.5
_CONTRASTIVE_TEMPERATURE = 0.1


class _FaceTask(TrainingTask[LabelledImages]):
    """Base class of face tasks, which stores the training images on the device."""

    error_unit = "percent"

    def __init__(
        self,
        initial_checkpoint: Checkpoint,
        settings: TrainingSettings,
        metadata: Mapping[str, Any],
        train_set: FaceDataset,
        validation_set: FaceDataset | None,
        device: torch.device,
    ) -> None:
        super().__init__(initial_checkpoint, settings, metadata)
        self._network = initial_checkpoint.network
        self._images = torch.from_numpy(train_set.images).to(device)
        self._person_indices = torch.from_numpy(train_set.person_indices).to(device)
        self._validation_set = validation_set
        self._device = device

    def get_examples(self, count: int) -> tuple[Tensor, None]:
        images, _ = next(self.iterate_batches(range(1), 0))
        return images[:count], None

    def _create_random_streams(
        self, step: int, part: int, count: int, *reseeded_streams: str
    ) -> RandomStreams:
        seed = [self.settings.seed, step, part]
        return RandomStreams.from_seed(seed, count, self._device, *reseeded_streams)


class FaceClassificationTask(_FaceTask):
    """Classifies a fixed set of people, with the margin loss or, for a CNN, cross-entropy."""

    def iterate_batches(self, steps: range, part: int) -> Iterator[LabelledImages]:
        augment = AUGMENTATIONS[self.metadata["augment"]]
        batches = iterate_batch_indices(len(self._images), self.settings, steps, part)
        for step, rows in zip(steps, batches, strict=True):
            streams = self._create_random_streams(step, part, len(rows))
            yield augment(self._images[rows], streams), self._person_indices[rows]

    def compute_loss(self, batch: LabelledImages, progress: float) -> Tensor:
        images, person_indices = batch
        scores = self._network(images)
        if self.initial_checkpoint.head == "cnn":
            return functional.cross_entropy(scores, person_indices, label_smoothing=0.1)
        return compute_margin_loss(scores, person_indices)

    def compute_validation_error(self) -> float | None:
        """Return the percentage of validation images that are misclassified."""
        if self._validation_set is None:
            return None
        scores = predict_in_batches(self._network, self._validation_set.images)
        return 100 * (1 - compute_accuracy(scores, self._validation_set))


class FaceEmbeddingTask(_FaceTask):
    """Learns embeddings with a contrastive loss. Positive pairs are two augmentations of a face."""

    def iterate_batches(self, steps: range, part: int) -> Iterator[LabelledImages]:
        """Yield batches whose first and second halves are augmentations of the same faces."""
        pair_count = self.settings.part_size // 2
        for step in steps:
            first_streams = self._create_random_streams(step, part, pair_count)
            second_streams = self._create_random_streams(
                step, part, pair_count, *RandomStreams._fields
            )
            faces, person_indices = self._sample_faces(pair_count, first_streams)
            first_views = augment_capture(faces, first_streams, strong=True)
            second_views = augment_capture(faces, second_streams, strong=True)
            yield torch.cat([first_views, second_views]), person_indices.repeat(2)

    def compute_loss(self, batch: LabelledImages, progress: float) -> Tensor:
        images, person_indices = batch
        embeddings = self._network(images)
        with torch.autocast(self._device.type, enabled=False):
            positive_rows = torch.arange(len(images), device=self._device).roll(len(images) // 2)
            # Other images of the same person are neither positives nor negatives.
            is_same_person = person_indices[:, None] == person_indices
            is_ignored = is_same_person.scatter(1, positive_rows[:, None], False)
            logits = embeddings @ embeddings.T / _CONTRASTIVE_TEMPERATURE
            return functional.cross_entropy(
                logits.masked_fill(is_ignored, -torch.inf), positive_rows
            )

    def compute_validation_error(self) -> float | None:
        """Return the percentage of augmented faces whose nearest neighbour is another person."""
        dataset = self._validation_set
        if dataset is None:
            return None
        images = torch.from_numpy(dataset.images).to(self._device)
        streams = RandomStreams.from_seed([0], len(dataset), self._device)
        queries = augment_capture(images, streams, strong=True).cpu().numpy()
        query_embeddings = predict_in_batches(self._network, queries)
        reference_embeddings = predict_in_batches(self._network, dataset.images)
        nearest_rows = (query_embeddings @ reference_embeddings.T).argmax(1)
        return 100 * float(np.mean(dataset.person_indices[nearest_rows] != dataset.person_indices))

    def _sample_faces(self, count: int, streams: RandomStreams) -> LabelledImages:
        """Sample `count` faces. About half are blended into new people, with negative indices."""
        rng = streams.person.rng
        dataset_size = len(self._images)
        rows = rng.choice(dataset_size, count, replace=count > dataset_size).tolist()
        faces = self._images[rows]
        person_indices = self._person_indices[rows]
        blend_rows, batch_rng = streams.person.sample_subset(_BLEND_PROBABILITY)
        if len(blend_rows):
            other_faces = self._images[rng.choice(dataset_size, len(blend_rows)).tolist()]
            faces[blend_rows] = blend_faces(faces[blend_rows], other_faces, batch_rng)
            person_indices[blend_rows] = torch.from_numpy(-1 - blend_rows).to(self._device)
        return faces, person_indices
