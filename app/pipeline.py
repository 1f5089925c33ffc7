"""The stages from a frame to a result: track, normalise, estimate, personalise and smooth."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby, product
from time import perf_counter
from typing import NamedTuple, Protocol

import numpy as np

from gazecaps.app.errors import DataError, SourceError
from gazecaps.app.gaze.attention import classify_gaze_target
from gazecaps.app.gaze.estimator import GazeEstimator, get_default_estimator
from gazecaps.app.gaze.freezes import FreezeDetector
from gazecaps.app.geometry.camera import Camera, FieldOfView, Lens
from gazecaps.app.recognition.identification import EmbeddingGallery, TrackIdentifier
from gazecaps.app.results import EyeChoice, Result
from gazecaps.app.sources.frame import Frame
from gazecaps.app.sources.prefetching import batch_frames, get_batch_size
from gazecaps.app.tracking.track import Track
from gazecaps.app.tracking.tracker import FaceTracker, Tile


class Personaliser(Protocol):
    """Applies calibrations within the pipeline."""

    def select_camera(self, device: str, size_wh: tuple[int, int], lens: Lens | None) -> Camera:
        """Return the camera model for a source that starts, or whose frame size changes."""

    def select_eye(self, person_name: str | None) -> EyeChoice:
        """Return the eye to use for a recognised person, or for an unnamed face."""

    def __call__(self, result: Result) -> Result:
        """Return `result` with its gaze corrected. Smoothing comes afterwards."""


class _TrackedFrame(NamedTuple):
    """The output of the stages that must run before the next frame can be tracked."""

    result: Result
    tracks: list[Track]
    """The track of each face in `result`."""


class Pipeline:
    """Converts frames to results. Construction is cheap, so new settings use a new instance."""

    def __init__(
        self,
        estimator: GazeEstimator | None = None,
        lens: Lens | None = None,
        exact: bool = False,
        grid: tuple[int, int] = (1, 1),
        gallery: EmbeddingGallery | None = None,
        personaliser: Personaliser | None = None,
    ) -> None:
        """Configure the stages.

        `exact` runs every network on every frame. `grid` is the number of columns and rows of
        tiles, each with its own camera. `gallery` enables recognition.
        """
        self.estimator = estimator or get_default_estimator()
        self.lens = lens
        self._exact = exact
        self._grid = grid
        self._gallery = gallery
        self._personaliser = personaliser
        self._previous_frame: Frame | None = None

    def __call__(self, frame: Frame) -> Result:
        """Return the result for `frame`."""
        return next(self._finalise_batch([self._track_and_estimate(frame)]))

    def process_frames(self, frames: Iterable[Frame]) -> Iterator[Result]:
        """Yield a result for each of `frames`. Frames from a file are processed in batches."""
        # A new frame size changes which profiles match, so no batch may span two sizes.
        for _, same_size_frames in groupby(frames, lambda frame: frame.pixels.shape):
            tracked_frames = map(self._track_and_estimate, same_size_frames)
            for batch in batch_frames(tracked_frames, self._get_batch_size):
                yield from self._finalise_batch(batch)

    def _get_batch_size(self, tracked_frame: _TrackedFrame) -> int:
        frame = tracked_frame.result.frame
        if self.estimator.batch_size and not frame.live:
            return self.estimator.batch_size
        return get_batch_size(frame)

    def _track_and_estimate(self, frame: Frame) -> _TrackedFrame:
        start_s = perf_counter()
        tracks = self._track_faces(frame)
        tracked_s = perf_counter()

        heads = [(track.head, track.camera) for track in tracks]
        views = self.estimator.normalise_faces(frame.pixels, heads)
        normalised_s = perf_counter()

        eye_choices = None
        if self._personaliser:
            eye_choices = [self._personaliser.select_eye(track.person_name) for track in tracks]
        eye_states = self.estimator.estimate_eye_state(frame.pixels, heads, views, eye_choices)
        estimated_s = perf_counter()

        flow_reference = None if frame.still else frame.pixels
        faces = tuple(
            track.update_eye_state(eye_state, flow_reference, frame.time_s)
            for track, eye_state in zip(tracks, eye_states, strict=True)
        )
        stage_s = {
            "track": (tracked_s - start_s) + (perf_counter() - estimated_s),
            "normalise": normalised_s - tracked_s,
            "gaze": estimated_s - normalised_s,
        }
        return _TrackedFrame(Result(frame, self._camera, faces, stage_s), tracks)

    def _track_faces(self, frame: Frame) -> list[Track]:
        """Return the tracks that are visible in `frame`, in ascending order of face id."""
        self._configure_tracker(frame)
        if self._freeze_detector.is_frozen(frame):
            return []
        if frame.still:
            with_appearance = self._identifier is not None
            tracks = self._tracker.detect_faces(frame.pixels, with_appearance=with_appearance)
        else:
            tracks = self._tracker.update_tracks(frame.pixels, frame.time_s)
        if self._identifier:
            self._identifier(tracks)
        return sorted(tracks, key=lambda track: track.face_id)

    def _finalise_batch(self, batch: list[_TrackedFrame]) -> Iterator[Result]:
        """Refine the gaze of a batch, then personalise, smooth and classify it frame by frame."""
        refined_results = self.estimator.refine_gaze([tracked.result for tracked in batch])
        for result, tracked in zip(refined_results, batch, strict=True):
            if self._personaliser:
                result = self._personaliser(result)
            if not result.frame.still:
                result = _smooth_faces(result, tracked.tracks)
            yield _classify_gaze_targets(result)

    def _configure_tracker(self, frame: Frame) -> None:
        """Reset the tracker if the source of `frame` is new. Rebuild tiles if its size changed."""
        previous = self._previous_frame if frame.is_successor_of(self._previous_frame) else None
        if previous is None or frame.pixels.shape != previous.pixels.shape:
            self._previous_frame = None  # If this frame is rejected, the next one starts afresh.
            tiles = self._build_tiles(frame)
            scale = None
            if previous is None:
                self._freeze_detector = FreezeDetector()
                self._tracker = FaceTracker(self._exact)
                self._identifier = self._gallery and TrackIdentifier(self._gallery, self._tracker)
            elif frame.has_same_aspect_ratio(previous):
                scale = frame.pixels.shape[1] / previous.pixels.shape[1]
            self._tracker.set_tiles(tiles, scale)
        self._previous_frame = frame

    def _build_tiles(self, frame: Frame) -> list[Tile]:
        """Select the camera model for one tile of `frame`, and return the tiles in row order."""
        tile_size_px = np.array(frame.pixels.shape[1::-1]) / self._grid
        width, height = np.maximum(tile_size_px, 1).round().astype(int).tolist()
        self._camera = self._select_camera(frame, (width, height))
        column_count, row_count = self._grid
        tiles = []
        for row, column in product(range(row_count), range(column_count)):
            corner_px = tile_size_px * (column, row)
            tiles.append(Tile(corner_px, tile_size_px, self._camera.shift_origin(corner_px)))
        return tiles

    def _select_camera(self, frame: Frame, size_wh: tuple[int, int]) -> Camera:
        try:
            if self._personaliser:
                return self._personaliser.select_camera(frame.device, size_wh, self.lens)
            return (self.lens or FieldOfView()).build_camera(*size_wh)
        except DataError as error:
            raise SourceError(f"{frame.source}: {error}") from error


def _smooth_faces(result: Result, tracks: list[Track]) -> Result:
    """Return `result` with each face's smoothed gaze and current event."""
    time_s = result.frame.time_s
    return result.replace_faces(
        track.smooth_gaze(face, time_s) for track, face in zip(tracks, result.faces, strict=True)
    )


def _classify_gaze_targets(result: Result) -> Result:
    """Return `result` with `looks_at` set for each face."""
    targets = [classify_gaze_target(face, result.faces) for face in result.faces]
    if not any(targets):
        return result
    return result.replace_faces(
        replace(face, looks_at=target) for face, target in zip(result.faces, targets, strict=True)
    )
