"""Memory and thread count over an hour of frames in the window: python -m benchmarks.endurance

Linux only. A mock camera supplies the demo clip's frames as fast as they are consumed, with
timestamps at 30 FPS, while the window records.
"""

import itertools
import os
import re
import tempfile
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from unittest import mock

import click
import cv2
from PyQt6.QtCore import QTimer
from PyQt6.QtWidgets import QApplication

from gazecaps.app.session.options import SessionOptions
from gazecaps.app.session.session import Session
from gazecaps.app.sources.frame import Frame
from gazecaps.app.sources.names import DEMO_CLIP_PATH, open_source
from gazecaps.app.ui.window import create_main_window

_REPORT_COUNT = 6
_WARM_UP_FRAME_COUNT = 300


def _generate_frames() -> Iterator[Frame]:
    """Loop the demo clip, with indices and timestamps that keep increasing."""
    indices = itertools.count()
    while True:
        with open_source(str(DEMO_CLIP_PATH)) as source:
            for frame, index in zip(source, indices, strict=False):
                yield replace(frame, index=index, time_s=index / 30)


def _format_resource_usage() -> str:
    fields = dict(re.findall(r"(\w+):\s+(\d+)", Path("/proc/self/status").read_text()))
    return f"{int(fields['VmRSS']) // 1000} MB, {fields['Threads']} threads"


@click.command()
@click.option("--frames", default=108_000)
@click.option("--record/--no-record", default=True)
def main(frames: int, record: bool) -> None:
    cv2.setNumThreads(1)
    camera = mock.MagicMock(live=True)
    report_indices = deque(frames * n // _REPORT_COUNT for n in range(1, _REPORT_COUNT + 1))
    report_indices.appendleft(_WARM_UP_FRAME_COUNT)
    with (
        tempfile.TemporaryDirectory() as home_directory,
        mock.patch("gazecaps.app.sources.reconnecting.open_source", return_value=camera),
        mock.patch("gazecaps.app.session.player.prefetch_frames", return_value=_generate_frames()),
    ):
        os.environ["GAZECAPS_HOME"] = home_directory
        application = QApplication([])
        window = create_main_window(Session(SessionOptions(device="cpu")), ["0"])
        controller = window.controller
        controller.message_posted.connect(print)
        window.show()

        def report_if_due() -> None:
            result = controller.current_result
            if result is None or result.frame.index < report_indices[0]:
                return
            print(f"{report_indices.popleft()} frames: {_format_resource_usage()}")
            if not report_indices:
                timer.stop()
                window.close()
            elif record:
                controller.start_recording(window.video_view.layers)

        timer = QTimer()
        timer.timeout.connect(report_if_due)
        timer.start(200)
        application.exec()


if __name__ == "__main__":
    main()
