"""Paints the calibration screen: positioning guide, targets and error map."""

from collections import defaultdict
from statistics import fmean

from PyQt6.QtCore import QPointF, QRectF, Qt
from PyQt6.QtGui import QColor, QPainter, QPen

from gazecaps.app.calibration.fitting import AccuracyMeasurement
from gazecaps.app.calibration.profile import POOR_ACCURACY_DEG
from gazecaps.app.calibration.routine import RoutineStep
from gazecaps.app.geometry.pixels import resize_to_bgra
from gazecaps.app.results import Result
from gazecaps.app.ui.theme import ACCENT_COLOUR, WARNING_COLOUR
from gazecaps.app.ui.widgets import bgra_to_qimage

# Mid grey illuminates the face about as much as typical screen content does.
BACKGROUND_COLOUR = QColor("#7d828c")
_FOREGROUND_COLOUR = QColor("#101318")
_PROGRESS_BAR_COLOUR = QColor("#5f646e")
_GOOD_COLOUR = QColor(ACCENT_COLOUR)
_POOR_COLOUR = QColor(WARNING_COLOUR)
_ERROR_GRID_SIZE = 3
BUTTON_STYLE = """
QPushButton, QCheckBox { font-size: 20px; padding: 12px 22px; color: #101318; }
QPushButton { background: #e6e9ef; border: 2px solid #e6e9ef; border-radius: 8px; }
QCheckBox::indicator { width: 18px; height: 18px; border: 4px solid white; background: white; }
QCheckBox::indicator:checked { background: #101318; }
QCheckBox:focus { text-decoration: underline; }
QPushButton:hover, QPushButton:focus { border-color: #101318; }
"""
_TEXT_FLAGS = Qt.AlignmentFlag.AlignHCenter | Qt.AlignmentFlag.AlignTop | Qt.TextFlag.TextWordWrap


def paint_text(
    painter: QPainter, area: QRectF, y_fraction: float, text: str, font_size_px: int = 22
) -> None:
    """Paint centred `text` at `y_fraction` of the height of `area`, smaller in a short area."""
    font = painter.font()
    font.setPixelSize(round(font_size_px * min(0.25 + area.height() / 1100, 1)))
    painter.setFont(font)
    painter.setPen(_FOREGROUND_COLOUR)
    painter.drawText(area.adjusted(40, y_fraction * area.height(), -40, 0), _TEXT_FLAGS, text)


def paint_routine_step(
    painter: QPainter,
    area: QRectF,
    step: RoutineStep,
    step_progress: float,
    routine_progress: float,
) -> None:
    """Paint the target or the hint of `step`, and a progress bar. Progress values are in [0, 1].

    The ring around a stationary target shrinks, which keeps the user's gaze on its centre.
    """
    progress_bar = QRectF(0, area.bottom() - 4, routine_progress * area.width(), 4)
    painter.fillRect(progress_bar, _PROGRESS_BAR_COLOUR)
    position = step.compute_position(step_progress)
    if position is None:
        paint_text(painter, area, 0.45, step.hint, 32)
        return
    centre = QPointF(position[0] * area.width(), position[1] * area.height())
    ring_radius = 13 if step.sweep else 30 - 20 * step_progress
    painter.setPen(Qt.PenStyle.NoPen)
    painter.setBrush(QColor("white"))
    painter.drawEllipse(centre, ring_radius, ring_radius)
    painter.setBrush(_FOREGROUND_COLOUR)
    painter.drawEllipse(centre, 4.0, 4.0)


def paint_error_map(
    painter: QPainter, area: QRectF, measurement: AccuracyMeasurement, size_px: tuple[int, int]
) -> None:
    """Paint a map of a screen of `size_px`, with a line from each target to its gaze estimate.

    Each cell of a 3x3 grid is labelled with the mean error of its targets.
    """
    scale = min(0.8 * area.width() / size_px[0], 0.58 * area.height() / size_px[1])
    map_rect = QRectF(0, 0, scale * size_px[0], scale * size_px[1])
    map_rect.moveCenter(QPointF(area.center().x(), 0.57 * area.height()))
    painter.fillRect(map_rect, _FOREGROUND_COLOUR)

    errors_by_cell: dict[tuple[int, int], list[float]] = defaultdict(list)
    painter.setClipRect(map_rect)
    for target_px, estimate_px, error_deg in zip(*measurement.get_finite_errors(), strict=True):
        target = map_rect.topLeft() + QPointF(*(scale * target_px))
        estimate = map_rect.topLeft() + QPointF(*(scale * estimate_px))
        painter.setPen(QPen(_POOR_COLOUR if error_deg > POOR_ACCURACY_DEG else _GOOD_COLOUR, 1.5))
        painter.drawLine(target, estimate)
        painter.drawEllipse(target, 2, 2)
        cell = (_ERROR_GRID_SIZE * target_px / size_px).clip(0, _ERROR_GRID_SIZE - 1)
        errors_by_cell[int(cell[0]), int(cell[1])].append(error_deg)
    painter.setClipping(False)

    for (column, row), errors_deg in errors_by_cell.items():
        cell_rect = QRectF(map_rect.topLeft(), map_rect.size() / _ERROR_GRID_SIZE)
        cell_rect.translate(column * cell_rect.width(), row * cell_rect.height())
        _paint_cell_label(painter, cell_rect, measurement.quality.format_angle(fmean(errors_deg)))


def paint_positioning_guide(
    painter: QPainter, area: QRectF, advice: str, progress: float, result: Result | None, note: str
) -> None:
    """Paint instructions, and a mirrored camera preview with an oval to centre the face in.

    `advice` is empty once the user is well positioned. `progress` in [0, 1] is the countdown.
    """
    instruction = "Sit as you usually do, then follow the dot with your eyes."
    paint_text(painter, area, 0.08, instruction, 28)
    paint_text(painter, area, 0.14, note, 18)
    paint_text(painter, area, 0.71, advice or "Good. Stay there.", 26)
    if result is None:
        return
    frame_height_px, frame_width_px = result.frame.pixels.shape[:2]
    height = round(0.46 * area.height())
    width = round(height * frame_width_px / frame_height_px)
    preview_rect = QRectF(0, 0, width, height)
    preview_rect.moveCenter(QPointF(area.center().x(), 0.44 * area.height()))
    bgra = resize_to_bgra(result.frame.pixels, (width, height))
    painter.drawImage(preview_rect, bgra_to_qimage(bgra).mirrored(True, False))

    painter.setBrush(Qt.BrushStyle.NoBrush)
    painter.setPen(QPen(_POOR_COLOUR if advice else _GOOD_COLOUR, 4))
    painter.drawEllipse(preview_rect.center(), 0.25 * height, 0.34 * height)
    bar_width = width * min(progress, 1)
    progress_bar = QRectF(preview_rect.left(), preview_rect.bottom() + 8, bar_width, 6)
    painter.fillRect(progress_bar, _GOOD_COLOUR)


def _paint_cell_label(painter: QPainter, cell_rect: QRectF, text: str) -> None:
    painter.setPen(QColor("white"))
    painter.setBackground(_FOREGROUND_COLOUR)
    painter.setBackgroundMode(Qt.BGMode.OpaqueMode)
    painter.drawText(cell_rect, Qt.AlignmentFlag.AlignCenter, text)
    painter.setBackgroundMode(Qt.BGMode.TransparentMode)
