"""The renderer's tensor layout, and seeded random values in that layout.

Every image is rendered as two halves with one eye each. A *field* is a tensor with the axes
batch x half x channel x height x width, any of which may have length one and broadcast.
"""

import math
from collections.abc import Callable, Sequence, Sized
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from torch.nn import functional

from gazecaps.app.geometry import Floats
from gazecaps.export.synthesis.transfer import get_constant, upload_array

VectorField = Sequence[Tensor]
"""One field for each coordinate of a point or a direction."""

_FIELD_AXIS_COUNT = 5
_RENDER_BLOCK_SIZE = 64


class _RandomBuffer:
    """Random values on a device, which are generated and uploaded `block_length` at a time."""

    def __init__(
        self, generate: Callable[[int], Floats], block_length: int, device: torch.device
    ) -> None:
        self._generate = generate
        self._block_length = block_length
        self._device = device
        self._block: Tensor | None = None
        self._offset = 0

    def take_values(self, shape: tuple[int, ...]) -> Tensor:
        """Return the next unused values as a contiguous tensor of `shape`."""
        length = math.prod(shape)
        if self._block is None or self._offset + length > len(self._block):
            values = self._generate(max(length, self._block_length))
            self._block = upload_array(values.astype(np.float32), self._device)
            self._offset = 0
        start = self._offset
        self._offset += length
        return self._block[start : self._offset].view(shape)


class BatchRng:
    """Samples random fields for a batch of `count` images on `device`.

    Per-sample parameters come from `rng`. They are uploaded in blocks of `block_size` values per
    sample, so the random stream depends on `block_size`.
    """

    def __init__(
        self, rng: np.random.Generator, count: int, device: torch.device, block_size: int = 1
    ) -> None:
        self.rng = rng
        self.count = count
        self.device = device
        self._block_size = block_size
        self._uniform = _RandomBuffer(rng.random, block_size * count, device)
        self._normal = _RandomBuffer(rng.standard_normal, block_size * count, device)

    def to_field(self, values: ArrayLike) -> Tensor:
        """Upload an array of batch [x half [x channel]] as a field."""
        return _append_field_axes(upload_array(np.asarray(values, np.float32), self.device))

    def to_vector_field(self, values: Floats) -> VectorField:
        """Upload an array of batch [x half] x coordinate as one field for each coordinate."""
        coordinates = np.ascontiguousarray(np.moveaxis(values, -1, 0), np.float32)
        return [_append_field_axes(axis) for axis in upload_array(coordinates, self.device)]

    def sample_uniform(self, low: float, high: float, halves: int = 1, channels: int = 1) -> Tensor:
        """Sample from [`low`, `high`), independently for each sample, half and channel."""
        values = self._uniform.take_values((self.count, halves, channels, 1, 1))
        return (values * (high - low)).add_(low)

    def sample_normal(self, std: float, halves: int = 1, channels: int = 1) -> Tensor:
        """Sample with mean 0 and standard deviation `std` for each sample, half and channel."""
        return self._normal.take_values((self.count, halves, channels, 1, 1)) * std

    def sample_bernoulli(self, probability: float, halves: int = 1) -> Tensor:
        """Sample 1 with `probability`, else 0, for each sample and half."""
        values = self._uniform.take_values((self.count, halves, 1, 1, 1))
        return (values < probability).float()

    def sample_noise(self, *shape: int) -> Tensor:
        """Generate standard normal values of batch x `shape` on the device."""
        generator = torch.Generator(self.device).manual_seed(int(self.rng.integers(2**62)))
        return torch.randn(self.count, *shape, generator=generator, device=self.device)

    def sample_smooth_noise(
        self, cells_hw: tuple[int, int], like: Tensor, halves: int = 2
    ) -> Tensor:
        """Generate noise on a grid of `cells_hw`, and interpolate it to the size of `like`."""
        return resize_field(self.sample_noise(halves, 1, *cells_hw), like.shape[-2:])

    def sample_subset(self, probability: float) -> tuple[NDArray[np.intp], "BatchRng"]:
        """Select each row with `probability`. Return the indices and a `BatchRng` for them."""
        rows = np.flatnonzero(self.rng.random(self.count) < probability)
        return rows, self.select_rows(rows)

    def select_rows(self, rows: Sized) -> "BatchRng":
        """Return a `BatchRng` for `len(rows)` samples that continues this random stream."""
        return type(self)(self.rng, len(rows), self.device, self._block_size)


