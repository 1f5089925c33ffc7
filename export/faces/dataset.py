"""Loads face images labelled by person, and splits them into training and test sets."""

import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from gazecaps.app.errors import DataError
from gazecaps.app.gaze.normalise import CropSpec
from gazecaps.app.geometry import Floats, Image
from gazecaps.app.sources.image_io import read_image
from gazecaps.app.sources.listing import list_files
from gazecaps.app.tracking.detection_scheduler import find_faces
from gazecaps.app.tracking.frontal import frontalise_face
from gazecaps.export.training.data.portraits import get_subject_id

CENTRE_CROP = CropSpec("centre", 32, 32, 100.0, level=False)
TEST_FRACTION = 0.2
PersonByPath = Mapping[Path, str]
"""The person shown in each image file."""


@dataclass(frozen=True, slots=True, eq=False)
class FaceDataset:
    """Face crops in memory, each labelled with a person."""

    people: tuple[str, ...]
    images: Image
    person_indices: NDArray[np.int64]
    """For each image, its person's index in `people`."""
    no_face_count: int
    """The number of further files in which no face was found."""

    def __len__(self) -> int:
        return len(self.person_indices)


def label_by_directory(directory: Path, min_image_count: int) -> PersonByPath:
    """Label images by subdirectory, excluding people with fewer than `min_image_count`."""
    person_by_path = {}
    for path in list_files(directory):
        person, *remaining_parts = path.relative_to(directory).parts
        if remaining_parts:
            person_by_path[path] = person
    image_counts = Counter(person_by_path.values())
    people = {person for person, count in image_counts.items() if count >= min_image_count}
    # Training needs two people. Evaluating every image (`min_image_count` 1) needs only one.
    if len(people) < min(min_image_count, 2):
        raise DataError(
            f"{directory} needs at least two subdirectories, one per person, with "
            f"{min_image_count} or more images each. It has {len(people)}."
        )
    return {path: person for path, person in person_by_path.items() if person in people}


def label_by_file_name(directory: Path) -> PersonByPath:
    """Label each image with its subdirectory and the subject id in its file name."""
    return {
        path: str(path.parent.relative_to(directory) / get_subject_id(path.name))
        for path in list_files(directory)
    }


def split_train_test(person_by_path: PersonByPath, seed: int) -> tuple[PersonByPath, PersonByPath]:
    """Return the training and test files. The test set has TEST_FRACTION of each person's images.

    A person's split depends only on `seed` and their own files, not on the other people.
    """
    paths_by_person = defaultdict(list)
    for path, person in person_by_path.items():
        paths_by_person[person].append(path)
    test_files: dict[Path, str] = {}
    for person, paths in paths_by_person.items():
        order = np.random.default_rng([seed, _compute_checksum(person)]).permutation(len(paths))
        test_count = min(max(round(TEST_FRACTION * len(paths)), 1), len(paths) - 1)
        test_files |= {paths[index]: person for index in order[:test_count]}
    train_files = {
        path: person for path, person in person_by_path.items() if path not in test_files
    }
    return train_files, test_files


def compute_fingerprint(person_by_path: PersonByPath) -> str:
    """Return a checksum that changes if an image is added, removed, renamed or relabelled."""
    entries = [(person, path.name) for path, person in person_by_path.items()]
    return f"{_compute_checksum(repr(entries)):08x}"


def load_face_dataset(
    person_by_path: PersonByPath, crop: CropSpec, people: tuple[str, ...] | None = None
) -> FaceDataset:
    """Read and crop each image. `people` fixes the class order; the default is first occurrence."""
    people = people or tuple(dict.fromkeys(person_by_path.values()))
    index_by_person = {person: index for index, person in enumerate(people)}
    crop_face = _crop_centre if crop.kind == "centre" else _crop_frontal
    images = []
    person_indices = []
    for path in tqdm(person_by_path, "Reading", unit=" images", disable=None, leave=False):
        face_image = crop_face(read_image(path))
        if face_image is not None:
            images.append(face_image)
            person_indices.append(index_by_person[person_by_path[path]])
    if not images:
        raise DataError(f"No face was found in any of the {len(person_by_path)} images.")
    no_face_count = len(person_by_path) - len(images)
    return FaceDataset(people, np.array(images), np.array(person_indices, np.int64), no_face_count)


def find_central_landmarks_px(image: Image) -> Floats | None:
    """Return the landmarks of the face nearest the centre of `image`, or None if it has none."""
    faces = find_faces(image)
    if not faces:
        return None
    centre_px = np.array(image.shape[1::-1]) / 2
    return min(faces, key=lambda face: math.dist(face.region.centre_px, centre_px)).landmarks_px


def _crop_centre(image: Image) -> Image:
    """Return the central square whose side is half the shorter side, resized to CENTRE_CROP."""
    side = math.ceil(min(image.shape[:2]) / 2)
    top, left = ((length - side) // 2 for length in image.shape[:2])
    size_wh = (CENTRE_CROP.width_px, CENTRE_CROP.height_px)
    square = image[top : top + side, left : left + side]
    return cv2.resize(square, size_wh, interpolation=cv2.INTER_AREA)


def _crop_frontal(image: Image) -> Image | None:
    landmarks_px = find_central_landmarks_px(image)
    return None if landmarks_px is None else frontalise_face(image, landmarks_px)


def _compute_checksum(text: str) -> int:
    return zlib.crc32(text.encode(errors="surrogateescape"))
