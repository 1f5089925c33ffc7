"""MediaPipe's short-range and full-range BlazeFace detectors."""

import math
from collections.abc import Mapping
from functools import cache

import numpy as np
from numpy.typing import NDArray

from gazecaps.app.geometry import Floats
from gazecaps.app.geometry.pixels import Pixels, warp_to_bgr, warp_to_grey
from gazecaps.app.geometry.region import Region, compute_roll_rad
from gazecaps.app.inference.runtime import OnnxNetwork
from gazecaps.app.tracking.contrast import correct_underexposure, is_underexposed
from gazecaps.app.tracking.mesh import FACE_CENTRE_FRACTION, REGION_MARGIN
from gazecaps.models.weights import WEIGHTS_DIRECTORY

_MERGE_IOU = 0.3
_WEAK_LOGIT = -3.0
_MAX_WEAK_ANCHORS = 16
_EXPOSURE_PATCH_PX = 16
_WEAK_WINDOW_SCALE = 1.5
# A decoded box is a 4 x 2 array with these rows. The eyes are in image order.
_CENTRE, _SIZE, _LEFT_EYE, _RIGHT_EYE = range(4)
_POINT_ROWS = [_CENTRE, _LEFT_EYE, _RIGHT_EYE]


class FaceDetector:
    """The network `name`, whose input is `size_px` squared.

    `anchor_layers` gives the cells per side and the anchors per cell of each output layer.
    """

    def __init__(self, name: str, size_px: int, anchor_layers: list[tuple[int, int]]) -> None:
        self._network = OnnxNetwork(WEIGHTS_DIRECTORY / f"{name}.onnx")
        self._size_px = size_px
        self._anchors_px = np.concatenate(
            [_build_anchors_px(size_px, *layer) for layer in anchor_layers]
        )

    def __call__(self, pixels: Pixels, window: Region) -> list[Region]:
        """Return the mesh region of each face in `window`, in descending order of score.

        Weak candidates that are underexposed are detected again, with their contrast stretched.
        """
        image = window.crop_image(pixels, self._size_px, black_border=True)
        outputs = self._network(image=image[None])
        logits = outputs["logits"][0]
        regions = self._decode_regions(outputs, window, _rank_anchors(logits, 0))
        weak_anchors = _rank_anchors(logits, _WEAK_LOGIT, max_logit=0)[:_MAX_WEAK_ANCHORS]
        for candidate in self._decode_regions(outputs, window, weak_anchors):
            is_new = not any(map(candidate.overlaps, regions))
            if is_new and _is_region_underexposed(pixels, candidate):
                regions += get_near_detector()._detect_underexposed(pixels, candidate)
        return regions

    def _detect_underexposed(self, pixels: Pixels, region: Region) -> list[Region]:
        """Detect in a window around `region`, with the contrast normalised on its centre."""
        window = Region(region.centre_px, _WEAK_WINDOW_SCALE * region.side_px)
        size_wh = (self._size_px, self._size_px)
        frame_from_crop = window.compute_frame_from_crop(self._size_px)
        image = warp_to_bgr(pixels, frame_from_crop, size_wh, supersampling=2)
        face_side_px = round(self._size_px * FACE_CENTRE_FRACTION / _WEAK_WINDOW_SCALE)
        outputs = self._network(image=correct_underexposure(image, face_side_px)[None])
        return self._decode_regions(outputs, window, _rank_anchors(outputs["logits"][0], 0))

    def _decode_regions(
        self, outputs: Mapping[str, Floats], window: Region, anchors: NDArray[np.intp]
    ) -> list[Region]:
        """Decode and merge the boxes of `anchors`, which are indices in order of rank."""
        if not len(anchors):
            return []
        boxes = outputs["boxes"].reshape(-1, 8, 2)[anchors, :4].astype(float)
        boxes[:, _POINT_ROWS] += self._anchors_px[anchors, None]
        scores = 1 / (1 + np.exp(-outputs["logits"][0][anchors]))
        return [self._box_to_region(box, window) for box in _merge_overlapping(boxes, scores)]

    def _box_to_region(self, box: Floats, window: Region) -> Region:
        centre_px, left_eye_px, right_eye_px = window.crop_to_frame(box[_POINT_ROWS], self._size_px)
        side_px = REGION_MARGIN * box[_SIZE].max() * window.side_px / self._size_px
        return Region(centre_px, side_px, compute_roll_rad(left_eye_px, right_eye_px))


@cache
def get_near_detector() -> FaceDetector:
    """Return the shared detector for faces within about two metres."""
    return FaceDetector("detector_near", 128, [(16, 2), (8, 6)])


@cache
def get_far_detector() -> FaceDetector:
    """Return the shared detector for smaller faces. Its latency is about three times higher."""
    return FaceDetector("detector_far", 192, [(48, 1)])


def _build_anchors_px(size_px: int, cells_per_side: int, anchors_per_cell: int) -> Floats:
    """Return the cell centres in row-major order, each repeated `anchors_per_cell` times."""
    cells_xy = np.indices((cells_per_side, cells_per_side)).T.reshape(-1, 2)
    centres_px = (cells_xy + 0.5) * size_px / cells_per_side - 0.5
    return np.repeat(centres_px, anchors_per_cell, axis=0)


def _rank_anchors(
    logits: Floats, min_logit: float, max_logit: float = math.inf
) -> NDArray[np.intp]:
    """Return the indices of the `logits` in (`min_logit`, `max_logit`], the highest first."""
    indices = np.flatnonzero((logits > min_logit) & (logits <= max_logit))
    return indices[np.argsort(-logits[indices])]


def _is_region_underexposed(pixels: Pixels, region: Region) -> bool:
    centre = Region(region.centre_px, FACE_CENTRE_FRACTION * region.side_px)
    frame_from_patch = centre.compute_frame_from_crop(_EXPOSURE_PATCH_PX)
    size_wh = (_EXPOSURE_PATCH_PX, _EXPOSURE_PATCH_PX)
    return is_underexposed(warp_to_grey(pixels, frame_from_patch, size_wh))


def _merge_overlapping(boxes: Floats, scores: Floats) -> list[Floats]:
    """Apply score-weighted non-maximum suppression to `boxes`, which are sorted by score."""
    merged_boxes = []
    while len(boxes):
        in_cluster = _compute_iou_with_first(boxes[:, _CENTRE], boxes[:, _SIZE]) > _MERGE_IOU
        in_cluster[0] = True
        merged_boxes.append(np.average(boxes[in_cluster], axis=0, weights=scores[in_cluster]))
        boxes = boxes[~in_cluster]
        scores = scores[~in_cluster]
    return merged_boxes


def _compute_iou_with_first(centres: Floats, sizes: Floats) -> Floats:
    top_left = centres - sizes / 2
    bottom_right = centres + sizes / 2
    overlap_sizes = np.minimum(bottom_right, bottom_right[0]) - np.maximum(top_left, top_left[0])
    intersections = overlap_sizes.clip(0).prod(1)
    return intersections / (sizes.prod(1) + sizes[0].prod() - intersections)
