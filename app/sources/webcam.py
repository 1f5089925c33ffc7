"""Local cameras, read through OpenCV."""

import os
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import av
import cv2

from gazecaps.app.errors import SourceError
from gazecaps.app.geometry import Image
from gazecaps.app.sources.frame import Frame, Source
from gazecaps.app.sources.repeat_detection import mark_repeated_frames

DEFAULT_RESOLUTION_WH = (1280, 720)
LOW_FPS_THRESHOLD = 14
LOW_FPS_ADVICE = (
    "The camera's frame rate is low. More light, or a USB port without a hub, may raise it."
)

# The headless OpenCV wheel for Windows has no Media Foundation backend.
_BACKENDS = {"linux": cv2.CAP_V4L2, "win32": cv2.CAP_DSHOW, "darwin": cv2.CAP_AVFOUNDATION}
_MJPG_FOURCC = cv2.VideoWriter.fourcc(*"MJPG")  # Uncompressed 720p gives 5 to 10 FPS over USB 2.
_REQUESTED_FPS = 30
_READ_TIMEOUT_S = 2.0
_READ_RETRY_INTERVAL_S = 0.005
_MACOS_FIRST_FRAME_TIMEOUT_S = 10.0
_MACOS_PERMISSION_TIMEOUT_S = 120.0
_RELEASE_TIMEOUT_S = 5.0

_camera_locks: dict[int, threading.Lock] = {}
"""One lock for each index. DirectShow shares state between captures of an index, so a capture
must be released before the next is opened, and capture threads release theirs asynchronously."""


class _CapturedImage(NamedTuple):
    image: Image
    monotonic_s: float
    unix_s: float


def list_cameras() -> dict[int, str]:
    """Return the device name of each camera, by index, in ascending order."""
    try:
        from cv2_enumerate_cameras import enumerate_cameras
    except ImportError:  # On Windows on Arm, the package installs without its compiled module.
        return _list_directshow_cameras()
    cameras = enumerate_cameras(_get_backend())
    return dict(sorted((camera.index, camera.name) for camera in cameras))


def get_default_camera_index() -> int:
    """Return the index of the system's default camera on macOS, and otherwise the lowest index."""
    if sys.platform == "darwin":
        # AVFoundation indices are sorted by device id, so 0 may be a phone or a virtual camera.
        import AVFoundation
        from cv2_enumerate_cameras import enumerate_cameras

        device_class = AVFoundation.AVCaptureDevice
        default_device = device_class.defaultDeviceWithMediaType_(AVFoundation.AVMediaTypeVideo)
        for camera in enumerate_cameras(_get_backend()):
            if default_device is not None and camera.path == default_device.uniqueID():
                return camera.index
    return min(list_cameras(), default=0)


