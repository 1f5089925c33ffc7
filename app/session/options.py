"""The options of a session. They are picklable, so that a worker process can receive them."""

from dataclasses import dataclass, field
from pathlib import Path

from gazecaps.app.calibration.profile import Profile
from gazecaps.app.geometry.camera import Lens
from gazecaps.app.inference.devices import Device
from gazecaps.app.recognition.enrolled_users import EnrolledUsers
from gazecaps.app.results import EyeChoice
from gazecaps.app.sources.framing import Framing


@dataclass(frozen=True, slots=True)
class SessionOptions:
    """The user-specified options. `Session` reads unset values from `profile`."""

    model: Path | None = None
    """An ONNX file, or None for the default model."""
    device: Device = "auto"
    lens: Lens | None = None
    exact: bool = False
    """Whether every network runs on every frame."""
    thread_count: int | None = None
    """By default the core count, up to four."""
    framing: Framing = field(default_factory=Framing)
    profile: Profile | None = None
    """The primary user's calibration."""
    enrolled_users: EnrolledUsers | None = None
    """The people to recognise, or None to disable recognition."""
    save_refitted_profiles: bool = True
    """Whether a profile that had to be refitted for the model replaces the stored one."""
    resolution_wh: tuple[int, int] | None = None
    """The resolution to request from a camera. It overrides the profile's."""
    batch_size: int = 1
    """The number of frames of a file that a whole-face model receives per call."""
    eye: EyeChoice | None = None
    """None selects the profile's eye, or both without a profile."""
    default_resolution_wh: tuple[int, int] | None = None
    """The resolution to request if neither `resolution_wh` nor the profile gives one."""

    @property
    def requested_resolution_wh(self) -> tuple[int, int] | None:
        """The resolution to request from a camera, or None for the source's default."""
        return self.resolution_wh or self._find_calibrated_size_wh() or self.default_resolution_wh

    def _find_calibrated_size_wh(self) -> tuple[int, int] | None:
        """Return the camera size from `profile`, else from the first enrolled person's profile."""
        user_profiles = self.enrolled_users.profiles.values() if self.enrolled_users else ()
        for profile in (self.profile, *user_profiles):
            if not isinstance(profile, Profile) or profile.camera_size_wh is None:
                continue
            # Without capture settings, a profile knows only the size after cropping and rotation.
            if profile.capture or self.framing == Framing():
                return profile.camera_size_wh
        return None
