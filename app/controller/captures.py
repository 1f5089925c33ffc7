"""Snapshots and recordings, which are saved in the captures directory."""

import time
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from gazecaps.app.errors import GazeCapsError
from gazecaps.app.geometry import Image
from gazecaps.app.outputs.background_writer import BackgroundWriter
from gazecaps.app.outputs.recording import OutputOptions, Recording
from gazecaps.app.session.session import Session
from gazecaps.app.sources.image_io import write_image
from gazecaps.app.storage.directories import get_captures_directory
from gazecaps.app.storage.files import find_unused_stem

_TABLE_SUFFIX = ".csv"
_VIDEO_SUFFIX = ".mp4"
_EVENTS_SUFFIX = "-events.csv"


def write_snapshot(image: Image) -> Path:
    """Save `image` as a new PNG file and return its path. Raises `GazeCapsError` on failure."""
    path = _find_timestamped_stem(".png").with_suffix(".png")
    try:
        write_image(image, path)
    except OSError as error:
        message = f"Cannot save the snapshot in {path.parent}: {error.strerror}."
        raise GazeCapsError(message) from error
    return path


class ActiveRecording:
    """Writes a session's results to a video, a table and an event table, until `stop`."""

    def __init__(self, session: Session, options: OutputOptions) -> None:
        """Start recording. The paths and streams of `options` are ignored."""
        stem = _reserve_recording_stem()
        self._table_path = Path(f"{stem}{_TABLE_SUFFIX}")
        self._video_path = Path(f"{stem}{_VIDEO_SUFFIX}")
        file_options = replace(
            options.disable_streams(),
            table=self._table_path,
            video=self._video_path,
            events=Path(f"{stem}{_EVENTS_SUFFIX}"),
        )
        self._session = session
        self._start_time_s = time.perf_counter()
        self._recording = Recording(file_options, session.describe_settings(file_options))
        self._writer = BackgroundWriter(self._recording)
        session.attach_writer(self._writer)

    @property
    def duration_s(self) -> float:
        return time.perf_counter() - self._start_time_s

    @property
    def has_failed(self) -> bool:
        return self._writer.error is not None

    def stop(self) -> Path:
        """Close the files, and return the video's path.

        Raises `GazeCapsError` if writing failed or no frame was recorded.
        """
        self._session.detach_writer(self._writer)
        self._recording.trailing_markers = self._session.pop_trailing_markers()
        self._writer.close()

        is_empty = not (self._table_path.is_file() and self._table_path.stat().st_size)
        if is_empty:
            with suppress(OSError):
                self._table_path.unlink()
        if self._writer.error:
            raise GazeCapsError(f"The recording stopped: {self._writer.error}")
        if is_empty:
            raise GazeCapsError("The recording is empty: no frame was received from the source.")
        return self._video_path


def _reserve_recording_stem() -> Path:
    """Return an unused stem, and create its table so that no other process can choose it too."""
    while True:
        stem = _find_timestamped_stem(_TABLE_SUFFIX, _VIDEO_SUFFIX, _EVENTS_SUFFIX)
        # The writer reports a directory that is not writable.
        with suppress(OSError):
            stem.parent.mkdir(parents=True, exist_ok=True)
            try:
                stem.with_suffix(_TABLE_SUFFIX).touch(exist_ok=False)
            except FileExistsError:
                continue
        return stem


def _find_timestamped_stem(*suffixes: str) -> Path:
    name = f"gaze-{datetime.now():%Y%m%d-%H%M%S}"
    return find_unused_stem(get_captures_directory(), name, *suffixes)
