"""Computes capsule attention, its change when the eyes or the face are masked, and Grad-CAM."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from gazecaps.app.gaze.normalise import CropSpec, compute_crop_centre_mm
from gazecaps.app.geometry import Floats
from gazecaps.app.geometry.head import load_mean_face_mm
from gazecaps.export.checkpoint import Checkpoint
from gazecaps.export.paper.face_batch import FaceBatch
from gazecaps.models.capsules import SelfAttentionRouting

LAYERS = ("primary", "intermediate")
MASKS = ("eyes", "face")
_SINGLE_EYE_HALF_SIZE_MM = (17, 9)
_BOTH_EYES_HALF_SIZE_MM = (55, 14)


@dataclass(frozen=True, slots=True, eq=False)
class LayerAttention:
    """One capsule layer's attention. Arrays are faces x capsules, each row rescaled to [0, 1]."""

    attention: Floats
    differences: Mapping[str, Floats]
    """The absolute change in attention under each of MASKS."""

    def compute_activation_score(self, mask: str) -> Floats:
        """Return each face's activation score (equation 9) for `mask`, one of MASKS."""
        return 1 - np.square(self.attention - self.differences[mask]).mean(1)


@dataclass(frozen=True, slots=True, eq=False)
class Explanation:
    """The predicted gaze, the Grad-CAM map and the capsule attention for a batch of faces."""

    gaze: Floats
    grad_cam: Floats
    layers: Mapping[str, LayerAttention]
    """By the names in LAYERS. Empty for a head without self-attention routing."""


class _ForwardPass(NamedTuple):
    gaze: Tensor
    feature_maps: Tensor
    attention_by_layer: dict[str, Tensor]


def explain_predictions(checkpoint: Checkpoint, faces: FaceBatch) -> Explanation:
    """Run the network on `faces` on the CPU: unmasked, without the eyes, and with only the eyes."""
    network = checkpoint.network.cpu().eval()
    eye_mask = torch.from_numpy(compute_eye_mask(faces.crop))
    unmasked_pass = _run_with_mask(network, faces, torch.ones_like(eye_mask))
    grad_cam = _compute_grad_cam(unmasked_pass, faces.crop)
    with torch.no_grad():
        masked_passes = {
            "eyes": _run_with_mask(network, faces, ~eye_mask),
            "face": _run_with_mask(network, faces, eye_mask),
        }
    layers = {}
    for layer, attention in unmasked_pass.attention_by_layer.items():
        differences = {
            mask: _rescale_to_unit_range(abs(masked_pass.attention_by_layer[layer] - attention))
            for mask, masked_pass in masked_passes.items()
        }
        layers[layer] = LayerAttention(_rescale_to_unit_range(attention), differences)
    return Explanation(unmasked_pass.gaze.detach().numpy(), grad_cam, layers)


def compute_eye_mask(crop: CropSpec) -> Any:
    """Return a boolean image that covers the mean face's eyes in the backbone's input.

    For an eye crop, that input is a single eye, which is half of the crop's width.
    """
    if crop.is_eye_crop:
        width_px = crop.width_px // 2
        half_width_mm, half_height_mm = _SINGLE_EYE_HALF_SIZE_MM
        eyes_above_centre_mm = 0.0
    else:
        width_px = crop.width_px
        half_width_mm, half_height_mm = _BOTH_EYES_HALF_SIZE_MM
        eyes_above_centre_mm = compute_crop_centre_mm(load_mean_face_mm(), crop)[1] + crop.drop_mm
    x_mm = (np.arange(width_px) - (width_px - 1) / 2) / crop.px_per_mm
    y_mm = (np.arange(crop.height_px) - (crop.height_px - 1) / 2) / crop.px_per_mm
    is_eye_row = abs(y_mm + eyes_above_centre_mm) < half_height_mm
    return (abs(x_mm) < half_width_mm) & is_eye_row[:, None]


def _compute_grad_cam(forward_pass: _ForwardPass, crop: CropSpec) -> Floats:
    # A regressor has no class score, so the target is the gaze's angle from straight ahead.
    target = forward_pass.gaze.norm(dim=1).sum()
    (gradients,) = torch.autograd.grad(target, forward_pass.feature_maps)
    channel_weights = gradients.mean((2, 3), keepdim=True)
    heat_maps = (channel_weights * forward_pass.feature_maps).sum(1).relu().detach()
    if crop.is_eye_crop:  # The eyes alternate in the batch, and the second is mirrored.
        heat_maps = torch.cat([heat_maps[::2], heat_maps[1::2].flip(2)], 2)
    return _rescale_to_unit_range(heat_maps)


def _run_with_mask(network: nn.Module, faces: FaceBatch, keep_mask: Tensor) -> _ForwardPass:
    """Run `network` with the standardised pixels outside `keep_mask` set to zero, their mean."""
    inputs = [torch.from_numpy(faces.images)]
    if faces.crop.is_eye_crop:
        inputs.append(torch.as_tensor(faces.head_angles_rad))
        # The eye backbone calls slices of its layers, which bypasses hooks on their container.
        first_layer, *_, last_layer = network.get_submodule("backbone.convolutions").children()
    else:
        first_layer = last_layer = network.get_submodule("resnet")
    feature_maps: list[Tensor] = []
    attention: list[Tensor] = []

    def mask_input(_module: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
        return arguments[0] * keep_mask

    def record_feature_maps(_module: nn.Module, _arguments: object, output: Tensor) -> None:
        feature_maps.append(output)

    def record_attention(routing: SelfAttentionRouting, arguments: tuple[Tensor, ...]) -> None:
        attention.append(routing.compute_attention(*arguments).mean(1).detach())

    with ExitStack() as hooks:
        hooks.enter_context(first_layer.register_forward_pre_hook(mask_input))
        hooks.enter_context(last_layer.register_forward_hook(record_feature_maps))
        for module in network.modules():
            if isinstance(module, SelfAttentionRouting):
                hooks.enter_context(module.register_forward_pre_hook(record_attention))
        outputs = network(*inputs)
    gaze = outputs[0] if faces.crop.is_eye_crop else outputs
    return _ForwardPass(gaze, feature_maps[0], dict(zip(LAYERS, attention, strict=False)))


def _rescale_to_unit_range(values: Tensor) -> Floats:
    """Min-max normalise each batch element."""
    axes = tuple(range(1, values.ndim))
    minimum = values.amin(axes, keepdim=True)
    maximum = values.amax(axes, keepdim=True)
    return ((values - minimum) / (maximum - minimum + 1e-12)).numpy()
