"""Collects the face images with which a person is enrolled."""

from collections.abc import Iterator, Sequence
from contextlib import closing

import numpy as np

from gazecaps.app.errors import PersonError
from gazecaps.app.geometry import Image
from gazecaps.app.geometry.sampling import select_evenly_spaced_indices
from gazecaps.app.recognition.people import MAX_FACE_IMAGES
from gazecaps.app.sources.frame import Frame
from gazecaps.app.sources.names import open_source
from gazecaps.app.sources.prefetching import prefetch_frames
from gazecaps.app.tracking.detection_scheduler import find_faces
from gazecaps.app.tracking.frontal import frontalise_face

LIVE_DURATION_S = 10.0
SAMPLE_INTERVAL_S = 0.25
_TOTAL_VIDEO_DURATION_S = 30.0
_MIN_VIDEO_DURATION_S = 2.0
_MAX_SECOND_FACE_RATIO = 0.7
"""A frame is ambiguous if its second face is wider than this fraction of the largest."""


class EnrolmentCollector:
    """Collects the largest face of each frame, and skips frames in which that is ambiguous."""

    def __init__(self) -> None:
        self._face_images: list[Image] = []
        self._frame_count = 0
        self._ambiguous_count = 0

    def add_frame(self, frame: Frame) -> None:
        self._frame_count += 1
        faces = sorted(find_faces(frame.pixels), key=lambda face: -face.region.side_px)
        if not faces:
            return
        largest, *others = faces
        if others and others[0].region.side_px > _MAX_SECOND_FACE_RATIO * largest.region.side_px:
            self._ambiguous_count += 1
        else:
            self._face_images.append(frontalise_face(frame.pixels, largest.landmarks_px))

    def get_images(self) -> Image:
        """Return the batch of faces. Raise `PersonError` if none or most frames were ambiguous."""
        if self._ambiguous_count > len(self._face_images):
            raise PersonError(
                f"{self._ambiguous_count} of {self._frame_count} frames show several faces of "
                "similar size. Enrol one person at a time. Nothing was saved."
            )
        if not self._face_images:
            unit = "frame" if self._frame_count == 1 else "frames"
            raise PersonError(
                f"No face was found in {self._frame_count} {unit}. Nothing was saved."
            )
        return np.array(self._face_images)


def collect_face_images(source_names: Sequence[str]) -> Image:
    """Return a batch of frontalised faces from at most `MAX_FACE_IMAGES` of `source_names`."""
    indices = select_evenly_spaced_indices(len(source_names), MAX_FACE_IMAGES)
    video_duration_s = max(_TOTAL_VIDEO_DURATION_S / max(len(indices), 1), _MIN_VIDEO_DURATION_S)
    collector = EnrolmentCollector()
    for index in indices:
        for frame in _sample_frames(source_names[index], video_duration_s):
            collector.add_frame(frame)
    return collector.get_images()


def _sample_frames(source_name: str, video_duration_s: float) -> Iterator[Frame]:
    """Yield one frame every `SAMPLE_INTERVAL_S` from the start of the source."""
    source = open_source(source_name)
    duration_s = LIVE_DURATION_S if source.live else video_duration_s
    next_sample_s = 0.0
    with closing(prefetch_frames(source, 1)) as frames:
        for frame in frames:
            if frame.time_s > duration_s:
                break
            if frame.time_s >= next_sample_s:
                next_sample_s = frame.time_s + SAMPLE_INTERVAL_S
                yield frame
