"""GazeTracker and BackgroundTracker."""

import pickle
import shutil
import subprocess
import sys
import time
from pathlib import Path

import cv2
import numpy as np
import pytest

from gazecaps import GazeCapsError, GazeTracker
from gazecaps.app.sources.names import DEMO_CLIP_PATH
from gazecaps.models.weights import WEIGHTS_DIRECTORY
from tests.helpers import read_frame_times, read_rows, serve_mjpeg

SCRIPT_PREFIX = """
import sys
from gazecaps import GazeTracker
url, directory = sys.argv[1:]
outputs = {name: f"{directory}/{name}.csv" for name in ("csv", "events")}
outputs["video"] = f"{directory}/video.mp4"
tracker = GazeTracker(device="cpu", threads=2)
"""


@pytest.fixture
def tracker(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return GazeTracker(device="cpu")


def read_marker_rows(events_path):
    return [row for row in read_rows(events_path) if row["kind"] == "marker"]


def test_interleaved_loops_give_same_events_as_single_loop(tracker, portrait):
    list(tracker.track(DEMO_CLIP_PATH, events="single.csv", duration_s=2))
    loops = [tracker.track(DEMO_CLIP_PATH, events=f"{name}.csv", duration_s=2) for name in "ab"]
    for _ in zip(*loops, strict=True):
        tracker.process(portrait)
    expected_rows = read_rows(Path("single.csv"))
    assert len(expected_rows) > 1
    assert read_rows(Path("a.csv")) == expected_rows
    assert read_rows(Path("b.csv")) == expected_rows


def test_unreadable_file_warns_in_directory_and_raises_as_single_source(tracker, portrait):
    Path("a.mp4").write_bytes(b"junk" * 99)
    cv2.imwrite("b.png", portrait)
    with pytest.warns(UserWarning, match=r"a\.mp4"):
        assert [result.frame.source for result in tracker.track(".")] == ["b.png"]
    with pytest.raises(GazeCapsError, match=r"a\.mp4"):
        list(tracker.track("a.mp4"))


def test_result_round_trips_through_pickle(tracker):
    result = next(tracker.track(DEMO_CLIP_PATH))
    restored = pickle.loads(pickle.dumps(result))
    np.testing.assert_equal(restored.frame.image, result.frame.image)
    np.testing.assert_equal(restored.nearest.landmarks_px, result.nearest.landmarks_px)
    assert restored.nearest.gaze.yaw_deg == result.nearest.gaze.yaw_deg


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"device": "gpu"}, "cpu, cuda"),
        ({"model": "slow"}, "fast, paper"),
        ({"eye": "dominant"}, "eye must be 'left', 'right' or 'both', got 'dominant'"),
        ({"fov_deg": 200}, "got 200"),
        ({"threads": 0}, "got 0"),
    ],
)
def test_constructor_rejects_invalid_argument(arguments, message):
    with pytest.raises(GazeCapsError, match=message):
        GazeTracker(**arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"format": "OpenFace 2"}, "openface"),
        ({"duration_s": -1}, "duration_s"),
        ({"duration_s": float("nan")}, "duration_s"),
        ({"opentrack_gaze": 3}, r"in \[0, 2\], got 3"),
        ({"opentrack_gaze": 1}, "requires an opentrack address"),
    ],
)
def test_track_rejects_invalid_argument_before_iteration(tracker, arguments, message):
    with pytest.raises(ValueError, match=message):
        tracker.track(DEMO_CLIP_PATH, **arguments)


@pytest.mark.parametrize("image", [None, np.zeros((9, 9), np.uint8), np.zeros((9, 9, 3))])
def test_process_rejects_non_bgr_array(tracker, image):
    with pytest.raises(GazeCapsError, match="8-bit BGR"):
        tracker.process(image)


