"""The sequences of targets and instructions for calibration, validation and drift correction."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from gazecaps.app.calibration.options import CalibrationOptions
from gazecaps.app.results import Result

WindowPosition = tuple[float, float]
"""x and y as fractions of the window's width and height, from its top left."""

_STATIC_TARGET_S = 1.1
_INSTRUCTION_S = 2.0
_SLOW_FACTOR = 1.6

_MIN_DISTANCE_MM = 300
_MAX_DISTANCE_MM = 950
_MIN_CONFIDENCE = 0.3
_MAX_CENTRE_OFFSET = 0.3
"""Of the eyes from the centre of the image, as a fraction of its size."""


@dataclass(frozen=True, slots=True)
class RoutineStep:
    """A static target, a moving target or an instruction."""

    duration_s: float
    position: WindowPosition | None = None
    """Of a static target."""
    sweep: tuple[int, int, float] | None = None
    """The Lissajous curve of a moving target: half-periods in x, half-periods in y, and phase."""
    hint: str = ""
    """An instruction, which is shown without a target."""

    def compute_position(self, progress: float) -> WindowPosition | None:
        """Return the target's position at `progress` in [0, 1], or None for an instruction."""
        if self.sweep is None:
            return self.position
        x_half_periods, y_half_periods, phase_rad = self.sweep
        x = math.sin(math.pi * x_half_periods * progress + phase_rad)
        y = math.sin(math.pi * y_half_periods * progress + phase_rad)
        return 0.5 + 0.45 * x, 0.5 + 0.44 * y


@dataclass(frozen=True, slots=True)
class _RoutineLayout:
    """Static targets, then one sweep in the initial posture and one after each instruction."""

    grid_points: tuple[tuple[float, float], ...]
    posture_instructions: tuple[str, ...]
    sweep_duration_s: float
    half_periods: tuple[int, int]
    """In x and y. They are exchanged on every second sweep."""


def _build_static_steps(grid_points: Sequence[tuple[float, float]]) -> list[RoutineStep]:
    """Return a step for each point of a grid that spans the window from (0, 0) to (2, 2)."""
    return [
        RoutineStep(_STATIC_TARGET_S, (0.05 + 0.45 * x, 0.06 + 0.44 * y)) for x, y in grid_points
    ]


_CENTRE_AND_CORNERS = ((1, 1), (0, 0), (2, 0), (2, 2), (0, 2))
_EDGE_MIDPOINTS = ((0, 1), (1, 0), (2, 1), (1, 2))
_QUICK_LAYOUT = _RoutineLayout(
    grid_points=_CENTRE_AND_CORNERS,
    posture_instructions=(
        "Lean to your left, and raise your chin",
        "Lean to your right, and lower your chin",
    ),
    sweep_duration_s=5.8,
    half_periods=(2, 3),
)
_THOROUGH_LAYOUT = _RoutineLayout(
    grid_points=_CENTRE_AND_CORNERS + _EDGE_MIDPOINTS,
    posture_instructions=(
        "Raise your chin a little",
        "Lower your chin a little",
        "Lean to your left",
        "Lean to your right",
        "Sit further back",
        "Sit closer",
    ),
    sweep_duration_s=9.4,
    half_periods=(3, 4),
)

DRIFT_STEPS = [
    RoutineStep(1.8, (0.5, 0.8)),  # Longer, because it appears without warning.
    RoutineStep(_STATIC_TARGET_S, (0.15, 0.3)),
    RoutineStep(_STATIC_TARGET_S, (0.85, 0.3)),
]
VALIDATION_STEPS = _build_static_steps([(x, y) for y in (0.2, 1.1, 1.8) for x in (0.2, 0.9, 1.8)])


def build_calibration_steps(options: CalibrationOptions) -> list[RoutineStep]:
    """Return the calibration routine that `options` select.

    >>> routines = CalibrationOptions(), CalibrationOptions(thorough=True)
    >>> routines += (CalibrationOptions(top_up=True),)
    >>> [round(sum(step.duration_s for step in build_calibration_steps(r))) for r in routines]
    [27, 88, 10]
    """
    if options.top_up and not options.thorough:
        steps = _build_static_steps(_CENTRE_AND_CORNERS + _EDGE_MIDPOINTS)
        return scale_step_durations(steps, options)
    layout = _THOROUGH_LAYOUT if options.thorough else _QUICK_LAYOUT
    steps = _build_static_steps(layout.grid_points)
    steps.append(_build_sweep_step(layout, 0))
    for sweep_index, instruction in enumerate(layout.posture_instructions, 1):
        if not options.still_head:
            steps.append(RoutineStep(_INSTRUCTION_S, hint=f"{instruction}, then follow the dot"))
        steps.append(_build_sweep_step(layout, sweep_index))
    return scale_step_durations(steps, options)


def scale_step_durations(
    steps: Sequence[RoutineStep], options: CalibrationOptions
) -> list[RoutineStep]:
    """Return `steps`, lengthened if `options.slow` is true."""
    factor = _SLOW_FACTOR if options.slow else 1
    return [replace(step, duration_s=step.duration_s * factor) for step in steps]


def find_current_step(
    steps: Sequence[RoutineStep], elapsed_s: float
) -> tuple[RoutineStep, float] | None:
    """Return the step at `elapsed_s` and its progress in [0, 1), or None after the last step."""
    for step in steps:
        if elapsed_s < step.duration_s:
            return step, elapsed_s / step.duration_s
        elapsed_s -= step.duration_s
    return None


def get_seating_advice(result: Result) -> str:
    """Return how the primary user should move before calibrating, or "" if they need not."""
    face = result.primary
    if face is None:
        return "No face in view"
    distance_mm = face.origin_cam_mm[2]
    if distance_mm < _MIN_DISTANCE_MM:
        return "Sit further back"
    if distance_mm > _MAX_DISTANCE_MM:
        return "Sit closer"
    x, y = result.camera.project_points(face.origin_cam_mm) / result.frame.pixels.shape[1::-1]
    if max(abs(x - 0.5), abs(y - 0.45)) > _MAX_CENTRE_OFFSET:
        return "Move to the centre of the image"
    if not face.blink and (face.gaze is None or face.gaze.confidence < _MIN_CONFIDENCE):
        return "Your eyes are unclear: add light, or avoid glare"
    return ""


def _build_sweep_step(layout: _RoutineLayout, sweep_index: int) -> RoutineStep:
    half_periods = layout.half_periods[::-1] if sweep_index % 2 else layout.half_periods
    phase_rad = 2.0 * sweep_index
    return RoutineStep(layout.sweep_duration_s, sweep=(*half_periods, phase_rad))
