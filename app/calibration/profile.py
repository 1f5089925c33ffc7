"""A person's calibration, with the camera, screen and model for which it is valid."""

import math
import re
from dataclasses import dataclass, replace
from datetime import date

import numpy as np

from gazecaps.app.calibration.angle_correction import AngleCorrection
from gazecaps.app.calibration.personal_model import PersonalModel
from gazecaps.app.errors import ProfileError
from gazecaps.app.gaze.estimator import GazeEstimator
from gazecaps.app.geometry import Floats
from gazecaps.app.geometry.camera import CalibratedLens, Camera, have_same_aspect_ratio
from gazecaps.app.geometry.screen import Screen
from gazecaps.app.results import EyeChoice, Face, Gaze
from gazecaps.app.sources.framing import Framing

POOR_ACCURACY_DEG = 5.0
_SCREEN_SIZE_TOLERANCE_PX = 2
"""Fractional display scaling can round a side by this much."""
_INTRINSICS_RELATIVE_TOLERANCE = 0.005
_GENERIC_CAMERA_NAME = re.compile(r"[Cc]amera \d+")
"""The name of a camera for which the system reports none. It does not identify a device."""


@dataclass(frozen=True, slots=True)
class Display:
    """The monitor that showed the calibration targets."""

    name: str
    """Empty for a calibration from recorded frames."""
    size_px: tuple[int, int]
    size_mm: tuple[float, float] | None
    """As reported by the system or the user, which may be wrong. None if unknown."""


@dataclass(frozen=True, slots=True)
class CaptureSettings:
    """The options that determine which pixels the gaze network receives."""

    framing: Framing
    eye: EyeChoice
    source_size_wh: tuple[int, int] | None
    """The frame size before `framing` is applied."""


@dataclass(frozen=True, slots=True)
class CalibrationQuality:
    """The result of a calibration or a validation.

    Attributes:
        accuracy_deg: The mean angular error. For a calibration, the error to expect on other days.
        same_day_accuracy_deg: The error to expect on the day of the calibration. For a validation,
            it equals `accuracy_deg`.
        precision_deg: The RMS scatter at static targets, or None if there were too few frames.
        distance_mm: The mean distance from the eyes to the centre of the screen.
        target_count: The number of target segments that were used.
        outlier_count: The number of target segments that were rejected.
        camera_at: The position of the camera on the edge of the screen.
    """

    accuracy_deg: float
    same_day_accuracy_deg: float
    precision_deg: float | None
    distance_mm: float
    target_count: int
    outlier_count: int
    camera_at: str

    @property
    def is_poor(self) -> bool:
        return self.same_day_accuracy_deg > POOR_ACCURACY_DEG

    def format_angle(self, angle_deg: float) -> str:
        """Format `angle_deg` in degrees, and in centimetres on the screen."""
        length_cm = math.radians(angle_deg) * self.distance_mm / 10
        return f"{angle_deg:.1f}° ({length_cm:.1f} cm)"

    def __str__(self) -> str:
        accuracy = self.format_angle(self.accuracy_deg)
        if self.same_day_accuracy_deg != self.accuracy_deg:
            accuracy += f" on other days, {self.format_angle(self.same_day_accuracy_deg)} today"
        precision = "unmeasured"
        if self.precision_deg is not None:
            precision = self.format_angle(self.precision_deg)
        lines = [f"Accuracy {accuracy}, precision {precision}."]
        if self.outlier_count:
            total_count = self.target_count + self.outlier_count
            lines.append(f"Rejected {self.outlier_count} of {total_count} targets as outliers.")
        if self.camera_at != "top":
            lines.append(f"Camera position on the screen's edge: {self.camera_at}.")
        if self.is_poor:
            lines.append(
                f"The accuracy is poor (over {POOR_ACCURACY_DEG:.0f}°). "
                "Light your face from the front, and avoid glare on glasses."
            )
        return "\n".join(lines)


