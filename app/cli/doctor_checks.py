"""The checks of `doctor`. Each imports its libraries lazily, to report import errors."""

import platform
import re
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Literal

import gazecaps
from gazecaps.app.errors import GazeCapsError
from gazecaps.app.ui.startup import has_display

_QT_TIMEOUT_S = 30
_CAMERA_TEST_DURATION_S = 1
_OPENCV_DISTRIBUTION = "opencv-python-headless"
_DISTRIBUTION_PATTERNS = {
    "OpenCV": r"opencv(-contrib)?-python(-headless)?",
    "ONNX Runtime": r"onnxruntime(-(gpu|directml|openvino|rocm|migraphx|qnn|silicon|training))?",
}
"""The distributions of one library install into the same directory, and overwrite each other."""


@dataclass(frozen=True, slots=True)
class CheckResult:
    level: Literal["ok", "note", "problem"]
    """A note concerns an optional component, such as a camera or a GPU."""
    message: str
    fix: str = ""


def run_checks() -> Iterator[CheckResult]:
    """Yield the results of all checks. An exception in one check does not stop the others."""
    system = f"{platform.system()} {platform.machine()}"
    versions = f"gazecaps {gazecaps.__version__}, Python {platform.python_version()}"
    yield CheckResult("ok", f"{versions}, {system}")
    for check in (check_packages, _check_tracking, _check_cameras, _check_display):
        try:
            yield from check()
        except (ImportError, AttributeError) as error:  # A partly overwritten package lacks names.
            fix = "Apply any fix above, or reinstall gazecaps in a new virtual environment."
            if sys.platform == "win32":
                fix += " Also install the Microsoft Visual C++ Redistributable."
            yield CheckResult("problem", f"A library failed to load: {error}", fix)
        except GazeCapsError as error:
            yield CheckResult("problem", str(error), "Reinstall gazecaps.")


def get_installed_versions() -> dict[str, str]:
    """Return the version of each installed distribution, by normalised name."""
    return {
        re.sub(r"[-_.]+", "-", distribution.name or "").lower(): distribution.version
        for distribution in metadata.distributions()
    }


def check_packages() -> Iterator[CheckResult]:
    """Check that OpenCV and ONNX Runtime each come from one suitable distribution."""
    versions = get_installed_versions()
    for library, pattern in _DISTRIBUTION_PATTERNS.items():
        names = sorted(name for name in versions if re.fullmatch(pattern, name))
        if not names:
            continue
        fix = _format_reinstall_command(library, names)
        if len(names) > 1:
            yield CheckResult("problem", f"{' and '.join(names)} overwrite each other.", fix)
        elif library == "OpenCV" and not names[0].endswith("headless"):
            yield CheckResult("problem", f"{names[0]} overrides Qt's plug-in path.", fix)
        else:
            yield CheckResult("ok", f"{names[0]} {versions[names[0]]}")


def _format_reinstall_command(library: str, installed_names: list[str]) -> str:
    """Return pip commands that remove all `installed_names`, and install one distribution.

    Conflicting distributions share files, so uninstalling only one would corrupt the other.
    """
    required_name = _OPENCV_DISTRIBUTION if library == "OpenCV" else max(installed_names, key=len)
    pip = f'"{sys.executable}" -m pip'
    return f"{pip} uninstall -y {' '.join(installed_names)}, then {pip} install {required_name}"


def _check_tracking() -> Iterator[CheckResult]:
    """Track one frame of the demo clip, and report the device that `auto` selects."""
    from gazecaps.app.inference import nvidia, runtime
    from gazecaps.app.session.session import Session
    from gazecaps.app.sources.names import DEMO_CLIP_PATH, open_source

    session = Session()
    with open_source(str(DEMO_CLIP_PATH)) as source:
        result = session.process_frame(next(iter(source)))
    if not result.faces:
        raise GazeCapsError(f"No face was detected in the first frame of {DEMO_CLIP_PATH}.")

    providers = [
        name.removesuffix("ExecutionProvider") for name in runtime.get_installed_providers()
    ]
    yield CheckResult("ok", f"Providers installed: {', '.join(providers)}")
    model = session.estimator.model
    yield CheckResult("ok", f"The demo clip's face is tracked on the {model.device_name}.")
    if model.device_message:
        uses_cpu = model.provider == runtime.CPU_PROVIDER
        yield CheckResult("note" if uses_cpu else "ok", model.device_message)
    elif not nvidia.get_first_gpu():
        yield CheckResult(
            "note", "No NVIDIA GPU was found.", "If there is one, install its driver."
        )


def _check_cameras() -> Iterator[CheckResult]:
    from gazecaps.app.sources.webcam import list_cameras

    camera_names = list_cameras()
    for camera_index, name in camera_names.items():
        yield _check_camera(camera_index, name)
    if not camera_names:
        fix = "Connect one, close other programs that use it, and allow it in the privacy settings."
        yield CheckResult("note", "No camera was found.", fix)


def _check_camera(camera_index: int, name: str) -> CheckResult:
    """Capture from the camera at `camera_index`, and report its resolution and frame rate."""
    from gazecaps.app.sources.webcam import LOW_FPS_ADVICE, LOW_FPS_THRESHOLD, WebcamSource

    label = f"Camera {camera_index} ({name})"
    try:
        with WebcamSource(camera_index) as camera:
            last_frame = next(frame for frame in camera if frame.time_s > _CAMERA_TEST_DURATION_S)
    except GazeCapsError as error:
        return CheckResult("problem", f"{label} delivers no frames.", str(error))
    fps = last_frame.index / last_frame.time_s
    height, width = last_frame.pixels.shape[:2]
    message = f"{label}: {width}x{height} at {fps:.0f} FPS"
    if fps < LOW_FPS_THRESHOLD:
        return CheckResult("note", message, LOW_FPS_ADVICE)
    return CheckResult("ok", message)


def _check_display() -> Iterator[CheckResult]:
    """Start Qt in a subprocess, because Qt aborts a process in which it cannot initialise."""
    import_root = Path(gazecaps.__file__).parent.parent
    command = [sys.executable, "-m", "gazecaps.app.ui.startup"]
    try:
        process = subprocess.run(
            command, capture_output=True, text=True, cwd=import_root, timeout=_QT_TIMEOUT_S
        )
    except subprocess.TimeoutExpired:
        message = f"The display did not respond within {_QT_TIMEOUT_S} s."
        yield CheckResult("problem", message, "Log in to the desktop again.")
        return
    if process.returncode:
        reason = process.stderr.strip().rpartition("\n")[2].removeprefix("Error: ")
        yield CheckResult("problem" if has_display() else "note", "The window cannot open.", reason)
    elif has_display():
        yield CheckResult("ok", f"Qt opens windows on {process.stdout.strip()}.")
    else:
        fix = "Run it on a desktop, or with ssh -X. `track` needs no display."
        yield CheckResult("note", "Qt loads, but there is no display for the window.", fix)
