"""The images and videos of a study, and their areas of interest (AOIs)."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import inf
from pathlib import Path

import cv2
import numpy as np

from gazecaps.app.errors import DataError
from gazecaps.app.geometry import Floats, Image
from gazecaps.app.sources.listing import list_media
from gazecaps.app.sources.names import open_source
from gazecaps.app.storage.name_normalisation import normalise_name
from gazecaps.app.storage.tables import TableRow, read_table

MAX_AOI_COUNT = 1000
_MAX_PREVIEW_SIDE_PX = 1280
_MAX_COORDINATE_PX = 1e6
_TIME_COLUMN_PATTERN = re.compile(
    r"(start|begin|onset|end|stop|offset)(time)?(s|secs?|seconds|ms|msec|milliseconds|frames?)?"
)
_TIME_ADVICE = "In aois.csv, start_s and end_s must be seconds from the trial's onset."


@dataclass(frozen=True, slots=True)
class AoiBox:
    """A rectangle in stimulus pixels, active from `start_s` to `end_s` after trial onset."""

    x_px: float
    y_px: float
    width_px: float
    height_px: float
    start_s: float = -inf
    end_s: float = inf
    location: str = ""
    """The file and line that define the box, for error messages."""


@dataclass(frozen=True, eq=False)
class Stimulus:
    """An image or video that is displayed centred and scaled to fit the screen."""

    name: str
    path: Path
    aois: dict[str, list[AoiBox]] = field(default_factory=dict)
    """Boxes by AOI name. A moving or composite AOI has several."""

    @cached_property
    def size_px(self) -> Floats:
        """The width and height of the first frame."""
        return self.read_size_px()

    def read_size_px(self) -> Floats:
        """Decode the first frame and return its width and height."""
        with open_source(str(self.path)) as source:
            return np.array(next(iter(source)).pixels.shape[1::-1], float)

    def read_duration_s(self) -> float:
        """Return the duration of a video, or 0 for an image."""
        with open_source(str(self.path)) as source:
            next(iter(source))
            return source.duration_s or 0.0

    def read_preview(self) -> Image:
        """Return the image, or a video's middle frame, with at most 1280 pixels per side."""
        with open_source(str(self.path)) as source:
            frame = next(iter(source))
            if duration_s := source.duration_s:
                later_frames = source.read_frames_from(duration_s / 2)
                frame = next((later for later in later_frames if not later.still), frame)
        scale = min(_MAX_PREVIEW_SIDE_PX / float(self.size_px.max()), 1)
        preview_size_px = (self.size_px * scale).round().clip(1).astype(int).tolist()
        return cv2.resize(frame.image, preview_size_px, interpolation=cv2.INTER_AREA)

    def compute_display_scale(self, screen_size_px: tuple[int, int]) -> float:
        """Return the number of screen pixels per stimulus pixel."""
        return float((screen_size_px / self.size_px).min())

    def screen_to_stimulus_px(self, points_px: Floats, screen_size_px: tuple[int, int]) -> Floats:
        """Convert `points_px` from screen coordinates to stimulus coordinates."""
        centred_px = points_px - np.array(screen_size_px) / 2
        return centred_px / self.compute_display_scale(screen_size_px) + self.size_px / 2


class StimulusIndex:
    """Index of the files in STUDY/stimuli.

    Lookup is case-insensitive, and the extension is optional if the stem is unique.
    """

    def __init__(self, study_directory: Path) -> None:
        self._directory = study_directory / "stimuli"
        paths = list_media(self._directory)[0] if self._directory.is_dir() else []
        self.stimuli = [
            Stimulus(path.relative_to(self._directory).as_posix(), path) for path in paths
        ]
        self._stimuli_by_name: dict[str, list[Stimulus]] = {}
        for stimulus in self.stimuli:
            for name in {stimulus.name, stimulus.name.removesuffix(stimulus.path.suffix)}:
                self._stimuli_by_name.setdefault(normalise_name(name), []).append(stimulus)

    def find_stimulus(self, row: TableRow) -> Stimulus:
        """Return the stimulus that the `stimulus` column of `row` names, or raise `DataError`."""
        name = row.get_text("stimulus").replace("\\", "/")
        variants = (name, name.removeprefix("'"), name.removeprefix("./").removeprefix("stimuli/"))
        for variant in variants:
            if matches := self._stimuli_by_name.get(normalise_name(variant)):
                break
        else:
            raise DataError(
                f"{row.location}: stimulus = {name!r} matches no image or video in "
                f"{self._directory}."
            )
        matches = [stimulus for stimulus in matches if stimulus.name == name] or matches
        if len(matches) > 1:
            raise DataError(
                f"{row.location}: stimulus = {name!r} matches {len(matches)} files in "
                f"{self._directory}. Use the exact file name."
            )
        return matches[0]

    def load_aois(self, table_path: Path) -> None:
        """Add the AOIs of the table at `table_path` to their stimuli."""
        for row in read_table(table_path, ["aoi"], allow_empty=True):
            stimulus = self.find_stimulus(row)
            stimulus.aois.setdefault(row.get_text("aoi"), []).append(_parse_box(row, stimulus))
            if len(stimulus.aois) > MAX_AOI_COUNT:
                raise DataError(
                    f"{row.location}: {stimulus.name} exceeds the limit of {MAX_AOI_COUNT} AOIs."
                )


