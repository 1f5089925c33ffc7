"""ETH-XGaze (Zhang et al. 2020): the training set only, because the test labels are withheld."""

import json
from dataclasses import replace
from pathlib import Path

from gazecaps.app.errors import DataError
from gazecaps.app.gaze.normalise import FACE_CROP
from gazecaps.app.geometry import Image
from gazecaps.export.datasets.dataset import GazeDataset, PersonSamples
from gazecaps.export.datasets.label_files import read_hdf5, translate_read_errors

NAME = "ETH-XGaze"
MARKER_PATTERNS = ("train_test_split.json", "train/subject*.h5", "subject*.h5")
LAYOUT = "train_test_split.json, and train/subjectNNNN.h5 with face_patch and face_gaze"
CROP = replace(FACE_CROP, origin="crop_centre")


def read_dataset(directory: Path) -> GazeDataset:
    """Read each HDF5 file that train_test_split.json lists under "train" as one person."""
    split_path = directory / "train_test_split.json"
    with translate_read_errors(split_path):
        file_names = [str(name) for name in json.loads(split_path.read_text("utf-8-sig"))["train"]]
    data_directory = directory / "train" if (directory / "train").is_dir() else directory
    parts = tuple(_read_person(data_directory / name) for name in file_names)
    return GazeDataset(NAME, CROP, parts)


def _read_person(path: Path) -> PersonSamples:
    images, gaze = read_hdf5(path, "face_patch", "face_gaze")
    if images.shape[3] != 3 or images.dtype != "uint8":
        raise DataError(
            f"{path}: face_patch must be N x H x W x 3 in uint8, "
            f"got {images.shape} in {images.dtype}."
        )

    def load_image(row: int) -> Image:
        with translate_read_errors(path):
            return images[row]

    return PersonSamples(path.stem, gaze, load_image)
