"""Jobs that each track one file into separate tables."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from uuid import uuid4

from pebble import ProcessExpired

from gazecaps.app.errors import GazeCapsError
from gazecaps.app.outputs.recording import OutputOptions
from gazecaps.app.outputs.sidecar import get_sidecar_path
from gazecaps.app.session.session import Session
from gazecaps.app.storage.files import lock_outputs, replace_file

_thread_state = threading.local()


@dataclass(frozen=True, slots=True)
class BatchConfig:
    """The settings shared by all jobs of a run, pickled for each worker."""

    create_session: Callable[[], Session]
    outputs: OutputOptions
    base_directory: Path = field(default_factory=Path.cwd)
    """Relative paths start here, since a Dask worker has another working directory."""
    run_id: str = field(default_factory=lambda: uuid4().hex)

    def get_session(self) -> Session:
        """Return the calling thread's session for this run, creating it on first use."""
        if getattr(_thread_state, "run_id", None) != self.run_id:
            _thread_state.session = self.create_session()
            _thread_state.run_id = self.run_id
        return _thread_state.session


@dataclass(frozen=True, slots=True)
class TrackingJob:
    """One source file, and the paths of its outputs."""

    source_name: str
    table_path: Path
    events_path: Path | None
    overwrite: bool = False


def get_partial_path(path: Path) -> Path:
    """Return the temporary path to which the table at `path` is written until it is complete."""
    return path.with_name(f"{path.name}.partial")


def track_file(config: BatchConfig, job: TrackingJob) -> int:
    """Run `job`, atomically rename its completed tables, and return its frame count."""
    base_directory = config.base_directory
    table_path = base_directory / job.table_path
    events_path = job.events_path and base_directory / job.events_path
    outputs = replace(
        config.outputs,
        table=get_partial_path(table_path),
        events=events_path and get_partial_path(events_path),
    )
    session = config.get_session()
    with lock_outputs([table_path], job.overwrite):
        source = session.open_source(str(base_directory / job.source_name))
        results = session.run(source, outputs.duration_s, source_name=job.source_name)
        with closing(results), session.record_outputs(outputs, base_directory):
            frame_count = sum(1 for _ in results)
        _commit_outputs(table_path, events_path)
    return frame_count


def _commit_outputs(table_path: Path, events_path: Path | None) -> None:
    """Rename the partial files. `table_path` is last, because it marks the job as complete."""
    partial_table_path = get_partial_path(table_path)
    table_path.unlink(missing_ok=True)  # An old table must never be paired with the new sidecar.
    if events_path:
        replace_file(get_partial_path(events_path), events_path)
    replace_file(get_sidecar_path(partial_table_path), get_sidecar_path(table_path))
    replace_file(partial_table_path, table_path)


def track_files(
    config: BatchConfig, jobs: Sequence[TrackingJob], executor: Executor | None
) -> Iterator[tuple[TrackingJob, int | GazeCapsError]]:
    """Run `jobs`, and yield each in order, with its frame count or its error."""
    calls = [(job.source_name, partial(track_file, config, job)) for job in jobs]
    return zip(jobs, collect_outcomes(calls, executor), strict=True)


def collect_outcomes(
    calls: Sequence[tuple[str, Callable[[], int]]], executor: Executor | None
) -> Iterator[int | GazeCapsError]:
    """Run each named call, and yield its return value or its error, in the order of `calls`.

    Without an `executor`, the calls run in this process. One failure does not affect the others.
    """
    futures = [executor.submit(call) for _, call in calls] if executor else []
    for index, (name, call) in enumerate(calls):
        try:
            yield _wait_with_retry(futures[index], call, executor) if executor else call()
        except GazeCapsError as error:
            yield error
        except ProcessExpired as error:
            yield GazeCapsError(
                f"{name} failed: its worker process died twice (exit code {error.exitcode}). "
                "If memory is low, reduce --jobs."
            )
        except Exception as error:
            yield GazeCapsError(f"{name} failed: {error}")


def _wait_with_retry(future: Future[int], call: Callable[[], int], executor: Executor) -> int:
    """Return the result of `future`. If its worker process died, run `call` once more."""
    try:
        return future.result()
    except ProcessExpired:
        return executor.submit(call).result()
