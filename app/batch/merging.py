"""Concatenates the per-file outputs of a batch into single tables."""

from pathlib import Path

from gazecaps.app.batch.jobs import TrackingJob, get_partial_path
from gazecaps.app.outputs.recording import OutputOptions
from gazecaps.app.outputs.sidecar import Sidecar, describe_file, read_sidecar, write_sidecar
from gazecaps.app.storage.files import append_atomically

_CHUNK_SIZE_BYTES = 65_536


class CsvConcatenator:
    """Concatenates CSV files with identical columns into one file with a single header."""

    def __init__(self, output_path: Path) -> None:
        self._output_path = output_path
        self._has_header = False

    def append_file(self, input_path: Path) -> None:
        """Append the rows of `input_path`. The first call replaces any existing output."""
        self._output_path.parent.mkdir(parents=True, exist_ok=True)
        mode = "ab" if self._has_header else "wb"
        with input_path.open("rb") as input_file, self._output_path.open(mode, 0) as output_file:
            if self._has_header:
                input_file.readline()
            self._has_header = True
            while lines := input_file.readlines(_CHUNK_SIZE_BYTES):
                append_atomically(output_file, b"".join(lines))  # type: ignore[arg-type]


class OutputMerger:
    """Moves the outputs of each job into the table, event table and sidecar of `outputs`."""

    def __init__(self, outputs: OutputOptions) -> None:
        self._recording_path = outputs.paths[0]
        self._table = CsvConcatenator(outputs.table) if outputs.table else None
        self._events = CsvConcatenator(outputs.events) if outputs.events else None
        self._sidecar: Sidecar | None = None

    def merge_job(self, job: TrackingJob) -> None:
        """Append the output files of `job`, including partial ones, and then delete them."""
        if self._events and (events_path := _find_written_file(job.events_path)):
            self._events.append_file(events_path)
            events_path.unlink()
        if table_path := _find_written_file(job.table_path):
            if self._table:
                self._table.append_file(table_path)
            table_path.unlink()
            if sidecar := read_sidecar(table_path):
                self._merge_sidecar(sidecar, Path(job.source_name))

    def close(self) -> None:
        """Write the merged sidecar."""
        if self._sidecar:
            write_sidecar(self._recording_path, self._sidecar)

    def _merge_sidecar(self, sidecar: Sidecar, source_path: Path) -> None:
        for record in sidecar.sources:  # Its path must be relative to the merged sidecar.
            record.file = describe_file(source_path, self._recording_path.parent)
        if self._sidecar:
            self._sidecar.sources += sidecar.sources
        else:
            self._sidecar = sidecar


def _find_written_file(path: Path | None) -> Path | None:
    """Return `path` or its partial file, whichever exists, or None."""
    if path is None:
        return None
    return next(filter(Path.exists, (path, get_partial_path(path))), None)
