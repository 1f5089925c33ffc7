"""The `study` commands."""

import math
import os
import random
import signal
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from gazecaps.app.calibration.options import CalibrationOptions
from gazecaps.app.cli.calibrate import routine_options
from gazecaps.app.cli.options import (
    EXISTING_DIRECTORY,
    PATH_TYPE,
    CommandFunction,
    add_session_options,
    open_session,
    print_warning,
    require_live_display,
    worker_options,
)
from gazecaps.app.errors import DataError, GazeCapsError
from gazecaps.app.storage.files import lock_outputs

if TYPE_CHECKING:
    from gazecaps.app.session.options import SessionOptions
    from gazecaps.app.study.analysis import StudyAnalysis


@click.group()
def study() -> None:
    """Record and analyse studies of where participants look."""


def _reject_nan(_context: click.Context, _option: click.Parameter, value: float | None) -> Any:
    if value is not None and math.isnan(value):
        raise click.BadParameter("Expected a number, got NaN.")
    return value


def _create_limit_option(
    flag: str, column: str, default: float | None, metavar: str, maximum: float | None = None
) -> Callable[[CommandFunction], CommandFunction]:
    """Return a click option that sets the limit on `column` of quality.csv."""
    comparison = "lower" if flag.startswith("--min") else "higher"
    return click.option(
        flag,
        column,
        type=click.FloatRange(0, maximum),
        default=default,
        callback=_reject_nan,
        metavar=metavar,
        help=f"Exclude participants whose {column} is {comparison}.",
    )


@study.command()
@click.argument("study_directory", metavar="STUDY", type=EXISTING_DIRECTORY)
@click.option(
    "-o",
    "--out",
    "output_directory",
    type=PATH_TYPE,
    help="The results directory.  [default: STUDY/results]",
)
@_create_limit_option("--max-error", "accuracy_deg", 5.0, "DEGREES")
@_create_limit_option("--max-loss", "data_loss", 0.3, "FRACTION", 1)
@_create_limit_option("--max-precision", "precision_deg", None, "DEGREES")
@_create_limit_option("--max-drift", "drift_deg", None, "DEGREES")
@_create_limit_option("--max-head-movement", "head_movement_mm", None, "MM")
@_create_limit_option("--min-fps", "fps", None, "RATE")
@worker_options
@click.option(
    "--overwrite",
    is_flag=True,
    help="Track every video again, and write into a directory that has other contents.",
)
@add_session_options
def analyse(
    study_directory: Path,
    output_directory: Path | None,
    jobs: int,
    dask: str | None,
    overwrite: bool,
    setup: "SessionOptions",
    **limits: float | None,
) -> int:
    """Calibrate, validate and track each participant, and write tables, figures and a report.

    STUDY contains stimuli/, aois.csv, and participants/ID/ with a video and log.csv.
    A rerun tracks only the participants whose video or targets have changed.
    """
    from gazecaps.app.batch.jobs import BatchConfig
    from gazecaps.app.outputs.recording import OutputOptions
    from gazecaps.app.study.analysis import StudyAnalysis
    from gazecaps.app.study.input_files import list_participant_directories
    from gazecaps.app.study.quality import QualityLimits
    from gazecaps.app.study.results_directory import ResultsDirectory

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if setup.thread_count is None and (dask or jobs != 1):
        setup = replace(setup, thread_count=1)
    config = BatchConfig(partial(open_session, setup), OutputOptions())
    output_directory = output_directory or study_directory / "results"
    results_directory = ResultsDirectory(output_directory, study_directory, overwrite)
    list_participant_directories(study_directory)  # Fail before the lock creates any directory.
    with lock_outputs([results_directory.manifest_path]):
        analysis = StudyAnalysis(study_directory, results_directory, config, overwrite)
        for name, message in analysis.errors.items():
            print_warning(f"Error: {name}: {message}")
        if analysis.cached_count:
            click.echo(f"{analysis.cached_count} unchanged since the last run.")
        if analysis.removed_video_count:
            click.echo(
                f"{analysis.removed_video_count} without a video, whose earlier tracking is used."
            )
        if analysis.pending_jobs:
            _track_with_progress(analysis, jobs or os.process_cpu_count() or 1, dask)
        quality_rows = analysis.write_results(QualityLimits(**limits), print_warning)
    included_count = sum(row["included"] for row in quality_rows)
    click.echo(
        f"{included_count} of {len(quality_rows)} participants are included. "
        f"Open {output_directory / 'report.html'}"
    )
    return 1 if analysis.errors else 0


