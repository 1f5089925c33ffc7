"""Validates, times and trains on a CUDA machine: python -m benchmarks.gpu_job OUTPUT_DIRECTORY

Each step is a subprocess, and the steps run in order of importance. A step's result is written to
OUTPUT_DIRECTORY/results.json as soon as the step ends, and its messages go to job.log. A failed
step does not stop the job, and a second run skips the steps that succeeded.
"""

import json
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, TextIO

import click

from gazecaps.app.cli.options import EXISTING_FILE, EXISTING_PATH, PATH_TYPE
from gazecaps.app.sources.names import DEMO_CLIP_PATH
from gazecaps.app.storage.files import atomic_write

_REPOSITORY_DIRECTORY = Path(__file__).resolve().parent.parent
_MODEL_NAMES = ("paper", "fast")
_INFERENCE_TIMEOUT_S = 120.0
_MAX_ERROR_LENGTH = 600

StepResult = dict[str, Any]


@dataclass(frozen=True, slots=True)
class JobSize:
    """The workload size parameters of the job's steps."""

    devices: tuple[str, ...]
    """The devices to validate and time. The first one also runs the remaining measurements."""
    frame_count: int
    realtime_frame_count: int
    batch_sizes: tuple[int, ...]
    torch_device: str
    throughput_arguments: str
    """The arguments of `gazecaps train` for the step that measures its throughput."""


_GPU_JOB = JobSize(
    devices=("cuda-graph", "cuda", "tensorrt"),
    frame_count=384,
    realtime_frame_count=90,
    batch_sizes=(8, 32),
    torch_device="cuda",
    throughput_arguments="--batch 4096 --round-samples 196608 --samples 2359296",
)
_CPU_REHEARSAL = JobSize(
    devices=("cpu",),
    frame_count=4,
    realtime_frame_count=2,
    batch_sizes=(2,),
    torch_device="cpu",
    throughput_arguments="--batch 16 --round-samples 32 --samples 64",
)


@dataclass(frozen=True, slots=True)
class JobStep:
    name: str
    arguments: Sequence[object]
    """The arguments of the Python interpreter."""
    prints_json: bool = True
    """Whether the standard output is the step's result. Otherwise it goes to the log."""
    timeout_s: float | None = _INFERENCE_TIMEOUT_S


def _create_check_step(name: str, *arguments: object) -> JobStep:
    return JobStep(name, ["-m", "benchmarks.gpu_checks", *arguments])


def _create_bench_step(name: str, video: Path, frame_count: int, *options: object) -> JobStep:
    return JobStep(name, ["main.py", "bench", video, "--json", "--frames", frame_count, *options])


def _repeat_option(option: str, values: Sequence[object]) -> list[object]:
    return [argument for value in values for argument in (option, value)]


def _plan_essential_steps(
    size: JobSize, videos: Sequence[Path], work_directory: Path
) -> Iterator[JobStep]:
    """Yield the steps that run both models on every device, and `paper` in eager torch."""
    yield _create_check_step("environment", "environment")
    for device in size.devices:
        for model in _MODEL_NAMES:
            options = ("--model", model, "--device", device)
            yield _create_check_step(
                f"track-{model}-{device}",
                *("track", work_directory, *videos, *options, "--frames", size.frame_count),
            )
            yield _create_bench_step(
                f"bench-{model}-{device}", videos[0], size.frame_count, *options
            )
    yield _create_check_step(
        "torch-paper", "torch", "--device", size.torch_device, "--runs", size.frame_count
    )
    model_options = _repeat_option("--model", _MODEL_NAMES)
    yield _create_bench_step(
        "bench-cpu", videos[0], size.frame_count, *model_options, "--device", "cpu"
    )


def _plan_additional_steps(size: JobSize, video: Path) -> Iterator[JobStep]:
    """Yield the steps that measure concurrency, pacing, batch sizes and provider options."""
    device = size.devices[0]
    run_options = ("--device", device, "--runs", size.frame_count)
    yield _create_check_step("threads", "threads", *run_options)
    yield _create_check_step("provider-options", "provider-options", *run_options)
    model_options = _repeat_option("--model", _MODEL_NAMES)
    device_options = _repeat_option("--device", list(dict.fromkeys([*size.devices[:2], "cpu"])))
    realtime_options = ("--realtime", *model_options, *device_options)
    yield _create_bench_step("bench-realtime", video, size.realtime_frame_count, *realtime_options)
    batch_options = _repeat_option("--batch", size.batch_sizes)
    yield _create_bench_step(
        "bench-batches", video, size.frame_count, *model_options, "--device", device, *batch_options
    )


def _create_training_step(
    name: str, arguments: Sequence[object], size: JobSize, work_directory: Path
) -> JobStep:
    options = ("--out", work_directory / name, "--device", size.torch_device)
    command = ["main.py", "train", *arguments, *options]
    return JobStep(f"train-{name}", command, prints_json=False, timeout_s=None)


