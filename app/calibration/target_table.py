"""Parses the screen and the targets from the rows of a calibration table or a study log."""

from collections.abc import Sequence

import numpy as np

from gazecaps.app.calibration.profile import Display
from gazecaps.app.calibration.targets import TargetTrajectory, split_trajectories
from gazecaps.app.errors import DataError
from gazecaps.app.geometry import Floats
from gazecaps.app.storage.tables import TableRow

_MIN_STATIC_TARGET_S = 0.2
"""Consecutive rows that are shorter than this are the positions of one moving target."""
_MAX_ROW_GAP_S = _MIN_STATIC_TARGET_S / 2
"""After a longer gap between two such rows, the target is taken to have been hidden."""
_SCREEN_SIDE_RANGE = (60, 1e5)
"""In pixels and in millimetres."""


def parse_display(
    row: TableRow,
    size_px: tuple[int, int] | None = None,
    size_mm: tuple[float, float] | None = None,
) -> Display:
    """Return the display that `row` describes. `size_px` and `size_mm` override its columns."""
    if size_px is None:
        width_px = round(row.parse_number("screen_w_px", *_SCREEN_SIDE_RANGE))
        height_px = round(row.parse_number("screen_h_px", *_SCREEN_SIDE_RANGE))
        size_px = (width_px, height_px)
    if size_mm is None and row.has_number("screen_w_mm"):
        width_mm = row.parse_number("screen_w_mm", *_SCREEN_SIDE_RANGE)
        size_mm = (width_mm, width_mm * size_px[1] / size_px[0])
    return Display("", size_px, size_mm)


def parse_target_points_px(rows: Sequence[TableRow], size_px: tuple[int, int]) -> Floats:
    """Return the N x 2 targets of `rows`, on a screen of `size_px`."""
    _reject_fractions(rows, size_px)
    return np.array([_parse_point_px(row, size_px) for row in rows]).reshape(-1, 2)


def parse_time_span_s(row: TableRow) -> tuple[float, float]:
    """Return the start and end of `row`. They are equal for a row that has only `time_s`."""
    if row.has_number("time_s") and not row.has_number("end_s"):
        time_s = row.parse_number("time_s", allow_digit_grouping=False)
        return time_s, time_s
    start_s = row.parse_number("start_s", allow_digit_grouping=False)
    end_s = row.parse_number("end_s", allow_digit_grouping=False)
    if start_s >= end_s:
        raise DataError(f"{row.location}: end_s must exceed start_s, got {start_s:g} to {end_s:g}.")
    return start_s, end_s


def parse_trajectories(
    rows: Sequence[TableRow], size_px: tuple[int, int]
) -> list[TargetTrajectory]:
    """Return the static and moving targets in the `rows` of one video, sorted by start time."""
    spans_s = [parse_time_span_s(row) for row in rows]
    points_px = parse_target_points_px(rows, size_px).tolist()
    trajectories = []
    moving_entries: list[list[float]] = []
    last_end_s = -np.inf
    for (start_s, end_s), point_px in sorted(zip(spans_s, points_px, strict=True)):
        if end_s - start_s >= _MIN_STATIC_TARGET_S:
            times_s = np.array([start_s, end_s])
            trajectories.append(TargetTrajectory(times_s, np.array([point_px, point_px])))
            continue
        last_row_has_duration = moving_entries and last_end_s > moving_entries[-1][0]
        if last_row_has_duration and start_s - last_end_s > _MAX_ROW_GAP_S:
            moving_entries.append([last_end_s, np.nan, np.nan])
        moving_entries.append([start_s, *point_px])
        last_end_s = end_s
    log = np.array([*moving_entries, [last_end_s, np.nan, np.nan]])
    trajectories += split_trajectories(log[:, 0], log[:, 1:], size_px[0])
    return sorted(trajectories, key=lambda trajectory: trajectory.time_s[0])


def _reject_fractions(rows: Sequence[TableRow], size_px: tuple[int, int]) -> None:
    """Raise `DataError` if all coordinates lie in [-1, 1], and so are not pixels."""
    points = {
        tuple(row.parse_number(column, allow_digit_grouping=False) for column in ("x_px", "y_px"))
        for row in rows
    }
    coordinates = np.array(list(points))
    is_corner_pixel = len(points) == 1 and not (coordinates % 1).any()
    if points and np.abs(coordinates).max() <= 1 and not is_corner_pixel:
        raise DataError(
            f"{rows[0].location}: every x_px and y_px is at most 1, so the targets are fractions "
            f"of the screen. Use pixels from the top left, up to {size_px[0]} and {size_px[1]}."
        )


def _parse_point_px(row: TableRow, size_px: tuple[int, int]) -> list[float]:
    """Return the target of `row`, rescaled if its `screen_w_px` states another resolution."""
    scale = 1.0
    if row.has_number("screen_w_px"):
        scale = size_px[0] / row.parse_number("screen_w_px", *_SCREEN_SIDE_RANGE)
    x_px = row.parse_number("x_px", 0, size_px[0] / scale + 1)
    y_px = row.parse_number("y_px", 0, size_px[1] / scale + 1)
    return [scale * x_px, scale * y_px]