class WebcamSource(Source):
    """The camera at `camera_index`. Its frame size may differ from the requested `size_wh`."""

    live = True

    def __init__(self, camera_index: int, size_wh: tuple[int, int] | None = None) -> None:
        if sys.platform == "darwin":
            _request_macos_permission()
        self._camera_index = camera_index
        lock = _camera_locks.setdefault(camera_index, threading.Lock())
        if not lock.acquire(timeout=_RELEASE_TIMEOUT_S):
            raise SourceError(
                f"Camera {camera_index} is still open in this process after "
                f"{_RELEASE_TIMEOUT_S:g} s. Close the other source first."
            )
        self._release_lock = weakref.finalize(self, lock.release)  # It runs at most once.
        self._capture = cv2.VideoCapture(camera_index, _get_backend())
        if not self._capture.isOpened():
            self.close()
            raise SourceError(_describe_open_failure(camera_index))
        self._request_format(size_wh or DEFAULT_RESOLUTION_WH)
        # OpenCV's V4L2 backend repeats the previous image for a corrupt JPEG, so we decode them.
        self._delivers_jpeg = (
            sys.platform == "linux" and self._capture.get(cv2.CAP_PROP_FOURCC) == _MJPG_FOURCC
        )
        if self._delivers_jpeg:
            self._capture.set(cv2.CAP_PROP_CONVERT_RGB, 0)

    def __iter__(self) -> Iterator[Frame]:
        return mark_repeated_frames(self._read_frames())

    def close(self) -> None:
        self._capture.release()
        self._release_lock()

    def _read_frames(self) -> Iterator[Frame]:
        source_name = f"camera {self._camera_index}"
        device_name = list_cameras().get(self._camera_index, source_name)
        captured, _ = self._wait_for_image(is_first=True)
        start_s = captured.monotonic_s
        index = 0
        while True:
            yield Frame(
                captured.image,
                source_name,
                index,
                time_s=captured.monotonic_s - start_s,
                device=device_name,
                captured_unix_s=captured.unix_s,
            )
            captured, was_frame_dropped = self._wait_for_image(is_first=False)
            index += 2 if was_frame_dropped else 1

    def _request_format(self, size_wh: tuple[int, int]) -> None:
        width, height = size_wh
        fourcc = (cv2.CAP_PROP_FOURCC, _MJPG_FOURCC)
        size = [(cv2.CAP_PROP_FRAME_WIDTH, width), (cv2.CAP_PROP_FRAME_HEIGHT, height)]
        rate = (cv2.CAP_PROP_FPS, _REQUESTED_FPS)
        # DirectShow resets the FOURCC at any later property. V4L2 offers sizes by the FOURCC.
        properties = [rate, *size, fourcc] if sys.platform == "win32" else [fourcc, *size, rate]
        for property_id, value in properties:
            self._capture.set(property_id, value)

    def _wait_for_image(self, is_first: bool) -> tuple[_CapturedImage, bool]:
        """Return the next valid image, and whether a read failed before it."""
        is_starting_on_macos = is_first and sys.platform == "darwin"
        timeout_s = _MACOS_FIRST_FRAME_TIMEOUT_S if is_starting_on_macos else _READ_TIMEOUT_S
        deadline_s = time.perf_counter() + timeout_s
        has_failed = False
        while (captured := self._read_image()) is None:
            if time.perf_counter() > deadline_s:
                raise SourceError(_describe_read_timeout(self._camera_index, is_first, timeout_s))
            has_failed = True
            time.sleep(_READ_RETRY_INTERVAL_S)
        return captured, has_failed

    def _read_image(self) -> _CapturedImage | None:
        """Read one buffer. Return None if it is empty or corrupt."""
        with suppress(cv2.error):
            succeeded, buffer = self._capture.read()
            monotonic_s = time.perf_counter()
            unix_s = time.time()
            if succeeded and buffer is not None:
                image = cv2.imdecode(buffer, cv2.IMREAD_COLOR) if self._delivers_jpeg else buffer
                if image is not None:
                    return _CapturedImage(image, monotonic_s, unix_s)
        return None


def _get_backend() -> int:
    return _BACKENDS.get(sys.platform, cv2.CAP_ANY)


def _list_directshow_cameras() -> dict[int, str]:
    """List cameras through FFmpeg, which enumerates DirectShow devices in OpenCV's order."""
    try:
        devices = av.enumerate_input_devices("dshow")
    except (av.FFmpegError, ValueError):  # There is no device, or FFmpeg lacks DirectShow.
        return {}
    return dict(
        enumerate(device.description for device in devices if "video" in device.media_types)
    )


def _request_macos_permission() -> None:
    """Block until the user allows camera access. OpenCV fails while the prompt is still open."""
    import AVFoundation

    answered = threading.Event()
    granted = threading.Event()

    def on_answer(is_granted: bool) -> None:
        if is_granted:
            granted.set()
        answered.set()

    # If the user has already chosen, the handler is called immediately, without a prompt.
    AVFoundation.AVCaptureDevice.requestAccessForMediaType_completionHandler_(
        AVFoundation.AVMediaTypeVideo, on_answer
    )
    answered.wait(_MACOS_PERMISSION_TIMEOUT_S)
    if not granted.is_set():
        raise SourceError(
            "macOS denied access to the camera. Allow it for your terminal in System Settings, "
            "Privacy & Security, Camera."
        )


def _describe_read_timeout(camera_index: int, is_first: bool, timeout_s: float) -> str:
    if is_first:
        return (
            f"Camera {camera_index} sent no frame within {timeout_s:g} s. "
            "Close other programs that use it."
        )
    return (
        f"Camera {camera_index} stopped sending frames (timeout {timeout_s:g} s). Check its cable."
    )


def _describe_open_failure(camera_index: int) -> str:
    device_path = Path(f"/dev/video{camera_index}")
    exists = device_path.exists() if sys.platform == "linux" else camera_index in list_cameras()
    if not exists:
        return f"There is no camera {camera_index}. Connect one, or open a video."
    if sys.platform != "linux":
        return (
            f"Camera {camera_index} cannot be opened. Check that no other program uses it, and "
            "that the system's privacy settings allow access."
        )
    if not os.access(device_path, os.R_OK | os.W_OK):
        return (
            f"Permission denied for {device_path}. "
            "Run `sudo usermod -aG video $USER`, then log in again."
        )
    return f"Camera {camera_index} is busy. Close other programs that use it."
