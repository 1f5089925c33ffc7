"""Measures a model's latency on the CPU and on the GPU, and caches the result on disk."""

from contextlib import suppress
from pathlib import Path
from statistics import median
from time import perf_counter

import msgspec

from gazecaps.app.inference.runtime import OnnxNetwork, Tensors
from gazecaps.app.storage.directories import get_settings_directory
from gazecaps.app.storage.files import atomic_write

_WARM_UP_RUN_COUNT = 3
_TIMED_RUN_COUNT = 15
# A GPU that idles between a camera's frames is slower than in consecutive runs.
_MIN_GPU_SPEEDUP = 1.25


class DeviceTiming(msgspec.Struct, frozen=True, array_like=True):
    """The median latency of a model on each device. It is stored as [cpu_ms, gpu_ms]."""

    cpu_ms: float
    gpu_ms: float

    @property
    def is_gpu_faster(self) -> bool:
        return self.gpu_ms * _MIN_GPU_SPEEDUP < self.cpu_ms

    def describe_choice(self, gpu_name: str) -> str:
        """Return a message that names the selected device and both latencies."""
        device_name = gpu_name if self.is_gpu_faster else "CPU"
        return (
            f"Using the {device_name}: this model takes {self.cpu_ms:.2f} ms on the CPU, "
            f"and {self.gpu_ms:.2f} ms on the {gpu_name}."
        )


def measure_timing(
    cpu_network: OnnxNetwork, gpu_network: OnnxNetwork, inputs: Tensors
) -> DeviceTiming:
    """Run both networks alternately on `inputs`, and return their median latencies."""
    cpu_times_ms = []
    gpu_times_ms = []
    for _ in range(_WARM_UP_RUN_COUNT + _TIMED_RUN_COUNT):
        cpu_times_ms.append(_measure_run_ms(cpu_network, inputs))
        gpu_times_ms.append(_measure_run_ms(gpu_network, inputs))
    return DeviceTiming(
        cpu_ms=median(cpu_times_ms[_WARM_UP_RUN_COUNT:]),
        gpu_ms=median(gpu_times_ms[_WARM_UP_RUN_COUNT:]),
    )


def load_cached_timing(cache_key: str) -> DeviceTiming | None:
    """Return the timing that was saved under `cache_key`, or None."""
    return _read_cache().get(cache_key)


def save_cached_timing(cache_key: str, timing: DeviceTiming) -> None:
    """Save `timing` under `cache_key`. If that fails, the next run measures again."""
    with suppress(OSError), atomic_write(_get_cache_path()) as temporary_path:
        temporary_path.write_bytes(msgspec.json.encode(_read_cache() | {cache_key: timing}))


def _measure_run_ms(network: OnnxNetwork, inputs: Tensors) -> float:
    start_s = perf_counter()
    network(**inputs)
    return 1000 * (perf_counter() - start_s)


def _read_cache() -> dict[str, DeviceTiming]:
    """Return the cached timings by key. A missing or invalid file counts as empty."""
    try:
        return msgspec.json.decode(_get_cache_path().read_bytes(), type=dict[str, DeviceTiming])
    except (OSError, ValueError, msgspec.DecodeError):
        return {}


def _get_cache_path() -> Path:
    return get_settings_directory() / "devices.json"
