"""The single owner of the application's state."""

import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import date
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from gazecaps.app.calibration.options import CalibrationOptions
from gazecaps.app.calibration.profile import Profile
from gazecaps.app.calibration.store import ProfileStore
from gazecaps.app.controller.captures import ActiveRecording, write_snapshot
from gazecaps.app.controller.desktop import Desktop, StopFunction
from gazecaps.app.controller.pointer import GazePointer, PointerCommand
from gazecaps.app.controller.preferences import (
    TRACKING_PREFERENCES,
    Configuration,
    Preferences,
    PreferenceStore,
)
from gazecaps.app.controller.signals import Signal
from gazecaps.app.errors import GazeCapsError
from gazecaps.app.outputs.overlay import OverlayLayer, annotate_frame
from gazecaps.app.outputs.recording import OutputOptions, Recording
from gazecaps.app.pointer.control import PointerMode, PointerOptions
from gazecaps.app.recognition import enrolment
from gazecaps.app.recognition.enrolled_users import load_enrolled_users
from gazecaps.app.recognition.people import delete_person, enrol_person
from gazecaps.app.results import Result
from gazecaps.app.session.player import PlaybackState, Player
from gazecaps.app.session.session import Session
from gazecaps.app.sources.names import (
    DEMO_CLIP_PATH,
    expand_source_names,
    format_camera_name,
    is_file_name,
)
from gazecaps.app.sources.webcam import list_cameras
from gazecaps.app.storage.name_normalisation import normalise_name

# These two modules import scipy, which is slow, so they are imported on first use.
if TYPE_CHECKING:
    from gazecaps.app.controller.click_learning import ClickLearner
    from gazecaps.app.controller.live_calibration import CalibrationPurpose, LiveCalibration

_TIMEOUT_CHECK_INTERVAL_S = 0.25
_PLAYER_STOP_TIMEOUT_S = 2.0


