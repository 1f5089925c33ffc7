"""Device selection, with a mock GPU."""

import os
import re
from types import SimpleNamespace

import numpy as np
import pytest

from gazecaps.app.errors import DeviceError, ModelError
from gazecaps.app.gaze.model import GazeModel, make_probe_inputs
from gazecaps.app.inference import device_timing, devices, nvidia, runtime

MOCK_GPU = nvidia.NvidiaGpu("Mock GPU", (8, 6))
PROVIDERS_BY_DEVICE = {
    "cuda": "CUDAExecutionProvider",
    "cuda-graph": "CUDAExecutionProvider",
    "tensorrt": "TensorrtExecutionProvider",
    "coreml": "CoreMLExecutionProvider",
    "directml": "DmlExecutionProvider",
}
CPU_RUN_DURATION_S = 0.001


@pytest.fixture
def mock_network(monkeypatch):
    """Simulate a GPU, and return the network class whose attributes control its behaviour."""
    clock = SimpleNamespace(time_s=0.0)

    def read_clock():
        clock.time_s += CPU_RUN_DURATION_S
        return clock.time_s

    class MockGpuNetwork(runtime.OnnxNetwork):
        provider = devices.CUDA_PROVIDER
        output_offsets = None
        raises_error = False
        run_duration_s = 0.0001
        instance_count = 0

        def __init__(self, path, backend, batch_size):
            super().__init__(path, batch_size=batch_size)
            self.requested_backend = backend
            MockGpuNetwork.instance_count += 1

        def __call__(self, **inputs):
            if self.raises_error:
                raise ModelError("cuDNN failure")
            outputs = super().__call__(**inputs)
            clock.time_s += self.run_duration_s - CPU_RUN_DURATION_S
            offsets = self.output_offsets or {}
            return {name: output + offsets.get(name, 0) for name, output in outputs.items()}

    monkeypatch.setattr(nvidia, "get_first_gpu", lambda: MOCK_GPU)
    monkeypatch.setattr(runtime.ort, "get_available_providers", PROVIDERS_BY_DEVICE.values)
    monkeypatch.setattr(runtime.ort, "preload_dlls", lambda: None)
    monkeypatch.setattr(device_timing, "perf_counter", read_clock)
    monkeypatch.setattr(runtime, "OnnxNetwork", MockGpuNetwork)
    return MockGpuNetwork


def test_auto_selects_working_gpu_and_cpu_ignores_it(mock_network):
    assert GazeModel(device="auto").provider == devices.CUDA_PROVIDER
    assert GazeModel(device="cpu").provider == runtime.CPU_PROVIDER


@pytest.mark.parametrize(
    ("attribute", "value", "message"),
    [
        ("provider", runtime.CPU_PROVIDER, r"load its libraries.*onnxruntime-gpu\[cuda,cudnn\]"),
        ("raises_error", True, r"cuDNN failure.*pip install"),
        ("output_offsets", {"gaze": 0.01}, "differ from the CPU's"),
        ("output_offsets", {"gaze": float("nan")}, "differ from the CPU's"),
        ("output_offsets", {"eye_points_mm": 2.0}, "differ from the CPU's"),
    ],
)
def test_faulty_gpu_raises_for_cuda_and_falls_back_for_auto(
    mock_network, attribute, value, message
):
    setattr(mock_network, attribute, value)
    with pytest.raises(DeviceError, match=message):
        GazeModel(device="cuda")
    model = GazeModel(device="auto")
    assert model.provider == runtime.CPU_PROVIDER
    assert re.fullmatch(f"Using the CPU. .*{message}.*", model.device_message)


def test_auto_caches_timing_of_slower_gpu(mock_network, home_directory, monkeypatch):
    mock_network.run_duration_s = 0.003
    for _ in range(2):
        model = GazeModel(device="auto")
        assert model.provider == runtime.CPU_PROVIDER
        assert mock_network.instance_count == 1
        assert "1.00 ms on the CPU, and 3.00 ms on the Mock GPU" in model.device_message
    assert GazeModel(device="cuda").provider == devices.CUDA_PROVIDER

    mock_network.run_duration_s = 0.0001
    monkeypatch.setattr(nvidia, "get_first_gpu", lambda: nvidia.NvidiaGpu("New GPU", (12, 0)))
    assert GazeModel(device="auto").device_message.startswith("Using the New GPU")


