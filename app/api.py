"""The public Python API. It imports neither Qt nor torch."""

import atexit
import itertools
import math
import os
import warnings
import weakref
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Literal, get_args

import numpy as np

from gazecaps.app.calibration.store import ProfileStore
from gazecaps.app.errors import OptionError, ProfileError, SourceError
from gazecaps.app.gaze.model_lookup import resolve_model_path
from gazecaps.app.geometry import Image
from gazecaps.app.geometry.camera import create_lens
from gazecaps.app.inference.devices import Device
from gazecaps.app.outputs.recording import OutputOptions
from gazecaps.app.recognition.enrolled_users import load_enrolled_users
from gazecaps.app.results import EyeChoice, Result
from gazecaps.app.session.options import SessionOptions
from gazecaps.app.session.session import Session
from gazecaps.app.sources.frame import Frame
from gazecaps.app.sources.framing import Framing
from gazecaps.app.sources.names import expand_source_names, is_file_name
from gazecaps.app.storage.files import lock_outputs

if TYPE_CHECKING:
    from gazecaps.app.controller.click_learning import ClickLearner
    from gazecaps.app.session.background_tracker import BackgroundTracker

PathArgument = str | os.PathLike[str]

_open_iterators = weakref.WeakSet[Generator[Result, None, None]]()
"""The iterators from `track` that the program still references."""


