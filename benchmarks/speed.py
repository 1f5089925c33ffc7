"""Compares speed with other trackers: python -m benchmarks.speed DATA MEDIAPIPE_ENV [VIDEO...]

The trackers run alternately, on the same file and cores. Each result is the minimum over rounds.
"""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from timeit import timeit

import click
import cv2
import numpy as np
import torch

from benchmarks.intel import IntelGazePipeline
from benchmarks.timing import (
    ROUND_COUNT,
    create_cpu_session,
    measure_mediapipe_s,
    measure_seconds_per_item,
    pin_to_cores,
    track_video,
)
from gazecaps.app.cli.options import EXISTING_PATH
from gazecaps.app.gaze.model import GazeModel, make_probe_inputs
from gazecaps.app.gaze.model_lookup import resolve_model_path
from gazecaps.app.pipeline import Pipeline
from gazecaps.app.sources.names import DEMO_CLIP_PATH, open_source
from gazecaps.export.checkpoint import Checkpoint, find_checkpoint
from gazecaps.export.onnx.export import export_onnx

_FRAME_COUNT = 240
_SLOW_MODEL_FRAME_COUNT = 24
_MEDIAPIPE_ROW = "MediaPipe"
_TORCH_ROW = "`paper`'s network alone, torch"

Timers = dict[str, Callable[[], float]]
"""Functions that return seconds per frame, by the label of their table row."""
Workload = Callable[[], Iterable[object]]


def _create_intel_workload(intel: IntelGazePipeline, video: Path) -> Workload:
    """Return a workload of Intel's four networks. Our tracker supplies eye corners, untimed."""
    pipeline = Pipeline()
    with open_source(str(video)) as source:
        results = [pipeline(frame) for frame in islice(source, _SLOW_MODEL_FRAME_COUNT)]
    faces = [result.faces[0] if result.faces else None for result in results]

    def estimate_gazes() -> Iterator[object]:
        with open_source(str(video)) as source:
            for face, frame in zip(faces, source, strict=False):
                yield intel.estimate_as_published(frame.image, face)

    return estimate_gazes


def _create_pipeline_timers(
    intel_directory: Path, video: Path, paper_paths: dict[str, Path], core_count: int
) -> Timers:
    """Return timers of the whole pipeline, for each of our models and for Intel's."""
    create_session = partial(create_cpu_session, core_count)
    track_briefly = partial(track_video, video=video, max_frame_count=_SLOW_MODEL_FRAME_COUNT)
    workloads: dict[str, Workload] = {
        "`fast`": partial(track_video, create_session(), video, _FRAME_COUNT),
        "`fast --exact`": partial(track_briefly, create_session(exact=True)),
    }
    for precision, path in paper_paths.items():
        workloads[f"`paper`, {precision}"] = partial(track_briefly, create_session(model=path))
    intel = IntelGazePipeline(intel_directory, core_count)
    workloads["Intel"] = _create_intel_workload(intel, video)
    return {label: partial(measure_seconds_per_item, run) for label, run in workloads.items()}


def _create_network_timers(
    checkpoint: Checkpoint, paper_paths: dict[str, Path], core_count: int
) -> Timers:
    """Return timers of `paper`'s network alone, in torch and in each exported precision."""
    image = make_probe_inputs(checkpoint.crop, 1)["image"]
    runs = {_TORCH_ROW: lambda: checkpoint.network(torch.from_numpy(image))}
    for precision, path in paper_paths.items():
        network = GazeModel(path, "cpu", core_count).network
        runs[f"`paper`'s network alone, {precision}"] = partial(network, image=image)
    return {label: partial(_measure_mean_s, run) for label, run in runs.items()}


def _measure_mean_s(run: Callable[[], object]) -> float:
    return timeit(run, number=_SLOW_MODEL_FRAME_COUNT) / _SLOW_MODEL_FRAME_COUNT


def _measure_column_ms(timers: Timers) -> dict[str, float]:
    """Run `timers` alternately, and return the minimum of each in milliseconds."""
    rounds_s = [[timer() for timer in timers.values()] for _ in range(ROUND_COUNT)]
    column_ms = dict(zip(timers, (1000 * np.min(rounds_s, 0)).tolist(), strict=True))
    column_ms["MediaPipe, then torch"] = column_ms[_MEDIAPIPE_ROW] + column_ms[_TORCH_ROW]
    return column_ms


def _print_table(columns_ms: dict[str, dict[str, float]]) -> None:
    print("| ms a frame |", " | ".join(columns_ms), "|")
    print("|---" * (len(columns_ms) + 1) + "|")
    for label in next(iter(columns_ms.values())):
        cells = [f"{column_ms[label]:.2f}" for column_ms in columns_ms.values()]
        print(f"| {label} |", " | ".join(cells), "|")


@click.command()
@click.argument("data_directory", type=EXISTING_PATH)
@click.argument("mediapipe_environment", type=EXISTING_PATH)
@click.argument("videos", type=EXISTING_PATH, nargs=-1)
@torch.no_grad()
def main(data_directory: Path, mediapipe_environment: Path, videos: tuple[Path, ...]) -> None:
    cv2.setNumThreads(1)
    checkpoint = Checkpoint.load(find_checkpoint("paper"))
    intel_directory = data_directory / "peers/intel"
    columns_ms = {}
    with tempfile.TemporaryDirectory() as directory:
        paper_paths = {"float32": resolve_model_path("paper"), "int8": Path(directory, "int8.onnx")}
        export_onnx(checkpoint, paper_paths["int8"], "int8")
        # Two cores come first, because torch's threads keep the affinity that they started with.
        for core_count, core_label in ((2, "2 cores"), (1, "1 core")):
            pin_to_cores(core_count)
            torch.set_num_threads(core_count)
            for video in videos or [DEMO_CLIP_PATH]:
                timers = _create_pipeline_timers(intel_directory, video, paper_paths, core_count)
                timers[_MEDIAPIPE_ROW] = partial(
                    measure_mediapipe_s, mediapipe_environment, video, _FRAME_COUNT
                )
                timers |= _create_network_timers(checkpoint, paper_paths, core_count)
                columns_ms[f"{video.name}, {core_label}"] = _measure_column_ms(timers)
    _print_table(columns_ms)


if __name__ == "__main__":
    main()
