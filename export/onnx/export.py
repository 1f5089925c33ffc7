"""Exports a checkpoint as one ONNX file, and verifies the file against torch."""

import logging
import warnings
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from gazecaps.app.errors import ModelError
from gazecaps.app.gaze.model import compute_max_difference_deg, make_probe_inputs
from gazecaps.app.gaze.model_info import get_signature
from gazecaps.app.inference.runtime import OnnxNetwork
from gazecaps.app.storage.files import atomic_write
from gazecaps.export.checkpoint import Checkpoint
from gazecaps.export.onnx.metadata import write_model
from gazecaps.export.onnx.quantisation import quantise_model

GAZE_TOLERANCE_DEG = 0.01
FACE_OUTPUT_TOLERANCE = 0.001
_VERIFIED_BATCH_SIZES = (1, 3, 16)


class _FlattenedOutputs(nn.Module):
    """Wraps an eye model, so that it returns one tuple in the order of `get_signature`."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, image: Tensor, head: Tensor) -> tuple[Tensor, ...]:
        gaze, observations = self.network(image, head)
        return gaze, *observations


def export_onnx(checkpoint: Checkpoint, path: Path, precision: str = "float32") -> float:
    """Write `checkpoint` to `path` as an ONNX model in `precision`.

    Returns the difference from torch: the maximum over test inputs for float32, and the mean over
    rendered faces otherwise. It is in degrees, or in output units for a face recognition network.

    Raises:
        ModelError: The architecture does not support `precision`, or the difference exceeds the
            tolerance. No file is written.
    """
    if precision != "float32" and checkpoint.architecture != "paper":
        raise ModelError(
            f"precision must be float32 for `{checkpoint.architecture}`, got {precision}: "
            "the network is too small to gain from quantisation."
        )
    network = checkpoint.network.cpu()
    if checkpoint.crop.is_eye_crop:
        network = _FlattenedOutputs(network)
    network.eval()
    model = _trace_network(network, checkpoint)
    info = checkpoint.build_model_info(precision)
    with atomic_write(path) as temporary_path:
        write_model(model, info, temporary_path)
        exported = OnnxNetwork(temporary_path)
        max_difference = max(
            _verify_batch(network, exported, checkpoint, batch_size)
            for batch_size in _VERIFIED_BATCH_SIZES
        )
        if precision == "float32":
            return max_difference
        return quantise_model(temporary_path, info)


def _trace_network(network: nn.Module, checkpoint: Checkpoint) -> onnx.ModelProto:
    """Return the ONNX graph of `network`, with a dynamic dimension called `batch`."""
    example_inputs = tuple(map(torch.from_numpy, make_probe_inputs(checkpoint.crop, 2).values()))
    inputs, outputs = get_signature(checkpoint.crop, checkpoint.people)
    batch_dimension = torch.export.Dim("batch")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The exporter warns about torch's own internals.
        program = torch.onnx.export(
            network,
            example_inputs,
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_shapes={name: {0: batch_dimension} for name in inputs},
            opset_version=18,
            dynamo=True,
            verbose=False,
        )
    assert program
    model: onnx.ModelProto = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # Stack traces, which contain local paths.
    return model


@torch.no_grad()
def _verify_batch(
    network: nn.Module, exported: OnnxNetwork, checkpoint: Checkpoint, batch_size: int
) -> float:
    """Compare all outputs on one batch, and return the largest difference in the first output."""
    inputs = make_probe_inputs(checkpoint.crop, batch_size)
    _, output_names = get_signature(checkpoint.crop, checkpoint.people)
    outputs = network(*map(torch.from_numpy, inputs.values()))
    tensors = [outputs] if isinstance(outputs, Tensor) else outputs
    expected = {name: tensor.numpy() for name, tensor in zip(output_names, tensors, strict=True)}
    actual = exported(**inputs)

    main_name, *auxiliary_names = output_names
    if checkpoint.crop.is_gaze_crop:
        difference = compute_max_difference_deg(actual[main_name], expected[main_name])
        tolerance = GAZE_TOLERANCE_DEG
        unit = "°"
    else:
        difference = float(np.abs(actual[main_name] - expected[main_name]).max())
        tolerance = FACE_OUTPUT_TOLERANCE
        unit = ""
    if not difference <= tolerance:  # Also true for NaN.
        raise ModelError(
            f"The export differs from torch by {difference:.3f}{unit}, which exceeds the "
            f"tolerance of {tolerance}{unit}. No file was written."
        )
    for name in auxiliary_names:
        if not np.allclose(actual[name], expected[name], rtol=1e-3, atol=1e-2):
            raise ModelError(
                f"The export's output {name!r} differs from torch by more than rtol=1e-3, "
                "atol=1e-2. No file was written."
            )
    return difference
