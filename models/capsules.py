"""Capsule layers. Equation numbers are those of Wang et al. 2023, "GazeCaps"."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

type RoutingFactory = Callable[[int, int, int, int], nn.Module]
"""Builds a routing layer from `capsules_in`, `dim_in`, `capsules_out` and `dim_out`."""

_ROUTING_ITERATIONS = 3
# Dynamic routing works on groups of this many values a sample, which fit a CPU cache.
_GROUP_VALUE_COUNT = 16_384


def squash_capsules(capsules: Tensor) -> Tensor:
    """Scale each of `capsules` to a length below one, keeping its direction (equation 1)."""
    squared_length = capsules.square().sum(-1, keepdim=True)
    return capsules * (squared_length + 1e-12).sqrt() / (1 + squared_length)


class SelfAttentionRouting(nn.Module):
    """Equations 5 to 7, with one attention head for each output capsule.

    The paper sums over the input capsules. This takes their mean, which differs by a constant
    factor and keeps the following squash out of saturation at the start of training.
    """

    def __init__(self, capsules_in: int, dim_in: int, capsules_out: int, dim_out: int) -> None:
        super().__init__()
        # The heads start correlated. Independent ones cancel in the next mean, and learn slowly.
        shared = torch.randn(dim_in, dim_out)
        independent = torch.randn(capsules_out, dim_in, dim_out)
        self.weight = nn.Parameter((shared + independent) / dim_in**0.5)

    def forward(self, capsules: Tensor) -> Tensor:
        """Map batch x `capsules_in` x `dim_in` to batch x `capsules_out` x `dim_out`."""
        pooled = self.compute_attention(capsules) @ capsules
        return (pooled[..., None] * self.weight).sum(2)

    def compute_attention(self, capsules: Tensor) -> Tensor:
        """Return the column means of each head's matrix A: batch x capsules out x capsules in."""
        # U = VW, so UU' = V(WW')V' and AU = (AV)W: attention runs in the smaller input dimension.
        head_count, dim_in, dim_out = self.weight.shape
        capsule_count = capsules.shape[1]
        gram = (self.weight @ self.weight.mT / dim_out**0.5).transpose(0, 1).flatten(1)
        queries = (capsules @ gram).reshape(-1, capsule_count * head_count, dim_in)
        attention = (queries @ capsules.mT).softmax(2)
        attention = attention.reshape(-1, capsule_count, head_count * capsule_count)
        mean_weights = self.weight.new_full((1, capsule_count), 1 / capsule_count)
        return (mean_weights @ attention).reshape(-1, head_count, capsule_count)


class DynamicRouting(nn.Module):
    """Routing by agreement (Sabour et al. 2017, and equation 2), without the last squash.

    The predictions W u would take gigabytes in a face network, so they are never formed:
    sum(c W u) is W (c u), and (W u) . v is u . (W' v).
    """

    def __init__(self, capsules_in: int, dim_in: int, capsules_out: int, dim_out: int) -> None:
        super().__init__()
        self.capsules_out = capsules_out
        # Couplings start at 1 / capsules_out. This deviation gives outputs of about unit length.
        std = capsules_out / (capsules_in * dim_in * dim_out) ** 0.5
        self.weight = nn.Parameter(std * torch.randn(capsules_in, dim_in, capsules_out * dim_out))

    def forward(self, capsules: Tensor) -> Tensor:
        """Map batch x `capsules_in` x `dim_in` to batch x `capsules_out` x `dim_out`."""
        inputs = capsules.mT.contiguous()
        weight_groups = self._split_weights()
        with torch.no_grad():
            uniform_sums = torch.cat([inputs.flatten(1) @ weights.mT for weights in weight_groups])
            logits = _compute_agreement(uniform_sums / self.capsules_out, inputs, weight_groups)
            for _ in range(_ROUTING_ITERATIONS - 2):
                outputs = _sum_predictions(logits, inputs, weight_groups)
                logits = logits + _compute_agreement(outputs, inputs, weight_groups)
        return _sum_predictions(logits, inputs, weight_groups).transpose(0, 1)

    def _split_weights(self) -> Sequence[Tensor]:
        """Return groups of output capsule x `dim_out` x (`dim_in` * `capsules_in`)."""
        weights = self.weight.unflatten(2, (self.capsules_out, -1)).permute(2, 3, 1, 0).flatten(2)
        if torch.compiler.is_exporting():
            group_size = len(weights)
        else:
            group_size = max(_GROUP_VALUE_COUNT // weights.shape[2], 1)
        return weights.contiguous().split(group_size)


def _sum_predictions(logits: Tensor, inputs: Tensor, weight_groups: Sequence[Tensor]) -> Tensor:
    """Return the predictions, summed with the couplings of `logits`: capsule x batch x dim."""
    coupling_groups = logits.softmax(0).split(len(weight_groups[0]))
    sums = [
        (couplings[:, :, None] * inputs).flatten(2) @ weights.mT
        for couplings, weights in zip(coupling_groups, weight_groups, strict=True)
    ]
    return torch.cat(sums)


def _compute_agreement(outputs: Tensor, inputs: Tensor, weight_groups: Sequence[Tensor]) -> Tensor:
    """Return each prediction's dot product with its squashed output: out x batch x in."""
    output_groups = squash_capsules(outputs).split(len(weight_groups[0]))
    agreements = [
        ((group @ weights).unflatten(2, inputs.shape[1:]) * inputs).sum(2)
        for group, weights in zip(output_groups, weight_groups, strict=True)
    ]
    return torch.cat(agreements)


class CapsuleHead(nn.Module):
    """Maps 256 features to 64 primary 4-D capsules, 32 8-D ones, and one of pitch and yaw."""

    FEATURES = 256

    def __init__(self, routing: RoutingFactory = SelfAttentionRouting) -> None:
        super().__init__()
        # On a 1x1 feature map, the convolution of equation 3 is a linear layer.
        self.primary = nn.Linear(self.FEATURES, 64 * 4)
        self.to_intermediate = routing(64, 4, 32, 8)
        self.to_gaze = routing(32, 8, 1, 2)

    def compute_capsules(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the primary and the intermediate capsules for `features`."""
        primary = self.primary(features).relu().unflatten(1, (64, 4))
        return primary, squash_capsules(self.to_intermediate(primary))

    def forward(self, features: Tensor) -> Tensor:
        """Return pitch and yaw in radians."""
        _, intermediate = self.compute_capsules(features)
        return self.to_gaze(intermediate)[:, 0]
