from pathlib import Path

import cv2
import numpy as np
import pytest
from matplotlib.figure import Figure

from gazecaps.app.analysis.recording_reader import read_recording

HEADER = "source,frame,time_s,face_id,origin_z_mm,pitch_deg,yaw_deg,screen_x_px,screen_y_px,marker"
FRAME_COUNT = 200


def write_recording(path, get_faces):
    """Write a table. `get_faces(frame_index)` returns each face's id, distance and yaw."""
    lines = [HEADER]
    for index in range(FRAME_COUNT):
        marker = f"m{index}" if index % 4 == 0 else ""
        for face_id, distance_mm, yaw_deg in get_faces(index):
            cells = ("a.mp4", index, index / 10, face_id, distance_mm, 0, yaw_deg)
            lines.append(",".join(map(str, (*cells, 500 + yaw_deg, 300, marker))))
    path.write_text("\n".join(lines))
    return path


@pytest.fixture
def saved_figures(monkeypatch):
    figures = []
    original_savefig = Figure.savefig

    def record_figure(figure, path):
        figures.append(figure)
        original_savefig(figure, path)

    monkeypatch.setattr(Figure, "savefig", record_figure)
    return figures


@pytest.mark.parametrize(("poster_distance_mm", "yaw_amplitude_deg"), [(400, 10), (1500, 0)])
def test_plot_merges_subject_ids_and_omits_poster(run_cli, poster_distance_mm, yaw_amplitude_deg):
    absent_frames = range(60, 120)

    def get_faces(index):
        poster = (0, poster_distance_mm, 40)
        subject = (1 if index < 60 else 2, 600, yaw_amplitude_deg * np.sin(index))
        return [poster] if index in absent_frames else [poster, subject]

    recording = read_recording(write_recording(Path("gaze.csv"), get_faces), None)
    assert np.flatnonzero(np.isnan(recording.angles_deg[:, 1])).tolist() == list(absent_frames)
    assert np.nanmax(recording.angles_deg) < 11
    output = run_cli("plot", "gaze.csv")[1]
    assert "faces 1, 2" in output
    assert "Omitted face 0" in output
    assert "a.mp4, face 0" in run_cli("plot", "gaze.csv", "--face", 0, "--overwrite")[1]


def test_plot_labels_all_markers_and_keeps_background_aspect_ratio(run_cli, saved_figures):
    write_recording(Path("gaze.csv"), lambda index: [(0, 600, index % 9)])
    settings = '{"model": {"id": "m"}, "calibration": {"screen": {"size_px": [1600, 900]}}}'
    Path("gaze.csv.json").write_text(f'{{"format": 1, "settings": {settings}, "sources": []}}')
    cv2.imwrite("square.png", np.zeros((50, 50), np.uint8))
    assert run_cli("plot", "gaze.csv", "--picture", "square.png")[0] == 0
    time_series, scan_path, _ = saved_figures[0].axes
    expected_labels = [f"m{index}" for index in range(0, FRAME_COUNT, 4)]
    assert [text.get_text() for text in time_series.texts] == expected_labels
    assert list(scan_path.images[0].get_extent()) == [350, 1250, 900, 0]
