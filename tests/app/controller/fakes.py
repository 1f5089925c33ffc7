"""Test doubles for the controller's dependencies. None of them imports Qt."""

import itertools
import time
from collections import deque
from queue import Empty, SimpleQueue

from gazecaps.app.calibration.profile import Display
from gazecaps.app.controller.preferences import Preferences
from gazecaps.app.controller.signals import Signal
from gazecaps.app.sources.frame import Frame, Source
from tests.subject import SCREEN_SIZE_MM, render_subject

SCREEN_SIZE_PX = (1920, 1080)
WAIT_TIMEOUT_S = 60


class RenderedCamera(Source):
    """A 15 FPS camera, on a simulated clock, that shows a subject who follows the targets.

    The subject reacts with a delay of two frames, and blinks. During a calibration, each frame
    waits until the previous one was tracked and the target redrawn, so CPU load has no effect.

    Attributes:
        get_calibration: Returns the running `LiveCalibration`, or None.
        idle_point: Where the subject looks without a target, in fractions of the screen.
        drift_x: Added to the horizontal position of the subject's gaze, in screen widths.
        requested_sizes_wh: The resolution of each request to open the camera.
    """

    live = True

    def __init__(self):
        self.get_calibration = lambda: None
        self.idle_point = (0.5, 0.5)
        self.drift_x = 0.0
        self.follows_targets = True
        self.face_visible = True
        self.mirrored = False
        self.requested_sizes_wh = []

    def install(self, monkeypatch):
        def open_source(_name, _thread_count, size_wh):
            self.requested_sizes_wh.append(size_wh)
            return self

        monkeypatch.setattr("gazecaps.app.sources.reconnecting.open_source", open_source)
        return self

    def __iter__(self):
        recent_points = deque(maxlen=3)
        for index in itertools.count():
            calibration = self.get_calibration()
            recent_points.append(self._choose_gaze_point(calibration))
            image = render_subject(recent_points[0], closure=float(index % 37 == 36))
            image = (image[:, ::-1] if self.mirrored else image) * self.face_visible
            yield Frame(image, "camera 0", index, index / 15, False, "Rendered", time.time())
            if calibration and calibration.current_step:
                self._wait_for_redraw(calibration, index)
            else:
                time.sleep(0.02)

    def close(self):
        pass

    def _choose_gaze_point(self, calibration):
        current_step = calibration and self.follows_targets and calibration.current_step
        target = current_step and current_step[0].compute_position(current_step[1])
        x, y = target or self.idle_point
        # Rounded, so that the renderer's cache is effective.
        return round(x * 20) / 20 + self.drift_x, round(y * 20) / 20

    def _wait_for_redraw(self, calibration, index):
        last_step = calibration.current_step
        for _ in range(500):
            time.sleep(0.002)
            if calibration.latest_result.frame.index < index:
                last_step = calibration.current_step
            elif calibration.current_step is not last_step or last_step is None:
                return


class FakePreferenceStore:
    def __init__(self, **values):
        self.preferences = Preferences(**values)

    def load_preferences(self):
        return self.preferences

    def save_preferences(self, preferences):
        self.preferences = preferences


class FakePointerDevice:
    """Records cursor moves and clicks. It has no bar, and no physical mouse interferes."""

    is_busy = False
    has_just_clicked = False

    def __init__(self):
        self.button_pressed = Signal()
        self.lens_clicked = Signal()
        self.cursor_positions_px = []
        self.closed = False

    def move_cursor(self, point_px):
        self.cursor_positions_px.append(point_px)

    def click_at(self, mode, point_px, lens_point_px):
        self.move_cursor(point_px)

    def poll_manual_input(self):
        return False

    def is_near_bar(self, point_px, margin_px):
        return False

    def show_state(self, control):
        pass

    def close(self):
        self.closed = True


class FakeDesktop:
    """A `Desktop` whose event loop runs inside `wait_until`. It is also the `TargetSurface`."""

    def __init__(self):
        self.on_click = None
        self.calibration = None
        self._callbacks = SimpleQueue()
        self._timer_due_times_s = {}

    def wait_until(self, condition):
        deadline_s = time.perf_counter() + WAIT_TIMEOUT_S
        while not condition():
            assert time.perf_counter() < deadline_s, f"Timed out after {WAIT_TIMEOUT_S} s."
            self._process_events()

    def _process_events(self):
        try:
            callback = self._callbacks.get(timeout=0.003)
        except Empty:
            pass
        else:
            callback()
        for timer, due_time_s in list(self._timer_due_times_s.items()):
            interval_s, on_timeout = timer
            if time.perf_counter() >= due_time_s and timer in self._timer_due_times_s:
                self._timer_due_times_s[timer] = time.perf_counter() + interval_s
                on_timeout()
        if self.calibration:
            self.calibration.update_state(self)

    def run_on_main_thread(self, callback):
        self._callbacks.put(callback)

    def start_timer(self, interval_s, callback):
        self._timer_due_times_s[interval_s, callback] = time.perf_counter() + interval_s
        return lambda: self._timer_due_times_s.pop((interval_s, callback))

    def require_screen(self, profile):
        profile.require_screen_size(SCREEN_SIZE_PX)

    def start_click_listener(self, profile, on_click):
        self.on_click = on_click
        return lambda: setattr(self, "on_click", None)

    def open_pointer_device(self, profile):
        return FakePointerDevice()

    def show_calibration(self, calibration, profile):
        self.calibration = calibration

    def describe_display(self):
        return Display("Fake screen", SCREEN_SIZE_PX, SCREEN_SIZE_MM)

    def position_to_screen_px(self, position):
        return position[0] * SCREEN_SIZE_PX[0], position[1] * SCREEN_SIZE_PX[1]
