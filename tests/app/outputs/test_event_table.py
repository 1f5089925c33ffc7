"""The event table, read as ELAN reads it: split at every comma, ignoring quotes."""

from contextlib import closing
from dataclasses import replace

from gazecaps.app.outputs.event_table import EventWriter
from gazecaps.app.outputs.recording import OutputOptions, Recording
from gazecaps.app.results import Marker, Result
from gazecaps.app.sources.frame import Frame
from tests.helpers import read_rows


def write_markers(path, source_names, text):
    """Write one frame for each source, with a marker at 1.5 s."""
    with closing(EventWriter(path)) as writer:
        for name in source_names:
            writer.write(Result(Frame(None, name), None, (), {}, (Marker(text, 1.5),)))


def read_elan_columns(path):
    return [line.split(",")[:4] for line in path.read_text().splitlines()]


def test_commas_in_path_and_marker_do_not_shift_elan_columns(tmp_path):
    path = tmp_path / "e.csv"
    write_markers(path, ["Smith, J.mp4"], 'trial 1, "left"')
    assert read_elan_columns(path) == [
        ["tier", "start_s", "end_s", "label"],
        ["markers (Smith; J.mp4)", "1.500000", "1.500000", "trial 1; 'left'"],
    ]
    (row,) = read_rows(path)
    assert (row["source"], row["text"]) == ("Smith, J.mp4", 'trial 1, "left"')


def test_each_source_and_each_pass_has_its_own_tier(tmp_path):
    path = tmp_path / "e.csv"
    write_markers(path, ["a.mp4", "b.mp4", "a.mp4"], "go")
    assert [row["tier"] for row in read_rows(path)] == [
        "markers (a.mp4)",
        "markers (b.mp4)",
        "markers (a.mp4 #2)",
    ]


def test_trailing_marker_counts_from_start_of_recording(session, demo_frames, tmp_path):
    outputs = OutputOptions(events=tmp_path / "e.csv")
    with closing(Recording(outputs, session.describe_settings(outputs))) as recording:
        recording.write(session.process_frame(replace(demo_frames[30], time_s=10.0)))
        recording.trailing_markers = [Marker("end", 10.25)]
    assert [(row["text"], row["start_s"]) for row in read_rows(outputs.events)] == [
        ("end", "0.250000")
    ]
