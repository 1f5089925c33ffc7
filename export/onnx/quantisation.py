"""Converts an exported model's convolutions to int8 or float16. Routing stays in float32."""

import itertools
import logging
from pathlib import Path

import numpy as np
import onnx
import torch
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16

from gazecaps.app.errors import ModelError
from gazecaps.app.gaze.model_info import ModelInfo
from gazecaps.app.gaze.normalise import FACE_CROP
from gazecaps.app.geometry import Floats, Image, compute_angular_errors_deg
from gazecaps.app.inference.runtime import OnnxNetwork
from gazecaps.app.sources.names import DEMO_CLIP_PATH, open_source
from gazecaps.export.onnx.metadata import write_model
from gazecaps.export.synthesis.portraits import PortraitPreprocessor
from gazecaps.export.training.data.portraits import render_samples
from gazecaps.export.training.losses import is_gaze_visible

_MEAN_TOLERANCE_DEG = 0.5
_FACE_COUNT = 64
_FRONTAL_FRAME_INDEX = 20
_FLOAT_CONVOLUTION_COUNT = 5
"""The first convolutions cause half of the error in int8, so they are not quantised."""


class _CalibrationImageReader(quantization.CalibrationDataReader):  # type: ignore[misc]
    """Supplies images one at a time to ONNX Runtime's range calibration."""

    def __init__(self, images: Image) -> None:
        self._batches = ({"image": image[None]} for image in images)

    def get_next(self) -> dict[str, Image] | None:
        return next(self._batches, None)


def quantise_model(path: Path, info: ModelInfo) -> float:
    """Convert the float32 model at `path` to `info.precision`, in place.

    Returns the mean change of the gaze in degrees, on faces that were not used for calibration.

    Raises:
        ModelError: The mean change exceeds the tolerance.
    """
    calibration_images, validation_images = np.array_split(_render_faces(), 2)
    expected_rad = OnnxNetwork(path)(image=validation_images)["gaze"]
    if info.precision == "int8":
        model = _convert_to_int8(path, calibration_images)
    else:
        model = _convert_to_float16(onnx.load(path))
    write_model(model, info, path)

    actual_rad = OnnxNetwork(path)(image=validation_images)["gaze"]
    mean_difference_deg = float(compute_angular_errors_deg(expected_rad, actual_rad).mean())
    if not mean_difference_deg <= _MEAN_TOLERANCE_DEG:  # Also true for NaN.
        raise ModelError(
            f"Precision {info.precision} changes the gaze by {mean_difference_deg:.2f}° on "
            f"average, which exceeds the tolerance of {_MEAN_TOLERANCE_DEG}°. No file was written."
        )
    return mean_difference_deg


def _list_backbone_nodes(model: onnx.ModelProto, first_convolution: int) -> list[str]:
    """Return the backbone's node names, from the convolution with index `first_convolution`."""
    operators = [node.op_type for node in model.graph.node]
    convolution_indices = [index for index, name in enumerate(operators) if name == "Conv"]
    start_index = convolution_indices[first_convolution]
    end_index = operators.index("Relu", convolution_indices[-1]) + 1
    return [node.name for node in model.graph.node[start_index:end_index]]


def _convert_to_float16(model: onnx.ModelProto) -> onnx.ModelProto:
    backbone_names = _list_backbone_nodes(model, 0)
    other_names = [node.name for node in model.graph.node if node.name not in backbone_names]
    return convert_float_to_float16(model, keep_io_types=True, node_block_list=other_names)


def _convert_to_int8(path: Path, calibration_images: Image) -> onnx.ModelProto:
    """Quantise the model at `path`, and return it with the resulting gaze bias removed."""
    expected_rad = OnnxNetwork(path)(image=calibration_images)["gaze"]
    node_names = _list_backbone_nodes(onnx.load(path), _FLOAT_CONVOLUTION_COUNT)
    logging.disable(logging.WARNING)  # Its advice on preprocessing does not apply to this graph.
    try:
        quantization.quantize_static(
            path,
            path,
            _CalibrationImageReader(calibration_images),
            nodes_to_quantize=node_names,
            # Unsigned activations let every convolution fuse. Without the reduced range, the sums
            # saturate on processors that lack VNNI.
            activation_type=quantization.QuantType.QUInt8,
            per_channel=True,
            reduce_range=True,
        )
    finally:
        logging.disable(logging.NOTSET)
    actual_rad = OnnxNetwork(path)(image=calibration_images)["gaze"]
    model = onnx.load(path)
    _add_gaze_offset(model.graph, (expected_rad - actual_rad).mean(0))
    return model


def _add_gaze_offset(graph: onnx.GraphProto, offset_rad: Floats) -> None:
    """Append a node that adds `offset_rad` (pitch, yaw) to the output `gaze`."""
    (output_node,) = (node for node in graph.node if "gaze" in node.output)
    output_node.output[0] = "unshifted_gaze"
    graph.initializer.append(onnx.numpy_helper.from_array(offset_rad, "gaze_offset"))
    graph.node.append(onnx.helper.make_node("Add", ["unshifted_gaze", "gaze_offset"], ["gaze"]))


def _render_faces() -> Image:
    """Return crops of the demo clip's face, with random poses, glasses and camera effects."""
    with open_source(str(DEMO_CLIP_PATH)) as source:
        frame = next(itertools.islice(source, _FRONTAL_FRAME_INDEX, None))
    portrait = PortraitPreprocessor(200.0)(frame.image, "demo")
    device = torch.device("cpu")
    samples = render_samples(portrait, FACE_CROP, _FACE_COUNT, [0], device, paired=False)
    return samples.image[is_gaze_visible(samples)].numpy()
