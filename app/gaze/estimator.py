"""Estimates gaze from head poses in a frame. A model's metadata selects its estimator."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from time import perf_counter
from typing import Protocol

import numpy as np

from gazecaps.app.gaze.eye_mask import MASKED_EYE_INDEX, mask_other_eye
from gazecaps.app.gaze.model import DEFAULT_MODEL_PATH, GazeModel
from gazecaps.app.gaze.normalise import NormalisedView, compute_crop_centre_mm, normalise_face
from gazecaps.app.geometry import Floats, Image, angles_to_direction
from gazecaps.app.geometry.camera import Camera
from gazecaps.app.geometry.head import Head
from gazecaps.app.geometry.pixels import Pixels
from gazecaps.app.inference.devices import Device
from gazecaps.app.inference.runtime import Tensors
from gazecaps.app.results import EyeChoice, EyeView, Face, Gaze, Result

_MAX_COVERED_LOGIT = -2.5
"""A gaze needs one eye at or below this value, since a wrong gaze is worse than a missing one."""
_MAX_EXPECTED_ERROR_DEG = 35.0
_MAX_CROP_OFFSET_MM = 3.0

HeadAndCamera = tuple[Head, Camera]


@dataclass(frozen=True, slots=True, eq=False)
class EyeState:
    """The eye model's results for one face. Each pair starts with the eye on the image's left."""

    lid_gap_mm: float | None
    """Of the eye that is open wider, or None if both are covered."""
    gaze: Gaze | None
    """None if both eyes are covered, or if the expected error is too large."""
    eyes_cam_mm: Floats
    """The position of each eye, corrected by the network."""
    crop_offset_mm: float
    """The largest horizontal or vertical distance of an eye from the centre of its patch."""
    is_visible: list[bool]
    """Whether each eye is uncovered."""
    iris_disparity_mm: tuple[float, float] | None
    """The difference between the eyes in the iris's offset from the eye's centre, as (x, y).

    None unless both eyes are used and clearly visible.
    """
    view: EyeView


class GazeEstimator(Protocol):
    """Runs a gaze model. It is stateless between calls, so threads and sessions can share it."""

    model: GazeModel
    fingerprint: str
    """Identifies all the networks that the estimator runs."""
    batch_size: int | None
    """The number of frames of a file to pass to `refine_gaze`, or None if any number will do."""

    def normalise_faces(
        self, pixels: Pixels, heads: Sequence[HeadAndCamera]
    ) -> list[NormalisedView]:
        """Return the eye crop of each head in `heads`."""

    def estimate_eye_state(
        self,
        pixels: Pixels,
        heads: Sequence[HeadAndCamera],
        views: Sequence[NormalisedView],
        eye_choices: Sequence[EyeChoice] | None = None,
    ) -> list[EyeState]:
        """Run the eye model on `views`. The tracker needs the results before the next frame.

        `eye_choices` selects the eye that is used for each head. The default is both.
        """

    def refine_gaze(self, results: list[Result]) -> list[Result]:
        """Return `results` with their final gaze. This step can be batched across frames."""

    def predict_from_crops(
        self, eye_crops: Image, head_rad: Floats
    ) -> tuple[Floats | None, Floats | None]:
        """Return the gaze angles and the features for a batch of stored eye crops.

        Each is None if the model cannot compute it from eye crops.
        """


def load_estimator(
    path: Path | None = None, device: Device = "cpu", thread_count: int = 1, batch_size: int = 1
) -> GazeEstimator:
    """Load the model at `path`, or the default one. `GazeModel` describes the other arguments."""
    model = GazeModel(path or DEFAULT_MODEL_PATH, device, thread_count, batch_size)
    return EyeEstimator(model) if model.crop.is_eye_crop else WholeFaceEstimator(model)


@cache
def get_default_estimator() -> GazeEstimator:
    """Return the shared estimator for the default model on the CPU."""
    return load_estimator()


class EyeEstimator:
    """The `GazeEstimator` for an eye model, such as `fast`. A frame's faces form one batch."""

    def __init__(self, model: GazeModel) -> None:
        self.model = model
        self.fingerprint = model.info.fingerprint
        self.batch_size: int | None = None

    def normalise_faces(
        self, pixels: Pixels, heads: Sequence[HeadAndCamera]
    ) -> list[NormalisedView]:
        return [normalise_face(pixels, head, camera, self.model.crop) for head, camera in heads]

    def estimate_eye_state(
        self,
        pixels: Pixels,
        heads: Sequence[HeadAndCamera],
        views: Sequence[NormalisedView],
        eye_choices: Sequence[EyeChoice] | None = None,
    ) -> list[EyeState]:
        states = self._run_network(heads, views) if views else []
        for index, state in enumerate(states):
            head, camera = heads[index]
            view = views[index]
            # Glasses and glare can displace the mesh, so crop again where the network saw the eyes.
            if state.crop_offset_mm > _MAX_CROP_OFFSET_MM:
                head = head.with_eye_positions(state.eyes_cam_mm)
                view = normalise_face(pixels, head, camera, self.model.crop)
                (state,) = self._run_network([(head, camera)], [view])
            if eye_choices and eye_choices[index] != "both":
                state = self._estimate_one_eye(state, (head, camera), view, eye_choices[index])
            states[index] = state
        return states

    def refine_gaze(self, results: list[Result]) -> list[Result]:
        return results

    def predict_from_crops(
        self, eye_crops: Image, head_rad: Floats
    ) -> tuple[Floats | None, Floats | None]:
        outputs = self.model.network(image=eye_crops, head=head_rad.astype(np.float32))
        return outputs["gaze"], outputs.get("features")

    def _estimate_one_eye(
        self, binocular_state: EyeState, head: HeadAndCamera, view: NormalisedView, eye: EyeChoice
    ) -> EyeState:
        """Return `binocular_state` with the gaze, lid gap and view of `eye` alone.

        The positions and visibility of both eyes are kept, because they stabilise the head pose.
        """
        masked_view = mask_other_eye(view, head[0], self.model.crop, eye)
        (state,) = self._run_network([head], [masked_view])
        return replace(
            binocular_state,
            lid_gap_mm=state.lid_gap_mm,
            gaze=state.gaze,
            iris_disparity_mm=None,
            view=replace(state.view, eye=eye),
        )

    def _run_network(
        self, heads: Sequence[HeadAndCamera], views: Sequence[NormalisedView]
    ) -> list[EyeState]:
        outputs = self.model.network(
            image=np.array([view.image for view in views]),
            head=np.array([view.head_angles_rad for view in views], np.float32),
        )
        return [
            _decode_eye_state(outputs, row, heads[row][0], view) for row, view in enumerate(views)
        ]


