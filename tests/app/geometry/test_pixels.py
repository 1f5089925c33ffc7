"""Warping from YUV planes and from BGR arrays."""

import av
import cv2
import numpy as np
import pytest

from gazecaps.app.geometry.pixels import YuvPlanes, resize_to_bgra, warp_to_bgr, warp_to_grey
from gazecaps.app.sources.frame_conversion import FrameConverter
from gazecaps.app.sources.names import open_source
from tests.helpers import write_clip

SIZE_WH = (202, 150)


def generate_smooth_noise(seed):
    noise = np.random.default_rng(seed).integers(40, 216, (6, 8, 3), np.uint8)
    return cv2.resize(noise, SIZE_WH, interpolation=cv2.INTER_CUBIC)


def generate_random_homography(seed):
    mean = [[1.3, 0, 30], [0, 1.3, 30], [0, 0, 1]]
    std = [[0.2, 0.2, 9], [0.2, 0.2, 9], [1e-3, 1e-3, 0]]
    return np.random.default_rng(seed).normal(mean, std)


@pytest.mark.parametrize("seed", range(8))
def test_warping_rotated_planes_matches_warping_upright_image(seed, tmp_path):
    path = write_clip(tmp_path / "a.mp4", [generate_smooth_noise(seed)], rotation=90 * (seed % 4))
    with open_source(str(path)) as source:
        (frame,) = source
    planes = frame.pixels
    assert isinstance(planes, YuvPlanes)
    assert planes.shape == frame.image.shape

    supersampling = 1 + seed // 4
    arguments = (generate_random_homography(seed), (56, 48), supersampling)
    expected_bgr = warp_to_bgr(frame.image, *arguments)
    assert cv2.absdiff(warp_to_bgr(planes, *arguments), expected_bgr).mean() < 2
    expected_grey = warp_to_grey(frame.image, *arguments).ravel()
    assert np.corrcoef(warp_to_grey(planes, *arguments).ravel(), expected_grey)[0, 1] > 0.998
    expected_bgra = resize_to_bgra(frame.image, (91, 77))
    assert cv2.absdiff(resize_to_bgra(planes, (91, 77)), expected_bgra).mean() < 3


@pytest.mark.parametrize(
    ("pixel_format", "colour_space", "colour_range"),
    [
        ("yuv420p", 1, 1),
        ("yuv420p", 1, 2),
        ("yuv420p", 6, 1),
        ("yuvj420p", 2, 2),
        ("yuv444p", 2, 1),
    ],
)
def test_colour_conversion_matches_ffmpeg(pixel_format, colour_space, colour_range):
    frame = av.VideoFrame.from_ndarray(generate_smooth_noise(0), "bgr24")
    frame = frame.reformat(format=pixel_format)
    frame.colorspace = colour_space
    frame.color_range = colour_range
    image = warp_to_bgr(FrameConverter(1.0)(frame), np.eye(3), SIZE_WH)
    assert cv2.absdiff(image, frame.to_ndarray(format="bgr24")).mean() < 2


def test_supersampling_preserves_pixel_centres():
    ramp = np.tile(np.arange(200, dtype=np.uint8)[:, None], (20, 1, 3))
    every_third_column = np.array([[3, 0, 10], [0, 1, 0], [0, 0, 1.0]])
    crop = warp_to_bgr(ramp, every_third_column, (4, 1), supersampling=3)
    assert crop[0, :, 0].tolist() == [10, 13, 16, 19]
