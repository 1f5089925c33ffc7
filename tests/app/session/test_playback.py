"""Seeking, stepping, playback speed and playlists."""

import cv2
import numpy as np
import pytest
from PyQt6.QtCore import QPoint, Qt

from gazecaps.app.session.player import PlaybackState, Player
from gazecaps.app.sources import seeking
from gazecaps.app.sources.names import DEMO_CLIP_PATH, open_source
from tests.helpers import write_clip, write_stream
from tests.subject import render_subject

GREY_RAMP_IMAGES = [np.full((48, 64, 3), index % 100 * 2, np.uint8) for index in range(600)]
RAMP_FPS = 25


def summarise_frame(frame):
    return frame.index, frame.time_s, frame.image.mean()


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".webm", ".ts", ".avi"])
def test_seek_yields_frame_at_target_time_and_its_successors(tmp_path, suffix):
    video_path = write_stream(tmp_path / f"a{suffix}", GREY_RAMP_IMAGES)
    target_times_s = [*np.random.default_rng(0).uniform(0, 23.9, 8), 0, 23.99]
    with open_source(str(video_path)) as source:
        sequential_summaries = [summarise_frame(frame) for frame in source]
        assert [index for index, _, _ in sequential_summaries] == list(range(600))
        assert source.duration_s == pytest.approx(24, abs=0.1)
        for target_s in target_times_s:
            first_index = int(target_s * RAMP_FPS)
            expected_summaries = sequential_summaries[first_index : first_index + 3]
            frames = (frame for frame in source.read_frames_from(target_s) if not frame.still)
            assert [summarise_frame(next(frames)) for _ in expected_summaries] == expected_summaries


def test_slow_seek_yields_previews_before_target(tmp_path, monkeypatch):
    monkeypatch.setattr(seeking, "_FIRST_PREVIEW_DELAY_S", 0)
    with open_source(str(write_stream(tmp_path / "a.mp4", GREY_RAMP_IMAGES))) as source:
        next(iter(source))
        frames = source.read_frames_from(9)
        assert next(frames).still
        assert next(frame for frame in frames if not frame.still).time_s == pytest.approx(9)


def test_frozen_camera_stalls_player_and_gives_no_face(session, fake_camera, wait_until):
    statuses = []
    player = Player(session, ["0"], lambda: statuses.append(player.status))
    player.start()
    try:
        wait_until(lambda: len(statuses) > 30)
        assert player.status.result.faces
        fake_camera.is_frozen = True
        wait_until(lambda: player.is_stalled and player.status.result.frame.repeated)
        assert player.status.result.faces == ()

        fake_camera.is_frozen = False
        wait_until(lambda: player.status.result.faces and not player.is_stalled)
    finally:
        player.stop(timeout_s=5)


def test_timeline_click_and_keys_seek_step_and_change_speed(open_window, wait_until, qtbot):
    window = open_window(DEMO_CLIP_PATH)
    timeline = window.playback_toolbar.timeline
    view = window.video_view
    wait_until(lambda: timeline.marks[0].any())
    qtbot.keyClick(window, Qt.Key.Key_Space)
    qtbot.mouseClick(timeline, Qt.MouseButton.LeftButton, pos=QPoint(timeline.width() * 3 // 4, 9))
    wait_until(lambda: 5.8 < view.result.frame.time_s < 6.2 and not view.result.frame.still)

    start_index = view.result.frame.index
    for key, offset in ((".", 1), (".", 2), (",", 1), (",", 0), (",", -1)):
        qtbot.keyClick(window, key)
        wait_until(lambda offset=offset: view.result.frame.index == start_index + offset)
        assert view.result.faces
    qtbot.keyClick(window, Qt.Key.Key_Left)
    wait_until(lambda: view.result.frame.index == start_index - 151)
    qtbot.keyClick(window, "]")
    assert window.controller.player.speed == 2
    assert view.message == "Paused"


def test_timeline_marks_blink_at_its_time(open_window, wait_until, tmp_path):
    images = [render_subject((0.5, 0.5), closure=float(10 <= index < 15)) for index in range(25)]
    window = open_window(write_clip(tmp_path / "blink.mp4", images))
    wait_until(lambda: window.controller.player.status.state is PlaybackState.ENDED)
    blink_marks = window.playback_toolbar.timeline.marks[1]
    assert np.flatnonzero(blink_marks).mean() / len(blink_marks) == pytest.approx(0.5, abs=0.1)


def test_seeking_works_after_end_and_is_disabled_while_recording(
    open_window, wait_until, tmp_path, portrait
):
    window = open_window(write_clip(tmp_path / "a.mp4", [portrait] * 50))
    player = window.controller.player
    wait_until(lambda: player.status.state is PlaybackState.ENDED)
    player.set_paused(True)
    player.seek_to_time(0.2)
    wait_until(lambda: window.video_view.result and window.video_view.result.frame.index == 5)
    window.action_registry["record"].trigger()
    assert not window.playback_toolbar.timeline.isEnabled()
    assert not window.action_registry["back"].isEnabled()


def test_page_keys_move_through_playlist(open_window, wait_until, qtbot, tmp_path, portrait):
    image_paths = [tmp_path / f"{name}.png" for name in ("a", "b&c", "d")]
    for path in image_paths:
        cv2.imwrite(str(path), portrait)
    (tmp_path / "invalid.png").write_text("not an image")
    window = open_window(*image_paths, tmp_path / "invalid.png")
    file_label = window.playback_toolbar.file_label
    wait_until(lambda: window.video_view.result)
    window.controller.player.set_paused(True)
    wait_until(lambda: file_label.text() == "1 of 4: a.png")
    assert file_label.textFormat() == Qt.TextFormat.PlainText

    for key, expected_text in (
        (Qt.Key.Key_PageDown, "2 of 4: b&c.png"),
        (Qt.Key.Key_PageUp, "1 of 4: a.png"),
        (Qt.Key.Key_PageUp, "4 of 4: invalid.png"),
        (Qt.Key.Key_PageUp, "3 of 4: d.png"),
    ):
        qtbot.keyClick(window, key)
        wait_until(lambda text=expected_text: file_label.text() == text)
        assert ("invalid.png" in window.video_view.message) == ("invalid.png" in expected_text)
    assert window.video_view.result.frame.source.endswith("d.png")
