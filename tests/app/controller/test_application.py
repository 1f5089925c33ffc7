"""ApplicationController, with a fake desktop and a rendered subject. No test here imports Qt."""

import shutil
import subprocess
import sys
from dataclasses import replace
from datetime import date, timedelta
from pathlib import Path

import cv2
import numpy as np
import pytest

from gazecaps.app.calibration import routine
from gazecaps.app.calibration.store import ProfileStore
from gazecaps.app.controller.application import ApplicationController
from gazecaps.app.controller.live_calibration import CalibrationCommand, CalibrationPhase
from gazecaps.app.controller.pointer import PointerCommand
from gazecaps.app.errors import GazeCapsError
from gazecaps.app.gaze.estimator import get_default_estimator
from gazecaps.app.gaze.model import DEFAULT_MODEL_PATH
from gazecaps.app.pointer.control import PointerMode
from gazecaps.app.recognition import enrolment
from gazecaps.app.session.options import SessionOptions
from gazecaps.app.session.session import Session
from gazecaps.app.sources.names import DEMO_CLIP_PATH
from tests.app.controller.fakes import (
    SCREEN_SIZE_PX,
    FakeDesktop,
    FakePreferenceStore,
    RenderedCamera,
)
from tests.helpers import FakeCapture, read_rows

SHORT_ROUTINE = [routine.RoutineStep(1.1, (x, y)) for y in (0.1, 0.5, 0.9) for x in (0.1, 0.5, 0.9)]


class Application:
    """A controller that plays camera 0, with its fakes and the messages that it has posted."""

    def __init__(self, camera=None, **preferences):
        estimators = {DEFAULT_MODEL_PATH: get_default_estimator()}
        self.session = Session(SessionOptions(device="cpu"), estimators=estimators)
        self.desktop = FakeDesktop()
        self.store = FakePreferenceStore(**preferences)
        self.controller = ApplicationController(self.session, self.desktop, self.store)
        self.messages = []
        self.controller.message_posted.connect(self.messages.append)
        if camera:
            camera.get_calibration = lambda: self.controller.calibration
        self.controller.start_playback(["0"])
        self.wait_for_frames()

    def wait_for_frames(self, count=1):
        results = []
        self.controller.result_received.connect(results.append)
        self.desktop.wait_until(lambda: len(results) >= count)

    def wait_for_calibration_outcome(self):
        calibration = self.controller.calibration
        calibration.execute_command(CalibrationCommand.START)  # Skips the countdown.
        final_phases = (CalibrationPhase.REVIEWING, CalibrationPhase.CLOSED)
        self.desktop.wait_until(lambda: calibration.phase in final_phases)
        return calibration

    def measure_gaze_x(self):
        """Return the horizontal gaze position in screen widths, once the smoothing has settled."""
        self.wait_for_frames(12)
        self.desktop.wait_until(lambda: self.controller.current_result.primary.gaze)
        return self.controller.current_result.primary.screen_px[0] / SCREEN_SIZE_PX[0]

    def click_until_learnt(self):
        def click_centre():
            self.desktop.on_click(*np.divide(SCREEN_SIZE_PX, 2))
            return self.controller.click_learner.click_count

        self.desktop.wait_until(click_centre)


@pytest.fixture(scope="module")
def profiles_directory(tmp_path_factory):
    """The profiles directory after a live calibration of the profile "Ann" at 640x480."""
    home_directory = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("GAZECAPS_HOME", str(home_directory))
        monkeypatch.setattr(routine, "build_calibration_steps", lambda _: SHORT_ROUTINE)
        application = Application(RenderedCamera().install(monkeypatch), profile="Ann")
        application.controller.start_calibration()
        application.wait_for_calibration_outcome().execute_command(CalibrationCommand.KEEP)
        application.controller.close()
    return home_directory / "profiles"


@pytest.fixture
def camera(monkeypatch):
    monkeypatch.setattr(routine, "build_calibration_steps", lambda _: SHORT_ROUTINE)
    return RenderedCamera().install(monkeypatch)


@pytest.fixture
def start_application():
    applications = []

    def create_application(camera=None, **preferences):
        applications.append(Application(camera, **preferences))
        return applications[-1]

    yield create_application
    for application in applications:
        application.controller.close()


@pytest.fixture
def calibrated_app(profiles_directory, home_directory, camera, start_application):
    """An application that uses the profile "Ann"."""
    shutil.copytree(profiles_directory, home_directory / "profiles")
    return start_application(camera, profile="Ann")


def read_profile_files(home_directory):
    return {path.name: path.read_bytes() for path in home_directory.glob("profiles/Ann.*")}


def test_controller_and_its_tests_do_not_import_qt():
    script = (
        "import sys, tests.app.conftest, tests.app.controller.test_application\n"
        "import tests.app.controller.test_preferences\n"
        "print([name for name in sys.modules if 'Qt' in name])"
    )
    repository_root = Path(__file__).parents[3]
    output = subprocess.check_output([sys.executable, "-c", script], cwd=repository_root, text=True)
    assert output.strip() == "[]"


