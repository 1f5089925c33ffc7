"""The transactions of `ProfileStore`, on simulated gaze."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import date

import numpy as np
import pytest

from gazecaps.app.calibration.profile import CaptureSettings
from gazecaps.app.calibration.routine import DRIFT_STEPS
from gazecaps.app.calibration.store import ProfileExistsError, ProfileRemovedError, ProfileStore
from gazecaps.app.errors import CalibrationError, ProfileError
from gazecaps.app.geometry.camera import CalibratedLens, Camera
from gazecaps.app.sources.framing import Framing
from tests.app.calibration.simulation import (
    GRID_PX,
    SCREEN_PX,
    StubEstimator,
    build_context,
    build_samples,
    measure_error_deg,
    simulate_face,
    simulate_samples,
)

ESTIMATOR = StubEstimator()
DRIFT_TARGETS_PX = np.array([step.position for step in DRIFT_STEPS]) * SCREEN_PX
DRIFTED_BIAS_DEG = (6, 2)
"""5° from the simulation's default bias."""


@pytest.fixture
def store():
    return ProfileStore()


@pytest.fixture
def profile(store):
    return create_profile(store, "Ann")


def create_profile(store, name, overwrite=False, **face_options):
    samples = simulate_samples(GRID_PX, **face_options)
    result = store.fit_calibration(samples, build_context(name), ESTIMATOR)
    return store.save_calibration(result, ESTIMATOR, overwrite)


def fit_extension(store, samples):
    return store.fit_calibration(samples, build_context("Ann"), ESTIMATOR, add=True)


def simulate_clicks(click_count, **face_options):
    samples = simulate_samples(GRID_PX[:click_count], **face_options)
    return replace(samples, is_click=np.full(click_count, True))


def correct_drift(store, profile, gaze_px=DRIFT_TARGETS_PX, bias_deg=DRIFTED_BIAS_DEG):
    faces = [profile.correct_face(simulate_face(point, bias_deg=bias_deg)) for point in gaze_px]
    samples = build_samples(faces, DRIFT_TARGETS_PX[: len(faces)])
    return store.correct_drift(profile, samples, faces)


def read_stored_files(home_directory):
    return {path.name: path.read_bytes() for path in home_directory.glob("profiles/*")}


def test_both_accuracies_are_stored(store, profile):
    assert profile.quality.accuracy_deg > profile.quality.same_day_accuracy_deg
    assert store.load_profile("Ann").quality == profile.quality


def test_day_of_each_sample_is_stored(store, profile):
    assert profile.latest_day is None
    day = date(2026, 3, 4)
    samples = replace(simulate_samples(GRID_PX), day_ordinal=np.full(12, day.toordinal()))
    store.save_calibration(fit_extension(store, samples), ESTIMATOR)
    assert store.load_profile("Ann").latest_day == day
    assert store.load_samples(profile).day_ordinal.tolist() == [0] * 12 + [day.toordinal()] * 12


def test_concurrent_extensions_keep_all_samples(store, profile):
    results = [fit_extension(store, simulate_samples(GRID_PX[:count])) for count in (9, 10, 11)]
    with ThreadPoolExecutor() as executor:
        list(executor.map(lambda result: store.save_calibration(result, ESTIMATOR), results))
    assert len(store.load_samples(profile)) == 12 + 9 + 10 + 11
    assert store.load_profile("Ann").quality.target_count == 12 + 9 + 10 + 11


def test_clicks_keep_samples_that_were_added_after_loading(store, profile):
    store.save_calibration(fit_extension(store, simulate_samples(GRID_PX)), ESTIMATOR)
    store.add_click_samples(profile, simulate_clicks(3), ESTIMATOR)
    assert len(store.load_samples(profile)) == 12 + 12 + 3


def test_new_calibration_does_not_replace_profile_created_during_fit(store):
    result = store.fit_calibration(simulate_samples(GRID_PX), build_context("ANN"), ESTIMATOR)
    create_profile(store, "Ann")
    with pytest.raises(ProfileExistsError):
        store.save_calibration(result, ESTIMATOR)


@pytest.mark.parametrize("is_recalibrated", [False, True])
def test_no_transaction_restores_erased_profile(store, profile, home_directory, is_recalibrated):
    extension = fit_extension(store, simulate_samples(GRID_PX))
    assert store.delete_profile("ann")
    if is_recalibrated:
        create_profile(store, "Ann", droop_deg=1)
    expected_files = read_stored_files(home_directory)
    assert len(expected_files) == (2 if is_recalibrated else 0)

    for run_transaction in (
        lambda: store.save_calibration(extension, ESTIMATOR),
        lambda: store.add_click_samples(profile, simulate_clicks(1), ESTIMATOR),
        lambda: store.refit_profile(profile, ESTIMATOR),
        lambda: correct_drift(store, profile),
        lambda: store.undo_drift(profile, ESTIMATOR),
    ):
        with pytest.raises(ProfileRemovedError):
            run_transaction()
    assert read_stored_files(home_directory) == expected_files


