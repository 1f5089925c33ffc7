"""Executors for batch jobs: a pool of local processes, or a Dask cluster."""

import multiprocessing
import os
import pickle
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from functools import partial
from typing import Any

import pebble

from gazecaps.app.errors import GazeCapsError

_DASK_TIMEOUT_S = 10


@contextmanager
def open_executor(worker_count: int, dask_address: str | None) -> Iterator[Executor | None]:
    """Yield an executor for the Dask cluster at `dask_address`, or for `worker_count` processes.

    For one local worker this yields None: jobs then run in the calling process. Leaving the block
    terminates any local job that is still running.
    """
    if dask_address:
        from distributed import Client

        try:
            client = Client(dask_address, timeout=_DASK_TIMEOUT_S)
        except (OSError, ValueError) as error:
            raise GazeCapsError(f"Cannot connect to a Dask scheduler at {dask_address}.") from error
        with client:
            yield client.get_executor(pure=False)
    elif worker_count == 1:
        yield None
    else:
        with _PebbleExecutor(worker_count) as executor:
            yield executor


class _PebbleExecutor(Executor):
    """Adapts pebble's pool, which replaces a crashed worker and fails only that worker's job."""

    def __init__(self, worker_count: int) -> None:
        self._pool = pebble.ProcessPool(
            worker_count,
            initializer=_start_parent_watchdog,
            context=multiprocessing.get_context("spawn"),
        )

    def submit[Value](
        self, function: Callable[..., Value], /, *args: Any, **kwargs: Any
    ) -> Future[Value]:
        # A worker unpickles its task while it holds a lock that all workers share. Unpickling a job
        # imports this package, and a crash during that second would block the other workers.
        pickled_call = pickle.dumps(partial(function, *args, **kwargs))
        return self._pool.schedule(_run_pickled_call, [pickled_call])

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._pool.stop()  # type: ignore[no-untyped-call]
        self._pool.join()


def _run_pickled_call(pickled_call: bytes) -> Any:
    return pickle.loads(pickled_call)()


def _start_parent_watchdog() -> None:
    """Make this worker exit as soon as its parent process does, even in the middle of a job."""

    def exit_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
