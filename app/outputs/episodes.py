"""Groups consecutive frames into episodes of looking at one target, and of mutual gaze."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from gazecaps.app.gaze.events import MAX_GAP_S
from gazecaps.app.results import Face, Result

_MIN_DURATION_S = 0.2
_BLINK_GAP_FACTOR = 3
"""Multiplies the tolerated gap while the viewer or the target is blinking."""


@dataclass(frozen=True, slots=True)
class LookEpisode:
    """An interval during which a face looks at one target."""

    kind: str
    """`look` or `mutual_gaze`."""
    face_id: int
    """For mutual gaze, the lower of the two ids."""
    target: str
    """`camera` or `face N`."""
    person: str | None
    start_s: float
    end_s: float


class _EpisodeKey(NamedTuple):
    kind: str
    face_id: int
    target: str


class EpisodeDetector:
    """Finds episodes in the results of one source.

    A look at another target ends an episode. A blink or a short gap without a target does not.
    """

    def __init__(self) -> None:
        self._open_episodes: dict[_EpisodeKey, LookEpisode] = {}

    def add_result(self, result: Result, max_gap_s: float = MAX_GAP_S) -> list[LookEpisode]:
        """Update the open episodes with `result`, and return those that have ended."""
        current_looks = dict(_find_looks(result))
        if not current_looks and not self._open_episodes:
            return []
        ended_keys = [
            key
            for key in self._open_episodes
            if key not in current_looks and self._has_ended(key, current_looks, result, max_gap_s)
        ]
        ended_episodes = [self._open_episodes.pop(key) for key in ended_keys]

        time_s = result.frame.time_s
        for key, face in current_looks.items():
            episode = self._open_episodes.get(key) or LookEpisode(*key, face.person, time_s, time_s)
            self._open_episodes[key] = replace(episode, end_s=time_s)
        return _filter_by_duration(ended_episodes)

    def flush_episodes(self) -> list[LookEpisode]:
        """End all open episodes, and return them."""
        ended_episodes = _filter_by_duration(self._open_episodes.values())
        self._open_episodes = {}
        return ended_episodes

    def _has_ended(
        self,
        key: _EpisodeKey,
        current_keys: Iterable[_EpisodeKey],
        result: Result,
        max_gap_s: float,
    ) -> bool:
        """Return whether the open episode `key`, which is absent from `result`, has ended."""
        if any(other.kind == key.kind and other.face_id == key.face_id for other in current_keys):
            return True
        is_blinking = any(
            face.blink and (face.face_id == key.face_id or _format_target(face) == key.target)
            for face in result.faces
        )
        if is_blinking:
            max_gap_s *= _BLINK_GAP_FACTOR
        return result.frame.time_s - self._open_episodes[key].end_s > max_gap_s


def _format_target(face: Face) -> str:
    """Return the `looks_at` value that refers to `face`."""
    return f"face {face.face_id}"


def _find_looks(result: Result) -> Iterator[tuple[_EpisodeKey, Face]]:
    """Yield the key and the viewer's face of each look and each mutual gaze in `result`."""
    faces_by_target = {_format_target(face): face for face in result.faces}
    for own_target, face in faces_by_target.items():
        if not face.looks_at:
            continue
        yield _EpisodeKey("look", face.face_id, face.looks_at), face
        other = faces_by_target.get(face.looks_at)
        if other and other.looks_at == own_target and face.face_id < other.face_id:
            yield _EpisodeKey("mutual_gaze", face.face_id, face.looks_at), face


def _filter_by_duration(episodes: Iterable[LookEpisode]) -> list[LookEpisode]:
    return [episode for episode in episodes if episode.end_s - episode.start_s >= _MIN_DURATION_S]
