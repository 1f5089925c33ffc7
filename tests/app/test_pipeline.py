"""Physical properties of the whole pipeline's results."""

import subprocess
import sys

import cv2
import numpy as np
import pytest

from gazecaps.app.geometry import angles_to_direction, compute_angle_between_deg, rotation_to_angles
from gazecaps.app.geometry.camera import FieldOfView
from gazecaps.app.outputs.overlay import OverlayLayer, annotate_frame
from gazecaps.app.pipeline import Pipeline
from gazecaps.app.sources.frame import Frame
from gazecaps.export.assets.demo_clip import FPS, GAZE_ANGLES_DEG, load_demo_portrait, render_frame
from tests.helpers import detect_faces, get_gaze_angles_deg, read_rows

IMPORT_CHECK_SCRIPT = """
import os, sys
os.environ["ORT_DISABLE_TELEMETRY"] = "0"
from gazecaps.app.pipeline import Pipeline
Pipeline()
print(os.environ["ORT_DISABLE_TELEMETRY"], {"torch", "PyQt6"} & set(sys.modules))
"""


def test_gaze_changes_match_demo_clip_labels(pipeline, demo_frames):
    results = [pipeline(frame) for frame in demo_frames]
    assert {face.face_id for result in results for face in result.faces} == {0}
    angles_deg = np.array([get_gaze_angles_deg(result.faces[0]) for result in results[20::FPS]])
    # A constant offset is specific to the person, so only the changes are compared.
    assert angles_deg - angles_deg[0] == pytest.approx(np.array(GAZE_ANGLES_DEG), abs=7)


@pytest.mark.parametrize("mirrored", [False, True])
def test_gaze_matches_labels_of_real_photographs(data_directory, mirrored):
    for label in read_rows(data_directory / "labelled/labels.csv"):
        pipeline = Pipeline(lens=FieldOfView(float(label["fov_deg"])))
        image = cv2.imread(str(data_directory / "labelled" / label["file"]))
        (face,) = detect_faces(pipeline, image[:, ::-1] if mirrored else image)
        yaw_deg = float(label["yaw_deg"]) * (-1 if mirrored else 1)
        expected_cam = angles_to_direction(*np.radians([float(label["pitch_deg"]), yaw_deg]))
        assert compute_angle_between_deg(face.gaze.direction_cam, expected_cam) < 12


def test_mirroring_negates_yaw_and_keeps_pitch(pipeline, demo_frames):
    image = demo_frames[80].image
    (face,) = detect_faces(pipeline, image)
    (mirrored_face,) = detect_faces(pipeline, image[:, ::-1])
    expected_deg = get_gaze_angles_deg(face) * (1, -1)
    assert get_gaze_angles_deg(mirrored_face) == pytest.approx(expected_deg, abs=3)


def test_image_rotation_rotates_head_and_gaze(pipeline, demo_frames):
    image = demo_frames[50].image
    clockwise = cv2.getRotationMatrix2D((319.5, 239.5), -25, 1)
    (face,) = detect_faces(pipeline, image)
    (rotated_face,) = detect_faces(pipeline, cv2.warpAffine(image, clockwise, (640, 480)))

    roll_rad = rotation_to_angles(face.cam_from_head)[2]
    rotated_roll_rad = rotation_to_angles(rotated_face.cam_from_head)[2]
    assert np.degrees(rotated_roll_rad - roll_rad) == pytest.approx(25, abs=2)
    direction_cam = face.gaze.direction_cam
    expected_cam = np.append(clockwise[:, :2] @ direction_cam[:2], direction_cam[2])
    assert compute_angle_between_deg(rotated_face.gaze.direction_cam, expected_cam) < 3


def test_still_image_result_is_independent_of_previous_image(pipeline, demo_frames):
    (first,) = detect_faces(pipeline, demo_frames[50].image)
    detect_faces(pipeline, demo_frames[140].image)
    (second,) = detect_faces(pipeline, demo_frames[50].image)
    np.testing.assert_equal(get_gaze_angles_deg(second), get_gaze_angles_deg(first))


@pytest.mark.parametrize("shape", [(1, 1), (3, 2000), (480, 640)])
def test_blank_image_has_no_faces(pipeline, shape):
    assert detect_faces(pipeline, np.zeros((*shape, 3), np.uint8)) == ()


@pytest.mark.parametrize("fov_deg", [5, 150])
def test_extreme_field_of_view_gives_finite_drawable_result(portrait, fov_deg):
    frame = Frame(portrait[150:350, 235:405].copy(), still=True)
    result = Pipeline(lens=FieldOfView(fov_deg))(frame)
    assert np.isfinite(result.faces[0].origin_cam_mm).all()
    assert (annotate_frame(result, list(OverlayLayer)) != frame.image).any()


def test_blur_lowers_confidence(pipeline, portrait):
    (sharp_face,) = detect_faces(pipeline, portrait)
    (blurred_face,) = detect_faces(pipeline, cv2.blur(portrait, (8, 8)))
    assert 0 < blurred_face.gaze.confidence < sharp_face.gaze.confidence < 1


def test_occluded_eyes_give_no_gaze(pipeline, portrait):
    occluded = portrait.copy()
    skin_patch = portrait[225:260, 250:285]
    occluded[182:220, 240:400] = cv2.resize(skin_patch, (160, 38))
    (face,) = detect_faces(pipeline, occluded)
    assert face.gaze is None


@pytest.fixture(scope="module")
def render_eyelids():
    """A function that renders the demo portrait with an eyelid closure from 0 to 1."""
    subject = load_demo_portrait(400)
    return lambda closure: render_frame(subject, subject.head[0], subject.gaze[0], closure)


def test_closed_eyes_give_blink_and_no_gaze(pipeline, render_eyelids):
    faces = [detect_faces(pipeline, render_eyelids(closure))[0] for closure in (0, 0.5, 1)]
    assert faces[0].eye_openness > faces[1].eye_openness > faces[2].eye_openness
    assert [face.blink for face in faces] == [False, False, True]
    assert faces[2].gaze is None


def test_sudden_partial_closure_is_blink_until_it_persists(pipeline, render_eyelids):
    images = [render_eyelids(0)] * 2 + [render_eyelids(0.55)] * 20
    frames = [Frame(image, "clip", index, index / 30) for index, image in enumerate(images)]
    faces = [pipeline(frame).faces[0] for frame in frames]
    checked_faces = [faces[1], faces[2], faces[-1]]
    assert [face.blink for face in checked_faces] == [False, True, False]
    assert [face.gaze is None for face in checked_faces] == [False, True, False]


def test_pipeline_disables_telemetry_and_imports_neither_torch_nor_qt(request):
    command = [sys.executable, "-c", IMPORT_CHECK_SCRIPT]
    output = subprocess.check_output(command, cwd=request.config.rootpath)
    assert output.split() == [b"1", b"set()"]
