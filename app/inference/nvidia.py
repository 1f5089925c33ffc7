"""Queries the NVIDIA driver, and locates the libraries in NVIDIA's wheels."""

import ctypes
import os
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

# Values of the driver API's CUdevice_attribute.
_COMPUTE_CAPABILITY_MAJOR = 75
_COMPUTE_CAPABILITY_MINOR = 76


@dataclass(frozen=True, slots=True)
class NvidiaGpu:
    name: str
    compute_capability: tuple[int, int]
    cuda_version: int = 0
    """The newest CUDA version that the driver supports, as 1000 * major + 10 * minor."""

    @property
    def has_kernels(self) -> bool:
        """Whether ONNX Runtime's GPU wheel has kernels for this GPU. The wheel contains no PTX."""
        supported_majors = (8, 12) if sys.platform == "win32" else (8, 9, 12)
        return self.compute_capability == (7, 5) or self.compute_capability[0] in supported_majors


def get_first_gpu() -> NvidiaGpu | None:
    """Return CUDA device 0, or None if there is no driver or the driver reports an error."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    device = ctypes.c_int()
    version = ctypes.c_int()
    major = ctypes.c_int()
    minor = ctypes.c_int()
    name = ctypes.create_string_buffer(256)
    error_code = (
        driver.cuInit(0)
        or driver.cuDriverGetVersion(ctypes.byref(version))
        or driver.cuDeviceGet(ctypes.byref(device), 0)
        or driver.cuDeviceGetName(name, len(name), device)
        or driver.cuDeviceGetAttribute(ctypes.byref(major), _COMPUTE_CAPABILITY_MAJOR, device)
        or driver.cuDeviceGetAttribute(ctypes.byref(minor), _COMPUTE_CAPABILITY_MINOR, device)
    )
    if error_code:
        return None
    return NvidiaGpu(name.value.decode(), (major.value, minor.value), version.value)


def add_libraries_to_path() -> None:
    """On Windows, prepend the DLL directories of NVIDIA's wheels to PATH.

    cuDNN loads its sub-libraries by file name, and ONNX Runtime preloads only some of them.
    """
    if sys.platform == "win32" and (package := find_spec("nvidia")):
        package_directories = map(Path, package.submodule_search_locations or ())
        dll_directories = {
            str(dll_path.parent)
            for directory in package_directories
            for dll_path in directory.glob("*/bin/**/*.dll")
        }
        path_entries = os.environ.get("PATH", "").split(os.pathsep)
        new_entries = sorted(dll_directories.difference(path_entries))
        os.environ["PATH"] = os.pathsep.join([*new_entries, *path_entries])
