"""Uniform subsampling of a sequence."""

import numpy as np
from numpy.typing import NDArray


def select_evenly_spaced_indices(length: int, max_count: int) -> NDArray[np.integer]:
    """Return up to `max_count` evenly spaced indices below `length`, including both ends.

    >>> select_evenly_spaced_indices(3, 5).tolist()
    [0, 1, 2]
    >>> select_evenly_spaced_indices(10, 4).tolist()
    [0, 3, 6, 9]
    """
    return np.linspace(0, length - 1, min(length, max_count)).round().astype(int)
