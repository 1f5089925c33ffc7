"""Bayesian linear regression in kernel form, with model selection by cross-validation.

The folds are whole postures where possible, because within one posture nearly any term appears to
reduce the error.
"""

from dataclasses import dataclass

import numpy as np

from gazecaps.app.calibration.samples import RowArray
from gazecaps.app.geometry import Floats

_DEGREE_RAD = np.radians(1.0)

# Standard deviations of the Gaussian priors and of the noise.
_POSE_WEIGHT_STD = np.array([0.15, 0.1, 0.04, 0.04, *[0.002 * _DEGREE_RAD] * 3])
_OFFSET_STD_RAD = 10 * _DEGREE_RAD
_POSTURE_OFFSET_STD_RAD = 0.5 * _DEGREE_RAD
_NOISE_STD_RAD = 1.4 * _DEGREE_RAD

# A candidate with more kinds of terms must reduce the held-out error to this fraction.
_MAX_ERROR_RATIO = 0.97
_MAX_ERROR_RATIO_UNREPRESENTATIVE = 0.7

_POSTURE_SCALE = np.array([4 * _DEGREE_RAD, 4 * _DEGREE_RAD, 25, 25, 40])
"""The unit of distance between postures: head pitch and yaw in radians, and the origin in mm."""
_MIN_POSTURE_DISTANCE = 1.2
_MIN_POSTURE_COUNT = 3
_MAX_POSTURE_COUNT = 10
_MIN_POSTURE_ROWS = 4
_MIN_POSTURE_FRACTION = 0.05
_TIME_FOLD_COUNT = 8

_MIN_OUTLIER_DEG = 6.0
_OUTLIER_MEDIANS = 3.0


@dataclass(frozen=True, slots=True, eq=False)
class ModelCandidate:
    """The terms that a model may use besides the offset."""

    pose_mask: RowArray
    appearance_std_rad: float = 0.0


_CANDIDATES = (
    ModelCandidate(np.zeros(7, int)),
    ModelCandidate(np.array([1, 1, 0, 0, 0, 0, 0])),
    ModelCandidate(np.ones(7, int), 2.5 * _DEGREE_RAD),
    ModelCandidate(np.ones(7, int), 6.0 * _DEGREE_RAD),
)
"""In order of complexity: an offset, then gaze gains, then head pose and appearance."""


@dataclass(frozen=True, slots=True, eq=False)
class FoldAssignment:
    """The cross-validation fold of each original row."""

    fold_ids: RowArray
    is_by_posture: bool
    """False if there are too few postures, in which case the folds are consecutive in time."""


@dataclass(frozen=True, slots=True, eq=False)
class RegressionSolution:
    """The fit of one candidate."""

    candidate: ModelCandidate
    rows: RowArray
    """The indices of the rows that were fitted."""
    dual_weights: Floats
    residuals_rad: Floats
    """The leave-one-fold-out residual of each original row. Zero if the row was not fitted."""


class KernelRegression:
    """Regresses `errors_rad` on `poses` and `features`.

    Each array holds the original rows, followed by any number of augmented copies of them.
    """

    def __init__(
        self, poses: Floats, features: Floats, errors_rad: Floats, folds: FoldAssignment
    ) -> None:
        self._original_count = len(folds.fold_ids)
        self._copy_count = len(poses) // self._original_count
        self._errors_rad = errors_rad
        self._fold_ids = np.tile(folds.fold_ids, self._copy_count)
        self._posture_variance = _POSTURE_OFFSET_STD_RAD**2 if folds.is_by_posture else 0.0

        self.mean_pose = poses.mean(axis=0)
        self._centred_poses = poses - self.mean_pose
        self.mean_features = features.mean(axis=0)
        self._centred_features = features - self.mean_features
        self._feature_gram = self._centred_features @ self._centred_features.T
        self.feature_norms = np.sqrt(self._feature_gram.diagonal())
        self._feature_scale = float(self.feature_norms.mean()) + 1e-9

    @property
    def original_errors_rad(self) -> Floats:
        return self._errors_rad[: self._original_count]

    def solve_candidate(self, candidate: ModelCandidate, is_inlier: RowArray) -> RegressionSolution:
        """Fit `candidate` to the original rows that `is_inlier` selects, and to their copies."""
        rows = np.flatnonzero(np.tile(is_inlier, self._copy_count))
        inverse_kernel = np.linalg.inv(self._build_kernel(candidate, rows))
        dual_weights = inverse_kernel @ self._errors_rad[rows]

        # The inverse kernel gives each fold's held-out residuals in closed form, with no refit.
        residuals_rad = np.zeros_like(self._errors_rad)
        fold_ids = self._fold_ids[rows]
        for fold_id in np.unique(fold_ids):
            fold = np.flatnonzero(fold_ids == fold_id)
            block = inverse_kernel[np.ix_(fold, fold)]
            residuals_rad[rows[fold]] = np.linalg.solve(block, dual_weights[fold])
        return RegressionSolution(
            candidate, rows, dual_weights, residuals_rad[: self._original_count]
        )

    def compute_offset_rad(self, solution: RegressionSolution) -> Floats:
        return _OFFSET_STD_RAD**2 * solution.dual_weights.sum(axis=0)

    def compute_pose_weights(self, solution: RegressionSolution) -> Floats:
        variances = (_POSE_WEIGHT_STD * solution.candidate.pose_mask) ** 2
        return (self._centred_poses[solution.rows] * variances).T @ solution.dual_weights

    def compute_feature_weights(self, solution: RegressionSolution) -> Floats:
        """Return 2 x the number of features, or 2 x 0 if there is no appearance term."""
        if not solution.candidate.appearance_std_rad:
            return np.zeros((2, 0), np.float32)
        dual_weights = np.zeros((len(self._centred_features), 2), np.float32)
        dual_weights[solution.rows] = solution.dual_weights
        variance = np.float32(self._compute_feature_variance(solution.candidate))
        return variance * (dual_weights.T @ self._centred_features)

    def _compute_feature_variance(self, candidate: ModelCandidate) -> float:
        return (candidate.appearance_std_rad / self._feature_scale) ** 2

    def _build_kernel(self, candidate: ModelCandidate, rows: RowArray) -> Floats:
        """Return the prior covariance of the errors at `rows`, including the noise."""
        scaled_poses = self._centred_poses[rows] * _POSE_WEIGHT_STD * candidate.pose_mask
        fold_ids = self._fold_ids[rows]
        kernel = scaled_poses @ scaled_poses.T
        kernel += self._compute_feature_variance(candidate) * self._feature_gram[np.ix_(rows, rows)]
        kernel += _OFFSET_STD_RAD**2 + self._posture_variance * (fold_ids[:, None] == fold_ids)
        kernel[np.diag_indices(len(rows))] += _NOISE_STD_RAD**2
        return kernel


