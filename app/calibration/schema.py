"""The stored formats of profiles and their samples, and the migration of each to current types.

| Format | Correction | Samples |
|---|---|---|
| 1 | `AngleCorrection` | None |
| 2 | `PersonalModel` | An .npz file beside the JSON file |

A stored key never changes. A key that is added to a format has a default, which is not written.
"""

import json
import zipfile
import zlib
from base64 import b64decode, b64encode
from dataclasses import asdict
from datetime import date
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta, Struct, field

from gazecaps.app.calibration.angle_correction import TERM_COUNT, AngleCorrection
from gazecaps.app.calibration.personal_model import POSE_SIZE, PersonalModel
from gazecaps.app.calibration.profile import CalibrationQuality, CaptureSettings, Display, Profile
from gazecaps.app.calibration.samples import UNKNOWN_DAY, CalibrationSamples
from gazecaps.app.errors import OptionError, ProfileError
from gazecaps.app.geometry import Floats
from gazecaps.app.geometry.camera import CalibratedLens, Camera
from gazecaps.app.geometry.screen import Screen
from gazecaps.app.results import EyeChoice
from gazecaps.app.sources.framing import Framing
from gazecaps.app.sources.url_redaction import is_url, redact_url

LATEST_FORMAT = 2
_MAX_PLAIN_ARRAY_SIZE = 100
"""Larger arrays are stored as little-endian float32 in base64."""

_Finite = Annotated[float, Meta(ge=-1e30, le=1e30)]
_Count = Annotated[int, Meta(ge=0)]
_SidePx = Annotated[int, Meta(gt=0, le=10**6)]
_SizePx = tuple[_SidePx, _SidePx]
_Vector = list[_Finite]
_Matrix = list[_Vector]


class _CameraRecord(Struct, omit_defaults=True):
    matrix: _Matrix
    distortion: list[_Finite | _Vector] | None
    fisheye: bool = False


class _LensRecord(Struct):
    camera: _CameraRecord = field(name="calibrated")
    size_wh: _SizePx


class _DisplayRecord(Struct):
    name: str
    size_px: _SizePx
    size_mm: tuple[_Finite, _Finite] | None


class _AngleCorrectionRecord(Struct):
    mean_angles_rad: _Vector = field(name="usual_rad")
    weights: _Matrix


class _PersonalModelRecord(Struct):
    offset_rad: _Vector
    pose_range: _Matrix
    pose_weights: _Matrix
    mean_features: _Vector | str
    feature_weights: _Matrix | str
    feature_radius: _Finite = field(name="reach")


class _ScreenRecord(Struct):
    size_px: _SizePx
    corner_cam_mm: _Vector
    steps_cam_mm: _Matrix


class _QualityRecord(Struct, omit_defaults=True):
    accuracy_deg: _Finite
    precision_deg: _Finite | None
    distance_mm: _Finite
    target_count: _Count = field(name="looks")
    outlier_count: _Count = field(name="outliers")
    camera_at: str
    same_day_accuracy_deg: _Finite | None = None
    """None if it equals `accuracy_deg`."""


class _CaptureRecord(Struct):
    crop: tuple[int, ...] | None
    rotate_deg: _Finite
    grid: tuple[int, int]
    mirror: bool
    eye: EyeChoice
    source_size_wh: _SizePx | None


class _ProfileRecord[CorrectionRecord](Struct, omit_defaults=True):
    format: int
    name: str
    model_fingerprint: str = field(name="model")
    camera_name: str = field(name="device")
    lens: _LensRecord
    display: _DisplayRecord
    correction: CorrectionRecord
    screen: _ScreenRecord
    quality: _QualityRecord
    capture: _CaptureRecord | None = None
    calibration_id: str | None = None
    drift_history_rad: list[tuple[_Finite, _Finite]] = field(default_factory=list)
    latest_day: date | None = None


class _HeaderRecord(Struct):
    """The keys that every format has."""

    format: Annotated[int, Meta(ge=1)]
    name: str = ""


_RECORD_TYPES: dict[int, Any] = {
    1: _ProfileRecord[_AngleCorrectionRecord],
    2: _ProfileRecord[_PersonalModelRecord],
}

# For each field of CalibrationSamples: its key in the .npz file, and the shape of one row.
# -1 allows any length.
_SAMPLE_COLUMNS = {
    "image": ("image", (-1, -1, 3)),
    "norm_from_cam": ("norm_from_cam", (3, 3)),
    "origin_cam_mm": ("origin_cam_mm", (3,)),
    "head_rad": ("head_rad", (2,)),
    "gaze_rad": ("gaze_rad", (2,)),
    "expected_error_deg": ("expected_error_deg", ()),
    "target_px": ("target_px", (2,)),
    "segment_id": ("visit", ()),
    "is_click": ("clicked", ()),
    "drift_count": ("drift_count", ()),
    "day_ordinal": ("day_ordinal", ()),
}
_OPTIONAL_COLUMN_DEFAULTS = {"drift_count": 0, "day_ordinal": UNKNOWN_DAY}
"""By key. A column is not written if every row has the default."""

