"""The user's options for a calibration. The command line imports this module at start-up."""

from dataclasses import dataclass

DEFAULT_PROFILE = "default"


@dataclass(frozen=True, slots=True)
class CalibrationOptions:
    name: str = DEFAULT_PROFILE
    """The name of the profile."""
    screen_mm: tuple[float, float] | None = None
    """The measured screen size, which overrides the one that the system reports."""
    camera_at: str | None = None
    """The camera's position on the screen's edge, or None to estimate it."""
    add: bool = False
    """Whether to extend the stored profile instead of replacing it."""
    top_up: bool = False
    """Whether to show the short routine that adds a day to a profile. `thorough` overrides it."""
    thorough: bool = False
    slow: bool = False
    still_head: bool = False
    hands_free: bool = False
    """Whether the calibration screen closes after a timeout if it receives no input."""
