"""Scores the whole pipeline, and calibration, on uncropped frames with 3D gaze targets."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from tqdm import tqdm

from gazecaps.app.calibration.fitting import CalibrationContext, fit_profile
from gazecaps.app.calibration.profile import Display, Profile
from gazecaps.app.calibration.samples import CalibrationSamples
from gazecaps.app.errors import CalibrationError
from gazecaps.app.geometry import (
    Floats,
    compute_angle_between_deg,
    compute_angular_errors_deg,
    direction_to_angles,
)
from gazecaps.app.geometry.camera import CalibratedLens, Camera
from gazecaps.app.geometry.sampling import select_evenly_spaced_indices
from gazecaps.app.geometry.screen import Screen
from gazecaps.app.results import Face, Result
from gazecaps.app.session.session import Session
from gazecaps.app.sources.frame import Frame
from gazecaps.app.sources.image_io import read_image
from gazecaps.export.evaluation.metrics import (
    GazeRay,
    compute_optional_mean,
    compute_slopes,
    get_gaze_ray,
)


@dataclass(frozen=True, slots=True, eq=False)
class TargetFrame:
    """An image of a person who looks at a known point."""

    image_path: Path
    day: str
    target_px: Floats
    """From the screen's top left corner. It may lie outside the screen."""
    target_cam_mm: Floats


@dataclass(frozen=True, slots=True, eq=False)
class PersonRecording:
    """One person's frames in recording order, with their measured camera and screen."""

    person: str
    camera: Camera
    frames: Sequence[TargetFrame]
    screen: Screen | None = None
    """Needed only to score calibration."""


@dataclass(frozen=True, slots=True)
class CalibrationProtocol:
    """Parameters that split a person's frames into calibration and test sets."""

    frame_count: int
    days: Literal["one", "all"]
    """With "one", the frames come from a single day, and only other days are tested."""


@dataclass(frozen=True, slots=True)
class RecordingScore:
    """The metrics of one person, or their mean. The field names are the keys of `--json`.

    A metric is None if it was not requested, or if no frame was available for it.
    """

    frames: int
    with_gaze: int
    uncalibrated_deg: float | None = None
    offset_removed_deg: float | None = None
    """The error after subtracting the person's mean error in pitch and in yaw."""
    pitch_offset_deg: float | None = None
    yaw_offset_deg: float | None = None
    pitch_slope: float | None = None
    yaw_slope: float | None = None
    calibration_frames: int = 0
    calibration_test_frames: int = 0
    calibrated_deg: float | None = None
    reported_deg: float | None = None
    """The accuracy that the calibration reports to its user."""


_FrameAndFace = tuple[TargetFrame, Face]


def score_recording(
    recording: PersonRecording, session: Session, protocol: CalibrationProtocol | None = None
) -> RecordingScore:
    """Score the pipeline of `session` on `recording`, and its calibration if `protocol` is given.

    If the calibration fails, `session.on_warning` receives the reason and its metrics are None.
    """
    faces = [result.nearest for result in process_recording(recording, session)]
    score = score_rays(recording.frames, [get_gaze_ray(face) for face in faces])
    if protocol is None:
        return score
    try:
        return replace(score, **_score_calibration(recording, faces, session, protocol))
    except CalibrationError as error:
        session.on_warning(f"{recording.person} has no calibrated error: {error}")
        return score


def process_recording(recording: PersonRecording, session: Session) -> Iterator[Result]:
    """Process each frame as a still, with the person's camera unless `session` has a lens."""
    lens = session.options.lens or CalibratedLens(recording.camera, None)
    person_session = session.fork_session(lens=lens)
    for frame in tqdm(
        recording.frames, recording.person, unit=" frames", disable=None, leave=False
    ):
        image = read_image(frame.image_path)
        yield person_session.process_frame(Frame(image, str(frame.image_path), still=True))


def score_rays(frames: Sequence[TargetFrame], rays: Sequence[GazeRay | None]) -> RecordingScore:
    """Score one person's `rays`, each against the line from its own origin to its target."""
    pairs = [(frame, ray) for frame, ray in zip(frames, rays, strict=True) if ray]
    if not pairs:
        return RecordingScore(frames=len(frames), with_gaze=0)
    true_directions = np.array([frame.target_cam_mm - ray.origin_cam_mm for frame, ray in pairs])
    true_rad = direction_to_angles(true_directions)
    estimated_rad = direction_to_angles(np.array([ray.direction_cam for _, ray in pairs]))
    offset_rad = (estimated_rad - true_rad).mean(0)
    errors_deg = compute_angular_errors_deg(estimated_rad, true_rad)
    residual_errors_deg = compute_angular_errors_deg(estimated_rad - offset_rad, true_rad)
    pitch_offset_deg, yaw_offset_deg = np.degrees(offset_rad).tolist()
    pitch_slope, yaw_slope = compute_slopes([ray for _, ray in pairs], true_directions)
    return RecordingScore(
        frames=len(frames),
        with_gaze=len(pairs),
        uncalibrated_deg=float(errors_deg.mean()),
        offset_removed_deg=float(residual_errors_deg.mean()),
        pitch_offset_deg=pitch_offset_deg,
        yaw_offset_deg=yaw_offset_deg,
        pitch_slope=pitch_slope,
        yaw_slope=yaw_slope,
    )


