"""Video files and network streams, decoded by FFmpeg."""

import errno
import math
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from time import perf_counter

import av

from gazecaps.app.errors import SourceError
from gazecaps.app.sources import containers, seeking
from gazecaps.app.sources.deinterlacing import deinterlace_frames
from gazecaps.app.sources.frame import Frame, Source
from gazecaps.app.sources.frame_conversion import FrameConverter
from gazecaps.app.sources.repeat_detection import mark_repeated_frames
from gazecaps.app.sources.timeline import FileTimeline, LiveTimeline
from gazecaps.app.sources.url_redaction import escape_credentials, is_url, redact_url

MAX_FRAME_MEGAPIXELS = 70
STREAM_TIMEOUT_S = 5.0
_KEYFRAME_TIMEOUT_FACTOR = 3
"""Multiplies `STREAM_TIMEOUT_S` for codecs that can only start decoding at a keyframe."""
_DEFAULT_FPS = 25
_END_TOLERANCE_S = 0.15
_MAX_REORDERED_FRAMES = 4
"""The last packet of a file can be displayed this many frames before the end."""
_HTTP_GRACE_S = 1.0
_TRAILING_INDEX_SUFFIXES = (".mp4", ".m4v", ".mov")
_MIN_PIXELS_FOR_THREADS = 1_000_000
_NETWORK_OPTIONS = {
    "analyzeduration": "500000",  # In microseconds. The default adds 5 s of latency.
    "rtsp_flags": "prefer_tcp",  # Most firewalls block the incoming UDP packets.
}


@dataclass(slots=True)
class _ReadProgress:
    """Statistics of one pass through a video, for the integrity check at its end."""

    frame_count: int = 0
    time_s: float = 0.0
    """The start of the last frame."""
    end_s: float = 0.0
    """The end of the last frame."""
    undamaged_until_s: float = 0.0
    frames_since_corruption: float = math.inf


