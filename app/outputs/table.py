"""Writes the per-frame table in the gazecaps format."""

from collections import deque
from collections.abc import Sequence
from pathlib import Path

from gazecaps.app.gaze.events import FrameGapEstimator
from gazecaps.app.outputs.csv_file import CsvFile
from gazecaps.app.outputs.rows import COLUMN_DECIMALS, Row, build_rows
from gazecaps.app.results import Marker, Result
from gazecaps.app.sources.frame import Frame

_MIN_BUFFER_DURATION_S = 0.35
_MAX_BUFFERED_ROWS = 4096


class TableWriter:
    """Buffers rows, so that a fixation's id can be backfilled into its first rows."""

    def __init__(self, path: Path) -> None:
        self._file = CsvFile(path, COLUMN_DECIMALS)
        self._buffered_rows = deque[Row]()
        self._previous_frame: Frame | None = None
        self._gap_estimator = FrameGapEstimator()
        self._fixation_ids: dict[int, int] = {}
        """The latest fixation id of each face id."""

    def write(self, result: Result) -> None:
        frame = result.frame
        if not frame.is_successor_of(self._previous_frame):
            self._flush_rows()
            self._fixation_ids = {}
            self._gap_estimator = FrameGapEstimator()
        self._previous_frame = frame
        self._backfill_fixation_ids(result)
        self._buffered_rows.extend(build_rows(result))
        if frame.still:
            self._flush_rows()
        else:
            duration_s = max(self._gap_estimator.update(frame.time_s), _MIN_BUFFER_DURATION_S)
            self._file.write(self._pop_rows_before(frame.time_s - duration_s))

    def write_markers(self, markers: Sequence[Marker]) -> None:
        """Add trailing `markers` to the rows of the last frame."""
        if not markers or self._previous_frame is None:
            return
        for row in self._buffered_rows:
            if row["frame"] == self._previous_frame.index:
                texts = [row["marker"], *(marker.text for marker in markers)]
                row["marker"] = "; ".join(filter(None, texts)) or None
                if row["marker_time_s"] is None:
                    row["marker_time_s"] = markers[0].time_s

    def close(self) -> None:
        try:
            self._flush_rows()
        finally:
            self._file.close()

    def _backfill_fixation_ids(self, result: Result) -> None:
        """Label the buffered rows of each fixation that `result` is the first to report."""
        for face in result.faces:
            event = face.event
            if event is None or event.kind != "fixation":
                continue
            if self._fixation_ids.get(face.face_id) == event.id:
                continue
            self._fixation_ids[face.face_id] = event.id
            for row in self._buffered_rows:
                if row["face_id"] == face.face_id and row["time_s"] >= event.start_s:
                    row["fixation_id"] = event.id

    def _pop_rows_before(self, time_s: float) -> list[Row]:
        """Remove and return the rows older than `time_s`, and any beyond the buffer's capacity."""
        buffered_rows = self._buffered_rows
        rows = []
        while buffered_rows and (
            buffered_rows[0]["time_s"] < time_s or len(buffered_rows) > _MAX_BUFFERED_ROWS
        ):
            rows.append(buffered_rows.popleft())
        return rows

    def _flush_rows(self) -> None:
        if rows := list(self._buffered_rows):
            self._buffered_rows.clear()
            self._file.write(rows)
