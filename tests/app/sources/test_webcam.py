"""Cameras: OpenCV's real V4L2 backend on an emulated device, and mocks of other platforms."""

import itertools
import json
import os
import subprocess
import sys
import threading
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import av
import cv2
import pytest

from gazecaps.app.errors import SourceError
from gazecaps.app.sources import webcam
from gazecaps.app.sources.names import open_source
from gazecaps.app.sources.prefetching import prefetch_frames
from tests.helpers import MAIN_COMMAND, FakeCapture, read_rows, stream_rows_from_window

CORRUPT_BUFFER_FAULTS = {"CAM_EMPTY": "10", "CAM_CUT": "15", "CAM_HEADLESS": "20"}
PRINT_FRAME_INDICES_SCRIPT = """
from itertools import islice
from gazecaps.app.sources.webcam import WebcamSource
with WebcamSource(0) as source:
    print([frame.index for frame in islice(source, 27)])
"""


@pytest.fixture(scope="module")
def v4l2_environment(tmp_path_factory, demo_frames):
    """Environment variables that give a subprocess an emulated camera at /dev/video0."""
    if sys.platform != "linux":
        pytest.skip("The camera emulator needs V4L2 and LD_PRELOAD")
    source_path = Path(os.environ.get("GAZECAPS_FAKE_CAMERA", ""))
    if not source_path.is_file():
        pytest.skip("GAZECAPS_FAKE_CAMERA does not name the emulator's source")
    directory = tmp_path_factory.mktemp("camera")
    library_path = directory / "camera.so"
    subprocess.run(["cc", "-w", "-shared", "-fPIC", "-o", library_path, source_path], check=True)
    for number, frame in enumerate(demo_frames[40:70], start=1):
        image_720p = cv2.copyMakeBorder(frame.image, 120, 120, 320, 320, cv2.BORDER_REPLICATE)
        cv2.imwrite(str(directory / f"{number}.jpg"), image_720p)
    return {"LD_PRELOAD": str(library_path), "CAM_DIR": str(directory)}


@pytest.fixture
def mock_platform(monkeypatch, portrait):
    """A function that mocks `sys.platform`, one capture and the camera list, and returns the mocks.

    `backends` records the backend argument of each call to open or list cameras.
    """

    def install_mocks(platform):
        mocks = SimpleNamespace(
            capture=FakeCapture(portrait),
            cameras=[SimpleNamespace(index=0, name="Desk camera", path="id-0")],
            backends=[],
        )

        def open_capture(_index, backend):
            mocks.backends.append(backend)
            return mocks.capture

        def enumerate_cameras(backend):
            mocks.backends.append(backend)
            return mocks.cameras

        monkeypatch.setattr(webcam, "sys", SimpleNamespace(platform=platform))
        monkeypatch.setattr(cv2, "VideoCapture", open_capture)
        enumeration_module = SimpleNamespace(enumerate_cameras=enumerate_cameras)
        monkeypatch.setitem(sys.modules, "cv2_enumerate_cameras", enumeration_module)
        return mocks

    return install_mocks


def mock_avfoundation(monkeypatch, **device_methods):
    device_class = SimpleNamespace(**device_methods)
    framework = SimpleNamespace(AVCaptureDevice=device_class, AVMediaTypeVideo="vide")
    monkeypatch.setitem(sys.modules, "AVFoundation", framework)


def run_track_on_camera(directory, environment):
    command = [*MAIN_COMMAND, "track", "0", "--csv", "o.csv", "--duration", "1.5"]
    return subprocess.run(
        command, cwd=directory, env=os.environ | environment, capture_output=True, text=True
    )


def test_corrupt_buffers_are_dropped_individually(v4l2_environment):
    output = subprocess.check_output(
        [sys.executable, "-c", PRINT_FRAME_INDICES_SCRIPT],
        cwd=Path(MAIN_COMMAND[1]).parent,
        env=os.environ | v4l2_environment | CORRUPT_BUFFER_FAULTS,
    )
    # OpenCV discards the device's first buffer, so each index is one lower.
    assert json.loads(output) == [index for index in range(30) if index not in (9, 14, 19)]


def test_track_ignores_corrupt_buffers(v4l2_environment, tmp_path):
    process = run_track_on_camera(tmp_path, v4l2_environment | CORRUPT_BUFFER_FAULTS)
    assert (process.returncode, process.stderr) == (0, "")
    assert {row["face_id"] for row in read_rows(tmp_path / "o.csv")} == {"0"}


@pytest.mark.parametrize(
    ("fault", "message"), [({"CAM_UNPLUG": "12"}, "stopped sending"), ({"CAM_BUSY": "1"}, "Close")]
)
def test_unplugged_or_busy_camera_gives_one_error_line(v4l2_environment, tmp_path, fault, message):
    process = run_track_on_camera(tmp_path, v4l2_environment | fault)
    assert process.returncode == 1
    (error,) = process.stderr.splitlines()
    assert message in error


def test_window_tracks_v4l2_camera(v4l2_environment, tmp_path):
    rows = stream_rows_from_window(tmp_path, "0", **v4l2_environment, CAM_EMPTY="5")
    assert [row["eye_x_px"] for row in rows] == pytest.approx([640] * 20, abs=40)


