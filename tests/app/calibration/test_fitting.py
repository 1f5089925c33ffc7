"""Profile fitting, on simulated gaze."""

from dataclasses import replace

import numpy as np
import pytest

from gazecaps.app.calibration.day_count import estimate_day_count
from gazecaps.app.calibration.samples import MAX_SAMPLES
from gazecaps.app.calibration.screen_fit import ScreenPrior
from gazecaps.app.calibration.targets import SampleCollector, TargetTrajectory, split_trajectories
from gazecaps.app.errors import CalibrationError
from gazecaps.app.geometry import compute_angle_between_deg
from gazecaps.app.results import Result
from gazecaps.app.sources.frame import Frame
from tests.app.calibration.simulation import (
    EYES_CAM_MM,
    GRID_PX,
    SCREEN_MM,
    SCREEN_PX,
    build_samples,
    fit_simulated_profile,
    measure_error_deg,
    simulate_face,
    simulate_samples,
)


@pytest.mark.parametrize("seed", range(8))
def test_ray_intersection_inverts_pixel_to_camera_mapping(seed):
    rng = np.random.default_rng(seed)
    screen = ScreenPrior(SCREEN_PX, SCREEN_MM, "bottom-left").build_screen(rng.normal(0, 1, 7))
    point_px = rng.uniform(-500, 2500, 2)
    direction_cam = screen.pixels_to_cam_mm(point_px) - EYES_CAM_MM
    assert screen.intersect_ray(EYES_CAM_MM, direction_cam) == pytest.approx(point_px, abs=1e-6)
    assert screen.intersect_ray(EYES_CAM_MM, -direction_cam) is None


@pytest.mark.parametrize("seed", range(5))
def test_gaze_bias_is_removed_at_other_head_positions(seed):
    rng = np.random.default_rng(seed)
    bias_deg = rng.normal(0, 3, 2)
    profile = fit_simulated_profile(simulate_samples(GRID_PX, bias_deg=bias_deg, rng=rng))
    baseline_deg = measure_error_deg(profile, bias_deg=bias_deg)
    assert baseline_deg < 1.3
    assert profile.quality.same_day_accuracy_deg < 3
    for shift_mm in ((100, 0, 0), (-100, 0, 0), (0, 0, 100)):
        error_deg = measure_error_deg(
            profile, eyes_cam_mm=EYES_CAM_MM + shift_mm, bias_deg=bias_deg
        )
        assert error_deg < baseline_deg + 1


@pytest.mark.parametrize("camera_at", ["top", "bottom", "bottom-left"])
def test_camera_position_is_estimated(camera_at):
    screen = ScreenPrior(SCREEN_PX, SCREEN_MM, camera_at).build_screen()
    samples = simulate_samples(GRID_PX, screen=screen, bias_deg=(1, 1))
    profile = fit_simulated_profile(samples, camera_at=None)
    assert profile.quality.camera_at == camera_at
    eyes_cam_mm = EYES_CAM_MM + np.array([0, 0, 100])
    assert measure_error_deg(profile, screen, eyes_cam_mm, bias_deg=(1, 1)) < 1


@pytest.mark.parametrize("reported_mm", [None, (600.0, 338.0), (240.0, 135.0)])
def test_wrong_or_unknown_screen_size_is_estimated(reported_mm):
    profile = fit_simulated_profile(simulate_samples(GRID_PX), reported_mm)
    width_mm = np.linalg.norm(profile.screen.steps_cam_mm[0]) * SCREEN_PX[0]
    assert width_mm == pytest.approx(380, rel=0.08)
    assert measure_error_deg(profile) < 1.2


def test_outlier_targets_are_rejected():
    gaze_px = GRID_PX.copy()
    gaze_px[[0, 9]] = GRID_PX[[11, 2]]
    profile = fit_simulated_profile(simulate_samples(GRID_PX, gaze_px))
    assert profile.quality.outlier_count == 2
    assert measure_error_deg(profile) < 1.2


def simulate_postures(rng, max_droop_deg):
    """Return samples of the grid at four head pitches, with a random eyelid droop."""
    faces = []
    for head_pitch_rad in np.radians([-12, -4, 4, 12]):
        for target_px in GRID_PX:
            droop_deg = int(rng.integers(-max_droop_deg, max_droop_deg + 1))
            faces.append(
                simulate_face(
                    target_px, rng=rng, head_pitch_rad=head_pitch_rad, droop_deg=droop_deg
                )
            )
    return build_samples(faces, np.tile(GRID_PX, (4, 1)))


