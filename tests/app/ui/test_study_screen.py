import time
from collections import deque
from contextlib import contextmanager
from itertools import count

import cv2
import numpy as np
import pytest
from PyQt6.QtCore import Qt
from PyQt6.QtGui import QColor, QGuiApplication

from gazecaps.app.calibration.options import CalibrationOptions
from gazecaps.app.sources.frame import Frame, Source
from gazecaps.app.sources.names import open_source
from gazecaps.app.study.example import GAZE_GRID_VIDEO, GRID_SIZE, add_sensor_noise
from gazecaps.app.study.stimuli import StimulusIndex
from gazecaps.app.ui.study_screen import StudyScreen
from tests.helpers import read_rows, write_clip

SESSION_TIMEOUT_MS = 300_000
SCREEN_CENTRE = (0.5, 0.5)
STIMULUS_GAZE_POSITION = (0.2, 0.35)


class SimulatedParticipant(Source):
    """A 10 FPS camera whose subject follows the targets, and fixates each stimulus at top left.

    Its clock advances only after the window has painted the previous frame's result.
    """

    live = True

    def __init__(self):
        self.window = None
        self.paint_count = 0
        self.follows_targets = True

    def __iter__(self):
        with open_source(str(GAZE_GRID_VIDEO)) as source:
            grid_images = [frame.image for frame in source]
        rng = np.random.default_rng(0)
        delayed_positions = deque([SCREEN_CENTRE] * 3, maxlen=3)
        for index in count():
            delayed_positions.append(self.get_gaze_position())
            grid_fractions = (np.array(delayed_positions[0]) - 0.05) / 0.9
            column, row = np.round(grid_fractions * np.subtract(GRID_SIZE, 1)).astype(int)
            image = add_sensor_noise(grid_images[row * GRID_SIZE[0] + column], rng)
            yield Frame(image, "camera 0", index, index / 10, False, "Rendered", time.time())
            self.wait_until_painted(index)

    def get_gaze_position(self):
        content = self.window and self.window.content
        if not (content and self.follows_targets):
            return SCREEN_CENTRE
        kind, target_px = content
        if kind == "trial":
            return STIMULUS_GAZE_POSITION
        return np.divide(target_px, (self.window.width(), self.window.height()))

    def wait_until_painted(self, frame_index):
        paint_count = self.paint_count
        for _ in range(300):
            time.sleep(0.004)
            result = self.window and self.window._target_log.latest_result
            if not result or result.frame.index < frame_index:
                paint_count = self.paint_count
            elif self.paint_count > paint_count:
                return

    def count_paint(self):
        self.paint_count += 1

    def close(self):
        pass


@pytest.fixture
def participant(monkeypatch):
    source = SimulatedParticipant()
    monkeypatch.setattr("gazecaps.app.sources.reconnecting.open_source", lambda *_: source)
    return source


@pytest.fixture
def stimuli(tmp_path):
    (tmp_path / "stimuli").mkdir()
    cv2.imwrite(str(tmp_path / "stimuli/=a.png"), np.full((200, 400, 3), (0, 0, 255), np.uint8))
    images = [np.full((64, 64, 3), 5 * index, np.uint8) for index in range(50)]
    write_clip(tmp_path / "stimuli/b.mp4", images)
    return StimulusIndex(tmp_path).stimuli


@pytest.fixture
def window(qtbot, session, participant, stimuli, tmp_path):
    options = CalibrationOptions(screen_mm=(300, 200))
    screen = QGuiApplication.primaryScreen()
    window = StudyScreen(session, "0", screen, options, tmp_path / "participants/p1", stimuli, 3)
    window._timer.timeout.connect(participant.count_paint)
    qtbot.addWidget(window)
    participant.window = window
    qtbot.waitUntil(lambda: window._target_log.latest_result is not None, timeout=20_000)
    return window


def test_session_stops_at_failed_calibration_and_can_be_restarted(
    window, participant, qtbot, tmp_path
):
    participant.follows_targets = False
    window.start_button.click()
    qtbot.waitUntil(lambda: bool(window.calibration_error), timeout=SESSION_TIMEOUT_MS)
    assert "did not follow" in window.calibration_error
    assert not window.continue_button.isVisible()
    log_path = tmp_path / "participants/p1/log.csv"
    assert {row["kind"] for row in read_rows(log_path)} == {"calibration"}

    failed_row_count = len(read_rows(log_path))
    window.start_button.click()
    assert window.calibration_error == ""
    qtbot.waitUntil(log_path.exists, timeout=SESSION_TIMEOUT_MS)
    assert len(read_rows(log_path)) < failed_row_count / 2


def test_recorded_session_can_be_analysed(window, qtbot, run_cli, tmp_path):
    assert not (tmp_path / "participants").exists()
    window.start_button.click()
    qtbot.waitUntil(lambda: window.content == ("trial", "=a.png"), timeout=SESSION_TIMEOUT_MS)
    screenshot = window.grab().toImage()
    image_top = (window.height() - window.width() // 2) // 2
    assert screenshot.pixelColor(2, image_top - 3) != QColor("red")
    assert screenshot.pixelColor(2, image_top + 3) == QColor("red")
    qtbot.waitUntil(lambda: not window.isVisible(), timeout=SESSION_TIMEOUT_MS)
    assert window.error_message == ""

    log_path = tmp_path / "participants/p1/log.csv"
    trial_rows = [row for row in read_rows(log_path) if row["stimulus"]]
    durations_s = [float(row["end_s"]) - float(row["start_s"]) for row in trial_rows]
    assert durations_s == pytest.approx([3, 2], abs=0.3)
    aoi_lines = ["stimulus,aoi,x_px,y_px,width_px,height_px"]
    aoi_lines += ["=a,in,0,0,200,100", "=a,out,200,0,200,200"]
    (tmp_path / "aois.csv").write_text("\n".join(aoi_lines))
    assert run_cli("study", "analyse", ".")[0] == 0
    (quality,) = read_rows(tmp_path / "results/quality.csv")
    assert float(quality["accuracy_deg"]) < 3
    assert float(quality["drift_deg"]) < 1
    dwell_s = [float(row["dwell_s"]) for row in read_rows(tmp_path / "results/aois.csv")]
    assert dwell_s == pytest.approx([2.8, 0], abs=0.4)


def test_cancelled_session_keeps_recording_and_is_not_replaced(window, qtbot, run_cli, tmp_path):
    window.start_button.click()
    qtbot.waitUntil((tmp_path / "participants/p1/log.csv").exists, timeout=20_000)
    qtbot.keyClick(window, Qt.Key.Key_Escape)
    assert "cancelled" in window.error_message
    with open_source(str(tmp_path / "participants/p1/video.mp4")) as video:
        assert len(list(video)) > 5
    for name, cause in (("P1", "exists"), ("../x", "not a valid directory name")):
        assert cause in run_cli("study", "record", ".", name)[2][0]


def test_record_keeps_display_awake_during_session(stimuli, run_cli, monkeypatch):
    calls = []

    @contextmanager
    def keep_presenting(**_):
        calls.append("acquire")
        yield
        calls.append("release")

    monkeypatch.setattr("wakepy.keep.presenting", keep_presenting)
    monkeypatch.setattr("gazecaps.app.ui.launch.show_study", lambda *_: calls.append("session"))
    assert run_cli("study", "record", ".", "p1", "0")[0] == 0
    assert calls == ["acquire", "session", "release"]
