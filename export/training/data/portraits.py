"""Loads the portraits of a run, and splits them by person into training and validation sets."""

import zlib
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import cv2
import numpy as np
import torch
from tqdm import tqdm

from gazecaps.app.errors import DataError
from gazecaps.app.gaze.normalise import CropSpec
from gazecaps.app.geometry import Floats, Image
from gazecaps.export.datasets.layouts import SUPPORTED_DATASETS_TEXT
from gazecaps.export.synthesis.portrait_sampler import PortraitSampler
from gazecaps.export.synthesis.portraits import PortraitDataset
from gazecaps.export.synthesis.renderer import GazeSampleBatch
from gazecaps.export.training.data.pools import render_pool
from gazecaps.export.training.data.preparation import prepare_directory
from gazecaps.export.training.distributed import DistributedContext

_HOLD_OUT_INTERVAL = 10
_NEAR_DUPLICATE_SIMILARITY = 0.73
_TEXTURE_SPAN_MM_BY_CROP_KIND = {"eyes": 145.0, "face": 200.0}


def load_portraits(
    source: Path, crop: CropSpec, output_directory: Path, dist: DistributedContext
) -> PortraitDataset:
    """Load `source`, which is a file of prepared portraits or a directory of photographs.

    A directory is prepared once, into `portraits.npz` in `output_directory`.
    """
    prepared_path = source if source.is_file() else output_directory / "portraits.npz"
    required_span_mm = _TEXTURE_SPAN_MM_BY_CROP_KIND[crop.kind]
    if dist.is_main_process and not prepared_path.exists():
        _prepare_portraits(source, required_span_mm).save(prepared_path)
    dist.wait_for_processes()

    portraits = PortraitDataset.load(prepared_path)
    if source.is_dir() and not all((source / name).exists() for name in portraits.name):
        raise DataError(
            f"{output_directory} contains a run on portraits that are not in {source}. "
            "Choose another --out."
        )
    if portraits.span_mm < required_span_mm:
        raise DataError(
            f"{prepared_path} was prepared for `fast`: its textures span {portraits.span_mm:.0f} "
            f"mm, and `paper` requires {required_span_mm:.0f} mm. Pass the directory of portraits "
            "and another --out."
        )
    return portraits


def get_subject_id(file_name: str) -> str:
    """Return the stem of `file_name` up to its last underscore, which identifies the person."""
    return PurePosixPath(file_name).stem.rsplit("_", 1)[0]


def is_held_out(file_name: str) -> bool:
    """Return whether the person in `file_name` is in the validation set (10% of people).

    >>> is_held_out("studio/017_neutral.jpg") == is_held_out("studio/017_smiling.jpg")
    True
    """
    return zlib.crc32(get_subject_id(file_name).encode()) % _HOLD_OUT_INTERVAL == 0


def split_portraits(portraits: PortraitDataset) -> tuple[PortraitDataset, PortraitDataset]:
    """Return the training and validation sets. Validation omits near-duplicates of training."""
    is_validation = np.array([is_held_out(name) for name in portraits.name])
    if is_validation.all():  # There are too few people to hold any out.
        is_validation[:] = False
    descriptors = np.array([_compute_descriptor(texture) for texture in portraits.texture])
    similarities = descriptors[is_validation] @ descriptors[~is_validation].T
    is_duplicate = similarities.max(1) > _NEAR_DUPLICATE_SIMILARITY
    validation_indices = np.flatnonzero(is_validation)[~is_duplicate]
    return portraits[~is_validation], portraits[validation_indices]


def render_samples(
    portraits: PortraitDataset,
    crop: CropSpec,
    count: int,
    seed: Sequence[int],
    device: torch.device,
    paired: bool = True,
) -> GazeSampleBatch:
    """Upload `portraits` and call `render_pool` once. For repeated calls, keep a sampler."""
    return render_pool(PortraitSampler(portraits, device), crop, count, seed, paired)


def _prepare_portraits(directory: Path, span_mm: float) -> PortraitDataset:
    """Prepare the photographs in `directory`, and log how many were rejected for each reason."""
    portraits, rejection_counts = prepare_directory(directory, span_mm)
    rejections = ", ".join(f"{count} {reason}" for reason, count in rejection_counts.most_common())
    if not portraits:
        raise DataError(
            f"{directory} contains no usable portrait ({rejections or 'no images'}), "
            f"and is not {SUPPORTED_DATASETS_TEXT}."
        )
    tqdm.write(f"Using {len(portraits)} portraits. Rejected: {rejections or 'none'}.")
    return PortraitDataset.concatenate(portraits)


def _compute_descriptor(texture: Image) -> Floats:
    """Return the high-pass filtered `texture` as a unit vector, to compare aligned faces."""
    thumbnail = cv2.resize(texture, (48, 48), interpolation=cv2.INTER_AREA)
    grey = thumbnail.mean(2, dtype=np.float32)
    high_pass = (grey - cv2.GaussianBlur(grey, (0, 0), 2)).ravel()
    return high_pass / (np.linalg.norm(high_pass) + 1e-6)
