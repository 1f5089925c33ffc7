"""Image and video files in unusual formats, damaged files, and files beyond the limits."""

import io
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
from PIL import Image

from gazecaps.app.errors import SourceError
from gazecaps.app.geometry import compute_angle_between_deg
from gazecaps.app.sources import image_io, video
from gazecaps.app.sources.containers import is_ebml_truncated
from gazecaps.app.sources.names import expand_source_names, open_source
from gazecaps.app.tracking import detection_scheduler
from tests.helpers import MAIN_COMMAND, detect_faces, read_rows, write_clip, write_stream


def read_gaze_by_source(csv_name):
    return {
        row["source"]: np.array([float(row[f"gaze_{axis}"]) for axis in "xyz"])
        for row in read_rows(Path(csv_name))
    }


def read_all_frames(path):
    with open_source(str(path)) as source:
        return list(source)


def build_exif(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def test_image_formats_give_same_gaze(run_cli, demo_frames):
    image = demo_frames[50].image
    Path("in").mkdir()
    lossless_variants = {
        "reference.png": image,
        "100% a, b.PNG": image,
        "顔 é.bmp": image,
        "alpha.png": cv2.cvtColor(image, cv2.COLOR_BGR2BGRA),
        "16-bit.png": image.astype(np.uint16) * 257,
        "16-bit.TIFF": image.astype(np.uint16) * 257,
    }
    lossy_variants = {
        "grey.png": cv2.cvtColor(image, cv2.COLOR_BGR2GRAY),
        "odd size.png": image[:479, :637],
        "24 megapixels.JPG": cv2.resize(image, (5656, 4242), interpolation=cv2.INTER_CUBIC),
    }
    for name, variant in (lossless_variants | lossy_variants).items():
        Path("in", name).write_bytes(cv2.imencode(Path(name).suffix, variant)[1].tobytes())
    rgb = image[..., ::-1]
    for orientation, quarter_turns in ((3, 2), (6, 1), (8, 3)):
        rotated = Image.fromarray(np.rot90(rgb, quarter_turns))
        rotated.save(f"in/{orientation}.jpg", exif=build_exif(orientation), quality=98)
    Image.fromarray(rgb).convert("CMYK").save("in/cmyk.jpg", quality=98)
    Path("in/notes.txt").touch()

    assert run_cli("track", "in", "--csv", "o.csv")[0] == 0
    gazes = {Path(source).name: gaze for source, gaze in read_gaze_by_source("o.csv").items()}
    assert len(gazes) == len(lossless_variants) + len(lossy_variants) + 4
    for name, gaze in gazes.items():
        tolerance_deg = 0.01 if name in lossless_variants else 1.5
        assert compute_angle_between_deg(gaze, gazes["reference.png"]) < tolerance_deg, name


def test_heif_image_in_directory_is_reported(run_cli, portrait):
    cv2.imwrite("a.png", portrait)
    Path("b.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    status, _, (error,) = run_cli("track", ".", "--csv", "o.csv")
    assert status == 1
    assert "Export it as JPEG" in error
    assert len(read_gaze_by_source("o.csv")) == 1


@pytest.mark.parametrize(("name", "codec"), [("a.avi", "mjpeg"), ("a.mkv", "libx264")])
@pytest.mark.parametrize("kept_fraction", [0.6, 0.9])
def test_truncation_error_gives_frame_count(run_cli, portrait, name, codec, kept_fraction):
    image = portrait[::4, ::4].copy()
    with av.open(name, "w") as container:
        stream = container.add_stream(codec, 25, {"g": "1"}, width=160, height=120)
        stream.codec_context.pix_fmt = "yuvj420p"
        for _ in range(80):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "bgr24")))
        container.mux(stream.encode(None))
    content = Path(name).read_bytes()
    Path(name).write_bytes(content[: int(kept_fraction * len(content))])

    status, _, (error,) = run_cli("track", name, "--csv", "o.csv")
    row_count = len(read_rows(Path("o.csv")))
    assert status == 1
    assert f"ended unexpectedly after {row_count} frames" in error
    assert row_count == pytest.approx(80 * kept_fraction, abs=6)


def test_oversized_image_is_rejected_from_header(tmp_path):
    png = bytearray(cv2.imencode(".png", np.zeros((8, 8), np.uint8))[1])
    png[16:24] = struct.pack(">II", 20_000, 20_000)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    (tmp_path / "a.png").write_bytes(png)
    command = [*MAIN_COMMAND, "track", "a.png", "--csv", "o.csv"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True)
    assert b"limit of 250 megapixels" in process.stderr


def test_oversized_video_is_rejected(tmp_path, portrait, monkeypatch):
    monkeypatch.setattr(video, "MAX_FRAME_MEGAPIXELS", 0.2)
    with pytest.raises(SourceError, match="megapixels"):
        open_source(str(write_clip(tmp_path / "a.mp4", [portrait])))


