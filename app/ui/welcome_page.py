"""The page that the main window shows while no camera is available."""

from PyQt6.QtCore import Qt
from PyQt6.QtWidgets import QHBoxLayout, QLabel, QVBoxLayout, QWidget

from gazecaps.app.ui.actions import ActionRegistry
from gazecaps.app.ui.theme import ACCENT_COLOUR, load_icon
from gazecaps.app.ui.widgets import create_plain_label, create_push_button

_TROUBLESHOOTING_TEXT = """The video starts when a camera is available. Check that:
•  it is plugged in, and its shutter is open;
•  no other program, such as a video call, is using it;
•  the system's privacy settings allow it."""


class WelcomePage(QWidget):
    """Shows the camera error, troubleshooting steps, and buttons that open other sources."""

    def __init__(self, actions: ActionRegistry) -> None:
        super().__init__()
        logo = QLabel()
        logo.setPixmap(load_icon("eye-outline", ACCENT_COLOUR).pixmap(64, 64))
        heading = create_plain_label("See where the eyes look", "heading", wrap=False)
        troubleshooting = create_plain_label(_TROUBLESHOOTING_TEXT, "muted", wrap=False)
        self.error_label = create_plain_label()
        self.error_label.setAlignment(Qt.AlignmentFlag.AlignCenter)
        self.buttons = [
            create_push_button("Play the demo", actions["demo"].trigger, "primary"),
            create_push_button("Open a file", actions["open"].trigger),
            create_push_button("Choose a camera", actions["settings"].trigger),
        ]

        button_row = QHBoxLayout()
        button_row.addStretch()
        for button in self.buttons:
            button_row.addWidget(button)
        button_row.addStretch()

        centred = Qt.AlignmentFlag.AlignHCenter
        layout = QVBoxLayout(self)
        layout.setSpacing(14)
        layout.addStretch()
        layout.addWidget(logo, alignment=centred)
        layout.addWidget(heading, alignment=centred)
        layout.addWidget(self.error_label)
        layout.addLayout(button_row)
        layout.addWidget(troubleshooting, alignment=centred)
        layout.addStretch()
