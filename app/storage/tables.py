"""A CSV reader that accepts the delimiters and number formats of spreadsheets in any locale."""

import csv
import io
import math
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

from gazecaps.app.errors import DataError

MAX_TABLE_BYTES = 100_000_000
_DELIMITERS = ",;\t"
_MISSING_VALUES = ("", "na", "n/a", "nan", "null", "none")
_UNIT_SUFFIX = re.compile(r"_(px|mm|deg|s)$")
_GROUPED_NUMBER = re.compile(
    r"[-+]?[1-9]\d{0,2}(?P<separator>[.,])\d{3}(?P<fraction>(?!(?P=separator))[.,]\d+)?"
)
"""Matches 1,234 and 1.234, which are ambiguous, and 1,234.5 and 1.234,5, which are not."""
_UNAMBIGUOUS_DECIMAL_TEMPLATE = (
    r"\n[-+]?(?:\d*{0}(?:\d\d?|\d{{4,}})|(?:0|\d{{4,}}|[\d.,]+[.,]\d{{3}}){0}\d+)\n"
)
"""Matches a line with a number in which the separator {0} can only be a decimal separator."""


@dataclass(frozen=True, slots=True)
class TableRow:
    """One data row. Its accessors raise `DataError` with the row's location."""

    location: str
    """The file and line number."""
    cells: Mapping[str, str]
    decimal_marks: str = "."
    """The decimal separators that the table uses. Empty if that cannot be determined."""

    def has_value(self, column: str) -> bool:
        return bool(self.cells.get(column))

    def has_number(self, column: str) -> bool:
        """Return whether `column` is neither empty nor a missing-value marker of R or pandas."""
        return self.cells.get(column, "").lower() not in _MISSING_VALUES

    def get_text(self, column: str) -> str:
        """Return the value of `column`, which must not be empty."""
        if not self.has_value(column):
            raise DataError(f"{self.location}: {column} is missing.")
        return self.cells[column]

    def parse_number(
        self,
        column: str,
        minimum: float = -math.inf,
        maximum: float = math.inf,
        allow_digit_grouping: bool = True,
    ) -> float:
        """Return the value of `column` as a finite number in [`minimum`, `maximum`].

        If `allow_digit_grouping` is false, the separator in "1,234" is always a decimal separator.
        """
        text = self.get_text(column)
        may_be_grouped = allow_digit_grouping and max(maximum, -minimum) >= 1000
        ungrouped = self._remove_grouping(
            column, text.replace("\N{MINUS SIGN}", "-"), may_be_grouped
        )
        try:
            value = float(ungrouped.replace(",", "."))
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise DataError(f"{self.location}: {column} = {text!r} is not a number.")
        if not minimum <= value <= maximum:
            raise DataError(
                f"{self.location}: {column} = {text} must be in [{minimum:g}, {maximum:g}]."
            )
        return value

    def _remove_grouping(self, column: str, text: str, may_be_grouped: bool) -> str:
        """Return `text` without a thousands separator. Raise `DataError` if it is ambiguous."""
        match = _GROUPED_NUMBER.fullmatch(text)
        if match is None:
            return text
        separator = match["separator"]
        if match["fraction"]:
            return text.replace(separator, "")
        if not may_be_grouped or (separator == "." and self.decimal_marks == "."):
            return text
        if separator == "." and self.decimal_marks == ",":
            return text.replace(separator, "")
        separator_name = "comma" if separator == "," else "point"
        raise DataError(
            f"{self.location}: the {separator_name} in {column} = {text} could mark thousands or "
            "decimals. Write it without a separator, or with fewer decimals."
        )


def read_table(
    path: Path, key_columns: Collection[str], allow_empty: bool = False
) -> list[TableRow]:
    """Return the rows below the header, which is the first line with one of `key_columns`.

    Column names are lower-cased, with underscores for spaces and hyphens. Blank rows are skipped.

    Raises:
        DataError: The file is too large, is not UTF-8 CSV, has no such header, or has no rows
            while `allow_empty` is false.
    """
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise DataError(
            f"{path} is {path.stat().st_size:,} bytes, which is larger than the limit of "
            f"{MAX_TABLE_BYTES // 10**6} MB."
        )
    try:
        text = path.read_text(encoding="utf-8-sig")
        for delimiter in _DELIMITERS:
            rows = _parse_rows(text, delimiter, key_columns, path)
            if rows is not None:
                break
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from error
    except csv.Error as error:
        raise DataError(f"{path} is not a CSV table: {error}.") from error
    if rows is None:
        raise DataError(f"{path} has no header with a column named {' or '.join(key_columns)}.")
    if not (rows or allow_empty):
        raise DataError(f"{path} has no rows below its header.")
    return rows


def _parse_rows(
    text: str, delimiter: str, key_columns: Collection[str], path: Path
) -> list[TableRow] | None:
    """Parse `text` with `delimiter`. Return None if no line has one of `key_columns`."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    lines = ([cell.strip() for cell in line] for line in reader)
    header = _find_header(lines, key_columns)
    if header is None:
        return None
    column_names = [name for name in header if name]
    if len(set(column_names)) < len(column_names):
        raise DataError(
            f"{path}, line {reader.line_num}: two columns have the same name in {column_names}."
        )

    cells_by_location: dict[str, dict[str, str]] = {}
    for line in filter(any, lines):
        location = f"{path}, line {reader.line_num}"
        if any(line[len(header) :]):
            raise DataError(
                f"{location}: the row has more cells ({len(line)}) than the header ({len(header)})."
            )
        cells_by_location[location] = dict(zip_longest(header, line, fillvalue=""))

    separators = _detect_decimal_separators(header, cells_by_location.values(), delimiter)
    return [TableRow(location, cells, separators) for location, cells in cells_by_location.items()]


def _find_header(lines: Iterable[list[str]], key_columns: Collection[str]) -> list[str] | None:
    """Consume `lines` up to and including the header, and return its normalised names."""
    for line in lines:
        names = [re.sub(r"[\s-]+", "_", cell.lower()) for cell in line]
        if any(key in names for key in key_columns):
            return names
    return None


def _detect_decimal_separators(
    header: list[str], rows: Iterable[Mapping[str, str]], delimiter: str
) -> str:
    """Return the decimal separators that occur in the columns whose names end in a unit."""
    numeric_columns = [name for name in header if _UNIT_SUFFIX.search(name)]
    values = (cells[column] for cells in rows for column in numeric_columns)
    value_lines = "\n".join(["", *values, ""])
    separators = "".join(
        separator
        for separator in ".,"
        if re.search(_UNAMBIGUOUS_DECIMAL_TEMPLATE.format(f"[{separator}]"), value_lines)
    )
    if separators:
        return separators
    # Locales with a decimal comma delimit cells with semicolons, so only those stay ambiguous.
    return "" if delimiter == ";" else "."
