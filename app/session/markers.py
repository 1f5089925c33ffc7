"""Assigns timestamped markers from the user or a program to frames."""

import time
from queue import SimpleQueue

from gazecaps.app.results import Marker
from gazecaps.app.sources.frame import Frame


class MarkerQueue:
    """Markers that have not been assigned to a frame yet."""

    def __init__(self) -> None:
        self._pending = SimpleQueue[tuple[str, float]]()
        """The text and the Unix time of each marker."""
        self._previous_frame: Frame | None = None

    def add_marker(self, text: str) -> None:
        """Queue a marker with the current time. This method is thread-safe."""
        self._pending.put((text, time.time()))

    def pop_markers(self, frame: Frame | None = None) -> tuple[Marker, ...]:
        """Return the markers set before `frame`, or after the last frame if `frame` is None.

        A live source's markers keep their own time. A file has no wall clock, so its markers get
        the time of the frame that was current when they were set.
        """
        previous_frame = self._previous_frame
        self._previous_frame = frame
        pending = [self._pending.get() for _ in range(self._pending.qsize())]
        reference_frame = frame or previous_frame
        if reference_frame is None or not pending:
            return ()
        if reference_frame.captured_unix_s is not None:
            start_unix_s = reference_frame.captured_unix_s - reference_frame.time_s
            return tuple(Marker(text, unix_s - start_unix_s) for text, unix_s in pending)
        if previous_frame and reference_frame.is_successor_of(previous_frame):
            reference_frame = previous_frame
        return tuple(Marker(text, reference_frame.time_s) for text, _ in pending)
