"""State machine of an on-screen calibration, validation or drift correction."""

import math
import time
from collections.abc import Callable
from enum import Enum, auto
from typing import Literal, Protocol

from gazecaps.app.calibration import routine
from gazecaps.app.calibration.fitting import (
    AccuracyMeasurement,
    CalibrationResult,
    validate_profile,
)
from gazecaps.app.calibration.options import CalibrationOptions
from gazecaps.app.calibration.profile import Display, Profile
from gazecaps.app.calibration.samples import CalibrationSamples
from gazecaps.app.calibration.store import ProfileStore
from gazecaps.app.calibration.target_log import TargetLog
from gazecaps.app.controller.signals import Signal
from gazecaps.app.errors import GazeCapsError
from gazecaps.app.results import Result
from gazecaps.app.session.player import PlaybackState, Player
from gazecaps.app.session.session import Session

type CalibrationPurpose = Literal["calibration", "validation", "drift"]

# These three let a user calibrate without a mouse or keyboard.
_AUTO_START_DELAY_S = 3.0
_AUTO_SAVE_DELAY_S = 20.0
_HANDS_FREE_TIMEOUT_S = 30.0

_PLAYER_STOP_TIMEOUT_S = 1.0
_UNCHANGED_NOTE = "The stored profile, if any, is unchanged."
_CANCELLED_MESSAGE = f"Cancelled. {_UNCHANGED_NOTE}"
_RESULT_NOTE = (
    "Unlike the map, these figures include a margin for other postures.\n"
    "The saved profile contains small images of your eyes."
)


class CalibrationPhase(Enum):
    POSITIONING = auto()
    """The camera preview and seating advice are displayed."""
    COLLECTING = auto()
    """The targets are displayed."""
    FITTING = auto()
    REVIEWING = auto()
    """A result or an error is displayed."""
    CLOSED = auto()


class CalibrationCommand(Enum):
    """The user commands of a calibration. The values are the buttons' labels."""

    START = "Start"
    KEEP = "Keep"
    IMPROVE = "Improve"
    AGAIN = "Again"
    CANCEL = "Cancel"
    CLOSE = "Close"


class TargetSurface(Protocol):
    """The window in which the targets are drawn."""

    def describe_display(self) -> Display: ...

    def position_to_screen_px(self, position: routine.WindowPosition) -> tuple[float, float]: ...


