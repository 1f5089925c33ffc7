"""Measures the throughput, latency and memory of the pipeline on this machine."""

import math
import multiprocessing
from collections import defaultdict, deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from time import perf_counter, sleep
from typing import Any

import cv2
import numpy as np

from gazecaps.app.errors import DeviceError
from gazecaps.app.gaze.model import DEFAULT_MODEL_PATH, GazeModel, make_probe_inputs
from gazecaps.app.gaze.model_lookup import format_model_name
from gazecaps.app.inference import host
from gazecaps.app.inference.runtime import OnnxNetwork
from gazecaps.app.results import Result
from gazecaps.app.session.options import SessionOptions
from gazecaps.app.session.session import Session
from gazecaps.app.sources.frame import Frame
from gazecaps.app.sources.names import open_source

BenchmarkReport = dict[str, Any]
"""The result for one model, device and batch size. docs/speed.md describes its keys."""

REALTIME_FPS = 30
_WARM_UP_FRAME_COUNT = 20
_NETWORK_WARM_UP_RUN_COUNT = 2
_MAX_NETWORK_RUN_COUNT = 200
_MAX_NETWORK_DURATION_S = 2.0
_MEASURED_KEYS = (
    "fps",
    "provider",
    "source",
    "live",
    "resolution_wh",
    "frames",
    "faces_per_frame",
    "stages_ms",
    "pipeline_batch",
    "peak_memory_mb",
    "network_ms",
    "cpu_fallback_nodes",
    "device_message",
)


@dataclass(frozen=True, slots=True)
class BenchmarkWorkload:
    """The frames that a benchmark processes."""

    source_names: Sequence[str]
    """Read in order, and repeated as often as necessary."""
    frame_count: int
    """The number of timed frames, which excludes the warm-up."""
    realtime: bool = False
    """Whether frames arrive at `REALTIME_FPS`, instead of as fast as they are processed."""


def run_benchmark(options: SessionOptions, workload: BenchmarkWorkload) -> BenchmarkReport:
    """Measure the pipeline with `options` in this process.

    Raises:
        DeviceError: `options.device` is unavailable.
    """
    cv2.setNumThreads(1)  # As in the other commands.
    session = Session(options)
    model = session.estimator.model
    report = _create_report(options, workload)
    report |= _measure_pipeline(session, workload)
    report["peak_memory_mb"] = round(host.get_peak_memory_bytes() / 1e6)
    report["network_ms"] = _measure_network(model, options.batch_size, workload)
    report["provider"] = model.provider
    report["cpu_fallback_nodes"] = model.network.count_fallback_nodes()
    report["device_message"] = model.device_message
    return report


