"""Distils the shipped `fast` into `paper` on rendered faces.

ResNet-18 needs 60 times the computation of `fast`, so two measures shorten the run. The student
regresses the teacher's 256 features as well as the gaze, and its initial input is the eye region.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from gazecaps.app.gaze.normalise import EYES_CROP, CropSpec
from gazecaps.export.checkpoint import Checkpoint, find_checkpoint
from gazecaps.export.synthesis.framing import build_half_grid
from gazecaps.export.synthesis.portraits import PortraitDataset
from gazecaps.export.synthesis.renderer import GazeSampleBatch
from gazecaps.export.synthesis.transfer import get_constant, upload_array
from gazecaps.export.training.data.pools import select_rows
from gazecaps.export.training.losses import is_gaze_visible
from gazecaps.export.training.settings import TrainingSettings
from gazecaps.export.training.tasks.rendered_task import RenderedTask
from gazecaps.models.fast import FastGazeCaps
from gazecaps.models.paper import PaperGazeCaps

_EYES_ONLY_UNTIL = 0.8
# The progress until which the network sees each region. They align with its 32-pixel stride.
_REGION_SCHEDULE = (
    (_EYES_ONLY_UNTIL, np.s_[..., 32:96, 32:192]),
    (0.88, np.s_[..., 0:128, 0:224]),
    (1.0, np.s_[...]),
)
_EARLY_LAYER_COUNT = 6  # Up to `layer2`. They are frozen once the region grows.
_TEACHER_GAZE_WEIGHT = 0.5
_GAZE_LOSS_WEIGHT = 60.0
_TEACHER_BATCH_SIZE = 64


class DistillationBatch(NamedTuple):
    """Face crops with their target gaze and the teacher's features."""

    image: Tensor
    gaze: Tensor
    features: Tensor

    def flip_horizontally(self) -> "DistillationBatch":
        """Return the mirrored batch. Mirroring swaps the halves of the teacher's features."""
        return DistillationBatch(
            image=self.image.flip(2),
            gaze=self.gaze * get_constant((1, -1), self.gaze.device),
            features=self.features.roll(self.features.shape[1] // 2, 1),
        )


class DistillationTask(RenderedTask[DistillationBatch]):
    """Trains `paper` on rendered faces that the shipped `fast` labels."""

    validation_sample_count = 256
    renders_pairs = False

    def __init__(
        self,
        initial_checkpoint: Checkpoint,
        settings: TrainingSettings,
        portraits: PortraitDataset,
        passes: int,
        device: torch.device,
    ) -> None:
        super().__init__(initial_checkpoint, settings, portraits, passes, device)
        teacher = Checkpoint.load(find_checkpoint("fast")).network
        assert isinstance(initial_checkpoint.network, PaperGazeCaps)
        assert isinstance(teacher, FastGazeCaps)
        self._network = initial_checkpoint.network
        self._teacher = teacher.to(device)
        if "samples_seen" not in initial_checkpoint.training:
            self._initialise_from_teacher()

    def iterate_batches(self, steps: range, part: int) -> Iterator[DistillationBatch]:
        crop = self.initial_checkpoint.crop
        samples = self._render_round_pool(steps, part, self.settings.part_size, crop)
        teacher_gaze, features = compute_teacher_targets(self._teacher, samples, crop)
        target_gaze = samples.gaze.lerp(teacher_gaze, _TEACHER_GAZE_WEIGHT)
        pool = DistillationBatch(samples.image, target_gaze, features)

        usable_rows = np.flatnonzero(is_gaze_visible(samples).cpu())
        if not len(usable_rows):
            usable_rows = np.arange(len(target_gaze))
        rng = self._create_shuffle_rng(steps, part)
        shuffled_rows = np.concatenate([rng.permutation(usable_rows) for _ in range(self._passes)])
        rows_by_step = np.resize(shuffled_rows, (len(steps), self.settings.part_size))
        for step_offset, indices in enumerate(upload_array(rows_by_step, self._device)):
            batch = DistillationBatch(*select_rows(pool, indices))
            pass_index = step_offset * self._passes // len(steps)
            yield batch.flip_horizontally() if pass_index % 2 else batch

    def compute_loss(self, batch: DistillationBatch, progress: float) -> Tensor:
        features = self._extract_features(batch.image, progress)
        with torch.autocast(self._device.type, enabled=False):
            gaze_loss = functional.mse_loss(self._network.head(features), batch.gaze)
            feature_loss = functional.mse_loss(features, batch.features)
            feature_variance = batch.features.var(0).mean() + 1e-3
            return _GAZE_LOSS_WEIGHT * gaze_loss + feature_loss / feature_variance

    def _predict_gaze(self, images: Tensor, head_rad: Tensor) -> Tensor:
        return self._network(images)

    def _initialise_from_teacher(self) -> None:
        """Scale the student's features to match the teacher's, and copy a compatible head."""
        teacher_norm = self._teacher.fuse[1]
        affine = {name: tensor.repeat(2) for name, tensor in teacher_norm.named_parameters()}
        self._network.project[1].load_state_dict(affine, strict=False)
        if self.initial_checkpoint.head == "capsules":
            self._network.head.load_state_dict(self._teacher.head.state_dict())

    def _extract_features(self, images: Tensor, progress: float) -> Tensor:
        """Run the backbone on the region of `images` that is scheduled for `progress`."""
        region = next(region for until, region in _REGION_SCHEDULE if progress < until)
        inputs = self._network.preprocess_image(images)[region]
        inputs = inputs.contiguous(memory_format=torch.channels_last)
        layers = list(self._network.resnet)
        early_layers = nn.Sequential(*layers[:_EARLY_LAYER_COUNT])
        late_layers = nn.Sequential(*layers[_EARLY_LAYER_COUNT:])
        trains_early_layers = progress < _EYES_ONLY_UNTIL
        early_layers.train(trains_early_layers)
        with torch.set_grad_enabled(trains_early_layers):
            maps = early_layers(inputs)
        return self._network.pool_features(late_layers(maps))


@torch.no_grad()
def compute_teacher_targets(
    teacher: FastGazeCaps, faces: GazeSampleBatch, crop: CropSpec
) -> tuple[Tensor, Tensor]:
    """Return the gaze, in the frame of the face `crop`, and the features of `teacher`."""
    device = faces.gaze.device
    half_size_mm = get_constant((crop.width_px, crop.height_px), device) / 2 / crop.px_per_mm
    half_centres_mm = half_size_mm * get_constant(((-0.5, 0), (0.5, 0)), device)
    eye_centres_mm = faces.eye_points_mm[:, :, :2].mean(2) + half_centres_mm
    # The teacher's virtual camera is aimed at the eyes, and the face crop's at a point below them.
    offsets_rad = eye_centres_mm.mean(1).flip(1) / crop.distance_mm
    grid_px = build_half_grid(EYES_CROP.width_px, EYES_CROP.height_px, device)
    patch_mm = torch.stack(torch.broadcast_tensors(*grid_px), -1) / EYES_CROP.px_per_mm

    gaze_batches = []
    feature_batches = []
    for first_row in range(0, len(faces.image), _TEACHER_BATCH_SIZE):
        rows = slice(first_row, first_row + _TEACHER_BATCH_SIZE)
        grid_mm = (eye_centres_mm[rows, None, :, None] + patch_mm[:, None]).flatten(2, 3)
        images = faces.image[rows].permute(0, 3, 1, 2).float()
        eyes = functional.grid_sample(
            images, grid_mm / half_size_mm, padding_mode="border", align_corners=False
        )
        head_rad = faces.head[rows] - offsets_rad[rows]
        features, _ = teacher.extract_features(eyes.permute(0, 2, 3, 1), head_rad)
        feature_batches.append(features)
        gaze_batches.append(teacher.head(features))
    return torch.cat(gaze_batches) + offsets_rad, torch.cat(feature_batches)
