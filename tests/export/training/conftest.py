import dataclasses

import numpy as np
import pytest
import torch

from gazecaps.app.gaze.normalise import EYES_CROP, FACE_CROP
from gazecaps.export.assets.demo_clip import load_demo_portrait
from gazecaps.export.datasets.layouts import open_dataset
from gazecaps.export.synthesis.portraits import PortraitDataset
from gazecaps.export.training.initialisation import create_initial_checkpoint
from gazecaps.export.training.settings import TrainingSettings
from gazecaps.export.training.tasks.consistency_task import ConsistencyTask
from gazecaps.export.training.tasks.distillation_task import DistillationTask
from gazecaps.export.training.tasks.rendered_task import FastRenderedTask
from gazecaps.export.training.tasks.supervised_task import SupervisedTask

CPU = torch.device("cpu")
FAST_SETTINGS = TrainingSettings(samples=96, batch=16, learning_rate=3e-3, round_samples=32)
PAPER_SETTINGS = TrainingSettings(
    samples=12, batch=2, learning_rate=1e-3, optimiser="adam", round_samples=4
)


@pytest.fixture(scope="session")
def portraits():
    """Twenty copies of one portrait, each with its own noise, so that none is a near-duplicate."""
    copies = PortraitDataset.concatenate([load_demo_portrait(200)] * 20)
    noise = np.random.default_rng(0).integers(0, 120, (20, 40, 40, 1), np.uint8)
    noise = noise.repeat(8, axis=1).repeat(8, axis=2)
    return dataclasses.replace(
        copies,
        name=np.array([f"{index}.jpg" for index in range(20)]),
        texture=np.maximum(copies.texture, noise) - noise,
    )


@pytest.fixture
def create_task(portraits, write_dataset):
    """Return a function that builds a short task of a given kind, with overridden settings."""

    def build_task(kind="rendered", **overrides):
        if kind in ("rendered", "consistency"):
            settings = dataclasses.replace(FAST_SETTINGS, **overrides)
            checkpoint = create_initial_checkpoint("fast", "capsules", EYES_CROP, "random", 0)
            task_class = FastRenderedTask if kind == "rendered" else ConsistencyTask
            return task_class(checkpoint, settings, portraits, 2, CPU)
        checkpoint = create_initial_checkpoint("paper", "capsules", FACE_CROP, "random", 0)
        if kind == "distillation":
            return DistillationTask(checkpoint, PAPER_SETTINGS, portraits, 2, CPU)
        dataset = open_dataset(write_dataset("mpii_raw"))
        return SupervisedTask(checkpoint, PAPER_SETTINGS, dataset, None, CPU)

    return build_task
