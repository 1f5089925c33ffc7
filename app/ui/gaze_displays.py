"""Synchronises the gaze marker, the desktop overlay and the bubble window with the controller."""

from PyQt6.QtCore import QObject, pyqtSignal

from gazecaps.app.controller.application import ApplicationController
from gazecaps.app.errors import GazeCapsError
from gazecaps.app.results import Result
from gazecaps.app.ui.gaze_marker import BubbleWindow, DesktopOverlay, GazeMarker
from gazecaps.app.ui.monitors import find_profile_screen


class GazeDisplays(QObject):
    """The views of the gaze point. An enabled view stays enabled while there is no profile.

    Attributes:
        marker: The gaze point, or None without a profile.
    """

    state_changed = pyqtSignal()
    message_posted = pyqtSignal(str)

    def __init__(self, parent: QObject, controller: ApplicationController) -> None:
        super().__init__(parent)
        self._controller = controller
        self.heat_map_enabled = False
        self.overlay_enabled = False
        self.marker: GazeMarker | None = None
        self.overlay: DesktopOverlay | None = None
        self.bubble: BubbleWindow | None = None
        controller.profile_changed.connect(self._rebuild_marker)
        controller.preferences_changed.connect(self._rebuild_marker)
        controller.result_received.connect(self._show_result)

    def set_heat_map_enabled(self, enabled: bool) -> None:
        self.heat_map_enabled = enabled
        if self.marker:
            self.marker.show_heat_map = enabled
        self.state_changed.emit()

    def set_overlay_enabled(self, enabled: bool) -> None:
        self.overlay_enabled = enabled
        self._rebuild_overlay()
        self.state_changed.emit()

    def set_bubble_enabled(self, enabled: bool) -> None:
        if self.bubble and not enabled:
            self.bubble.close()
        elif enabled and self.marker is None:
            self.message_posted.emit("The bubble needs a calibration profile. Calibrate (C) first.")
        elif enabled and self.marker and self.bubble is None:
            self.bubble = BubbleWindow(self.marker)
            self.bubble.closed.connect(self._on_bubble_closed)
            self.bubble.show()
        self.state_changed.emit()

    def _on_bubble_closed(self) -> None:
        self.bubble = None
        self.state_changed.emit()

    def _show_result(self, result: Result) -> None:
        if self.marker:
            self.marker.add_result(result)
        if self.overlay:
            self.overlay.schedule_repaint()
        if self.bubble:
            self.bubble.show_marker(self.marker)

    def _rebuild_marker(self) -> None:
        profile = self._controller.profile
        preferences = self._controller.preferences
        self.marker = None
        if profile:
            size_px = profile.screen.size_px
            self.marker = GazeMarker(size_px, preferences.dot_scale, preferences.dot_colour)
            self.marker.show_heat_map = self.heat_map_enabled
        self._rebuild_overlay()
        if self.bubble:
            self.bubble.show_marker(self.marker)

    def _rebuild_overlay(self) -> None:
        if self.overlay:
            self.overlay.close()
            self.overlay = None
        profile = self._controller.profile
        if not (self.overlay_enabled and profile and self.marker):
            return
        try:
            self.overlay = DesktopOverlay(self.marker, find_profile_screen(profile))
            self.overlay.show()
        except GazeCapsError as error:
            self.overlay_enabled = False
            self.message_posted.emit(str(error))
