"""Speed against MediaPipe: python -m benchmarks.footage MEDIAPIPE_ENVIRONMENT VIDEO...

Both trackers run alternately on one core. Results are medians over all rounds, in ms per frame.
"""

import tempfile
from functools import partial
from itertools import islice
from pathlib import Path

import av
import click
import cv2
import numpy as np

from benchmarks.timing import (
    ROUND_COUNT,
    create_cpu_session,
    measure_mediapipe_s,
    measure_seconds_per_item,
    pin_to_cores,
    track_video,
)
from gazecaps.app.cli.options import EXISTING_PATH, MODEL_TYPE
from gazecaps.app.geometry import Image
from gazecaps.app.sources.frame import Frame
from gazecaps.app.sources.names import open_source

_MAX_FRAME_COUNT = 300


def letterbox_image(image: Image, size_wh: tuple[int, int]) -> Image:
    """Resize `image` to fit `size_wh`, keeping its aspect ratio and padding with black."""
    scale = min(np.divide(size_wh, image.shape[1::-1]))
    resized = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    left, top = np.subtract(size_wh, resized.shape[1::-1]) // 2
    canvas = np.zeros((*size_wh[::-1], 3), np.uint8)
    canvas[top : top + resized.shape[0], left : left + resized.shape[1]] = resized
    return canvas


def load_frames(video_path: Path, size_wh: tuple[int, int]) -> list[Frame]:
    """Return the first frames of the video, letterboxed to `size_wh`."""
    with open_source(str(video_path)) as source:
        return [
            Frame(letterbox_image(frame.image, size_wh), frame.source, frame.index, frame.time_s)
            for frame in islice(source, _MAX_FRAME_COUNT)
        ]


def encode_video(frames: list[Frame], path: Path) -> Path:
    """Encode `frames` to `path` as H.264 with FFmpeg's default settings, and return `path`."""
    height, width, _ = frames[0].pixels.shape
    frame_rate = round((len(frames) - 1) / frames[-1].time_s)
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", frame_rate, width=width, height=height)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame.image, "bgr24")))
        container.mux(stream.encode(None))
    return path


@click.command()
@click.argument("environment", metavar="MEDIAPIPE_ENVIRONMENT", type=EXISTING_PATH)
@click.argument("videos", type=EXISTING_PATH, nargs=-1)
@click.option("--model", type=MODEL_TYPE)
def main(environment: Path, videos: tuple[Path, ...], model: Path | None) -> None:
    cv2.setNumThreads(1)
    pin_to_cores(1)
    session = create_cpu_session(model=model)
    print("| Clip | 640x480: ours | MediaPipe | Ratio | 720p, decoded: ours | MediaPipe | Ratio |")
    for video in videos:
        with tempfile.TemporaryDirectory() as directory:
            vga_path = encode_video(load_frames(video, (640, 480)), Path(directory, "vga.mp4"))
            hd_path = encode_video(load_frames(video, (1280, 720)), Path(directory, "hd.mp4"))
            hd_frames = load_frames(hd_path, (1280, 720))
            timers = [
                partial(measure_seconds_per_item, partial(track_video, session, vga_path)),
                partial(measure_mediapipe_s, environment, vga_path, _MAX_FRAME_COUNT),
                partial(measure_seconds_per_item, partial(session.process_frames, hd_frames)),
                partial(
                    measure_mediapipe_s, environment, hd_path, _MAX_FRAME_COUNT, predecoded=True
                ),
            ]
            times_s = [[timer() for timer in timers] for _ in range(ROUND_COUNT)]
        median_times_ms = 1000 * np.median(times_s, 0).reshape(2, 2)
        cells = (f"{ours:.2f} | {peer:.2f} | {peer / ours:.1f}x" for ours, peer in median_times_ms)
        print(f"| {video.name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
