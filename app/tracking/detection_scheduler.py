"""Scheduling of the face detectors, each run of which costs as much as tracking several frames."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import cv2
import numpy as np

from gazecaps.app.errors import SourceError
from gazecaps.app.geometry import Floats, Image
from gazecaps.app.geometry.pixels import Pixels, warp_to_grey
from gazecaps.app.geometry.region import Region
from gazecaps.app.tracking.config import DEFAULT_CONFIG, TrackerConfig
from gazecaps.app.tracking.detector import FaceDetector, get_far_detector, get_near_detector
from gazecaps.app.tracking.mesh import MeshResult, fit_new_face

MAX_FACES = 100
_THUMBNAIL_SIZE_PX = 48
_HEAD_AND_BODY_BOXES = np.array([[[-0.55, -0.7], [0.55, 0.5]], [[-0.9, 0.4], [0.9, 1.5]]])
"""The corners of two boxes, relative to a face region's centre, in units of its side."""
_SUB_WINDOW_FRACTION = 0.38
_SUB_WINDOW_OVERLAP = 0.15
_SUB_WINDOW_MIN_IMAGE_PX = 1000
_SUB_WINDOW_ALWAYS_IMAGE_PX = 1900
"""From this image size, the first frame is searched in sub-windows even if it has a large face."""
_TIGHT_CROP_WINDOW_SCALE = 1.8


class MotionGatedDetector:
    """Runs one detector on one window, when the image has changed outside the tracked people."""

    def __init__(self, detector: FaceDetector, window: Region, config: TrackerConfig) -> None:
        self._detector = detector
        self._window = window
        self._config = config
        self._last_detection_s = -math.inf
        self._last_check_s = -math.inf
        self._regions_at_detection: list[Region] = []

    def __call__(
        self,
        pixels: Pixels,
        time_s: float,
        known_regions: Sequence[Region],
        min_interval_s: float | None,
    ) -> list[Region]:
        """Return the detected regions, or [] if the detector is skipped.

        The image is checked for change at most every `min_interval_s`. None forces detection.
        """
        may_skip = False
        if min_interval_s is not None:
            may_skip = time_s - self._last_detection_s < self._config.static_detection_interval_s
            if may_skip and time_s - self._last_check_s < min_interval_s:
                return []
        self._last_check_s = time_s
        thumbnail = self._render_thumbnail(pixels)
        ignored_regions = [*known_regions, *self._regions_at_detection]
        if may_skip and not self._has_changed(thumbnail, ignored_regions):
            return []
        self._last_detection_s = time_s
        self._thumbnail = thumbnail
        self._regions_at_detection = list(known_regions)
        return self._detector(pixels, self._window)

    def _render_thumbnail(self, pixels: Pixels) -> Image:
        frame_from_thumbnail = self._window.compute_frame_from_crop(_THUMBNAIL_SIZE_PX)
        size_wh = (_THUMBNAIL_SIZE_PX, _THUMBNAIL_SIZE_PX)
        return warp_to_grey(pixels, frame_from_thumbnail, size_wh, supersampling=2)

    def _has_changed(self, thumbnail: Image, ignored_regions: Sequence[Region]) -> bool:
        difference = cv2.absdiff(thumbnail, self._thumbnail)
        for region in ignored_regions:
            offset_px = region.centre_px - self._window.centre_px
            boxes_px = offset_px + region.side_px * _HEAD_AND_BODY_BOXES
            thumbnail_boxes = (boxes_px / self._window.side_px + 0.5) * _THUMBNAIL_SIZE_PX
            for top_left, bottom_right in thumbnail_boxes.astype(int).tolist():
                cv2.rectangle(difference, top_left, bottom_right, 0, cv2.FILLED)
        return bool(difference.max() > self._config.change_threshold_levels)


