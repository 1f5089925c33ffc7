"""Starts Qt, or reports why it cannot start. Importing this module does not import Qt."""

import ctypes
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from gazecaps.app.errors import GazeCapsError

if TYPE_CHECKING:
    from PyQt6.QtWidgets import QApplication

_DEBIAN_PACKAGES = (
    "libegl1 libgl1 libglib2.0-0 libfontconfig1 libdbus-1-3 libxkbcommon-x11-0 libx11-xcb1 "
    "libxcb-{cursor0,icccm4,image0,keysyms1,randr0,render-util0,shape0,shm0,sync1,util1,xfixes0,xkb1}"
)


def has_display() -> bool:
    """Return False on Linux if no environment variable names a display or a Qt platform."""
    return sys.platform != "linux" or any(
        os.environ.get(name) for name in ("DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM")
    )


def start_qt() -> "QApplication":
    """Create the QApplication. Raise GazeCapsError if PyQt6 or a system library is missing."""
    _import_qt_widgets()
    from PyQt6.QtCore import qInstallMessageHandler
    from PyQt6.QtWidgets import QApplication

    qInstallMessageHandler(_handle_fatal_message)
    application = QApplication(["gazecaps"])
    qInstallMessageHandler(None)
    return application


def _import_qt_widgets() -> None:
    try:
        import PyQt6.QtWidgets  # noqa: F401
    except ImportError as error:
        raise GazeCapsError(_format_load_error(error)) from error


def _check_x11_plugin() -> str:
    """Return the load error of Qt's X11 plugin, or "" if it loads or this is not Linux."""
    if sys.platform == "linux":
        plugin_path = Path(sys.modules["PyQt6"].__path__[0], "Qt6/plugins/platforms/libqxcb.so")
        try:
            ctypes.CDLL(str(plugin_path))
        except OSError as error:
            return _format_load_error(error)
    return ""


def _handle_fatal_message(kind: object, _context: object, message: str | None) -> None:
    """Print a one-line error and exit on a fatal Qt message.

    When it cannot open the display, Qt aborts with a long message that obscures the cause.
    """
    if getattr(kind, "name", "") == "QtFatalMsg":
        display = os.environ.get("DISPLAY", "")
        display_error = f"The display {display} cannot be opened. `track` runs without a display."
        print(f"Error: {_check_x11_plugin() or display_error}", file=sys.stderr, flush=True)
        os._exit(1)


def _format_load_error(error: Exception) -> str:
    remedy = "Run: pip install --force-reinstall PyQt6 PyQt6-Qt6"
    if sys.platform == "linux" and not isinstance(error, ModuleNotFoundError):
        remedy = f"On Debian or Ubuntu run: sudo apt install {_DEBIAN_PACKAGES}"
    return f"Qt cannot start ({error}). {remedy}"


if __name__ == "__main__":  # `doctor` runs this in a subprocess, because Qt may abort.
    try:
        if has_display():
            print(start_qt().platformName())
        else:
            _import_qt_widgets()
            sys.exit(_check_x11_plugin() or 0)
    except GazeCapsError as startup_error:
        sys.exit(str(startup_error))
