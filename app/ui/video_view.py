"""The widget that shows the current frame, its overlay and status messages."""

from collections.abc import Collection

import cv2
import numpy as np
from PyQt6.QtCore import QPointF, QRect, QRectF, Qt, QTimer
from PyQt6.QtGui import QColor, QPainter, QPaintEvent, QPen, QPolygonF, QRegion
from PyQt6.QtWidgets import QWidget

from gazecaps.app.geometry import Floats
from gazecaps.app.geometry.pixels import resize_to_bgra
from gazecaps.app.outputs.overlay import (
    OverlayLayer,
    OverlayShape,
    OverlayStyle,
    build_overlay_shapes,
)
from gazecaps.app.results import Result
from gazecaps.app.ui.gaze_marker import GazeMarker
from gazecaps.app.ui.theme import BACKGROUND_COLOUR, TEXT_COLOUR
from gazecaps.app.ui.widgets import bgra_to_qimage

_MIN_NOTICE_DURATION_MS = 5000
_NOTICE_MS_PER_CHARACTER = 70
_WIDTH_ALIGNMENT_PX = 16
_MARGIN_PX = 16
_BOX_COLOUR = QColor(24, 28, 36, 215)
_TEXT_FLAGS = Qt.AlignmentFlag.AlignCenter | Qt.TextFlag.TextWordWrap


