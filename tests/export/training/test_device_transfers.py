"""Checks without a GPU that training stays on its device.

The meta device substitutes for CUDA. It has no data, so every operation that would make the host
wait for a GPU (`item`, a boolean mask, a copy to the CPU) raises an error.
"""

from collections import Counter
from importlib import import_module

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gazecaps.app.gaze.normalise import EYES_CROP
from gazecaps.export.assets.demo_clip import load_demo_portrait
from gazecaps.export.synthesis.fields import RandomStreams
from gazecaps.export.synthesis.portrait_sampler import PortraitSampler
from gazecaps.export.synthesis.renderer import render_batch
from gazecaps.export.training.data.eye_crops import EyeCropDataset
from gazecaps.export.training.data.pools import choose_chunk_size
from gazecaps.export.training.initialisation import create_initial_checkpoint
from gazecaps.export.training.optimiser import MixedPrecisionOptimiser
from gazecaps.export.training.settings import TrainingSettings
from gazecaps.export.training.tasks.consistency_task import ConsistencyTask
from gazecaps.export.training.tasks.pseudo_label_task import PseudoLabelTask
from gazecaps.export.training.tasks.rendered_task import FastRenderedTask
from gazecaps.export.training.teacher import IntelGazeTeacher

META = torch.device("meta")
SETTINGS = TrainingSettings(samples=640, batch=64, learning_rate=1e-3, precision="float32")
# These check their result on the host, or copy a Python list to the device.
BLOCKING_OPERATORS = ("linalg_inv", "linalg_solve", "lift_fresh")


class TransferCounter(TorchDispatchMode):
    """Counts kernels and uploads, and records the operators that block or mix devices."""

    def __init__(self):
        super().__init__()
        self.kernel_count = 0
        self.upload_count = 0
        self.upload_bytes = 0
        self.violations = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        if not any(tensor.is_meta for tensor in inputs + outputs):
            return result
        host_inputs = [tensor for tensor in inputs if tensor.is_cpu and tensor.ndim > 0]
        if host_inputs and (kwargs or {}).get("non_blocking"):
            self.upload_count += 1
            self.upload_bytes += host_inputs[0].nbytes
        elif host_inputs or any(name in str(operator) for name in BLOCKING_OPERATORS):
            self.violations[str(operator)] += 1
        elif not operator.is_view:
            self.kernel_count += 1
        return result


@pytest.fixture(autouse=True)
def allow_meta_device(monkeypatch):
    """Patch the torch functions that reject the meta device."""
    autocast = torch.autocast
    generator = torch.Generator

    class CpuAutocast(autocast):
        def __init__(self, device_type, *args, **kwargs):
            super().__init__("cpu", *args, **kwargs)

    class CpuGenerator(generator):
        def __new__(cls, device):
            return generator()

    monkeypatch.setattr(torch, "autocast", CpuAutocast)
    monkeypatch.setattr(torch, "Generator", CpuGenerator)
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: False)
    monkeypatch.setattr(torch, "get_autocast_dtype", lambda _: torch.bfloat16)
    monkeypatch.setattr(import_module("torch.optim.adam"), "_device_dtype_check_for_fused", id)


@pytest.fixture(scope="module")
def demo_portrait():
    return load_demo_portrait(145)


def count_step_transfers(task, progress):
    """Return the counters of the step that renders the pool, and of the following step."""
    task.modules.to(META, memory_format=torch.channels_last).train()
    optimiser = MixedPrecisionOptimiser(task.modules, SETTINGS, META)
    first_step = int(progress * SETTINGS.step_count)
    counters = []
    for _ in range(2):  # The first round fills the caches of constants.
        batches = task.iterate_batches(range(first_step, first_step + 2), 0)
        for _ in range(2):
            with TransferCounter() as counter:
                optimiser.accumulate_gradients(task.compute_loss(next(batches), progress))
                optimiser.update_parameters(progress)
            counters.append(counter)
    return counters[-2:]


def test_counter_detects_blocking_transfers():
    values = torch.zeros(3, device=META)
    with TransferCounter() as counter:
        torch.ones(3).to(META)
        values[torch.tensor([0, 1])]
    assert set(counter.violations) == {"aten._to_copy.default", "aten.index.Tensor"}


def test_render_uploads_parameters_in_few_copies_and_no_textures(demo_portrait):
    sampler = PortraitSampler(demo_portrait, META)
    sample_count = 256
    for seed in range(2):  # The first batch fills the caches of constants.
        with TransferCounter() as counter:
            render_batch(sampler, EYES_CROP, RandomStreams.from_seed([seed], sample_count, META))
    assert not counter.violations
    assert counter.upload_count < 70
    assert counter.upload_bytes / sample_count < demo_portrait.texture.nbytes / 40


@pytest.mark.parametrize(
    ("task_class", "progress"), [(FastRenderedTask, 0), (ConsistencyTask, 0.9)]
)
def test_rendered_training_step_does_not_block(demo_portrait, task_class, progress):
    checkpoint = create_initial_checkpoint("fast", "capsules", EYES_CROP, "random", 0)
    task = task_class(checkpoint, SETTINGS, demo_portrait, 2, META)
    rendering_step, step = count_step_transfers(task, progress)
    assert not rendering_step.violations
    assert not step.violations
    assert step.upload_count <= 1
    assert step.kernel_count < 1000


def test_pseudo_label_training_step_does_not_block(demo_portrait, data_directory, monkeypatch):
    monkeypatch.setattr(torch.nn.Module, "load_state_dict", lambda *_: None)  # It reads values.
    gaze = np.array([[0.0, 0.0], [np.nan, np.nan]])
    images = np.zeros((2, 56, 128, 3), np.uint8)
    crops = EyeCropDataset(np.array(["a", "b"]), images, np.zeros((2, 2)), gaze)
    checkpoint = create_initial_checkpoint("fast", "capsules", EYES_CROP, "random", 0)
    teacher = IntelGazeTeacher(data_directory / "peers/intel", META)
    task = PseudoLabelTask(checkpoint, SETTINGS, demo_portrait, crops, teacher, 4, META)
    rendering_step, step = count_step_transfers(task, 0.7)
    assert not rendering_step.violations
    assert not step.violations
    assert step.upload_count <= 1


@pytest.mark.parametrize("pair_count", [1024, 6144, 50_000])
def test_gpu_chunks_cover_all_kinds_of_pair_equally(pair_count):
    chunk_size = choose_chunk_size(pair_count, EYES_CROP, torch.device("cuda"))
    kinds = np.arange(pair_count) // chunk_size % 4
    assert chunk_size >= 256
    assert np.bincount(kinds) / pair_count == pytest.approx([0.25] * 4, abs=0.01)
