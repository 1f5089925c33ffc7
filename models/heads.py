"""The capsule head and the paper's three baselines. Each maps 256 features to pitch and yaw."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from gazecaps.models.capsules import CapsuleHead, DynamicRouting, SelfAttentionRouting

_FEATURES = CapsuleHead.FEATURES
_TOKEN_COUNT = 8
_TOKEN_WIDTH = 32
_LAYER_COUNT = 6


class TransformerHead(nn.Module):
    """Six encoder layers over eight tokens, sized to have the capsule head's parameter count."""

    def __init__(self) -> None:
        super().__init__()
        self.place = nn.Parameter(0.02 * torch.randn(_TOKEN_COUNT, _TOKEN_WIDTH))
        """The positional embedding. Its name is a checkpoint key."""
        self.layers = nn.Sequential(*(_build_encoder_layer() for _ in range(_LAYER_COUNT)))
        self.to_gaze = nn.Linear(_TOKEN_WIDTH, 2)

    def forward(self, features: Tensor) -> Tensor:
        """Return pitch and yaw in radians."""
        tokens = features.unflatten(1, (_TOKEN_COUNT, _TOKEN_WIDTH)) + self.place
        return self.to_gaze(self.layers(tokens).mean(1))


def _build_encoder_layer() -> nn.Module:
    return nn.TransformerEncoderLayer(
        _TOKEN_WIDTH, nhead=4, dim_feedforward=102, dropout=0.0, batch_first=True, norm_first=True
    )


HEADS: dict[str, Callable[[], nn.Module]] = {
    "mlp": lambda: nn.Sequential(
        nn.Linear(_FEATURES, _FEATURES), nn.ReLU(), nn.Linear(_FEATURES, 2)
    ),
    "transformer": TransformerHead,
    "dynamic": lambda: CapsuleHead(DynamicRouting),
    "capsules": lambda: CapsuleHead(SelfAttentionRouting),
}
"""The factory of each head, in the order of the paper's Table 2."""
