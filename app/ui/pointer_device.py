"""The gaze pointer's output on the real desktop: cursor moves, clicks and its three windows."""

import math
import time
from collections import deque
from collections.abc import Callable, Generator

import numpy as np
from PyQt6.QtCore import QObject, QRect, QSize, QTimer
from PyQt6.QtGui import QCursor, QScreen

from gazecaps.app.controller.pointer import PointerCommand
from gazecaps.app.controller.signals import Signal
from gazecaps.app.geometry import Floats
from gazecaps.app.pointer.control import PointerControl, PointerMode
from gazecaps.app.pointer.zoom import ZoomRegion
from gazecaps.app.ui.mouse import (
    MouseButtonListener,
    ScreenCoordinateMapper,
    VirtualMouse,
    import_mouse_backend,
)
from gazecaps.app.ui.pointer_views import DwellRing, PointerBar, ZoomLens

_STEP_DELAY_MS = 50
"""Time for other programs to repaint what a window uncovered, and to react to a hover."""
_DRAG_STEP_COUNT = 6
_SYNTHETIC_EVENT_WINDOW_S = 0.3
"""Mouse events within this time of our own click or scroll are attributed to it."""
_MIN_RING_PROGRESS = 0.2
_CURSOR_HISTORY_LENGTH = 3
"""macOS reports the cursor's position late, so several recent positions count as ours."""
_CURSOR_TOLERANCE = 2

type _Gesture = Generator[None, None, None]
"""A sequence of mouse actions that yields wherever it needs a delay of `_STEP_DELAY_MS`."""


