"""Improves a profile from mouse clicks, on the assumption that people look where they click."""

import math
import threading
import time
from collections import deque
from collections.abc import Sequence
from datetime import date

import numpy as np

from gazecaps.app.calibration.profile import Profile
from gazecaps.app.calibration.samples import CalibrationSamples, concatenate_samples
from gazecaps.app.calibration.store import ProfileRemovedError, ProfileStore
from gazecaps.app.errors import GazeCapsError
from gazecaps.app.geometry import Floats, compute_angle_between_deg
from gazecaps.app.geometry.screen import Screen
from gazecaps.app.results import Face, Result
from gazecaps.app.session.session import Session

_RESULT_BUFFER_SIZE = 8
_FIXATION_WINDOW_S = 0.25
"""The gaze must be stable for this long before a click."""
_MAX_FRAME_AGE_S = 0.5
_MAX_DISPERSION_DEG = 4.0
# A click is rejected if the gaze error exceeds both of these limits.
_MAX_ERROR_DEG = 8.0
_MAX_ERROR_TO_ACCURACY_RATIO = 3.0

_FRAMES_PER_CLICK = 2
_CLICKS_PER_REFIT = 12
_ACCURACY_CLICK_COUNT = 30


class ClickLearner:
    """A result writer that converts clicks to samples, and adds them to the stored profile.

    It receives only the position of each click. It stops if the profile is erased or replaced.
    """

    def __init__(self, session: Session, profile: Profile) -> None:
        """Raise `ProfileError` if `profile` has no stored samples to extend."""
        self._store = ProfileStore()
        self._store.load_samples(profile)
        self._session = session
        self._estimator = session.estimator
        self.profile = profile
        self.click_count = 0
        """The number of accepted clicks."""
        self._results = deque[Result](maxlen=_RESULT_BUFFER_SIZE)
        self._errors_deg = deque[float](maxlen=_ACCURACY_CLICK_COUNT)
        self._pending_samples: list[CalibrationSamples] = []
        self._refit_thread: threading.Thread | None = None
        self._is_profile_removed = False

    @property
    def accuracy_deg(self) -> float:
        """The mean error at the latest clicks, each measured before it was learnt."""
        return float(np.mean(self._errors_deg or [self.profile.quality.same_day_accuracy_deg]))

    @property
    def summary(self) -> str:
        accuracy = self.profile.quality.format_angle(self.accuracy_deg)
        return f"Accuracy {accuracy} at recent clicks. Learnt from {self.click_count}."

    def write(self, result: Result) -> None:
        if not result.frame.repeated:
            self._results.append(result)

    def click(self, x_px: float, y_px: float) -> bool:
        """Learn from a click, if the person was looking at it.

        Args:
            x_px: The distance from the screen's left edge, in pixels.
            y_px: The distance from the screen's top edge, in pixels.

        Returns:
            Whether the click was accepted as a sample.
        """
        screen = self.profile.screen  # Read once, because the refit thread replaces the profile.
        faces = self._get_recent_faces(screen)
        if self._is_profile_removed or not faces:
            return False
        target_px = np.array([x_px, y_px], float)
        error_deg = _measure_fixation_error_deg(faces, screen.pixels_to_cam_mm(target_px))
        max_error_deg = max(_MAX_ERROR_DEG, _MAX_ERROR_TO_ACCURACY_RATIO * self.accuracy_deg)
        if math.isnan(error_deg) or error_deg > max_error_deg:
            return False

        self._pending_samples.append(_build_click_samples(faces[-_FRAMES_PER_CLICK:], target_px))
        self._errors_deg.append(error_deg)
        self.click_count += 1
        is_refitting = self._refit_thread and self._refit_thread.is_alive()
        if len(self._pending_samples) >= _CLICKS_PER_REFIT and not is_refitting:
            self._refit_thread = threading.Thread(
                target=self._refit_profile, args=(self._pop_pending_samples(),), name="learning"
            )
            self._refit_thread.start()
        return True

    def close(self, discard: bool = False) -> None:
        """Detach from the session. Learn from the pending clicks, unless `discard` is true."""
        self._session.detach_writer(self)
        if self._refit_thread:
            self._refit_thread.join()
        pending_samples = self._pop_pending_samples()
        if pending_samples and not (discard or self._is_profile_removed):
            self._refit_profile(pending_samples)

    def _get_recent_faces(self, screen: Screen) -> list[Face]:
        """Return the primary face of each frame in the fixation window, oldest first.

        The list is empty if the latest frame is stale, or if any frame lacks a calibrated gaze.
        """
        results = list(self._results)
        if not results:
            return []
        latest = results[-1].frame
        if latest.captured_unix_s and time.time() - latest.captured_unix_s > _MAX_FRAME_AGE_S:
            return []
        faces = []
        for result in results:
            is_in_window = result.frame is latest or (
                latest.is_successor_of(result.frame)
                and latest.time_s - result.frame.time_s <= _FIXATION_WINDOW_S
            )
            if not is_in_window:
                continue
            face = result.primary
            if not (face and face.gaze and face.screen is screen):
                return []
            faces.append(face)
        return faces

    def _pop_pending_samples(self) -> list[CalibrationSamples]:
        pending_samples = self._pending_samples
        self._pending_samples = []
        return pending_samples

    def _refit_profile(self, click_samples: list[CalibrationSamples]) -> None:
        """Add `click_samples` to the stored profile, and apply the result to the session."""
        old_profile = self.profile
        try:
            self.profile = self._store.add_click_samples(
                old_profile, concatenate_samples(click_samples), self._estimator
            )
        except ProfileRemovedError as error:
            self._is_profile_removed = True
            self._session.on_warning(f"{error} Learning from clicks has stopped.")
        except (GazeCapsError, OSError) as error:
            self._session.on_warning(f"The clicks could not be learnt: {error}")
        else:
            self._session.replace_profile(old_profile, self.profile)


def _build_click_samples(faces: Sequence[Face], target_px: Floats) -> CalibrationSamples:
    """Return one segment in which all `faces` look at `target_px`."""
    targets_px = np.tile(target_px, (len(faces), 1))
    segment_ids = np.zeros(len(faces), int)
    return CalibrationSamples.from_faces(
        faces, targets_px, segment_ids, is_click=True, day=date.today()
    )


def _measure_fixation_error_deg(faces: Sequence[Face], target_cam_mm: Floats) -> float:
    """Return the angle from the median gaze to the target, or NaN if the gaze was moving."""
    directions_cam = np.array([face.gaze.direction_cam for face in faces if face.gaze])
    median_cam = np.median(directions_cam, axis=0)
    if compute_angle_between_deg(directions_cam, median_cam).mean() > _MAX_DISPERSION_DEG:
        return math.nan
    return float(compute_angle_between_deg(median_cam, target_cam_mm - faces[-1].origin_cam_mm))
