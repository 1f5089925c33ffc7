"""Conversion of decoder timestamps, which may be missing, to seconds since the first frame."""

from time import perf_counter

_MIN_RESTART_PERIODS = 3.5
"""A smaller backward step, in frame periods, is jitter or reordering rather than a restart."""
_MAX_LIVE_JUMP_S = 10.0
"""A live timestamp that gains more than this on the local clock indicates a clock reset."""


class FileTimeline:
    """Uses the timestamps of a file, and continues monotonically where they restart.

    Timestamps restart where recordings were concatenated. Missing ones are replaced by multiples
    of `frame_period_s`. Times count from `start_s`, which defaults to the first timestamp.
    """

    def __init__(self, frame_period_s: float, start_s: float | None = None) -> None:
        self._frame_period_s = frame_period_s
        self._given_start_s = start_s
        self.start_s = 0.0
        """The timestamp that corresponds to time 0."""
        self._frame_count = 0
        self._restart_offset_s = 0.0
        self._first_time_s = 0.0
        self._previous_time_s = 0.0

    def __call__(self, timestamp_s: float | None) -> float:
        if timestamp_s is None:
            timestamp_s = self.start_s + self._frame_count * self._frame_period_s
        if self._frame_count:
            time_s = self._keep_monotonic(timestamp_s - self.start_s + self._restart_offset_s)
        else:
            self.start_s = timestamp_s if self._given_start_s is None else self._given_start_s
            time_s = self._first_time_s = timestamp_s - self.start_s
        self._frame_count += 1
        self._previous_time_s = time_s
        return time_s

    def _keep_monotonic(self, time_s: float) -> float:
        """Return `time_s`, or its replacement if it precedes the previous frame."""
        if time_s >= self._previous_time_s:
            return time_s
        elapsed_s = self._previous_time_s - self._first_time_s
        mean_period_s = elapsed_s / (self._frame_count - 1) if elapsed_s else self._frame_period_s
        if self._previous_time_s - time_s < _MIN_RESTART_PERIODS * mean_period_s:
            return self._previous_time_s
        continued_time_s = self._previous_time_s + mean_period_s
        self._restart_offset_s += continued_time_s - time_s
        return continued_time_s


class LiveTimeline:
    """Uses the sender's timestamps, and stays monotonic when the sender's clock is reset.

    If `has_timestamps` is false, FFmpeg has synthesised them, and arrival times are used instead.
    """

    def __init__(self, frame_period_s: float, has_timestamps: bool) -> None:
        self._frame_period_s = frame_period_s
        self._has_timestamps = has_timestamps
        self._time_s = 0.0
        self._previous_timestamp_s: float | None = None
        self._previous_arrival_s: float | None = None

    def __call__(self, timestamp_s: float | None) -> float:
        now_s = perf_counter()
        if self._previous_arrival_s is not None:
            self._time_s += self._compute_step_s(timestamp_s, now_s - self._previous_arrival_s)
        self._previous_timestamp_s = timestamp_s
        self._previous_arrival_s = now_s
        return self._time_s

    def _compute_step_s(self, timestamp_s: float | None, elapsed_s: float) -> float:
        if not self._has_timestamps:
            return elapsed_s
        if timestamp_s is not None and self._previous_timestamp_s is not None:
            step_s = timestamp_s - self._previous_timestamp_s
            if 0 < step_s < elapsed_s + _MAX_LIVE_JUMP_S:
                return step_s
        return max(elapsed_s, self._frame_period_s)
