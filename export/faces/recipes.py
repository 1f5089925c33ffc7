"""Builds the training task of each face network, with its default settings."""

from dataclasses import dataclass, replace
from pathlib import Path

from gazecaps.app.errors import DataError
from gazecaps.app.gaze.normalise import CropSpec
from gazecaps.app.tracking.frontal import FRONTAL_CROP
from gazecaps.export.faces.dataset import (
    CENTRE_CROP,
    compute_fingerprint,
    label_by_directory,
    label_by_file_name,
    load_face_dataset,
    split_train_test,
)
from gazecaps.export.faces.tasks import FaceClassificationTask, FaceEmbeddingTask
from gazecaps.export.training.data.portraits import is_held_out
from gazecaps.export.training.distributed import DistributedContext
from gazecaps.export.training.initialisation import create_initial_checkpoint
from gazecaps.export.training.recipes import TrainingOverrides
from gazecaps.export.training.settings import TrainingSettings


@dataclass(frozen=True, slots=True)
class _ClassifierRecipe:
    settings: TrainingSettings
    epoch_count: int
    crop: CropSpec
    augmentation: str
    initial_weights: str


_CLASSIFIER_RECIPES = {
    "capsnet": _ClassifierRecipe(
        settings=TrainingSettings(0, 128, 1e-3, "adam"),
        epoch_count=124,
        crop=CENTRE_CROP,
        augmentation="shift",
        initial_weights="random",
    ),
    "aligned": _ClassifierRecipe(
        settings=TrainingSettings(0, 64, 2e-3),
        epoch_count=60,
        crop=FRONTAL_CROP,
        augmentation="retake",
        initial_weights="identity",
    ),
}
# More samples improve accuracy on photographs, but reduce it on webcam users who change posture.
_EMBEDDING_SETTINGS = TrainingSettings(80_000, 256, 3e-3, round_samples=8192)


def create_classification_task(
    directory: Path,
    min_image_count: int,
    architecture: str,
    head: str,
    augmentation: str | None,
    validate: bool,
    overrides: TrainingOverrides,
    dist: DistributedContext,
) -> FaceClassificationTask:
    """Create the task that classifies the people in `directory`, one per subdirectory.

    The test images are never read. `validate` also holds out a fifth of the training images.
    """
    recipe = _CLASSIFIER_RECIPES[architecture]
    files = label_by_directory(directory, min_image_count)
    people = tuple(dict.fromkeys(files.values()))
    train_files, _ = split_train_test(files, overrides.seed)
    validation_files = None
    if validate:
        train_files, validation_files = split_train_test(train_files, overrides.seed)

    sample_count = (overrides.epochs or recipe.epoch_count) * len(train_files)
    settings = overrides.resolve_settings(replace(recipe.settings, samples=sample_count), dist)
    initial_weights = overrides.start or recipe.initial_weights
    checkpoint = create_initial_checkpoint(
        architecture, head, recipe.crop, initial_weights, overrides.seed, people
    )
    metadata = {
        "data": compute_fingerprint(files),
        "min_images": min_image_count,
        "augment": augmentation or recipe.augmentation,
        "validate": validate,
    }
    dist.log_message(f"{len(people)} people, {len(files)} images. Training on {len(train_files)}.")
    validation_set = None
    if validation_files:
        validation_set = load_face_dataset(validation_files, recipe.crop, people)
    train_set = load_face_dataset(train_files, recipe.crop, people)
    return FaceClassificationTask(
        checkpoint, settings, metadata, train_set, validation_set, dist.device
    )


def create_embedding_task(
    directory: Path, overrides: TrainingOverrides, dist: DistributedContext
) -> FaceEmbeddingTask:
    """Create the task that learns face embeddings from the portraits in `directory`.

    It holds out the same portraits as the gaze networks do.
    """
    if overrides.epochs:
        raise DataError(
            "--epochs does not apply to `identity`, whose augmented samples never repeat. "
            "Use --samples."
        )
    files = label_by_file_name(directory)
    validation_files = {path: person for path, person in files.items() if is_held_out(path.name)}
    train_files = {path: person for path, person in files.items() if path not in validation_files}
    person_count = len(set(train_files.values()))
    if person_count < 2:
        raise DataError(
            f"{directory} needs training portraits of at least 2 people, but has {person_count}."
        )
    settings = overrides.resolve_settings(_EMBEDDING_SETTINGS, dist)
    checkpoint = create_initial_checkpoint(
        "identity", "dynamic", FRONTAL_CROP, overrides.start or "random", overrides.seed
    )
    validation_set = load_face_dataset(validation_files, FRONTAL_CROP) if validation_files else None
    train_set = load_face_dataset(train_files, FRONTAL_CROP)
    metadata = {"data": compute_fingerprint(files), "portraits": len(train_set)}
    return FaceEmbeddingTask(checkpoint, settings, metadata, train_set, validation_set, dist.device)
