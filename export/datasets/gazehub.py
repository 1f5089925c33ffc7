"""The label files that GazeHub's preprocessing scripts generate from each public dataset."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from gazecaps.app.errors import DataError
from gazecaps.app.geometry import angles_to_direction, direction_to_angles
from gazecaps.export.datasets import eyediap, gaze360, mpii_raw, rtgene, xgaze
from gazecaps.export.datasets.dataset import GazeDataset, PersonSamples, Split
from gazecaps.export.datasets.face_boxes import build_face_box_dataset, create_file_loader
from gazecaps.export.datasets.label_files import LabelLine, read_label_lines

NAME = "GazeHub"
MARKER_PATTERNS = ("Label",)
LAYOUT = (
    "Image/, and Label/*.label with a header that names Face and 2DGaze (yaw,pitch in radians), "
    "fields separated by spaces and vector components by commas"
)
# Each of these columns occurs in only one dataset's label files.
_DATASET_BY_COLUMN = {"whicheye": mpii_raw.NAME, "metapath": eyediap.NAME, "cam_index": xgaze.NAME}
_CROP_BY_DATASET = {mpii_raw.NAME: mpii_raw.CROP, xgaze.NAME: xgaze.CROP}
_SPLIT_BY_FILE_STEM: dict[str, Split] = {"val": "validation", "valid": "validation", "test": "test"}


def read_dataset(directory: Path) -> GazeDataset:
    """Read the label files under `directory`, which must all come from one source dataset."""
    labels_by_part: dict[tuple[str, Split], dict[Path, tuple[float, float]]] = defaultdict(dict)
    dataset_names = set()
    for label_path in sorted(directory.glob("Label/**/[!.]*.label")):
        for line, cells in _read_rows(label_path):
            name, person = _identify_row(cells, label_path)
            split = _SPLIT_BY_FILE_STEM.get(label_path.stem.lower(), "train")
            if name == rtgene.NAME:
                if person in rtgene.DUPLICATE_PEOPLE:
                    continue
                split = rtgene.get_split(person)
            dataset_names.add(name)
            gaze = _parse_gaze(line, cells)
            image_path = line.resolve_file(directory / "Image", cells["face"])
            labels_by_part[person, split][image_path] = gaze
    if len(dataset_names) > 1:
        raise DataError(f"{directory} mixes label files of {' and '.join(sorted(dataset_names))}.")
    name = dataset_names.pop() if dataset_names else NAME
    parts = [
        PersonSamples(person, np.array([*labels.values()]), create_file_loader([*labels]), split)
        for (person, split), labels in labels_by_part.items()
    ]
    if name in _CROP_BY_DATASET:
        return GazeDataset(name, _CROP_BY_DATASET[name], tuple(parts))
    return build_face_box_dataset(name, parts, "", level=name == eyediap.NAME)


def _read_rows(path: Path) -> Iterator[tuple[LabelLine, Mapping[str, str]]]:
    """Yield each labelled line, with its fields by lower-case column name."""
    if path.stem == "unused":
        return
    lines = read_label_lines(path)
    header = next(lines, None)
    if header is None:
        return
    columns = [name.lower() for name in header.fields]
    is_xgaze = "cam_index" in columns
    if is_xgaze and "gaze" not in columns:
        return  # ETH-XGaze withholds the labels of its test set.
    if "face" not in columns or not (is_xgaze or "2dgaze" in columns):
        raise header.create_error(
            f"the header must name the columns Face and 2DGaze, got {header.fields!s:.200}"
        )
    for line in lines:
        fields = line.require_field_count(len(columns)).fields
        yield line, dict(zip(columns, fields, strict=True))


def _identify_row(cells: Mapping[str, str], label_path: Path) -> tuple[str, str]:
    """Return the row's source dataset name and person id."""
    if match := re.search(r"([^/\\]*)[/\\]?head[/\\](\d+)[/\\]", cells.get("origin", "")):
        return gaze360.NAME, gaze360.format_person_id(match[1], int(match[2]))
    top_directory, *other_parts = re.split(r"[/\\]", cells["face"])
    if match := re.fullmatch(r"(s\d{3})(_glasses)?", top_directory):
        return rtgene.NAME, match[1]
    name = next((name for column, name in _DATASET_BY_COLUMN.items() if column in cells), NAME)
    if other_parts and top_directory.lower() != "face":
        return name, top_directory.removesuffix(".h5")
    return name, label_path.stem


def _parse_gaze(line: LabelLine, cells: Mapping[str, str]) -> tuple[float, float]:
    """Return the row's pitch and yaw in radians."""
    if "2dgaze" not in cells:
        return line.validate_angles(*line.parse_numbers(cells["gaze"].split(","), 2))
    yaw, pitch = line.parse_numbers(cells["2dgaze"].split(","), 2)
    line.validate_angles(pitch, yaw)
    if "whicheye" in cells and "smat" in cells:
        # Only MPIIFaceGaze's gaze vector was scaled with the image, so undo that.
        scale = line.parse_numbers(cells["smat"].split(","), 3)
        if scale.min() <= 0:
            raise line.create_error(f"Smat must be three positive scales, got {scale}")
        pitch, yaw = direction_to_angles(angles_to_direction(pitch, yaw) / scale)
    return pitch, yaw