def test_features_that_need_a_profile_stay_off_without_one(start_application, camera):
    application = start_application(camera)
    controller = application.controller
    controller.set_pointer_enabled(True)
    controller.set_click_learning_enabled(True)
    controller.start_drift_correction()
    assert not controller.pointer_enabled
    assert not controller.click_learning_enabled
    assert controller.calibration is None
    assert ["needs a calibration profile" in text for text in application.messages] == [True] * 3


def test_camera_is_opened_at_profile_resolution_instead_of_preferred_one(calibrated_app, camera):
    assert calibrated_app.store.preferences.resolution == "1280x720"
    assert camera.requested_sizes_wh == [(640, 480)]
    calibrated_app.controller.start_calibration()
    calibrated_app.desktop.wait_until(lambda: len(camera.requested_sizes_wh) == 2)
    assert camera.requested_sizes_wh[1] == (1280, 720)


def test_camera_is_opened_at_resolution_of_enrolled_persons_profile(
    calibrated_app, camera, monkeypatch
):
    monkeypatch.setattr(enrolment, "LIVE_DURATION_S", 1.0)
    controller = calibrated_app.controller
    controller.apply_preferences(replace(controller.preferences, profile="default"))
    calibrated_app.wait_for_frames()
    assert camera.requested_sizes_wh[-1] == (1280, 720)
    controller.start_enrolment("Ann")
    calibrated_app.desktop.wait_until(lambda: controller.profile)
    calibrated_app.wait_for_frames()
    assert camera.requested_sizes_wh[-1] == (640, 480)


def test_camera_is_released_before_it_is_opened_again(start_application, monkeypatch, portrait):
    captures = []
    open_capture_counts = []

    def open_capture(*_):
        open_capture_counts.append(sum(not capture.released for capture in captures))
        captures.append(FakeCapture(portrait))
        captures[-1].period_s = 0.2
        return captures[-1]

    monkeypatch.setattr(cv2, "VideoCapture", open_capture)
    application = start_application()
    controller = application.controller
    controller.open_sources(["0"])
    application.wait_for_frames()
    controller.apply_preferences(replace(controller.preferences, resolution="640x480"))
    application.wait_for_frames()
    controller.start_calibration()
    application.desktop.wait_until(lambda: controller.calibration.latest_result)
    controller.calibration.close()
    application.wait_for_frames()
    assert open_capture_counts == [0] * 5


def test_drift_correction_is_rejected_if_gaze_does_not_follow_targets(
    calibrated_app, camera, home_directory
):
    files_before = read_profile_files(home_directory)
    camera.follows_targets = False
    camera.idle_point = (0.3, 0.5)
    calibrated_app.controller.start_drift_correction()
    calibration = calibrated_app.wait_for_calibration_outcome()
    assert "did not follow the targets" in calibration.message
    calibration.execute_command(CalibrationCommand.CANCEL)
    assert read_profile_files(home_directory) == files_before
    assert calibrated_app.measure_gaze_x() == pytest.approx(0.3, abs=0.05)


def test_drift_correction_removes_offset_and_undo_restores_it(calibrated_app, camera):
    controller = calibrated_app.controller
    camera.drift_x = -0.15
    drifted_x = calibrated_app.measure_gaze_x()
    assert drifted_x == pytest.approx(0.35, abs=0.05)
    controller.start_drift_correction()
    calibrated_app.wait_for_calibration_outcome()
    assert calibrated_app.measure_gaze_x() == pytest.approx(0.5, abs=0.05)
    controller.undo_drift_correction()
    assert calibrated_app.measure_gaze_x() == pytest.approx(drifted_x, abs=0.02)
    assert not ProfileStore().load_profile("Ann").has_drift_correction


def test_improve_adds_samples_only_when_result_is_kept(calibrated_app):
    store = ProfileStore()
    controller = calibrated_app.controller
    initial_count = len(store.load_samples(controller.profile))
    controller.improve_calibration()
    calibration = calibrated_app.wait_for_calibration_outcome()
    assert len(store.load_samples(calibration.profile)) == initial_count
    calibration.execute_command(CalibrationCommand.KEEP)
    assert len(store.load_samples(controller.profile)) > 1.5 * initial_count


def test_recalibration_keeps_mirroring_and_eye_of_current_profile(start_application, camera):
    camera.mirrored = True
    application = start_application(camera, camera_mirrored=True, eye="left")
    controller = application.controller
    for _ in range(2):
        controller.start_calibration()
        application.wait_for_calibration_outcome().execute_command(CalibrationCommand.KEEP)
        assert controller.profile.capture.framing.mirror
        assert controller.profile.eye == "left"
        controller.apply_preferences(replace(controller.preferences, camera_mirrored=False, eye=""))
        application.wait_for_frames()


def test_disabling_click_learning_saves_pending_clicks(calibrated_app):
    store = ProfileStore()
    controller = calibrated_app.controller
    initial_count = len(store.load_samples(controller.profile))
    controller.set_click_learning_enabled(True)
    calibrated_app.click_until_learnt()
    controller.set_click_learning_enabled(False)
    assert len(store.load_samples(controller.profile)) > initial_count
    assert calibrated_app.desktop.on_click is None


