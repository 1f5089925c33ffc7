"""Intel's gaze-estimation-adas-0002, which was trained on real people, as a source of labels.

Its OpenVINO graph is interpreted in torch, so that it runs on the training device and needs
neither OpenVINO nor its telemetry package.
"""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from gazecaps.app.errors import ModelError
from gazecaps.app.gaze.normalise import CropSpec
from gazecaps.export.synthesis.renderer import split_halves
from gazecaps.export.synthesis.transfer import get_constant
from gazecaps.export.training.optimiser import select_autocast_dtype

_MODEL_NAME = "gaze-estimation-adas-0002"
_PATCH_SIZE_MM = 47.0
_PATCH_SIZE_PX = 60
# The model is more accurate on images that are as blurred as its training data.
_BLUR_SIGMA_PX = 0.8
_CPU_BATCH_SIZE = 16
_GPU_BATCH_SIZE = 1024
_NUMPY_DTYPES = {"f16": "<f2", "f32": "<f4", "i32": "<i4", "i64": "<i8", "u64": "<u8"}

type _LayerAttributes = dict[str, str]


def _apply_convolution(attributes: _LayerAttributes, maps: Tensor, kernel: Tensor) -> Tensor:
    stride = int(attributes["strides"].split(",")[0])
    padding = int(attributes["pads_begin"].split(",")[0])
    device_type = maps.device.type
    # The 1 x 1 maps of the last layers encode angles, for which 16 bits are too coarse.
    is_mixed = maps.shape[-1] > 1 and torch.is_autocast_enabled(device_type)
    with torch.autocast(device_type, torch.get_autocast_dtype(device_type), is_mixed):
        return functional.conv2d(maps if is_mixed else maps.float(), kernel, None, stride, padding)


def _return_first_input(_attributes: _LayerAttributes, first: Tensor, *_others: Tensor) -> Tensor:
    return first


# This network reshapes only between batch x features and batch x features x 1 x 1.
_OPERATIONS: dict[str, Callable[..., Tensor]] = {
    "Convolution": _apply_convolution,
    "Add": lambda _, values, bias: values.add_(bias.to(values.dtype)),
    "Multiply": lambda _, values, scale: values * scale.to(values.dtype),
    "ReLU": lambda _, values: values.relu_(),
    "Concat": lambda _, *inputs: torch.cat(inputs, 1),
    "Reshape": lambda _, values, _shape: values.flatten(1).float(),
    "Unsqueeze": lambda _, values, _axis: values[..., None],
    "Convert": _return_first_input,
    "Result": _return_first_input,
    "Squeeze": _return_first_input,
    "StridedSlice": _return_first_input,
}


class _GraphNode(NamedTuple):
    layer_id: str
    operation: Callable[..., Tensor]
    attributes: _LayerAttributes
    input_ids: list[str]


