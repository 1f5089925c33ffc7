"""Measures a model's angular error on the face crops that a dataset provides."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gazecaps.app.errors import DataError, ModelError
from gazecaps.app.gaze.model import GazeModel
from gazecaps.app.geometry import Floats, Image, compute_angular_errors_deg
from gazecaps.export.datasets.dataset import GazeDataset, RowIndices
from gazecaps.export.datasets.protocols import select_test_set
from gazecaps.export.evaluation.leakage import find_training_people

GazePredictor = Callable[[Image], Floats]
"""Maps a batch of N crops to N x 2 pitch and yaw, in radians."""
_BATCH_SIZE = 32


def compute_errors_deg(
    dataset: GazeDataset, predict_gaze: GazePredictor, rows: RowIndices | None = None
) -> Floats:
    """Return the angular error of each of `rows`, or of every row if `rows` is None."""
    if rows is None:
        rows = np.arange(len(dataset))
    batches = dataset.load_batches(np.split(rows, range(_BATCH_SIZE, len(rows), _BATCH_SIZE)))
    predictions = np.concatenate([predict_gaze(images) for images, _ in batches])
    return compute_angular_errors_deg(predictions, dataset.gaze[rows])


def score_dataset(dataset: GazeDataset, predict_gaze: GazePredictor) -> dict[str, Any]:
    """Return the image count and mean error over all images, and under "people" for each person."""
    errors_deg = compute_errors_deg(dataset, predict_gaze)
    person_by_row = np.concatenate([[part.person] * len(part.gaze) for part in dataset.parts])
    person_scores = {
        person: _summarise_errors(errors_deg[person_by_row == person]) for person in dataset.people
    }
    return _summarise_errors(errors_deg) | {"people": person_scores}


def score_model(dataset: GazeDataset, model: GazeModel) -> dict[str, Any]:
    """Score a whole-face `model` on the test set, without the people that it was trained on."""
    if model.crop.is_eye_crop:
        raise ModelError(
            f"This copy of {dataset.name} has only face crops, but the model requires eye crops. "
            "--model must be a `paper` model, such as: --model paper"
        )
    training_people = find_training_people(model.info.training, dataset.name, dataset.people)
    for candidate in (select_test_set(dataset), dataset):
        if test_set := candidate.filter_parts(lambda part: part.person not in training_people):
            return score_dataset(test_set, lambda images: model.network(image=images)["gaze"])
    raise DataError(
        f"The model was trained on everyone in this copy of {dataset.name} "
        f"({len(dataset.people)} people), so the test set is empty. Pass another --model."
    )


def _summarise_errors(errors_deg: Floats) -> dict[str, Any]:
    return {"pictures": len(errors_deg), "error_deg": float(errors_deg.mean())}
