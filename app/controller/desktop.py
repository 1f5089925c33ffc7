"""The interface through which the controller uses the event loop, the screens and the mouse."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from gazecaps.app.calibration.profile import Profile
from gazecaps.app.controller.pointer import PointerDevice

if TYPE_CHECKING:
    from gazecaps.app.controller.live_calibration import LiveCalibration

type StopFunction = Callable[[], None]


class Desktop(Protocol):
    """Implemented with Qt in `ui/desktop.py`. All callbacks run on the main thread."""

    def run_on_main_thread(self, callback: Callable[[], None]) -> None:
        """Run `callback` on the main thread. This is the only thread-safe method."""

    def start_timer(self, interval_s: float, callback: Callable[[], None]) -> StopFunction:
        """Call `callback` every `interval_s` seconds, until the returned function is called."""

    def require_screen(self, profile: Profile) -> None:
        """Raise `ProfileError` if the screen of `profile` is not connected."""

    def start_click_listener(
        self, profile: Profile, on_click: Callable[[float, float], None]
    ) -> StopFunction:
        """Call `on_click(x_px, y_px)` for each mouse press on the screen of `profile`.

        Raises `GazeCapsError` if the system does not allow it.
        """

    def open_pointer_device(self, profile: Profile) -> PointerDevice:
        """Show the pointer's bar on the screen of `profile`.

        Raises `GazeCapsError` if the system does not allow control of the mouse.
        """

    def show_calibration(self, calibration: "LiveCalibration", profile: Profile | None) -> None:
        """Display `calibration` on the screen of `profile`, or on the current screen if None."""
