"""`gazecaps track` with --out-dir, --jobs and --dask."""

import os
import shutil
import subprocess
import time
from functools import partial
from pathlib import Path

import cv2
import psutil
import pytest
from distributed import LocalCluster

from gazecaps.app.batch.jobs import collect_outcomes
from gazecaps.app.batch.workers import open_executor
from gazecaps.app.sources.names import DEMO_CLIP_PATH
from tests.helpers import MAIN_COMMAND, read_rows, write_clip

SOURCE_NAMES = ("a/clip.mp4", "a/clip.png", "b/clip.mp4")
LOOPBACK_CLUSTER_OPTIONS = {
    "host": "127.0.0.1",
    "dashboard_address": None,
    "worker_dashboard_address": False,
}


@pytest.fixture(autouse=True)
def input_directory(tmp_path, demo_frames):
    """Create the directory `in` with the files in SOURCE_NAMES."""
    directory = tmp_path / "in"
    for name, first_index in (("a", 0), ("b", 40)):
        (directory / name).mkdir(parents=True)
        images = [frame.image for frame in demo_frames[first_index : first_index + 12]]
        write_clip(directory / name / "clip.mp4", images)
    cv2.imwrite(str(directory / "a/clip.png"), demo_frames[80].image)
    return directory


def read_outputs(directory):
    """Return the bytes of each table and sidecar below `directory`, by relative path."""
    paths = Path(directory).rglob("*.csv*")
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def test_tables_are_identical_for_single_runs_processes_and_dask(run_cli):
    for name in SOURCE_NAMES:
        assert run_cli("track", f"in/{name}", "--csv", f"single/{name}.csv")[0] == 0
    with LocalCluster(n_workers=2, threads_per_worker=1, **LOOPBACK_CLUSTER_OPTIONS) as cluster:
        options_by_directory = {
            "serial": [],
            "parallel": ["--jobs", 2],
            "dask": ["--dask", cluster.scheduler_address],
        }
        for directory, options in options_by_directory.items():
            assert run_cli("track", "in", "--out-dir", directory, *options)[0] == 0
            assert read_outputs(directory) == read_outputs("single")


def test_merged_table_keeps_source_order_despite_failed_file(run_cli, tmp_path):
    Path("in/a/bad.mp4").write_bytes(b"junk" * 99)
    for name, job_count in (("serial.csv", 1), ("parallel.csv", 0)):
        status, _, (error,) = run_cli("track", "in", "--csv", name, "--jobs", job_count)
        assert status == 1
        assert "bad.mp4" in error
    assert Path("serial.csv").read_bytes() == Path("parallel.csv").read_bytes()
    assert Path("serial.csv.json").read_bytes() == Path("parallel.csv.json").read_bytes()
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "in",
        "parallel.csv",
        "parallel.csv.json",
        "serial.csv",
        "serial.csv.json",
    ]


