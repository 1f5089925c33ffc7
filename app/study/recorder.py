"""Records a participant's unannotated camera video, and a log on that video's clock."""

import shutil
from pathlib import Path

from gazecaps.app.calibration.profile import Display
from gazecaps.app.errors import OutputError
from gazecaps.app.outputs.background_writer import BackgroundWriter
from gazecaps.app.outputs.video import VideoWriter
from gazecaps.app.results import Result
from gazecaps.app.session.session import Session
from gazecaps.app.storage.name_normalisation import normalise_name
from gazecaps.app.study.log_writer import ScreenContent, StudyLogWriter
from gazecaps.app.study.results_directory import encode_file_name

_CONSTANT_RATE_FACTOR = 18


def get_new_participant_directory(study_directory: Path, name: str) -> Path:
    """Return the path for participant `name`. Raise `OutputError` if it is invalid or exists."""
    name = name.strip()
    if not name or encode_file_name(name) != name or name.startswith("."):
        raise OutputError(
            f"PARTICIPANT {name!r} is not a valid directory name. "
            "Use letters and digits, such as p01."
        )
    parent = study_directory / "participants"
    for existing in parent.iterdir() if parent.is_dir() else ():
        if normalise_name(existing.name) == normalise_name(name):
            raise OutputError(f"{existing} exists. Choose another name, or move that directory.")
    return parent / name


class ParticipantRecorder:
    """Creates `directory`, and writes video.mp4 and log.csv in it until closed."""

    def __init__(self, session: Session, directory: Path, display: Display) -> None:
        directory.mkdir(parents=True)
        self._directory = directory
        self._session = session
        self._log_writer = StudyLogWriter(directory / "log.csv", display)
        self._video_writer = _RawVideoWriter(directory / "video.mp4")
        self._background_writer = BackgroundWriter(self._video_writer)
        session.attach_writer(self._background_writer)

    def has_started(self) -> bool:
        """Return whether the first frame is written. Raise `OutputError` if writing failed."""
        if self._background_writer.error:
            raise OutputError(str(self._background_writer.error))
        return self._video_writer.start_s is not None

    def log_content(self, content: ScreenContent | None, time_s: float) -> None:
        """Log that the screen displays `content` from `time_s`, on the source's clock."""
        if self._video_writer.start_s is not None:
            self._log_writer.set_content(content, time_s - self._video_writer.start_s)

    def close(self, time_s: float) -> str:
        """Close both files. Return the message of any write error, or an empty string."""
        self._session.detach_writer(self._background_writer)
        self._background_writer.close()
        self._log_writer.close(time_s - (self._video_writer.start_s or 0))
        return str(self._background_writer.error or "")

    def delete_recording(self) -> None:
        """Delete the directory that this recorder created. Call `close` first."""
        shutil.rmtree(self._directory)


class _RawVideoWriter:
    """Writes frames without overlays, and keeps the time of the first one."""

    def __init__(self, path: Path) -> None:
        self._writer = VideoWriter(path, _CONSTANT_RATE_FACTOR)
        self.start_s: float | None = None

    def write(self, result: Result) -> None:
        if self.start_s is None:
            self.start_s = result.frame.time_s
        self._writer.write(result.frame.image, result.frame)

    def close(self) -> None:
        self._writer.close()