class RandomStreams(NamedTuple):
    """Independent random streams. Two renderings that share some of them form a pair."""

    person: BatchRng  # The portrait, its lid motion, spectacles and hair.
    moment: BatchRng  # Head pose, gaze, blinks, glare and hands.
    camera: BatchRng  # Lighting, exposure, blur and compression.
    frame: BatchRng  # Tracking errors and sensor noise.

    @classmethod
    def from_seed(
        cls, seed: Sequence[int], count: int, device: torch.device, *reseeded: str
    ) -> "RandomStreams":
        """Seed all streams. Those named in `reseeded` get a second seed derived from `seed`."""
        streams = []
        for index, name in enumerate(cls._fields):
            rng = np.random.default_rng([*seed, index, name in reseeded])
            streams.append(BatchRng(rng, count, device, _RENDER_BLOCK_SIZE))
        return cls(*streams)

    def select_rows(self, rows: Sized) -> "RandomStreams":
        """Return streams for `len(rows)` samples that continue these streams."""
        return RandomStreams(*(stream.select_rows(rows) for stream in self))


def get_channel_constant(values: tuple[float, ...], device: torch.device) -> Tensor:
    """Return a cached field with one of `values` for each colour channel."""
    return get_constant(values, device).view(1, 1, -1, 1, 1)


def get_nasal_direction(device: torch.device) -> Tensor:
    """Return a cached field with the sign of x that points to the nose in each half."""
    return get_constant((1.0, -1.0), device).view(1, 2, 1, 1, 1)


def resize_field(field: Tensor, size_hw: Sequence[int]) -> Tensor:
    """Resize `field` bilinearly to `size_hw`, with the corner pixels aligned."""
    # Two matrix products are several times faster than `interpolate` on many small planes.
    height, width = size_hw
    vertical = _get_interpolation_matrix(field.shape[-2], height, field.device)
    horizontal = _get_interpolation_matrix(field.shape[-1], width, field.device)
    return (vertical @ field) @ horizontal.T


def sample_texture(textures: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Sample N x C x H x W `textures` at `x` and `y` in [-1, 1]. Return N x C x 1 x points."""
    grid = torch.stack([x, y], -1).view(len(textures), 1, -1, 2)
    return functional.grid_sample(textures, grid, padding_mode="border", align_corners=False)


def compute_ramp(distance: Tensor, width: Tensor | float) -> Tensor:
    """Return a soft step from 0 to 1, linear over `width` around a `distance` of zero."""
    return (distance / width).add_(0.5).clamp_(0, 1)


def compute_falloff(squared_distance: Tensor) -> Tensor:
    """Return a smooth weight that is 1 at a `squared_distance` of zero, and 0 from one on."""
    return (1 - squared_distance).clamp_(min=0).square_()


def compute_rounded_box_distance(
    x: Tensor, y: Tensor, half_width: Tensor, half_height: Tensor, corner_radius: Tensor
) -> Tensor:
    """Return the signed distance from a rounded rectangle at the origin, negative inside."""
    excess_x = x.abs() - (half_width - corner_radius)
    excess_y = y.abs() - (half_height - corner_radius)
    outside_distance = (excess_x.clamp(min=0).square_() + excess_y.clamp(min=0).square_()).sqrt_()
    inside_distance = torch.maximum(excess_x, excess_y).clamp_(max=0)
    return outside_distance + inside_distance - corner_radius


def _append_field_axes(tensor: Tensor) -> Tensor:
    missing_axes: tuple[Any, ...] = (None,) * (_FIELD_AXIS_COUNT - tensor.ndim)
    return tensor[(..., *missing_axes)]


@cache
def _get_interpolation_matrix(old_size: int, new_size: int, device: torch.device) -> Tensor:
    distances = torch.linspace(0, old_size - 1, new_size)[:, None] - torch.arange(old_size)
    return (1 - distances.abs()).clamp(min=0).to(device)