class WholeFaceEstimator:
    """The `GazeEstimator` for a whole-face model, such as `paper`.

    Such a model outputs only the gaze. The default eye model supplies the rest of the eye state.
    """

    def __init__(self, model: GazeModel) -> None:
        self.model = model
        self._eye_estimator = get_default_estimator()
        self.fingerprint = f"{model.info.fingerprint}+{self._eye_estimator.fingerprint}"
        self.batch_size: int | None = model.batch_size

    def normalise_faces(
        self, pixels: Pixels, heads: Sequence[HeadAndCamera]
    ) -> list[NormalisedView]:
        return self._eye_estimator.normalise_faces(pixels, heads)

    def estimate_eye_state(
        self,
        pixels: Pixels,
        heads: Sequence[HeadAndCamera],
        views: Sequence[NormalisedView],
        eye_choices: Sequence[EyeChoice] | None = None,
    ) -> list[EyeState]:
        return self._eye_estimator.estimate_eye_state(pixels, heads, views, eye_choices)

    def refine_gaze(self, results: list[Result]) -> list[Result]:
        start_s = perf_counter()
        directions_cam = self._predict_directions(results)
        duration_per_frame_s = (perf_counter() - start_s) / max(len(results), 1)
        refined_results = []
        for result in results:
            faces = tuple(
                self._replace_ray(face, directions_cam.get(face)) for face in result.faces
            )
            stage_s = {**result.stage_s, "gaze": result.stage_s["gaze"] + duration_per_frame_s}
            refined_results.append(replace(result, faces=faces, stage_s=stage_s))
        return refined_results

    def predict_from_crops(
        self, eye_crops: Image, head_rad: Floats
    ) -> tuple[Floats | None, Floats | None]:
        _, features = self._eye_estimator.predict_from_crops(eye_crops, head_rad)
        return None, features

    def _predict_directions(self, results: list[Result]) -> dict[Face, Floats]:
        """Return the model's gaze direction, in camera axes, for each face that has a gaze."""
        views = {
            face: self._crop_face(result.frame.pixels, face)
            for result in results
            for face in result.faces
            if face.gaze
        }
        if not views:
            return {}
        outputs = self.model.network(image=np.array([view.image for view in views.values()]))
        return {
            face: _angles_to_camera_direction(angles_rad, view)
            for (face, view), angles_rad in zip(views.items(), outputs["gaze"], strict=True)
        }

    def _crop_face(self, pixels: Pixels, face: Face) -> NormalisedView:
        eye = face.view.eye if face.view else "both"
        eyes_cam_mm = face.eyes_cam_mm.copy()
        if eye != "both":
            # The measured position of an eye moves slightly with its iris, so use the tracker's.
            eyes_cam_mm[MASKED_EYE_INDEX[eye]] = face.head.eyes_cam_mm[MASKED_EYE_INDEX[eye]]
        head = face.head.with_eye_positions(eyes_cam_mm)
        view = normalise_face(pixels, head, face.camera, self.model.crop)
        return mask_other_eye(view, head, self.model.crop, eye)

    def _replace_ray(self, face: Face, direction_cam: Floats | None) -> Face:
        """Return `face` with `direction_cam`, and with the origin that the model was trained on."""
        crop = self.model.crop
        if crop.origin == "crop_centre":
            head = face.head.with_eye_positions(face.eyes_cam_mm)
            centre_mm = compute_crop_centre_mm(head.landmarks_cam_mm, crop)
            face = replace(face, eyes_to_origin_cam_mm=centre_mm - face.origin_cam_mm)
        if face.gaze is None or direction_cam is None:
            return face
        return replace(face, gaze=replace(face.gaze, direction_cam=direction_cam))