def test_drift_correction_removes_offset_and_can_be_undone(store, profile):
    assert measure_error_deg(profile, bias_deg=DRIFTED_BIAS_DEG) > 4
    correct_drift(store, profile)
    corrected = store.load_profile("Ann")
    assert measure_error_deg(corrected, bias_deg=DRIFTED_BIAS_DEG) < 1

    store.undo_drift(corrected, ESTIMATOR)
    reverted = store.load_profile("Ann")
    assert reverted.correction.offset_rad == pytest.approx(profile.correction.offset_rad)
    with pytest.raises(ProfileError, match="no drift correction"):
        store.undo_drift(reverted, ESTIMATOR)


@pytest.mark.parametrize(
    ("gaze_px", "bias_deg", "message"),
    [
        (np.array([[1360.0, 540]] * 3), (3, -2), "did not follow"),
        (DRIFT_TARGETS_PX[[0, 1, 1]], (3, -2), "did not follow"),
        (DRIFT_TARGETS_PX[:1], (6, 2), "at 1 targets"),
        (DRIFT_TARGETS_PX, (18, -2), "exceeds the limit"),
    ],
)
def test_invalid_drift_measurement_changes_nothing(
    store, profile, home_directory, gaze_px, bias_deg, message
):
    expected_files = read_stored_files(home_directory)
    with pytest.raises(CalibrationError, match=message):
        correct_drift(store, profile, gaze_px, bias_deg)
    assert read_stored_files(home_directory) == expected_files


@pytest.mark.parametrize("click_count", [1, 12])
def test_learnt_clicks_preserve_drift_correction(store, profile, click_count):
    corrected = correct_drift(store, profile)
    clicks = simulate_clicks(click_count, bias_deg=DRIFTED_BIAS_DEG)
    store.add_click_samples(corrected, clicks, ESTIMATOR)
    learnt = store.load_profile("Ann")
    assert learnt.quality.target_count == 12 + click_count
    assert measure_error_deg(learnt, bias_deg=DRIFTED_BIAS_DEG) < 1


def test_added_samples_preserve_drift_correction(store, profile):
    correct_drift(store, profile)
    samples = simulate_samples(GRID_PX, bias_deg=DRIFTED_BIAS_DEG)
    extended = store.save_calibration(fit_extension(store, samples), ESTIMATOR)
    assert measure_error_deg(extended, bias_deg=DRIFTED_BIAS_DEG) < 1


def test_undo_of_wrong_drift_correction_keeps_later_clicks(store, profile):
    corrected = correct_drift(store, profile)
    learnt = store.add_click_samples(corrected, simulate_clicks(12), ESTIMATOR)
    reverted = store.undo_drift(learnt, ESTIMATOR)
    assert reverted.quality.target_count == 24
    assert measure_error_deg(reverted) < 1


def test_capture_settings_and_fisheye_lens_are_stored(store):
    capture = CaptureSettings(Framing((10, 20, 480, 640), 90, mirror=True), "left", (1280, 720))
    context = build_context("Ann")
    camera = Camera(context.lens.calibrated_camera.matrix, np.array([0.1, 0, 0, 0]), fisheye=True)
    lens = CalibratedLens(camera, (640, 480))
    context = replace(context, device="Webcam", lens=lens, capture=capture)
    result = store.fit_calibration(simulate_samples(GRID_PX), context, ESTIMATOR)
    store.save_calibration(result, ESTIMATOR)

    stored = store.add_click_samples(store.load_profile("Ann"), simulate_clicks(1), ESTIMATOR)
    assert stored.capture == capture
    assert stored.camera_size_wh == (1280, 720)
    assert stored.lens.calibrated_camera.fisheye
    with pytest.raises(ProfileError, match="--crop 10,20,480,640 --rotate 90 --mirror, got no"):
        stored.require_capture_settings(Framing(), None)
    with pytest.raises(ProfileError, match="--eye left, got --eye both"):
        stored.require_capture_settings(None, "both")


@pytest.mark.parametrize("name", [".ann", ".", "..", ".ann.partial", "CON", "a/b", "名" * 100])
def test_any_name_is_listed_and_erased(store, home_directory, name):
    create_profile(store, name)
    assert store.list_names() == [name]
    assert not any(file_name.startswith(".") for file_name in read_stored_files(home_directory))
    assert store.delete_profile(name)
    assert read_stored_files(home_directory) == {}


def test_profile_stored_as_hidden_file_is_listed_but_partial_file_is_not(store, home_directory):
    profile = create_profile(store, ".ann")
    directory = home_directory / "profiles"
    for suffix in (".json", ".npz"):
        (directory / f"%2Eann{suffix}").rename(directory / f".ann{suffix}")
    shutil.copy(directory / ".ann.json", directory / "..ann.partial.json")
    assert store.list_names() == [".ann"]
    assert len(store.load_samples(profile)) == 12
    assert store.delete_profile(".Ann")
    assert read_stored_files(home_directory) == {}


@pytest.mark.parametrize("value", [float("nan"), float("inf"), "1", None])
def test_invalid_value_is_reported_with_its_key(store, profile, value):
    path = store.get_path("Ann")
    document = json.loads(path.read_text())
    document["quality"]["accuracy_deg"] = value
    path.write_text(json.dumps(document))
    with pytest.raises(ProfileError, match=r"damaged.*quality\.accuracy_deg"):
        store.load_profile("Ann")
