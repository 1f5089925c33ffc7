"""Which gaze counts in a study: the participant's, in distinct frames, on or near the screen."""

import cv2
import numpy as np
import pytest

from gazecaps.app.study.tracking_result import load_tracking_result
from tests.app.study.helpers import (
    EXAMPLE_FPS,
    read_quality,
    read_result_column,
    read_result_rows,
    read_trial_frames,
    read_video_images,
    replace_video,
    rewrite_table,
    shift_row,
)
from tests.helpers import mark_as_new_frame


def pad_frame_rate(images, repeat_count):
    return [images[index - index % repeat_count] for index in range(len(images))]


def test_bystander_is_not_measured_after_participant_leaves(study, run_cli, data_directory):
    expected_dwell_s = read_result_column(study, "aois.csv", "dwell_s")
    images = read_video_images(study)
    height, width = images[0].shape[:2]
    portrait = cv2.imread(str(data_directory / "portraits/london/009_03.jpg"))
    bystander = cv2.resize(portrait, (height // 2,) * 2, interpolation=cv2.INTER_AREA)
    departure_index = read_trial_frames(study).start
    absence_s = 6
    images[departure_index:departure_index] = (
        [np.full_like(images[0], 150)] * absence_s * EXAMPLE_FPS
    )
    scenes = []
    for index, image in enumerate(images):
        scene = cv2.copyMakeBorder(image, 0, 0, width // 4, width // 4, cv2.BORDER_REPLICATE)
        top = 40 + round(20 * np.sin(index / 10))
        scene[top : top + height // 2, : height // 2] = bystander
        scenes.append(mark_as_new_frame(scene, index))
    replace_video(study, scenes)

    def delay_later_rows(row):
        is_later = float(row["start_s"]) * EXAMPLE_FPS > departure_index - 1
        return shift_row(row, absence_s * is_later)

    rewrite_table(study / "participants/p1/log.csv", delay_later_rows)
    assert run_cli("study", "analyse", study)[0] == 0
    assert read_quality(study)["included"] == "1"
    dwell_s = read_result_column(study, "aois.csv", "dwell_s")
    assert dwell_s == pytest.approx(expected_dwell_s, abs=0.3)


def test_frozen_camera_is_data_loss(study, run_cli):
    images = read_video_images(study)
    frozen_frames = read_trial_frames(study)[EXAMPLE_FPS:]
    images[frozen_frames.start : frozen_frames.stop] = [images[frozen_frames.start]] * len(
        frozen_frames
    )
    replace_video(study, images)
    assert run_cli("study", "analyse", study)[0] == 0
    quality = read_quality(study)
    expected_loss = len(frozen_frames) / len(read_trial_frames(study))
    assert float(quality["data_loss"]) == pytest.approx(expected_loss, abs=0.04)
    assert quality["included"] == "0"
    assert np.nansum(read_result_column(study, "aois.csv", "dwell_s")) < 1.3
    assert sum(read_result_column(study, "fixations.csv", "duration_s")) < 1.3


def test_camera_frozen_during_calibration_is_named_as_cause(study, run_cli):
    images = read_video_images(study)
    images[30:135] = [images[30]] * 105
    replace_video(study, images)
    assert run_cli("study", "analyse", study)[0] == 1
    assert "The video is frozen" in read_quality(study)["reason"]


def test_padded_video_reports_rate_of_distinct_frames(study, run_cli):
    replace_video(study, pad_frame_rate(read_video_images(study), 5))
    assert run_cli("study", "analyse", study, "--min-fps", 10)[0] == 0
    quality = read_quality(study)
    assert float(quality["fps"]) == pytest.approx(3, abs=0.1)
    assert quality["reason"] == "fps is under 10"
    assert quality["precision_deg"] == ""
    assert float(quality["data_loss"]) < 0.1
    assert min(read_result_column(study, "fixations.csv", "duration_s")) > 0
    assert sum(read_result_column(study, "aois.csv", "fixations")) >= 5


def test_fixation_metrics_are_empty_at_two_fps(study, run_cli):
    replace_video(study, pad_frame_rate(read_video_images(study), 8))
    assert run_cli("study", "analyse", study)[0] == 0
    rows = read_result_rows(study, "aois.csv")
    assert {row["fixations"] for row in rows} == {""}
    assert sum(float(row["dwell_s"]) for row in rows) > 5


@pytest.mark.parametrize(
    ("offset_in_errors", "is_on_screen"), [((0.6, 0.6), True), ((0.8, 0.8), False)]
)
def test_gaze_outside_screen_counts_within_participant_error(
    study, run_cli, offset_in_errors, is_on_screen
):
    cache_path = study / "results/.gazecaps/p1.npz"
    result = load_tracking_result(cache_path)
    result.screen_px[:] = (1500, 1000) + np.array(offset_in_errors) * result.metrics.accuracy_px
    result.save(cache_path)
    aoi_lines = ["stimulus,aoi,x_px,y_px,width_px,height_px", "sunrise,corner,1400,900,100,100"]
    (study / "aois.csv").write_text("\n".join(aoi_lines))
    assert run_cli("study", "analyse", study)[0] == 0
    (row,) = read_result_rows(study, "aois.csv")
    dwell_s = float(row["dwell_s"])
    off_screen_s = float(row["off_screen_s"])
    assert dwell_s + off_screen_s > 4
    assert (off_screen_s if is_on_screen else dwell_s) == 0
    assert (int(row["fixations"]) > 0) == is_on_screen