class ApplicationController:
    """Owns the source, the profile, click learning, calibration, recording and the pointer.

    Views read its attributes, listen to its signals and call its methods, all on the main thread.
    A command that cannot be executed emits `message_posted` and changes nothing.

    Attributes:
        player: Plays the current source. Views use it directly to pause, seek and step.
        profile: The primary user's profile, or None if no profile matches the source.
        recording: The recording in progress, or None.
        calibration: The calibration in progress, or None. Playback is stopped meanwhile.
        pointer: The running pointer. It is None, even if `pointer_enabled`, without a `profile`.
        click_learner: The running learner. It is None, even if `click_learning_enabled`,
            without a `profile` or a live source.
        message_posted: Emitted with a notice or error for the user.
        source_started: Emitted when `player` has been replaced.
        playback_updated: Emitted when the player's status may have changed.
        result_received: Emitted with each new result. Results are skipped if a view is slow.
        profile_changed: Emitted when `profile` has been replaced, except by click learning.
        preferences_changed: Emitted when `preferences` has changed.
        state_changed: Emitted when a feature has been turned on or off.
        capture_saved: Emitted with the path of a new snapshot or recorded video.
    """

    def __init__(
        self,
        session: Session,
        desktop: Desktop,
        preference_store: PreferenceStore,
        outputs: OutputOptions | None = None,
        pointer_options: PointerOptions | None = None,
    ) -> None:
        """Create the controller. No source plays until `start_playback` is called.

        The options of `session`, and `pointer_options`, override the stored preferences.
        `outputs` gives the streams, and the format of recordings; it must contain no paths.
        """
        self.message_posted = Signal[str]()
        self.source_started = Signal[()]()
        self.playback_updated = Signal[()]()
        self.result_received = Signal[Result]()
        self.profile_changed = Signal[()]()
        self.preferences_changed = Signal[()]()
        self.state_changed = Signal[()]()
        self.capture_saved = Signal[Path]()

        self.profile: Profile | None = None
        self.recording: ActiveRecording | None = None
        self.calibration: LiveCalibration | None = None
        self.pointer: GazePointer | None = None
        self.click_learner: ClickLearner | None = None
        self.pointer_enabled = False
        self.recognition_enabled = session.options.enrolled_users is not None

        self._session = session
        self._desktop = desktop
        self._preference_store = preference_store
        self._profile_store = ProfileStore()
        self._configuration = Configuration(preference_store.load_preferences(), session.options)
        self.click_learning_enabled = self._configuration.stored.learn_from_clicks
        self._outputs = outputs or OutputOptions()
        self._pointer_options = pointer_options
        self._player: Player | None = None
        self._last_result: Result | None = None
        self._primary_person: str | None = None
        self._pointer_paused = False
        self._stop_click_listener: StopFunction | None = None
        self._stop_enrolment_timer: StopFunction | None = None
        self._update_pending = threading.Event()
        self._closed = False

        self._streams = Recording(self._outputs, {})
        session.attach_writer(self._streams)
        session.on_warning = self._post_message_from_any_thread
        self._stop_timeout_timer = desktop.start_timer(
            _TIMEOUT_CHECK_INTERVAL_S, self._check_timeouts
        )

    @property
    def player(self) -> Player:
        assert self._player, "No source has been opened."
        return self._player

    @property
    def is_live(self) -> bool:
        """True if the source is a camera or a stream."""
        return not is_file_name(self.player.source_names[0])

    @property
    def current_result(self) -> Result | None:
        """The result to display. It is None while a live source is disconnected."""
        status = self.player.status
        if status.live and status.state is not PlaybackState.PLAYING:
            return None
        return status.result

    @property
    def preferences(self) -> Preferences:
        """The preferences in effect, including the command line's overrides."""
        return self._configuration.build_effective_preferences()

    @property
    def is_top_up_due(self) -> bool:
        """True if `profile` is used live without samples from today, and offers are enabled."""
        profile = self.profile
        if profile is None or not self._configuration.stored.offer_top_up:
            return False
        return self.is_live and profile.has_samples and profile.latest_day != date.today()

    @property
    def device_name(self) -> str:
        return self._session.estimator.model.device_name

    def close(self) -> None:
        """Stop playback and all features, and close the recording and streams. Idempotent."""
        if self._closed:
            return
        self._closed = True
        self._stop_timeout_timer()
        if self.calibration:
            self.calibration.close()
        self._stop_playback(_PLAYER_STOP_TIMEOUT_S)
        self._set_profile(None)
        self._session.detach_writer(self._streams)
        self._streams.close()

    # Sources

    def start_playback(self, source_names: list[str] | None = None) -> None:
        """Replace the source with `source_names`, or with the preferred camera if None.

        The names are cameras, streams or files; `open_sources` also accepts directories.
        """
        self._stop_playback()
        source_names = source_names or [self._configuration.stored.find_camera()]
        loop = source_names == [str(DEMO_CLIP_PATH)]
        self._player = Player(self._session, source_names, self._request_update, loop)
        self._player.smoothing_strength = self._configuration.stored.smoothing
        self.source_started.emit()
        try:
            self._configure_session(self._configuration)
        except GazeCapsError as error:
            self.message_posted.emit(f"{error} Choose another in the settings.")
        self._load_profiles()
        self._player.start()

    def open_sources(self, source_names: list[str]) -> None:
        """Play a camera, a stream, or a list of files and directories."""
        with self._report_errors():
            self.start_playback(expand_source_names(source_names, self.message_posted.emit))

    def select_camera(self, index: int) -> None:
        """Play camera `index`, and store its name as the preferred camera."""
        self._store_preferences({"camera": list_cameras().get(index, "")})
        self.start_playback([format_camera_name(index)])

    def toggle_pause(self) -> None:
        """Pause or resume. A source that has ended or failed is opened again."""
        if self.player.status.state in (PlaybackState.ENDED, PlaybackState.FAILED):
            self._restart_playback()
        else:
            self.player.set_paused(not self.player.paused)
            self.state_changed.emit()

    def _restart_playback(self) -> None:
        self.start_playback(list(self.player.source_names))

    def _stop_playback(self, timeout_s: float = 0.0) -> None:
        if self._player:
            self._player.stop(timeout_s)
        self._cancel_enrolment()
        self.stop_recording()

    def _request_update(self) -> None:
        """Schedule `_process_status`. Requests merge, so a busy view skips to the newest frame."""
        if not self._update_pending.is_set():
            self._update_pending.set()
            self._desktop.run_on_main_thread(self._process_status)

    def _process_status(self) -> None:
        self._update_pending.clear()
        if self._closed or self.calibration:
            return
        status = self.player.status
        result = status.result
        if result and result is not self._last_result:
            self._last_result = result
            self._select_primary_profile(result)
            if self.pointer and result.frame.live:
                self.pointer.process_result(result)
            self.result_received.emit(result)

        stopped = status.state in (PlaybackState.ENDED, PlaybackState.FAILED)
        if self.recording and (self.recording.has_failed or (stopped and not status.live)):
            self.stop_recording()
        self.playback_updated.emit()

    def _check_timeouts(self) -> None:
        """Handle a stalled source, which sends no status updates."""
        if self.pointer:
            self.pointer.check_frame_timeout()
        if self._player and self._player.is_stalled:
            self._process_status()

    # Preferences

    def apply_preferences(self, edited: Preferences) -> None:
        """Store and apply the fields of `edited` that differ from `preferences`.

        The source restarts if a tracking preference has changed.

        Raises:
            GazeCapsError: If the preferences cannot be applied. Nothing is changed then.
        """
        changes = self.preferences.find_changes(edited)
        needs_restart = not TRACKING_PREFERENCES.isdisjoint(changes)
        if needs_restart:
            if self.recording:
                raise GazeCapsError("Stop the recording before you change the tracking settings.")
            self._configure_session(self._configuration.apply_changes(changes))
        self._store_preferences(changes)
        if "learn_from_clicks" in changes:
            self.click_learning_enabled = edited.learn_from_clicks
            self._restart_click_learner()
        self.preferences_changed.emit()

        if not needs_restart:
            self.player.smoothing_strength = edited.smoothing
            self._restart_pointer()
        elif "camera" in changes:
            self.start_playback()
        else:
            self._restart_playback()

    def _store_preferences(self, changes: dict[str, object]) -> None:
        # Another window may have stored other preferences since they were loaded.
        latest = replace(self._configuration, stored=self._preference_store.load_preferences())
        self._preference_store.save_preferences(latest.apply_changes(changes).stored)
        self._configuration = self._configuration.apply_changes(changes)

    def _configure_session(self, configuration: Configuration) -> None:
        """Raise `GazeCapsError`, with the session unchanged, if `configuration` is invalid."""
        self._profile_store.get_path(configuration.profile_name)  # Validates the name.
        self._session.apply_options(configuration.build_session_options(self.is_live))

    # Profiles and people

    def set_recognition_enabled(self, enabled: bool) -> None:
        """Turn face recognition on or off. This restarts tracking, so face ids change."""
        if self.recording:
            self.message_posted.emit("Stop the recording before you change face recognition.")
            return
        previous_resolution_wh = self._session.options.requested_resolution_wh
        self.recognition_enabled = enabled
        self._load_profiles()
        # An enrolled person's profile may have been calibrated at another resolution.
        resolution_wh = self._session.options.requested_resolution_wh
        if self.is_live and resolution_wh != previous_resolution_wh:
            self._restart_playback()

    def start_enrolment(self, name: str) -> None:
        """Collect face images from the source for a few seconds, then enrol them as `name`."""
        if self.player.status.state is not PlaybackState.PLAYING or self.recording:
            self.message_posted.emit("Enrolment needs a playing camera or video, and no recording.")
            return
        self._cancel_enrolment()
        end_time_s = time.perf_counter() + enrolment.LIVE_DURATION_S
        update = partial(self._update_enrolment, name, enrolment.EnrolmentCollector(), end_time_s)
        self._stop_enrolment_timer = self._desktop.start_timer(enrolment.SAMPLE_INTERVAL_S, update)

    def forget_person(self, name: str) -> None:
        """Delete the face images and profile of `name`, and discard their unsaved clicks.

        Raises:
            GazeCapsError, OSError: If the person cannot be deleted.
        """
        is_learning_from_person = self.click_learner is not None and (
            normalise_name(self.click_learner.profile.name) == normalise_name(name)
        )
        self._stop_click_learner(discard=is_learning_from_person)
        try:
            delete_person(name)
        finally:
            self._load_profiles()

    def _update_enrolment(
        self, name: str, collector: enrolment.EnrolmentCollector, end_time_s: float
    ) -> None:
        if result := self.current_result:
            collector.add_frame(result.frame)
        remaining_s = end_time_s - time.perf_counter()
        if remaining_s > 0:
            instruction = "Look at the screen, and slowly turn your head"
            self.message_posted.emit(f"{instruction}: {remaining_s:.0f} s")
            return
        self._cancel_enrolment()
        with self._report_errors():
            person = enrol_person(name, collector.get_images())
            self.message_posted.emit(f"Enrolled {person.name}.")
            self.set_recognition_enabled(True)

    def _cancel_enrolment(self) -> None:
        if self._stop_enrolment_timer:
            self._stop_enrolment_timer()
            self._stop_enrolment_timer = None

    def _load_profiles(self) -> None:
        """Load the default profile and the enrolled people into the session."""
        self._stop_click_learner()  # Saves its pending clicks before the profile is read.
        profile = self._load_default_profile()
        # The screen of a profile need not be connected to replay a file.
        validate = self._desktop.require_screen if self.is_live else lambda _: None
        try:
            enrolled_users = load_enrolled_users() if self.recognition_enabled else None
            self._session.set_profiles(profile, enrolled_users, validate)
        except GazeCapsError as error:  # A person's file is corrupt.
            self._session.set_profiles(profile, None, validate)
            self.recognition_enabled = False
            self.message_posted.emit(str(error))
        self._set_profile(self._session.profiles.usable_profiles.get(None))

    def _load_default_profile(self) -> Profile | None:
        """Load the default profile. Unless set by --profile, it applies only to live sources."""
        name = self._configuration.profile_name
        is_required = self._configuration.command_line.profile is not None
        try:
            if is_required or (self.is_live and self._profile_store.has_profile(name)):
                return self._profile_store.load_profile(name)
        except GazeCapsError as error:
            self.message_posted.emit(f"{error} Continuing without it.")
        return None

    def _select_primary_profile(self, result: Result) -> None:
        """Switch `profile` when another person becomes the primary user."""
        self._primary_person = result.primary.person if result.primary else None
        if not self._session.profiles.has_selected_camera:
            return  # The result predates the reload of the profiles.
        profile = self._session.profiles.get_primary_profile(result)
        if profile and self.profile and profile.screen is self.profile.screen:
            self.profile = profile  # The same profile, possibly updated by click learning.
        elif profile is not self.profile and (result.primary or self.profile is None):
            self._set_profile(profile)

    def _set_profile(self, profile: Profile | None) -> None:
        self._stop_click_learner()
        self.profile = profile
        self._restart_pointer()
        self._restart_click_learner()
        self.profile_changed.emit()
        self.state_changed.emit()

    # Calibration

    def start_calibration(self, hands_free: bool = False) -> None:
        """Calibrate a new profile for the primary user.

        If `hands_free`, the calibration uses the current profile's screen, and closes by itself
        when it gets no input.
        """
        with self._report_errors():
            self._require_live_source("Calibration")
            name = self._primary_person or self._configuration.profile_name
            options = CalibrationOptions(name, hands_free=hands_free)
            screen_profile = self.profile if hands_free else None
            self._run_calibration(self._fork_uncalibrated_session(), options, screen_profile)

    def improve_calibration(self, top_up: bool = False) -> None:
        """Add a round of samples to the current profile. If `top_up`, the round takes 10 s."""
        with self._report_errors():
            profile = self._require_live_profile("Improving the calibration")
            if not profile.has_samples:
                raise GazeCapsError(
                    f"The profile {profile.name!r} has no samples to extend. Calibrate again (C)."
                )
            options = CalibrationOptions(profile.name, add=True, top_up=top_up)
            self._run_calibration(self._fork_session(profile), options, profile)

    def start_drift_correction(self) -> None:
        """Show a few targets, and shift the profile by the gaze's offset if it followed them."""
        with self._report_errors():
            profile = self._require_live_profile("Drift correction")
            options = CalibrationOptions(profile.name)
            self._run_calibration(self._fork_session(profile), options, profile, "drift")

    def undo_drift_correction(self) -> None:
        """Remove the drift correction from the current profile."""
        with self._report_errors():
            profile = self._require_live_profile("Undoing a drift correction")
            if self.recording:
                raise GazeCapsError("Stop the recording before you undo the drift correction.")
            self._stop_click_learner()
            try:
                self._profile_store.undo_drift(profile, self._session.estimator)
            finally:
                self._load_profiles()
            self.message_posted.emit("Drift correction undone.")

    def _fork_session(self, profile: Profile) -> Session:
        return self._session.fork_session(profile=profile, enrolled_users=None)

    def _fork_uncalibrated_session(self) -> Session:
        """Return a session with no profile that keeps the current one's framing and eye."""
        session = self._session
        if self.profile is None:
            return session.fork_session(profile=None, enrolled_users=None)
        options = session.options
        # A crop is in pixels, so it is valid at only one resolution.
        is_cropped = session.framing.crop is not None
        return session.fork_session(
            profile=None,
            enrolled_users=None,
            framing=session.framing,
            eye=options.eye or self.profile.eye,
            resolution_wh=options.requested_resolution_wh if is_cropped else options.resolution_wh,
        )

    def _run_calibration(
        self,
        session: Session,
        options: CalibrationOptions,
        screen_profile: Profile | None,
        purpose: "CalibrationPurpose" = "calibration",
    ) -> None:
        from gazecaps.app.controller.live_calibration import LiveCalibration

        if self.calibration:
            return
        if screen_profile:
            self._desktop.require_screen(screen_profile)
        self._set_profile(None)
        self._stop_playback(_PLAYER_STOP_TIMEOUT_S)
        self.calibration = LiveCalibration(session, self.player.source_names[0], options, purpose)
        self.calibration.closed.connect(self._on_calibration_closed)
        self._desktop.show_calibration(self.calibration, screen_profile)
        self.state_changed.emit()

    def _on_calibration_closed(self) -> None:
        assert self.calibration
        summary = self.calibration.summary
        self.calibration = None
        if not self._closed:
            self._restart_playback()
            self.message_posted.emit(summary)

    # Click learning

    def set_click_learning_enabled(self, enabled: bool) -> None:
        """Turn learning from mouse clicks on or off. Turning it off saves the pending clicks."""
        self._stop_click_learner()
        self.click_learning_enabled = False
        if enabled:
            with self._report_errors():
                self._start_click_learner(self._require_live_profile("Learning from clicks"))
        self.state_changed.emit()

    def _restart_click_learner(self) -> None:
        self._stop_click_learner()
        if self.click_learning_enabled and self.profile and self.is_live:
            self._start_click_learner(self.profile)

    def _start_click_learner(self, profile: Profile) -> None:
        """Start learning and set `click_learning_enabled`, or report why that is impossible."""
        from gazecaps.app.controller.click_learning import ClickLearner

        self.click_learning_enabled = False
        with self._report_errors():
            learner = ClickLearner(self._session, profile)
            self._stop_click_listener = self._desktop.start_click_listener(
                profile, self._on_mouse_pressed
            )
            self._session.attach_writer(learner)
            self.click_learner = learner
            self.click_learning_enabled = True
            self.message_posted.emit(
                "Each click that you look at now adds a small image of your eyes to the profile."
            )

    def _stop_click_learner(self, discard: bool = False) -> None:
        if self._stop_click_listener:
            self._stop_click_listener()
            self._stop_click_listener = None
        if self.click_learner:
            self.click_learner.close(discard=discard)
            self.click_learner = None

    def _on_mouse_pressed(self, x_px: float, y_px: float) -> None:
        # The pointer clicks at the estimated gaze, which says nothing about the estimate's error.
        if not (self.pointer and self.pointer.device.has_just_clicked):
            self._learn_from_click(x_px, y_px)

    def _learn_from_click(self, x_px: float, y_px: float) -> None:
        if self.click_learner and self.click_learner.click(x_px, y_px):
            self.message_posted.emit(self.click_learner.summary)

    # Pointer

    def set_pointer_enabled(self, enabled: bool) -> None:
        """Turn the gaze pointer on or off. While on, it restarts after each change of profile."""
        self._stop_pointer()
        self._pointer_paused = False
        self.pointer_enabled = False
        if enabled:
            with self._report_errors():
                self._start_pointer(self._require_live_profile("The gaze pointer"))
        self.state_changed.emit()

    def _restart_pointer(self) -> None:
        self._stop_pointer()
        if self.pointer_enabled and not self.is_live:
            self.pointer_enabled = False
        if self.pointer_enabled and self.profile:
            self._start_pointer(self.profile)

    def _start_pointer(self, profile: Profile) -> None:
        """Start the pointer and set `pointer_enabled`, or report why that is impossible."""
        self.pointer_enabled = False
        with self._report_errors():
            device = self._desktop.open_pointer_device(profile)
            options = self._pointer_options or self._configuration.stored.pointer_options
            self.pointer = GazePointer(device, options)
            self.pointer.set_paused(self._pointer_paused)
            self.pointer_enabled = True
            device.lens_clicked.connect(self._learn_from_click)
            device.button_pressed.connect(self._on_pointer_button_pressed)

    def _stop_pointer(self) -> None:
        if self.pointer:
            self._pointer_paused = self.pointer.control.paused
            self.pointer.close()
            self.pointer = None

    def _on_pointer_button_pressed(self, button: PointerMode | PointerCommand) -> None:
        if button is PointerCommand.STOP:
            self.set_pointer_enabled(False)
        elif button is PointerCommand.CALIBRATE:
            self.start_calibration(hands_free=True)

    # Snapshots, recordings and markers

    def save_snapshot(self, layers: Collection[OverlayLayer]) -> None:
        """Save the current frame with the overlay `layers` drawn on it."""
        if result := self.current_result:
            image = annotate_frame(result, layers, self._configuration.stored.overlay_style)
            with self._report_errors():
                self.capture_saved.emit(write_snapshot(image))

    def start_recording(self, layers: Collection[OverlayLayer]) -> None:
        """Start recording the tables, and a video with the overlay `layers` drawn on it."""
        if self.recording is None:
            style = self._configuration.stored.overlay_style
            options = replace(self._outputs, layers=tuple(layers), style=style)
            self.recording = ActiveRecording(self._session, options)
            self.state_changed.emit()

    def stop_recording(self) -> None:
        """Finish the recording, if one is in progress."""
        recording = self.recording
        if recording is None:
            return
        self.recording = None
        with self._report_errors():
            self.capture_saved.emit(recording.stop())
        self.state_changed.emit()

    def add_marker(self, text: str) -> None:
        """Add a marker to the recording and to the streams that carry markers."""
        outputs = self._outputs
        if self.recording or outputs.jsonl or outputs.lsl or outputs.osc:
            self._session.add_marker(text)
            self.message_posted.emit(f"Marker {text}")
        else:
            self.message_posted.emit(f"Marker {text} was not stored. Start a recording (R) first.")

    # Preconditions and errors

    def _require_live_source(self, feature: str) -> None:
        if not self.is_live:
            raise GazeCapsError(f"{feature} requires a camera or a stream, not a file.")

    def _require_live_profile(self, feature: str) -> Profile:
        self._require_live_source(feature)
        if self.profile is None:
            raise GazeCapsError(f"{feature} needs a calibration profile. Calibrate (C) first.")
        return self.profile

    @contextmanager
    def _report_errors(self) -> Iterator[None]:
        """Convert an expected error in the block to a message for the user."""
        try:
            yield
        except (GazeCapsError, OSError) as error:
            self.message_posted.emit(str(error))

    def _post_message_from_any_thread(self, message: str) -> None:
        self._desktop.run_on_main_thread(partial(self.message_posted.emit, message))
