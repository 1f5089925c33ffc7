"""Computes the uncalibrated error and the screen error of gaze estimates on a label table."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from gazecaps.app.geometry import Floats, Image, compute_angle_between_deg, direction_to_angles
from gazecaps.app.geometry.camera import FieldOfView
from gazecaps.app.geometry.sampling import select_evenly_spaced_indices
from gazecaps.app.pipeline import Pipeline
from gazecaps.app.results import Face
from gazecaps.app.sources.frame import Frame
from gazecaps.export.evaluation.labels import GazeLabel

_AFFINE_FIT_FRAME_COUNT = 16


@dataclass(frozen=True, slots=True, eq=False)
class GazeRay:
    """An estimated gaze in camera axes, from this project's model or from another."""

    origin_cam_mm: Floats
    direction_cam: Floats
    confidence: float | None = None


LabelledRay = tuple[GazeLabel, GazeRay | None]
"""A frame's label and its estimate, which is None if the frame gave no gaze."""


@dataclass(frozen=True, slots=True)
class GazeScore:
    """The metrics of one person, or their mean. The field names are the keys of `--json`."""

    frames: int
    with_gaze: int
    uncalibrated_deg: float | None
    screen_percent: float | None


def estimate_nearest_face(pipeline: Pipeline, image: Image, fov_deg: float | None) -> Face | None:
    """Process `image` as a still, and return its nearest face. `fov_deg` overrides the lens."""
    if fov_deg:
        pipeline = Pipeline(pipeline.estimator, FieldOfView(fov_deg))
    return pipeline(Frame(image, still=True)).nearest


def get_gaze_ray(face: Face | None) -> GazeRay | None:
    """Return the gaze ray of `face`, or None if there is no face or no gaze."""
    if face is None or face.gaze is None:
        return None
    return GazeRay(face.origin_cam_mm, face.gaze.direction_cam, face.gaze.confidence)


def score_people(labelled_rays: Iterable[LabelledRay]) -> dict[str, GazeScore]:
    """Return the score of each person, in order of first occurrence."""
    rays_by_person = _group_rays(labelled_rays, lambda label: label.person)
    return {person: _score_person(rays) for person, rays in rays_by_person.items()}


def average_scores(scores: Sequence[GazeScore]) -> GazeScore:
    """Sum the frame counts, and average the errors with equal weight for each person."""
    return GazeScore(
        frames=sum(score.frames for score in scores),
        with_gaze=sum(score.with_gaze for score in scores),
        uncalibrated_deg=compute_optional_mean(score.uncalibrated_deg for score in scores),
        screen_percent=compute_optional_mean(score.screen_percent for score in scores),
    )


def compute_ray_error_deg(label: GazeLabel, ray: GazeRay) -> float | None:
    """Return the angle between `ray` and the true gaze, or None if `label` does not define one."""
    true_direction = label.compute_true_direction(ray.origin_cam_mm)
    if true_direction is None:
        return None
    return float(compute_angle_between_deg(ray.direction_cam, true_direction))


def compute_slopes(rays: Sequence[GazeRay], true_directions_cam: Floats) -> list[float | None]:
    """Return the least-squares slope of estimated against true angle, for pitch and for yaw.

    Angles are relative to the line from the eyes to the camera, so that head translation does not
    count as gaze. A slope is None if the true angle does not vary.
    """
    camera_angles = direction_to_angles(-np.array([ray.origin_cam_mm for ray in rays]))
    estimated_directions = np.array([ray.direction_cam for ray in rays])
    estimated_angles = direction_to_angles(estimated_directions) - camera_angles
    true_angles = direction_to_angles(true_directions_cam) - camera_angles
    return [
        float(np.polyfit(true, estimated, 1)[0]) if np.ptp(true) > 0 else None
        for true, estimated in zip(true_angles.T, estimated_angles.T, strict=True)
    ]


def compute_optional_mean(values: Iterable[float | None]) -> float | None:
    """Return the mean of the values that are not None, or None if there are none."""
    numbers = [value for value in values if value is not None]
    return sum(numbers) / len(numbers) if numbers else None


def _score_person(labelled_rays: Sequence[LabelledRay]) -> GazeScore:
    errors_deg = [compute_ray_error_deg(label, ray) for label, ray in labelled_rays if ray]
    runs = _group_rays(labelled_rays, lambda label: label.run).values()
    return GazeScore(
        frames=len(labelled_rays),
        with_gaze=len(errors_deg),
        uncalibrated_deg=compute_optional_mean(errors_deg),
        screen_percent=compute_optional_mean(map(_compute_screen_error_percent, runs)),
    )


def _compute_screen_error_percent(run: Sequence[LabelledRay]) -> float | None:
    """Return the median screen error of `run` in percent of the screen's width.

    An affine map from the plane z = 0 to the screen is fitted on 16 evenly spaced frames, and
    tested on the others. Return None if there are no others.
    """
    usable = [(label, ray) for label, ray in run if ray and label.screen_point is not None]
    if len(usable) <= _AFFINE_FIT_FRAME_COUNT:
        return None
    origins = np.array([ray.origin_cam_mm for _, ray in usable])
    directions = np.array([ray.direction_cam for _, ray in usable])
    targets = np.array([label.screen_point for label, _ in usable])
    intersections = origins - directions * (origins[:, 2:] / directions[:, 2:])
    intersections[:, 2] = 1  # Homogeneous coordinates.
    fit_rows = select_evenly_spaced_indices(len(usable), _AFFINE_FIT_FRAME_COUNT)
    affine = np.linalg.lstsq(intersections[fit_rows], targets[fit_rows])[0]
    errors = np.linalg.norm(intersections @ affine - targets, axis=1)
    return 100 * float(np.median(np.delete(errors, fit_rows)))


def _group_rays(
    labelled_rays: Iterable[LabelledRay], get_key: Callable[[GazeLabel], str]
) -> dict[str, list[LabelledRay]]:
    groups = defaultdict(list)
    for label, ray in labelled_rays:
        groups[get_key(label)].append((label, ray))
    return groups
