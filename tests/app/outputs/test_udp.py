"""The opentrack and Open Sound Control streams, received on the loopback interface."""

import socket
import struct
from dataclasses import replace

import numpy as np
import pytest
from pythonosc.osc_message import OscMessage

from benchmarks.simulated_user import SimulatedUser
from gazecaps import GazeTracker
from gazecaps.app.geometry import angles_to_rotation
from gazecaps.app.outputs.udp import OpenTrackWriter, OscWriter
from gazecaps.app.results import Marker
from tests.helpers import read_rows, write_clip

MAX_PACKET_BYTES = 1024


@pytest.fixture
def receiver():
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as udp_socket:
        udp_socket.bind(("127.0.0.1", 0))
        udp_socket.settimeout(5)
        yield udp_socket


@pytest.fixture
def receiver_address(receiver):
    host, port = receiver.getsockname()
    return f"{host}:{port}"


def receive_pose(receiver):
    return struct.unpack("<6d", receiver.recv(MAX_PACKET_BYTES))


def convert_to_opentrack_pose(cam_from_head, position_cam_mm):
    """Return the pose that opentrack's own webcam tracker would report.

    Its axes point forwards, up and to the person's right. Its angles are Tait-Bryan, in YZX order.
    """
    world_from_cam = np.array([[0, 0, -1], [0, -1, 0], [-1, 0, 0]])
    forward, up, right = (world_from_cam @ cam_from_head @ world_from_cam.T).T
    position_cm = world_from_cam @ position_cam_mm / 10
    yaw_rad = np.arctan2(forward[2], forward[0])
    pitch_rad = np.arcsin(forward[1])
    roll_rad = np.arctan2(right[1], up[1])
    angles_deg = np.degrees([yaw_rad, pitch_rad, roll_rad])
    return [-position_cm[2], position_cm[1], -position_cm[0], *angles_deg]


def test_opentrack_pose_uses_opentrack_sign_conventions(receiver, receiver_address):
    rng = np.random.default_rng(0)
    writer = OpenTrackWriter(receiver_address, 0)
    result = SimulatedUser((100, 100)).generate_result(np.zeros(2))
    (face,) = result.faces
    for _ in range(20):
        cam_from_head = angles_to_rotation(*rng.uniform(-0.7, 0.7, 3))
        pivot_cam_mm = rng.normal((0, 0, 600), 90)
        eyes_cam_mm = np.tile(pivot_cam_mm - cam_from_head @ (0, 50, 90), (2, 1))
        head = replace(face.head, cam_from_head=cam_from_head)
        writer.write(result.replace_faces([replace(face, head=head, eyes_cam_mm=eyes_cam_mm)]))
        expected_pose = convert_to_opentrack_pose(cam_from_head, pivot_cam_mm)
        assert receive_pose(receiver) == pytest.approx(expected_pose)


@pytest.mark.parametrize(("gaze_weight", "column"), [(0, "head_yaw_deg"), (1, "yaw_deg")])
def test_opentrack_gaze_weight_selects_head_or_gaze_yaw(
    run_cli, receiver, receiver_address, tmp_path, demo_frames, gaze_weight, column
):
    write_clip(tmp_path / "a.mp4", [demo_frames[50].image] * 3)
    options = ("--opentrack", receiver_address, "--opentrack-gaze", gaze_weight, "--smooth")
    assert run_cli("track", "a.mp4", "--csv", "a.csv", *options)[0] == 0
    for row in read_rows(tmp_path / "a.csv"):
        yaw_deg = receive_pose(receiver)[3]
        assert yaw_deg == pytest.approx(float(row[column]), abs=0.01)


def test_osc_sends_primary_user_and_markers(receiver, receiver_address):
    user = SimulatedUser((1000, 500))
    user.frame_count = 10  # Past the simulated blink.
    result = replace(user.generate_result(np.zeros(2)), timed_markers=(Marker("Größe", 0),))
    OscWriter(receiver_address).write(result)

    messages = [OscMessage(receiver.recv(MAX_PACKET_BYTES)) for _ in range(6)]
    values = {message.address: message.params for message in messages}
    face = result.primary
    assert values["/gazecaps/gaze"][:2] == pytest.approx([face.gaze.pitch_deg, face.gaze.yaw_deg])
    assert values["/gazecaps/screen"] == pytest.approx(face.screen_px / (1000, 500))
    assert values["/gazecaps/present"] == [1]
    assert values["/gazecaps/marker"] == ["Größe"]


def test_osc_reports_absence_of_face(receiver, receiver_address, tmp_path, portrait):
    clip_path = write_clip(tmp_path / "blank.mp4", [np.zeros_like(portrait)])
    assert len(list(GazeTracker().track(clip_path, osc=receiver_address))) == 1
    assert OscMessage(receiver.recv(MAX_PACKET_BYTES)).params == [0]


@pytest.mark.parametrize(
    "address", ["4242", "127.0.0.1", "127.0.0.1:0", "127.0.0.1:99999", ":1", ""]
)
def test_track_rejects_malformed_address(run_cli, address):
    status, _, (error,) = run_cli("track", "0", "--osc", address)
    assert status == 1
    assert "HOST:PORT" in error
