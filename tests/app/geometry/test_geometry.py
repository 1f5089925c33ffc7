"""Angle conversions, head pose estimation and crop normalisation."""

import cv2
import numpy as np
import pytest

from gazecaps.app.gaze.normalise import EYES_CROP, FACE_CROP, normalise_face
from gazecaps.app.geometry import (
    angles_to_direction,
    angles_to_rotation,
    compute_angle_between_deg,
    direction_to_angles,
    fit_similarity,
    rotation_to_angles,
)
from gazecaps.app.geometry.camera import Camera, FieldOfView
from gazecaps.app.geometry.head import EYE_CORNERS, Head, estimate_head, load_mean_face_mm

CAMERA = FieldOfView(60).build_camera(640, 480)
FISHEYE_COEFFICIENTS = np.array([-0.05, 0.02, -0.01, 0.002])
for_each_seed = pytest.mark.parametrize("seed", range(12))


def generate_random_head(seed):
    rng = np.random.default_rng(seed)
    rotation = angles_to_rotation(*rng.uniform(-0.5, 0.5, 3))
    position_mm = rng.uniform((-150, -90, 450), (150, 60, 900))
    landmarks_mm = load_mean_face_mm() @ rotation.T + position_mm
    return Head(rotation, landmarks_mm[EYE_CORNERS].mean(1), load_mean_face_mm())


def test_angle_conversions_round_trip():
    angles = np.random.default_rng(0).uniform(-1.5, 1.5, (500, 3))
    directions = angles_to_direction(*angles.T[:2])
    rotations = angles_to_rotation(*angles.T)
    assert direction_to_angles(directions) == pytest.approx(angles[:, :2])
    assert rotation_to_angles(rotations) == pytest.approx(angles)
    assert np.linalg.det(rotations) == pytest.approx(1)
    assert rotations @ (0, 0, -1) == pytest.approx(directions)


def test_positive_roll_is_clockwise_in_image():
    x_axis = angles_to_rotation(0.0, 0.0, 0.3)[:, 0]
    assert x_axis[1] > 0


@for_each_seed
def test_fit_similarity_recovers_scale_and_rotation(seed):
    rng = np.random.default_rng(seed)
    points = rng.normal(size=(9, 3))
    expected_rotation = angles_to_rotation(*rng.uniform(-3, 3, 3))
    scale, rotation = fit_similarity(points, 2.5 * points @ expected_rotation.T + 7)
    assert scale == pytest.approx(2.5)
    assert rotation == pytest.approx(expected_rotation)

    _, rotation_for_reflection = fit_similarity(points, points * (-1, 1, 1))
    assert np.linalg.det(rotation_for_reflection) == pytest.approx(1)


@for_each_seed
def test_estimate_head_recovers_pose_off_axis(seed):
    expected = generate_random_head(seed)
    origin = expected.origin_cam_mm
    # The mesh gives depth along the line of sight, in the pixels of its crop.
    depths_mm = (expected.landmarks_cam_mm - origin) @ origin / np.linalg.norm(origin)
    depths_px = depths_mm * CAMERA.focal_px[0] / origin[2]
    landmarks_px = np.column_stack([CAMERA.project_points(expected.landmarks_cam_mm), depths_px])

    head = estimate_head(landmarks_px, CAMERA)
    assert compute_angle_between_deg(head.cam_from_head.T, expected.cam_from_head.T).max() < 0.5
    assert head.origin_cam_mm == pytest.approx(origin, rel=0.015, abs=0.1)


@for_each_seed
def test_face_crop_matches_published_normalisation(seed):
    head = generate_random_head(seed)
    landmarks_mm = head.landmarks_cam_mm
    centre_mm = (landmarks_mm[[33, 133, 362, 263]].mean(0) + landmarks_mm[[240, 460]].mean(0)) / 2
    z_axis = centre_mm / np.linalg.norm(centre_mm)
    y_axis = np.cross(z_axis, head.cam_from_head[:, 0])
    y_axis /= np.linalg.norm(y_axis)
    rotation = np.array([np.cross(y_axis, z_axis), y_axis, z_axis])
    virtual_matrix = np.array([[960, 0, 111.5], [0, 960, 111.5], [0, 0, 1]])
    scaling = np.diag([1, 1, 600 / np.linalg.norm(centre_mm)])
    warp = virtual_matrix @ scaling @ rotation @ np.linalg.inv(CAMERA.matrix)
    noise = np.random.default_rng(seed).integers(0, 256, (24, 32, 3), np.uint8)
    image = cv2.resize(noise, (640, 480), interpolation=cv2.INTER_CUBIC)

    view = normalise_face(image, head, CAMERA, FACE_CROP)
    expected = cv2.warpPerspective(image, warp, (224, 224), borderMode=cv2.BORDER_REPLICATE)
    assert view.norm_from_cam == pytest.approx(rotation)
    assert cv2.absdiff(view.image, expected).max() <= 2


@for_each_seed
def test_eyes_crop_centres_each_eye_in_its_half(seed):
    head = generate_random_head(seed)
    image = np.zeros((480, 640, 3), np.uint8)
    for channel, eye_px in enumerate(CAMERA.project_points(head.eyes_cam_mm)):
        distances_px = np.linalg.norm(np.indices((640, 480)).T - eye_px, axis=-1)
        image[..., channel] = 255 * np.exp(-(distances_px**2) / 8)

    view = normalise_face(image, head, CAMERA, EYES_CROP)
    for channel, expected_px in enumerate([(27.5, 23.5), (83.5, 23.5)]):
        moments = cv2.moments(view.image[..., channel])
        centroid_px = np.array([moments["m10"], moments["m01"]]) / moments["m00"]
        assert centroid_px == pytest.approx(expected_px, abs=0.1)
    direction_to_camera = view.norm_from_cam @ -head.origin_cam_mm
    assert direction_to_angles(direction_to_camera) == pytest.approx((0, 0), abs=1e-9)


@pytest.mark.parametrize(
    "camera",
    [
        CAMERA,
        Camera(CAMERA.matrix, np.array([-0.2, 0.05, 0.001, 0.002, 0])),
        Camera(CAMERA.matrix, FISHEYE_COEFFICIENTS, fisheye=True),
    ],
)
def test_unprojection_inverts_projection(camera):
    points = np.random.default_rng(0).uniform((-150, -100, 400), (150, 100, 900), (50, 3))
    rays = camera.unproject_points(camera.project_points(points))
    assert rays == pytest.approx(points / points[:, 2:], abs=1e-4)


@pytest.mark.parametrize(
    "camera", [CAMERA, Camera(CAMERA.matrix, FISHEYE_COEFFICIENTS, fisheye=True)]
)
@pytest.mark.parametrize("angle_deg", [0, 20, 60])
def test_relative_pixel_angle_matches_finite_differences(camera, angle_deg):
    direction = -angles_to_direction(0.0, np.radians(angle_deg))
    pixel = camera.project_points(direction)
    centre, right, below = camera.unproject_points(pixel + np.array([[0, 0], [1, 0], [0, 1]]))
    angles_rad = np.radians(compute_angle_between_deg(centre, np.array([right, below])))
    expected = np.sqrt(angles_rad.prod()) * camera.focal_px[0]
    assert camera.compute_relative_pixel_angle(direction) == pytest.approx(expected, rel=0.005)
