"""Detects blinks and closed eyes, without mistaking narrow eyes for closed ones."""

import math

_CLOSED_GAP_MM = 2.0
# Seen from above, the lashes of a narrow eye hide its opening, so the threshold is lower.
_CLOSED_GAP_FROM_ABOVE_MM = 0.25
_FROM_ABOVE_PITCH_RAD = math.radians(12)
# Fractions of the recent peak gap. The difference between them is hysteresis.
_BLINK_START_FRACTION = 0.7
_BLINK_END_FRACTION = 0.8
_MIN_BLINK_DROP_MM = 1.5
_PEAK_TIME_CONSTANT_S = 0.9


class BlinkDetector:
    """Detects the blinks of one face from its lid gap.

    Many blinks never close the eye, but a change of gaze seldom reduces the gap by more than a
    quarter. A blink is therefore either a small gap, or a large drop from the recent peak:

    >>> detector = BlinkDetector()
    >>> gaps_mm = [10, 9, 4, 4, 9]
    >>> [detector.detect_blink(gap_mm, 0.0, index / 30) for index, gap_mm in enumerate(gaps_mm)]
    [False, False, True, True, False]

    In a single image, only the gap and the head's pitch are available:

    >>> samples = [(4, 0), (1, 0), (1, -0.4)]
    >>> [BlinkDetector().detect_blink(gap_mm, pitch_rad, 0.0) for gap_mm, pitch_rad in samples]
    [False, True, False]
    """

    def __init__(self) -> None:
        self._peak_gap_mm = 0.0
        self._previous_time_s = -math.inf
        self._is_blinking = False

    def detect_blink(
        self, gap_mm: float, head_pitch_rad: float, time_s: float, is_confident: bool = True
    ) -> bool:
        """Return whether the eyes are blinking or closed at `time_s`.

        `head_pitch_rad` is relative to the line to the camera. Unless `is_confident`, the crop is
        too unstable for a drop in `gap_mm` to count.
        """
        decay = math.exp((self._previous_time_s - time_s) / _PEAK_TIME_CONSTANT_S)
        peak_gap_mm = self._peak_gap_mm * decay
        self._peak_gap_mm = max(gap_mm, peak_gap_mm)
        self._previous_time_s = time_s

        fraction = _BLINK_END_FRACTION if self._is_blinking else _BLINK_START_FRACTION
        drop_threshold_mm = min(fraction * peak_gap_mm, peak_gap_mm - _MIN_BLINK_DROP_MM)
        has_dropped = is_confident and gap_mm < drop_threshold_mm
        is_closed = gap_mm < self._compute_closed_threshold_mm(head_pitch_rad)
        self._is_blinking = bool(has_dropped or is_closed)
        return self._is_blinking

    def _compute_closed_threshold_mm(self, head_pitch_rad: float) -> float:
        """Return the gap below which the eyes are closed. It falls as the head pitches down."""
        if self._is_blinking:
            return _CLOSED_GAP_MM
        weight = min(max(-head_pitch_rad / _FROM_ABOVE_PITCH_RAD, 0.0), 1.0)
        return _CLOSED_GAP_MM + weight * (_CLOSED_GAP_FROM_ABOVE_MM - _CLOSED_GAP_MM)
