"""Converts photographs of people who look into the lens into 3D heads that can be posed.

A prepared portrait has its own normalised frame: millimetres from the point between the eyes,
with the camera far away along -z.
"""

import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from gazecaps.app.errors import DataError
from gazecaps.app.gaze.normalise import FACE_CROP, compute_crop_centre_mm, extract_patches
from gazecaps.app.geometry import (
    Floats,
    Image,
    angles_to_direction,
    compute_look_at_rotation,
    rotation_to_angles,
)
from gazecaps.app.geometry.camera import FieldOfView
from gazecaps.app.geometry.head import EYE_CORNERS, estimate_head
from gazecaps.app.storage.files import atomic_write
from gazecaps.app.tracking.detection_scheduler import find_faces
from gazecaps.export.synthesis.eye_landmarks import (
    IRIS_LANDMARKS,
    EyeLandmarkDetector,
    fit_lids,
    is_inside_lids,
)

IRIS_TO_CENTRE_MM = 10.3
"""The distance from the iris to the eyeball's centre."""
TEXTURE_PX_PER_MM = 1.6
IRIS_SPAN = 1.15
"""Half the side of an iris texture, in iris radii."""

_LID_RADIUS_MM = 12.5
# Measured on portraits: the depth of the eyeball's centre behind the midpoint of the eye corners,
# and the y of the iris relative to that midpoint.
_CORNERS_TO_CENTRE_MM = 5.4
_IRIS_REST_Y_MM = -1.9
_MAX_IRIS_DEVIATION_MM = 0.85
_MAX_HEAD_ANGLE_RAD = np.radians(22)
_MIN_LID_GAP_MM = 5.2
_MIN_IRIS_RADIUS_MM = 4.6
_MAX_IRIS_RADIUS_MM = 6.7
_MIN_COLOUR_PIXEL_COUNT = 10
_PORTRAIT_LENS = FieldOfView(10.0)
# The high-resolution patch in which the eyes are measured.
_DETAIL_PX_PER_MM = 3
_DETAIL_SPAN_MM = 140
_DEPTH_MM_PER_PX = 2.25
_BACKGROUND_DEPTH_MM = 60.0
_IRIS_TEXTURE_SIZE_PX = 20
_EYES_NOT_VISIBLE = "eyes closed or hidden"


@dataclass(frozen=True, slots=True, eq=False)
class PortraitDataset:
    """Arrays with one row per portrait. Index 0 of an eye axis is the image-left eye.

    The field names are the keys of `portraits.npz`.
    """

    name: NDArray[np.str_]
    texture: Image
    depth_mm: Floats  # Covers the same square as the texture.
    head: Floats  # The 3 x 3 rotation from head axes.
    gaze: Floats  # A unit vector.
    face_centre_mm: Floats
    corners_mm: Floats  # 2 eyes x 2 corners x 3
    lids_mm: Floats  # 2 eyes x (upper, lower) x 3 coefficients; see `fit_lids`.
    eyeball_mm: Floats  # The centre of each.
    iris_radius_mm: Floats
    iris_texture: Image
    iris_bgr: Floats
    sclera_bgr: Floats

    def __len__(self) -> int:
        return len(self.name)

    def __getitem__(self, rows: NDArray[Any]) -> "PortraitDataset":
        return PortraitDataset(**{name: array[rows] for name, array in self._get_arrays().items()})

    @property
    def span_mm(self) -> float:
        """The side of the square that each texture covers."""
        return float(self.texture.shape[1] / TEXTURE_PX_PER_MM)

    @classmethod
    def concatenate(cls, datasets: Sequence["PortraitDataset"]) -> "PortraitDataset":
        """Return one dataset with the rows of all `datasets`."""
        columns = {
            field.name: np.concatenate([getattr(dataset, field.name) for dataset in datasets])
            for field in fields(cls)
        }
        return cls(**columns)

    @classmethod
    def load(cls, path: Path) -> "PortraitDataset":
        """Read the `.npz` file at `path`. Raise `DataError` if it has another format."""
        try:
            with np.load(path) as arrays:
                return cls(**arrays)
        except (TypeError, ValueError, EOFError, zipfile.BadZipFile) as error:
            raise DataError(
                f"{path} is not a file of prepared portraits. Pass the directory of portraits."
            ) from error

    def save(self, path: Path) -> None:
        """Write the arrays atomically to the `.npz` file at `path`."""
        with atomic_write(path) as temporary_path:
            np.savez(temporary_path, **self._get_arrays())

    def _get_arrays(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}


