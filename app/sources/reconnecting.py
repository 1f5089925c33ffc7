"""Reopening a live source after a failure, with continuous frame indices and times."""

import time
from dataclasses import replace

from gazecaps.app.errors import SourceError
from gazecaps.app.sources.frame import Frame, Source
from gazecaps.app.sources.names import format_camera_name, open_source, parse_camera_index
from gazecaps.app.sources.webcam import list_cameras


class SourceReconnector:
    """Opens one named source repeatedly.

    A camera is identified by its device name, because reconnecting can change its index.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._camera_index = parse_camera_index(name)
        self._device_name: str | None = None
        self._is_new_connection = True
        self._previous_frame: Frame | None = None
        self._previous_arrival_s = 0.0
        self._index_offset = 0
        self._time_offset_s = 0.0

    def open_source(self, threads: int, camera_wh: tuple[int, int] | None) -> Source:
        """Open a new connection. The arguments are those of `names.open_source`."""
        self._is_new_connection = True
        if self._camera_index is None:
            return open_source(self._name, threads)
        cameras = list_cameras()
        if self._device_name and cameras.get(self._camera_index) != self._device_name:
            indices = [index for index, name in cameras.items() if name == self._device_name]
            if not indices:
                raise SourceError(f"{self._device_name} is unplugged.")
            self._camera_index = indices[0]
        self._device_name = cameras.get(self._camera_index)
        return open_source(format_camera_name(self._camera_index), threads, camera_wh)

    def offset_frame(self, frame: Frame) -> Frame:
        """Return the live `frame` with its index and time counted from the first connection."""
        now_s = time.perf_counter()
        previous = self._previous_frame
        if self._is_new_connection and previous:
            self._index_offset = previous.index + 1 - frame.index
            self._time_offset_s = previous.time_s + now_s - self._previous_arrival_s - frame.time_s
        frame = replace(
            frame, index=frame.index + self._index_offset, time_s=frame.time_s + self._time_offset_s
        )
        self._is_new_connection = False
        self._previous_frame = frame
        self._previous_arrival_s = now_s
        return frame
