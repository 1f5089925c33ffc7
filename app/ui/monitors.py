"""Conversions between Qt's screens and `Display`. Sizes are in physical pixels at any scaling."""

import math
import re
from enum import IntEnum, auto

from PyQt6.QtCore import QPoint, QRectF, QSize, QSizeF
from PyQt6.QtGui import QGuiApplication, QScreen
from PyQt6.QtWidgets import QWidget

from gazecaps.app.calibration.profile import Display, Profile
from gazecaps.app.calibration.routine import WindowPosition
from gazecaps.app.errors import GazeCapsError

_MIN_PX_PER_MM = 0.8
_MAX_PX_PER_MM = 20.0
_PIXEL_ASPECT_TOLERANCE = 0.06
_X11_FALLBACK_MM_PER_PX = 25.4 / 96
"""X11 reports 96 DPI for a screen whose physical size is unknown."""
_SIZE_TOLERANCE_PX = 2
"""Fractional scaling can round a side by this much."""
_PHYSICAL_SIZE_TOLERANCE = 0.05
_SCREEN_NUMBER = re.compile(r"(?<=DISPLAY)\d+$| \(\d+\)$|(-\d+)+$")
"""The part of a name that the system assigns, as in DISPLAY2, "DELL U2412M (2)" or DP-1-2."""


class _Match(IntEnum):
    """How well a screen matches a profile's display, from worst to best."""

    NONE = auto()
    NAME_ONLY = auto()
    """The physical size differs, as it may if the user measured it."""
    RENUMBERED = auto()
    EXACT = auto()


def describe_screen(
    screen: QScreen, size_mm: tuple[float, float] | None = None, scale: float | None = None
) -> Display:
    """Return the name, pixel size and physical size of `screen`.

    Args:
        screen: The screen to describe.
        size_mm: The measured size. If None, the reported size is used if it is plausible.
        scale: The device pixel ratio of a window on the screen. Wayland rounds up the screen's.
    """
    size_px = screen.size() * (scale or screen.devicePixelRatio())
    reported_mm = screen.physicalSize()
    if size_mm is None and _is_plausible_size(size_px, reported_mm):
        size_mm = (reported_mm.width(), reported_mm.height())
    return Display(screen.name() or "screen", (size_px.width(), size_px.height()), size_mm)


def get_screen_rect(widget: QWidget) -> QRectF:
    """Return the whole screen's rectangle, in the coordinates of `widget`.

    On a screen with a notch, it is taller than a full-screen widget.
    """
    screen = widget.screen()
    assert screen
    return QRectF(screen.geometry().translated(-widget.mapToGlobal(QPoint(0, 0))))


def position_to_screen_px(
    widget: QWidget, position: WindowPosition, size_px: tuple[int, int]
) -> tuple[float, float]:
    """Convert `position`, in fractions of `widget`, to pixels on a screen of `size_px`."""
    screen_rect = get_screen_rect(widget)
    x_fraction = (position[0] * widget.width() - screen_rect.left()) / screen_rect.width()
    y_fraction = (position[1] * widget.height() - screen_rect.top()) / screen_rect.height()
    return x_fraction * size_px[0], y_fraction * size_px[1]


def get_screen_by_number(number: int | None) -> QScreen:
    """Return screen `number`, counted from 1. Both 1 and None mean the primary screen."""
    screens = QGuiApplication.screens()
    index = (number or 1) - 1
    if index >= len(screens):
        raise GazeCapsError(
            f"Screen {number} does not exist. Connected screens: {_format_screens(screens)}."
        )
    return screens[index]


def find_profile_screen(profile: Profile) -> QScreen:
    """Return the screen on which `profile` was calibrated.

    Raises `ProfileError` if no screen matches, or if several renumbered screens match equally.
    """
    expected = profile.display
    screens = QGuiApplication.screens()
    scores = [_score_match(_describe_candidate(screen, expected), expected) for screen in screens]
    best_score = max(scores, default=_Match.NONE)
    is_ambiguous = best_score is _Match.RENUMBERED and scores.count(best_score) > 1
    if best_score is _Match.NONE or is_ambiguous:
        raise profile.build_mismatch_error(
            f"{_format_display(expected)}, but the connected screens are {_format_screens(screens)}"
        )
    return screens[scores.index(best_score)]


def _score_match(display: Display, expected: Display) -> _Match:
    if not _has_same_pixel_size(display, expected):
        return _Match.NONE
    size_differs = _has_different_physical_size(display, expected)
    if expected.name in ("", display.name):
        return _Match.NAME_ONLY if size_differs else _Match.EXACT
    is_renumbered = _strip_screen_number(display.name) == _strip_screen_number(expected.name)
    return _Match.RENUMBERED if is_renumbered and not size_differs else _Match.NONE


def _strip_screen_number(name: str) -> str:
    return _SCREEN_NUMBER.sub("", name)


def _has_different_physical_size(first: Display, second: Display) -> bool:
    """Return whether the physical sizes differ, or False if either is unknown."""
    if first.size_mm is None or second.size_mm is None:
        return False
    return not math.isclose(first.size_mm[0], second.size_mm[0], rel_tol=_PHYSICAL_SIZE_TOLERANCE)


def _describe_candidate(screen: QScreen, expected: Display) -> Display:
    """Describe `screen`, assuming the scale of `expected` if Wayland may have rounded that up."""
    scale = expected.size_px[0] / screen.size().width()
    is_wayland = QGuiApplication.platformName().startswith("wayland")
    is_rounded_up = is_wayland and math.ceil(scale) == screen.devicePixelRatio()
    return describe_screen(screen, scale=scale if is_rounded_up else None)


def _has_same_pixel_size(first: Display, second: Display) -> bool:
    sides_px = zip(first.size_px, second.size_px, strict=True)
    return all(abs(one - other) <= _SIZE_TOLERANCE_PX for one, other in sides_px)


def _is_plausible_size(size_px: QSize, size_mm: QSizeF) -> bool:
    if size_mm.isEmpty() or _is_x11_fallback_size(size_px, size_mm):
        return False
    horizontal_px_per_mm = size_px.width() / size_mm.width()
    vertical_px_per_mm = size_px.height() / size_mm.height()
    has_square_pixels = abs(horizontal_px_per_mm / vertical_px_per_mm - 1) < _PIXEL_ASPECT_TOLERANCE
    return has_square_pixels and _MIN_PX_PER_MM < horizontal_px_per_mm < _MAX_PX_PER_MM


def _is_x11_fallback_size(size_px: QSize, size_mm: QSizeF) -> bool:
    width_error_mm = abs(size_px.width() * _X11_FALLBACK_MM_PER_PX - size_mm.width())
    height_error_mm = abs(size_px.height() * _X11_FALLBACK_MM_PER_PX - size_mm.height())
    return QGuiApplication.platformName() == "xcb" and max(width_error_mm, height_error_mm) < 0.99


def _format_display(display: Display) -> str:
    width_px, height_px = display.size_px
    return f"{display.name or 'a screen'} of {width_px}x{height_px}"


def _format_screens(screens: list[QScreen]) -> str:
    return ", ".join(
        f"{number}: {_format_display(describe_screen(screen))}"
        for number, screen in enumerate(screens, 1)
    )
