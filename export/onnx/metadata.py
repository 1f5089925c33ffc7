"""Writes an ONNX model together with the metadata that the application needs to run it."""

from pathlib import Path

import onnx

from gazecaps.app.gaze.model_info import ModelInfo, encode_metadata


def write_model(model: onnx.ModelProto, info: ModelInfo, path: Path) -> None:
    """Write `model` to `path`, replacing any existing metadata with `info`.

    The metadata follows the graph as a second message, which protobuf merges into the first. The
    graph is therefore a prefix of the file, and the metadata can store its checksum.
    """
    del model.metadata_props[:]
    graph_bytes = model.SerializeToString()
    metadata_message = onnx.ModelProto()
    onnx.helper.set_model_props(metadata_message, encode_metadata(info, graph_bytes))
    path.write_bytes(graph_bytes + metadata_message.SerializeToString())
