"""The sidecar: a JSON file beside a recording that describes its settings and sources."""

import copy
import json
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import msgspec

from gazecaps.app.errors import DataError, OutputError
from gazecaps.app.results import Result
from gazecaps.app.sources.fingerprint import build_file_record
from gazecaps.app.sources.frame import Frame
from gazecaps.app.storage.files import atomic_write

_FORMAT_VERSION = 1
_SAVE_INTERVAL_S = 1.0

_PositiveInt = Annotated[int, msgspec.Meta(gt=0, le=2**31)]


class ModelRecord(msgspec.Struct):
    """The gaze model that produced a recording."""

    id: str
    """The model's fingerprint."""
    head: str | None = None
    precision: str | None = None


class RecordingSettings(msgspec.Struct, kw_only=True):
    """All settings that affect a recording. Keys missing from older files use their defaults."""

    version: str | None = None
    model: ModelRecord
    provider: str | None = None
    lens: dict[str, Any] | None = None
    framing: dict[str, Any] | None = None
    eye: str = "both"
    exact: bool = False
    smooth: bool = False
    columns: str = "gazecaps"
    duration_s: float | None = None
    calibration: dict[str, Any] | None = None
    """The profile, as the calibration package describes it."""
    recognition: str | None = None
    """A checksum of the enrolled people and their profiles."""


class FileRecord(msgspec.Struct):
    """Identifies a source file."""

    path: str
    """Relative to the sidecar's directory, unless it is on another drive."""
    content: str
    """The file's size and sampled checksum."""


class SourceRecord(msgspec.Struct):
    """One uninterrupted pass through a source, at one frame size."""

    source: str
    file: FileRecord | None = None
    camera: dict[str, Any] = {}
    first_frame: int = 0
    start_s: float = 0.0
    frames: int = 0
    dropped_frames: int = 0
    repeated_frames: int = 0


class Sidecar(msgspec.Struct, kw_only=True):
    """The schema of a sidecar file."""

    format: int = _FORMAT_VERSION
    settings: RecordingSettings
    sources: list[SourceRecord]


class _FormatHeader(msgspec.Struct):
    """The sidecar fields common to all format versions."""

    format: int


class _ScreenSummary(msgspec.Struct):
    size_px: tuple[_PositiveInt, _PositiveInt]


class _CalibrationSummary(msgspec.Struct):
    """The part of `RecordingSettings.calibration` that readers of a recording use."""

    screen: _ScreenSummary


def get_sidecar_path(recording_path: Path) -> Path:
    return recording_path.with_name(f"{recording_path.name}.json")


def read_sidecar(recording_path: Path) -> Sidecar | None:
    """Return the sidecar of `recording_path`, or None if the sidecar file does not exist.

    Raises:
        DataError: The sidecar is invalid, or has a newer format.
    """
    path = get_sidecar_path(recording_path)
    if not path.is_file():
        return None
    try:
        content = _read_json(path)
        if msgspec.convert(content, _FormatHeader).format > _FORMAT_VERSION:
            raise DataError(
                f"{path} was written by a newer gazecaps: its format version exceeds "
                f"{_FORMAT_VERSION}. Upgrade gazecaps to read it."
            )
        sidecar = msgspec.convert(content, Sidecar)
        get_screen_size_px(sidecar)  # Validates the calibration.
    except (msgspec.ValidationError, RecursionError, ValueError) as error:
        raise DataError(
            f"{path} is corrupt ({error}). Delete it, or track the source again."
        ) from error
    return sidecar


def get_screen_size_px(sidecar: Sidecar | None) -> tuple[int, int] | None:
    """Return the calibrated screen's width and height from `sidecar`, or None without a profile."""
    if sidecar is None or not sidecar.settings.calibration:
        return None
    return msgspec.convert(sidecar.settings.calibration, _CalibrationSummary).screen.size_px


def has_valid_sidecar(recording_path: Path) -> bool:
    """Return whether `recording_path` has a valid sidecar with no unknown top-level keys."""
    try:
        if read_sidecar(recording_path) is None:
            return False
    except DataError:
        return False
    return set(_read_json(get_sidecar_path(recording_path))) == set(Sidecar.__struct_fields__)


def write_sidecar(recording_path: Path, sidecar: Sidecar) -> None:
    """Write `sidecar` atomically to the sidecar path of `recording_path`."""
    # Unlike msgspec, json can encode the surrogates of a file name that is not valid Unicode.
    text = json.dumps(msgspec.to_builtins(sidecar))
    with atomic_write(get_sidecar_path(recording_path)) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def describe_file(path: Path, sidecar_directory: Path) -> FileRecord | None:
    """Return the record of the source file at `path`, or None if it is not a regular file."""
    return msgspec.convert(build_file_record(path, sidecar_directory), FileRecord | None)


def _read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8-sig"))


class SidecarWriter:
    """Saves the sidecar at the first frame, each second of a live source, and at the end.

    Another program, such as a virus scanner on Windows, may hold the file open. The periodic saves
    therefore run on a separate thread, and only the final save reports a failure.
    """

    def __init__(
        self, recording_path: Path, settings: Mapping[str, Any], base_directory: Path = Path()
    ) -> None:
        """`settings` has the fields of RecordingSettings, and is read again at each save.

        Relative source names are resolved against `base_directory`.
        """
        self._recording_path = recording_path
        self._settings = settings
        self._base_directory = base_directory
        self._sources: list[SourceRecord] = []
        self._previous_frame: Frame | None = None
        self._saved_unix_s = 0.0
        self._save_thread: threading.Thread | None = None

    def write(self, result: Result) -> None:
        frame = result.frame
        previous = self._previous_frame
        self._previous_frame = frame
        if (
            previous
            and frame.is_later_in_same_pass(previous)
            and frame.pixels.shape == previous.pixels.shape
        ):
            self._sources[-1].dropped_frames += frame.index - previous.index - 1
        else:
            self._sources.append(self._describe_source(result))
        self._sources[-1].frames += 1
        self._sources[-1].repeated_frames += frame.repeated

        captured_unix_s = frame.captured_unix_s or 0
        if previous is None or captured_unix_s > self._saved_unix_s + _SAVE_INTERVAL_S:
            self._saved_unix_s = captured_unix_s
            self._start_periodic_save()

    def close(self) -> None:
        if self._save_thread:
            self._save_thread.join()
        if self._sources:
            write_sidecar(self._recording_path, self._build_sidecar())

    def _start_periodic_save(self) -> None:
        if self._save_thread and self._save_thread.is_alive():
            return
        sidecar = self._build_sidecar()

        def save_sidecar() -> None:
            with suppress(OSError, OutputError):
                write_sidecar(self._recording_path, sidecar)

        self._save_thread = threading.Thread(target=save_sidecar, name="sidecar")
        self._save_thread.start()

    def _build_sidecar(self) -> Sidecar:
        """Return a snapshot, which later frames do not modify."""
        settings = msgspec.convert(self._settings, RecordingSettings)
        return Sidecar(settings=settings, sources=[copy.copy(record) for record in self._sources])

    def _describe_source(self, result: Result) -> SourceRecord:
        frame = result.frame
        height, width, _ = frame.pixels.shape
        file = None
        if not frame.live:
            file = describe_file(self._base_directory / frame.source, self._recording_path.parent)
        return SourceRecord(
            source=frame.source,
            file=file,
            camera={"name": frame.device or None, "size_px": [width, height]}
            | result.camera.to_json(),
            first_frame=frame.index,
            start_s=frame.time_s,
        )