def test_small_faces_in_4k_image_are_detected_up_to_limit(pipeline, portrait, monkeypatch):
    image = np.full((2160, 3840, 3), 190, np.uint8)
    head = cv2.resize(portrait[40:400, 140:500], (240, 240))
    for index in range(8):
        top = 100 + 240 * index
        left = 60 + 480 * index
        image[top : top + 240, left : left + 240] = head
    assert len(detect_faces(pipeline, image)) == 8
    monkeypatch.setattr(detection_scheduler, "MAX_FACES", 5)
    with pytest.raises(SourceError, match="More than 5 faces"):
        detect_faces(pipeline, image)


def test_small_faces_in_group_video_are_detected(pipeline, data_directory):
    with open_source(str(data_directory / "videos/group.mp4")) as source:
        assert len(pipeline(next(iter(source))).faces) >= 3


def test_damaged_frame_is_skipped_and_reported(run_cli, portrait):
    with av.open("a.avi", "w") as container:
        stream = container.add_stream("mjpeg", 25, width=640, height=480, pix_fmt="yuvj420p")
        for index in range(20):
            (packet,) = stream.encode(av.VideoFrame.from_ndarray(portrait, "bgr24"))
            if index == 8:
                packet.update(bytes(packet.size))
            container.mux(packet)
    status, _, (error,) = run_cli("track", "a.avi", "--csv", "o.csv")
    assert status == 1
    assert "damaged after 0.3 s" in error
    assert len(read_rows(Path("o.csv"))) == 19


def test_aspect_ratio_mismatch_fails_only_that_image(run_cli, portrait):
    storage = cv2.FileStorage("lens.yaml", cv2.FILE_STORAGE_WRITE)
    storage.write("camera_matrix", np.array([[600, 0, 320], [0, 600, 240], [0, 0, 1.0]]))
    storage.write("image_width", 640)
    storage.write("image_height", 480)
    storage.release()
    cv2.imwrite("a.png", portrait[:400])
    cv2.imwrite("b.png", portrait)
    status, _, (error,) = run_cli("track", "*.png", "--csv", "o.csv", "--camera-file", "lens.yaml")
    assert status == 1
    assert "a.png" in error
    assert list(read_gaze_by_source("o.csv")) == ["b.png"]


@pytest.mark.parametrize("quarter_turns", range(4))
@pytest.mark.parametrize(("flip", "axis"), [("hflip", 1), ("vflip", 0)])
def test_flipped_display_matrix_is_applied(tmp_path, portrait, quarter_turns, flip, axis):
    path = tmp_path / "a.mp4"
    write_clip(path, [portrait], rotation=90 * quarter_turns, flips={flip: True})
    expected = np.flip(np.rot90(portrait, quarter_turns), axis).copy()
    assert cv2.absdiff(read_all_frames(path)[0].image, expected).mean() < 3


@pytest.mark.parametrize(
    ("name", "dtype", "white_level"),
    [
        *(("a.png", np.uint16, level) for level in (255, 1023, 4095, 16383)),
        ("a.tif", np.uint16, 4095),
        *(("a.tif", np.float32, level) for level in (1, 255, 65535)),
    ],
)
@pytest.mark.parametrize("is_grey", [False, True])
def test_high_bit_depth_keeps_brightness(tmp_path, portrait, name, dtype, white_level, is_grey):
    expected = cv2.cvtColor(portrait, cv2.COLOR_BGR2GRAY) if is_grey else portrait
    stored = (expected * (white_level / 255)).astype(dtype)
    cv2.imwrite(str(tmp_path / name), stored, [cv2.IMWRITE_TIFF_COMPRESSION, 1])
    (frame,) = read_all_frames(tmp_path / name)
    assert frame.image.shape == portrait.shape
    assert abs(frame.image - np.atleast_3d(expected).astype(int)).max() <= 1


@pytest.mark.parametrize(
    ("orientation", "transform"),
    [(6, np.rot90), (2, np.fliplr), (3, lambda image: image[::-1, ::-1])],
)
def test_avif_orientation_is_applied(tmp_path, portrait, orientation, transform):
    stored = Image.fromarray(transform(portrait[..., ::-1]))
    stored.save(tmp_path / "a.avif", exif=build_exif(orientation), speed=10)
    assert cv2.absdiff(read_all_frames(tmp_path / "a.avif")[0].image, portrait).mean() < 4