def test_model_name_takes_precedence_over_file_of_same_name(tracker, demo_frames):
    shutil.copy(WEIGHTS_DIRECTORY / "fast.onnx", "paper")

    def estimate_yaw_deg(model):
        result = GazeTracker(device="cpu", model=model).process(demo_frames[50].image)
        return result.nearest.gaze.yaw_deg

    default_yaw_deg = estimate_yaw_deg(None)
    assert estimate_yaw_deg("fast") == default_yaw_deg
    assert estimate_yaw_deg("./paper") == default_yaw_deg
    assert estimate_yaw_deg("paper") != default_yaw_deg


def test_mirror_undoes_mirrored_camera(tracker, demo_frames):
    image = demo_frames[50].image
    expected = tracker.process(image).nearest.gaze
    actual = GazeTracker(device="cpu", mirror=True).process(image[:, ::-1]).nearest.gaze
    assert abs(expected.yaw_deg) > 5
    assert actual.direction_cam == pytest.approx(expected.direction_cam)


@pytest.mark.parametrize("eye", ["left", "right"])
def test_eye_option_is_passed_to_estimator(tracker, portrait, eye):
    assert tracker.process(portrait).nearest.view.eye == "both"
    assert GazeTracker(device="cpu", eye=eye).process(portrait).nearest.view.eye == eye


@pytest.mark.parametrize("source", [0, DEMO_CLIP_PATH], ids=["camera", "file"])
def test_zero_duration_yields_no_result(tracker, fake_camera, source):
    assert list(tracker.track(source, duration_s=0)) == []


def test_every_live_marker_is_written_with_its_own_time(tracker, fake_camera):
    fake_camera.period_s = 0.2
    expected_intervals_s = []
    for result in tracker.track(0, csv="o.csv", events="e.csv", duration_s=0.5):
        time.sleep(0.05)
        start_unix_s = result.frame.captured_unix_s - result.frame.time_s
        before_s = time.time() - start_unix_s
        tracker.mark(f"={len(expected_intervals_s)}")
        after_s = time.time() - start_unix_s
        expected_intervals_s.append((before_s - 0.005, after_s + 0.005))

    marker_rows = read_marker_rows(Path("e.csv"))
    expected_texts = [f"'={index}" for index in range(len(expected_intervals_s))]
    assert [row["text"] for row in marker_rows] == expected_texts
    for row, (earliest_s, latest_s) in zip(marker_rows, expected_intervals_s, strict=True):
        assert earliest_s < float(row["start_s"]) < latest_s
    assert read_rows(Path("o.csv"))[1]["marker_time_s"] == marker_rows[0]["start_s"]


def test_marker_after_last_frame_is_written_to_last_table_row(tracker):
    for result in tracker.track(DEMO_CLIP_PATH, csv="o.csv"):
        if result.frame.index == 2:
            tracker.mark("end")
            break
    assert [row["marker"] for row in read_rows(Path("o.csv"))] == ["", "", "end"]


@pytest.mark.parametrize(
    "script",
    [
        "background = tracker.start(url, **outputs); background.mark('end')",
        "results = tracker.track(url, **outputs); next(results); tracker.mark('end')",
    ],
    ids=["start", "track"],
)
def test_exit_without_stop_keeps_last_marker(request, tmp_path, portrait, script):
    with serve_mjpeg(portrait, frames=9000) as port:
        url = f"http://127.0.0.1:{port}/video"
        command = [sys.executable, "-c", SCRIPT_PREFIX + script, url, tmp_path]
        process = subprocess.run(
            command, cwd=request.config.rootpath, capture_output=True, timeout=120
        )
    assert (process.returncode, process.stderr) == (0, b"")
    rows = read_rows(tmp_path / "csv.csv")
    assert [row["marker"] for row in rows if row["marker"]] == ["end"]
    assert [row["text"] for row in read_marker_rows(tmp_path / "events.csv")] == ["end"]
    assert len(read_frame_times(tmp_path / "video.mp4")) == len(rows)
