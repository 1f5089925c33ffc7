"""A person's gaze error, as a linear function of their pose and of the appearance of their eyes."""

import math
from dataclasses import dataclass, replace

import cv2
import numpy as np

from gazecaps.app.calibration.regression import (
    KernelRegression,
    assign_folds,
    select_model,
)
from gazecaps.app.calibration.samples import CalibrationSamples, RowArray
from gazecaps.app.gaze.estimator import GazeEstimator
from gazecaps.app.geometry import Floats, Image, angles_to_direction, direction_to_angles
from gazecaps.app.results import Face

POSE_SIZE = 7
"""The pose vector holds the gaze pitch and yaw, the head pitch and yaw, and the origin in mm."""
_POSE_MARGIN = np.array([*np.radians([1, 1, 10, 10]), 100, 100, 100])
"""How far beyond the calibrated range each pose term is extrapolated."""

# The appearance term has full weight within this multiple of `feature_radius`, and decays with
# the angular distance from the calibrated pose range.
_FULL_WEIGHT_RADII = 1.25
_POSE_DECAY_RAD = math.radians(5)

_MAX_REGRESSION_ROWS = 800
_MAX_COPY_COUNT = 6
_AUGMENTATION_SHIFT_STD_PX = 1.0
_MIN_SCREEN_COVERAGE = 0.6
"""The fraction of each screen axis that the targets of a representative calibration span."""


@dataclass(frozen=True, slots=True, eq=False)
class CrossValidation:
    """The held-out errors of a `PersonalModel`, with one row for each sample."""

    residuals_rad: Floats
    """The label minus the prediction of a model that was fitted without the sample's fold."""
    is_inlier: RowArray
    is_representative: bool
    """Whether the samples cover several postures and most of the screen."""


