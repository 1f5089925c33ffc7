"""Muon (Jordan et al. 2024): momentum, with each matrix's update made nearly orthogonal.

`torch.optim.Muon` rejects convolution kernels, and always computes in bfloat16, which is up to 80
times slower than float32 on a CPU without native support.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_NEWTON_SCHULZ_ITERATIONS = 5
_MOMENTUM = 0.95
_WEIGHT_DECAY = 0.05
_ADAM_UPDATE_RMS = 0.2


def orthogonalise_matrices(matrices: Sequence[Tensor]) -> list[Tensor]:
    """Return `matrices` with their singular values mapped to approximately 1.

    The iteration runs on the Gram matrix of the shorter side, batched over all matrices with
    the same Gram size.
    """
    is_tall = [matrix.shape[0] > matrix.shape[1] for matrix in matrices]
    wide = [matrix.T if tall else matrix for matrix, tall in zip(matrices, is_tall, strict=True)]
    indices_by_size = defaultdict[int, list[int]](list)
    for index, matrix in enumerate(wide):
        indices_by_size[len(matrix)].append(index)

    for indices in indices_by_size.values():
        grams = torch.stack([wide[index] @ wide[index].T for index in indices])
        for index, transform in zip(indices, _compute_inverse_roots(grams), strict=True):
            wide[index] = transform @ wide[index]
    return [matrix.T if tall else matrix for matrix, tall in zip(wide, is_tall, strict=True)]


def _compute_inverse_roots(grams: Tensor) -> Tensor:
    """Approximate the inverse square root of each matrix of `grams` by Newton-Schulz iteration."""
    # The trace is the squared Frobenius norm, which bounds the largest eigenvalue.
    traces = grams.diagonal(dim1=1, dim2=2).sum(1).view(-1, 1, 1) + 1e-24
    grams = grams / traces
    constant, linear, quadratic = _NEWTON_SCHULZ_COEFFICIENTS
    identity = torch.eye(grams.shape[1], device=grams.device)
    constant_term = constant * identity
    roots = identity * traces.rsqrt()
    for _ in range(_NEWTON_SCHULZ_ITERATIONS):
        factor = torch.baddbmm(
            constant_term.add(grams, alpha=linear), grams, grams, alpha=quadratic
        )
        roots = factor.bmm(roots)
        grams = factor.bmm(grams).bmm(factor)
    return roots


class Muon(torch.optim.Optimizer):
    """Muon, scaled so that its steps are as large as Adam's at the same learning rate."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        super().__init__([{"params": list(parameters)}], {"lr": 0.0})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Update every parameter that has a gradient."""
        (group,) = self.param_groups
        parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
        if not parameters:
            return
        gradients = [parameter.grad for parameter in parameters]
        momenta = [self._get_momentum(parameter) for parameter in parameters]
        torch._foreach_lerp_(momenta, gradients, 1 - _MOMENTUM)
        nesterov_updates = torch._foreach_lerp(gradients, momenta, _MOMENTUM)
        updates = orthogonalise_matrices([update.flatten(1) for update in nesterov_updates])

        torch._foreach_mul_(parameters, 1 - group["lr"] * _WEIGHT_DECAY)
        for parameter, update in zip(parameters, updates, strict=True):
            step_size = group["lr"] * _ADAM_UPDATE_RMS * max(update.shape) ** 0.5
            parameter.sub_(update.reshape(parameter.shape), alpha=step_size)

    def _get_momentum(self, parameter: Tensor) -> Tensor:
        state = self.state[parameter]
        if "momentum" not in state:
            state["momentum"] = torch.zeros_like(parameter)
        return state["momentum"]