@pytest.mark.parametrize("extension", ["tif", "gif", "png", "webp", "avif"])
def test_multi_frame_image_yields_all_frames(tmp_path, monkeypatch, extension):
    monkeypatch.setattr(image_io, "_TIFF_BATCH_BYTES", 2 * 64 * 64 * 3)
    first, *others = (Image.new("RGB", (64, 64), (50 * index, 0, 0)) for index in range(5))
    path = tmp_path / f"a.{extension}"
    first.save(path, save_all=True, append_images=others, duration=[100, 200, 300, 100, 100])

    frames = read_all_frames(path)
    assert [round(frame.image[..., 2].mean() / 50) for frame in frames] == [0, 1, 2, 3, 4]
    assert [frame.index for frame in frames] == [0, 1, 2, 3, 4]
    expected_times_s = [0] * 5 if extension == "tif" else [0, 0.1, 0.3, 0.6, 0.7]
    assert [frame.time_s for frame in frames] == pytest.approx(expected_times_s)


def test_default_video_stream_is_selected(tmp_path):
    widths = (96, 64)
    with av.open(tmp_path / "a.mkv", "w") as container:
        streams = [container.add_stream("mpeg4", 25, width=width, height=48) for width in widths]
        streams[0].disposition = 0
        streams[1].disposition = av.stream.Disposition.default
        for stream, width in zip(streams, widths, strict=True):
            container.mux([*stream.encode(av.VideoFrame(width, 48)), *stream.encode(None)])
    assert [frame.image.shape[1] for frame in read_all_frames(tmp_path / "a.mkv")] == [64]


def test_directory_tracks_decodable_files_and_warns_of_others(run_cli, portrait):
    Path("in").mkdir()
    for name in ("a.ts", "b.h264", "c.mxf", "d.mp4", "e.webm"):
        write_stream(Path("in", name), [portrait] * 2)
    Path("in/d.mp4").rename("in/d")
    Image.fromarray(portrait).save("in/f.gif")
    Path("in/code.ts").write_text("let a = 1;" * 99)
    Path("in/notes.nfo").write_text("some words " * 999)

    status, _, (warning,) = run_cli("track", "in", "--csv", "o.csv")
    assert status == 0
    assert warning.endswith(": code.ts, notes.nfo.")
    expected_names = ["a.ts", "b.h264", "c.mxf", "d", "e.webm", "f.gif"]
    assert sorted(read_gaze_by_source("o.csv")) == [str(Path("in", n)) for n in expected_names]


@pytest.mark.skipif(sys.platform == "win32", reason="Symlinks need a privilege on Windows")
def test_directory_listing_follows_symlinks_without_cycles(tmp_path):
    for name in ("in/a.png", "external/b.png"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch()
    (tmp_path / "in/link").symlink_to("../external")
    (tmp_path / "external/cycle").symlink_to("../in")
    names = expand_source_names([str(tmp_path / "in")])
    assert names == [str(tmp_path / "in/a.png"), str(tmp_path / "in/link/b.png")]


def test_wildcards_are_expanded_without_shell(run_cli, portrait):
    for name in ("10 [a].png", "2 [a].png", "3.jpg"):
        cv2.imwrite(name, portrait)
    assert run_cli("track", "*[a].png", "--csv", "o.csv")[0] == 0
    assert list(read_gaze_by_source("o.csv")) == ["2 [a].png", "10 [a].png"]
    _, _, (error,) = run_cli("track", "*.mp4", "--csv", "p.csv")
    assert "no such file" in error


@pytest.mark.parametrize("name", ["a.webm", "a.ts", "a.h264"])
def test_truncation_is_detected_without_declared_duration(tmp_path, demo_frames, name):
    path = tmp_path / name
    images = [cv2.resize(frame.image, (160, 120)) for frame in demo_frames[:40]]
    content = write_stream(path, images).read_bytes()
    assert len(read_all_frames(path)) == 40
    with av.open(path) as container:
        packets = [packet for packet in container.demux(video=0) if packet.size > 40][2:]
        mid_packet_offsets = [packet.pos + packet.size // 2 for packet in packets]
    assert len(mid_packet_offsets) > 5
    for offset in np.random.default_rng(0).choice(mid_packet_offsets, 5):
        path.write_bytes(content[:offset])
        with pytest.raises(SourceError, match="ended unexpectedly"):
            read_all_frames(path)


@pytest.mark.parametrize("seed", range(20))
def test_ebml_is_truncated_unless_size_is_element_boundary(seed):
    rng = np.random.default_rng(seed)
    unknown_length_cluster = b"\x1f\x43\xb6\x75\x01" + b"\xff" * 7
    content = b"\x18\x53\x80\x67\xff"  # A segment of unknown length.
    boundaries = {0, len(content)}
    for _ in range(8):
        payload_size = int(rng.integers(100))
        length_size = int(rng.integers(1, 9))
        encoded_length = (payload_size + 2 ** (7 * length_size)).to_bytes(length_size)
        block = b"\xa3" + encoded_length + rng.bytes(payload_size)
        content += block if rng.random() < 0.7 else unknown_length_cluster
        boundaries.add(len(content))
    for size in range(len(content) + 1):
        assert is_ebml_truncated(io.BytesIO(content[:size]), size) == (size not in boundaries)
