import random
import shutil
from dataclasses import replace

import cv2
import numpy as np
import pytest
from scipy.io import loadmat, savemat

from gazecaps.app.errors import DataError
from gazecaps.app.gaze.normalise import FACE_CROP, normalise_face
from gazecaps.app.geometry.camera import Camera
from gazecaps.app.geometry.head import estimate_head
from gazecaps.app.tracking.detection_scheduler import find_faces
from gazecaps.export.datasets import protocols
from gazecaps.export.datasets.dataset import GazeDataset, PersonSamples
from gazecaps.export.datasets.layouts import find_dataset, open_dataset
from gazecaps.export.evaluation.metrics import estimate_nearest_face
from tests.export import layouts
from tests.helpers import get_gaze_angles_deg

NAME_AND_PERSON_COUNT = {
    "xgaze": ("ETH-XGaze", 4),
    "mpii_raw": ("MPIIFaceGaze", 3),
    "mpii_normalised": ("MPIIFaceGaze", 3),
    "gaze360": ("Gaze360", 3),
    "eyediap": ("EYEDIAP", 4),
    "rtgene": ("RT-GENE", 5),
    "gazehub_mpii": ("MPIIFaceGaze", 3),
    "gazehub_gaze360": ("Gaze360", 3),
    "gazehub_xgaze": ("ETH-XGaze", 1),
    "user_frames": ("mine.csv", 2),
}
TEXT_LABEL_FILES = {
    "mpii_raw": "p01/p01.txt",
    "eyediap": "Data/2_A_CS_S/eye_tracking.txt",
    "rtgene": "s001_glasses/label_combined.txt",
    "gazehub_mpii": "Label/p01.label",
}


def create_thumbnail(image):
    return cv2.resize(image, (28, 28), interpolation=cv2.INTER_AREA)


@pytest.fixture
def copy_dataset(write_dataset, tmp_path):
    return lambda layout: shutil.copytree(write_dataset(layout), tmp_path / "my copy")


@pytest.mark.parametrize("layout", NAME_AND_PERSON_COUNT)
def test_reader_matches_inference_crop_and_gaze(layout, write_dataset, pipeline):
    dataset = open_dataset(write_dataset(layout))
    assert (dataset.name, len(dataset.people)) == NAME_AND_PERSON_COUNT[layout]
    assert len(dataset) == 3 * len(dataset.people)
    ((images, labels),) = dataset.load_batches([np.arange(3)])
    camera = Camera(layouts.CAMERA_MATRIX)
    for sample, image, label in zip(layouts.render_samples(), images, labels, strict=True):
        head = estimate_head(find_faces(sample.frame)[0].landmarks_px, camera)
        view = normalise_face(sample.frame, head, camera, dataset.crop)
        expected_angles = layouts.direction_to_pitch_yaw(view.norm_from_cam @ sample.gaze)
        assert np.degrees(label) == pytest.approx(np.degrees(expected_angles), abs=1)
        difference = cv2.absdiff(create_thumbnail(image), create_thumbnail(view.image))
        assert difference.mean() < 9, "colour order, position, scale and roll must match"
    # An independent check: the shipped model agrees with the last image's label.
    fov_deg = np.degrees(2 * np.arctan(112 / dataset.crop.focal_px))
    face = estimate_nearest_face(pipeline, images[-1], fov_deg)
    assert get_gaze_angles_deg(face) == pytest.approx(np.degrees(labels[-1]), abs=8)


@pytest.mark.parametrize(("layout", "file"), TEXT_LABEL_FILES.items())
def test_reader_accepts_bom_crlf_and_blank_lines(layout, file, copy_dataset):
    root = copy_dataset(layout)
    expected_gaze = open_dataset(root).gaze
    lines = (root / file).read_text().splitlines()
    (root / file).write_text("\ufeff" + " \r\n\r\n".join(lines), newline="")
    assert np.array_equal(open_dataset(root).gaze, expected_gaze)


@pytest.mark.parametrize(("layout", "file"), TEXT_LABEL_FILES.items())
@pytest.mark.parametrize("corruption", ["truncated", "non-numeric"])
def test_invalid_line_error_names_file_line_and_layout(layout, file, corruption, copy_dataset):
    path = copy_dataset(layout) / file
    lines = path.read_text().splitlines()
    lines[1] = lines[1][:20] if corruption == "truncated" else lines[1].replace("0.", "o.")
    path.write_text("\n".join(lines))
    with pytest.raises(DataError, match=rf"{path.name}, line 2: .* Expected .*layout: "):
        open_dataset(path.parents[file.count("/")])


@pytest.mark.parametrize("layout", ["mpii_raw", "gazehub_mpii"])
def test_fuzzed_label_file_gives_finite_gaze_or_data_error(layout, copy_dataset):
    root = copy_dataset(layout)
    path = root / TEXT_LABEL_FILES[layout]
    content = path.read_bytes()
    rng = random.Random(0)
    rejection_count = 0
    for _ in range(150):
        offset = rng.randrange(len(content))
        inserted = rng.choice([b"", b" ", b"\n", b",", b"nan", b"\xff", b"-", b"e99", b"\0"])
        path.write_bytes(content[:offset] + inserted + content[offset + rng.randrange(4) :])
        try:
            assert np.isfinite(open_dataset(root).gaze).all()
        except DataError as error:
            rejection_count += path.name in str(error)
    assert rejection_count > 50


