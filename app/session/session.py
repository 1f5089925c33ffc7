"""The frame loop that the window, the commands, the workers and the Python API share."""

import json
import os
import threading
import warnings
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from gazecaps import __version__
from gazecaps.app.calibration.profile import CaptureSettings, Profile
from gazecaps.app.calibration.schema import describe_profile
from gazecaps.app.calibration.selector import ProfileSelector, ProfileValidator
from gazecaps.app.errors import ProfileError
from gazecaps.app.gaze.estimator import GazeEstimator, load_estimator
from gazecaps.app.gaze.model import DEFAULT_MODEL_PATH
from gazecaps.app.gaze.model_lookup import find_shipped_model
from gazecaps.app.geometry.camera import Camera, Lens
from gazecaps.app.outputs.background_writer import BackgroundWriter
from gazecaps.app.outputs.recording import OutputOptions, Recording, ResultWriter
from gazecaps.app.pipeline import Pipeline
from gazecaps.app.recognition.enrolled_users import EnrolledUsers
from gazecaps.app.results import EyeChoice, Marker, Result
from gazecaps.app.session.markers import MarkerQueue
from gazecaps.app.session.options import SessionOptions
from gazecaps.app.session.primary_user import PrimaryUserSelector
from gazecaps.app.sources.frame import Frame, Source
from gazecaps.app.sources.framing import Framing
from gazecaps.app.sources.names import open_source
from gazecaps.app.sources.prefetching import prefetch_frames

_MAX_DEFAULT_THREAD_COUNT = 4
_MAX_QUEUED_VIDEO_FRAMES = 2


class FramePacer(Protocol):
    """Decides which frames of a source `Session.run` processes, and when."""

    @property
    def is_stopped(self) -> bool:
        """Whether a frame that has already been yielded must be discarded."""

    def pace_frames(self, source: Source) -> Generator[Frame, None, None]:
        """Yield each frame at the time when it is due. Closing the generator closes `source`."""


