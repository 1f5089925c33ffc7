"""Detects which dataset a directory contains, and opens it with the matching reader."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from gazecaps.app.errors import DataError
from gazecaps.app.geometry.camera import FieldOfView, Lens
from gazecaps.app.storage.tables import read_table
from gazecaps.export.datasets import (
    eyediap,
    gaze360,
    gazehub,
    mpii_normalised,
    mpii_raw,
    rtgene,
    user_frames,
    xgaze,
)
from gazecaps.export.datasets.dataset import GazeDataset


class DatasetReader(Protocol):
    """The interface of a module that reads one public dataset."""

    NAME: str
    LAYOUT: str
    """Describes the expected files, for error messages."""

    @property
    def MARKER_PATTERNS(self) -> tuple[str, ...]:
        """Glob patterns. A match of any one identifies the dataset, even if it is incomplete."""

    def read_dataset(self, directory: Path) -> GazeDataset: ...


_READERS: tuple[DatasetReader, ...] = (
    xgaze,
    mpii_raw,
    mpii_normalised,
    gaze360,
    eyediap,
    rtgene,
    gazehub,
)
SUPPORTED_DATASETS_TEXT = (
    "a CSV of file, pitch_deg and yaw_deg, or the root directory of "
    + ", ".join(f"{reader.NAME} ({reader.MARKER_PATTERNS[0]})" for reader in _READERS)
).replace("[0-9]", "N")


def open_dataset(path: Path, lens: Lens | None = None) -> GazeDataset:
    """Return the dataset at `path`. Raise DataError if `path` contains no dataset."""
    dataset = find_dataset(path, lens)
    if dataset is None:
        raise DataError(f"{path} is not a gaze dataset. Expected {SUPPORTED_DATASETS_TEXT}.")
    return dataset


def find_dataset(path: Path, lens: Lens | None = None) -> GazeDataset | None:
    """Open the public dataset or label table at `path`, or return None if there is neither.

    `lens` applies only to the frames of a label table.
    """
    if path.is_file():
        if path.suffix == ".npz":  # Prepared portraits.
            return None
        return user_frames.read_dataset(path, lens or FieldOfView())
    if detected := detect_public_dataset(path):
        return _read_public_dataset(*detected)
    tables = [table for table in sorted(path.glob("*.[cC][sS][vV]")) if _is_label_table(table)]
    if len(tables) > 1:
        raise DataError(
            f"{path} contains {len(tables)} label tables. Pass one, such as {tables[0]}."
        )
    return find_dataset(tables[0], lens) if tables else None


def detect_public_dataset(directory: Path) -> tuple[DatasetReader, Path] | None:
    """Return the reader and root of the dataset in `directory` or in one of its subdirectories."""
    matches = _match_readers(directory)
    if not matches:
        subdirectories = sorted(directory.glob("*/"))
        matches = [match for child in subdirectories for match in _match_readers(child)]
    if len(matches) > 1:
        names = ", ".join(f"{reader.NAME} in {root}" for reader, root in matches)
        raise DataError(f"{directory} contains several datasets ({names}). Pass the root of one.")
    return matches[0] if matches else None


@contextmanager
def append_layout_to_errors(reader: DatasetReader) -> Iterator[None]:
    """Append the layout that `reader` expects to any DataError that the block raises."""
    try:
        yield
    except DataError as error:
        raise DataError(f"{error} Expected {reader.NAME}'s layout: {reader.LAYOUT}.") from error


def _match_readers(directory: Path) -> list[tuple[DatasetReader, Path]]:
    return [
        (reader, directory)
        for reader in _READERS
        if any(next(directory.glob(pattern), None) for pattern in reader.MARKER_PATTERNS)
    ]


def _read_public_dataset(reader: DatasetReader, directory: Path) -> GazeDataset:
    with append_layout_to_errors(reader):
        dataset = reader.read_dataset(directory).filter_parts(lambda part: len(part.gaze) > 0)
        if len(dataset) == 0:
            raise DataError(f"{directory} contains no labelled images.")
    return dataset


def _is_label_table(path: Path) -> bool:
    try:
        return bool(read_table(path, ("pitch_deg", "x_px")))
    except DataError:
        return path.stem.lower() == "labels"  # Opening it then reports the error.
