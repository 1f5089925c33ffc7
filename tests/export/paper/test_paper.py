import json
import shutil

import cv2
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from gazecaps.app.errors import ModelError
from gazecaps.app.gaze.normalise import FACE_CROP
from gazecaps.export.checkpoint import Checkpoint, find_checkpoint
from gazecaps.export.datasets.layouts import open_dataset
from gazecaps.export.paper.attention import LayerAttention, compute_eye_mask, explain_predictions
from gazecaps.export.paper.face_batch import sample_faces
from gazecaps.export.training import initialisation
from gazecaps.export.training.initialisation import create_initial_checkpoint
from gazecaps.models.heads import HEADS
from gazecaps.models.resnet import ResNet18
from tests.helpers import detect_faces, read_rows

SHORT_RUN_OPTIONS = ("--samples", 2, "--batch", 2, "--start", "random", "--device", "cpu")


@pytest.fixture(autouse=True)
def delete_run_outputs(tmp_path):
    yield
    shutil.rmtree(tmp_path)  # Each run leaves 45 MB.


def read_cells(path):
    return {(cell["row"], cell["column"]): cell for cell in json.loads(path.read_text())["cells"]}


def test_table_4_matches_published_flops_and_heads_have_equal_size(run_cli, tmp_path):
    status, stdout, _ = run_cli("reproduce", 4, "-o", ".")
    assert status == 0
    assert "11.37 (11.7)" in stdout
    assert "1.82 (1.82)" in stdout
    sizes = [read_cells(tmp_path / "table-4.json")[head, "Parameters, M"]["ours"] for head in HEADS]
    assert max(sizes) < 1.01 * min(sizes)


@pytest.mark.parametrize("head", HEADS)
def test_each_head_trains_exports_and_tracks(head, run_cli, write_dataset, tmp_path):
    assert run_cli("train", write_dataset("gaze360"), "--head", head, *SHORT_RUN_OPTIONS)[0] == 0
    assert run_cli("export", "runs/paper/model.safetensors", "-o", "m.onnx")[0] == 0
    assert (
        run_cli(
            "track", write_dataset("user_frames") / "0.png", "--csv", "o.csv", "--model", "m.onnx"
        )[0]
        == 0
    )
    assert read_rows(tmp_path / "o.csv")[0]["yaw_deg"]
    status, stdout, _ = run_cli("evaluate", write_dataset("gaze360"), "--model", "m.onnx", "--json")
    assert (status, [*json.loads(stdout)["people"]]) == (0, ["rec_007/000002"])
    _, _, (error,) = run_cli("evaluate", write_dataset("gaze360"))
    assert "must be a `paper` model" in error


def test_training_fits_dataset_and_records_its_crop(run_cli, write_dataset, tmp_path):
    options = ("--samples", 60, "--batch", 4, "--start", "random", "--head", "mlp")
    assert run_cli("train", write_dataset("rtgene"), *options)[0] == 0
    checkpoint = Checkpoint.load(tmp_path / "runs/paper/model.safetensors")
    faces = sample_faces(open_dataset(write_dataset("rtgene")), 4)
    assert (checkpoint.crop, checkpoint.crop.level) == (faces.crop, False)
    assert checkpoint.training["people"] == ["s001", "s002", "s003", "s005"]
    gaze = checkpoint.network.train()(torch.from_numpy(faces.images)).detach().numpy()
    assert np.degrees(abs(gaze - faces.true_gaze_rad)).mean() < 6


def test_table_5_pretrains_once_and_holds_out_each_person(run_cli, write_dataset, tmp_path):
    command = (
        "reproduce",
        5,
        write_dataset("xgaze"),
        write_dataset("mpii_raw"),
        "-o",
        ".",
        *SHORT_RUN_OPTIONS,
    )
    status, stdout, _ = run_cli(*command)
    assert status == 0
    assert "(4.06)" in stdout
    (cell,) = read_cells(tmp_path / "table-5.json").values()
    folds = cell["details"]["folds"].values()
    assert cell["ours"] == pytest.approx(np.mean([fold["error_deg"] for fold in folds]))
    for fold in folds:
        assert sorted([*fold["people"], *fold["training"]["people"]]) == ["p00", "p01", "p02"]
        assert fold["training"]["start"]["dataset"] == "ETH-XGaze"
    # A second call reuses the finished runs, so it prints the same table and no throughput.
    expected_lines = [line for line in stdout.splitlines() if not line.startswith("Throughput")]
    status, stdout, _ = run_cli(*command)
    assert (status, stdout.splitlines()) == (0, expected_lines)

    leaked_checkpoint = "capsules/MPIIFaceGaze/leave-one-out-2/model.safetensors"
    status, _, (error,) = run_cli(
        "reproduce", 5, write_dataset("mpii_raw"), "--start", leaked_checkpoint
    )
    assert status == 1
    assert "was trained on p00" in error


