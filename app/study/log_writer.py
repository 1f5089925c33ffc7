"""Writes a participant's log.csv incrementally, so that an interrupted session keeps its rows."""

from pathlib import Path

from gazecaps.app.calibration.profile import Display
from gazecaps.app.outputs.csv_file import CsvFile

_COLUMN_DECIMALS: dict[str, int | None] = {
    "kind": None,
    "start_s": 3,
    "end_s": 3,
    "x_px": 1,
    "y_px": 1,
    "stimulus": None,
    "screen_w_px": 0,
    "screen_h_px": 0,
    "screen_w_mm": 0,
}

ScreenContent = tuple[str, tuple[float, float] | str]
"""The row's kind, and either the target position in pixels or the stimulus name."""


class StudyLogWriter:
    """Writes one row for each interval during which the screen content is constant."""

    def __init__(self, path: Path, display: Display) -> None:
        self._file = CsvFile(path, _COLUMN_DECIMALS)
        self._display = display
        self._content: ScreenContent | None = None
        self._content_start_s = 0.0

    def set_content(self, content: ScreenContent | None, time_s: float) -> None:
        """Record that the screen displays `content` from `time_s`. None is not logged."""
        if content == self._content:
            return
        if self._content and round(time_s, 3) > round(self._content_start_s, 3):
            self._write_row(self._content, self._content_start_s, time_s)
        self._content = content
        self._content_start_s = time_s

    def close(self, time_s: float) -> None:
        """End the current row at `time_s` and close the file."""
        self.set_content(None, time_s)
        self._file.close()

    def _write_row(self, content: ScreenContent, start_s: float, end_s: float) -> None:
        kind, value = content
        row = dict.fromkeys(_COLUMN_DECIMALS) | {"kind": kind, "start_s": start_s, "end_s": end_s}
        if isinstance(value, str):
            row["stimulus"] = value
        else:
            row["x_px"], row["y_px"] = value
        row["screen_w_px"], row["screen_h_px"] = self._display.size_px
        if self._display.size_mm:
            row["screen_w_mm"] = self._display.size_mm[0]
        self._file.write([row])
