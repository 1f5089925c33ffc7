"""Measures `study analyse` on real people: python -m benchmarks.study DATA --frames REPOSITORY...

Each person's frames are encoded as one video. The first targets are the calibration, the next the
validation, and the rest are trials. In a trial, the gaze should be in the target's screen quadrant.
"""

import csv
import json
import os
import re
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

import click
import cv2
import numpy as np

from benchmarks.screen_targets import FOV_DEG, load_labelled_frames
from gazecaps.app.calibration.profile import Display
from gazecaps.app.geometry import Image
from gazecaps.app.outputs.video import VideoWriter
from gazecaps.app.sources.frame import Frame
from gazecaps.app.study.example import add_sensor_noise
from gazecaps.app.study.log_writer import StudyLogWriter
from gazecaps.export.evaluation.labels import GazeLabel

_STIMULUS_SIZE_PX = (1600, 1000)
_FPS = 15
_QUADRANTS = {f"{x}{y}": (800 * x, 500 * y, 800, 500) for x in (0, 1) for y in (0, 1)}
_EXISTING_PATH = click.Path(exists=True, path_type=Path)


class _CommandResult(NamedTuple):
    output: str
    cpu_time_s: float
    peak_memory_mb: float


def run_gazecaps(*arguments: object) -> _CommandResult:
    """Run a command in a subprocess, and measure its resource usage. Linux only."""
    start_cpu_time_s = _get_child_cpu_time_s()
    peak_memory_kb = 0
    command = [sys.executable, "main.py", *map(str, arguments)]
    with subprocess.Popen(
        command, text=True, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as process:
        while process.poll() is None:  # The peak in `rusage` would include this process's.
            status = Path(f"/proc/{process.pid}/status").read_text()
            if match := re.search(r"VmHWM:\s*(\d+)", status):
                peak_memory_kb = max(peak_memory_kb, int(match[1]))
            time.sleep(0.2)
        output = process.communicate()[0]
    if process.returncode:
        raise click.ClickException(f"gazecaps {arguments[0]} exited with {process.returncode}.")
    return _CommandResult(output, _get_child_cpu_time_s() - start_cpu_time_s, peak_memory_kb / 1000)


def _get_child_cpu_time_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _read_rows(path: Path) -> list[dict[str, Any]]:
    return list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))


