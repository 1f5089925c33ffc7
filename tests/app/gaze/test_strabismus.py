"""Confidence while the eyes are misaligned, and tracking with one eye."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from gazecaps.app.gaze.alignment import EyeAlignmentMonitor
from gazecaps.app.gaze.estimator import EyeState, get_default_estimator, load_estimator
from gazecaps.app.gaze.model_lookup import resolve_model_path
from gazecaps.app.geometry import compute_angle_between_deg
from gazecaps.app.pipeline import Pipeline
from gazecaps.app.results import EyeView, Gaze
from gazecaps.app.sources.frame import Frame

FPS = 30
TYPICAL_DISPARITY_MM = -2.2
NETWORK_ERROR_DEG = 4.0
EYE_INDICES = {"right": 0, "left": 1}


def create_eye_state(disparity_mm, expected_error_deg=NETWORK_ERROR_DEG):
    return EyeState(
        lid_gap_mm=10.0,
        gaze=Gaze(np.array([0.0, 0.0, -1.0]), expected_error_deg),
        eyes_cam_mm=np.zeros((2, 3)),
        crop_offset_mm=0.0,
        is_visible=[True, True],
        iris_disparity_mm=(disparity_mm, 0.0),
        view=EyeView(None, np.eye(3), np.zeros(2), None),
    )


def compute_expected_errors_deg(disparities_mm):
    monitor = EyeAlignmentMonitor()
    return [
        monitor.adjust_gaze(create_eye_state(disparity_mm), index / FPS).expected_error_deg
        for index, disparity_mm in enumerate(disparities_mm)
    ]


def shift_iris(image, face, eye, shift_mm):
    """Return `image` with the iris of the person's eye `eye` moved to the right by `shift_mm`."""
    eye_cam_mm = face.eyes_cam_mm[EYE_INDICES[eye]]
    centre_x, centre_y = face.camera.project_points(eye_cam_mm)
    px_per_mm = face.camera.matrix[0, 0] / eye_cam_mm[2]
    y, x = np.indices(image.shape[:2], np.float32)
    distance = ((x - centre_x) / (11 * px_per_mm)) ** 4 + ((y - centre_y) / (9 * px_per_mm)) ** 4
    source_x = x - shift_mm * px_per_mm * np.exp(-distance)
    return cv2.remap(image, source_x.astype(np.float32), y, cv2.INTER_LINEAR)


@pytest.fixture(scope="module")
def aligned_result(pipeline, portrait):
    return pipeline(Frame(portrait, still=True))


def estimate_gaze(estimator, result, image, eye):
    """Return the gaze of the face in `result` with its image replaced, using `eye`."""
    (face,) = result.faces
    heads = [(face.head, face.camera)]
    views = estimator.normalise_faces(image, heads)
    (state,) = estimator.estimate_eye_state(image, heads, views, [eye])
    face = replace(face, gaze=state.gaze, view=state.view, eyes_cam_mm=state.eyes_cam_mm)
    (refined,) = estimator.refine_gaze([replace(result, frame=Frame(image), faces=(face,))])
    return refined.faces[0].gaze


@pytest.mark.parametrize("deviation_mm", [-2.5, 2.5])
def test_expected_error_includes_half_of_deviation_while_it_lasts(deviation_mm):
    aligned = [TYPICAL_DISPARITY_MM] * FPS
    deviated = [TYPICAL_DISPARITY_MM + deviation_mm] * FPS
    errors_deg = compute_expected_errors_deg(aligned + deviated + aligned)
    assert errors_deg[:FPS] == errors_deg[-FPS:] == [NETWORK_ERROR_DEG] * FPS
    expected_deg = np.hypot(NETWORK_ERROR_DEG, 12 / 2)
    assert errors_deg[FPS + 10 : 2 * FPS] == pytest.approx([expected_deg] * 20, abs=0.15)


def test_brief_outliers_and_personal_baseline_do_not_change_expected_error():
    disparities_mm = np.random.default_rng(0).normal(0.0, 0.5, 10 * FPS)
    disparities_mm[100:105] += 4
    assert set(compute_expected_errors_deg(disparities_mm)) == {NETWORK_ERROR_DEG}


def test_large_constant_deviation_raises_expected_error_from_first_frame():
    errors_deg = compute_expected_errors_deg([TYPICAL_DISPARITY_MM - 6] * 300 * FPS)
    assert min(errors_deg) > 8


def test_realignment_after_initial_deviation_is_not_a_misalignment():
    disparities_mm = [TYPICAL_DISPARITY_MM - 2.6] * FPS + [TYPICAL_DISPARITY_MM] * FPS
    assert set(compute_expected_errors_deg(disparities_mm)[FPS:]) == {NETWORK_ERROR_DEG}


def test_disparity_is_ignored_in_unclear_images():
    state = create_eye_state(TYPICAL_DISPARITY_MM - 6, expected_error_deg=10.0)
    assert EyeAlignmentMonitor().adjust_gaze(state, 0.0) is state.gaze


@pytest.mark.parametrize("model_name", ["fast", "paper"])
@pytest.mark.parametrize(("eye", "other_eye"), [("left", "right"), ("right", "left")])
def test_chosen_eye_alone_determines_gaze(aligned_result, portrait, model_name, eye, other_eye):
    estimator = load_estimator(resolve_model_path(model_name))

    def measure_change_deg(shifted_eye, used_eye):
        image = shift_iris(portrait, aligned_result.faces[0], shifted_eye, 3.6)
        before = estimate_gaze(estimator, aligned_result, portrait, used_eye)
        after = estimate_gaze(estimator, aligned_result, image, used_eye)
        return compute_angle_between_deg(before.direction_cam, after.direction_cam)

    assert measure_change_deg(other_eye, "both") > 3
    assert measure_change_deg(other_eye, eye) < 1
    assert measure_change_deg(eye, eye) > 6


def test_stored_crop_reproduces_one_eye_features(aligned_result, portrait):
    estimator = get_default_estimator()
    heads = [(face.head, face.camera) for face in aligned_result.faces] * 2
    views = estimator.normalise_faces(portrait, heads)
    binocular, monocular = estimator.estimate_eye_state(portrait, heads, views, ["both", "left"])
    view = monocular.view
    _, features = estimator.predict_from_crops(view.image[None], view.head_rad[None])
    np.testing.assert_allclose(features[0], view.features, atol=1e-3)
    assert (binocular.view.eye, view.eye) == ("both", "left")
    assert monocular.iris_disparity_mm is None
    np.testing.assert_allclose(monocular.eyes_cam_mm, binocular.eyes_cam_mm, atol=1e-3)


def test_pipeline_lowers_confidence_while_one_eye_deviates(aligned_result, portrait):
    deviated_image = shift_iris(portrait, aligned_result.faces[0], "left", -3.6)
    images = [portrait] * 15 + [deviated_image] * 15 + [portrait] * 5
    frames = [Frame(image, index=index, time_s=index / FPS) for index, image in enumerate(images)]
    results = Pipeline().process_frames(frames)
    confidences = [result.faces[0].gaze.confidence for result in results]
    assert confidences[29] < confidences[14] - 0.15
    assert confidences[-1] == pytest.approx(confidences[14], abs=0.03)
