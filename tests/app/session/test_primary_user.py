"""Selection of the primary user and of a study's participant, on simulated faces."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.simulated_user import SimulatedUser
from gazecaps.app.calibration.targets import TargetTrajectory
from gazecaps.app.results import Gaze
from gazecaps.app.session.primary_user import PrimaryUserSelector
from gazecaps.app.sources.frame import Frame
from gazecaps.app.study.participant_identity import ParticipantIdentifier

FPS = 10
TEMPLATE_RESULT = SimulatedUser((100, 100)).generate_result(np.zeros(2))
OWNER, BYSTANDER = np.eye(2)
DESK_MM = (0, 0, 600)
BEHIND_MM = (400, 0, 900)
TARGETS_MM = np.random.default_rng(0).uniform(-150, 150, (9, 2))
TRAJECTORIES = [
    TargetTrajectory(np.array([index, index + 1.0]), np.array([point, point]) + 150)
    for index, point in enumerate(TARGETS_MM)
]


def build_face(face_id, appearance, position_mm, time_s, follows_targets=True, name=None):
    """Return a face that looks at a new point each second."""
    target_index = int(time_s) % 9 if follows_targets else int(7 * time_s) % 9
    x_mm, y_mm = TARGETS_MM[target_index]
    direction = np.array([-x_mm, y_mm, 0]) - position_mm
    return replace(
        TEMPLATE_RESULT.faces[0],
        face_id=face_id,
        eyes_cam_mm=np.array([position_mm] * 2, float),
        gaze=Gaze(direction / np.linalg.norm(direction), 5.0),
        blink=False,
        appearance=appearance,
        person=name,
    )


def generate_results(*scenes):
    """Yield results. A scene is a duration in seconds, then `build_face` arguments per face."""
    index = 0
    for duration_s, *people in scenes:
        for _ in range(duration_s * FPS):
            time_s = index / FPS
            faces = tuple(build_face(*person[:3], time_s, *person[3:]) for person in people)
            yield replace(TEMPLATE_RESULT, frame=Frame(None, "a", index, time_s), faces=faces)
            index += 1


def identify_participant(*calibration_scenes):
    default_selector = PrimaryUserSelector()
    identifier = ParticipantIdentifier(TRAJECTORIES)
    for result in generate_results(*calibration_scenes):
        identifier.add_result(replace(result, primary_id=default_selector(result)))
    return identifier.identify_participant()


@pytest.mark.parametrize(("absence_s", "returning_id"), [(8, 0), (90, 2)])
def test_returning_user_regains_primary_role(absence_s, returning_id):
    bystander = (1, BYSTANDER, BEHIND_MM)
    results = generate_results(
        (5, (0, OWNER, DESK_MM), bystander),
        (absence_s, bystander),
        (1, (returning_id, OWNER, DESK_MM), bystander),
    )
    primary_ids = list(map(PrimaryUserSelector(), results))
    assert primary_ids[-FPS - 1 :] == [1] + [returning_id] * FPS


def test_earlier_user_in_background_does_not_displace_foreground_user():
    successor = (1, BYSTANDER, DESK_MM)
    results = generate_results(
        (5, (0, OWNER, DESK_MM)), (5, successor), (5, successor, (0, OWNER, BEHIND_MM))
    )
    assert set(list(map(PrimaryUserSelector(), results))[5 * FPS :]) == {1}


def test_recognised_profile_owner_is_assigned_primary_role():
    selector = PrimaryUserSelector()
    selector.owner_name = "ann"
    other = (0, BYSTANDER, DESK_MM)
    results = generate_results((5, other), (1, other, (1, OWNER, BEHIND_MM, True, "Ann")))
    assert list(map(selector, results)) == [0] * 5 * FPS + [1] * FPS


def test_study_ignores_other_person_at_same_position_and_accepts_participant_with_new_id():
    selector, was_primary = identify_participant((9, (0, OWNER, DESK_MM)))
    results = generate_results((9, (1, BYSTANDER, DESK_MM)), (1, (2, OWNER, BEHIND_MM)))
    assert was_primary
    assert list(map(selector, results)) == [None] * 9 * FPS + [2] * FPS


def test_study_never_selects_similar_face_that_appeared_with_participant():
    twin = (1, OWNER.copy(), BEHIND_MM)
    selector, _ = identify_participant((9, (0, OWNER, DESK_MM), twin))
    assert set(map(selector, generate_results((9, twin)))) == {None}


def test_study_selects_face_that_follows_targets_over_nearer_face():
    scene = (9, (0, BYSTANDER, DESK_MM, False), (1, OWNER, BEHIND_MM))
    selector, was_primary = identify_participant(scene)
    assert not was_primary
    assert set(map(selector, generate_results(scene))) == {1}
