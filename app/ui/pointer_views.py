"""The gaze pointer's windows: the dwell ring, the zoom lens and the bar. None uses transparency."""

import math
import sys
from functools import partial

from PyQt6.QtCore import QPoint, QRect, QSize, Qt, pyqtSignal
from PyQt6.QtGui import QColor, QPainter, QPaintEvent, QPixmap, QRegion
from PyQt6.QtWidgets import QToolButton, QVBoxLayout, QWidget

from gazecaps.app.controller.pointer import PointerCommand
from gazecaps.app.pointer.control import PointerMode
from gazecaps.app.ui.theme import (
    ACCENT_COLOUR,
    BACKGROUND_COLOUR,
    PANEL_COLOUR,
    TEXT_COLOUR,
    load_icon,
)

SWITCH_SIDE_LABEL = "Other side"

_ICON_NAMES = {
    PointerMode.LEFT.value: "cursor-default-click",
    PointerMode.RIGHT.value: "menu-open",
    PointerMode.DOUBLE.value: "gesture-double-tap",
    PointerMode.DRAG.value: "cursor-move",
    PointerMode.SCROLL.value: "mouse-move-vertical",
    PointerCommand.PAUSE.value: "pause",
    PointerCommand.CALIBRATE.value: "target",
    SWITCH_SIDE_LABEL: "swap-horizontal",
    PointerCommand.STOP.value: "close",
}
_BAR_STYLE_SHEET = f"""
PointerBar {{ background: {PANEL_COLOUR}; }}
QToolButton {{
    color: {TEXT_COLOUR}; border: 2px solid transparent; border-radius: 7px; font-size: 10px;
}}
QToolButton:checked {{ border-color: {ACCENT_COLOUR}; }}
"""
_BAR_MARGIN = 3
_BUTTON_WIDTH = 78
_MAX_BUTTON_HEIGHT = 56
_RING_DIAMETER = 48
_RING_THICKNESS = 6
_LENS_BORDER_WIDTH = 3
_QT_ANGLE_UNITS_PER_DEG = 16


class FloatingWindow(QWidget):
    """A frameless window that stays on top and never takes the keyboard focus."""

    def __init__(self, title: str, click_through: bool) -> None:
        # On macOS, a Tool window is below the Dock and open menus, and a ToolTip is above them.
        is_above_menus = click_through and sys.platform == "darwin"
        window_type = Qt.WindowType.ToolTip if is_above_menus else Qt.WindowType.Tool
        flags = (
            window_type
            | Qt.WindowType.FramelessWindowHint
            | Qt.WindowType.WindowStaysOnTopHint
            | Qt.WindowType.WindowDoesNotAcceptFocus
            | Qt.WindowType.X11BypassWindowManagerHint
            | Qt.WindowType.NoDropShadowWindowHint
        )
        super().__init__(None, flags)
        self.setWindowFlag(Qt.WindowType.WindowTransparentForInput, click_through)
        self.setAttribute(Qt.WidgetAttribute.WA_ShowWithoutActivating)
        self.setAttribute(Qt.WidgetAttribute.WA_MacAlwaysShowToolWindow)
        self.setAttribute(Qt.WidgetAttribute.WA_QuitOnClose, False)
        self.setWindowTitle(title)
        self.setAccessibleName(title)


class DwellRing(FloatingWindow):
    """A ring that fills clockwise as the dwell time elapses."""

    def __init__(self) -> None:
        super().__init__("Dwell time", click_through=True)
        self._progress = 0.0
        self.setFixedSize(_RING_DIAMETER, _RING_DIAMETER)
        inset = _RING_THICKNESS
        ellipse = QRegion.RegionType.Ellipse
        hole = QRegion(self.rect().adjusted(inset, inset, -inset, -inset), ellipse)
        self.setMask(QRegion(self.rect(), ellipse) - hole)

    def show_progress(self, centre: QPoint, progress: float) -> None:
        self._progress = min(progress, 1)
        self.move(centre - self.rect().center())
        self.show()
        self.update()

    def paintEvent(self, event: QPaintEvent | None) -> None:
        start_angle = 90 * _QT_ANGLE_UNITS_PER_DEG
        span_angle = -round(360 * _QT_ANGLE_UNITS_PER_DEG * self._progress)
        with QPainter(self) as painter:
            painter.fillRect(self.rect(), QColor(BACKGROUND_COLOUR))
            painter.setPen(Qt.PenStyle.NoPen)
            painter.setBrush(QColor(ACCENT_COLOUR))
            painter.drawPie(self.rect().adjusted(1, 1, -1, -1), start_angle, span_angle)


