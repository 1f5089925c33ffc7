"""Regenerates the shipped paper.onnx: python -m gazecaps.export.onnx.shared_weights

The file holds only the graph. Its large initialisers are ONNX external data at byte offsets inside
paper.safetensors, so the package contains one copy of the weights. ONNX Runtime converts them to
float32 by constant folding when it loads the model.
"""

import json
import math
import tempfile
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from gazecaps.app.errors import ModelError
from gazecaps.app.storage.files import atomic_write
from gazecaps.export.checkpoint import Checkpoint, find_checkpoint
from gazecaps.export.onnx.export import export_onnx
from gazecaps.export.onnx.metadata import write_model

_HEADER_LENGTH_BYTES = 8
_FLOAT16_BYTES = 2


def export_with_shared_weights(checkpoint_path: Path) -> Path:
    """Write an ONNX file beside `checkpoint_path` that reads its float16 tensors from that file.

    Returns the path of the ONNX file, which is valid only while the checkpoint is unchanged.
    """
    checkpoint = Checkpoint.load(checkpoint_path)
    with tempfile.TemporaryDirectory() as directory:
        standalone_path = Path(directory, "model.onnx")
        export_onnx(checkpoint, standalone_path)
        model = onnx.load(standalone_path)
    _link_initialisers(model.graph, checkpoint_path)
    output_path = checkpoint_path.with_suffix(".onnx")
    with atomic_write(output_path) as temporary_path:
        write_model(model, checkpoint.build_model_info(), temporary_path)
    return output_path


def _link_initialisers(graph: onnx.GraphProto, checkpoint_path: Path) -> None:
    """Replace each initialiser that the checkpoint stores in float16 by Mul(Cast(stored), scale).

    `scale` is the batch normalisation that the exporter fused into the kernel.
    """
    offsets = _read_float16_offsets(checkpoint_path)
    initialisers = []
    decoding_nodes = []
    for initialiser in graph.initializer:
        name = initialiser.name
        if name not in offsets:
            initialisers.append(initialiser)
            continue
        fused = numpy_helper.to_array(initialiser)
        stored = np.fromfile(checkpoint_path, "<f2", fused.size, offset=offsets[name])
        scale = _fit_channel_scale(name, stored.reshape(fused.shape), fused)
        initialisers += [
            _make_external_tensor(f"{name}.float16", fused.shape, checkpoint_path, offsets[name]),
            numpy_helper.from_array(scale, f"{name}.scale"),
        ]
        decoding_nodes += [
            helper.make_node("Cast", [f"{name}.float16"], [f"{name}.cast"], to=TensorProto.FLOAT),
            helper.make_node("Mul", [f"{name}.cast", f"{name}.scale"], [name]),
        ]
    nodes = [*decoding_nodes, *graph.node]
    del graph.node[:]
    graph.node.extend(nodes)
    del graph.initializer[:]
    graph.initializer.extend(initialisers)


def _read_float16_offsets(checkpoint_path: Path) -> dict[str, int]:
    """Return the byte offset of each float16 tensor in a safetensors file, by tensor name."""
    with checkpoint_path.open("rb") as file:
        header_length = int.from_bytes(file.read(_HEADER_LENGTH_BYTES), "little")
        header = json.loads(file.read(header_length))
    data_offset = _HEADER_LENGTH_BYTES + header_length
    return {
        name: data_offset + entry["data_offsets"][0]
        for name, entry in header.items()
        if entry.get("dtype") == "F16"
    }


def _fit_channel_scale(
    name: str, stored: NDArray[np.float16], fused: NDArray[np.float32]
) -> NDArray[np.float32]:
    """Return the factor for each output channel with which `stored * factor` equals `fused`."""
    kernel = stored.astype(np.float64)
    axes = tuple(range(1, kernel.ndim))
    squared_norm = np.square(kernel).sum(axes, keepdims=True)
    projection = (kernel * fused).sum(axes, keepdims=True)
    scale = projection / np.where(squared_norm > 0, squared_norm, 1)
    if not np.allclose(kernel * scale, fused, rtol=1e-6, atol=1e-12):
        raise ModelError(f"Initialiser {name!r} is not a per-channel multiple of its tensor.")
    return scale.astype(np.float32)


def _make_external_tensor(
    name: str, shape: tuple[int, ...], data_path: Path, offset: int
) -> TensorProto:
    """Return a float16 tensor whose data starts at byte `offset` of the file `data_path`."""
    tensor = TensorProto(
        name=name, dims=shape, data_type=TensorProto.FLOAT16, data_location=TensorProto.EXTERNAL
    )
    tensor.external_data.add(key="location", value=data_path.name)
    tensor.external_data.add(key="offset", value=str(offset))
    tensor.external_data.add(key="length", value=str(math.prod(shape) * _FLOAT16_BYTES))
    return tensor


if __name__ == "__main__":
    print(f"Wrote {export_with_shared_weights(find_checkpoint('paper'))}.")
