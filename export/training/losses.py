"""Loss terms for `fast`. Gaze tensors contain pitch and yaw in radians."""

import torch
from torch import Tensor
from torch.nn import functional

from gazecaps.export.synthesis.renderer import GazeSampleBatch
from gazecaps.models.fast import AuxiliaryOutputs

_CLOSED_LID_GAP_MM = 1.5
_COVERED_THRESHOLD = 0.7
_PAIR_LOSS_WEIGHT = 0.45


def compute_angular_error_deg(gaze: Tensor, target: Tensor) -> Tensor:
    """Return the angle between `gaze` and `target`, with a finite gradient at zero."""
    pitch_haversine, yaw_haversine = ((gaze - target) / 2).sin().square().unbind(-1)
    haversine = pitch_haversine + gaze[..., 0].cos() * target[..., 0].cos() * yaw_haversine
    return torch.rad2deg(2 * (haversine.clamp(0, 0.999) + 1e-8).sqrt().asin())


def is_gaze_visible(samples: GazeSampleBatch) -> Tensor:
    """Return for each sample whether at least one eye is open and not occluded."""
    is_open = samples.lid_gap_mm > _CLOSED_LID_GAP_MM
    return (is_open & (samples.covered < _COVERED_THRESHOLD)).any(1)


def compute_sample_weights(outputs: AuxiliaryOutputs, samples: GazeSampleBatch) -> Tensor:
    """Return weights that fall as the predicted error rises, and are zero for hidden eyes."""
    return is_gaze_visible(samples) * (6 / outputs.error_deg.detach().clamp(2, 30)).sqrt()


def compute_paired_gaze_loss(gaze: Tensor, target: Tensor, weights: Tensor) -> Tensor:
    """Blend the mean angular error with the difference of the errors within each pair of rows.

    The second term ignores a person's constant bias. It penalises estimates that vary with the
    crop or the camera, and those that underestimate a movement.
    """
    residual = gaze - target
    pair_difference_deg = compute_angular_error_deg(residual[::2], residual[1::2])
    pair_loss = pair_difference_deg * weights[::2].minimum(weights[1::2])
    error_loss = compute_angular_error_deg(gaze, target) * weights
    return error_loss.mean().lerp(pair_loss.mean(), _PAIR_LOSS_WEIGHT)


def compute_auxiliary_loss(
    outputs: AuxiliaryOutputs, gaze: Tensor, samples: GazeSampleBatch
) -> Tensor:
    """Return the loss of all auxiliary `outputs`, given the network's estimate `gaze`."""
    eye_state_loss = compute_eye_state_loss(outputs, samples)
    return eye_state_loss + compute_uncertainty_loss(outputs.error_deg, gaze, samples.gaze).mean()


def compute_eye_state_loss(outputs: AuxiliaryOutputs, samples: GazeSampleBatch) -> Tensor:
    """Return the loss of the eye corners, the iris, the lid gap and the occlusion."""
    visibility = 1 - samples.covered
    point_errors_mm = (outputs.eye_points_mm - samples.eye_points_mm).abs().mean(3)
    iris_visibility = visibility * (samples.lid_gap_mm > _CLOSED_LID_GAP_MM)
    corner_loss = point_errors_mm[..., :2].mean(2) * visibility
    point_loss = corner_loss + point_errors_mm[..., 2] * iris_visibility

    wider_gap_mm = (samples.lid_gap_mm * (samples.covered < _COVERED_THRESHOLD)).amax(1)
    gap_loss = (outputs.lid_gap_mm - wider_gap_mm).abs() * visibility.amax(1)
    # Blinks are rare and must not be missed, so they count twice.
    gap_loss = gap_loss * (1 + (wider_gap_mm < 2 * _CLOSED_LID_GAP_MM))
    occlusion_loss = functional.binary_cross_entropy_with_logits(
        outputs.covered_logit, samples.covered
    )
    return 1.5 * point_loss.mean() + 0.7 * gap_loss.mean() + 3 * occlusion_loss


def compute_uncertainty_loss(predicted_error_deg: Tensor, gaze: Tensor, target: Tensor) -> Tensor:
    """Return each sample's negative log-likelihood under an exponential distribution of errors.

    Its mean is lowest when `predicted_error_deg` equals the mean of the real error.
    """
    error_deg = compute_angular_error_deg(gaze.detach(), target)
    return error_deg / predicted_error_deg + predicted_error_deg.log()


def compute_consistency_loss(
    residual: Tensor, outputs: AuxiliaryOutputs, samples: GazeSampleBatch
) -> Tensor:
    """Return the mean difference between the outputs for two jittered crops of one image.

    Rows come in groups of four: a pair, and then the same pair cropped again. `residual` is the
    gaze minus its target, for the first `len(residual)` samples.
    """
    is_visible, _ = _split_crops(is_gaze_visible(samples)[: len(residual)])
    gaze_loss = compute_angular_error_deg(*_split_crops(residual)) * is_visible
    corner_residual_mm = (outputs.eye_points_mm - samples.eye_points_mm)[:, :, :2].mean(2)
    auxiliary_losses = []
    for values in (corner_residual_mm, outputs.lid_gap_mm, outputs.error_deg.log()):
        first, second = _split_crops(values)
        auxiliary_losses.append((first - second).abs().mean())
    return gaze_loss.mean() + torch.stack(auxiliary_losses).sum()


def _split_crops(values: Tensor) -> tuple[Tensor, ...]:
    """Return the rows of the first crops and those of the second crops."""
    return values.unflatten(0, (-1, 2, 2)).unbind(1)
