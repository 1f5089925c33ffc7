"""The network of Chui et al., "Capsule Networks and Face Recognition", in Sabour et al.'s sizes."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from gazecaps.models.capsules import DynamicRouting, squash_capsules

PERSON_DIM = 16
"""The dimension of each output capsule."""

_INPUT_SIZE_PX = 32
_KERNEL_SIZE = 9
_FEATURE_CHANNELS = 256
_PRIMARY_CHANNELS = 32
_PRIMARY_DIM = 8
_FEATURE_MAP_SIZE = _INPUT_SIZE_PX - _KERNEL_SIZE + 1
_PRIMARY_GRID_SIZE = (_FEATURE_MAP_SIZE - _KERNEL_SIZE) // 2 + 1


def compute_margin_loss(lengths: Tensor, person_indices: Tensor) -> Tensor:
    """Return equation 5 for the capsule `lengths`, summed over people and averaged over rows."""
    is_present = functional.one_hot(person_indices, lengths.shape[1]).bool()
    present_loss = (0.9 - lengths).relu().square()
    absent_loss = (lengths - 0.1).relu().square()
    return torch.where(is_present, present_loss, 0.5 * absent_loss).sum(1).mean()


class CapsNet(nn.Module):
    """A convolution, 32 channels of 8-D primary capsules, and one 16-D capsule for each person."""

    def __init__(self, person_count: int) -> None:
        super().__init__()
        self.features = nn.Conv2d(3, _FEATURE_CHANNELS, _KERNEL_SIZE)
        self.primary = nn.Conv2d(
            _FEATURE_CHANNELS, _PRIMARY_CHANNELS * _PRIMARY_DIM, _KERNEL_SIZE, stride=2
        )
        primary_count = _PRIMARY_CHANNELS * _PRIMARY_GRID_SIZE**2
        self.head = DynamicRouting(primary_count, _PRIMARY_DIM, person_count, PERSON_DIM)

    def forward(self, image: Tensor) -> Tensor:
        """Map an 8-bit `image` of batch x 32 x 32 x 3 to the length of each person's capsule."""
        maps = self.features(image.permute(0, 3, 1, 2).float() / 255).relu()
        uses_fft = self.training and image.device.type == "cpu"
        maps = convolve_with_fft(self.primary, maps) if uses_fft else self.primary(maps)
        primary = maps.float().permute(0, 2, 3, 1).reshape(maps.shape[0], -1, _PRIMARY_DIM)
        return squash_capsules(self.head(squash_capsules(primary)).float()).norm(dim=2)


def convolve_with_fft(convolution: nn.Conv2d, maps: Tensor) -> Tensor:
    """Apply the unpadded, stride-2 `convolution` to `maps` with 4 times fewer multiplications."""
    assert convolution.bias is not None
    # Even and odd pixels become channels, which turns the stride into 1.
    size = maps.shape[2] // 2
    kernel_size = (convolution.kernel_size[0] + 1) // 2
    kernels = functional.pixel_unshuffle(functional.pad(convolution.weight, (0, 1, 0, 1)), 2)
    inputs = functional.pixel_unshuffle(maps.contiguous(), 2)

    basis = _build_fourier_basis(size)
    input_real, input_imag = _compute_spectrum(inputs, basis)
    kernel_basis = basis[:, :kernel_size, :kernel_size]
    kernel_real, kernel_imag = _compute_spectrum(kernels.contiguous(), kernel_basis)
    # Cross-correlation multiplies by the conjugate of the kernel's spectrum.
    product_real = (input_real @ kernel_real.mT + input_imag @ kernel_imag.mT).float()
    product_imag = (input_imag @ kernel_real.mT - input_real @ kernel_imag.mT).float()
    spectrum = torch.complex(product_real, product_imag).permute(1, 2, 0).unflatten(2, (size, -1))

    circular_result = torch.fft.irfft2(spectrum, (size, size))
    valid_size = size - kernel_size + 1
    return circular_result[..., :valid_size, :valid_size] + convolution.bias[:, None, None]


def _build_fourier_basis(size: int) -> Tensor:
    """Return the complex basis of a real 2-D Fourier transform, as frequency x `size` x `size`."""
    positions = torch.arange(size)
    vertical_phase = positions[:, None, None, None] * positions[:, None]
    horizontal_phase = torch.arange(size // 2 + 1)[:, None, None] * positions
    angles = -2 * torch.pi / size * (vertical_phase + horizontal_phase)
    return torch.polar(torch.ones(()), angles).flatten(0, 1)


def _compute_spectrum(planes: Tensor, basis: Tensor) -> tuple[Tensor, ...]:
    """Return the real and imaginary spectrum of N x C x H x W `planes`, each frequency x N x C."""
    stacked_basis = torch.cat([basis.real, basis.imag]).flatten(1)
    spectrum = stacked_basis @ planes.flatten(2).flatten(0, 1).T
    return spectrum.unflatten(1, planes.shape[:2]).chunk(2)
