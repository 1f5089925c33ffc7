"""Small capsule networks on frontal face images: a classifier and an embedding network."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from gazecaps.models.capsnet import PERSON_DIM
from gazecaps.models.capsules import (
    DynamicRouting,
    RoutingFactory,
    SelfAttentionRouting,
    squash_capsules,
)
from gazecaps.models.eye_backbone import build_convolution_block, standardise_images

_INPUT_HW = (80, 64)
_FEATURE_COUNT = 256
_PRIMARY_CAPSULE_SHAPE = (16, 16)
_EMBEDDING_CAPSULE_COUNT = 8


class _StridedResidualStage(nn.Module):
    """Halves the resolution, and then applies one residual convolution."""

    def __init__(self, channels_in: int, channels_out: int) -> None:
        super().__init__()
        self.shrink = build_convolution_block(channels_in, channels_out, 3, stride=2)
        self.refine = build_convolution_block(channels_out, channels_out, 3)

    def forward(self, maps: Tensor) -> Tensor:
        maps = self.shrink(maps).relu_()
        return torch.relu_(self.refine(maps) + maps)


class FaceBackbone(nn.Module):
    """Encodes a face inside an elliptical mask, so that the background cannot identify it."""

    oval: Tensor

    def __init__(self) -> None:
        super().__init__()
        y, x = torch.meshgrid(*(torch.linspace(-1, 1, n) for n in _INPUT_HW), indexing="ij")
        radius = torch.hypot(x / 1.08, (y + 0.15) / 1.2)
        self.register_buffer("oval", (6 * (1 - radius)).clamp(0, 1), persistent=False)
        self.convolutions = nn.Sequential(
            *build_convolution_block(3, 24, 4, stride=2),
            nn.ReLU(inplace=True),
            *build_convolution_block(24, 48, 3, stride=2),
            nn.ReLU(inplace=True),
            _StridedResidualStage(48, 64),
            _StridedResidualStage(64, 96),
        )
        self.summary = nn.Sequential(
            nn.Dropout(0.1),
            nn.Linear(96 * 5 * 4, _FEATURE_COUNT, bias=False),
            nn.BatchNorm1d(_FEATURE_COUNT),
        )

    def forward(self, image: Tensor) -> Tensor:
        """Map an 8-bit `image` of batch x 80 x 64 x 3 to 256 features."""
        planes = image.permute(0, 3, 1, 2).contiguous().float()
        masked_mean = (planes * self.oval).mean((2, 3), keepdim=True) / self.oval.mean()
        maps = self.convolutions(standardise_images((planes - masked_mean) * self.oval))
        with torch.autocast(image.device.type, enabled=False):
            return self.summary(maps.float().permute(0, 2, 3, 1).flatten(1))


class _RoutingHead(nn.Module):
    """Treats the features as primary capsules, and routes them to `capsule_count` capsules."""

    def __init__(self, routing: RoutingFactory, capsule_count: int) -> None:
        super().__init__()
        self.routing = routing(*_PRIMARY_CAPSULE_SHAPE, capsule_count, PERSON_DIM)

    def forward(self, features: Tensor) -> Tensor:
        primary = squash_capsules(features.unflatten(1, _PRIMARY_CAPSULE_SHAPE))
        return squash_capsules(self.routing(primary))


class _CapsuleLength(nn.Module):
    def forward(self, capsules: Tensor) -> Tensor:
        return capsules.norm(dim=2)


def _build_capsule_classifier(routing: RoutingFactory, person_count: int) -> nn.Module:
    return nn.Sequential(_RoutingHead(routing, person_count), _CapsuleLength())


def _build_mlp_classifier(person_count: int) -> nn.Module:
    """Return a perceptron with one hidden layer and as many weights as dynamic routing has."""
    width = _FEATURE_COUNT * person_count * PERSON_DIM // (_FEATURE_COUNT + person_count)
    return nn.Sequential(
        nn.Linear(_FEATURE_COUNT, width), nn.ReLU(), nn.Linear(width, person_count)
    )


FACE_HEADS: dict[str, Callable[[int], nn.Module]] = {
    "dynamic": lambda count: _build_capsule_classifier(DynamicRouting, count),
    "attention": lambda count: _build_capsule_classifier(SelfAttentionRouting, count),
    "cnn": _build_mlp_classifier,
}
"""Each value builds a head from the number of people."""


class AlignedCaps(nn.Module):
    """Classifies a face as one of `person_count` people, with a `head` of `FACE_HEADS`."""

    def __init__(self, head: str, person_count: int) -> None:
        super().__init__()
        self.backbone = FaceBackbone()
        self.head = FACE_HEADS[head](person_count)

    def forward(self, image: Tensor) -> Tensor:
        """Map an 8-bit `image` of batch x 80 x 64 x 3 to a capsule length or logit per person."""
        features = self.backbone(image)
        with torch.autocast(image.device.type, enabled=False):
            return self.head(features)


class IdentityCaps(nn.Module):
    """Embeds a face. Its output capsules are not tied to people, so it generalises to new ones."""

    def __init__(self) -> None:
        super().__init__()
        self.backbone = FaceBackbone()
        self.head = _RoutingHead(DynamicRouting, _EMBEDDING_CAPSULE_COUNT)

    def forward(self, image: Tensor) -> Tensor:
        """Map an 8-bit `image` of batch x 80 x 64 x 3 to unit-length identity embeddings."""
        features = self.backbone(image)
        with torch.autocast(image.device.type, enabled=False):
            return functional.normalize(self.head(features).flatten(1))
