"""The main window. It displays an `ApplicationController` and sends commands to it."""

import time
from collections.abc import Callable
from datetime import date
from functools import partial
from pathlib import Path

from PyQt6.QtCore import QByteArray, QEvent, Qt, QUrl
from PyQt6.QtGui import QCloseEvent, QDesktopServices, QDragEnterEvent, QDropEvent, QKeyEvent
from PyQt6.QtWidgets import (
    QAbstractButton,
    QComboBox,
    QHBoxLayout,
    QMainWindow,
    QStackedWidget,
    QVBoxLayout,
    QWidget,
)

from gazecaps.app.controller.application import ApplicationController
from gazecaps.app.outputs.overlay import OverlayLayer
from gazecaps.app.outputs.recording import OutputOptions
from gazecaps.app.results import Result
from gazecaps.app.session.player import PlaybackState, Player
from gazecaps.app.session.session import Session
from gazecaps.app.sources.names import parse_camera_index
from gazecaps.app.storage.directories import get_captures_directory
from gazecaps.app.ui.actions import MARKER_TEXTS, ActionRegistry, add_tool_button, create_tool_bar
from gazecaps.app.ui.desktop import QtDesktop
from gazecaps.app.ui.face_panel import FacePanel
from gazecaps.app.ui.gaze_displays import GazeDisplays
from gazecaps.app.ui.help_dialogs import open_transient_dialog, show_about, show_shortcuts
from gazecaps.app.ui.playback_toolbar import PlaybackToolbar, format_duration
from gazecaps.app.ui.settings import SettingsStore
from gazecaps.app.ui.settings_dialog import SettingsDialog
from gazecaps.app.ui.source_menu import SourceMenu, format_playlist_title
from gazecaps.app.ui.status_text import format_performance_text, format_status_message
from gazecaps.app.ui.theme import ACCENT_COLOUR, STYLE_SHEET, apply_dark_palette, load_icon
from gazecaps.app.ui.video_view import VideoView
from gazecaps.app.ui.welcome_page import WelcomePage
from gazecaps.app.ui.widgets import MessageBanner, Slot, create_plain_label

_CONTROLS_UPDATE_INTERVAL_S = 0.5
_DEFAULT_SIZE = (1100, 740)
_MAX_SCREEN_FRACTION = 0.9
_TOOL_BAR_GROUPS = (
    ("open",),
    ("snapshot", "record"),
    ("calibrate", "pointer"),
    ("panel", "settings"),
)
_CALIBRATION_PROMPT = "Calibrate to see where on the screen you look. It takes half a minute."
_CALIBRATION_PROMPT_KEY = "invite"
_TOP_UP_PROMPT = (
    "This profile has no samples from today. A 10 s top-up adds some, as small images of your eyes."
)


def create_main_window(
    session: Session, source_names: list[str] | None = None, outputs: OutputOptions | None = None
) -> "MainWindow":
    """Create a controller and its window, and play `source_names`, or the camera if None."""
    settings = SettingsStore()
    desktop = QtDesktop()
    controller = ApplicationController(session, desktop, settings, outputs)
    window = MainWindow(controller, settings)
    desktop.main_window = window
    window.video_view.show_notice(session.estimator.model.device_message or "")
    controller.start_playback(source_names)
    return window


