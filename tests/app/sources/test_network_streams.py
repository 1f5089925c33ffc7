"""RTSP, MJPEG and HTTP sources, from servers on the loopback interface."""

import itertools
import os
import socket
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import av
import cv2
import numpy as np
import pytest

from gazecaps.app.errors import SourceError
from gazecaps.app.sources import video
from gazecaps.app.sources.names import open_source
from gazecaps.app.sources.prefetching import prefetch_frames
from gazecaps.app.sources.timeline import LiveTimeline
from tests.helpers import read_rows, serve_mjpeg, stream_rows_from_window, write_stream

MEDIAMTX_CONFIG = """
{{logLevel: error, rtspAddress: "127.0.0.1:{rtsp_port}", rtspTransports: [tcp, udp],
 rtpAddress: "127.0.0.1:{rtp_port}", rtcpAddress: "127.0.0.1:{rtcp_port}",
 rtmp: false, hls: false, webrtc: false, srt: false, {moq_setting} paths: {{all_others: {{}}}}}}
"""
CORRUPT_JPEG = b"\xff\xd8" + bytes(900)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def build_mediamtx_config(executable, rtsp_port):
    """Disable every protocol except RTSP. Only newer versions accept the `moq` setting."""
    binary = executable.read_bytes()
    supports_moq = b"MoQAddress" in binary or b'"moq"' in binary
    rtp_port = find_free_port() // 2 * 2  # RTP needs an even port.
    return MEDIAMTX_CONFIG.format(
        rtsp_port=rtsp_port,
        rtp_port=rtp_port,
        rtcp_port=rtp_port + 1,
        moq_setting="moq: false," if supports_moq else "",
    )


def publish_rtsp(url, frames, started, stopped):
    """Send `frames` in a loop at 25 FPS, in bursts of five, until `stopped` is set."""
    encoder_options = {"preset": "ultrafast", "tune": "zerolatency", "g": "10"}
    with av.open(url, "w", "rtsp", container_options={"rtsp_transport": "tcp"}) as container:
        stream = container.add_stream("libx264", 25, encoder_options, width=640, height=480)
        start_s = time.monotonic()
        for sent_count, frame in enumerate(itertools.cycle(frames), start=1):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame.image, "bgr24")))
            started.set()
            next_burst_s = start_s + sent_count // 5 * 0.2
            if stopped.wait(next_burst_s - time.monotonic()):
                return


@pytest.fixture(scope="module")
def rtsp_port(tmp_path_factory, demo_frames):
    """The port of a MediaMTX server that plays the demo clip at /cam."""
    executable = Path(os.environ.get("GAZECAPS_MEDIAMTX", ""))
    if not executable.is_file():
        pytest.skip("GAZECAPS_MEDIAMTX does not name the RTSP server")
    directory = tmp_path_factory.mktemp("rtsp")
    port = find_free_port()
    (directory / "config.yml").write_text(build_mediamtx_config(executable, port))
    started = threading.Event()
    stopped = threading.Event()
    url = f"rtsp://127.0.0.1:{port}/cam"
    publisher = threading.Thread(
        target=publish_rtsp, args=(url, demo_frames[:60], started, stopped)
    )

    with subprocess.Popen([executable, "config.yml"], cwd=directory) as server:
        while server.poll() is None:
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.02)
        publisher.start()
        try:
            assert started.wait(20)
            yield port
        finally:
            stopped.set()
            publisher.join()
            server.terminate()


@contextmanager
def serve_tcp_proxy(target_port):
    """Forward one TCP connection. Yield the proxy's port and a buffer of the client's bytes."""
    client_bytes = bytearray()

    def forward_bytes(sender, receiver, log):
        with suppress(OSError), sender, receiver:
            while data := sender.recv(65_536):
                log += data
                receiver.sendall(data)

    def accept_connection():
        client, _ = listener.accept()
        server = socket.create_connection(("127.0.0.1", target_port))
        arguments = (server, client, bytearray())
        threading.Thread(target=forward_bytes, args=arguments, daemon=True).start()
        forward_bytes(client, server, client_bytes)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept_connection, daemon=True).start()
        yield listener.getsockname()[1], client_bytes