@dataclass(frozen=True, slots=True, eq=False)
class Profile:
    """Corrects one person's gaze, and maps it to screen pixels."""

    name: str
    model: str
    """The fingerprint of the gaze model."""
    device: str
    """The name of the live camera. Empty for a calibration from recorded frames."""
    lens: CalibratedLens
    display: Display
    correction: AngleCorrection | PersonalModel
    screen: Screen
    quality: CalibrationQuality
    capture: CaptureSettings | None = None
    """None if the stored profile does not record them."""
    calibration_id: str | None = None
    """Constant while the profile is extended or refitted. A new calibration has another."""
    drift_history_rad: tuple[Floats, ...] = ()
    """The pitch and yaw of each drift correction, oldest first. `correction` includes them."""
    latest_day: date | None = None
    """The local date of the newest live sample, or None if no sample has a date."""

    @property
    def has_samples(self) -> bool:
        """Whether eye images are stored with the profile, so that it can be refitted."""
        return isinstance(self.correction, PersonalModel)

    @property
    def has_drift_correction(self) -> bool:
        return bool(self.drift_history_rad)

    @property
    def eye(self) -> EyeChoice:
        return self.capture.eye if self.capture else "both"

    @property
    def camera_size_wh(self) -> tuple[int, int] | None:
        """The resolution to request from a camera. None if calibrated from recorded frames."""
        if not self.device:
            return None
        if self.capture and self.capture.source_size_wh:
            return self.capture.source_size_wh
        return self.lens.size_wh

    def correct_face(self, face: Face) -> Face:
        """Return a copy of `face` with the corrected gaze and this profile's screen."""
        gaze = face.gaze
        if gaze is None:
            return replace(face, screen=self.screen)
        direction_cam = self.correction.predict(face, gaze.direction_cam)
        return replace(
            face,
            gaze=Gaze(direction_cam, gaze.expected_error_deg),
            screen=self.screen,
            uncorrected_cam=gaze.direction_cam,
        )

    def matches_model(self, estimator: GazeEstimator) -> bool:
        """Return whether the correction was fitted to the outputs of `estimator`.

        A personal model depends on every network of the estimator. An angle correction depends
        only on the gaze network.
        """
        if self.has_samples:
            return self.model == estimator.fingerprint
        return estimator.model.info.matches_fingerprint(self.model)

    def require_screen_size(self, size_px: tuple[int, int]) -> None:
        """Raise `ProfileError` unless `size_px` is the resolution of the calibrated screen."""
        if np.abs(np.subtract(size_px, self.screen.size_px)).max() > _SCREEN_SIZE_TOLERANCE_PX:
            raise self.build_mismatch_error(
                f"a screen of {_format_size(self.screen.size_px)}, got {_format_size(size_px)}"
            )

    def require_camera(self, device: str, size_wh: tuple[int, int], camera: Camera | None) -> None:
        """Raise `ProfileError` unless the source matches the calibrated camera.

        Args:
            device: The name of the live camera, or an empty string for a file.
            size_wh: The frame size, after framing.
            camera: The intrinsics that the user specified, if any.
        """
        is_identifiable = self.device and not _GENERIC_CAMERA_NAME.fullmatch(self.device)
        if device and is_identifiable and device != self.device:
            raise self.build_mismatch_error(f"{self.device}, got {device}")
        expected_wh = self.lens.size_wh or size_wh
        if not have_same_aspect_ratio(size_wh, expected_wh):
            raise self.build_mismatch_error(
                f"images of {_format_size(expected_wh)}, got {_format_size(size_wh)}"
            )
        if camera and not _have_same_intrinsics(camera, self.lens.build_camera(*size_wh)):
            raise self.build_mismatch_error(
                "different lens intrinsics than --fov or --camera-file specifies"
            )

    def require_capture_settings(self, framing: Framing | None, eye: EyeChoice | None) -> None:
        """Raise `ProfileError` if `framing` or `eye` differs from the calibration's.

        An argument of None is not checked, nor is `Framing.grid`, which changes no pixel.
        """
        if eye and eye != self.eye:
            raise self.build_mismatch_error(f"--eye {self.eye}, got --eye {eye}")
        if framing is None or self.capture is None:
            return
        expected = self.capture.framing
        if replace(framing, grid=expected.grid) != expected:
            raise self.build_mismatch_error(
                f"{_format_framing(expected)}, got {_format_framing(framing)}"
            )

    def build_mismatch_error(self, difference: str) -> ProfileError:
        """Return an error that completes "The profile was calibrated for" with `difference`."""
        return ProfileError(
            f"The profile {self.name!r} was calibrated for {difference}. "
            "Use the calibrated configuration, or calibrate again."
        )

    def build_model_mismatch_error(self, estimator: GazeEstimator) -> ProfileError:
        """Return the error for a profile that cannot be refitted for `estimator`."""
        return self.build_mismatch_error(f"the model {self.model}, got {estimator.fingerprint}")


def _have_same_intrinsics(camera: Camera, expected: Camera) -> bool:
    return camera.fisheye == expected.fisheye and np.allclose(
        camera.matrix, expected.matrix, rtol=_INTRINSICS_RELATIVE_TOLERANCE
    )


def _format_size(size_wh: tuple[int, int]) -> str:
    return f"{size_wh[0]}x{size_wh[1]}"


def _format_framing(framing: Framing) -> str:
    """Return the command-line options that select `framing`."""
    options = []
    if framing.crop:
        options.append(f"--crop {','.join(map(str, framing.crop))}")
    if framing.rotate_deg:
        options.append(f"--rotate {framing.rotate_deg:g}")
    if framing.mirror:
        options.append("--mirror")
    return " ".join(options) or "no --crop, --rotate or --mirror"
