import json
import subprocess
from dataclasses import replace

import cv2
import numpy as np
import onnx
import pytest

from gazecaps.app.gaze.model import DEFAULT_MODEL_PATH, GazeModel
from gazecaps.app.geometry import angles_to_rotation
from gazecaps.export.evaluation.labels import read_labels
from gazecaps.export.evaluation.metrics import GazeRay, average_scores, score_people
from gazecaps.export.onnx.metadata import write_model
from tests.helpers import detect_faces, get_gaze_angles_deg

ORIGIN_MM = np.array([20.0, 40.0, 500.0])


def create_screen_labels(directory, points_px, person="a"):
    """Return labels for `points_px` on a screen that is 1000 px and 300 mm wide."""
    header = "file,person,run,x_px,y_px,screen_w_px,screen_w_mm\n"
    rows = "".join(f"f,{person},1,{x},{y},1000,300\n" for x, y in points_px)
    (directory / "labels.csv").write_text(header + rows)
    return read_labels(directory / "labels.csv")


def test_screen_origin_is_at_positive_x_below_camera(tmp_path):
    top_left, lower_right = create_screen_labels(tmp_path, [(0, 0), (1000, 500)])
    camera_origin = np.zeros(3)
    assert top_left.compute_true_direction(ORIGIN_MM) + ORIGIN_MM == pytest.approx((150, 5, 0))
    assert lower_right.compute_true_direction(camera_origin) == pytest.approx((-150, 155, 0))


def test_constant_offset_raises_uncalibrated_error_but_not_screen_error(tmp_path):
    labels = create_screen_labels(tmp_path, np.random.default_rng(0).uniform(0, 600, (60, 2)))
    offset = angles_to_rotation(np.radians(3), 0.0, 0.0)
    rays = [
        GazeRay(ORIGIN_MM, offset @ label.compute_true_direction(ORIGIN_MM)) for label in labels
    ]
    score = score_people(zip(labels, rays, strict=True))["a"]
    assert score.uncalibrated_deg == pytest.approx(3, abs=0.1)
    assert score.screen_percent < 0.2


def test_screen_error_is_median_error_of_frames_outside_fit(tmp_path):
    labels = create_screen_labels(tmp_path, np.random.default_rng(0).uniform(0, 600, (31, 2)))
    rays = []
    for index, label in enumerate(labels):
        error_mm = np.array([30 * (index % 2), 0, 0])  # The fit uses the even frames.
        rays.append(GazeRay(ORIGIN_MM, label.compute_true_direction(ORIGIN_MM) + error_mm))
    assert score_people(zip(labels, rays, strict=True))["a"].screen_percent == pytest.approx(10)


def test_average_weights_people_equally_and_counts_frames_without_gaze(tmp_path):
    (label_a,) = create_screen_labels(tmp_path, [(500, 0)], "a")
    (label_b,) = create_screen_labels(tmp_path, [(500, 0)], "b")
    origin_mm = np.array([0.0, 5.0, 100.0])
    exact_ray = GazeRay(origin_mm, np.array([0, 0, -1.0]))
    ray_45_deg_off = GazeRay(origin_mm, np.array([1, 0, -1.0]))
    scores = score_people([(label_a, exact_ray)] * 9 + [(label_b, ray_45_deg_off), (label_b, None)])
    mean = average_scores(list(scores.values()))
    assert (mean.frames, mean.with_gaze) == (11, 10)
    assert mean.uncalibrated_deg == pytest.approx(22.5)


def test_evaluate_reads_files_and_git_blobs(run_cli, tmp_path, pipeline, portrait):
    cv2.imwrite("face.png", portrait)
    pitch, yaw = get_gaze_angles_deg(detect_faces(pipeline, portrait)[0])
    subprocess.run(["git", "init", "-q", "--bare", "repo"], check=True)
    hash_command = ["git", "-C", "repo", "hash-object", "-w", tmp_path / "face.png"]
    blob = subprocess.check_output(hash_command, text=True).strip()
    for column, name, options in (("file", "face.png", []), ("blob", blob, ["--frames", "repo"])):
        (tmp_path / "t.csv").write_text(f"{column},pitch_deg,yaw_deg\n{name},{pitch + 5},{yaw}\n")
        report = json.loads(run_cli("evaluate", "t.csv", "--json", *options)[1])
        assert report["uncalibrated_deg"] == pytest.approx(5, abs=0.01)
    assert "5.00°" in run_cli("evaluate", "t.csv", "--frames", "repo", "--model", "fast")[1]
    status, _, (error,) = run_cli("evaluate", "t.csv")
    assert status == 1
    assert "line 2" in error
    assert "--frames" in error


def test_evaluate_ignores_name_case_and_excludes_training_people(run_cli, tmp_path, portrait):
    cv2.imwrite("face.png", portrait)
    rows = "".join(f"face.png,{person},0,0\n" for person in ("Bob", "BOB", "Ann"))
    (tmp_path / "t.csv").write_text(f"file,person,pitch_deg,yaw_deg\n{rows}")
    people = json.loads(run_cli("evaluate", "t.csv", "--json")[1])["people"]
    assert {name: score["frames"] for name, score in people.items()} == {"Bob": 2, "Ann": 1}

    def evaluate_model_trained_on(*training_people):
        record = {"start": {"dataset": "train.csv", "people": training_people}}
        info = replace(GazeModel(device="cpu").info, training=record)
        write_model(onnx.load(DEFAULT_MODEL_PATH), info, tmp_path / "m.onnx")
        return run_cli("evaluate", "t.csv", "--json", "--model", "m.onnx")

    _, stdout, (warning,) = evaluate_model_trained_on("bob")
    assert list(json.loads(stdout)["people"]) == ["Ann"]
    assert "Bob" in warning
    _, _, (error,) = evaluate_model_trained_on("bob", "ann")
    assert "trained on everyone" in error