class GazeTracker:
    """Estimates gaze in images, videos, cameras and streams.

    Use an instance from one thread. Only `mark` is thread-safe.

    Args:
        profile: Name of a stored calibration. It corrects the gaze and provides `screen_px`. Its
            crop, rotation, mirroring, eye and camera resolution become the defaults.
        recognise: Whether to name enrolled people, and to apply each person's own profile.
        model: "fast" (the default), "paper", or the path of a file from `gazecaps export`.
        device: Inference device. "auto" uses an NVIDIA GPU if one works.
        fov_deg: Horizontal field of view of the camera, in [5, 150].
        camera_file: Path of a camera calibration file, instead of `fov_deg`.
        exact: Whether to run every network on every frame, which is much slower.
        threads: Number of threads. By default the core count, up to four.
        crop: Left, top, width and height of the region to use, in pixels.
        rotate_deg: Clockwise rotation of each frame, applied after `crop`.
        mirror: Whether to flip each frame horizontally, to undo a mirrored camera.
        grid: Columns and rows of a video call's tiles. Each is treated as a separate camera.
        resolution: Width and height to request from a camera.
        eye: "left" or "right" to use only that eye of the person, or "both".

    Raises:
        GazeCapsError: If an argument is invalid, or the model, device or profile is unusable.
    """

    def __init__(
        self,
        *,
        profile: str | None = None,
        recognise: bool = False,
        model: PathArgument | None = None,
        device: Device = "auto",
        fov_deg: float | None = None,
        camera_file: PathArgument | None = None,
        exact: bool = False,
        threads: int | None = None,
        crop: tuple[int, int, int, int] | None = None,
        rotate_deg: float = 0.0,
        mirror: bool = False,
        grid: tuple[int, int] = (1, 1),
        resolution: tuple[int, int] | None = None,
        eye: EyeChoice | None = None,
    ) -> None:
        if fov_deg is not None and camera_file:
            raise OptionError(
                f"Pass fov_deg or camera_file, not both. Got {fov_deg} and {camera_file}."
            )
        if fov_deg is not None and not 5 <= fov_deg <= 150:
            raise OptionError(f"fov_deg must be in [5, 150], got {fov_deg}.")
        if threads is not None and threads < 1:
            raise OptionError(f"threads must be at least 1, got {threads}.")
        if eye is not None and eye not in get_args(EyeChoice):
            raise OptionError(f"eye must be 'left', 'right' or 'both', got {eye!r}.")
        crop_px = None if crop is None else tuple(map(int, crop))
        options = SessionOptions(
            model=None if model is None else resolve_model_path(model),
            device=device,
            lens=create_lens(fov_deg, _convert_to_path(camera_file)),
            exact=exact,
            thread_count=threads,
            framing=Framing(crop_px, rotate_deg, grid, bool(mirror)),
            profile=None if profile is None else ProfileStore().load_profile(profile),
            enrolled_users=load_enrolled_users() if recognise else None,
            resolution_wh=resolution,
            eye=eye,
        )
        self._session = Session(options)
        """Serves `process`. Each call of `track` or `start` forks it."""
        self._running_sessions: list[Session] = []
        self._pending_markers: list[str] = []
        self._frame_indices = itertools.count()

    def process(self, image: Image, time_s: float | None = None) -> Result:
        """Estimate the gaze of each face in one image.

        Args:
            image: A height x width x 3 array of 8-bit BGR values.
            time_s: The frame's timestamp. Images with increasing timestamps are tracked as a
                video, with smoothing and events. If None, `image` is processed independently.

        Returns:
            The result for `image`.

        Raises:
            GazeCapsError: If `image` or `time_s` is invalid, or the profile does not match.
        """
        _validate_image(image)
        if time_s is not None and not math.isfinite(time_s):
            raise OptionError(f"time_s must be a finite number of seconds, got {time_s}.")
        frame = Frame(
            np.ascontiguousarray(image),
            source="array",
            index=next(self._frame_indices),
            time_s=time_s or 0.0,
            still=time_s is None,
        )
        self._transfer_pending_markers(self._session)
        return self._session.process_frame(frame)

    def track(
        self,
        source: int | PathArgument = 0,
        *,
        csv: PathArgument | None = None,
        video: PathArgument | None = None,
        events: PathArgument | None = None,
        format: Literal["gazecaps", "openface"] = "gazecaps",
        lsl: bool = False,
        opentrack: str | None = None,
        opentrack_gaze: float = 0.0,
        osc: str | None = None,
        smooth: bool = False,
        duration_s: float | None = None,
        overwrite: bool = False,
    ) -> Iterator[Result]:
        """Track a source, and optionally record or stream the results.

        Args:
            source: A camera index, a stream URL, or the path of a video, image or directory.
            csv: Path of a table with one row for each face in each frame.
            video: Path of an annotated MP4 file.
            events: Path of a table of fixations, blinks, looks and markers.
            format: The column layout of `csv`.
            lsl: Whether to open Lab Streaming Layer outlets.
            opentrack: HOST:PORT of opentrack's UDP input.
            opentrack_gaze: Weight of the eyes' rotation in the pose for opentrack, in [0, 2].
            osc: HOST:PORT of an Open Sound Control receiver.
            smooth: Whether to smooth the gaze in the results, tables and streams.
            duration_s: Maximum duration of each source.
            overwrite: Whether to replace existing output files.

        Returns:
            An iterator with one result per frame. Leaving the loop closes the source and outputs.

        Raises:
            GazeCapsError: If an argument is invalid or, during iteration, if the source or an
                output fails. An unreadable file in a directory is a warning, unless all fail.
        """
        outputs = OutputOptions(
            table=_convert_to_path(csv),
            video=_convert_to_path(video),
            events=_convert_to_path(events),
            lsl=lsl,
            format=format,
            smooth=smooth,
            duration_s=duration_s,
            opentrack=opentrack,
            opentrack_gaze=opentrack_gaze,
            osc=osc,
        )
        results = self._record_source(self._session.fork_session(), str(source), outputs, overwrite)
        _open_iterators.add(results)
        return results

    def start(
        self,
        source: int | str = 0,
        *,
        csv: PathArgument | None = None,
        video: PathArgument | None = None,
        events: PathArgument | None = None,
        lsl: bool = False,
        overwrite: bool = False,
    ) -> "BackgroundTracker":
        """Track the camera or stream `source` on a background thread. Arguments are as in `track`.

        Returns:
            The running tracker, once the first frame has been processed.

        Raises:
            GazeCapsError: If the source or an output cannot be opened.
        """
        # Imported here because it imports scipy, which is slow.
        from gazecaps.app.session.background_tracker import BackgroundTracker

        outputs = OutputOptions(
            table=_convert_to_path(csv),
            video=_convert_to_path(video),
            events=_convert_to_path(events),
            lsl=lsl,
        )
        session = self._session.fork_session()
        results = self._record_source(session, str(source), outputs, overwrite)
        return BackgroundTracker(session, results)

    def learning(self) -> "closing[ClickLearner]":
        """Improve the profile from mouse clicks, for the duration of a `with` block.

        Returns:
            A context manager for a learner. Its `click(x_px, y_px)` pairs the clicked point with
            the latest images passed to `process`.

        Raises:
            GazeCapsError: If the tracker has no profile, or the profile has no samples.
        """
        from gazecaps.app.controller.click_learning import ClickLearner

        profile = self._session.options.profile
        if profile is None:
            raise ProfileError("learning() requires a profile. Use GazeTracker(profile=NAME).")
        learner = ClickLearner(self._session, profile)
        self._session.attach_writer(learner)
        return closing(learner)

    def mark(self, text: str) -> None:
        """Add a marker with `text` to the next frame of each running loop.

        If no loop is running, the marker is added to the next frame that this tracker processes.
        """
        running_sessions = list(self._running_sessions)
        if not running_sessions:
            self._pending_markers.append(str(text))
        for session in running_sessions:
            session.add_marker(str(text))

    def _record_source(
        self, session: Session, source: str, outputs: OutputOptions, overwrite: bool
    ) -> Generator[Result, None, None]:
        """Yield the results for `source`, while writing them to `outputs`."""
        source_names = expand_source_names([source])
        input_paths = [Path(name) for name in source_names if is_file_name(name)]
        outputs.validate_paths(input_paths, overwrite)
        self._transfer_pending_markers(session)
        self._running_sessions.append(session)
        try:
            with lock_outputs(outputs.paths, overwrite), session.record_outputs(outputs):
                yield from _track_sources(session, source_names, outputs)
        finally:
            self._running_sessions.remove(session)

    def _transfer_pending_markers(self, session: Session) -> None:
        while self._pending_markers:
            session.add_marker(self._pending_markers.pop(0))


