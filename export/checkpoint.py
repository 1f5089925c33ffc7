"""Trained weights in one safetensors file, whose metadata identifies the network."""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import nn

from gazecaps.app.errors import ModelError
from gazecaps.app.gaze.model_info import (
    FORMAT_VERSION,
    METADATA_KEY,
    ModelInfo,
    StoredCrop,
    decode_record,
    encode_record,
)
from gazecaps.app.gaze.normalise import CropSpec
from gazecaps.app.geometry import Floats, Image
from gazecaps.app.storage.files import atomic_write
from gazecaps.models.capsnet import CapsNet
from gazecaps.models.face_caps import AlignedCaps, IdentityCaps
from gazecaps.models.fast import FastGazeCaps
from gazecaps.models.paper import PaperGazeCaps
from gazecaps.models.weights import WEIGHTS_DIRECTORY

_PREDICTION_BATCH_SIZE = 32

ARCHITECTURES: dict[str, Callable[[str, int], nn.Module]] = {
    "fast": lambda head, _: FastGazeCaps(head),
    "paper": lambda head, _: PaperGazeCaps(head),
    "capsnet": lambda _, class_count: CapsNet(class_count),
    "aligned": AlignedCaps,
    "identity": lambda *_: IdentityCaps(),
}
"""Network factories by name. Each takes the name of the head and the number of classes."""


class _StoredCheckpointMetadata(msgspec.Struct):
    """The JSON document in a checkpoint. Its field names are JSON keys, and must not change."""

    format: int
    architecture: str
    head: str
    crop: StoredCrop
    training: dict[str, Any]
    people: tuple[str, ...] = ()
    released_weights: str | None = None
    """Absent from the files of version 0.1."""


@dataclass(frozen=True, slots=True, eq=False)
class Checkpoint:
    """A network with its input crop specification and its training settings."""

    architecture: str
    head: str
    network: nn.Module
    crop: CropSpec
    training: Mapping[str, Any]
    people: tuple[str, ...] = ()
    """The class names of a face classifier."""
    released_weights: str = ""
    """The `weights_checksum` of the original file if version 0.1 wrote it, and otherwise empty."""

    @property
    def weights_checksum(self) -> str:
        """The CRC-32 of the tensors in float16, which a half-precision copy preserves."""
        checksum = 0
        for _, tensor in sorted(self.network.state_dict().items()):
            checksum = zlib.crc32(tensor.half().cpu().numpy().tobytes(), checksum)
        return f"{checksum:08x}"

    def build_model_info(self, precision: str = "float32") -> ModelInfo:
        """Return the metadata for an ONNX export of this checkpoint in `precision`."""
        weights_checksum = self.weights_checksum
        return ModelInfo(
            architecture=self.architecture,
            head=self.head,
            precision=precision,
            crop=self.crop,
            training=self.training,
            people=self.people,
            weights_checksum=weights_checksum,
            accepts_run_id=weights_checksum == self.released_weights,
        )

    def save(self, path: Path, half_precision: bool = False) -> None:
        """Write the checkpoint atomically. `half_precision` stores kernels in float16."""
        record = _StoredCheckpointMetadata(
            format=FORMAT_VERSION,
            architecture=self.architecture,
            head=self.head,
            crop=StoredCrop.from_spec(self.crop),
            training=dict(self.training),
            people=self.people,
            released_weights=self.released_weights,
        )
        tensors = {}
        for name, tensor in self.network.state_dict().items():
            stored_tensor = tensor.half() if half_precision and tensor.ndim > 1 else tensor
            tensors[name] = stored_tensor.cpu().contiguous()
        with atomic_write(path) as temporary_path:
            temporary_path.write_bytes(save(tensors, encode_record(record)))

    @classmethod
    def load(cls, path: Path) -> "Checkpoint":
        """Read the checkpoint at `path`, with its network in evaluation mode on the CPU.

        Raises:
            ModelError: The file is not a checkpoint, is damaged, or has a newer format.
        """
        try:
            with safe_open(path, "pt") as file:
                document = file.metadata()[METADATA_KEY]
                tensors = {name: file.get_tensor(name) for name in list(file.keys())}
            record = decode_record(document, _StoredCheckpointMetadata, path)
            network = ARCHITECTURES[record.architecture](record.head, len(record.people))
            network.load_state_dict(tensors)
        except (SafetensorError, KeyError, TypeError, ValueError, RuntimeError) as error:
            raise ModelError(f"{path} is not a gazecaps checkpoint, or is damaged.") from error
        checkpoint = cls(
            architecture=record.architecture,
            head=record.head,
            network=network.eval(),
            crop=record.crop.to_spec(),
            training=record.training,
            people=record.people,
        )
        if record.released_weights is None:
            return replace(checkpoint, released_weights=checkpoint.weights_checksum)
        return replace(checkpoint, released_weights=record.released_weights)


@torch.no_grad()
def predict_in_batches(network: nn.Module, images: Image) -> Floats:
    """Run `network`, whose only input is an image batch, on its own device. Return its outputs."""
    device = next(network.parameters()).device
    batches = torch.from_numpy(images).split(_PREDICTION_BATCH_SIZE)
    return torch.cat([network(batch.to(device)).cpu() for batch in batches]).numpy()


def find_checkpoint(name: str) -> Path:
    """Return the path of the shipped checkpoint called `name`, or else of the file `name`."""
    shipped_paths = {path.stem: path for path in sorted(WEIGHTS_DIRECTORY.glob("*.safetensors"))}
    path = shipped_paths.get(name, Path(name))
    if not path.is_file():
        raise ModelError(
            f"Checkpoint {name!r} is neither a file nor a shipped model "
            f"({', '.join(shipped_paths)})."
        )
    return path
