"""The OpenFace table, JSON lines, LSL, the sidecar and `gazecaps plot`."""

import json
import time
import uuid
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest

from gazecaps import GazeTracker
from gazecaps.app.geometry import angles_to_rotation
from gazecaps.app.outputs.recording import OutputOptions, Recording
from gazecaps.app.outputs.sidecar import read_sidecar
from gazecaps.app.outputs.streams import LslWriter
from gazecaps.app.sources.frame import Frame
from gazecaps.app.sources.names import DEMO_CLIP_PATH
from tests.helpers import read_rows

LSL_LOOPBACK_CONFIG = """[ports]
IPv6 = disable
[multicast]
ResolveScope = machine
ListenAddress = 127.0.0.1
MachineAddresses = {127.0.0.1}
[lab]
KnownPeers = {127.0.0.1}
"""
LSL_TIMEOUT_S = 20


def test_openface_table_uses_openface_sign_conventions(run_cli, demo_frames):
    roll_matrix = cv2.getRotationMatrix2D((319.5, 239.5), -20, 1)
    cv2.imwrite("face.png", cv2.warpAffine(demo_frames[80].image, roll_matrix, (640, 480)))
    cv2.imwrite("blank.png", np.zeros((99, 99, 3), np.uint8))
    for name in ("gazecaps", "openface"):
        arguments = ("face.png", "blank.png", "--csv", f"{name}.csv", "--format", name)
        assert run_cli("track", *arguments)[0] == 0
    native_row, _ = read_rows(Path("gazecaps.csv"))
    face_row, blank_row = read_rows(Path("openface.csv"))

    assert (face_row["frame"], face_row["success"], blank_row["success"]) == ("1", "1", "0")
    for axis in "xyz":
        assert (
            face_row[f"gaze_0_{axis}"] == face_row[f"gaze_1_{axis}"] == native_row[f"gaze_{axis}"]
        )
    assert float(face_row["gaze_angle_x"]) < -0.1, "towards image left"
    assert float(face_row["gaze_angle_y"]) > 0.1, "down"

    rotation = np.eye(3)
    for axis, unit_vector in zip("xyz", np.eye(3), strict=True):
        rotation = rotation @ cv2.Rodrigues(unit_vector * float(face_row[f"pose_R{axis}"]))[0]
    head_deg = [float(native_row[f"head_{name}_deg"]) for name in ("pitch", "yaw", "roll")]
    assert rotation == pytest.approx(angles_to_rotation(*np.radians(head_deg)), abs=1e-3)


def test_jsonl_prints_only_table_rows(run_cli):
    arguments = (DEMO_CLIP_PATH, "--jsonl", "--csv", "o.csv", "--duration", 0.5)
    status, output, _ = run_cli("track", *arguments)
    records = [json.loads(line) for line in output.splitlines()]
    rows = read_rows(Path("o.csv"))
    assert status == 0
    assert list(records[0]) == list(rows[0])
    assert records[0]["screen_x_px"] is None
    assert [record["yaw_deg"] for record in records] == [float(row["yaw_deg"]) for row in rows]


def test_lsl_streams_new_frames_and_markers_with_their_own_timestamps(
    session, portrait, tmp_path, monkeypatch
):
    (tmp_path / "lsl.cfg").write_text(LSL_LOOPBACK_CONFIG)
    monkeypatch.setenv("LSLAPICFG", str(tmp_path / "lsl.cfg"))
    import pylsl

    def open_inlet(stream_name):
        (info,) = pylsl.resolve_byprop("name", stream_name, timeout=LSL_TIMEOUT_S)
        inlet = pylsl.StreamInlet(info)
        inlet.open_stream(LSL_TIMEOUT_S)
        return inlet

    name = uuid.uuid4().hex
    with closing(LslWriter(name)) as writer:
        gaze_inlet = open_inlet(name)
        marker_inlet = open_inlet(f"{name} markers")
        frame = Frame(portrait, still=True, captured_unix_s=time.time() - 2)
        expected_timestamp_s = pylsl.local_clock() - 2
        session.add_marker("go")
        result = session.process_frame(frame)
        # A repeat must give no sample, so the first sample is that of `result`.
        repeated_frame = replace(frame, repeated=True, captured_unix_s=frame.captured_unix_s - 60)
        writer.write(replace(result, frame=repeated_frame, timed_markers=()))
        writer.write(result)
        sample, timestamp_s = gaze_inlet.pull_sample(LSL_TIMEOUT_S)
        info = gaze_inlet.info(LSL_TIMEOUT_S)
        marker_sample, marker_timestamp_s = marker_inlet.pull_sample(LSL_TIMEOUT_S)

    assert marker_sample == ["go"]
    assert marker_timestamp_s == pytest.approx(timestamp_s + 2, abs=0.5)
    assert info.type() == "Gaze"
    assert timestamp_s == pytest.approx(expected_timestamp_s, abs=0.5)
    channels = dict(zip(info.get_channel_types(), sample, strict=True))
    assert channels["DirectionX"] == pytest.approx(result.nearest.gaze.direction_cam[0])
    assert np.isnan(channels["ScreenX"])


