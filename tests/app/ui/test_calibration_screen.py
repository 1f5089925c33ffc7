"""The real calibration screen, with a camera that shows a rendered subject following its dot."""

import itertools
import json

import numpy as np
import pytest
from PyQt6.QtCore import QPointF, Qt
from PyQt6.QtGui import QGuiApplication

from gazecaps import GazeTracker
from gazecaps.app.calibration.options import CalibrationOptions
from gazecaps.app.calibration.store import ProfileStore
from gazecaps.app.controller.live_calibration import (
    CalibrationCommand,
    CalibrationPhase,
    LiveCalibration,
)
from gazecaps.app.session.player import PlaybackState
from gazecaps.app.ui import calibration_screen
from gazecaps.app.ui.monitors import describe_screen
from tests.app.controller.fakes import RenderedCamera
from tests.app.ui.screenshots import grab_bgra
from tests.subject import EYE_POSITION_MM, SCREEN_SIZE_MM, compute_error_deg, render_subject


@pytest.fixture
def camera(monkeypatch):
    monkeypatch.setattr(
        calibration_screen,
        "describe_screen",
        lambda screen, _size_mm, scale: describe_screen(screen, SCREEN_SIZE_MM, scale),
    )
    return RenderedCamera().install(monkeypatch)


@pytest.fixture
def window(open_window, camera):
    main_window = open_window("0")
    camera.get_calibration = lambda: main_window.controller.calibration
    return main_window


@pytest.fixture
def press_key(qtbot, window, wait_until):
    """Return a function that presses a key in the main window once it is playing."""

    def send_key(key, modifier=Qt.KeyboardModifier.NoModifier):
        with qtbot.waitActive(window):
            window.activateWindow()
        wait_until(lambda: window.player.status.state is PlaybackState.PLAYING)
        qtbot.keyClick(window, key, modifier)

    return send_key


def click_button(qtbot, screen, command):
    assert screen.buttons[command].isVisible()
    qtbot.mouseClick(screen.buttons[command], Qt.MouseButton.LeftButton)


def compute_centroid(mask):
    """Return the centroid of `mask` as (x, y), in fractions of its size."""
    return np.argwhere(mask).mean(axis=0)[::-1] / mask.shape[::-1]


def measure_profile_error_deg(eye_position_mm):
    """Return the default profile's mean error at eight points that were not targets."""
    tracker = GazeTracker(profile="default")
    size_px = ProfileStore().load_profile("default").screen.size_px
    errors_deg = []
    for point in itertools.product((0.15, 0.4, 0.6, 0.85), (0.2, 0.8)):
        for index in range(4):
            face = tracker.process(render_subject(point, eye_position_mm), index / 15).nearest
        errors_deg.append(compute_error_deg(point, face.screen_px / size_px, eye_position_mm))
    return np.mean(errors_deg)


