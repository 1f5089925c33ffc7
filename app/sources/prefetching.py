"""Reading frames ahead of the consumer: on a capture thread, or in batches."""

import math
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from itertools import chain, takewhile
from queue import Empty, SimpleQueue

from gazecaps.app.errors import GazeCapsError, SourceError
from gazecaps.app.sources.frame import Frame, Source

_LIVE_JOIN_TIMEOUT_S = 1.0
"""A capture thread that is blocked in a read for longer closes its source when the read returns."""
_DURATION_GRACE_S = 2.0
"""How long after the requested duration a live source may deliver its next frame."""
_MAX_BATCH_FRAMES = 8
_MAX_BATCH_PIXELS = 9_000_000


def prefetch_frames(
    source: Source, threads: int = 2, duration_s: float | None = None
) -> Generator[Frame, None, None]:
    """Yield the frames of `source` up to `duration_s`. Closing the generator closes `source`.

    A live source drops frames that the consumer is too slow for. A file yields every frame, and
    is decoded on the calling thread if `threads` is 1.
    """
    end_s = math.inf if duration_s is None else duration_s
    if not source.live and (threads == 1 or source.frame_count == 1):
        with source:
            frames = takewhile(lambda frame: frame.time_s < end_s, source)
            yield from chain.from_iterable(batch_frames(frames, get_batch_size))
        return
    queue = _FrameQueue()
    capture_thread = threading.Thread(
        target=queue.produce_frames, args=(source,), name="capture", daemon=True
    )
    capture_thread.start()
    try:
        yield from queue.consume_frames(end_s)
    finally:
        queue.close()
        capture_thread.join(_LIVE_JOIN_TIMEOUT_S if source.live else None)


def get_batch_size(frame: Frame) -> int:
    """Return how many frames like `frame` to batch: 1 if live or still, else limited by memory."""
    if frame.live or frame.still:
        return 1
    height, width, _ = frame.pixels.shape
    return min(_MAX_BATCH_PIXELS // (height * width), _MAX_BATCH_FRAMES)


def batch_frames[Item](
    items: Iterable[Item], get_size: Callable[[Item], int]
) -> Iterator[list[Item]]:
    """Group `items` into lists, each ending when it has `get_size(last item)` elements.

    A stage that processes consecutive frames stays in the CPU cache, and so runs faster. If
    `items` raises `GazeCapsError`, the incomplete batch is yielded before the error is re-raised.
    """
    batch: list[Item] = []
    try:
        for item in items:
            batch.append(item)
            if len(batch) >= get_size(item):
                yield batch
                batch = []
    except GazeCapsError:
        yield batch
        raise
    yield batch


class _FrameQueue:
    """A queue of capacity 1 between the capture thread and the consumer.

    It uses `SimpleQueue`, because a `KeyboardInterrupt` can leave a `Condition` locked.
    """

    def __init__(self) -> None:
        self._closed = False
        self._frames = SimpleQueue[Frame | None]()  # None marks the end.
        self._free_slots = SimpleQueue[None]()  # Used as a semaphore.
        self._free_slots.put(None)
        self._producer_error: Exception | None = None

    def produce_frames(self, source: Source) -> None:
        """Enqueue the frames of `source` until it ends or the queue is closed, then close it."""
        try:
            with source:
                for frame in source:
                    self._acquire_slot(source.get_queue_timeout_s(frame) if source.live else None)
                    if self._closed:
                        return
                    self._frames.put(frame)
        except Exception as error:  # `consume_frames` re-raises it.
            self._producer_error = error
        finally:
            self._frames.put(None)

    def consume_frames(self, end_s: float) -> Iterator[Frame]:
        """Yield the frames whose `time_s` is below `end_s`."""
        frame = self._frames.get()
        while frame:
            if frame.time_s >= end_s:
                return
            self._free_slots.put(None)
            yield frame
            frame = self._get_next_frame(frame, end_s)
        if self._producer_error:
            raise self._producer_error

    def close(self) -> None:
        self._closed = True
        self._free_slots.put(None)

    def _get_next_frame(self, previous: Frame, end_s: float) -> Frame | None:
        """Block until the next frame. A live source times out shortly after `end_s`."""
        timeout_s = end_s - previous.time_s + _DURATION_GRACE_S
        has_timeout = previous.live and timeout_s < threading.TIMEOUT_MAX
        try:
            return self._frames.get(timeout=timeout_s if has_timeout else None)
        except Empty:
            raise SourceError(
                f"{previous.source} sent no usable frame after {previous.time_s:.1f} s."
            ) from None

    def _acquire_slot(self, timeout_s: float | None) -> None:
        """Wait up to `timeout_s` for the consumer to dequeue the last frame, then drop it."""
        try:
            self._free_slots.get(timeout=timeout_s)
        except Empty:
            try:
                self._frames.get_nowait()
            except Empty:  # The consumer dequeued it after the timeout.
                self._free_slots.get()
