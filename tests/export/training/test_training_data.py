"""Training data: validation splits, epochs, teachers' labels and parallel loading."""

import dataclasses

import numpy as np
import torch

from gazecaps.app.gaze.normalise import FACE_CROP
from gazecaps.export.assets.demo_clip import load_demo_portrait
from gazecaps.export.checkpoint import Checkpoint, find_checkpoint
from gazecaps.export.synthesis.portraits import PortraitDataset
from gazecaps.export.training.data import parallel
from gazecaps.export.training.data.eye_crops import WIDE_CROP
from gazecaps.export.training.data.pools import render_pool
from gazecaps.export.training.data.portraits import is_held_out, render_samples, split_portraits
from gazecaps.export.training.losses import compute_angular_error_deg, is_gaze_visible
from gazecaps.export.training.tasks import rendered_task
from gazecaps.export.training.tasks.distillation_task import compute_teacher_targets
from gazecaps.export.training.teacher import IntelGazeTeacher
from gazecaps.export.training.trainer import Trainer

CPU = torch.device("cpu")


def test_training_never_renders_validation_portraits(create_task, portraits, tmp_path, monkeypatch):
    rendered_name_sets = []

    def record_portrait_names(sampler, *arguments):
        rendered_name_sets.append(set(sampler.portraits.name))
        return render_pool(sampler, *arguments)

    monkeypatch.setattr(rendered_task, "render_pool", record_portrait_names)
    task = create_task()
    task.compute_validation_error()
    Trainer(task, tmp_path).run()
    validation_names, *training_name_sets = rendered_name_sets
    assert validation_names
    assert training_name_sets
    for training_names in training_name_sets:
        assert training_names == set(portraits.name) - validation_names


def test_duplicate_of_training_portrait_is_not_held_out():
    names = np.array([f"{index}.jpg" for index in range(30)])
    copies = PortraitDataset.concatenate([load_demo_portrait(200)] * 30)
    training_set, validation_set = split_portraits(dataclasses.replace(copies, name=names))
    assert len(training_set) == sum(not is_held_out(name) for name in names)
    assert len(training_set) < 30
    assert len(validation_set) == 0


def test_each_epoch_contains_every_image_once(create_task):
    """The dataset has nine images, and each of three labels belongs to three of them."""
    batches = create_task("supervised").iterate_batches(range(9), 0)
    labels = torch.cat([gaze for _, gaze in batches])
    for epoch_labels in labels.split(9):
        _, label_counts = epoch_labels.unique(dim=0, return_counts=True)
        assert label_counts.tolist() == [3, 3, 3]


def test_distillation_targets_are_in_face_crop_frame(portraits):
    faces = render_samples(portraits, FACE_CROP, 96, [0], CPU, paired=False)
    teacher = Checkpoint.load(find_checkpoint("fast")).network
    gaze, _ = compute_teacher_targets(teacher, faces, FACE_CROP)
    errors_deg = (gaze - faces.gaze)[is_gaze_visible(faces) & ~faces.spectacles].rad2deg()
    assert errors_deg.abs().median(0).values.max() < 6


def test_teacher_angles_follow_project_sign_convention(data_directory):
    samples = render_samples(load_demo_portrait(200), WIDE_CROP, 64, [0], CPU, paired=False)
    teacher = IntelGazeTeacher(data_directory / "peers/intel", CPU)
    is_usable = is_gaze_visible(samples) & (samples.head.norm(dim=1) < 0.5)
    gaze = teacher(samples.clean, samples.head, WIDE_CROP)[is_usable]
    expected = samples.gaze[is_usable]
    zero_gaze_error_deg = compute_angular_error_deg(torch.zeros_like(gaze), expected).mean()
    assert compute_angular_error_deg(gaze, expected).mean() < zero_gaze_error_deg
    for axis in (0, 1):
        assert np.corrcoef(gaze[:, axis], expected[:, axis])[0, 1] > 0.6


def test_parallel_map_returns_results_in_input_order():
    items = list(range(200))
    assert parallel.map_chunks_in_processes(list, items, "Copying") == items
