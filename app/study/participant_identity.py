"""Identifies the calibrated participant among the faces of a video, and tracks only that face."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from gazecaps.app.calibration.targets import TargetTrajectory
from gazecaps.app.results import Face, Result
from gazecaps.app.session.primary_user import MeanAppearance
from gazecaps.app.study.lag import intersect_camera_plane, is_following_targets

_MIN_RELATIVE_FRAME_COUNT = 0.2
"""A face with fewer calibration frames than this fraction of the maximum is not a candidate."""


class ParticipantSelector:
    """A session's primary selector that selects only the participant's face.

    A new face id belongs to the participant if its appearance matches, unless it has been
    visible at the same time as the participant.
    """

    def __init__(self, appearance: MeanAppearance, face_ids: set[int], other_ids: set[int]) -> None:
        self._appearance = appearance
        self._face_ids = face_ids
        self._other_ids = other_ids
        self._candidates: dict[int, MeanAppearance] = {}

    def __call__(self, result: Result) -> int | None:
        """Return the participant's face id, or None if they are not visible."""
        visible_ids = {face.face_id for face in result.faces}
        face_id = min(visible_ids & self._face_ids, default=None)
        if face_id is None:
            face_id = self._match_new_face(result.faces)
        if face_id is not None:
            self._face_ids.add(face_id)
            self._other_ids |= visible_ids - self._face_ids
        return face_id

    def _match_new_face(self, faces: Sequence[Face]) -> int | None:
        matches = []
        for face in faces:
            if face.face_id in self._other_ids:
                continue
            candidate = self._candidates.setdefault(face.face_id, MeanAppearance())
            candidate.add_face(face)
            if candidate.is_same_person(self._appearance):
                matches.append((candidate.compute_similarity(self._appearance), face.face_id))
        return max(matches)[1] if matches else None


@dataclass(slots=True, eq=False)
class _FaceRecord:
    """The calibration frames of one face id."""

    face_id: int
    appearance: MeanAppearance = field(default_factory=MeanAppearance)
    times_s: list[float] = field(default_factory=list)
    gaze_mm: list[tuple[float, float]] = field(default_factory=list)
    distances_mm: list[float] = field(default_factory=list)
    concurrent_ids: set[int] = field(default_factory=set)
    """The other ids that were visible in the same frames."""
    primary_frame_count: int = 0

    @property
    def frame_count(self) -> int:
        return len(self.times_s)


class ParticipantIdentifier:
    """Observes all faces during the calibration, to decide which one is the participant."""

    def __init__(self, trajectories: Sequence[TargetTrajectory]) -> None:
        self._trajectories = trajectories
        self._records: dict[int, _FaceRecord] = {}

    def add_result(self, result: Result) -> None:
        visible_ids = {face.face_id for face in result.faces}
        for face in result.faces:
            record = self._records.setdefault(face.face_id, _FaceRecord(face.face_id))
            record.appearance.add_face(face)
            record.times_s.append(result.frame.time_s)
            record.gaze_mm.append(intersect_camera_plane(face))
            record.distances_mm.append(float(face.origin_cam_mm[2]))
            record.concurrent_ids |= visible_ids - {face.face_id}
            record.primary_frame_count += face.face_id == result.primary_id

    def identify_participant(self) -> tuple[ParticipantSelector, bool]:
        """Return a selector for the participant, and whether the observed results agree with it.

        If they do not, another face was the primary user during some of the calibration.
        """
        if not self._records:
            return ParticipantSelector(MeanAppearance(), set(), set()), True
        participant = self._select_participant()
        face_ids = {participant.face_id} | {
            record.face_id
            for record in self._records.values()
            if record.face_id not in participant.concurrent_ids
            and record.appearance.is_same_person(participant.appearance)
        }
        was_primary = all(
            record.primary_frame_count == (record.frame_count if record.face_id in face_ids else 0)
            for record in self._records.values()
        )
        other_ids = set(participant.concurrent_ids)
        return ParticipantSelector(participant.appearance, face_ids, other_ids), was_primary

    def _select_participant(self) -> _FaceRecord:
        """Return the nearest face that followed the targets, or else the most frequent primary."""
        records = list(self._records.values())
        if len(records) == 1:
            return records[0]
        min_frame_count = _MIN_RELATIVE_FRAME_COUNT * max(record.frame_count for record in records)
        followers = [
            record
            for record in records
            if record.frame_count >= min_frame_count
            and is_following_targets(
                self._trajectories, np.array(record.times_s), np.array(record.gaze_mm)
            )
        ]
        if followers:
            return min(followers, key=lambda record: float(np.median(record.distances_mm)))
        return max(records, key=lambda record: record.primary_frame_count)
