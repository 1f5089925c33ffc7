"""Plays sources through a session in real time, on a background thread, for a display."""

import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

from gazecaps.app.errors import GazeCapsError, SourceError
from gazecaps.app.gaze.smoothing import GazeSmoother
from gazecaps.app.results import Result
from gazecaps.app.session.session import Session
from gazecaps.app.sources.frame import Frame, Source
from gazecaps.app.sources.names import is_file_name
from gazecaps.app.sources.prefetching import prefetch_frames
from gazecaps.app.sources.reconnecting import SourceReconnector

_RETRY_INTERVAL_S = 2.0
_SLIDE_DURATION_S = 1.5
_STALL_TIMEOUT_S = 1.5
_MAX_FRAME_INTERVAL_S = 2.0
"""A longer gap between a file's timestamps is shortened to this."""
_MAX_CATCH_UP_S = 0.1
"""Playback that falls further behind than this slows down, rather than rushing to catch up."""
_SEEK_EPSILON_S = 1e-4
_METER_FRAME_COUNT = 30


class PlaybackState(Enum):
    OPENING = auto()
    PLAYING = auto()
    ENDED = auto()
    FAILED = auto()


@dataclass(frozen=True, slots=True, eq=False)
class PlayerStatus:
    """An immutable snapshot of a player, which any thread may read."""

    state: PlaybackState = PlaybackState.OPENING
    error_message: str = ""
    result: Result | None = None
    """The latest result, with its gaze smoothed."""
    live: bool = False
    source_fps: float | None = None
    processing_ms: float = 0.0
    playlist_index: int = 0
    duration_s: float | None = None
    """The duration of a seekable video, else None."""


