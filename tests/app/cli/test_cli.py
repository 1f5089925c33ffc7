"""The command line: `track`, `run`, `bench`, and error reporting in every command."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import av
import cv2
import numpy as np
import pytest

from gazecaps.app.geometry import angles_to_direction
from gazecaps.app.geometry.camera import FieldOfView
from gazecaps.app.sources.names import DEMO_CLIP_PATH
from gazecaps.models.weights import WEIGHTS_DIRECTORY
from tests.helpers import MAIN_COMMAND, read_frame_times, read_rows, serve_mjpeg, write_clip

DOCUMENTED_COLUMNS = (
    "source,frame,time_s,face_id,confidence,eye_x_px,eye_y_px,origin_x_mm,origin_y_mm,origin_z_mm,"
    "gaze_x,gaze_y,gaze_z,pitch_deg,yaw_deg,head_pitch_deg,head_yaw_deg,head_roll_deg"
)


@pytest.fixture
def image_path(tmp_path, portrait):
    cv2.imwrite(str(tmp_path / "face.png"), portrait)
    return tmp_path / "face.png"


def parse_floats(row, *columns):
    return np.array([float(row[column]) for column in columns])


def read_all_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_track_writes_table_and_video_with_source_timestamps(run_cli, tmp_path, demo_frames):
    image = demo_frames[50].image
    times_s = [0, 0.04, 0.3, 0.33]
    write_clip(tmp_path / "in.mp4", [image, image, np.zeros_like(image), image], times_s)
    outputs = ("--csv", "o.csv", "--video", "o.mp4")
    outcome = run_cli("track", "in.mp4", *outputs, "--fov", 50, "--device", "cpu")
    assert outcome == (0, "Tracked 4 frames on the CPU.\n", [])

    assert Path("o.csv").read_text().startswith(DOCUMENTED_COLUMNS)
    rows = read_rows(Path("o.csv"))
    assert [row["source"] for row in rows] == ["in.mp4"] * 4
    assert [row["frame"] for row in rows] == ["0", "1", "2", "3"]
    assert [row["face_id"] for row in rows] == ["0", "0", "", "0"]
    assert [float(row["time_s"]) for row in rows] == pytest.approx(times_s)
    assert not any(list(rows[2].values())[3:])

    row = rows[0]
    direction_cam = angles_to_direction(*np.radians(parse_floats(row, "pitch_deg", "yaw_deg")))
    assert parse_floats(row, "gaze_x", "gaze_y", "gaze_z") == pytest.approx(direction_cam, abs=1e-4)
    origin_cam_mm = parse_floats(row, "origin_x_mm", "origin_y_mm", "origin_z_mm")
    origin_px = FieldOfView(50).build_camera(640, 480).project_points(origin_cam_mm)
    assert parse_floats(row, "eye_x_px", "eye_y_px") == pytest.approx(origin_px, abs=0.05)

    assert read_frame_times(tmp_path / "o.mp4") == pytest.approx(times_s, abs=1e-4)
    with av.open(tmp_path / "o.mp4") as container:
        codec = container.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt) == ("h264", "yuv420p")
        annotated_image = next(container.decode(video=0)).to_ndarray(format="bgr24")
    arrow_mask = cv2.absdiff(annotated_image, image).max(2) > 60
    origin_x_px = int(origin_px[0])
    assert arrow_mask[:, :origin_x_px].sum() > arrow_mask[:, origin_x_px:].sum() > 20


def test_images_of_different_sizes_share_one_table_and_video(run_cli, tmp_path, portrait):
    cv2.imwrite("=1+1.png", portrait[:479, :639])
    cv2.imwrite("b, c.JPG", cv2.resize(portrait, None, fx=3, fy=3)[:, 400:1500])
    assert run_cli("track", ".", "--csv", "out/o.csv", "--video", "out/o.mp4")[0] == 0
    rows = read_rows(tmp_path / "out/o.csv")
    assert [row["source"] for row in rows] == ["./=1+1.png", "b, c.JPG"]
    assert [row["face_id"] for row in rows] == ["0", "0"]
    assert read_frame_times(tmp_path / "out/o.mp4") == [0, 1]


def test_smooth_option_halves_jitter(run_cli):
    def measure_jitter_deg(*options):
        run_cli("track", DEMO_CLIP_PATH, "--csv", "o.csv", "--duration", 1, "--overwrite", *options)
        pitches_deg = [float(row["pitch_deg"]) for row in read_rows(Path("o.csv"))]
        assert len(pitches_deg) == 30
        return np.abs(np.diff(pitches_deg)).mean()

    assert measure_jitter_deg("--smooth") < measure_jitter_deg() / 2


@pytest.mark.parametrize(
    ("model", "architecture"), [("fast", "fast"), ("paper", "paper"), ("./paper", "fast")]
)
def test_model_option_accepts_name_or_path(run_cli, image_path, model, architecture):
    shutil.copy(WEIGHTS_DIRECTORY / "fast.onnx", "paper")
    assert run_cli("track", image_path, "--csv", "o.csv", "--model", model)[0] == 0
    settings = json.loads(Path("o.csv.json").read_text())["settings"]
    assert settings["model"]["id"].startswith(f"{architecture}-")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("track missing.mp4 --csv o.csv", "missing.mp4: no such file"),
        ("track empty.mp4 --csv o.csv", "empty.mp4 is empty"),
        ("track empty.jpg --csv o.csv", "empty.jpg is empty"),
        ("track junk.mp4 --csv o.csv --video o.mp4", "junk.mp4 is not a video"),
        ("track junk.jpg --csv o.csv", "junk.jpg is not an image"),
        ("track half.jpg --csv o.csv", "half.jpg is not an image, or is damaged"),
        ("track directory --csv o.csv", "directory contains no images"),
        ("track 97 --csv o.csv", "amera 97"),
        ("track face.png", "--csv"),
        ("track face.png --csv junk.jpg", "--overwrite"),
        ("track face.png --csv face.png --overwrite", "also an input"),
        ("track face.png --csv o.mp4 --video o.mp4", "same path"),
        ("track face.png --csv directory", "is a directory"),
        ("track face.png --csv junk.jpg/o.csv", "junk.jpg"),
        ("track face.png --video o.avi", ".mp4"),
        ("track face.png --csv o.csv --fov 400", "--fov"),
        ("track face.png --csv o.csv --fov nan", "--fov"),
        ("track face.png --csv o.csv --model missing.onnx", "no such model file"),
        ("track face.png --csv o.csv --model junk.jpg", "not a loadable ONNX model"),
        ("track face.png --csv o.csv --model mesh.onnx", "not one made by `gazecaps export`"),
        ("track face.png --csv o.csv --camera-file junk.jpg", "not a camera calibration file"),
        ("run junk.mp4", "junk.mp4 is not a video"),
        ("run face.png --demo", "not both"),
        ("bench empty.mp4", "is empty"),
        ("export slow -o o.onnx", "neither a file nor a shipped model (fast"),
        ("export junk.jpg -o o.onnx", "not a gazecaps checkpoint"),
        ("train directory", "no usable portrait (no images)"),
        ("train junk.npz", "not a file of prepared portraits"),
        ("train directory --batch 15", "multiple of 2"),
        ("train directory --epochs 1", "Use --samples"),
        ("train directory --start imagenet", "requires --architecture paper"),
        ("preview directory", "not a gaze dataset"),
        ("preview directory -o o.txt", "must end in .png"),
        ("evaluate directory", "not a gaze dataset"),
        ("reproduce 3", "needs two DATASET arguments"),
        ("explain junk.jpg --checkpoint fast", "not an image"),
        ("evaluate empty.jpg", "no header"),
        ("dance", "No such command"),
    ],
)
def test_invalid_input_prints_one_error_and_modifies_no_file(
    run_cli, tmp_path, image_path, portrait, arguments, message
):
    Path("directory").mkdir()
    shutil.copy(WEIGHTS_DIRECTORY / "mesh.onnx", "mesh.onnx")
    Path("half.jpg").write_bytes(cv2.imencode(".jpg", portrait)[1].tobytes()[:9000])
    for suffix in (".mp4", ".jpg", ".npz"):
        Path(f"empty{suffix}").touch()
        Path(f"junk{suffix}").write_bytes(b"not media\n" * 50)
    original_files = read_all_files(tmp_path)

    status, _, (error,) = run_cli(*arguments.split())
    assert status != 0
    assert message in error
    assert read_all_files(tmp_path) == original_files


def test_missing_package_error_names_extra(run_cli, monkeypatch):
    monkeypatch.delitem(sys.modules, "gazecaps.export.checkpoint", raising=False)
    monkeypatch.setitem(sys.modules, "safetensors", None)
    status, _, (error,) = run_cli("export", "fast", "-o", "o.onnx")
    assert status == 1
    assert 'pip install ".[train]"' in error


def test_track_continues_after_unreadable_file(run_cli, image_path):
    Path("a.jpg").touch()
    status, _, errors = run_cli("track", "a.jpg", image_path.name, "--csv", "o.csv")
    assert (status, errors) == (1, ["Error: a.jpg is empty."])
    assert [row["source"] for row in read_rows(Path("o.csv"))] == [image_path.name]


@pytest.mark.skipif(os.name != "posix", reason="sending SIGINT and SIGKILL needs POSIX")
@pytest.mark.parametrize("signal_name", ["SIGINT", "SIGKILL"])
def test_live_recording_is_readable_after_signal(tmp_path, portrait, signal_name):
    signal_number = getattr(signal, signal_name)
    table_path = tmp_path / "o.csv"
    video_path = tmp_path / "o.mp4"

    def count_rows():
        return len(read_rows(table_path)) if table_path.exists() else 0

    with serve_mjpeg(portrait, frames=1800) as port:
        url = f"http://127.0.0.1:{port}/video"
        command = [*MAIN_COMMAND, "track", url, "--csv", table_path, "--video", video_path]
        with subprocess.Popen(command) as process:
            while process.poll() is None and count_rows() < 90:
                time.sleep(0.1)
            process.send_signal(signal_number)
    assert process.returncode == (0 if signal_name == "SIGINT" else -signal_number)
    assert read_frame_times(video_path)[-1] > float(read_rows(table_path)[-1]["time_s"]) - 1.5


def test_demo_without_display_writes_annotated_video(run_cli, tmp_path, monkeypatch):
    monkeypatch.setattr("gazecaps.app.ui.startup.has_display", lambda: False)
    Path("gazecaps-demo.mp4").write_text("existing")
    status, output, _ = run_cli("run", "--demo")
    video_path = tmp_path / "gazecaps-demo-2.mp4"
    assert status == 0
    assert str(video_path) in output
    assert read_frame_times(video_path) == pytest.approx(read_frame_times(DEMO_CLIP_PATH))
    assert Path("gazecaps-demo.mp4").read_text() == "existing"
    assert "no display" in run_cli()[2][0]


def test_bench_reports_provider_and_stage_latencies(run_cli):
    report = json.loads(run_cli("bench", "--frames", 30, "--json", "--device", "cpu")[1])
    assert report["provider"] == "CPUExecutionProvider"
    assert report["resolution_wh"] == [640, 480]
    assert report["faces_per_frame"] == 1
    stages_ms = report["stages_ms"]
    assert list(stages_ms) == ["decode", "track", "normalise", "gaze", "total"]
    assert report["fps"] == pytest.approx(1000 / stages_ms["total"]["mean"], rel=0.01)
    assert all(0 < stage["p50"] <= stage["p95"] <= stage["p99"] for stage in stages_ms.values())
    assert "FPS on CPUExecutionProvider" in run_cli("bench", "--frames", 5, "--device", "cpu")[1]
