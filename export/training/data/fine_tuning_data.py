"""Loads labelled eye crops from a label table, a profile or a public dataset, and splits them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from tqdm import tqdm

from gazecaps.app.calibration.store import ProfileStore
from gazecaps.app.errors import DataError
from gazecaps.app.geometry import Image, angles_to_direction
from gazecaps.app.geometry.camera import Lens
from gazecaps.app.geometry.sampling import select_evenly_spaced_indices
from gazecaps.app.pipeline import Pipeline
from gazecaps.app.storage.tables import TableRow
from gazecaps.export.datasets.layouts import open_dataset
from gazecaps.export.datasets.protocols import select_training_set
from gazecaps.export.evaluation.labels import GazeLabel, load_frame, read_labels
from gazecaps.export.training.data.eye_crops import (
    WIDE_CROP,
    EyeCropDataset,
    crop_faces,
    stack_crops,
)

_MAX_IMAGE_COUNT = 40_000
_MIN_IMAGE_COUNT = 20
_HOLD_OUT_INTERVAL = 4
_TIME_BLOCK_COUNT = 8

type _LabelledImage = tuple[str, Image, GazeLabel]


@dataclass(frozen=True, slots=True, eq=False)
class FineTuningData:
    """Labelled crops, and the provenance that is recorded in the trained model."""

    crops: EyeCropDataset
    """Each row is named after its group: its person or, if there is only one, its recording."""
    dataset_name: str
    only_person: str | None = None
    is_private: bool = False
    """If true, the run's files must contain no image and no name from this data."""


def load_profile_data(profile_name: str) -> FineTuningData:
    """Load the calibration samples of the profile `profile_name`."""
    store = ProfileStore()
    profile = store.load_profile(profile_name)
    samples = store.load_samples(profile)
    margin_px = (WIDE_CROP.height_px - samples.image.shape[1]) // 2
    padding = ((0, 0), (margin_px, margin_px), (margin_px, margin_px), (0, 0))
    padded_eyes = [np.pad(eye, padding, "edge") for eye in np.split(samples.image, 2, axis=2)]
    crops = EyeCropDataset(
        name=np.full(len(samples), ""),
        image=np.concatenate(padded_eyes, axis=2),
        head=samples.head_rad,
        gaze=samples.compute_target_angles_rad(profile.screen),
    )
    return FineTuningData(_group_by_time_block(crops), "profile", is_private=True)


def load_table_data(table_path: Path, lens: Lens | None) -> FineTuningData:
    """Crop evenly spaced frames of the label table at `table_path`."""
    labels = read_labels(table_path)
    has_one_person = len({label.person for label in labels}) == 1

    def read_images() -> Iterator[_LabelledImage]:
        for index in select_evenly_spaced_indices(len(labels), _MAX_IMAGE_COUNT):
            label = labels[index]
            group = label.run if has_one_person else label.person
            yield group, load_frame(label.row, [table_path.parent]), label

    only_person = labels[0].person if has_one_person else None
    return FineTuningData(_crop_images(read_images(), lens), table_path.name, only_person)


def load_dataset_data(directory: Path) -> FineTuningData:
    """Crop evenly spaced images of the training set of the public dataset in `directory`.

    Its normalised face crops are frames of a virtual camera, so the tracker runs on them as usual.
    """
    dataset = select_training_set(open_dataset(directory))
    fov_deg = math.degrees(2 * math.atan(dataset.crop.width_px / 2 / dataset.crop.focal_px))

    def read_images() -> Iterator[_LabelledImage]:
        for index in select_evenly_spaced_indices(len(dataset), _MAX_IMAGE_COUNT):
            person = dataset.locate_row(index)[0].person
            direction = angles_to_direction(*dataset.gaze[index])
            label = GazeLabel(TableRow("", {}), person, "", fov_deg, direction)
            yield person, dataset.load_image(index), label

    only_person = dataset.people[0] if len(dataset.people) == 1 else None
    return FineTuningData(_crop_images(read_images(), None), dataset.name, only_person)


def split_by_group(crops: EyeCropDataset) -> tuple[EyeCropDataset, EyeCropDataset]:
    """Return the training set and the validation set, which is every fourth group from the last."""
    if len(crops) < _MIN_IMAGE_COUNT:
        raise DataError(
            f"Fine-tuning requires at least {_MIN_IMAGE_COUNT} labelled frames with open eyes, "
            f"got {len(crops)}. A few hundred are recommended."
        )
    groups = list(dict.fromkeys(crops.name.tolist()))
    is_validation = np.isin(crops.name, groups[::-_HOLD_OUT_INTERVAL])
    return crops[~is_validation], crops[is_validation]


def _crop_images(images: Iterator[_LabelledImage], lens: Lens | None) -> EyeCropDataset:
    progress = tqdm(images, "Cropping", disable=None, delay=1)
    crops = stack_crops(crop_faces(Pipeline(lens=lens), progress))
    has_one_group = len(set(crops.name.tolist())) == 1
    return _group_by_time_block(crops) if has_one_group else crops


def _group_by_time_block(crops: EyeCropDataset) -> EyeCropDataset:
    """Divide the rows of a single recording into consecutive groups of equal size."""
    block_numbers = np.arange(len(crops)) * _TIME_BLOCK_COUNT // len(crops) + 1
    return replace(crops, name=np.char.add("part ", block_numbers.astype(str)))