class UnsuitablePortraitError(DataError):
    """The renderer cannot use this photograph. The message is the reason, as a short phrase."""


class _EyeGeometry(NamedTuple):
    corners_mm: Floats
    lid_coefficients: Floats
    iris_centre_mm: Floats
    iris_radius_mm: float


class _IrisPatch(NamedTuple):
    """A square of pixels centred on an iris."""

    colours: Image
    radial_distance: Floats  # In iris radii.
    is_visible: NDArray[np.bool_]  # False where a lid covers the pixel.


class PortraitPreprocessor:
    """Prepares photographs for the renderer, with textures that are `span_mm` wide."""

    def __init__(self, span_mm: float = 145.0) -> None:
        self._span_mm = span_mm
        self._detect_eye_landmarks = EyeLandmarkDetector()

    def __call__(self, image: Image, name: str) -> PortraitDataset:
        """Return a single-row dataset for the first face in `image`.

        Raise `UnsuitablePortraitError` unless a near-frontal face looks into the lens.
        """
        faces = find_faces(image)
        if not faces:
            raise UnsuitablePortraitError("no face")
        camera = _PORTRAIT_LENS.build_camera(image.shape[1], image.shape[0])
        head = estimate_head(faces[0].landmarks_px, camera)
        origin_mm = head.origin_cam_mm
        norm_from_cam = compute_look_at_rotation(origin_mm, head.cam_from_head[:, 0])
        landmarks_mm = (head.landmarks_cam_mm - origin_mm) @ norm_from_cam.T
        norm_from_head = norm_from_cam @ head.cam_from_head
        pitch_rad, yaw_rad, _ = rotation_to_angles(norm_from_head)
        if max(abs(pitch_rad), abs(yaw_rad)) > _MAX_HEAD_ANGLE_RAD:
            raise UnsuitablePortraitError("head turned")

        def extract_square(span_mm: float, px_per_mm: float) -> Image:
            side_px = round(span_mm * px_per_mm)
            size_px = (side_px, side_px)
            patches = extract_patches(
                image, camera, origin_mm[None], norm_from_cam, size_px, px_per_mm
            )
            return patches[0]

        detail = extract_square(_DETAIL_SPAN_MM, _DETAIL_PX_PER_MM)
        eyes = [self._measure_eye(detail, landmarks_mm, side) for side in (0, 1)]
        iris_bgr, sclera_bgr = zip(*(_measure_colours(detail, eye) for eye in eyes), strict=True)
        corners_mm = np.array([eye.corners_mm for eye in eyes])
        irises_mm = np.array([eye.iris_centre_mm for eye in eyes])
        gaze = _estimate_gaze((irises_mm - corners_mm.mean(1)).mean(0), pitch_rad, yaw_rad)
        corner_depths_mm = landmarks_mm[EYE_CORNERS, 2]
        eyeballs_xy_mm = irises_mm - IRIS_TO_CENTRE_MM * gaze[:2]
        eyeballs_z_mm = corner_depths_mm.mean(1) + _CORNERS_TO_CENTRE_MM
        eyeballs_mm = np.column_stack([eyeballs_xy_mm, eyeballs_z_mm])
        row = {
            "name": name,
            "texture": extract_square(self._span_mm, TEXTURE_PX_PER_MM),
            "depth_mm": _build_depth_map(landmarks_mm, eyeballs_mm, self._span_mm),
            "head": norm_from_head,
            "gaze": gaze,
            "face_centre_mm": compute_crop_centre_mm(landmarks_mm, FACE_CROP),
            "corners_mm": np.dstack([corners_mm, corner_depths_mm]),
            "lids_mm": [eye.lid_coefficients for eye in eyes],
            "eyeball_mm": eyeballs_mm,
            "iris_radius_mm": np.mean([eye.iris_radius_mm for eye in eyes]),
            "iris_texture": [_build_iris_texture(detail, eye) for eye in eyes],
            "iris_bgr": iris_bgr,
            "sclera_bgr": sclera_bgr,
        }
        return PortraitDataset(**{key: np.asarray(value)[None] for key, value in row.items()})

    def _measure_eye(self, detail: Image, face_landmarks_mm: Floats, side: int) -> _EyeGeometry:
        """Fit the lids and iris of the eye on the left (`side` 0) or right (1) of `detail`."""
        centre_px = (len(detail) - 1) / 2
        corners_px = face_landmarks_mm[EYE_CORNERS[side], :2] * _DETAIL_PX_PER_MM + centre_px
        landmarks_px = self._detect_eye_landmarks(detail, corners_px, side == 1)
        landmarks_mm = (landmarks_px - centre_px) / _DETAIL_PX_PER_MM
        corners_mm, lid_coefficients = fit_lids(landmarks_mm)
        iris_centre_mm, *iris_rim_mm = landmarks_mm[IRIS_LANDMARKS]
        iris_radius_mm = float(np.linalg.norm(iris_rim_mm - iris_centre_mm, axis=1).mean())
        lid_gap_mm = lid_coefficients[1, 0] - lid_coefficients[0, 0]
        is_iris_plausible = _MIN_IRIS_RADIUS_MM < iris_radius_mm < _MAX_IRIS_RADIUS_MM
        if lid_gap_mm < _MIN_LID_GAP_MM or not is_iris_plausible:
            raise UnsuitablePortraitError(_EYES_NOT_VISIBLE)
        return _EyeGeometry(corners_mm, lid_coefficients, iris_centre_mm, iris_radius_mm)


