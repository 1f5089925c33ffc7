"""Measures how time and memory scale with the input: python -m benchmarks.scaling IMAGES

The clips are derived from the demo clip. IMAGES is a directory of at least 1,000 images.
"""

import math
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path

import click
import cv2
import numpy as np

from benchmarks.timing import (
    ROUND_COUNT,
    create_cpu_session,
    measure_seconds_per_item,
    pin_to_cores,
    track_video,
)
from gazecaps.app.cli.options import EXISTING_DIRECTORY
from gazecaps.app.geometry import Image
from gazecaps.app.outputs.video import VideoWriter
from gazecaps.app.session.session import Session
from gazecaps.app.sources.frame import Frame
from gazecaps.app.sources.listing import list_files
from gazecaps.app.sources.names import DEMO_CLIP_PATH, open_source

_CLIP_FRAME_COUNT = 120
_DEMO_FRAME_COUNT = 240
_IMAGE_COUNT = 1000


def _resize_to_widescreen(height_px: int, image: Image) -> Image:
    """Pad the 640x480 `image` to 16:9, and scale it to `height_px`."""
    padded = cv2.copyMakeBorder(image, 0, 0, 107, 106, cv2.BORDER_CONSTANT)
    return cv2.resize(padded, (height_px * 16 // 9, height_px))


_CLIP_TRANSFORMS: dict[str, Callable[[Image], Image]] = {
    "640x480": lambda image: image,
    "1080p": partial(_resize_to_widescreen, 1080),
    "4K": partial(_resize_to_widescreen, 2160),
    "Eight faces, 1280x720": lambda image: np.tile(image[40:400, 160:480], (2, 4, 1)),
    "No face, moving": lambda image: cv2.resize(image[340:, :180], (640, 480)),
}


def _measure_min_ms(produce_items: Callable[[], Iterable[object]]) -> float:
    return 1000 * min(measure_seconds_per_item(produce_items) for _ in range(ROUND_COUNT))


def _decode_video(video: Path) -> Iterator[Frame]:
    with open_source(str(video)) as source:
        yield from source


def _measure_clip(session: Session, video: Path) -> list[str]:
    """Return the cells of the table row for `video`."""
    decoding_ms = _measure_min_ms(partial(_decode_video, video))
    tracking_ms = _measure_min_ms(partial(track_video, session, video)) - decoding_ms
    bgr_frames = [
        Frame(frame.image, index=frame.index, time_s=frame.time_s) for frame in _decode_video(video)
    ]
    from_arrays_ms = _measure_min_ms(partial(map, session.process_frame, bgr_frames))
    annotated_s = measure_seconds_per_item(partial(track_video, session, video, annotate=True))
    face_count = len(session.process_frame(bgr_frames[-1]).faces)
    durations_ms = (decoding_ms, tracking_ms, from_arrays_ms, 1000 * annotated_s)
    return [str(face_count), *(f"{duration_ms:.2f}" for duration_ms in durations_ms)]


def _print_clip_table(directory: Path) -> None:
    """Write each derived clip into `directory`, and print its times per frame."""
    frames = list(islice(_decode_video(DEMO_CLIP_PATH), _CLIP_FRAME_COUNT))
    session = create_cpu_session()
    video = directory / "clip.mp4"
    print("| ms a frame | Faces | Decoding | Tracking | From numpy | With --video |")
    for label, transform_image in _CLIP_TRANSFORMS.items():
        with closing(VideoWriter(video)) as writer:
            for frame in frames:
                writer.write(transform_image(frame.image), frame)
        print(f"| {label} |", " | ".join(_measure_clip(session, video)), "|", flush=True)


def _print_command_cost(label: str, arguments: Sequence[object], core_count: int = 1) -> None:
    """Run `gazecaps` with `arguments`, and print its duration and peak memory."""
    pin_to_cores(core_count)
    command = [sys.executable, "main.py", *map(str, arguments)]
    start_s = time.perf_counter()
    peak_kb = 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        # Poll /proc, because the child's ru_maxrss would include this process's memory.
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            if match := re.search(r"VmHWM:\s*(\d+)", status):
                peak_kb = int(match[1])
            time.sleep(0.01)
    if process.returncode:
        raise click.ClickException(f"{label}: the exit status was {process.returncode}.")
    print(f"{label}: {time.perf_counter() - start_s:.2f} s, {peak_kb / 1000:.0f} MB", flush=True)


@click.command()
@click.argument("image_directory", type=EXISTING_DIRECTORY)
@click.option("--long-frames", "long_frame_count", default=100_000)
def main(image_directory: Path, long_frame_count: int) -> None:
    cv2.setNumThreads(1)
    pin_to_cores(1)
    image_paths = list_files(image_directory)[:_IMAGE_COUNT]
    repeat_count = math.ceil(long_frame_count / _DEMO_FRAME_COUNT)
    with tempfile.TemporaryDirectory() as directory:
        _print_clip_table(Path(directory))
        track = ["track", "--csv", Path(directory, "gaze.csv"), "--overwrite", "--device", "cpu"]
        _print_command_cost("--help", ["--help"])
        _print_command_cost("One image", [*track, image_paths[0]])
        for clip_count in (1, repeat_count):
            clips = [DEMO_CLIP_PATH] * clip_count
            _print_command_cost(f"{_DEMO_FRAME_COUNT * clip_count} frames", [*track, *clips])
        label = f"{len(image_paths):,} images"
        _print_command_cost(label, [*track, *image_paths])
        _print_command_cost(f"{label}, --jobs 2", [*track, *image_paths, "--jobs", 2], core_count=2)


if __name__ == "__main__":
    main()