def run_isolated_benchmark(options: SessionOptions, workload: BenchmarkWorkload) -> BenchmarkReport:
    """Measure the pipeline in a new process, so that no earlier run affects its peak memory.

    If the device is unavailable or the process crashes, the report's `error` gives the reason.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        try:
            return executor.submit(run_benchmark, options, workload).result()
        except DeviceError as error:
            reason = str(error)
        except BrokenProcessPool:
            reason = "The benchmark process crashed, or ran out of memory."
    return _create_report(options, workload) | {"error": reason}


def summarise_durations_ms(durations_s: Sequence[float]) -> dict[str, float]:
    """Return the mean and the 50th, 95th and 99th percentiles of `durations_s`, in milliseconds."""
    statistics_s = {"mean": np.mean(durations_s)}
    statistics_s |= {f"p{rank}": np.percentile(durations_s, rank) for rank in (50, 95, 99)}
    return {name: round(1000 * float(value_s), 3) for name, value_s in statistics_s.items()}


def _create_report(options: SessionOptions, workload: BenchmarkWorkload) -> BenchmarkReport:
    """Return a report that describes the configuration, with None for every measurement."""
    return {
        "model": format_model_name(options.model or DEFAULT_MODEL_PATH),
        "device": options.device,
        "batch": options.batch_size,
        "realtime": workload.realtime,
        "error": None,
        **dict.fromkeys(_MEASURED_KEYS),
        "hardware": host.describe_hardware(),
        "versions": host.describe_versions(),
    }


class _RateLimiter:
    """If enabled, spaces calls at `REALTIME_FPS`. A late call does not shorten the next wait."""

    def __init__(self, enabled: bool) -> None:
        self._period_s = 1 / REALTIME_FPS if enabled else 0.0
        self._due_s = -math.inf

    def wait_until_due(self) -> None:
        now_s = perf_counter()
        if self._due_s > now_s:
            sleep(self._due_s - now_s)
        self._due_s = max(self._due_s, now_s) + self._period_s


class _TimedFrameReader:
    """Reads a workload's frames endlessly, and records when each became available.

    Attributes:
        pending_times_s: For each frame whose result is outstanding, the time from which its
            latency counts, and the duration of its decoding.
        idle_s: The total time spent waiting for the rate limiter or a live source.
    """

    def __init__(self, workload: BenchmarkWorkload) -> None:
        self._source_names = workload.source_names
        self._rate_limiter = _RateLimiter(workload.realtime)
        self.pending_times_s = deque[tuple[float, float]]()
        self.idle_s = 0.0

    def read_frames(self) -> Generator[Frame, None, None]:
        with closing(self._repeat_sources()) as frames:
            while True:
                request_s = perf_counter()
                self._rate_limiter.wait_until_due()
                decode_start_s = perf_counter()
                frame = next(frames)
                decode_end_s = perf_counter()
                # Reading from a live source is mostly waiting, so it counts as idle time.
                start_s = decode_end_s if frame.live else decode_start_s
                self.idle_s += start_s - request_s
                self.pending_times_s.append((start_s, decode_end_s - decode_start_s))
                yield frame

    def _repeat_sources(self) -> Generator[Frame, None, None]:
        while True:
            for source_name in self._source_names:
                with open_source(source_name) as source:
                    yield from source


def _measure_pipeline(session: Session, workload: BenchmarkWorkload) -> BenchmarkReport:
    """Return the report's entries for the whole pipeline, with decoding on the same thread."""
    batch_size = session.estimator.batch_size or 1

    def process_frames(frames: Iterator[Frame]) -> Iterator[Result]:
        if batch_size > 1:
            return session.process_frames(frames)
        return map(session.process_frame, frames)  # One at a time, as for a camera.

    reader = _TimedFrameReader(workload)
    durations_s = defaultdict[str, list[float]](list)
    face_count = 0
    with closing(reader.read_frames()) as frames:
        for _ in process_frames(islice(frames, _WARM_UP_FRAME_COUNT)):
            reader.pending_times_s.popleft()
        reader.idle_s = 0.0
        start_s = perf_counter()
        for result in process_frames(islice(frames, workload.frame_count)):
            end_s = perf_counter()
            frame_start_s, decode_s = reader.pending_times_s.popleft()
            stages_s = {"decode": decode_s, **result.stage_s, "total": end_s - frame_start_s}
            for stage, duration_s in stages_s.items():
                durations_s[stage].append(duration_s)
            face_count += len(result.faces)
    # Batched frames overlap in time, so the sum of their latencies exceeds the processing time.
    busy_s = end_s - start_s - reader.idle_s if batch_size > 1 else sum(durations_s["total"])
    frame = result.frame
    return {
        "fps": round(workload.frame_count / busy_s, 1),
        "source": frame.source,
        "live": frame.live,
        "resolution_wh": list(frame.pixels.shape[1::-1]),
        "frames": workload.frame_count,
        "faces_per_frame": round(face_count / workload.frame_count, 2),
        "stages_ms": {stage: summarise_durations_ms(each) for stage, each in durations_s.items()},
        "pipeline_batch": 1 if frame.live else batch_size,
    }


def _measure_network(
    model: GazeModel, batch_size: int, workload: BenchmarkWorkload
) -> dict[str, float]:
    """Return the latency of the network alone on one batch, from numpy arrays to numpy arrays."""
    network = model.network
    if batch_size != model.batch_size:
        network = OnnxNetwork(network.path, network.backend, model.thread_count, batch_size)
    inputs = make_probe_inputs(model.crop, batch_size)
    for _ in range(_NETWORK_WARM_UP_RUN_COUNT):
        network(**inputs)
    rate_limiter = _RateLimiter(workload.realtime)
    deadline_s = perf_counter() + _MAX_NETWORK_DURATION_S
    durations_s = []
    for _ in range(min(workload.frame_count, _MAX_NETWORK_RUN_COUNT)):
        rate_limiter.wait_until_due()
        start_s = perf_counter()
        network(**inputs)
        durations_s.append(perf_counter() - start_s)
        if perf_counter() > deadline_s:
            break
    return summarise_durations_ms(durations_s)
