"""Preprocesses images on all cores."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import batched

from tqdm import tqdm

from gazecaps.app.batch.workers import open_executor

# Large enough that loading the networks again for each chunk costs little.
_CHUNK_SIZE = 64
_THREAD_COUNT_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM")


def map_chunks_in_processes[Item, Result](
    process_chunk: Callable[[Sequence[Item]], list[Result]], items: Sequence[Item], description: str
) -> list[Result]:
    """Call `process_chunk` on chunks of `items` in worker processes, and join the results in order.

    `description` labels the progress bar.
    """
    chunks = list(batched(items, _CHUNK_SIZE))
    core_count = os.cpu_count() or 1
    worker_count = max(min(core_count, len(chunks)), 1)
    results = []
    with (
        _limit_child_threads(),
        open_executor(worker_count, None) as executor,
        tqdm(desc=description, total=len(items), unit=" images", disable=None) as progress_bar,
    ):
        map_chunks = map if executor is None else executor.map
        for chunk, chunk_results in zip(chunks, map_chunks(process_chunk, chunks), strict=True):
            results.extend(chunk_results)
            progress_bar.update(len(chunk))
    return results


@contextmanager
def _limit_child_threads() -> Iterator[None]:
    """Limit child processes to one thread each, unless the environment sets a count."""
    unset_variables = [name for name in _THREAD_COUNT_VARIABLES if name not in os.environ]
    os.environ.update(dict.fromkeys(unset_variables, "1"))
    try:
        yield
    finally:
        for name in unset_variables:
            del os.environ[name]
