"""MediaPipe's face mesh network, which finds 468 landmarks in a region of a frame."""

import math
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from gazecaps.app.geometry import Floats
from gazecaps.app.geometry.head import EYE_CORNERS
from gazecaps.app.geometry.pixels import Pixels
from gazecaps.app.geometry.region import Region, compute_roll_rad
from gazecaps.app.inference.runtime import OnnxNetwork
from gazecaps.app.tracking.config import TrackerConfig
from gazecaps.app.tracking.contrast import correct_underexposure
from gazecaps.models.weights import WEIGHTS_DIRECTORY

REGION_MARGIN = 1.5
"""The side of a face's region, relative to the longer side of its bounding box."""
FACE_CENTRE_FRACTION = 0.33
"""The side of a central square that contains only the face, relative to the face's region."""
_INPUT_SIZE_PX = 192
_MAX_REFINEMENTS = 2
_ROTATED_PRESENCE_FACTOR = 2
"""Few faces are far from upright, so one needs this multiple of the confident presence logit."""


@dataclass(frozen=True, slots=True, eq=False)
class MeshResult:
    """The landmarks of one face."""

    landmarks_px: Floats
    """468 x 3: frame coordinates, and depth in the same unit."""
    region: Region
    """The region around the landmarks, in which to run the mesh next."""
    presence_logit: float
    is_confident: bool


def fit_mesh(pixels: Pixels, region: Region, config: TrackerConfig) -> MeshResult | None:
    """Run the network once on `region`. Return None if it contains no face."""
    image = region.crop_image(pixels, _INPUT_SIZE_PX)
    image = correct_underexposure(image, round(FACE_CENTRE_FRACTION * _INPUT_SIZE_PX))
    outputs = _load_network()(image=image[None])
    presence_logit = outputs["presence_logit"].item()
    if presence_logit < 0:
        return None
    landmarks_px = outputs["landmarks"].reshape(-1, 3).astype(float)
    # The network's origin is the corner of the first pixel, and ours is its centre.
    landmarks_px[:, :2] = region.crop_to_frame(landmarks_px[:, :2] - 0.5, _INPUT_SIZE_PX)
    landmarks_px[:, 2] *= region.side_px / _INPUT_SIZE_PX
    is_confident = presence_logit >= config.confident_presence_logit
    return MeshResult(landmarks_px, _compute_region(landmarks_px), presence_logit, is_confident)


def fit_tracked_face(pixels: Pixels, predicted: Region, config: TrackerConfig) -> MeshResult | None:
    """Fit the mesh in a track's `predicted` region, and refine it if the prediction was poor."""
    result = fit_mesh(pixels, predicted, config)
    if result is None or result.region.is_aligned_with(predicted):
        return result
    return _correct_roll(pixels, _refine_mesh(pixels, result, config), config)


def fit_new_face(pixels: Pixels, detected: Region, config: TrackerConfig) -> MeshResult | None:
    """Fit the mesh in a detector's region. Return None if the detection is not confirmed."""
    result = fit_mesh(pixels, detected, config)
    if result is None:
        return _fit_inverted_face(pixels, detected, config)
    result = _correct_roll(pixels, _refine_mesh(pixels, result, config), config)
    roll_rad = result.region.roll_rad
    is_roll_plausible = math.cos(roll_rad - detected.roll_rad) > 0.5 and math.cos(roll_rad) > 0
    return result if result.is_confident or is_roll_plausible else None


def _fit_inverted_face(
    pixels: Pixels, detected: Region, config: TrackerConfig
) -> MeshResult | None:
    result = fit_mesh(pixels, replace(detected, roll_rad=detected.roll_rad + math.pi), config)
    if result is None:
        return None
    result = _refine_mesh(pixels, result, config)
    return result if _confirms_rotated_face(result, config) else None


def _refine_mesh(pixels: Pixels, result: MeshResult, config: TrackerConfig) -> MeshResult:
    """Run the mesh in its own output region until two results agree, and return their mean.

    In a badly aligned region, the eye landmarks can have an error of 10 mm.
    """
    for _ in range(_MAX_REFINEMENTS):
        refined = fit_mesh(pixels, result.region, config)
        if refined is None:
            break
        change_px = abs(refined.landmarks_px - result.landmarks_px)[EYE_CORNERS, :2].max()
        if change_px < config.convergence_tolerance * result.region.side_px:
            return replace(refined, landmarks_px=(result.landmarks_px + refined.landmarks_px) / 2)
        result = refined
    return result


def _correct_roll(pixels: Pixels, result: MeshResult, config: TrackerConfig) -> MeshResult:
    """Retry a low-confidence `result` at the other quarter turns.

    The detectors report every face as upright, and the mesh then fits it with low presence.
    """
    if result.is_confident:
        return result
    for quarter_turns in (2, 1, 3):
        roll_rad = result.region.roll_rad + quarter_turns * math.pi / 2
        rotated = fit_mesh(pixels, replace(result.region, roll_rad=roll_rad), config)
        if rotated and rotated.is_confident:
            rotated = _refine_mesh(pixels, rotated, config)
            if _confirms_rotated_face(rotated, config):
                return rotated
    return result


def _confirms_rotated_face(result: MeshResult, config: TrackerConfig) -> bool:
    return result.presence_logit >= _ROTATED_PRESENCE_FACTOR * config.confident_presence_logit


def _compute_region(landmarks_px: Floats) -> Region:
    x_px = landmarks_px[:, 0]
    y_px = landmarks_px[:, 1]
    top_left = np.array([x_px.min(), y_px.min()])
    bottom_right = np.array([x_px.max(), y_px.max()])
    side_px = REGION_MARGIN * float((bottom_right - top_left).max())
    roll_rad = compute_roll_rad(landmarks_px[EYE_CORNERS[0, 0]], landmarks_px[EYE_CORNERS[1, 1]])
    return Region((top_left + bottom_right) / 2, side_px, roll_rad)


@cache
def _load_network() -> OnnxNetwork:
    return OnnxNetwork(WEIGHTS_DIRECTORY / "mesh.onnx")
