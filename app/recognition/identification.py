"""Assigns enrolled names to tracks, and gives a returning person their previous face id."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from gazecaps.app.geometry import Floats, Image
from gazecaps.app.recognition.people import EnrolledPerson
from gazecaps.app.tracking.appearance import IDENTITY_MODEL_PATH, compute_embedding
from gazecaps.app.tracking.track import Track
from gazecaps.app.tracking.tracker import FaceTracker

SIMILARITY_THRESHOLD = 0.66
"""The minimum cosine similarity at which a track is assigned a name."""
_RETENTION_THRESHOLD = SIMILARITY_THRESHOLD - 0.15
"""The minimum at which a track keeps its name, which tolerates head turns and occlusion."""


class EmbeddingGallery:
    """The name and the normalised mean embedding of each enrolled person."""

    def __init__(
        self, people: Sequence[EnrolledPerson], model_path: Path = IDENTITY_MODEL_PATH
    ) -> None:
        self.names = [person.name for person in people]
        self.mean_embeddings = np.array(
            [_compute_mean_embedding(person.face_images, model_path) for person in people]
        )


class TrackIdentifier:
    """Identifies the tracks of one source."""

    def __init__(self, gallery: EmbeddingGallery, tracker: FaceTracker) -> None:
        self._gallery = gallery
        self._tracker = tracker
        self._face_ids: dict[str, int] = {}

    def __call__(self, tracks: Sequence[Track]) -> None:
        """Set `person_name` on each of `tracks`. Only the most similar track gets a name."""
        matches = [(*self._match_track(track), track) for track in tracks]
        matches.sort(key=lambda match: match[0])
        best_tracks = {name: track for _, name, track in matches if name}  # The last one wins.
        for track in tracks:
            track.person_name = None
        for name, track in best_tracks.items():
            track.person_name = name
            self._assign_face_id(name, track)

    def _match_track(self, track: Track) -> tuple[float, str | None]:
        """Return the highest similarity, and that person's name if it reaches the threshold."""
        embedding = np.mean(track.appearance.recent_embeddings, axis=0)
        similarities = self._gallery.mean_embeddings @ embedding
        name = self._gallery.names[similarities.argmax()]
        similarity = float(similarities.max())
        threshold = _RETENTION_THRESHOLD if name == track.person_name else SIMILARITY_THRESHOLD
        return similarity, name if similarity >= threshold else None

    def _assign_face_id(self, name: str, track: Track) -> None:
        """Assign `track` the previous face id of `name`, or else an id that no other name has."""
        if name in self._face_ids:
            if track.face_id != self._face_ids[name]:
                self._tracker.reassign_face_id(track, self._face_ids[name])
            return
        if track.face_id in self._face_ids.values():
            self._tracker.reassign_face_id(track, None)
        self._face_ids[name] = track.face_id


def _compute_mean_embedding(face_images: Iterable[Image], model_path: Path) -> Floats:
    total = np.sum([compute_embedding(image, model_path) for image in face_images], axis=0)
    return total / np.linalg.norm(total)
