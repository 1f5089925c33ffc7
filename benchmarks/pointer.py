"""Hit rate of the gaze pointer on another program, on X11: python -m benchmarks.pointer

The simulated user locates each 24-pixel button in the zoom from a screenshot.
"""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from threading import Thread

import click
import cv2
import numpy as np
from PyQt6.QtGui import QImage
from PyQt6.QtWidgets import QApplication

from benchmarks.simulated_user import FPS, SimulatedUser
from gazecaps.app.controller.pointer import GazePointer
from gazecaps.app.geometry import Floats
from gazecaps.app.pointer.control import PointerOptions
from gazecaps.app.ui.monitors import describe_screen, get_screen_by_number
from gazecaps.app.ui.pointer_device import QtPointerDevice

_BUTTON_SIZE_PX = 24
_BUTTON_RGB = 0xFF00FF
_BAR_WIDTH_PX = 110
_SELECTION_TIMEOUT_S = 8.0
_WAIT_TIMEOUT_S = 30
_OFF_SCREEN_PX = np.array([-900.0, -900.0])


class PointerHarness:
    """Runs the real pointer with a simulated user, over `benchmarks.pointer_target`.

    The user's clock stops while the pointer waits for a timer or a window. Otherwise CPU load
    would change the noise sample of each frame, and results would not be reproducible.
    """

    def __init__(self) -> None:
        self.screen = get_screen_by_number(None)
        size_px = describe_screen(self.screen).size_px
        self.user = SimulatedUser(size_px)
        self._output_lines = SimpleQueue[str]()
        self._target_process = subprocess.Popen(
            [sys.executable, "-u", "-m", "benchmarks.pointer_target"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            bufsize=1,
        )
        Thread(target=self._read_target_output, daemon=True).start()
        self.move_button(np.array([100.0, 100.0]))
        self.device = QtPointerDevice(self.screen, size_px)
        self.pointer = GazePointer(self.device, PointerOptions())

    def move_button(self, centre_px: Floats) -> list[str]:
        """Move the target's button. Return the events that it has reported since the last call."""
        self._button_centre_px = centre_px
        left, top = (centre_px - _BUTTON_SIZE_PX / 2).astype(int)
        print(left, top, _BUTTON_SIZE_PX, file=self._target_process.stdin)
        return list(iter(partial(self._output_lines.get, timeout=_WAIT_TIMEOUT_S), "ready"))

    def pop_events(self) -> list[str]:
        """Wait until the target has handled its input, and return the events that it reported."""
        return self.move_button(self._button_centre_px)

    def step_frame(self, gaze_px: Floats) -> None:
        """Feed one frame to the pointer, and wait until it has finished any resulting action."""
        self.pointer.process_result(self.user.generate_result(gaze_px))
        _wait_until(self._is_device_idle)

    def select_button(self, centre_px: Floats) -> tuple[list[str], float]:
        """Move the button to `centre_px` and fixate it. Return the events and the time taken."""
        self.move_button(centre_px)
        control = self.pointer.control
        first_frame = self.user.frame_count
        last_frame = first_frame + _SELECTION_TIMEOUT_S * FPS
        while not control.zoom and self.user.frame_count < last_frame:
            self.step_frame(centre_px)
        gaze_px = self._locate_magnified_button_px()
        while control.zoom and self.user.frame_count < last_frame:
            self.step_frame(centre_px if gaze_px is None else gaze_px)
        elapsed_s = (self.user.frame_count - first_frame) / FPS
        for _ in range(FPS // 2):
            self.step_frame(_OFF_SCREEN_PX)
        return self.pop_events(), elapsed_s

    def run_trials(self, count: int) -> list[tuple[bool, float]]:
        """Select `count` random buttons. Return whether each was hit, and the time taken."""
        max_centre_px = np.subtract(self.user.screen.size_px, (_BAR_WIDTH_PX, _BUTTON_SIZE_PX))
        outcomes = []
        for _ in range(count):
            self.user.randomise_error()
            centre_px = self.user.rng.uniform(_BUTTON_SIZE_PX, max_centre_px)
            events, elapsed_s = self.select_button(centre_px)
            outcomes.append(("hit" in events, elapsed_s))
        return outcomes

    def close(self) -> None:
        self.pointer.close()
        self._target_process.kill()

    def _read_target_output(self) -> None:
        for line in self._target_process.stdout or ():
            self._output_lines.put(line.strip())

    def _is_device_idle(self) -> bool:
        is_lens_pending = self.pointer.control.zoom and not self.device.lens.isVisible()
        return not (is_lens_pending or self.device.has_just_clicked)

    def _locate_magnified_button_px(self) -> Floats | None:
        """Return the centre of the largest magenta area: the unmagnified one may be visible too."""
        lens_window = self.device.lens.windowHandle()
        if not (lens_window and self.pointer.control.zoom):
            return None
        _wait_until(lens_window.isExposed)
        self.device.lens.repaint()
        screenshot = self.screen.grabWindow(0).toImage()  # type: ignore[arg-type]
        screenshot = screenshot.convertToFormat(QImage.Format.Format_RGB32)
        buffer = screenshot.constBits().asstring(screenshot.sizeInBytes())  # type: ignore[union-attr]
        rgb = np.frombuffer(buffer, np.uint32).reshape(screenshot.height(), -1) & 0xFFFFFF
        half_size_mask = (rgb[::2, ::2] == _BUTTON_RGB).astype(np.uint8)
        label_count, _, stats, centroids = cv2.connectedComponentsWithStats(half_size_mask)
        if label_count == 1:
            return None
        largest_label = 1 + stats[1:, cv2.CC_STAT_AREA].argmax()
        return np.asarray(2 * centroids[largest_label] + 0.5)


def _wait_until(condition: Callable[[], bool]) -> None:
    """Process Qt's events at least once, and then until `condition` is true."""
    deadline_s = time.monotonic() + _WAIT_TIMEOUT_S
    QApplication.processEvents()
    while not condition():
        if time.monotonic() > deadline_s:
            raise TimeoutError(f"{condition} was still false after {_WAIT_TIMEOUT_S} s.")
        time.sleep(0.002)
        QApplication.processEvents()


@click.command()
@click.option("--trials", default=40)
def main(trials: int) -> None:
    _application = QApplication([])
    harness = PointerHarness()
    hits, durations_s = np.array(harness.run_trials(trials)).T
    harness.pointer.set_paused(True)
    for _ in range(60 * FPS):
        harness.step_frame(harness.user.get_reading_point_px())
    report = {
        "hits": hits.mean(),
        "median_s": np.median(durations_s),
        "longest_s": durations_s.max(),
        "clicks_while_paused": len(harness.pop_events()),
    }
    print(json.dumps(report))
    harness.close()


if __name__ == "__main__":
    main()
