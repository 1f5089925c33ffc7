"""The `doctor` command."""

import sys

import cv2
import pytest

from gazecaps.app.cli import doctor_checks
from gazecaps.app.sources import webcam
from tests.helpers import FakeCapture


@pytest.fixture(autouse=True)
def hide_cameras(monkeypatch):
    monkeypatch.setattr(webcam, "list_cameras", dict)


def test_working_installation_passes_all_checks(run_cli):
    status, output, _ = run_cli("doctor")
    assert status == 0
    assert "problem" not in output
    for expected_text in ("face is tracked", "No camera", "Qt opens", "CPU"):
        assert expected_text in output


@pytest.mark.parametrize(
    ("distribution_names", "expected_fix"),
    [
        (
            ["opencv-python", "opencv-python-headless"],
            "uninstall -y opencv-python opencv-python-headless, then pip install opencv",
        ),
        (["opencv-contrib-python"], "uninstall -y opencv-contrib-python, then"),
        (["onnxruntime", "onnxruntime-gpu"], "onnxruntime-gpu, then pip install onnxruntime-gpu"),
    ],
)
def test_conflicting_distributions_get_reinstall_command(
    monkeypatch, distribution_names, expected_fix
):
    versions = dict.fromkeys(distribution_names, "1")
    monkeypatch.setattr(doctor_checks, "get_installed_versions", lambda: versions)
    (result,) = doctor_checks.check_packages()
    assert result.level == "problem"
    assert expected_fix in result.fix.replace(f'"{sys.executable}" -m ', "")


def test_checks_continue_after_import_error_and_qt_failure(run_cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "gazecaps.app.session.session", None)
    monkeypatch.setenv("QT_QPA_PLATFORM", "no such platform")
    status, output, _ = run_cli("doctor")
    assert status == 1
    for expected_text in ("failed to load", "No camera", "window cannot open"):
        assert expected_text in output


def test_slow_and_busy_cameras_are_reported(run_cli, monkeypatch, portrait):
    slow_capture = FakeCapture(portrait)
    slow_capture.period_s = 0.2
    captures = {0: slow_capture, 2: FakeCapture(portrait, frames=0)}
    monkeypatch.setattr(webcam, "list_cameras", lambda: {0: "Desk", 2: "Door"})
    monkeypatch.setattr(cv2, "VideoCapture", lambda index, _: captures[index])
    status, output, _ = run_cli("doctor")
    assert status == 1
    for expected_text in ("(Desk): 640x480", webcam.LOW_FPS_ADVICE, "Close other programs"):
        assert expected_text in output
