"""Deinterlacing of video frames that are flagged as interlaced."""

from collections.abc import Iterable, Iterator
from fractions import Fraction

import av
import av.filter

_DEFAULT_TIME_BASE = Fraction(1, 1000)


def deinterlace_frames(frames: Iterable[av.VideoFrame]) -> Iterator[av.VideoFrame]:
    """Yield one progressive frame for each of `frames`, at the time of its first field.

    Frames pass through unchanged until the first interlaced one. After it, the filter delays them
    by one frame. If `frames` raises, the delayed frame is yielded first.
    """
    deinterlacer: _Deinterlacer | None = None
    try:
        for frame in frames:
            if deinterlacer and not deinterlacer.accepts(frame):
                yield from deinterlacer.filter_frame(None)
                deinterlacer = None
            if deinterlacer is None and frame.interlaced_frame:
                deinterlacer = _Deinterlacer(frame)
            if deinterlacer:
                yield from deinterlacer.filter_frame(frame)
            else:
                yield frame
    except Exception:
        if deinterlacer:
            yield from deinterlacer.filter_frame(None)
        raise
    if deinterlacer:
        yield from deinterlacer.filter_frame(None)


class _Deinterlacer:
    """FFmpeg's bwdif filter, for frames with the size and pixel format of `template`."""

    def __init__(self, template: av.VideoFrame) -> None:
        self._layout = _get_layout(template)
        self._graph = av.filter.Graph()
        self._graph.threads = 1
        source = self._graph.add_buffer(
            width=template.width,
            height=template.height,
            format=template.format,
            time_base=template.time_base or _DEFAULT_TIME_BASE,
        )
        bwdif = self._graph.add("bwdif", "mode=send_frame:deint=interlaced")
        self._graph.link_nodes(source, bwdif, self._graph.add("buffersink")).configure()

    def accepts(self, frame: av.VideoFrame) -> bool:
        return _get_layout(frame) == self._layout

    def filter_frame(self, frame: av.VideoFrame | None) -> Iterator[av.VideoFrame]:
        """Push `frame`, or None to flush, and yield the frames that are then ready."""
        self._graph.vpush(frame)
        while True:
            try:
                yield self._graph.vpull()
            except (av.BlockingIOError, av.EOFError):
                return


def _get_layout(frame: av.VideoFrame) -> tuple[int, int, str]:
    return frame.width, frame.height, frame.format.name