class ZoomLens(FloatingWindow):
    """Displays a magnified screenshot, which it discards when it is hidden."""

    def __init__(self) -> None:
        super().__init__("Zoom", click_through=True)
        self._screenshot = QPixmap()

    def show_screenshot(self, screenshot: QPixmap, geometry: QRect) -> None:
        self._screenshot = screenshot
        self.setGeometry(geometry)
        self.show()

    def hideEvent(self, event: object) -> None:
        self._screenshot = QPixmap()

    def paintEvent(self, event: QPaintEvent | None) -> None:
        with QPainter(self) as painter:
            painter.setRenderHint(QPainter.RenderHint.SmoothPixmapTransform)
            painter.drawPixmap(self.rect(), self._screenshot)
            painter.setPen(QColor(ACCENT_COLOUR))
            for inset in range(_LENS_BORDER_WIDTH):
                painter.drawRect(self.rect().adjusted(inset, inset, -1 - inset, -1 - inset))


class PointerBar(FloatingWindow):
    """A column of buttons at the screen's left or right edge.

    Attributes:
        buttons: The buttons, by label.
    """

    button_pressed = pyqtSignal(object)
    """Emitted with a `PointerMode` or a `PointerCommand`."""

    def __init__(self, available_geometry: QRect) -> None:
        super().__init__("Gaze pointer", click_through=False)
        self._available_geometry = available_geometry
        self._is_at_left_edge = True
        self._shows_paused = False
        self.buttons = {label: self._create_button(label) for label in _ICON_NAMES}

        layout = QVBoxLayout(self)
        layout.setContentsMargins(_BAR_MARGIN, _BAR_MARGIN, _BAR_MARGIN, _BAR_MARGIN)
        layout.setSpacing(0)
        for button in self.buttons.values():
            layout.addWidget(button)
        for member in (*PointerMode, *PointerCommand):
            self.buttons[member.value].clicked.connect(partial(self._emit_pressed, member))
        for member in (*PointerMode, PointerCommand.PAUSE):
            self.buttons[member.value].setCheckable(True)
        self.buttons[SWITCH_SIDE_LABEL].clicked.connect(self._switch_side)

        self.setAttribute(Qt.WidgetAttribute.WA_StyledBackground)
        self.setStyleSheet(_BAR_STYLE_SHEET)
        self.adjustSize()
        self._switch_side()

    def show_state(self, active_mode: PointerMode, paused: bool) -> None:
        for mode in PointerMode:
            self.buttons[mode.value].setChecked(mode is active_mode)
        pause_button = self.buttons[PointerCommand.PAUSE.value]
        pause_button.setChecked(paused)
        if paused != self._shows_paused:
            self._shows_paused = paused
            pause_button.setText("Resume" if paused else "Pause")
            pause_button.setIcon(load_icon("play" if paused else "pause"))

    def find_nearest_button(self, point: QPoint) -> tuple[QToolButton, float]:
        """Return the nearest button that gaze can select, and its distance from `point`.

        While the pointer is paused, gaze can select only Resume.
        """
        labels = [PointerCommand.PAUSE.value] if self._shows_paused else list(self.buttons)
        distances = {label: self._measure_distance(self.buttons[label], point) for label in labels}
        nearest_label = min(distances, key=distances.__getitem__)
        return self.buttons[nearest_label], distances[nearest_label]

    def _measure_distance(self, button: QToolButton, point: QPoint) -> float:
        rect = button.geometry().translated(self.pos())
        x_distance = max(rect.left() - point.x(), point.x() - rect.right(), 0)
        y_distance = max(rect.top() - point.y(), point.y() - rect.bottom(), 0)
        return math.hypot(x_distance, y_distance)

    def _create_button(self, label: str) -> QToolButton:
        fitting_height = (self._available_geometry.height() - 2 * _BAR_MARGIN) // len(_ICON_NAMES)
        button = QToolButton()
        button.setText(label)
        button.setAccessibleName(label)
        button.setIcon(load_icon(_ICON_NAMES[label]))
        button.setIconSize(QSize(24, 24))
        button.setFixedSize(_BUTTON_WIDTH, min(_MAX_BUTTON_HEIGHT, fitting_height))
        button.setToolButtonStyle(Qt.ToolButtonStyle.ToolButtonTextUnderIcon)
        return button

    def _emit_pressed(self, member: PointerMode | PointerCommand, _checked: bool) -> None:
        self.button_pressed.emit(member)

    def _switch_side(self) -> None:
        self._is_at_left_edge = not self._is_at_left_edge
        available = self._available_geometry
        left = available.left() if self._is_at_left_edge else available.right() + 1 - self.width()
        self.move(left, available.center().y() - self.height() // 2)
