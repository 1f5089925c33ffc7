"""Container metadata: the video stream to decode, its declared end, and truncation checks."""

import re
from pathlib import Path
from typing import BinaryIO

import av
from av.container import InputContainer
from av.stream import Disposition

_MPEGTS_PACKET_SIZES = (188, 192, 204)
_EBML_SEGMENT_ID = b"\x18\x53\x80\x67"
_EBML_MAX_ID_BYTES = 4
_EBML_MAX_HEADER_BYTES = 12


def open_container(
    url: str, options: dict[str, str], timeout_s: float | None = None
) -> InputContainer:
    """Open `url` for reading, with the FFmpeg demuxer `options`."""
    return av.open(url, "r", options=options, timeout=timeout_s)


def select_video_stream(container: InputContainer) -> av.VideoStream | None:
    """Return the default video stream, else the first, else None. Cover art is ignored."""
    streams = [
        stream
        for stream in container.streams.video
        if not stream.disposition & Disposition.attached_pic
    ]
    default_streams = [stream for stream in streams if stream.disposition & Disposition.default]
    return next(iter(default_streams or streams), None)


def get_declared_end_s(container: InputContainer, stream: av.VideoStream) -> float:
    """Return the end timestamp of `stream` according to the header, or 0 if it has none."""
    duration_tag = stream.metadata.get("DURATION", "")
    if match := re.fullmatch(r"(\d+):(\d+):(\d+\.\d+)", duration_tag):
        hours, minutes, seconds = map(float, match.groups())
        return 3600 * hours + 60 * minutes + seconds
    # FFmpeg shortens the duration of a truncated AVI, but keeps its frame count, which is in ticks.
    duration_ticks = stream.frames if container.format.name == "avi" else stream.duration
    end_ticks = (stream.start_time or 0) + (duration_ticks or 0)
    return float(end_ticks * (stream.time_base or 0))


def ends_inside_packet(container: InputContainer, path: Path | None) -> bool:
    """Return whether an MPEG-TS or Matroska file is truncated inside its last packet.

    These formats need not declare a duration, and FFmpeg discards an incomplete last packet
    without an error. `path` is None for a network source.
    """
    if container.format.name == "mpegts":
        file_size = container.size or 0
        return file_size > 0 and all(file_size % size for size in _MPEGTS_PACKET_SIZES)
    if "matroska" in container.format.name and path and path.is_file():
        with path.open("rb") as file:
            return is_ebml_truncated(file, path.stat().st_size)
    return False


def is_ebml_truncated(file: BinaryIO, file_size: int) -> bool:
    """Return whether the last EBML element of `file` extends beyond `file_size` bytes.

    Elements are skipped by their declared length. The segment, and elements of unknown length,
    are entered instead.
    """
    offset = 0
    while offset < file_size:
        file.seek(offset)
        header = file.read(_EBML_MAX_HEADER_BYTES).ljust(_EBML_MAX_HEADER_BYTES, b"\x80")
        # The leading zeros of an EBML integer encode its size in bytes.
        id_size = 9 - header[0].bit_length()
        if id_size > _EBML_MAX_ID_BYTES or not header[id_size]:
            return False  # This is padding, not an element.
        length_size = 9 - header[id_size].bit_length()
        unknown_length = 2 ** (7 * length_size) - 1
        length = int.from_bytes(header[id_size : id_size + length_size]) & unknown_length
        offset += id_size + length_size
        if length != unknown_length and not header.startswith(_EBML_SEGMENT_ID):
            offset += length
    return offset > file_size
