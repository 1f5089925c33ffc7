"""Builds calibration samples from a table of images or videos and their targets."""

from collections.abc import Generator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Protocol

import numpy as np

from gazecaps.app.calibration.profile import Profile
from gazecaps.app.calibration.samples import CalibrationSamples, concatenate_samples
from gazecaps.app.calibration.target_table import (
    parse_display,
    parse_target_points_px,
    parse_trajectories,
)
from gazecaps.app.calibration.targets import SampleCollector
from gazecaps.app.errors import CalibrationError, DataError
from gazecaps.app.geometry.camera import have_same_aspect_ratio
from gazecaps.app.geometry.sampling import select_evenly_spaced_indices
from gazecaps.app.results import Face, Result
from gazecaps.app.sources.frame import Frame, Source
from gazecaps.app.sources.image_io import read_image
from gazecaps.app.storage.tables import TableRow, read_table

MAX_IMAGE_COUNT = 5000
_MAX_TRACKED_IMAGE_COUNT = 2000
# A log may be this much longer than its video.
_END_TOLERANCE_S = 1.0
_END_TOLERANCE_FACTOR = 1.05

LabelledFaces = tuple[CalibrationSamples, list[Face]]
"""Samples, and the face from which each one was built."""


class TrackingSession(Protocol):
    """The subset of `Session` used here, as a protocol to avoid a circular import."""

    def process_frame(self, frame: Frame, /) -> Result: ...

    def open_source(self, name: str, /) -> Source: ...

    def run(self, source: Source, duration_s: float, /) -> Generator[Result, None, None]: ...


class RecordedTargets:
    """The table of `calibrate --from` and `validate --from`."""

    def __init__(
        self,
        table_path: Path,
        size_px: tuple[int, int] | None,
        size_mm: tuple[float, float] | None,
        profile: Profile | None,
    ) -> None:
        """Read and validate the table, without opening the files that it lists.

        `size_px` and `size_mm` override the table's screen size. If `profile` is given, the screen
        must match it, and its resolution is the default.
        """
        self._table_path = table_path
        rows = read_table(table_path, ["file"])
        has_size_columns = rows[0].has_value("screen_w_px")
        if profile and (size_px is None or has_size_columns):
            size_px = profile.screen.size_px
        if size_px is None and not has_size_columns:
            raise DataError(f"{table_path} has no screen size columns. Pass --screen-px WxH.")
        self.display = parse_display(rows[0], size_px, size_mm)
        if profile:
            profile.require_screen_size(self.display.size_px)
        self.points_px = parse_target_points_px(rows, self.display.size_px)
        self.collector = SampleCollector()
        """Holds the latest result and lag, after `read_samples`."""

        is_video = np.array([_has_time(row) for row in rows])
        self._video_rows = [row for row in rows if _has_time(row)]
        self._image_rows = [row for row in rows if not _has_time(row)]
        self._image_points_px = self.points_px[~is_video]
        if len(self._image_rows) > MAX_IMAGE_COUNT:
            raise DataError(
                f"{table_path} lists {len(self._image_rows)} images, "
                f"and the limit is {MAX_IMAGE_COUNT}."
            )

    @property
    def has_videos(self) -> bool:
        return bool(self._video_rows)

    def read_samples(self, session: TrackingSession) -> LabelledFaces:
        """Track the images and then each video in `session`."""
        rows_by_video: dict[Path, list[TableRow]] = {}
        for row in self._video_rows:
            rows_by_video.setdefault(self._resolve_file(row), []).append(row)
        parts = [self._read_images(session)] if self._image_rows else []
        for path, rows in rows_by_video.items():
            parts.append(self._read_video(path, rows, session))
        all_samples = concatenate_samples([samples for samples, _ in parts])
        all_faces = [face for _, faces in parts for face in faces]
        return all_samples, all_faces

    def _read_images(self, session: TrackingSession) -> LabelledFaces:
        """Track the images. Consecutive rows with the same target form one segment."""
        paths = [self._resolve_file(row) for row in self._image_rows]
        points_px = self._image_points_px
        starts_segment = np.diff(points_px, axis=0, prepend=points_px[:1]).any(axis=1)
        segment_ids = np.cumsum(starts_segment)

        indices = []
        faces = []
        for index in select_evenly_spaced_indices(len(paths), _MAX_TRACKED_IMAGE_COUNT):
            frame = Frame(read_image(paths[index]), str(paths[index]), still=True)
            result = session.process_frame(frame)
            self._set_latest_result(result, self._image_rows[index])
            face = result.primary
            if face and face.gaze:
                indices.append(index)
                faces.append(face.drop_features())
        samples = CalibrationSamples.from_faces(faces, points_px[indices], segment_ids[indices])
        return samples, faces

    def _read_video(
        self, path: Path, rows: Sequence[TableRow], session: TrackingSession
    ) -> LabelledFaces:
        trajectories = parse_trajectories(rows, self.display.size_px)
        starts_s = np.array([trajectory.time_s[0] for trajectory in trajectories])
        ends_s = np.array([trajectory.time_s[-1] for trajectory in trajectories])
        log_end_s = ends_s.max(initial=0)

        collector = SampleCollector()
        time_s = 0.0
        source = session.open_source(str(path))
        with closing(session.run(source, log_end_s + _END_TOLERANCE_S)) as results:
            for result in results:
                self._set_latest_result(result, rows[0])
                time_s = result.frame.time_s
                if ((starts_s <= time_s) & (time_s <= ends_s)).any():
                    collector.write(result)
        if log_end_s > _END_TOLERANCE_FACTOR * time_s + _END_TOLERANCE_S:
            raise CalibrationError(
                f"The log does not match its video: {self._table_path} runs to {log_end_s:.1f} s, "
                f"and {path} lasts {time_s:.1f} s. "
                "Times must be seconds from the video's first frame."
            )
        labelled_faces = collector.extract_samples(trajectories)
        self.collector.lag_s = collector.lag_s
        return labelled_faces

    def _resolve_file(self, row: TableRow) -> Path:
        path = self._table_path.parent / row.get_text("file").replace("\\", "/")
        if not path.is_file():
            raise DataError(f"{row.location}: {path} is missing.")
        return path

    def _set_latest_result(self, result: Result, row: TableRow) -> None:
        """Store `result`, after checking that its aspect ratio matches the previous result's."""
        previous = self.collector.latest_result or result
        size_wh = result.frame.pixels.shape[1::-1]
        previous_wh = previous.frame.pixels.shape[1::-1]
        if not have_same_aspect_ratio(size_wh, previous_wh):
            raise CalibrationError(
                f"{row.location}: {result.frame.source} is {size_wh[0]}x{size_wh[1]}, and the "
                f"previous file is {previous_wh[0]}x{previous_wh[1]}. "
                "All files must have the same aspect ratio."
            )
        self.collector.latest_result = result


def _has_time(row: TableRow) -> bool:
    return row.has_value("time_s") or row.has_value("start_s") or row.has_value("end_s")
