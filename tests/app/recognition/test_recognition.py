"""Enrolment, and identification with the shipped network."""

import stat
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import cv2
import numpy as np
import pytest

from gazecaps import GazeTracker
from gazecaps.app.recognition import people
from gazecaps.app.tracking import appearance
from gazecaps.app.tracking.detection_scheduler import find_faces
from gazecaps.app.tracking.frontal import frontalise_face
from gazecaps.export.training.data.portraits import is_held_out
from tests.helpers import FakeCapture, read_rows, write_clip
from tests.subject import compute_error_deg, render_subject


@pytest.fixture
def enrolled_ann(run_cli, demo_frames):
    """Enrol the person in the demo clip as Ann."""
    write_clip(Path("ann.mp4"), [frame.image for frame in demo_frames[:60:2]])
    assert run_cli("faces", "enrol", "Ann", "ann.mp4")[0] == 0


@pytest.fixture
def ann_image(portrait):
    """A 360x360 crop of the person in the demo clip."""
    return portrait[40:400, 140:500]


@pytest.fixture(scope="module")
def unknown_images(data_directory):
    """360x360 portraits of people who are neither enrolled nor in the training data."""
    paths = sorted(data_directory.glob("portraits/london/*"))
    held_out_paths = [path for path in paths if is_held_out(path.name)]
    return [cv2.resize(cv2.imread(str(path)), (360, 360)) for path in held_out_paths]


def compose_scene(left=None, right=None):
    """Return a wide frame with a 360x360 image on either side, or neither."""
    scene = np.full((400, 1100, 3), 190, np.uint8)
    for x_px, image in ((0, left), (700, right)):
        if image is not None:
            scene[20:380, x_px : x_px + 360] = image
    return scene


def track_scenes(*scenes):
    """Track (duration_s, image) pairs. Return each one's final ids and names, left to right."""
    tracker = GazeTracker(recognise=True, device="cpu")
    time_s = 0.0
    identities = []
    for duration_s, image in scenes:
        for _ in range(round(10 * duration_s)):
            time_s += 0.1
            faces = tracker.process(image, time_s).faces
        faces = sorted(faces, key=lambda face: face.origin_cam_mm[0])
        identities.append([(face.face_id, face.person) for face in faces])
    return identities


def read_stored_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize("seed", range(4))
def test_frontalisation_is_invariant_to_translation_roll_and_scale(portrait, seed):
    rng = np.random.default_rng(seed)
    landmarks_px = find_faces(portrait)[0].landmarks_px[:, :2]
    transform = cv2.getRotationMatrix2D((320, 240), rng.uniform(-60, 60), rng.uniform(0.8, 3))
    transform[:, 2] += (400, 400)
    warped_image = cv2.warpAffine(portrait, transform, (1500, 1300))
    warped_landmarks_px = cv2.transform(landmarks_px[None], transform)[0]
    actual = frontalise_face(warped_image, warped_landmarks_px)
    assert cv2.absdiff(actual, frontalise_face(portrait, landmarks_px)).mean() < 4


def test_person_column_is_filled_only_with_recognise(enrolled_ann, run_cli, demo_frames):
    cv2.imwrite("later.png", demo_frames[150].image)
    for options, expected_name in (((), ""), (("--recognise",), "Ann")):
        assert run_cli("track", "later.png", "--csv", "o.csv", "--overwrite", *options)[0] == 0
        assert [row["person"] for row in read_rows(Path("o.csv"))] == [expected_name]


def test_unknown_faces_get_no_name(enrolled_ann, unknown_images):
    tracker = GazeTracker(recognise=True)
    assert {tracker.process(image).nearest.person for image in unknown_images} == {None}


def test_returning_person_keeps_face_id_at_new_position(enrolled_ann, ann_image, unknown_images):
    identities = track_scenes(
        (1, compose_scene(ann_image)),
        (3, compose_scene()),
        (1, compose_scene(unknown_images[0])),
        (1, compose_scene(unknown_images[0], ann_image)),
    )
    assert identities == [[(0, "Ann")], [], [(1, None)], [(1, None), (0, "Ann")]]


def test_unknown_face_at_same_position_inherits_no_name_or_id(
    enrolled_ann, ann_image, unknown_images
):
    identities = track_scenes(
        (1, compose_scene(ann_image)),
        (0.3, compose_scene(unknown_images[0])),
        (1, compose_scene(unknown_images[0], ann_image)),
    )
    assert identities[1] == [(1, None)]
    assert identities[2] == [(1, None), (0, "Ann")]


def test_name_is_assigned_to_only_one_of_two_identical_faces(enrolled_ann, ann_image):
    (identities,) = track_scenes((1, compose_scene(ann_image, ann_image)))
    assert sorted(str(name) for _, name in identities) == ["Ann", "None"]
    assert len({face_id for face_id, _ in identities}) == 2


def test_embedding_is_computed_for_few_frames(enrolled_ann, demo_frames, monkeypatch):
    compute_embedding = Mock(wraps=appearance.compute_embedding)
    monkeypatch.setattr(appearance, "compute_embedding", compute_embedding)
    tracker = GazeTracker(recognise=True)
    names = {tracker.process(frame.image, frame.time_s).nearest.person for frame in demo_frames}
    assert names == {"Ann"}
    assert 0 < compute_embedding.call_count <= 14


