"""Reruns: what is tracked again, what is deleted, and what is kept."""

import json
import shutil

import numpy as np
import pytest

from gazecaps.app.study.analysis import StudyAnalysis
from tests.app.study.helpers import read_quality, rewrite_table, shift_row
from tests.helpers import read_rows


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def downgrade_to_format_1(results_directory):
    """Rewrite the manifest and the cache files as version 0.1.0 stored them."""
    manifest_path = results_directory / ".gazecaps/files.json"
    manifest_path.write_text(json.dumps(json.loads(manifest_path.read_text())["files"]))
    for cache_path in manifest_path.parent.glob("*.npz"):
        with np.load(cache_path) as arrays:
            frames = arrays["frames"]
            _, metrics, _ = json.loads(arrays["about"].item())
        del metrics["last_frame_s"]
        np.savez(cache_path, frames=frames, about=json.dumps(["0123abcd", metrics]))


def run_interrupted_analysis(run_cli, monkeypatch, study):
    """Run the analysis, and interrupt it after tracking."""

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(StudyAnalysis, "write_results", interrupt)
        assert run_cli("study", "analyse", study)[0] != 0


def test_rerun_tracks_only_changed_participants_and_deletes_withdrawn_ones(study, run_cli):
    shutil.rmtree(study / "participants/p2")
    (study / "results/notes.txt").write_text("notes")
    rewrite_table(study / "aois.csv", lambda row: row["aoi"] == "picture" and row)
    status, output, errors = run_cli("study", "analyse", study, "--max-loss", 0.9)
    assert (status, errors) == (0, [])
    assert "2 of 2" in output
    assert {row["aoi"] for row in read_rows(study / "results/aois.csv")} == {"picture"}
    assert not list((study / "results").rglob("*p2*"))
    assert (study / "results/notes.txt").read_text() == "notes"

    shutil.copytree(study / "participants/p1", study / "participants/p3", dirs_exist_ok=True)
    assert run_cli("study", "analyse", study)[2] == ["Tracked p3 (1 of 1)."]


def test_output_directory_with_inputs_or_unrelated_files_is_rejected(study, run_cli, tmp_path):
    (tmp_path / "thesis").mkdir()
    (tmp_path / "thesis/report.html").write_text("unrelated")
    for output_directory in (study, study / "stimuli/x", tmp_path / "thesis"):
        status, _, (error,) = run_cli("study", "analyse", study, "-o", output_directory)
        assert status == 1
        assert "Choose another --out" in error
    assert run_cli("study", "example", study)[0] == 1


@pytest.mark.parametrize("is_format_1", [False, True])
def test_results_of_another_study_are_not_replaced(study, run_cli, tmp_path, is_format_1):
    other_study = shutil.copytree(study, tmp_path / "other", ignore=shutil.ignore_patterns("p2"))
    if is_format_1:
        downgrade_to_format_1(study / "results")
    expected_files = read_files(study / "results")
    status, _, (error,) = run_cli("study", "analyse", other_study, "-o", study / "results")
    assert status == 1
    assert "another study, 'study'" in error
    assert read_files(study / "results") == expected_files


@pytest.mark.parametrize("is_format_1", [False, True])
def test_results_are_kept_after_videos_are_removed(study, run_cli, is_format_1):
    if is_format_1:
        downgrade_to_format_1(study / "results")
    expected_files = read_files(study / "results")
    del expected_files[study / "results/.gazecaps/files.json"]
    for video_path in study.glob("participants/*/video.mp4"):
        video_path.unlink()
    status, output, _ = run_cli("study", "analyse", study, "--overwrite")
    assert status == 0
    assert "3 without a video" in output
    assert read_files(study / "results").items() >= expected_files.items()


def test_cache_without_video_is_kept_after_invalid_log(study, run_cli):
    expected_quality = read_quality(study)
    (study / "participants/p1/video.mp4").unlink()
    log_path = study / "participants/p1/log.csv"
    original_log = log_path.read_bytes()
    rewrite_table(log_path, lambda row: shift_row(row, 1))
    assert run_cli("study", "analyse", study)[0] == 1
    assert "targets in log.csv have changed" in read_quality(study)["reason"]
    log_path.write_bytes(original_log)
    assert run_cli("study", "analyse", study)[0] == 0
    assert read_quality(study) == expected_quality


def test_participant_tracked_in_interrupted_run_is_deleted_on_withdrawal(
    study, run_cli, monkeypatch
):
    shutil.copytree(study / "participants/p1", study / "participants/p4")
    run_interrupted_analysis(run_cli, monkeypatch, study)
    assert (study / "results/gaze/p4.csv").exists()
    shutil.rmtree(study / "participants/p4")
    assert run_cli("study", "analyse", study)[0] == 0
    assert not list((study / "results").rglob("*p4*"))


def test_withdrawn_participant_is_deleted_even_if_run_is_interrupted(study, run_cli, monkeypatch):
    shutil.rmtree(study / "participants/p2")
    run_interrupted_analysis(run_cli, monkeypatch, study)
    remaining_names = {path.name for path in read_files(study / "results")}
    suffixes = ("csv", "csv.json", "npz")
    tracking_names = {f"{name}.{suffix}" for name in ("p1", "p3") for suffix in suffixes}
    assert remaining_names == {"files.json", *tracking_names}
