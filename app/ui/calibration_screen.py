"""The full-screen view of a `LiveCalibration`."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from PyQt6.QtCore import QRectF, Qt, QTimer
from PyQt6.QtGui import QCloseEvent, QKeyEvent, QPainter, QPaintEvent, QScreen
from PyQt6.QtWidgets import QCheckBox, QHBoxLayout, QPushButton, QVBoxLayout, QWidget

from gazecaps.app.calibration.profile import Display
from gazecaps.app.calibration.routine import WindowPosition
from gazecaps.app.controller.live_calibration import (
    CalibrationCommand,
    CalibrationPhase,
    LiveCalibration,
)
from gazecaps.app.ui import calibration_painting
from gazecaps.app.ui.monitors import describe_screen, position_to_screen_px

_FRAME_INTERVAL_MS = 16
_CONTROLS_HINT = "During the targets, click to return to this page. Esc cancels."
_OPTION_LABELS = {"thorough": "Thorough (90 s)", "slow": "Slower", "still_head": "No head movement"}
"""By field name of `CalibrationOptions`."""
_KEY_COMMANDS: dict[int, CalibrationCommand] = {
    Qt.Key.Key_Space: CalibrationCommand.START,
    Qt.Key.Key_Return: CalibrationCommand.KEEP,
    Qt.Key.Key_Enter: CalibrationCommand.KEEP,
    Qt.Key.Key_I: CalibrationCommand.IMPROVE,
    Qt.Key.Key_R: CalibrationCommand.AGAIN,
}
# Vertical positions of the message, as fractions of the window's height.
_MESSAGE_TOP_WITH_MAP = 0.03
_MESSAGE_TOP_ALONE = 0.4


class CalibrationScreen(QWidget):
    """Draws a calibration's targets and results. The window and calibration close together."""

    def __init__(self, calibration: LiveCalibration, screen: QScreen) -> None:
        super().__init__()
        self.calibration = calibration
        self.buttons = {command: self._create_button(command) for command in CalibrationCommand}
        self.option_boxes = {name: self._create_option_box(name) for name in _OPTION_LABELS}
        self._displayed_commands: tuple[CalibrationCommand, ...] | None = None

        layout = QVBoxLayout(self)
        layout.setSizeConstraint(QVBoxLayout.SizeConstraint.SetNoConstraint)
        layout.addStretch()
        layout.addLayout(_create_centred_row(self.option_boxes.values()))
        layout.addLayout(_create_centred_row(self.buttons.values()))
        self.setStyleSheet(calibration_painting.BUTTON_STYLE)
        self._update_controls()

        self.setWindowTitle(f"GazeCaps {calibration.purpose}")
        self.setWindowModality(Qt.WindowModality.ApplicationModal)
        self.setScreen(screen)
        self.setGeometry(screen.geometry())
        self.showFullScreen()
        self.activateWindow()

        self._frame_timer = QTimer(self)
        self._frame_timer.timeout.connect(self._advance_frame)
        self._frame_timer.start(_FRAME_INTERVAL_MS)
        calibration.closed.connect(self.close)

    def describe_display(self) -> Display:
        """Return the display of the calibration's profile, or else of this window's screen."""
        if self.calibration.profile:
            return self.calibration.profile.display
        screen = self.screen()
        assert screen
        return describe_screen(screen, self.calibration.options.screen_mm, self.devicePixelRatio())

    def position_to_screen_px(self, position: WindowPosition) -> tuple[float, float]:
        return position_to_screen_px(self, position, self.describe_display().size_px)

    def _create_button(self, command: CalibrationCommand) -> QPushButton:
        button = QPushButton(command.value)
        button.clicked.connect(lambda: self._execute_command(command))
        return button

    def _create_option_box(self, name: str) -> QCheckBox:
        box = QCheckBox(_OPTION_LABELS[name])
        box.setChecked(getattr(self.calibration.options, name))
        box.toggled.connect(partial(self._set_option, name))
        return box

    def _set_option(self, name: str, enabled: bool) -> None:
        self.calibration.options = replace(self.calibration.options, **{name: enabled})  # type: ignore[arg-type]

    def _execute_command(self, command: CalibrationCommand) -> None:
        self.calibration.execute_command(command)
        self._update_controls()

    def _advance_frame(self) -> None:
        controls = (*self.buttons.values(), *self.option_boxes.values())
        is_hovering = any(control.underMouse() for control in controls)
        self.calibration.update_state(self, hold_countdown=is_hovering)
        self._update_controls()
        if self.calibration.phase is CalibrationPhase.FITTING:
            self.repaint()  # The next frame blocks the event loop during the fit.
        else:
            self.update()

    def _update_controls(self) -> None:
        commands = self.calibration.commands
        if commands == self._displayed_commands:
            return
        self._displayed_commands = commands
        for command, button in self.buttons.items():
            button.setVisible(command in commands)
        has_options = self.calibration.purpose == "calibration"
        for box in self.option_boxes.values():
            box.setVisible(has_options and CalibrationCommand.START in commands)
        self.setCursor(Qt.CursorShape.ArrowCursor if commands else Qt.CursorShape.BlankCursor)
        self.setFocus()

    def keyPressEvent(self, event: QKeyEvent | None) -> None:
        key = event.key() if event else 0
        if key == Qt.Key.Key_Escape:
            self.close()
        elif key in _KEY_COMMANDS:
            self._execute_command(_KEY_COMMANDS[key])

    def mousePressEvent(self, event: object) -> None:
        if self.calibration.phase is CalibrationPhase.COLLECTING:
            self.calibration.return_to_positioning()
            self._update_controls()

    def paintEvent(self, event: QPaintEvent | None) -> None:
        calibration = self.calibration
        rect = QRectF(self.rect())
        with QPainter(self) as painter:
            painter.fillRect(rect, calibration_painting.BACKGROUND_COLOUR)
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            if calibration.phase is CalibrationPhase.POSITIONING:
                calibration_painting.paint_positioning_guide(
                    painter,
                    rect,
                    calibration.message,
                    calibration.progress,
                    calibration.latest_result,
                    _CONTROLS_HINT,
                )
            elif calibration.current_step:
                step, step_progress = calibration.current_step
                calibration_painting.paint_routine_step(
                    painter, rect, step, step_progress, calibration.progress
                )
            elif calibration.message:
                self._paint_outcome(painter, rect)

    def _paint_outcome(self, painter: QPainter, rect: QRectF) -> None:
        measurement = self.calibration.measurement
        if measurement:
            size_px = self.describe_display().size_px
            calibration_painting.paint_error_map(painter, rect, measurement, size_px)
        message_top = _MESSAGE_TOP_WITH_MAP if measurement else _MESSAGE_TOP_ALONE
        calibration_painting.paint_text(painter, rect, message_top, self.calibration.message)

    def closeEvent(self, event: QCloseEvent | None) -> None:
        self._frame_timer.stop()
        self.calibration.close()
        super().closeEvent(event)


def _create_centred_row(widgets: Iterable[QWidget]) -> QHBoxLayout:
    row = QHBoxLayout()
    row.addStretch()
    for widget in widgets:
        row.addWidget(widget)
    row.addStretch()
    return row
