"""Host-to-device transfers that do not block the host.

A plain `Tensor.to`, `Tensor.new_tensor` or indexing with a list waits for all queued GPU work.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def upload_array(array: NDArray[Any], device: torch.device) -> Tensor:
    """Copy `array` to `device` asynchronously. On the CPU, the result shares its memory."""
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


@cache
def get_constant(values: tuple[Any, ...], device: torch.device) -> Tensor:
    """Return the nested tuple `values` as a cached float32 tensor, which must not be modified."""
    return upload_array(np.array(values, np.float32), device)
