import json
from collections import Counter
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

from gazecaps.app.gaze.model import make_probe_inputs
from gazecaps.app.inference.runtime import OnnxNetwork
from gazecaps.export.checkpoint import Checkpoint, find_checkpoint, predict_in_batches
from gazecaps.export.faces import dataset, metrics
from gazecaps.models.capsnet import CapsNet, compute_margin_loss, convolve_with_fft
from gazecaps.models.face_caps import FACE_HEADS, AlignedCaps
from gazecaps.models.weights import WEIGHTS_DIRECTORY


@pytest.fixture
def people_directory(tmp_path, demo_frames):
    """Three people, simulated by one face with a dark band at three different rows."""
    for person, top in enumerate((150, 240, 280)):
        (tmp_path / f"people/{person}").mkdir(parents=True)
        for number in range(5):
            image = demo_frames[7 * number].image.copy()
            image[top : top + 22] //= 2
            cv2.imwrite(str(tmp_path / f"people/{person}/{number}.jpg"), image)
    return tmp_path / "people"


def test_capsnet_has_published_layer_sizes():
    network = CapsNet(3).eval()
    assert network.head.weight.shape == (32 * 8 * 8, 8, 3 * 16)
    lengths = network(torch.randint(0, 256, (2, 32, 32, 3), dtype=torch.uint8))
    assert lengths.shape == (2, 3)
    assert ((lengths > 0) & (lengths < 1)).all()


def test_margin_loss_matches_equation_5():
    loss = compute_margin_loss(torch.tensor([[0.5, 0.3, 0.05]]), torch.tensor([0]))
    assert float(loss) == pytest.approx(0.4**2 + 0.5 * 0.2**2)


def test_fft_convolution_matches_direct_convolution():
    torch.manual_seed(0)
    layer = torch.nn.Conv2d(5, 7, 9, stride=2)
    maps = torch.randn(3, 5, 24, 24)
    outputs = [convolve_with_fft(layer, maps), layer(maps)]
    torch.testing.assert_close(*outputs, atol=1e-4, rtol=0)
    gradients = [torch.autograd.grad(output.square().sum(), layer.weight) for output in outputs]
    torch.testing.assert_close(*gradients, atol=2e-3, rtol=0)


def test_face_heads_have_similar_parameter_counts():
    sizes = [sum(p.numel() for p in AlignedCaps(head, 42).parameters()) for head in FACE_HEADS]
    assert sizes[0] == pytest.approx(sizes[2], rel=0.01)
    assert sizes[1] == pytest.approx(sizes[0], rel=0.2)


@pytest.mark.parametrize("seed", range(5))
def test_split_holds_out_one_fifth_per_person_independently(seed):
    image_counts = dict(zip("abcdef", np.random.default_rng(seed).integers(2, 60, 6), strict=True))
    files = {
        Path(f"{person}/{index}"): person
        for person, count in image_counts.items()
        for index in range(count)
    }
    train_files, test_files = dataset.split_train_test(files, seed)
    assert train_files | test_files == files
    assert train_files.keys().isdisjoint(test_files)
    expected_counts = {person: max(round(count / 5), 1) for person, count in image_counts.items()}
    assert Counter(test_files.values()) == expected_counts

    def remove_first_person(person_by_path):
        return {path: person for path, person in person_by_path.items() if person != "a"}

    _, remaining_test_files = dataset.split_train_test(remove_first_person(files), seed)
    assert remaining_test_files == remove_first_person(test_files)
    assert dataset.split_train_test(files, seed + 1)[1] != test_files


def test_accuracy_counts_image_without_face_as_error():
    face_dataset = dataset.FaceDataset(
        ("a", "b"), np.zeros(3), np.array([0, 1, 1]), no_face_count=1
    )
    scores = np.array([[1.0, 0], [0, 1], [1, 0]])
    assert [metrics.compute_accuracy(scores, face_dataset, top_k) for top_k in (1, 2)] == [
        0.5,
        0.75,
    ]


def test_training_never_reads_test_images(run_cli, people_directory):
    for path in dataset.split_train_test(dataset.label_by_directory(people_directory, 2), 0)[1]:
        path.write_bytes(b"")
    options = ("--architecture", "capsnet", "--augment", "shear", "--samples", 4, "--batch", 4)
    assert run_cli("faces", "train", people_directory, *options)[0] == 0


def test_classifier_trains_evaluates_and_exports(run_cli, people_directory):
    assert (
        run_cli("faces", "train", people_directory, "--epochs", 40, "--batch", 12, "-o", "run")[0]
        == 0
    )
    report = json.loads(run_cli("faces", "evaluate", people_directory, "run", "--json")[1])["run"]
    assert (report["people"], report["pictures"], report["accuracy"]) == (3, 3, 1)
    assert cv2.imread("faces.png").std() > 10
    assert "matches torch" in run_cli("export", "run/model.safetensors", "-o", "a.onnx")[1]
    assert json.loads(OnnxNetwork(Path("a.onnx")).metadata["gazecaps"])["people"] == ["0", "1", "2"]
    assert "has no gaze output" in run_cli("bench", "--model", "a.onnx")[2][0]

    (people_directory / "0/0.jpg").unlink()
    assert "--all" in run_cli("faces", "evaluate", people_directory, "run", "--overwrite")[2][0]
    assert (
        " 14 " in run_cli("faces", "evaluate", people_directory, "run", "--overwrite", "--all")[1]
    )


@pytest.mark.parametrize(
    "options",
    [
        "--head attention",
        "--head cnn --validate",
        "--architecture identity",
        "--architecture capsnet",
    ],
)
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_each_architecture_trains_at_each_precision(run_cli, people_directory, options, precision):
    short_run_options = ("--samples", 8, "--batch", 8, "--precision", precision)
    status, _, errors = run_cli(
        "faces", "train", people_directory, *options.split(), *short_run_options
    )
    assert (status, errors) == (0, [])


def test_train_rejects_directory_without_person_subdirectories(run_cli, people_directory):
    assert "one per person" in run_cli("faces", "train", people_directory / "0")[2][0]
    assert not Path("runs").exists()


def test_shipped_identity_onnx_matches_checkpoint():
    checkpoint = Checkpoint.load(find_checkpoint("identity"))
    image = make_probe_inputs(checkpoint.crop, 3)["image"]
    embeddings = OnnxNetwork(WEIGHTS_DIRECTORY / "identity.onnx")(image=image)["embedding"]
    assert embeddings == pytest.approx(predict_in_batches(checkpoint.network, image), abs=1e-4)


def test_commands_do_not_overwrite_unrelated_files(run_cli, people_directory):
    Path("mine").mkdir()
    Path("mine/settings.json").write_text("{}")
    assert (
        "does not belong to a training run"
        in run_cli("faces", "train", people_directory, "-o", "mine")[2][0]
    )
    overwrite_input_options = ("-o", people_directory / "0/0.jpg", "--overwrite")
    assert (
        "also an input"
        in run_cli("faces", "evaluate", people_directory, "mine", *overwrite_input_options)[2][0]
    )
