"""The main window: preview, keyboard commands, captures and stored view options."""

import cv2
import numpy as np
import pytest
from PyQt6.QtCore import Qt
from PyQt6.QtWidgets import QFileDialog

from gazecaps.app.outputs.overlay import OverlayLayer
from gazecaps.app.session.player import PlaybackState
from gazecaps.app.sources.names import DEMO_CLIP_PATH
from tests.app.ui.screenshots import grab_bgra
from tests.helpers import get_gaze_angles_deg, read_frame_times, read_rows, write_clip

ARROW_BGR = (191, 212, 45)


def find_arrow_x(window):
    """Return the x of each arrow pixel, from -1 at the view's left edge to 1 at its right."""
    bgr = grab_bgra(window.video_view)[..., :3]
    _, columns = np.nonzero((bgr == ARROW_BGR).all(axis=2))
    return columns / bgr.shape[1] * 2 - 1


def test_camera_preview_is_mirrored_but_data_is_not(open_window, wait_until, qtbot, fake_camera):
    window = open_window("0")
    wait_until(lambda: window.video_view.result and "FPS" in window.metrics_label.text())
    assert all(word in window.metrics_label.text() for word in ("Camera", "ms", "CPU"))
    assert find_arrow_x(window).mean() > 0.02
    assert get_gaze_angles_deg(window.video_view.result.faces[0])[1] > 10
    qtbot.keyClick(window, "m")
    assert find_arrow_x(window).mean() < -0.02
    qtbot.keyClick(window, "a")
    assert not find_arrow_x(window).size
    window.close()
    assert fake_camera.released


def test_space_pauses_and_resumes_playback(open_window, wait_until, qtbot):
    window = open_window(DEMO_CLIP_PATH)
    view = window.video_view
    wait_until(lambda: view.result)
    qtbot.keyClick(window, Qt.Key.Key_Space)
    qtbot.wait(400)
    paused_index = view.result.frame.index
    qtbot.wait(300)
    assert view.result.frame.index == paused_index
    assert view.message == "Paused"
    qtbot.keyClick(window, Qt.Key.Key_Space)
    wait_until(lambda: view.result.frame.index > paused_index)


def test_each_snapshot_is_saved_with_overlay(
    open_window, wait_until, qtbot, fake_camera, home_directory
):
    window = open_window("0")
    wait_until(lambda: window.video_view.result)
    qtbot.keyClick(window, "s")
    qtbot.keyClick(window, "s")
    snapshot_paths = list(home_directory.glob("captures/*.png"))
    assert len(snapshot_paths) == 2
    changed_pixels = (cv2.imread(str(snapshot_paths[0])) != fake_camera.image).any(axis=2)
    assert 100 < changed_pixels.sum() < 10_000


def test_closing_window_finishes_recording(
    open_window, wait_until, qtbot, fake_camera, home_directory
):
    def count_recorded_rows():
        return sum(len(read_rows(path)) for path in home_directory.glob("captures/*[0-9].csv"))

    window = open_window("0")
    wait_until(lambda: window.video_view.result)
    qtbot.keyClick(window, "r")
    wait_until(lambda: count_recorded_rows() > 10)
    window.close()
    (table_path,) = home_directory.glob("captures/*[0-9].csv")
    times_s = np.array([float(row["time_s"]) for row in read_rows(table_path)])
    video_times_s = read_frame_times(table_path.with_suffix(".mp4"))
    assert video_times_s == pytest.approx(times_s - times_s[0], abs=1e-3)


def test_unwritable_captures_directory_stops_recording_but_not_playback(
    open_window, wait_until, qtbot, fake_camera, home_directory
):
    home_directory.mkdir(exist_ok=True)
    (home_directory / "captures").touch()
    window = open_window("0")
    wait_until(lambda: window.video_view.result)
    qtbot.keyClick(window, "r")
    wait_until(lambda: "The recording stopped" in window.video_view.notice)
    assert not window.action_registry["record"].isChecked()
    assert window.player.status.state is PlaybackState.PLAYING


def test_view_options_persist_between_windows(open_window, wait_until, qtbot):
    first_window = open_window(DEMO_CLIP_PATH)
    for key in "hlnm":
        qtbot.keyClick(first_window, key)
    first_window.close()
    second_window = open_window(DEMO_CLIP_PATH)
    wait_until(lambda: second_window.video_view.result)
    assert set(second_window.video_view.layers) == set(OverlayLayer)
    assert second_window.video_view.mirrored
    assert find_arrow_x(second_window).size


def test_status_message_reports_missing_camera_missing_face_and_end_of_file(
    open_window, wait_until, qtbot, monkeypatch, tmp_path, portrait
):
    window = open_window("97")
    view = window.video_view
    wait_until(lambda: "amera 97" in view.message)
    blank_path = str(tmp_path / "blank.png")
    cv2.imwrite(blank_path, portrait * 0)
    monkeypatch.setattr(QFileDialog, "getOpenFileNames", lambda *_: ([blank_path], ""))
    qtbot.keyClick(window, "o")
    wait_until(lambda: view.message == "No face in view")
    window.controller.open_sources([str(write_clip(tmp_path / "short.mp4", [portrait] * 3))])
    wait_until(lambda: "The end" in view.message)
    assert view.result.frame.index == 2


def test_recorded_tables_and_video_share_one_time_origin(
    open_window, wait_until, fake_camera, home_directory
):
    window = open_window(0)
    view = window.video_view
    wait_until(lambda: view.result and view.result.frame.time_s > 0.5)
    window.action_registry["record"].trigger()
    start_s = view.result.frame.time_s
    wait_until(lambda: view.result.frame.time_s > start_s + 0.3)
    window.action_registry["marker_1"].trigger()
    wait_until(lambda: view.result.frame.time_s > start_s + 0.8)
    window.action_registry["record"].trigger()

    (video_path,) = home_directory.glob("captures/*.mp4")
    times_s = [float(row["time_s"]) for row in read_rows(video_path.with_suffix(".csv"))]
    assert times_s == pytest.approx(read_frame_times(video_path), abs=1e-3)
    events = read_rows(video_path.with_name(f"{video_path.stem}-events.csv"))
    assert {"marker", "fixation"} <= {event["kind"] for event in events}
    for event in events:
        assert 0 <= float(event["start_s"]) <= float(event["end_s"]) <= times_s[-1]


def test_corrupt_settings_fall_back_to_defaults(
    open_window, wait_until, fake_camera, home_directory
):
    home_directory.mkdir(exist_ok=True)
    lines = [
        "[General]",
        "geometry=a, b",
        "arrows=@Size(1 2)",
        "camera=@Rect(1 2 3 4)",
        "mirror_live=@Invalid()",
        "ids=1, 2",
        "arrow_colour=no colour",
        "dwell_s=nan",
    ]
    (home_directory / "window.ini").write_text("\n".join(lines))
    window = open_window(0)
    wait_until(lambda: window.video_view.result)
    assert window.video_view.mirrored
    assert window.video_view.layers == [OverlayLayer.ARROWS]
    assert window.controller.preferences.dwell_s == 0.8
    assert find_arrow_x(window).size