def test_live_rows_have_capture_time_and_escaped_markers(fake_camera, tmp_path):
    tracker = GazeTracker(device="cpu")
    start_unix_s = time.time()
    for result_index, _ in enumerate(tracker.track(0, csv=tmp_path / "o.csv")):
        if result_index == 1:
            tracker.mark("=1+1")
        if result_index == 3:
            break
    rows = read_rows(tmp_path / "o.csv")
    assert [row["marker"] for row in rows] == ["", "", "'=1+1", ""]
    assert all(start_unix_s < float(row["captured_unix_s"]) < time.time() for row in rows)


def test_sidecar_counts_dropped_frames(pipeline, session, demo_frames, tmp_path):
    outputs = OutputOptions(tmp_path / "o.csv")
    with closing(Recording(outputs, session.describe_settings(outputs))) as recording:
        for index in (0, 1, 4, 5, 7):
            recording.write(pipeline(demo_frames[index]))
    sidecar = json.loads((tmp_path / "o.csv.json").read_text())
    (source,) = sidecar["sources"]
    assert (source["frames"], source["dropped_frames"]) == (5, 3)
    assert source["camera"]["size_px"] == [640, 480]
    assert sidecar["settings"]["model"]["id"] == pipeline.estimator.model.info.fingerprint


def test_sidecar_keeps_source_name_that_is_not_valid_unicode(session, portrait, tmp_path):
    outputs = OutputOptions(tmp_path / "o.csv")
    with session.record_outputs(outputs):
        session.process_frame(Frame(portrait, "caf\udce9.png", still=True))
    assert read_sidecar(outputs.table).sources[0].source == "caf\udce9.png"


def test_plot_draws_heat_map_at_gaze_point_for_comma_and_semicolon_tables(run_cli):
    lines = [
        "source,time_s,face_id,pitch_deg,yaw_deg,screen_x_px,screen_y_px,fixation_id,blink,marker"
    ]
    for index in range(60):
        marker = "$x^" if index == 9 else ""
        lines.append(f"a.mp4,{index / 30:.3f},0,-5.125,3.5,1500,250,0,0,{marker}")
    text = "\n".join(lines)
    Path("a.csv").write_text(text)
    Path("b.csv").write_text(text.replace(",", ";").replace(".", ",").replace("a,mp4", "a.mp4"))
    cv2.imwrite("screen.png", np.full((1000, 2000, 3), 60, np.uint8))
    for name in ("a.csv", "b.csv"):
        assert run_cli("plot", name, "--picture", "screen.png")[0] == 0
    figure = cv2.imread("a.png")
    assert np.array_equal(figure, cv2.imread("b.png"))

    heat_map = figure[len(figure) // 2 - 20 :, figure.shape[1] // 2 :].astype(int)
    screen_pixels = np.argwhere((heat_map == 60).all(2))
    red_pixels = np.argwhere(heat_map[..., 2] - heat_map[..., 0] > 60)
    top_left, bottom_right = np.percentile(screen_pixels, (0.1, 99.9), 0)
    peak_fractions = (red_pixels.mean(0) - top_left) / (bottom_right - top_left)
    assert peak_fractions == pytest.approx((0.25, 0.75), abs=0.04)


def test_plot_without_profile_draws_angles(run_cli):
    run_cli("track", DEMO_CLIP_PATH, "--csv", "o.csv", "--duration", 2)
    assert run_cli("plot", "o.csv")[0] == 0
    assert cv2.imread("o.png").std() > 10
    assert "no screen points" in run_cli("plot", "o.csv", "-o", "p.png", "--picture", "o.png")[2][0]
    assert "no gaze" in run_cli("plot", "o.csv", "-o", "p.png", "--face", 3)[2][0]