class Session:
    """Opens sources, runs the pipeline on their frames, and passes the results to writers.

    One thread processes frames. Other threads may add markers, change profiles and attach writers.
    """

    def __init__(
        self,
        options: SessionOptions | None = None,
        on_warning: Callable[[str], None] = warnings.warn,
        estimators: dict[Path, GazeEstimator] | None = None,
    ) -> None:
        """Load the model and the profiles that `options` names.

        `on_warning` receives non-fatal messages for the user. `estimators` is a cache of loaded
        models by path, which sessions may share.
        """
        self.options = options or SessionOptions()
        self.on_warning = on_warning
        default_thread_count = min(os.process_cpu_count() or 1, _MAX_DEFAULT_THREAD_COUNT)
        self.thread_count = self.options.thread_count or default_thread_count
        self.lock = threading.RLock()
        self.source_size_wh: tuple[int, int] | None = None
        """The size of the latest frame, before cropping and rotation."""
        self.framing = self.options.framing
        """The framing in effect: that of `options`, completed from the profile."""
        self._framing_device = ""
        self._estimators = {} if estimators is None else estimators
        self._markers = MarkerQueue()
        self._writers: list[ResultWriter] = []
        self.set_profiles(self.options.profile, self.options.enrolled_users)

    @property
    def eye(self) -> EyeChoice:
        """The eye that the primary user's gaze is estimated from."""
        return self._personaliser.select_eye(None)

    @property
    def capture_settings(self) -> CaptureSettings:
        """The effective framing, eye and frame size, which a new profile must store."""
        return CaptureSettings(self.framing, self.eye, self.source_size_wh)

    @property
    def primary_selector(self) -> Callable[[Result], int | None]:
        """Returns the primary user's `face_id` for a result. `set_profiles` resets it."""
        return self._personaliser.primary_selector

    @primary_selector.setter
    def primary_selector(self, selector: Callable[[Result], int | None]) -> None:
        self._personaliser.primary_selector = selector

    def fork_session(self, **option_changes: Any) -> "Session":
        """Return a session that shares the loaded models, and has its own tracking state."""
        return Session(replace(self.options, **option_changes), self.on_warning, self._estimators)

    def apply_options(self, options: SessionOptions) -> None:
        """Adopt `options`, except for their profiles. They take effect at the next `set_profiles`.

        If the model cannot be loaded, this raises GazeCapsError and nothing changes.
        """
        estimators = self._estimators if options.device == self.options.device else {}
        self._load_estimator(options.model or DEFAULT_MODEL_PATH, options, estimators)
        self._estimators = estimators
        self.options = replace(
            options, profile=self.options.profile, enrolled_users=self.options.enrolled_users
        )

    def set_profiles(
        self,
        profile: Profile | None,
        enrolled_users: EnrolledUsers | None,
        validate: ProfileValidator | None = None,
    ) -> None:
        """Set the primary user's `profile` and the people to recognise, and restart tracking.

        `validate` is an additional check of each profile. If it is set, a `profile` that does
        not match is ignored with a warning; otherwise it raises ProfileError.
        """
        if enrolled_users and not enrolled_users.people:
            self.on_warning(
                "Cannot recognise faces: no people are enrolled. Run: gazecaps faces enrol NAME"
            )
        user_profiles = enrolled_users.profiles if enrolled_users else {}
        model_path = self._select_model_path([profile] if profile else user_profiles.values())
        estimator = self._load_estimator(model_path, self.options, self._estimators)
        framing = _inherit_framing(self.options.framing, profile)
        selector = ProfileSelector(
            estimator,
            profile,
            user_profiles,
            lambda message: self.on_warning(message),  # `on_warning` may be reassigned later.
            validate,
            self.options.save_refitted_profiles,
            framing,
            self.options.eye,
        )
        if enrolled_users:
            enrolled_users = _adopt_refitted_profiles(enrolled_users, selector.usable_profiles)
        options = replace(
            self.options, profile=selector.default_profile, enrolled_users=enrolled_users
        )
        gallery = enrolled_users.gallery if enrolled_users and enrolled_users.people else None
        with self.lock:
            self.estimator = estimator
            self.profiles = selector
            self.options = options
            self._personaliser = _ProfilePersonaliser(selector, options.eye)
            self._select_framing(device="")
            self._pipeline = Pipeline(
                estimator,
                options.lens,
                options.exact,
                options.framing.grid,
                gallery,
                self._personaliser,
            )

    def replace_profile(self, old_profile: Profile | None, new_profile: Profile) -> None:
        """Replace `old_profile`, or the primary user's if it is None, without restarting tracks."""
        with self.lock:
            self.profiles.replace_profile(old_profile, new_profile)
            self.options = replace(self.options, profile=self.profiles.default_profile)

    def open_source(self, name: str) -> Source:
        """Open a camera, stream, video or image. A camera gets the requested resolution."""
        return open_source(name, self.thread_count, self.options.requested_resolution_wh)

    def run(
        self,
        source: Source,
        duration_s: float | None = None,
        *,
        source_name: str | None = None,
        pacer: FramePacer | None = None,
    ) -> Generator[Result, None, None]:
        """Yield a result for each frame of `source`. Closing the generator closes the source.

        Without a `pacer`, frames are read ahead and processed as fast as possible, up to
        `duration_s`. With one, they are processed singly when it yields them, and `set_profiles`
        applies from the next frame. `source_name` replaces `Frame.source` in the results.
        """
        if pacer:
            source_frames = pacer.pace_frames(source)
        else:
            source_frames = prefetch_frames(source, self.thread_count, duration_s)
        with closing(source_frames):
            frames: Iterable[Frame] = source_frames
            if source_name is not None:
                frames = (replace(frame, source=source_name) for frame in source_frames)
            if pacer:
                yield from self._process_paced_frames(frames, pacer)
            else:
                yield from self.process_frames(frames)

    def process_frame(self, frame: Frame) -> Result:
        """Process one frame, pass the result to the writers, and return it."""
        with self.lock:
            result = self._pipeline(self._apply_framing(frame))
            return self._dispatch_result(result)

    def process_frames(self, frames: Iterable[Frame]) -> Iterator[Result]:
        """Yield the results of `process_frame`. The frames of a file are processed in batches."""
        results = self._pipeline.process_frames(map(self._apply_framing, frames))
        return map(self._dispatch_result, results)

    def add_marker(self, text: str) -> None:
        """Add a marker to the next result. This method is thread-safe."""
        self._markers.add_marker(text)

    def pop_trailing_markers(self) -> tuple[Marker, ...]:
        """Remove and return the markers that were added after the latest result."""
        with self.lock:
            return self._markers.pop_markers()

    def attach_writer(self, writer: ResultWriter) -> None:
        """Pass each later result to `writer`."""
        with self.lock:
            self._writers.append(writer)

    def detach_writer(self, writer: ResultWriter) -> None:
        """Stop passing results to `writer`, without closing it."""
        with self.lock:
            self._writers = [other for other in self._writers if other is not writer]

    @contextmanager
    def record_outputs(
        self, outputs: OutputOptions, base_directory: Path = Path()
    ) -> Iterator[None]:
        """Write each result to `outputs` until the block exits.

        Relative source names are resolved against `base_directory`.
        """
        recording = Recording(outputs, self.describe_settings(outputs), base_directory)
        writer: ResultWriter = recording
        if outputs.video and self.thread_count > 1:  # Encode while the next frame is tracked.
            writer = BackgroundWriter(recording, _MAX_QUEUED_VIDEO_FRAMES, raise_errors=True)
        with closing(writer):
            self.attach_writer(writer)
            try:
                yield
            finally:
                self.detach_writer(writer)
                recording.trailing_markers = self.pop_trailing_markers()

    def describe_settings(self, outputs: OutputOptions) -> dict[str, Any]:
        """Return every setting that affects the content of a recording, for its sidecar."""
        options = self.options
        model = self.estimator.model
        return {
            "version": __version__,
            "model": {
                "id": model.info.fingerprint,
                "head": model.info.head,
                "precision": model.info.precision,
            },
            "provider": model.provider,
            "lens": options.lens and options.lens.to_json(),
            "framing": _describe_framing(self.framing),
            "eye": self.eye,
            "exact": options.exact,
            "smooth": outputs.smooth,
            "columns": outputs.format,
            "duration_s": outputs.duration_s,
            "calibration": options.profile and describe_profile(options.profile),
            "recognition": self._compute_recognition_checksum(),
        }

    def _select_model_path(self, profiles: Iterable[Profile | ProfileError]) -> Path:
        """Return the requested model, else one that a profile requires, else the default.

        A profile with samples can be refitted to any model. One without samples cannot.
        """
        if self.options.model:
            return self.options.model
        for profile in profiles:
            if isinstance(profile, ProfileError) or profile.has_samples:
                continue
            if model_path := find_shipped_model(profile.model):
                return model_path
        return DEFAULT_MODEL_PATH

    def _load_estimator(
        self, model_path: Path, options: SessionOptions, cache: dict[Path, GazeEstimator]
    ) -> GazeEstimator:
        """Return the estimator for `model_path`, loading it unless it is in `cache`."""
        if model_path not in cache:
            cache[model_path] = load_estimator(
                model_path, options.device, self.thread_count, options.batch_size
            )
        return cache[model_path]

    def _process_paced_frames(self, frames: Iterable[Frame], pacer: FramePacer) -> Iterator[Result]:
        for frame in frames:
            # Checked under the lock, since the run that replaces this one may have started.
            with self.lock:
                if pacer.is_stopped:
                    return
                result = self.process_frame(frame)
            yield result

    def _apply_framing(self, frame: Frame) -> Frame:
        height, width, _ = frame.pixels.shape
        self.source_size_wh = (width, height)
        if frame.device != self._framing_device:
            self._select_framing(frame.device)
        return self.framing(frame)

    def _select_framing(self, device: str) -> None:
        """Set `framing` for the camera `device`. A profile that is not in use contributes none."""
        profile = self.profiles.usable_profiles.get(None)
        if profile and not _was_calibrated_with(profile, device):
            profile = None
        self.framing = _inherit_framing(self.options.framing, profile)
        self._framing_device = device

    def _dispatch_result(self, result: Result) -> Result:
        """Add pending markers to `result`, pass it to the writers, and return it."""
        if markers := self._markers.pop_markers(result.frame):
            result = replace(result, timed_markers=markers)
        for writer in tuple(self._writers):
            writer.write(result)
        return result

    def _compute_recognition_checksum(self) -> str | None:
        """Return a checksum of the enrolled people and their profiles, which exposes no names."""
        if (enrolled_users := self.options.enrolled_users) is None:
            return None
        people = [
            (person.name, zlib.crc32(person.face_images.tobytes()))
            for person in enrolled_users.people
        ]
        profiles = [describe_profile(profile) for profile in self.profiles.usable_profiles.values()]
        return f"{zlib.crc32(json.dumps([people, profiles]).encode()):08x}"


