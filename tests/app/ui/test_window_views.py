"""The welcome page, the side panel, the settings dialog, and accessibility of all controls."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from PyQt6.QtCore import Qt
from PyQt6.QtGui import QColor, QDesktopServices
from PyQt6.QtWidgets import (
    QAbstractButton,
    QAbstractSlider,
    QAbstractSpinBox,
    QApplication,
    QComboBox,
    QFileDialog,
    QLabel,
    QMessageBox,
    QScrollBar,
)

from benchmarks.simulated_user import SimulatedUser
from gazecaps.app.controller.application import ApplicationController
from gazecaps.app.gaze.model_lookup import resolve_model_path
from gazecaps.app.gaze.smoothing import GazeSmoother
from gazecaps.app.outputs.overlay import annotate_frame
from gazecaps.app.recognition import enrolment
from gazecaps.app.recognition.people import load_people
from gazecaps.app.results import Gaze
from gazecaps.app.sources.frame import Frame
from gazecaps.app.sources.names import DEMO_CLIP_PATH
from gazecaps.app.ui.gaze_marker import BubbleWindow, GazeMarker
from gazecaps.app.ui.settings import SettingsStore
from tests.app.calibration.simulation import GRID_PX, fit_simulated_profile, simulate_samples


def open_settings(window):
    window.action_registry["settings"].trigger()
    return QApplication.activeModalWidget()


def test_welcome_page_starts_demo_from_keyboard(open_window, wait_until, qtbot):
    window = open_window("97")
    wait_until(window.welcome_page.isVisible)
    assert "amera 97" in window.welcome_page.error_label.text()
    demo_button = window.welcome_page.buttons[0]
    demo_button.setFocus()
    qtbot.keyClick(demo_button, Qt.Key.Key_Space)
    wait_until(lambda: window.video_view.isVisible() and window.video_view.result)
    assert not window.banner.isVisible()


def test_declined_calibration_prompt_is_not_shown_again(open_window, wait_until, fake_camera):
    first_window = open_window("0")
    wait_until(first_window.banner.isVisible)
    first_window.banner.buttons["No, thanks"].click()
    first_window.close()
    second_window = open_window("0")
    view = second_window.video_view
    wait_until(lambda: view.result and view.result.frame.time_s > 1)
    assert not second_window.banner.isVisible()


def test_top_up_is_offered_once_for_profile_without_samples_from_today(
    open_window, wait_until, fake_camera, monkeypatch
):
    monkeypatch.setattr(ApplicationController, "_select_primary_profile", lambda *_: None)
    window = open_window("0")
    controller = window.controller
    controller.profile = fit_simulated_profile(simulate_samples(GRID_PX))
    wait_until(window.banner.isVisible)
    assert "images of your eyes" in window.banner.label.text()
    window.banner.buttons["Not now"].click()
    controller.state_changed.emit()
    assert not window.banner.isVisible()


def test_face_panel_shows_gaze_and_stops_updating_while_hidden(
    open_window, wait_until, qtbot, fake_camera
):
    def get_plotted_yaw_deg():
        return panel.curves[1].getData()[1]

    window = open_window("0")
    assert window.face_panel is None
    qtbot.keyClick(window, "e")
    panel = window.face_panel
    wait_until(lambda: panel.cards and len(get_plotted_yaw_deg()) > 10)
    card = panel.cards[0]
    yaw_deg = window.video_view.result.primary.gaze.yaw_deg
    assert get_plotted_yaw_deg()[-1] == pytest.approx(yaw_deg, abs=1)
    assert float(card.values[0].text().split()[1][:-1]) == pytest.approx(yaw_deg, abs=1.5)
    assert card.title.text() == "Face 0"
    assert not card.eyes.pixmap().isNull()

    qtbot.keyClick(window, "e")
    point_count = len(get_plotted_yaw_deg())
    qtbot.wait(500)
    assert len(get_plotted_yaw_deg()) == point_count


def test_settings_apply_immediately_and_persist(open_window, wait_until, fake_camera):
    def assert_settings_applied(window):
        view = window.video_view
        wait_until(lambda: view.result)
        assert view.result.camera.focal_px[0] == pytest.approx(320)
        assert view.overlay_style.colour == (255, 255, 255)
        assert window.player.smoothing_strength == 2
        assert fake_camera.settings[cv2.CAP_PROP_FRAME_WIDTH] == 640
        window.controller.open_sources([str(DEMO_CLIP_PATH)])
        wait_until(lambda: view.result)
        assert view.result.camera.focal_px[0] > 500  # The field of view is not applied to files.
        window.close()

    first_window = open_window("0")
    wait_until(lambda: first_window.video_view.result)
    dialog = open_settings(first_window)
    dialog.controls["resolution"].setCurrentText("640x480")
    dialog.controls["fov_deg"].setValue(90)
    dialog.controls["arrow_colour"].setCurrentText("White")
    dialog.controls["smoothing"].setValue(2)
    dialog.accept()
    assert_settings_applied(first_window)
    assert_settings_applied(open_window("0"))


def test_settings_offer_named_models_and_reject_invalid_file(
    open_window, fake_camera, session, monkeypatch, tmp_path
):
    invalid_path = tmp_path / "invalid.onnx"
    invalid_path.write_text("not a model")
    monkeypatch.setattr(QFileDialog, "getOpenFileName", lambda *_: (str(invalid_path), ""))
    dialog = open_settings(open_window("0"))
    model_box = dialog.controls["model"]
    labels = [model_box.itemText(index) for index in range(model_box.count())]
    assert labels == ["Default", "fast", "paper", "ONNX file…"]

    model_box.textActivated.emit("ONNX file…")
    dialog.accept()
    assert dialog.isVisible()
    assert "invalid.onnx" in dialog.error_label.text()
    assert session.options.model is None

    model_box.setCurrentText("paper")
    dialog.accept()
    assert session.options.model == resolve_model_path("paper")
    assert SettingsStore().load_preferences().model == "paper"


def test_settings_stored_with_path_of_shipped_model_still_load(
    open_window, wait_until, fake_camera, session, home_directory
):
    (model_path,) = resolve_model_path("fast").parent.glob("*fast-0.1.onnx")
    home_directory.mkdir(exist_ok=True)
    (home_directory / "window.ini").write_text(
        f"[General]\nmodel={model_path.as_posix()}\nresolution=640x480\nzoom=false\nfov_deg=0\n"
    )
    window = open_window("0")
    wait_until(lambda: window.video_view.result)
    assert session.options.model == model_path
    controls = open_settings(window).controls
    assert controls["model"].currentText() == model_path.name
    assert controls["resolution"].currentText() == "640x480"
    assert not controls["zoom"].isChecked()


def test_people_page_enrols_and_forgets_person(open_window, wait_until, fake_camera, monkeypatch):
    monkeypatch.setattr(enrolment, "LIVE_DURATION_S", 1.0)
    monkeypatch.setattr(QMessageBox, "question", lambda *_: QMessageBox.StandardButton.Yes)
    window = open_window("0")
    view = window.video_view
    wait_until(lambda: view.result)
    page = open_settings(window).people_page
    page.name_edit.setText("<i>Ann")
    page.enrol_button.click()
    wait_until(lambda: view.result.primary.person == "<i>Ann")
    assert window.action_registry["recognise"].isChecked()

    page = open_settings(window).people_page
    page.name_list.setCurrentRow(0)
    page.forget_button.click()
    wait_until(lambda: view.result.primary.person is None)
    assert load_people() == []


def test_marker_without_recording_is_reported_as_not_stored(open_window, qtbot, fake_camera):
    window = open_window("0")
    qtbot.keyClick(window, "3")
    assert "not stored" in window.video_view.notice


def test_recording_shows_timer_and_offers_output_directory(
    open_window, wait_until, qtbot, fake_camera, home_directory, monkeypatch
):
    opened_urls = []
    monkeypatch.setattr(QDesktopServices, "openUrl", opened_urls.append)
    window = open_window("0")
    wait_until(lambda: window.video_view.result)
    qtbot.keyClick(window, "r")
    wait_until(lambda: "0:01" in window.recording_label.text())
    qtbot.keyClick(window, "r")
    window.banner.buttons["Open directory"].click()
    assert [url.toLocalFile() for url in opened_urls] == [(home_directory / "captures").as_posix()]


def test_pointer_action_stays_unchecked_without_profile(open_window, qtbot, fake_camera):
    window = open_window("0")
    qtbot.keyClick(window, "g")
    assert "needs a calibration profile" in window.video_view.notice
    assert not window.action_registry["pointer"].isChecked()
    assert window.controller.pointer is None


def test_controls_have_accessible_name_tab_focus_and_unclipped_text(open_window, wait_until, qtbot):
    window = open_window(DEMO_CLIP_PATH, DEMO_CLIP_PATH)
    window.resize(860, 480)  # 90% of a 1080p screen at 200% scaling.
    window.action_registry["panel"].trigger()
    wait_until(lambda: window.face_panel.cards and "FPS" in window.metrics_label.text())
    dialog = open_settings(window)
    widget_types = (QAbstractButton, QAbstractSlider, QAbstractSpinBox, QComboBox, QLabel)
    control_count = 0
    for page_index in range(dialog.tabs.count()):
        dialog.tabs.setCurrentIndex(page_index)
        qtbot.wait(20)
        for widget in window.findChildren(widget_types):
            if not widget.isVisible() or isinstance(widget, QScrollBar):
                continue
            text = widget.text() if hasattr(widget, "text") else ""
            is_label = isinstance(widget, QLabel)
            if not is_label:
                control_count += 1
                assert widget.accessibleName() or text
                assert widget.focusPolicy().value & Qt.FocusPolicy.TabFocus.value
            if text and not (is_label and widget.wordWrap()):
                assert widget.width() >= widget.sizeHint().width(), text
    assert control_count > 60
    assert (window.width(), window.height()) == (860, 480)


def test_arrows_fade_with_expected_error_and_have_minimum_size(pipeline, demo_frames):
    def compute_overlay_difference(image, expected_error_deg):
        result = pipeline(Frame(image, still=True))
        face = result.faces[0]
        face = replace(face, gaze=Gaze(face.gaze.direction_cam, expected_error_deg))
        return cv2.absdiff(annotate_frame(result.replace_faces([face])), image).sum(axis=2)

    near_image = demo_frames[50].image
    uncertain_total = compute_overlay_difference(near_image, 20).sum()
    confident_total = compute_overlay_difference(near_image, 4).sum()
    assert 0.2 < uncertain_total / confident_total < 0.7

    small_image = cv2.resize(near_image, (240, 180))
    far_image = cv2.copyMakeBorder(small_image, 270, 270, 520, 520, cv2.BORDER_REPLICATE)
    assert (compute_overlay_difference(far_image, 4) > 60).sum() > 400


def test_stronger_smoothing_reduces_jitter():
    def measure_jitter(strength):
        smoother = GazeSmoother(strength)
        directions = np.random.default_rng(0).normal((0, 0, -1), 0.01, (900, 3))
        return np.std([smoother(value, index / 30)[0] for index, value in enumerate(directions)])

    assert measure_jitter(0.25) > 1.3 * measure_jitter(1) > 1.6 * measure_jitter(3)


def test_bubble_window_draws_ring_on_chroma_key_colour(qtbot):
    user = SimulatedUser((1600, 900))
    user.frame_count = 10  # After the first blink.
    marker = GazeMarker((1600, 900), 1, "#ff0000")
    marker.add_result(user.generate_result(np.zeros(2)))
    window = BubbleWindow(marker)
    qtbot.addWidget(window)
    window.show_marker(marker)
    screenshot = window.grab().toImage()
    centre = marker.locate_dot(window.rect().toRectF()).toPoint()
    assert screenshot.pixelColor(5, 5) == screenshot.pixelColor(centre) == QColor("#00ff00")
    assert screenshot.pixelColor(centre.x() + 33, centre.y()) == QColor("#ff0000")
