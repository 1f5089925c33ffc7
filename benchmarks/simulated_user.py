"""A simulated laptop user whose measured gaze has an offset, a scale error and jitter."""

from collections import deque

import numpy as np

from gazecaps.app.geometry import (
    Floats,
    angles_to_direction,
    angles_to_rotation,
    direction_to_angles,
)
from gazecaps.app.geometry.camera import FieldOfView
from gazecaps.app.geometry.head import Head
from gazecaps.app.geometry.screen import Screen
from gazecaps.app.results import Face, Gaze, Result
from gazecaps.app.sources.frame import Frame

FPS = 30

_OFFSET_DEG = 2.0
_JITTER_DEG = 0.35
_SCALE_ERROR_STD = 0.03
_DRIFT_STEP_DEG = 0.05
_DRIFT_DECAY = 0.9
_HEAD_JITTER_DEG = 0.1
_REACTION_FRAME_COUNT = 8
_BLINK_PERIOD_FRAMES = 110
_BLINK_FRAME_COUNT = 5
_EXPECTED_ERROR_DEG = 4.0

_EYES_CAM_MM = np.array([[-32.0, 40, 500], [32, 40, 500]])
_SCREEN_WIDTH_MM = 344

_FRAMES_PER_WORD = 8
_WORDS_PER_LINE = 14
_LINES_PER_PAGE = 17


class SimulatedUser:
    """Generates the tracking results of a calibrated user who looks at given screen points.

    Attributes:
        head_deg: The head's pitch and yaw.
        present: If false, results contain no face.
    """

    def __init__(self, screen_size_px: tuple[int, int], seed: int = 0) -> None:
        mm_per_px = _SCREEN_WIDTH_MM / screen_size_px[0]
        steps_cam_mm = np.array([[-mm_per_px, 0, 0], [0, mm_per_px, 0]])
        self.screen = Screen(screen_size_px, np.array([_SCREEN_WIDTH_MM / 2, 5, 0]), steps_cam_mm)
        self.rng = np.random.default_rng(seed)
        self.frame_count = 0
        self.head_deg = np.zeros(2)
        self.eyes_closed = False
        self.present = True
        self._centre_px = np.array(screen_size_px) / 2
        self._recent_targets_px = deque([self._centre_px], maxlen=_REACTION_FRAME_COUNT)
        self._camera = FieldOfView().build_camera(64, 48)
        self._drift_deg = np.zeros(2)
        self.randomise_error()

    def randomise_error(self) -> None:
        """Draw a new direction for the offset, and a new scale error."""
        angle_rad = self.rng.uniform(0, 2 * np.pi)
        self._offset_deg = _OFFSET_DEG * np.array([np.cos(angle_rad), np.sin(angle_rad)])
        self._scale = 1 + self.rng.normal(0, _SCALE_ERROR_STD, 2)

    def generate_result(self, target_px: Floats) -> Result:
        """Return the next frame's result. The gaze reaches `target_px` a quarter second later."""
        self._recent_targets_px.append(target_px)
        self.frame_count += 1
        direction_cam = self._sample_gaze_direction(self._recent_targets_px[0])
        head = self._sample_head()
        is_blinking = self.frame_count % _BLINK_PERIOD_FRAMES < _BLINK_FRAME_COUNT
        closed = self.eyes_closed or is_blinking
        gaze = None if closed else Gaze(direction_cam, _EXPECTED_ERROR_DEG)
        face = Face(0, head, self._camera, _EYES_CAM_MM, 1.0, closed, gaze, screen=self.screen)

        time_s = self.frame_count / FPS
        image = np.zeros((48, 64, 3), np.uint8)
        frame = Frame(image, "user", self.frame_count, time_s, False, "", time_s)
        return Result(frame, self._camera, (face,) if self.present else (), {}, (), 0)

    def get_reading_point_px(self) -> Floats:
        """Return the current fixation of a reader of a full-screen page, at four a second."""
        line_index, word_index = divmod(self.frame_count // _FRAMES_PER_WORD, _WORDS_PER_LINE)
        x_fraction = 0.03 + 0.94 * word_index / (_WORDS_PER_LINE - 1)
        y_fraction = 0.3 + 0.025 * (line_index % _LINES_PER_PAGE)
        return np.array(self.screen.size_px) * (x_fraction, y_fraction)

    def _sample_gaze_direction(self, target_px: Floats) -> Floats:
        scaled_px = self._centre_px + self._scale * (target_px - self._centre_px)
        sight_line_mm = self.screen.pixels_to_cam_mm(scaled_px) - _EYES_CAM_MM.mean(axis=0)
        self._drift_deg = _DRIFT_DECAY * self._drift_deg + self.rng.normal(0, _DRIFT_STEP_DEG, 2)
        jitter_deg = self.rng.normal(0, _JITTER_DEG / 2**0.5, 2)
        error_rad = np.radians(self._offset_deg + self._drift_deg + jitter_deg)
        return angles_to_direction(*(direction_to_angles(sight_line_mm) + error_rad))

    def _sample_head(self) -> Head:
        pitch_rad, yaw_rad = np.radians(self.head_deg + self.rng.normal(0, _HEAD_JITTER_DEG, 2))
        return Head(angles_to_rotation(pitch_rad, yaw_rad, 0.0), _EYES_CAM_MM, np.zeros((468, 3)))
