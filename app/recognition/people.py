"""Stored people: one private .npz file each, named by a hash of the person's name.

A file stores face images instead of embeddings, so it stays valid when the network changes.
"""

import hashlib
import unicodedata
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from gazecaps.app.calibration.schema import NPZ_READ_ERRORS
from gazecaps.app.calibration.store import ProfileStore
from gazecaps.app.errors import PersonError
from gazecaps.app.geometry import Image
from gazecaps.app.geometry.sampling import select_evenly_spaced_indices
from gazecaps.app.storage.directories import get_settings_directory
from gazecaps.app.storage.files import atomic_write, delete_with_partial_file, lock_file
from gazecaps.app.storage.name_normalisation import normalise_name
from gazecaps.app.tracking.frontal import FRONTAL_CROP

MAX_FACE_IMAGES = 48
MAX_PEOPLE = 200
MAX_NAME_LENGTH = 100
_LATEST_FORMAT = 1
_IMAGE_SHAPE = (FRONTAL_CROP.height_px, FRONTAL_CROP.width_px, 3)
_LOCK_TIMEOUT_S = 10.0


@dataclass(frozen=True, slots=True, eq=False)
class EnrolledPerson:
    name: str
    face_images: Image
    """A batch of frontalised BGR faces."""


class _PersonRecord(msgspec.Struct):
    """The stored format. Each field is one array of the .npz file."""

    format: int
    name: str
    face_images: np.ndarray = msgspec.field(name="pictures")

    def __post_init__(self) -> None:
        images = self.face_images
        if images.shape[1:] != _IMAGE_SHAPE or images.dtype != np.uint8 or not len(images):
            raise ValueError(
                f"expected uint8 images of shape {_IMAGE_SHAPE}, got "
                f"{images.dtype} of shape {images.shape}"
            )


def validate_person_name(name: str) -> str:
    """Return `name` stripped and in Unicode NFC, or raise `PersonError` if it is invalid.

    >>> validate_person_name(" Zoe\\u0308 ") == "Zo\\u00eb"
    True
    """
    name = unicodedata.normalize("NFC", name.strip())
    has_control_character = any(
        unicodedata.category(character) in ("Cc", "Cs") for character in name
    )
    if has_control_character or not 0 < len(name) <= MAX_NAME_LENGTH:
        raise PersonError(
            f"A name must be one line of 1 to {MAX_NAME_LENGTH} characters, got {name!r}."
        )
    return name


def load_people() -> list[EnrolledPerson]:
    """Load all enrolled people, sorted by name."""
    return sorted(map(_read_person, _list_person_files()), key=lambda person: person.name)


def enrol_person(name: str, face_images: Image) -> EnrolledPerson:
    """Add `face_images` to any stored under `name`, subsampled to `MAX_FACE_IMAGES` in total."""
    name = validate_person_name(name)
    path = _get_person_path(name)
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with lock_file(path, _LOCK_TIMEOUT_S):
        if path.exists():
            stored = _read_person(path)
            name = stored.name
            face_images = np.concatenate([stored.face_images, face_images])
        elif len(_list_person_files()) >= MAX_PEOPLE:
            raise PersonError(
                f"Cannot enrol {name!r}: the limit of {MAX_PEOPLE} people is reached. "
                "Remove one with `gazecaps faces forget NAME`."
            )
        indices = select_evenly_spaced_indices(len(face_images), MAX_FACE_IMAGES)
        person = EnrolledPerson(name, face_images[indices])
        _write_person(person, path)
    return person


def delete_person(name: str) -> bool:
    """Delete the face images and the profile of `name`. Return whether there was a profile."""
    name = validate_person_name(name)
    path = _get_person_path(name)
    if not path.exists():
        raise PersonError(f"Nobody named {name!r} is enrolled. See `gazecaps faces list`.")
    # The profile is first, so that the command can be repeated if that fails.
    had_profile = ProfileStore().delete_profile(name)
    with lock_file(path, _LOCK_TIMEOUT_S):
        delete_with_partial_file(path)
    return had_profile


def _get_faces_directory() -> Path:
    return get_settings_directory() / "faces"


def _list_person_files() -> list[Path]:
    return list(_get_faces_directory().glob("[!.]*.npz"))


def _get_person_path(name: str) -> Path:
    digest = hashlib.sha256(normalise_name(name).encode()).hexdigest()
    return _get_faces_directory() / f"{digest[:32]}.npz"


def _write_person(person: EnrolledPerson, path: Path) -> None:
    record = _PersonRecord(_LATEST_FORMAT, person.name, person.face_images)
    fields = msgspec.structs.fields(record)
    arrays = {field.encode_name: getattr(record, field.name) for field in fields}
    with atomic_write(path, private=True) as partial_path:
        np.savez(partial_path, **arrays)


def _read_person(path: Path) -> EnrolledPerson:
    try:
        with np.load(path) as archive:
            values = {key: array if array.ndim else array.item() for key, array in archive.items()}
        if values["format"] > _LATEST_FORMAT:
            raise PersonError(
                f"{path} has format {values['format']}, from a newer gazecaps. The latest "
                f"supported format is {_LATEST_FORMAT}. Upgrade to use it."
            )
        record = msgspec.convert(values, _PersonRecord)
    except (msgspec.ValidationError, *NPZ_READ_ERRORS) as error:
        raise PersonError(f"{path} is damaged. Delete it, and enrol that person again.") from error
    return EnrolledPerson(record.name, record.face_images)
