"""The metadata of an exported model: its stored schema, and the fingerprint derived from it."""

import json
import zlib
from collections.abc import Mapping, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

import msgspec

from gazecaps.app.errors import ModelError
from gazecaps.app.gaze.normalise import CropKind, CropSpec, GazeOrigin

METADATA_KEY = "gazecaps"
"""The key of the JSON document, in an ONNX model's and in a checkpoint's metadata."""
FORMAT_VERSION = 1

_INPUT_DESCRIPTIONS = {
    "image": "uint8 [batch, height, width, 3], BGR, cut as `crop` says",
    "head": "float [batch, 2]: the head's pitch and yaw in the normalised frame, radians",
}
_OUTPUT_DESCRIPTIONS = {
    "gaze": "[batch, 2]: pitch and yaw in the normalised frame, radians",
    "error_deg": "[batch]: the error that the network expects",
    "eye_points_mm": "[batch, eye, (left corner, right corner, iris), xy] from its window's middle",
    "lid_gap_mm": "[batch]: of the eye that is open wider",
    "covered_logit": "[batch, eye]",
    "features": "[batch, 10752]: both eyes' early feature maps, for a personal model",
}
_CLASSIFIER_OUTPUT_DESCRIPTIONS = {
    "scores": "[batch, person]: in the order of `people`; the greatest is the likeliest"
}
_EMBEDDING_OUTPUT_DESCRIPTIONS = {
    "embedding": "[batch, 128]: unit vectors, which lie close for one person"
}
_CONVENTIONS = {
    "axes": "x to image right, y down, z away from the camera",
    "angles": "pitch = asin(-y), up is positive; yaw = atan2(-x, -z), image left is positive",
    "eyes": "the eye on the image's left comes first",
}

# The bounds also exclude NaN and infinity.
_SideLength = Annotated[int, msgspec.Meta(gt=0, le=2048)]
_PositiveLength = Annotated[float, msgspec.Meta(gt=0, lt=1e9)]
_SignedLength = Annotated[float, msgspec.Meta(gt=-1e9, lt=1e9)]


class StoredCrop(msgspec.Struct, forbid_unknown_fields=True):
    """The stored form of a `CropSpec`. Its field names are JSON keys, and must not change."""

    kind: CropKind
    width_px: _SideLength
    height_px: _SideLength
    focal_px: _PositiveLength
    distance_mm: _PositiveLength = 600.0
    drop_mm: _SignedLength = 0.0
    level: bool = True
    origin: GazeOrigin = "between_eyes"

    @classmethod
    def from_spec(cls, crop: CropSpec) -> Self:
        return cls(
            kind=crop.kind,
            width_px=crop.width_px,
            height_px=crop.height_px,
            focal_px=crop.focal_px,
            distance_mm=crop.distance_mm,
            drop_mm=crop.drop_mm,
            level=crop.level,
            origin=crop.origin,
        )

    def to_spec(self) -> CropSpec:
        return CropSpec(
            kind=self.kind,
            width_px=self.width_px,
            height_px=self.height_px,
            focal_px=self.focal_px,
            distance_mm=self.distance_mm,
            drop_mm=self.drop_mm,
            level=self.level,
            origin=self.origin,
        )


class _StoredVersion(msgspec.Struct):
    """The only key that every version of the metadata is guaranteed to have."""

    format: int


class _StoredGraphChecksum(msgspec.Struct):
    """The length and checksum of the part of the file that precedes the metadata."""

    bytes: int
    crc32: int


class _StoredModelMetadata(msgspec.Struct):
    """The JSON document in an ONNX file. Version 0.1 wrote no weights, known_by_run or graph."""

    format: int
    architecture: str
    head: str
    precision: str
    crop: StoredCrop
    training: dict[str, Any]
    people: tuple[str, ...] = ()
    weights: str = ""
    known_by_run: bool = False
    conventions: dict[str, str] = {}
    inputs: dict[str, str] = {}
    outputs: dict[str, str] = {}
    graph: _StoredGraphChecksum | None = None


@dataclass(frozen=True, slots=True)
class ModelInfo:
    """The identity and the preprocessing of an exported model."""

    architecture: str
    head: str
    precision: str
    crop: CropSpec
    training: Mapping[str, Any]
    """The settings of the training run."""
    people: tuple[str, ...] = ()
    """The class names of a face classifier."""
    weights_checksum: str = ""
    """The checksum of the checkpoint's tensors or, if that is unknown, of the ONNX file."""
    accepts_run_id: bool = False
    """Whether these weights date from version 0.1, whose stored files hold only the `run_id`."""

    @property
    def run_id(self) -> str:
        """The architecture and a checksum of the training settings."""
        checksum = zlib.crc32(json.dumps(self.training, sort_keys=True).encode())
        return f"{self.architecture}-{checksum:08x}"

    @property
    def fingerprint(self) -> str:
        """An identifier that is equal for all exports of one checkpoint."""
        return f"{self.run_id}-{self.weights_checksum}"

    def matches_fingerprint(self, fingerprint: str) -> bool:
        """Return whether `fingerprint`, from a profile or a sidecar, identifies this model."""
        if fingerprint == self.fingerprint:
            return True
        return self.accepts_run_id and fingerprint == self.run_id


