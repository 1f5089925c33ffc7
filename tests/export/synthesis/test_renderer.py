import cv2
import numpy as np
import pytest
import torch

from gazecaps.app.gaze.model import DEFAULT_MODEL_PATH
from gazecaps.app.gaze.normalise import EYES_CROP, FACE_CROP
from gazecaps.app.geometry import angles_to_direction, angles_to_rotation, rotation_to_angles
from gazecaps.app.inference.runtime import OnnxNetwork
from gazecaps.export.assets.demo_clip import load_demo_portrait, render_frame
from gazecaps.export.synthesis import augmentation
from gazecaps.export.synthesis.eye_landmarks import IRIS_LANDMARKS, EyeLandmarkDetector
from gazecaps.export.synthesis.fields import BatchRng, RandomStreams
from gazecaps.export.synthesis.portrait_sampler import PortraitSampler
from gazecaps.export.synthesis.portraits import PortraitPreprocessor, UnsuitablePortraitError
from gazecaps.export.synthesis.renderer import render_batch
from gazecaps.export.training.data.eye_crops import WIDE_CROP
from gazecaps.export.training.data.portraits import render_samples
from gazecaps.export.training.losses import compute_angular_error_deg, is_gaze_visible
from tests.helpers import detect_faces

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def subject():
    return load_demo_portrait(400)


def render_seeded_batch(subject, crop, seed, count, device=CPU):
    streams = RandomStreams.from_seed([seed], count, device)
    return render_batch(PortraitSampler(subject, device), crop, streams)


@pytest.mark.parametrize(("pitch_deg", "yaw_deg"), [(0, 20), (0, -20), (15, 0), (-15, 0)])
def test_iris_displacement_matches_eyeball_rotation(pipeline, subject, pitch_deg, yaw_deg):
    """MediaPipe's iris network, which was not trained on these renderings, is the reference."""
    forward_gaze, rotated_gaze = angles_to_direction(*np.radians([[0, pitch_deg], [0, yaw_deg]]))
    forward_image = render_frame(subject, subject.head[0], forward_gaze)
    rotated_image = render_frame(subject, subject.head[0], rotated_gaze)
    corners_px = detect_faces(pipeline, forward_image)[0].landmarks_px[[33, 133]]
    detector = EyeLandmarkDetector()
    start_px = detector(forward_image, corners_px, False)[IRIS_LANDMARKS][0]
    end_px = detector(rotated_image, corners_px, False)[IRIS_LANDMARKS][0]
    px_per_mm = np.linalg.norm(corners_px[1] - corners_px[0]) / 27.7
    expected_mm = rotated_gaze[:2] * (10.3, 8.8)
    assert (end_px - start_px) / px_per_mm == pytest.approx(expected_mm, abs=1.2)


@pytest.mark.parametrize("rotation_deg", [(12, 0), (0, 20), (-10, -15)])
def test_tracked_head_rotation_matches_rendered_rotation(pipeline, subject, rotation_deg):
    initial_rad = rotation_to_angles(subject.head[0])
    tracked_deg = []
    for angles_rad in (initial_rad, initial_rad + np.radians([*rotation_deg, 0])):
        head = angles_to_rotation(*angles_rad)
        (face,) = detect_faces(pipeline, render_frame(subject, head, -head[:, 2]))
        tracked_deg.append(np.degrees(rotation_to_angles(face.cam_from_head)[:2]))
    # The mesh also uses the head's silhouette, which the renderer cannot rotate.
    expected_deg = 0.8 * np.array(rotation_deg)
    assert tracked_deg[1] - tracked_deg[0] == pytest.approx(expected_deg, abs=4)


@pytest.mark.parametrize("crop", [EYES_CROP, FACE_CROP])
def test_rendering_is_deterministic_and_has_crop_size(subject, crop):
    batch = render_seeded_batch(subject, crop, seed=1, count=3)
    assert batch.image.shape == (3, crop.height_px, crop.width_px, 3)
    assert all(map(torch.equal, batch, render_seeded_batch(subject, crop, seed=1, count=3)))
    assert not torch.equal(batch.image, render_seeded_batch(subject, crop, seed=2, count=3).image)


