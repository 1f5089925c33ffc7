"""ONNX export and quantisation, and the consistency of the shipped models and checkpoints."""

import dataclasses
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

from gazecaps.app.errors import ModelError
from gazecaps.app.gaze.estimator import load_estimator
from gazecaps.app.gaze.model import (
    DEFAULT_MODEL_PATH,
    GazeModel,
    compute_max_difference_deg,
    make_probe_inputs,
)
from gazecaps.app.gaze.model_lookup import resolve_model_path
from gazecaps.app.gaze.normalise import FACE_CROP
from gazecaps.app.pipeline import Pipeline
from gazecaps.app.sources.names import DEMO_CLIP_PATH
from gazecaps.export.assets.demo_clip import FPS, GAZE_ANGLES_DEG, load_demo_portrait, render_frame
from gazecaps.export.checkpoint import Checkpoint, find_checkpoint
from gazecaps.export.onnx import export
from gazecaps.export.onnx.shared_weights import export_with_shared_weights
from gazecaps.export.training.initialisation import create_initial_checkpoint
from tests.helpers import detect_faces, get_gaze_angles_deg, read_rows


@pytest.fixture(scope="module")
def paper_pipeline():
    return Pipeline(load_estimator(resolve_model_path("paper")))


@torch.no_grad()
def assert_model_matches_checkpoint(model_path, checkpoint_path):
    checkpoint = Checkpoint.load(checkpoint_path)
    model = GazeModel(model_path, "cpu")
    inputs = make_probe_inputs(checkpoint.crop, 3)
    outputs = checkpoint.network(*map(torch.from_numpy, inputs.values()))
    expected = outputs[0] if checkpoint.crop.is_eye_crop else outputs
    actual = model.network(**inputs)["gaze"]
    assert compute_max_difference_deg(actual, expected.numpy()) < export.GAZE_TOLERANCE_DEG
    assert model.info == checkpoint.build_model_info()


@pytest.mark.parametrize("name", ["fast", "paper"])
def test_shipped_model_matches_shipped_checkpoint(name):
    model_path = resolve_model_path(name)
    assert_model_matches_checkpoint(model_path, find_checkpoint(name))
    graph = onnx.load(model_path, load_external_data=False).graph
    assert not any(node.metadata_props for node in graph.node)


def test_shared_weights_export_reads_tensors_from_checkpoint(tmp_path):
    checkpoint_path = tmp_path / "model.safetensors"
    Checkpoint.load(find_checkpoint("paper")).save(checkpoint_path, half_precision=True)
    model_path = export_with_shared_weights(checkpoint_path)
    assert model_path.stat().st_size < 0.01 * checkpoint_path.stat().st_size
    assert_model_matches_checkpoint(model_path, checkpoint_path)


def test_export_that_differs_from_torch_writes_no_file(tmp_path, monkeypatch):
    checkpoint = Checkpoint.load(find_checkpoint("fast"))
    checkpoint.network.head.to_gaze.weight.data *= 1.02
    monkeypatch.setattr(export, "_trace_network", lambda *_: onnx.load(DEFAULT_MODEL_PATH))
    with pytest.raises(ModelError, match="differs from torch"):
        export.export_onnx(checkpoint, tmp_path / "output/model.onnx")
    assert not list(tmp_path.glob("output/*"))


def test_paper_estimates_gaze_angles_of_demo_clip(paper_pipeline, demo_frames):
    faces = [detect_faces(paper_pipeline, frame.image)[0] for frame in demo_frames[20::FPS]]
    angles_deg = np.array([get_gaze_angles_deg(face) for face in faces])
    expected_deg = GAZE_ANGLES_DEG - np.mean(GAZE_ANGLES_DEG, 0)
    assert angles_deg - angles_deg.mean(0) == pytest.approx(expected_deg, abs=7)


def test_paper_replaces_gaze_direction_but_not_origin(paper_pipeline, pipeline, portrait):
    (paper_face,) = detect_faces(paper_pipeline, portrait)
    (fast_face,) = detect_faces(pipeline, portrait)
    paper_angles_deg = get_gaze_angles_deg(paper_face)
    assert not np.allclose(paper_angles_deg, get_gaze_angles_deg(fast_face), atol=0.01)
    assert paper_face.origin_cam_mm == pytest.approx(fast_face.origin_cam_mm)


def test_paper_gives_no_gaze_for_closed_eyes(paper_pipeline):
    subject = load_demo_portrait(520)
    image = render_frame(subject, subject.head[0], subject.gaze[0], closure=1)
    (face,) = detect_faces(paper_pipeline, image)
    assert face.blink
    assert face.gaze is None


@pytest.mark.parametrize(("precision", "max_size_mb"), [("int8", 13), ("float16", 24)])
def test_quantised_export_is_smaller_and_independent_of_batch_size(precision, max_size_mb, run_cli):
    assert run_cli("export", "paper", "-o", "model.onnx", "--precision", precision)[0] == 0
    assert Path("model.onnx").stat().st_size < max_size_mb * 10**6
    yaws_deg = {}
    for batch_size in (1, 2):
        table_path = Path(f"{batch_size}.csv")
        options = ("--model", "model.onnx", "--batch", batch_size, "--duration", 0.09)
        assert run_cli("track", DEMO_CLIP_PATH, "--csv", table_path, *options)[0] == 0
        yaws_deg[batch_size] = [float(row["yaw_deg"]) for row in read_rows(table_path)]
    assert len(yaws_deg[1]) == 3
    assert yaws_deg[2] == pytest.approx(yaws_deg[1], abs=0.02)


def test_gaze_origin_follows_origin_in_model_metadata(tmp_path, portrait):
    crop = dataclasses.replace(FACE_CROP, origin="crop_centre")
    checkpoint = create_initial_checkpoint("paper", "mlp", crop, "random", 0)
    export.export_onnx(checkpoint, tmp_path / "model.onnx")
    (face,) = detect_faces(Pipeline(load_estimator(tmp_path / "model.onnx")), portrait)
    offset_from_eyes_mm = (face.origin_cam_mm - face.eyes_cam_mm.mean(0))[:2]
    assert offset_from_eyes_mm == pytest.approx((0, 21), abs=3)


def test_half_precision_checkpoint_has_half_the_size_and_equal_weights(run_cli, tmp_path):
    original_path = find_checkpoint("fast")
    half_path = tmp_path / "half.safetensors"
    assert run_cli("export", "fast", "-o", half_path)[0] == 0
    assert half_path.stat().st_size < 0.53 * original_path.stat().st_size
    expected = Checkpoint.load(original_path).network.state_dict()
    actual = Checkpoint.load(half_path).network.state_dict()
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-6)
