"""`gazecaps track` with --out-dir, --jobs or --dask."""

import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path

import click
from tqdm import tqdm

from gazecaps.app.batch.jobs import BatchConfig, TrackingJob, track_files
from gazecaps.app.batch.merging import CsvConcatenator, OutputMerger
from gazecaps.app.batch.output_directory import get_events_path, list_pending_jobs
from gazecaps.app.batch.workers import open_executor
from gazecaps.app.errors import GazeCapsError
from gazecaps.app.outputs.event_table import has_current_columns


def track_into_directory(
    config: BatchConfig,
    table_paths: Mapping[str, Path],
    with_events: bool,
    worker_count: int,
    dask_address: str | None,
    overwrite: bool,
) -> int:
    """Track sources whose table in `table_paths` is missing or stale. Return the exit status."""
    jobs = list_pending_jobs(config, table_paths, with_events, overwrite)
    if skipped_count := len(table_paths) - len(jobs):
        noun = "file" if skipped_count == 1 else "files"
        click.echo(f"Skipped {skipped_count} up-to-date {noun}. Add --overwrite to track again.")
    exit_status = _run_jobs(config, jobs, worker_count, dask_address) if jobs else 0
    if config.outputs.events:
        merged_events = CsvConcatenator(config.outputs.events)
        for events_path in map(get_events_path, table_paths.values()):
            if has_current_columns(events_path):
                merged_events.append_file(events_path)
    return exit_status


def track_into_merged_tables(
    config: BatchConfig, source_names: Sequence[str], worker_count: int, dask_address: str | None
) -> int:
    """Track `source_names` in parallel, and merge the rows in order. Return the exit status."""
    outputs = config.outputs
    output_directory = outputs.paths[0].parent
    output_directory.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(prefix=".parts-", dir=output_directory) as parts_directory,
        closing(OutputMerger(outputs)) as merger,
    ):
        jobs = []
        for index, name in enumerate(source_names):
            table_path = Path(parts_directory, f"{index}.csv")
            events_path = get_events_path(table_path) if outputs.events else None
            jobs.append(TrackingJob(name, table_path, events_path))
        try:
            return _run_jobs(config, jobs, worker_count, dask_address, merger.merge_job)
        except KeyboardInterrupt:
            for job in jobs:  # Keep the rows that the unfinished jobs have written.
                merger.merge_job(job)
            raise


def _run_jobs(
    config: BatchConfig,
    jobs: Sequence[TrackingJob],
    worker_count: int,
    dask_address: str | None,
    on_job_finished: Callable[[TrackingJob], None] | None = None,
) -> int:
    """Run `jobs` with a progress bar, print a summary, and return the exit status.

    A `worker_count` of 0 starts one worker per core.
    """
    if dask_address:
        device_name = "a Dask cluster"
    else:
        device_name = f"the {config.get_session().estimator.model.device_name}"
    worker_count = min(worker_count or os.process_cpu_count() or 1, len(jobs))
    frame_count = 0
    success_count = 0
    progress_bar = tqdm(total=len(jobs), unit=" files", disable=None, delay=0.3)
    with open_executor(worker_count, dask_address) as executor, progress_bar:
        for job, outcome in track_files(config, jobs, executor):
            if on_job_finished:
                on_job_finished(job)
            progress_bar.update()
            if isinstance(outcome, GazeCapsError):
                with progress_bar.external_write_mode():
                    click.echo(f"Error: {outcome}", err=True)
            else:
                frame_count += outcome
                success_count += 1
    click.echo(
        f"Tracked {frame_count} frames in {success_count} of {len(jobs)} files on {device_name}."
    )
    return 0 if success_count == len(jobs) else 1
