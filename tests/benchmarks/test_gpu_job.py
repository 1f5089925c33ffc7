"""The GPU job's control flow, and a rehearsal of some of its steps on the CPU."""

import json

import pytest
from click.testing import CliRunner

from benchmarks import gpu_job
from benchmarks.gpu_checks import compare_gaze_tables


def create_step(name, script, **options):
    return gpu_job.JobStep(name, ["-c", script], **options)


def read_results(directory):
    return json.loads((directory / "results.json").read_text())


def test_job_continues_after_failure_and_repeats_only_unsuccessful_steps(tmp_path):
    steps = [
        create_step("first", "print(1)"),
        create_step("failing", "raise SystemExit('no GPU')"),
        create_step("hanging", "import time; time.sleep(600)", timeout_s=0.1),
        create_step("last", f"print(open({str(tmp_path / 'results.json')!r}).read())"),
    ]
    assert not gpu_job.run_job(steps, tmp_path, time_limit_s=300)
    results = read_results(tmp_path)
    assert [result["status"] for result in results.values()] == ["ok", "failed", "timeout", "ok"]
    assert results["failing"]["messages"] == "no GPU"
    assert list(results["last"]["result"]) == ["first", "failing", "hanging"]

    repaired_steps = [create_step(step.name, "print(2)") for step in steps[:3]]
    assert gpu_job.run_job(repaired_steps, tmp_path, time_limit_s=300)
    results = read_results(tmp_path)
    assert [results[step.name]["result"] for step in repaired_steps] == [1, 2, 2]


def test_job_starts_no_step_after_time_limit(tmp_path):
    assert not gpu_job.run_job([create_step("late", "print(1)")], tmp_path, time_limit_s=0)
    assert not (tmp_path / "results.json").exists()


def test_rehearsal_runs_selected_steps_in_given_order(tmp_path):
    steps = ["--step", "threads", "--step", "*-fast-cpu", "--step", "environment"]
    outcome = CliRunner().invoke(gpu_job.main, [str(tmp_path), "--rehearse", *steps])
    assert outcome.exit_code == 0, outcome.output
    results = {name: entry["result"] for name, entry in read_results(tmp_path).items()}
    assert list(results) == ["threads", "track-fast-cpu", "bench-fast-cpu", "environment"]
    assert results["threads"]["wrong_outputs"] == 0
    assert results["track-fast-cpu"]["demo.mp4"]["compared_rows"] == 4
    assert results["bench-fast-cpu"]["provider"] == "CPUExecutionProvider"


def test_table_comparison_reports_differences_and_unmatched_rows(tmp_path):
    header = "frame,face_id,pitch_deg,yaw_deg\n"
    (tmp_path / "gpu.csv").write_text(f"{header}0,0,0,1\n1,0,3,0\n2,0,,\n")
    (tmp_path / "cpu.csv").write_text(f"{header}0,0,0,0\n1,0,0,0\n2,0,0,0\n")
    comparison = compare_gaze_tables(tmp_path / "gpu.csv", tmp_path / "cpu.csv")
    assert comparison["unmatched_rows"] == 1
    assert comparison["mean_difference_deg"] == pytest.approx(2)
    assert comparison["max_difference_deg"] == pytest.approx(3)
