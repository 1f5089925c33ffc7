"""Fixtures for the app's tests. Qt is imported only by tests that request `open_window`."""

import cv2
import pytest

from tests.helpers import FakeCapture

WAIT_TIMEOUT_MS = 60_000


@pytest.fixture
def open_window(qtbot, session):
    """Return a function that shows an active main window on the given sources."""
    from gazecaps.app.ui.window import create_main_window

    def show_window(*sources):
        window = create_main_window(session, [str(source) for source in sources])
        qtbot.addWidget(window)
        with qtbot.waitActive(window):
            window.show()
            window.activateWindow()
        return window

    return show_window


@pytest.fixture
def wait_until(qtbot):
    """Return a function that runs Qt's event loop until `condition()` is truthy."""
    return lambda condition: qtbot.waitUntil(lambda: bool(condition()), timeout=WAIT_TIMEOUT_MS)


@pytest.fixture
def fake_camera(monkeypatch, demo_frames):
    """Replace every camera with one that shows a face looking towards image left."""
    capture = FakeCapture(demo_frames[50].image)
    monkeypatch.setattr(cv2, "VideoCapture", lambda *_: capture)
    return capture
