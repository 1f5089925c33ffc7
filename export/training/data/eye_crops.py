"""Eye crops of real faces, in the pipeline's format, with gaze labels where known."""

import zipfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from gazecaps.app.errors import DataError
from gazecaps.app.gaze.normalise import EYES_CROP, normalise_face
from gazecaps.app.geometry import Floats, Image, direction_to_angles
from gazecaps.app.pipeline import Pipeline
from gazecaps.app.storage.files import atomic_write
from gazecaps.export.evaluation.labels import GazeLabel
from gazecaps.export.evaluation.metrics import estimate_nearest_face
from gazecaps.export.synthesis.augmentation import augment_eye_crops
from gazecaps.export.synthesis.fields import RandomStreams
from gazecaps.export.synthesis.renderer import GazeSampleBatch
from gazecaps.export.synthesis.transfer import upload_array
from gazecaps.export.training.data.pools import (
    concatenate_columns,
    get_max_chunk_size,
    interleave_rows,
)

WIDE_CROP = replace(EYES_CROP, width_px=128, height_px=56)
"""The eye crop with a margin, from which `jitter_crops` samples the network's input."""
_OPEN_LID_GAP_MM = 9.0


@dataclass(frozen=True, slots=True, eq=False)
class EyeCropDataset:
    """Arrays with one row per image. Angles are normalised pitch and yaw in radians.

    The field names are the keys of `photographs.npz`.
    """

    name: NDArray[np.str_]
    """The file name of a portrait, or the person or recording of a labelled frame."""
    image: Image
    head: Floats
    gaze: Floats
    """NaN in unlabelled rows."""

    def __len__(self) -> int:
        return len(self.name)

    def __getitem__(self, rows: NDArray[Any]) -> "EyeCropDataset":
        return EyeCropDataset(*(getattr(self, field.name)[rows] for field in fields(self)))

    @property
    def label_mask(self) -> NDArray[np.bool_]:
        """True for each row that has a gaze label."""
        return np.isfinite(self.gaze[:, 0])

    @classmethod
    def load(cls, path: Path) -> "EyeCropDataset":
        """Read the `.npz` file at `path`. Raise `DataError` if it is damaged."""
        try:
            with np.load(path) as arrays:
                return cls(**arrays)
        except (TypeError, ValueError, EOFError, zipfile.BadZipFile) as error:
            raise DataError(f"{path} is damaged. Delete it, and it will be rebuilt.") from error

    def save(self, path: Path) -> None:
        """Write the arrays atomically to the `.npz` file at `path`."""
        arrays = {field.name: getattr(self, field.name) for field in fields(self)}
        with atomic_write(path) as temporary_path:
            np.savez(temporary_path, **arrays)


class EyeCrop(NamedTuple):
    """One row of an `EyeCropDataset`."""

    name: str
    image: Image
    head: Floats
    gaze: Floats


def crop_faces(
    pipeline: Pipeline, named_images: Iterable[tuple[str, Image, GazeLabel | None]]
) -> list[EyeCrop]:
    """Crop the eyes of each image's nearest face. Skip faces whose eyes are closed or covered."""
    crops = []
    for name, image, label in named_images:
        face = estimate_nearest_face(pipeline, image, label.fov_deg if label else None)
        if face is None or face.gaze is None:
            continue
        head = face.head.with_eye_positions(face.eyes_cam_mm)
        view = normalise_face(image, head, face.camera, WIDE_CROP)
        gaze: Floats = np.full(2, np.nan)
        if label:
            direction_cam = label.compute_true_direction(face.origin_cam_mm)
            if direction_cam is None:
                raise DataError(
                    f"{label.row.location}: a screen target requires the column screen_w_mm."
                )
            gaze = direction_to_angles(view.norm_from_cam @ direction_cam)
        crops.append(EyeCrop(name, view.image, view.head_angles_rad, gaze))
    return crops


def stack_crops(crops: Sequence[EyeCrop]) -> EyeCropDataset:
    """Stack `crops` into a dataset. Raise `DataError` if there are none."""
    if not crops:
        raise DataError("No face with open eyes was detected in any input image.")
    return EyeCropDataset(*map(np.array, zip(*crops, strict=True)))


class AugmentedPairSampler:
    """Stores the images of `crops` on `device`, and samples augmented pairs from them."""

    def __init__(self, crops: EyeCropDataset, device: torch.device) -> None:
        self._crops = crops
        self._device = device
        self._images = torch.from_numpy(crops.image).to(device)
        # A warp changes the gaze by an unknown amount, so labelled images are not warped.
        self._warp = not crops.label_mask.any()

    def __len__(self) -> int:
        return len(self._crops)

    def sample_pairs(self, count: int, seed: Sequence[int]) -> GazeSampleBatch:
        """Return `count` rows, in pairs that show one image through two simulated cameras."""
        rng = np.random.default_rng(seed)
        pair_count = count // 2
        chunk_size = get_max_chunk_size(WIDE_CROP, self._device)
        chunks = []
        for chunk_index, first_pair in enumerate(range(0, pair_count, chunk_size)):
            indices = rng.integers(len(self), size=min(chunk_size, pair_count - first_pair))
            chunks.append(self._augment_twice(indices, [*seed, chunk_index]))
        image, clean, covered, angles = concatenate_columns(chunks)
        return GazeSampleBatch(
            image=image,
            head=angles[:, :2],
            gaze=angles[:, 2:],
            eye_points_mm=angles.new_zeros(count, 2, 3, 2),
            lid_gap_mm=angles.new_full((count, 2), _OPEN_LID_GAP_MM),
            covered=covered,
            spectacles=angles.new_zeros(count, dtype=torch.bool),
            clean=clean,
        )

    def _augment_twice(self, indices: NDArray[np.int64], seed: Sequence[int]) -> list[torch.Tensor]:
        """Return the columns of `AugmentedCrops` and the head and gaze angles, in pairs of rows."""
        images = self._images.index_select(0, upload_array(indices, self._device))
        head = self._crops.head[indices]
        angles = np.hstack([head, self._crops.gaze[indices]], dtype=np.float32)
        device_angles = upload_array(angles, self._device)
        views = []
        for reseeded in ((), ("moment", "camera", "frame")):
            streams = RandomStreams.from_seed(seed, len(indices), self._device, *reseeded)
            augmented = augment_eye_crops(images, head, WIDE_CROP, streams, self._warp)
            views.append([*augmented, device_angles])
        return interleave_rows(*views)


def crop_margins(images: torch.Tensor) -> torch.Tensor:
    """Convert `images` from `WIDE_CROP` to `EYES_CROP` by removing the margin around each eye."""
    margin_px = (WIDE_CROP.height_px - EYES_CROP.height_px) // 2
    halves = images.unflatten(2, (2, -1))
    return halves[:, margin_px:-margin_px, :, margin_px:-margin_px].flatten(2, 3)
