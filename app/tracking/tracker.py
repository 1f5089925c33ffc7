"""The multi-face tracker: prediction, mesh fitting, detection and association."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from gazecaps.app.gaze.events import EventIdCounters
from gazecaps.app.geometry import Floats
from gazecaps.app.geometry.camera import Camera
from gazecaps.app.geometry.pixels import Pixels
from gazecaps.app.geometry.region import Region
from gazecaps.app.tracking.config import DEFAULT_CONFIG, TrackerConfig
from gazecaps.app.tracking.detection_scheduler import MAX_FACES, DetectionScheduler, fit_new_faces
from gazecaps.app.tracking.detector import get_near_detector
from gazecaps.app.tracking.mesh import MeshResult, fit_mesh, fit_tracked_face
from gazecaps.app.tracking.track import Detection, Track

_LOCAL_SEARCH_WINDOW_SCALE = 2


@dataclass(frozen=True, slots=True, eq=False)
class Tile:
    """The rectangle of a frame that comes from one camera: without a grid, the whole frame."""

    corner_px: Floats
    size_px: Floats
    camera: Camera


@dataclass(slots=True, eq=False)
class _TileState:
    tile: Tile
    scheduler: DetectionScheduler
    tracks: list[Track] = field(default_factory=list)
    tentative_regions: list[Region] | None = None
    """The last frame's low-confidence detections, which need a second frame to start a track. It is
    None before the first frame, on which every detection starts one."""


@dataclass(slots=True, eq=False)
class _RefitResult:
    """The visible tracks of a tile, divided by whether they need association."""

    confirmed_tracks: list[Track] = field(default_factory=list)
    ambiguous_tracks: list[Track] = field(default_factory=list)
    ambiguous_meshes: list[MeshResult] = field(default_factory=list)
    """The faces that were found in the regions of the ambiguous tracks."""


class FaceTracker:
    """Keeps one track for each person, during one pass through one source.

    If `exact` is true, the mesh and both detectors run on every frame.
    """

    def __init__(self, exact: bool = False, config: TrackerConfig = DEFAULT_CONFIG) -> None:
        self._exact = exact
        self._config = config
        self._face_ids = itertools.count()
        self._event_ids = EventIdCounters()
        self._states: list[_TileState] = []

    def set_tiles(self, tiles: Sequence[Tile], scale: float | None = None) -> None:
        """Replace the tiles. With `scale`, the scene is only resized, and the tracks are kept."""
        states = [
            _TileState(tile, DetectionScheduler(tile.corner_px, tile.size_px, self._config))
            for tile in tiles
        ]
        if scale:
            for old_state, state in zip(self._states, states, strict=True):
                state.tracks = old_state.tracks
                for track in state.tracks:
                    track.rescale_coordinates(scale, state.tile.camera)
        self._states = states

    def detect_faces(self, pixels: Pixels, with_appearance: bool) -> list[Track]:
        """Return a new track for each face in a still. `with_appearance` adds its embedding."""
        tracks = []
        for state in self._states:
            for mesh in state.scheduler.fit_still_faces(pixels):
                if self._is_in_tile(mesh.region, state):
                    detection = Detection(mesh, state.tile.camera, pixels)
                    tracks.append(self._create_track(detection, 0.0, with_appearance))
        return tracks

    def update_tracks(self, pixels: Pixels, time_s: float) -> list[Track]:
        """Process the next frame of a video, and return the tracks that are visible in it."""
        for state in self._states:
            self._update_tile(state, pixels, time_s)
        return [track for state in self._states for track in state.tracks if track.is_visible]

    def reassign_face_id(self, track: Track, face_id: int | None) -> None:
        """Give `track` the id `face_id`, or a new id if that is None.

        A visible track with `face_id` gets a new id. A lost track gets the old id of `track`.
        """
        for state in self._states:
            for other in state.tracks:
                if other.face_id == face_id:
                    other.face_id = next(self._face_ids) if other.is_visible else track.face_id
        track.face_id = next(self._face_ids) if face_id is None else face_id

    def _update_tile(self, state: _TileState, pixels: Pixels, time_s: float) -> None:
        lost_tracks = self._select_lost_tracks(state, time_s)
        recently_lost_tracks = [track for track in lost_tracks if track.is_recently_seen(time_s)]

        refit = self._refit_visible_tracks(state, pixels, time_s, lost_tracks)
        detections = self._collect_detections(state, pixels, time_s, refit, recently_lost_tracks)

        candidate_tracks = refit.ambiguous_tracks + lost_tracks[:MAX_FACES]
        matches = _associate_detections(candidate_tracks, detections, time_s)
        _update_matched_tracks(matches, state.tracks, time_s)

        unmatched_tracks = [track for track in candidate_tracks if track not in matches.values()]
        for track in unmatched_tracks:
            track.is_visible = False

        unmatched_detections = [detection for detection in detections if detection not in matches]
        new_tracks = self._start_tracks(state, unmatched_detections, candidate_tracks, time_s)
        state.tracks = [*refit.confirmed_tracks, *matches.values(), *new_tracks, *unmatched_tracks]

    def _select_lost_tracks(self, state: _TileState, time_s: float) -> list[Track]:
        """Return the tracks that are not visible and have not expired."""
        timeout_s = self._config.lost_track_timeout_s
        return [
            track
            for track in state.tracks
            if not track.is_visible and time_s - track.last_seen_s <= timeout_s
        ]

    def _refit_visible_tracks(
        self, state: _TileState, pixels: Pixels, time_s: float, lost_tracks: list[Track]
    ) -> _RefitResult:
        """Predict and refit each visible track, and confirm those whose identity is unambiguous.

        A lost track that is merged with a confirmed track is removed from `lost_tracks`.
        """
        tracks = [track for track in state.tracks if track.is_visible]
        meshes: dict[Track, MeshResult | None] = {}  # It omits the tracks that skip the mesh.
        regions = []
        for track in tracks:
            track.predict(pixels)
            mesh = None
            if self._exact or not track.can_skip_mesh(time_s):
                mesh = meshes[track] = self._refit_mesh(pixels, track.region)
            regions.append(mesh.region if mesh else track.region)

        occluded_regions = _select_occluded_regions(lost_tracks, time_s)
        result = _RefitResult()
        for track, region in zip(tracks, regions, strict=True):
            # Where two faces meet, only appearance tells which of them is still visible.
            covers_lost_track = any(map(region.overlaps, occluded_regions))
            track.is_overlapped = covers_lost_track or sum(map(region.overlaps, regions)) > 1
            is_contested = (
                covers_lost_track
                or sum(map(region.is_same_face, regions)) > 1
                or not self._is_in_tile(region, state)
            )
            mesh = meshes.get(track)
            if not is_contested and track not in meshes:
                result.confirmed_tracks.append(track)
            elif not is_contested and mesh and track.is_continued_by(mesh):
                detection = Detection(mesh, state.tile.camera, pixels)
                self._update_confirmed_track(track, detection, time_s, lost_tracks)
                result.confirmed_tracks.append(track)
            else:
                result.ambiguous_tracks.append(track)
                if track not in meshes:
                    mesh = self._refit_mesh(pixels, region)
                if mesh and self._is_in_tile(mesh.region, state):
                    result.ambiguous_meshes.append(mesh)
        return result

    def _refit_mesh(self, pixels: Pixels, predicted: Region) -> MeshResult | None:
        """Fit the mesh in `predicted`. At low confidence, also try the detector's region.

        A low-confidence mesh, such as at a large head yaw, otherwise drifts off the face.
        """
        tracked = fit_tracked_face(pixels, predicted, self._config)
        if tracked and tracked.is_confident:
            return tracked
        detected_region = next(
            filter(predicted.is_same_face, _detect_near(pixels, predicted)), None
        )
        redetected = fit_mesh(pixels, detected_region, self._config) if detected_region else None
        meshes = [mesh for mesh in (tracked, redetected) if mesh]
        return max(meshes, key=lambda mesh: mesh.presence_logit, default=None)

    def _update_confirmed_track(
        self, track: Track, detection: Detection, time_s: float, lost_tracks: list[Track]
    ) -> None:
        track.update(detection, time_s)
        if not track.needs_appearance_sample(time_s):
            return
        track.appearance.add_sample(detection.appearance_sample, time_s)
        is_new_track = time_s - track.start_s <= self._config.recently_lost_s
        if is_new_track and detection.mesh.is_confident:
            self._merge_with_lost_track(track, detection, lost_tracks)

    def _merge_with_lost_track(
        self, track: Track, detection: Detection, lost_tracks: list[Track]
    ) -> None:
        """Give `track` the id of a matching lost track, and remove that from `lost_tracks`.

        A returning person may be recognised only from a later, better view than their first.
        """
        for lost_track in lost_tracks:
            similarity, _ = lost_track.appearance.compare_sample(detection.appearance_sample)
            was_absent = track.start_s - lost_track.last_seen_s > self._config.retry_interval_s
            if was_absent and similarity >= self._config.min_similarity:
                track.face_id = lost_track.face_id
                track.start_s = lost_track.start_s
                lost_tracks.remove(lost_track)
                return

    def _collect_detections(
        self,
        state: _TileState,
        pixels: Pixels,
        time_s: float,
        refit: _RefitResult,
        recently_lost_tracks: list[Track],
    ) -> list[Detection]:
        """Return the faces that belong to no confirmed track: ambiguous ones, then new ones."""
        known_regions = [track.region for track in refit.confirmed_tracks]
        meshes = []
        for mesh in sorted(refit.ambiguous_meshes, key=lambda mesh: -mesh.presence_logit):
            if not any(map(mesh.region.is_same_face, known_regions)):
                known_regions.append(mesh.region)
                meshes.append(mesh)

        has_face_vanished = len(meshes) < len(refit.ambiguous_tracks)
        scheduled_regions = state.scheduler.detect_regions(
            pixels,
            time_s,
            known_regions,
            force=self._exact or has_face_vanished,
            has_lost_track=bool(recently_lost_tracks),
        )
        proposed_regions = itertools.chain(
            state.tentative_regions or (),
            scheduled_regions,
            _search_for_lost_tracks(pixels, recently_lost_tracks, time_s),
        )
        regions = (region for region in proposed_regions if self._is_in_tile(region, state))
        meshes += fit_new_faces(pixels, regions, known_regions, self._config)
        return [Detection(mesh, state.tile.camera, pixels) for mesh in meshes]

    def _start_tracks(
        self,
        state: _TileState,
        detections: list[Detection],
        candidate_tracks: list[Track],
        time_s: float,
    ) -> list[Track]:
        """Create tracks for unmatched `detections`. Low-confidence ones start as tentative."""
        previous_regions = state.tentative_regions
        state.tentative_regions = []
        # During an occlusion, the mesh can fit a mixture of the face and its occluder.
        occluded_regions = _select_occluded_regions(candidate_tracks, time_s)
        new_tracks = []
        for detection in detections:
            region = detection.region
            if any(map(region.overlaps, occluded_regions)):
                continue
            if (
                detection.mesh.is_confident
                or previous_regions is None
                or any(map(region.is_aligned_with, previous_regions))
            ):
                new_tracks.append(self._create_track(detection, time_s))
            elif not any(map(region.is_same_face, previous_regions)):
                state.tentative_regions.append(region)
        return new_tracks

    def _create_track(
        self, detection: Detection, time_s: float, with_appearance: bool = True
    ) -> Track:
        track = Track(next(self._face_ids), detection, time_s, self._event_ids, self._config)
        if with_appearance:
            track.appearance.add_sample(detection.appearance_sample, time_s)
        return track

    def _is_in_tile(self, region: Region, state: _TileState) -> bool:
        """Return whether the tile of `state` has the nearest centre to `region`."""
        if len(self._states) == 1:
            return True

        def compute_distance_px(other: _TileState) -> float:
            centre_px = other.tile.corner_px + other.tile.size_px / 2
            return float(abs(centre_px - region.centre_px).sum())

        return min(self._states, key=compute_distance_px) is state


def _associate_detections(
    tracks: list[Track], detections: list[Detection], time_s: float
) -> dict[Detection, Track]:
    """Match detections to tracks one to one, greedily in descending order of score.

    An optimal assignment would need `scipy.optimize`, whose import would delay the first frame.
    """
    scored_pairs = []
    for track, detection in itertools.product(tracks, detections):
        score = track.score_match(detection, time_s)
        if score is not None:
            scored_pairs.append((score, track, detection))
    matches: dict[Detection, Track] = {}
    for _, track, detection in sorted(scored_pairs, key=lambda pair: -pair[0]):
        if detection not in matches and track not in matches.values():
            matches[detection] = track
    return matches


def _update_matched_tracks(
    matches: dict[Detection, Track], all_tracks: list[Track], time_s: float
) -> None:
    for detection, track in matches.items():
        if not track.is_visible:
            visible_regions = (other.region for other in all_tracks if other.is_visible)
            track.is_overlapped |= any(map(detection.region.overlaps, visible_regions))
        track.update(detection, time_s)
        if track.needs_appearance_sample(time_s):
            track.appearance.add_sample(detection.appearance_sample, time_s)


def _select_occluded_regions(tracks: list[Track], time_s: float) -> list[Region]:
    return [track.region for track in tracks if track.is_recently_occluded(time_s)]


def _search_for_lost_tracks(pixels: Pixels, tracks: list[Track], time_s: float) -> Iterator[Region]:
    """Yield the detections around each of `tracks` whose search is due."""
    for track in tracks:
        if track.schedule_search(time_s):
            yield from _detect_near(pixels, track.region)


def _detect_near(pixels: Pixels, region: Region) -> list[Region]:
    """Detect in a window around `region`, which finds faces too small for the full window."""
    side_px = _LOCAL_SEARCH_WINDOW_SCALE * region.side_px
    return get_near_detector()(pixels, Region(region.centre_px, side_px, region.roll_rad))
