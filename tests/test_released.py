"""Files that earlier releases stored. Each directory of `released` was written by that release."""

import copy
import json
import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

from gazecaps.app.calibration.schema import describe_profile, encode_profile
from gazecaps.app.calibration.store import ProfileStore
from gazecaps.app.gaze.model import GazeModel
from gazecaps.app.recognition.people import load_people
from gazecaps.export.checkpoint import Checkpoint, find_checkpoint
from gazecaps.models.weights import WEIGHTS_DIRECTORY
from tests.helpers import read_rows

RELEASED_DIRECTORY = Path(__file__).with_name("released")
TABLE_PATH = Path("tables/clip.mp4.csv")
SIDECAR_PATH = Path("tables/clip.mp4.csv.json")
CLIP_PATHS = {"0.1": "study/a/clip.mp4", "67efd54": "clips/clip.mp4"}
PERSON_NAMES = {"0.1": "Ann", "67efd54": "Zoë"}
INVALID_VALUES = [None, "x", [], {}, 0, -1, 1e999, [1], {"a": 1}]


@pytest.fixture(params=CLIP_PATHS)
def release(request, tmp_path):
    """Copy one release's files into the working directory, and return its name."""
    shutil.copytree(RELEASED_DIRECTORY / request.param, tmp_path, dirs_exist_ok=True)
    os.utime(tmp_path / TABLE_PATH, (4e9, 4e9))  # A finished table is newer than its video.
    return request.param


def use_release(name):
    return pytest.mark.parametrize("release", [name], indirect=True)


def read_screen_points_px(table_path):
    rows = read_rows(table_path)
    return np.array([(row["screen_x_px"], row["screen_y_px"]) for row in rows], float)


def test_profile_round_trips_without_changes(release):
    store = ProfileStore()
    name = PERSON_NAMES[release]
    assert store.list_names() == [name]
    assert encode_profile(store.load_profile(name)) == store.get_path(name).read_text()


def test_profile_description_matches_stored_sidecar(release, tmp_path):
    profile = ProfileStore().load_profile(PERSON_NAMES[release])
    settings = json.loads((tmp_path / SIDECAR_PATH).read_text())["settings"]
    assert describe_profile(profile) == settings["calibration"]


def test_profile_reproduces_stored_screen_points(release, run_cli):
    options = ("--csv", "o.csv", "--profile", PERSON_NAMES[release], "--exact")
    assert run_cli("track", CLIP_PATHS[release], *options)[0] == 0
    expected_px = read_screen_points_px(TABLE_PATH)
    assert read_screen_points_px(Path("o.csv")) == pytest.approx(expected_px, abs=10)


@use_release("67efd54")
def test_format_2_samples_load_with_every_column(release):
    store = ProfileStore()
    samples = store.load_samples(store.load_profile("Zoë"))
    with np.load(store.get_path("Zoë").with_suffix(".npz")) as stored:
        assert np.array_equal(samples.image, stored["image"])
        assert np.array_equal(samples.gaze_rad, stored["gaze_rad"])
        assert np.array_equal(samples.target_px, stored["target_px"])
        assert np.array_equal(samples.segment_id, stored["visit"])
    assert {len(column) for column in samples.to_arrays().values()} == {15}
    assert not samples.is_click.any()


@use_release("67efd54")
def test_format_2_profile_is_refitted_for_another_model(release, run_cli):
    options = ("--csv", "o.csv", "--profile", "Zoë", "--model", WEIGHTS_DIRECTORY / "fast-0.1.onnx")
    status, _, messages = run_cli("track", CLIP_PATHS[release], *options)
    assert status == 0
    assert "refitted" in messages[0]
    expected_px = read_screen_points_px(TABLE_PATH)
    assert read_screen_points_px(Path("o.csv")) == pytest.approx(expected_px, abs=100)


def test_enrolled_person_is_recognised_and_can_be_forgotten(release, run_cli):
    name = PERSON_NAMES[release]
    (person,) = load_people()
    with np.load(next(Path("home/faces").iterdir())) as stored:
        assert np.array_equal(person.face_images, stored["pictures"])

    assert run_cli("track", CLIP_PATHS[release], "--csv", "o.csv", "--recognise")[0] == 0
    last_row = read_rows(Path("o.csv"))[-1]
    assert last_row["person"] == name
    assert last_row["screen_x_px"]

    profile_path = ProfileStore().get_path(name)
    shutil.copy(profile_path, profile_path.with_stem(profile_path.stem.upper()))
    assert run_cli("faces", "forget", name.lower())[0] == 0
    assert [path for path in Path("home").rglob("*") if path.is_file()] == []


