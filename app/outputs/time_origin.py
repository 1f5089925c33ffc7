"""Shifts frame indices and times, so that a recording that starts mid-source starts at zero."""

from collections.abc import Iterable
from dataclasses import replace

from gazecaps.app.results import Face, Marker, Result
from gazecaps.app.sources.frame import Frame


class TimeOriginShifter:
    """Makes the first result the origin of its source. Later sources are not shifted."""

    def __init__(self) -> None:
        self._previous_frame: Frame | None = None
        self._origin_index = 0
        self._origin_s = 0.0

    def __call__(self, result: Result) -> Result:
        frame = result.frame
        self._update_origin(frame)
        if not self._origin_s:
            return result
        shifted_frame = replace(
            frame, index=frame.index - self._origin_index, time_s=frame.time_s - self._origin_s
        )
        shifted_markers = self.shift_markers(result.timed_markers)
        shifted_faces = tuple(map(self._shift_event, result.faces))
        return replace(
            result, frame=shifted_frame, faces=shifted_faces, timed_markers=shifted_markers
        )

    def shift_markers(self, markers: Iterable[Marker]) -> tuple[Marker, ...]:
        """Return `markers` with their times relative to the current origin."""
        return tuple(replace(marker, time_s=marker.time_s - self._origin_s) for marker in markers)

    def _update_origin(self, frame: Frame) -> None:
        if self._previous_frame is None:
            self._origin_index = frame.index
            self._origin_s = frame.time_s
        elif not frame.is_later_in_same_pass(self._previous_frame):
            self._origin_index = 0
            self._origin_s = 0.0
        self._previous_frame = frame

    def _shift_event(self, face: Face) -> Face:
        """Return `face` with its event shifted to the origin, clamping the start time to zero."""
        if (event := face.event) is None:
            return face
        start_s = max(event.start_s - self._origin_s, 0)
        end_s = event.end_s - self._origin_s
        return replace(face, event=replace(event, start_s=start_s, end_s=end_s))
