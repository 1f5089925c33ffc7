"""The process group of a run under `torchrun`. Otherwise the world size is 1."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
from torch import Tensor, distributed
from tqdm import tqdm

from gazecaps.app.errors import DeviceError
from gazecaps.app.inference.devices import Device

_CPU = torch.device("cpu")
# The other processes wait at a barrier while the main process prepares the portraits.
_COLLECTIVE_TIMEOUT = timedelta(days=1)


@dataclass(frozen=True, slots=True)
class DistributedContext:
    """This process's rank and device, and the number of processes."""

    rank: int = 0
    world_size: int = 1
    device: torch.device = _CPU

    @property
    def is_main_process(self) -> bool:
        """Whether this is the main process, which alone writes files and logs."""
        return self.rank == 0

    def log_message(self, message: str) -> None:
        """Print `message` in the main process, above any progress bar."""
        if self.is_main_process:
            tqdm.write(message)

    def wait_for_processes(self) -> None:
        """Block until all processes have called this method."""
        if self.world_size > 1:
            distributed.barrier()

    def compute_mean(self, value: Tensor) -> float:
        """Return the mean of the scalar `value` over all processes."""
        total = value.clone()
        if self.world_size > 1:
            distributed.all_reduce(total)
        return float(total) / self.world_size


SINGLE_PROCESS = DistributedContext()


@contextmanager
def init_distributed(device: Device) -> Iterator[DistributedContext]:
    """Select the torch device for `device`, and join the process group if there is one."""
    torch_device = _select_torch_device(device)
    if not distributed.is_torchelastic_launched():
        yield DistributedContext(device=torch_device)
        return
    backend = distributed.get_default_backend_for_device(torch_device)
    distributed.init_process_group(backend, timeout=_COLLECTIVE_TIMEOUT)
    try:
        yield DistributedContext(distributed.get_rank(), distributed.get_world_size(), torch_device)
    finally:
        distributed.destroy_process_group()


def _select_torch_device(device: Device) -> torch.device:
    """Return the CPU, or the GPU whose index is this process's local rank."""
    if device == "cuda" and not torch.cuda.is_available():
        raise DeviceError(
            "--device cuda is unavailable: torch cannot use CUDA. Install the NVIDIA driver and "
            "a CUDA build of torch (pytorch.org/get-started), or use --device cpu."
        )
    if device == "cpu" or not torch.cuda.is_available():
        return _CPU
    gpu = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    torch.cuda.set_device(gpu)
    return gpu
