"""GazeCaps as Wang et al. 2023 publish it: ResNet-18 on the whole face, and the capsule head."""

import torch
from torch import Tensor, nn

from gazecaps.models.capsules import CapsuleHead
from gazecaps.models.eye_backbone import build_dense_block, standardise_images
from gazecaps.models.heads import HEADS
from gazecaps.models.resnet import CHANNELS, ResNet18


class PaperGazeCaps(nn.Module):
    """Estimates gaze from a normalised face crop, with a `head` of `HEADS`."""

    def __init__(self, head: str = "capsules") -> None:
        super().__init__()
        self.resnet = ResNet18()
        self.project = build_dense_block(CHANNELS, CapsuleHead.FEATURES)
        self.head = HEADS[head]()

    def forward(self, image: Tensor) -> Tensor:
        """Map an 8-bit BGR `image` of batch x height x width x 3 to pitch and yaw in radians."""
        features = self.pool_features(self.resnet(self.preprocess_image(image)))
        with torch.autocast(image.device.type, enabled=False):
            return self.head(features)

    @staticmethod
    def preprocess_image(image: Tensor) -> Tensor:
        """Convert the 8-bit BGR `image` to the standardised RGB planes that the ResNet reads."""
        return standardise_images(image.permute(0, 3, 1, 2).flip(1))

    def pool_features(self, maps: Tensor) -> Tensor:
        """Pool `maps` to 256 features, in float32 because 16 bits are too coarse for angles."""
        with torch.autocast(maps.device.type, enabled=False):
            return self.project(maps.float().mean((2, 3)))
