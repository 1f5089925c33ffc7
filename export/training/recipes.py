"""Builds each training task from its default settings and the user's overrides."""

from dataclasses import dataclass, replace
from pathlib import Path

from gazecaps.app.errors import DataError
from gazecaps.app.gaze.normalise import EYES_CROP, FACE_CROP, CropSpec
from gazecaps.export.checkpoint import Checkpoint
from gazecaps.export.datasets.dataset import GazeDataset
from gazecaps.export.evaluation.leakage import get_qualified_table_name
from gazecaps.export.training.data.fine_tuning_data import FineTuningData, split_by_group
from gazecaps.export.training.data.portraits import load_portraits
from gazecaps.export.training.data.pseudo_label_data import PseudoLabelSources, load_eye_crops
from gazecaps.export.training.distributed import DistributedContext
from gazecaps.export.training.initialisation import create_initial_checkpoint
from gazecaps.export.training.settings import TrainingSettings
from gazecaps.export.training.tasks.consistency_task import ConsistencyTask
from gazecaps.export.training.tasks.distillation_task import DistillationTask
from gazecaps.export.training.tasks.fine_tuning_task import FineTuningTask
from gazecaps.export.training.tasks.pseudo_label_task import PseudoLabelTask
from gazecaps.export.training.tasks.rendered_task import FastRenderedTask
from gazecaps.export.training.tasks.supervised_task import SupervisedTask
from gazecaps.export.training.teacher import IntelGazeTeacher

_RENDERED_DEFAULTS = TrainingSettings(
    samples=3_400_000, batch=256, learning_rate=4e-3, round_samples=49_152
)
_CONSISTENCY_DEFAULTS = TrainingSettings(
    samples=1_200_000, batch=256, learning_rate=1.2e-3, round_samples=24_576
)
_PSEUDO_LABEL_DEFAULTS = TrainingSettings(
    samples=983_040, batch=128, learning_rate=2e-3, round_samples=98_304
)
_DISTILLATION_DEFAULTS = TrainingSettings(samples=140_000, batch=64, learning_rate=1.5e-3)
# These two take their sample count from the size of the data.
_FINE_TUNING_DEFAULTS = TrainingSettings(
    samples=0, batch=24, learning_rate=3e-4, optimiser="adam", round_samples=960
)
_SUPERVISED_DEFAULTS = TrainingSettings(samples=0, batch=128, learning_rate=5e-4, optimiser="adam")
_DEFAULT_EPOCH_COUNT = 20
_MIN_FINE_TUNING_SAMPLES = 2400
_MAX_FINE_TUNING_SAMPLES = 200_000


@dataclass(frozen=True, slots=True)
class TrainingOverrides:
    """The values of the training options. None keeps a recipe's default."""

    samples: int | None = None
    epochs: int | None = None
    batch: int | None = None
    learning_rate: float | None = None
    optimiser: str | None = None
    parts: int | None = None
    round_samples: int | None = None
    start: str | None = None
    precision: str = "auto"
    seed: int = 0

    def resolve_settings(
        self, defaults: TrainingSettings, dist: DistributedContext
    ) -> TrainingSettings:
        """Apply the overrides to `defaults`. Raise `DataError` if the batch cannot be divided."""
        settings = TrainingSettings(
            samples=self.samples or defaults.samples,
            batch=self.batch or defaults.batch,
            learning_rate=self.learning_rate or defaults.learning_rate,
            optimiser=self.optimiser or defaults.optimiser,
            precision=self.precision,
            seed=self.seed,
            parts=self.parts or dist.world_size,
            round_samples=self.round_samples or defaults.round_samples,
        )
        if settings.parts % dist.world_size:
            raise DataError(
                f"--parts must be a multiple of the process count, {dist.world_size}, "
                f"got {settings.parts}."
            )
        _check_part_size(settings, multiple=2)
        return settings

    def create_checkpoint(
        self, architecture: str, head: str, crop: CropSpec, default_start: str
    ) -> Checkpoint:
        """Create the initial weights from `--start`, or else from `default_start`."""
        start = self.start or default_start
        return create_initial_checkpoint(architecture, head, crop, start, self.seed)