def test_recognised_person_is_corrected_by_their_profile(run_cli):
    targets = [(x, y) for x in (0.05, 0.5, 0.95) for y in (0.05, 0.5, 0.95)]
    Path("in").mkdir()
    rows = ["file,x_px,y_px"]
    for index, (x, y) in enumerate(targets):
        cv2.imwrite(f"in/{index}.png", render_subject((x, y)))
        rows.append(f"{index}.png,{1500 * x},{1000 * y}")
    Path("in/t.csv").write_text("\n".join(rows))
    options = ("--screen-px", "1500x1000", "--screen-mm", "300x200", "--fov", 58)
    assert run_cli("calibrate", "--from", "in/t.csv", *options, "--profile", "Ann")[0] == 0
    assert run_cli("faces", "enrol", "Ann", "in")[0] == 0
    assert run_cli("faces", "list")[1] == "Ann\t9 images, calibrated\n"

    image = render_subject((0.3, 0.7))
    cv2.imwrite("new.png", image)
    cv2.imwrite("wide.png", image[:400])
    status, _, (warning,) = run_cli("track", "new.png", "wide.png", "--csv", "o.csv", "--recognise")
    assert status == 0
    matching_row, mismatched_row = read_rows(Path("o.csv"))
    point = (float(matching_row["screen_x_px"]) / 1500, float(matching_row["screen_y_px"]) / 1000)
    assert compute_error_deg((0.3, 0.7), point) < 3
    assert mismatched_row["person"] == "Ann"
    assert mismatched_row["screen_x_px"] == ""
    assert "640x480, got 640x400" in warning

    assert "deleted their calibration" in run_cli("faces", "forget", "Ann")[1]
    assert read_stored_files(Path("home")) == {}


@pytest.mark.parametrize("name", ["../../x", "=1+1", "Zoë 李, jr.", "CON", "名" * 100])
def test_any_name_is_stored_privately_and_deleted(run_cli, portrait, home_directory, name):
    cv2.imwrite("a.png", portrait)
    assert run_cli("faces", "enrol", name, "a.png")[0] == 0
    (path,) = read_stored_files(home_directory)
    assert path.parent == home_directory / "faces"
    if sys.platform != "win32":
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        assert stat.S_IMODE(path.parent.stat().st_mode) == 0o700
    run_cli("track", "a.png", "--csv", "o.csv", "--video", "o.mp4", "--recognise")
    assert read_rows(Path("o.csv"))[0]["person"] == name.replace("=", "'=")
    assert run_cli("faces", "forget", name)[0] == 0
    assert read_stored_files(home_directory) == {}
    assert run_cli("faces", "list")[1] == "Nobody is enrolled.\n"


def test_failed_command_names_cause_and_changes_no_file(
    enrolled_ann, run_cli, portrait, home_directory
):
    Path("empty").mkdir()
    cv2.imwrite("black.png", portrait * 0)
    cv2.imwrite("two.png", np.hstack([portrait, portrait]))
    expected_files = read_stored_files(home_directory)
    expected_messages = {
        ("enrol", "Ann", "empty"): "contains no images",
        ("enrol", "Ann", "black.png"): "No face was found",
        ("enrol", "Bo", "two.png"): "one person at a time",
        ("enrol", " ", "ann.mp4"): "A name must",
        ("enrol", "a\nb", "ann.mp4"): "A name must",
        ("forget", "Bo"): "Nobody named 'Bo'",
    }
    for arguments, message in expected_messages.items():
        status, _, (error,) = run_cli("faces", *arguments)
        assert status == 1
        assert message in error
    assert read_stored_files(home_directory) == expected_files


def test_damaged_person_file_is_reported_and_can_be_deleted(enrolled_ann, run_cli, home_directory):
    (path,) = read_stored_files(home_directory)
    path.write_bytes(b"junk")
    _, _, errors = run_cli("track", "ann.mp4", "--csv", "o.csv", "--recognise")
    assert "is damaged" in errors[0]
    assert run_cli("faces", "forget", "Ann")[0] == 0
    assert read_stored_files(home_directory) == {}


def test_concurrent_enrolments_keep_all_images():
    face_images = np.zeros((1, 80, 64, 3), np.uint8)
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(people.enrol_person, ["Ann"] * 8, [face_images] * 8))
    assert len(people.load_people()[0].face_images) == 8


def test_camera_enrolment_adds_to_stored_images(enrolled_ann, run_cli, monkeypatch, portrait):
    monkeypatch.setattr(cv2, "VideoCapture", lambda *_: FakeCapture(portrait))
    monkeypatch.setattr("gazecaps.app.recognition.enrolment.LIVE_DURATION_S", 1.0)
    initial_count = len(people.load_people()[0].face_images)
    assert run_cli("faces", "enrol", " Ann")[0] == 0
    (person,) = people.load_people()
    assert len(person.face_images) > initial_count


def test_p_key_toggles_recognition(enrolled_ann, open_window, wait_until, qtbot, fake_camera):
    window = open_window("0")
    wait_until(lambda: window.video_view.result)
    assert window.video_view.result.nearest.person is None
    qtbot.keyClick(window, "p")
    wait_until(lambda: window.video_view.result.nearest.person == "Ann")
    qtbot.keyClick(window, "p")
    wait_until(lambda: window.video_view.result.nearest.person is None)
