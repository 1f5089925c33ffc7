"""The pointer's behaviour on Windows and macOS, with the system's interfaces mocked."""

from enum import Enum
from types import SimpleNamespace
from unittest import mock

import pytest
from PyQt6.QtCore import Qt

from gazecaps.app.ui import mouse, pointer_views

Button = Enum("Button", "left right")
SM_SWAPBUTTON = 23


def create_mouse(monkeypatch, platform):
    """Return a `VirtualMouse` for `platform`, and its mock pynput controller."""
    monkeypatch.setattr(mouse, "sys", SimpleNamespace(platform=platform))
    controller = mock.Mock()
    backend = SimpleNamespace(Button=Button, Controller=lambda: controller)
    return mouse.VirtualMouse(backend), controller


@pytest.mark.parametrize(
    ("swapped", "primary", "secondary"),
    [(0, Button.left, Button.right), (1, Button.right, Button.left)],
)
def test_windows_clicks_follow_button_swap_setting(monkeypatch, swapped, primary, secondary):
    user32 = SimpleNamespace(GetSystemMetrics={SM_SWAPBUTTON: swapped}.get)
    monkeypatch.setattr(mouse, "ctypes", SimpleNamespace(windll=SimpleNamespace(user32=user32)))
    virtual_mouse, controller = create_mouse(monkeypatch, "win32")
    virtual_mouse.click_button(count=2)
    virtual_mouse.click_button(secondary=True)
    virtual_mouse.press_primary_button()
    virtual_mouse.release_primary_button()
    assert controller.mock_calls == [
        mock.call.click(primary, 2),
        mock.call.click(secondary, 1),
        mock.call.press(primary),
        mock.call.release(primary),
    ]


@pytest.mark.parametrize(("platform", "pixels_per_unit"), [("win32", 60), ("darwin", 10)])
def test_one_notch_scrolls_60_pixels_on_each_platform(monkeypatch, platform, pixels_per_unit):
    virtual_mouse, controller = create_mouse(monkeypatch, platform)
    virtual_mouse.scroll_wheel(1)
    _, vertical_units = controller.scroll.call_args.args
    assert vertical_units * pixels_per_unit == -60


@pytest.mark.parametrize("window_class", [pointer_views.ZoomLens, pointer_views.DwellRing])
def test_macos_zoom_uses_window_type_that_is_above_dock_and_menus(qtbot, monkeypatch, window_class):
    monkeypatch.setattr(pointer_views, "sys", SimpleNamespace(platform="darwin"))
    window = window_class()
    qtbot.addWidget(window)
    assert window.windowType() == Qt.WindowType.ToolTip
    assert window.windowFlags() & Qt.WindowType.WindowTransparentForInput
