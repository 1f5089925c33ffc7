"""Writes a CSV with one row for each eye event, look episode and marker.

ELAN's importer splits each line at every comma, and ignores quotes. The four required columns
therefore come first, and never contain a comma, a quote or a line break.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from gazecaps.app.gaze.events import FrameGapEstimator
from gazecaps.app.outputs.csv_file import CsvFile
from gazecaps.app.outputs.episodes import EpisodeDetector, LookEpisode
from gazecaps.app.outputs.rows import Row, build_rows
from gazecaps.app.results import Event, Marker, Result
from gazecaps.app.sources.frame import Frame

_MEAN_COLUMN_DECIMALS = {"pitch_deg": 3, "yaw_deg": 3, "screen_x_px": 1, "screen_y_px": 1}
_COLUMN_DECIMALS = {
    "tier": None,
    "start_s": 6,
    "end_s": 6,
    "label": None,
    "source": None,
    "face_id": 0,
    "kind": None,
    "id": 0,
    **_MEAN_COLUMN_DECIMALS,
    "person": None,
    "text": None,
}
_ELAN_REPLACEMENTS = str.maketrans({",": ";", '"': "'", "\r": " ", "\n": " "})


@dataclass(slots=True)
class _OpenEvent:
    """A fixation, blink or closure whose row has not been written yet."""

    event: Event
    row: Row
    """The table row of its latest frame, with running means in place of the gaze values."""
    frame_count: int = 1

    def add_frame(self, event: Event, row: Row) -> None:
        self.frame_count += 1
        for column in _MEAN_COLUMN_DECIMALS:
            mean = self.row[column]
            if row[column] is not None and mean is not None:
                row[column] = mean + (row[column] - mean) / self.frame_count
        self.event = event
        self.row = row


class EventWriter:
    """Writes the row of each event when the event ends."""

    def __init__(self, path: Path) -> None:
        self._file = CsvFile(path, _COLUMN_DECIMALS)
        self._previous_frame: Frame | None = None
        self._open_events: dict[int, _OpenEvent] = {}
        """By face id."""
        self._episode_detector = EpisodeDetector()
        self._gap_estimator = FrameGapEstimator()
        self._pass_counts = Counter[str]()
        """How often each source name has been started."""
        self._tier_suffix = ""
        self._marker_ids = itertools.count()
        self._episode_ids = itertools.count()

    def write(self, result: Result) -> None:
        frame = result.frame
        if not frame.is_successor_of(self._previous_frame):
            self._flush_source()
            self._start_source(frame.source)
        self._previous_frame = frame
        max_gap_s = self._gap_estimator.update(frame.time_s)
        self._write_episodes(self._episode_detector.add_result(result, max_gap_s))
        superseded_events = self._update_open_events(result)
        expired_events = self._pop_expired_events(frame.time_s, max_gap_s)
        self._write_events(superseded_events + expired_events)
        self.write_markers(result.timed_markers)

    def write_markers(self, markers: Sequence[Marker]) -> None:
        """Write `markers` as rows of the latest frame's source."""
        if markers:
            self._write_rows(
                {
                    "kind": "marker",
                    "id": next(self._marker_ids),
                    "start_s": marker.time_s,
                    "end_s": marker.time_s,
                    "text": marker.text,
                    "tier": "markers",
                }
                for marker in markers
            )

    def close(self) -> None:
        try:
            self._flush_source()
        finally:
            self._file.close()

    def _flush_source(self) -> None:
        """Write the events and episodes that are open in the current source."""
        open_events = list(self._open_events.values())
        self._open_events = {}
        self._write_episodes(self._episode_detector.flush_episodes())
        if open_events:
            self._write_events(open_events)

    def _start_source(self, source_name: str) -> None:
        """Reset the counters, and assign unique tier names for `source_name`."""
        self._marker_ids = itertools.count()
        self._episode_ids = itertools.count()
        self._gap_estimator = FrameGapEstimator()
        name = source_name.translate(_ELAN_REPLACEMENTS)
        self._pass_counts[name] += 1
        pass_number = self._pass_counts[name]
        self._tier_suffix = f" ({name})" if pass_number == 1 else f" ({name} #{pass_number})"

    def _update_open_events(self, result: Result) -> list[_OpenEvent]:
        """Extend or start each face's open event, and return those that a new event replaced."""
        superseded_events = []
        for face, row in zip(result.faces, build_rows(result), strict=False):
            if (event := face.event) is None:
                continue
            open_event = self._open_events.pop(face.face_id, None)
            if open_event and _is_same_event(open_event.event, event):
                open_event.add_frame(event, row)
            else:
                if open_event:
                    superseded_events.append(open_event)
                open_event = _OpenEvent(event, row)
            self._open_events[face.face_id] = open_event
        return superseded_events

    def _pop_expired_events(self, time_s: float, max_gap_s: float) -> list[_OpenEvent]:
        """Remove and return the events that have had no frame for more than `max_gap_s`."""
        face_ids = [
            face_id
            for face_id, open_event in self._open_events.items()
            if time_s - open_event.row["time_s"] > max_gap_s
        ]
        return [self._open_events.pop(face_id) for face_id in face_ids]

    def _write_events(self, ended_events: Iterable[_OpenEvent]) -> None:
        rows = []
        for ended in ended_events:
            event = ended.event
            # The duration is zero if the recording began on the event's last frame.
            if event.end_s > event.start_s:
                labels = {"text": event.kind, "tier": f"face {ended.row['face_id']} eyes"}
                rows.append(ended.row | asdict(event) | labels)
        self._write_rows(rows)

    def _write_episodes(self, episodes: Sequence[LookEpisode]) -> None:
        if episodes:
            self._write_rows(
                {
                    **asdict(episode),
                    "id": next(self._episode_ids),
                    "text": episode.target,
                    "tier": f"face {episode.face_id} {episode.kind}",
                }
                for episode in episodes
            )

    def _write_rows(self, rows: Iterable[Row]) -> None:
        """Write `rows` for the latest frame's source. Missing columns are empty."""
        if frame := self._previous_frame:
            self._file.write(self._complete_row(row, frame.source) for row in rows)

    def _complete_row(self, row: Row, source_name: str) -> Row:
        return {
            **dict.fromkeys(_COLUMN_DECIMALS),
            **row,
            "source": source_name,
            "tier": row["tier"] + self._tier_suffix,
            "label": row["text"].translate(_ELAN_REPLACEMENTS),
        }


def has_current_columns(path: Path) -> bool:
    """Return whether `path` is an event table with the columns that `EventWriter` writes."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.readline().rstrip() == ",".join(_COLUMN_DECIMALS).encode()


def _is_same_event(earlier: Event, later: Event) -> bool:
    """Return whether `later` continues `earlier`. A long blink may change kind to a closure."""
    return earlier.id == later.id and earlier.start_s == later.start_s
