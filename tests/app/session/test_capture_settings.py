"""Settings that a session inherits from its profile: framing, eye, camera size and primary user."""

from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest

from gazecaps.app.calibration.store import ProfileStore
from gazecaps.app.errors import ProfileError
from gazecaps.app.recognition.enrolled_users import EnrolledUsers
from gazecaps.app.session.options import SessionOptions
from gazecaps.app.sources.frame import Frame
from gazecaps.app.sources.framing import Framing
from tests.helpers import read_rows
from tests.subject import compute_error_deg, render_subject

TARGETS = [(x, y) for x in (0.05, 0.5, 0.95) for y in (0.05, 0.5, 0.95)]
CAPTURE_OPTIONS = ("--crop", "0,100,480,640", "--rotate", 90, "--mirror", "--eye", "left")
SOURCE_SIZE_WH = (480, 800)


def convert_to_camera_image(upright_image):
    """Return the image from which CAPTURE_OPTIONS recover the 640x480 `upright_image`."""
    rotated = cv2.rotate(cv2.flip(upright_image, 1), cv2.ROTATE_90_COUNTERCLOCKWISE)
    return cv2.copyMakeBorder(rotated, 100, 60, 0, 0, cv2.BORDER_CONSTANT)


@pytest.fixture(scope="module")
def target_images():
    return [convert_to_camera_image(render_subject(target)) for target in TARGETS]


@pytest.fixture
def profile(run_cli, target_images):
    lines = ["file,x_px,y_px"]
    for index, (image, (x, y)) in enumerate(zip(target_images, TARGETS, strict=True)):
        cv2.imwrite(f"{index}.png", image)
        lines.append(f"{index}.png,{1500 * x},{1000 * y}")
    Path("targets.csv").write_text("\n".join(lines))
    screen_options = ("--screen-px", "1500x1000", "--screen-mm", "300x200", "--camera-at", "top")
    assert run_cli("calibrate", "--from", "targets.csv", *screen_options, *CAPTURE_OPTIONS)[0] == 0
    return ProfileStore().load_profile("default")


def test_track_applies_stored_capture_settings(run_cli, profile):
    target = (0.3, 0.7)
    cv2.imwrite("test.png", convert_to_camera_image(render_subject(target)))
    track = ("track", "test.png", "--profile", "default", "--csv")
    assert run_cli(*track, "implicit.csv")[0] == 0
    assert run_cli(*track, "explicit.csv", *CAPTURE_OPTIONS)[0] == 0

    (row,) = read_rows(Path("implicit.csv"))
    assert [row] == read_rows(Path("explicit.csv"))
    point = (float(row["screen_x_px"]) / 1500, float(row["screen_y_px"]) / 1000)
    assert compute_error_deg(target, point) < 3


def test_session_rejects_options_that_conflict_with_profile(session, profile):
    with pytest.raises(ProfileError, match="--rotate 90"):
        session.fork_session(profile=profile, framing=Framing(rotate_deg=180))
    with pytest.raises(ProfileError, match="--eye left"):
        session.fork_session(profile=profile, eye="both")


def test_profile_of_another_camera_does_not_rotate_frames(session, profile, target_images):
    session.set_profiles(replace(profile, device="Desk camera"), None, validate=lambda _: None)
    frame = Frame(target_images[0], still=True, device="Desk camera")
    result = session.process_frame(frame)
    assert result.frame.image.shape[:2] == (480, 640)
    assert result.nearest.view.eye == "left"

    with pytest.warns(UserWarning, match="Desk camera"):
        result = session.process_frame(replace(frame, device="Laptop camera"))
    np.testing.assert_equal(result.frame.image, frame.image)


def test_recognised_profile_owner_is_primary_despite_nearer_face(session, profile, portrait):
    result = session.process_frame(Frame(portrait, still=True))
    (stranger,) = result.faces
    owner = replace(stranger, face_id=1, eyes_cam_mm=1.2 * stranger.eyes_cam_mm, person="Ann")
    result = result.replace_faces([stranger, owner])
    assert session.primary_selector(result) == stranger.face_id

    session.set_profiles(replace(profile, name="Ann"), None)
    assert session.primary_selector(result) == owner.face_id


def test_requested_resolution_prefers_option_then_profile_then_default(profile):
    live_profile = replace(profile, device="Desk camera")
    options = SessionOptions(default_resolution_wh=(1280, 720))
    assert options.requested_resolution_wh == (1280, 720)

    enrolled_users = EnrolledUsers([], {"Ann": live_profile})
    assert replace(options, enrolled_users=enrolled_users).requested_resolution_wh == SOURCE_SIZE_WH

    options = replace(options, profile=live_profile)
    assert options.requested_resolution_wh == SOURCE_SIZE_WH
    assert replace(options, resolution_wh=(320, 240)).requested_resolution_wh == (320, 240)
