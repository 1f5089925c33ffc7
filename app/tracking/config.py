"""The thresholds of the face tracker."""

import math
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class TrackerConfig:
    """Thresholds for `FaceTracker`.

    Similarity is `AppearanceSample.compute_similarity`, in [-1, 1].
    Proximity is `Region.compute_proximity` of a track and a detection, in (0, 1].
    """

    # Mesh fitting
    confident_presence_logit: float = 9.0
    """A mesh result below this may be a profile view, a hand, or an upside-down face."""
    convergence_tolerance: float = 0.01
    """Two mesh results agree if the eye corners differ by less than this fraction of the region
    (about 2.5 mm)."""

    # Mesh skipping: a track runs the mesh again when it exceeds any of these.
    max_skip_s: float = 0.5
    """Time since the last mesh result."""
    max_skip_rotation_rad: float = math.radians(3.5)
    """Head rotation since the last mesh result."""
    max_skip_residual_mm: float = 0.6
    """Non-rigid residual of the optical flow."""
    max_skip_innovation_rad: float = math.radians(3)
    """Rotation between the last mesh result and its prediction."""
    max_skip_view_angle_rad: float = math.radians(30)
    """Angle of the face from the camera. Beyond it, each mesh result depends on the last one."""
    max_skip_gaze_error_deg: float = 6.0
    """Above this expected error the gaze is sensitive to the crop, so `max_skip_s` shrinks."""

    # Pose filter
    max_flow_residual_mm: float = 2.0
    """Optical flow with a larger residual is not a rigid motion, and is ignored."""
    max_eye_drift_mm: float = 14.0
    """If the propagated eyes are further than this from the mesh's, the filter is reset."""
    rotation_decay_s: float = 0.8
    """Time constant with which the mesh's rotation replaces the propagated one."""
    rotation_decay_rad: float = math.radians(12)
    """Accumulated head rotation that has the same effect as `rotation_decay_s`."""
    distance_decay_s: float = 2.0
    """Time constant with which the mesh's distance replaces the propagated one."""
    distance_decay_rad: float = math.radians(30)
    """Accumulated head rotation that has the same effect as `distance_decay_s`."""
    eye_position_gain: float = 0.4
    """Fraction of the measured error in an eye's position that is corrected on each frame."""

    # Detection scheduling
    near_detection_interval_s: float = 0.45
    """Minimum interval of the short-range detector while a face is tracked."""
    far_detection_interval_s: float = 1.3
    """Minimum interval of the full-range detector while a face is tracked."""
    static_detection_interval_s: float = 3.0
    """Interval of each detector while the image does not change outside the tracked people."""
    change_threshold_levels: int = 14
    """Difference in a thumbnail's 8-bit luma above which the image has changed."""
    retry_interval_s: float = 0.2
    """Interval of detection for a recently lost track, and of a new track's appearance samples."""
    small_face_fraction: float = 0.15
    """A face region below this fraction of a large image enables detection on sub-windows."""

    # Track lifetime
    recently_lost_s: float = 2.0
    """For this long, a lost track is searched for at its last position."""
    lost_track_timeout_s: float = 60.0
    """After this long, a lost track is deleted, and its id is not reused."""
    appearance_interval_s: float = 1.0
    """Interval of the appearance samples of an established track."""

    # Association: a detection matches a track if its similarity reaches `min_similarity`, as
    # adjusted by the terms below.
    min_similarity: float = 0.82
    """The threshold for two unoccluded views in the same pose."""
    pose_tolerance_per_rad2: float = 4.0
    """Lowers the threshold by the squared angle to the track's nearest stored view."""
    max_pose_tolerance: float = 0.6
    """The upper limit of that term."""
    occlusion_tolerance: float = 0.75
    """Lowers the threshold at the position of a recently occluded track, times proximity."""
    low_confidence_weight: float = 0.5
    """The fraction of `occlusion_tolerance` for a low-confidence detection or unstable track."""
    unstable_proximity_exponent: float = 8.0
    """For an unstable track, proximity to this power confines that fraction to its position."""
    continuity_tolerance: float = 1.0
    """Lowers the threshold where optical flow has followed the track to the detection."""
    cut_similarity_margin: float = 0.08
    """After a cut, the threshold rises to this margin below the track's recent self-similarity."""
    proximity_weight: float = 0.5
    """The weight of proximity, relative to similarity, in ranking the accepted matches."""


DEFAULT_CONFIG = TrackerConfig()
