"""The camera menu, and the dialogs that open files, directories and streams."""

from pathlib import Path

from PyQt6.QtGui import QAction
from PyQt6.QtWidgets import QFileDialog, QInputDialog, QMenu, QToolBar, QToolButton, QWidget

from gazecaps.app.controller.application import ApplicationController
from gazecaps.app.sources.listing import MEDIA_SUFFIXES
from gazecaps.app.sources.names import DEMO_CLIP_PATH, parse_camera_index
from gazecaps.app.sources.url_redaction import is_url, redact_url
from gazecaps.app.sources.webcam import list_cameras
from gazecaps.app.ui.actions import ActionRegistry, add_tool_button
from gazecaps.app.ui.settings import SettingsStore
from gazecaps.app.ui.theme import load_icon

_MAX_TITLE_LENGTH = 60
_LAST_DIRECTORY_KEY = "folder"


class SourceMenu(QMenu):
    """Lists the cameras, and connects the File menu's source actions to the controller."""

    def __init__(
        self,
        window: QWidget,
        controller: ApplicationController,
        settings: SettingsStore,
        actions: ActionRegistry,
    ) -> None:
        super().__init__("Camera", window)
        self._window = window
        self._controller = controller
        self._settings = settings
        self._tool_action = QAction(load_icon("webcam"), "Camera", window)
        self._tool_action.setMenu(self)
        self.setIcon(self._tool_action.icon())

        actions.menus["File"].insertMenu(actions["open"], self)
        actions["open"].triggered.connect(self._prompt_for_files)
        actions["open_directory"].triggered.connect(self._prompt_for_directory)
        actions["stream"].triggered.connect(self._prompt_for_stream)
        actions["demo"].triggered.connect(lambda: controller.open_sources([str(DEMO_CLIP_PATH)]))
        self.aboutToShow.connect(self._rebuild_camera_actions)
        self._rebuild_camera_actions()

    def add_to_tool_bar(self, tool_bar: QToolBar) -> None:
        button = add_tool_button(tool_bar, self._tool_action)
        button.setPopupMode(QToolButton.ToolButtonPopupMode.InstantPopup)

    def _rebuild_camera_actions(self) -> None:
        self.clear()
        for index, name in list_cameras().items():
            action = QAction(name.replace("&", "&&"), self)  # A single & marks a mnemonic.
            action.triggered.connect(lambda _, index=index: self._controller.select_camera(index))
            self.addAction(action)
        if self.isEmpty():
            placeholder = QAction("No camera found", self)
            placeholder.setEnabled(False)
            self.addAction(placeholder)

    def _prompt_for_files(self) -> None:
        patterns = " ".join(f"*{suffix}" for suffix in sorted(MEDIA_SUFFIXES | {".ts"}))
        file_filter = f"Videos and images ({patterns});;All files (*)"
        last_directory = self._settings.read_value(_LAST_DIRECTORY_KEY, "")
        paths, _ = QFileDialog.getOpenFileNames(self._window, "Open", last_directory, file_filter)
        if paths:
            self._settings.setValue(_LAST_DIRECTORY_KEY, str(Path(paths[0]).parent))
            self._controller.open_sources(paths)

    def _prompt_for_directory(self) -> None:
        last_directory = self._settings.read_value(_LAST_DIRECTORY_KEY, "")
        directory = QFileDialog.getExistingDirectory(self._window, "Open directory", last_directory)
        if directory:
            self._settings.setValue(_LAST_DIRECTORY_KEY, directory)
            self._controller.open_sources([directory])

    def _prompt_for_stream(self) -> None:
        label = "Stream URL, such as rtsp://camera.local/stream or http://…"
        url, accepted = QInputDialog.getText(self._window, "Open stream", label)
        if accepted and url.strip():
            self._controller.open_sources([url.strip()])


def format_playlist_title(source_names: list[str]) -> str:
    """Return a title of at most `_MAX_TITLE_LENGTH` characters, without any URL credentials."""
    if len(source_names) > 1:
        return f"{len(source_names)} files"
    title = _format_source_title(source_names[0])
    if len(title) > _MAX_TITLE_LENGTH:
        return f"{title[: _MAX_TITLE_LENGTH - 1]}…"
    return title


def _format_source_title(source_name: str) -> str:
    camera_index = parse_camera_index(source_name)
    if camera_index is not None:
        return list_cameras().get(camera_index, "Camera")
    if is_url(source_name):
        return redact_url(source_name)
    path = Path(source_name)
    return "Demo clip" if path == DEMO_CLIP_PATH else path.name
