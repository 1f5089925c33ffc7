"""The order in which a run iterates over a fixed set of images."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from gazecaps.export.training.settings import TrainingSettings


def iterate_batch_indices(
    dataset_size: int, settings: TrainingSettings, steps: range, part: int
) -> Iterator[NDArray[np.int64]]:
    """Yield the row indices of micro-batch `part` for each of `steps`, over shuffled epochs."""
    for step in steps:
        first_position = step * settings.batch + part * settings.part_size
        indices = []
        for position in range(first_position, first_position + settings.part_size):
            epoch, offset = divmod(position, dataset_size)
            indices.append(_get_epoch_permutation(dataset_size, settings.seed, epoch)[offset])
        yield np.array(indices)


@lru_cache(2)
def _get_epoch_permutation(dataset_size: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, epoch]).permutation(dataset_size)
