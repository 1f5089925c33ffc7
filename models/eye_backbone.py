"""The backbone of `fast`: one small convolutional network that both eyes share."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

EYE_FEATURES = 128
_OUTPUT_CHANNELS = 192
_OUTPUT_MAP_HW = (6, 7)
_MOMENT_COUNT = 3


def build_dense_block(features_in: int, features_out: int) -> nn.Sequential:
    """Return a linear layer, batch normalisation and a ReLU."""
    return nn.Sequential(
        nn.Linear(features_in, features_out, bias=False), nn.BatchNorm1d(features_out), nn.ReLU()
    )


def build_convolution_block(
    channels_in: int, channels_out: int, kernel_size: int, stride: int = 1
) -> nn.Sequential:
    """Return a padded convolution and batch normalisation, without an activation."""
    padding = (kernel_size - 1) // 2
    return nn.Sequential(
        nn.Conv2d(channels_in, channels_out, kernel_size, stride, padding, bias=False),
        nn.BatchNorm2d(channels_out),
    )


def standardise_images(images: Tensor) -> Tensor:
    """Give each channel of `images` zero mean and about unit variance, in channels-last layout.

    Channels are scaled independently, so that blue glare does not lower red-channel contrast.
    """
    images = images.contiguous().float()
    centred = images - images.mean((2, 3), keepdim=True)
    std = (centred * centred).mean((2, 3), keepdim=True).sqrt()
    standardised = centred * (1 / (std + 2))
    return standardised.contiguous(memory_format=torch.channels_last)


class _PooledResidualStage(nn.Module):
    """Halves the resolution, and then applies `depth` residual convolutions."""

    def __init__(self, channels_in: int, channels_out: int, depth: int) -> None:
        super().__init__()
        # Average pooling aliases less than a stride, so the gaze varies less as the crop shifts.
        self.shrink = nn.Sequential(
            nn.AvgPool2d(2), *build_convolution_block(channels_in, channels_out, 3)
        )
        self.refine = nn.ModuleList(
            build_convolution_block(channels_out, channels_out, 3) for _ in range(depth)
        )

    def forward(self, maps: Tensor) -> Tensor:
        maps = self.shrink(maps).relu_()
        for residual_block in self.refine:
            maps = torch.relu_(residual_block(maps) + maps)
        return maps


class _SpatialMoments(nn.Module):
    """Pools each channel to its windowed sum, and to that sum weighted by x and by y."""

    weights: Tensor

    def __init__(self) -> None:
        super().__init__()
        y, x = torch.meshgrid(*(torch.linspace(-1, 1, n) for n in _OUTPUT_MAP_HW), indexing="ij")
        window = (1.15 - x * x) * (1.2 - y * y) / x.numel()
        weights = torch.stack([window, window * x, window * y]).flatten(1)
        self.register_buffer("weights", weights, persistent=False)

    def forward(self, maps: Tensor) -> Tensor:
        return (self.weights @ maps.permute(0, 2, 3, 1).flatten(1, 2)).flatten(1)


class EyeBackbone(nn.Module):
    """Encodes two 56x48 eye patches that lie side by side. The second is mirrored first."""

    def __init__(self) -> None:
        super().__init__()
        self.convolutions = nn.Sequential(
            *build_convolution_block(3, 32, 4, stride=2),
            nn.ReLU(inplace=True),
            _PooledResidualStage(32, 48, depth=1),
            _PooledResidualStage(48, 80, depth=2),
            *build_convolution_block(80, _OUTPUT_CHANNELS, 1),
            nn.ReLU(inplace=True),
        )
        self.summary = nn.Sequential(
            _SpatialMoments(), *build_dense_block(_MOMENT_COUNT * _OUTPUT_CHANNELS, EYE_FEATURES)
        )

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """Encode an 8-bit `image` of batch x 48 x 112 x 3.

        Return batch x 2 x `EYE_FEATURES`, and the flattened maps of both stages, for calibration.
        """
        left_eye, right_eye = image.permute(0, 3, 1, 2).chunk(2, dim=3)
        eyes = torch.stack([left_eye, right_eye.flip(3)], 1).flatten(0, 1)
        fine_maps = self.convolutions[:4](standardise_images(eyes))
        coarse_maps = self.convolutions[4](fine_maps)
        output_maps = self.convolutions[5:](coarse_maps)
        # The square root keeps a few strong responses, as to glare, from dominating calibration.
        early_maps = torch.cat([functional.avg_pool2d(fine_maps, 2), coarse_maps], 1)
        early_maps = early_maps.detach().sqrt()
        # Half precision is too coarse for angles, so only the convolutions may use it.
        with torch.autocast(image.device.type, enabled=False):
            features: Tensor = self.summary(output_maps.float())
        early_feature_count = 2 * math.prod(early_maps.shape[1:])
        return features.unflatten(0, (-1, 2)), early_maps.reshape(-1, early_feature_count)