def _angles_to_camera_direction(angles_rad: Floats, view: NormalisedView) -> Floats:
    """Convert pitch and yaw in the normalised frame of `view` to a unit vector in camera axes."""
    return angles_to_direction(*angles_rad.tolist()) @ view.norm_from_cam


def _decode_eye_state(outputs: Tensors, row: int, head: Head, view: NormalisedView) -> EyeState:
    """Return the eye state in row `row` of the network's `outputs`.

    It computes with Python floats, which are faster than numpy for so few values.
    """
    covered_logits = outputs["covered_logit"][row].tolist()
    is_visible = [logit < 0 for logit in covered_logits]
    eye_points_mm = outputs["eye_points_mm"][row].tolist()
    offsets_mm = [
        _compute_eye_centre_mm(points_mm) if visible else (0.0, 0.0)
        for points_mm, visible in zip(eye_points_mm, is_visible, strict=True)
    ]

    lid_gap_mm = None
    gaze = None
    if min(covered_logits) <= _MAX_COVERED_LOGIT:
        lid_gap_mm = outputs["lid_gap_mm"].item(row)
        expected_error_deg = outputs["error_deg"].item(row)
        if expected_error_deg <= _MAX_EXPECTED_ERROR_DEG:
            gaze = Gaze(_angles_to_camera_direction(outputs["gaze"][row], view), expected_error_deg)

    iris_disparity_mm = None
    if max(covered_logits) <= _MAX_COVERED_LOGIT:
        iris_disparity_mm = _compute_iris_disparity_mm(eye_points_mm, offsets_mm)

    features = outputs["features"][row] if "features" in outputs else None
    return EyeState(
        lid_gap_mm=lid_gap_mm,
        gaze=gaze,
        eyes_cam_mm=head.eyes_cam_mm + np.array(offsets_mm) @ view.norm_from_cam[:2],
        crop_offset_mm=max(map(math.fabs, (*offsets_mm[0], *offsets_mm[1]))),
        is_visible=is_visible,
        iris_disparity_mm=iris_disparity_mm,
        view=EyeView(view.image, view.norm_from_cam, view.head_angles_rad, features),
    )


def _compute_eye_centre_mm(points_mm: list[list[float]]) -> tuple[float, float]:
    """Return the midpoint of an eye's corners, given its left corner, right corner and iris."""
    left_corner, right_corner, _ = points_mm
    return (left_corner[0] + right_corner[0]) / 2, (left_corner[1] + right_corner[1]) / 2


def _compute_iris_disparity_mm(
    eye_points_mm: list[list[list[float]]], eye_centres_mm: list[tuple[float, float]]
) -> tuple[float, float]:
    """Return the first eye's iris offset from its centre, minus that of the second eye."""
    (*_, first_iris), (*_, second_iris) = eye_points_mm
    first_centre, second_centre = eye_centres_mm
    return (
        (first_iris[0] - first_centre[0]) - (second_iris[0] - second_centre[0]),
        (first_iris[1] - first_centre[1]) - (second_iris[1] - second_centre[1]),
    )