def test_tables_1_to_3_contain_published_cells(run_cli, write_dataset, tmp_path):
    for table, layout_names in {1: ["xgaze"], 2: ["gaze360"], 3: ["eyediap", "gaze360"]}.items():
        assert (
            run_cli(
                "reproduce", table, *map(write_dataset, layout_names), "-o", ".", *SHORT_RUN_OPTIONS
            )[0]
            == 0
        )
    table_1, table_2, table_3 = (read_cells(tmp_path / f"table-{n}.json") for n in (1, 2, 3))
    assert [cell["paper"] for cell in table_1.values()] == [0.83, 0.77, 0.9, 0.77]
    assert [cell["paper"] for cell in table_2.values()] == [15.41, 11.79, 11.32, 10.04]
    assert table_3["capsules from Gaze360", "EYEDIAP, °"]["paper"] == 9.2
    assert [*table_3["mlp from EYEDIAP", "Gaze360, °"]["details"]["people"]] == ["rec_007/000002"]
    assert all(cell["ours"] > 0 for table in (table_1, table_2, table_3) for cell in table.values())


@torch.no_grad()
def test_rescaled_imagenet_weights_preserve_feature_maps(tmp_path, monkeypatch):
    classifier = ResNet18()
    images = torch.randn(4, 3, 64, 64)
    for parameter in classifier.parameters():
        parameter *= 10 if parameter.ndim == 4 else 1
    for _ in range(30):
        classifier(images)
    save_file(classifier.state_dict() | {"fc.bias": torch.zeros(1000)}, tmp_path / "imagenet")
    monkeypatch.setattr(initialisation, "_download_imagenet_weights", lambda: tmp_path / "imagenet")
    resnet = create_initial_checkpoint(
        "paper", "mlp", FACE_CROP, "imagenet", 0
    ).network.resnet.eval()
    assert resnet.layer4[0].conv1.weight.std() < 0.05
    torch.testing.assert_close(resnet(images), classifier.eval()(images), rtol=0, atol=0.02)


def test_initialisation_loads_compatible_backbone_or_head():
    fast, paper = (Checkpoint.load(find_checkpoint(name)).network for name in ("fast", "paper"))
    from_fast = create_initial_checkpoint("paper", "capsules", FACE_CROP, "fast", 0).network
    torch.testing.assert_close(from_fast.head.state_dict(), fast.head.state_dict())
    from_paper = create_initial_checkpoint("paper", "mlp", FACE_CROP, "paper", 0).network
    torch.testing.assert_close(from_paper.resnet.state_dict(), paper.resnet.state_dict())
    with pytest.raises(ModelError, match="neither the paper backbone nor the mlp head"):
        create_initial_checkpoint("paper", "mlp", FACE_CROP, "fast", 0)


def test_activation_score_matches_equation_9():
    layer = LayerAttention(np.array([[0, 1, 0.5, 1]]), {"eyes": np.array([[1, 1, 0, 1]])})
    assert layer.compute_activation_score("eyes") == pytest.approx([1 - 1.25 / 4])


def test_eye_mask_covers_eyes_and_maps_have_published_shapes(write_dataset, pipeline):
    faces = sample_faces(open_dataset(write_dataset("xgaze")), 2)
    (face,) = detect_faces(pipeline, faces.images[0])
    x, y = face.landmarks_px[[33, 133, 362, 263, 4]].round().astype(int).T
    assert compute_eye_mask(FACE_CROP)[y, x].tolist() == [True, True, True, True, False]
    explanation = explain_predictions(Checkpoint.load(find_checkpoint("paper")), faces)
    assert explanation.grad_cam.shape == (2, 7, 7)
    for layer, count in zip(explanation.layers.values(), (64, 32), strict=True):
        for values in (layer.attention, *layer.differences.values()):
            assert values.shape == (2, count)
            assert (values.min(), values.max()) == pytest.approx((0, 1), abs=1e-4)


@pytest.mark.parametrize("checkpoint", ["paper", "fast"])
def test_explain_writes_figure_and_prints_scores(checkpoint, run_cli, write_dataset):
    status, stdout, _ = run_cli(
        "explain", write_dataset("user_frames") / "0.png", "--checkpoint", checkpoint
    )
    assert status == 0
    assert "(0.83)" in stdout
    assert cv2.imread("explain.png").std() > 30


def test_preview_draws_every_face_of_small_dataset(run_cli, write_dataset):
    status, stdout, _ = run_cli("preview", write_dataset("user_frames"))
    assert status == 0
    assert stdout.splitlines()[0] == "mine.csv: 6 images of 2 people. Excluded: 1 with no face."
    assert cv2.imread("preview.png").shape == (224, 6 * 224, 3)
    assert "exists" in run_cli("preview", write_dataset("user_frames"))[2][0]
