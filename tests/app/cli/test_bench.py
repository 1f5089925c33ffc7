"""The `bench` command's comparison of models, devices and batch sizes."""

import json

import numpy as np
import pytest

from gazecaps.app.inference.runtime import OnnxNetwork
from gazecaps.app.session import benchmark

UNAVAILABLE_DEVICE = "directml"


@pytest.fixture(autouse=True)
def shorten_warm_up(monkeypatch):
    monkeypatch.setattr(benchmark, "_WARM_UP_FRAME_COUNT", 2)


@pytest.fixture
def run_bench(run_cli):
    def run_and_parse(*arguments):
        status, output, errors = run_cli("bench", "--json", *arguments)
        assert status == 0, errors
        return json.loads(output)

    return run_and_parse


@pytest.fixture
def input_shapes(monkeypatch):
    """The image shape in each run of a gaze network."""
    shapes = []
    run_batch = OnnxNetwork._run_batch

    def record_shape(self, inputs):
        if self.path.stem in ("fast", "paper"):
            shapes.append(inputs["image"].shape)
        return run_batch(self, inputs)

    monkeypatch.setattr(OnnxNetwork, "_run_batch", record_shape)
    return shapes


def test_each_combination_gets_a_run_with_its_own_peak_memory(run_bench):
    parent_memory = np.ones(600_000_000, np.uint8)
    models = ("--model", "paper", "--model", "fast")
    devices = ("--device", "cpu", "--device", UNAVAILABLE_DEVICE)
    runs = run_bench("--frames", 3, *models, *devices)["runs"]
    assert [(run["model"], run["device"], run["batch"]) for run in runs] == [
        ("paper", "cpu", 1),
        ("paper", UNAVAILABLE_DEVICE, 1),
        ("fast", "cpu", 1),
        ("fast", UNAVAILABLE_DEVICE, 1),
    ]
    paper, unavailable, fast, _ = runs
    assert paper["provider"] == fast["provider"] == "CPUExecutionProvider"
    assert fast["peak_memory_mb"] + 30 < paper["peak_memory_mb"] < parent_memory.nbytes / 1e6
    assert "no DmlExecutionProvider" in unavailable["error"]
    assert unavailable["fps"] is None
    assert unavailable.keys() == paper.keys()


def test_table_gives_reason_for_unavailable_device(run_cli):
    devices = ("--device", "cpu", "--device", UNAVAILABLE_DEVICE)
    status, output, _ = run_cli("bench", "--frames", 3, *devices)
    header, cpu_row, unavailable_row = output.splitlines()[-3:]
    assert status == 0
    assert all(column in header for column in ("FPS", "p50", "p99", "network", "peak MB"))
    assert cpu_row.split()[:3] == ["fast", "cpu", "1"]
    assert cpu_row.endswith("CPUExecutionProvider")
    assert "unavailable: This ONNX Runtime build has no DmlExecutionProvider" in unavailable_row


def test_single_unavailable_device_is_an_error(run_cli):
    status, _, errors = run_cli("bench", "--device", UNAVAILABLE_DEVICE)
    assert status == 1
    assert "no DmlExecutionProvider" in errors[0]


def test_whole_face_model_batches_frames(run_bench, input_shapes, monkeypatch):
    monkeypatch.setattr(benchmark, "_measure_network", lambda *_: None)
    report = run_bench("--model", "paper", "--device", "cpu", "--batch", 3, "--frames", 6)
    face_batch_sizes = [shape[0] for shape in input_shapes if shape[1] == 224]
    assert face_batch_sizes[-2:] == [3, 3]
    assert report["batch"] == report["pipeline_batch"] == 3
    # A frame's latency includes the wait for its batch, so it exceeds the time per frame.
    assert report["stages_ms"]["total"]["mean"] > 1000 / report["fps"]


def test_eye_model_batches_only_network_measurement(run_bench, input_shapes):
    report = run_bench("--device", "cpu", "--batch", 5, "--frames", 2)
    assert report["model"] == "fast"
    assert report["pipeline_batch"] == 1
    assert [shape[0] for shape in input_shapes[-2:]] == [5, 5]


def test_realtime_spaces_frames_and_excludes_waiting_from_fps(run_bench, monkeypatch):
    clock_s = [0.0]
    sleep_durations_s = []

    def read_clock():
        clock_s[0] += 0.001
        return clock_s[0]

    def advance_clock(duration_s):
        sleep_durations_s.append(duration_s)
        clock_s[0] += duration_s

    monkeypatch.setattr(benchmark, "perf_counter", read_clock)
    monkeypatch.setattr(benchmark, "sleep", advance_clock)
    monkeypatch.setattr(benchmark, "_measure_network", lambda *_: None)
    report = run_bench("--device", "cpu", "--realtime", "--frames", 9)
    assert len(sleep_durations_s) == 10
    assert clock_s[0] == pytest.approx(10 / 30, abs=0.01)
    assert report["fps"] == pytest.approx(500)