def average_recording_scores(scores: Sequence[RecordingScore]) -> RecordingScore:
    """Sum the frame counts, and average the other metrics with equal weight for each person."""
    combined: dict[str, Any] = {}
    for field in fields(RecordingScore):
        values = [getattr(score, field.name) for score in scores]
        combined[field.name] = sum(values) if field.type is int else compute_optional_mean(values)
    return RecordingScore(**combined)


def split_calibration_frames(
    frames: Sequence[TargetFrame], protocol: CalibrationProtocol
) -> tuple[list[int], list[int]]:
    """Return the indices of the calibration frames and of the test frames.

    Calibration frames are evenly spaced over all days, or over the day with the most frames. There
    are fewer than `protocol.frame_count` if that day has fewer.
    """
    candidates = list(range(len(frames)))
    if protocol.days == "one" and frames:
        ((day, _),) = Counter(frame.day for frame in frames).most_common(1)
        candidates = [index for index in candidates if frames[index].day == day]
    positions = select_evenly_spaced_indices(len(candidates), protocol.frame_count)
    calibration_indices = [candidates[position] for position in positions]
    excluded = set(candidates if protocol.days == "one" else calibration_indices)
    return calibration_indices, [index for index in range(len(frames)) if index not in excluded]


def _score_calibration(
    recording: PersonRecording,
    faces: Sequence[Face | None],
    session: Session,
    protocol: CalibrationProtocol,
) -> dict[str, Any]:
    """Calibrate as `calibrate --from` does, and return the calibration fields of the score."""
    screen = recording.screen
    assert screen, "calibration needs the recording's screen"
    # An evaluation list may repeat an image, which must not be in both sets.
    usable_by_path = {
        frame.image_path: (frame, face)
        for frame, face in zip(recording.frames, faces, strict=True)
        if face and face.gaze and _is_on_screen(frame.target_px, screen)
    }
    usable = [usable_by_path[path] for path in sorted(usable_by_path)]
    calibration_indices, test_indices = split_calibration_frames(
        [frame for frame, _ in usable], protocol
    )
    if not test_indices:
        raise CalibrationError(
            f"none of the {len(usable)} usable frames is left for the test set with "
            f"--calibration-frames {protocol.frame_count} and --calibration-days {protocol.days}."
        )
    profile = _fit_profile([usable[index] for index in calibration_indices], screen, session)
    if len(calibration_indices) < protocol.frame_count:
        session.on_warning(
            f"{recording.person} was calibrated on {len(calibration_indices)} frames instead of "
            f"{protocol.frame_count}, because no day has more."
        )
    errors_deg = [_compute_screen_error_deg(*usable[i], profile, screen) for i in test_indices]
    return {
        "calibration_frames": len(calibration_indices),
        "calibration_test_frames": sum(error is not None for error in errors_deg),
        "calibrated_deg": compute_optional_mean(errors_deg),
        "reported_deg": profile.quality.accuracy_deg,
    }


def _is_on_screen(point_px: Floats, screen: Screen) -> bool:
    return bool(((point_px >= 0) & (point_px <= screen.size_px)).all())


def _fit_profile(pairs: Sequence[_FrameAndFace], screen: Screen, session: Session) -> Profile:
    """Fit a profile with the size of `screen` as a prior, and an estimated screen pose."""
    faces = [face for _, face in pairs]
    targets_px = np.array([frame.target_px for frame, _ in pairs])
    samples = CalibrationSamples.from_faces(faces, targets_px, np.arange(len(pairs)))
    width_mm, height_mm = (np.linalg.norm(screen.steps_cam_mm, axis=1) * screen.size_px).tolist()
    context = CalibrationContext(
        name="",
        device="",
        lens=CalibratedLens(faces[0].camera, None),
        display=Display("", screen.size_px, (width_mm, height_mm)),
    )
    return fit_profile(samples, context, session.estimator).profile


def _compute_screen_error_deg(
    frame: TargetFrame, face: Face, profile: Profile, true_screen: Screen
) -> float | None:
    """Return the visual angle between the predicted pixel and the target, both on `true_screen`.

    Return None if the calibrated gaze points away from the screen's plane.
    """
    predicted_px = profile.correct_face(face).screen_px
    if predicted_px is None:
        return None
    predicted_direction = true_screen.pixels_to_cam_mm(predicted_px) - face.origin_cam_mm
    true_direction = frame.target_cam_mm - face.origin_cam_mm
    return float(compute_angle_between_deg(predicted_direction, true_direction))
