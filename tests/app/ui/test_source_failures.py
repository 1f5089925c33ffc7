"""Cameras and streams that fail while the main window is open."""

import threading

import cv2
import pytest

from gazecaps.app.sources import reconnecting, video
from tests.helpers import FakeCapture, read_frame_times, read_rows, serve_mjpeg

STALLED_MESSAGE = "No new frames"
RETRY_MESSAGE = "Trying again"


@pytest.fixture(autouse=True)
def short_retry_interval(monkeypatch):
    monkeypatch.setattr("gazecaps.app.session.player._RETRY_INTERVAL_S", 0.3)


def is_tracking(window):
    view = window.video_view
    return view.result and view.result.faces and not view.message


def test_playback_resumes_after_camera_is_reconnected(open_window, wait_until, fake_camera):
    window = open_window("0")
    wait_until(lambda: is_tracking(window))
    fake_camera.frames = 0
    wait_until(lambda: RETRY_MESSAGE in window.video_view.message)
    fake_camera.frames = 10**6
    wait_until(lambda: is_tracking(window))


def test_busy_camera_is_retried_until_it_delivers_frames(open_window, wait_until, fake_camera):
    fake_camera.frames = 0
    window = open_window("0")
    wait_until(lambda: "Close other programs" in window.video_view.message)
    fake_camera.frames = 10**6
    wait_until(lambda: is_tracking(window))


def test_reconnection_finds_camera_by_name_after_its_index_changes(
    open_window, wait_until, monkeypatch, portrait
):
    camera_names = {0: "Desk camera"}
    captures = []
    opened_indices = []

    def open_capture(index, _backend):
        opened_indices.append(index)
        captures.append(FakeCapture(portrait))
        return captures[-1]

    monkeypatch.setattr(reconnecting, "list_cameras", camera_names.copy)
    monkeypatch.setattr(cv2, "VideoCapture", open_capture)
    window = open_window("0")
    wait_until(lambda: is_tracking(window))
    camera_names[0] = "Door camera"
    captures[0].frames = 0
    wait_until(lambda: "Desk camera is unplugged" in window.video_view.message)
    camera_names[2] = "Desk camera"
    wait_until(lambda: is_tracking(window))
    assert opened_indices == [0, 2]


def test_stalled_camera_is_reported_and_does_not_block_closing(
    open_window, wait_until, fake_camera
):
    window = open_window("0")
    wait_until(lambda: is_tracking(window))
    unblocked = threading.Event()
    read_frame = fake_camera.read
    fake_camera.read = lambda: unblocked.wait() and read_frame()
    wait_until(lambda: STALLED_MESSAGE in window.video_view.message)
    unblocked.set()
    wait_until(lambda: is_tracking(window))
    unblocked.clear()
    wait_until(lambda: STALLED_MESSAGE in window.video_view.message)
    assert window.close()
    unblocked.set()


def test_status_bar_attributes_low_frame_rate_to_camera(open_window, wait_until, fake_camera):
    fake_camera.period_s = 0.2
    window = open_window("0")
    wait_until(lambda: "FPS (limited by the camera)" in window.metrics_label.text())


def test_recording_continues_across_stream_stall_disconnect_and_resize(
    open_window, wait_until, qtbot, monkeypatch, portrait, home_directory, capfd
):
    monkeypatch.setattr(video, "STREAM_TIMEOUT_S", 3.0)
    served_image = portrait
    stall_requested = threading.Event()
    test_finished = threading.Event()

    def generate_images():
        while (image := served_image) is not None:
            if stall_requested.is_set():
                stall_requested.clear()
                test_finished.wait()
                return
            yield image

    with serve_mjpeg(script=generate_images) as port:
        window = open_window(f"http://me:secret@127.0.0.1:{port}/video?key=secret")
        view = window.video_view
        wait_until(lambda: is_tracking(window))
        qtbot.keyClick(window, "r")
        stall_requested.set()
        wait_until(lambda: STALLED_MESSAGE in view.message)
        wait_until(lambda: RETRY_MESSAGE in view.message)
        wait_until(lambda: is_tracking(window))
        served_image = cv2.resize(portrait, (960, 720))
        wait_until(lambda: is_tracking(window) and view.result.frame.pixels.shape[0] == 720)
        served_image = None
        wait_until(lambda: RETRY_MESSAGE in view.message)
        assert "secret" not in view.message + window.windowTitle()
        served_image = portrait
        wait_until(lambda: is_tracking(window))
        window.close()
        test_finished.set()

    (table_path,) = home_directory.glob("captures/*[0-9].csv")
    rows = read_rows(table_path)
    for column in ("frame", "time_s"):
        values = [float(row[column]) for row in rows]
        assert values == sorted(set(values))
    assert len(read_frame_times(table_path.with_suffix(".mp4"))) == len(rows)
    written_paths = [path for path in home_directory.rglob("*") if path.is_file()]
    assert not any(b"secret" in path.read_bytes() for path in written_paths)
    assert "secret" not in "".join(capfd.readouterr())


@pytest.mark.parametrize(
    "arguments",
    [
        "track rtsp:/me:secret@127.0.0.1/a --csv o.csv",
        "run a.mp4 rtsp://me:secret@127.0.0.1/a",
        "plot http://127.0.0.1/a;Password=secret",
        "plot http://127.0.0.1/a?user=me&pwd=P@secret",
        "plot rtsp://me:secret#1@127.0.0.1/a",
        "track me:secret@127.0.0.1/a --csv o.csv",
    ],
)
def test_usage_errors_redact_url_passwords(run_cli, arguments):
    exit_status, _, (error,) = run_cli(*arguments.split())
    assert exit_status != 0
    assert "127.0.0.1" in error
    assert "secret" not in error
