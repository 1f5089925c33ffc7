"""Converts tracking results to cursor moves and clicks. Points are in physical screen pixels."""

import math
from dataclasses import dataclass
from enum import Enum
from typing import Protocol

import numpy as np

from gazecaps.app.geometry import Floats, compute_pitch_and_yaw
from gazecaps.app.geometry.screen import Screen
from gazecaps.app.pointer.dwell import MAX_FRAME_INTERVAL_S, DwellDetector, GazeSample
from gazecaps.app.pointer.zoom import ZoomRegion
from gazecaps.app.results import Face, Result

_MIN_CONFIDENCE = 0.15
_ZOOM_RADIUS_DEG = 3.0
_SCREEN_MARGIN_DEG = 3.5
_LENS_MARGIN_DEG = 0.5
_BUTTON_MARGIN_DEG = 0.3
_REARM_DISTANCE_DEG = 2.0
"""How far the gaze must move from a selection before the next dwell can start."""

_MANUAL_OVERRIDE_S = 2.0
"""How long input from the physical mouse suspends the pointer."""
_GAZE_TIMEOUT_S = 0.4
"""A selection is cancelled after this long without a valid gaze sample."""
_ZOOM_REACTION_TIME_S = 0.3
_ZOOM_TIMEOUT_S = 6.0

_SCROLL_DEAD_ZONE_DEG = 2.5
_SCROLL_HALF_WIDTH_DEG = 7.0
_SCROLL_NOTCHES_PER_DEG_S = 1.5


class PointerMode(Enum):
    """The action that the next selection performs. The values are the bar's labels."""

    LEFT = "Left click"
    RIGHT = "Right click"
    DOUBLE = "Double click"
    DRAG = "Drag"
    SCROLL = "Scroll"


class PointerOutput(Protocol):
    """The mouse and button bar that a `PointerControl` operates."""

    def move_cursor(self, point_px: Floats) -> None: ...

    def click_at(self, mode: PointerMode, point_px: Floats, lens_point_px: Floats | None) -> None:
        """Click at `point_px`, which the zoom (if one was open) displayed at `lens_point_px`."""

    def drag_between(self, start_px: Floats, end_px: Floats) -> None: ...

    def scroll_wheel(self, notch_count: int) -> None:
        """Scroll by `notch_count` notches of a mouse wheel. Positive is down."""

    def poll_manual_input(self) -> bool:
        """Return True if the physical mouse was moved or pressed since the last call."""

    def is_near_bar(self, point_px: Floats, margin_px: float) -> bool:
        """Return True if a selectable button is within `margin_px` of `point_px`."""

    def press_bar_button(self, point_px: Floats) -> None:
        """Press the selectable button that is nearest to `point_px`."""


@dataclass(frozen=True, slots=True)
class PointerOptions:
    dwell_s: float = 0.8
    zoom: bool = True