def _assign_row_kind(label: GazeLabel) -> str:
    """Split a video by time, and a set of images by run."""
    if label.row.has_value("time_s"):
        quarter = int(label.row.parse_number("time_s") // 11)
        return ("calibration", "validation", "trial", "trial")[quarter]
    run = int(label.run)
    if run <= 4:
        return "calibration"
    return "validation" if run <= 6 else "trial"


def _build_display(label: GazeLabel) -> Display:
    """Return the label's screen, scaled to the width of the stimulus."""
    aspect_ratio = label.row.parse_number("screen_h_px") / label.row.parse_number("screen_w_px")
    width_px = _STIMULUS_SIZE_PX[0]
    return Display("", (width_px, round(width_px * aspect_ratio)), (label.screen_w_mm or 0, 0))


def _write_participant(
    directory: Path, frames: Iterator[tuple[GazeLabel, Image]]
) -> dict[str, float]:
    """Write a video and log, with one second per still image. Return the true dwell by quadrant."""
    true_dwell_s = dict.fromkeys(_QUADRANTS, 0.0)
    rng = np.random.default_rng(0)
    frame_index = 0
    log_writer = None
    with closing(VideoWriter(directory / "video.mp4", 18)) as video_writer:
        for label, image in frames:
            display = _build_display(label)
            width_px, height_px = display.size_px
            log_writer = log_writer or StudyLogWriter(directory / "log.csv", display)
            assert label.screen_point is not None
            x_px, y_px = (label.screen_point * width_px).tolist()
            kind = _assign_row_kind(label)
            frame_count = 1 if label.row.has_value("time_s") else _FPS
            if kind == "trial":
                log_writer.set_content((kind, "page.png"), frame_index / _FPS)
                quadrant = f"{int(x_px >= width_px / 2)}{int(y_px >= height_px / 2)}"
                true_dwell_s[quadrant] += frame_count / _FPS
            else:
                log_writer.set_content((kind, (x_px, y_px)), frame_index / _FPS)
            for _ in range(frame_count):
                # Without noise, the copies of a still image would be discarded as repeated frames.
                pixels = add_sensor_noise(image, rng) if frame_count > 1 else image
                video_writer.write(pixels, Frame(pixels, "", frame_index, frame_index / _FPS))
                frame_index += 1
    assert log_writer
    log_writer.close(frame_index / _FPS)
    return true_dwell_s


def _run_validate_command(directory: Path, fov_deg: float) -> float:
    """Return the accuracy that `calibrate` and `validate` give for the participant's log."""
    rows = _read_rows(directory / "log.csv")
    for kind in ("calibration", "validation"):
        with (directory / f"{kind}.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, ["file", *rows[0]])
            writer.writeheader()
            writer.writerows(row | {"file": "video.mp4"} for row in rows if row["kind"] == kind)
    calibration_path = directory / "calibration.csv"
    run_gazecaps("calibrate", "--from", calibration_path, "--fov", fov_deg, "--overwrite")
    output = run_gazecaps("validate", "--from", directory / "validation.csv", "--json").output
    return json.loads(output)["accuracy_deg"]


def _write_stimulus(study_directory: Path) -> None:
    """Write a blank stimulus with one AOI per quadrant."""
    (study_directory / "stimuli").mkdir(parents=True)
    image = np.full((*_STIMULUS_SIZE_PX[::-1], 3), 255, np.uint8)
    cv2.imwrite(str(study_directory / "stimuli/page.png"), image)
    lines = ["stimulus,aoi,x_px,y_px,width_px,height_px"]
    lines += [f"page.png,{name},{','.join(map(str, box))}" for name, box in _QUADRANTS.items()]
    (study_directory / "aois.csv").write_text("\n".join(lines))


def _compute_dwell_error(aoi_rows: list[dict[str, Any]], true_dwell_s: dict[str, float]) -> float:
    """Return the largest dwell error of a quadrant, as a fraction of the total trial time."""
    errors_s = dict(true_dwell_s)
    for row in aoi_rows:
        errors_s[row["aoi"]] -= float(row["dwell_s"] or 0)
    return max(map(abs, errors_s.values())) / sum(true_dwell_s.values())


def measure_accuracy(
    data_directory: Path, repositories: Sequence[Path], work_directory: Path
) -> None:
    """Print each person's accuracy, lag and dwell error as a Markdown table."""
    print("| Person | Accuracy | `validate` | Lag | Dwell time error |\n" + "|---" * 5 + "|")
    for dataset in ("laptop-grid", "video-pursuit"):
        study_directory = work_directory / dataset
        _write_stimulus(study_directory)
        frames = load_labelled_frames(data_directory, dataset, repositories)
        true_dwell_s = {
            person: _write_participant(study_directory / "participants" / person, person_frames)
            for person, person_frames in groupby(frames, lambda frame: frame[0].person)
        }
        run_gazecaps("study", "analyse", study_directory, "--fov", FOV_DEG[dataset])
        aoi_rows = _read_rows(study_directory / "results/aois.csv")
        for row in _read_rows(study_directory / "results/quality.csv"):
            name = row["participant"]
            participant_rows = [aoi_row for aoi_row in aoi_rows if aoi_row["participant"] == name]
            dwell_error = _compute_dwell_error(participant_rows, true_dwell_s[name])
            directory = study_directory / "participants" / name
            validate_deg = _run_validate_command(directory, FOV_DEG[dataset])
            print(
                f"| {name} | {row['accuracy_deg']}° | {validate_deg:.2f}° "
                f"| {row['lag_s']} s | {dwell_error:.0%} |"
            )


def _write_long_participant(
    directory: Path, data_directory: Path, repositories: Sequence[Path]
) -> None:
    """Write ten minutes at 30 FPS: 30 s of calibration, and 10 s of validation at each end."""
    frames = list(islice(load_labelled_frames(data_directory, "video-pursuit", repositories), 1740))
    log_writer = StudyLogWriter(directory / "log.csv", Display("", (2560, 1440), (613, 345)))
    with closing(VideoWriter(directory / "video.mp4")) as video_writer:
        for index in range(18_000):
            time_s = index / 30
            if index < 900:  # The calibration uses a part of each of the person's three videos.
                label, image = frames[index // 300 * 580 + index % 300]
            else:
                label, image = frames[(index - 600) % len(frames)]
            point_px = (label.row.parse_number("x_px"), label.row.parse_number("y_px"))
            if 1200 <= index < 17_700:
                is_between_trials = index % 300 < 15
                log_writer.set_content(None if is_between_trials else ("trial", "page.png"), time_s)
            else:
                kind = "calibration" if index < 900 else "validation"
                log_writer.set_content((kind, point_px), time_s)
            video_writer.write(image, Frame(image, "", index, time_s))
    log_writer.close(600)


def measure_cost(
    data_directory: Path,
    repositories: Sequence[Path],
    work_directory: Path,
    participant_counts: Sequence[int],
) -> None:
    """Print the CPU time of `study analyse` and of `track` on the same videos."""
    study_directory = work_directory / "cost"
    template_directory = work_directory / "template"
    _write_stimulus(study_directory)
    _write_long_participant(template_directory, data_directory, repositories)
    options = ("--fov", 52, "--threads", 1)
    print("| Participants | `track` | `study analyse` | Overhead | Rerun | Peak memory |")
    for count in participant_counts:
        for number in range(count):
            destination = study_directory / f"participants/p{number}"
            shutil.copytree(template_directory, destination, dirs_exist_ok=True)
        videos = study_directory.glob("participants/*/video.mp4")
        tracking = run_gazecaps(
            "track", *videos, "--out-dir", work_directory / f"t{count}", *options
        )
        analysis = run_gazecaps("study", "analyse", study_directory, "--overwrite", *options)
        rerun = run_gazecaps("study", "analyse", study_directory, *options)
        overhead = analysis.cpu_time_s / tracking.cpu_time_s - 1
        print(
            f"| {count} | {tracking.cpu_time_s:.0f} s | {analysis.cpu_time_s:.0f} s "
            f"| {overhead:.0%} | {rerun.cpu_time_s:.1f} s | {analysis.peak_memory_mb:.0f} MB |",
            flush=True,
        )


@click.command()
@click.argument("data_directory", metavar="DATA", type=_EXISTING_PATH)
@click.option("--frames", "repositories", type=_EXISTING_PATH, multiple=True, required=True)
@click.option(
    "--cost",
    "participant_counts",
    type=int,
    multiple=True,
    help="Measure the CPU time for this number of participants, instead of the accuracy.",
)
def main(
    data_directory: Path, repositories: tuple[Path, ...], participant_counts: tuple[int, ...]
) -> None:
    with tempfile.TemporaryDirectory() as work_directory:
        os.environ["GAZECAPS_HOME"] = work_directory
        if participant_counts:
            measure_cost(data_directory, repositories, Path(work_directory), participant_counts)
        else:
            measure_accuracy(data_directory, repositories, Path(work_directory))


if __name__ == "__main__":
    main()
