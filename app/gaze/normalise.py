"""Data normalisation (Zhang, Sugano and Bulling 2018).

A virtual camera points at the face, rolls with the head, and keeps a fixed distance from it.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from gazecaps.app.geometry import Floats, Image, compute_look_at_rotation, direction_to_angles
from gazecaps.app.geometry.camera import Camera
from gazecaps.app.geometry.head import EYE_CORNERS, MOUTH_CORNERS, NOSE_CORNERS, Head
from gazecaps.app.geometry.pixels import Pixels, warp_to_bgr

CropKind = Literal["eyes", "face", "mpii", "box", "centre", "frontal"]
GazeOrigin = Literal["between_eyes", "crop_centre"]

_MAX_SUPERSAMPLING = 3


@dataclass(frozen=True, slots=True)
class CropSpec:
    """The geometry of a model's input image.

    The kind `eyes` is one patch for each eye, side by side. The others are one image of the face.
    The virtual camera points between the eyes for `eyes` and `box`; between the eyes and the nose
    for `face`, as in ETH-XGaze; and at the mean of the eye and mouth corners for `mpii`.
    `centre` and `frontal` are for face recognition, which extracts them itself.
    """

    kind: CropKind
    width_px: int
    height_px: int
    focal_px: float
    distance_mm: float = 600.0
    drop_mm: float = 0.0
    """The distance of the image's centre below the point that the virtual camera points at."""
    level: bool = True
    """Whether the virtual camera rolls with the head."""
    origin: GazeOrigin = "between_eyes"
    """The origin of the gaze rays in the model's training labels."""

    @property
    def px_per_mm(self) -> float:
        return self.focal_px / self.distance_mm

    @property
    def is_eye_crop(self) -> bool:
        return self.kind == "eyes"

    @property
    def is_gaze_crop(self) -> bool:
        return self.kind not in ("centre", "frontal")


FACE_CROP = CropSpec("face", 224, 224, 960.0)
EYES_CROP = CropSpec("eyes", 112, 48, 720.0)


@dataclass(frozen=True, slots=True, eq=False)
class NormalisedView:
    """The virtual camera's image of one face."""

    image: Image
    norm_from_cam: Floats
    """The rotation from camera axes to the virtual camera's axes."""
    head_angles_rad: Floats
    """The head's pitch and yaw in the virtual camera's axes."""


def compute_crop_centre_mm(landmarks_mm: Floats, crop: CropSpec) -> Floats:
    """Return the point that the virtual camera points at, in the axes of `landmarks_mm`."""
    eye_midpoint_mm = landmarks_mm[EYE_CORNERS.ravel()].mean(0)
    if crop.kind == "face":
        return (eye_midpoint_mm + landmarks_mm[NOSE_CORNERS].mean(0)) / 2
    if crop.kind == "mpii":
        return (2 * eye_midpoint_mm + landmarks_mm[MOUTH_CORNERS].mean(0)) / 3
    return eye_midpoint_mm


def normalise_face(image: Pixels, head: Head, camera: Camera, crop: CropSpec) -> NormalisedView:
    """Return the view of `head` that `crop` specifies. `camera` has the intrinsics of `image`."""
    if crop.is_eye_crop:
        centre_cam_mm = head.origin_cam_mm
    else:
        centre_cam_mm = compute_crop_centre_mm(head.landmarks_cam_mm, crop)

    if crop.level:
        norm_from_cam = compute_look_at_rotation(centre_cam_mm, head.cam_from_head[:, 0])
    else:
        norm_from_cam = compute_look_at_rotation(centre_cam_mm)

    if crop.is_eye_crop:
        points_cam_mm = project_to_crop_plane(head.eyes_cam_mm, centre_cam_mm, norm_from_cam)
    else:
        points_cam_mm = centre_cam_mm[None]

    crop_image = extract_crop(image, camera, points_cam_mm, norm_from_cam, crop)
    head_angles_rad = direction_to_angles(norm_from_cam @ -head.cam_from_head[:, 2])
    return NormalisedView(crop_image, norm_from_cam, head_angles_rad)


def project_to_crop_plane(
    points_cam_mm: Floats, centre_cam_mm: Floats, norm_from_cam: Floats
) -> Floats:
    """Move N x 3 points along their camera rays to the depth of the crop's centre.

    Patches that are extracted around the resulting points have equal scales.
    """
    optical_axis = norm_from_cam[2]
    depth_ratios = centre_cam_mm @ optical_axis / (points_cam_mm @ optical_axis)
    return points_cam_mm * depth_ratios[:, None]


def extract_crop(
    image: Pixels, camera: Camera, points_cam_mm: Floats, norm_from_cam: Floats, crop: CropSpec
) -> Image:
    """Return a model's input image: one patch for each of the N x 3 points, side by side."""
    centres_cam_mm = points_cam_mm + crop.drop_mm * norm_from_cam[1]
    size_wh = (crop.width_px // len(centres_cam_mm), crop.height_px)
    patches = extract_patches(image, camera, centres_cam_mm, norm_from_cam, size_wh, crop.px_per_mm)
    return np.concatenate(patches, 1)


def extract_patches(
    image: Pixels,
    camera: Camera,
    centres_cam_mm: Floats,
    norm_from_cam: Floats,
    size_wh: tuple[int, int],
    px_per_mm: float,
) -> list[Image]:
    """Return the virtual camera's BGR image of size `size_wh` around each of the N x 3 points."""
    pixel_steps_mm = norm_from_cam[:2] / px_per_mm
    centre_px = (np.array(size_wh) - 1) / 2
    patches = []
    for centre_cam_mm in centres_cam_mm:
        downscale_factor = camera.matrix[0, 0] / centre_cam_mm[2] / px_per_mm
        supersampling = min(max(round(downscale_factor), 1), _MAX_SUPERSAMPLING)
        homography = camera.compute_homography(centre_cam_mm, pixel_steps_mm, centre_px)
        patches.append(warp_to_bgr(image, homography, size_wh, supersampling))
    return patches
