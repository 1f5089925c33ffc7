"""Training `fast` with a teacher, and on a user's own frames."""

import json
import re
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

from gazecaps import GazeTracker
from gazecaps.app.geometry import direction_to_angles
from gazecaps.export.checkpoint import Checkpoint
from gazecaps.export.training.optimiser import MixedPrecisionOptimiser
from gazecaps.export.training.run_directory import RunDirectory
from gazecaps.export.training.settings import TrainingSettings
from tests.subject import EYE_POSITION_MM, compute_target_mm, render_subject

SCREEN_POINTS = [(x, y) for x in (0.1, 0.35, 0.65, 0.9) for y in (0.1, 0.5, 0.9)]


@pytest.fixture
def label_table(run_cli):
    """Write labels.csv: three runs whose pitch labels are 6° above the rendered gaze."""
    rows = ["file,run,pitch_deg,yaw_deg,x_px,y_px"]
    for number, point in enumerate(SCREEN_POINTS):
        cv2.imwrite(f"{number}.png", render_subject(point))
    for run in "abc":
        for number, point in enumerate(SCREEN_POINTS):
            pitch, yaw = np.degrees(direction_to_angles(compute_target_mm(point) - EYE_POSITION_MM))
            rows.append(f"{number}.png,{run},{pitch + 6},{yaw},{1500 * point[0]},{1000 * point[1]}")
    Path("labels.csv").write_text("\n".join(rows))


def test_fine_tuning_halves_validation_error_and_keeps_blink_detection(label_table, run_cli):
    status, output, _ = run_cli("train", "labels.csv", "--architecture", "fast", "--samples", 1200)
    before, after = map(float, re.search(r"([\d.]+)° before, ([\d.]+)° after", output).groups())
    assert status == 0
    assert "validating on 12: c" in output
    assert after < before / 2
    tracker = GazeTracker(model="runs/mine/model.onnx")
    blinks = [
        tracker.process(render_subject((0.5, 0.5), closure=closure)).nearest.blink
        for closure in (0.0, 1.0)
    ]
    assert blinks == [False, True]


@pytest.mark.parametrize("source", ["profile", "dataset"])
def test_fine_tuning_accepts_profile_or_dataset(
    label_table, run_cli, write_dataset, monkeypatch, source
):
    monkeypatch.setattr("gazecaps.export.onnx.export.export_onnx", lambda *_: None)
    monkeypatch.setattr("gazecaps.export.training.data.fine_tuning_data._MIN_IMAGE_COUNT", 4)
    if source == "profile":
        assert run_cli("calibrate", "--from", "labels.csv", "--screen-px", "1500x1000")[0] == 0
    data = (
        ["--profile", "default"]
        if source == "profile"
        else [write_dataset("mpii_raw"), "--architecture", "fast"]
    )
    status, output, _ = run_cli("train", *data, "--samples", 24)
    assert status == 0
    assert float(re.search(r"([\d.]+)° before", output)[1]) < 8, (
        "the labels are in the crop's frame"
    )


def test_profile_run_stores_no_eye_image_and_no_name(label_table, run_cli):
    calibrate = ["calibrate", "--from", "labels.csv", "--screen-px", "1500x1000"]
    assert run_cli(*calibrate, "--profile", "Wilhelmina")[0] == 0
    train = ["train", "--profile", "Wilhelmina", "--samples", 24, "-o", "run"]
    assert run_cli(*train)[0] == 0
    paths = list(Path("run").iterdir())
    file_names = {path.name for path in paths if not path.name.startswith("events.")}
    assert file_names == {"model.onnx", "model.safetensors", "settings.json"}
    assert [path.name for path in paths if b"wilhelmina" in path.read_bytes().lower()] == []
    assert json.loads(Path("run/settings.json").read_text())["people"] == []


def test_profile_run_stored_with_name_still_resumes(tmp_path):
    layer = torch.nn.Linear(2, 2)
    optimiser = MixedPrecisionOptimiser(layer, TrainingSettings(8, 2, 1e-3), torch.device("cpu"))
    stored_run = RunDirectory(tmp_path, {"dataset": "profile", "people": ["Ann"]})
    stored_run.save_state(3, layer, optimiser)
    current_run = RunDirectory(tmp_path, {"dataset": "profile", "people": []})
    assert current_run.load_state(layer, optimiser) == 3


def test_without_option_excludes_person_from_pseudo_label_training(
    run_cli, data_directory, portrait
):
    Path("portraits").mkdir()
    cv2.imwrite("portraits/a.png", portrait)
    Path("t.csv").write_text(
        "file,person,pitch_deg,yaw_deg\nportraits/a.png,Ann,0,0\nx.png,Bo,0,0\n"
    )
    teacher_options = (
        "--teacher",
        data_directory / "peers/intel",
        "--labelled",
        "t.csv",
        "--without",
        "bo",
    )
    assert run_cli("train", "portraits", *teacher_options, "--samples", 96, "--batch", 32)[0] == 0
    record = Checkpoint.load(Path("runs/taught/model.safetensors")).training
    assert (record["people"], record["labelled"], record["photographs"]) == (["Ann"], 1, 1)
