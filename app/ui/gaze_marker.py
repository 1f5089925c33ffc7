"""The gaze point on the screen, as a dot and a heat map, and the windows that draw it."""

import ctypes

import numpy as np
from PyQt6.QtCore import QPointF, QRectF, Qt, pyqtSignal
from PyQt6.QtGui import QColor, QGuiApplication, QImage, QPainter, QPaintEvent, QPen, QScreen
from PyQt6.QtWidgets import QWidget

from gazecaps.app.analysis.heat_map import HeatMap
from gazecaps.app.errors import GazeCapsError
from gazecaps.app.results import Result
from gazecaps.app.ui.monitors import get_screen_rect
from gazecaps.app.ui.pointer_views import FloatingWindow

_HEAT_TIME_CONSTANT_S = 3.0
_HEAT_SATURATION_S = 1.0
_MAX_SAMPLE_WEIGHT_S = 0.2
_DOT_ALPHA = 150
_DOT_OUTLINE_COLOUR = QColor(255, 255, 255, 230)
_DOT_OUTLINE_WIDTH = 2
_OVERLAY_DOT_RADIUS = 16
_CHROMA_KEY_COLOUR = QColor("#00ff00")
_BUBBLE_WINDOW_WIDTH = 960
_BUBBLE_RADIUS_PER_WIDTH = 0.035
_BUBBLE_OUTLINE_WIDTH = 9
_BUBBLE_LINE_WIDTH = 5


class GazeMarker:
    """The primary user's latest gaze point, and a decaying heat map of earlier points.

    Attributes:
        size_px: The screen's size.
        scale: Multiplies the dot's radius.
        position: The gaze point in fractions of the screen's width and height, or None.
    """

    def __init__(self, size_px: tuple[int, int], scale: float, colour: str) -> None:
        self.size_px = size_px
        self.scale = scale
        self.colour = QColor(colour)
        self.show_heat_map = False
        self.position: QPointF | None = None
        self._heat_map = HeatMap(size_px)
        self._time_s = 0.0

    def add_result(self, result: Result) -> None:
        point_px = result.primary.screen_px if result.primary else None
        elapsed_s = abs(result.frame.time_s - self._time_s)
        self._time_s = result.frame.time_s
        self.position = None if point_px is None else QPointF(*(point_px / self.size_px))
        if self.show_heat_map:
            self._heat_map.apply_decay(elapsed_s, _HEAT_TIME_CONSTANT_S)
            if point_px is not None:
                weight_s = min(elapsed_s, _MAX_SAMPLE_WEIGHT_S)
                self._heat_map.add_points(point_px[None], np.array([weight_s]))

    def locate_dot(self, rect: QRectF) -> QPointF | None:
        """Return the dot's centre if `rect` represents the screen, or None without a gaze."""
        if self.position is None:
            return None
        offset = QPointF(self.position.x() * rect.width(), self.position.y() * rect.height())
        return rect.topLeft() + offset

    def compute_dot_rect(self, rect: QRectF, radius: float) -> QRectF:
        """Return the bounding box of a dot of `radius` times `scale`; empty without a gaze."""
        centre = self.locate_dot(rect)
        if centre is None:
            return QRectF()
        half_size = QPointF(radius, radius) * self.scale
        return QRectF(centre - half_size, centre + half_size)

    def paint_marker(self, painter: QPainter, rect: QRectF, radius: float) -> None:
        """Paint the heat map and a dot of `radius` into `rect`, which represents the screen."""
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        painter.setRenderHint(QPainter.RenderHint.SmoothPixmapTransform)
        if self.show_heat_map:
            bgra = self._heat_map.render_bgra(_HEAT_SATURATION_S)
            height, width, _ = bgra.shape
            painter.drawImage(rect, QImage(bgra.data, width, height, QImage.Format.Format_ARGB32))  # type: ignore[call-overload]
        if self.position is not None:
            fill_colour = QColor(self.colour)
            fill_colour.setAlpha(_DOT_ALPHA)
            painter.setPen(QPen(_DOT_OUTLINE_COLOUR, _DOT_OUTLINE_WIDTH))
            painter.setBrush(fill_colour)
            painter.drawEllipse(self.compute_dot_rect(rect, radius))