def check_aoi_times(stimulus: Stimulus, trial_spans_s: Sequence[tuple[float, float]]) -> None:
    """Raise `DataError` if an AOI's times are in milliseconds or on a log's clock.

    `trial_spans_s` has the logged start and end of each trial that presents `stimulus`.
    """
    boxes = [box for aoi_boxes in stimulus.aois.values() for box in aoi_boxes]
    timed_boxes = [box for box in boxes if box.start_s > -inf or box.end_s < inf]
    if not (timed_boxes and trial_spans_s):
        return
    trial_durations_s = [end_s - start_s for start_s, end_s in trial_spans_s]
    duration_s = max(stimulus.read_duration_s(), *trial_durations_s)
    for box in timed_boxes:
        if cause := _diagnose_box_times(box, duration_s, trial_spans_s):
            raise DataError(
                f"{box.location}: {cause}, and {stimulus.name} is displayed for at most "
                f"{duration_s:.1f} s. {_TIME_ADVICE}"
            )


def _diagnose_box_times(
    box: AoiBox, duration_s: float, trial_spans_s: Sequence[tuple[float, float]]
) -> str:
    """Describe why the times of `box` do not fit `duration_s`, or return an empty string."""
    column, last_time_s = ("end_s", box.end_s) if box.end_s < inf else ("start_s", box.start_s)
    if last_time_s > duration_s + 1:
        for start_s, end_s in trial_spans_s:
            if start_s > 1 and start_s - 1 <= box.start_s and last_time_s <= end_s + 1:
                return f"start_s = {box.start_s:g} appears to be on the log's clock"
    if max(100, 10 * duration_s) <= last_time_s <= 1100 * duration_s:
        return f"{column} = {last_time_s:g} appears to be in milliseconds"
    if box.start_s > duration_s + 1:
        return f"start_s = {box.start_s:g} is after the end of every trial"
    return ""


def _reject_unsupported_time_columns(row: TableRow) -> None:
    if row.has_number("start_s") or row.has_number("end_s"):
        return
    for column in row.cells:
        if row.has_number(column) and _TIME_COLUMN_PATTERN.fullmatch(re.sub("[^a-z]", "", column)):
            raise DataError(f"{row.location}: the column {column} is not supported. {_TIME_ADVICE}")


def _parse_box(row: TableRow, stimulus: Stimulus) -> AoiBox:
    _reject_unsupported_time_columns(row)
    box = AoiBox(
        x_px=row.parse_number("x_px", -_MAX_COORDINATE_PX, _MAX_COORDINATE_PX),
        y_px=row.parse_number("y_px", -_MAX_COORDINATE_PX, _MAX_COORDINATE_PX),
        width_px=row.parse_number("width_px", 1, _MAX_COORDINATE_PX),
        height_px=row.parse_number("height_px", 1, _MAX_COORDINATE_PX),
        start_s=_parse_optional_time_s(row, "start_s", -inf),
        end_s=_parse_optional_time_s(row, "end_s", inf),
        location=row.location,
    )
    if box.start_s >= box.end_s:
        raise DataError(
            f"{row.location}: end_s = {box.end_s:g} must be greater than start_s = {box.start_s:g}."
        )
    width_px, height_px = stimulus.size_px
    overlaps_in_x = -box.width_px < box.x_px < width_px
    overlaps_in_y = -box.height_px < box.y_px < height_px
    if not (overlaps_in_x and overlaps_in_y):
        raise DataError(
            f"{row.location}: AOI {row.get_text('aoi')!r} is outside {stimulus.name}, which is "
            f"{width_px:.0f}x{height_px:.0f} px. Use stimulus pixels, not screen pixels."
        )
    return box


def _parse_optional_time_s(row: TableRow, column: str, default: float) -> float:
    if not row.has_number(column):
        return default
    return row.parse_number(column, allow_digit_grouping=False)
