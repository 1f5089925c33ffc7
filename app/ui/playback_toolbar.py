"""The playback toolbar: timeline, speed, and frame and file navigation."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from PyQt6.QtCore import QRectF, QSignalBlocker, Qt, pyqtSignal
from PyQt6.QtGui import QColor, QImage, QMouseEvent, QPainter, QPaintEvent
from PyQt6.QtWidgets import QComboBox, QSlider

from gazecaps.app.results import Result
from gazecaps.app.session.player import Player
from gazecaps.app.sources.url_redaction import is_url, redact_url
from gazecaps.app.ui.actions import ActionRegistry, add_tool_button, create_tool_bar
from gazecaps.app.ui.theme import ACCENT_COLOUR, CONTROL_COLOUR, TEXT_COLOUR, WARNING_COLOUR
from gazecaps.app.ui.widgets import create_plain_label

_SPEEDS = (0.1, 0.25, 0.5, 1.0, 2.0, 4.0)
_SEEK_STEP_S = 5.0
_MAX_DURATION_S = 1e6  # Keeps the slider's range in milliseconds within a 32-bit integer.
_TIMELINE_BIN_COUNT = 720
_TIMELINE_MARGIN_PX = 7
_FILE_NAME_WIDTH_PX = 230


def format_duration(seconds: float) -> str:
    """Format `seconds` as M:SS, or H:MM:SS from one hour.

    >>> format_duration(75.9), format_duration(3675)
    ('1:15', '1:01:15')
    """
    total_minutes, whole_seconds = divmod(int(seconds), 60)
    hours, minutes = divmod(total_minutes, 60)
    if hours:
        return f"{hours}:{minutes:02}:{whole_seconds:02}"
    return f"{minutes}:{whole_seconds:02}"


class TimelineSlider(QSlider):
    """A slider in milliseconds that marks played fixations above its axis, and blinks below."""

    seek_requested = pyqtSignal(float)
    """Emitted with the time in seconds when the user moves the slider."""

    def __init__(self) -> None:
        super().__init__(Qt.Orientation.Horizontal)
        self.setAccessibleName("Time")
        self.setToolTip("Fixations are marked above the line, and blinks below it.")
        self.setFocusPolicy(Qt.FocusPolicy.TabFocus)
        self.setMinimumSize(120, 28)
        self.setSingleStep(1000)
        self.marks = np.zeros((2, _TIMELINE_BIN_COUNT), np.uint32)
        """The ARGB colour of each time bin: row 0 for fixations, row 1 for blinks."""
        self.valueChanged.connect(lambda time_ms: self.seek_requested.emit(time_ms / 1000))

    def reset_timeline(self, duration_s: float) -> None:
        """Clear the marks, and set the range for a video of `duration_s`."""
        self.marks[:] = 0
        with QSignalBlocker(self):
            self.setRange(0, max(round(1000 * min(duration_s, _MAX_DURATION_S)), 1))
        self.update()

    def add_result(self, result: Result) -> None:
        """Mark the primary face's event, and move the handle unless the user is dragging it."""
        if result.primary and (event := result.primary.event):
            row, colour = (0, ACCENT_COLOUR) if event.kind == "fixation" else (1, WARNING_COLOUR)
            first_bin = self._get_bin_index(event.start_s)
            last_bin = self._get_bin_index(event.end_s)
            self.marks[row, first_bin : last_bin + 1] = QColor(colour).rgba()
        time_s = result.frame.time_s
        has_moved = self._get_bin_index(time_s) != self._get_bin_index(self.value() / 1000)
        if has_moved and not self.isSliderDown():
            with QSignalBlocker(self):
                self.setValue(round(1000 * time_s))

    def mousePressEvent(self, event: QMouseEvent | None) -> None:
        self.setSliderDown(True)
        self.mouseMoveEvent(event)

    def mouseMoveEvent(self, event: QMouseEvent | None) -> None:
        if event:
            fraction = (event.position().x() - _TIMELINE_MARGIN_PX) / self._get_track_width()
            self.setValue(round(fraction * self.maximum()))

    def mouseReleaseEvent(self, event: QMouseEvent | None) -> None:
        self.setSliderDown(False)

    def paintEvent(self, event: QPaintEvent | None) -> None:
        left = _TIMELINE_MARGIN_PX
        width = self._get_track_width()
        centre_y = self.height() / 2
        handle_x = left + width * self.value() / max(self.maximum(), 1)
        handle_width = 7 if self.hasFocus() else 3
        handle = QRectF(handle_x - handle_width / 2, centre_y - 12, handle_width, 24)
        with QPainter(self) as painter:
            painter.fillRect(QRectF(left, centre_y - 8, width, 16), QColor(CONTROL_COLOUR))
            for top, colours in zip((centre_y - 7, centre_y + 1), self.marks, strict=True):
                image = QImage(colours.data, len(colours), 1, QImage.Format.Format_ARGB32)  # type: ignore[call-overload]
                painter.drawImage(QRectF(left, top, width, 6), image)
            painter.fillRect(handle, QColor(TEXT_COLOUR))

    def _get_track_width(self) -> int:
        return self.width() - 2 * _TIMELINE_MARGIN_PX

    def _get_bin_index(self, time_s: float) -> int:
        index = int(_TIMELINE_BIN_COUNT * 1000 * time_s / max(self.maximum(), 1))
        return min(index, _TIMELINE_BIN_COUNT - 1)


