"""Description of screens, and the search for a profile's screen."""

from types import SimpleNamespace

import pytest
from PyQt6.QtCore import QSize, QSizeF

from gazecaps.app.calibration.profile import Display
from gazecaps.app.errors import ProfileError
from gazecaps.app.ui import monitors
from gazecaps.app.ui.monitors import describe_screen, find_profile_screen

LAPTOP_MM = (344, 194)
DESKTOP_MM = (598, 336)


def create_screen(name="panel", size_mm=LAPTOP_MM, logical_size=(1920, 1080), scale=1):
    return SimpleNamespace(
        name=lambda: name,
        size=lambda: QSize(*logical_size),
        devicePixelRatio=lambda: scale,
        physicalSize=lambda: QSizeF(*size_mm),
    )


def create_profile(display):
    return SimpleNamespace(display=display, build_mismatch_error=ProfileError)


@pytest.fixture
def set_desktop(monkeypatch):
    def replace_application(platform, screens=()):
        application = SimpleNamespace(platformName=lambda: platform, screens=lambda: list(screens))
        monkeypatch.setattr(monitors, "QGuiApplication", application)

    return replace_application


def test_describe_screen_returns_physical_pixels_and_drops_implausible_size(set_desktop):
    set_desktop("cocoa")
    display = describe_screen(create_screen(size_mm=(16, 9), logical_size=(1440, 810), scale=2))
    assert display.size_px == (2880, 1620)
    assert display.size_mm is None


@pytest.mark.parametrize(
    ("platform", "scale", "size_mm", "is_trusted"),
    [
        ("windows", 1, (508, 286), True),
        ("xcb", 1, (509, 286), True),
        ("xcb", 1, (508, 285), False),
        ("xcb", 2, (508, 285), False),
    ],
)
def test_size_of_exactly_96_dpi_is_dropped_only_on_x11(
    set_desktop, platform, scale, size_mm, is_trusted
):
    set_desktop(platform)
    logical_size = (1920 // scale, 1080 // scale)
    screen = create_screen(size_mm=size_mm, logical_size=logical_size, scale=scale)
    assert describe_screen(screen).size_mm == (size_mm if is_trusted else None)


def test_profile_matches_screen_with_fractional_wayland_scaling(set_desktop):
    screen = create_screen(logical_size=(1280, 720), scale=2)
    set_desktop("wayland", [screen])
    display = describe_screen(screen, scale=1.5)
    assert display.size_px == (1920, 1080)
    assert find_profile_screen(create_profile(display)) is screen


@pytest.mark.parametrize(
    ("calibrated_name", "connected", "expected_index"),
    [
        (r"\\.\DISPLAY1", [(r"\\.\DISPLAY5", LAPTOP_MM)], 0),
        ("DELL U2412M", [("Built-in", LAPTOP_MM), ("DELL U2412M (2)", LAPTOP_MM)], 1),
        ("DP-1-1", [("eDP-1", LAPTOP_MM), ("DP-2-1", LAPTOP_MM)], 1),
        (r"\\.\DISPLAY1", [(r"\\.\DISPLAY1", DESKTOP_MM), (r"\\.\DISPLAY2", LAPTOP_MM)], 1),
        ("DP-2", [("DP-1", LAPTOP_MM), ("DP-2", LAPTOP_MM)], 1),
        ("DP-1", [("DP-1", DESKTOP_MM)], 0),
    ],
    ids=["windows", "model name", "dock", "swapped numbers", "identical pair", "measured size"],
)
def test_profile_finds_its_screen_after_renumbering(
    set_desktop, calibrated_name, connected, expected_index
):
    screens = [create_screen(name, size_mm) for name, size_mm in connected]
    set_desktop("windows", screens)
    profile = create_profile(Display(calibrated_name, (1920, 1080), LAPTOP_MM))
    assert find_profile_screen(profile) is screens[expected_index]


@pytest.mark.parametrize(
    "connected",
    [
        [("DP-2", DESKTOP_MM)],
        [("eDP-1", LAPTOP_MM)],
        [("DP-2", LAPTOP_MM, (1600, 900))],
        [("DP-2", LAPTOP_MM), ("DP-3", LAPTOP_MM)],
    ],
    ids=["physical size", "name", "resolution", "ambiguous"],
)
def test_profile_rejects_different_or_ambiguous_screen(set_desktop, connected):
    set_desktop("xcb", [create_screen(*arguments) for arguments in connected])
    with pytest.raises(ProfileError, match="DP-1 of 1920x1080"):
        find_profile_screen(create_profile(Display("DP-1", (1920, 1080), LAPTOP_MM)))
