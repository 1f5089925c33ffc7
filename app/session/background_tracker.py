"""Tracks on a background thread, for a program that has its own event loop."""

import atexit
import threading
from collections.abc import Generator
from contextlib import closing
from typing import Self

from gazecaps.app.calibration.fitting import validate_profile
from gazecaps.app.calibration.options import DEFAULT_PROFILE
from gazecaps.app.calibration.profile import CalibrationQuality, Display
from gazecaps.app.calibration.store import ProfileStore
from gazecaps.app.calibration.target_log import TargetLog
from gazecaps.app.errors import ProfileError
from gazecaps.app.results import Result
from gazecaps.app.session.session import Session


class BackgroundTracker:
    """A running tracker, created by `GazeTracker.start`.

    If the source or an output fails, `latest` and `stop` raise the error. A tracker that is still
    running when the interpreter exits is stopped first.
    """

    def __init__(self, session: Session, results: Generator[Result, None, None]) -> None:
        self._session = session
        self._latest_result = next(results)
        self._is_stop_requested = False
        self._error: Exception | None = None
        self._target_log: TargetLog | None = None
        self._thread = threading.Thread(target=self._consume_results, args=(results,), daemon=True)
        self._thread.start()
        atexit.register(self.stop)

    @property
    def latest(self) -> Result:
        """The most recent result. Reading it never blocks."""
        if self._error:
            raise self._error
        return self._latest_result

    def mark(self, text: str) -> None:
        """Add a marker with `text` and the current time to the next frame."""
        self._session.add_marker(str(text))

    def show_target(self, x_px: float, y_px: float) -> None:
        """Log a calibration target drawn at (`x_px`, `y_px`), from the screen's top left.

        For a moving target, call this each time it is redrawn.
        """
        if self._target_log is None:
            self._target_log = TargetLog()
            self._target_log.write(self.latest)
            self._session.attach_writer(self._target_log)
        self._target_log.show_target(x_px, y_px)

    def hide_target(self) -> None:
        """Log that no target is drawn."""
        if self._target_log:
            self._target_log.hide_target()

    def calibrate(
        self,
        screen_px: tuple[int, int],
        screen_mm: tuple[float, float] | None = None,
        *,
        profile: str = DEFAULT_PROFILE,
        camera_at: str | None = None,
        add: bool = False,
        overwrite: bool = False,
    ) -> CalibrationQuality:
        """Fit a profile to the targets shown since the last call, then save and apply it.

        Args:
            screen_px: Width and height of the screen, in pixels.
            screen_mm: Width and height of the screen in millimetres, if they are known.
            profile: The name to save the profile under.
            camera_at: The screen edge that has the camera. By default it is estimated.
            add: Whether to extend the stored profile with these targets.
            overwrite: Whether to replace a stored profile.

        Returns:
            The quality of the fit, with `accuracy_deg` and `precision_deg`.

        Raises:
            GazeCapsError: If the gaze did not follow the targets, or if the profile exists and
                neither `add` nor `overwrite` is true. Nothing is saved.
        """
        store = ProfileStore()
        if store.has_profile(profile) and not (add or overwrite):
            raise ProfileError(
                f"Profile {profile!r} already exists. Pass add=True or overwrite=True."
            )
        target_log = self._pop_target_log()
        session = self._session
        active_profile = session.options.profile
        if active_profile and not active_profile.has_samples:
            raise ProfileError(
                f"The active profile {active_profile.name!r} has format 1, which stores no "
                "samples. Calibrate with a GazeTracker that has no profile."
            )
        display = Display("", (int(screen_px[0]), int(screen_px[1])), screen_mm)
        samples, _ = target_log.collect_samples(display.size_px[0])
        context = target_log.build_context(profile, display, camera_at, session.capture_settings)
        calibration = store.fit_calibration(samples, context, session.estimator, add)
        saved_profile = store.save_calibration(calibration, session.estimator, overwrite)
        session.replace_profile(active_profile, saved_profile)
        return saved_profile.quality

    def validate(self) -> CalibrationQuality:
        """Measure the active profile on the targets shown since the last call.

        Returns:
            The measured quality, with `accuracy_deg` and `precision_deg`.

        Raises:
            GazeCapsError: If there is no profile, or no face was detected at the targets.
        """
        profile = self._session.options.profile
        if profile is None:
            raise ProfileError("validate() requires an active profile. Call calibrate() first.")
        samples, faces = self._pop_target_log().collect_samples(profile.screen.size_px[0])
        return validate_profile(profile, samples, faces).quality

    def stop(self) -> None:
        """Process one more frame, which receives any pending markers, and close all files."""
        atexit.unregister(self.stop)
        self._is_stop_requested = True
        self._thread.join()
        if self._error:
            raise self._error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _pop_target_log(self) -> TargetLog:
        """Stop logging targets, and return the log, which is empty if no target was shown."""
        target_log = self._target_log
        self._target_log = None
        if target_log is None:
            return TargetLog()
        self._session.detach_writer(target_log)
        return target_log

    def _consume_results(self, results: Generator[Result, None, None]) -> None:
        try:
            with closing(results):
                is_last_frame = False
                for result in results:
                    self._latest_result = result
                    if is_last_frame:
                        break
                    is_last_frame = self._is_stop_requested
        except Exception as error:  # Raised again on the caller's thread.
            self._error = error
