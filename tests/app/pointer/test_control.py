"""PointerControl, driven by a simulated user, with an output that records its calls."""

import numpy as np
import pytest

from benchmarks.simulated_user import FPS, SimulatedUser
from gazecaps.app.pointer.control import PointerControl, PointerMode, PointerOptions

SCREEN_SIZE_PX = (1920, 1080)
BAR_CENTRE_PX = np.array([1880, 540])
BAR_HALF_SIZE_PX = 35


class PointerSimulation:
    """A simulated user, a `PointerControl`, and the `PointerOutput` that records its actions."""

    def __init__(self, seed=0, **options):
        self.user = SimulatedUser(SCREEN_SIZE_PX, seed)
        self.control = PointerControl(self, PointerOptions(**options))
        self.actions = []
        self.cursor_positions_px = []
        self.manual_input = False

    def move_cursor(self, point_px):
        self.cursor_positions_px.append(point_px)

    def click_at(self, mode, point_px, lens_point_px):
        self.actions.append((mode, point_px))

    def drag_between(self, start_px, end_px):
        self.actions.append((PointerMode.DRAG, start_px, end_px))

    def scroll_wheel(self, notch_count):
        self.actions.append((PointerMode.SCROLL, notch_count))

    def poll_manual_input(self):
        return self.manual_input

    def is_near_bar(self, point_px, margin_px):
        return np.abs(point_px - BAR_CENTRE_PX).max() < BAR_HALF_SIZE_PX + margin_px

    def press_bar_button(self, point_px):
        self.actions.append(("bar", point_px))

    def step_frame(self, gaze_px):
        self.control.process_result(self.user.generate_result(np.array(gaze_px, float)))

    def fixate_point(self, point_px, duration_s, stop_condition=lambda: False):
        """Look at `point_px`, or at its magnified position while the zoom is open."""
        for _ in range(round(duration_s * FPS)):
            zoom = self.control.zoom
            self.step_frame(zoom.source_to_lens_px(np.array(point_px)) if zoom else point_px)
            if stop_condition():
                return

    def open_zoom(self, point_px):
        self.fixate_point(point_px, 3, lambda: self.control.zoom)

    def select_point(self, point_px):
        self.open_zoom(point_px)
        self.fixate_point(point_px, 3, lambda: not self.control.zoom)


def test_zoom_hits_24_px_targets_despite_gaze_offset_including_corners():
    def is_hit(seed, target_px):
        simulation = PointerSimulation(seed)
        simulation.fixate_point(target_px, 4, lambda: simulation.actions)
        return bool(simulation.actions) and np.abs(simulation.actions[0][1] - target_px).max() <= 12

    corners_px = [(12, 12), (1908, 12), (12, 1068), (1908, 1068)]
    targets_px = [*corners_px, *np.random.default_rng(0).uniform(12, (1750, 1068), (56, 2))]
    hits = [is_hit(seed, target_px) for seed, target_px in enumerate(targets_px)]
    assert np.mean(hits) >= 0.9
    assert all(hits[: len(corners_px)])


def test_head_rotation_offsets_cursor_and_suspends_dwell_timer():
    simulation = PointerSimulation(zoom=False)
    simulation.fixate_point((900, 500), 0.75)
    initial_px = simulation.cursor_positions_px[-1]
    for _ in range(FPS):
        simulation.user.head_deg += (0.05, 0.1)  # Up, and to the user's right.
        simulation.step_frame((900, 500))
    adjusted_px = simulation.cursor_positions_px[-1]
    right_px, down_px = adjusted_px - initial_px
    assert 50 < right_px < 100
    assert -60 < down_px < -20
    assert simulation.actions == []
    simulation.fixate_point((900, 500), 1)
    assert simulation.actions[0][1] == pytest.approx(adjusted_px, abs=15)


