"""Masks one eye in a model's input, so that the gaze depends only on the other eye.

The networks are trained to ignore an eye that is covered by skin, so the mask is the cheek below
the eye, stretched over it.
"""

from dataclasses import replace

import cv2
import numpy as np

from gazecaps.app.gaze.normalise import (
    CropSpec,
    NormalisedView,
    compute_crop_centre_mm,
    project_to_crop_plane,
)
from gazecaps.app.geometry import Floats
from gazecaps.app.geometry.head import Head
from gazecaps.app.results import EyeChoice

_MASK_SIZE_MM = np.array([46.5, 40.0])
"""The width and height of the mask, which cover a whole patch of the default model."""
_CHEEK_FRACTION = 1 / 6
MASKED_EYE_INDEX = {"left": 0, "right": 1}
"""By the chosen eye. Index 0 is the eye on the image's left, which is the person's right eye."""


def mask_other_eye(
    view: NormalisedView, head: Head, crop: CropSpec, eye: EyeChoice
) -> NormalisedView:
    """Return `view` with only the person's eye `eye` visible. `view` is a `crop` of `head`."""
    if eye == "both":
        return view
    eye_index = MASKED_EYE_INDEX[eye]
    if crop.is_eye_crop:
        patch_size_px = np.array([crop.width_px // 2, crop.height_px])
        top_left_px = patch_size_px * (eye_index, 0)
        bottom_right_px = top_left_px + patch_size_px
    else:
        centre_px = _project_eyes_px(view, head, crop)[eye_index]
        half_size_px = _MASK_SIZE_MM * crop.px_per_mm / 2
        top_left_px = np.rint(centre_px - half_size_px).astype(int)
        bottom_right_px = np.rint(centre_px + half_size_px).astype(int)

    left, top = np.maximum(top_left_px, 0)
    right, bottom = np.maximum(bottom_right_px, 0)
    image = view.image.copy()
    region = image[top:bottom, left:right]
    if region.size:
        height, width = region.shape[:2]
        cheek = region[-max(round(height * _CHEEK_FRACTION), 1) :]
        region[:] = cv2.resize(cheek, (width, height))
    return replace(view, image=image)


def _project_eyes_px(view: NormalisedView, head: Head, crop: CropSpec) -> Floats:
    """Return the pixel coordinates of both eyes in the whole-face image of `view`."""
    centre_cam_mm = compute_crop_centre_mm(head.landmarks_cam_mm, crop)
    eyes_cam_mm = project_to_crop_plane(head.eyes_cam_mm, centre_cam_mm, view.norm_from_cam)
    offsets_mm = (eyes_cam_mm - centre_cam_mm) @ view.norm_from_cam[:2].T - (0, crop.drop_mm)
    return np.array([crop.width_px, crop.height_px]) / 2 + offsets_mm * crop.px_per_mm
