"""Face detection, its scheduling, and agreement with MediaPipe."""

import itertools
import json
import os
import subprocess
from pathlib import Path

import cv2
import numpy as np
import pytest

from gazecaps.app.geometry.head import EYE_CORNERS
from gazecaps.app.pipeline import Pipeline
from gazecaps.app.sources.frame import Frame
from gazecaps.app.sources.names import open_source
from gazecaps.app.tracking.config import TrackerConfig
from gazecaps.app.tracking.detection_scheduler import find_faces
from gazecaps.app.tracking.detector import FaceDetector
from gazecaps.export.assets.tracker_networks import NETWORKS, convert_from_wheel
from gazecaps.models.weights import WEIGHTS_DIRECTORY

MEDIAPIPE_SCRIPT = """
import json, sys, cv2, mediapipe
with mediapipe.solutions.face_mesh.FaceMesh(static_image_mode=True) as mesh:
    for name in sys.argv[1:]:
        image = cv2.imread(name)
        face = mesh.process(image[..., ::-1].copy()).multi_face_landmarks[0].landmark
        print(json.dumps([[p.x * image.shape[1] - 0.5, p.y * image.shape[0] - 0.5] for p in face]))
"""
DARK_SKIN_PORTRAIT_IDS = ["042", "043", "061", "062", "082", "096", "099", "114", "126", "137"]


@pytest.fixture
def track_frame():
    """A function that tracks the next image of one video, and returns its faces."""
    pipeline = Pipeline()
    indices = itertools.count()
    return lambda image, time_s: pipeline(Frame(image, "clip", next(indices), time_s)).faces


@pytest.fixture
def detector_calls(monkeypatch):
    """A list that receives the window of each detector run."""
    windows = []
    original_call = FaceDetector.__call__

    def record_call(detector, pixels, window):
        windows.append(window)
        return original_call(detector, pixels, window)

    monkeypatch.setattr(FaceDetector, "__call__", record_call)
    return windows


@pytest.fixture
def mediapipe_environment():
    if "GAZECAPS_MEDIAPIPE" not in os.environ:
        pytest.skip("GAZECAPS_MEDIAPIPE does not name an environment with mediapipe and its wheel")
    return Path(os.environ["GAZECAPS_MEDIAPIPE"])


def compose_heads(portrait, *left_edges_px, size_px=300):
    """Return a 960x480 image with a copy of the head at each of `left_edges_px`."""
    image = np.full((480, 960, 3), 190, np.uint8)
    head = cv2.resize(portrait[40:400, 140:500], (size_px, size_px))
    for left in left_edges_px:
        image[90 : 90 + size_px, left : left + size_px] = head
    return image


def simulate_backlight(studio_portrait, underexposure_stops):
    """Underexpose a person with 3% veiling glare and sensor noise, on a white background."""
    head = cv2.resize(studio_portrait, (300, 300), interpolation=cv2.INTER_AREA)
    image = cv2.copyMakeBorder(head, 90, 90, 170, 170, cv2.BORDER_CONSTANT, value=(215, 215, 215))
    is_light_grey = (image.min(2) > 185) & (np.ptp(image, 2) < 22)
    _, labels = cv2.connectedComponents(is_light_grey.astype(np.uint8))
    linear = (image / 255) ** 2.2 / 2**underexposure_stops + 0.03
    linear[labels == labels[0, 0]] = 1
    noise = np.random.default_rng(0).normal(0, 2, image.shape)
    return (255 * linear ** (1 / 2.2) + noise).clip(0, 255).astype(np.uint8)


def get_ids_left_to_right(faces):
    return [face.face_id for face in sorted(faces, key=lambda face: face.origin_cam_mm[0])]


