"""Counts a network's parameters and floating-point operations (FLOPs)."""

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from gazecaps.app.gaze.normalise import FACE_CROP


def count_parameters_and_flops(network: nn.Module) -> tuple[int, int]:
    """Return the parameter count, and the FLOP count for one face crop.

    A multiply-add counts as one operation, and batch normalisation as two per element.
    """
    batch_norm_sizes: list[int] = []

    def record_output_size(_module: nn.Module, _arguments: object, output: torch.Tensor) -> None:
        batch_norm_sizes.append(output.numel())

    hooks = [
        module.register_forward_hook(record_output_size)
        for module in network.modules()
        if isinstance(module, nn.BatchNorm2d)
    ]
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        network.eval()(torch.zeros(1, FACE_CROP.height_px, FACE_CROP.width_px, 3))
    for hook in hooks:
        hook.remove()
    parameter_count = sum(parameter.numel() for parameter in network.parameters())
    return parameter_count, counter.get_total_flops() // 2 + 2 * sum(batch_norm_sizes)