class DesktopOverlay(FloatingWindow):
    """A transparent, click-through window that draws a `GazeMarker` over a whole screen."""

    def __init__(self, marker: GazeMarker, screen: QScreen) -> None:
        """Raises `GazeCapsError` if the desktop does not support such a window."""
        _require_overlay_support()
        super().__init__("Gaze overlay", click_through=True)
        self._marker = marker
        self._painted_rect = QRectF()
        self.setAttribute(Qt.WidgetAttribute.WA_TranslucentBackground)
        self.setScreen(screen)
        self.setGeometry(screen.geometry())

    def schedule_repaint(self) -> None:
        """Repaint the dot's old and new areas, or everything if the heat map is displayed."""
        dirty_rect = get_screen_rect(self)
        if not self._marker.show_heat_map:
            dot_rect = self._marker.compute_dot_rect(dirty_rect, _OVERLAY_DOT_RADIUS)
            dirty_rect &= _expand_rect(dot_rect, _DOT_OUTLINE_WIDTH + 1)
        self.update(self._painted_rect.toAlignedRect())
        self.update(dirty_rect.toAlignedRect())
        self._painted_rect = dirty_rect

    def paintEvent(self, event: QPaintEvent | None) -> None:
        with QPainter(self) as painter:
            self._marker.paint_marker(painter, get_screen_rect(self), _OVERLAY_DOT_RADIUS)


class BubbleWindow(QWidget):
    """Represents the whole screen, and draws a ring at the gaze point on a chroma key colour."""

    closed = pyqtSignal()

    def __init__(self, marker: GazeMarker) -> None:
        super().__init__()
        self._ring_rect = QRectF()
        self._ring_colour = marker.colour
        self.setWindowTitle("GazeCaps bubble")
        self.setAccessibleName("Gaze bubble")
        self.setAttribute(Qt.WidgetAttribute.WA_OpaquePaintEvent)
        self.setAttribute(Qt.WidgetAttribute.WA_ShowWithoutActivating)
        width_px, height_px = marker.size_px
        self.resize(_BUBBLE_WINDOW_WIDTH, round(_BUBBLE_WINDOW_WIDTH * height_px / width_px))

    def show_marker(self, marker: GazeMarker | None) -> None:
        """Move the ring to the position of `marker`, or hide it if `marker` is None."""
        window_rect = QRectF(self.rect())
        previous_rect = self._ring_rect
        self._ring_rect = QRectF()
        if marker:
            radius = _BUBBLE_RADIUS_PER_WIDTH * self.width()
            self._ring_rect = marker.compute_dot_rect(window_rect, radius)
            self._ring_colour = marker.colour
        for ring_rect in (previous_rect, self._ring_rect):
            dirty_rect = _expand_rect(ring_rect, _BUBBLE_OUTLINE_WIDTH) & window_rect
            self.update(dirty_rect.toAlignedRect())

    def paintEvent(self, event: QPaintEvent | None) -> None:
        with QPainter(self) as painter:
            painter.fillRect(self.rect(), _CHROMA_KEY_COLOUR)
            if self._ring_rect.isEmpty():
                return
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            painter.setPen(QPen(QColor("white"), _BUBBLE_OUTLINE_WIDTH))
            painter.drawEllipse(self._ring_rect)
            painter.setPen(QPen(self._ring_colour, _BUBBLE_LINE_WIDTH))
            painter.drawEllipse(self._ring_rect)

    def closeEvent(self, event: object) -> None:
        self.closed.emit()


def _expand_rect(rect: QRectF, margin: float) -> QRectF:
    return rect.adjusted(-margin, -margin, margin, margin)


def _require_overlay_support() -> None:
    platform = QGuiApplication.platformName()
    if platform.startswith("wayland"):
        raise GazeCapsError(
            "Wayland does not support always-on-top windows. "
            "For the overlay, start gazecaps with QT_QPA_PLATFORM=xcb."
        )
    if platform == "xcb" and not _has_compositor():
        raise GazeCapsError("The overlay requires an X11 compositor, but none is running.")


def _has_compositor() -> bool:
    """Return True if a client owns the compositing manager selection of the X11 screen."""
    x11 = ctypes.CDLL("libX11.so.6")
    x11.XOpenDisplay.restype = ctypes.c_void_p
    display = ctypes.c_void_p(x11.XOpenDisplay(None))
    if not display:
        return False
    selection = x11.XInternAtom(display, b"_NET_WM_CM_S%d" % x11.XDefaultScreen(display), 0)
    owner = x11.XGetSelectionOwner(display, ctypes.c_ulong(selection))
    x11.XCloseDisplay(display)
    return bool(owner)
