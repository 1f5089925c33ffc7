"""An unbuffered CSV writer that never leaves a partial row."""

import csv
import io
from collections.abc import Iterable, Mapping
from pathlib import Path

from gazecaps.app.outputs.rows import Row
from gazecaps.app.storage.files import append_atomically

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "\n", " ")


class CsvFile:
    """A CSV file that the first `write` creates, with its header."""

    def __init__(self, path: Path, decimals: Mapping[str, int | None]) -> None:
        """Configure the columns. `decimals` maps each to its decimal places, or None for text."""
        self._path = path
        self._format_specs = {
            column: None if decimal_count is None else f"z.{decimal_count}f"
            for column, decimal_count in decimals.items()
        }
        self._file: io.FileIO | None = None
        self._buffer = io.StringIO()
        self._csv_writer = csv.writer(self._buffer)
        self._csv_writer.writerow(self._format_specs)

    def write(self, rows: Iterable[Row]) -> None:
        """Append `rows`. If the disk is full, this raises OSError and appends none of them."""
        if self._file is None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self._path.open("wb", buffering=0)
        self._csv_writer.writerows(map(self._format_row, rows))
        if text := self._buffer.getvalue():
            self._buffer.seek(0)
            self._buffer.truncate()
            append_atomically(self._file, text.encode(errors="backslashreplace"))

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _format_row(self, row: Row) -> list[str]:
        cells = []
        for column, format_spec in self._format_specs.items():
            value = row[column]
            if value is None:
                cells.append("")
            elif format_spec:
                cells.append(format(value, format_spec))
            else:
                cells.append(escape_formula(value, column))
        return cells


def escape_formula(text: str, column: str = "") -> str:
    """Return `text` with a prefix that stops a spreadsheet from evaluating it, if it needs one.

    In the `source` column the prefix is "./", so that the path still names the same file.

    >>> escape_formula("=1+1"), escape_formula("=a.jpg", "source")
    ("'=1+1", './=a.jpg')
    """
    if not text.startswith(_FORMULA_PREFIXES):
        return text
    return f"./{text}" if column == "source" else f"'{text}"