class MainWindow(QMainWindow):
    """The main window. Its only state is the overlay layers, mirroring and side panel."""

    def __init__(self, controller: ApplicationController, settings: SettingsStore) -> None:
        super().__init__()
        apply_dark_palette()
        self.controller = controller
        self._settings = settings
        self._next_controls_update_s = 0.0
        self._should_prompt_calibration = settings.read_value(_CALIBRATION_PROMPT_KEY, True)
        self._offered_top_ups: set[tuple[str, date]] = set()
        """The profile name and date of each offer."""

        self.action_registry = ActionRegistry(self)
        self.video_view = VideoView()
        self.welcome_page = WelcomePage(self.action_registry)
        self.banner = MessageBanner()
        self.face_panel: FacePanel | None = None
        self.playback_toolbar = PlaybackToolbar(self.action_registry)
        self.source_menu = SourceMenu(self, controller, settings, self.action_registry)
        self.gaze_displays = GazeDisplays(self, controller)
        self.recording_label = create_plain_label("", "timer", wrap=False)
        self.metrics_label = create_plain_label(wrap=False)
        self._title_label = create_plain_label(wrap=False)
        self._page_stack = QStackedWidget()
        self._content_row = QHBoxLayout()

        self._configure_window()
        self._build_tool_bars()
        self._build_central_widget()
        self._build_status_bar()
        self._restore_view_options()
        self._connect_signals()
        self._connect_commands()
        self._connect_toggles()

    @property
    def player(self) -> Player:
        return self.controller.player

    # Construction

    def _configure_window(self) -> None:
        self.setStyleSheet(STYLE_SHEET)
        self.setWindowIcon(load_icon("eye-outline", ACCENT_COLOUR))
        self.setContextMenuPolicy(Qt.ContextMenuPolicy.NoContextMenu)
        self.setAcceptDrops(True)
        screen = self.screen()
        assert screen
        max_size = screen.availableSize() * _MAX_SCREEN_FRACTION
        width, height = _DEFAULT_SIZE
        self.resize(min(width, max_size.width()), min(height, max_size.height()))
        self.restoreGeometry(self._settings.read_value("geometry", QByteArray()))

    def _build_tool_bars(self) -> None:
        tool_bar = create_tool_bar("Tools", show_text=True)
        self.addToolBar(tool_bar)
        self.addToolBar(Qt.ToolBarArea.BottomToolBarArea, self.playback_toolbar.toolbar)
        self.source_menu.add_to_tool_bar(tool_bar)
        for group_index, action_names in enumerate(_TOOL_BAR_GROUPS):
            if group_index:
                tool_bar.addSeparator()
            for name in action_names:
                add_tool_button(tool_bar, self.action_registry[name]).setObjectName(name)

    def _build_central_widget(self) -> None:
        self._page_stack.addWidget(self.video_view)
        self._page_stack.addWidget(self.welcome_page)
        self._content_row.addWidget(self._page_stack, 1)
        central_widget = QWidget()
        layout = QVBoxLayout(central_widget)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.setSpacing(0)
        layout.addWidget(self.banner)
        layout.addLayout(self._content_row, 1)
        self.setCentralWidget(central_widget)
        self.video_view.setFocus()

    def _build_status_bar(self) -> None:
        status_bar = self.statusBar()
        assert status_bar
        self._title_label.setMinimumWidth(1)
        self.recording_label.hide()
        status_bar.addWidget(self.recording_label)
        status_bar.addWidget(self._title_label, 1)
        status_bar.addPermanentWidget(self.metrics_label)

    def _restore_view_options(self) -> None:
        self.video_view.layers = [
            layer
            for layer in OverlayLayer
            if self._settings.read_value(layer.name.lower(), layer is OverlayLayer.ARROWS)
        ]
        self.video_view.overlay_style = self.controller.preferences.overlay_style
        if self._settings.read_value("panel", False):
            self._set_panel_visible(True)

    def _connect_signals(self) -> None:
        controller = self.controller
        controller.message_posted.connect(self.video_view.show_notice)
        controller.source_started.connect(self._on_source_started)
        controller.playback_updated.connect(self._update_playback)
        controller.result_received.connect(self._on_result_received)
        controller.preferences_changed.connect(self._on_preferences_changed)
        controller.state_changed.connect(self._update_all)
        controller.capture_saved.connect(self._on_capture_saved)
        self.gaze_displays.message_posted.connect(self.video_view.show_notice)
        self.gaze_displays.state_changed.connect(self._update_all)

    def _connect_commands(self) -> None:
        controller = self.controller
        commands: dict[str, Slot] = {
            "snapshot": lambda: controller.save_snapshot(self.video_view.layers),
            "captures": _open_captures_directory,
            "settings": lambda: open_transient_dialog(SettingsDialog(self, controller)),
            "quit": self.close,
            "pause": controller.toggle_pause,
            "full_screen": lambda: self._set_full_screen(not self.isFullScreen()),
            "leave_full_screen": lambda: self._set_full_screen(False),
            "calibrate": controller.start_calibration,
            "improve": controller.improve_calibration,
            "drift": controller.start_drift_correction,
            "undo_drift": controller.undo_drift_correction,
            "help": lambda: show_shortcuts(self, self.action_registry),
            "about": lambda: show_about(self),
        }
        for text in MARKER_TEXTS:
            commands[f"marker_{text}"] = partial(controller.add_marker, text)
        for name, command in commands.items():
            self.action_registry[name].triggered.connect(lambda _, command=command: command())

    def _connect_toggles(self) -> None:
        setters: dict[str, Callable[[bool], None]] = {
            "record": self._set_recording,
            "mirror": self._set_preview_mirrored,
            "panel": self._set_panel_visible,
            "learn": self.controller.set_click_learning_enabled,
            "recognise": self.controller.set_recognition_enabled,
            "pointer": self.controller.set_pointer_enabled,
            "heat_map": self.gaze_displays.set_heat_map_enabled,
            "desktop": self.gaze_displays.set_overlay_enabled,
            "bubble": self.gaze_displays.set_bubble_enabled,
        }
        for layer in OverlayLayer:
            setters[layer.name.lower()] = partial(self._set_layer_visible, layer)
        for name, setter in setters.items():
            self.action_registry[name].triggered.connect(setter)
        # Connected last, so that it runs after each action's own slot.
        for action in self.action_registry.values():
            action.triggered.connect(self._update_all)

    # View options

    def _set_recording(self, enabled: bool) -> None:
        if enabled:
            self.controller.start_recording(self.video_view.layers)
        else:
            self.controller.stop_recording()

    def _set_layer_visible(self, layer: OverlayLayer, visible: bool) -> None:
        other_layers = [other for other in self.video_view.layers if other is not layer]
        self.video_view.layers = [*other_layers, layer] if visible else other_layers
        self._settings.setValue(layer.name.lower(), visible)

    def _set_preview_mirrored(self, mirrored: bool) -> None:
        self._settings.setValue(self._get_mirror_key(), mirrored)

    def _get_mirror_key(self) -> str:
        """Return the settings key for mirroring, which differs for live sources and files."""
        return "mirror_live" if self.player.status.live else "mirror_files"

    def _set_panel_visible(self, visible: bool) -> None:
        self._settings.setValue("panel", visible)
        if self.face_panel is None:  # Created on first use, because pyqtgraph is slow to import.
            self.face_panel = FacePanel()
            self._content_row.addWidget(self.face_panel)
        self.face_panel.setVisible(visible)
        if visible and self.video_view.result:
            self.face_panel.add_result(self.video_view.result)

    def _set_full_screen(self, enabled: bool) -> None:
        flag = Qt.WindowState.WindowFullScreen
        self.setWindowState(self.windowState() | flag if enabled else self.windowState() & ~flag)

    # Updates from the controller

    def _on_source_started(self) -> None:
        title = format_playlist_title(list(self.player.source_names))
        self.setWindowTitle(f"{title} - GazeCaps")
        self._title_label.setText(title)
        self.playback_toolbar.set_player(self.player)
        if self.banner.label.text() == _CALIBRATION_PROMPT:
            self.banner.hide()
        self._update_all()

    def _on_result_received(self, result: Result) -> None:
        if self.face_panel and self.face_panel.isVisible():
            self.face_panel.add_result(result)

    def _on_preferences_changed(self) -> None:
        self.video_view.overlay_style = self.controller.preferences.overlay_style
        self._update_all()

    def _on_capture_saved(self, path: Path) -> None:
        suffix = ", with its tables" if path.suffix == ".mp4" else ""
        choices: dict[str, Slot] = {
            "Open directory": _open_captures_directory,
            "Close": lambda: None,
        }
        self.banner.show_message(f"Saved {path.name}{suffix}.", choices)

    def _update_all(self) -> None:
        self._next_controls_update_s = 0.0
        self._update_playback()

    def _update_playback(self) -> None:
        """Display the newest frame. During playback, the controls are updated at a lower rate."""
        had_result = self.video_view.result is not None
        self.video_view.result = self.controller.current_result
        self.video_view.gaze_point = self.gaze_displays.marker
        self.video_view.message = format_status_message(self.player)
        self.video_view.update()
        self.playback_toolbar.update_controls(self.controller.recording is not None)

        is_playing = self.player.status.state is PlaybackState.PLAYING
        now_s = time.perf_counter()
        if had_result and is_playing and now_s < self._next_controls_update_s:
            return
        self._next_controls_update_s = now_s + _CONTROLS_UPDATE_INTERVAL_S if is_playing else 0.0
        self.video_view.mirrored = self._settings.read_value(
            self._get_mirror_key(), self.player.status.live
        )
        self._update_check_marks()
        self._update_action_availability()
        self._update_pause_action()
        self._update_status_bar()
        self._update_current_page()
        self._update_calibration_prompt()
        self._update_top_up_prompt()

    def _update_check_marks(self) -> None:
        controller = self.controller
        checked_states = {
            "record": controller.recording is not None,
            "learn": controller.click_learning_enabled,
            "recognise": controller.recognition_enabled,
            "pointer": controller.pointer_enabled,
            "mirror": self.video_view.mirrored,
            "panel": self.face_panel is not None and not self.face_panel.isHidden(),
            "heat_map": self.gaze_displays.heat_map_enabled,
            "desktop": self.gaze_displays.overlay_enabled,
            "bubble": self.gaze_displays.bubble is not None,
        }
        for layer in OverlayLayer:
            checked_states[layer.name.lower()] = layer in self.video_view.layers
        for name, checked in checked_states.items():
            self.action_registry[name].setChecked(checked)

    def _update_action_availability(self) -> None:
        profile = self.controller.profile
        is_recording = self.controller.recording is not None
        enabled_states = {
            "snapshot": self.video_view.result is not None,
            "record": is_recording or self.player.status.state is PlaybackState.PLAYING,
            "recognise": not is_recording,
            "undo_drift": profile is not None and profile.has_drift_correction,
            "heat_map": profile is not None,
            "desktop": profile is not None,
        }
        for name, enabled in enabled_states.items():
            self.action_registry[name].setEnabled(enabled)
        self.action_registry["record"].setIconText("Stop" if is_recording else "Record")

    def _update_pause_action(self) -> None:
        has_stopped = self.player.status.state in (PlaybackState.ENDED, PlaybackState.FAILED)
        text = "Play" if has_stopped or self.player.paused else "Pause"
        action = self.action_registry["pause"]
        if action.text() != text:
            action.setText(text)
            action.setIcon(load_icon(text.lower()))

    def _update_status_bar(self) -> None:
        recording = self.controller.recording
        self.recording_label.setVisible(recording is not None)
        if recording:
            self.recording_label.setText(f"● Recording {format_duration(recording.duration_s)}")
        metrics_text = format_performance_text(self.player.status, self.controller.device_name)
        self.metrics_label.setText(metrics_text)

    def _update_current_page(self) -> None:
        """Show the welcome page while a camera has failed without delivering any frame."""
        status = self.player.status
        is_camera = parse_camera_index(self.player.source_names[0]) is not None
        never_opened = status.state is PlaybackState.FAILED and status.result is None
        self.welcome_page.error_label.setText(status.error_message)
        page = self.welcome_page if is_camera and never_opened else self.video_view
        self._page_stack.setCurrentWidget(page)

    def _update_calibration_prompt(self) -> None:
        """Offer calibration once, when a live source shows a face and there is no profile."""
        controller = self.controller
        if not self._should_prompt_calibration or controller.profile or controller.calibration:
            return
        status = self.player.status
        if status.live and status.result and status.result.faces and not self.banner.isVisible():
            self._should_prompt_calibration = False
            choices: dict[str, Slot] = {
                "Calibrate": controller.start_calibration,
                "No, thanks": partial(self._settings.setValue, _CALIBRATION_PROMPT_KEY, False),
            }
            self.banner.show_message(_CALIBRATION_PROMPT, choices)

    def _update_top_up_prompt(self) -> None:
        """Offer a top-up once for each profile and date, but never during a recording."""
        controller = self.controller
        profile = controller.profile
        if profile is None or controller.recording or not controller.is_top_up_due:
            if self.banner.label.text() == _TOP_UP_PROMPT:
                self.banner.hide()
            return
        offer = (profile.name, date.today())
        result = controller.current_result
        if offer in self._offered_top_ups or self.banner.isVisible():
            return
        if result and result.primary:
            self._offered_top_ups.add(offer)
            choices: dict[str, Slot] = {
                "Top up": partial(controller.improve_calibration, top_up=True),
                "Not now": lambda: None,
            }
            self.banner.show_message(_TOP_UP_PROMPT, choices)

    # Qt events

    def event(self, event: QEvent | None) -> bool:
        """Let Space activate a focused button or combo box, instead of pausing playback."""
        if (
            isinstance(event, QKeyEvent)
            and event.type() == QEvent.Type.ShortcutOverride
            and event.key() == Qt.Key.Key_Space
            and isinstance(self.focusWidget(), QAbstractButton | QComboBox)
        ):
            event.accept()
            return True
        return super().event(event)

    def dragEnterEvent(self, event: QDragEnterEvent | None) -> None:
        if event and _get_dropped_paths(event):
            event.acceptProposedAction()

    def dropEvent(self, event: QDropEvent | None) -> None:
        if event:
            self.controller.open_sources(_get_dropped_paths(event))

    def closeEvent(self, event: QCloseEvent | None) -> None:
        self.controller.close()
        self.gaze_displays.set_bubble_enabled(False)
        if self.isVisible():
            self._settings.setValue("geometry", self.saveGeometry())
        self._settings.sync()
        super().closeEvent(event)


def _get_dropped_paths(event: QDropEvent) -> list[str]:
    mime_data = event.mimeData()
    urls = mime_data.urls() if mime_data else []
    return [url.toLocalFile() for url in urls if url.isLocalFile()]


def _open_captures_directory() -> None:
    directory = get_captures_directory()
    directory.mkdir(parents=True, exist_ok=True)
    QDesktopServices.openUrl(QUrl.fromLocalFile(str(directory)))
