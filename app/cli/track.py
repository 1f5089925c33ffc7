"""`gazecaps track`: writes gaze to files and streams, without a window."""

import signal
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from gazecaps.app.cli.options import (
    PATH_TYPE,
    create_batch_option,
    list_input_files,
    open_session,
    overwrite_option,
    print_warning,
    worker_options,
)
from gazecaps.app.cli.output_options import add_output_options
from gazecaps.app.errors import ProfileError, SourceError
from gazecaps.app.storage.files import lock_outputs

if TYPE_CHECKING:
    from gazecaps.app.outputs.recording import OutputOptions
    from gazecaps.app.session.options import SessionOptions
    from gazecaps.app.session.session import Session


@click.command()
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@click.option(
    "--csv", "table_path", type=PATH_TYPE, help="Write a row for each face in each frame."
)
@click.option("--video", "video_path", type=PATH_TYPE, help="Write an MP4 with gaze arrows.")
@click.option(
    "--out-dir",
    "output_directory",
    type=PATH_TYPE,
    help="Write one table per file. A rerun skips tables that are up to date.",
)
@click.option(
    "--events",
    is_flag=False,
    flag_value="",
    metavar="PATH",
    help="Write a row for each fixation, blink, look and marker. With --out-dir, PATH is optional.",
)
@click.option(
    "--duration",
    "duration_s",
    type=click.FloatRange(0, min_open=True),
    metavar="SECONDS",
    help="Maximum duration of each source. Without it, Ctrl-C stops a camera.",
)
@worker_options
@create_batch_option()
@overwrite_option
@add_output_options
def track(
    sources: tuple[str, ...],
    table_path: Path | None,
    video_path: Path | None,
    output_directory: Path | None,
    events: str | None,
    duration_s: float | None,
    jobs: int,
    dask: str | None,
    batch_size: int,
    overwrite: bool,
    setup: "SessionOptions",
    outputs: "OutputOptions",
) -> int:
    """Write gaze to a table, an annotated video or a stream.

    Each SOURCE is a camera index, a video, a stream URL, an image or a directory.
    """
    from gazecaps.app.sources.names import expand_source_names, expand_wildcards, is_file_name

    outputs = replace(
        outputs,
        table=table_path,
        video=video_path,
        events=Path(events) if events else None,
        duration_s=duration_s,
    )
    _validate_destinations(outputs, output_directory, events)
    input_names = expand_wildcards(sources)
    source_names = expand_source_names(input_names, print_warning)
    source_paths = [Path(name) for name in source_names if is_file_name(name)]
    outputs.validate_paths([*source_paths, *list_input_files()], overwrite)

    uses_workers = bool(dask) or jobs != 1
    is_batch = uses_workers or output_directory is not None
    has_live_source = len(source_paths) < len(source_names)
    if is_batch and (has_live_source or outputs.video or outputs.has_streams):
        raise click.UsageError(
            "--out-dir, --jobs and --dask require file sources and table outputs. Remove any "
            "camera or stream SOURCE, --video, --jsonl, --lsl, --opentrack and --osc."
        )
    thread_count = setup.thread_count or (1 if uses_workers else None)
    session_options = replace(setup, thread_count=thread_count, batch_size=batch_size)

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Close the files, as Ctrl-C does.
    with lock_outputs(outputs.paths, overwrite):
        if not is_batch:
            return record_sources(open_session(session_options), source_names, outputs)

        from gazecaps.app.batch.jobs import BatchConfig
        from gazecaps.app.batch.output_directory import assign_table_paths
        from gazecaps.app.cli.track_batch import track_into_directory, track_into_merged_tables

        if session_options.profile or session_options.enrolled_users:
            # Refit any profile once, here, rather than in each worker.
            session_options = open_session(session_options).options
        config = BatchConfig(partial(open_session, session_options), outputs)
        if output_directory is None:
            return track_into_merged_tables(config, source_names, jobs, dask)
        table_paths = assign_table_paths(input_names, source_names, output_directory)
        return track_into_directory(config, table_paths, events is not None, jobs, dask, overwrite)


def _validate_destinations(
    outputs: "OutputOptions", output_directory: Path | None, events: str | None
) -> None:
    """Require either --out-dir or named outputs. `events` is "" for --events without a path."""
    if output_directory:
        is_valid = not (outputs.table or outputs.video or outputs.has_streams)
    else:
        is_valid = events != "" and bool(outputs.paths or outputs.has_streams)
    if not is_valid:
        raise click.UsageError(
            "Specify either --out-dir, or any of --csv OUT.csv, --video OUT.mp4, --events OUT.csv, "
            "--jsonl, --lsl, --opentrack and --osc."
        )


def record_sources(
    session: "Session", source_names: Sequence[str], outputs: "OutputOptions"
) -> int:
    """Track each source into `outputs`, with a progress bar, and return the exit status.

    A source that fails is reported, and the remaining sources are still tracked.
    """
    from tqdm import tqdm

    exit_status = 0
    frame_count = 0
    repeated_count = 0
    is_live = False
    device_name = session.estimator.model.device_name
    progress_bar = tqdm(
        desc=device_name, total=len(source_names), unit=" frames", disable=None, delay=0.3
    )
    with session.record_outputs(outputs), progress_bar:
        for source_number, name in enumerate(source_names, 1):
            try:
                source = session.open_source(name)
                is_live = source.live
                # Each source that is not open yet counts as one frame.
                other_frame_count = frame_count + len(source_names) - source_number
                progress_bar.total = source.frame_count and source.frame_count + other_frame_count
                with closing(session.run(source, outputs.duration_s)) as results:
                    for result in results:
                        frame_count += 1
                        repeated_count += result.frame.repeated
                        progress_bar.update()
            except (SourceError, ProfileError) as error:
                with progress_bar.external_write_mode():
                    click.echo(f"Error: {error}", err=True)
                exit_status = 1
            except KeyboardInterrupt:
                if not is_live:
                    raise
                break  # Ctrl-C is the normal way to end a live recording.
    if frame_count:
        noun = "frame" if frame_count == 1 else "frames"
        summary = f"Tracked {frame_count} {noun} on the {device_name}."
        if repeated_count:
            summary += f" Repeats of the previous frame: {repeated_count}."
        click.echo(summary, err=outputs.jsonl)
    return exit_status
