"""Connects the pointer's state machine to a mouse and a button bar."""

import time
from enum import Enum
from typing import Protocol

from gazecaps.app.controller.signals import Signal
from gazecaps.app.pointer.control import (
    PointerControl,
    PointerMode,
    PointerOptions,
    PointerOutput,
)
from gazecaps.app.results import Result

_FRAME_TIMEOUT_S = 0.5


class PointerCommand(Enum):
    """The bar's buttons that do not set a `PointerMode`. The values are their labels."""

    PAUSE = "Pause"
    CALIBRATE = "Calibrate"
    STOP = "Stop"


class PointerDevice(PointerOutput, Protocol):
    """A `PointerOutput` that also displays the pointer's state and reports the bar's buttons."""

    button_pressed: Signal[PointerMode | PointerCommand]
    lens_clicked: Signal[float, float]
    """Emitted before a zoomed click, with the screen point that the user is fixating."""

    @property
    def is_busy(self) -> bool:
        """True while a click or drag is in progress."""

    @property
    def has_just_clicked(self) -> bool:
        """True while mouse events may come from this device and not from the user."""

    def show_state(self, control: PointerControl) -> None:
        """Update the ring, the lens and the bar from `control`."""

    def close(self) -> None: ...


class GazePointer:
    """A running gaze pointer. It handles the bar's mode buttons and Pause."""

    def __init__(self, device: PointerDevice, options: PointerOptions) -> None:
        self.device = device
        self.control = PointerControl(device, options)
        self._last_frame_s = time.perf_counter()
        device.button_pressed.connect(self._on_button_pressed)
        device.show_state(self.control)

    def process_result(self, result: Result) -> None:
        """Advance by one frame. Frames are skipped while the device performs a click or drag."""
        self._last_frame_s = time.perf_counter()
        if not self.device.is_busy:
            self.control.process_result(result)
            self.device.show_state(self.control)

    def check_frame_timeout(self) -> None:
        """Cancel the selection if no new frame has arrived for `_FRAME_TIMEOUT_S` seconds."""
        if time.perf_counter() - self._last_frame_s > _FRAME_TIMEOUT_S:
            self.control.cancel_selection()
            self.device.show_state(self.control)

    def set_paused(self, paused: bool) -> None:
        """Pause or resume. This also resets the mode and cancels the selection."""
        self.control.paused = paused
        self.control.set_mode(PointerMode.LEFT)
        self.control.cancel_selection()
        self.device.show_state(self.control)

    def close(self) -> None:
        self.device.close()

    def _on_button_pressed(self, button: PointerMode | PointerCommand) -> None:
        if button is PointerCommand.PAUSE:
            self.set_paused(not self.control.paused)
        elif isinstance(button, PointerMode):
            self.control.set_mode(button)
            self.device.show_state(self.control)