class Player:
    """Plays one playlist from `start` to `stop`. A camera or stream that fails is reopened.

    Implements `FramePacer` for `Session.run`. The control methods are called from another thread.
    """

    def __init__(
        self,
        session: Session,
        source_names: Sequence[str],
        on_status_changed: Callable[[], None],
        loop: bool = False,
    ) -> None:
        """Set the playlist, repeated if `loop`. `on_status_changed` runs on the player thread."""
        self.source_names = source_names
        self.status = PlayerStatus()
        self.paused = False
        self.speed = 1.0
        self.smoothing_strength = 1.0
        """Affects only `status.result`, not the session's writers."""
        self.is_stopped = False

        self._session = session
        self._on_status_changed = on_status_changed
        self._loop = loop
        self._playlist = [SourceReconnector(name) for name in source_names]
        self._playlist_index = 0
        self._meter = _ThroughputMeter()
        self._smoothers: dict[tuple[int, float], GazeSmoother] = {}
        """By face id and smoothing strength."""
        self._last_update_s = time.perf_counter()

        self._condition = threading.Condition()
        """Guards `paused`, `is_stopped` and the three requests below."""
        self._requested_step_count = 0
        self._requested_time_s: float | None = None
        self._requested_index: int | None = None
        self._thread = threading.Thread(target=self._run_playlist, name="inference", daemon=True)

    @property
    def is_stalled(self) -> bool:
        """Whether a live source has frozen or stopped sending frames, but has not failed yet."""
        if not self.status.live or self.status.state is not PlaybackState.PLAYING or self.paused:
            return False
        return time.perf_counter() - self._last_update_s > _STALL_TIMEOUT_S

    def start(self) -> None:
        self._thread.start()

    def stop(self, timeout_s: float = 0.0) -> None:
        """Stop, and wait up to `timeout_s` for the thread, which a stalled camera can block."""
        with self._condition:
            self.is_stopped = True
            self._condition.notify()
        self._thread.join(timeout_s)

    def set_paused(self, paused: bool) -> None:
        with self._condition:
            self.paused = paused
            self._requested_step_count = 0
            self._last_update_s = time.perf_counter()
            self._condition.notify()

    def seek_to_time(self, time_s: float) -> None:
        """Continue from the frame at `time_s`. This has no effect unless the source is seekable."""
        if duration_s := self.status.duration_s:
            with self._condition:
                self._requested_time_s = min(max(time_s, 0), duration_s)
                self._requested_step_count = 0
                self._condition.notify()

    def step_frame(self, forwards: bool) -> None:
        """Pause on the next frame, or on the previous one if `forwards` is false."""
        with self._condition:
            self.paused = True
            self._requested_step_count = self._requested_step_count + 1 if forwards else 0
            self._condition.notify()
        if not forwards and (result := self.status.result):
            self.seek_to_time(result.frame.time_s - _SEEK_EPSILON_S)

    def skip_files(self, file_count: int) -> None:
        """Move `file_count` entries through the playlist. Leaving an image pauses the slideshow."""
        status = self.status
        with self._condition:
            index = self._requested_index
            if index is None:
                index = status.playlist_index
            self._requested_index = (index + file_count) % len(self._playlist)
            self._requested_time_s = None
            if status.result and status.result.frame.still:
                self.paused = True
            self._condition.notify()

    def pace_frames(self, source: Source) -> Generator[Frame, None, None]:
        """Yield the frames of `source` when they are due, honouring pauses, steps and seeks."""
        return self._pace_live_source(source) if source.live else self._pace_file(source)

    def _is_interrupted(self) -> bool:
        """Return whether a stop, skip or seek is pending."""
        return (
            self.is_stopped
            or self._requested_index is not None
            or self._requested_time_s is not None
        )

    def _wait_for_interrupt(self, timeout_s: float | None) -> None:
        with self._condition:
            self._condition.wait_for(self._is_interrupted, timeout_s)

    def _wait_while_paused(self) -> bool:
        """Block until a resume, step or interrupt. Return whether the player was paused."""
        with self._condition:
            was_paused = self.paused
            self._condition.wait_for(
                lambda: not self.paused or self._requested_step_count or self._is_interrupted()
            )
            self._requested_step_count = max(self._requested_step_count - 1, 0)
        return was_paused

    def _run_playlist(self) -> None:
        while not self.is_stopped:
            is_last_entry = self._playlist_index == len(self._playlist) - 1
            try:
                self._play_current_entry()
            except Exception as error:  # A bug must reach the display too, or it would hang.
                self._publish_failure(error)
                can_retry = not (is_last_entry and is_file_name(self.source_names[-1]))
                self._wait_for_interrupt(_RETRY_INTERVAL_S if can_retry else None)
            else:
                if is_last_entry and not self._loop and not self._is_interrupted():
                    self._publish_status(replace(self.status, state=PlaybackState.ENDED))
                    self._wait_for_interrupt(None)
            if not is_last_entry:
                self._wait_while_paused()
            self._advance_playlist()

    def _advance_playlist(self) -> None:
        """Select the requested playlist entry, else the next. Do not advance during a seek."""
        with self._condition:
            if self._requested_index is not None:
                self._playlist_index = self._requested_index
            elif self._requested_time_s is None:
                self._playlist_index = (self._playlist_index + 1) % len(self._playlist)
            self._requested_index = None

    def _play_current_entry(self) -> None:
        session = self._session
        source = self._playlist[self._playlist_index].open_source(
            session.thread_count, session.options.requested_resolution_wh
        )
        self._meter = _ThroughputMeter()
        with closing(session.run(source, pacer=self)) as results:
            for result in results:
                self._meter.add_result(result)
                status = PlayerStatus(
                    state=PlaybackState.PLAYING,
                    result=self._smooth_result(result),
                    live=source.live,
                    source_fps=self._meter.source_fps,
                    processing_ms=self._meter.processing_ms,
                    playlist_index=self._playlist_index,
                    duration_s=None if source.live else source.duration_s,
                )
                self._publish_status(status)

    def _pace_live_source(self, source: Source) -> Generator[Frame, None, None]:
        reconnector = self._playlist[self._playlist_index]
        with closing(prefetch_frames(source)) as frames:
            for frame in frames:
                if not self._wait_while_paused():  # A frame from before a pause is stale.
                    yield reconnector.offset_frame(frame)
                if self._is_interrupted():
                    return
        raise SourceError("The stream has ended.")

    def _pace_file(self, source: Source) -> Generator[Frame, None, None]:
        with source:
            is_seekable = bool(source.duration_s)
            last_frame = yield from self._pace_segment(iter(source), is_seekable)
            while (time_s := self._pop_requested_time_s()) is not None:
                if self.is_stopped or not is_seekable:
                    break
                self._meter = _ThroughputMeter()
                frames = source.read_frames_from(time_s)
                last_frame = yield from self._pace_segment(frames, is_seekable)
            has_next_entry = self._playlist_index < len(self._playlist) - 1
            if last_frame and last_frame.still and has_next_entry:
                self._wait_for_interrupt(_SLIDE_DURATION_S)

    def _pop_requested_time_s(self) -> float | None:
        with self._condition:
            time_s = self._requested_time_s
            self._requested_time_s = None
        return time_s

    def _pace_segment(
        self, frames: Iterator[Frame], is_seekable: bool
    ) -> Generator[Frame, None, Frame | None]:
        """Yield `frames` on schedule until an interrupt, and return the last one yielded.

        The first frame, and any frame that follows a seek's preview, is due even while paused.
        """
        previous: Frame | None = None
        due_s = 0.0
        for frame in frames:
            if previous is None or (previous.still and is_seekable):
                due_s = time.perf_counter()
            else:
                due_s = self._wait_until_due(due_s, frame.time_s - previous.time_s)
            # Each seek shows one frame before the next seek, so that dragging gives feedback.
            is_seek_target = previous is None and frame.index > 0
            if self._is_interrupted() and not is_seek_target:
                break
            yield frame
            previous = frame
        return previous

    def _wait_until_due(self, previous_due_s: float, frame_interval_s: float) -> float:
        """Wait until the next frame is due, and return that time on the `perf_counter` clock."""
        due_s = previous_due_s + min(frame_interval_s, _MAX_FRAME_INTERVAL_S) / self.speed
        due_s = max(due_s, time.perf_counter() - _MAX_CATCH_UP_S)
        if not self.paused:
            self._wait_for_interrupt(due_s - time.perf_counter())
        was_paused = self._wait_while_paused()
        return time.perf_counter() if was_paused else due_s

    def _smooth_result(self, result: Result) -> Result:
        """Return `result` smoothed by `smoothing_strength`, where 1 is the pipeline's default."""
        strength = self.smoothing_strength
        if strength == 0:
            return result
        if strength == 1:
            return result.smoothed()
        previous_frame = self.status.result.frame if self.status.result else None
        previous_smoothers = self._smoothers if result.frame.is_successor_of(previous_frame) else {}
        self._smoothers = {}
        faces = []
        for face in result.faces:
            key = (face.face_id, strength)
            smoother = previous_smoothers.get(key) or GazeSmoother(strength)
            self._smoothers[key] = smoother
            if face.gaze:
                direction_cam = smoother(face.gaze.direction_cam, result.frame.time_s)
                face = replace(face, smooth_direction_cam=direction_cam).smoothed()
            faces.append(face)
        return result.replace_faces(faces)

    def _publish_failure(self, error: Exception) -> None:
        message = str(error) if isinstance(error, GazeCapsError) else repr(error)
        status = self.status
        if status.playlist_index != self._playlist_index:
            status = PlayerStatus(playlist_index=self._playlist_index)
        self._requested_time_s = None
        self._publish_status(replace(status, state=PlaybackState.FAILED, error_message=message))

    def _publish_status(self, status: PlayerStatus) -> None:
        self.status = status
        is_frozen = status.result and status.result.frame.repeated and not status.result.faces
        if not is_frozen:
            self._last_update_s = time.perf_counter()
        if not self.is_stopped:
            self._on_status_changed()


class _FrameTiming(NamedTuple):
    frame_index: int
    time_s: float
    processing_s: float


class _ThroughputMeter:
    """Averages the frame rate and the processing time over the latest frames."""

    def __init__(self) -> None:
        self._timings = deque[_FrameTiming](maxlen=_METER_FRAME_COUNT)

    def add_result(self, result: Result) -> None:
        processing_s = sum(result.stage_s.values())
        self._timings.append(_FrameTiming(result.frame.index, result.frame.time_s, processing_s))

    @property
    def source_fps(self) -> float | None:
        """The source frame rate, computed from frame indices to include dropped frames."""
        first = self._timings[0]
        last = self._timings[-1]
        if last.time_s <= first.time_s:
            return None
        return (last.frame_index - first.frame_index) / (last.time_s - first.time_s)

    @property
    def processing_ms(self) -> float:
        return 1000 * sum(timing.processing_s for timing in self._timings) / len(self._timings)
