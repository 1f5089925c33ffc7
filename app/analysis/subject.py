"""Finds the face ids that belong to the main subject of a recorded table."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from gazecaps.app.geometry import Floats
from gazecaps.app.storage.tables import TableRow

_MIN_EYE_MOVEMENT_DEG = 5.0
_MIN_OBSERVATION_S = 3.0
"""A shorter track may belong to a person although it shows no eye movement."""
_MAX_DISTANCE_RATIO = 1.5


@dataclass(frozen=True, slots=True)
class _TrackSummary:
    face_id: int
    start_s: float
    end_s: float
    row_count: int
    distance_mm: float
    has_eye_movement: bool
    """False for a poster, which has neither blinks nor gaze changes."""
    person_name: str

    def overlaps_in_time(self, other: "_TrackSummary") -> bool:
        return self.end_s >= other.start_s and other.end_s >= self.start_s

    def matches_subject(self, subject: "_TrackSummary") -> bool:
        """Compare recognised names if both exist, and otherwise distance and eye movement."""
        if self.person_name and subject.person_name:
            return self.person_name == subject.person_name
        distance_ratio = self.distance_mm / subject.distance_mm
        if not 1 / _MAX_DISTANCE_RATIO < distance_ratio < _MAX_DISTANCE_RATIO:
            return False
        is_short = self.end_s - self.start_s < _MIN_OBSERVATION_S
        return self.has_eye_movement or is_short or not subject.has_eye_movement


def find_subject_ids(rows_by_id: Mapping[int, Sequence[TableRow]]) -> list[int]:
    """Return the face ids of the main subject, the most prominent first.

    The subject is the track with eye movement that is nearest for the longest time. Matching
    tracks that do not overlap it in time are the same person under other ids.
    """
    tracks = [_summarise_track(face_id, rows) for face_id, rows in rows_by_id.items()]
    subject, *other_tracks = sorted(tracks, key=_get_prominence, reverse=True)
    selected = [subject]
    for track in other_tracks:
        if track.matches_subject(subject) and not any(map(track.overlaps_in_time, selected)):
            selected.append(track)
    return [track.face_id for track in selected]


def _get_prominence(track: _TrackSummary) -> tuple[bool, float]:
    return track.has_eye_movement, track.row_count / track.distance_mm**4


def _summarise_track(face_id: int, rows: Sequence[TableRow]) -> _TrackSummary:
    time_s = _parse_column(rows, "time_s")
    gaze_range_deg = max(
        np.ptp(np.percentile(_parse_column(rows, column), (2, 98)))
        for column in ("pitch_deg", "yaw_deg")
    )
    has_blinks = 0 < _parse_column(rows, "blink").mean() < 0.5
    name_counts = Counter(row.get_text("person") for row in rows if row.has_value("person"))
    return _TrackSummary(
        face_id=face_id,
        start_s=float(time_s.min()),
        end_s=float(time_s.max()),
        row_count=len(rows),
        distance_mm=max(float(np.median(_parse_column(rows, "origin_z_mm"))), 1.0),
        has_eye_movement=bool(gaze_range_deg > _MIN_EYE_MOVEMENT_DEG or has_blinks),
        person_name=name_counts.most_common(1)[0][0] if name_counts else "",
    )


def _parse_column(rows: Sequence[TableRow], column: str) -> Floats:
    """Return the non-empty values of `column`, or a single 0 if there are none."""
    values = [
        row.parse_number(column, allow_digit_grouping=False)
        for row in rows
        if row.has_value(column)
    ]
    return np.array(values or [0])
