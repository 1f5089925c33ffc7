"""Detects a camera that has frozen, so that its last frame is not measured as a long fixation."""

import math

from gazecaps.app.sources.frame import Frame

_MAX_REPEAT_DURATION_S = 0.5
"""Repeats within this time of a new frame are padding of a low frame rate."""
_MIN_NEW_FRAME_COUNT = 15


class FreezeDetector:
    """Classifies the frames of one source.

    A freeze is a long run of repeats in a source that used to deliver new frames continuously. A
    video that consists of held images, such as a slideshow, never meets that condition.
    """

    def __init__(self) -> None:
        self._last_new_frame_s = -math.inf
        self._continuous_frame_count = 0

    def is_frozen(self, frame: Frame) -> bool:
        """Update the state with `frame`, and return whether `frame` belongs to a freeze."""
        is_overdue = frame.time_s - self._last_new_frame_s > _MAX_REPEAT_DURATION_S
        if frame.repeated:
            return is_overdue and self._continuous_frame_count >= _MIN_NEW_FRAME_COUNT
        self._last_new_frame_s = frame.time_s
        if not is_overdue:
            self._continuous_frame_count += 1
        return False
