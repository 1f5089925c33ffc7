"""Timestamps, orientation, deinterlacing, framing and prefetching of video files."""

import sys
import time
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import pytest

from gazecaps.app.errors import SourceError
from gazecaps.app.sources.frame import Frame
from gazecaps.app.sources.framing import Framing
from gazecaps.app.sources.names import expand_source_names, open_source
from gazecaps.app.sources.prefetching import prefetch_frames
from gazecaps.app.sources.timeline import FileTimeline
from tests.helpers import detect_faces, read_rows, write_clip, write_stream


def read_all_frames(path):
    return list(prefetch_frames(open_source(str(path))))


def write_interlaced_clip(path, images):
    """Weave each pair of `images` into one frame, bottom field first, and encode them at 25 FPS."""
    height, width, _ = images[0].shape
    options = {"preset": "ultrafast", "crf": "12"}
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 25, options, width=width, height=height)
        stream.codec_context.flags |= av.codec.context.Flags.interlaced_dct.value
        for first_field, second_field in zip(images[::2], images[1::2], strict=True):
            woven = first_field.copy()
            woven[::2] = second_field[::2]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(woven, "bgr24")))
        container.mux(stream.encode(None))
    return path


def test_variable_frame_rate_keeps_timestamps(tmp_path, portrait):
    times_s = [0, 0.03, 0.1, 0.5, 0.52]
    frames = read_all_frames(write_clip(tmp_path / "100% a.mp4", [portrait] * 5, times_s))
    assert [frame.time_s for frame in frames] == pytest.approx(times_s)
    assert [frame.index for frame in frames] == [0, 1, 2, 3, 4]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows file names cannot contain a colon")
def test_colon_in_file_name_is_not_parsed_as_protocol(tmp_path, portrait, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert len(read_all_frames(write_clip("a:b.mp4", [portrait]))) == 1


@pytest.mark.parametrize("name", ["a.webm", "a.ts"])
def test_restarted_timestamps_continue_monotonically(run_cli, demo_frames, name):
    segments = [
        write_stream(Path(name), [demo_frames[index].image] * 20).read_bytes() for index in (20, 50)
    ]
    Path(name).write_bytes(b"".join(segments))
    assert run_cli("track", name, "--csv", "rows.csv", "--events", "events.csv")[0] == 0
    rows = read_rows(Path("rows.csv"))
    assert [float(row["time_s"]) for row in rows] == pytest.approx(np.arange(40) / 25)
    assert {row["fixation_id"] for row in rows} - {""} == {"0", "1"}


def test_small_backward_timestamp_step_is_not_restart():
    timeline = FileTimeline(frame_period_s=0.04)
    times_s = [timeline(timestamp_s) for timestamp_s in (5.0, 5.04, 5.08, 5.07, 5.16)]
    assert times_s == pytest.approx([0, 0.04, 0.08, 0.08, 0.16])


def test_avi_with_b_frames_has_evenly_spaced_times(tmp_path, demo_frames):
    options = {"preset": "ultrafast", "x264-params": "bframes=3:b-adapt=0:b-pyramid=normal"}
    with av.open(tmp_path / "a.avi", "w") as container:
        stream = container.add_stream("libx264", 25, options, width=640, height=480)
        stream.time_base = Fraction(1, 25)
        for frame in demo_frames[:20]:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame.image, "bgr24")))
        container.mux(stream.encode(None))
    frames = read_all_frames(tmp_path / "a.avi")
    assert [frame.time_s for frame in frames] == pytest.approx(np.arange(20) / 25)


@pytest.mark.parametrize("name", ["a.ts", "a.mp4"])
def test_interlaced_video_gives_first_field_of_each_frame(tmp_path, portrait, name):
    images = [np.roll(portrait, 8 * index, axis=1) for index in range(20)]
    frames = read_all_frames(write_interlaced_clip(tmp_path / name, images))
    assert [frame.time_s for frame in frames] == pytest.approx(np.arange(10) / 25)
    for frame, first_field, second_field in zip(frames, images[::2], images[1::2], strict=True):
        woven_error = cv2.absdiff(first_field, second_field).mean() / 2
        assert cv2.absdiff(frame.image, first_field).mean() < woven_error / 2


def test_seek_in_interlaced_video_gives_requested_frame(tmp_path, portrait):
    images = [np.roll(portrait, 4 * index, axis=1) for index in range(40)]
    with open_source(str(write_interlaced_clip(tmp_path / "a.mp4", images))) as source:
        expected = list(source)[12]
        frame = next(frame for frame in source.read_frames_from(0.48) if not frame.still)
    assert frame.time_s == pytest.approx(0.48)
    assert cv2.absdiff(frame.image, expected.image).max() == 0


@pytest.mark.parametrize("quarter_turns", [1, 2, 3])
def test_rotation_metadata_is_applied(tmp_path, portrait, quarter_turns):
    stored = np.rot90(portrait, -quarter_turns)
    path = write_clip(tmp_path / "phone.mp4", [stored], rotation=90 * quarter_turns)
    assert cv2.absdiff(read_all_frames(path)[0].image, portrait).mean() < 3


def test_mirror_is_applied_after_crop_and_rotation(portrait):
    stored = cv2.copyMakeBorder(np.rot90(np.fliplr(portrait)), 10, 0, 30, 0, cv2.BORDER_CONSTANT)
    framing = Framing(crop=(30, 10, 480, 640), rotate_deg=90, mirror=True)
    assert np.array_equal(framing(Frame(stored)).image, portrait)


def test_mirror_restores_yaw_of_mirrored_camera(pipeline, demo_frames):
    image = demo_frames[50].image
    restored = Framing(mirror=True)(Frame(cv2.flip(image, 1))).image
    expected_yaw_deg = detect_faces(pipeline, image)[0].gaze.yaw_deg
    assert expected_yaw_deg > 10
    assert detect_faces(pipeline, restored)[0].gaze.yaw_deg == expected_yaw_deg


@pytest.mark.parametrize(("name", "options"), [("a.mp4", {"movflags": "faststart"}), ("a.mkv", {})])
def test_truncated_video_yields_frames_then_raises(tmp_path, demo_frames, name, options):
    path = write_clip(tmp_path / name, [frame.image for frame in demo_frames[:90]], **options)
    assert len(read_all_frames(path)) == 90
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    frames = []
    with pytest.raises(SourceError, match=r"ended unexpectedly after \d+ frames"):
        frames.extend(prefetch_frames(open_source(str(path))))
    assert 10 < len(frames) < 90


def test_video_with_non_utf8_metadata_is_read(tmp_path, portrait):
    path = write_clip(tmp_path / "a.mp4", [portrait])
    assert b"VideoHandler" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"VideoHandler", b"Vid\xe9oHandler"))
    assert len(read_all_frames(path)) == 1


def test_directory_expands_to_media_in_natural_order(tmp_path):
    for name in ("10.JPG", "2.png", "notes.txt", "._2.png", "3.mp4"):
        (tmp_path / name).touch()
    with pytest.warns(UserWarning, match="notes"):
        names = expand_source_names([str(tmp_path)])
    assert names == [str(tmp_path / name) for name in ("2.png", "3.mp4", "10.JPG")]


def test_slow_consumer_receives_every_frame_of_file(tmp_path, portrait):
    path = write_clip(tmp_path / "a.mp4", [portrait] * 6)
    indices = []
    for frame in prefetch_frames(open_source(str(path))):
        time.sleep(0.03)
        indices.append(frame.index)
    assert indices == list(range(6))
