"""Selects the device for a model. Every other device must first reproduce the CPU's outputs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, get_args

from gazecaps.app.errors import DeviceError, ModelError, OptionError
from gazecaps.app.inference import device_timing, nvidia, runtime
from gazecaps.app.inference.runtime import Backend, OnnxNetwork, Tensors

Device = Literal["auto", "cpu", "cuda", "cuda-graph", "tensorrt", "coreml", "directml"]

CUDA_PROVIDER = "CUDAExecutionProvider"
CUDA_INSTALL_COMMAND = 'pip install "onnxruntime-gpu[cuda,cudnn]"'

# TF32 rounds the operands of products to 10 bits, so its outputs would differ from the CPU's.
_CUDA_OPTIONS = {"cudnn_conv_algo_search": "HEURISTIC", "use_tf32": "0"}
BACKENDS = {
    "cuda": Backend("GPU (CUDA)", {CUDA_PROVIDER: _CUDA_OPTIONS}),
    "cuda-graph": Backend(
        "GPU (CUDA graph)",
        {CUDA_PROVIDER: _CUDA_OPTIONS | {"enable_cuda_graph": "1"}},
        buffer_device="cuda",
    ),
    "tensorrt": Backend(
        "GPU (TensorRT)", {"TensorrtExecutionProvider": {}, CUDA_PROVIDER: _CUDA_OPTIONS}
    ),
    "coreml": Backend("Core ML", {"CoreMLExecutionProvider": {"ModelFormat": "MLProgram"}}),
    "directml": Backend("GPU (DirectML)", {"DmlExecutionProvider": {}}),
}
"""The backend of each device other than the CPU."""
_AUTO_GPU_DEVICE = "cuda"

_CUDA_INSTALL_HINT = f"Run: {CUDA_INSTALL_COMMAND} (CUDA 13 needs NVIDIA driver 580 or newer)"
_REPLACE_PACKAGE_HINT = (
    f"Run: pip uninstall -y onnxruntime onnxruntime-gpu && {CUDA_INSTALL_COMMAND}"
)
_INSTALL_HINTS = {
    "cuda": _CUDA_INSTALL_HINT,
    "cuda-graph": _CUDA_INSTALL_HINT,
    "tensorrt": "Install NVIDIA's TensorRT, or use --device cuda.",
    "coreml": "It is included in the onnxruntime package on macOS.",
    "directml": "On Windows, replace the package with onnxruntime-directml.",
}


@dataclass(frozen=True, slots=True, eq=False)
class DeviceProbe:
    """A model on the CPU, with the callback and inputs to validate and time another device."""

    cpu_network: OnnxNetwork
    matches_cpu: Callable[[OnnxNetwork], bool]
    """Runs a network on test inputs, and returns whether its outputs equal the CPU's."""
    timing_inputs: Tensors
    """One batch of the size that the model will run with."""
    cache_key: str
    """The properties of the model that determine its speed."""


def choose_device(probe: DeviceProbe, device: Device) -> tuple[OnnxNetwork, str | None]:
    """Return the network for `device`, and the reason for the choice if `auto` found a GPU.

    Raises:
        OptionError: `device` is not a device name.
        DeviceError: `device` is not `auto`, and is unavailable or gives incorrect outputs.
    """
    if device not in get_args(Device):
        raise OptionError(f"device must be one of {', '.join(get_args(Device))}, got {device!r}.")
    if device in BACKENDS:
        return _open_device(probe, device), None
    if device == "auto" and (gpu := nvidia.get_first_gpu()):
        return _choose_faster_device(probe, gpu)
    return probe.cpu_network, None


def _choose_faster_device(probe: DeviceProbe, gpu: nvidia.NvidiaGpu) -> tuple[OnnxNetwork, str]:
    """Return the faster of the CPU and GPU networks, and a message that explains the choice."""
    cache_key = f"{gpu}, {_AUTO_GPU_DEVICE}, {runtime.ONNXRUNTIME_VERSION}, {probe.cache_key}"
    timing = device_timing.load_cached_timing(cache_key)
    if timing is not None and not timing.is_gpu_faster:
        return probe.cpu_network, timing.describe_choice(gpu.name)
    try:
        gpu_network = _open_device(probe, _AUTO_GPU_DEVICE)
    except DeviceError as error:
        return probe.cpu_network, f"Using the CPU. {error}"
    if timing is None:
        timing = device_timing.measure_timing(probe.cpu_network, gpu_network, probe.timing_inputs)
        device_timing.save_cached_timing(cache_key, timing)
    network = gpu_network if timing.is_gpu_faster else probe.cpu_network
    return network, timing.describe_choice(gpu.name)


def _open_device(probe: DeviceProbe, device: str) -> OnnxNetwork:
    """Return the validated network on `device`, or raise a `DeviceError` that names the cause."""
    if CUDA_PROVIDER not in BACKENDS[device].providers:
        return _load_validated_network(probe, device)
    gpu = nvidia.get_first_gpu()
    if gpu is None:
        raise DeviceError(
            "No NVIDIA GPU was found. Install its driver (nvidia-smi must list the GPU), "
            "or use --device cpu."
        )
    try:
        # Loading is attempted even without kernels in the wheel, which a custom build may have.
        return _load_validated_network(probe, device)
    except DeviceError as error:
        if gpu.has_kernels:
            raise
        major, minor = gpu.compute_capability
        raise DeviceError(
            f"ONNX Runtime has no kernels for the {gpu.name} (compute capability {major}.{minor}). "
            "Use --device cpu."
        ) from error


def _load_validated_network(probe: DeviceProbe, device: str) -> OnnxNetwork:
    """Load the model on `device`, and check its active provider and its outputs."""
    backend = BACKENDS[device]
    install_hint = _INSTALL_HINTS[device]
    provider = next(iter(backend.providers))
    uses_cuda = CUDA_PROVIDER in backend.providers
    if provider not in runtime.get_installed_providers():
        hint = _REPLACE_PACKAGE_HINT if uses_cuda else install_hint
        raise DeviceError(f"This ONNX Runtime build has no {provider}. {hint}")
    if uses_cuda:
        nvidia.add_libraries_to_path()
        runtime.load_nvidia_libraries()
    try:
        batch_size = len(probe.timing_inputs["image"])
        network = runtime.OnnxNetwork(probe.cpu_network.path, backend, batch_size=batch_size)
        if network.provider != provider:
            raise DeviceError(f"{provider} could not load its libraries. {install_hint}")
        outputs_match = probe.matches_cpu(network)
    except ModelError as error:
        reason = runtime.summarise_error(error.__cause__ or error)
        raise DeviceError(f"--device {device} failed ({reason}). {install_hint}") from error
    if not outputs_match:
        raise DeviceError(
            f"The outputs of --device {device} differ from the CPU's on test inputs. "
            "Update the driver, or use --device cpu."
        )
    return network
