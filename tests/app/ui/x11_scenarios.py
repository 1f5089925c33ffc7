"""Pointer scenarios that need Qt's xcb platform. test_pointer_on_x11.py runs each in a process."""

import sys

import numpy as np
from PyQt6.QtCore import QPoint
from PyQt6.QtGui import QCursor
from PyQt6.QtWidgets import QApplication
from Xlib.display import Display

from benchmarks.pointer import PointerHarness

BUTTON_PX = np.array([700, 400])


def select_bar_button(harness, label):
    """Select the bar's button `label` by gaze, through the zoom."""
    button = harness.device.bar.buttons[label]
    centre = button.mapToGlobal(button.rect().center())
    target_px = harness.screen.devicePixelRatio() * np.array([centre.x(), centre.y()])
    control = harness.pointer.control
    for _ in range(200):
        zoom = control.zoom
        harness.step_frame(zoom.source_to_lens_px(target_px) if zoom else target_px)
        if zoom and not control.zoom:
            return


def check_all_click_types(harness):
    # The zoom cancels the user's offset but not the scale error or jitter, so some trials miss.
    hits, durations_s = zip(*harness.run_trials(10), strict=True)
    assert np.mean(hits) >= 0.9, hits
    assert max(durations_s) <= 4, durations_s

    for label, expected in (("Right click", "press RightButton"), ("Double click", "double Left")):
        select_bar_button(harness, label)
        events, _ = harness.select_button(BUTTON_PX)
        assert any(event.startswith(expected) for event in events), events

    select_bar_button(harness, "Drag")
    expected_px = np.array([[300, 300], [900, 700]])
    events = [event for point_px in expected_px for event in harness.select_button(point_px)[0]]
    positions = [[int(field) for field in event.split()[2:]] for event in events if event != "hit"]
    positions_px = harness.screen.devicePixelRatio() * np.array(positions)
    assert np.abs(positions_px - expected_px).max() < 25, events

    QCursor.setPos(QPoint(50, 60))  # Manual input suspends the pointer.
    for _ in range(40):
        harness.step_frame(np.array([800, 500]))
    assert QCursor.pos() == QPoint(50, 60)

    select_bar_button(harness, "Pause")
    assert harness.pointer.control.paused
    for _ in range(1800):
        harness.step_frame(harness.user.get_reading_point_px())
    assert harness.pop_events() == []
    select_bar_button(harness, "Pause")
    assert not harness.pointer.control.paused


def check_swapped_buttons(harness):
    display = Display()
    default_mapping = list(display.get_pointer_mapping())
    display.set_pointer_mapping([3, 2, 1, 5, 4, *default_mapping[5:]])

    events, _ = harness.select_button(BUTTON_PX)
    assert events[0].startswith("press LeftButton"), events
    select_bar_button(harness, "Right click")
    events, _ = harness.select_button(BUTTON_PX)
    assert events[0].startswith("press RightButton"), events
    select_bar_button(harness, "Drag")
    harness.select_button(BUTTON_PX)
    events, _ = harness.select_button(2 * BUTTON_PX)
    assert [event.split()[1] for event in events] == ["LeftButton"] * 2, events
    harness.device.scroll_wheel(1)
    events = harness.pop_events()
    assert events == ["wheel -120"], events


def main(scenario_name):
    _application = QApplication([])
    harness = PointerHarness()
    try:
        globals()[scenario_name](harness)
    finally:
        harness.close()


if __name__ == "__main__":
    main(sys.argv[1])
