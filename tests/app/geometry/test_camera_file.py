"""Reading camera calibration files, and tracking through a fisheye lens."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest
import yaml

from gazecaps import GazeTracker
from gazecaps.app.errors import DataError
from gazecaps.app.geometry import compute_angle_between_deg
from gazecaps.app.geometry.camera import CalibratedLens, FieldOfView

CAMERA = FieldOfView(60).build_camera(640, 480)
MATRIX = CAMERA.matrix.tolist()
COEFFICIENTS = [-0.2, 0.05, 1e-05, 0.002, 0.0]
ROS_FIELDS = {
    "image_width": 640,
    "image_height": 480,
    "camera_name": "webcam",
    "camera_matrix": {"rows": 3, "cols": 3, "data": CAMERA.matrix.ravel().tolist()},
    "distortion_model": "plumb_bob",
    "distortion_coefficients": {"rows": 1, "cols": 5, "data": COEFFICIENTS},
}


def write_file_storage(path, **fields):
    storage = cv2.FileStorage(str(path), cv2.FILE_STORAGE_WRITE)
    for key, value in fields.items():
        storage.write(key, value)
    storage.release()
    return path


def read_lens(tmp_path, text):
    path = tmp_path / "camera.yml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return CalibratedLens.from_file(path)


@pytest.mark.parametrize("suffix", [".yml", ".xml", ".json"])
def test_opencv_file_scales_to_sizes_with_same_aspect_ratio(tmp_path, suffix):
    path = write_file_storage(
        tmp_path / f"camera{suffix}",
        image_width=640,
        image_height=480,
        camera_matrix=CAMERA.matrix,
        distortion_coefficients=np.reshape(COEFFICIENTS, (5, 1)),
    )
    lens = CalibratedLens.from_file(path)
    camera = lens.build_camera(1280, 960)
    assert camera.matrix == pytest.approx(FieldOfView(60).build_camera(1280, 960).matrix)
    assert camera.distortion.tolist() == [[value] for value in COEFFICIENTS]
    with pytest.raises(DataError, match="another aspect ratio"):
        lens.build_camera(1280, 720)


@pytest.mark.parametrize("serialise", [json.dumps, yaml.safe_dump])
@pytest.mark.parametrize(
    "fields",
    [
        ROS_FIELDS,
        {"width": 640, "height": 480, "K": CAMERA.matrix.ravel().tolist(), "D": COEFFICIENTS},
        {"image_size": [640, 480], "camera_matrix": MATRIX, "dist_coeff": [COEFFICIENTS]},
        {"imageSize": [640, 480], "cameraMatrix": MATRIX, "distCoeffs": COEFFICIENTS},
        {"image_size": [640, 480], "mtx": MATRIX, "dist": COEFFICIENTS},
    ],
)
def test_ros_and_plain_list_layouts_give_same_lens(tmp_path, fields, serialise):
    lens = read_lens(tmp_path, "\N{BYTE ORDER MARK}" + serialise(fields).replace("\n", "\r\n"))
    assert lens.size_wh == (640, 480)
    assert lens.calibrated_camera.matrix.tolist() == MATRIX
    assert lens.calibrated_camera.distortion.ravel().tolist() == COEFFICIENTS
    assert not lens.calibrated_camera.fisheye


@pytest.mark.parametrize(
    ("model_fields", "is_fisheye"),
    [
        ({"distortion_model": "equidistant"}, True),
        ({"fisheye_model": 1}, True),
        ({"distortion_model": "plumb_bob"}, False),
        ({"fisheye_model": 0}, False),
    ],
)
def test_model_field_selects_meaning_of_four_coefficients(tmp_path, model_fields, is_fisheye):
    path = write_file_storage(
        tmp_path / "camera.xml",
        image_width=640,
        image_height=480,
        camera_matrix=CAMERA.matrix,
        distortion_coefficients=np.array([COEFFICIENTS[:4]]),
        **model_fields,
    )
    camera = CalibratedLens.from_file(path).build_camera(320, 240).shift_origin(np.ones(2))
    assert camera.fisheye == is_fisheye


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"distortion_coefficients": COEFFICIENTS[:4]}, "which both lens models use"),
        ({"distortion_coefficients": COEFFICIENTS[:3]}, "has 3 distortion_coefficients"),
        ({"distortion_model": "fisheye", "D": COEFFICIENTS}, "has 5 distortion_coefficients"),
        ({"distortion_model": "omni"}, "'omni' is not supported"),
        ({"camera_matrix": CAMERA.matrix.T.tolist()}, "3x3 camera_matrix"),
        ({"camera_matrix": [[1, 2], [3]]}, "only finite numbers"),
        ({"image_width": "wide"}, "only finite numbers"),
    ],
)
def test_invalid_fields_raise_error_with_cause(tmp_path, fields, message):
    with pytest.raises(DataError, match=message):
        read_lens(tmp_path, json.dumps({"camera_matrix": MATRIX} | fields))


@pytest.mark.parametrize(
    "content", [b"", b"hello", b"\xff\xfe", b"%YAML:1.0\n---\nfocal: 3\n", b"{", b"<a>", b"a: ["]
)
def test_unrelated_file_raises_error_with_file_name(tmp_path, content):
    with pytest.raises(DataError, match=r"camera\.yml"):
        read_lens(tmp_path, content)


@pytest.mark.parametrize("angle_deg", [0, 35, -50])
def test_fisheye_view_gives_gaze_and_distance_of_pinhole_view(tmp_path, portrait, angle_deg):
    focal_px = 640 / np.radians(70)
    matrix = np.array([[focal_px, 0, 639.5], [0, focal_px, 359.5], [0, 0, 1]])
    fields = {"camera_matrix": matrix.tolist(), "distortion_model": "equidistant"}
    camera_path = Path(tmp_path, "fisheye.json")
    camera_path.write_text(json.dumps(fields))

    # Render the portrait as an equidistant camera sees it after turning by `angle_deg`.
    fisheye_from_pinhole = cv2.Rodrigues(np.radians([0, angle_deg, 0]))[0]
    v, u = (np.indices((720, 1280)) - np.reshape((359.5, 639.5), (2, 1, 1))) / focal_px
    theta = np.hypot(u, v)
    sinc = np.sinc(theta / np.pi)
    rays = np.dstack([u * sinc, v * sinc, np.cos(theta)]) @ fisheye_from_pinhole
    rays[..., 2] = rays[..., 2].clip(1e-3)
    lookup_px = CAMERA.project_points(rays).astype(np.float32)
    image = cv2.remap(portrait, lookup_px, None, cv2.INTER_LINEAR, borderValue=(200, 200, 200))

    (expected,) = GazeTracker(device="cpu").process(portrait).faces
    (face,) = GazeTracker(device="cpu", camera_file=camera_path).process(image).faces
    expected_direction = fisheye_from_pinhole @ expected.gaze.direction_cam
    expected_origin_mm = fisheye_from_pinhole @ expected.origin_cam_mm
    assert compute_angle_between_deg(face.gaze.direction_cam, expected_direction) < 2
    assert face.origin_cam_mm == pytest.approx(expected_origin_mm, abs=25)