def _extract_iris_patch(
    detail: Image, eye: _EyeGeometry, half_span: float, size_px: int
) -> _IrisPatch:
    """Resample `detail` within `half_span` iris radii of the iris's centre."""
    offsets = ((np.indices((size_px, size_px)).T + 0.5) / size_px * 2 - 1) * half_span
    points_mm = eye.iris_centre_mm + offsets * eye.iris_radius_mm
    points_px = (points_mm * _DETAIL_PX_PER_MM + (len(detail) - 1) / 2).astype(np.float32)
    return _IrisPatch(
        colours=cv2.remap(detail, points_px[..., 0], points_px[..., 1], cv2.INTER_LINEAR),
        radial_distance=np.hypot(*offsets.T),
        is_visible=is_inside_lids(points_mm, eye.corners_mm, eye.lid_coefficients, margin_mm=0.5),
    )


def _measure_colours(detail: Image, eye: _EyeGeometry) -> tuple[Floats, Floats]:
    """Return the BGR colours of the iris and the sclera. Reject an eye with too little contrast."""
    patch = _extract_iris_patch(detail, eye, half_span=2.2, size_px=48)
    sclera_pixels = patch.colours[patch.is_visible & (patch.radial_distance > 1.15)]
    iris_pixels = patch.colours[patch.is_visible & (abs(patch.radial_distance - 0.65) < 0.2)]
    if min(len(sclera_pixels), len(iris_pixels)) < _MIN_COLOUR_PIXEL_COUNT:
        raise UnsuitablePortraitError(_EYES_NOT_VISIBLE)
    brightness = sclera_pixels.sum(1)
    sclera_bgr = sclera_pixels[brightness >= np.percentile(brightness, 60)].mean(0)
    iris_bgr = np.median(iris_pixels, axis=0)
    if sclera_bgr.mean() < 1.15 * iris_bgr.mean() + 12:
        raise UnsuitablePortraitError(_EYES_NOT_VISIBLE)
    return iris_bgr, sclera_bgr


