"""The `Frame` type, and the `Source` interface that yields frames."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from gazecaps.app.geometry import Image
from gazecaps.app.geometry.camera import have_same_aspect_ratio
from gazecaps.app.geometry.pixels import Pixels, YuvPlanes


@dataclass(frozen=True, slots=True, eq=False)
class Frame:
    """One image, with its origin and timestamp."""

    pixels: Pixels
    """A BGR array, or a decoder's YUV planes."""
    source: str = ""
    """The file name, the redacted URL, or "camera N"."""
    index: int = 0
    time_s: float = 0.0
    """Seconds since the first frame of the source."""
    still: bool = False
    """True for an independent image, which is not tracked across frames."""
    device: str = ""
    """The name of a live source. For a camera it is the product name, not the index."""
    captured_unix_s: float | None = None
    """The wall-clock time at which a live frame arrived. None for files."""
    repeated: bool = False
    """True if this is a copy of the previous frame, and so is not a new measurement."""

    @property
    def live(self) -> bool:
        return self.captured_unix_s is not None

    @property
    def image(self) -> Image:
        """The pixels as a BGR array."""
        return self.pixels.bgr if isinstance(self.pixels, YuvPlanes) else self.pixels

    def is_later_in_same_pass(self, previous: "Frame") -> bool:
        """Return whether this frame has the source of `previous`, and a later index and time."""
        return (
            self.source == previous.source
            and self.index > previous.index
            and self.time_s >= previous.time_s
        )

    def is_successor_of(self, previous: "Frame | None") -> bool:
        """Return whether `self` follows `previous` in the same pass, and neither is a still."""
        if previous is None or self.still or previous.still:
            return False
        return self.is_later_in_same_pass(previous)

    def has_same_aspect_ratio(self, other: "Frame") -> bool:
        return have_same_aspect_ratio(self.pixels.shape[1::-1], other.pixels.shape[1::-1])


class Source(ABC):
    """An open source of frames. Iteration stops at its end, and raises `SourceError` on failure."""

    live = False
    """True if frames arrive whether or not they are read."""
    frame_count: int | None = None

    @property
    def duration_s(self) -> float | None:
        """The duration of a seekable video. None for other sources."""
        return None

    def read_frames_from(self, time_s: float) -> Iterator[Frame]:
        """Seek to `time_s`, and yield the frames from there. One frame must have been read before.

        A slow seek first yields earlier frames as previews, with `still` set.
        """
        raise NotImplementedError

    @abstractmethod
    def __iter__(self) -> Iterator[Frame]: ...

    @abstractmethod
    def close(self) -> None: ...

    def get_queue_timeout_s(self, frame: Frame) -> float:
        """Return how long the live `frame` waits before it replaces an unread frame."""
        return 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
