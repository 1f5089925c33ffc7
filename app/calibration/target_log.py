"""Collects samples from a running session, for targets that the caller draws."""

import math
from time import perf_counter

import numpy as np

from gazecaps.app.calibration.samples import CalibrationSamples
from gazecaps.app.calibration.targets import SampleCollector, split_trajectories
from gazecaps.app.results import Face, Result

_MAX_EXTRAPOLATION_S = 0.25


class TargetLog(SampleCollector):
    """A result writer that also logs when each target is drawn, on the clock of the frames."""

    def __init__(self) -> None:
        super().__init__()
        self._entries: list[tuple[float, float, float]] = []
        """Time, x and y. The coordinates are NaN while no target is shown."""
        self._clock_reference = (0.0, math.inf)
        """The time of the latest frame, and the `perf_counter` value at which it arrived."""

    def write(self, result: Result) -> None:
        self._clock_reference = (result.frame.time_s, perf_counter())
        is_target_shown = self._entries and not math.isnan(self._entries[-1][1])
        if is_target_shown:
            super().write(result)
        self.latest_result = result

    def get_current_time_s(self) -> float:
        """Return the time on the clock of the frames. It stops while no frames arrive."""
        frame_time_s, arrival_s = self._clock_reference
        elapsed_s = min(max(perf_counter() - arrival_s, 0), _MAX_EXTRAPOLATION_S)
        last_entry_s = self._entries[-1][0] if self._entries else 0.0
        return max(frame_time_s + elapsed_s, last_entry_s)

    def show_target(self, x_px: float, y_px: float) -> None:
        """Log the target's screen position at the current time."""
        self._entries.append((self.get_current_time_s(), x_px, y_px))

    def hide_target(self) -> None:
        """Log that no target is shown now."""
        self.show_target(math.nan, math.nan)

    def collect_samples(self, width_px: int) -> tuple[CalibrationSamples, list[Face]]:
        """End the log, and return its samples and their faces. `width_px` is the screen width."""
        self.hide_target()
        entries = np.array(self._entries)
        return self.extract_samples(split_trajectories(entries[:, 0], entries[:, 1:], width_px))
