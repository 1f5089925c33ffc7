"""Selects the primary user: the face whose gaze drives the screen point and the streams."""

import math
from dataclasses import dataclass, field

import numpy as np

from gazecaps.app.geometry import Floats
from gazecaps.app.recognition.identification import SIMILARITY_THRESHOLD
from gazecaps.app.results import Face, Result
from gazecaps.app.sources.frame import Frame
from gazecaps.app.storage.name_normalisation import normalise_name

_ABSENCE_TIMEOUT_S = 5.0
_MIN_ABSENCE_TIMEOUT_S = 1.0
_STATIC_FACE_TIMEOUT_S = 2.5
"""A face that does not move for this long is treated as a poster."""
_HISTORY_TIMEOUT_S = 60.0
_BACKGROUND_DISTANCE_MM = 1500.0
_MIN_HEAD_MOVEMENT_MM = 8.0
_SAME_POSITION_MM = 200.0
_MIN_EYE_MOVEMENT_RAD = math.radians(6)
_MIN_EYE_MOVEMENT_FRAMES = 3
_MAX_DISPLACED_USERS = 8
_MAX_RETURN_DISTANCE_RATIO = 1.25
"""A returning user who is this much farther away than the current one does not get the role."""


class MeanAppearance:
    """The mean identity embedding of one face. It is kept only in memory."""

    def __init__(self) -> None:
        self._sum: Floats | None = None
        self._last_embedding: Floats | None = None

    def add_face(self, face: Face) -> None:
        """Add the embedding of `face`, unless it is unchanged since the previous call."""
        embedding = face.appearance
        if embedding is not None and embedding is not self._last_embedding:
            self._sum = embedding if self._sum is None else self._sum + embedding
            self._last_embedding = embedding

    def compute_similarity(self, other: "MeanAppearance") -> float:
        """Return the cosine similarity of the two means, or 0 if either has no embedding."""
        if self._sum is None or other._sum is None:
            return 0.0
        norm_product = np.linalg.norm(self._sum) * np.linalg.norm(other._sum)
        return float(self._sum @ other._sum / norm_product)

    def is_same_person(self, other: "MeanAppearance") -> bool:
        return self.compute_similarity(other) >= SIMILARITY_THRESHOLD


@dataclass(slots=True, eq=False)
class _FaceHistory:
    """Visibility and movement of one face id since it first appeared."""

    first_seen_s: float
    first_origin_mm: Floats
    face: Face
    last_seen_s: float = 0.0
    has_moved: bool = False
    """Whether the head or the eyes have moved."""
    has_eye_movement: bool = False
    """False for a printed face, even if someone carries it."""
    initial_gaze_head: Floats | None = None
    deviating_frame_count: int = 0
    appearance: MeanAppearance = field(default_factory=MeanAppearance)

    @property
    def distance_mm(self) -> float:
        return float(self.face.origin_cam_mm[2])

    def add_observation(self, face: Face, time_s: float) -> None:
        self.face = face
        self.last_seen_s = time_s
        self.appearance.add_face(face)
        if self.has_eye_movement:
            return
        self.has_eye_movement = self._detect_eye_movement(face)
        head_movement_mm = math.dist(
            face.origin_cam_mm[:2].tolist(), self.first_origin_mm[:2].tolist()
        )
        if self.has_eye_movement or head_movement_mm > _MIN_HEAD_MOVEMENT_MM:
            self.has_moved = True

    def is_continuation_of(self, earlier: "_FaceHistory") -> bool:
        """Return whether this history is `earlier`, or the same person with a later face id."""
        if self is earlier:
            return True
        is_later = self.first_seen_s > earlier.last_seen_s
        return is_later and self.appearance.is_same_person(earlier.appearance)

    def _detect_eye_movement(self, face: Face) -> bool:
        """Return whether `face` blinks, or its eye-in-head angle has changed for several frames."""
        if face.gaze:
            gaze_head = face.gaze.direction_cam @ face.cam_from_head
            if self.initial_gaze_head is None:
                self.initial_gaze_head = gaze_head
            deviation_rad = math.dist(gaze_head.tolist(), self.initial_gaze_head.tolist())
            if deviation_rad > _MIN_EYE_MOVEMENT_RAD:
                self.deviating_frame_count += 1
            else:
                self.deviating_frame_count = 0
        has_blinked = face.blink and self.initial_gaze_head is not None
        return has_blinked or self.deviating_frame_count >= _MIN_EYE_MOVEMENT_FRAMES


