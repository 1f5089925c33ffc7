import math

import pytest
import torch

from gazecaps.models.capsules import (
    CapsuleHead,
    DynamicRouting,
    SelfAttentionRouting,
    squash_capsules,
)
from gazecaps.models.fast import FastGazeCaps


def compute_reference_routing(capsules, weights):
    higher = []
    for weight in weights:
        predictions = [capsule @ weight for capsule in capsules]  # Equation 5.
        total = 0
        for u in predictions:
            scores = [math.exp(u @ other / math.sqrt(len(u))) for other in predictions]
            attention = [score / sum(scores) for score in scores]  # Equation 6.
            total += sum(a * other for a, other in zip(attention, predictions, strict=True))  # 7.
        higher.append(total)
    return torch.stack(higher)


@pytest.mark.parametrize(("lower", "dim_in", "higher", "dim_out"), [(7, 4, 5, 8), (32, 8, 1, 2)])
@torch.no_grad()
def test_attention_routing_matches_equations_5_to_7_divided_by_capsule_count(
    lower, dim_in, higher, dim_out
):
    torch.manual_seed(0)
    routing = SelfAttentionRouting(lower, dim_in, higher, dim_out).double()
    batch = torch.randn(3, lower, dim_in).double()
    expected = torch.stack(
        [compute_reference_routing(capsules, routing.weight) for capsules in batch]
    )
    torch.testing.assert_close(routing(batch) * lower, expected)


@torch.no_grad()
def test_dynamic_routing_matches_reference_procedure():
    torch.manual_seed(0)
    routing = DynamicRouting(7, 4, 5, 8)
    lower = torch.randn(7, 4)
    votes = torch.stack([(v @ w).view(5, 8) for v, w in zip(lower, routing.weight, strict=True)])
    logits = torch.zeros(7, 5)
    for _ in range(3):
        higher = squash_capsules((logits.softmax(1)[..., None] * votes).sum(0))
        logits += (votes * higher).sum(2)
    torch.testing.assert_close(squash_capsules(routing(lower[None])[0]), higher)


@torch.no_grad()
def test_attention_weights_reproduce_routing_output():
    routing = SelfAttentionRouting(32, 8, 1, 2)
    lower = torch.randn(3, 32, 8)
    weighted_sum = routing.compute_attention(lower) @ lower @ routing.weight[0]
    torch.testing.assert_close(weighted_sum, routing(lower))


def test_squash_matches_equation_1():
    torch.testing.assert_close(
        squash_capsules(torch.tensor([3.0, 4.0])), torch.tensor([0.6, 0.8]) * 25 / 26
    )


def test_squash_has_finite_gradient_at_zero():
    zero = torch.zeros(2, 8, requires_grad=True)
    squash_capsules(zero).sum().backward()
    assert zero.grad.isfinite().all()


def test_capsule_head_has_published_layer_shapes():
    head = CapsuleHead()
    assert head.primary.weight.shape == (64 * 4, 256)
    assert head.to_intermediate.weight.shape == (32, 4, 8)
    assert head(torch.zeros(5, 256)).shape == (5, 2)


@torch.no_grad()
def test_mirrored_input_gives_mirrored_eye_outputs():
    torch.manual_seed(0)
    network = FastGazeCaps().eval()
    head = torch.zeros(2, 2)
    image = torch.randint(0, 256, (2, 48, 112, 3), dtype=torch.uint8)
    _, outputs = network(image, head)
    _, mirrored = network(image.flip(2), head)
    expected = outputs.eye_points_mm.flip(1)[:, :, [1, 0, 2]] * torch.tensor([-1, 1])
    torch.testing.assert_close(mirrored.eye_points_mm, expected)
    torch.testing.assert_close(mirrored.covered_logit, outputs.covered_logit.flip(1))
