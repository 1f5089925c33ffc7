"""An exported gaze model, loaded on a device and validated against the CPU."""

from functools import partial
from pathlib import Path

import cv2
import numpy as np

from gazecaps.app.errors import ModelError
from gazecaps.app.gaze.model_info import ModelInfo, get_signature, read_model_info
from gazecaps.app.gaze.model_lookup import resolve_model_path
from gazecaps.app.gaze.normalise import CropSpec
from gazecaps.app.geometry import Floats, compute_angular_errors_deg
from gazecaps.app.inference.devices import Device, DeviceProbe, choose_device
from gazecaps.app.inference.runtime import OnnxNetwork, Tensors

DEFAULT_MODEL_PATH = resolve_model_path("fast")

_FLOAT32_TOLERANCE_DEG = 0.05
_QUANTISED_TOLERANCE_DEG = 1.0
_AUXILIARY_OUTPUT_TOLERANCE = 0.02
"""Absolute and relative, for the outputs other than the gaze."""
_OPTIONAL_OUTPUTS = {"features"}


class GazeModel:
    """A gaze network and its metadata. Any number of threads may share an instance.

    Attributes:
        info: The metadata in the model file.
        crop: The input crop that the network expects.
        batch_size: The number of faces in each run on a GPU.
        network: The network on the selected device.
        device_message: The reason for the choice of device, if `auto` found an NVIDIA GPU.
    """

    def __init__(
        self,
        path: Path = DEFAULT_MODEL_PATH,
        device: Device = "auto",
        thread_count: int = 1,
        batch_size: int = 1,
    ) -> None:
        """Load the ONNX file `path` on `device`.

        `thread_count` and `batch_size` apply only to whole-face models. An eye model is too small
        to gain from threads, and the tracker needs its outputs before the next frame.

        Raises:
            ModelError: The file is not a usable gaze model.
            DeviceError: `device` is unavailable, or gives incorrect outputs.
        """
        cpu_network = OnnxNetwork(path)
        self.info = read_model_info(cpu_network.metadata, path)
        self.crop = self.info.crop
        self.thread_count = 1 if self.crop.is_eye_crop else thread_count
        self.batch_size = 1 if self.crop.is_eye_crop else batch_size
        if self.thread_count > 1:
            del cpu_network  # Release its memory first.
            cpu_network = OnnxNetwork(path, thread_count=self.thread_count)
        _check_output_names(cpu_network, self.crop)

        cache_key = (
            f"{self.info.fingerprint}, {self.info.precision}, "
            f"{self.thread_count}, {self.batch_size}"
        )
        timing_inputs = make_probe_inputs(self.crop, self.batch_size)
        matches_cpu = partial(_matches_reference, cpu_network, self.info)
        probe = DeviceProbe(cpu_network, matches_cpu, timing_inputs, cache_key)
        self.network, self.device_message = choose_device(probe, device)

    @property
    def provider(self) -> str:
        """The active ONNX Runtime provider."""
        return self.network.provider

    @property
    def device_name(self) -> str:
        """The name of the device, for messages."""
        return self.network.backend.label


def _check_output_names(network: OnnxNetwork, crop: CropSpec) -> None:
    """Run `network` once, and raise a `ModelError` if a required output is missing."""
    outputs = network(**make_probe_inputs(crop, 1))
    _, expected_outputs = get_signature(crop)
    if missing_names := expected_outputs.keys() - outputs.keys() - _OPTIONAL_OUTPUTS:
        raise ModelError(
            f"{network.path} lacks the required output {min(missing_names)}. Export it again."
        )


def _matches_reference(reference: OnnxNetwork, info: ModelInfo, network: OnnxNetwork) -> bool:
    """Return whether all outputs of `network` are within tolerance of those of `reference`."""
    is_float32 = info.precision == "float32"
    tolerance_deg = _FLOAT32_TOLERANCE_DEG if is_float32 else _QUANTISED_TOLERANCE_DEG
    first_inputs = make_probe_inputs(info.crop, 1)
    # A second, different input detects a CUDA graph that replays stale data.
    second_inputs = {**first_inputs, "image": 255 - first_inputs["image"]}
    for inputs in (first_inputs, second_inputs):
        expected = reference(**inputs)
        actual = network(**inputs)
        if not compute_max_difference_deg(actual["gaze"], expected["gaze"]) <= tolerance_deg:
            return False
        tolerance = _AUXILIARY_OUTPUT_TOLERANCE
        for name in expected.keys() - {"gaze"}:
            if not np.allclose(actual[name], expected[name], rtol=tolerance, atol=tolerance):
                return False
    return True


def make_probe_inputs(crop: CropSpec, count: int) -> Tensors:
    """Return a deterministic batch of `count` inputs, for comparing two runs of a model.

    The images are smooth random noise.
    """
    rng = np.random.default_rng(count)
    noise_images = rng.integers(0, 256, (count, 6, 16, 3), np.uint8)
    size_wh = (crop.width_px, crop.height_px)
    images = [cv2.resize(noise, size_wh, interpolation=cv2.INTER_CUBIC) for noise in noise_images]
    head_angles_rad = rng.normal(0, 0.3, (count, 2)).astype(np.float32)
    inputs = {"image": np.array(images), "head": head_angles_rad}
    input_names, _ = get_signature(crop)
    return {name: inputs[name] for name in input_names}


def compute_max_difference_deg(first_rad: Floats, second_rad: Floats) -> float:
    """Return the largest angle between two batches of (pitch, yaw), or NaN if either has a NaN."""
    differences_deg = compute_angular_errors_deg(first_rad.astype(float), second_rad.astype(float))
    return float(differences_deg.max())
