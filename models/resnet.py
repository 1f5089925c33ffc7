"""ResNet-18 (He et al. 2016) without its classifier. Its tensors are named as timm's are."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

CHANNELS = 512


class _BasicBlock(nn.Module):
    def __init__(self, channels_in: int, channels: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(channels_in, channels, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(channels)
        self.conv2 = nn.Conv2d(channels, channels, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(channels)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.append(nn.Conv2d(channels_in, channels, 1, stride, bias=False))
            self.downsample.append(nn.BatchNorm2d(channels))

    def forward(self, maps: Tensor) -> Tensor:
        hidden = self.bn1(self.conv1(maps)).relu_()
        residual = self.bn2(self.conv2(hidden))
        return torch.relu_(residual + self.downsample(maps))


def _build_layer(channels_in: int, channels: int, stride: int) -> nn.Sequential:
    return nn.Sequential(
        _BasicBlock(channels_in, channels, stride), _BasicBlock(channels, channels, 1)
    )


class ResNet18(nn.Sequential):
    """Maps standardised RGB images to 512 feature maps with a stride of 32."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.relu = nn.ReLU(inplace=True)
        self.maxpool = nn.MaxPool2d(3, 2, 1)
        self.layer1 = _build_layer(64, 64, 1)
        self.layer2 = _build_layer(64, 128, 2)
        self.layer3 = _build_layer(128, 256, 2)
        self.layer4 = _build_layer(256, CHANNELS, 2)

    @torch.no_grad()
    def load_classifier_weights(self, tensors: Mapping[str, Tensor]) -> None:
        """Load a classifier's `tensors`, and rescale each kernel to the He initialisation's std.

        Batch normalisation undoes the scale, but kernels ten times larger, as timm's are, would
        learn ten times slower.
        """
        backbone_names = [name for name in tensors if not name.startswith("fc.")]
        self.load_state_dict({name: tensors[name] for name in backbone_names})
        convolutions = (module for module in self.modules() if isinstance(module, nn.Conv2d))
        norms = (module for module in self.modules() if isinstance(module, nn.BatchNorm2d))
        for convolution, norm in zip(convolutions, norms, strict=True):
            assert norm.running_mean is not None
            assert norm.running_var is not None
            scale = (2 / convolution.weight[0].numel()) ** 0.5 / convolution.weight.std()
            convolution.weight.mul_(scale)
            norm.running_mean.mul_(scale)
            norm.running_var.mul_(scale**2)
