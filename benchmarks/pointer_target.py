"""A full-screen program for the pointer benchmark to click on.

Each input line "X Y SIDE" positions a magenta button, in physical pixels. It prints one line for
each mouse event that it receives, "hit" when the button is clicked, and "ready" after a move.
"""

import sys

from PyQt6.QtCore import QEvent, QObject, QSocketNotifier, Qt, QTimer
from PyQt6.QtGui import QMouseEvent, QWheelEvent
from PyQt6.QtWidgets import QApplication, QPushButton, QWidget

_EVENT_NAMES = {
    QEvent.Type.MouseButtonPress: "press",
    QEvent.Type.MouseButtonRelease: "release",
    QEvent.Type.MouseButtonDblClick: "double",
}
_REPAINT_DELAY_MS = 60


class ClickTargetWindow(QWidget):
    def __init__(self) -> None:
        super().__init__(None, Qt.WindowType.FramelessWindowHint)
        self._button = QPushButton(self)
        self._button.setStyleSheet("background: #ff00ff; border: none")
        self._button.clicked.connect(lambda: print("hit"))
        self._stdin_notifier = QSocketNotifier(sys.stdin.fileno(), QSocketNotifier.Type.Read)  # type: ignore[arg-type]
        self._stdin_notifier.activated.connect(self._read_button_geometry)

    def _read_button_geometry(self) -> None:
        line = sys.stdin.readline()
        if not line:
            sys.exit()
        x, y, side = (round(int(field) / self.devicePixelRatio()) for field in line.split())
        self._button.setGeometry(x, y, side, side)
        QTimer.singleShot(_REPAINT_DELAY_MS, lambda: print("ready"))

    def eventFilter(self, watched: QObject | None, event: QEvent | None) -> bool:
        if isinstance(event, QMouseEvent) and event.type() in _EVENT_NAMES:
            position = event.position().toPoint()
            print(_EVENT_NAMES[event.type()], event.button().name, position.x(), position.y())
        elif isinstance(event, QWheelEvent):
            print("wheel", event.angleDelta().y())
        return False


def main() -> None:
    application = QApplication([])
    screen = application.primaryScreen()
    assert screen
    window = ClickTargetWindow()
    window.setGeometry(screen.geometry())
    window.show()
    window.windowHandle().installEventFilter(window)  # type: ignore[union-attr]
    application.exec()


if __name__ == "__main__":
    main()