def _estimate_gaze(iris_offset_mm: Floats, pitch_rad: float, yaw_rad: float) -> Floats:
    """Return the gaze direction, given the irises' mean offset from the eye corners' midpoint.

    Reject the portrait if the offset is far from that of a look into the lens at this head pose.
    """
    expected_mm = (_CORNERS_TO_CENTRE_MM * np.sin(yaw_rad), _IRIS_REST_Y_MM + np.sin(pitch_rad))
    deviation_mm = iris_offset_mm - expected_mm
    if abs(deviation_mm).max() > _MAX_IRIS_DEVIATION_MM:
        raise UnsuitablePortraitError("not looking into the lens")
    # Faces are symmetric, so half of a horizontal deviation is gaze. A vertical one is anatomy.
    return angles_to_direction(0.0, -0.5 * deviation_mm[0] / IRIS_TO_CENTRE_MM)


def _build_iris_texture(detail: Image, eye: _EyeGeometry) -> Image:
    """Crop the iris, and inpaint its hidden parts and its edge with the nearest ring's colour."""
    patch = _extract_iris_patch(detail, eye, IRIS_SPAN, _IRIS_TEXTURE_SIZE_PX)
    is_valid = patch.is_visible & (patch.radial_distance < 0.88)
    ring_indices = (patch.radial_distance * 7).astype(int)
    valid_rings = np.unique(ring_indices[is_valid])
    ring_pixels = [patch.colours[is_valid & (ring_indices == ring)] for ring in valid_rings]
    ring_colours = np.array([np.median(pixels, axis=0) for pixels in ring_pixels])
    nearest_ring = abs(ring_indices[..., None] - valid_rings).argmin(-1)
    return np.where(is_valid[..., None], patch.colours, ring_colours[nearest_ring]).astype(np.uint8)


def _build_depth_map(landmarks_mm: Floats, eyeballs_mm: Floats, span_mm: float) -> Floats:
    """Interpolate a smooth surface through `landmarks_mm`, with spherical lids on the eyeballs."""
    size_px = round(span_mm / _DEPTH_MM_PER_PX)
    grid_mm = ((np.indices((size_px, size_px)).T + 0.5) / size_px - 0.5) * span_mm
    # Points are complex numbers, so that `abs` gives distances without a coordinate axis.
    grid_xy = (grid_mm[..., 0] + 1j * grid_mm[..., 1]).astype(np.complex64)
    landmarks_xy = (landmarks_mm[:, 0] + 1j * landmarks_mm[:, 1]).astype(np.complex64)

    # Radial basis interpolation, regularised so that it passes between overlapping landmarks.
    basis = abs(landmarks_xy[:, None] - landmarks_xy) - 2.0 * np.eye(len(landmarks_xy))
    weights = np.linalg.solve(basis, landmarks_mm[:, 2] - _BACKGROUND_DEPTH_MM).astype(np.float32)
    depth_mm = abs(grid_xy[..., None] - landmarks_xy) @ weights + _BACKGROUND_DEPTH_MM
    depth_mm = np.minimum(depth_mm, _BACKGROUND_DEPTH_MM)

    for x, y, z in eyeballs_mm:
        distance_mm = abs(grid_xy - complex(x, y))
        lid_depth_mm = z - np.sqrt(_LID_RADIUS_MM**2 - np.minimum(distance_mm, 11.0) ** 2)
        lid_weight = np.clip((15.0 - distance_mm) / 7.0, 0, 1)
        depth_mm += (lid_depth_mm - depth_mm) * lid_weight
    return np.asarray(depth_mm, np.float32)