NPZ_READ_ERRORS = (EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile, zlib.error)
"""What reading a damaged .npz file can raise."""


def encode_profile(profile: Profile) -> str:
    """Return the JSON text of `profile`, in the format that its correction belongs to."""
    return json.dumps(msgspec.to_builtins(_build_profile_record(profile)))


def decode_profile(content: bytes, name: str, path: Path) -> Profile:
    """Parse and validate the JSON `content` of any format, as the profile `name`.

    Raises:
        ProfileError: If it is damaged or in a newer format. The message names `path`.
    """
    try:
        document = json.loads(content)
        stored_format = msgspec.convert(document, _HeaderRecord).format
        if stored_format > LATEST_FORMAT:
            raise ProfileError(
                f"{path} has format {stored_format}, from a newer gazecaps. Upgrade to use it."
            )
        return _build_profile(msgspec.convert(document, _RECORD_TYPES[stored_format]), name)
    except (msgspec.ValidationError, OptionError, RecursionError, ValueError) as error:
        raise ProfileError(f"{path} is damaged ({error}). Calibrate again.") from error


def read_stored_name(path: Path) -> str | None:
    """Return the name inside the profile file `path`, or None if it cannot be parsed."""
    try:
        return msgspec.convert(json.loads(path.read_bytes()), _HeaderRecord).name
    except (msgspec.ValidationError, OSError, RecursionError, ValueError):
        return None


def describe_profile(profile: Profile) -> dict[str, Any]:
    """Return `profile` as JSON values for a sidecar.

    A personal model is derived from face images, so only its checksum is included.
    """
    description = json.loads(encode_profile(profile))
    description.pop("calibration_id", None)
    description.pop("latest_day", None)
    if profile.has_samples:
        checksum = zlib.crc32(json.dumps(description["correction"]).encode())
        description["correction"] = f"{checksum:08x}"
    return description


def write_samples(samples: CalibrationSamples, path: Path) -> None:
    """Write `samples` to the .npz file `path`."""
    arrays = {key: getattr(samples, name) for name, (key, _) in _SAMPLE_COLUMNS.items()}
    for key, default in _OPTIONAL_COLUMN_DEFAULTS.items():
        if (arrays[key] == default).all():
            del arrays[key]
    np.savez(path, **arrays)


def read_samples(path: Path) -> CalibrationSamples:
    """Read and validate the .npz file `path`. Raise `ProfileError` if it is missing or damaged."""
    try:
        with np.load(path) as archive:
            arrays = dict(archive)
        row_count = len(arrays["visit"])
        for key, default in _OPTIONAL_COLUMN_DEFAULTS.items():
            arrays.setdefault(key, np.full(row_count, default, np.int64))
        columns = {
            name: _validate_column(arrays[key], (row_count, *row_shape))
            for name, (key, row_shape) in _SAMPLE_COLUMNS.items()
        }
    except (OSError, *NPZ_READ_ERRORS) as error:
        raise ProfileError(f"{path} is missing or damaged. Calibrate again.") from error
    return CalibrationSamples(**columns)


def _validate_column(column: Any, expected_shape: tuple[int, ...]) -> Any:
    lengths = zip(column.shape, expected_shape, strict=True)
    if not column.size or any(expected not in (-1, length) for length, expected in lengths):
        raise ValueError(f"expected an array of shape {expected_shape}, got {column.shape}")
    return np.asarray_chkfinite(column)


def _build_profile_record(profile: Profile) -> _ProfileRecord[Any]:
    camera = profile.lens.calibrated_camera
    distortion = None if camera.distortion is None else camera.distortion.tolist()
    camera_record = _CameraRecord(camera.matrix.tolist(), distortion, camera.fisheye)
    assert profile.lens.size_wh
    display = profile.display
    screen = profile.screen
    return _ProfileRecord(
        format=2 if profile.has_samples else 1,
        name=profile.name,
        model_fingerprint=profile.model,
        camera_name=profile.device,
        lens=_LensRecord(camera_record, profile.lens.size_wh),
        display=_DisplayRecord(display.name, display.size_px, display.size_mm),
        correction=_build_correction_record(profile.correction),
        screen=_ScreenRecord(
            screen.size_px, screen.corner_cam_mm.tolist(), screen.steps_cam_mm.tolist()
        ),
        quality=_build_quality_record(profile.quality),
        capture=_build_capture_record(profile.capture) if profile.capture else None,
        calibration_id=profile.calibration_id,
        drift_history_rad=[drift_rad.tolist() for drift_rad in profile.drift_history_rad],
        latest_day=profile.latest_day,
    )