@pytest.mark.parametrize(
    ("layout", "file"),
    [
        ("xgaze", "train/subject0001.h5"),
        ("xgaze", "train_test_split.json"),
        ("mpii_raw", "p01/Calibration/Camera.mat"),
        ("mpii_normalised", "p01.mat"),
        ("gaze360", "metadata.mat"),
        ("eyediap", "Data/1_A_CS_S/rgb_vga.mov"),
        ("eyediap", "Data/1_A_CS_S/rgb_vga_calibration.txt"),
    ],
)
def test_truncated_or_missing_file_error_names_file(layout, file, copy_dataset):
    root = copy_dataset(layout)
    path = root / file
    path.write_bytes(path.read_bytes()[:60])
    with pytest.raises(DataError, match=rf"{path.name}.* Expected .*layout: "):
        open_dataset(root)
    if layout != "mpii_normalised":
        path.unlink()
        with pytest.raises(DataError, match=f"{path.name} is missing"):
            open_dataset(root)


def test_reader_rejects_angles_in_degrees(copy_dataset):
    root = copy_dataset("rtgene")
    (root / "s001_glasses/label_combined.txt").write_text("0, [0, 0], [12.0, -8.0], 1\n")
    with pytest.raises(DataError, match=r"line 1: .* not angles in radians"):
        open_dataset(root)


def test_dataset_is_detected_from_parent_but_not_from_child_directory(copy_dataset, tmp_path):
    root = copy_dataset("mpii_raw")
    assert open_dataset(tmp_path).name == "MPIIFaceGaze"
    assert find_dataset(root / "p00/day01") is None
    with pytest.raises(DataError, match=r"day01 is not a gaze dataset.*Gaze360 \(metadata.mat\)"):
        open_dataset(root / "p00/day01")


def test_mpii_evaluation_lists_select_rows(copy_dataset):
    root = copy_dataset("mpii_raw")
    full_dataset = open_dataset(root)
    for person in full_dataset.people:
        path = root / f"Evaluation Subset/sample list for eye image/{person}.txt"
        layouts.write_lines(path, ["day01/0002.jpg left", "day01/0002.jpg right"])
    assert np.array_equal(open_dataset(root).gaze, full_dataset.gaze[[2] * 6])


def test_mpii_reader_accepts_real_camera_file(copy_dataset, data_directory):
    root = copy_dataset("mpii_raw")
    shutil.copy(
        data_directory / "dataset-samples/mpiifacegaze/Camera.mat", root / "p00/Calibration"
    )
    assert open_dataset(root).load_image(0).shape == (224, 224, 3)


@pytest.mark.parametrize(
    ("layout", "expected_test_people"),
    [
        ("mpii_raw", [["p00"], ["p01"], ["p02"]]),
        ("eyediap", [["1"], ["2"], ["3"], ["4"]]),
        ("rtgene", [["s001", "s002"], ["s003"], ["s005"]]),
        ("gaze360", [["rec_007/000002"]]),
        ("gazehub_gaze360", [["rec_000/000002"]]),
    ],
)
def test_default_protocol_matches_paper(layout, expected_test_people, write_dataset):
    dataset = open_dataset(write_dataset(layout))
    folds = protocols.split_into_folds(dataset, protocols.get_default_protocol(dataset))
    assert [fold.test.people for fold in folds] == expected_test_people
    assert all(part.split == "train" for fold in folds for part in fold.train.parts)


@pytest.mark.parametrize("seed", range(20))
def test_training_and_test_people_are_disjoint(seed):
    rng = random.Random(seed)
    template = PersonSamples("", np.zeros((1, 2)), None)
    splits = ["train", "train", "validation", "test"]
    parts = [
        replace(template, person=str(rng.randrange(40)), split=rng.choice(splits))
        for _ in range(60)
    ]
    dataset = GazeDataset("any", FACE_CROP, tuple(parts))
    folds = [protocols.split_for_validation(dataset)]
    for protocol in ("official", "leave-one-out", "3-fold", "4-fold"):
        folds += protocols.split_into_folds(dataset, protocol)
    for fold in folds:
        assert fold.train.people
        assert fold.test.people
        assert not {*fold.train.people} & {*fold.test.people}


def test_gaze360_person_ids_are_scoped_to_recording(tmp_path):
    layouts.write_gaze360(tmp_path, person_splits=((0, 0), (0, 2)))
    shutil.copytree(tmp_path / "imgs/rec_007", tmp_path / "imgs/rec_000")
    metadata = {
        key: value for key, value in loadmat(tmp_path / "metadata.mat").items() if key[0] != "_"
    }
    savemat(tmp_path / "metadata.mat", metadata | {"recording": metadata["split"] // 2})
    (fold,) = protocols.split_into_folds(open_dataset(tmp_path), "official")
    assert (fold.train.people, fold.test.people) == (["rec_000/000000"], ["rec_007/000000"])


def test_rtgene_duplicate_people_are_excluded_from_validation(tmp_path):
    layouts.write_rtgene(tmp_path, person_numbers=(2, 5, 14, 15, 16))
    fold = protocols.split_for_validation(open_dataset(tmp_path))
    assert (fold.train.people, fold.test.people) == (["s002", "s005"], ["s016"])
