"""A complementary filter for the pose of one head.

Optical flow propagates the pose, the mesh corrects its rotation and distance, and the gaze network
corrects the eye positions. The result has less jitter than the mesh, which can then be skipped.
"""

import math

import cv2
import numpy as np

from gazecaps.app.geometry import Floats
from gazecaps.app.geometry.camera import Camera
from gazecaps.app.geometry.head import Head
from gazecaps.app.geometry.pixels import Pixels
from gazecaps.app.tracking.config import TrackerConfig
from gazecaps.app.tracking.flow import HeadMotionEstimator

_IDENTITY = np.eye(3)
_MIN_ELAPSED_S = 0.01


class HeadPoseFilter:
    """On each later frame, call `predict`, optionally `update`, and then `correct_eyes`."""

    def __init__(self, head: Head, camera: Camera, config: TrackerConfig) -> None:
        self._config = config
        self.motion_estimator = HeadMotionEstimator(camera, config)
        self.head = head
        self.is_propagated = False
        """Whether optical flow followed the head to this frame."""
        self.residual_mm = 0.0
        self.innovation_rad = 0.0
        """The rotation between the last measurement and its prediction."""
        self._rotation_since_update = _IDENTITY
        self._accumulated_angle_rad = 0.0
        self._is_updated = True
        self._is_eye_visible = [False, False]

    @property
    def angle_since_update_rad(self) -> float:
        cosine = (self._rotation_since_update.trace() - 1) / 2
        return math.acos(min(max(cosine, -1), 1))

    def predict(self, pixels: Pixels) -> None:
        """Propagate the pose to `pixels`, unless the optical flow is not a rigid motion."""
        motion = self.motion_estimator.estimate_motion(pixels)
        self._is_updated = False
        self.residual_mm = motion.residual_mm
        self.is_propagated = motion.residual_mm < self._config.max_flow_residual_mm
        if self.is_propagated:
            self.head = self.head.apply_rigid_motion(motion.rotation_cam, motion.translation_cam_mm)
            self._rotation_since_update = motion.rotation_cam @ self._rotation_since_update
            self._accumulated_angle_rad += motion.angle_rad

    def update(self, measured: Head, elapsed_s: float) -> None:
        """Correct the pose with the mesh's `measured` pose, `elapsed_s` after the last one."""
        rotation_error = measured.cam_from_head @ self.head.cam_from_head.T
        innovation = cv2.Rodrigues(rotation_error)[0].astype(float)
        self.innovation_rad = float(np.linalg.norm(innovation))
        if self.is_propagated:
            self.head = self._blend_poses(measured, innovation, elapsed_s)
        else:
            self.head = measured
        self._rotation_since_update = _IDENTITY
        self._accumulated_angle_rad = 0.0
        self._is_updated = True

    def correct_eyes(self, pixels: Pixels, eyes_cam_mm: Floats, is_visible: list[bool]) -> None:
        """Move the eyes towards the gaze network's `eyes_cam_mm`, and end the frame."""
        gain = self._config.eye_position_gain if self.is_propagated else 1
        predicted_mm = self.head.eyes_cam_mm
        self.head = self.head.with_eye_positions(predicted_mm + gain * (eyes_cam_mm - predicted_mm))
        self._is_eye_visible = is_visible
        self.motion_estimator.set_reference(pixels, self.head, reset_view=self._is_updated)

    def _blend_poses(self, measured: Head, innovation: Floats, elapsed_s: float) -> Head:
        """Blend the predicted pose with `measured`. Visible eyes stay on their lines of sight."""
        config = self._config
        predicted = self.head
        depth_ratios = measured.eyes_cam_mm[:, 2:] / predicted.eyes_cam_mm[:, 2:]
        eyes_cam_mm = predicted.eyes_cam_mm * depth_ratios
        if abs(eyes_cam_mm - measured.eyes_cam_mm).max() > config.max_eye_drift_mm:
            return measured

        eye_gains = np.where(self._is_eye_visible, 0, config.eye_position_gain)
        eyes_cam_mm += (measured.eyes_cam_mm - eyes_cam_mm) * eye_gains[:, None]
        distance_gain = self._compute_gain(
            elapsed_s, config.distance_decay_s, config.distance_decay_rad
        )
        distance_ratio = predicted.origin_cam_mm[2] / measured.origin_cam_mm[2]
        eyes_cam_mm *= distance_ratio ** (1 - distance_gain)

        rotation_gain = self._compute_gain(
            elapsed_s, config.rotation_decay_s, config.rotation_decay_rad
        )
        correction = cv2.Rodrigues(rotation_gain * innovation)[0]
        return Head(correction @ predicted.cam_from_head, eyes_cam_mm, measured.shape_mm)

    def _compute_gain(self, elapsed_s: float, decay_s: float, decay_rad: float) -> float:
        """Return the measurement gain, which grows with `elapsed_s` and accumulated rotation."""
        decay = max(elapsed_s, _MIN_ELAPSED_S) / decay_s + self._accumulated_angle_rad / decay_rad
        return 1 - math.exp(-decay)
