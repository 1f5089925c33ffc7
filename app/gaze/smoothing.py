"""An adaptive filter that averages the gaze during a fixation, and follows a saccade at once."""

import math

import numpy as np

from gazecaps.app.geometry import Floats

_MEAN_TIME_CONSTANT_S = 0.4
_DRIFT_TIME_CONSTANT_S = 0.08
_MIN_NOISE_RAD = math.radians(0.1)
_INITIAL_NOISE_RAD = math.radians(0.7)
_MEDIAN_STEP_PER_NOISE = 1.67
"""The median distance between consecutive samples of 2D Gaussian noise, in standard deviations."""
# In units of the noise: where a sustained drift, and a single sample, start to count as movement.
_DRIFT_THRESHOLD = 1.5
_JUMP_THRESHOLD = 3.6
_MOVEMENT_RAMP_WIDTH = 3


class GazeSmoother:
    """Averages a direction since its last movement, and estimates its noise level.

    It computes with Python floats, because it runs for every face on every frame.
    """

    def __init__(self, strength: float = 1.0) -> None:
        """A larger `strength` lengthens the time constant and raises the movement thresholds."""
        self._time_constant_s = strength * _MEAN_TIME_CONSTANT_S
        self._threshold_scale = math.sqrt(strength)
        self._noise_rad = _INITIAL_NOISE_RAD
        self._previous_time_s = -math.inf
        self._previous_sample = [0.0] * 3
        self._mean = [0.0] * 3
        self._drift = [0.0] * 3
        self._effective_sample_count = 0.0

    def __call__(self, direction: Floats, time_s: float) -> Floats:
        """Add the unit vector `direction`, measured at `time_s`, and return the smoothed one."""
        sample = direction.tolist()
        elapsed_s = time_s - self._previous_time_s
        if elapsed_s < _MEAN_TIME_CONSTANT_S:
            self._update_noise(sample)
        movement = self._update_movement(sample, elapsed_s)

        decayed_count = self._effective_sample_count * math.exp(-elapsed_s / self._time_constant_s)
        self._effective_sample_count = decayed_count * (1 - movement) ** 2 + 1
        self._mean = _interpolate_vectors(self._mean, sample, 1 / self._effective_sample_count)
        self._previous_sample = sample
        self._previous_time_s = time_s
        return np.array(self._mean) / math.hypot(*self._mean)

    def _update_noise(self, sample: list[float]) -> None:
        """Update the noise estimate from `sample`, as a running median that ignores saccades."""
        step_rad = math.dist(sample, self._previous_sample)
        ratio = 0.96 if step_rad < _MEDIAN_STEP_PER_NOISE * self._noise_rad else 1.04
        self._noise_rad = max(self._noise_rad * ratio, _MIN_NOISE_RAD)

    def _update_movement(self, sample: list[float], elapsed_s: float) -> float:
        """Update the drift, and return the evidence of movement, from 0 (none) to 1 (certain)."""
        residual = [value - mean for value, mean in zip(sample, self._mean, strict=True)]
        drift_weight = 1 - math.exp(-elapsed_s / _DRIFT_TIME_CONSTANT_S)
        drift = _interpolate_vectors(self._drift, residual, drift_weight)
        unit_rad = self._noise_rad * self._threshold_scale
        jump_excess = math.hypot(*residual) / unit_rad - _JUMP_THRESHOLD
        drift_excess = math.hypot(*drift) / unit_rad - _DRIFT_THRESHOLD
        movement = min(max(jump_excess, drift_excess, 0) / _MOVEMENT_RAMP_WIDTH, 1)
        self._drift = [component * (1 - movement) for component in drift]
        return movement


def _interpolate_vectors(start: list[float], end: list[float], weight: float) -> list[float]:
    return [first + (second - first) * weight for first, second in zip(start, end, strict=True)]