class IntelGazeTeacher:
    """Loads the model's `.xml` and `.bin` files from `model_directory` onto `device`."""

    def __init__(self, model_directory: Path, device: torch.device) -> None:
        self._constants: dict[str, Tensor] = {}
        self._input_ids: dict[str, str] = {}
        self._nodes: list[_GraphNode] = []
        graph_path = model_directory / f"{_MODEL_NAME}.xml"
        try:
            graph = ElementTree.parse(graph_path).getroot()
            weights = graph_path.with_suffix(".bin").read_bytes()
            self._parse_graph(graph, weights, device)
        except (OSError, ElementTree.ParseError, KeyError, ValueError) as error:
            raise ModelError(
                f"--teacher {model_directory} must contain {_MODEL_NAME}.xml and .bin, "
                "from Intel's Open Model Zoo."
            ) from error
        self.fingerprint = f"{_MODEL_NAME}-{zlib.crc32(weights):08x}"

    @torch.no_grad()
    def __call__(self, images: Tensor, head_rad: Tensor, crop: CropSpec) -> Tensor:
        """Return normalised pitch and yaw, averaged over each eye crop and its mirror image."""
        device = head_rad.device
        mirror_sign = get_constant((1, -1), device)
        uses_bfloat16 = select_autocast_dtype("auto", device) == torch.bfloat16
        batch_size = _CPU_BATCH_SIZE if device.type == "cpu" else _GPU_BATCH_SIZE
        batches = zip(images.split(batch_size), head_rad.split(batch_size), strict=True)
        estimates = []
        for batch_images, batch_head_rad in batches:
            patches = _extract_eye_patches(batch_images, crop)
            patches = torch.cat([patches, patches.flip(1, 4)])
            heads_rad = torch.cat([batch_head_rad, batch_head_rad * mirror_sign])
            with torch.autocast(device.type, torch.bfloat16, uses_bfloat16):
                gaze, mirrored_gaze = self._predict_gaze(patches, heads_rad).chunk(2)
            estimates.append((gaze + mirrored_gaze * mirror_sign) / 2)
        return torch.cat(estimates)

    def _predict_gaze(self, patches: Tensor, head_rad: Tensor) -> Tensor:
        """Run the graph, converting the angles to and from the model's conventions."""
        left_eye, right_eye = patches.unbind(1)
        inputs = {
            "left_eye_image": left_eye.contiguous(memory_format=torch.channels_last),
            "right_eye_image": right_eye.contiguous(memory_format=torch.channels_last),
            "head_pose_angles": functional.pad(-head_rad.flip(1).rad2deg(), (0, 1)),
        }
        values = self._constants | {self._input_ids[name]: inputs[name] for name in inputs}
        for node in self._nodes:
            arguments = [values[input_id] for input_id in node.input_ids]
            values[node.layer_id] = node.operation(node.attributes, *arguments)
        right, up, forward = values[self._nodes[-1].layer_id].flatten(1).unbind(1)
        pitch = torch.atan2(up, torch.hypot(right, forward))
        yaw = torch.atan2(-right, forward.abs())
        return torch.stack([pitch, yaw], 1)

    def _parse_graph(
        self, graph: ElementTree.Element, weights: bytes, device: torch.device
    ) -> None:
        edges = [edge.attrib for edge in graph.iter("edge")]
        edges.sort(key=lambda edge: int(edge["to-port"]))
        for layer in graph.iter("layer"):
            layer_id = layer.attrib["id"]
            layer_type = layer.attrib["type"]
            data = layer.find("data")
            attributes = {} if data is None else data.attrib
            if layer_type == "Parameter":
                self._input_ids[layer.attrib["name"]] = layer_id
            elif layer_type == "Const":
                self._constants[layer_id] = _read_constant(attributes, weights).to(device)
            else:
                input_ids = [edge["from-layer"] for edge in edges if edge["to-layer"] == layer_id]
                node = _GraphNode(layer_id, _OPERATIONS[layer_type], attributes, input_ids)
                self._nodes.append(node)


def _read_constant(attributes: _LayerAttributes, weights: bytes) -> Tensor:
    """Return, as float32, the tensor that `attributes` locates in the contents of the `.bin`."""
    offset = int(attributes["offset"])
    data = weights[offset : offset + int(attributes["size"])]
    shape = [int(length) for length in attributes["shape"].split(",") if length]
    array = np.frombuffer(data, _NUMPY_DTYPES[attributes["element_type"]]).reshape(shape)
    return torch.tensor(array.astype(np.float32))


def _extract_eye_patches(images: Tensor, crop: CropSpec) -> Tensor:
    """Blur and resample `images` to batch x eye x BGR x height x width, from 0 to 255."""
    eyes = split_halves(images).flatten(0, 1).float()
    offsets_px = torch.arange(-2, 3, device=eyes.device)
    gaussian = (-0.5 * (offsets_px / _BLUR_SIGMA_PX) ** 2).softmax(0)
    kernel = (gaussian[:, None] * gaussian).expand(3, 1, 5, 5)
    eyes = functional.conv2d(functional.pad(eyes, (2, 2, 2, 2), "replicate"), kernel, groups=3)

    height, width = eyes.shape[2:]
    per_pixel = get_constant(((1 / width, 0, 0), (0, 1 / height, 0)), eyes.device)
    transform = per_pixel * _PATCH_SIZE_MM * crop.px_per_mm
    patch_shape = [1, 3, _PATCH_SIZE_PX, _PATCH_SIZE_PX]
    grid = functional.affine_grid(transform[None], patch_shape, align_corners=False)
    grid = grid.expand(len(eyes), -1, -1, -1)
    patches = functional.grid_sample(eyes, grid, padding_mode="border", align_corners=False)
    return patches.unflatten(0, (-1, 2))
