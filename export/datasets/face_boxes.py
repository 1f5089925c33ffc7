"""Datasets whose faces were cropped by a third-party detector, at an undocumented scale."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from gazecaps.app.gaze.normalise import CropSpec
from gazecaps.app.geometry import Image
from gazecaps.app.geometry.camera import FieldOfView
from gazecaps.app.geometry.head import estimate_head
from gazecaps.app.geometry.sampling import select_evenly_spaced_indices
from gazecaps.app.sources.image_io import read_image
from gazecaps.app.tracking.detection_scheduler import find_faces
from gazecaps.export.datasets.dataset import GazeDataset, PersonSamples

BOX_CROP = CropSpec("box", 224, 224, 960.0, drop_mm=21.0)
"""The scale of ETH-XGaze's crop, positioned by the eyes alone."""
_MEASURED_IMAGE_COUNT = 48
_ASSUMED_FOV_DEG = 15.0


def create_file_loader(paths: Sequence[Path]) -> Callable[[int], Image]:
    """Return a function that reads the image at a given index of `paths`."""
    return lambda row: read_image(paths[row])


def build_face_box_dataset(
    name: str, parts: Sequence[PersonSamples], exclusion_note: str, level: bool = False
) -> GazeDataset:
    """Build a dataset whose crop scale and offset are measured by the tracker on its images.

    Inference can then extract the same crop. `level` is whether the crop rolls with the head.
    """
    crop = replace(BOX_CROP, level=level)
    dataset = GazeDataset(name, crop, tuple(parts), exclusion_note)
    camera = FieldOfView(_ASSUMED_FOV_DEG).build_camera(crop.width_px, crop.height_px)
    measurements = []
    for row in select_evenly_spaced_indices(len(dataset), _MEASURED_IMAGE_COUNT):
        if faces := find_faces(dataset.load_image(row)):
            _, y_mm, z_mm = estimate_head(faces[0].landmarks_px, camera).origin_cam_mm
            measurements.append((camera.focal_px[0] * crop.distance_mm / z_mm, -y_mm))
    if not measurements:
        return dataset
    focal_px, drop_mm = np.median(measurements, 0).round().tolist()
    return replace(dataset, crop=replace(crop, focal_px=focal_px, drop_mm=drop_mm))
