import os
import signal
from pathlib import Path

import pytest

from gazecaps.app.cli import main
from gazecaps.app.gaze.estimator import get_default_estimator
from gazecaps.app.gaze.model import DEFAULT_MODEL_PATH
from gazecaps.app.pipeline import Pipeline
from gazecaps.app.session.options import SessionOptions
from gazecaps.app.session.session import Session
from gazecaps.app.sources.names import DEMO_CLIP_PATH, open_source

os.environ.setdefault("QT_QPA_PLATFORM", "offscreen")


@pytest.fixture(autouse=True)
def home_directory(tmp_path, monkeypatch):
    """Redirect profiles, enrolled people and settings to a temporary directory."""
    monkeypatch.setenv("GAZECAPS_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(scope="session")
def data_directory():
    """The directory of third-party portraits, videos and labelled images."""
    directory = Path(os.environ.get("GAZECAPS_DATA", ""))
    if not (directory / "videos").is_dir():
        pytest.skip("GAZECAPS_DATA does not name the directory of third-party test data")
    return directory


@pytest.fixture(scope="session")
def pipeline():
    return Pipeline()


@pytest.fixture
def session():
    return Session(
        SessionOptions(device="cpu"), estimators={DEFAULT_MODEL_PATH: get_default_estimator()}
    )


@pytest.fixture(scope="session")
def demo_frames():
    with open_source(str(DEMO_CLIP_PATH)) as source:
        return list(source)


@pytest.fixture(scope="session")
def portrait(demo_frames):
    """A 640x480 BGR image of one face that looks at the camera."""
    return demo_frames[20].image


@pytest.fixture
def run_cli(capfd, tmp_path, monkeypatch):
    """Return a function that runs a command in `tmp_path`.

    The function returns the exit status, standard output, and the lines of standard error.
    """
    monkeypatch.chdir(tmp_path)
    sigterm_handler = signal.getsignal(signal.SIGTERM)

    def run_command(*arguments):
        capfd.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        captured = capfd.readouterr()
        return exit_info.value.code, captured.out, captured.err.splitlines()

    yield run_command
    signal.signal(signal.SIGTERM, sigterm_handler)
