"""Entry points that start Qt and run its event loop. Importing this module does not import Qt."""

import signal
import sys
from collections.abc import Callable
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING

from gazecaps.app.calibration.options import CalibrationOptions
from gazecaps.app.calibration.profile import Profile
from gazecaps.app.calibration.store import ProfileStore
from gazecaps.app.controller.application import ApplicationController
from gazecaps.app.controller.preferences import Configuration
from gazecaps.app.errors import GazeCapsError
from gazecaps.app.outputs.recording import OutputOptions
from gazecaps.app.pointer.control import PointerOptions
from gazecaps.app.session.session import Session
from gazecaps.app.ui.startup import start_qt

if TYPE_CHECKING:
    from PyQt6.QtWidgets import QApplication

    from gazecaps.app.controller.live_calibration import CalibrationPurpose, LiveCalibration
    from gazecaps.app.study.stimuli import Stimulus

_SIGNAL_POLL_INTERVAL_MS = 250


def show_window(
    session: Session, source_names: list[str] | None, outputs: OutputOptions, show_bubble: bool
) -> None:
    """Run the main window until it closes. If `source_names` is None, it opens the camera."""
    application = _create_application()
    from gazecaps.app.ui.window import create_main_window

    window = create_main_window(session, source_names, outputs)
    window.show()
    window.gaze_displays.set_bubble_enabled(show_bubble)
    _run_event_loop(application, window.video_view.show_notice)


def run_pointer(
    session: Session,
    source_name: str | None,
    dwell_s: float | None,
    zoom: bool | None,
    learn_from_clicks: bool,
) -> None:
    """Run the gaze pointer, with no main window, until it is stopped.

    Arguments that are None take their values from the stored preferences.
    """
    application = _create_application()
    from gazecaps.app.ui.desktop import QtDesktop
    from gazecaps.app.ui.mouse import import_mouse_backend
    from gazecaps.app.ui.settings import SettingsStore

    settings = SettingsStore()
    desktop = QtDesktop()
    preferences = settings.load_preferences()
    options = PointerOptions(
        dwell_s=preferences.dwell_s if dwell_s is None else dwell_s,
        zoom=preferences.zoom if zoom is None else zoom,
    )

    # Failures here end the command with an error; the controller would only post a message.
    import_mouse_backend(needs_screen_capture=True)
    profile = session.options.profile or ProfileStore().load_profile(preferences.profile)
    desktop.require_screen(profile)
    source_name = prepare_live_source(session, source_name, profile)

    print_message = session.on_warning
    controller = ApplicationController(session, desktop, settings, pointer_options=options)
    controller.message_posted.connect(print_message)
    controller.start_playback([source_name])
    if learn_from_clicks:
        controller.set_click_learning_enabled(True)
    controller.set_pointer_enabled(True)

    def exit_if_stopped() -> None:
        if not controller.pointer_enabled:
            application.exit()

    controller.state_changed.connect(exit_if_stopped)
    application.setQuitOnLastWindowClosed(False)  # A calibration opens and closes a window.
    try:
        if not controller.pointer_enabled:
            raise GazeCapsError(f"The pointer cannot start with the profile {profile.name!r}.")
        _run_event_loop(application, print_message)
    finally:
        controller.close()


def show_calibration_screen(
    session: Session,
    source_name: str | None,
    screen_number: int | None,
    options: CalibrationOptions,
    purpose: "CalibrationPurpose",
) -> "LiveCalibration":
    """Run a full-screen calibration, and return it once it has closed.

    If `session` has a profile, that profile is measured or extended, on its own screen.
    """
    application = _create_application()
    from gazecaps.app.controller.live_calibration import LiveCalibration
    from gazecaps.app.ui.calibration_screen import CalibrationScreen
    from gazecaps.app.ui.monitors import find_profile_screen, get_screen_by_number

    profile = session.options.profile
    screen = find_profile_screen(profile) if profile else get_screen_by_number(screen_number)
    source_name = prepare_live_source(session, source_name, profile)
    calibration = LiveCalibration(session, source_name, options, purpose)
    _window = CalibrationScreen(calibration, screen)
    _run_event_loop(application)
    return calibration


def show_study(
    session: Session,
    source_name: str | None,
    screen_number: int | None,
    options: CalibrationOptions,
    participant_directory: Path,
    stimuli: "list[Stimulus]",
    image_duration_s: float,
) -> str:
    """Record one participant. Return the reason if the recording ended early, or else ""."""
    application = _create_application()
    from gazecaps.app.ui.monitors import get_screen_by_number
    from gazecaps.app.ui.study_screen import StudyScreen

    screen = get_screen_by_number(screen_number)
    source_name = prepare_live_source(session, source_name, None)
    window = StudyScreen(
        session, source_name, screen, options, participant_directory, stimuli, image_duration_s
    )
    _run_event_loop(application)
    return window.error_message


def prepare_live_source(session: Session, source_name: str | None, profile: Profile | None) -> str:
    """Apply the stored preferences and `profile` to `session`, and check that the source opens.

    Returns:
        `source_name`, or the preferred camera's name if that is None.

    Raises:
        GazeCapsError: If the source cannot be opened, or does not match `profile`.
    """
    from gazecaps.app.ui.settings import SettingsStore

    configuration = Configuration(SettingsStore().load_preferences(), session.options)
    source_name = source_name or configuration.stored.find_camera()
    session.apply_options(configuration.build_session_options(live=True))
    session.set_profiles(profile, None)
    with session.open_source(source_name) as source:
        if profile:
            session.fork_session().process_frame(next(iter(source)))
    return source_name


def _create_application() -> "QApplication":
    application = start_qt()
    application.setStyle("Fusion")
    return application


def _run_event_loop(
    application: "QApplication", show_error: Callable[[str], None] | None = None
) -> None:
    """Run until the last window closes, or SIGINT or SIGTERM arrives.

    An unhandled exception is printed and passed to `show_error`, and the loop continues.
    """
    from PyQt6.QtCore import QTimer

    def handle_exception(
        error_type: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        sys.__excepthook__(error_type, error, traceback)
        if show_error:
            show_error(f"Internal error: {error!r}")

    def exit_application() -> None:
        application.closeAllWindows()
        application.exit()

    # Without a hook, PyQt aborts the process on an exception in a slot, losing any recording.
    sys.excepthook = handle_exception
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: QTimer.singleShot(0, exit_application))
    # Python runs signal handlers only between bytecodes, so some must execute regularly.
    poll_timer = QTimer()
    poll_timer.timeout.connect(lambda: None)
    poll_timer.start(_SIGNAL_POLL_INTERVAL_MS)
    application.exec()