def test_pairs_share_spectacles_and_about_half_differ_in_gaze(subject):
    samples = render_samples(subject, EYES_CROP, 128, [0], CPU)
    assert torch.equal(samples.spectacles[::2], samples.spectacles[1::2])
    assert (samples.image[::2] != samples.image[1::2]).flatten(1).any(1).all()
    has_moved = compute_angular_error_deg(samples.gaze[::2], samples.gaze[1::2]) > 3
    assert 0.3 < has_moved.float().mean() < 0.7


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_labels_match_predictions_of_shipped_model(subject, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs torch with CUDA")
    samples = render_seeded_batch(subject, EYES_CROP, 0, 128, torch.device(device))
    network = OnnxNetwork(DEFAULT_MODEL_PATH)
    outputs = network(image=samples.image.cpu().numpy(), head=samples.head.cpu().numpy())
    errors_deg = compute_angular_error_deg(torch.from_numpy(outputs["gaze"]), samples.gaze.cpu())
    assert errors_deg[is_gaze_visible(samples).cpu()].median() < 8
    assert np.median(abs(outputs["eye_points_mm"] - samples.eye_points_mm.cpu().numpy())) < 1


def test_crop_jitter_transforms_labels_with_image(subject, monkeypatch):
    monkeypatch.setattr(augmentation, "_ROLL_STD_RAD", 0.1)
    images = np.zeros((2, 56, 128, 3), np.uint8)
    images[:, 27:29, 41:43] = 255  # A marker ten pixels to the right of the first half's centre.
    marked = render_seeded_batch(subject, WIDE_CROP, seed=0, count=2)._replace(
        image=torch.from_numpy(images),
        eye_points_mm=torch.tensor([10 / 1.2, 0]).expand(2, 2, 3, 2),
        gaze=torch.tensor([[0, -0.3]] * 2),  # To the right as well.
    )

    def apply_jitter():
        rng = BatchRng(np.random.default_rng(0), 2, CPU)
        return augmentation.jitter_crops(marked, EYES_CROP, rng)

    jittered = apply_jitter()
    for image, points_mm in zip(jittered.image.numpy(), jittered.eye_points_mm, strict=True):
        moments = cv2.moments(image[:, :56, 0].copy())
        marker_px = np.array([moments["m10"], moments["m01"]]) / moments["m00"] - (27.5, 23.5)
        assert marker_px / 1.2 == pytest.approx(points_mm[0, 0].numpy(), abs=0.1)

    monkeypatch.setattr(augmentation, "_SHIFT_STD_MM", 0.0)
    jittered = apply_jitter()
    x, y = jittered.eye_points_mm[0, 0, 0].tolist()
    pitch, yaw = jittered.gaze[0].tolist()
    assert np.tan(pitch) / np.sin(yaw) == pytest.approx(y / x, abs=1e-3)
    assert abs(y / x) > 0.01


def test_random_blocks_have_requested_distribution_and_no_repeats():
    rng = BatchRng(np.random.default_rng(0), 500, CPU, block_size=4)
    uniform = torch.cat([rng.sample_uniform(2, 5, channels=3).flatten() for _ in range(5)])
    normal = torch.cat([rng.sample_normal(2, halves=2).flatten() for _ in range(5)])
    assert (uniform.min(), uniform.max()) == pytest.approx((2, 5), abs=0.01)
    assert (normal.mean(), normal.std()) == pytest.approx((0, 2), abs=0.1)
    assert len(normal.unique()) > 0.99 * len(normal)
    assert rng.sample_bernoulli(0.2).mean() == pytest.approx(0.2, abs=0.06)


def test_preprocessor_rejects_averted_gaze_and_missing_face(demo_frames):
    with pytest.raises(UnsuitablePortraitError, match="not looking into the lens"):
        PortraitPreprocessor()(demo_frames[50].image, "averted")
    with pytest.raises(UnsuitablePortraitError, match="no face"):
        PortraitPreprocessor()(demo_frames[0].image * 0, "blank")