def _track_with_progress(
    analysis: "StudyAnalysis", max_worker_count: int, dask_address: str | None
) -> None:
    from tqdm import tqdm

    from gazecaps.app.batch.workers import open_executor

    job_count = len(analysis.pending_jobs)
    with (
        open_executor(min(max_worker_count, job_count), dask_address) as executor,
        tqdm(total=job_count, unit=" participants", disable=None) as progress_bar,
    ):
        for finished_count, name in enumerate(analysis.track_pending(executor), 1):
            progress_bar.update()
            with progress_bar.external_write_mode():
                if name in analysis.errors:
                    print_warning(f"Error: {name}: {analysis.errors[name]}")
                else:
                    print_warning(f"Tracked {name} ({finished_count} of {job_count}).")


@study.command()
@click.argument("study_directory", metavar="STUDY", type=EXISTING_DIRECTORY)
@click.argument("participant")
@click.argument("source", required=False)
@click.option(
    "--seconds",
    "image_duration_s",
    type=click.FloatRange(0.1, 3600),
    default=5.0,
    callback=_reject_nan,
    help="How long each image is displayed.",
)
@click.option("--seed", type=int, help="Shuffle the stimuli reproducibly with this seed.")
@routine_options
@add_session_options
def record(
    study_directory: Path,
    participant: str,
    source: str | None,
    image_duration_s: float,
    seed: int | None,
    number: int | None,
    setup: "SessionOptions",
    **routine_values: Any,
) -> None:
    """Record one participant: calibration, validation, the stimuli and a final validation.

    SOURCE is a camera index or a stream URL. The default is the window's camera.
    """
    from wakepy import keep

    from gazecaps.app.study.recorder import get_new_participant_directory
    from gazecaps.app.study.stimuli import StimulusIndex
    from gazecaps.app.ui.launch import show_study

    participant_directory = get_new_participant_directory(study_directory, participant)
    stimuli = StimulusIndex(study_directory).stimuli
    if not stimuli:
        raise DataError(f"{study_directory / 'stimuli'} contains no images or videos.")
    for stimulus in stimuli:
        stimulus.read_size_px()  # A corrupt file must fail before the session starts.
    if seed is not None:
        random.Random(seed).shuffle(stimuli)
    require_live_display(
        source, f"SOURCE must be a camera or a stream, got the file {source}.", "the session."
    )
    session = open_session(setup)
    options = CalibrationOptions(**routine_values)
    with keep.presenting(on_fail=_warn_display_may_sleep):
        error_message = show_study(
            session, source, number, options, participant_directory, stimuli, image_duration_s
        )
    if error_message:
        if participant_directory.exists():
            error_message += f" The partial recording is in {participant_directory}."
        raise GazeCapsError(error_message)
    click.echo(f"Recorded {participant_directory}. Next: gazecaps study analyse {study_directory}")


def _warn_display_may_sleep(_activation_result: object) -> None:
    print_warning("Cannot inhibit display sleep on this desktop. Disable the screen saver.")


@study.command()
@click.argument("study_directory", metavar="STUDY", type=PATH_TYPE)
def example(study_directory: Path) -> None:
    """Write a small example study with three rendered participants."""
    from gazecaps.app.study.example import write_example_study

    write_example_study(study_directory)
    click.echo(f"Wrote {study_directory}. Next: gazecaps study analyse {study_directory}")
