import numpy as np
import pymovements
import pytest

from gazecaps.app.gaze.events import MAX_DISPERSION_DEG, EventIdCounters, EyeEventDetector
from gazecaps.app.gaze.smoothing import GazeSmoother
from gazecaps.app.geometry import angles_to_direction, direction_to_angles
from gazecaps.app.sources.names import DEMO_CLIP_PATH
from gazecaps.export.assets.demo_clip import GAZE_ANGLES_DEG
from tests.helpers import read_rows, write_clip
from tests.subject import render_subject


def smooth_angles(angles_deg, fps):
    smoother = GazeSmoother()
    directions = angles_to_direction(*np.radians(angles_deg).T)
    smoothed = [smoother(direction, index / fps) for index, direction in enumerate(directions)]
    return np.degrees([direction_to_angles(direction) for direction in smoothed])


def detect_fixation_spans(angles_deg, times_s):
    """Return the start and end time of each fixation."""
    detector = EyeEventDetector(EventIdCounters())
    directions = angles_to_direction(*np.radians(angles_deg).T)
    spans_s = {}
    for direction, time_s in zip(directions, times_s, strict=True):
        if event := detector(direction, False, time_s):
            spans_s[event.id] = (event.start_s, event.end_s)
    return np.array(list(spans_s.values()))


def detect_reference_spans(angles_deg):
    """Return pymovements' fixations as frame indices. They include the terminating sample."""
    frame_indices = np.arange(len(angles_deg))
    fixations = pymovements.events.idt(angles_deg, frame_indices, 4, MAX_DISPERSION_DEG).frame
    return np.column_stack([fixations["onset"], fixations["offset"]])


@pytest.mark.parametrize("noise_deg", [0.2, 0.6, 1.5])
@pytest.mark.parametrize("fps", [30, 60])
def test_smoothing_reduces_fixation_noise_without_delaying_saccade(noise_deg, fps):
    true_deg = np.array([[0.0, 0.0]] * 300 + [[0.0, 15.0]] * 10)
    noisy_deg = true_deg + np.random.default_rng(0).normal(0, noise_deg, true_deg.shape)
    errors_deg = smooth_angles(noisy_deg, fps) - true_deg
    assert errors_deg[10:300].std() < noise_deg / 3
    assert abs(errors_deg[301:]).max() < 2 * noise_deg


@pytest.mark.parametrize("seed", range(6))
def test_fixations_match_pymovements(seed):
    rng = np.random.default_rng(seed)
    saccades_deg = rng.uniform(4, 9, (12, 2)) * np.tile([[1, -1], [-1, 1]], (6, 1))
    angles_deg = np.repeat(np.cumsum(saccades_deg, 0), rng.integers(7, 30, 12), 0)
    angles_deg += rng.normal(0, 0.15, angles_deg.shape)
    spans_s = detect_fixation_spans(angles_deg, np.arange(len(angles_deg)) / 30)
    assert 30 * spans_s == pytest.approx(detect_reference_spans(angles_deg), abs=1.001)


@pytest.mark.parametrize("fps", [1, 2, 3, 4])
def test_fixations_are_detected_at_low_frame_rates(fps):
    angles_deg = np.repeat([[0, -10], [0, 0], [0, 10]], 2 * fps, 0)
    spans_s = detect_fixation_spans(angles_deg, np.arange(len(angles_deg)) / fps)
    expected_s = [[start_s, start_s + 2 - 1 / fps] for start_s in (0, 2, 4)]
    assert spans_s == pytest.approx(np.array(expected_s))


def test_dropped_frames_end_fixation_at_normal_frame_rate():
    times_s = np.concatenate([np.arange(10), np.arange(20, 30)]) / 30
    spans_s = detect_fixation_spans(np.zeros((20, 2)), times_s)
    assert 30 * spans_s == pytest.approx(np.array([[0, 9], [20, 29]]))


def test_demo_clip_fixations_agree_between_frame_table_and_event_table(run_cli, tmp_path):
    arguments = ("--csv", "frames.csv", "--events", "events.csv", "--smooth")
    assert run_cli("track", DEMO_CLIP_PATH, *arguments)[0] == 0
    rows = read_rows(tmp_path / "frames.csv")
    events = [event for event in read_rows(tmp_path / "events.csv") if event["kind"] != "look"]
    assert [int(event["id"]) for event in events] == list(range(len(GAZE_ANGLES_DEG)))
    frame_spans = []
    for event, (_, expected_yaw_deg) in zip(events, GAZE_ANGLES_DEG, strict=True):
        event_rows = [row for row in rows if row["fixation_id"] == event["id"]]
        assert event_rows[0]["time_s"] == event["start_s"]
        assert event_rows[-1]["time_s"] == event["end_s"]
        relative_yaw_deg = float(event["yaw_deg"]) - float(events[0]["yaw_deg"])
        assert relative_yaw_deg == pytest.approx(expected_yaw_deg, abs=5)
        frame_spans.append([int(event_rows[0]["frame"]), int(event_rows[-1]["frame"])])
    angles_deg = np.array([[float(row["pitch_deg"]), float(row["yaw_deg"])] for row in rows])
    assert frame_spans == pytest.approx(detect_reference_spans(angles_deg), abs=1)


def test_blink_splits_fixation(run_cli, tmp_path):
    eyes_open = render_subject((0.5, 0.2))
    eyes_closed = render_subject((0.5, 0.2), closure=1.0)
    write_clip(tmp_path / "blink.mp4", [eyes_open] * 10 + [eyes_closed] * 4 + [eyes_open] * 10)
    assert run_cli("track", "blink.mp4", "--events", "events.csv")[0] == 0
    events = [
        (event["kind"], float(event["start_s"]), float(event["end_s"]))
        for event in read_rows(tmp_path / "events.csv")
        if event["kind"] != "look"
    ]
    assert events == [("fixation", 0, 0.36), ("blink", 0.4, 0.52), ("fixation", 0.56, 0.92)]
