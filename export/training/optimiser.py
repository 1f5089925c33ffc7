"""The optimisation step: mixed precision, gradient clipping and the learning-rate schedule."""

from typing import Any

import torch
from torch import Tensor, nn

from gazecaps.export.training.muon import Muon
from gazecaps.export.training.settings import TrainingSettings

# Fractions of the run.
_WARM_UP_END = 0.02
_DECAY_START = 0.3
_INITIAL_RATE_FACTOR = 0.02
_MAX_GRADIENT_NORM = 20.0
_MIN_HIDDEN_WIDTH = 32


class MixedPrecisionOptimiser:
    """Updates the hidden layers with Muon if `settings` selects it, and the rest with Adam."""

    def __init__(
        self, network: nn.Module, settings: TrainingSettings, device: torch.device
    ) -> None:
        self._peak_learning_rate = settings.learning_rate
        self._device = device
        self._parameters = list(network.parameters())
        muon_parameters = []
        adam_parameters = []
        for parameter in self._parameters:
            if settings.optimiser == "muon" and _is_hidden_weight(parameter):
                muon_parameters.append(parameter)
            else:
                adam_parameters.append(parameter)
        self._optimisers: list[torch.optim.Optimizer] = [
            torch.optim.Adam(adam_parameters, betas=(0.9, 0.99), fused=True)
        ]
        if muon_parameters:
            self._optimisers.append(Muon(muon_parameters))
        self._dtype = select_autocast_dtype(settings.precision, device)
        self._scaler = torch.GradScaler(device.type, enabled=self._dtype == torch.float16)

    def create_autocast_context(self) -> torch.autocast:
        """Return the autocast context manager for the forward pass and the loss."""
        is_mixed = self._dtype != torch.float32
        return torch.autocast(self._device.type, self._dtype if is_mixed else None, is_mixed)

    def compute_learning_rate(self, progress: float) -> float:
        """Return the learning rate at `progress`, which runs from 0 to 1 over the run."""
        warm_up_factor = _INITIAL_RATE_FACTOR + progress / _WARM_UP_END
        decay_factor = (1 - progress) / (1 - _DECAY_START)
        return self._peak_learning_rate * min(warm_up_factor, 1, decay_factor)

    def accumulate_gradients(self, loss: Tensor) -> None:
        """Add the gradients of `loss` to those of the parameters."""
        torch.autograd.backward(self._scaler.scale(loss))

    def update_parameters(self, progress: float) -> None:
        """Apply the accumulated gradients with the learning rate at `progress`, and clear them.

        Only float16 makes the host wait for the device, to check for an overflow.
        """
        for optimiser in self._optimisers:
            self._scaler.unscale_(optimiser)
        gradient_norm = nn.utils.clip_grad_norm_(self._parameters, _MAX_GRADIENT_NORM)
        # The scaler would skip only the optimiser that overflowed, but clipping spreads the NaN.
        has_overflowed = self._scaler.is_enabled() and not gradient_norm.isfinite()
        for optimiser in self._optimisers:
            optimiser.param_groups[0]["lr"] = self.compute_learning_rate(progress)
            if not has_overflowed:
                self._scaler.step(optimiser)
            optimiser.zero_grad()
        self._scaler.update()

    def state_dict(self) -> list[dict[str, Any]]:
        """Return the state of the gradient scaler, followed by that of each optimiser."""
        optimiser_states = [optimiser.state_dict() for optimiser in self._optimisers]
        return [self._scaler.state_dict(), *optimiser_states]

    def load_state_dict(self, states: list[dict[str, Any]]) -> None:
        """Restore the `states` that `state_dict` returned."""
        scaler_state, *optimiser_states = states
        if scaler_state:
            self._scaler.load_state_dict(scaler_state)
        for optimiser, state in zip(self._optimisers, optimiser_states, strict=True):
            optimiser.load_state_dict(state)


def select_autocast_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Return the dtype named by `precision`. `auto` selects 16 bits if `device` supports them."""
    if precision != "auto":
        return getattr(torch, precision)
    if device.type == "cuda":
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if has_bfloat16 else torch.float16
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def _is_hidden_weight(parameter: Tensor) -> bool:
    """Return whether `parameter` is a matrix or kernel with many inputs and many outputs."""
    return parameter.ndim in (2, 4) and min(parameter.shape[:2]) >= _MIN_HIDDEN_WIDTH
