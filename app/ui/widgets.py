"""Small widgets that several views share."""

from collections.abc import Callable, Mapping

from PyQt6.QtCore import Qt
from PyQt6.QtGui import QImage
from PyQt6.QtWidgets import QFrame, QHBoxLayout, QLabel, QPushButton

from gazecaps.app.geometry import Image

Slot = Callable[[], object]


def create_plain_label(text: str = "", style: str = "", wrap: bool = True) -> QLabel:
    """Create a label that never interprets `text` as HTML.

    `style` is an object name from the theme's style sheet, such as "muted".
    """
    label = QLabel(text)
    label.setTextFormat(Qt.TextFormat.PlainText)
    label.setObjectName(style)
    label.setWordWrap(wrap)
    return label


def create_push_button(text: str, slot: Slot, style: str = "") -> QPushButton:
    """Create a button that calls `slot` with no arguments when clicked."""
    button = QPushButton(text)
    button.setObjectName(style)
    button.setAccessibleName(text)
    button.setAutoDefault(True)
    button.clicked.connect(lambda: slot())
    return button


def bgra_to_qimage(bgra: Image) -> QImage:
    """Wrap `bgra` without copying it. The array must outlive the returned image."""
    height, width, _ = bgra.shape
    return QImage(bgra.data, width, height, bgra.strides[0], QImage.Format.Format_RGB32)  # type: ignore[call-overload]


class MessageBanner(QFrame):
    """A message with action buttons, shown above the video. Any button hides it."""

    def __init__(self) -> None:
        super().__init__()
        self.label = create_plain_label()
        self.buttons: dict[str, QPushButton] = {}
        self._layout = QHBoxLayout(self)
        self._layout.setContentsMargins(14, 6, 8, 6)
        self._layout.addWidget(self.label, stretch=1)
        self.hide()

    def show_message(self, text: str, choices: Mapping[str, Slot]) -> None:
        """Show `text`, with a button for each entry of `choices`. The first is highlighted."""
        for button in self.buttons.values():
            button.hide()
            button.deleteLater()
        self.label.setText(text)
        self.buttons = {}
        for index, (button_text, slot) in enumerate(choices.items()):
            button = create_push_button(button_text, self.hide, "primary" if index == 0 else "")
            button.clicked.connect(lambda _, slot=slot: slot())
            self._layout.addWidget(button)
            self.buttons[button_text] = button
        self.show()