class _ProfilePersonaliser:
    """Selects the primary user, and corrects each face's gaze with its profile."""

    def __init__(self, profile_selector: ProfileSelector, eye: EyeChoice | None) -> None:
        self._eye = eye
        self._profile_selector = profile_selector
        primary_selector = PrimaryUserSelector()
        if default_profile := profile_selector.usable_profiles.get(None):
            primary_selector.owner_name = default_profile.name
        self.primary_selector: Callable[[Result], int | None] = primary_selector

    def select_camera(self, device: str, size_wh: tuple[int, int], lens: Lens | None) -> Camera:
        return self._profile_selector.select_camera(device, size_wh, lens)

    def select_eye(self, person_name: str | None) -> EyeChoice:
        profiles = self._profile_selector.usable_profiles
        profile = profiles.get(person_name) or profiles.get(None)
        return self._eye or (profile.eye if profile else "both")

    def __call__(self, result: Result) -> Result:
        primary_id = self.primary_selector(result)
        return self._profile_selector(result.replace_faces(result.faces, primary_id))


def _inherit_framing(framing: Framing, profile: Profile | None) -> Framing:
    """Return `framing`, with any unset crop, rotation and mirroring copied from `profile`."""
    if profile is None or profile.capture is None:
        return framing
    stored = profile.capture.framing
    return replace(
        framing,
        crop=framing.crop or stored.crop,
        rotate_deg=framing.rotate_deg or stored.rotate_deg,
        mirror=framing.mirror or stored.mirror,
    )


def _was_calibrated_with(profile: Profile, device: str) -> bool:
    """Return whether `profile` may belong to the camera `device`, which is empty for a file."""
    try:
        profile.require_camera(device, profile.lens.size_wh or (1, 1), camera=None)
    except ProfileError:
        return False
    return True


def _adopt_refitted_profiles(
    enrolled_users: EnrolledUsers, usable_profiles: Mapping[str | None, Profile]
) -> EnrolledUsers:
    """Return `enrolled_users` with refitted profiles, to avoid refitting in forks and workers."""
    profiles = {
        name: usable_profiles.get(name, profile)
        for name, profile in enrolled_users.profiles.items()
    }
    if profiles == enrolled_users.profiles:
        return enrolled_users
    return replace(enrolled_users, profiles=profiles)


def _describe_framing(framing: Framing) -> dict[str, Any] | None:
    """Return `framing` as JSON values, or None if it is the identity."""
    if framing == Framing():
        return None
    description = {
        "crop": framing.crop and list(framing.crop),
        "rotate_deg": framing.rotate_deg,
        "grid": list(framing.grid),
    }
    if framing.mirror:  # Omitted otherwise, so that sidecars without the key compare equal.
        description["mirror"] = True
    return description
