"""Model lookup, metadata validation and the shipped `paper` model."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

from gazecaps.app.errors import ModelError
from gazecaps.app.gaze.model import DEFAULT_MODEL_PATH, GazeModel
from gazecaps.app.gaze.model_lookup import (
    find_shipped_model,
    format_model_name,
    resolve_model_path,
)
from gazecaps.models.weights import WEIGHTS_DIRECTORY

PAPER_FINGERPRINT = "paper-e609bced-7bdc2005"
"""That of `gazecaps export paper` in every release."""


@pytest.mark.parametrize("name", ["fast", "paper"])
def test_model_name_resolves_to_shipped_file(name):
    path = resolve_model_path(name)
    assert GazeModel(path, "cpu").info.architecture == name
    assert format_model_name(path) == name


def test_path_selects_file_that_has_a_model_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("paper").touch()
    assert resolve_model_path("paper").parent == WEIGHTS_DIRECTORY
    assert resolve_model_path("./paper") == tmp_path / "paper"
    assert resolve_model_path(Path("paper")) == tmp_path / "paper"
    assert format_model_name(tmp_path / "paper") == str(tmp_path / "paper")


def test_unknown_model_error_lists_model_names():
    with pytest.raises(ModelError, match="fast, paper or an ONNX file, got 'slow'"):
        resolve_model_path("slow")


@pytest.mark.parametrize(
    ("fingerprint", "expected_name"),
    [
        ("fast-05754c3a", "fast-0.1.onnx"),
        (PAPER_FINGERPRINT, "paper.onnx"),
        (PAPER_FINGERPRINT.rpartition("-")[0], "paper.onnx"),
        (f"{PAPER_FINGERPRINT}+fast-00000000-00000000", "paper.onnx"),
        ("fast-00000000-00000000", None),
        ("*", None),
        ("", None),
    ],
)
def test_fingerprint_finds_shipped_model(fingerprint, expected_name):
    path = find_shipped_model(fingerprint)
    assert (path and path.name) == expected_name


def test_default_model_is_found_only_by_its_full_fingerprint():
    info = GazeModel(device="cpu").info
    assert find_shipped_model(info.fingerprint) == DEFAULT_MODEL_PATH
    assert find_shipped_model(info.run_id) is None


def test_paper_loads_without_training_packages():
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'onnx', 'safetensors']))\n"
        "from gazecaps.app.gaze.model import GazeModel, resolve_model_path\n"
        "print(GazeModel(resolve_model_path('paper'), 'cpu').info.fingerprint)"
    )
    repository_directory = Path(__file__).parents[3]
    output = subprocess.check_output([sys.executable, "-c", script], cwd=repository_directory)
    assert output.decode().strip() == PAPER_FINGERPRINT


def test_paper_loads_from_hard_links(tmp_path):
    """uv installs a package as hard links to its cache."""
    (tmp_path / "installed").mkdir()
    for name in ("paper.onnx", "paper.safetensors"):
        shutil.copy(WEIGHTS_DIRECTORY / name, tmp_path)
        os.link(tmp_path / name, tmp_path / "installed" / name)
    model = GazeModel(tmp_path / "installed/paper.onnx", "cpu")
    assert model.info.fingerprint == PAPER_FINGERPRINT


@pytest.mark.parametrize(("name", "expected_count"), [("fast", 1), ("paper", 2)])
def test_thread_count_applies_only_to_whole_face_models(name, expected_count):
    model = GazeModel(resolve_model_path(name), "cpu", thread_count=2)
    assert model.network._session.get_session_options().intra_op_num_threads == expected_count


@pytest.mark.parametrize(
    ("changed_entries", "message"),
    [
        ({"format": 99, "crop": None}, "newer gazecaps"),
        ({"crop": {}}, "damaged.*kind"),
        ({"training": []}, "damaged.*training"),
        (
            {"crop": {"kind": "eyes", "width_px": 10**6, "height_px": 9, "focal_px": 1}},
            "damaged.*width_px",
        ),
        (
            {"crop": {"kind": "eyes", "width_px": 64, "height_px": 9, "focal_px": float("nan")}},
            "damaged.*focal_px",
        ),
        (
            {"crop": {"kind": "eyes", "width_px": 64, "height_px": 9, "focal_px": 1}},
            "failed to run",
        ),
    ],
)
def test_invalid_metadata_is_rejected(tmp_path, changed_entries, message):
    model = onnx.load(DEFAULT_MODEL_PATH)
    (entry,) = model.metadata_props
    entry.value = json.dumps(json.loads(entry.value) | changed_entries)
    onnx.save(model, tmp_path / "model.onnx")
    with pytest.raises(ModelError, match=message):
        GazeModel(tmp_path / "model.onnx", "cpu")