class PrimaryUserSelector:
    """Assigns the primary role, initially to the nearest face.

    The role is reassigned when that face is absent, is static (such as a photo), or is in the
    background while another person is near the camera. A user who lost the role through absence
    regains it when visible again.
    """

    def __init__(self) -> None:
        self.owner_name: str | None = None
        """The name of the profile in use. A face that is recognised by it takes the role."""
        self._previous_frame: Frame | None = None
        self._reset_state()

    def _reset_state(self) -> None:
        self._histories: dict[int, _FaceHistory] = {}
        self._user: _FaceHistory | None = None
        self._first_user: _FaceHistory | None = None
        self._displaced_users: list[_FaceHistory] = []

    def __call__(self, result: Result) -> int | None:
        """Return the primary user's face id, also while that face is not visible."""
        if not result.frame.is_successor_of(self._previous_frame):
            self._reset_state()
        self._previous_frame = result.frame
        time_s = result.frame.time_s
        visible = [self._update_history(face, time_s) for face in result.faces]
        if owner := self._find_owner(visible):
            self._user = owner
            self._displaced_users.clear()
        elif not self._restore_returning_user(visible):
            self._reassign_role(visible, time_s)
        return self._user.face.face_id if self._user else None

    def _find_owner(self, visible: list[_FaceHistory]) -> _FaceHistory | None:
        if not self.owner_name:
            return None
        for history in visible:
            if normalise_name(history.face.person or "") == normalise_name(self.owner_name):
                return history
        return None

    def _restore_returning_user(self, visible: list[_FaceHistory]) -> bool:
        """Restore the role to the earliest displaced user in `visible`. Return True on success."""
        user = self._user
        if user is None:
            return False
        for index, displaced in enumerate(self._displaced_users):
            if user.has_eye_movement and not displaced.has_moved:
                continue  # It may be a poster that was occluded.
            for candidate in visible:
                is_near = candidate.distance_mm <= _MAX_RETURN_DISTANCE_RATIO * user.distance_mm
                if is_near and candidate.is_continuation_of(displaced):
                    candidate.has_moved |= displaced.has_moved
                    self._user = candidate
                    del self._displaced_users[index:]
                    return True
        return False

    def _reassign_role(self, visible: list[_FaceHistory], time_s: float) -> None:
        candidates = [history for history in visible if self._can_take_role(history, time_s)]
        if not candidates:
            return
        previous = self._user
        if previous and previous not in visible:
            was_established = previous.last_seen_s - previous.first_seen_s >= _MIN_ABSENCE_TIMEOUT_S
            if was_established and len(self._displaced_users) < _MAX_DISPLACED_USERS:
                self._displaced_users.append(previous)
        self._user = max(candidates, key=_get_priority)
        self._first_user = self._first_user or self._user

    def _update_history(self, face: Face, time_s: float) -> _FaceHistory:
        if face.face_id not in self._histories:
            self._histories = {
                face_id: history
                for face_id, history in self._histories.items()
                if time_s - history.last_seen_s < _HISTORY_TIMEOUT_S
            }
            self._histories[face.face_id] = _FaceHistory(time_s, face.origin_cam_mm, face)
        history = self._histories[face.face_id]
        history.add_observation(face, time_s)
        return history

    def _can_take_role(self, candidate: _FaceHistory, time_s: float) -> bool:
        user = self._user
        if user is None:
            return True
        if candidate is user:
            return False
        if user.last_seen_s == time_s:
            return self._can_replace_visible_user(user, candidate, time_s)
        return _can_replace_absent_user(user, candidate, time_s)

    def _can_replace_visible_user(
        self, user: _FaceHistory, candidate: _FaceHistory, time_s: float
    ) -> bool:
        if user.distance_mm > max(_BACKGROUND_DISTANCE_MM, 2 * candidate.distance_mm):
            return candidate.has_eye_movement
        if user.has_moved or time_s - user.first_seen_s < _STATIC_FACE_TIMEOUT_S:
            return False
        is_first_user = candidate is self._first_user
        return candidate.has_eye_movement or (is_first_user and candidate.has_moved)


def _can_replace_absent_user(user: _FaceHistory, candidate: _FaceHistory, time_s: float) -> bool:
    is_new = candidate.first_seen_s > user.last_seen_s
    offset_mm = np.linalg.norm(candidate.first_origin_mm - user.face.origin_cam_mm)
    if is_new and offset_mm < _SAME_POSITION_MM:
        return True
    visible_duration_s = user.last_seen_s - user.first_seen_s
    timeout_s = min(_ABSENCE_TIMEOUT_S, max(visible_duration_s, _MIN_ABSENCE_TIMEOUT_S))
    return time_s - user.last_seen_s > timeout_s and (is_new or candidate.has_moved)


def _get_priority(history: _FaceHistory) -> tuple[bool, bool, float]:
    return history.has_eye_movement, history.has_moved, -history.distance_mm
