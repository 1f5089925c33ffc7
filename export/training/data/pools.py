"""Renders pools of training samples in chunks, and stores them on the device."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from gazecaps.app.gaze.normalise import CropSpec
from gazecaps.export.synthesis.fields import RandomStreams
from gazecaps.export.synthesis.portrait_sampler import PortraitSampler
from gazecaps.export.synthesis.renderer import GazeSampleBatch, render_batch

# The random stream that differs within a pair, for consecutive chunks.
_RESEEDED_STREAMS = ("moment", "frame", "moment", "camera")
# A CPU is fastest when a chunk's fields fit its cache, and a GPU when it launches few kernels.
_CPU_CHUNK_PX = 175_000
_GPU_CHUNK_PX = 64 * _CPU_CHUNK_PX
_MIN_CHUNK_SIZE = 8


def get_max_chunk_size(crop: CropSpec, device: torch.device) -> int:
    """Return the maximum number of images of `crop` per chunk on `device`."""
    chunk_px = _CPU_CHUNK_PX if device.type == "cpu" else _GPU_CHUNK_PX
    return max(chunk_px // (crop.width_px * crop.height_px), _MIN_CHUNK_SIZE)


def choose_chunk_size(pair_count: int, crop: CropSpec, device: torch.device) -> int:
    """Return a chunk size that gives each kind of pair the same fraction on every device."""
    cycle_length = len(_RESEEDED_STREAMS)
    cycle_count = math.ceil(pair_count / (cycle_length * get_max_chunk_size(crop, device)))
    balanced_size = math.ceil(pair_count / (cycle_length * cycle_count))
    return max(balanced_size, get_max_chunk_size(crop, torch.device("cpu")))


def render_pool(
    sampler: PortraitSampler, crop: CropSpec, count: int, seed: Sequence[int], paired: bool = True
) -> GazeSampleBatch:
    """Render `count` samples on the device of `sampler`.

    If `paired` is true, rows 0 and 1 show the same person, as do rows 2 and 3, and so on.
    """
    person_count = math.ceil(count / 2) if paired else count
    chunk_size = choose_chunk_size(person_count, crop, sampler.device)
    chunks: list[Sequence[Tensor]] = []
    for chunk_index, first_person in enumerate(range(0, person_count, chunk_size)):
        size = min(chunk_size, person_count - first_person)
        chunk_seed = [*seed, chunk_index]
        streams = RandomStreams.from_seed(chunk_seed, size, sampler.device)
        chunk: Sequence[Tensor] = render_batch(sampler, crop, streams)
        if paired:
            reseeded = _RESEEDED_STREAMS[chunk_index % len(_RESEEDED_STREAMS)]
            streams = RandomStreams.from_seed(chunk_seed, size, sampler.device, reseeded, "frame")
            chunk = interleave_rows(chunk, render_batch(sampler, crop, streams))
        chunks.append(chunk)
    return GazeSampleBatch(*(column[:count] for column in concatenate_columns(chunks)))


def interleave_rows(first: Sequence[Tensor], second: Sequence[Tensor]) -> list[Tensor]:
    """Return columns whose even rows are from `first` and whose odd rows are from `second`."""
    return [torch.stack(pair, 1).flatten(0, 1) for pair in zip(first, second, strict=True)]


def concatenate_columns(chunks: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    """Concatenate the corresponding columns of `chunks`."""
    return [torch.cat(column) for column in zip(*chunks, strict=True)]


def select_rows(columns: Sequence[Tensor], indices: Tensor) -> list[Tensor]:
    """Return the rows at `indices` of each column. `indices` must be on the columns' device."""
    return [column.index_select(0, indices) for column in columns]


def drop_clean_images(samples: GazeSampleBatch) -> GazeSampleBatch:
    """Return `samples` with an empty `clean` column, which halves their memory."""
    return samples._replace(clean=samples.clean.new_empty(len(samples.clean), 0))
