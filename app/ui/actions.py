"""The main window's actions, with their menus, shortcuts and icons."""

from dataclasses import dataclass

from PyQt6.QtCore import QSize, Qt
from PyQt6.QtGui import QAction
from PyQt6.QtWidgets import QMainWindow, QMenu, QToolBar, QToolButton

from gazecaps.app.outputs.overlay import OverlayLayer
from gazecaps.app.ui.theme import load_icon

MARKER_TEXTS = "123456789"


@dataclass(frozen=True, slots=True)
class _ActionSpec:
    name: str
    text: str
    shortcuts: str = ""
    """Key sequences, separated by spaces."""
    icon_name: str = ""
    checkable: bool = False


_LAYER_SPECS = [
    _ActionSpec(layer.name.lower(), layer.value, shortcut, checkable=True)
    for layer, shortcut in zip(OverlayLayer, "AHLN", strict=True)
]
_SEPARATOR = None
_MENU_SPECS: dict[str, list[_ActionSpec | None]] = {
    "File": [
        _ActionSpec("open", "Open files…", "O Ctrl+O", "file-video-outline"),
        _ActionSpec("open_directory", "Open directory…", "Ctrl+Shift+O", "folder-outline"),
        _ActionSpec("stream", "Open stream…", "Ctrl+U", "web"),
        _ActionSpec("demo", "Demo clip", "Ctrl+D", "movie-open-outline"),
        _SEPARATOR,
        _ActionSpec("snapshot", "Snapshot", "S", "camera-outline"),
        _ActionSpec("record", "Record", "R", "record-circle-outline", checkable=True),
        _ActionSpec("captures", "Show recordings", "Ctrl+R", "folder-play-outline"),
        _SEPARATOR,
        _ActionSpec("settings", "Settings…", "Ctrl+,", "cog-outline"),
        _ActionSpec("quit", "Quit", "Q Ctrl+Q", "exit-to-app"),
    ],
    "Playback": [
        _ActionSpec("pause", "Pause", "Space", "pause"),
        _ActionSpec("back", "Back 5 seconds", "Left", "rewind-5"),
        _ActionSpec("ahead", "Forward 5 seconds", "Right", "fast-forward-5"),
        _ActionSpec("frame_back", "Previous frame", ",", "step-backward"),
        _ActionSpec("frame_ahead", "Next frame", ".", "step-forward"),
        _ActionSpec("slower", "Slower", "[", "speedometer-slow"),
        _ActionSpec("faster", "Faster", "]", "speedometer"),
        _SEPARATOR,
        _ActionSpec("previous", "Previous file", "PgUp", "skip-previous"),
        _ActionSpec("next", "Next file", "PgDown", "skip-next"),
    ],
    "View": [
        *_LAYER_SPECS,
        _ActionSpec("mirror", "Mirror preview", "M", checkable=True),
        _SEPARATOR,
        _ActionSpec("panel", "Side panel", "E", "dock-right", checkable=True),
        _ActionSpec("full_screen", "Full screen", "F", "fullscreen"),
    ],
    "Gaze": [
        _ActionSpec("calibrate", "Calibrate", "C", "target"),
        _ActionSpec("improve", "Improve calibration", "I", "target-account"),
        _ActionSpec("drift", "Correct drift", "D", "crosshairs-gps"),
        _ActionSpec("undo_drift", "Undo drift correction", "Ctrl+Z", "undo"),
        _ActionSpec("learn", "Learn from clicks", "K", checkable=True),
        _ActionSpec("recognise", "Recognise people", "P", checkable=True),
        _SEPARATOR,
        _ActionSpec("heat_map", "Heat map", "T", checkable=True),
        _ActionSpec("desktop", "Gaze over the desktop", "V", checkable=True),
        _ActionSpec("bubble", "Bubble window for OBS", "B", checkable=True),
        _ActionSpec("pointer", "Gaze pointer", "G", "cursor-default-click-outline", checkable=True),
    ],
    "Help": [
        _ActionSpec("help", "Shortcuts", "F1", "keyboard-outline"),
        _ActionSpec("about", "About GazeCaps", "", "information-outline"),
    ],
}
_TOOL_BUTTON_TEXTS = {
    "open": "Open",
    "panel": "Panel",
    "settings": "Settings",
    "pointer": "Pointer",
}
_AUTO_REPEAT_ACTIONS = ("back", "ahead", "frame_back", "frame_ahead", "previous", "next")


class ActionRegistry(dict[str, QAction]):
    """The window's actions by name. The constructor fills the window's menu bar.

    Actions are stateless: the window sets their check marks from the controller and the views.
    """

    def __init__(self, window: QMainWindow) -> None:
        super().__init__()
        self._window = window
        self.menus = {title: self._add_menu(title, specs) for title, specs in _MENU_SPECS.items()}

        marker_menu = QMenu("Marker", window)
        for text in MARKER_TEXTS:
            spec = _ActionSpec(f"marker_{text}", f"Marker {text}", text)
            marker_menu.addAction(self._add_action(spec))
        self.menus["Playback"].addMenu(marker_menu)
        self._add_action(_ActionSpec("leave_full_screen", "Leave full screen", "Esc"))

    def _add_menu(self, title: str, specs: list[_ActionSpec | None]) -> QMenu:
        menu = QMenu(f"&{title}", self._window)
        for spec in specs:
            if spec is None:
                menu.addSeparator()
            else:
                menu.addAction(self._add_action(spec))
        menu_bar = self._window.menuBar()
        assert menu_bar
        menu_bar.addMenu(menu)
        return menu

    def _add_action(self, spec: _ActionSpec) -> QAction:
        shortcuts = spec.shortcuts.split()
        action = QAction(spec.text, self._window)
        action.setCheckable(spec.checkable)
        action.setShortcuts(shortcuts)
        action.setAutoRepeat(spec.name in _AUTO_REPEAT_ACTIONS)
        action.setIconText(_TOOL_BUTTON_TEXTS.get(spec.name, spec.text))
        action.setToolTip(f"{spec.text} ({shortcuts[0]})" if shortcuts else spec.text)
        action.setIconVisibleInMenu(not spec.checkable)  # An icon would hide the check mark.
        if spec.icon_name:
            action.setIcon(load_icon(spec.icon_name))
        self._window.addAction(action)
        self[spec.name] = action
        return action


def create_tool_bar(name: str, show_text: bool) -> QToolBar:
    """Return a fixed tool bar, with text under the icons if `show_text` is true."""
    styles = Qt.ToolButtonStyle
    tool_bar = QToolBar(name)
    tool_bar.setMovable(False)
    tool_bar.setAccessibleName(name)
    tool_bar.setIconSize(QSize(22, 22))
    tool_bar.setToolButtonStyle(
        styles.ToolButtonTextUnderIcon if show_text else styles.ToolButtonIconOnly
    )
    return tool_bar


def add_tool_button(tool_bar: QToolBar, action: QAction) -> QToolButton:
    """Add a button for `action` that accepts Tab focus, which Qt's default buttons do not."""
    tool_bar.addAction(action)
    button = tool_bar.widgetForAction(action)
    assert isinstance(button, QToolButton)
    button.setFocusPolicy(Qt.FocusPolicy.TabFocus)
    button.setAccessibleName(action.text())
    action.changed.connect(lambda: button.setAccessibleName(action.text()))
    return button