class QtPointerDevice(QObject):
    """Implements `PointerDevice` with Qt windows and pynput."""

    def __init__(self, screen: QScreen, size_px: tuple[int, int]) -> None:
        """Show the bar on `screen`, whose size in physical pixels is `size_px`."""
        super().__init__()
        backend = import_mouse_backend(needs_screen_capture=True)
        self.button_pressed = Signal[PointerMode | PointerCommand]()
        self.lens_clicked = Signal[float, float]()
        self.bar = PointerBar(screen.availableGeometry())
        self.ring = DwellRing()
        self.lens = ZoomLens()

        self._mouse = VirtualMouse(backend)
        self._mapper = ScreenCoordinateMapper(screen, size_px)
        self._cursor_history = deque([QCursor.pos()], maxlen=_CURSOR_HISTORY_LENGTH)
        self._zoom: ZoomRegion | None = None
        self._gesture: _Gesture | None = None
        self._last_action_s = -math.inf
        self._user_pressed_button = False
        self._gesture_timer = self._create_timer(self._advance_gesture)
        self._lens_timer = self._create_timer(self._show_lens)
        self._listener = MouseButtonListener(backend)

        self._listener.pressed.connect(self._on_mouse_pressed)
        self.bar.button_pressed.connect(self.button_pressed.emit)
        self.bar.show()

    @property
    def is_busy(self) -> bool:
        return self._gesture is not None

    @property
    def has_just_clicked(self) -> bool:
        return self.is_busy or time.perf_counter() - self._last_action_s < _SYNTHETIC_EVENT_WINDOW_S

    def show_state(self, control: PointerControl) -> None:
        self.bar.show_state(control.mode, control.paused)
        if control.zoom is not self._zoom:
            self._zoom = control.zoom
            if self._zoom:
                self._lens_timer.start()  # The ring must be off the screen for the screenshot.
            else:
                self.lens.hide()
        if control.ring_px is not None and (control.zoom or control.progress >= _MIN_RING_PROGRESS):
            centre = self._mapper.screen_to_desktop(control.ring_px)
            self.ring.show_progress(centre, control.progress)
        else:
            self.ring.hide()

    def close(self) -> None:
        self._gesture_timer.stop()
        self._lens_timer.stop()
        self._end_gesture()
        self._listener.stop()
        for window in (self.bar, self.ring, self.lens):
            window.close()

    def move_cursor(self, point_px: Floats) -> None:
        point = self._mapper.screen_to_desktop(point_px)
        if point != self._cursor_history[-1]:
            QCursor.setPos(self._mapper.screen, point)
            self._cursor_history.append(point)

    def click_at(self, mode: PointerMode, point_px: Floats, lens_point_px: Floats | None) -> None:
        if lens_point_px is not None:
            self.lens_clicked.emit(float(lens_point_px[0]), float(lens_point_px[1]))
        self._start_gesture(self._generate_click(mode, point_px))

    def drag_between(self, start_px: Floats, end_px: Floats) -> None:
        self._start_gesture(self._generate_drag(start_px, end_px))

    def scroll_wheel(self, notch_count: int) -> None:
        self._last_action_s = time.perf_counter()
        self._mouse.scroll_wheel(notch_count)

    def poll_manual_input(self) -> bool:
        position = QCursor.pos()
        was_moved = all(
            (position - known).manhattanLength() > _CURSOR_TOLERANCE
            for known in self._cursor_history
        )
        if was_moved:
            self._cursor_history.extend([position] * _CURSOR_HISTORY_LENGTH)
        was_pressed = self._user_pressed_button
        self._user_pressed_button = False
        is_held = self._listener.is_button_down and not self.has_just_clicked
        return was_moved or was_pressed or is_held

    def is_near_bar(self, point_px: Floats, margin_px: float) -> bool:
        _, distance = self.bar.find_nearest_button(self._mapper.screen_to_desktop(point_px))
        return distance * self._mapper.scale <= margin_px

    def press_bar_button(self, point_px: Floats) -> None:
        button, _ = self.bar.find_nearest_button(self._mapper.screen_to_desktop(point_px))
        QTimer.singleShot(0, button.click)  # Deferred, because Stop closes this device.

    def _generate_click(self, mode: PointerMode, point_px: Floats) -> _Gesture:
        self.move_cursor(point_px)
        yield
        count = 2 if mode is PointerMode.DOUBLE else 1
        self._mouse.click_button(secondary=mode is PointerMode.RIGHT, count=count)

    def _generate_drag(self, start_px: Floats, end_px: Floats) -> _Gesture:
        """Perform the whole drag at once, so that the button is never left pressed."""
        self.move_cursor(start_px)
        yield
        self._mouse.press_primary_button()
        try:
            for point_px in np.linspace(start_px, end_px, _DRAG_STEP_COUNT):
                self.move_cursor(point_px)
                yield
                self._mouse.send_drag_event()
        finally:
            self._mouse.release_primary_button()

    def _start_gesture(self, gesture: _Gesture) -> None:
        self._gesture = gesture
        self._advance_gesture()

    def _advance_gesture(self) -> None:
        """Run the gesture's next step. Manual input aborts it, as the cursor may have moved."""
        if self._gesture is None or self.poll_manual_input():
            self._end_gesture()
            return
        try:
            next(self._gesture)
        except StopIteration:
            self._end_gesture()
        else:
            self._gesture_timer.start()

    def _end_gesture(self) -> None:
        if self._gesture:
            self._gesture.close()
            self._gesture = None
            self._last_action_s = time.perf_counter()

    def _show_lens(self) -> None:
        zoom = self._zoom
        if zoom is None:
            return
        scale = self._mapper.scale
        left, top = (round(coordinate / scale) for coordinate in zoom.source_corner_px)
        source_side = round(zoom.source_side_px / scale)
        screenshot = self._mapper.screen.grabWindow(0, left, top, source_side, source_side)  # type: ignore[arg-type]
        lens_side = round(zoom.lens_side_px / scale)
        lens_corner = self._mapper.screen_to_desktop(zoom.lens_corner_px)
        self.lens.show_screenshot(screenshot, QRect(lens_corner, QSize(lens_side, lens_side)))

    def _on_mouse_pressed(self) -> None:
        if not self.has_just_clicked:
            self._user_pressed_button = True

    def _create_timer(self, callback: Callable[[], None]) -> QTimer:
        timer = QTimer(self)
        timer.setSingleShot(True)
        timer.setInterval(_STEP_DELAY_MS)
        timer.timeout.connect(callback)
        return timer