def test_slow_consumer_receives_newest_frame(mock_platform):
    capture = mock_platform("linux").capture
    capture.frames = 8
    with closing(prefetch_frames(open_source("0"))) as frames:
        next(frames)
        while not capture.released:
            time.sleep(0.01)
        assert next(frames).index == 7
        with pytest.raises(SourceError, match="stopped sending"):
            next(frames)


def test_camera_without_frames_raises_timeout_error(mock_platform, monkeypatch):
    mock_platform("linux").capture.frames = 0
    monkeypatch.setattr(webcam, "_READ_TIMEOUT_S", 0.1)
    with pytest.raises(SourceError, match="Close other programs"):
        list(prefetch_frames(open_source("0")))


def test_frozen_camera_gives_repeated_frames(mock_platform):
    capture = mock_platform("linux").capture
    with open_source("0") as source:
        frames = iter(source)
        assert not any(frame.repeated for frame in itertools.islice(frames, 6))
        capture.is_frozen = True
        assert all(frame.repeated for frame in itertools.islice(frames, 3, 8))


def test_camera_is_released_before_reopening(mock_platform, monkeypatch, portrait):
    first_capture = mock_platform("win32").capture
    first_source = webcam.WebcamSource(0)
    released_at_open = []

    def open_second_capture(*_):
        released_at_open.append(first_capture.released)
        return FakeCapture(portrait)

    monkeypatch.setattr(cv2, "VideoCapture", open_second_capture)
    threading.Timer(0.1, first_source.close).start()
    webcam.WebcamSource(0).close()
    assert released_at_open == [True]


def test_opening_unreleased_camera_times_out(mock_platform, monkeypatch):
    mock_platform("win32")
    monkeypatch.setattr(webcam, "_RELEASE_TIMEOUT_S", 0.01)
    with webcam.WebcamSource(0), pytest.raises(SourceError, match="still open"):
        webcam.WebcamSource(0)


def test_linux_sets_mjpg_first(mock_platform):
    capture = mock_platform("linux").capture
    webcam.WebcamSource(0).close()
    first_setting = next(iter(capture.settings.items()))
    assert first_setting == (cv2.CAP_PROP_FOURCC, cv2.VideoWriter.fourcc(*"MJPG"))


def test_windows_uses_directshow_and_sets_mjpg_last(mock_platform):
    mocks = mock_platform("win32")
    with webcam.WebcamSource(0) as source:
        assert next(iter(source)).device == "Desk camera"
    assert set(mocks.backends) == {cv2.CAP_DSHOW}
    assert list(mocks.capture.settings)[-1] == cv2.CAP_PROP_FOURCC


def test_tracking_runs_when_enumeration_package_fails_to_import(tmp_path, portrait):
    (tmp_path / "cv2_enumerate_cameras.py").write_text("raise ModuleNotFoundError('_backend')")
    cv2.imwrite(str(tmp_path / "face.png"), portrait)
    command = [*MAIN_COMMAND, "track", "face.png", "--csv", "o.csv"]
    subprocess.run(
        command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path)}, check=True
    )
    assert len(read_rows(tmp_path / "o.csv")) == 1


def test_windows_on_arm_lists_cameras_through_ffmpeg(mock_platform, monkeypatch):
    mock_platform("win32")
    monkeypatch.setitem(sys.modules, "cv2_enumerate_cameras", None)
    devices = [
        SimpleNamespace(description="Front", media_types=["video"]),
        SimpleNamespace(description="Rear", media_types=["video"]),
        SimpleNamespace(description="Microphone", media_types=["audio"]),
    ]
    monkeypatch.setattr(av, "enumerate_input_devices", {"dshow": devices}.get)
    assert webcam.list_cameras() == {0: "Front", 1: "Rear"}


@pytest.mark.parametrize(("default_id", "expected_index"), [("id-1", 1), (None, 0)])
def test_macos_prefers_system_default_camera(
    mock_platform, monkeypatch, default_id, expected_index
):
    mock_platform("darwin").cameras.append(SimpleNamespace(index=1, name="Built-in", path="id-1"))
    default_device = SimpleNamespace(uniqueID=lambda: default_id) if default_id else None
    mock_avfoundation(monkeypatch, defaultDeviceWithMediaType_=lambda _: default_device)
    assert webcam.get_default_camera_index() == expected_index


@pytest.mark.parametrize("is_granted", [True, False])
def test_macos_waits_for_permission_and_first_frame(mock_platform, monkeypatch, is_granted):
    mocks = mock_platform("darwin")
    backends_before_answer = []

    def request_access(_media_type, on_answer):
        def send_answer():
            backends_before_answer.extend(mocks.backends)
            on_answer(is_granted)

        threading.Timer(0.2, send_answer).start()

    mock_avfoundation(monkeypatch, requestAccessForMediaType_completionHandler_=request_access)
    monkeypatch.setattr(webcam, "_READ_TIMEOUT_S", 0.01)
    read_results = iter([(False, None)] * 8 + [(True, mocks.capture.image)])
    mocks.capture.read = lambda: next(read_results)
    if is_granted:
        with webcam.WebcamSource(0) as source:
            assert next(iter(source)).index == 0
    else:
        with pytest.raises(SourceError, match="System Settings"):
            webcam.WebcamSource(0)
    assert not backends_before_answer
