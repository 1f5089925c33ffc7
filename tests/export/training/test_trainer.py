"""The training loop: end-to-end runs, resuming, the run's files, and several processes."""

import itertools
import json
import pickle
import re
import subprocess
import sys
from pathlib import Path

import cv2
import pytest
import torch
from skimage import data as sample_data
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from gazecaps.app.errors import DataError
from gazecaps.app.sources.names import DEMO_CLIP_PATH
from gazecaps.export.checkpoint import Checkpoint
from gazecaps.export.training import trainer
from gazecaps.export.training.trainer import Trainer
from tests.helpers import read_rows


def load_network(run_directory):
    return Checkpoint.load(run_directory / "model.safetensors").network


def assert_same_weights(network, expected_network):
    torch.testing.assert_close(network.state_dict(), expected_network.state_dict(), rtol=0, atol=0)


def test_model_trained_on_portraits_exports_and_tracks_gaze_direction(run_cli, tmp_path):
    (tmp_path / "portraits").mkdir()
    cv2.imwrite("portraits/a.png", sample_data.astronaut()[..., ::-1])
    (tmp_path / "portraits/broken.jpg").touch()
    status, output, _ = run_cli("train", "portraits", "-o", "run", "--samples", 6400, "--batch", 32)
    assert status == 0
    assert "Using 1 portraits. Rejected: 1 unreadable" in output
    assert int(re.search(r"Throughput: (\d+) samples/s", output)[1]) > 0
    assert cv2.imread("run/samples.png").std() > 20

    assert run_cli("export", "run/model.safetensors", "-o", "mine.onnx")[0] == 0
    assert b"site-packages" not in (tmp_path / "mine.onnx").read_bytes()
    assert [path.name for path in tmp_path.glob("*onnx*")] == ["mine.onnx"]

    assert run_cli("track", DEMO_CLIP_PATH, "--csv", "o.csv", "--model", "mine.onnx")[0] == 0
    rows = read_rows(tmp_path / "o.csv")
    leftward_yaw_deg = float(rows[50]["yaw_deg"])
    rightward_yaw_deg = float(rows[140]["yaw_deg"])
    assert leftward_yaw_deg - rightward_yaw_deg > 10


@pytest.mark.parametrize("kind", ["rendered", "consistency", "distillation", "supervised"])
def test_interrupted_run_resumes_to_identical_weights(kind, create_task, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "SAVE_INTERVAL_S", 0)
    Trainer(create_task(kind), tmp_path / "complete").run()

    task = create_task(kind)
    compute_loss = task.compute_loss
    step_counter = itertools.count()

    def interrupt_at_fourth_step(batch, progress):
        if next(step_counter) == 3:
            raise InterruptedError
        return compute_loss(batch, progress)

    task.compute_loss = interrupt_at_fourth_step
    with pytest.raises(InterruptedError):
        Trainer(task, tmp_path / "resumed").run()
    saved = Checkpoint.load(tmp_path / "resumed/model.safetensors")
    assert saved.training["samples_seen"] == task.settings.round_samples

    Trainer(create_task(kind), tmp_path / "resumed").run()
    assert_same_weights(load_network(tmp_path / "resumed"), load_network(tmp_path / "complete"))


def test_run_writes_settings_and_logs_and_rejects_different_settings(create_task, tmp_path):
    Trainer(create_task(), tmp_path).run()
    assert json.loads((tmp_path / "settings.json").read_text())["learning_rate"] == 3e-3
    log = EventAccumulator(str(tmp_path)).Reload()
    assert [event.step for event in log.Scalars("loss")] == [32, 64, 96]
    assert [event.step for event in log.Scalars("samples_per_second")] == [32, 64, 96]
    assert log.Scalars("held_out_error_deg")[-1].value > 0

    reopened = Trainer(create_task(), tmp_path).run()
    assert_same_weights(reopened.network, load_network(tmp_path))
    with pytest.raises(DataError, match="seed = 0"):
        Trainer(create_task(seed=1), tmp_path)


def test_loading_state_does_not_execute_pickled_code(create_task, tmp_path):
    marker_path = tmp_path / "executed"

    class FileCreatingPayload:
        def __reduce__(self):
            return Path.touch, (marker_path,)

    (tmp_path / "state.pt").write_bytes(pickle.dumps(FileCreatingPayload(), protocol=2))
    with pytest.raises(DataError, match="damaged"):
        Trainer(create_task(), tmp_path)
    assert not marker_path.exists()


def test_two_processes_match_one_process_with_two_parts(run_cli, portraits, tmp_path, request):
    """The last of the ten steps does not use the linear head, so it has unused parameters."""
    portraits.save(tmp_path / "portraits.npz")
    train = ["train", tmp_path / "portraits.npz", "--device=cpu", "--samples=80", "--batch=8"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    output = subprocess.check_output(
        [*torchrun, *loopback, "main.py", *train, "-o", tmp_path / "two"],
        cwd=request.config.rootpath,
        text=True,
    )
    assert output.count("Wrote") == 1

    thread_count = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(thread_count))
    torch.set_num_threads(1)  # As torchrun does.
    assert run_cli(*train, "--parts=2", "-o", "one")[0] == 0
    expected = dict(load_network(tmp_path / "one").named_parameters())
    actual = dict(load_network(tmp_path / "two").named_parameters())
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_mixed_precision_applies_to_training_but_not_validation(precision, create_task, tmp_path):
    task = create_task(precision=precision, samples=2, batch=2)
    modes_and_dtypes = set()
    convolution = task.initial_checkpoint.network.backbone.convolutions[0]
    convolution.register_forward_hook(
        lambda layer, _, maps: modes_and_dtypes.add((layer.training, maps.dtype))
    )
    Trainer(task, tmp_path).run()
    assert modes_and_dtypes == {(True, getattr(torch, precision)), (False, torch.float32)}
    assert all(tensor.isfinite().all() for tensor in load_network(tmp_path).state_dict().values())
