"""`evaluate` on MPIIFaceGaze's uncropped frames."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest

from gazecaps.app.gaze.model import DEFAULT_MODEL_PATH, GazeModel
from gazecaps.app.geometry import angles_to_direction
from gazecaps.export.datasets.layouts import open_dataset
from gazecaps.export.datasets.mpii_raw import read_recordings
from gazecaps.export.datasets.scoring import score_model
from gazecaps.export.evaluation.metrics import GazeRay
from gazecaps.export.evaluation.recordings import (
    CalibrationProtocol,
    TargetFrame,
    score_rays,
    split_calibration_frames,
)
from gazecaps.export.onnx.metadata import write_model
from tests.export import layouts


@pytest.fixture
def sample_directory(data_directory):
    """24 real frames of each even-numbered person."""
    return data_directory / "mpiifacegaze/sample"


@pytest.fixture
def p12_directory(sample_directory, tmp_path):
    """A writable dataset of one person, who has 11 frames on day02 and 13 on other days."""
    shutil.copytree(
        sample_directory / "p12", tmp_path / "dataset/p12", copy_function=shutil.copyfile
    )
    return tmp_path / "dataset"


@pytest.fixture
def run_evaluate(run_cli):
    """Returns a function that runs `evaluate --json`, and returns its report and warnings."""

    def run_command(*arguments):
        status, stdout, stderr_lines = run_cli("evaluate", *arguments, "--json")
        assert status == 0, stderr_lines
        return json.loads(stdout), stderr_lines

    return run_command


def create_frame(day="day01", target_cam_mm=None):
    return TargetFrame(Path(day), day, np.zeros(2), target_cam_mm)


def test_default_model_accuracy_on_real_frames(run_evaluate, sample_directory):
    options = ("--calibration-frames", 12, "--calibration-days", "all")
    report, _ = run_evaluate(sample_directory, *options)
    assert (len(report["people"]), report["frames"]) == (8, 192)
    assert report["with_gaze"] >= 186
    assert report["uncalibrated_deg"] < 6.3
    assert report["offset_removed_deg"] < 4.3
    assert report["pitch_slope"] > 0.72
    assert report["yaw_slope"] > 0.78
    assert report["calibration_frames"] == 8 * 12
    assert report["calibration_test_frames"] == report["with_gaze"] - 8 * 12
    assert report["calibrated_deg"] < 4.3


def test_screen_maps_target_pixels_to_labelled_3d_targets(sample_directory):
    for recording in read_recordings(sample_directory, with_screens=True):
        for frame in recording.frames:
            target_mm = recording.screen.pixels_to_cam_mm(frame.target_px)
            assert target_mm == pytest.approx(frame.target_cam_mm, abs=0.05)


def test_one_day_calibration_matches_calibrate_command(run_cli, run_evaluate, p12_directory):
    report, (warning,) = run_evaluate(p12_directory, "--calibration-frames", 40)
    assert (report["calibration_frames"], report["calibration_test_frames"]) == (11, 13)
    assert "11 frames instead of 40" in warning
    assert report["calibrated_deg"] < report["uncalibrated_deg"]

    (recording,) = read_recordings(p12_directory, with_screens=True)
    rows = [
        f"{frame.image_path},{layouts.join_numbers(',', frame.target_px)}"
        for frame in recording.frames
        if frame.day == "day02"
    ]
    layouts.write_lines(Path("targets.csv"), ["file,x_px,y_px", *rows])
    camera_file = cv2.FileStorage("camera.yml", cv2.FILE_STORAGE_WRITE)
    camera_file.write("camera_matrix", recording.camera.matrix)
    camera_file.write("distortion_coefficients", recording.camera.distortion)
    camera_file.release()
    screen_options = ("--screen-px", "1280x800", "--screen-mm", "286x179")
    options = ("--from", "targets.csv", "--camera-file", "camera.yml", *screen_options)
    status, stdout, _ = run_cli("calibrate", *options)
    assert status == 0
    assert f"Accuracy {report['reported_deg']:.1f}°" in stdout


def test_calibration_skips_repeated_images_and_off_screen_targets(run_evaluate, p12_directory):
    label_path = p12_directory / "p12/p12.txt"
    rows = [line.split() for line in label_path.read_text().splitlines()]
    rows[0][1] = "1500"  # The screen is 1280 px wide.
    layouts.write_lines(label_path, map(" ".join, rows))
    list_path = p12_directory / "Evaluation Subset/sample list for eye image/p12.txt"
    layouts.write_lines(list_path, [f"{row[0]} {eye}" for eye in ("left", "right") for row in rows])
    report, _ = run_evaluate(p12_directory, "--calibration-frames", 12, "--calibration-days", "all")
    assert report["frames"] == 48
    assert (report["calibration_frames"], report["calibration_test_frames"]) == (12, 11)


def test_calibration_without_test_frames_is_an_error(run_cli, p12_directory):
    options = ("--calibration-frames", 24, "--calibration-days", "all")
    status, _, (warning, error) = run_cli("evaluate", p12_directory, *options)
    assert status == 1
    assert "none of the 24 usable frames" in warning
    assert "No person" in error


@pytest.mark.parametrize("seed", range(10))
def test_calibration_and_test_frames_are_disjoint(seed):
    rng = np.random.default_rng(seed)
    frames = [create_frame(f"day{day}") for day in np.sort(rng.integers(0, 5, 60))]
    calibration, test = split_calibration_frames(frames, CalibrationProtocol(9, "all"))
    assert len(calibration) == 9
    assert sorted(calibration + test) == list(range(60))
    assert len({frames[index].day for index in calibration}) > 1

    calibration, test = split_calibration_frames(frames, CalibrationProtocol(9, "one"))
    (day,) = {frames[index].day for index in calibration}
    assert len(calibration) == 9
    assert test == [index for index, frame in enumerate(frames) if frame.day != day]


def test_score_recovers_known_offset_and_slopes():
    origin_mm = np.array([0.0, 0.0, 500.0])
    true_deg = np.array([(pitch, yaw) for pitch in (-10, 0, 10) for yaw in (-20, 0, 20)])
    targets_mm = origin_mm + 500 * angles_to_direction(*np.radians(true_deg).T)
    frames = [create_frame(target_cam_mm=target_mm) for target_mm in targets_mm]

    def score_estimates(estimated_deg):
        directions = angles_to_direction(*np.radians(estimated_deg).T)
        rays = [GazeRay(origin_mm, direction) for direction in directions]
        return score_rays([*frames, frames[0]], [*rays, None])

    shifted = score_estimates(true_deg + np.array([3, 0]))
    assert (shifted.frames, shifted.with_gaze) == (10, 9)
    assert (shifted.uncalibrated_deg, shifted.pitch_offset_deg) == pytest.approx((3, 3))
    assert (shifted.offset_removed_deg, shifted.yaw_offset_deg) == pytest.approx((0, 0), abs=1e-4)
    scaled = score_estimates(true_deg * (0.7, 0.9))
    assert (scaled.pitch_slope, scaled.yaw_slope) == pytest.approx((0.7, 0.9))


def test_pipeline_uses_dataset_camera_unless_lens_is_given(run_evaluate, write_dataset):
    directory = write_dataset("mpii_raw")
    default_deg, same_lens_deg, wide_lens_deg = (
        run_evaluate(directory, *options)[0]["uncalibrated_deg"]
        for options in ((), ("--fov", layouts.FOV_DEG), ("--fov", 90))
    )
    assert default_deg == pytest.approx(same_lens_deg, abs=0.1)
    assert abs(default_deg - wide_lens_deg) > 0.5


def test_whole_face_model_is_also_scored_on_dataset_crops(run_cli, run_evaluate, write_dataset):
    directory = write_dataset("mpii_raw")
    report, _ = run_evaluate(directory, "--model", "paper")
    model = GazeModel(DEFAULT_MODEL_PATH.with_name("paper.onnx"), "cpu")
    expected = score_model(open_dataset(directory), model)
    assert (report["pictures"], report["with_gaze"]) == (9, 9)
    assert report["error_deg"] == pytest.approx(expected["error_deg"], abs=0.01)
    assert report["people"]["p01"]["error_deg"] == pytest.approx(report["error_deg"], abs=0.01)
    header, *_, last_row = run_cli("evaluate", directory, "--model", "paper")[1].splitlines()[1:]
    assert header.endswith("yaw slope  crops  crop error")
    assert last_row.split()[:4] == ["overall", "9", "100.0%", f"{report['uncalibrated_deg']:.2f}°"]


def test_training_people_are_excluded(run_evaluate, write_dataset, tmp_path):
    record = {"dataset": "MPIIFaceGaze", "people": ["p00", "p02"]}
    info = replace(GazeModel(device="cpu").info, training=record)
    write_model(onnx.load(DEFAULT_MODEL_PATH), info, tmp_path / "model.onnx")
    report, (warning,) = run_evaluate(write_dataset("mpii_raw"), "--model", "model.onnx")
    assert list(report["people"]) == ["p01"]
    assert "p00, p02" in warning


@pytest.mark.parametrize(
    ("layout", "options", "message"),
    [
        ("mpii_raw", "--calibration-days all", "needs --calibration-frames"),
        ("mpii_raw", "--calibration-frames 9", "screenSize.mat is missing"),
        ("mpii_raw", "--rotate 90", "apply only to a CSV"),
        ("mpii_normalised", "--calibration-frames 9", "uncropped frames"),
    ],
)
def test_invalid_options_are_rejected(run_cli, write_dataset, layout, options, message):
    status, _, stderr_lines = run_cli("evaluate", write_dataset(layout), *options.split())
    assert status != 0
    assert message in stderr_lines[-1]
