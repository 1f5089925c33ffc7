"""Reads label files, with errors that name the file, the line and the expected value."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.io import loadmat

from gazecaps.app.errors import DataError
from gazecaps.app.geometry import Floats

if TYPE_CHECKING:
    import h5py

_MAX_PITCH_RAD = math.pi / 2 + 1e-3
_MAX_YAW_RAD = math.pi + 1e-3
_MAX_QUOTED_LENGTH = 40


@dataclass(frozen=True, slots=True)
class LabelLine:
    """One line of a text label file. Its methods raise DataError with its path and number."""

    path: Path
    number: int
    fields: Sequence[str]

    def create_error(self, message: str) -> DataError:
        return DataError(f"{self.path}, line {self.number}: {message}.")

    def require_field_count(self, count: int) -> "LabelLine":
        """Return this line if it has exactly `count` fields."""
        if len(self.fields) != count:
            raise self.create_error(f"expected {count} fields, got {len(self.fields)}")
        return self

    def parse_numbers(self, texts: Sequence[str], count: int | None = None) -> Floats:
        """Parse `texts` as finite numbers. If `count` is given, there must be that many."""
        if count not in (None, len(texts)):
            quoted = ",".join(texts)[:_MAX_QUOTED_LENGTH]
            raise self.create_error(f"expected {count} numbers, got {quoted!r}")
        return np.array([self._parse_number(text) for text in texts])

    def validate_angles(self, pitch: float, yaw: float) -> tuple[float, float]:
        """Return (`pitch`, `yaw`) if both are within the range of angles in radians."""
        if abs(pitch) > _MAX_PITCH_RAD or abs(yaw) > _MAX_YAW_RAD:
            raise self.create_error(
                f"pitch {pitch:g} and yaw {yaw:g} are not angles in radians: expected "
                f"|pitch| <= {_MAX_PITCH_RAD:.2f} and |yaw| <= {_MAX_YAW_RAD:.2f}"
            )
        return pitch, yaw

    def resolve_file(self, directory: Path, name: str) -> Path:
        """Return the path of the existing file `name`, which may contain backslashes."""
        path = directory / name.replace("\\", "/")
        if not path.is_file():
            raise self.create_error(f"{path} is missing")
        return path

    def _parse_number(self, text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise self.create_error(f"{text[:_MAX_QUOTED_LENGTH]!r} is not a finite number")
        return value


def read_label_lines(path: Path, separator: str = r"\s+") -> Iterator[LabelLine]:
    """Yield the non-blank lines, split at the regular expression `separator`.

    Leading and trailing empty fields are removed.
    """
    separator_pattern = re.compile(separator)
    with translate_read_errors(path), path.open(encoding="utf-8-sig") as file:
        for number, text in enumerate(file, 1):
            fields = separator_pattern.split(text.strip())
            if non_empty := [index for index, field in enumerate(fields) if field]:
                yield LabelLine(path, number, fields[non_empty[0] : non_empty[-1] + 1])


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Require that `path` exists, and convert any exception in the block to a DataError."""
    if not path.is_file():
        raise DataError(f"{path} is missing.")
    try:
        yield
    except DataError:
        raise
    except KeyError as error:
        raise DataError(f"{path} lacks a required entry: {error.args[0]}.") from error
    except Exception as error:  # scipy and h5py raise many exception types for corrupt files.
        raise DataError(f"{path} is corrupt or has another format ({error}).") from error


def read_matlab(path: Path) -> Mapping[str, Any]:
    """Return the variables of a MATLAB file, with singleton dimensions removed."""
    with translate_read_errors(path):
        return loadmat(path, squeeze_me=True)


def read_hdf5(path: Path, images_key: str, labels_key: str) -> tuple["h5py.Dataset", Floats]:
    """Return the lazily read images, and the labels' first two columns: pitch and yaw."""
    import h5py  # Only in the `train` extra, which the other readers do not need.

    with translate_read_errors(path):
        file = h5py.File(path, locking=False)
        images = file[images_key]
        gaze = np.asarray(file[labels_key][:, :2], float)
    if images.ndim != 4 or len(images) != len(gaze) or gaze.shape[1] != 2:
        raise DataError(
            f"{path}: {images_key} has shape {images.shape}, which does not match {labels_key} "
            f"with shape {gaze.shape}."
        )
    is_valid = (abs(gaze) <= (_MAX_PITCH_RAD, _MAX_YAW_RAD)).all(1)
    if not is_valid.all():
        row = is_valid.argmin()
        raise DataError(
            f"{path}, row {row} of {labels_key}: {gaze[row]} are not angles in radians: "
            f"expected |pitch| <= {_MAX_PITCH_RAD:.2f} and |yaw| <= {_MAX_YAW_RAD:.2f}."
        )
    return images, gaze