def test_forget_person_is_not_undone_by_pending_clicks(calibrated_app, monkeypatch, home_directory):
    monkeypatch.setattr(enrolment, "LIVE_DURATION_S", 1.0)
    controller = calibrated_app.controller
    controller.start_enrolment("Ann")
    calibrated_app.desktop.wait_until(lambda: controller.recognition_enabled)
    controller.set_click_learning_enabled(True)
    calibrated_app.click_until_learnt()
    controller.forget_person("ann")
    calibrated_app.wait_for_frames()
    assert controller.profile is None
    controller.close()
    assert [*home_directory.rglob("*.npz"), *home_directory.rglob("*.json")] == []


def test_pointer_follows_gaze_and_obeys_bar_buttons(calibrated_app, camera):
    controller = calibrated_app.controller
    camera.idle_point = (0.2, 0.8)
    calibrated_app.wait_for_frames(12)
    controller.set_pointer_enabled(True)
    device = controller.pointer.device
    calibrated_app.desktop.wait_until(lambda: device.cursor_positions_px)
    assert device.cursor_positions_px[-1] / SCREEN_SIZE_PX == pytest.approx((0.2, 0.8), abs=0.1)
    device.button_pressed.emit(PointerMode.RIGHT)
    assert controller.pointer.control.mode is PointerMode.RIGHT
    device.button_pressed.emit(PointerCommand.STOP)
    assert device.closed
    assert not controller.pointer_enabled


def test_paused_pointer_is_still_paused_after_calibration(calibrated_app):
    controller = calibrated_app.controller
    controller.set_pointer_enabled(True)
    controller.pointer.device.button_pressed.emit(PointerCommand.PAUSE)
    controller.pointer.device.button_pressed.emit(PointerCommand.CALIBRATE)
    assert controller.pointer is None
    assert controller.calibration.options.hands_free
    controller.calibration.close()
    assert controller.pointer.control.paused


def test_opening_file_disables_pointer_and_stored_profile(calibrated_app):
    controller = calibrated_app.controller
    controller.set_pointer_enabled(True)
    controller.open_sources([str(DEMO_CLIP_PATH)])
    assert not controller.pointer_enabled
    assert controller.profile is None


def test_recording_blocks_tracking_changes_and_keeps_last_marker(
    start_application, camera, home_directory
):
    application = start_application(camera)
    controller = application.controller
    controller.start_recording([])
    application.wait_for_frames(3)
    with pytest.raises(GazeCapsError, match="Stop the recording"):
        controller.apply_preferences(replace(controller.preferences, fov_deg=90))
    assert application.store.preferences.fov_deg == 0
    controller.player.set_paused(True)
    controller.add_marker("last")
    controller.stop_recording()
    (events_path,) = home_directory.glob("captures/*-events.csv")
    assert [row["kind"] for row in read_rows(events_path)].count("marker") == 1


def test_top_up_is_due_on_next_day_and_is_stored_only_when_kept(
    calibrated_app, home_directory, monkeypatch
):
    class NextDay(date):
        @classmethod
        def today(cls):
            return date.today() + timedelta(days=1)

    controller = calibrated_app.controller
    assert not controller.is_top_up_due
    for module_name in ("controller.application", "calibration.targets"):
        monkeypatch.setattr(f"gazecaps.app.{module_name}.date", NextDay)
    assert controller.is_top_up_due

    stored_files = read_profile_files(home_directory)
    controller.improve_calibration(top_up=True)
    calibration = calibrated_app.wait_for_calibration_outcome()
    assert read_profile_files(home_directory) == stored_files
    calibration.execute_command(CalibrationCommand.KEEP)
    assert not controller.is_top_up_due
    assert len(set(ProfileStore().load_samples(controller.profile).day_ordinal)) == 2


def test_click_learning_resumes_at_start_only_with_its_preference(
    calibrated_app, camera, start_application
):
    controller = calibrated_app.controller
    assert controller.click_learner is None
    controller.set_click_learning_enabled(True)
    assert not calibrated_app.store.preferences.learn_from_clicks
    controller.set_click_learning_enabled(False)
    controller.apply_preferences(replace(controller.preferences, learn_from_clicks=True))
    assert controller.click_learner
    assert calibrated_app.store.preferences.learn_from_clicks
    controller.close()

    restarted = start_application(camera, profile="Ann", learn_from_clicks=True).controller
    assert restarted.click_learner
    restarted.apply_preferences(replace(restarted.preferences, learn_from_clicks=False))
    assert restarted.click_learner is None


def test_result_from_before_profile_reload_does_not_clear_profile(calibrated_app):
    controller = calibrated_app.controller
    stale_result = controller.current_result
    assert stale_result.primary
    controller.player.stop(10)
    controller._load_profiles()
    controller._select_primary_profile(stale_result)
    assert controller.profile is not None
