"""The output directory of an analysis, with a manifest of the files that the analysis owns."""

import json
import os
import zlib
from collections.abc import Collection, Iterable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any
from urllib.parse import quote

import msgspec

from gazecaps.app.batch.jobs import get_partial_path
from gazecaps.app.errors import OutputError
from gazecaps.app.outputs.csv_file import CsvFile
from gazecaps.app.outputs.sidecar import get_sidecar_path
from gazecaps.app.storage.files import atomic_write, delete_with_partial_file

_CACHE_DIRECTORY = ".gazecaps"
_MAX_FILE_NAME_BYTES = 180
_RESERVED_CHARACTERS = '%/\\:*?"<>|'


class _Manifest(msgspec.Struct, frozen=True):
    """Schema of files.json. Format 1 is only the list `files`."""

    files: list[str]
    """Relative paths. A file is listed before it is created."""
    study_name: str = ""
    study_location: str = ""
    """A checksum of the study's path relative to the results."""
    format: int = 2


class ResultsDirectory:
    """Writes one study's results, and deletes those that are no longer produced.

    Other files in the directory are never deleted.
    """

    def __init__(self, path: Path, study_directory: Path, overwrite: bool) -> None:
        """Raise `OutputError` if `path` has other contents and `overwrite` is false."""
        self.path = path
        self.manifest_path = path / _CACHE_DIRECTORY / "files.json"
        self._study_directory = study_directory.resolve()
        self._overwrite = overwrite
        self._known_files: set[str] = set()
        self._current_files: set[str] = set()
        _check_output_path(path, study_directory)
        self._check_ownership()

    def begin_run(self, participant_names: Collection[str]) -> None:
        """Delete all data of participants who are not in `participant_names`.

        The caller must hold the lock on `manifest_path`.
        """
        self._check_ownership()
        self._known_files = set(self._load_manifest().files)
        for cache_path in self.manifest_path.parent.glob("[!.]*.npz"):
            self._known_files |= _list_tracking_files(cache_path.stem)
        tracking_files: set[str] = set()
        for name in participant_names:
            tracking_files |= _list_tracking_files(encode_file_name(name))
        other_files = self._known_files - tracking_files
        self._known_files |= tracking_files
        self._save_manifest()
        if any(name.startswith(f"{_CACHE_DIRECTORY}/") for name in other_files):
            # The combined tables and figures also contain the withdrawn participant's data.
            self._delete_files(other_files)

    def get_cache_path(self, participant_name: str) -> Path:
        return self.path.absolute() / _get_cache_file(encode_file_name(participant_name))

    def get_table_path(self, participant_name: str) -> Path:
        return self.path.absolute() / _get_table_file(encode_file_name(participant_name))

    def keep_tracking_files(self, participant_name: str) -> None:
        """Exclude the participant's cache and frame table from deletion by `finish_run`."""
        stem = encode_file_name(participant_name)
        self._register_files(_list_tracking_files(stem, include_partial=False))

    def write_files(self, contents: Mapping[str, bytes]) -> None:
        """Write each relative path's content atomically, unless the file already has it."""
        self._register_files(contents.keys())
        for name, content in contents.items():
            path = self.path / name
            if not (path.is_file() and path.read_bytes() == content):
                with atomic_write(path) as temporary_path:
                    temporary_path.write_bytes(content)

    def write_table(
        self, name: str, column_decimals: Mapping[str, int | None], rows: Iterable[dict[str, Any]]
    ) -> None:
        """Write a CSV file atomically."""
        self._register_files([name])
        with (
            atomic_write(self.path / name) as temporary_path,
            closing(CsvFile(temporary_path, column_decimals)) as table,
        ):
            table.write(rows)

    def finish_run(self) -> None:
        """Delete the files in the manifest that this run neither wrote nor kept."""
        self._delete_files(self._known_files - self._current_files)

    def _register_files(self, names: Collection[str]) -> None:
        self._current_files.update(names)
        if not self._known_files.issuperset(names):
            self._known_files.update(names)
            self._save_manifest()

    def _delete_files(self, names: set[str]) -> None:
        """Delete `names` and the directories that become empty, then update the manifest."""
        for name in names:
            path = self.path / name
            if not path.resolve().is_relative_to(self.path.resolve()):
                continue
            delete_with_partial_file(path)
            for directory in path.parents[: len(Path(name).parts) - 1]:
                if directory.is_dir() and not any(directory.iterdir()):
                    directory.rmdir()
        self._known_files -= names
        self._save_manifest()

    def _check_ownership(self) -> None:
        if self._overwrite or not any(self.path.glob("[!.]*")):
            return
        if not self.manifest_path.is_file():
            raise OutputError(
                f"{self.path} contains files that are not study results. "
                "Choose another --out, or add --overwrite."
            )
        if other_name := self._find_other_study():
            raise OutputError(
                f"{self.path} contains the results of another study, {other_name!r}. Choose "
                "another --out, or add --overwrite to replace them or if the study has moved."
            )

    def _find_other_study(self) -> str:
        """Return the name of the study that owns the directory, or "" if it is this one."""
        manifest = self._load_manifest()
        if manifest.study_location:
            is_same_study = manifest.study_location == self._compute_study_location()
            return "" if is_same_study else manifest.study_name
        # A format 1 manifest names no study, but the BIDS dataset does.
        if self.path.resolve().is_relative_to(self._study_directory):
            return ""
        try:
            name = json.loads((self.path / "bids/dataset_description.json").read_bytes())["Name"]
        except (OSError, ValueError, KeyError, TypeError):
            return ""
        return "" if name == self._study_directory.name else str(name)

    def _compute_study_location(self) -> str:
        try:
            location = os.path.relpath(self._study_directory, self.path.resolve())
        except ValueError:  # The two are on different Windows drives.
            location = str(self._study_directory)
        return f"{zlib.crc32(os.fsencode(Path(location).as_posix())):08x}"

    def _load_manifest(self) -> _Manifest:
        """Read the manifest. The json module is used because file names may not be UTF-8."""
        try:
            content = json.loads(self.manifest_path.read_bytes())
            fields = {"files": content, "format": 1} if isinstance(content, list) else content
            return msgspec.convert(fields, _Manifest)
        except (OSError, ValueError, msgspec.ValidationError):
            return _Manifest([])

    def _save_manifest(self) -> None:
        manifest = _Manifest(
            sorted(self._known_files), self._study_directory.name, self._compute_study_location()
        )
        with atomic_write(self.manifest_path) as temporary_path:
            temporary_path.write_text(json.dumps(msgspec.structs.asdict(manifest)), "utf-8")