@pytest.mark.parametrize("seed", range(3))
def test_appearance_term_reduces_error_and_decays_outside_calibrated_range(seed):
    profile = fit_simulated_profile(simulate_postures(np.random.default_rng(seed), 3))
    assert measure_error_deg(profile, droop_deg=3) < 1

    extreme_face = simulate_face(GRID_PX[4], droop_deg=12)
    mean_view = replace(extreme_face.view, features=profile.correction.mean_features)
    extreme_cam = profile.correct_face(extreme_face).gaze.direction_cam
    mean_cam = profile.correct_face(replace(extreme_face, view=mean_view)).gaze.direction_cam
    assert compute_angle_between_deg(extreme_cam, mean_cam) < 3


@pytest.mark.parametrize("seed", range(3))
def test_constant_appearance_adds_no_error(seed):
    profile = fit_simulated_profile(simulate_postures(np.random.default_rng(seed), 0))
    assert measure_error_deg(profile) < 0.6


def test_sample_limit_drops_oldest_clicks_and_keeps_some_targets():
    grid_faces = [simulate_face(target_px) for target_px in GRID_PX]
    targets = build_samples(grid_faces * 100, np.tile(GRID_PX, (100, 1)))
    clicks = build_samples(grid_faces[:1] * 1800, np.tile(GRID_PX[0], (1800, 1)), is_click=True)
    limited = (targets + clicks + clicks[np.arange(7)]).limit_sample_count()
    assert len(limited) == MAX_SAMPLES
    assert (~limited.is_click).sum() == MAX_SAMPLES // 4
    assert limited.segment_id[limited.is_click].tolist() == list(range(1507, 3007))


@pytest.mark.parametrize("is_click", [False, True])
def test_sample_limit_is_shared_equally_among_days(is_click):
    day_ordinals = np.repeat([1, 2, 3, 4], [1500, 20, 900, 3000])
    samples = simulate_samples(GRID_PX)[np.zeros(len(day_ordinals), int)]
    samples = replace(
        samples, day_ordinal=day_ordinals, is_click=np.full(len(day_ordinals), is_click)
    )
    limited = samples.limit_sample_count()
    assert np.bincount(limited.day_ordinal)[1:].tolist() == [660, 20, 660, 660]


def test_accuracy_on_other_days_approaches_same_day_accuracy_with_more_days():
    samples = simulate_samples(np.tile(GRID_PX, (4, 1)))
    one_day, four_days = (
        fit_simulated_profile(replace(samples, day_ordinal=np.repeat(days, 12))).quality
        for days in ([1, 1, 1, 1], [1, 2, 3, 4])
    )
    assert one_day.accuracy_deg == pytest.approx(3.5, abs=0.1)
    assert one_day.same_day_accuracy_deg == pytest.approx(2.4, abs=0.1)
    assert four_days.accuracy_deg == four_days.same_day_accuracy_deg
    assert "on other days, 2.4°" in str(one_day)


def test_poor_result_is_judged_by_same_day_accuracy():
    quality = fit_simulated_profile(simulate_samples(GRID_PX)).quality
    assert not replace(quality, accuracy_deg=6.0, same_day_accuracy_deg=4.9).is_poor
    assert replace(quality, accuracy_deg=6.0, same_day_accuracy_deg=5.1).is_poor


def test_day_with_one_segment_counts_as_fraction():
    samples = replace(simulate_samples(GRID_PX), day_ordinal=np.array([1] * 11 + [2]))
    assert estimate_day_count(samples) == pytest.approx(1 + 1 / 9)


def test_day_count_of_undated_samples_is_estimated_from_lighting():
    samples = simulate_samples(np.tile(GRID_PX, (2, 1)))
    assert estimate_day_count(samples) == 1
    images = samples.image.copy()
    images[:, :, :56] = np.repeat([20, 40, 80, 160], 6)[:, None, None, None]
    images[:, :, 56:] = np.tile([7, 15, 30, 60, 120, 240], 4)[:, None, None, None]
    assert estimate_day_count(replace(samples, image=images)) == 24 / 8


def compute_pursuit_point_px(time_s):
    return np.transpose([np.sin(1.3 * time_s), np.cos(0.9 * time_s)]) * 400 + (960, 540)