@pytest.mark.parametrize(("attribute", "bad_value"), [("eyes_closed", True), ("present", False)])
@pytest.mark.parametrize("fixation_s", [0.0, 0.8, 1.9])
def test_closed_eyes_or_missing_face_cancel_selection(attribute, bad_value, fixation_s):
    simulation = PointerSimulation()
    simulation.fixate_point((900, 500), fixation_s)
    setattr(simulation.user, attribute, bad_value)
    simulation.fixate_point((900, 500), 5)
    assert simulation.control.zoom is None
    assert simulation.control.ring_px is None
    setattr(simulation.user, attribute, not bad_value)
    simulation.fixate_point((900, 500), 1.5)
    assert simulation.actions == []


def test_manual_input_cancels_zoom_and_suspends_pointer_for_two_seconds():
    simulation = PointerSimulation()
    simulation.open_zoom((900, 500))
    simulation.cursor_positions_px = []
    simulation.manual_input = True
    simulation.step_frame((900, 500))
    assert simulation.control.zoom is None
    simulation.manual_input = False
    simulation.fixate_point((300, 300), 1.8)
    assert not simulation.cursor_positions_px
    simulation.fixate_point((300, 300), 0.5)
    assert simulation.cursor_positions_px
    assert simulation.actions == []


@pytest.mark.parametrize("paused", [False, True])
def test_reading_causes_no_click_and_moves_cursor_only_if_not_paused(paused):
    simulation = PointerSimulation()
    simulation.control.paused = paused
    for _ in range(60 * FPS):
        simulation.step_frame(simulation.user.get_reading_point_px())
    assert simulation.actions == []
    assert bool(simulation.cursor_positions_px) != paused


def test_paused_pointer_selects_only_bar():
    simulation = PointerSimulation()
    simulation.control.paused = True
    simulation.fixate_point((900, 500), 10)
    assert simulation.actions == []
    simulation.select_point(BAR_CENTRE_PX)
    assert [kind for kind, _ in simulation.actions] == ["bar"]


def test_long_fixation_clicks_once_and_off_screen_gaze_never_clicks():
    simulation = PointerSimulation(zoom=False)
    simulation.fixate_point((900, 500), 10)
    simulation.fixate_point((900, 1500), 10)
    assert len(simulation.actions) == 1


def test_gaze_outside_lens_closes_zoom_without_click():
    simulation = PointerSimulation()
    simulation.open_zoom((500, 500))
    for _ in range(2 * FPS):
        simulation.step_frame((1500, 500))
    assert simulation.actions == []
    assert simulation.control.zoom is None


def test_drag_is_performed_after_both_end_points_are_selected():
    simulation = PointerSimulation()
    simulation.control.set_mode(PointerMode.DRAG)
    simulation.select_point((400, 300))
    assert simulation.actions == []
    simulation.select_point((1300, 800))
    ((_, start_px, end_px),) = simulation.actions
    assert [*start_px, *end_px] == pytest.approx([400, 300, 1300, 800], abs=20)
    assert simulation.control.mode is PointerMode.LEFT


def test_scroll_direction_follows_vertical_gaze_and_sideways_gaze_exits():
    simulation = PointerSimulation()
    simulation.control.set_mode(PointerMode.SCROLL)
    simulation.select_point((700, 500))
    for y_px, expected_signs in ((500, set()), (900, {1}), (100, {-1})):
        simulation.fixate_point((700, y_px), 0.5)
        simulation.actions = []
        simulation.fixate_point((700, y_px), 2)
        assert {np.sign(notch_count) for _, notch_count in simulation.actions} == expected_signs
    simulation.fixate_point((1400, 500), 1.4)
    assert simulation.control.mode is PointerMode.LEFT


def test_pointer_command_rejects_file_source_and_missing_display(run_cli, monkeypatch, tmp_path):
    _, _, (error,) = run_cli("pointer", tmp_path)
    assert "not a file" in error
    for variable in ("QT_QPA_PLATFORM", "DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(variable, raising=False)
    _, _, (error,) = run_cli("pointer")
    assert "no display" in error
