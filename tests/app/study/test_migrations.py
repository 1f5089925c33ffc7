import shutil
from pathlib import Path

import pytest

from gazecaps.app.study.migrations import is_noiseless_example_video
from tests.app.study.helpers import read_quality, rewrite_table, shift_row


def test_example_study_without_sensor_noise_gives_released_values(run_cli, monkeypatch):
    monkeypatch.setattr("gazecaps.app.study.example.add_sensor_noise", lambda image, _: image)
    study = Path("study")
    assert run_cli("study", "example", study)[0] == 0
    for name in ("p2", "p3"):
        assert is_noiseless_example_video(study / "participants" / name / "video.mp4")
        shutil.rmtree(study / "participants" / name)
    assert run_cli("study", "analyse", study)[0] == 0
    quality = read_quality(study)
    assert (quality["fps"], quality["data_loss"]) == ("15.0", "0.038")
    assert float(quality["accuracy_deg"]) == pytest.approx(0.56, abs=0.3)

    rewrite_table(study / "participants/p1/log.csv", lambda row: shift_row(row, 0.1))
    assert not is_noiseless_example_video(study / "participants/p1/video.mp4")


def test_current_example_is_not_migrated(example_study):
    video_paths = list(example_study.glob("participants/*/video.mp4"))
    assert list(map(is_noiseless_example_video, video_paths)) == [False] * 3
