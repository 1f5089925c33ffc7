"""Variants and errors in a study's logs, videos and AOI table."""

import numpy as np
import pytest

from gazecaps.app.calibration.targets import TargetTrajectory
from gazecaps.app.errors import CalibrationError
from gazecaps.app.study.lag import estimate_lag
from tests.app.study.helpers import (
    TIME_COLUMNS,
    read_quality,
    read_result_column,
    read_trial_frames,
    read_video_images,
    replace_video,
    rewrite_table,
    shift_row,
)

AOI_HEADER = "stimulus,aoi,x_px,y_px,width_px,height_px"


def assert_only_p1_fails(run_cli, study, cause):
    status, output, errors = run_cli("study", "analyse", study)
    assert status == 1
    assert "1 of 3" in output
    assert any(line.startswith("Error: p1") and cause in line for line in errors)
    reason = read_quality(study)["reason"]
    assert cause in reason
    assert study.parent.name not in reason


def convert_to_milliseconds(row):
    return row | {column: float(row[column]) * 1000 for column in TIME_COLUMNS}


def convert_to_fractions(row):
    if not row["x_px"]:
        return row
    return row | {"x_px": float(row["x_px"]) / 1500, "y_px": float(row["y_px"]) / 1000}


def invert_y_axis(row):
    return row | {"y_px": row["y_px"] and 1000 - float(row["y_px"])}