def _build_correction_record(
    correction: AngleCorrection | PersonalModel,
) -> _AngleCorrectionRecord | _PersonalModelRecord:
    if isinstance(correction, AngleCorrection):
        return _AngleCorrectionRecord(
            correction.mean_angles_rad.tolist(), correction.weights.tolist()
        )
    return _PersonalModelRecord(
        offset_rad=correction.offset_rad.tolist(),
        pose_range=correction.pose_range.tolist(),
        pose_weights=correction.pose_weights.tolist(),
        mean_features=_encode_array(correction.mean_features),
        feature_weights=_encode_array(correction.feature_weights),
        feature_radius=correction.feature_radius,
    )


def _build_quality_record(quality: CalibrationQuality) -> _QualityRecord:
    record = _QualityRecord(**asdict(quality))
    if record.same_day_accuracy_deg == record.accuracy_deg:
        record.same_day_accuracy_deg = None
    return record


def _build_capture_record(capture: CaptureSettings) -> _CaptureRecord:
    framing = capture.framing
    return _CaptureRecord(
        crop=framing.crop,
        rotate_deg=float(framing.rotate_deg),
        grid=framing.grid,
        mirror=bool(framing.mirror),
        eye=capture.eye,
        source_size_wh=capture.source_size_wh,
    )


def _build_profile(record: _ProfileRecord[Any], name: str) -> Profile:
    camera_name = record.camera_name
    if is_url(camera_name):  # Format 1 could hold the credentials of a stream.
        camera_name = redact_url(camera_name)
    display = record.display
    screen = record.screen
    return Profile(
        name,
        record.model_fingerprint,
        camera_name,
        lens=CalibratedLens(_build_camera(record.lens.camera), record.lens.size_wh),
        display=Display(display.name, display.size_px, display.size_mm),
        correction=_build_correction(record.correction),
        screen=Screen(
            screen.size_px,
            _decode_array(screen.corner_cam_mm, 3),
            _decode_array(screen.steps_cam_mm, 2, 3),
        ),
        quality=_build_quality(record.quality),
        capture=_build_capture(record.capture) if record.capture else None,
        calibration_id=record.calibration_id,
        drift_history_rad=tuple(map(np.array, record.drift_history_rad)),
        latest_day=record.latest_day,
    )


def _build_camera(record: _CameraRecord) -> Camera:
    distortion = None if record.distortion is None else _decode_array(record.distortion, -1)
    camera = Camera(_decode_array(record.matrix, 3, 3), distortion, fisheye=record.fisheye)
    if camera.focal_px.min() <= 0:
        raise ValueError(f"the focal length must be positive, got {camera.focal_px.min():g}")
    return camera


def _build_correction(
    record: _AngleCorrectionRecord | _PersonalModelRecord,
) -> AngleCorrection | PersonalModel:
    if isinstance(record, _AngleCorrectionRecord):
        return AngleCorrection(
            _decode_array(record.mean_angles_rad, 4), _decode_array(record.weights, TERM_COUNT, 2)
        )
    mean_features = _decode_array(record.mean_features, -1)
    feature_weights = _decode_array(record.feature_weights, 2, len(mean_features))
    return PersonalModel(
        offset_rad=_decode_array(record.offset_rad, 2),
        pose_range=_decode_array(record.pose_range, 3, POSE_SIZE),
        pose_weights=_decode_array(record.pose_weights, POSE_SIZE, 2),
        mean_features=mean_features.astype(np.float32),
        feature_weights=feature_weights.astype(np.float32),
        feature_radius=record.feature_radius,
    )


def _build_quality(record: _QualityRecord) -> CalibrationQuality:
    values = msgspec.structs.asdict(record)
    if record.same_day_accuracy_deg is None:
        values["same_day_accuracy_deg"] = record.accuracy_deg
    return CalibrationQuality(**values)


def _build_capture(record: _CaptureRecord) -> CaptureSettings:
    framing = Framing(record.crop, record.rotate_deg, record.grid, record.mirror)
    return CaptureSettings(framing, record.eye, record.source_size_wh)


def _encode_array(array: Floats) -> Any:
    if array.size > _MAX_PLAIN_ARRAY_SIZE:
        return b64encode(array.astype("<f4").tobytes()).decode()
    return array.tolist()


def _decode_array(values: Any, *shape: int) -> Floats:
    """Convert nested lists or base64 text to a finite array of `shape`, or raise `ValueError`."""
    if isinstance(values, str):
        values = np.frombuffer(b64decode(values), "<f4")
    return np.asarray_chkfinite(values, float).reshape(shape)
