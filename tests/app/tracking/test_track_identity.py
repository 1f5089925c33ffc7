"""Face ids, the primary user and events, in scenes composed from real portraits."""

import itertools
from collections import Counter
from pathlib import Path

import cv2
import numpy as np
import pytest

from gazecaps import GazeTracker
from gazecaps.app.geometry import compute_angle_between_deg, rotation_to_angles
from gazecaps.app.sources.names import open_source
from tests.helpers import detect_faces, read_rows, write_clip
from tests.subject import render_subject


@pytest.fixture(scope="module")
def portraits(data_directory):
    paths = sorted(data_directory.glob("portraits/london/*_03.jpg"))[30:60]
    return [cv2.imread(str(path)) for path in paths]


def compose_scene(*heads, size_wh=(640, 480)):
    """Draw `heads`, each a tuple of portrait, scale and centre. Later ones are drawn on top."""
    image = np.full((*size_wh[::-1], 3), 150, np.uint8)
    for portrait, scale, (x, y) in heads:
        height, width, _ = portrait.shape
        transform = np.array(
            [[scale, 0, x - scale * width / 2], [0, scale, y - scale * height / 2]]
        )
        warped = cv2.warpAffine(cv2.blur(portrait, (2, 2)), transform, size_wh)
        mask = np.zeros(image.shape[:2], np.uint8)
        cv2.ellipse(mask, ((x, y), (0.6 * scale * width, 0.95 * scale * height), 0), 1, -1)
        cv2.copyTo(warped, mask, image)
    return image


def track_images(images, fps=30, **options):
    tracker = GazeTracker(device="cpu", **options)
    return [tracker.process(image, index / fps) for index, image in enumerate(images)]


def get_x_by_face_id(result):
    """Return the image column of the origin of each face."""
    return {
        face.face_id: face.camera.project_points(face.origin_cam_mm)[0] for face in result.faces
    }


def get_ids_left_to_right(result):
    x_by_face_id = get_x_by_face_id(result)
    return sorted(x_by_face_id, key=x_by_face_id.get)


def track_events(run_cli, images):
    """Return the kind, start and end of each event that `track` finds in `images`."""
    write_clip(Path("a.mp4"), images)
    assert run_cli("track", "a.mp4", "--events", "events.csv")[0] == 0
    rows = read_rows(Path("events.csv"))
    return [(row["kind"], float(row["start_s"]), float(row["end_s"])) for row in rows]


@pytest.mark.parametrize("seed", range(8))
def test_crossing_faces_keep_ids(portraits, seed):
    rng = np.random.default_rng(seed)
    rear, front = (portraits[index] for index in rng.choice(len(portraits), 2, replace=False))
    rear_scale = rng.uniform(0.33, 0.42)
    rear_travel_px = 360 * (seed % 2)
    frame_count = rng.integers(35, 70)
    results = track_images(
        compose_scene(
            (rear, rear_scale, (320 + rear_travel_px * (progress - 0.5), 230)),
            (front, 0.42, (560 - 480 * progress, 245)),
        )
        for progress in np.linspace(0, 1, frame_count)
    )
    assert get_ids_left_to_right(results[0]) == get_ids_left_to_right(results[-1])[::-1]
    assert {face.face_id for result in results for face in result.faces} == {0, 1}


def test_oscillating_face_keeps_one_id():
    positions_mm = [(round(12 * np.sin(2 * np.pi * i / 75)) * 10, 20, 480) for i in range(75)]
    images = (render_subject((0.5, 0.5), position_mm) for position_mm in positions_mm * 2)
    results = track_images(images, fps=25)
    assert all(get_ids_left_to_right(result) == [0] for result in results)


@pytest.mark.parametrize(("return_s", "expected_id"), [(1, 0), (50, 0), (70, 1)])
def test_returning_face_keeps_id_until_timeout(portraits, return_s, expected_id):
    tracker = GazeTracker(device="cpu")
    tracker.process(compose_scene((portraits[0], 0.4, (200, 240))), 0.0)
    assert tracker.process(compose_scene(), 0.1).faces == ()
    darker_image = compose_scene((portraits[0], 0.46, (400, 220))) // 5 * 4
    assert get_ids_left_to_right(tracker.process(darker_image, return_s)) == [expected_id]


def test_each_person_after_cut_gets_new_id(portraits):
    shots = [compose_scene((portrait, 0.45, (320, 240))) for portrait in portraits[:12]]
    results = track_images(shot for shot in shots for _ in range(4))
    ids_by_shot = [get_ids_left_to_right(result) for result in results[3::4]]
    assert ids_by_shot == [[face_id] for face_id in range(12)]


def test_face_and_fixation_ids_persist_across_resize(portraits):
    image = compose_scene((portraits[0], 0.36, (470, 240)), (portraits[1], 0.42, (170, 240)))
    resized = cv2.resize(image, (480, 360), interpolation=cv2.INTER_AREA)
    results = track_images([image] * 10 + [resized] * 10)
    before = results[9]
    after = results[-1]
    expected_x = {face_id: 0.75 * x for face_id, x in get_x_by_face_id(before).items()}
    assert get_x_by_face_id(after) == pytest.approx(expected_x, abs=2)
    assert [face.event.id for face in after.faces] == [face.event.id for face in before.faces]


