"""The gaze pointer on a real X server, with a second process that receives its clicks."""

import itertools
import math
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import cv2
import pytest

from tests.helpers import MAIN_COMMAND, serve_mjpeg
from tests.subject import render_subject

pytestmark = pytest.mark.skipif(not shutil.which("Xvfb"), reason="Xvfb is not installed")
REPOSITORY_ROOT = Path(__file__).parents[3]


@pytest.fixture
def x11_environment():
    """Start a 1920x1080 Xvfb server, and return the environment variables for its clients."""
    read_fd, write_fd = os.pipe()
    command = ["Xvfb", "-displayfd", str(write_fd), "-screen", "0", "1920x1080x24"]
    command += ["-nolisten", "tcp", "-noreset"]
    with subprocess.Popen(command, pass_fds=[write_fd]) as server, os.fdopen(read_fd) as pipe:
        os.close(write_fd)
        yield os.environ | {
            "DISPLAY": f":{pipe.readline().strip()}",
            "QT_QPA_PLATFORM": "xcb",
            "XDG_SESSION_TYPE": "x11",
            "PYTHONPATH": str(REPOSITORY_ROOT),
        }
        server.terminate()


def run_scenario(name, environment):
    command = [sys.executable, "-m", "tests.app.ui.x11_scenarios", name]
    subprocess.run(command, env=environment, check=True)


def calibrate_from_rendered_images(run_cli):
    rows = ["file,x_px,y_px"]
    for x, y in itertools.product((0.1, 0.5, 0.9), repeat=2):
        cv2.imwrite(f"{x}-{y}.png", render_subject((x, y)))
        rows.append(f"{x}-{y}.png,{1920 * x},{1080 * y}")
    Path("targets.csv").write_text("\n".join(rows))
    exit_status, _, _ = run_cli("calibrate", "--from", "targets.csv", "--screen-px", "1920x1080")
    assert exit_status == 0


def test_all_click_types_reach_another_process_at_double_scale(x11_environment):
    run_scenario("check_all_click_types", x11_environment | {"QT_SCALE_FACTOR": "2"})


def test_clicks_and_scrolling_are_correct_with_swapped_buttons(x11_environment):
    run_scenario("check_swapped_buttons", x11_environment)


@pytest.mark.parametrize(
    ("session_type", "expected_advice"), [("wayland", "X11 session"), ("x11", "gazecaps calibrate")]
)
def test_pointer_command_reports_wayland_and_missing_profile(
    x11_environment, session_type, expected_advice
):
    environment = x11_environment | {"XDG_SESSION_TYPE": session_type}
    command = [*MAIN_COMMAND, "pointer"]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 1
    assert expected_advice in process.stderr


def test_pointer_command_moves_cursor_to_gaze_point_without_main_window(x11_environment, run_cli):
    from Xlib.display import Display

    calibrate_from_rendered_images(run_cli)
    root_window = Display(x11_environment["DISPLAY"]).screen().root

    def measure_cursor_error_px():
        cursor = root_window.query_pointer()
        return math.dist((cursor.root_x, cursor.root_y), (0.2 * 1920, 0.8 * 1080))

    environment = x11_environment | {"PYTHONPROFILEIMPORTTIME": "1"}
    with serve_mjpeg(render_subject((0.2, 0.8)), 10**4) as port, Path("log").open("w") as log:
        command = [*MAIN_COMMAND, "pointer", f"http://127.0.0.1:{port}/video"]
        with subprocess.Popen(command, env=environment, stderr=log) as process:
            for _ in range(600):
                error_px = measure_cursor_error_px()
                if error_px < 150:
                    break
                time.sleep(0.1)
            process.terminate()
    assert error_px < 150
    assert process.returncode == 0
    imported_modules = Path("log").read_text().split()
    assert "gazecaps.app.ui.pointer_device" in imported_modules
    assert "gazecaps.app.ui.window" not in imported_modules
