"""Simulates a room's lighting and a webcam's image degradation, on colour fields from 0 to 1."""

from functools import cache

import cv2
import numpy as np
import torch
from torch import Tensor

from gazecaps.export.synthesis.fields import (
    BatchRng,
    RandomStreams,
    compute_falloff,
    get_channel_constant,
    resize_field,
)

_DCT_BLOCK_PX = 8
_LUMA_WEIGHTS_BGR = (0.114, 0.587, 0.299)
_GREYSCALE_PROBABILITY = 0.07
# Keeps the tails of a blur kernel out of the denormal range, which is slow on a CPU.
_MIN_LOG_KERNEL_WEIGHT = -18


def apply_lighting(
    image: Tensor, x: Tensor, y: Tensor, depth: Tensor, eye_centres_xy: Tensor, rng: BatchRng
) -> Tensor:
    """Return `image` with a random directional light, gradients, and shadows in the eye sockets.

    `x`, `y`, `depth` and `eye_centres_xy` are millimetres. `depth` may be on a coarser grid.
    """
    x = resize_field(x, depth.shape[-2:])
    y = resize_field(y, depth.shape[-2:])
    spacing_mm = (x[..., :1, 1:2] - x[..., :1, :1]).abs()
    slope_y, slope_x = (slope / spacing_mm for slope in torch.gradient(depth, dim=(3, 4)))
    light_x = rng.sample_normal(0.45)
    light_y = rng.sample_normal(0.35) - 0.15
    normal_length = (1 + slope_x.square() + slope_y.square()).sqrt()
    log_gain = (slope_x * light_x + slope_y * light_y) / normal_length

    log_gain += x * rng.sample_normal(0.006) + y * rng.sample_normal(0.008)
    side_light = (x / 8).tanh() * rng.sample_normal(0.5) * rng.sample_bernoulli(0.2)
    log_gain += side_light
    log_gain += rng.sample_smooth_noise((3, 4), x) * rng.sample_uniform(0, 0.2)
    socket_x = (x - eye_centres_xy[:, :, :1]) / 28
    socket_y = (y - eye_centres_xy[:, :, 1:] + 2) / 17
    socket_weight = compute_falloff(socket_x.square() + socket_y.square())
    log_gain -= socket_weight * rng.sample_uniform(-0.15, 0.9)

    log_gain = log_gain * rng.sample_uniform(0, 1.2) * (1 + rng.sample_normal(0.15, channels=3))
    return image * resize_field(log_gain.exp_(), image.shape[-2:])