def test_primary_user_persists_with_nearer_face_and_short_absence(portraits):
    user = (portraits[0], 0.4, (200, 240))
    bystander = (portraits[1], 0.48, (500, 240))
    both = compose_scene(user, bystander)
    results = track_images(
        [compose_scene(user)] * 40 + [both] * 30 + [compose_scene(bystander)] * 15 + [both] * 15
    )
    assert results[-1].nearest.face_id == 1
    assert {result.primary_id for result in results} == {0}
    assert results[80].primary is None


def test_static_poster_is_replaced_as_primary_user(portraits):
    poster = compose_scene((portraits[0], 0.75, (320, 240)))
    subject_images = [render_subject((x, 0.5)) for x in (0.1, 0.9) for _ in range(10)] * 2
    right_halves = subject_images + [compose_scene()] * 100
    results = track_images([np.hstack([poster, image]) for image in right_halves], fps=10)
    assert results[0].nearest.origin_cam_mm[0] < 0, "the poster is the nearest face"
    assert all(result.primary.origin_cam_mm[0] > 0 for result in results[30:40])
    assert {result.primary for result in results[41:]} == {None}


@pytest.mark.parametrize("roll_deg", range(0, 360, 30))
def test_rolled_face_gives_rotated_gaze_or_no_detection(pipeline, portraits, roll_deg):
    upright = compose_scene((portraits[2], 0.45, (320, 320)), size_wh=(640, 640))
    rotation = cv2.getRotationMatrix2D((319.5, 319.5), -roll_deg, 1)
    upright_gaze = detect_faces(pipeline, upright)[0].gaze.direction_cam
    expected_gaze = np.append(rotation[:, :2] @ upright_gaze[:2], upright_gaze[2])

    rolled = cv2.warpAffine(upright, rotation, (640, 640), borderValue=(150, 150, 150))
    faces = detect_faces(pipeline, rolled)
    if roll_deg in (0, 180):
        assert faces
    for face in faces:
        assert compute_angle_between_deg(face.gaze.direction_cam, expected_gaze) < 3


def test_grid_gives_each_of_25_tiles_its_own_camera(portraits):
    centres = [(128 + 256 * column, 72 + 144 * row) for row in range(5) for column in range(5)]
    heads = zip(portraits, itertools.repeat(0.21), centres, strict=False)
    image = compose_scene(*heads, size_wh=(1280, 720))
    assert len(track_images([image])[0].faces) == 25

    (result,) = track_images([image], grid=(5, 5))
    expected_x = [x for x, _ in centres]
    assert list(get_x_by_face_id(result).values()) == pytest.approx(expected_x, abs=8)
    assert max(abs(face.gaze.yaw_deg) for face in result.faces) < 8


def test_crop_and_rotate_options_match_upright_image(run_cli, portrait):
    def track_image(name, image, *options):
        cv2.imwrite(f"{name}.png", image)
        assert run_cli("track", f"{name}.png", "--csv", f"{name}.csv", *options)[0] == 0
        return read_rows(Path(f"{name}.csv"))[0]

    expected_row = track_image("upright", portrait)
    padded = cv2.copyMakeBorder(np.rot90(portrait), 10, 30, 700, 5, cv2.BORDER_CONSTANT)
    row = track_image("padded", padded, "--crop", "700,10,480,640", "--rotate", 90)
    assert row == expected_row | {"source": "padded.png"}

    rolled = cv2.warpAffine(portrait, cv2.getRotationMatrix2D((319.5, 239.5), 20, 1), (640, 480))
    row = track_image("rolled", rolled, "--rotate", 20)
    assert float(row["head_roll_deg"]) == pytest.approx(float(expected_row["head_roll_deg"]), abs=1)


@pytest.mark.parametrize(
    ("option", "value"), [("crop", "1,2,3"), ("crop", "0,0,900,9"), ("grid", "0x2"), ("grid", "a")]
)
def test_invalid_framing_error_names_option(run_cli, portrait, option, value):
    cv2.imwrite("face.png", portrait)
    status, _, (error,) = run_cli("track", "face.png", "--jsonl", f"--{option}", value)
    assert status != 0
    assert option in error


def test_group_video_has_one_id_per_person(pipeline, data_directory):
    with open_source(str(data_directory / "videos/group.mp4")) as source:
        faces = [face for result in pipeline.process_frames(source) for face in result.faces]
    frame_counts = sorted(Counter(face.face_id for face in faces).values())
    assert len(frame_counts) <= 4
    assert frame_counts[-3] > 200, "the fourth person is in full profile"
    rolls_rad = [rotation_to_angles(face.cam_from_head)[2] for face in faces if face.gaze]
    assert np.abs(rolls_rad).max() < 1


def test_fixation_continues_across_frames_without_gaze(run_cli, portrait):
    images = [portrait, np.zeros_like(portrait)] * 15
    assert track_events(run_cli, images) == [("fixation", 0, 1.12)]


def test_one_closed_frame_is_blink_and_thirty_are_closure(run_cli):
    open_eyes = render_subject((0.5, 0.2))
    closed_eyes = render_subject((0.5, 0.2), closure=1.0)
    images = [open_eyes] * 10 + [closed_eyes] + [open_eyes] * 9
    images += [closed_eyes] * 30 + [open_eyes] * 2
    events = [event for event in track_events(run_cli, images) if event[0] != "fixation"]
    assert events == [("blink", 0.4, 0.44), ("closure", 0.8, 1.96)]
