"""The `bench` command."""

import json
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING

import click

from gazecaps.app.cli.options import add_comparison_options, create_batch_option, print_warning
from gazecaps.app.errors import DeviceError

if TYPE_CHECKING:
    from gazecaps.app.inference.devices import Device
    from gazecaps.app.session.benchmark import BenchmarkReport
    from gazecaps.app.session.options import SessionOptions

_TEXT_COLUMNS = ("model", "device")
_NUMBER_COLUMNS = ("batch", "FPS", "p50 ms", "p99 ms", "network ms", "peak MB")


@click.command()
@click.argument("source", required=False)
@click.option(
    "--frames",
    "frame_count",
    type=click.IntRange(1, 10**6),
    default=600,
    help="The number of frames to time.",
)
@click.option(
    "--realtime", is_flag=True, help="Supply frames at 30 Hz, since an idle GPU clocks down."
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
@create_batch_option(multiple=True)
@add_comparison_options
def bench(
    source: str | None,
    frame_count: int,
    realtime: bool,
    as_json: bool,
    models: tuple[Path | None, ...],
    devices: tuple["Device", ...],
    batch_sizes: tuple[int, ...],
    setup: "SessionOptions",
) -> None:
    """Measure FPS, latency and peak memory.

    Repeat --model, --device or --batch to get one row for each combination. SOURCE defaults to the
    bundled clip: one face at 640x480.
    """
    from gazecaps.app.session.benchmark import (
        BenchmarkWorkload,
        run_benchmark,
        run_isolated_benchmark,
    )
    from gazecaps.app.sources.names import DEMO_CLIP_PATH, expand_source_names

    source_names = expand_source_names([str(DEMO_CLIP_PATH) if source is None else source])
    workload = BenchmarkWorkload(source_names, frame_count, realtime)
    configurations = [
        replace(setup, model=model, device=device, batch_size=batch_size)
        for model, device, batch_size in product(models, devices, batch_sizes)
    ]
    is_comparison = len(configurations) > 1
    run = run_isolated_benchmark if is_comparison else run_benchmark
    reports = [run(options, workload) for options in configurations]

    for message in dict.fromkeys(report["device_message"] for report in reports):
        if message:
            print_warning(message)
    if as_json:
        click.echo(json.dumps({"runs": reports} if is_comparison else reports[0], indent=2))
    else:
        click.echo("\n".join(_format_reports(reports)))
    if all(report["error"] for report in reports):
        raise DeviceError(f"None of the requested devices is available: {', '.join(devices)}.")


def _format_reports(reports: list["BenchmarkReport"]) -> list[str]:
    """Format `reports` as lines of text, with per-stage latency if there is only one report."""
    completed_reports = [report for report in reports if not report["error"]]
    lines = []
    if len(reports) == 1:
        lines.append(f"{reports[0]['fps']:.0f} FPS on {reports[0]['provider']}")
    if completed_reports:
        lines.append(_format_workload(completed_reports[0]))
    lines += [_format_hardware(reports[0]), "", *_format_comparison_table(reports)]
    if len(reports) == 1:
        lines += ["", *_format_stage_table(reports[0])]
    if any(report["live"] for report in completed_reports):
        lines.append(
            "The source is live: decode is mostly waiting, and is excluded from the total."
        )
    if any(report["pipeline_batch"] < report["batch"] for report in completed_reports):
        lines.append(
            "With an eye model or a live source, the batch size applies only to network ms."
        )
    return lines


def _format_workload(report: "BenchmarkReport") -> str:
    width, height = report["resolution_wh"]
    pacing = " at 30 Hz" if report["realtime"] else ""
    return (
        f"{report['frames']} frames of {width}x{height}{pacing}, "
        f"{report['faces_per_frame']} faces a frame"
    )


def _format_hardware(report: "BenchmarkReport") -> str:
    hardware = report["hardware"]
    return (
        f"{hardware['cpu']}, {hardware['cores']} cores, {hardware['gpu'] or 'no NVIDIA GPU'}, "
        f"{hardware['system']}, ONNX Runtime {report['versions']['onnxruntime']}"
    )


def _format_comparison_table(reports: list["BenchmarkReport"]) -> list[str]:
    """Return a header and one aligned row for each report."""
    rows = [[*_TEXT_COLUMNS, *_NUMBER_COLUMNS, "provider"], *map(_format_cells, reports)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    alignments = "<" * len(_TEXT_COLUMNS) + ">" * len(_NUMBER_COLUMNS) + "<"
    lines = []
    for row in rows:
        cells = zip(row, alignments, widths, strict=True)
        lines.append("  ".join(f"{cell:{align}{width}}" for cell, align, width in cells).rstrip())
    return lines


def _format_cells(report: "BenchmarkReport") -> list[str]:
    """Return the cells for `report`. The last cell is the active provider or the error."""
    cells = [report["model"], report["device"], str(report["batch"])]
    if report["error"]:
        return [*cells, *["-"] * (len(_NUMBER_COLUMNS) - 1), f"unavailable: {report['error']}"]
    latency_ms = report["stages_ms"]["total"]
    provider = report["provider"]
    if node_count := report["cpu_fallback_nodes"]:
        provider += f" ({node_count} nodes on the CPU)"
    return [
        *cells,
        f"{report['fps']:.1f}",
        f"{latency_ms['p50']:.2f}",
        f"{latency_ms['p99']:.2f}",
        f"{report['network_ms']['p50']:.2f}",
        str(report["peak_memory_mb"]),
        provider,
    ]


def _format_stage_table(report: "BenchmarkReport") -> list[str]:
    stages_ms = report["stages_ms"]
    lines = [f"{'ms':<10}" + "".join(f"{name:>8}" for name in stages_ms["total"])]
    for stage, statistics_ms in stages_ms.items():
        lines.append(f"{stage:<10}" + "".join(f"{value:8.2f}" for value in statistics_ms.values()))
    return lines