def test_rerun_tracks_only_failed_and_modified_files(run_cli, input_directory, demo_frames):
    images = [frame.image for frame in demo_frames[:60]]
    video_path = write_clip(input_directory / "a/truncated.mkv", images)
    complete_bytes = video_path.read_bytes()
    video_path.write_bytes(complete_bytes[: len(complete_bytes) // 2])
    status, output, (error,) = run_cli("track", "in", "--out-dir", "out")
    assert status == 1
    assert "ended unexpectedly" in error
    assert "3 of 4 files" in output
    assert 5 < len(read_rows(Path("out/a/truncated.mkv.csv.partial"))) < 60

    video_path.write_bytes(complete_bytes)
    os.utime("out/b/clip.mp4.csv", (0, 0))
    status, output, _ = run_cli("track", "in", "--out-dir", "out")
    assert status == 0
    assert "Skipped 2" in output
    assert "72 frames in 2 of 2" in output
    source_names = (*SOURCE_NAMES, "a/truncated.mkv")
    expected_names = {name + suffix for name in source_names for suffix in (".csv", ".csv.json")}
    assert read_outputs("out").keys() == expected_names


def test_rerun_rejects_table_of_another_source(run_cli):
    assert run_cli("track", "in/a/clip.mp4", "--out-dir", "out")[0] == 0
    original_outputs = read_outputs("out")
    status, _, (error,) = run_cli("track", "in/b/clip.mp4", "--out-dir", "out")
    assert status == 1
    assert "was not generated from" in error
    assert read_outputs("out") == original_outputs


@pytest.mark.parametrize(
    ("options", "setting_name"),
    [
        ("--fov 90", "lens"),
        ("--fov 50 --smooth", "smooth"),
        ("--fov 50 --mirror", "framing"),
        ("--fov 50 --eye left", "eye"),
    ],
)
def test_rerun_rejects_table_generated_with_different_settings(run_cli, options, setting_name):
    arguments = ("track", "in/a/clip.png", "--out-dir", "out")
    assert run_cli(*arguments, "--fov", 50)[0] == 0
    assert "Skipped 1" in run_cli(*arguments, "--fov", 50)[1]
    original_outputs = read_outputs("out")
    assert f"a different value of {setting_name}" in run_cli(*arguments, *options.split())[2][0]
    assert read_outputs("out") == original_outputs


@pytest.mark.parametrize(
    "arguments", ["0 --out-dir out", "in --jobs 2 --video o.mp4", "in --out-dir out --csv o.csv"]
)
def test_batch_options_reject_live_source_and_incompatible_outputs(run_cli, arguments):
    status, _, (error,) = run_cli("track", *arguments.split())
    assert status == 2
    assert "--out-dir" in error


def test_rerun_tracks_source_replaced_by_file_with_older_mtime(run_cli):
    assert run_cli("track", "in", "--out-dir", "out")[0] == 0
    shutil.copy("in/b/clip.mp4", "in/a/clip.mp4")
    os.utime("in/a/clip.mp4", (1000, 1000))
    assert "Skipped 2" in run_cli("track", "in", "--out-dir", "out")[1]
    replaced_yaws = [row["yaw_deg"] for row in read_rows(Path("out/a/clip.mp4.csv"))]
    assert replaced_yaws == [row["yaw_deg"] for row in read_rows(Path("out/b/clip.mp4.csv"))]


def test_rerun_finds_tables_from_another_working_directory(run_cli, tmp_path, monkeypatch):
    assert run_cli("track", "in/a", "--out-dir", "out")[0] == 0
    monkeypatch.chdir("in")
    assert "Skipped 2" in run_cli("track", "a", "--out-dir", "../out")[1]
    assert "Skipped 2" in run_cli("track", ".", "--out-dir", "../out")[1]
    table_names = {name for name in read_outputs(tmp_path / "out") if name.endswith(".csv")}
    assert table_names == {"clip.mp4.csv", "clip.png.csv", "b/clip.mp4.csv"}


def test_batch_events_equal_serial_events(run_cli):
    assert run_cli("track", "in", "--events", "serial.csv")[0] == 0
    assert run_cli("track", "in", "--events", "parallel.csv", "--jobs", 2)[0] == 0
    assert run_cli("track", "in", "--out-dir", "out")[0] == 0
    assert run_cli("track", "in", "--out-dir", "out", "--events")[0] == 0
    assert "Skipped 3" in run_cli("track", "in", "--out-dir", "out", "--events", "merged.csv")[1]
    expected_rows = read_rows(Path("serial.csv"))
    assert read_rows(Path("parallel.csv")) == expected_rows
    assert read_rows(Path("merged.csv")) == expected_rows
    assert read_rows(Path("out/b/clip.mp4.events.csv"))[-1] == expected_rows[-1]


def test_event_table_with_other_columns_is_rewritten_before_merging(run_cli):
    arguments = ("track", "in", "--out-dir", "out", "--events")
    assert run_cli(*arguments, "first.csv")[0] == 0
    Path("out/b/clip.mp4.events.csv").write_text("source,face_id,kind\nin/b/clip.mp4,0,fixation\n")
    assert "Skipped 2" in run_cli(*arguments, "second.csv")[1]
    assert read_rows(Path("second.csv")) == read_rows(Path("first.csv"))


def test_dask_worker_recognises_people_enrolled_on_client(run_cli, tmp_path, home_directory):
    assert run_cli("faces", "enrol", "Ann", "in/a/clip.png")[0] == 0
    worker_environment = {"GAZECAPS_HOME": str(tmp_path / "worker-home")}
    with LocalCluster(n_workers=1, env=worker_environment, **LOOPBACK_CLUSTER_OPTIONS) as cluster:
        os.environ["GAZECAPS_HOME"] = str(home_directory)  # LocalCluster overwrites the client's.
        options = ("--csv", "o.csv", "--recognise", "--dask", cluster.scheduler_address)
        assert run_cli("track", "in/a/clip.png", *options)[0] == 0
    assert [row["person"] for row in read_rows(Path("o.csv"))] == ["Ann"]


def test_job_that_always_crashes_does_not_fail_other_jobs():
    calls = [("a", partial(int, 1)), ("b", partial(os._exit, 3)), ("c", partial(int, 2))]
    with open_executor(2, None) as executor:
        first, error, last = collect_outcomes(calls, executor)
    assert (first, last) == (1, 2)
    assert "b failed: its worker process died twice (exit code 3)" in str(error)


@pytest.fixture
def running_batch(tmp_path):
    """A `track` process that has started its first file, and its worker processes."""
    (tmp_path / "long").mkdir()
    for index in range(4):
        shutil.copy(DEMO_CLIP_PATH, tmp_path / f"long/{index}.mp4")
    command = [*MAIN_COMMAND, "track", "long", "--out-dir", "out", "--jobs", "2", "--duration", "8"]
    with subprocess.Popen(command, cwd=tmp_path) as process:
        while process.poll() is None and not any(tmp_path.glob("out/*.partial")):
            time.sleep(0.01)
        children = psutil.Process(process.pid).children()
        yield process, [child for child in children if "spawn_main" in " ".join(child.cmdline())]


needs_direct_children = pytest.mark.skipif(
    os.name != "posix", reason="on Windows, a virtual environment's launcher adds a process level"
)


@needs_direct_children
def test_job_of_killed_worker_is_retried(running_batch, tmp_path):
    process, workers = running_batch
    workers[0].kill()
    assert process.wait() == 0
    assert len(list(tmp_path.glob("out/*.csv"))) == 4


@needs_direct_children
def test_workers_exit_when_parent_is_killed(running_batch):
    process, workers = running_batch
    process.kill()
    _, remaining_workers = psutil.wait_procs(workers, timeout=5)
    assert len(workers) == 2
    assert {worker.status() for worker in remaining_workers} <= {psutil.STATUS_ZOMBIE}
