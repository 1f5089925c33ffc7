"""Output integrity on a full disk, interrupts and file locks, and absence of network access."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import pytest

from gazecaps import GazeTracker
from gazecaps.app.outputs.recording import OutputOptions
from gazecaps.app.sources.names import DEMO_CLIP_PATH
from gazecaps.app.storage import files
from gazecaps.app.storage.files import atomic_write
from tests.helpers import MAIN_COMMAND, read_frame_times, read_rows, serve_mjpeg

SIZE_LIMIT_SCRIPT = """
import resource, sys
from gazecaps.app.cli import main
resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[1]),) * 2)
main(sys.argv[2:])
"""


def track_with_size_limit(limit_bytes, *arguments):
    """Run `track` in a process whose files cannot exceed `limit_bytes`, as on a full disk."""
    pytest.importorskip("resource", reason="file size limits need POSIX")
    command = [sys.executable, "-B", "-c", SIZE_LIMIT_SCRIPT, str(limit_bytes), "track", *arguments]
    return subprocess.run(command, cwd=MAIN_COMMAND[1].parent, capture_output=True, text=True)


def assert_single_error(process, file_name):
    assert process.returncode == 1
    (error,) = process.stderr.splitlines()
    assert file_name in error


def test_full_disk_leaves_only_complete_rows(tmp_path):
    process = track_with_size_limit(9000, DEMO_CLIP_PATH, "--csv", tmp_path / "o.csv")
    assert_single_error(process, "o.csv")
    rows = read_rows(tmp_path / "o.csv")
    assert len(rows) > 20
    assert None not in rows[-1].values()


def test_full_disk_leaves_playable_video(tmp_path):
    video_path = tmp_path / "o.mp4"
    table_path = tmp_path / "o.csv"
    outputs = ("--video", video_path, "--csv", table_path, "--overwrite")
    arguments = (DEMO_CLIP_PATH, "--duration", "3.5", *outputs)
    assert track_with_size_limit(10**9, *arguments).returncode == 0
    complete_size_bytes = video_path.stat().st_size
    # With the second limit, only the video's index does not fit.
    for limit_bytes in (complete_size_bytes * 3 // 4, complete_size_bytes - 100):
        assert_single_error(track_with_size_limit(limit_bytes, *arguments), "o.mp4")
        assert read_frame_times(video_path)[-1] > float(read_rows(table_path)[-1]["time_s"]) - 1.2


def test_failed_atomic_write_keeps_old_file_and_reports_its_path(tmp_path):
    (tmp_path / "a.json").write_text("old")

    def write_until_disk_is_full():
        with atomic_write(tmp_path / "a.json") as temporary_path:
            temporary_path.write_text("ne")
            raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(OSError, match=r"a\.json"):
        write_until_disk_is_full()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_locked_sidecar_neither_ends_nor_blocks_live_recording(
    session, demo_frames, tmp_path, monkeypatch
):
    """On Windows, a rename fails while a virus scanner has the target open."""
    scanner_finished = threading.Event()
    replace_file = files.replace_file

    def replace_after_scan(source, target):
        if not scanner_finished.is_set():
            assert scanner_finished.wait(60), "the frame loop waited for the sidecar"
            raise PermissionError(errno.EACCES, "Access is denied")
        replace_file(source, target)

    monkeypatch.setattr(files, "replace_file", replace_after_scan)
    outputs = OutputOptions(tmp_path / "o.csv")
    with session.record_outputs(outputs):
        for frame in demo_frames[:5]:
            session.process_frame(replace(frame, captured_unix_s=1000.0 + 2 * frame.index))
        scanner_finished.set()
    assert len(read_rows(outputs.table)) == 5
    assert json.loads((tmp_path / "o.csv.json").read_text())["sources"][0]["frames"] == 5


def test_track_replaces_orphaned_sidecar_but_not_unrelated_json(run_cli):
    arguments = ("track", DEMO_CLIP_PATH, "--csv", "o.csv", "--duration", 0.1)
    assert run_cli(*arguments)[0] == 0
    Path("o.csv").unlink()
    assert run_cli(*arguments)[0] == 0
    Path("o.csv").unlink()
    Path("o.csv.json").write_text('{"mine": 1}')
    assert "o.csv.json exists" in run_cli(*arguments)[2][0]
    assert Path("o.csv.json").read_text() == '{"mine": 1}'


def trace_network_calls(directory, *arguments, wrapper_command=()):
    """Return each Internet socket call of a command, its children and its native libraries."""
    if not shutil.which("strace"):
        pytest.skip("strace is not installed")
    strace = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=%network", "-o", "trace.txt"]
    command = [*strace, *wrapper_command, *MAIN_COMMAND, *arguments]
    subprocess.run(command, cwd=directory, check=True, capture_output=True)
    trace_lines = (directory / "trace.txt").read_text().splitlines()
    return [line for line in trace_lines if "AF_INET" in line]


@pytest.mark.parametrize(
    "arguments",
    [
        ("track", DEMO_CLIP_PATH, "--csv", "o.csv", "--video", "o.mp4", "--duration", "1"),
        ("bench", "--frames", "20"),
        ("export", "fast", "-o", "o.onnx"),
    ],
    ids=lambda arguments: arguments[0],
)
def test_command_opens_no_network_connection(tmp_path, arguments):
    assert trace_network_calls(tmp_path, *arguments) == []


def test_window_opens_no_network_connection(tmp_path, home_directory):
    timeout_command = ("timeout", "--preserve-status", "6")
    assert trace_network_calls(tmp_path, "run", "--demo", wrapper_command=timeout_command) == []
    assert (home_directory / "window.ini").exists()


def test_network_trace_detects_native_library_connection(tmp_path, portrait):
    with serve_mjpeg(portrait, frames=900) as port:
        url = f"http://127.0.0.1:{port}/video"
        calls = trace_network_calls(tmp_path, "track", url, "--jsonl", "--duration", "0.2")
    assert any(str(port) in call for call in calls)


@pytest.mark.skipif(os.name != "posix", reason="sending SIGINT to a process needs POSIX")
def test_interrupt_keeps_rows_of_unfinished_parallel_jobs(tmp_path):
    def has_partial_rows():
        return any(path.stat().st_size > 3000 for path in tmp_path.glob(".parts-*/0.csv.partial"))

    arguments = (DEMO_CLIP_PATH, DEMO_CLIP_PATH, "--exact", "--csv", "o.csv", "--jobs", "2")
    with subprocess.Popen([*MAIN_COMMAND, "track", *arguments], cwd=tmp_path) as process:
        while not has_partial_rows():
            assert process.poll() is None
            time.sleep(0.02)
        process.send_signal(signal.SIGINT)
    assert len(read_rows(tmp_path / "o.csv")) > 10


@pytest.mark.parametrize("options", ["--csv o.csv", "--events o.csv --jobs 2"])
def test_track_rejects_output_locked_by_another_run(run_cli, tmp_path, options):
    first_run = GazeTracker(device="cpu").track(DEMO_CLIP_PATH, csv="o.csv", duration_s=1)
    next(first_run)
    status, _, (error,) = run_cli("track", DEMO_CLIP_PATH, *options.split(), "--overwrite")
    assert status == 1
    assert "Another run is writing o.csv" in error
    assert len(list(first_run)) + 1 == len(read_rows(tmp_path / "o.csv"))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["o.csv", "o.csv.json"]
