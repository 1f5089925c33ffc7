"""Backward compatibility with studies written by earlier releases."""

from collections.abc import Iterator
from dataclasses import replace
from hashlib import sha256
from pathlib import Path

from gazecaps.app.sources.frame import Frame, Source
from gazecaps.app.sources.names import open_source
from gazecaps.app.study.example import has_sensor_noise
from gazecaps.app.study.input_files import find_table

_EXAMPLE_LOG_DIGESTS = {
    "b273530682139a776836be0cab36979ceac5867f8333ade06995f83a201a8b88",
    "25c27ac26d3c7b909d1802669f5cc57d5aaea73bc139d7c8b769d6989157fbf5",
    "0bea6ab2680a57547787adf964b36ef95dc331258d19a502182d26127f079311",
}


def is_noiseless_example_video(video_path: Path) -> bool:
    """Return whether `study example` wrote this video before its frames had sensor noise.

    Each fixation in such a video consists of identical frames, which are not a frozen camera.
    """
    log_path = find_table(video_path.parent, "log")
    if log_path is None or sha256(log_path.read_bytes()).hexdigest() not in _EXAMPLE_LOG_DIGESTS:
        return False
    with open_source(str(video_path)) as source:
        return not has_sensor_noise(next(iter(source)).image)


class UnflaggedSource(Source):
    """Yields the frames of `source` with `repeated` cleared."""

    def __init__(self, source: Source) -> None:
        self._source = source

    def __iter__(self) -> Iterator[Frame]:
        return (replace(frame, repeated=False) for frame in self._source)

    def close(self) -> None:
        self._source.close()
