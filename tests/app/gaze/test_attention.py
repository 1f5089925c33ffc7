from dataclasses import replace

import cv2
import numpy as np
import pytest

from benchmarks.breakdown import load_held_out_portraits
from benchmarks.simulated_user import SimulatedUser
from gazecaps.app.gaze.attention import classify_gaze_target
from gazecaps.app.outputs.event_table import EventWriter
from gazecaps.app.results import Gaze
from gazecaps.app.sources.frame import Frame
from gazecaps.app.sources.names import open_source
from tests.helpers import read_rows
from tests.subject import render_subject

TEMPLATE_RESULT = SimulatedUser((100, 100)).generate_result(np.zeros(2))
LEFT_MM = np.array([-400.0, 0, 1500])
RIGHT_MM = np.array([400.0, 0, 1500])
CAMERA_MM = np.zeros(3)


def build_face(face_id, position_mm, target_mm, expected_error_deg=5.0):
    direction = (target_mm - position_mm) / np.linalg.norm(target_mm - position_mm)
    return replace(
        TEMPLATE_RESULT.faces[0],
        face_id=face_id,
        eyes_cam_mm=np.array([position_mm] * 2),
        gaze=Gaze(direction, expected_error_deg),
        blink=False,
    )


@pytest.mark.parametrize(
    ("target_mm", "other_positions_mm", "error_deg", "expected"),
    [
        (CAMERA_MM, [RIGHT_MM], 5, "camera"),
        (np.array([0, 450, 0]), [RIGHT_MM], 5, None),
        (CAMERA_MM, [RIGHT_MM], 20, None),
        (RIGHT_MM, [RIGHT_MM], 5, "face 1"),
        (RIGHT_MM, [1.25 * RIGHT_MM], 5, "face 1"),  # A child, whose distance is overestimated.
        (np.array([400, 500, 1500]), [RIGHT_MM], 5, None),
        (RIGHT_MM, [RIGHT_MM, np.array([900, 0, 1500])], 5, None),
    ],
)
def test_classify_gaze_target_returns_only_unambiguous_target(
    target_mm, other_positions_mm, error_deg, expected
):
    faces = [build_face(0, LEFT_MM, target_mm, error_deg)]
    for face_id, position_mm in enumerate(other_positions_mm, 1):
        faces.append(build_face(face_id, position_mm, CAMERA_MM))
    assert classify_gaze_target(faces[0], faces) == expected


def test_look_and_mutual_gaze_rows_do_not_overlap_within_tier(tmp_path):
    left_targets = ["face 1"] * 20 + [None] + ["face 1"] * 9 + ["camera"] * 10
    right_targets = [None] * 10 + ["face 0"] * 30
    writer = EventWriter(tmp_path / "events.csv")
    for index in range(40):
        faces = (
            replace(build_face(0, LEFT_MM, RIGHT_MM), looks_at=left_targets[index]),
            replace(build_face(1, RIGHT_MM, LEFT_MM), looks_at=right_targets[index]),
        )
        frame = Frame(None, "a", index, index / 10)
        writer.write(replace(TEMPLATE_RESULT, frame=frame, faces=faces))
    writer.close()
    episodes = [
        (row["tier"], float(row["start_s"]), float(row["end_s"]), row["text"])
        for row in read_rows(tmp_path / "events.csv")
    ]
    assert sorted(episodes) == [
        ("face 0 look (a)", 0, 2.9, "face 1"),
        ("face 0 look (a)", 3, 3.9, "camera"),
        ("face 0 mutual_gaze (a)", 1, 2.9, "face 1"),
        ("face 1 look (a)", 1, 3.9, "face 0"),
    ]


def test_looks_at_column_separates_eye_contact_from_averted_gaze(run_cli, tmp_path, data_directory):
    portraits = load_held_out_portraits(data_directory / "portraits/london")
    averted = cv2.resize(render_subject((0.0, 0.9)), portraits[0].shape[1::-1])
    for index, image in enumerate([*portraits, averted]):
        cv2.imwrite(f"{index:02}.png", image)
    assert run_cli("track", ".", "--csv", "gaze.csv")[0] == 0
    rows = read_rows(tmp_path / "gaze.csv")
    *portrait_targets, averted_target = (row["looks_at"] for row in rows)
    assert portrait_targets.count("camera") >= 0.9 * len(portrait_targets)
    assert averted_target == ""


def test_gaze_target_is_other_face_only_while_turned_to_it(pipeline, data_directory):
    """A father (face 0) looks at toys and then at his child (face 1).

    In frames 73 to 93 he is in full profile, facing both the child's head and a toy behind it, so
    `face 1` and no target are both correct. The frame ranges are model-labelled.
    """
    with open_source(str(data_directory / "videos/two-faces.mp4")) as source:
        targets = [
            {face.face_id: face.looks_at for face in result.faces}
            for result in pipeline.process_frames(source)
        ]
    father_targets = [frame_targets.get(0) for frame_targets in targets]
    assert not any(father_targets[:73] + father_targets[94:112])
    assert set(father_targets[73:94]) <= {None, "face 1"}
    assert father_targets[122:136].count("face 1") >= 11
    assert sum(bool(frame_targets.get(1)) for frame_targets in targets) <= 3
