"""The side panel: each face's angles and eye crop, and a plot of the primary user's gaze."""

import math
from collections import deque
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from PyQt6.QtCore import Qt, QTimer
from PyQt6.QtGui import QHideEvent, QPixmap, QShowEvent
from PyQt6.QtWidgets import QFrame, QGridLayout, QLabel, QScrollArea, QVBoxLayout, QWidget

from gazecaps.app.geometry import Image, rotation_to_angles
from gazecaps.app.results import Face, Result
from gazecaps.app.ui.theme import ACCENT_COLOUR, MUTED_COLOUR, PANEL_COLOUR, WARNING_COLOUR
from gazecaps.app.ui.widgets import bgra_to_qimage, create_plain_label

_HISTORY_DURATION_S = 10.0
_REFRESH_INTERVAL_MS = 200
_MAX_CARD_COUNT = 25
_EYE_CROP_SIZE_WH = (224, 96)
_AXIS_LIMIT_STEP_DEG = 20


class FacePanel(QWidget):
    """Shows one card for each face, above a plot of recent pitch and yaw.

    Results arrive at the frame rate, but the panel refreshes on a slower timer.
    """

    def __init__(self) -> None:
        super().__init__()
        self.cards: list[_FaceCard] = []
        self._latest_result: Result | None = None
        self._displayed_result: Result | None = None
        self._gaze_history = deque[tuple[float, float, float]]()  # time_s, pitch_deg, yaw_deg
        self._axis_limit_deg = 0.0

        self._no_face_label = create_plain_label("No face", "muted")
        card_container = QWidget()
        self._card_layout = QVBoxLayout(card_container)
        self._card_layout.setContentsMargins(8, 8, 8, 0)
        self._card_layout.addWidget(self._no_face_label)
        self._card_layout.addStretch()

        self._plot, self.curves = _create_gaze_plot()

        layout = QVBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.addWidget(_create_scroll_area(card_container), stretch=5)
        layout.addWidget(_create_legend())
        layout.addWidget(self._plot, stretch=2)
        self.setFixedWidth(_EYE_CROP_SIZE_WH[0] + 56)

        self._refresh_timer = QTimer(self)
        self._refresh_timer.timeout.connect(self._refresh_contents)

    def add_result(self, result: Result) -> None:
        """Append the primary face's gaze to the history. A seek or a new source clears it."""
        previous_frame = self._latest_result.frame if self._latest_result else None
        if not result.frame.is_successor_of(previous_frame):
            self._gaze_history.clear()
        time_s = result.frame.time_s
        if result.primary and (gaze := result.primary.gaze):
            self._gaze_history.append((time_s, gaze.pitch_deg, gaze.yaw_deg))
        else:
            self._gaze_history.append((time_s, math.nan, math.nan))
        while self._gaze_history[0][0] < time_s - _HISTORY_DURATION_S:
            self._gaze_history.popleft()
        self._latest_result = result

    def showEvent(self, event: QShowEvent | None) -> None:
        self._refresh_timer.start(_REFRESH_INTERVAL_MS)

    def hideEvent(self, event: QHideEvent | None) -> None:
        self._refresh_timer.stop()
        self._latest_result = None

    def _refresh_contents(self) -> None:
        result = self._latest_result
        if result is None or result is self._displayed_result:
            return
        self._displayed_result = result
        self._update_cards(result.faces[:_MAX_CARD_COUNT])
        self._update_plot()

    def _update_cards(self, faces: Sequence[Face]) -> None:
        while len(self.cards) < len(faces):
            self.cards.append(_FaceCard())
            self._card_layout.insertWidget(len(self.cards), self.cards[-1])
        self._no_face_label.setVisible(not faces)
        for index, card in enumerate(self.cards):
            card.setVisible(index < len(faces))
        for card, face in zip(self.cards, faces, strict=False):
            card.show_face(face)

    def _update_plot(self) -> None:
        times_s, *angles_deg = np.array(self._gaze_history).T
        for curve, values_deg in zip(self.curves, angles_deg, strict=True):
            curve.setData(times_s - times_s[-1], values_deg)
        max_angle_deg = np.abs(np.nan_to_num(angles_deg)).max()
        limit_deg = _AXIS_LIMIT_STEP_DEG * (1 + max_angle_deg // _AXIS_LIMIT_STEP_DEG)
        if limit_deg != self._axis_limit_deg:
            self._axis_limit_deg = limit_deg
            self._plot.setYRange(-limit_deg, limit_deg, padding=0.1)
            ticks = [(angle, f"{angle:.0f}°") for angle in (-limit_deg, 0, limit_deg)]
            self._plot.getAxis("left").setTicks([ticks])


class _FaceCard(QFrame):
    """Shows one face's name, eye crop, gaze angles, head angles and confidence."""

    _ROW_TITLES = ("Gaze pitch, yaw", "Head pitch, yaw", "Confidence")

    def __init__(self) -> None:
        super().__init__()
        self.setObjectName("card")
        self.title = create_plain_label(style="name")
        self.eyes = QLabel()
        self.eyes.setFixedSize(*_EYE_CROP_SIZE_WH)
        self.eyes.setAccessibleName("The eye crop that the network receives")
        self.values = [create_plain_label(wrap=False) for _ in self._ROW_TITLES]

        grid = QGridLayout(self)
        grid.setVerticalSpacing(3)
        grid.addWidget(self.title, 0, 0, 1, 2)
        grid.addWidget(self.eyes, 1, 0, 1, 2)
        for row, (title, label) in enumerate(zip(self._ROW_TITLES, self.values, strict=True), 2):
            label.setAlignment(Qt.AlignmentFlag.AlignRight)
            grid.addWidget(create_plain_label(title, "muted", wrap=False), row, 0)
            grid.addWidget(label, row, 1)
        grid.setColumnStretch(1, 1)

    def show_face(self, face: Face) -> None:
        gaze_label, head_label, confidence_label = self.values
        head_pitch_deg, head_yaw_deg, _ = np.degrees(rotation_to_angles(face.cam_from_head))
        self.title.setText(face.person or f"Face {face.face_id}")
        gaze_label.setText(_format_gaze(face))
        head_label.setText(f"{head_pitch_deg:z.0f}°, {head_yaw_deg:z.0f}°")
        confidence_label.setText(f"{face.gaze.confidence if face.gaze else 0:.0%}")
        if face.view:
            self._show_eye_crop(face.view.image)

    def _show_eye_crop(self, eye_crop: Image) -> None:
        pixel_ratio = self.devicePixelRatioF()
        resized = cv2.resize(eye_crop, [round(side * pixel_ratio) for side in _EYE_CROP_SIZE_WH])
        bgra = cv2.cvtColor(resized, cv2.COLOR_BGR2BGRA)
        pixmap = QPixmap.fromImage(bgra_to_qimage(bgra).copy())
        pixmap.setDevicePixelRatio(pixel_ratio)
        self.eyes.setPixmap(pixmap)


def _format_gaze(face: Face) -> str:
    if face.gaze:
        return f"{face.gaze.pitch_deg:z.0f}°, {face.gaze.yaw_deg:z.0f}°"
    return "blink" if face.blink else "none"


def _create_scroll_area(content: QWidget) -> QScrollArea:
    area = QScrollArea()
    area.setWidget(content)
    area.setWidgetResizable(True)
    area.setFrameShape(QFrame.Shape.NoFrame)
    area.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
    area.setAccessibleName("Faces")
    return area


def _create_legend() -> QLabel:
    legend = QLabel(
        f'<font color="{WARNING_COLOUR}">Pitch</font> and <font color="{ACCENT_COLOUR}">yaw</font>'
    )
    legend.setStyleSheet(f"color: {MUTED_COLOUR}; padding-left: 10px")
    return legend


def _create_gaze_plot() -> tuple[Any, list[Any]]:
    """Return a non-interactive pyqtgraph plot widget, and its pitch and yaw curves."""
    import pyqtgraph  # Slow to import, so the window creates the panel when it is first shown.

    plot = pyqtgraph.PlotWidget(background=PANEL_COLOUR)
    plot.setAccessibleName("Pitch and yaw over the last ten seconds")
    plot.setFocusPolicy(Qt.FocusPolicy.NoFocus)
    plot.setMinimumHeight(90)
    plot.setMaximumHeight(170)
    plot.setMouseEnabled(x=False, y=False)
    plot.setMenuEnabled(False)
    plot.hideButtons()
    plot.setXRange(-_HISTORY_DURATION_S, 0, padding=0.09)
    plot.getAxis("bottom").setTicks([[(-10, "-10 s"), (-5, "-5 s"), (0, "now")]])
    curves = [
        pyqtgraph.PlotCurveItem(pen=colour, connect="finite")
        for colour in (WARNING_COLOUR, ACCENT_COLOUR)
    ]
    for curve in curves:
        plot.addItem(curve)
    return plot, curves
