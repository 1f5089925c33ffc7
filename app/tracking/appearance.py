"""Identity embeddings of a tracked face. They are kept in memory, and are never stored."""

import math
from collections import deque
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import cv2
import numpy as np

from gazecaps.app.geometry import Floats, Image
from gazecaps.app.geometry.head import Head
from gazecaps.app.inference.runtime import OnnxNetwork
from gazecaps.app.tracking.config import TrackerConfig
from gazecaps.models.weights import WEIGHTS_DIRECTORY

IDENTITY_MODEL_PATH = WEIGHTS_DIRECTORY / "identity.onnx"
_RECENT_EMBEDDING_COUNT = 4
_GALLERY_SIZE = 24
_LOG_LUMA_OFFSET = 10.0
"""Added before the logarithm, so that it does not amplify the noise in shadows."""

_load_network = cache(OnnxNetwork)


def compute_embedding(frontal_image: Image, model_path: Path = IDENTITY_MODEL_PATH) -> Floats:
    """Return the unit identity vector of an image from `frontalise_face`."""
    return _load_network(model_path)(image=frontal_image[None])["embedding"][0]


@dataclass(frozen=True, slots=True, eq=False)
class AppearanceSample:
    """Two descriptors of a face, and the pose in which they were computed."""

    embedding: Floats
    template: Floats
    """The frontal image's log-luma, with zero mean and unit norm."""
    view_direction_head: Floats
    """The unit line of sight from the camera, in head axes."""

    @classmethod
    def from_frontal_image(cls, frontal_image: Image, head: Head) -> "AppearanceSample":
        line_of_sight = head.origin_cam_mm @ head.cam_from_head
        return cls(
            embedding=compute_embedding(frontal_image),
            template=_compute_template(frontal_image),
            view_direction_head=line_of_sight / np.linalg.norm(line_of_sight),
        )

    def compute_similarity(self, other: "AppearanceSample") -> float:
        """Return the lower of the two descriptors' cosine similarities.

        Similar-looking people can have nearly equal embeddings, but their templates differ.
        """
        return float(min(self.embedding @ other.embedding, self.template @ other.template))


class AppearanceModel:
    """The latest embeddings of one track, and a gallery of its diverse views."""

    def __init__(self, config: TrackerConfig) -> None:
        self._config = config
        self.recent_embeddings: deque[Floats] = deque(maxlen=_RECENT_EMBEDDING_COUNT)
        self._gallery: list[AppearanceSample] = []
        self._last_sample_s = -math.inf

    @property
    def self_similarity(self) -> float:
        """The minimum cosine similarity of the recent embeddings to the latest one."""
        latest = self.recent_embeddings[-1]
        return min(float(embedding @ latest) for embedding in self.recent_embeddings)

    def is_sample_due(self, time_s: float) -> bool:
        """Return whether the sampling interval has passed. It is shorter for a new track."""
        is_established = len(self.recent_embeddings) == _RECENT_EMBEDDING_COUNT
        config = self._config
        interval_s = config.appearance_interval_s if is_established else config.retry_interval_s
        return time_s - self._last_sample_s >= interval_s

    def add_sample(self, sample: AppearanceSample, time_s: float) -> None:
        """Add `sample`. In a full gallery, it replaces the most similar view."""
        self.recent_embeddings.append(sample.embedding)
        self._last_sample_s = time_s
        if len(self._gallery) == _GALLERY_SIZE:
            most_similar = max(self._gallery, key=lambda view: view.embedding @ sample.embedding)
            self._gallery.remove(most_similar)
        self._gallery.append(sample)

    def compare_sample(self, sample: AppearanceSample) -> tuple[float, float]:
        """Return the maximum similarity and minimum pose angle (rad) of `sample` to the gallery."""
        similarity = max(view.compute_similarity(sample) for view in self._gallery)
        pose_cosine = max(
            float(view.view_direction_head @ sample.view_direction_head) for view in self._gallery
        )
        return similarity, math.acos(min(pose_cosine, 1.0))


def _compute_template(frontal_image: Image) -> Floats:
    luma = cv2.cvtColor(frontal_image, cv2.COLOR_BGR2GRAY).ravel().astype(np.float32)
    log_luma = np.log(luma + _LOG_LUMA_OFFSET)
    centred = log_luma - log_luma.mean()
    return centred / max(float(np.linalg.norm(centred)), 1e-6)
