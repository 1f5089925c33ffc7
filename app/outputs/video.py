"""Writes H.264 video that plays in a browser and preserves each frame's timestamp."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path

import av
import cv2

from gazecaps.app.errors import OutputError
from gazecaps.app.geometry import Image
from gazecaps.app.sources.frame import Frame

_TIME_BASE_S = Fraction(1, 90_000)
_NOMINAL_FPS = 30
_STILL_DURATION_S = 1.0
_MAX_SIDE_PX = 3840
_COLOUR_SPACE_BT601 = 6
_HEADER_SIZE_BYTES = 4096
# One-second fragments keep the file playable if it is never closed.
_CONTAINER_OPTIONS = {
    "movflags": "hybrid_fragmented+delay_moov",
    "frag_duration": "1000000",
    "flush_packets": "1",
}
_ENCODER_OPTIONS = {"preset": "superfast", "tune": "zerolatency", "g": "60"}


class VideoWriter:
    """Concatenates sources into one MP4, letterboxed to the size of the first frame."""

    def __init__(self, path: Path, quality: int = 21) -> None:
        """Validate `path`. `quality` is x264's constant rate factor (lower is higher quality)."""
        if path.suffix.lower() not in (".mp4", ".m4v"):
            raise OutputError(f"The video path must end in .mp4, got {path}.")
        self._path = path
        self._quality = quality
        self._container: av.container.OutputContainer | None = None

        self._previous_frame: Frame | None = None
        self._source_offset_s = 0.0
        """Added to the current source's timestamps to give the output's."""
        self._end_s = 0.0
        self._frame_interval_s = 1 / _NOMINAL_FPS
        self._last_pts = -1
        self._durations_by_pts: dict[int | None, int] = {}

        self._valid_size_bytes = 0
        """The file's size after the last successful write."""
        self._fragmented_header = b""

    def write(self, image: Image, frame: Frame) -> None:
        """Encode `image` with the timestamp of `frame`. A still image lasts one second."""
        pts = self._assign_pts(frame)
        with self._recover_from_write_error():
            if self._container is None:
                self._open_container(*image.shape[:2])
            planes = cv2.cvtColor(self._letterbox_image(image), cv2.COLOR_BGR2YUV_I420)
            video_frame = av.VideoFrame.from_ndarray(planes, "yuv420p")  # type: ignore[arg-type]
            video_frame.pts = pts
            video_frame.time_base = _TIME_BASE_S
            self._encode_frame(video_frame)
            self._valid_size_bytes = self._path.stat().st_size if self._path.is_file() else 0

    def close(self) -> None:
        if self._container:
            with self._recover_from_write_error():
                self._encode_frame(None)
                self._close_container()

    def _assign_pts(self, frame: Frame) -> int:
        """Return the presentation timestamp of `frame` in the output, and record its duration."""
        previous = self._previous_frame
        self._previous_frame = frame
        if previous and not frame.still and frame.is_later_in_same_pass(previous):
            self._frame_interval_s = frame.time_s - previous.time_s
        else:
            self._source_offset_s = self._end_s - frame.time_s
        start_s = self._source_offset_s + frame.time_s
        duration_s = _STILL_DURATION_S if frame.still else self._frame_interval_s
        self._end_s = start_s + duration_s
        self._last_pts = max(round(start_s / _TIME_BASE_S), self._last_pts + 1)
        self._durations_by_pts[self._last_pts] = round(duration_s / _TIME_BASE_S)
        return self._last_pts

    def _open_container(self, height: int, width: int) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._container = av.open(
            f"file:{self._path}", "w", "mp4", container_options=_CONTAINER_OPTIONS
        )
        encoder_options = {"crf": str(self._quality), **_ENCODER_OPTIONS}
        self._stream = self._container.add_stream("libx264", _NOMINAL_FPS, encoder_options)
        self._stream.time_base = _TIME_BASE_S
        scale = min(1.0, _MAX_SIDE_PX / max(height, width))
        codec = self._stream.codec_context
        codec.width = _round_down_to_even(width * scale)
        codec.height = _round_down_to_even(height * scale)
        codec.pix_fmt = "yuv420p"
        codec.colorspace = _COLOUR_SPACE_BT601  # The matrix of OpenCV's conversion.
        codec.time_base = _TIME_BASE_S

    def _close_container(self) -> None:
        """Save the fragmented header, then close the container, which writes a plain MP4 header."""
        container = self._container
        self._container = None
        if container is None:
            return
        if self._valid_size_bytes:
            with self._path.open("rb") as file:
                self._fragmented_header = file.read(_HEADER_SIZE_BYTES)
        container.close()

    def _encode_frame(self, video_frame: av.VideoFrame | None) -> None:
        """Encode `video_frame`, or flush the encoder if it is None."""
        assert self._container
        for packet in self._stream.encode(video_frame):
            packet.duration = self._durations_by_pts.pop(packet.pts, 0)
            self._container.mux(packet)

    def _letterbox_image(self, image: Image) -> Image:
        """Return `image` at the video's size, scaled and centred between black borders."""
        height = self._stream.codec_context.height
        width = self._stream.codec_context.width
        image_height, image_width = image.shape[:2]
        if image_height - height in (0, 1) and image_width - width in (0, 1):
            return image[:height, :width]
        scale = min(height / image_height, width / image_width)
        scaled_height = max(round(image_height * scale), 1)
        scaled_width = max(round(image_width * scale), 1)
        scaled = cv2.resize(image, (scaled_width, scaled_height), interpolation=cv2.INTER_AREA)
        top = (height - scaled_height) // 2
        left = (width - scaled_width) // 2
        bottom = height - scaled_height - top
        right = width - scaled_width - left
        return cv2.copyMakeBorder(scaled, top, bottom, left, right, cv2.BORDER_CONSTANT)

    @contextmanager
    def _recover_from_write_error(self) -> Iterator[None]:
        """On an FFmpeg error, truncate the file to its complete fragments and raise OutputError."""
        try:
            yield
        except av.FFmpegError as error:
            with suppress(av.FFmpegError):
                self._close_container()
            if self._fragmented_header:
                with self._path.open("r+b") as file:
                    file.truncate(self._valid_size_bytes)
                    file.write(self._fragmented_header[: self._valid_size_bytes])
            raise OutputError(f"{self._path} cannot be written: {error.strerror}.") from error


def _round_down_to_even(side_px: float) -> int:
    """Round `side_px` down to an even integer, as 4:2:0 chroma subsampling requires."""
    return max(int(side_px) // 2 * 2, 2)
