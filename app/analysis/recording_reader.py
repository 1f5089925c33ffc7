"""Reads one subject's samples from a CSV file written by `track` or the window."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gazecaps.app.analysis.subject import find_subject_ids
from gazecaps.app.errors import DataError
from gazecaps.app.geometry import Floats
from gazecaps.app.outputs.sidecar import get_screen_size_px, read_sidecar
from gazecaps.app.storage.tables import TableRow, read_table

_MAX_FRAME_DURATION_S = 0.25
_MAX_LISTED_FACE_IDS = 12
_COLUMNS = ("pitch_deg", "yaw_deg", "screen_x_px", "screen_y_px", "fixation_id", "blink")


@dataclass(frozen=True, slots=True, eq=False)
class GazeRecording:
    """One subject's samples, with one array row per frame and NaN for missing values."""

    title: str
    omitted_description: str
    """Names the faces and sources that were not read. Empty if there are none."""
    time_s: Floats
    angles_deg: Floats
    """Pitch and yaw."""
    screen_px: Floats
    fixation_id: Floats
    blink: NDArray[np.bool_]
    markers: list[tuple[float, str]]
    """The time in seconds and the text of each marker."""
    screen_size_px: tuple[int, int] | None

    @property
    def has_screen_points(self) -> bool:
        return bool(np.isfinite(self.screen_px).any())

    @property
    def duration_s(self) -> Floats:
        return np.diff(self.time_s, append=self.time_s[-1]).clip(1e-3, _MAX_FRAME_DURATION_S)


def read_recording(path: Path, source: str | None, face_ids: Sequence[int] = ()) -> GazeRecording:
    """Read the rows of `source` and `face_ids` from the table at `path`.

    `source` defaults to the one with the most rows, and `face_ids` to all ids of the main
    subject. A table of still images is read as one sequence, at one second per image.
    """
    rows = read_table(path, ["pitch_deg"])
    source_counts = Counter(row.cells.get("source", "") for row in rows)
    is_image_set = source is None and _is_image_set(rows)
    if not is_image_set:
        source = source or source_counts.most_common(1)[0][0]
        rows = [row for row in rows if row.cells.get("source", "") == source]

    rows_by_face = _group_rows_by_face(rows)
    selected_ids = _select_face_ids(rows_by_face, face_ids, path)
    frames = _group_rows_by_frame(rows)
    if is_image_set:
        title = f"{len(frames)} images, one per second"
        time_s = [float(index) for index in range(len(frames))]
    else:
        title = f"{source}, {_format_face_ids(selected_ids)}"
        time_s = [frame[0].parse_number("time_s", allow_digit_grouping=False) for frame in frames]

    omitted = []
    if other_ids := rows_by_face.keys() - selected_ids:
        omitted.append(f"{_format_face_ids(other_ids)} (see --face)")
    if len(source_counts) > 1 and not is_image_set:
        omitted.append(f"{len(source_counts) - 1} of {len(source_counts)} sources (see --source)")
    values = np.array([_parse_frame_values(frame, selected_ids) for frame in frames])
    return GazeRecording(
        title=title,
        omitted_description=" and ".join(omitted),
        time_s=np.array(time_s),
        angles_deg=values[:, :2],
        screen_px=values[:, 2:4],
        fixation_id=values[:, 4],
        blink=values[:, 5] == 1,
        markers=_parse_markers(frames, time_s, is_image_set),
        screen_size_px=get_screen_size_px(read_sidecar(path)),
    )


def _is_image_set(rows: Sequence[TableRow]) -> bool:
    has_zero_times = all(_parse_value(row, "time_s") == 0 for row in rows)
    return has_zero_times and len(_group_rows_by_frame(rows)) > 1


def _group_rows_by_frame(rows: Sequence[TableRow]) -> list[list[TableRow]]:
    rows_by_frame = defaultdict(list)
    for row in rows:
        frame_key = tuple(map(row.cells.get, ("source", "frame", "time_s")))
        rows_by_frame[frame_key].append(row)
    return list(rows_by_frame.values())


def _group_rows_by_face(rows: Sequence[TableRow]) -> dict[int, list[TableRow]]:
    rows_by_face = defaultdict(list)
    for row in rows:
        if row.has_value("face_id") or row.has_value("pitch_deg"):
            rows_by_face[_parse_face_id(row)].append(row)
    return rows_by_face


def _select_face_ids(
    rows_by_face: dict[int, list[TableRow]], requested_ids: Sequence[int], path: Path
) -> set[int]:
    faces_with_gaze = {
        face_id: rows
        for face_id, rows in rows_by_face.items()
        if any(row.has_value("pitch_deg") for row in rows)
    }
    if not faces_with_gaze:
        raise DataError(f"{path} has no gaze values for the selected source. Check --source.")
    if missing_ids := set(requested_ids) - faces_with_gaze.keys():
        raise DataError(
            f"{path} has no gaze values for {_format_face_ids(missing_ids)}. "
            f"Set --face to one of: {_format_face_ids(faces_with_gaze.keys())}."
        )
    return set(requested_ids or find_subject_ids(faces_with_gaze))


def _parse_frame_values(frame_rows: Sequence[TableRow], face_ids: set[int]) -> list[float]:
    """Return the `_COLUMNS` of the first row that belongs to `face_ids`, or NaNs."""
    for row in frame_rows:
        if _parse_face_id(row) in face_ids:
            return [_parse_value(row, column) for column in _COLUMNS]
    return [math.nan] * len(_COLUMNS)


def _parse_markers(
    frames: Sequence[Sequence[TableRow]], frame_times_s: Sequence[float], is_image_set: bool
) -> list[tuple[float, str]]:
    markers = []
    for (row, *_), time_s in zip(frames, frame_times_s, strict=True):
        if row.has_value("marker"):
            marker_time_s = time_s if is_image_set else _parse_value(row, "marker_time_s", time_s)
            markers.append((marker_time_s, row.get_text("marker")))
    return markers


def _parse_face_id(row: TableRow) -> int:
    return int(_parse_value(row, "face_id", 0))


def _parse_value(row: TableRow, column: str, default: float = math.nan) -> float:
    if not row.has_value(column):
        return default
    return row.parse_number(column, allow_digit_grouping=False)


def _format_face_ids(face_ids: Collection[int]) -> str:
    noun = "faces" if len(face_ids) > 1 else "face"
    id_list = ", ".join(map(str, sorted(face_ids)[:_MAX_LISTED_FACE_IDS]))
    ellipsis = "…" if len(face_ids) > _MAX_LISTED_FACE_IDS else ""
    return f"{noun} {id_list}{ellipsis}"
