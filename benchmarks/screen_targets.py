"""Loads the frames of the screen-target tables from git repositories."""

import tempfile
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

from gazecaps.app.errors import DataError
from gazecaps.app.gaze.estimator import GazeEstimator
from gazecaps.app.geometry import Image
from gazecaps.app.geometry.camera import FieldOfView
from gazecaps.app.pipeline import Pipeline
from gazecaps.app.results import Face, Result
from gazecaps.app.sources.frame import Frame
from gazecaps.app.sources.names import open_source
from gazecaps.export.evaluation.labels import GazeLabel, load_frame, read_git_blob, read_labels

FOV_DEG = {"laptop-grid": 56.0, "desktop-pursuit": 56.0, "video-pursuit": 52.0}


def load_labelled_frames(
    data_directory: Path, table_name: str, repositories: Sequence[Path]
) -> Iterator[tuple[GazeLabel, Image]]:
    """Yield each label of the table with its image."""
    for label, frame in _iterate_frames(data_directory, table_name, repositories):
        if label:
            yield label, frame.image


def track_labelled_frames(
    data_directory: Path, table_name: str, repositories: Sequence[Path], estimator: GazeEstimator
) -> Iterator[tuple[GazeLabel, Result]]:
    """Yield each label with its result. A video's unlabelled frames are tracked too."""
    pipeline = Pipeline(estimator, FieldOfView(FOV_DEG[table_name]))
    for label, frame in _iterate_frames(data_directory, table_name, repositories):
        result = pipeline(frame)
        if label:
            yield label, result


def estimate_labelled_faces(
    data_directory: Path, table_name: str, repositories: Sequence[Path], estimator: GazeEstimator
) -> Iterator[tuple[GazeLabel, Face | None]]:
    """Yield each label with the nearest face in its frame."""
    for label, result in track_labelled_frames(data_directory, table_name, repositories, estimator):
        yield label, result.nearest


def _iterate_frames(
    data_directory: Path, table_name: str, repositories: Sequence[Path]
) -> Iterator[tuple[GazeLabel | None, Frame]]:
    """Yield images as stills. If the table has a `frame` column, yield every video frame."""
    labels = read_labels(data_directory / f"screen-targets/{table_name}.csv")
    if "frame" not in labels[0].row.cells:
        for label in labels:
            yield label, Frame(load_frame(label.row, repositories), still=True)
        return
    for blob, video_labels in groupby(labels, lambda label: label.row.get_text("blob")):
        label_by_index = {round(label.row.parse_number("frame")): label for label in video_labels}
        content = read_git_blob(blob, repositories)
        if content is None:
            raise DataError(f"The video {blob} of {table_name} is in no --frames repository.")
        with tempfile.TemporaryDirectory() as directory:
            video_path = Path(directory, blob)
            video_path.write_bytes(content)
            with open_source(str(video_path)) as source:
                for frame in source:
                    yield label_by_index.get(frame.index), frame