def build_rendered_task(
    source: Path,
    output_directory: Path,
    architecture: str,
    head: str,
    passes: int,
    overrides: TrainingOverrides,
    dist: DistributedContext,
) -> FastRenderedTask | DistillationTask:
    """Build the task that trains `architecture` on renderings of the portraits in `source`."""
    _reject_epochs(overrides)
    if architecture == "fast":
        task_class: type[FastRenderedTask | DistillationTask] = FastRenderedTask
        settings = overrides.resolve_settings(_RENDERED_DEFAULTS, dist)
        checkpoint = overrides.create_checkpoint("fast", head, EYES_CROP, "random")
    else:
        task_class = DistillationTask
        settings = overrides.resolve_settings(_DISTILLATION_DEFAULTS, dist)
        checkpoint = overrides.create_checkpoint("paper", head, FACE_CROP, "imagenet")
    portraits = load_portraits(source, checkpoint.crop, output_directory, dist)
    return task_class(checkpoint, settings, portraits, passes, dist.device)


def build_consistency_task(
    source: Path,
    output_directory: Path,
    head: str,
    passes: int,
    overrides: TrainingOverrides,
    dist: DistributedContext,
) -> ConsistencyTask:
    """Build the task of `--steady` on the portraits in `source`."""
    _reject_epochs(overrides)
    if not overrides.start:
        raise DataError("--steady requires --start with a trained `fast` checkpoint.")
    settings = overrides.resolve_settings(_CONSISTENCY_DEFAULTS, dist)
    _check_part_size(settings, multiple=4)
    checkpoint = overrides.create_checkpoint("fast", head, EYES_CROP, overrides.start)
    portraits = load_portraits(source, checkpoint.crop, output_directory, dist)
    return ConsistencyTask(checkpoint, settings, portraits, passes, dist.device)


def build_pseudo_label_task(
    source: Path,
    output_directory: Path,
    head: str,
    passes: int,
    label_sources: PseudoLabelSources,
    overrides: TrainingOverrides,
    dist: DistributedContext,
) -> PseudoLabelTask:
    """Build the task of `--teacher` on the portraits in `source`."""
    _reject_epochs(overrides)
    settings = overrides.resolve_settings(_PSEUDO_LABEL_DEFAULTS, dist)
    _check_part_size(settings, multiple=16)
    teacher = IntelGazeTeacher(label_sources.teacher_directory, dist.device)
    checkpoint = overrides.create_checkpoint("fast", head, EYES_CROP, "fast")
    portraits = load_portraits(source, checkpoint.crop, output_directory, dist)
    crops = load_eye_crops(source, label_sources, output_directory, dist)
    task = PseudoLabelTask(checkpoint, settings, portraits, crops, teacher, passes, dist.device)
    if label_sources.label_table:
        task.metadata = {
            **task.metadata,
            "dataset": get_qualified_table_name(label_sources.label_table),
            "people": sorted(set(crops.name[crops.label_mask].tolist())),
        }
    return task


def build_fine_tuning_task(
    data: FineTuningData, head: str, overrides: TrainingOverrides, dist: DistributedContext
) -> FineTuningTask:
    """Build the task that fine-tunes `fast` on the labelled crops in `data`."""
    training_crops, _ = split_by_group(data.crops)
    if overrides.epochs:
        sample_count = overrides.epochs * len(training_crops)
    else:
        sample_count = max(_DEFAULT_EPOCH_COUNT * len(training_crops), _MIN_FINE_TUNING_SAMPLES)
        sample_count = min(sample_count, _MAX_FINE_TUNING_SAMPLES)
    defaults = replace(_FINE_TUNING_DEFAULTS, samples=sample_count)
    settings = overrides.resolve_settings(defaults, dist)
    checkpoint = overrides.create_checkpoint("fast", head, EYES_CROP, "fast")
    return FineTuningTask(checkpoint, settings, data, dist.device)


def build_supervised_task(
    training_set: GazeDataset,
    validation_set: GazeDataset | None,
    head: str,
    overrides: TrainingOverrides,
    dist: DistributedContext,
) -> SupervisedTask:
    """Build the task that trains `paper` on `training_set` with the published recipe."""
    sample_count = (overrides.epochs or _DEFAULT_EPOCH_COUNT) * len(training_set)
    settings = overrides.resolve_settings(replace(_SUPERVISED_DEFAULTS, samples=sample_count), dist)
    checkpoint = overrides.create_checkpoint("paper", head, training_set.crop, "imagenet")
    return SupervisedTask(checkpoint, settings, training_set, validation_set, dist.device)


def _reject_epochs(overrides: TrainingOverrides) -> None:
    if overrides.epochs:
        raise DataError("--epochs does not apply to rendered samples. Use --samples instead.")


def _check_part_size(settings: TrainingSettings, multiple: int) -> None:
    """Raise `DataError` unless each micro-batch has a multiple of `multiple` samples."""
    if settings.batch % (multiple * settings.parts):
        raise DataError(
            f"--batch must be a multiple of {multiple * settings.parts} "
            f"({multiple} for each part), got {settings.batch}."
        )
