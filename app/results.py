"""The immutable values that the pipeline returns for a frame.

Camera axes are OpenCV's: x to image right, y down, z away from the camera. See `geometry`.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from gazecaps.app.geometry import Floats, Image, direction_to_angles
from gazecaps.app.geometry.camera import Camera
from gazecaps.app.geometry.head import Head
from gazecaps.app.geometry.screen import Screen
from gazecaps.app.sources.frame import Frame

EventKind = Literal["fixation", "blink", "closure"]
EyeChoice = Literal["left", "right", "both"]
"""The eye that the gaze is estimated from. Left and right are the person's, not the image's."""

_HALF_CONFIDENCE_ERROR_DEG = 8.0


@dataclass(frozen=True, slots=True, eq=False)
class Gaze:
    """A gaze direction and its uncertainty."""

    direction_cam: Floats
    """Unit vector from the eyes towards the target, in camera axes."""
    expected_error_deg: float
    """The angular error that the network predicts for its output, before calibration."""

    @property
    def confidence(self) -> float:
        """A score in (0, 1], which is 0.5 when `expected_error_deg` is 8."""
        return 1 / (1 + (self.expected_error_deg / _HALF_CONFIDENCE_ERROR_DEG) ** 2)

    @property
    def pitch_deg(self) -> float:
        """The vertical angle from the camera's axis. Positive is up."""
        return math.degrees(direction_to_angles(self.direction_cam)[0])

    @property
    def yaw_deg(self) -> float:
        """The horizontal angle from the camera's axis. Positive is towards image left."""
        return math.degrees(direction_to_angles(self.direction_cam)[1])


@dataclass(frozen=True, slots=True)
class Event:
    """A fixation, blink or eye closure that is in progress."""

    kind: EventKind
    id: int
    """Counts from 0 in each source. Fixations have one counter; blinks and closures share one."""
    start_s: float
    end_s: float
    """The end so far. It increases on each frame while the event lasts."""


@dataclass(frozen=True, slots=True)
class Marker:
    """A timestamped label that the user or a program set during tracking."""

    text: str
    time_s: float
    """On the same clock as `Frame.time_s`."""


@dataclass(frozen=True, slots=True, eq=False)
class EyeView:
    """The gaze network's inputs for one face, and its intermediate features."""

    image: Image
    """The normalised crop of both eyes."""
    norm_from_cam: Floats
    """Rotation from camera axes to the normalised camera's axes."""
    head_rad: Floats
    """Head pitch and yaw in the normalised camera's axes."""
    features: Floats | None
    """Activations of the early layers, or None if the model does not output them."""
    eye: EyeChoice = "both"


@dataclass(frozen=True, slots=True, eq=False)
class Face:
    """The measurements of one face in one frame."""

    face_id: int
    """Counts from 0 in each source, and is constant while the face is tracked."""
    head: Head
    camera: Camera
    eyes_cam_mm: Floats
    """2 x 3 eye positions. The eye on the image's left comes first."""
    eye_openness: float | None
    """From 0 (closed) to 1 (fully open), or None while both eyes are occluded."""
    blink: bool
    gaze: Gaze | None
    """None while the eyes are closed or occluded, or the expected error is too large."""
    eyes_to_origin_cam_mm: Floats | float = 0.0
    """Offset of the gaze origin from the midpoint of the eyes. It depends on the model."""
    screen: Screen | None = None
    """The screen of the profile that corrected `gaze`."""
    smooth_direction_cam: Floats | None = None
    event: Event | None = None
    """The fixation or blink in progress. A fixation is reported once it has lasted 0.1 s."""
    person: str | None = None
    """The enrolled person's name, if recognition is enabled."""
    view: EyeView | None = None
    uncorrected_cam: Floats | None = None
    """The gaze direction before a profile corrected it."""
    looks_at: str | None = None
    """`camera` or `face N`. None if the target is neither, or is ambiguous."""
    appearance: Floats | None = None
    """The track's latest identity embedding. It is never written to an output."""

    @property
    def cam_from_head(self) -> Floats:
        """3 x 3 rotation from head axes to camera axes."""
        return self.head.cam_from_head

    @property
    def landmarks_px(self) -> Floats:
        """468 x 2 landmarks: the latest mesh, transformed by the current head pose."""
        return self.camera.project_points(self.head.landmarks_cam_mm)

    @property
    def origin_cam_mm(self) -> Floats:
        """The origin of the gaze ray: by default, the midpoint of the eyes."""
        return (self.eyes_cam_mm[0] + self.eyes_cam_mm[1]) / 2 + self.eyes_to_origin_cam_mm

    @property
    def screen_px(self) -> Floats | None:
        """The gaze point on the profile's screen, unclamped. None without a profile or a gaze."""
        if self.screen is None or self.gaze is None:
            return None
        return self.screen.intersect_ray(self.origin_cam_mm, self.gaze.direction_cam)

    def drop_features(self) -> "Face":
        """Return a copy without `view.features`, which account for most of a face's memory."""
        return replace(self, view=self.view and replace(self.view, features=None))

    def smoothed(self) -> "Face":
        """Return a copy whose `gaze` has the smoothed direction, if there is one."""
        if self.gaze is None or self.smooth_direction_cam is None:
            return self
        return replace(self, gaze=Gaze(self.smooth_direction_cam, self.gaze.expected_error_deg))


@dataclass(frozen=True, slots=True, eq=False)
class Result:
    """A frame, and the faces that were measured in it."""

    frame: Frame
    camera: Camera
    faces: tuple[Face, ...]
    """In ascending order of `face_id`."""
    stage_s: Mapping[str, float]
    """The processing time of each pipeline stage, by name."""
    timed_markers: tuple[Marker, ...] = ()
    """The markers that were set since the previous frame."""
    primary_id: int | None = None
    """The `face_id` of the primary user, even while that face is not visible."""

    @property
    def markers(self) -> tuple[str, ...]:
        """The text of each of `timed_markers`."""
        return tuple(marker.text for marker in self.timed_markers)

    @property
    def nearest(self) -> Face | None:
        """The face closest to the camera, or None if there is no face."""
        return min(self.faces, key=lambda face: face.eyes_cam_mm[0, 2], default=None)

    @property
    def primary(self) -> Face | None:
        """The primary user's face, or None while it is not visible."""
        return next((face for face in self.faces if face.face_id == self.primary_id), None)

    def replace_faces(self, faces: Iterable[Face], primary_id: int | None = None) -> "Result":
        """Return a copy with `faces`, and with `primary_id` unless that is None."""
        if primary_id is None:
            primary_id = self.primary_id
        # Runs several times per frame, and the constructor is faster than `dataclasses.replace`.
        return Result(
            self.frame, self.camera, tuple(faces), self.stage_s, self.timed_markers, primary_id
        )

    def smoothed(self) -> "Result":
        """Return a copy in which each face has its smoothed gaze."""
        return self.replace_faces(face.smoothed() for face in self.faces)
