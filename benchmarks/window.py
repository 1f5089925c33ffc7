"""CPU use, latency and seek time of the main window: python -m benchmarks.window [VIDEO]

Linux only. VIDEO must be longer than seven seconds.
"""

import os
import resource
import tempfile
import time

import click
import cv2
import numpy as np
from PyQt6.QtCore import QEvent, QObject, QTimer
from PyQt6.QtWidgets import QApplication

from gazecaps.app.results import Result
from gazecaps.app.session.options import SessionOptions
from gazecaps.app.session.session import Session
from gazecaps.app.sources.frame import Frame
from gazecaps.app.sources.names import DEMO_CLIP_PATH
from gazecaps.app.ui.window import MainWindow, create_main_window

_SEEK_COUNT = 20


class TimedSession(Session):
    """Records when the processing of each frame starts."""

    def __init__(self) -> None:
        super().__init__(SessionOptions(device="cpu"))
        self.start_times_s: dict[int, float] = {}

    def process_frame(self, frame: Frame) -> Result:
        self.start_times_s[frame.index] = time.perf_counter()
        return super().process_frame(frame)


class PaintTimer(QObject):
    """Records when each frame has been painted and sent to the display."""

    def __init__(self, window: MainWindow) -> None:
        super().__init__()
        self.paint_times_s: dict[int, float] = {}
        self._video_view = window.video_view
        self._video_view.installEventFilter(self)

    def eventFilter(self, watched: QObject | None, event: QEvent | None) -> bool:
        if event and event.type() == QEvent.Type.Paint and self._video_view.result:
            index = self._video_view.result.frame.index
            QTimer.singleShot(0, lambda: self.paint_times_s.setdefault(index, time.perf_counter()))
        return False


def _measure_cpu_load(application: QApplication, duration_s: int) -> float:
    """Run the event loop for `duration_s`, and return the fraction of one core that was used."""
    start_wall_s = time.monotonic()
    start_cpu_s = time.process_time()
    QTimer.singleShot(1000 * duration_s, lambda: application.exit())
    application.exec()
    return (time.process_time() - start_cpu_s) / (time.monotonic() - start_wall_s)


def _measure_seek_s(window: MainWindow, time_s: float) -> tuple[float, float]:
    """Return the delays until the first preview, and until the exact frame, are displayed."""
    displayed = window.video_view.result
    delays_s = []
    start_s = time.perf_counter()
    window.player.seek_to_time(time_s)
    while True:
        time.sleep(0.002)
        QApplication.processEvents()
        if window.video_view.result is not displayed:
            displayed = window.video_view.result
            delays_s.append(time.perf_counter() - start_s)
            if displayed and not displayed.frame.still:
                return delays_s[0], delays_s[-1]


@click.command()
@click.argument("video", default=str(DEMO_CLIP_PATH))
@click.option("--panel", is_flag=True, help="Open the side panel.")
def main(video: str, panel: bool) -> None:
    cv2.setNumThreads(1)
    with tempfile.TemporaryDirectory() as home_directory:
        os.environ["GAZECAPS_HOME"] = home_directory
        application = QApplication([])
        application.setStyle("Fusion")
        session = TimedSession()
        window = create_main_window(session, [video])
        paint_timer = PaintTimer(window)
        paint_times_s = paint_timer.paint_times_s
        window.show()
        if panel:
            window.action_registry["panel"].trigger()

        _measure_cpu_load(application, 1)  # Warm-up.
        paint_times_s.clear()
        playing_load = _measure_cpu_load(application, 6)
        window.player.set_paused(True)
        paused_load = _measure_cpu_load(application, 2)
        indices = list(paint_times_s)
        latencies_ms = [1000 * (paint_times_s[i] - session.start_times_s[i]) for i in indices]

        duration_s = window.player.status.duration_s or 0
        seek_times_s = duration_s * np.random.default_rng(0).random(_SEEK_COUNT)
        preview_s, exact_s = np.array([_measure_seek_s(window, t) for t in seek_times_s]).T
        window.close()

    peak_memory_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
    print(f"Frames drawn: {len(indices)} of {max(indices) - min(indices) + 1}")
    print(f"CPU, of one core: {playing_load:.0%} playing, {paused_load:.1%} paused")
    print(
        f"Latency from input to paint: {np.median(latencies_ms):.1f} ms median, "
        f"{np.percentile(latencies_ms, 95):.1f} ms p95"
    )
    print(f"Peak memory: {peak_memory_mb:.0f} MB")
    print(f"Seek to preview: {np.median(preview_s):.2f} s median, {preview_s.max():.2f} s max")
    print(f"Seek to exact frame: {np.median(exact_s):.2f} s median, {exact_s.max():.2f} s max")


if __name__ == "__main__":
    main()
