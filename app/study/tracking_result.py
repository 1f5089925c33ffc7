"""The result of tracking one participant, and its cache file. It contains no images."""

import zipfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from gazecaps.app.gaze.events import MAX_FRAME_INTERVAL_S, MAX_GAP_S
from gazecaps.app.geometry import Floats
from gazecaps.app.storage.files import atomic_write

# The layout of the cache's `frames` array.
TIME_COLUMN = 0
SCREEN_POINT_COLUMNS = slice(1, 3)
FIXATION_ID_COLUMN = 3
BLINK_COLUMN = 4
ORIGIN_COLUMNS = slice(5, 8)
HEAD_AXIS_COLUMNS = slice(8, 10)
COLUMN_COUNT = 10

_MIN_FPS_FOR_FIXATIONS = 2.5


class TrackingMetrics(msgspec.Struct, frozen=True, kw_only=True):
    """Schema of the calibration and validation metrics in a cache file."""

    accuracy_deg: float
    accuracy_px: float
    accuracy_from: Literal["calibration", "validation"]
    precision_deg: float | None
    drift_deg: float | None
    lag_s: float | None
    shift_s: float
    distance_mm: float
    screen_size_mm: list[float] = msgspec.field(name="screen_mm")
    validation_points_px: list[list[float]] = msgspec.field(name="misses_px")
    """The target's x and y and the gaze's x and y, for each validation target."""
    last_frame_s: float = 0.0
    """The time of the video's last frame, which may be a repeat."""


class _CacheMetadata(msgspec.Struct, frozen=True, array_like=True):
    """Schema of the JSON string `about` in a cache file."""

    cache_key: str
    metrics: TrackingMetrics
    targets_checksum: str = ""


@dataclass(frozen=True, eq=False)
class TrackingResult:
    frames: Floats
    """One row per distinct frame, with NaN for missing values. The properties name the columns."""
    metrics: TrackingMetrics
    cache_key: str
    """A checksum of the video, the targets and the settings that produced the result."""
    targets_checksum: str
    """A checksum of the targets alone. Empty in a cache file that predates it."""

    @property
    def time_s(self) -> Floats:
        return self.frames[:, TIME_COLUMN]

    @property
    def screen_px(self) -> Floats:
        return self.frames[:, SCREEN_POINT_COLUMNS]

    @property
    def fixation_id(self) -> Floats:
        return self.frames[:, FIXATION_ID_COLUMN]

    @property
    def blink(self) -> NDArray[np.bool_]:
        return self.frames[:, BLINK_COLUMN] == 1

    @property
    def origin_mm(self) -> Floats:
        return self.frames[:, ORIGIN_COLUMNS]

    @property
    def head_axis_xy(self) -> Floats:
        """The x and y components of the head's z axis, in camera coordinates."""
        return self.frames[:, HEAD_AXIS_COLUMNS]

    @cached_property
    def frame_interval_s(self) -> float:
        """The median interval between frames."""
        intervals_s = np.diff(self.time_s)
        return float(np.median(intervals_s[intervals_s > 0]))

    @property
    def max_frame_duration_s(self) -> float:
        """The maximum duration of one frame. The rest of a longer interval is data loss."""
        return max(MAX_GAP_S, 2 * min(self.frame_interval_s, MAX_FRAME_INTERVAL_S))

    @property
    def can_resolve_fixations(self) -> bool:
        """Whether the frame rate is high enough for fixation metrics."""
        return self.frame_interval_s <= 1 / _MIN_FPS_FOR_FIXATIONS

    @cached_property
    def end_s(self) -> Floats:
        """The end time of each frame: the next frame's time, limited by `max_frame_duration_s`."""
        next_time_s = np.append(self.time_s[1:], self.time_s[-1] + self.frame_interval_s)
        return np.minimum(next_time_s, self.time_s + self.max_frame_duration_s)

    def select_frames(self, start_s: float, end_s: float) -> tuple[slice, Floats]:
        """Return the rows that overlap the interval, and each row's overlap in seconds."""
        first_row = np.searchsorted(self.end_s, start_s, "right")
        rows = slice(first_row, np.searchsorted(self.time_s, end_s))
        return rows, self.end_s[rows].clip(max=end_s) - self.time_s[rows].clip(start_s)

    def save(self, path: Path) -> None:
        """Write the cache file atomically."""
        metadata = _CacheMetadata(self.cache_key, self.metrics, self.targets_checksum)
        with atomic_write(path) as temporary_path:
            about = msgspec.json.encode(metadata, enc_hook=float).decode()
            np.savez(temporary_path, frames=self.frames, about=about)


def load_tracking_result(path: Path) -> TrackingResult | None:
    """Read the cache file at `path`. Return None if it is missing or corrupt."""
    try:
        with np.load(path) as arrays:
            metadata = msgspec.json.decode(arrays["about"].item(), type=_CacheMetadata)
            return TrackingResult(
                arrays["frames"], metadata.metrics, metadata.cache_key, metadata.targets_checksum
            )
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, msgspec.DecodeError):
        return None