@contextmanager
def serve_directory(directory, send_content_length):
    class Handler(SimpleHTTPRequestHandler):
        def send_header(self, name, value):
            if send_content_length or name != "Content-Length":
                super().send_header(name, value)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=directory)) as server:
        server.handle_error = lambda *_: None
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server.server_port
        server.shutdown()


def test_rtsp_uses_tcp_and_sender_timestamps(run_cli, rtsp_port):
    with serve_tcp_proxy(rtsp_port) as (port, client_bytes):
        url = f"rtsp://127.0.0.1:{port}/cam"
        assert run_cli("track", url, "--csv", "o.csv", "--duration", 2)[0] == 0
    assert b"RTP/AVP/TCP" in client_bytes
    assert b"client_port" not in client_bytes
    rows = read_rows(Path("o.csv"))
    indices, times_s = np.array([(row["frame"], row["time_s"]) for row in rows], float).T
    assert len(rows) > 8
    assert times_s[-1] > 1.7
    assert np.diff(times_s[1:]) == pytest.approx(np.diff(indices[1:]) / 25, abs=0.002)
    assert {(row["source"], row["face_id"]) for row in rows} == {(url, "0")}


def test_window_tracks_rtsp_stream(rtsp_port, tmp_path):
    rows = stream_rows_from_window(tmp_path, f"rtsp://127.0.0.1:{rtsp_port}/cam")
    assert [row["face_id"] for row in rows] == [0] * 20


def test_live_timeline_is_monotonic_across_clock_resets():
    timeline = LiveTimeline(0.04, has_timestamps=True)
    timestamps_s = (None, 7.0, 7.1, 0.0, 0.1, 9e4, 9e4 + 0.1)
    steps_s = np.diff([timeline(timestamp_s) for timestamp_s in timestamps_s])
    assert steps_s[1::2] == pytest.approx([0.1] * 3)
    assert 0.04 <= steps_s.min() + 1e-9 < steps_s.max() < 2


def test_mjpeg_stream_is_live_and_url_is_redacted(portrait):
    with serve_mjpeg(portrait, frames=40) as port:
        with open_source(f"http://me:secret@127.0.0.1:{port}/video?token=secret") as source:
            frame = next(iter(source))
        assert source.live
        assert frame.source == f"http://127.0.0.1:{port}/video"
        assert cv2.absdiff(frame.image, portrait).mean() < 3
        with pytest.raises(SourceError, match="404") as error:
            open_source(f"http://me:secret@127.0.0.1:{port}/missing")
        assert "secret" not in str(error.value)


@pytest.mark.parametrize(
    ("name", "send_content_length"),
    [*itertools.product(["ann.webm", "ann.ts"], [True, False]), ("ann.m3u8", True)],
)
def test_http_file_keeps_all_frames_and_timestamps(tmp_path, portrait, name, send_content_length):
    write_stream(tmp_path / name, [cv2.resize(portrait, (160, 120))] * 150)
    frames = []
    with serve_directory(tmp_path, send_content_length) as port:
        url = f"http://127.0.0.1:{port}/{name}"
        for frame in prefetch_frames(open_source(url)):
            time.sleep(0.003)
            frames.append(frame)
    assert [frame.time_s for frame in frames] == pytest.approx(np.arange(150) / 25, abs=0.002)
    if send_content_length:
        assert not frames[0].live
        assert frames[0].source == url


@pytest.mark.parametrize("valid_frame_count", [0, 30])
def test_undecodable_stream_times_out(monkeypatch, portrait, valid_frame_count):
    monkeypatch.setattr(video, "STREAM_TIMEOUT_S", 1.0)
    parts = itertools.chain([portrait] * valid_frame_count, itertools.repeat(CORRUPT_JPEG))
    with (
        serve_mjpeg(script=lambda: parts) as port,
        pytest.raises(SourceError, match="no decodable frame"),
    ):
        list(prefetch_frames(open_source(f"http://127.0.0.1:{port}/video")))


def test_duration_limit_applies_when_stream_becomes_undecodable(run_cli, monkeypatch, portrait):
    monkeypatch.setattr(video, "STREAM_TIMEOUT_S", 600.0)
    with serve_mjpeg(script=lambda: [portrait] * 20 + [CORRUPT_JPEG] * 600) as port:
        url = f"http://127.0.0.1:{port}/video"
        status, _, (error,) = run_cli("track", url, "--csv", "o.csv", "--duration", 1.5)
    assert status == 1
    assert "no usable frame after" in error
