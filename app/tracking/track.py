"""The state of one tracked face, and the detections that update it."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from gazecaps.app.gaze.alignment import EyeAlignmentMonitor
from gazecaps.app.gaze.blinks import BlinkDetector
from gazecaps.app.gaze.estimator import EyeState
from gazecaps.app.gaze.events import EventIdCounters, EyeEventDetector
from gazecaps.app.gaze.smoothing import GazeSmoother
from gazecaps.app.geometry import Floats
from gazecaps.app.geometry.camera import Camera
from gazecaps.app.geometry.head import Head, estimate_head
from gazecaps.app.geometry.pixels import Pixels
from gazecaps.app.geometry.region import Region
from gazecaps.app.results import Face
from gazecaps.app.tracking.appearance import AppearanceModel, AppearanceSample
from gazecaps.app.tracking.config import TrackerConfig
from gazecaps.app.tracking.frontal import frontalise_face
from gazecaps.app.tracking.mesh import MeshResult
from gazecaps.app.tracking.pose_filter import HeadPoseFilter

_FULLY_OPEN_LID_GAP_MM = 12.0
_GAZE_ERROR_SMOOTHING = 0.1


@dataclass(frozen=True, eq=False)
class Detection:
    """A mesh result on the current frame. Its pose and appearance are computed on demand."""

    mesh: MeshResult
    camera: Camera
    pixels: Pixels

    @property
    def region(self) -> Region:
        return self.mesh.region

    @cached_property
    def head(self) -> Head:
        return estimate_head(self.mesh.landmarks_px, self.camera)

    @cached_property
    def appearance_sample(self) -> AppearanceSample:
        frontal_image = frontalise_face(self.pixels, self.mesh.landmarks_px)
        return AppearanceSample.from_frontal_image(frontal_image, self.head)


class Track:
    """One person's id, region, pose, appearance and eye state.

    On each frame, call `predict`, then `update` unless the mesh is skipped, then
    `update_eye_state`, and finally `smooth_gaze`.
    """

    region: Region
    camera: Camera
    last_seen_s: float
    _pose_filter: HeadPoseFilter
    _is_unstable: bool
    """Whether the last frame had a low-confidence mesh, an occluded eye or non-rigid flow."""
    _last_search_s: float
    # These describe the last mesh result.
    _mesh_region: Region
    _mesh_origin_px: Floats
    _mesh_time_s: float

    def __init__(
        self,
        face_id: int,
        detection: Detection,
        time_s: float,
        event_ids: EventIdCounters,
        config: TrackerConfig,
    ) -> None:
        self._config = config
        self.face_id = face_id
        self.start_s = time_s
        self.person_name: str | None = None
        self.is_visible = False
        self.is_overlapped = False
        """Whether another face may occlude part of this one."""
        self.appearance = AppearanceModel(config)
        # A high initial value makes a new track skip the mesh less often.
        self._mean_gaze_error_deg = 2 * config.max_skip_gaze_error_deg
        self._blink_detector = BlinkDetector()
        self._alignment_monitor = EyeAlignmentMonitor()
        self._gaze_smoother = GazeSmoother()
        self._event_detector = EyeEventDetector(event_ids)
        self.update(detection, time_s)

    @property
    def head(self) -> Head:
        return self._pose_filter.head

    def predict(self, pixels: Pixels) -> None:
        """Propagate the pose and the region to the next frame by optical flow."""
        self._pose_filter.predict(pixels)
        displacement_px = self._project_origin() - self._mesh_origin_px
        region = self._mesh_region
        self.region = Region(region.centre_px + displacement_px, region.side_px, region.roll_rad)

    def update(self, detection: Detection, time_s: float) -> None:
        """Correct the pose with `detection`. The filter restarts if the face jumped or was lost."""
        is_continuous = (
            self.is_visible
            and detection.region.is_same_face(self.region)
            and detection.camera is self.camera
        )
        if is_continuous:
            self._pose_filter.update(detection.head, time_s - self._mesh_time_s)
        else:
            self._pose_filter = HeadPoseFilter(detection.head, detection.camera, self._config)
            self._last_search_s = -math.inf
        self.is_visible = True
        self.camera = detection.camera
        self.region = detection.region
        self._mesh_region = detection.region
        self._mesh_origin_px = self._project_origin()
        self._mesh_time_s = time_s
        self._is_mesh_confident = detection.mesh.is_confident
        self._view_angle_rad = _compute_view_angle_rad(self.head)

    def update_eye_state(self, eyes: EyeState, pixels: Pixels | None, time_s: float) -> Face:
        """Apply the gaze network's output, and return the face. `pixels` is None for a still."""
        head = self.head
        if pixels is not None:
            self._pose_filter.correct_eyes(pixels, eyes.eyes_cam_mm, eyes.is_visible)
        self.last_seen_s = time_s
        self._is_unstable = not (
            self._is_mesh_confident
            and all(eyes.is_visible)
            and self._pose_filter.residual_mm < self._config.max_skip_residual_mm
        )
        if eyes.gaze:
            error_change_deg = eyes.gaze.expected_error_deg - self._mean_gaze_error_deg
            self._mean_gaze_error_deg += _GAZE_ERROR_SMOOTHING * error_change_deg

        eye_openness = None
        is_blinking = False
        if eyes.lid_gap_mm is not None:
            eye_openness = min(max(eyes.lid_gap_mm / _FULLY_OPEN_LID_GAP_MM, 0.0), 1.0)
            head_pitch_rad = eyes.view.head_rad.item(0)
            is_blinking = self._blink_detector.detect_blink(
                eyes.lid_gap_mm, head_pitch_rad, time_s, self._is_mesh_confident
            )
        embeddings = self.appearance.recent_embeddings
        return Face(
            face_id=self.face_id,
            head=head,
            camera=self.camera,
            eyes_cam_mm=eyes.eyes_cam_mm,
            eye_openness=eye_openness,
            blink=is_blinking,
            gaze=None if is_blinking else self._alignment_monitor.adjust_gaze(eyes, time_s),
            person=self.person_name,
            view=eyes.view,
            appearance=embeddings[-1] if embeddings else None,
        )

    def smooth_gaze(self, face: Face, time_s: float) -> Face:
        """Return `face`, whose gaze is final, with the smoothed direction and the current event."""
        direction = self._gaze_smoother(face.gaze.direction_cam, time_s) if face.gaze else None
        event = self._event_detector(direction, face.blink, time_s)
        return replace(face, smooth_direction_cam=direction, event=event)

    def rescale_coordinates(self, scale: float, camera: Camera) -> None:
        """Continue on frames that are resized by `scale`, and have the intrinsics `camera`."""
        self.camera = camera
        self.region = self.region.rescale_coordinates(scale)
        self._mesh_region = self._mesh_region.rescale_coordinates(scale)
        self._mesh_origin_px = (self._mesh_origin_px + 0.5) * scale - 0.5
        self._pose_filter.motion_estimator.rescale_coordinates(scale, camera)

    def can_skip_mesh(self, time_s: float) -> bool:
        """Return whether the propagated pose is within all the `max_skip_*` thresholds."""
        config = self._config
        error_ratio = min(config.max_skip_gaze_error_deg / self._mean_gaze_error_deg, 1)
        return (
            not self._is_unstable
            and self._view_angle_rad < config.max_skip_view_angle_rad
            and time_s - self._mesh_time_s < config.max_skip_s * error_ratio**3
            and self._pose_filter.residual_mm < config.max_skip_residual_mm
            and self._pose_filter.innovation_rad < config.max_skip_innovation_rad
            and self._pose_filter.angle_since_update_rad < config.max_skip_rotation_rad
        )

    def is_continued_by(self, mesh: MeshResult) -> bool:
        """Return whether optical flow followed this track to the region of `mesh`."""
        return self._pose_filter.is_propagated and mesh.region.is_aligned_with(self.region)

    def is_recently_seen(self, time_s: float) -> bool:
        return time_s - self.last_seen_s <= self._config.recently_lost_s

    def is_recently_occluded(self, time_s: float) -> bool:
        """Return whether the track was unstable or overlapped when seen shortly before `time_s`."""
        return (self._is_unstable or self.is_overlapped) and self.is_recently_seen(time_s)

    def needs_appearance_sample(self, time_s: float) -> bool:
        return not self.is_overlapped and self.appearance.is_sample_due(time_s)

    def schedule_search(self, time_s: float) -> bool:
        """Return whether a search at this lost track's position is due, and if so record it."""
        is_due = time_s - self._last_search_s >= self._config.retry_interval_s
        if is_due:
            self._last_search_s = time_s
        return is_due

    def score_match(self, detection: Detection, time_s: float) -> float | None:
        """Return a score of appearance and proximity, or None if `detection` is another person."""
        similarity, pose_angle_rad = self.appearance.compare_sample(detection.appearance_sample)
        proximity = self.region.compute_proximity(detection.region)
        tolerance = self._compute_similarity_tolerance(detection, pose_angle_rad, proximity, time_s)
        if similarity + tolerance < self._config.min_similarity:
            return None
        return similarity + self._config.proximity_weight * proximity

    def _compute_similarity_tolerance(
        self, detection: Detection, pose_angle_rad: float, proximity: float, time_s: float
    ) -> float:
        """Return how far below `min_similarity` a match may be. It is negative after a cut."""
        config = self._config
        pose_tolerance = min(
            config.pose_tolerance_per_rad2 * pose_angle_rad**2, config.max_pose_tolerance
        )
        occlusion_weight = self._compute_occlusion_weight(detection, proximity, time_s)
        tolerance = pose_tolerance * (1 + proximity) / 2
        tolerance += config.occlusion_tolerance * occlusion_weight * proximity
        if self.is_visible and self.is_continued_by(detection.mesh):
            return tolerance + config.continuity_tolerance
        if self.is_visible and not occlusion_weight:
            # After a cut, the same person should be as similar as their recent samples were.
            cut_threshold = self.appearance.self_similarity - config.cut_similarity_margin
            return tolerance - proximity * max(cut_threshold - config.min_similarity, 0)
        return tolerance

    def _compute_occlusion_weight(
        self, detection: Detection, proximity: float, time_s: float
    ) -> float:
        """Return the weight, from 0 to 1, of the evidence that appearance is unreliable."""
        if self.is_recently_occluded(time_s):
            return 1.0
        if not detection.mesh.is_confident:
            return self._config.low_confidence_weight
        if self._is_unstable:
            confined_proximity = proximity**self._config.unstable_proximity_exponent
            return self._config.low_confidence_weight * confined_proximity
        return 0.0

    def _project_origin(self) -> Floats:
        return self.camera.project_points(self.head.origin_cam_mm)


def _compute_view_angle_rad(head: Head) -> float:
    """Return the angle between the direction of the face and the direction to the camera."""
    origin = head.origin_cam_mm
    cosine = float(head.cam_from_head[:, 2] @ origin) / math.hypot(*origin)
    return math.acos(min(max(cosine, -1), 1))