def _get_cache_file(stem: str) -> str:
    return f"{_CACHE_DIRECTORY}/{stem}.npz"


def _get_table_file(stem: str) -> str:
    return f"gaze/{stem}.csv"


def _list_tracking_files(stem: str, include_partial: bool = True) -> set[str]:
    """Return the relative paths that tracking writes for the participant file name `stem`."""
    tables = [Path(_get_table_file(stem))]
    if include_partial:
        tables.append(get_partial_path(tables[0]))
    paths = [*tables, *map(get_sidecar_path, tables)]
    return {_get_cache_file(stem), *(path.as_posix() for path in paths)}


def encode_file_name(name: str) -> str:
    """Percent-encode reserved characters, and truncate a long name with a checksum suffix.

    >>> encode_file_name("set 1/Zoë.png")
    'set 1%2FZoë.png'
    """
    escaped = "".join(
        quote(character, safe="") if character in _RESERVED_CHARACTERS else character
        for character in name
    )
    encoded = escaped.encode(errors="surrogateescape")
    if len(encoded) <= _MAX_FILE_NAME_BYTES:
        return escaped
    prefix = encoded[:_MAX_FILE_NAME_BYTES].decode(errors="ignore")
    return f"{prefix}-{zlib.crc32(encoded):08x}"


def _check_output_path(path: Path, study_directory: Path) -> None:
    resolved_path = path.resolve()
    input_directories = [(study_directory / name).resolve() for name in ("participants", "stimuli")]
    is_in_inputs = any(map(resolved_path.is_relative_to, input_directories))
    if is_in_inputs or resolved_path == study_directory.resolve():
        raise OutputError(f"{path} is an input directory of the study. Choose another --out.")
    if path.exists() and not path.is_dir():
        raise OutputError(f"--out must be a directory, and {path} is a file.")
