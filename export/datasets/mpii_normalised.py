"""MPIIFaceGaze as normalised by its authors."""

from pathlib import Path

import numpy as np

from gazecaps.app.errors import DataError
from gazecaps.app.geometry import Image
from gazecaps.export.datasets.dataset import GazeDataset, PersonSamples
from gazecaps.export.datasets.label_files import read_hdf5, translate_read_errors
from gazecaps.export.datasets.mpii_raw import CROP

NAME = "MPIIFaceGaze"
MARKER_PATTERNS = ("p[0-9][0-9].mat",)
LAYOUT = "pXX.mat in HDF5, with Data/data (N x 3 x 448 x 448) and Data/label (N x 4 or more)"


def read_dataset(directory: Path) -> GazeDataset:
    """Read each pXX.mat in `directory` as one person."""
    paths = sorted(directory.glob(MARKER_PATTERNS[0]))
    return GazeDataset(NAME, CROP, tuple(map(_read_person, paths)))


def _read_person(path: Path) -> PersonSamples:
    images_nchw, gaze = read_hdf5(path, "Data/data", "Data/label")
    if images_nchw.shape[1] != 3:
        raise DataError(f"{path}: Data/data must be N x 3 x H x W, got {images_nchw.shape}.")

    def load_image(row: int) -> Image:
        with translate_read_errors(path):
            return np.ascontiguousarray(images_nchw[row].transpose(1, 2, 0), np.uint8)

    return PersonSamples(path.stem, gaze, load_image)