def simulate_pursuit(lag_s, speed=1.0):
    """Return a collector with ten seconds of gaze that lags a moving target, and its trajectory."""
    collector = SampleCollector()
    rng = np.random.default_rng(0)
    times_s = np.arange(300) / 30
    for time_s in times_s:
        face = simulate_face(compute_pursuit_point_px(speed * (time_s - lag_s)), rng=rng)
        collector.write(Result(Frame(None, time_s=time_s), None, (face,), {}, primary_id=0))
    return collector, TargetTrajectory(times_s, compute_pursuit_point_px(speed * times_s))


@pytest.mark.parametrize("lag_s", [0.0, 0.14, 0.5])
def test_lag_behind_moving_target_is_estimated(lag_s):
    collector, trajectory = simulate_pursuit(lag_s)
    samples, _ = collector.extract_samples([trajectory])
    assert collector.lag_s == pytest.approx(lag_s, abs=0.03)
    assert len(samples) > 260


@pytest.mark.parametrize("lag_s", [-0.6, 1.3])
def test_lag_outside_search_range_is_rejected(lag_s):
    collector, trajectory = simulate_pursuit(lag_s)
    with pytest.raises(CalibrationError, match=r"lag between -0\.3 and 1\.0 s"):
        collector.extract_samples([trajectory])


def test_insignificant_minimum_at_end_of_search_range_gives_default_lag():
    collector, trajectory = simulate_pursuit(-2.0, speed=0.1)
    collector.extract_samples([trajectory])
    assert collector.lag_s == 0.12


def test_repeated_frames_give_no_samples():
    collector = SampleCollector()
    face = simulate_face(GRID_PX[0])
    for index in range(20):
        frame = Frame(None, time_s=index / 10, repeated=index % 5 != 0)
        collector.write(Result(frame, None, (face,), {}, primary_id=0))
    trajectory = TargetTrajectory(np.array([0.0, 2.0]), GRID_PX[[0, 0]])
    samples, _ = collector.extract_samples([trajectory])
    assert len(samples) == 3  # At 0.5, 1.0 and 1.5 s.


@pytest.mark.parametrize("rate_hz", [1, 60])
def test_static_target_log_splits_at_each_jump_at_any_rate(rate_hz):
    time_s = np.arange(0, 4, 1 / rate_hz)
    points_px = GRID_PX[time_s.astype(int) * 3]
    points_px[time_s >= 3] = np.nan
    trajectories = split_trajectories(time_s, points_px, SCREEN_PX[0])
    spans_s = [(trajectory.time_s[0], trajectory.time_s[-1]) for trajectory in trajectories]
    assert spans_s == [(0, 1), (1, 2), (2, 3)]
    assert not any(trajectory.is_moving for trajectory in trajectories)


DIAGONAL_PX = np.arange(9)[:, None] * np.array([200.0, 110])


@pytest.mark.parametrize(
    ("targets_px", "gaze_px", "message"),
    [
        (GRID_PX[:0], None, "No face"),
        (np.tile(GRID_PX[:4], (3, 1)), None, "Too few targets"),
        (DIAGONAL_PX, None, "on one line"),
        (GRID_PX, GRID_PX[[4] * 12], "did not follow"),
        (GRID_PX, (SCREEN_PX[0], 0) + GRID_PX * (-1, 1), "mirrored"),
        (GRID_PX, (0, SCREEN_PX[1]) + GRID_PX * (1, -1), "y is counted from the bottom"),
        (GRID_PX, SCREEN_PX - GRID_PX, "mirrored.*must count from the top"),
        (GRID_PX, (GRID_PX / SCREEN_PX)[:, ::-1] * SCREEN_PX, "x and y are swapped"),
        (GRID_PX / SCREEN_PX * 100, GRID_PX, "not percentages"),
        (np.tile(GRID_PX, (2, 1)), np.tile(GRID_PX * (1, 0), (2, 1)), "targets vertically"),
        (GRID_PX * (1, 0.2), GRID_PX, "y_px, which is implausible"),
        (GRID_PX * 0.17, GRID_PX, "implausible screen"),
    ],
)
def test_invalid_samples_are_rejected_with_cause(targets_px, gaze_px, message):
    with pytest.raises(CalibrationError, match=message):
        fit_simulated_profile(simulate_samples(targets_px, gaze_px), camera_at=None)
