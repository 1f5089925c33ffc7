"""Loads the face crops that `explain` analyses."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gazecaps.app.errors import DataError, ModelError
from gazecaps.app.gaze.normalise import CropSpec, NormalisedView, normalise_face
from gazecaps.app.geometry import Floats, Image
from gazecaps.app.geometry.camera import FieldOfView, Lens
from gazecaps.app.geometry.head import estimate_head
from gazecaps.app.sources.names import expand_source_names, open_source
from gazecaps.app.tracking.detection_scheduler import find_faces
from gazecaps.export.datasets.dataset import GazeDataset
from gazecaps.export.datasets.layouts import find_dataset

_MAX_FACE_COUNT = 6
_VIDEO_SAMPLE_INTERVAL_S = 1.25


@dataclass(frozen=True, slots=True, eq=False)
class FaceBatch:
    """Normalised crops. Faces from a dataset have `true_gaze_rad`, and others `head_angles_rad`."""

    crop: CropSpec
    images: Image
    head_angles_rad: Floats | None = None
    true_gaze_rad: Floats | None = None


def sample_faces(dataset: GazeDataset, count: int) -> FaceBatch:
    """Return up to `count` evenly spaced faces of `dataset`."""
    images, gaze = dataset.load_evenly_spaced(count)
    return FaceBatch(dataset.crop, images, true_gaze_rad=gaze)


def load_faces(sources: Sequence[Path], crop: CropSpec, lens: Lens | None) -> FaceBatch:
    """Return up to six faces from `sources`, which are one dataset, or images and videos."""
    may_be_dataset = sources[0].is_dir() or sources[0].suffix.lower() == ".csv"
    if len(sources) == 1 and may_be_dataset and (dataset := find_dataset(sources[0], lens)):
        if crop.is_eye_crop:
            raise ModelError(
                f"{dataset.name} is read as face crops, but the checkpoint requires eye crops. "
                "Use --checkpoint paper."
            )
        return sample_faces(dataset, _MAX_FACE_COUNT)
    all_views = _iterate_face_views(sources, crop, lens or FieldOfView())
    views = list(itertools.islice(all_views, _MAX_FACE_COUNT))
    if not views:
        raise DataError(f"No face was found in {', '.join(map(str, sources))}.")
    head_angles_rad = np.array([view.head_angles_rad for view in views], np.float32)
    return FaceBatch(crop, np.array([view.image for view in views]), head_angles_rad)


def _iterate_face_views(
    sources: Sequence[Path], crop: CropSpec, lens: Lens
) -> Iterator[NormalisedView]:
    for source_name in expand_source_names([str(path.absolute()) for path in sources]):
        for image in _sample_source_images(source_name):
            camera = lens.build_camera(*image.shape[1::-1])
            for face in find_faces(image):
                yield normalise_face(image, estimate_head(face.landmarks_px, camera), camera, crop)


def _sample_source_images(source_name: str) -> Iterator[Image]:
    next_sample_s = 0.0
    with open_source(source_name) as source:
        for frame in source:
            if frame.time_s >= next_sample_s:
                next_sample_s = frame.time_s + _VIDEO_SAMPLE_INTERVAL_S
                yield frame.image
