"""Camera calibration files: OpenCV's FileStorage, ROS camera_info, and plain JSON or YAML lists."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from gazecaps.app.errors import DataError
from gazecaps.app.geometry import Floats

_MAX_FILE_BYTES = 10_000_000
# Keys are compared in lower case, without underscores. Any other key that starts with "dist",
# such as "dist_coeff", also names the coefficients.
_MATRIX_KEYS = ("cameramatrix", "intrinsicmatrix", "mtx", "k")
_DISTORTION_KEYS = ("distortioncoefficients", "d")
_PINHOLE_MODELS = ("plumb_bob", "rational_polynomial", "radtan", "pinhole")
_FISHEYE_MODELS = ("equidistant", "fisheye", "kannala_brandt")
_PINHOLE_COEFFICIENT_COUNTS = (4, 5, 8, 12, 14)
_FISHEYE_COEFFICIENT_COUNT = 4


@dataclass(frozen=True, slots=True, eq=False)
class CameraFile:
    """The validated contents of a calibration file. The fields match those of `Camera`."""

    matrix: Floats
    distortion: Floats | None
    fisheye: bool
    size_wh: tuple[int, int] | None


def read_camera_file(path: Path) -> CameraFile:
    """Read the intrinsics in `path`. Raise `DataError` if they are invalid or ambiguous."""
    fields = {str(key).lower().replace("_", ""): value for key, value in _load_fields(path).items()}
    matrix = _parse_matrix(fields, path)
    distortion = _parse_distortion(fields, path)
    fisheye = _is_fisheye(fields, distortion, path)
    if fisheye and distortion is None:
        distortion = np.zeros(_FISHEYE_COEFFICIENT_COUNT)
    valid_counts = (_FISHEYE_COEFFICIENT_COUNT,) if fisheye else _PINHOLE_COEFFICIENT_COUNTS
    if distortion is not None and distortion.size not in valid_counts:
        raise DataError(
            f"{path} has {distortion.size} distortion_coefficients. Expected 4, 5, 8, 12 or 14 "
            "for a pinhole model, or 4 for a fisheye model."
        )
    return CameraFile(matrix, distortion, fisheye, _parse_size(fields, path))


def _load_fields(path: Path) -> dict[Any, Any]:
    """Parse `path` as XML, JSON or YAML, and return its top-level mapping."""
    import yaml  # type: ignore[import-untyped]

    if path.stat().st_size > _MAX_FILE_BYTES:
        raise DataError(
            f"{path} is {path.stat().st_size:,} bytes, which is larger than the limit of "
            f"{_MAX_FILE_BYTES // 10**6} MB."
        )
    message = f"{path} is not a camera calibration file in YAML, XML or JSON."
    try:
        text = path.read_text(encoding="utf-8-sig").lstrip()
        if text.startswith(("<", "%YAML:")) or "opencv-matrix" in text:
            fields = _load_file_storage(text)
        elif text.startswith("{"):
            fields = json.loads(text)
        else:
            fields = yaml.load(text, yaml.BaseLoader)  # It ignores tags, and builds only strings.
    except (cv2.error, SystemError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise DataError(message) from error
    if not isinstance(fields, dict):
        raise DataError(message)
    return fields


def _load_file_storage(text: str) -> Any:
    storage = cv2.FileStorage(text, cv2.FILE_STORAGE_READ | cv2.FILE_STORAGE_MEMORY)
    return _convert_node(storage.root())


def _convert_node(node: cv2.FileNode) -> Any:
    """Convert a FileStorage node to plain values. A matrix becomes a mapping with "data"."""
    if node.isMap():
        return {key: _convert_node(node.getNode(key)) for key in node.keys()}  # noqa: SIM118
    if node.isSeq():
        return [_convert_node(node.at(index)) for index in range(node.size())]
    if node.isNone():
        return None
    return node.string() if node.isString() else node.real()


def _parse_array(value: Any, name: str, path: Path) -> Floats:
    """Return the finite numbers in a scalar, a nested list, or a mapping with "data"."""
    message = f"{path}: {name} must contain only finite numbers."
    try:
        if isinstance(value, dict):
            array = np.array(value["data"], float)
            if "rows" in value:
                array = array.reshape(int(value["rows"]), -1)
        else:
            array = np.array(value, float)
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise DataError(message) from error
    if not np.isfinite(array).all():
        raise DataError(message)
    return array


def _parse_matrix(fields: dict[str, Any], path: Path) -> Floats:
    value: Any = next((fields[key] for key in _MATRIX_KEYS if key in fields), [])
    numbers = _parse_array(value, "camera_matrix", path)
    if numbers.size == 9:
        matrix = numbers.reshape(3, 3)
        if (matrix.diagonal() > 0).all() and matrix[2].tolist() == [0, 0, 1]:
            return matrix
    raise DataError(
        f"{path} must have a 3x3 camera_matrix of the form [[fx, 0, cx], [0, fy, cy], [0, 0, 1]], "
        f"with positive focal lengths, got {numbers.size} values: {numbers.ravel()[:9].tolist()}."
    )


def _parse_distortion(fields: dict[str, Any], path: Path) -> Floats | None:
    other_keys = [
        key
        for key, value in fields.items()
        if key.startswith("dist") and isinstance(value, (list, dict))
    ]
    values = [fields[key] for key in (*_DISTORTION_KEYS, *other_keys) if fields.get(key)]
    if not values:
        return None
    coefficients = _parse_array(values[0], "distortion_coefficients", path)
    return coefficients if coefficients.size else None


def _is_fisheye(fields: dict[str, Any], distortion: Floats | None, path: Path) -> bool:
    """Read ROS's `distortion_model`, or the `fisheye_model` flag of OpenCV's calibration sample."""
    if model := str(fields.get("distortionmodel") or "").lower():
        if model not in (*_PINHOLE_MODELS, *_FISHEYE_MODELS):
            raise DataError(
                f"{path}: distortion_model {model!r} is not supported. "
                "Use plumb_bob, rational_polynomial or equidistant."
            )
        return model in _FISHEYE_MODELS
    if "fisheyemodel" in fields:
        return str(fields["fisheyemodel"]).lower() in ("1", "1.0", "true")
    if (
        distortion is not None
        and distortion.size == _FISHEYE_COEFFICIENT_COUNT
        and distortion.any()
    ):
        raise DataError(
            f"{path} has 4 distortion_coefficients, which both lens models use. Add "
            "distortion_model: equidistant for cv2.fisheye.calibrate, or else plumb_bob."
        )
    return False


def _parse_size(fields: dict[str, Any], path: Path) -> tuple[int, int] | None:
    sides = [fields.get(f"image{side}") or fields.get(side) or 0 for side in ("width", "height")]
    size = _parse_array(fields.get("imagesize") or sides, "the image size", path)
    if size.size != 2:
        raise DataError(f"{path}: the image size must be (width, height), got {size.size} values.")
    width, height = size.ravel().astype(int).tolist()
    return (width, height) if width > 0 and height > 0 else None