def test_auto_ignores_corrupt_timing_cache(mock_network, home_directory):
    home_directory.mkdir()
    (home_directory / "devices.json").write_text("[1, 2")
    assert GazeModel(device="auto").provider == devices.CUDA_PROVIDER


@pytest.mark.parametrize("capability", [(5, 2), (6, 1), (7, 0), (10, 0)])
def test_unsupported_gpu_gets_no_install_hint(mock_network, monkeypatch, capability):
    monkeypatch.setattr(nvidia, "get_first_gpu", lambda: nvidia.NvidiaGpu("Old GPU", capability))
    mock_network.provider = runtime.CPU_PROVIDER
    message = GazeModel(device="auto").device_message
    assert "no kernels for the Old GPU" in message
    assert "pip" not in message


def test_gpu_runs_one_batch_size_for_any_face_count(mock_network):
    reference = GazeModel(device="cpu")
    network = GazeModel(device="cuda").network
    batch_sizes = set()
    run_batch = network._run_batch

    def record_batch_size(inputs):
        batch_sizes.add(len(inputs["image"]))
        return run_batch(inputs)

    network._run_batch = record_batch_size
    for face_count in (1, 3, 6):
        inputs = make_probe_inputs(reference.crop, face_count)
        expected = reference.network(**inputs)["gaze"]
        np.testing.assert_allclose(network(**inputs)["gaze"], expected, atol=1e-5)
    assert batch_sizes == {1}


def test_nvidia_dll_directories_are_added_to_path_once_on_windows(tmp_path, monkeypatch):
    directories = [tmp_path / "nvidia/cu13/bin/x86_64", tmp_path / "nvidia/cudnn/bin"]
    for directory in directories:
        directory.mkdir(parents=True)
        (directory / "library.dll").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PATH", "existing")
    monkeypatch.setattr(nvidia, "sys", SimpleNamespace(platform="win32"))
    for _ in range(2):
        nvidia.add_libraries_to_path()
    assert os.environ["PATH"].split(os.pathsep)[-1] == "existing"
    assert [os.environ["PATH"].count(str(directory)) for directory in directories] == [1, 1]


def test_auto_requests_cuda_backend(mock_network):
    assert GazeModel(device="auto").network.requested_backend.label == "GPU (CUDA)"


@pytest.mark.parametrize(("device", "provider"), PROVIDERS_BY_DEVICE.items())
def test_named_device_requires_its_provider_to_be_active(mock_network, device, provider):
    mock_network.provider = provider
    backend = GazeModel(device=device).network.requested_backend
    assert next(iter(backend.providers)) == provider
    mock_network.provider = runtime.CPU_PROVIDER
    with pytest.raises(DeviceError, match=provider):
        GazeModel(device=device)


def test_device_that_replays_stale_outputs_is_rejected(mock_network):
    run_network = mock_network.__call__
    all_outputs = []

    def return_first_outputs(self, **inputs):
        all_outputs.append(run_network(self, **inputs))
        return all_outputs[0]

    mock_network.__call__ = return_first_outputs
    with pytest.raises(DeviceError, match="differ from the CPU's"):
        GazeModel(device="cuda-graph")


def test_without_gpu_auto_has_no_message_and_cuda_raises(monkeypatch):
    monkeypatch.setattr(nvidia, "get_first_gpu", lambda: None)
    assert GazeModel(device="auto").device_message is None
    with pytest.raises(DeviceError, match="No NVIDIA GPU"):
        GazeModel(device="cuda")


@pytest.mark.skipif(nvidia.get_first_gpu() is not None, reason="requires a machine without a GPU")
def test_silent_cpu_fallback_of_onnx_runtime_is_detected(monkeypatch, capfd):
    monkeypatch.setattr(nvidia, "get_first_gpu", lambda: MOCK_GPU)
    with pytest.raises(DeviceError, match="pip install"):
        GazeModel(device="cuda")
    assert capfd.readouterr() == ("", "")


@pytest.mark.skipif(nvidia.get_first_gpu() is None, reason="requires an NVIDIA GPU")
@pytest.mark.parametrize("device", ["cuda", "cuda-graph"])
def test_real_gpu_matches_cpu(device):
    assert GazeModel(device=device).provider == devices.CUDA_PROVIDER