class VideoView(QWidget):
    """Paints the state in its public attributes. Call `update()` after changing them."""

    def __init__(self) -> None:
        super().__init__()
        self.setMinimumSize(320, 200)
        self.setFocusPolicy(Qt.FocusPolicy.StrongFocus)
        self.setAttribute(Qt.WidgetAttribute.WA_OpaquePaintEvent)
        self.setAccessibleName("Video with gaze arrows")
        self.result: Result | None = None
        self.gaze_point: GazeMarker | None = None
        """Painted on a small map of the screen, in the bottom right corner."""
        self.layers: Collection[OverlayLayer] = ()
        self.overlay_style = OverlayStyle()
        self.mirrored = False
        self.message = ""
        """Persistent status text: at the top, or centred if `result` is None."""
        self.notice = ""
        """Temporary text at the bottom, set by `show_notice`."""
        self._notice_timer = QTimer(self)
        self._notice_timer.setSingleShot(True)
        self._notice_timer.timeout.connect(lambda: self.show_notice(""))

    def show_notice(self, notice: str) -> None:
        """Show `notice` for at least 5 s, and longer for long text. An empty string clears it."""
        self.notice = notice
        self.setAccessibleDescription(notice)
        if notice:
            duration_ms = max(_MIN_NOTICE_DURATION_MS, _NOTICE_MS_PER_CHARACTER * len(notice))
            self._notice_timer.start(duration_ms)
        self.update()

    def paintEvent(self, event: QPaintEvent | None) -> None:
        with QPainter(self) as painter:
            if self.result:
                frame_rect = self._paint_frame(painter, self.result)
                self._paint_overlay(painter, self.result, frame_rect)
            else:
                painter.fillRect(self.rect(), QColor(BACKGROUND_COLOUR))
            if self.result and self.gaze_point:
                self._paint_screen_map(painter, self.gaze_point)
            self._paint_label(painter, self.message, y_fraction=0.0 if self.result else 0.5)
            self._paint_label(painter, self.notice, y_fraction=1.0)

    def _paint_frame(self, painter: QPainter, result: Result) -> QRectF:
        """Paint the frame scaled to fit the widget, and return its rectangle."""
        pixels = result.frame.pixels
        pixel_ratio = self.devicePixelRatioF()
        image_wh = np.array(pixels.shape[1::-1])
        widget_wh = np.array([self.width(), self.height()])

        # Resizing before Qt gets the image is several times faster. It is fastest at an even
        # height, and at a width whose rows FFmpeg does not pad.
        max_width_px = int(image_wh[0] * (widget_wh / image_wh).min() * pixel_ratio)
        width_px = max(max_width_px // _WIDTH_ALIGNMENT_PX, 1) * _WIDTH_ALIGNMENT_PX
        scale = float(width_px / pixel_ratio / image_wh[0])
        height_px = max(int(image_wh[1] * scale * pixel_ratio) // 2 * 2, 2)
        bgra = resize_to_bgra(pixels, [width_px, height_px])
        if self.mirrored:
            cv2.flip(bgra, 1, bgra)
        image = bgra_to_qimage(bgra)
        image.setDevicePixelRatio(pixel_ratio)

        left, top = ((widget_wh - image_wh * scale) // 2).astype(int).tolist()
        image_rect = QRect(left, top, int(width_px / pixel_ratio), int(height_px / pixel_ratio))
        self._paint_border(painter, image_rect)
        painter.drawImage(QPointF(left, top), image)
        return QRectF(left, top, *(image_wh * scale))

    def _paint_border(self, painter: QPainter, image_rect: QRect) -> None:
        """Fill only the area outside `image_rect`, which is faster than filling the widget."""
        painter.setClipRegion(QRegion(self.rect()) - QRegion(image_rect.adjusted(1, 1, -1, -1)))
        painter.fillRect(self.rect(), QColor(BACKGROUND_COLOUR))
        painter.setClipping(False)

    def _paint_overlay(self, painter: QPainter, result: Result, frame_rect: QRectF) -> None:
        frame_width_px = result.frame.pixels.shape[1]
        scale = frame_rect.width() / frame_width_px
        offset = np.array([frame_rect.left(), frame_rect.top()])
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        painter.setClipRect(frame_rect)
        for shape in build_overlay_shapes(result, self.layers, self.overlay_style):
            points_px = shape.points_px + 0.5  # Qt's pixel centres are at half-integers.
            if self.mirrored:
                points_px[:, 0] = frame_width_px - points_px[:, 0]
            _paint_shape(painter, shape, offset + points_px * scale, shape.size_px * scale)
        painter.setClipping(False)

    def _paint_screen_map(self, painter: QPainter, marker: GazeMarker) -> None:
        width = 0.26 * self.width()
        map_rect = QRectF(0, 0, width, width * marker.size_px[1] / marker.size_px[0])
        map_rect.moveBottomRight(QPointF(self.width() - _MARGIN_PX, self.height() - _MARGIN_PX))
        painter.setPen(QColor(TEXT_COLOUR))
        painter.setBrush(_BOX_COLOUR)
        painter.drawRect(map_rect)
        marker.paint_marker(painter, map_rect, 6)

    def _paint_label(self, painter: QPainter, text: str, y_fraction: float) -> None:
        """Paint `text` in a rounded box. `y_fraction` is 0 for the top and 1 for the bottom."""
        if not text:
            return
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        painter.setFont(self.font())
        max_text_rect = QRect(0, 0, min(self.width() - 80, 720), self.height())
        text_rect = painter.fontMetrics().boundingRect(max_text_rect, _TEXT_FLAGS, text)
        box = QRectF(text_rect).adjusted(-16, -9, 16, 9)
        top = _MARGIN_PX + y_fraction * (self.height() - 2 * _MARGIN_PX - box.height())
        box.moveTo((self.width() - box.width()) / 2, top)
        painter.setPen(Qt.PenStyle.NoPen)
        painter.setBrush(_BOX_COLOUR)
        painter.drawRoundedRect(box, 10, 10)
        painter.setPen(QColor(TEXT_COLOUR))
        painter.drawText(box.adjusted(14, 0, -14, 0), _TEXT_FLAGS, text)


def _paint_shape(painter: QPainter, shape: OverlayShape, points: Floats, size: float) -> None:
    """Paint `shape`. `points` and `size` (line width or font size) are in widget coordinates."""
    colour = QColor(*shape.colour, round(255 * shape.opacity))
    polygon = QPolygonF([QPointF(x, y) for x, y in points.tolist()])
    if shape.kind != "polygon":
        painter.setPen(QPen(colour, max(size, 1.5), cap=Qt.PenCapStyle.RoundCap))
    match shape.kind:
        case "polygon":
            painter.setPen(Qt.PenStyle.NoPen)
            painter.setBrush(colour)
            painter.drawConvexPolygon(polygon)
        case "line":
            painter.drawPolyline(polygon)
        case "dots":
            painter.drawPoints(polygon)
        case "text":
            _paint_outlined_text(painter, shape.text, polygon[0], size, colour)


def _paint_outlined_text(
    painter: QPainter, text: str, baseline_centre: QPointF, font_size: float, colour: QColor
) -> None:
    font = painter.font()
    font.setPixelSize(max(round(font_size), 12))
    font.setBold(True)
    painter.setFont(font)
    origin = baseline_centre - QPointF(painter.fontMetrics().horizontalAdvance(text) / 2, 0)
    painter.setPen(QColor(BACKGROUND_COLOUR))
    painter.drawText(origin + QPointF(1, 1), text)
    painter.drawText(origin - QPointF(1, 1), text)
    painter.setPen(colour)
    painter.drawText(origin, text)
