"""Pose propagation by optical flow, and skipping of the mesh."""

import cv2
import numpy as np
import pytest

from gazecaps.app.geometry import angles_to_rotation, compute_angle_between_deg, rotation_to_angles
from gazecaps.app.geometry.camera import FieldOfView
from gazecaps.app.geometry.head import estimate_head
from gazecaps.app.pipeline import Pipeline
from gazecaps.app.sources.frame import Frame
from gazecaps.app.tracking import mesh
from gazecaps.app.tracking.config import DEFAULT_CONFIG
from gazecaps.app.tracking.detection_scheduler import find_faces
from gazecaps.app.tracking.flow import HeadMotionEstimator
from gazecaps.export.assets.demo_clip import load_demo_portrait, render_frame
from tests.helpers import detect_faces, get_gaze_angles_deg

CAMERA = FieldOfView().build_camera(640, 480)


@pytest.fixture
def mesh_calls(monkeypatch):
    """A list that gains one item for each run of the mesh network."""
    calls = []
    network = mesh._load_network()

    def record_call():
        calls.append(None)
        return network

    monkeypatch.setattr(mesh, "_load_network", record_call)
    return calls


def track_images(pipeline, images):
    """Track `images` as a video at 30 FPS, and return the faces of each."""
    frames = (Frame(image, "clip", index, index / 30) for index, image in enumerate(images))
    return [pipeline(frame).faces for frame in frames]


def estimate_head_motion(first_image, second_image):
    """Return the head in `first_image`, and its motion to `second_image`."""
    head = estimate_head(find_faces(first_image)[0].landmarks_px, CAMERA)
    estimator = HeadMotionEstimator(CAMERA, DEFAULT_CONFIG)
    estimator.set_reference(first_image, head, reset_view=True)
    return head, estimator.estimate_motion(second_image)


@pytest.mark.parametrize("seed", range(6))
def test_flow_recovers_translation_roll_and_scale(portrait, seed):
    parameters = np.random.default_rng(seed).uniform(-1, 1, 4) * (5, 5, 2, 0.02)
    *translation_px, roll_deg, scale_change = parameters
    warp = cv2.getRotationMatrix2D((319.5, 239.5), -roll_deg, 1 + scale_change)
    warp[:, 2] += translation_px

    head, motion = estimate_head_motion(portrait, cv2.warpAffine(portrait, warp, (640, 480)))
    moved_head = head.apply_rigid_motion(motion.rotation_cam, motion.translation_cam_mm)
    expected_px = CAMERA.project_points(head.eyes_cam_mm) @ warp[:, :2].T + warp[:, 2]
    assert CAMERA.project_points(moved_head.eyes_cam_mm) == pytest.approx(expected_px, abs=0.4)
    angles_deg = np.degrees(rotation_to_angles(motion.rotation_cam))
    assert angles_deg[2] == pytest.approx(roll_deg, abs=0.3)


@pytest.mark.parametrize("pitch_yaw_deg", [(2, 0), (0, -2), (-1.5, 1.5)])
def test_flow_recovers_pitch_and_yaw(pitch_yaw_deg):
    subject = load_demo_portrait(400)
    rotation = angles_to_rotation(*np.radians(pitch_yaw_deg), 0.0)
    first_image = render_frame(subject, subject.head[0], subject.gaze[0])
    second_image = render_frame(subject, rotation @ subject.head[0], subject.gaze[0])
    _, motion = estimate_head_motion(first_image, second_image)
    angles_deg = np.degrees(rotation_to_angles(motion.rotation_cam))
    assert angles_deg[:2] == pytest.approx(pitch_yaw_deg, abs=0.8)


def test_mesh_skipping_preserves_gaze_and_pose(demo_frames, mesh_calls):
    results = list(map(Pipeline(), demo_frames[:120]))
    assert len(mesh_calls) < 30
    exact_results = list(map(Pipeline(exact=True), demo_frames[:120]))
    assert len(mesh_calls) > 130
    for result, exact_result in zip(results, exact_results, strict=True):
        face = result.faces[0]
        expected = exact_result.faces[0]
        assert compute_angle_between_deg(face.gaze.direction_cam, expected.gaze.direction_cam) < 1.5
        assert compute_angle_between_deg(face.cam_from_head, expected.cam_from_head).max() < 2


def test_mesh_runs_more_often_at_low_gaze_confidence(pipeline, portrait, mesh_calls):
    blurred_eyes = portrait.copy()
    blurred_eyes[175:225, 245:395] = cv2.blur(portrait, (19, 19))[175:225, 245:395]
    assert track_images(pipeline, [blurred_eyes] * 60)[-1][0].gaze.confidence < 0.5
    low_confidence_call_count = len(mesh_calls)
    mesh_calls.clear()
    track_images(pipeline, [portrait] * 60)
    assert low_confidence_call_count > 1.5 * len(mesh_calls)


def test_mesh_is_not_skipped_at_45_degrees_yaw(pipeline, mesh_calls):
    subject = load_demo_portrait(400)
    rotation = angles_to_rotation(0.0, np.radians(45), 0.0)
    image = render_frame(subject, rotation @ subject.head[0], rotation @ subject.gaze[0])
    mesh_calls.clear()
    assert all(track_images(pipeline, [image] * 20))
    assert len(mesh_calls) >= 20


def test_removed_face_is_lost_on_same_frame(pipeline, portrait):
    blank_image = np.full_like(portrait, 120)
    scrambled_image = np.roll(portrait, (240, 320), (0, 1))
    for last_image in (blank_image, scrambled_image):
        faces_by_frame = track_images(pipeline, [portrait] * 3 + [last_image])
        assert [len(faces) for faces in faces_by_frame] == [1, 1, 1, 0]


def test_displaced_face_is_refitted_on_same_frame(pipeline, portrait):
    displaced_image = np.roll(portrait, 45, axis=1)
    (face,) = track_images(pipeline, [portrait] * 3 + [displaced_image])[-1]
    (expected,) = detect_faces(pipeline, displaced_image)
    assert face.origin_cam_mm[:2] == pytest.approx(expected.origin_cam_mm[:2], abs=2)


def test_reused_input_buffer_gives_same_gaze(pipeline, demo_frames):
    images = [frame.image for frame in demo_frames[25:45]]

    def copy_into_one_buffer():
        buffer = np.empty_like(images[0])
        for image in images:
            np.copyto(buffer, image)
            yield buffer

    (face,) = track_images(pipeline, copy_into_one_buffer())[-1]
    (expected,) = track_images(pipeline, images)[-1]
    assert np.array_equal(get_gaze_angles_deg(face), get_gaze_angles_deg(expected))