def run_step(step: JobStep, log_file: TextIO, timeout_s: float | None) -> StepResult:
    """Run `step`, append its messages to `log_file`, and return its status and result."""
    command = [sys.executable, *map(str, step.arguments)]
    print(f"\n== {step.name}: {shlex.join(command)}", file=log_file, flush=True)
    log_offset = log_file.tell()
    start_s = time.monotonic()
    result: StepResult
    try:
        process = subprocess.run(
            command,
            cwd=_REPOSITORY_DIRECTORY,
            stdout=subprocess.PIPE if step.prints_json else log_file,
            stderr=log_file,
            timeout=timeout_s,
        )
        result = {"status": "failed" if process.returncode else "ok"}
        if process.stdout:
            result["result"] = json.loads(process.stdout)
    except subprocess.TimeoutExpired:
        result = {"status": "timeout"}
    except json.JSONDecodeError:
        result = {"status": "failed", "stdout": process.stdout.decode(errors="replace")}
    result["duration_s"] = round(time.monotonic() - start_s, 1)
    messages = Path(log_file.name).read_bytes()[log_offset:].decode(errors="replace")
    result["messages"] = messages.strip()[-_MAX_ERROR_LENGTH:]
    return result


def run_job(steps: Sequence[JobStep], output_directory: Path, time_limit_s: float) -> bool:
    """Run the `steps` that have not succeeded before. Return whether all have now succeeded."""
    output_directory.mkdir(parents=True, exist_ok=True)
    results_path = output_directory / "results.json"
    results = json.loads(results_path.read_bytes()) if results_path.exists() else {}
    pending_steps = [step for step in steps if results.get(step.name, {}).get("status") != "ok"]
    deadline_s = time.monotonic() + time_limit_s
    with (output_directory / "job.log").open("a", encoding="utf-8") as log_file:
        for step in pending_steps:
            remaining_s = deadline_s - time.monotonic()
            if remaining_s <= 0:
                click.echo(f"{step.name}: not started, because --time-limit is reached")
                return False
            result = run_step(step, log_file, min(step.timeout_s or remaining_s, remaining_s))
            results[step.name] = result
            with atomic_write(results_path) as temporary_path:
                temporary_path.write_text(json.dumps(results, indent=1), encoding="utf-8")
            click.echo(f"{step.name}: {result['status']} after {result['duration_s']} s")
            if result["status"] != "ok":
                click.echo(f"    {result['messages']}")
    return all(results[step.name]["status"] == "ok" for step in steps)


def _select_steps(steps: list[JobStep], patterns: Sequence[str]) -> list[JobStep]:
    """Return the steps that match any of `patterns`, in the order of the patterns."""
    selected_steps: dict[str, JobStep] = {}
    for pattern in patterns:
        matches = {step.name: step for step in steps if fnmatchcase(step.name, pattern)}
        if not matches:
            names = ", ".join(step.name for step in steps)
            raise click.UsageError(f"--step {pattern!r} matches none of the steps: {names}.")
        selected_steps |= matches
    return list(selected_steps.values())


@click.command(help=__doc__)
@click.argument("output_directory", type=PATH_TYPE)
@click.option(
    "--video",
    "videos",
    type=EXISTING_FILE,
    multiple=True,
    help="Footage to track. The first is also timed.  [default: the demo clip]",
)
@click.option("--portraits", type=EXISTING_PATH, help="Measure training throughput on this data.")
@click.option(
    "--train",
    "training_runs",
    metavar="'NAME: ARGUMENTS'",
    multiple=True,
    help="Also run `gazecaps train ARGUMENTS`, into OUTPUT_DIRECTORY/work/NAME. "
    "Relative paths start from the repository.",
)
@click.option(
    "--step", "patterns", metavar="GLOB", multiple=True, help="Run only these steps, in this order."
)
@click.option("--time-limit", "time_limit_s", metavar="SECONDS", default=7 * 86400.0)
@click.option("--rehearse", is_flag=True, help="Run every step on the CPU, with tiny sizes.")
def main(
    output_directory: Path,
    videos: tuple[Path, ...],
    portraits: Path | None,
    training_runs: tuple[str, ...],
    patterns: tuple[str, ...],
    time_limit_s: float,
    rehearse: bool,
) -> None:
    size = _CPU_REHEARSAL if rehearse else _GPU_JOB
    work_directory = output_directory.absolute() / "work"
    video_paths = [video.absolute() for video in videos] or [DEMO_CLIP_PATH]

    steps = list(_plan_essential_steps(size, video_paths, work_directory))
    steps += _plan_additional_steps(size, video_paths[0])
    if portraits:
        arguments = [portraits.absolute(), *shlex.split(size.throughput_arguments)]
        steps.append(_create_training_step("throughput", arguments, size, work_directory))
    for training_run in training_runs:
        name, separator, argument_text = training_run.partition(":")
        if not (separator and name.replace("-", "").isalnum()):
            raise click.UsageError(f"--train must be 'NAME: ARGUMENTS', got {training_run!r}.")
        steps.append(_create_training_step(name, shlex.split(argument_text), size, work_directory))

    has_succeeded = run_job(_select_steps(steps, patterns or ["*"]), output_directory, time_limit_s)
    sys.exit(0 if has_succeeded else 1)


if __name__ == "__main__":
    main()