def get_signature(crop: CropSpec, people: Sized = ()) -> tuple[dict[str, str], dict[str, str]]:
    """Return the inputs and the outputs of a model, each as a mapping from name to description."""
    if crop.is_eye_crop:
        return _INPUT_DESCRIPTIONS, _OUTPUT_DESCRIPTIONS
    inputs = {"image": _INPUT_DESCRIPTIONS["image"]}
    if crop.is_gaze_crop:
        return inputs, {"gaze": _OUTPUT_DESCRIPTIONS["gaze"]}
    if len(people) > 0:
        return inputs, _CLASSIFIER_OUTPUT_DESCRIPTIONS
    return inputs, _EMBEDDING_OUTPUT_DESCRIPTIONS


def encode_record(record: msgspec.Struct) -> dict[str, str]:
    """Return the metadata entry that stores `record` as JSON."""
    # The standard library's encoder preserves NaN, which `ModelInfo.run_id` depends on.
    return {METADATA_KEY: json.dumps(record, default=msgspec.structs.asdict)}


def decode_record[Record](document: str, schema: type[Record], path: Path) -> Record:
    """Parse the JSON `document` from the metadata of the file `path`, and validate it.

    Raises:
        ModelError: The document has a newer format version, or does not match `schema`.
    """
    try:
        content = json.loads(document)
        version = msgspec.convert(content, _StoredVersion).format
        if version > FORMAT_VERSION:
            raise ModelError(
                f"{path} was written by a newer gazecaps (format {version}, supported "
                f"{FORMAT_VERSION}). Upgrade gazecaps to read it."
            )
        return msgspec.convert(content, schema)
    except (ValueError, msgspec.ValidationError) as error:
        raise ModelError(f"{path} has damaged gazecaps metadata: {error}.") from error


def encode_metadata(info: ModelInfo, graph: bytes) -> dict[str, str]:
    """Return the ONNX metadata for `info`. `graph` is the serialised model without metadata."""
    inputs, outputs = get_signature(info.crop, info.people)
    record = _StoredModelMetadata(
        format=FORMAT_VERSION,
        architecture=info.architecture,
        head=info.head,
        precision=info.precision,
        crop=StoredCrop.from_spec(info.crop),
        training=dict(info.training),
        people=info.people,
        weights=info.weights_checksum,
        known_by_run=info.accepts_run_id,
        conventions=_CONVENTIONS,
        inputs=inputs,
        outputs=outputs,
        graph=_StoredGraphChecksum(bytes=len(graph), crc32=zlib.crc32(graph)),
    )
    return encode_record(record)


def read_model_info(metadata: Mapping[str, str], path: Path) -> ModelInfo:
    """Parse the `metadata` of the ONNX file `path`.

    Raises:
        ModelError: The file is not a gaze model that this version can run.
    """
    if METADATA_KEY not in metadata:
        raise ModelError(
            f"{path} has no gazecaps metadata: it is an ONNX file, "
            "but not one made by `gazecaps export`."
        )
    record = decode_record(metadata[METADATA_KEY], _StoredModelMetadata, path)
    crop = record.crop.to_spec()
    if not crop.is_gaze_crop:
        raise ModelError(f"{path} is a face recognition model, and has no gaze output.")
    weights_checksum, accepts_run_id = _identify_weights(record, path.read_bytes())
    return ModelInfo(
        architecture=record.architecture,
        head=record.head,
        precision=record.precision,
        crop=crop,
        training=record.training,
        people=record.people,
        weights_checksum=weights_checksum,
        accepts_run_id=accepts_run_id,
    )


def _identify_weights(record: _StoredModelMetadata, content: bytes) -> tuple[str, bool]:
    """Return `weights_checksum` and `accepts_run_id` for the ONNX file whose bytes are `content`.

    The recorded values apply only if the graph is unmodified. A file that another tool has edited
    is a different model, and is identified by its own checksum.
    """
    graph = record.graph
    if graph and zlib.crc32(memoryview(content)[: graph.bytes]) == graph.crc32:
        return record.weights, record.known_by_run
    return f"{zlib.crc32(content):08x}", graph is None
