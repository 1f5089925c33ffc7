import pytest
import torch

from gazecaps.export.training.muon import orthogonalise_matrices
from gazecaps.export.training.optimiser import MixedPrecisionOptimiser
from gazecaps.export.training.settings import TrainingSettings


def test_orthogonalisation_equalises_singular_values_and_keeps_singular_vectors():
    """The first two shapes share a Gram size, so they are processed as one batch."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(32, 300), (300, 32), (64, 64)]
    factors = [torch.linalg.svd(torch.randn(shape, generator=generator), False) for shape in shapes]
    matrices = [left * torch.logspace(0, -1.5, len(right)) @ right for left, _, right in factors]
    for (left, _, right), result in zip(factors, orthogonalise_matrices(matrices), strict=True):
        assert left.T @ result @ right.T == pytest.approx(torch.eye(len(right)), abs=0.33)


@pytest.mark.parametrize("overflowing_parameter", ["weight", "bias"])
def test_float16_overflow_skips_both_optimisers(overflowing_parameter):
    layer = torch.nn.Linear(32, 32)
    settings = TrainingSettings(samples=96, batch=16, learning_rate=3e-3, precision="float16")
    optimiser = MixedPrecisionOptimiser(layer, settings, torch.device("cpu"))
    initial_parameters = [parameter.clone() for parameter in layer.parameters()]

    optimiser.accumulate_gradients(layer(torch.ones(32)).mean() / 1000)
    getattr(layer, overflowing_parameter).grad.view(-1)[0] = torch.nan
    optimiser.update_parameters(progress=0.5)
    assert all(map(torch.equal, initial_parameters, layer.parameters()))

    optimiser.accumulate_gradients(layer(torch.ones(32)).mean() / 1000)
    optimiser.update_parameters(progress=0.5)
    assert not any(map(torch.equal, initial_parameters, layer.parameters()))
