"""The measurements of benchmarks.gpu_job that are not `gazecaps` commands. Each prints JSON."""

import csv
import json
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from importlib import metadata
from pathlib import Path
from time import perf_counter
from typing import Any, get_args

import click
import numpy as np

from gazecaps.app.cli.options import EXISTING_FILE, PATH_TYPE
from gazecaps.app.errors import ModelError
from gazecaps.app.gaze.model import GazeModel, compute_max_difference_deg, make_probe_inputs
from gazecaps.app.gaze.model_lookup import resolve_model_path
from gazecaps.app.geometry import compute_angular_errors_deg
from gazecaps.app.inference import host, runtime
from gazecaps.app.inference.devices import Device
from gazecaps.app.session.benchmark import summarise_durations_ms

_NOMINAL_FPS = 30
_WARM_UP_RUN_COUNT = 5
_TOLERANCE_DEG = 0.05
_PROVIDER_OPTION_VARIANTS: dict[str, dict[str, str]] = {
    "default": {},
    "exhaustive": {"cudnn_conv_algo_search": "EXHAUSTIVE"},
    "nhwc": {"prefer_nhwc": "1"},
    "tf32": {"use_tf32": "1"},
    "tf32-nhwc": {"use_tf32": "1", "prefer_nhwc": "1"},
}

_device_option = click.option("--device", type=click.Choice(get_args(Device)), required=True)
_run_count_option = click.option("--runs", "run_count", type=click.IntRange(1), required=True)


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command("environment")
def describe_environment() -> None:
    """Report the hardware, the providers and the versions of the GPU libraries."""
    prefixes = ("onnx", "torch", "nvidia-cudnn", "nvidia-cuda-runtime", "tensorrt", "numpy")
    packages = {
        package.name: package.version
        for package in metadata.distributions()
        if (package.name or "").startswith(prefixes)
    }
    _print_json(
        hardware=host.describe_hardware(),
        versions=host.describe_versions() | packages,
        providers=runtime.get_installed_providers(),
    )


@main.command("track")
@click.argument("work_directory", type=PATH_TYPE)
@click.argument("videos", type=EXISTING_FILE, nargs=-1)
@click.option("--model", required=True)
@click.option("--frames", "frame_count", type=click.IntRange(1), required=True)
@_device_option
def compare_tracking(
    work_directory: Path, videos: tuple[Path, ...], model: str, frame_count: int, device: str
) -> None:
    """Run `gazecaps track` on a device and on the CPU, and compare the gaze in their tables."""
    track_video = partial(_track_video, work_directory, model, frame_count / _NOMINAL_FPS)
    comparisons = {}
    for video in videos:
        table_path = track_video(video, device)
        sidecar = json.loads(Path(f"{table_path}.json").read_bytes())
        comparison = compare_gaze_tables(table_path, track_video(video, "cpu"))
        comparisons[video.name] = {"provider": sidecar["settings"]["provider"], **comparison}
    _print_json(**comparisons)


@main.command("torch")
@_device_option
@_run_count_option
def measure_eager_torch(device: str, run_count: int) -> None:
    """Time `paper` at batch size 1 in eager torch, with its default settings.

    Like the network time of `bench`, this runs from a numpy array to a numpy array.
    """
    import torch

    from gazecaps.export.checkpoint import Checkpoint, find_checkpoint

    checkpoint = Checkpoint.load(find_checkpoint("paper"))
    network = checkpoint.network.to(device)
    inputs = make_probe_inputs(checkpoint.crop, 1)

    @torch.inference_mode()
    def predict_gaze() -> Any:
        return network(torch.from_numpy(inputs["image"]).to(device)).cpu().numpy()

    expected = runtime.OnnxNetwork(resolve_model_path("paper"))(**inputs)["gaze"]
    _print_json(
        network_ms=_measure_latency_ms(predict_gaze, run_count),
        difference_deg=compute_max_difference_deg(predict_gaze(), expected),
    )


