"""Gaze360 (Kellnhofer et al. 2019): the frames that have a face box."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gazecaps.app.errors import DataError
from gazecaps.app.geometry import Floats, Image, direction_to_angles
from gazecaps.app.geometry.region import Region
from gazecaps.app.sources.image_io import read_image
from gazecaps.export.datasets.dataset import GazeDataset, PersonSamples, Split
from gazecaps.export.datasets.face_boxes import build_face_box_dataset
from gazecaps.export.datasets.label_files import read_matlab, translate_read_errors

NAME = "Gaze360"
MARKER_PATTERNS = ("metadata.mat", "imgs/rec_*")
LAYOUT = (
    "imgs/<recording>/head/<person>/<frame>.jpg, and metadata.mat with recordings, recording, "
    "person_identity, frame, split, gaze_dir, person_head_bbox and person_face_bbox"
)
_SPLITS: dict[int, Split] = {0: "train", 1: "validation", 2: "test"}
_MIN_CROP_SIZE_PX = 224
_MAX_CROP_SIZE_PX = 1024


@dataclass(frozen=True, slots=True, eq=False)
class _MetadataRow:
    """One row of metadata.mat. Boxes are fractions of a full frame, which is not distributed."""

    person: str
    split_index: int
    head_image_path: Path
    direction: Floats
    head_xywh: Floats
    face_xywh: Floats


def read_dataset(directory: Path) -> GazeDataset:
    """Read the dataset in `directory`, with one part for each person and split."""
    metadata_path = directory / "metadata.mat"
    rows_by_part = defaultdict(list)
    excluded_count = 0
    for index, row in enumerate(_read_metadata(metadata_path)):
        if row.split_index in _SPLITS and row.face_xywh[2] > 0:
            _validate_row(row, f"{metadata_path}, row {index}")
            rows_by_part[row.person, row.split_index].append(row)
        else:
            excluded_count += 1
    parts = [_build_part(rows_by_part[key]) for key in sorted(rows_by_part)]
    exclusion_note = f"{excluded_count} unused or with no face box" if excluded_count else ""
    return build_face_box_dataset(NAME, parts, exclusion_note)


def format_person_id(recording: str, number: int) -> str:
    """Return a unique person id. `number` alone is unique only within one recording."""
    return f"{recording}/{number:06}"


def _read_metadata(path: Path) -> list[_MetadataRow]:
    metadata = read_matlab(path)
    rows = []
    with translate_read_errors(path):
        recording_names = [str(name).strip() for name in np.ravel(metadata["recordings"])]
        id_keys = ("recording", "person_identity", "frame", "split")
        ids = np.column_stack([np.ravel(metadata[key]) for key in id_keys]).astype(int)
        head_boxes = metadata["person_head_bbox"].reshape(len(ids), 4)
        face_boxes = metadata["person_face_bbox"].reshape(len(ids), 4)
        # Gaze360's x points to image left and its y points up.
        directions = metadata["gaze_dir"].reshape(len(ids), 3) * (-1, -1, 1)
        for index, (recording_index, number, frame, split_index) in enumerate(ids.tolist()):
            recording = recording_names[recording_index]
            row = _MetadataRow(
                person=format_person_id(recording, number),
                split_index=split_index,
                head_image_path=path.parent / f"imgs/{recording}/head/{number:06}/{frame:06}.jpg",
                direction=directions[index],
                head_xywh=head_boxes[index],
                face_xywh=face_boxes[index],
            )
            rows.append(row)
    return rows


def _validate_row(row: _MetadataRow, location: str) -> None:
    is_finite = np.isfinite([*row.direction, *row.head_xywh, *row.face_xywh]).all()
    if not is_finite or row.head_xywh[2] <= 0:
        raise DataError(
            f"{location}: gaze_dir, person_head_bbox and person_face_bbox must be finite, with a "
            f"positive head width, got {row.direction}, {row.head_xywh} and {row.face_xywh}."
        )
    if not row.head_image_path.is_file():
        raise DataError(f"{location}: {row.head_image_path} is missing.")


def _build_part(rows: Sequence[_MetadataRow]) -> PersonSamples:
    gaze = direction_to_angles(np.array([row.direction for row in rows]))
    split = _SPLITS[rows[0].split_index]
    return PersonSamples(rows[0].person, gaze, lambda index: _load_face_crop(rows[index]), split)


def _load_face_crop(row: _MetadataRow) -> Image:
    """Crop the square that encloses the face box from the row's head image."""
    head_image = read_image(row.head_image_path)
    px_per_fraction = head_image.shape[1::-1] / row.head_xywh[2:]
    face_centre = row.face_xywh[:2] + row.face_xywh[2:] / 2
    centre_px = (face_centre - row.head_xywh[:2]) * px_per_fraction - 0.5
    side_px = float((row.face_xywh[2:] * px_per_fraction).max())
    crop_size_px = min(max(round(side_px), _MIN_CROP_SIZE_PX), _MAX_CROP_SIZE_PX)
    return Region(centre_px, side_px).crop_image(head_image, crop_size_px)