def simulate_gaze(seed, lag_s):
    """Return 18 target trajectories, frame times, the gaze that follows them, and its noise."""
    rng = np.random.default_rng(seed)
    time_s = np.arange(0, 30, 1 / 30)
    points_px = rng.uniform(0, 1000, (18, 2))
    trajectories = [
        TargetTrajectory(np.array([index, index + 1]) * 1.2 + 4, np.array([point_px, point_px]))
        for index, point_px in enumerate(points_px)
    ]
    target_indices = ((time_s - lag_s - 4) // 1.2).astype(int).clip(0, 17)
    noise_mm = rng.normal(0, 20, (len(time_s), 2))
    return trajectories, time_s, points_px[target_indices] / 5 + noise_mm, noise_mm


def test_offset_log_in_spreadsheet_format_gives_same_results(study, run_cli, example_study):
    def convert_row(row):
        row = shift_row(row, -1.3)
        numbers = {
            column: str(row[column]).replace(".", ",") for column in (*TIME_COLUMNS, "x_px", "y_px")
        }
        texts = {"kind": row["kind"].title(), "stimulus": row["stimulus"][:-4].upper()}
        return {column: cell or "NA" for column, cell in (row | numbers | texts).items()}

    rewrite_table(study / "participants/p1/log.csv", convert_row, ";")
    assert run_cli("study", "analyse", study)[0] == 0
    assert float(read_quality(study)["shift_s"]) == pytest.approx(1.3, abs=0.07)
    for table_name, column in (("quality.csv", "accuracy_deg"), ("aois.csv", "dwell_s")):
        expected = read_result_column(example_study, table_name, column)
        assert read_result_column(study, table_name, column) == pytest.approx(expected, abs=0.15)


@pytest.mark.parametrize(
    ("transform_row", "cause"),
    [
        (convert_to_milliseconds, "seconds"),
        (convert_to_fractions, "fractions"),
        (invert_y_axis, "bottom"),
        (lambda row: shift_row(row, -3.1), "limit of the lag search"),
        (lambda row: row["kind"] != "calibration" and row, "Too few targets"),
        (lambda row: row | {"stimulus": row["stimulus"] and "lost.png"}, "'lost.png'"),
        (lambda row: row | {"kind": "practice"}, "'practice'"),
        (lambda row: row | {"screen_w_px": ""}, "screen_w_px"),
    ],
)
def test_invalid_log_fails_only_that_participant(study, run_cli, transform_row, cause):
    rewrite_table(study / "participants/p1/log.csv", transform_row)
    assert_only_p1_fails(run_cli, study, cause)
    assert not list((study / "results").rglob("*p1*"))


def test_corrupt_video_fails_only_that_participant(study, run_cli):
    (study / "participants/p1/video.mp4").write_bytes(b"no video")
    assert_only_p1_fails(run_cli, study, "video.mp4")
    assert not list((study / "results").rglob("*p1*"))


def test_duplicated_trial_is_rejected(study, run_cli):
    log_path = study / "participants/p1/log.csv"
    lines = log_path.read_text().splitlines()
    log_path.write_text("\n".join([*lines, next(line for line in lines if "sunrise" in line)]))
    assert_only_p1_fails(run_cli, study, "duplicated")


def test_video_that_ends_before_log_excludes_participant(study, run_cli):
    replace_video(study, read_video_images(study)[: read_trial_frames(study).stop - 15])
    assert_only_p1_fails(run_cli, study, "before its log ends")
    assert float(read_quality(study)["data_loss"]) < 0.3


@pytest.mark.parametrize(
    ("file_name", "cause"),
    [("log.xlsx", "log.xlsx is a spreadsheet"), ("log.csv.csv", "log.csv.csv is not read")],
)
def test_misnamed_log_is_named_in_error(study, run_cli, file_name, cause):
    (study / "participants/p1/log.csv").rename(study / "participants/p1" / file_name)
    assert_only_p1_fails(run_cli, study, cause)


@pytest.mark.parametrize("file_name", ["aois.csv.csv", "aois.xlsx", "aoi.csv", "AOIs (1).csv"])
def test_misnamed_aoi_table_is_rejected(study, run_cli, file_name):
    (study / "aois.csv").rename(study / file_name)
    status, _, (error,) = run_cli("study", "analyse", study)
    assert status == 1
    assert file_name in error


@pytest.mark.parametrize(
    ("columns", "times", "cause"),
    [
        ("start_s,end_s", "0,2000", "milliseconds"),
        ("start_s,end_s", "2000,4000", "milliseconds"),
        ("start_s,end_s", "14,16", "log's clock"),
        ("start_s,end_s", "40,42", "after the end of every trial"),
        ("start_ms,end_ms", "0,2000", "start_ms is not supported"),
    ],
)
def test_aoi_times_in_wrong_unit_or_clock_are_rejected(study, run_cli, columns, times, cause):
    (study / "aois.csv").write_text(f"{AOI_HEADER},{columns}\nsunrise,all,0,0,1500,1000,{times}")
    status, _, (error,) = run_cli("study", "analyse", study)
    assert status == 1
    assert cause in error


def test_aoi_times_limit_dwell_time(study, run_cli):
    rows = ["sunrise,early,0,0,1500,1000,0,1", "sunrise,late,0,0,1500,1000,1,60"]
    rows.append("sunrise,all,0,0,1500,1000,,")
    (study / "aois.csv").write_text("\n".join([f"{AOI_HEADER},start_s,end_s", *rows]))
    assert run_cli("study", "analyse", study)[0] == 0
    early_s, late_s, total_s = read_result_column(study, "aois.csv", "dwell_s")
    assert early_s == pytest.approx(1, abs=0.15)
    assert early_s + late_s == pytest.approx(total_s, abs=0.002)


def test_limit_on_unmeasured_metric_excludes_participant(study, run_cli):
    log_path = study / "participants/p1/log.csv"
    rewrite_table(log_path, lambda row: row["kind"] != "validation" and row)
    assert run_cli("study", "analyse", study, "--max-drift", 2)[0] == 0
    quality = read_quality(study)
    assert quality["included"] == "0"
    assert quality["reason"] == "drift_deg has a limit, but could not be measured"
    assert read_quality(study, "p2")["included"] == "1"


def test_quality_table_contains_no_absolute_path(study, run_cli):
    stimulus_path = "/home/ann lee/stimuli/lost.png"
    rewrite_table(
        study / "participants/p1/log.csv",
        lambda row: row | {"stimulus": row["stimulus"] and stimulus_path},
    )
    (study / "results/gaze/p2.csv").unlink()
    (study / "results/gaze/p2.csv.json").unlink()
    (study / "results/gaze/p2.csv.json").mkdir()
    run_cli("study", "analyse", study)
    assert "'lost.png'" in read_quality(study)["reason"]
    assert "results/gaze/p2.csv" in read_quality(study, "p2")["reason"].replace("\\", "/")
    assert study.parent.name not in (study / "results/quality.csv").read_text()


@pytest.mark.parametrize("seed", range(8))
def test_estimate_lag_recovers_lag_from_noisy_gaze(seed):
    lag_s = np.random.default_rng(seed).uniform(-2.5, 2.5)
    trajectories, time_s, gaze_mm, noise_mm = simulate_gaze(seed, lag_s)
    assert estimate_lag(trajectories, time_s, gaze_mm).lag_s == pytest.approx(lag_s, abs=0.05)
    assert estimate_lag(trajectories, time_s, noise_mm).lag_s is None


@pytest.mark.parametrize("lag_s", [-3.3, 3.3])
def test_estimate_lag_rejects_lag_beyond_search_range(lag_s):
    trajectories, time_s, gaze_mm, _ = simulate_gaze(0, lag_s)
    with pytest.raises(CalibrationError, match="limit of the lag search"):
        estimate_lag(trajectories, time_s, gaze_mm)
