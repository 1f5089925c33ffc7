"""The full-screen window of `study record`, which presents targets and stimuli."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

from PyQt6.QtCore import QRectF, Qt, QTimer
from PyQt6.QtGui import QCloseEvent, QColor, QKeyEvent, QPainter, QPaintEvent, QScreen
from PyQt6.QtWidgets import QHBoxLayout, QVBoxLayout, QWidget

from gazecaps.app.calibration import routine
from gazecaps.app.calibration.checks import GazeTargetMismatchError
from gazecaps.app.calibration.fitting import fit_profile
from gazecaps.app.calibration.options import CalibrationOptions
from gazecaps.app.calibration.profile import CalibrationQuality
from gazecaps.app.calibration.target_log import TargetLog
from gazecaps.app.errors import CalibrationError, GazeCapsError
from gazecaps.app.geometry import Image
from gazecaps.app.geometry.pixels import resize_to_bgra
from gazecaps.app.session.player import PlaybackState, Player
from gazecaps.app.session.session import Session
from gazecaps.app.sources.frame import Frame
from gazecaps.app.sources.names import open_source
from gazecaps.app.sources.prefetching import prefetch_frames
from gazecaps.app.study.log_writer import ScreenContent
from gazecaps.app.study.recorder import ParticipantRecorder
from gazecaps.app.study.stimuli import Stimulus
from gazecaps.app.ui import calibration_painting
from gazecaps.app.ui.monitors import describe_screen, get_screen_rect, position_to_screen_px
from gazecaps.app.ui.widgets import bgra_to_qimage, create_push_button

_TICK_INTERVAL_MS = 16
_FIXATION_DOT_STEP = routine.RoutineStep(0.7, (0.5, 0.5))
_VALIDATION_HINT_STEP = routine.RoutineStep(2.0, hint="Sit comfortably, and look at each dot")
_CHECKING_STEP = routine.RoutineStep(1.0, hint="Checking the calibration")
_CLOSING_STEP = routine.RoutineStep(1.5, hint="Thank you")
_RECORDING_NOTICE = "Start begins recording the camera's video. Esc stops the session."
_Script = Iterator[ScreenContent | None]
"""Sets the paint function for each timer tick, and yields the content to log."""


class StudyScreen(QWidget):
    """Runs one participant's session, and records it in `participant_directory`.

    After the window closes, `error_message` is empty if the session was completed, and otherwise
    contains the cause.
    """

    def __init__(
        self,
        session: Session,
        source_name: str,
        screen: QScreen,
        options: CalibrationOptions,
        participant_directory: Path,
        stimuli: Sequence[Stimulus],
        image_duration_s: float,
    ) -> None:
        super().__init__()
        self.error_message = "The session was cancelled."
        self.content: ScreenContent | None = None
        self._session = session
        self._options = options
        self._participant_directory = participant_directory
        self._stimuli = stimuli
        self._image_duration_s = image_duration_s
        self._recorder: ParticipantRecorder | None = None
        self._paint_content: Callable[[QPainter, QRectF], None] = self._paint_positioning_guide
        self._script: _Script = iter(())
        self._is_target_logged = False
        self.calibration_error = ""
        """Why the last calibration was rejected, while the window waits for a decision."""

        self._create_buttons()
        self._show_full_screen(screen)
        self._target_log = TargetLog()
        session.attach_writer(self._target_log)
        self._player = Player(session, [source_name], lambda: None)
        self._player.start()
        self._timer = QTimer(self)
        self._timer.setTimerType(Qt.TimerType.PreciseTimer)
        self._timer.timeout.connect(self._on_tick)
        self._timer.start(_TICK_INTERVAL_MS)

    def _create_buttons(self) -> None:
        self.start_button = create_push_button("Start", self._start_recording)
        self.continue_button = create_push_button("Continue anyway", self._accept_calibration)
        self._button_bar = QWidget()
        button_layout = QHBoxLayout(self._button_bar)
        button_layout.addWidget(self.start_button)
        button_layout.addWidget(self.continue_button)
        self.continue_button.hide()
        button_layout.addWidget(create_push_button("Cancel", self.close))
        alignment = Qt.AlignmentFlag.AlignBottom | Qt.AlignmentFlag.AlignHCenter
        QVBoxLayout(self).addWidget(self._button_bar, 0, alignment)
        self.setStyleSheet(calibration_painting.BUTTON_STYLE)

    def _show_full_screen(self, screen: QScreen) -> None:
        self.setWindowTitle("GazeCaps study")
        self.setScreen(screen)
        self.setGeometry(screen.geometry())
        self.showFullScreen()
        self.activateWindow()
        self.start_button.setFocus()

    def _start_recording(self) -> None:
        if self.calibration_error:
            self._discard_recording()
        screen = self.screen()
        if self._recorder or not self._target_log.latest_result or screen is None:
            return
        self._display = describe_screen(screen, self._options.screen_mm, self.devicePixelRatio())
        self._recorder = ParticipantRecorder(
            self._session, self._participant_directory, self._display
        )
        self._script = self._run_session_script()
        self._hide_buttons()

    def _discard_recording(self) -> None:
        """Delete the recording of a rejected calibration, before the calibration is repeated."""
        self.calibration_error = ""
        if recorder := self._recorder:
            self._recorder = None
            recorder.close(self._target_log.get_current_time_s())
            recorder.delete_recording()
        latest_result = self._target_log.latest_result
        self._session.detach_writer(self._target_log)
        self._target_log = TargetLog()
        if latest_result:
            self._target_log.write(latest_result)
        self._session.attach_writer(self._target_log)

    def _accept_calibration(self) -> None:
        self.calibration_error = ""
        self._hide_buttons()

    def _hide_buttons(self) -> None:
        self._button_bar.hide()
        self.setCursor(Qt.CursorShape.BlankCursor)
        self.setFocus()

    def _on_tick(self) -> None:
        """Advance the script and repaint. The content is logged after it has been painted."""
        recorder = self._recorder
        status = self._player.status
        try:
            if recorder and status.state is PlaybackState.FAILED:
                raise GazeCapsError(status.error_message)
            if recorder and recorder.has_started():
                self.content = next(self._script)
            self.repaint()
            if recorder:
                self._log_content(recorder)
        except StopIteration:
            self.error_message = ""
            self.close()
        except (GazeCapsError, OSError) as error:
            self.error_message = str(error)
            self.close()

    def _log_content(self, recorder: ParticipantRecorder) -> None:
        recorder.log_content(self.content, self._target_log.get_current_time_s())
        match self.content:
            case ("calibration", (x_px, y_px)):
                self._target_log.show_target(x_px, y_px)
                self._is_target_logged = True
            case _ if self._is_target_logged:
                self._target_log.hide_target()
                self._is_target_logged = False

    def _run_session_script(self) -> _Script:
        calibration_steps = routine.build_calibration_steps(self._options)
        validation_steps = routine.scale_step_durations(
            [_VALIDATION_HINT_STEP, *routine.VALIDATION_STEPS], self._options
        )
        yield from self._present_steps("calibration", calibration_steps)
        yield from self._check_calibration()
        yield from self._present_steps("validation", validation_steps)
        for stimulus in self._stimuli:
            yield from self._present_steps(None, [_FIXATION_DOT_STEP])
            yield from self._present_stimulus(stimulus)
        yield from self._present_steps("validation", validation_steps)
        yield from self._present_steps(None, [_CLOSING_STEP])

    def _check_calibration(self) -> _Script:
        """Fit the calibration in a thread. If it fails or is poor, wait for the user's decision."""
        self._paint_content = partial(_paint_step, _CHECKING_STEP, 0.0, 0.0)
        yield None
        with ThreadPoolExecutor(1) as executor:
            future = executor.submit(self._fit_calibration)
            while not future.done():
                yield None
        try:
            quality = future.result()
        except GazeTargetMismatchError:
            message = "The calibration failed: the gaze did not follow the dot."
            self._reject_calibration(message, can_continue=False)
        except CalibrationError as error:
            self._reject_calibration(f"The calibration failed. {error}", can_continue=False)
        else:
            if quality.is_poor:
                accuracy = quality.format_angle(quality.same_day_accuracy_deg)
                message = f"The calibration's accuracy is poor: {accuracy}."
                self._reject_calibration(message, can_continue=True)
        while self.calibration_error:
            yield None

    def _fit_calibration(self) -> CalibrationQuality:
        samples, _ = self._target_log.collect_samples(self._display.size_px[0])
        context = self._target_log.build_context(
            "participant", self._display, self._options.camera_at, self._session.capture_settings
        )
        return fit_profile(samples, context, self._session.estimator).profile.quality

    def _reject_calibration(self, message: str, can_continue: bool) -> None:
        self.calibration_error = message
        self._paint_content = self._paint_positioning_guide
        self.start_button.setText("Calibrate again")
        self.continue_button.setVisible(can_continue)
        self._button_bar.show()
        self.unsetCursor()
        self.start_button.setFocus()

    def _generate_elapsed_times_s(self) -> Iterator[float]:
        start_s = self._target_log.get_current_time_s()
        while True:
            yield self._target_log.get_current_time_s() - start_s

    def _present_steps(self, kind: str | None, steps: Sequence[routine.RoutineStep]) -> _Script:
        """Present `steps`. Their targets are logged as `kind`, unless that is None."""
        total_duration_s = sum(step.duration_s for step in steps)
        for elapsed_s in self._generate_elapsed_times_s():
            current = routine.find_current_step(steps, elapsed_s)
            if current is None:
                return
            step, step_progress = current
            total_progress = elapsed_s / total_duration_s if kind else 0.0
            self._paint_content = partial(_paint_step, step, step_progress, total_progress)
            position = step.compute_position(step_progress)
            if kind and position:
                yield kind, position_to_screen_px(self, position, self._display.size_px)
            else:
                yield None

    def _present_stimulus(self, stimulus: Stimulus) -> _Script:
        """Present an image, or play a video in real time and drop its late frames."""
        source = open_source(str(stimulus.path), self._session.thread_count)
        with closing(prefetch_frames(source)) as frames:
            frame = next(frames)
            self._set_stimulus_frame(frame, stimulus)
            next_frame = None if frame.still else next(frames, None)
            last_frame_duration_s = self._image_duration_s
            for elapsed_s in self._generate_elapsed_times_s():
                displayed_frame = frame
                while next_frame and next_frame.time_s <= elapsed_s:
                    last_frame_duration_s = next_frame.time_s - frame.time_s
                    frame = next_frame
                    next_frame = next(frames, None)
                if next_frame is None and elapsed_s >= frame.time_s + last_frame_duration_s:
                    return
                if frame is not displayed_frame:
                    self._set_stimulus_frame(frame, stimulus)
                yield "trial", stimulus.name

    def _set_stimulus_frame(self, frame: Frame, stimulus: Stimulus) -> None:
        size_px = stimulus.size_px * stimulus.compute_display_scale(self._display.size_px)
        image_bgra = resize_to_bgra(frame.pixels, size_px.round().clip(2).astype(int).tolist())
        target_rect = QRectF(0, 0, *size_px / self.devicePixelRatio())
        target_rect.moveCenter(get_screen_rect(self).center())
        self._paint_content = partial(_paint_image, image_bgra, target_rect)

    def _paint_positioning_guide(self, painter: QPainter, window_rect: QRectF) -> None:
        result = self._target_log.latest_result
        advice = routine.get_seating_advice(result) if result else "Waiting for the camera"
        heading = self._player.status.error_message or self.calibration_error or advice
        calibration_painting.paint_positioning_guide(
            painter, window_rect, heading, 0, result, _RECORDING_NOTICE
        )

    def paintEvent(self, event: QPaintEvent | None) -> None:
        with QPainter(self) as painter:
            painter.fillRect(self.rect(), QColor(calibration_painting.BACKGROUND_COLOUR))
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            self._paint_content(painter, QRectF(self.rect()))

    def keyPressEvent(self, event: QKeyEvent | None) -> None:
        if event and event.key() == Qt.Key.Key_Escape:
            self.close()

    def mouseDoubleClickEvent(self, event: object) -> None:
        self.close()

    def closeEvent(self, event: QCloseEvent | None) -> None:
        self._timer.stop()
        self._player.stop(timeout_s=1.0)
        self._script = iter(())
        if recorder := self._recorder:
            self._recorder = None
            write_error = recorder.close(self._target_log.get_current_time_s())
            self.error_message = write_error or self.calibration_error or self.error_message
        super().closeEvent(event)


def _paint_step(
    step: routine.RoutineStep,
    step_progress: float,
    total_progress: float,
    painter: QPainter,
    window_rect: QRectF,
) -> None:
    calibration_painting.paint_routine_step(
        painter, window_rect, step, step_progress, total_progress
    )


def _paint_image(
    image_bgra: Image, target_rect: QRectF, painter: QPainter, _window_rect: QRectF
) -> None:
    painter.drawImage(target_rect, bgra_to_qimage(image_bgra))
