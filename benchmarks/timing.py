"""Functions that the speed benchmarks share. They require Linux."""

import os
import subprocess
import tempfile
from collections.abc import Callable, Iterable
from contextlib import closing
from itertools import islice
from pathlib import Path
from time import perf_counter
from typing import Any

from gazecaps.app.outputs.recording import OutputOptions
from gazecaps.app.results import Result
from gazecaps.app.session.options import SessionOptions
from gazecaps.app.session.session import Session

ROUND_COUNT = 7
_AVAILABLE_CORES = sorted(os.sched_getaffinity(0))


def pin_to_cores(core_count: int) -> None:
    """Restrict this thread, and the threads and processes that it starts, to `core_count` cores."""
    os.sched_setaffinity(0, _AVAILABLE_CORES[:core_count])


def measure_seconds_per_item(produce_items: Callable[[], Iterable[object]]) -> float:
    """Exhaust the iterable that `produce_items` returns, and return the mean time per item."""
    start_s = perf_counter()
    item_count = sum(1 for _ in produce_items())
    return (perf_counter() - start_s) / item_count


def measure_mediapipe_s(
    environment_directory: Path, video: Path, frame_count: int, predecoded: bool = False
) -> float:
    """Return MediaPipe's seconds per frame. Decoding is included unless `predecoded`."""
    script_path = Path(__file__).with_name("mediapipe_peer.py")
    command = [str(environment_directory / "bin/python"), str(script_path)]
    command += [str(video), str(frame_count)]
    if predecoded:
        command.append("--predecoded")
    return float(subprocess.run(command, capture_output=True, check=True).stdout)


def create_cpu_session(thread_count: int = 1, **options: Any) -> Session:
    """Return a session on the CPU. `options` are further fields of `SessionOptions`."""
    return Session(SessionOptions(device="cpu", thread_count=thread_count, **options))


def track_video(
    session: Session, video: Path, max_frame_count: int | None = None, annotate: bool = False
) -> Iterable[Result]:
    """Yield the results of `track --csv` on `video`, with `--video` as well if `annotate`."""
    with tempfile.TemporaryDirectory() as directory:
        video_output_path = Path(directory, "annotated.mp4") if annotate else None
        outputs = OutputOptions(Path(directory, "gaze.csv"), video_output_path)
        with (
            session.record_outputs(outputs),
            closing(session.run(session.open_source(str(video)))) as results,
        ):
            yield from islice(results, max_frame_count)
