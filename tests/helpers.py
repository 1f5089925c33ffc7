"""Functions and test doubles that several test modules share."""

import csv
import io
import json
import os
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from fractions import Fraction
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice
from pathlib import Path

import av
import cv2
import numpy as np

from gazecaps.app.geometry import direction_to_angles
from gazecaps.app.sources.frame import Frame

MAIN_COMMAND = [sys.executable, Path(__file__).parent.parent / "main.py"]


def detect_faces(pipeline, image):
    return pipeline(Frame(np.ascontiguousarray(image), still=True)).faces


def get_gaze_angles_deg(face):
    return np.degrees(direction_to_angles(face.gaze.direction_cam))


def read_rows(path):
    """Return the rows of a CSV file as dictionaries."""
    # A single read, because a running recording can write to the file concurrently.
    text = path.read_bytes().decode()
    return list(csv.DictReader(io.StringIO(text, newline="")))


def write_clip(path, images, times_s=None, rotation=0, flips=None, **options):
    """Encode BGR `images` as H.264, at 25 FPS unless `times_s` gives the timestamps.

    `rotation` and `flips` set the display matrix. `options` are container options.
    """
    time_base = Fraction(1, 1000)
    with av.open(f"file:{path}", "w", container_options=options) as container:
        stream = container.add_stream("libx264", 30, {"preset": "ultrafast", "crf": "16"})
        stream.codec_context.height, stream.codec_context.width = images[0].shape[:2]
        stream.time_base = stream.codec_context.time_base = time_base
        if rotation or flips:
            stream.set_display_rotation(rotation, **flips or {})
        for index, image in enumerate(images):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), "bgr24")
            frame.time_base = time_base
            frame.pts = round(1000 * (times_s[index] if times_s else index / 25))
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def write_stream(path, images):
    """Encode BGR `images` at 25 FPS, in the container format of the extension of `path`.

    A WebM file has no duration or index, like one that a browser records.
    """
    codec, codec_options, container_options = {
        ".webm": ("libvpx", {"deadline": "realtime"}, {"live": "1"}),
        ".mxf": ("mpeg2video", {}, {}),
        ".m3u8": ("libx264", {"preset": "ultrafast", "g": "25"}, {"hls_list_size": "0"}),
    }.get(path.suffix, ("libx264", {"preset": "ultrafast"}, {}))
    with av.open(str(path), "w", container_options=container_options) as container:
        height, width = images[0].shape[:2]
        stream = container.add_stream(codec, 25, codec_options, width=width, height=height)
        for image in images:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "bgr24")))
        container.mux(stream.encode(None))
    return path


def read_frame_times(path):
    with av.open(str(path)) as container:
        return [frame.time for frame in container.decode(video=0)]


def mark_as_new_frame(image, frame_index):
    """Return a copy of `image` that is not detected as a repeat of the previous frame.

    A real sensor's noise makes consecutive frames differ. Here only a corner block changes, so
    that the face gives the same result in every frame.
    """
    marked_image = image.copy()
    marked_image[:2, :2] = 255 * (frame_index % 2)
    return marked_image


class FakeCapture:
    """A fake cv2.VideoCapture that returns `image` at 30 FPS, and fails after `frames` reads."""

    period_s = 1 / 30
    is_frozen = False

    def __init__(self, image, frames=10**6):
        self.image = image
        self.frames = frames
        self.settings = {}
        self.released = False

    def isOpened(self):
        return True

    def set(self, property_id, value):
        self.settings[property_id] = value

    def get(self, property_id):
        return 0

    def read(self):
        time.sleep(self.period_s)
        self.frames -= 1
        if self.frames < 0:
            return False, None
        return True, self.image if self.is_frozen else mark_as_new_frame(self.image, self.frames)

    def release(self):
        self.released = True


@contextmanager
def serve_mjpeg(image=None, frames=0, script=None):
    """Serve an MJPEG stream on the loopback interface, and yield its port.

    Each connection receives the items of `script()`, or else `image` repeated `frames` times.
    An array is encoded as JPEG, and bytes are sent unchanged.
    """

    class MjpegRequestHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            if not self.path.startswith("/video"):
                self.send_error(404)
                return
            self.send_response(200)
            self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=f")
            self.end_headers()
            new_frames = (mark_as_new_frame(image, index) for index in range(frames))
            for item in script() if script else new_frames:
                is_encoded = isinstance(item, bytes)
                jpeg = item if is_encoded else cv2.imencode(".jpg", item)[1].tobytes()
                header = b"--f\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n"
                self.wfile.write(header % len(jpeg) + jpeg + b"\r\n")
                time.sleep(1 / 30)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), MjpegRequestHandler) as server:
        server.handle_error = lambda *_: None
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server.server_port
        server.shutdown()


def stream_rows_from_window(directory, source, **environment):
    """Run the window on `source` in a subprocess, and return its first 20 JSON rows."""
    command = [*MAIN_COMMAND, "run", source, "--jsonl"]
    with subprocess.Popen(
        command, cwd=directory, env=os.environ | environment, stdout=subprocess.PIPE
    ) as process:
        rows = [json.loads(line) for line in islice(process.stdout, 20)]
        process.terminate()
        process.communicate()
    assert process.returncode == 0
    return rows
