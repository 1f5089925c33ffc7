"""The layout of `--out-dir`: the table of each source file, and whether it is up to date."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath

import msgspec

from gazecaps.app.batch.jobs import BatchConfig, TrackingJob
from gazecaps.app.errors import OutputError
from gazecaps.app.gaze.model_info import ModelInfo
from gazecaps.app.outputs.event_table import has_current_columns
from gazecaps.app.outputs.sidecar import (
    RecordingSettings,
    SourceRecord,
    has_valid_sidecar,
    read_sidecar,
)
from gazecaps.app.sources.fingerprint import compute_file_fingerprint

_CONFLICT_ADVICE = "Specify a different --out-dir, or pass --overwrite."
_IGNORED_SETTINGS = ("version", "provider")
"""A difference in these does not invalidate a table."""


def assign_table_paths(
    input_names: Sequence[str], source_names: Sequence[str], output_directory: Path
) -> dict[str, Path]:
    """Return the table path in `output_directory` for each of `source_names`.

    `input_names` are the files and directories specified by the user, and `source_names` their
    expansion. The path of a source's existing table is reused. A new table path mirrors the
    source's path relative to the common ancestor of the inputs.
    """
    input_root = _find_common_directory(input_names)
    existing_tables = _index_tables_by_source(output_directory)
    names_by_path = {_make_absolute(name): name for name in source_names}
    table_paths = {}
    for source_path, name in names_by_path.items():
        table_path = output_directory / f"{source_path.relative_to(input_root)}.csv"
        if candidates := existing_tables.get(source_path.resolve()):
            if table_path not in candidates:
                table_path = candidates[0]
            candidates.remove(table_path)  # Two links to one file need two tables.
        table_paths[name] = table_path
    if len(set(table_paths.values())) < len(table_paths):
        raise OutputError(
            f"Multiple source files map to the same table path in {output_directory}. "
            f"{_CONFLICT_ADVICE}"
        )
    return table_paths


def get_events_path(table_path: Path) -> Path:
    return table_path.with_suffix(".events.csv")


def list_pending_jobs(
    config: BatchConfig, table_paths: Mapping[str, Path], with_events: bool, overwrite: bool
) -> list[TrackingJob]:
    """Return a job for each source whose outputs are missing or stale, or for all if `overwrite`.

    Raises:
        OutputError: An existing table was generated from a different source or settings.
    """
    session = config.get_session()
    settings = msgspec.convert(session.describe_settings(config.outputs), RecordingSettings)
    model_info = session.estimator.model.info
    jobs = []
    for name, table_path in table_paths.items():
        events_path = get_events_path(table_path)
        is_complete = not overwrite and _is_up_to_date(table_path, name, settings, model_info)
        if is_complete and (not with_events or has_current_columns(events_path)):
            continue
        # Existing events are rewritten too, so that they always match their table.
        writes_events = with_events or (table_path.exists() and events_path.exists())
        jobs.append(
            TrackingJob(
                name,
                table_path,
                events_path if writes_events else None,
                overwrite=table_path.exists(),
            )
        )
    return jobs


def _is_up_to_date(
    table_path: Path, source_name: str, settings: RecordingSettings, model_info: ModelInfo
) -> bool:
    """Return whether `table_path` was generated from the current content of `source_name`."""
    if not table_path.exists():
        return False
    source_path = Path(source_name)
    sidecar = read_sidecar(table_path)
    record = sidecar.sources[0] if sidecar and sidecar.sources else None
    if not (sidecar and record and _is_record_of(record, table_path, source_path)):
        raise OutputError(
            f"{table_path} exists, but was not generated from {source_name}. {_CONFLICT_ADVICE}"
        )
    if setting_name := _find_changed_setting(sidecar.settings, settings, model_info):
        raise OutputError(
            f"{table_path} was generated with a different value of {setting_name}. "
            f"{_CONFLICT_ADVICE}"
        )

    source_stat = source_path.stat()
    if record.file is None:
        # Without a checksum, ctime detects a file that was moved into place with an old mtime.
        return table_path.stat().st_mtime >= max(source_stat.st_mtime, source_stat.st_ctime)
    if record.file.content != compute_file_fingerprint(source_path):
        return False
    return table_path.stat().st_mtime >= source_stat.st_mtime


def _find_changed_setting(
    stored: RecordingSettings, current: RecordingSettings, model_info: ModelInfo
) -> str | None:
    """Return the name of a setting that differs between `stored` and `current`, or None."""
    if model_info.matches_fingerprint(stored.model.id):
        stored.model.id = current.model.id
    for name in RecordingSettings.__struct_fields__:
        if name not in _IGNORED_SETTINGS and getattr(stored, name) != getattr(current, name):
            return name
    return None


def _is_record_of(record: SourceRecord, table_path: Path, source_path: Path) -> bool:
    """Return whether `record` describes `source_path`, which may have been moved since."""
    recorded_path = _resolve_recorded_path(record, table_path)
    if recorded_path.is_file():
        return recorded_path.samefile(source_path)
    if record.file:
        return record.file.content == compute_file_fingerprint(source_path)
    # Only the source's name is recorded, relative to an unknown working directory.
    trailing_parts = tuple(part for part in PurePath(record.source).parts if part != "..")
    return _make_absolute(source_path).parts[-len(trailing_parts) :] == trailing_parts


def _resolve_recorded_path(record: SourceRecord, table_path: Path) -> Path:
    path = table_path.parent / record.file.path if record.file else Path(record.source)
    return path.resolve()


def _index_tables_by_source(output_directory: Path) -> dict[Path, list[Path]]:
    """Return the existing tables in `output_directory`, by the resolved path of their source."""
    tables: dict[Path, list[Path]] = {}
    for table_path in filter(has_valid_sidecar, sorted(output_directory.rglob("*.csv"))):
        sidecar = read_sidecar(table_path)
        if not sidecar or not sidecar.sources:
            continue
        record = sidecar.sources[0]
        if table_path.stem == PurePath(record.source).name:
            tables.setdefault(_resolve_recorded_path(record, table_path), []).append(table_path)
    return tables


def _find_common_directory(input_names: Sequence[str]) -> str:
    """Return the deepest directory that contains every input."""
    paths = [_make_absolute(name) for name in input_names]
    directories = [path if path.is_dir() else path.parent for path in paths]
    drives = sorted({directory.drive for directory in directories})
    if len(drives) > 1:
        raise OutputError(f"--out-dir requires all sources on one drive, got {', '.join(drives)}.")
    return os.path.commonpath(directories)


def _make_absolute(path: str | Path) -> Path:
    """Return the normalised absolute path, without resolving symbolic links."""
    return Path(os.path.abspath(path))  # noqa: PTH100