def apply_camera_degradation(image: Tensor, px_per_mm: float, streams: RandomStreams) -> Tensor:
    """Apply exposure, colour, haze, blur, noise, sharpening and compression, in that order."""
    rng = streams.camera
    severity = rng.sample_uniform(0, 1.25).clamp_(max=1)
    image = _adjust_exposure(image, rng)
    saturation = rng.sample_uniform(0.35, 1.3) * (1 - rng.sample_bernoulli(_GREYSCALE_PROBABILITY))
    image = compute_luma(image).lerp(image, saturation)
    contrast = 1 - severity * rng.sample_uniform(0, 0.8)
    haze = (1 - contrast) * rng.sample_uniform(0, 0.6) * rng.sample_bernoulli(0.6)
    image = image * contrast + haze * (1 + rng.sample_normal(0.15, channels=3))

    blur_px = (0.15 + severity * rng.sample_uniform(0.1, 1.35)) * px_per_mm
    no_sharpening = torch.zeros_like(blur_px)
    image = _blur_and_sharpen(image, blur_px, no_sharpening, rng)
    noise = streams.frame.sample_noise(2, 1, *image.shape[-2:])
    noise = noise * rng.sample_uniform(0.05, 1).square_()
    image += noise * (0.003 + 0.045 * severity) * contrast.sqrt()
    denoising_px = blur_px * rng.sample_uniform(0.3, 0.7)
    sharpening = rng.sample_uniform(-0.6, 1.2).clamp_(min=0)
    image = _blur_and_sharpen(image, denoising_px, sharpening, rng)

    # A codec stores chroma at a lower resolution, and quantises luma.
    luma = compute_luma(image)
    chroma_blur_px = blur_px * rng.sample_uniform(0.5, 2.5)
    chroma = _blur_and_sharpen(image - luma, chroma_blur_px, no_sharpening, rng)
    chroma_noise = streams.frame.sample_noise(2, 3, *(side // 5 for side in image.shape[-2:]))
    chroma_noise = chroma_noise * severity * rng.sample_uniform(0, 0.012)
    chroma += resize_field(chroma_noise, image.shape[-2:])
    quantisation_step = 1e-3 + severity * rng.sample_uniform(0, 0.2).square_() * contrast
    return chroma.add_(_quantise_blocks(luma, quantisation_step))


def compute_luma(image: Tensor) -> Tensor:
    """Return the luma of the BGR field `image`, as a field with one channel."""
    return (image * get_channel_constant(_LUMA_WEIGHTS_BGR, image.device)).sum(2, keepdim=True)


def _adjust_exposure(image: Tensor, rng: BatchRng) -> Tensor:
    """Apply a partial auto-exposure, a white-balance error and a random gamma."""
    brightness = image.mean((1, 2, 3, 4), keepdim=True).clamp_(min=0)
    # The correction is partial, because a camera meters the room as well as the face.
    log_gain = (0.5 / (brightness + 0.02)).log_() * rng.sample_uniform(0.1, 0.9)
    log_gain = log_gain + rng.sample_normal(0.2) + rng.sample_normal(0.08, channels=3)
    image = (image * log_gain.exp_()).clamp_(1e-3, 1)
    gamma = rng.sample_normal(0.22).exp_()
    return (image.log_() * gamma).exp_()


def _blur_and_sharpen(image: Tensor, blur_px: Tensor, sharpening: Tensor, rng: BatchRng) -> Tensor:
    """Apply a per-image Gaussian blur and unsharp mask, as two matrix products."""
    count, _, _, height, width = image.shape
    horizontal = _sample_filter_matrix(width, blur_px, sharpening, rng)
    vertical = _sample_filter_matrix(height, blur_px, sharpening, rng)
    filtered_rows = image.reshape(count, -1, width) @ horizontal.mT
    return vertical[:, None, None] @ filtered_rows.view(image.shape)


def _sample_filter_matrix(size: int, blur_px: Tensor, sharpening: Tensor, rng: BatchRng) -> Tensor:
    """Return batch x `size` x `size` Toeplitz matrices, with a sigma near `blur_px`."""
    offsets_px = torch.arange(1 - size, size, device=rng.device)
    sigma_px = blur_px * rng.sample_normal(0.15).exp_()
    narrow_kernel = _build_gaussian_kernel(offsets_px, sigma_px)
    wide_kernel = _build_gaussian_kernel(offsets_px, 1.5 * sigma_px + 0.7)
    kernel = (narrow_kernel + sharpening * (narrow_kernel - wide_kernel)).flatten(1)
    weights = kernel.unfold(1, size, 1).flip(1)
    return weights / weights.sum(-1, keepdim=True)


def _build_gaussian_kernel(offsets_px: Tensor, sigma_px: Tensor) -> Tensor:
    log_weights = -0.5 * (offsets_px / sigma_px).square()
    return log_weights.clamp_(min=_MIN_LOG_KERNEL_WEIGHT).softmax(-1)


def _quantise_blocks(luma: Tensor, base_step: Tensor) -> Tensor:
    """Round the cosine transform of each 8 x 8 block of `luma`, as JPEG and H.264 do."""
    height, width = luma.shape[-2:]
    vertical_dct = _get_block_dct_matrix(height, luma.device)
    horizontal_dct = _get_block_dct_matrix(width, luma.device)
    vertical_frequency = torch.arange(height, device=luma.device) % _DCT_BLOCK_PX
    horizontal_frequency = torch.arange(width, device=luma.device) % _DCT_BLOCK_PX
    step = base_step * (1 + 0.4 * (vertical_frequency[:, None] + horizontal_frequency))
    coefficients = vertical_dct @ luma @ horizontal_dct.T
    quantised = (coefficients / step).round_() * step
    return vertical_dct.T @ quantised @ horizontal_dct


@cache
def _get_block_dct_matrix(size: int, device: torch.device) -> Tensor:
    """Return the block-diagonal matrix that transforms each block of `size` pixels."""
    block = cv2.dct(np.eye(_DCT_BLOCK_PX, dtype=np.float32), flags=cv2.DCT_ROWS).T.copy()
    diagonal = np.eye(size // _DCT_BLOCK_PX, dtype=np.float32)
    return torch.from_numpy(np.kron(diagonal, block)).to(device)