class PointerControl:
    """State machine of the gaze pointer.

    Attributes:
        ring_px: Centre of the dwell ring, or None to hide it.
        progress: Completed fraction of the dwell time.
        zoom: The open zoom, or None.
        anchor_px: Start point of the drag or scroll in progress, or None.
    """

    def __init__(self, output: PointerOutput, options: PointerOptions) -> None:
        self.options = options
        self.mode = PointerMode.LEFT
        self.paused = False
        self.ring_px: Floats | None = None
        self.progress = 0.0
        self.zoom: ZoomRegion | None = None
        self.anchor_px: Floats | None = None
        self._output = output
        self._dwell = DwellDetector()
        self._frame_time_s = -math.inf
        self._gaze_time_s = -math.inf
        self._zoom_time_s = -math.inf
        self._manual_input_time_s = -math.inf
        self._last_selection_gaze_px: Floats | None = None
        self._pending_notches = 0.0

    def set_mode(self, mode: PointerMode) -> None:
        """Set the action of the next selection, and abandon any drag or scroll."""
        self.mode = mode
        self.anchor_px = None

    def cancel_selection(self) -> None:
        """Close the zoom and reset the dwell."""
        self.zoom = None
        self._hide_ring()
        self._dwell.reset()

    def process_result(self, result: Result) -> None:
        """Advance by one frame, and move, click or scroll through the output if that is due."""
        time_s = result.frame.time_s
        interval_s = self._advance_clock(time_s)
        if self._is_suspended(time_s):
            self.cancel_selection()
            return
        if time_s - self._gaze_time_s > _GAZE_TIMEOUT_S:
            self.cancel_selection()

        face = result.primary
        if face is None or face.screen is None:
            return
        sample = _extract_gaze_sample(face, face.screen, time_s)
        if sample is None:
            return
        self._gaze_time_s = time_s
        if self.zoom and time_s - self._zoom_time_s < _ZOOM_REACTION_TIME_S:
            return

        self._dwell.add_sample(sample)
        if self.zoom:
            self._update_zoom(self.zoom, sample)
        elif self.mode is PointerMode.SCROLL and self.anchor_px is not None and not self.paused:
            self._update_scroll(self.anchor_px, sample, interval_s)
        else:
            self._update_cursor(sample, face.screen.size_px)

    def _advance_clock(self, time_s: float) -> float:
        """Record the frame's time, and return the interval since the previous frame."""
        if time_s < self._frame_time_s:  # A new source restarts the timestamps.
            self._gaze_time_s = -math.inf
            self._manual_input_time_s = -math.inf
        interval_s = min(time_s - self._frame_time_s, MAX_FRAME_INTERVAL_S)
        self._frame_time_s = time_s
        return interval_s

    def _is_suspended(self, time_s: float) -> bool:
        if self._output.poll_manual_input():
            self._manual_input_time_s = time_s
            self.anchor_px = None
        return time_s - self._manual_input_time_s < _MANUAL_OVERRIDE_S

    def _update_cursor(self, sample: GazeSample, screen_size_px: tuple[int, int]) -> None:
        """Move the cursor to the gaze. When a dwell completes, open the zoom or select."""
        dwell = self._dwell
        zoom_radius_px = _ZOOM_RADIUS_DEG * sample.px_per_deg
        point_px = dwell.point_px.clip(0, np.subtract(screen_size_px, 1))
        near_bar = self._output.is_near_bar(point_px, zoom_radius_px)
        off_screen = math.dist(point_px, dwell.point_px) > _SCREEN_MARGIN_DEG * sample.px_per_deg
        armed = self._update_armed_state(sample)

        if not (self.paused or off_screen):
            self._output.move_cursor(point_px)
        if off_screen or not armed or (self.paused and not near_bar):
            self._hide_ring()
            dwell.duration_s = 0.0
            return

        self._show_ring(point_px)
        if self.progress < 1:
            return
        if self.options.zoom or near_bar:
            self.cancel_selection()
            self.zoom = ZoomRegion.from_centre(
                point_px, dwell.gaze_px, zoom_radius_px, screen_size_px
            )
            self._zoom_time_s = sample.time_s
        else:
            self._select_point(point_px, None, sample.px_per_deg)

    def _update_armed_state(self, sample: GazeSample) -> bool:
        """Return True once the gaze has left the last selection, so one fixation clicks once."""
        if self._last_selection_gaze_px is not None:
            distance_px = math.dist(self._dwell.gaze_px, self._last_selection_gaze_px)
            if distance_px > _REARM_DISTANCE_DEG * sample.px_per_deg:
                self._last_selection_gaze_px = None
        return self._last_selection_gaze_px is None

    def _update_zoom(self, zoom: ZoomRegion, sample: GazeSample) -> None:
        """Select when a dwell in the lens completes. Close on a timeout or a dwell outside it."""
        dwell = self._dwell
        target_px = zoom.estimate_target_px(dwell.gaze_px, dwell.head_offset_px)
        in_lens = zoom.contains_point(target_px, _LENS_MARGIN_DEG * sample.px_per_deg)
        timed_out = sample.time_s - self._zoom_time_s > _ZOOM_TIMEOUT_S + self.options.dwell_s
        dismissed = not in_lens and dwell.duration_s > _ZOOM_REACTION_TIME_S
        if timed_out or dismissed:
            self._finish_selection()
            return
        if not in_lens:
            self._hide_ring()
            return

        point_px = zoom.clamp_point(target_px)
        lens_point_px = zoom.source_to_lens_px(point_px)
        self._show_ring(lens_point_px)
        if self.progress >= 1:
            self._select_point(point_px, lens_point_px, sample.px_per_deg)

    def _update_scroll(self, anchor_px: Floats, sample: GazeSample, interval_s: float) -> None:
        """Scroll by the gaze's vertical distance from `anchor_px`. A dwell to the side exits."""
        gaze_px = self._dwell.gaze_px
        right_deg, down_deg = (gaze_px - anchor_px) / sample.px_per_deg
        self.ring_px = anchor_px
        self.progress = 1.0
        near_bar = self._output.is_near_bar(gaze_px, _ZOOM_RADIUS_DEG * sample.px_per_deg)
        if abs(right_deg) > _SCROLL_HALF_WIDTH_DEG or near_bar:
            if self._dwell.duration_s > self.options.dwell_s:
                self.set_mode(PointerMode.LEFT)
                self.cancel_selection()
            return

        excess_deg = math.copysign(max(abs(down_deg) - _SCROLL_DEAD_ZONE_DEG, 0), down_deg)
        self._pending_notches += excess_deg * _SCROLL_NOTCHES_PER_DEG_S * interval_s
        notch_count = int(self._pending_notches)
        if notch_count:
            self._pending_notches -= notch_count
            self._output.scroll_wheel(notch_count)

    def _select_point(
        self, point_px: Floats, lens_point_px: Floats | None, px_per_deg: float
    ) -> None:
        """Press the bar's button at `point_px`, or perform the current mode's action there."""
        self._finish_selection()
        if self._output.is_near_bar(point_px, _BUTTON_MARGIN_DEG * px_per_deg):
            self._output.press_bar_button(point_px)
        elif self.paused:
            return
        elif self.anchor_px is not None:
            self._output.drag_between(self.anchor_px, point_px)
            self.set_mode(PointerMode.LEFT)
        elif self.mode in (PointerMode.DRAG, PointerMode.SCROLL):
            self.anchor_px = point_px
            self._pending_notches = 0.0
            self._output.move_cursor(point_px)
        else:
            self._output.click_at(self.mode, point_px, lens_point_px)
            self.set_mode(PointerMode.LEFT)

    def _finish_selection(self) -> None:
        self._last_selection_gaze_px = self._dwell.gaze_px
        self.cancel_selection()

    def _show_ring(self, centre_px: Floats) -> None:
        self.ring_px = centre_px
        self.progress = self._dwell.duration_s / self.options.dwell_s

    def _hide_ring(self) -> None:
        self.ring_px = None
        self.progress = 0.0


def _extract_gaze_sample(face: Face, screen: Screen, time_s: float) -> GazeSample | None:
    """Return None during a blink, at low confidence, or if the gaze misses the screen's plane."""
    if face.blink or face.gaze is None or face.gaze.confidence < _MIN_CONFIDENCE:
        return None
    point_px = face.screen_px
    if point_px is None:
        return None

    screen_centre_mm = screen.pixels_to_cam_mm(np.array(screen.size_px) / 2)
    mm_per_deg = math.radians(math.dist(screen_centre_mm, face.origin_cam_mm))
    px_per_deg = mm_per_deg / math.hypot(*screen.steps_cam_mm[0])
    head_direction_cam = -face.cam_from_head[:, 2]
    pitch_rad, yaw_rad = compute_pitch_and_yaw(*head_direction_cam.tolist())
    return GazeSample(time_s, point_px, np.degrees([yaw_rad, -pitch_rad]), px_per_deg)