@dataclass(frozen=True, slots=True, eq=False)
class PersonalModel:
    """Corrects the gaze with an offset, a linear pose term and a linear appearance term."""

    offset_rad: Floats
    pose_range: Floats
    """3 x `POSE_SIZE`: the minimum, mean and maximum of the pose vector."""
    pose_weights: Floats
    """`POSE_SIZE` x 2."""
    mean_features: Floats
    """Empty if cross-validation rejected the appearance term."""
    feature_weights: Floats
    """2 x the number of features."""
    feature_radius: float
    """The 95th percentile of the distance from the samples' features to their mean."""

    @classmethod
    def fit(
        cls,
        samples: CalibrationSamples,
        labels_rad: Floats,
        screen_size_px: tuple[int, int],
        estimator: GazeEstimator,
    ) -> tuple["PersonalModel", CrossValidation]:
        """Fit a model that maps the gaze of `samples` to `labels_rad`, and cross-validate it."""
        groups = _group_rows(samples)
        copy_count = min(max(_MAX_REGRESSION_ROWS // len(samples), 1), _MAX_COPY_COUNT)
        gaze_rad, features = _predict_augmented(samples, groups, copy_count, estimator)

        def average_groups(column: Floats) -> Floats:
            return np.tile([column[rows].mean(axis=0) for rows in groups], (copy_count, 1))

        poses = _build_pose_vector(
            gaze_rad, average_groups(samples.head_rad), average_groups(samples.origin_cam_mm)
        )
        folds = assign_folds(poses[: len(groups), 2:])
        screen_coverage = min(np.ptp(samples.target_px, axis=0) / screen_size_px)
        is_representative = bool(folds.is_by_posture and screen_coverage > _MIN_SCREEN_COVERAGE)

        regression = KernelRegression(poses, features, average_groups(labels_rad) - gaze_rad, folds)
        solution, is_inlier = select_model(regression, is_representative)
        feature_weights = regression.compute_feature_weights(solution)
        min_pose = poses.min(axis=0) - _POSE_MARGIN
        max_pose = poses.max(axis=0) + _POSE_MARGIN
        model = cls(
            offset_rad=regression.compute_offset_rad(solution),
            pose_range=np.array([min_pose, regression.mean_pose, max_pose]),
            pose_weights=regression.compute_pose_weights(solution),
            mean_features=regression.mean_features[: feature_weights.shape[1]],
            feature_weights=feature_weights,
            feature_radius=float(np.percentile(regression.feature_norms, 95)),
        )
        group_indices = np.repeat(np.arange(len(groups)), [len(rows) for rows in groups])
        return model, CrossValidation(
            solution.residuals_rad[group_indices], is_inlier[group_indices], is_representative
        )

    def predict(self, face: Face, direction_cam: Floats) -> Floats:
        """Return the corrected `direction_cam` of `face`, in camera axes.

        Outside the calibrated range, the pose is clamped and the appearance term decays.
        """
        view = face.view
        assert view
        gaze_rad = direction_to_angles(view.norm_from_cam @ direction_cam)
        min_pose, mean_pose, max_pose = self.pose_range
        pose = _build_pose_vector(gaze_rad, view.head_rad, face.origin_cam_mm)
        clamped_pose = np.minimum(np.maximum(pose, min_pose), max_pose)  # Faster than np.clip.
        gaze_rad = gaze_rad + self.offset_rad + (clamped_pose - mean_pose) @ self.pose_weights
        if self.mean_features.size:
            features = view.features
            if features is None:
                features = _extract_pixel_features(view.image)
            pose_excess_rad = math.dist(pose[:4], clamped_pose[:4])
            gaze_rad += self._predict_appearance_term_rad(features, pose_excess_rad)
        return angles_to_direction(*gaze_rad.tolist()) @ view.norm_from_cam

    def add_offset(self, offset_rad: Floats) -> "PersonalModel":
        """Return a copy whose predicted pitch and yaw are greater by `offset_rad`."""
        return replace(self, offset_rad=self.offset_rad + offset_rad)

    def _predict_appearance_term_rad(self, features: Floats, pose_excess_rad: float) -> Floats:
        centred = features - self.mean_features
        squared_distance = float(centred @ centred) + 1e-12
        weight = min((_FULL_WEIGHT_RADII * self.feature_radius) ** 2 / squared_distance, 1.0)
        weight *= math.exp(-((pose_excess_rad / _POSE_DECAY_RAD) ** 2))
        return weight * (self.feature_weights @ centred)


def _build_pose_vector(gaze_rad: Floats, head_rad: Floats, origin_cam_mm: Floats) -> Floats:
    return np.concatenate([gaze_rad, head_rad, origin_cam_mm], axis=-1)


def _extract_pixel_features(eye_image: Image) -> Floats:
    """Return features for a gaze model that outputs none: the band-passed centre of each eye.

    They use the red channel, which screen glare affects least.
    """
    red = eye_image[..., 2].astype(np.float32)
    band_passed = cv2.GaussianBlur(red, (3, 3), 0.7) - cv2.blur(red, (15, 15))
    centres = np.array([eye[13:-13, 10:-10].ravel() for eye in np.hsplit(band_passed, 2)])
    return (centres / (np.linalg.norm(centres, axis=1, keepdims=True) + 1e-6)).ravel()


def _group_rows(samples: CalibrationSamples) -> list[RowArray]:
    """Split each segment into groups of consecutive rows, which the regression averages.

    This limits the size of the kernel matrix, and loses little because the model is linear.
    """
    max_group_size = math.ceil(len(samples) / _MAX_REGRESSION_ROWS)
    groups = []
    for rows in samples.split_segments():
        groups += np.array_split(rows, math.ceil(len(rows) / max_group_size))
    return groups


def _predict_augmented(
    samples: CalibrationSamples, groups: list[RowArray], copy_count: int, estimator: GazeEstimator
) -> tuple[Floats, Floats]:
    """Return the mean gaze and features of each group, for each of `copy_count` copies.

    The first copy has the original crops, and the others have randomly shifted crops.
    """
    rng = np.random.default_rng(0)
    mean_gaze_rad = []
    mean_features = []
    for copy_index in range(copy_count):
        is_original = copy_index == 0
        for rows in groups:
            shifts_px = rng.normal(0, _AUGMENTATION_SHIFT_STD_PX, (len(rows), 2))
            if is_original:
                shifts_px[:] = 0
            images = np.array(list(map(_shift_eye_image, samples.image[rows], shifts_px)))
            gaze_rad, features = estimator.predict_from_crops(images, samples.head_rad[rows])
            if is_original or gaze_rad is None:
                gaze_rad = samples.gaze_rad[rows]
            if features is None:
                features = np.array([_extract_pixel_features(image) for image in images])
            mean_gaze_rad.append(gaze_rad.mean(axis=0))
            mean_features.append(features.mean(axis=0))
    return np.array(mean_gaze_rad, float), np.array(mean_features, np.float32)


def _shift_eye_image(eye_image: Image, shift_px: Floats) -> Image:
    """Shift the left and right halves of `eye_image` separately, by `shift_px` each."""
    size_wh = (eye_image.shape[1] // 2, eye_image.shape[0])
    centre_px = ((np.array(size_wh) - 1) / 2 + shift_px).tolist()
    halves = np.hsplit(eye_image, 2)
    return np.hstack([cv2.getRectSubPix(half, size_wh, centre_px) for half in halves])