@main.command("threads")
@_device_option
@_run_count_option
def check_concurrent_runs(device: Device, run_count: int) -> None:
    """Call one network from two threads, and count the outputs that differ from the CPU's."""
    model = GazeModel(device=device)
    reference = runtime.OnnxNetwork(model.network.path)

    def count_wrong_outputs(batch_size: int) -> int:
        inputs = make_probe_inputs(model.crop, batch_size)
        expected = reference(**inputs)["gaze"]
        outputs = [model.network(**inputs)["gaze"] for _ in range(run_count)]
        differences_deg = [compute_max_difference_deg(gaze, expected) for gaze in outputs]
        return sum(not difference_deg <= _TOLERANCE_DEG for difference_deg in differences_deg)

    with ThreadPoolExecutor(2) as executor:
        wrong_count = sum(executor.map(count_wrong_outputs, (1, 2)))
    _print_json(provider=model.provider, outputs=2 * run_count, wrong_outputs=wrong_count)
    sys.exit(1 if wrong_count else 0)


@main.command("provider-options")
@_device_option
@_run_count_option
def compare_provider_options(device: Device, run_count: int) -> None:
    """Time `paper` at batch size 1 with other options of the CUDA provider."""
    model = GazeModel(resolve_model_path("paper"), device)
    inputs = make_probe_inputs(model.crop, 1)
    parity_inputs = make_probe_inputs(model.crop, min(run_count, 16))
    expected = runtime.OnnxNetwork(model.network.path)(**parity_inputs)["gaze"]
    results: dict[str, Any] = {}
    for variant, overrides in _PROVIDER_OPTION_VARIANTS.items():
        backend = model.network.backend
        providers = {name: {**options, **overrides} for name, options in backend.providers.items()}
        try:
            backend = replace(backend, providers=providers)
            network = runtime.OnnxNetwork(model.network.path, backend, batch_size=1)
            actual = network(**parity_inputs)["gaze"]
            results[variant] = {
                "provider": network.provider,
                "network_ms": _measure_latency_ms(partial(network, **inputs), run_count),
                "difference_deg": compute_max_difference_deg(actual, expected),
            }
        except ModelError as error:
            results[variant] = {"error": str(error)}
    _print_json(**results)


def compare_gaze_tables(table_path: Path, reference_path: Path) -> dict[str, float]:
    """Return statistics of the angle between the gaze in two tables of `gazecaps track`."""
    actual = _read_gaze_rad(table_path)
    expected = _read_gaze_rad(reference_path)
    common_keys = sorted(actual.keys() & expected.keys())
    row_counts: dict[str, float] = {
        "compared_rows": len(common_keys),
        "unmatched_rows": len(actual.keys() ^ expected.keys()),
    }
    if not common_keys:
        return row_counts
    differences_deg = compute_angular_errors_deg(
        np.array([actual[key] for key in common_keys]),
        np.array([expected[key] for key in common_keys]),
    )
    return row_counts | {
        "median_difference_deg": float(np.median(differences_deg)),
        "mean_difference_deg": float(differences_deg.mean()),
        "max_difference_deg": float(differences_deg.max()),
    }


def _track_video(
    work_directory: Path, model: str, duration_s: float, video: Path, device: str
) -> Path:
    """Run `gazecaps track`, and return the table's path. The CPU's table is computed only once."""
    table_path = work_directory / f"{video.name}-{model}-{device}-{duration_s:.2f}s.csv"
    completion_marker = table_path.with_suffix(".done")
    if device == "cpu" and completion_marker.exists():
        return table_path
    options = ["--model", model, "--device", device, "--duration", str(duration_s), "--overwrite"]
    command = [sys.executable, "main.py", "track", str(video), "--csv", str(table_path), *options]
    if exit_status := subprocess.run(command, stdout=sys.stderr).returncode:
        sys.exit(exit_status)
    completion_marker.touch()
    return table_path


def _read_gaze_rad(table_path: Path) -> dict[tuple[str, str], Any]:
    """Return the pitch and yaw of each row that has a gaze, by frame and face."""
    with table_path.open(encoding="utf-8-sig", newline="") as file:
        return {
            (row["frame"], row["face_id"]): np.radians(
                [float(row["pitch_deg"]), float(row["yaw_deg"])]
            )
            for row in csv.DictReader(file)
            if row["yaw_deg"]
        }


def _measure_latency_ms(run: Callable[[], object], run_count: int) -> dict[str, float]:
    durations_s = []
    for _ in range(_WARM_UP_RUN_COUNT + run_count):
        start_s = perf_counter()
        run()
        durations_s.append(perf_counter() - start_s)
    return summarise_durations_ms(durations_s[_WARM_UP_RUN_COUNT:])


def _print_json(**entries: object) -> None:
    click.echo(json.dumps(entries))


if __name__ == "__main__":
    main()
