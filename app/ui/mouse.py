"""Access to the system mouse through pynput."""

import ctypes
import os
import sys
from contextlib import closing
from types import ModuleType

import numpy as np
from PyQt6.QtCore import QObject, QPoint, pyqtSignal
from PyQt6.QtGui import QGuiApplication, QScreen

from gazecaps.app.errors import GazeCapsError
from gazecaps.app.geometry import Floats

_SM_SWAPBUTTON = 23
_MACOS_SCROLL_UNITS_PER_NOTCH = 6
"""pynput's unit is 10 pixels on macOS. Elsewhere it is a notch: three lines, about 60 pixels."""
_MACOS_PERMISSION_ERROR = (
    "macOS has not granted the {0} permission. Allow your terminal in System Settings > "
    "Privacy & Security > {0}, then restart the terminal."
)


def import_mouse_backend(needs_screen_capture: bool = False) -> ModuleType:
    """Return `pynput.mouse`. Raises `GazeCapsError` if it is missing or not permitted."""
    if sys.platform == "linux":
        is_wayland_session = os.environ.get("XDG_SESSION_TYPE") == "wayland"
        if is_wayland_session or QGuiApplication.platformName() != "xcb":
            raise GazeCapsError(
                "Wayland does not let programs move the cursor or observe clicks. "
                "Log in to an X11 session."
            )
    if sys.platform == "darwin":
        import HIServices
        import Quartz

        if not HIServices.AXIsProcessTrusted():
            raise GazeCapsError(_MACOS_PERMISSION_ERROR.format("Accessibility"))
        if needs_screen_capture and not Quartz.CGRequestScreenCaptureAccess():
            raise GazeCapsError(_MACOS_PERMISSION_ERROR.format("Screen Recording"))
    try:
        from pynput import mouse
    except ImportError as error:
        raise GazeCapsError(
            'pynput is not installed. In the gazecaps directory, run: pip install ".[pointer]"'
        ) from error
    return mouse


class VirtualMouse:
    """Sends button and wheel events at the cursor's position.

    Buttons are logical: the primary one selects, even if the user has swapped the buttons.
    """

    def __init__(self, backend: ModuleType) -> None:
        self._buttons = backend.Button
        self._controller = backend.Controller()

    def click_button(self, secondary: bool = False, count: int = 1) -> None:
        """Click the primary button, or the secondary (context menu) button, `count` times."""
        self._controller.click(self._find_physical_button("right" if secondary else "left"), count)

    def press_primary_button(self) -> None:
        self._controller.press(self._find_physical_button("left"))

    def release_primary_button(self) -> None:
        self._controller.release(self._find_physical_button("left"))

    def send_drag_event(self) -> None:
        """Report motion with the button held. macOS does not count a cursor warp as a drag."""
        self._controller.move(0, 0)

    def scroll_wheel(self, notch_count: int) -> None:
        """Scroll by `notch_count` notches of a mouse wheel. Positive is down."""
        if sys.platform == "linux":  # On X11, wheel directions are buttons and can be swapped too.
            button = self._find_physical_button("scroll_down" if notch_count > 0 else "scroll_up")
            self._controller.click(button, abs(notch_count))
        else:
            units_per_notch = _MACOS_SCROLL_UNITS_PER_NOTCH if sys.platform == "darwin" else 1
            self._controller.scroll(0, -notch_count * units_per_notch)

    def _find_physical_button(self, logical_name: str) -> object:
        """Return the pynput button that the system currently maps to `logical_name`.

        X11 and Windows apply the user's button mapping to synthetic events. macOS does not.
        """
        if sys.platform == "linux":
            from Xlib.display import Display  # type: ignore[import-untyped]

            with closing(Display()) as display:
                logical_numbers = list(display.get_pointer_mapping())
            logical_number = self._buttons[logical_name].value
            if logical_number in logical_numbers:
                return self._buttons(logical_numbers.index(logical_number) + 1)
        elif sys.platform == "win32" and ctypes.windll.user32.GetSystemMetrics(_SM_SWAPBUTTON):
            return self._buttons["right" if logical_name == "left" else "left"]
        return self._buttons[logical_name]


class MouseButtonListener(QObject):
    """Reports presses of any mouse button, anywhere on the desktop, until `stop`."""

    pressed = pyqtSignal()

    def __init__(self, backend: ModuleType) -> None:
        super().__init__()
        self.is_button_down = False
        self._listener = backend.Listener(on_click=self._on_click)
        self._listener.start()

    def stop(self) -> None:
        self._listener.stop()

    def _on_click(self, _x: float, _y: float, _button: object, is_down: bool) -> None:
        self.is_button_down = is_down
        if is_down:
            self.pressed.emit()


class ScreenCoordinateMapper:
    """Converts between a screen's physical pixels and Qt's logical desktop coordinates.

    Attributes:
        scale: Physical pixels per logical pixel.
    """

    def __init__(self, screen: QScreen, size_px: tuple[int, int]) -> None:
        geometry = screen.geometry()
        self.screen = screen
        self.scale = size_px[0] / geometry.width()
        self._origin = np.array([geometry.x(), geometry.y()])

    def screen_to_desktop(self, point_px: Floats) -> QPoint:
        x, y = self._origin + point_px // self.scale
        return QPoint(int(x), int(y))

    def desktop_to_screen_px(self, point: QPoint) -> Floats:
        return (np.array([point.x(), point.y()]) - self._origin) * self.scale
