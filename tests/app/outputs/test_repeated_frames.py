"""Repeated frames are flagged in the outputs, and a frozen camera gives no measurement."""

import json
from pathlib import Path

import av
import pytest

from gazecaps.app.gaze.freezes import FreezeDetector
from gazecaps.app.sources.frame import Frame
from tests.helpers import read_rows, write_clip


def write_lossless_video(path, images):
    """Encode BGR `images` at 25 FPS, so that a repeated image decodes identically."""
    height, width, _ = images[0].shape
    with av.open(str(path), "w") as container:
        options = {"preset": "ultrafast", "qp": "0"}
        stream = container.add_stream("libx264", 25, options, width=width, height=height)
        for image in images:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "bgr24")))
        container.mux(stream.encode(None))


def find_frozen_indices(repeated_flags, fps):
    detector = FreezeDetector()
    frames = [
        Frame(None, index=index, time_s=index / fps, repeated=repeated)
        for index, repeated in enumerate(repeated_flags)
    ]
    return [frame.index for frame in frames if detector.is_frozen(frame)]


@pytest.mark.parametrize(
    ("repeated_flags", "fps", "expected_indices"),
    [
        pytest.param([False] * 20 + [True] * 10 + [False], 8, range(24, 30), id="freeze"),
        pytest.param(([False] + [True] * 9) * 30, 30, [], id="3 FPS padded to 30"),
        pytest.param(([False] + [True] * 59) * 30, 30, [], id="slideshow"),
        pytest.param([False] * 300, 30, [], id="no repeats"),
    ],
)
def test_freeze_detector_flags_only_long_repeats_in_changing_video(
    repeated_flags, fps, expected_indices
):
    assert find_frozen_indices(repeated_flags, fps) == list(expected_indices)


def test_frozen_interval_has_no_gaze_and_no_fixation(run_cli, tmp_path, demo_frames):
    images = [frame.image for frame in demo_frames[:60]]
    write_lossless_video(tmp_path / "a.mkv", images[:30] + [images[29]] * 75 + images[30:])
    status, output, _ = run_cli("track", "a.mkv", "--csv", "o.csv", "--events", "e.csv")
    assert status == 0

    rows = read_rows(Path("o.csv"))
    frozen_rows = rows[50:100]
    assert len(rows) == 135
    assert {(row["repeated"], row["yaw_deg"]) for row in frozen_rows} == {("1", "")}
    assert {row["face_id"] for row in rows[:30] + rows[110:]} == {"0"}
    for event in read_rows(Path("e.csv")):
        assert float(event["end_s"]) < 2.0 or float(event["start_s"]) > 4.0

    repeated_count = sum(row["repeated"] == "1" for row in rows)
    assert (
        json.loads(Path("o.csv.json").read_text())["sources"][0]["repeated_frames"]
        == repeated_count
    )
    assert f"Repeats of the previous frame: {repeated_count}." in output


def test_fixation_at_two_fps_is_one_event_and_labels_every_row(run_cli, tmp_path, portrait):
    write_clip(tmp_path / "a.mp4", [portrait] * 6, [index / 2 for index in range(6)])
    assert run_cli("track", "a.mp4", "--csv", "o.csv", "--events", "e.csv")[0] == 0
    assert [row["fixation_id"] for row in read_rows(Path("o.csv"))] == ["0"] * 6
    fixations = [row for row in read_rows(Path("e.csv")) if row["kind"] == "fixation"]
    assert [(float(row["start_s"]), float(row["end_s"])) for row in fixations] == [(0, 2.5)]
