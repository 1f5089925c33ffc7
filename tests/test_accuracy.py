"""Accuracy regression tests for the default model and the tracker, on held-out real people."""

import numpy as np
import pytest

from benchmarks.blinks import AMBIGUOUS_RANGES, CLOSURES, expand_frame_ranges
from benchmarks.breakdown import load_held_out_portraits
from gazecaps.app.geometry import compute_angle_between_deg, direction_to_angles
from gazecaps.app.sources.names import open_source
from gazecaps.export.evaluation.labels import load_frame, read_labels
from gazecaps.export.evaluation.metrics import estimate_nearest_face


def track_video_faces(pipeline, path):
    """Return the faces of each frame."""
    with open_source(str(path)) as source:
        return [result.faces for result in pipeline.process_frames(source)]


def test_gaze_on_eye_contact_portraits_points_at_camera(pipeline, data_directory):
    images = load_held_out_portraits(data_directory / "portraits/london")
    images += load_held_out_portraits(data_directory / "portraits/congress")
    faces = [estimate_nearest_face(pipeline, image, None) for image in images]
    faces = [face for face in faces if face and face.gaze]
    estimated = np.array([face.gaze.direction_cam for face in faces])
    expected = np.array([-face.origin_cam_mm for face in faces])
    offsets_deg = np.degrees(direction_to_angles(estimated) - direction_to_angles(expected))
    assert len(faces) > 0.95 * len(images)
    assert compute_angle_between_deg(estimated, expected).mean() < 4.6
    assert offsets_deg.mean(0) == pytest.approx((-1, 0), abs=1)


def test_gaze_slope_is_near_one_for_rotated_heads(pipeline, data_directory):
    directory = data_directory / "pointing04"
    expected_deg = []
    estimated_deg = []
    for label in read_labels(directory / "labels.csv"):
        label_deg = np.degrees(direction_to_angles(label.direction_cam)).round()
        is_held_out = label.person in ("p02", "p09", "p13")
        if is_held_out and label.run == "1" and all(abs(label_deg) <= (30, 45)):
            image = load_frame(label.row, [directory])
            if gaze := estimate_nearest_face(pipeline, image, label.fov_deg).gaze:
                expected_deg.append(label_deg)
                estimated_deg.append((gaze.pitch_deg, gaze.yaw_deg))
    expected_deg = np.array(expected_deg)
    estimated_deg = np.array(estimated_deg)
    slopes = [np.polyfit(expected_deg[:, axis], estimated_deg[:, axis], 1)[0] for axis in (0, 1)]
    assert len(estimated_deg) > 95
    assert np.linalg.norm(estimated_deg - expected_deg, axis=1).mean() < 6.5
    assert slopes == pytest.approx((0.9, 0.95), abs=0.1)


@pytest.mark.parametrize("clip", CLOSURES)
def test_blink_detection_finds_every_closure_with_few_false_positives(
    pipeline, data_directory, clip
):
    frames = track_video_faces(pipeline, data_directory / "videos" / clip)
    blink_frames = {
        index for index, faces in enumerate(frames) if any(face.blink for face in faces)
    }
    assert all(expand_frame_ranges([closure]) & blink_frames for closure in CLOSURES[clip])
    false_positives = blink_frames - expand_frame_ranges(CLOSURES[clip], margin=1)
    assert len(false_positives - expand_frame_ranges(AMBIGUOUS_RANGES[clip])) <= 3
    assert {face.face_id for faces in frames for face in faces} == {0}


@pytest.mark.parametrize(
    ("clip", "person_count"), [("far.mkv", 1), ("far-hand-over-face.mkv", 1), ("two-faces.mp4", 2)]
)
def test_distant_and_occluded_faces_keep_ids_without_false_tracks(
    pipeline, data_directory, clip, person_count
):
    frames = track_video_faces(pipeline, data_directory / "videos" / clip)
    ids_by_frame = [{face.face_id for face in faces} for faces in frames]
    assert set().union(*ids_by_frame) == set(range(person_count))
    assert np.mean([len(ids) == person_count for ids in ids_by_frame]) > 0.75