def test_calibration_saves_accurate_profile_that_drives_overlay_and_drift_correction(
    window, camera, press_key, wait_until, qtbot
):
    store = ProfileStore()
    view = window.video_view
    press_key(Qt.Key.Key_C)
    screen = QGuiApplication.instance().activeModalWidget()
    calibration = screen.calibration
    assert screen.isFullScreen()
    wait_until(lambda: calibration.current_step and calibration.progress > 0.1)
    step, step_progress = calibration.current_step
    drawn_position = compute_centroid((grab_bgra(screen) == 255).all(axis=2))
    assert drawn_position == pytest.approx(step.compute_position(step_progress), abs=0.005)

    while not calibration.commands:  # Rendering is slow, so only a lack of progress times out.
        wait_until(lambda previous=calibration.progress: calibration.progress != previous)
        wait_until(lambda: calibration.phase is not CalibrationPhase.FITTING)
    assert calibration.measurement, calibration.message
    measured_error_deg = calibration.measurement.error_deg.mean()
    assert measured_error_deg < 2.5
    assert "cm)" in calibration.message
    assert "images of your eyes" in calibration.message
    assert not store.has_profile("default")
    click_button(qtbot, screen, CalibrationCommand.KEEP)
    quality = store.load_profile("default").quality
    # The subject has one posture, so today's accuracy includes the larger margin of 2.4°.
    expected_deg = np.hypot(measured_error_deg, 2.4)
    assert quality.same_day_accuracy_deg == pytest.approx(expected_deg, abs=0.01)
    assert quality.precision_deg < 1
    assert "Accuracy" in view.notice

    assert measure_profile_error_deg(EYE_POSITION_MM) < 2
    for shift_mm in ((100, 0, 0), (-100, 0, 0), (0, 0, 100)):
        assert measure_profile_error_deg(tuple(np.add(EYE_POSITION_MM, shift_mm))) < 3

    def get_dot_position():
        position = view.gaze_point.position
        return (position.x(), position.y()) if position else (np.nan, np.nan)

    camera.idle_point = (0.8, 0.7)
    wait_until(lambda: compute_error_deg(camera.idle_point, get_dot_position()) < 3)
    press_key(Qt.Key.Key_T)
    press_key(Qt.Key.Key_V)
    overlay = window.gaze_displays.overlay
    assert overlay.windowFlags() & Qt.WindowType.WindowTransparentForInput
    wait_until(lambda: (grab_bgra(overlay)[..., 3] > 50).mean() > 0.01)
    assert compute_centroid(grab_bgra(overlay)[..., 3] > 50) == pytest.approx((0.8, 0.7), abs=0.1)

    camera.idle_point = (0.5, 0.5)
    camera.drift_x = -0.2
    press_key(Qt.Key.Key_D)
    wait_until(lambda: view.notice.startswith("Drift corrected."))
    wait_until(lambda: abs(get_dot_position()[0] - 0.5) < 0.05)
    press_key(Qt.Key.Key_Z, Qt.KeyboardModifier.ControlModifier)
    wait_until(lambda: abs(get_dot_position()[0] - 0.3) < 0.05)

    profile_path = store.get_path("default")
    stored = json.loads(profile_path.read_text())
    profile_path.write_text(json.dumps(stored | {"device": "Another camera"}))
    window.controller.open_sources(["0"])
    wait_until(lambda: "calibrated for Another camera" in view.notice)
    wait_until(lambda: view.result and view.gaze_point is None)
    stored["display"]["size_px"] = [4000, 3000]
    profile_path.write_text(json.dumps(stored))
    window.controller.open_sources(["0"])
    assert "of 4000x3000" in view.notice


@pytest.mark.parametrize("face_visible", [True, False])
def test_aborted_or_failed_calibration_can_be_cancelled_by_mouse_and_keeps_profile(
    face_visible, window, camera, press_key, wait_until, qtbot
):
    profile_path = ProfileStore().get_path("default")
    profile_path.parent.mkdir(parents=True)
    profile_path.write_text("previous profile")
    camera.face_visible = face_visible
    press_key(Qt.Key.Key_C)
    screen = QGuiApplication.instance().activeModalWidget()
    calibration = screen.calibration
    if face_visible:
        wait_until(lambda: calibration.current_step)
        qtbot.mouseClick(screen, Qt.MouseButton.LeftButton)
    else:
        wait_until(lambda: calibration.message == "No face in view")
        click_button(qtbot, screen, CalibrationCommand.START)
        wait_until(lambda: "No face with open eyes" in calibration.message)
    click_button(qtbot, screen, CalibrationCommand.CANCEL)
    assert "is unchanged" in window.video_view.notice
    assert profile_path.read_text() == "previous profile"
    wait_until(lambda: window.player.status.state is PlaybackState.PLAYING)


def test_logged_target_matches_drawn_position_in_window_below_notch(qtbot, camera, session):
    primary_screen = QGuiApplication.primaryScreen()
    calibration = LiveCalibration(session, "0", CalibrationOptions("a"))
    screen = calibration_screen.CalibrationScreen(calibration, primary_screen)
    qtbot.addWidget(screen)
    screen.showNormal()
    screen.setGeometry(primary_screen.geometry().adjusted(0, 37, 0, 0))
    qtbot.wait(50)
    for x, y in ((0.05, 0.06), (0.95, 0.94)):
        drawn = screen.mapToGlobal(QPointF(x * screen.width(), y * screen.height()))
        assert screen.position_to_screen_px((x, y)) == pytest.approx((drawn.x(), drawn.y()))
    assert screen.position_to_screen_px((0, 0))[1] == pytest.approx(37)
