"""Describes the machine and the process that a benchmark runs on."""

import ctypes
import os
import platform
import re
import sys
from pathlib import Path

from gazecaps import __version__
from gazecaps.app.inference import nvidia, runtime


def describe_hardware() -> dict[str, str | int | None]:
    """Return the CPU's name and core count, the NVIDIA GPU's name, and the operating system."""
    gpu = nvidia.get_first_gpu()
    return {
        "cpu": _get_cpu_name(),
        "cores": os.cpu_count(),
        "gpu": gpu.name if gpu else None,
        "system": f"{platform.system()} {platform.machine()}",
    }


def describe_versions() -> dict[str, str]:
    """Return the versions of gazecaps, ONNX Runtime and Python."""
    return {
        "gazecaps": __version__,
        "onnxruntime": runtime.ONNXRUNTIME_VERSION,
        "python": platform.python_version(),
    }


def get_peak_memory_bytes() -> int:
    """Return the peak resident memory of this process."""
    if sys.platform == "linux":
        # On Linux, ru_maxrss would include the memory that the parent process had.
        status = Path("/proc/self/status").read_text(errors="replace")
        if match := re.search(r"VmHWM:\s*(\d+) kB", status):
            return 1024 * int(match[1])
    if sys.platform == "win32":
        counters = _ProcessMemoryCounters(cb=ctypes.sizeof(_ProcessMemoryCounters))
        current_process = ctypes.c_void_p(-1)
        get_memory_info = ctypes.windll.psapi.GetProcessMemoryInfo
        get_memory_info(current_process, ctypes.byref(counters), counters.cb)
        return counters.PeakWorkingSetSize
    else:
        import resource

        unit_bytes = 1 if sys.platform == "darwin" else 1024
        return unit_bytes * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


class _ProcessMemoryCounters(ctypes.Structure):
    """PROCESS_MEMORY_COUNTERS of the Windows API."""

    _fields_ = (
        ("cb", ctypes.c_uint32),
        ("PageFaultCount", ctypes.c_uint32),
        ("PeakWorkingSetSize", ctypes.c_size_t),
        ("unused_counters", ctypes.c_size_t * 7),
    )


def _get_cpu_name() -> str:
    if sys.platform == "linux":  # There, `platform.processor` returns only the architecture.
        cpu_info = Path("/proc/cpuinfo").read_text()
        if match := re.search(r"model name\s*: (.+)", cpu_info):
            return match[1]
    return platform.processor() or platform.machine()