def select_model(
    regression: KernelRegression, is_representative: bool
) -> tuple[RegressionSolution, RowArray]:
    """Return the best candidate's solution, and whether each original row is an inlier.

    Outliers are rejected twice: by their raw error, and then by their held-out residual.
    """
    max_error_ratio = _MAX_ERROR_RATIO if is_representative else _MAX_ERROR_RATIO_UNREPRESENTATIVE
    is_inlier = _find_inliers(regression.original_errors_rad, 2 * _MIN_OUTLIER_DEG)
    solution = _select_candidate(regression, is_inlier, max_error_ratio)

    remains_inlier = _find_inliers(solution.residuals_rad[is_inlier], _MIN_OUTLIER_DEG)
    if not remains_inlier.all():
        is_inlier[np.flatnonzero(is_inlier)] = remains_inlier
        solution = _select_candidate(regression, is_inlier, max_error_ratio)
    return solution, is_inlier


def assign_folds(postures: Floats) -> FoldAssignment:
    """Cluster rows of head pitch, head yaw and origin by farthest-point sampling."""
    points = postures / _POSTURE_SCALE
    centres = points[:1]
    distances = np.linalg.norm(points[:, None] - centres, axis=2)
    while len(centres) < _MAX_POSTURE_COUNT:
        nearest_distances = distances.min(axis=1)
        # A percentile instead of the maximum, so that an isolated row does not become a centre.
        far_distance = np.percentile(nearest_distances, 96, method="lower")
        if far_distance < _MIN_POSTURE_DISTANCE:
            break
        centres = np.vstack([centres, points[nearest_distances == far_distance][:1]])
        distances = np.linalg.norm(points[:, None] - centres, axis=2)

    fold_ids = distances.argmin(axis=1)
    min_row_count = max(_MIN_POSTURE_FRACTION * len(points), _MIN_POSTURE_ROWS)
    posture_count = (np.bincount(fold_ids) >= min_row_count).sum()
    if posture_count >= _MIN_POSTURE_COUNT:
        return FoldAssignment(fold_ids, is_by_posture=True)
    time_fold_ids = np.arange(len(points)) * _TIME_FOLD_COUNT // len(points)
    return FoldAssignment(time_fold_ids, is_by_posture=False)


def _select_candidate(
    regression: KernelRegression, is_inlier: RowArray, max_error_ratio: float
) -> RegressionSolution:
    """Return the solution with the lowest held-out error, preferring fewer kinds of terms."""

    def compute_error_rad(solution: RegressionSolution) -> float:
        return float(np.linalg.norm(solution.residuals_rad[is_inlier], axis=1).mean())

    best = regression.solve_candidate(_CANDIDATES[0], is_inlier)
    for candidate in _CANDIDATES[1:]:
        solution = regression.solve_candidate(candidate, is_inlier)
        has_same_terms = np.array_equal(candidate.pose_mask, best.candidate.pose_mask)
        required_ratio = 1.0 if has_same_terms else max_error_ratio
        if compute_error_rad(solution) < required_ratio * compute_error_rad(best):
            best = solution
    return best


def _find_inliers(errors_rad: Floats, min_threshold_deg: float) -> RowArray:
    """Return whether each row is near the median. At an outlier, the person looked elsewhere."""
    deviations_rad = np.linalg.norm(errors_rad - np.median(errors_rad, axis=0), axis=1)
    threshold_rad = max(
        min_threshold_deg * _DEGREE_RAD, _OUTLIER_MEDIANS * float(np.median(deviations_rad))
    )
    return deviations_rad <= threshold_rad
