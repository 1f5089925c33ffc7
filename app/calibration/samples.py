"""Eye images and gaze estimates, labelled with the screen point that the person looked at."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from datetime import date
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gazecaps.app.errors import CalibrationError
from gazecaps.app.geometry import Floats, Image, angles_to_direction, direction_to_angles
from gazecaps.app.geometry.sampling import select_evenly_spaced_indices
from gazecaps.app.geometry.screen import Screen
from gazecaps.app.results import Face

MAX_SAMPLES = 2000
_MIN_TARGET_SAMPLES = MAX_SAMPLES // 4
"""Click samples never displace the last this many samples from calibration targets."""
UNKNOWN_DAY = 0

RowArray = NDArray[Any]
"""Row indices, or one boolean or integer value for each row."""


@dataclass(frozen=True, slots=True, eq=False)
class CalibrationSamples:
    """One row for each frame, oldest first. Angles are pitch and yaw in the normalised frame."""

    image: Image
    """The crop of both eyes that the gaze network received."""
    norm_from_cam: Floats
    origin_cam_mm: Floats
    head_rad: Floats
    gaze_rad: Floats
    """Uncorrected."""
    expected_error_deg: Floats
    target_px: Floats
    segment_id: NDArray[np.int64]
    """Shared by consecutive frames at one static target, or on a short part of a trajectory."""
    is_click: NDArray[np.bool_]
    drift_count: NDArray[np.int64]
    """The number of drift corrections that the profile had when the row was added."""
    day_ordinal: NDArray[np.int64]
    """`date.toordinal` of the local date of capture, or `UNKNOWN_DAY`, as for recorded frames."""

    @classmethod
    def from_faces(
        cls,
        faces: Sequence[Face],
        targets_px: Floats,
        segment_ids: RowArray,
        is_click: bool = False,
        day: date | None = None,
    ) -> "CalibrationSamples":
        """Build one row for each of `faces`, which must all have a gaze and an eye view."""
        if not faces:
            raise CalibrationError("No face with open eyes was detected at any target.")
        images, rotations, origins_mm, head_rad, gaze_rad, errors_deg = zip(
            *map(_extract_row, faces), strict=True
        )
        return cls(
            image=np.array(images),
            norm_from_cam=np.array(rotations),
            origin_cam_mm=np.array(origins_mm),
            head_rad=np.array(head_rad),
            gaze_rad=np.array(gaze_rad),
            expected_error_deg=np.array(errors_deg),
            target_px=np.asarray(targets_px, float),
            segment_id=np.asarray(segment_ids),
            is_click=np.full(len(faces), is_click),
            drift_count=np.zeros(len(faces), np.int64),
            day_ordinal=np.full(len(faces), day.toordinal() if day else UNKNOWN_DAY, np.int64),
        )

    @property
    def latest_day(self) -> date | None:
        """The date of the newest row that has one."""
        day_ordinal = int(self.day_ordinal.max())
        return None if day_ordinal == UNKNOWN_DAY else date.fromordinal(day_ordinal)

    def __len__(self) -> int:
        return len(self.segment_id)

    def __getitem__(self, rows: RowArray) -> "CalibrationSamples":
        columns = {name: column[rows] for name, column in self.to_arrays().items()}
        return CalibrationSamples(**columns)

    def __add__(self, later: "CalibrationSamples") -> "CalibrationSamples":
        """Concatenate the rows, renumbering the segments of `later` so that none is shared."""
        id_offset = self.segment_id.max() + 1 - later.segment_id.min()
        later = replace(later, segment_id=later.segment_id + id_offset)
        columns = {
            name: np.concatenate([column, getattr(later, name)])
            for name, column in self.to_arrays().items()
        }
        return CalibrationSamples(**columns)

    def to_arrays(self) -> dict[str, Any]:
        """Return the columns by field name."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def limit_sample_count(self) -> "CalibrationSamples":
        """Reduce to `MAX_SAMPLES` rows, which are shared equally among the days.

        Within a day, the targets are subsampled and the oldest clicks are dropped.
        """
        if len(self) <= MAX_SAMPLES:
            return self
        target_rows = np.flatnonzero(~self.is_click)
        click_rows = np.flatnonzero(self.is_click)
        max_target_count = max(MAX_SAMPLES - len(click_rows), _MIN_TARGET_SAMPLES)
        max_click_count = MAX_SAMPLES - min(len(target_rows), max_target_count)
        kept_rows = []
        for rows, quota in self._allocate_day_quotas(target_rows, max_target_count):
            kept_rows.append(rows[select_evenly_spaced_indices(len(rows), quota)])
        for rows, quota in self._allocate_day_quotas(click_rows, max_click_count):
            kept_rows.append(rows[len(rows) - quota :])
        return self[np.sort(np.concatenate(kept_rows))]

    def _allocate_day_quotas(self, rows: RowArray, max_count: int) -> list[tuple[RowArray, int]]:
        """Group `rows` by day, and divide `max_count` among the groups with max-min fairness."""
        row_days = self.day_ordinal[rows]
        groups = sorted((rows[row_days == day] for day in np.unique(row_days)), key=len)
        allocations = []
        remaining_count = max_count
        for index, group in enumerate(groups):
            quota = min(len(group), remaining_count // (len(groups) - index))
            allocations.append((group, quota))
            remaining_count -= quota
        return allocations

    def split_segments(self) -> list[RowArray]:
        """Return the row indices of each segment."""
        first_rows = np.flatnonzero(np.diff(self.segment_id)) + 1
        return np.split(np.arange(len(self)), first_rows)

    def compute_target_angles_rad(self, screen: Screen) -> Floats:
        """Return the pitch and yaw of the line from each row's eyes to its target on `screen`."""
        return self.compute_angles_rad(screen.pixels_to_cam_mm(self.target_px) - self.origin_cam_mm)

    def compute_angles_rad(self, directions_cam: Floats) -> Floats:
        """Convert one direction for each row from camera axes to normalised pitch and yaw."""
        return direction_to_angles(np.einsum("nij,nj->ni", self.norm_from_cam, directions_cam))

    def compute_face_angles_rad(self, faces: Sequence[Face]) -> Floats:
        """Return the pitch and yaw of the gaze of `faces`, from which the rows were built."""
        directions_cam = np.array([face.gaze.direction_cam for face in faces if face.gaze])
        return self.compute_angles_rad(directions_cam)

    def compute_directions_cam(self, angles_rad: Floats) -> Floats:
        """Convert one normalised pitch and yaw for each row to a unit vector in camera axes."""
        return np.einsum("ni,nij->nj", angles_to_direction(*angles_rad.T), self.norm_from_cam)

    def compute_segment_medians(self) -> "CalibrationSamples":
        """Return one row for each segment, with medians that ignore brief glances elsewhere."""
        segments = self.split_segments()
        middle_rows = np.array([rows[len(rows) // 2] for rows in segments])

        def compute_medians(column: Floats) -> Floats:
            return np.array([np.median(column[rows], axis=0) for rows in segments])

        return replace(
            self[middle_rows],
            gaze_rad=compute_medians(self.gaze_rad),
            expected_error_deg=compute_medians(self.expected_error_deg),
            target_px=compute_medians(self.target_px),
        )


def concatenate_samples(parts: Sequence[CalibrationSamples]) -> CalibrationSamples:
    """Concatenate one or more sets of samples, in order."""
    return sum(parts[1:], parts[0])


def _extract_row(face: Face) -> tuple[Image, Floats, Floats, Floats, Floats, float]:
    """Return the first six columns of `CalibrationSamples` for `face`."""
    view = face.view
    gaze = face.gaze
    assert view
    assert gaze
    direction_cam = gaze.direction_cam if face.uncorrected_cam is None else face.uncorrected_cam
    return (
        view.image,
        view.norm_from_cam,
        face.origin_cam_mm,
        view.head_rad,
        direction_to_angles(view.norm_from_cam @ direction_cam),
        gaze.expected_error_deg,
    )
