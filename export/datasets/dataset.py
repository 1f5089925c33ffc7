"""A labelled dataset of face crops. Labels are in memory, and images are loaded on demand."""

import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import cv2
import numpy as np
from natsort import natsorted
from numpy.typing import NDArray

from gazecaps.app.gaze.normalise import CropSpec, extract_crop
from gazecaps.app.geometry import Floats, Image, direction_to_angles
from gazecaps.app.geometry.camera import Camera
from gazecaps.app.geometry.sampling import select_evenly_spaced_indices

Split = Literal["train", "validation", "test"]
RowIndices = NDArray[np.integer]


@dataclass(frozen=True, slots=True, eq=False)
class PersonSamples:
    """The images and gaze labels of one person, in one session or split."""

    person: str
    gaze: Floats
    """N x 2: pitch and yaw in each crop's frame, in radians, with the signs of `geometry`."""
    load_image: Callable[[int], Image]
    """Returns the crop of a row, at any size. It must be thread-safe."""
    split: Split = "train"


@dataclass(frozen=True, eq=False)
class GazeDataset:
    """A sequence of samples, whose rows are numbered consecutively across `parts`."""

    name: str
    crop: CropSpec
    parts: tuple[PersonSamples, ...]
    exclusion_note: str = ""
    """Describes the samples that the reader skipped, for display to the user."""

    def __len__(self) -> int:
        return int(self._part_offsets[-1])

    @property
    def people(self) -> list[str]:
        return natsorted({part.person for part in self.parts})

    @cached_property
    def gaze(self) -> Floats:
        """N x 2: the pitch and yaw of every row, in radians."""
        return np.concatenate([part.gaze for part in self.parts], dtype=np.float32)

    @property
    def fingerprint(self) -> str:
        """The name, row count and label checksum. A run stores it, and compares it to resume."""
        checksum = zlib.crc32(self.gaze.round(3).tobytes())
        return f"{self.name}, {len(self)} pictures, labels {checksum:08x}"

    @property
    def summary(self) -> str:
        """A sentence with the image count, the person count and any exclusions."""
        people = "1 person" if len(self.people) == 1 else f"{len(self.people)} people"
        exclusions = f" Excluded: {self.exclusion_note}." if self.exclusion_note else ""
        return f"{self.name}: {len(self)} images of {people}.{exclusions}"

    def filter_parts(self, predicate: Callable[[PersonSamples], bool]) -> "GazeDataset":
        """Return a dataset with only the parts for which `predicate` is true."""
        return replace(self, parts=tuple(filter(predicate, self.parts)))

    def locate_row(self, row: int) -> tuple[PersonSamples, int]:
        """Return the part that contains `row`, and the row's index within that part."""
        part_index = int(np.searchsorted(self._part_offsets, row, "right")) - 1
        return self.parts[part_index], int(row - self._part_offsets[part_index])

    def load_image(self, row: int) -> Image:
        """Return the image of `row`, resized to the size of `crop`."""
        part, row_in_part = self.locate_row(row)
        image = part.load_image(row_in_part)
        interpolation = cv2.INTER_AREA if len(image) > self.crop.height_px else cv2.INTER_LINEAR
        size_wh = (self.crop.width_px, self.crop.height_px)
        return cv2.resize(image, size_wh, interpolation=interpolation)

    def load_evenly_spaced(self, count: int) -> tuple[Image, Floats]:
        """Return the images and gaze labels of up to `count` evenly spaced rows."""
        (batch,) = self.load_batches([select_evenly_spaced_indices(len(self), count)])
        return batch

    def load_batches(self, batches: Iterable[RowIndices]) -> Iterator[tuple[Image, Floats]]:
        """Yield the images and gaze labels of each batch. A thread pool prefetches one batch."""
        pending = deque[tuple[RowIndices, list[Future[Image]]]]()

        def collect_oldest_batch() -> tuple[Image, Floats]:
            rows, futures = pending.popleft()
            return np.stack([future.result() for future in futures]), self.gaze[rows]

        with ThreadPoolExecutor() as pool:
            for rows in batches:
                pending.append((rows, [pool.submit(self.load_image, row) for row in rows]))
                if len(pending) > 1:
                    yield collect_oldest_batch()
            if pending:
                yield collect_oldest_batch()

    @cached_property
    def _part_offsets(self) -> RowIndices:
        """The first row of each part, followed by the total row count."""
        return np.cumsum([0, *(len(part.gaze) for part in self.parts)])


@dataclass(frozen=True, slots=True, eq=False)
class FrameGeometry[Key]:
    """The camera, crop pose and gaze of an uncropped frame, which `frame_key` identifies."""

    frame_key: Key
    camera: Camera
    centre_cam_mm: Floats
    norm_from_cam: Floats
    gaze_cam: Floats


def build_person_samples[Key](
    person: str,
    frames: Sequence[FrameGeometry[Key]],
    load_frame: Callable[[Key], Image],
    crop: CropSpec,
) -> PersonSamples:
    """Build samples that crop `frames` on demand, with the function that inference uses."""

    def load_crop(row: int) -> Image:
        frame = frames[row]
        image = load_frame(frame.frame_key)
        centres_mm = frame.centre_cam_mm[None]
        return extract_crop(image, frame.camera, centres_mm, frame.norm_from_cam, crop)

    directions = np.reshape([frame.norm_from_cam @ frame.gaze_cam for frame in frames], (-1, 3))
    return PersonSamples(person, direction_to_angles(directions), load_crop)
