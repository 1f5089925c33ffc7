"""Measures face classification accuracy, and its robustness to rotation, inversion and blur."""

import math
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from torch import nn

from gazecaps.app.errors import DataError, ModelError
from gazecaps.app.geometry import Floats, Image
from gazecaps.export.checkpoint import Checkpoint, predict_in_batches
from gazecaps.export.faces.dataset import (
    FaceDataset,
    compute_fingerprint,
    label_by_directory,
    load_face_dataset,
    split_train_test,
)

ROTATIONS_DEG = (0, 5, 10, 15, 20, 30, 45, 60, 90, 135, 180)
BLURS_PERCENT = (0, 1, 2, 3, 4, 5, 6, 8, 10)
"""The Gaussian's standard deviation, in percent of the image's width."""


def evaluate_run(directory: Path, run_path: Path, use_all_images: bool) -> dict[str, Any]:
    """Evaluate the run directory or checkpoint `run_path` on its test split of `directory`.

    With `use_all_images`, evaluate on every image of the checkpoint's classes.
    """
    checkpoint = Checkpoint.load(run_path / "model.safetensors" if run_path.is_dir() else run_path)
    if not checkpoint.people:
        raise ModelError(
            f"{run_path} is not a face classifier. Pass a run of `aligned` or `capsnet`."
        )
    if use_all_images:
        files = label_by_directory(directory, min_image_count=1)
        files = {path: person for path, person in files.items() if person in checkpoint.people}
    else:
        files = label_by_directory(directory, checkpoint.training["min_images"])
        if compute_fingerprint(files) != checkpoint.training["data"]:
            raise DataError(
                f"The images in {directory} differ from those that {run_path} was given, so its "
                "test split is unknown. If none of them was used for training, add --all."
            )
        _, files = split_train_test(files, checkpoint.training["seed"])
    if not files:
        raise DataError(f"{directory} has no subdirectory for any person class of {run_path}.")
    dataset = load_face_dataset(files, checkpoint.crop, checkpoint.people)
    return _evaluate_network(checkpoint.network, dataset)


def compute_accuracy(scores: Floats, dataset: FaceDataset, top_k: int = 1) -> float:
    """Return the top-k accuracy in [0, 1]. A file in which no face was found counts as an error."""
    top_classes = np.argsort(-scores, axis=1)[:, :top_k]
    correct_count = (top_classes == dataset.person_indices[:, None]).sum()
    return float(correct_count / (len(dataset) + dataset.no_face_count))


def _evaluate_network(network: nn.Module, dataset: FaceDataset) -> dict[str, Any]:
    """Return the report that `--json` prints. Rotation and blur are applied after alignment."""

    def measure_accuracy(images: Image) -> float:
        return compute_accuracy(predict_in_batches(network, images), dataset)

    scores = predict_in_batches(network, dataset.images)
    accuracy_by_rotation = {
        angle_deg: measure_accuracy(_rotate_images(dataset.images, angle_deg))
        for angle_deg in ROTATIONS_DEG
    }
    accuracy_by_blur = {
        sigma_percent: measure_accuracy(_blur_images(dataset.images, sigma_percent))
        for sigma_percent in BLURS_PERCENT
    }
    return {
        "people": len(dataset.people),
        "pictures": len(dataset) + dataset.no_face_count,
        "faceless": dataset.no_face_count,
        "accuracy": compute_accuracy(scores, dataset),
        "top_five": compute_accuracy(scores, dataset, top_k=5),
        "inverted": accuracy_by_rotation[180],
        "by_rotation_deg": accuracy_by_rotation,
        "by_blur_percent": accuracy_by_blur,
    }


def _rotate_images(images: Image, angle_deg: float) -> Image:
    """Rotate `images` about their centre, alternately anticlockwise and clockwise."""
    height, width = images.shape[1:3]
    centre = ((width - 1) / 2, (height - 1) / 2)
    matrices = [cv2.getRotationMatrix2D(centre, sign * angle_deg, 1) for sign in (1, -1)]
    rotated_images = [
        cv2.warpAffine(image, matrices[index % 2], (width, height), borderMode=cv2.BORDER_REPLICATE)
        for index, image in enumerate(images)
    ]
    return np.array(rotated_images)


def _blur_images(images: Image, sigma_percent: float) -> Image:
    sigma_px = sigma_percent / 100 * images.shape[2]
    kernel_size = 2 * math.ceil(3 * sigma_px) + 1
    return np.array([cv2.GaussianBlur(x, (kernel_size, kernel_size), sigma_px) for x in images])