class VideoSource(Source):
    """A video file or URL. `threads` is the maximum number of decoder threads."""

    def __init__(self, name: str, threads: int = 1) -> None:
        self._path = None if is_url(name) else Path(name)
        self._is_http = name.lower().startswith(("http:", "https:"))
        self._name = name if self._path else redact_url(name)
        self._container = self._open_container(name)
        try:
            self._stream = self._select_stream()
        except SourceError:
            self.close()
            raise
        self.live = self._is_live_stream()
        self.frame_count = self._stream.frames or None
        self._frame_source_name = name if self._path else redact_url(name, is_file=not self.live)
        self._set_decoder_threads(threads)

        self._frame_period_s = 1 / float(self._stream.guessed_rate or _DEFAULT_FPS)
        self._tick_s = float(self._stream.time_base or 0)
        self._file_timeline = FileTimeline(self._frame_period_s)
        self._convert_frame = FrameConverter(float(self._stream.sample_aspect_ratio or 1))
        self._first_arrival_s = 0.0
        self._damaged_packet_count = 0
        self._is_last_packet_corrupt = False

    @cached_property
    def duration_s(self) -> float | None:
        if self.live or not self._has_timestamps:
            return None
        end_s = containers.get_declared_end_s(self._container, self._stream)
        if not end_s and self._path and self._path.is_file():
            # A second container keeps the read position of the first unchanged.
            with containers.open_container(f"file:{self._path}", {}) as container:
                stream = container.streams[self._stream.index]
                end_s = seeking.find_last_timestamp_s(container, stream)  # type: ignore[arg-type]
        start_s = (self._stream.start_time or 0) * self._tick_s
        return max(end_s - start_s, 0) or None

    def read_frames_from(self, time_s: float) -> Iterator[Frame]:
        """Seek to `time_s`. The first index is estimated from the nominal frame rate."""
        start_s = self._file_timeline.start_s
        timeline = FileTimeline(self._frame_period_s, start_s)
        next_index = None
        try:
            for decoded, is_preview in seeking.decode_from_timestamp(
                self._container, self._stream, self._decode_frames, start_s + time_s, start_s
            ):
                time_s = timeline(decoded.time)
                index = round(time_s / self._frame_period_s) if next_index is None else next_index
                next_index = None if is_preview else index + 1
                pixels = self._convert_frame(decoded)
                yield Frame(pixels, self._frame_source_name, index, time_s, still=is_preview)
        except av.FFmpegError as error:
            raise SourceError(
                f"{self._name} cannot be read at {time_s:.1f} s: {_describe_error(error)}."
            ) from None

    def __iter__(self) -> Iterator[Frame]:
        progress = _ReadProgress()
        try:
            yield from mark_repeated_frames(self._read_frames(progress))
        except av.FFmpegError as error:
            if not self._is_end_of_http_file(error, progress):
                raise self._build_truncation_error(progress, _describe_error(error)) from None
        if not progress.frame_count:
            raise SourceError(f"{self._name} contains no decodable frame.")
        if not self.live:
            self._check_file_integrity(progress)

    def get_queue_timeout_s(self, frame: Frame) -> float:
        """Wait until `frame` is due, since HTTP delivers segments and files ahead of real time."""
        return max(self._get_time_until_due_s(frame.time_s) + _HTTP_GRACE_S, 0.0)

    def close(self) -> None:
        self._container.close()

    @cached_property
    def _has_timestamps(self) -> bool:
        """False for raw streams, whose timestamps FFmpeg synthesises."""
        container_format = self._container.format
        if container_format.flags & av.format.Flags.no_timestamps.value:
            return False
        return not container_format.name.endswith("_pipe")

    def _open_container(self, name: str) -> av.container.InputContainer:
        if self._path and self._path.is_file() and self._path.stat().st_size == 0:
            raise SourceError(f"{name} is empty.")
        try:
            if self._path:
                return containers.open_container(f"file:{name}", {})
            url = escape_credentials(name)
            return containers.open_container(url, _NETWORK_OPTIONS, STREAM_TIMEOUT_S)
        except av.InvalidDataError:
            message = f"{self._name} is not a video or image, or is damaged."
            if self._path and name.lower().endswith(_TRAILING_INDEX_SUFFIXES):
                message += " A recording that stopped before its index was written is unreadable."
            raise SourceError(message) from None
        except av.FFmpegError as error:  # It is not chained, because it contains the password.
            raise SourceError(f"{self._name} cannot be opened: {_describe_error(error)}.") from None

    def _select_stream(self) -> av.VideoStream:
        stream = containers.select_video_stream(self._container)
        if stream is None:
            raise SourceError(f"{self._name} contains no video stream.")
        codec = stream.codec_context
        if codec is None:
            raise SourceError(f"{self._name} uses an unknown codec.")
        if codec.width * codec.height > MAX_FRAME_MEGAPIXELS * 10**6:
            raise SourceError(
                f"{self._name} has frames of {codec.width}x{codec.height}, which exceeds the "
                f"limit of {MAX_FRAME_MEGAPIXELS} megapixels."
            )
        return stream

    def _is_live_stream(self) -> bool:
        """Return whether the source is a URL with neither a duration nor a content length."""
        if self._path or self._container.duration is not None:
            return False
        is_http_file = self._is_http and self._container.format.name != "hls"
        return not (is_http_file and (self._container.size or 0) > 0)

    def _set_decoder_threads(self, threads: int) -> None:
        """Use `threads` for large files only. For small frames, threads only add latency."""
        codec = self._stream.codec_context
        is_large = codec.width * codec.height > _MIN_PIXELS_FOR_THREADS
        codec.thread_type = "AUTO"
        codec.thread_count = threads if is_large and not self.live else 1

    def _read_frames(self, progress: _ReadProgress) -> Iterator[Frame]:
        """Yield timestamped frames, and update `progress` after each."""
        name = self._frame_source_name
        timeline: FileTimeline | LiveTimeline = self._file_timeline
        if self.live:
            timeline = LiveTimeline(self._frame_period_s, self._has_timestamps)
        for index, decoded in enumerate(self._decode_frames()):
            time_s = timeline(decoded.time)
            if index == 0:
                self._first_arrival_s = perf_counter()
            device = name if self.live else ""
            captured_unix_s = time.time() if self.live else None
            pixels = self._convert_frame(decoded)
            yield Frame(pixels, name, index, time_s, device=device, captured_unix_s=captured_unix_s)
            self._update_progress(progress, decoded, time_s)

    def _update_progress(
        self, progress: _ReadProgress, decoded: av.VideoFrame, time_s: float
    ) -> None:
        progress.frame_count += 1
        progress.time_s = time_s
        progress.end_s = time_s + (decoded.duration or 0) * float(decoded.time_base or self._tick_s)
        progress.frames_since_corruption += 1
        if decoded.is_corrupt:
            progress.frames_since_corruption = 0
        if not self._damaged_packet_count:
            progress.undamaged_until_s = time_s

    def _decode_frames(
        self, on_packet: seeking.PacketCallback | None = None
    ) -> Iterator[av.VideoFrame]:
        """Yield progressive frames from the current position."""
        return deinterlace_frames(self._decode_packets(on_packet))

    def _decode_packets(self, on_packet: seeking.PacketCallback | None) -> Iterator[av.VideoFrame]:
        """Decode from the current position. `on_packet` is called before each packet is decoded.

        A damaged packet is counted and skipped. Its error is raised only if no valid one follows.
        """
        timeout_s = STREAM_TIMEOUT_S
        if not self._stream.codec_context.codec.intra_only:
            timeout_s *= _KEYFRAME_TIMEOUT_FACTOR
        is_avi = self._container.format.name == "avi"
        pending_error: av.FFmpegError | None = None
        last_frame_s = perf_counter()
        try:
            for packet in self._container.demux(self._stream):
                if self.live and perf_counter() - last_frame_s > timeout_s:
                    raise SourceError(
                        f"{self._name} sent no decodable frame for {timeout_s:.0f} s."
                    )
                if on_packet:
                    on_packet(packet)
                try:
                    frames = self._stream.decode(packet)
                except av.InvalidDataError as error:
                    pending_error = error
                    self._damaged_packet_count += 1
                    continue
                if packet.size:
                    pending_error = None
                    self._is_last_packet_corrupt = packet.is_corrupt
                for frame in frames:
                    if is_avi:  # AVI has no presentation times, and FFmpeg guesses them wrongly.
                        frame.pts = frame.dts
                    yield frame
                    last_frame_s = perf_counter()
        except av.FFmpegError as error:
            pending_error = error
            with suppress(av.FFmpegError):
                yield from self._stream.decode(None)  # Flush the frames that the decoder holds.
        if pending_error:
            raise pending_error

    def _get_time_until_due_s(self, time_s: float) -> float:
        """Return how far `time_s` is ahead of real time over HTTP, and -inf for other sources."""
        if not (self._is_http and self._has_timestamps):
            return -math.inf
        return self._first_arrival_s + time_s - perf_counter()

    def _is_end_of_http_file(self, error: av.FFmpegError, progress: _ReadProgress) -> bool:
        """Return whether `error` is the normal end of a file served without a content length.

        Such a server closes the connection. Only a file arrives faster than real time.
        """
        return (
            self.live
            and progress.frame_count > 0
            and error.errno == errno.EIO
            and self._get_time_until_due_s(progress.time_s) > _HTTP_GRACE_S
        )

    def _check_file_integrity(self, progress: _ReadProgress) -> None:
        """Raise `SourceError` if the file that was just read is truncated or damaged."""
        if self._is_last_packet_corrupt:
            raise self._build_truncation_error(progress, "the last frame is incomplete")
        declared_end_s = containers.get_declared_end_s(self._container, self._stream)
        duration_s = declared_end_s - self._file_timeline.start_s
        if progress.end_s < duration_s - self._frame_period_s - _END_TOLERANCE_S:
            raise self._build_truncation_error(progress, f"its header declares {duration_s:.1f} s")
        ends_with_corruption = progress.frames_since_corruption < _MAX_REORDERED_FRAMES
        if ends_with_corruption or containers.ends_inside_packet(self._container, self._path):
            raise self._build_truncation_error(progress, "the last packet is incomplete")
        if self._damaged_packet_count:
            raise SourceError(
                f"{self._name} is damaged after {progress.undamaged_until_s:.1f} s: "
                f"{self._damaged_packet_count} frames could not be decoded, "
                f"and {progress.frame_count} were read."
            )

    def _build_truncation_error(self, progress: _ReadProgress, reason: str) -> SourceError:
        return SourceError(
            f"{self._name} ended unexpectedly after {progress.frame_count} frames "
            f"({progress.time_s:.1f} s): {reason}."
        )


def _describe_error(error: av.FFmpegError) -> str:
    if isinstance(error, av.ExitError):  # PyAV raises it on a timeout.
        return f"no response for {STREAM_TIMEOUT_S:.0f} s"
    return str(error.strerror)
