"""Runs a result writer on a separate thread."""

from collections.abc import Iterator
from contextlib import closing
from queue import SimpleQueue
from threading import Thread

from gazecaps.app.outputs.recording import ResultWriter
from gazecaps.app.results import Result


class BackgroundWriter:
    """Passes results to a writer on its own thread. `write` blocks only if the queue is full."""

    def __init__(
        self, writer: ResultWriter, max_queued_frames: int = 30, raise_errors: bool = False
    ) -> None:
        """Start the thread.

        An exception from `writer` is stored in `error`. If `raise_errors` is true, the next
        `write` or `close` also raises it.
        """
        self.error: Exception | None = None
        self._raise_errors = raise_errors
        # Two SimpleQueues form a bounded queue. A KeyboardInterrupt inside `queue.Queue` can leave
        # its lock held permanently.
        self._results = SimpleQueue[Result | None]()
        self._free_slots = SimpleQueue[None]()
        for _ in range(max_queued_frames):
            self._free_slots.put(None)
        # The interpreter joins non-daemon threads before the exit handler that calls `close`.
        self._thread = Thread(
            target=self._write_results, args=(writer,), name="recording", daemon=True
        )
        self._thread.start()

    def write(self, result: Result) -> None:
        """Queue `result`."""
        self._raise_stored_error()
        self._free_slots.get()
        self._results.put(result)

    def close(self) -> None:
        """Wait until the queued results are written and the writer is closed."""
        self._results.put(None)
        self._thread.join()
        self._raise_stored_error()

    def _raise_stored_error(self) -> None:
        if self._raise_errors and self.error:
            raise self.error

    def _dequeue_results(self) -> Iterator[Result]:
        while result := self._results.get():
            self._free_slots.put(None)
            yield result

    def _write_results(self, writer: ResultWriter) -> None:
        results = self._dequeue_results()
        try:
            with closing(writer):
                for result in results:
                    writer.write(result)
        except Exception as error:
            self.error = error
            for _ in results:  # Drain the queue, so that `write` never blocks.
                pass