def test_finished_table_is_plotted_and_not_tracked_again(release, run_cli, monkeypatch):
    clip_directory = Path(CLIP_PATHS[release]).parent
    profile_options = ("--profile", PERSON_NAMES[release])
    if release == "67efd54":
        profile_options += ("--exact",)
    assert run_cli("plot", TABLE_PATH)[0] == 0
    top_directory = clip_directory.parts[0]
    _, output, _ = run_cli("track", top_directory, "--out-dir", "tables", *profile_options)
    assert "Skipped 1" in output

    monkeypatch.chdir(top_directory)
    relative_directory = clip_directory.relative_to(top_directory)
    _, output, _ = run_cli("track", relative_directory, "--out-dir", "../tables", *profile_options)
    assert "Skipped 1" in output


@use_release("67efd54")
def test_study_analysis_reproduces_stored_results(release, run_cli):
    def read_dwell_times_s():
        rows = read_rows(Path("study/results/aois.csv"))
        return {(row["stimulus"], row["aoi"]): float(row["dwell_s"]) for row in rows}

    expected_s = read_dwell_times_s()
    assert run_cli("study", "analyse", "study")[0] == 0
    assert read_dwell_times_s() == pytest.approx(expected_s, abs=0.15)
    assert read_rows(Path("study/results/quality.csv"))[0]["included"] == "1"


def test_checkpoint_checksum_changes_only_with_weights(tmp_path):
    paper = Checkpoint.load(find_checkpoint("paper"))
    paper.save(tmp_path / "again.safetensors")
    reloaded = Checkpoint.load(tmp_path / "again.safetensors")
    assert reloaded.weights_checksum == reloaded.released_weights == paper.weights_checksum
    next(reloaded.network.parameters()).data *= 1.01
    assert reloaded.weights_checksum != paper.weights_checksum


@use_release("0.1")
def test_format_1_profile_rejects_other_weights_with_same_metadata(release, run_cli):
    changed = Checkpoint.load(find_checkpoint("fast"))
    next(changed.network.parameters()).data *= 1.01
    changed.save(Path("changed.safetensors"))
    for name in ("changed.safetensors", "fast"):
        assert run_cli("export", name, "-o", f"{name}.onnx")[0] == 0
    edited = onnx.load("fast.onnx")
    kernel = max(edited.graph.initializer, key=lambda tensor: len(tensor.raw_data))
    kernel.raw_data = (np.frombuffer(kernel.raw_data, np.float32) * 2).tobytes()
    onnx.save(edited, "edited.onnx")

    names = ("fast.onnx", "changed.safetensors.onnx", "edited.onnx")
    assert len({GazeModel(Path(name), "cpu").info.fingerprint for name in names}) == 3
    command = ("track", CLIP_PATHS[release], "--jsonl", "--profile", "Ann", "--model")
    for name in names[1:]:
        _, _, errors = run_cli(*command, name)
        assert "was calibrated for the model" in errors[0]
    assert run_cli(*command, WEIGHTS_DIRECTORY / "fast-0.1.onnx")[0] == 0


def corrupt_random_value(document, rng):
    """Return a copy of the JSON `document` with one value, at any depth, replaced."""
    document = copy.deepcopy(document)
    parent = document
    while True:
        key = rng.choice([*parent]) if isinstance(parent, dict) else rng.integers(len(parent))
        has_children = parent[key] and isinstance(parent[key], dict | list)
        if not has_children or rng.random() < 0.25:
            parent[key] = INVALID_VALUES[rng.integers(len(INVALID_VALUES))]
            return document
        parent = parent[key]


@pytest.mark.parametrize(
    ("release", "path", "command"),
    [
        (
            "0.1",
            "home/profiles/Ann.json",
            "track study/a/clip.mp4 --jsonl --profile Ann --duration 0.05",
        ),
        (
            "67efd54",
            "home/profiles/Zo%C3%AB.json",
            "track clips/clip.mp4 --jsonl --profile Zoë --duration 0.05",
        ),
        ("0.1", SIDECAR_PATH, "track study/a --out-dir tables --profile Ann"),
    ],
    indirect=["release"],
)
def test_corrupt_value_gives_at_most_one_error_line(release, run_cli, path, command):
    rng = np.random.default_rng(0)
    original = json.loads(Path(path).read_text())
    failure_count = 0
    for _ in range(40):
        Path(path).write_text(json.dumps(corrupt_random_value(original, rng)))
        status, _, errors = run_cli(*command.split())
        assert len(errors) == status or status == 0
        failure_count += status
    assert failure_count > 5