class LiveCalibration:
    """Runs the target routine on a live source, then fits, measures or corrects a profile.

    A view calls `update_state` before it draws each frame, and displays these attributes.

    Attributes:
        options: May be replaced in the POSITIONING phase, to choose another routine.
        profile: The profile that is measured, corrected or extended; None for a new one.
        commands: The commands that are available now.
        message: Seating advice in the POSITIONING phase; later, the result or the error.
        progress: Completed fraction of the countdown or of the routine.
        current_step: The displayed step and its completed fraction, while COLLECTING.
        measurement: The measured error at each target, once a routine has succeeded.
        saved_profile: The profile that was stored, if any.
        error_message: The failure reason if no profile was stored.
        closed: Emitted once, after the source has been stopped.
    """

    def __init__(
        self,
        session: Session,
        source_name: str,
        options: CalibrationOptions,
        purpose: CalibrationPurpose = "calibration",
    ) -> None:
        """Start `source_name` in `session`, whose profile (if any) becomes `profile`."""
        self.options = options
        self.purpose = purpose
        self.profile = session.options.profile
        self.phase = CalibrationPhase.POSITIONING
        self.commands: tuple[CalibrationCommand, ...] = ()
        self.message = ""
        self.progress = 0.0
        self.current_step: tuple[routine.RoutineStep, float] | None = None
        self.measurement: AccuracyMeasurement | None = None
        self.saved_profile: Profile | None = None
        self.error_message = _CANCELLED_MESSAGE
        self.closed = Signal[()]()

        self._session = session
        self._store = ProfileStore()
        self._target_log = TargetLog()
        self._steps: list[routine.RoutineStep] = []
        self._phase_start_s: float | None = None
        self._result: CalibrationResult | None = None
        self._result_samples: CalibrationSamples | None = None
        self._deadline_s = math.inf
        self._on_deadline: Callable[[], None] = self.close

        self.return_to_positioning()
        self._auto_start = True
        self._player = Player(session, [source_name], lambda: None)
        self._player.start()

    @property
    def latest_result(self) -> Result | None:
        """The newest tracking result, for the camera preview."""
        return self._player.status.result

    @property
    def summary(self) -> str:
        """The outcome as a message for the user."""
        if self.saved_profile is None:
            return self.error_message
        if self.purpose == "drift":
            return "Drift corrected. Gaze > Undo drift correction reverts it."
        return str(self.saved_profile.quality)

    def update_state(self, surface: TargetSurface, hold_countdown: bool = False) -> None:
        """Advance to the current time. `hold_countdown` postpones the automatic start."""
        status = self._player.status
        if time.perf_counter() >= self._deadline_s:
            self._on_deadline()
        elif self.phase is CalibrationPhase.FITTING:
            self._run_or_show_error(lambda: self._evaluate_samples(surface.describe_display()))
        elif self.phase in (CalibrationPhase.REVIEWING, CalibrationPhase.CLOSED):
            return
        elif status.state is PlaybackState.FAILED:
            if self.phase is CalibrationPhase.COLLECTING:
                self.return_to_positioning()
            self.message = status.error_message
            self.error_message = status.error_message
        elif status.result is None or self._target_log.latest_result is None:
            self.message = "Waiting for the camera"
        elif self.phase is CalibrationPhase.COLLECTING:
            self._update_target(surface)
        else:
            self._update_countdown(status.result, hold_countdown)

    def execute_command(self, command: CalibrationCommand) -> None:
        """Execute `command` if it is in `commands`."""
        if command not in self.commands:
            return
        match command:
            case CalibrationCommand.START:
                self._start_routine()
            case CalibrationCommand.KEEP:
                self._keep_result()
            case CalibrationCommand.IMPROVE:
                self.return_to_positioning()
            case CalibrationCommand.AGAIN:
                self._result = None
                self._result_samples = None
                self.return_to_positioning()
            case CalibrationCommand.CANCEL | CalibrationCommand.CLOSE:
                self.close()

    def return_to_positioning(self) -> None:
        """Discard the current round's samples. A result from earlier rounds is retained."""
        self._session.detach_writer(self._target_log)
        self._target_log = TargetLog()
        self._session.attach_writer(self._target_log)
        self._auto_start = False
        self.measurement = None
        commands = (CalibrationCommand.START, CalibrationCommand.CANCEL)
        self._enter_phase(CalibrationPhase.POSITIONING, commands=commands)

    def close(self) -> None:
        """Stop the source without saving, and emit `closed`. Further calls do nothing."""
        if self.phase is not CalibrationPhase.CLOSED:
            self._enter_phase(CalibrationPhase.CLOSED)
            self._player.stop(_PLAYER_STOP_TIMEOUT_S)
            self.closed.emit()

    def _enter_phase(
        self,
        phase: CalibrationPhase,
        message: str = "",
        commands: tuple[CalibrationCommand, ...] = (),
    ) -> None:
        self.phase = phase
        self.message = message
        self.commands = commands
        self.progress = 0.0
        self.current_step = None
        self._phase_start_s = None
        times_out = bool(commands) and self.options.hands_free
        self._set_deadline(_HANDS_FREE_TIMEOUT_S if times_out else math.inf, self.close)

    def _set_deadline(self, delay_s: float, callback: Callable[[], None]) -> None:
        self._deadline_s = time.perf_counter() + delay_s
        self._on_deadline = callback

    def _measure_phase_time_s(self) -> float:
        """Return the time since the first call in this phase, on the clock of the frames."""
        now_s = self._target_log.get_current_time_s()
        if self._phase_start_s is None:
            self._phase_start_s = now_s
        return now_s - self._phase_start_s

    def _update_countdown(self, result: Result, hold_countdown: bool) -> None:
        self.message = routine.get_seating_advice(result)
        self.error_message = _CANCELLED_MESSAGE
        if self.message or hold_countdown or not self._auto_start:
            self._phase_start_s = None
        self.progress = self._measure_phase_time_s() / _AUTO_START_DELAY_S
        if self.progress >= 1 or self.purpose == "drift":
            self._start_routine()

    def _start_routine(self) -> None:
        if self.purpose == "calibration":
            self._steps = routine.build_calibration_steps(self.options)
        else:
            steps = routine.DRIFT_STEPS if self.purpose == "drift" else routine.VALIDATION_STEPS
            self._steps = routine.scale_step_durations(steps, self.options)
        self._enter_phase(CalibrationPhase.COLLECTING)

    def _update_target(self, surface: TargetSurface) -> None:
        elapsed_s = self._measure_phase_time_s()
        self.progress = elapsed_s / sum(step.duration_s for step in self._steps)
        self.current_step = routine.find_current_step(self._steps, elapsed_s)
        if self.current_step is None:
            self._target_log.hide_target()
            self._enter_phase(CalibrationPhase.FITTING, "Calculating…")
            return

        step, step_progress = self.current_step
        position = step.compute_position(step_progress)
        if position is None:
            self._target_log.hide_target()
        else:
            self._target_log.show_target(*surface.position_to_screen_px(position))

    def _evaluate_samples(self, display: Display) -> None:
        samples, faces = self._target_log.collect_samples(display.size_px[0])
        if self.profile and self.purpose == "drift":
            self.saved_profile = self._store.correct_drift(self.profile, samples, faces)
            self.close()
        elif self.profile and self.purpose == "validation":
            self.measurement = validate_profile(self.profile, samples, faces)
            commands = (CalibrationCommand.AGAIN, CalibrationCommand.CLOSE)
            self._enter_phase(CalibrationPhase.REVIEWING, str(self.measurement.quality), commands)
        else:
            self._show_result(self._fit_samples(samples, display))

    def _fit_samples(self, samples: CalibrationSamples, display: Display) -> CalibrationResult:
        """Fit `samples` together with those of the earlier rounds. Nothing is saved."""
        if self._result_samples is not None:
            samples = self._result_samples + samples
        options = self.options
        context = self._target_log.build_context(
            options.name, display, options.camera_at, self._session.capture_settings
        )
        estimator = self._session.estimator
        self._result = self._store.fit_calibration(samples, context, estimator, add=options.add)
        self._result_samples = samples
        return self._result

    def _show_result(self, result: CalibrationResult) -> None:
        quality = result.profile.quality
        self.measurement = result.measurement
        message = f"{quality}\n{_RESULT_NOTE}"
        self._enter_phase(CalibrationPhase.REVIEWING, message, self._list_review_commands())
        if not quality.is_poor:
            self.message += f"\nIt is saved automatically in {_AUTO_SAVE_DELAY_S:.0f} s."
            self._set_deadline(_AUTO_SAVE_DELAY_S, self._keep_result)

    def _list_review_commands(self) -> tuple[CalibrationCommand, ...]:
        commands = (CalibrationCommand.AGAIN, CalibrationCommand.CANCEL)
        if self._result is None:
            return commands
        return (CalibrationCommand.KEEP, CalibrationCommand.IMPROVE, *commands)

    def _keep_result(self) -> None:
        self._run_or_show_error(self._save_result)

    def _save_result(self) -> None:
        assert self._result
        estimator = self._session.estimator
        self.saved_profile = self._store.save_calibration(self._result, estimator, overwrite=True)
        self.close()

    def _run_or_show_error(self, action: Callable[[], None]) -> None:
        try:
            action()
        except (GazeCapsError, OSError) as error:
            self.error_message = f"{error} {_UNCHANGED_NOTE}"
            commands = self._list_review_commands()
            self._enter_phase(CalibrationPhase.REVIEWING, self.error_message, commands)
