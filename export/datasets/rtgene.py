"""RT-GENE (Fischer et al. 2018): the face images with the eye tracker removed by inpainting."""

from pathlib import Path

import numpy as np

from gazecaps.app.errors import DataError
from gazecaps.export.datasets.dataset import GazeDataset, PersonSamples, Split
from gazecaps.export.datasets.face_boxes import build_face_box_dataset, create_file_loader
from gazecaps.export.datasets.label_files import read_label_lines

NAME = "RT-GENE"
MARKER_PATTERNS = ("s[0-9][0-9][0-9]_glasses",)
LAYOUT = (
    "sNNN_glasses/inpainted/face/face_NNNNNN_rgb.png, and sNNN_glasses/label_combined.txt with "
    "lines of: index, [head yaw, head pitch], [gaze yaw, gaze pitch], time"
)
FOLDS = [
    ["s001", "s002", "s008", "s010"],
    ["s003", "s004", "s007", "s009"],
    ["s005", "s006", "s011", "s012", "s013"],
]
DUPLICATE_PEOPLE = frozenset({"s014", "s015"})
"""Reported to be second sessions of people in FOLDS, so they are excluded from validation."""
_VALIDATION_PEOPLE = frozenset({"s000", "s016"})


def read_dataset(directory: Path) -> GazeDataset:
    """Read each session in `directory` as one person, skipping labels that have no image."""
    parts = []
    missing_image_count = 0
    exclusions = []
    for session_directory in sorted(directory.glob(MARKER_PATTERNS[0])):
        person = session_directory.name.removesuffix("_glasses")
        if person in DUPLICATE_PEOPLE:
            exclusions.append(f"{person}, a duplicate person")
            continue
        gaze_by_path = _read_gaze_labels(session_directory)
        paths = [path for path in gaze_by_path if path.is_file()]
        if not paths:
            raise DataError(f"{session_directory} has none of the images in label_combined.txt.")
        missing_image_count += len(gaze_by_path) - len(paths)
        gaze = np.array([gaze_by_path[path] for path in paths])
        parts.append(PersonSamples(person, gaze, create_file_loader(paths), get_split(person)))
    if missing_image_count:
        exclusions.insert(0, f"{missing_image_count} with no image")
    return build_face_box_dataset(NAME, parts, "; ".join(exclusions))


def get_split(person: str) -> Split:
    """Return the split that the dataset's authors assign to `person`."""
    return "validation" if person in _VALIDATION_PEOPLE else "train"


def _read_gaze_labels(session_directory: Path) -> dict[Path, tuple[float, float]]:
    """Return pitch and yaw in radians by image path."""
    gaze_by_path = {}
    for line in read_label_lines(session_directory / "label_combined.txt", r"[\s,\[\]]+"):
        index, _, _, yaw, pitch, _ = line.parse_numbers(line.require_field_count(6).fields)
        image_path = session_directory / f"inpainted/face/face_{int(index):06}_rgb.png"
        gaze_by_path[image_path] = line.validate_angles(pitch, yaw)
    return gaze_by_path