class DetectionScheduler:
    """Chooses which detectors run on one rectangle: the whole frame, or one tile of a grid."""

    def __init__(self, corner_px: Floats, size_px: Floats, config: TrackerConfig) -> None:
        self._config = config
        self._full_window = Region(corner_px + (size_px - 1) / 2, float(size_px.max()))
        self._near_detector = MotionGatedDetector(get_near_detector(), self._full_window, config)
        self._far_detector = MotionGatedDetector(get_far_detector(), self._full_window, config)
        self._sub_window_detectors = [
            MotionGatedDetector(get_far_detector(), window, config)
            for window in _build_sub_windows(corner_px, size_px)
        ]

    def detect_regions(
        self,
        pixels: Pixels,
        time_s: float,
        known_regions: list[Region],
        force: bool = False,
        has_lost_track: bool = False,
    ) -> Iterator[Region]:
        """Yield the regions from each detector that is due, the cheapest detector first.

        The caller may append to `known_regions` between items, which affects the later detectors.
        `force` runs both full-window detectors, and `has_lost_track` shortens their intervals.
        """
        config = self._config
        if force:
            near_interval_s = far_interval_s = None
        elif not known_regions:
            near_interval_s = 0.0
            far_interval_s = config.near_detection_interval_s
        elif has_lost_track:
            near_interval_s = config.retry_interval_s
            far_interval_s = config.near_detection_interval_s
        else:
            near_interval_s = config.near_detection_interval_s
            far_interval_s = config.far_detection_interval_s
        yield from self._near_detector(pixels, time_s, known_regions, near_interval_s)
        yield from self._far_detector(pixels, time_s, known_regions, far_interval_s)
        if self._sub_window_detectors and self._may_contain_small_faces(known_regions, time_s):
            for detector in self._sub_window_detectors:
                yield from detector(
                    pixels, time_s, known_regions, config.static_detection_interval_s
                )

    def fit_still_faces(self, pixels: Pixels) -> list[MeshResult]:
        """Return the faces in an independent image, including one that fills it."""
        known_regions: list[Region] = []
        regions = self.detect_regions(pixels, 0.0, known_regions, force=True)
        if results := list(fit_new_faces(pixels, regions, known_regions, self._config)):
            return results
        padded_side_px = self._full_window.side_px * _TIGHT_CROP_WINDOW_SCALE
        padded_window = Region(self._full_window.centre_px, padded_side_px)
        padded_regions = get_near_detector()(pixels, padded_window)
        return list(fit_new_faces(pixels, padded_regions, known_regions, self._config))

    def _may_contain_small_faces(self, known_regions: Sequence[Region], time_s: float) -> bool:
        image_side_px = self._full_window.side_px
        if time_s == 0 and image_side_px >= _SUB_WINDOW_ALWAYS_IMAGE_PX:
            return True
        smallest_face_px = min((region.side_px for region in known_regions), default=0)
        return smallest_face_px < self._config.small_face_fraction * image_side_px


def fit_new_faces(
    pixels: Pixels, regions: Iterable[Region], known_regions: list[Region], config: TrackerConfig
) -> Iterator[MeshResult]:
    """Yield a result for each of `regions` that has a new face, and add it to `known_regions`."""
    for region in regions:
        if any(map(region.is_same_face, known_regions)):
            continue
        result = fit_new_face(pixels, region, config)
        if result is None or any(map(result.region.is_same_face, known_regions)):
            continue
        known_regions.append(result.region)
        if len(known_regions) > MAX_FACES:
            raise SourceError(
                f"More than {MAX_FACES} faces were detected. The limit is {MAX_FACES} per frame."
            )
        yield result


def find_faces(pixels: Pixels, config: TrackerConfig = DEFAULT_CONFIG) -> list[MeshResult]:
    """Return the mesh result of each face in an independent image."""
    size_px = np.array(pixels.shape[1::-1])
    return DetectionScheduler(np.zeros(2), size_px, config).fit_still_faces(pixels)


def _build_sub_windows(corner_px: Floats, size_px: Floats) -> list[Region]:
    """Return overlapping square windows that cover a large rectangle, or [] for a small one."""
    if size_px.max() < _SUB_WINDOW_MIN_IMAGE_PX:
        return []
    side_px = _SUB_WINDOW_FRACTION * float(size_px.max())
    max_stride_px = (1 - _SUB_WINDOW_OVERLAP) * side_px
    centres_by_axis = []
    for length_px in size_px:
        window_count = max(math.ceil((length_px - side_px) / max_stride_px), 0) + 1
        centres_by_axis.append(np.linspace(side_px / 2, length_px - side_px / 2, window_count))
    return [Region(corner_px + centre, side_px) for centre in itertools.product(*centres_by_axis)]