def test_landmarks_match_mediapipe(mediapipe_environment, data_directory):
    paths = sorted(data_directory.glob("portraits/[lcf]*/*.jpg"))[::40]
    paths += sorted(data_directory.glob("labelled/*.jpg"))
    command = [mediapipe_environment / "bin/python", "-c", MEDIAPIPE_SCRIPT, *paths]
    lines = subprocess.run(command, capture_output=True, check=True).stdout.splitlines()
    relative_errors = []
    for path, line in zip(paths, lines, strict=True):
        expected_px = np.array(json.loads(line))
        landmarks_px = find_faces(cv2.imread(str(path)))[0].landmarks_px[:, :2]
        eye_distance_px = np.linalg.norm(np.subtract(*expected_px[EYE_CORNERS].mean(1)))
        mean_error_px = np.linalg.norm(landmarks_px - expected_px, axis=1).mean()
        relative_errors.append(mean_error_px / eye_distance_px)
    assert np.mean(relative_errors) < 0.015
    assert np.percentile(relative_errors, 90) < 0.02


@pytest.mark.parametrize("name", NETWORKS)
def test_shipped_network_equals_converter_output(mediapipe_environment, name):
    converted = convert_from_wheel(next(mediapipe_environment.glob("mediapipe-*.whl")), name)
    assert converted.SerializeToString() == (WEIGHTS_DIRECTORY / f"{name}.onnx").read_bytes()


def test_moving_faces_keep_ids(track_frame, portrait):
    for index in range(25):
        faces = track_frame(compose_heads(portrait, 6 * index, 650 - 5 * index), index / 30)
        if index == 0:
            initial_ids = get_ids_left_to_right(faces)
        assert get_ids_left_to_right(faces) == initial_ids
    assert len(initial_ids) == 2


@pytest.mark.parametrize("entry_index", [1, 5, 8, 13])
def test_second_face_is_detected_within_half_second(track_frame, portrait, entry_index):
    for index in range(entry_index + 15):
        left_edges_px = (20, 620) if index >= entry_index else (20,)
        faces = track_frame(compose_heads(portrait, *left_edges_px), index / 30)
    assert get_ids_left_to_right(faces) == [0, 1]


def test_detectors_are_skipped_while_face_is_tracked(track_frame, detector_calls, portrait):
    assert all(track_frame(portrait, index / 30) for index in range(60))
    assert len(detector_calls) == 2


def test_detectors_are_skipped_until_empty_image_changes(track_frame, detector_calls, portrait):
    assert not any(track_frame(compose_heads(portrait), index / 30) for index in range(30))
    assert len(detector_calls) == 2
    assert track_frame(compose_heads(portrait, 300), 1.0)


def test_small_faces_and_tight_crops_are_detected(portrait):
    assert len(find_faces(compose_heads(portrait, 100, 700, size_px=130))) == 2
    assert len(find_faces(portrait[150:350, 235:405].copy())) == 1


def test_config_sets_confidence_threshold(portrait):
    assert find_faces(portrait)[0].is_confident
    assert not find_faces(portrait, TrackerConfig(confident_presence_logit=1e3))[0].is_confident


@pytest.mark.parametrize("underexposure_stops", [4, 5])
@pytest.mark.parametrize("portrait_id", DARK_SKIN_PORTRAIT_IDS)
def test_backlit_dark_face_is_tracked(
    track_frame, data_directory, portrait_id, underexposure_stops
):
    studio_portrait = cv2.imread(str(data_directory / f"portraits/london/{portrait_id}_03.jpg"))
    image = simulate_backlight(studio_portrait, underexposure_stops)
    for index in range(4):
        (face,) = track_frame(image, index / 30)
        assert face.face_id == 0
        assert face.camera.project_points(face.origin_cam_mm) == pytest.approx((320, 215), abs=6)


@pytest.mark.parametrize("contrast", [1, 0.05])
def test_video_without_people_has_no_detections(track_frame, data_directory, contrast):
    with open_source(str(data_directory / "videos/no-face.mp4")) as source:
        for frame in itertools.islice(source, 0, None, 10):
            image = cv2.convertScaleAbs(frame.image, alpha=contrast, beta=50 * (1 - contrast))
            assert not track_frame(image, frame.time_s)