@atexit.register
def _close_open_iterators() -> None:
    """Close each unfinished `track` iterator, which flushes its buffered rows and markers."""
    for results in list(_open_iterators):
        with suppress(ValueError):  # A daemon thread is executing the generator.
            results.close()


def _track_sources(
    session: Session, source_names: Sequence[str], outputs: OutputOptions
) -> Iterator[Result]:
    """Yield the results of each of `source_names`. Warn on a failure, or raise if all fail."""
    failure_count = 0
    for name in source_names:
        try:
            source = session.open_source(name)
            with closing(session.run(source, outputs.duration_s)) as results:
                yield from map(Result.smoothed, results) if outputs.smooth else results
        except (SourceError, ProfileError) as error:
            failure_count += 1
            if failure_count == len(source_names):
                raise
            warnings.warn(str(error), stacklevel=3)


def _validate_image(image: object) -> None:
    """Raise SourceError unless `image` is a non-empty array of 8-bit BGR values."""
    if not isinstance(image, np.ndarray):
        actual = type(image).__name__
    elif image.dtype != np.uint8 or image.shape[2:] != (3,) or image.size == 0:
        actual = f"shape {image.shape} and dtype {image.dtype}"
    else:
        return
    raise SourceError(f"image must be a height x width x 3 array of 8-bit BGR, got {actual}.")


def _convert_to_path(path: PathArgument | None) -> Path | None:
    return None if path is None else Path(path)
