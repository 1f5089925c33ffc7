"""The user's stored preferences, and their combination with command-line options."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Protocol, Self, get_args

from gazecaps.app.calibration.options import DEFAULT_PROFILE
from gazecaps.app.gaze.model_lookup import MODEL_NAMES, resolve_model_path
from gazecaps.app.geometry.camera import FieldOfView, create_lens
from gazecaps.app.inference.devices import Device
from gazecaps.app.outputs.overlay import OverlayStyle
from gazecaps.app.pointer.control import PointerOptions
from gazecaps.app.results import EyeChoice
from gazecaps.app.session.options import SessionOptions
from gazecaps.app.sources.names import format_camera_name
from gazecaps.app.sources.webcam import get_default_camera_index, list_cameras

RESOLUTIONS_WH = {
    "640x360": (640, 360),
    "640x480": (640, 480),
    "1280x720": (1280, 720),
    "1920x1080": (1920, 1080),
}
PREFERENCE_RANGES = {
    "fov_deg": (5.0, 150.0),
    "smoothing": (0.0, 3.0),
    "arrow_scale": (0.5, 2.0),
    "dot_scale": (0.5, 4.0),
    "dwell_s": (0.3, 3.0),
}
TRACKING_PREFERENCES = frozenset(
    ("camera", "resolution", "fov_deg", "camera_mirrored", "eye", "model", "device", "profile")
)
"""The fields of `Preferences` whose change restarts the source."""


@dataclass(frozen=True, slots=True)
class Preferences:
    """The values of the settings dialog. An empty string or a `fov_deg` of 0 means automatic.

    The field names are the keys in window.ini, so they must not change.
    """

    camera: str = ""
    """The camera's name, which stays the same when its index changes."""
    resolution: str = "1280x720"
    fov_deg: float = 0.0
    camera_mirrored: bool = False
    eye: str = ""
    model: str = ""
    """One of `MODEL_NAMES`, or the path of an ONNX file."""
    device: str = "auto"
    profile: str = DEFAULT_PROFILE
    smoothing: float = 1.0
    arrow_scale: float = 1.0
    arrow_colour: str = "#2dd4bf"
    dot_scale: float = 1.0
    dot_colour: str = "#f43f5e"
    dwell_s: float = 0.8
    zoom: bool = True
    offer_top_up: bool = True
    learn_from_clicks: bool = False
    """Whether click learning is on at every start."""

    @property
    def overlay_style(self) -> OverlayStyle:
        red, green, blue = bytes.fromhex(self.arrow_colour.removeprefix("#"))
        return OverlayStyle(self.arrow_scale, (red, green, blue))

    @property
    def pointer_options(self) -> PointerOptions:
        return PointerOptions(self.dwell_s, self.zoom)

    def find_camera(self) -> str:
        """Return the source name of `camera` if it is connected, or else of the default camera."""
        for index, name in list_cameras().items():
            if name == self.camera:
                return format_camera_name(index)
        return format_camera_name(get_default_camera_index())

    def find_changes(self, edited: "Preferences") -> dict[str, object]:
        """Return the fields of `edited` that differ from this object's, by name."""
        return dict(asdict(edited).items() - asdict(self).items())


class PreferenceStore(Protocol):
    """Persistent storage of `Preferences`."""

    def load_preferences(self) -> Preferences: ...

    def save_preferences(self, preferences: Preferences) -> None: ...


@dataclass(frozen=True, slots=True)
class Configuration:
    """Stored preferences, and the command-line options that take precedence over them."""

    stored: Preferences
    command_line: SessionOptions

    @property
    def profile_name(self) -> str:
        profile = self.command_line.profile
        return profile.name if profile else self.stored.profile

    def build_session_options(self, live: bool) -> SessionOptions:
        """Return the options for a source. Camera and eye preferences apply only if it is `live`.

        Raises `ModelError` if the stored model file does not exist.
        """
        options = self.command_line
        stored = self.stored
        if options.model is None and stored.model:
            options = replace(options, model=resolve_model_path(stored.model))
        if options.device == "auto":
            options = replace(options, device=_parse_device(stored.device))
        # The size at which the profile was calibrated takes precedence over this default.
        options = replace(options, default_resolution_wh=RESOLUTIONS_WH.get(stored.resolution))
        if not live:
            return options

        if options.lens is None and stored.fov_deg:
            options = replace(options, lens=create_lens(stored.fov_deg, None))
        if stored.camera_mirrored:
            options = replace(options, framing=replace(options.framing, mirror=True))
        return replace(options, eye=options.eye or _parse_eye(stored.eye))

    def build_effective_preferences(self) -> Preferences:
        """Return the stored preferences with the command line's values substituted, for display."""
        options = self.command_line
        preferences = replace(self.stored, profile=self.profile_name)
        if options.model:
            preferences = replace(preferences, model=_format_model(options.model))
        if options.device != "auto":
            preferences = replace(preferences, device=options.device)
        if isinstance(options.lens, FieldOfView) and options.lens.horizontal_deg:
            preferences = replace(preferences, fov_deg=options.lens.horizontal_deg)
        if options.resolution_wh:
            preferences = replace(preferences, resolution="{}x{}".format(*options.resolution_wh))
        if options.framing.mirror:
            preferences = replace(preferences, camera_mirrored=True)
        if options.eye:
            preferences = replace(preferences, eye=options.eye)
        return preferences

    def apply_changes(self, changes: dict[str, object]) -> Self:
        """Return a copy with `changes` stored. Each changed field drops its command-line option."""
        options = self.command_line
        if "model" in changes:
            options = replace(options, model=None)
        if "device" in changes:
            options = replace(options, device="auto")
        if "fov_deg" in changes:
            options = replace(options, lens=None)
        if "resolution" in changes:
            options = replace(options, resolution_wh=None)
        if "camera_mirrored" in changes:
            options = replace(options, framing=replace(options.framing, mirror=False))
        if "eye" in changes:
            options = replace(options, eye=None)
        if "profile" in changes:
            options = replace(options, profile=None)
        stored = replace(self.stored, **changes)  # type: ignore[arg-type]
        return replace(self, stored=stored, command_line=options)


def _parse_device(text: str) -> Device:
    return next((device for device in get_args(Device) if device == text), "auto")


def _parse_eye(text: str) -> EyeChoice | None:
    return next((eye for eye in get_args(EyeChoice) if eye == text), None)


def _format_model(path: Path) -> str:
    """Return the model's name if `path` is a shipped model, or else the path."""
    return next((name for name in MODEL_NAMES if resolve_model_path(name) == path), str(path))
