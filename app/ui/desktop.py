"""The Qt implementation of the controller's `Desktop` interface."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from PyQt6.QtCore import QObject, QTimer, pyqtSignal
from PyQt6.QtGui import QCursor
from PyQt6.QtWidgets import QWidget

from gazecaps.app.calibration.profile import Profile
from gazecaps.app.controller.desktop import StopFunction
from gazecaps.app.ui.monitors import find_profile_screen, get_screen_by_number
from gazecaps.app.ui.mouse import MouseButtonListener, ScreenCoordinateMapper, import_mouse_backend
from gazecaps.app.ui.pointer_device import QtPointerDevice

if TYPE_CHECKING:
    from gazecaps.app.controller.live_calibration import LiveCalibration
    from gazecaps.app.ui.calibration_screen import CalibrationScreen


class QtDesktop(QObject):
    """Exposes Qt's event loop, screens and mouse to the controller.

    Attributes:
        main_window: If set, a new calibration is displayed on this window's screen.
        calibration_screen: The most recent calibration's window.
    """

    _callback_posted = pyqtSignal(object)

    def __init__(self) -> None:
        super().__init__()
        self.main_window: QWidget | None = None
        self.calibration_screen: CalibrationScreen | None = None
        self._callback_posted.connect(self._run_callback)

    def run_on_main_thread(self, callback: Callable[[], None]) -> None:
        self._callback_posted.emit(callback)

    def start_timer(self, interval_s: float, callback: Callable[[], None]) -> StopFunction:
        timer = QTimer(self)
        timer.timeout.connect(callback)
        timer.start(round(1000 * interval_s))

        def stop_timer() -> None:
            timer.stop()
            timer.deleteLater()

        return stop_timer

    def require_screen(self, profile: Profile) -> None:
        find_profile_screen(profile)

    def start_click_listener(
        self, profile: Profile, on_click: Callable[[float, float], None]
    ) -> StopFunction:
        mapper = ScreenCoordinateMapper(find_profile_screen(profile), profile.screen.size_px)

        def on_pressed() -> None:
            position = QCursor.pos()
            if mapper.screen.geometry().contains(position):
                on_click(*mapper.desktop_to_screen_px(position).tolist())

        listener = MouseButtonListener(import_mouse_backend())
        listener.pressed.connect(on_pressed)
        return listener.stop

    def open_pointer_device(self, profile: Profile) -> QtPointerDevice:
        return QtPointerDevice(find_profile_screen(profile), profile.screen.size_px)

    def show_calibration(self, calibration: "LiveCalibration", profile: Profile | None) -> None:
        from gazecaps.app.ui.calibration_screen import CalibrationScreen  # Imports scipy.

        if profile:
            screen = find_profile_screen(profile)
        else:
            window_screen = self.main_window.screen() if self.main_window else None
            screen = window_screen or get_screen_by_number(None)
        self.calibration_screen = CalibrationScreen(calibration, screen)

    def _run_callback(self, callback: Callable[[], None]) -> None:
        callback()
