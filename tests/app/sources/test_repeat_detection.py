"""Flagging of repeated frames, before and after lossy encoding."""

import itertools

import av
import cv2
import numpy as np
import pytest

from gazecaps.app.errors import SourceError
from gazecaps.app.sources.frame import Frame
from gazecaps.app.sources.names import open_source
from gazecaps.app.sources.repeat_detection import mark_repeated_frames

ENCODERS = {
    "h264.mp4": ("libx264", {"preset": "veryfast", "crf": "18"}),
    "ultrafast.mp4": ("libx264", {"preset": "ultrafast", "crf": "16"}),
    "vp8.webm": ("libvpx", {"deadline": "realtime", "b": "1M"}),
}


@pytest.fixture(scope="module")
def camera_images(portrait):
    """Sixty images of a nearly motionless face, with sub-pixel jitter and sensor noise."""
    rng = np.random.default_rng(0)
    small_portrait = cv2.resize(portrait, (320, 240), interpolation=cv2.INTER_AREA)
    images = []
    for shift_px in rng.normal(0, 0.3, (60, 2)):
        transform = np.column_stack([np.eye(2), shift_px])
        image = cv2.warpAffine(small_portrait, transform, (320, 240), borderMode=cv2.BORDER_REFLECT)
        images.append((image + rng.normal(0, 2, image.shape)).clip(0, 255).astype(np.uint8))
    return images


def read_repeat_flags(path):
    with open_source(str(path)) as source:
        return np.array([frame.repeated for frame in source])


def encode_video(path, images):
    """Encode `images` at 30 FPS, with the encoder that the name of `path` selects."""
    codec, options = ENCODERS[path.name]
    height, width, _ = images[0].shape
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, 30, options, width=width, height=height)
        for image in images:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "bgr24")))
        container.mux(stream.encode(None))
    return path


@pytest.mark.parametrize("name", ENCODERS)
def test_frozen_interval_is_flagged(tmp_path, camera_images, name):
    images = camera_images[:30] + [camera_images[29]] * 60 + camera_images[30:]
    flags = read_repeat_flags(encode_video(tmp_path / name, images))
    assert len(flags) == 120
    assert flags[38:89].all(), "an encoder may refine the frozen image for a few frames"
    assert not flags[:30].any()
    assert not flags[90:].any()


@pytest.mark.parametrize("name", ["h264.mp4", "ultrafast.mp4"])
def test_3_fps_padded_to_30_has_one_new_frame_in_ten(tmp_path, demo_frames, name):
    images = [demo_frames[index // 10 * 10].image for index in range(120)]
    flags = read_repeat_flags(encode_video(tmp_path / name, images))
    assert (~flags).sum() == pytest.approx(12, abs=2)


@pytest.mark.parametrize("name", ENCODERS)
def test_motionless_face_with_sensor_noise_is_not_flagged(tmp_path, camera_images, name):
    assert not read_repeat_flags(encode_video(tmp_path / name, camera_images)).any()


@pytest.mark.parametrize("name", ["far.mkv", "close-up.mp4", "glasses-glare.mp4", "dim.mp4"])
def test_real_footage_is_not_flagged(data_directory, name):
    assert not read_repeat_flags(data_directory / "videos" / name).any()


def test_live_frames_are_not_buffered(camera_images):
    images = [camera_images[0]] * 6 + camera_images[1:4]
    frames = (Frame(image, index=i, captured_unix_s=1.0) for i, image in enumerate(images))
    marked_frames = mark_repeated_frames(frames)
    flags = [frame.repeated for frame in itertools.islice(marked_frames, 7)]
    assert flags == [False, False, False, True, True, True, False]
    assert next(frames).index == 7


def test_buffered_frames_are_yielded_before_error(camera_images):
    def generate_frames():
        images = [camera_images[0]] * 6 + camera_images[1:3]
        yield from (Frame(image, index=index) for index, image in enumerate(images))
        raise SourceError("The file is truncated.")

    frames = []
    with pytest.raises(SourceError):
        frames.extend(mark_repeated_frames(generate_frames()))
    assert [frame.index for frame in frames] == list(range(8))
    assert [frame.repeated for frame in frames] == [False, *[True] * 5, False, False]