class PlaybackToolbar:
    """Connects the playback actions to a `Player`, and shows the controls its source supports."""

    def __init__(self, actions: ActionRegistry) -> None:
        self._actions = actions
        self._player: Player
        self._displayed_source: tuple[Player, int, float | None] | None = None
        """The player, playlist index and duration that the controls were configured for."""
        self._was_recording = False

        self.timeline = TimelineSlider()
        self.time_label = create_plain_label(wrap=False)
        self.file_label = create_plain_label(wrap=False)
        self.speed_selector = _create_speed_selector()

        self.toolbar = create_tool_bar("Playback", show_text=False)
        for name in ("previous", "frame_back", "pause", "frame_ahead", "next"):
            add_tool_button(self.toolbar, actions[name])
        # A widget in a toolbar is shown and hidden through the action that `addWidget` returns.
        self._file_label_action = self.toolbar.addWidget(self.file_label)
        self._video_control_actions = [
            self.toolbar.addWidget(widget)
            for widget in (self.timeline, self.time_label, self.speed_selector)
        ]
        self._connect_signals()

    def set_player(self, player: Player) -> None:
        """Control `player` from now on, and apply the selected speed to it."""
        self._player = player
        self._apply_speed()

    def update_controls(self, recording: bool) -> None:
        """Show the player's position. While `recording`, seeking is disabled."""
        status = self._player.status
        source = (self._player, status.playlist_index, status.duration_s)
        if source != self._displayed_source:
            self.timeline.reset_timeline(status.duration_s or 0)
        if source != self._displayed_source or recording != self._was_recording:
            self._configure_controls(bool(status.duration_s), recording)
            self._update_file_label()
        self._displayed_source = source
        self._was_recording = recording
        if status.duration_s and status.result:
            self.timeline.add_result(status.result)
            elapsed = format_duration(status.result.frame.time_s)
            self.time_label.setText(f"{elapsed} / {format_duration(status.duration_s)}")

    def _connect_signals(self) -> None:
        self.timeline.seek_requested.connect(lambda time_s: self._player.seek_to_time(time_s))
        self.speed_selector.currentIndexChanged.connect(self._apply_speed)
        handlers: dict[str, Callable[[], object]] = {
            "frame_back": lambda: self._player.step_frame(False),
            "frame_ahead": lambda: self._player.step_frame(True),
            "back": lambda: self._seek_by_offset(-_SEEK_STEP_S),
            "ahead": lambda: self._seek_by_offset(_SEEK_STEP_S),
            "slower": lambda: self._step_speed(-1),
            "faster": lambda: self._step_speed(1),
            "previous": lambda: self._player.skip_files(-1),
            "next": lambda: self._player.skip_files(1),
        }
        for name, handler in handlers.items():
            self._actions[name].triggered.connect(handler)

    def _configure_controls(self, is_video: bool, recording: bool) -> None:
        is_playlist = len(self._player.source_names) > 1
        self.toolbar.setVisible(is_video or is_playlist)
        for action in filter(None, self._video_control_actions):
            action.setVisible(is_video)
        assert self._file_label_action
        self._file_label_action.setVisible(is_playlist)
        self.timeline.setEnabled(not recording)
        for name in ("back", "ahead", "frame_back"):
            self._actions[name].setEnabled(is_video and not recording)
        for name in ("frame_ahead", "slower", "faster"):
            self._actions[name].setEnabled(is_video)
        for name in ("previous", "next"):
            self._actions[name].setEnabled(is_playlist)

    def _update_file_label(self) -> None:
        source_names = self._player.source_names
        index = self._player.status.playlist_index
        source_name = source_names[index]
        display_name = redact_url(source_name) if is_url(source_name) else Path(source_name).name
        elided_name = self.file_label.fontMetrics().elidedText(
            display_name, Qt.TextElideMode.ElideMiddle, _FILE_NAME_WIDTH_PX
        )
        self.file_label.setText(f"{index + 1} of {len(source_names)}: {elided_name}")

    def _seek_by_offset(self, offset_s: float) -> None:
        if result := self._player.status.result:
            self._player.seek_to_time(result.frame.time_s + offset_s)

    def _step_speed(self, index_offset: int) -> None:
        index = self.speed_selector.currentIndex() + index_offset
        self.speed_selector.setCurrentIndex(min(max(index, 0), len(_SPEEDS) - 1))

    def _apply_speed(self) -> None:
        self._player.speed = _SPEEDS[self.speed_selector.currentIndex()]


def _create_speed_selector() -> QComboBox:
    selector = QComboBox()
    selector.setAccessibleName("Speed")
    selector.setFocusPolicy(Qt.FocusPolicy.TabFocus)
    selector.addItems(f"{speed:g}\N{MULTIPLICATION SIGN}" for speed in _SPEEDS)
    selector.setCurrentIndex(_SPEEDS.index(1))
    return selector
