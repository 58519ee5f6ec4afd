"""Random operators draw from the right distributions, under PyTorch's seed."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import pliant.torch

COUNT = 100_000

# A draw, its mean and variance, and its range.
DRAWS = [
    (lambda x: torch.rand(x.shape), 1 / 2, 1 / 12, (0, 1)),
    (lambda x: torch.rand_like(x, dtype=torch.float64), 1 / 2, 1 / 12, (0, 1)),
    (lambda x: torch.rand_like(x, dtype=torch.bfloat16), 1 / 2 - 2**-9, 1 / 12, (0, 1)),
    (lambda x: x.clone().uniform_(-1, 5), 2, 3, (-1, 5)),
    (lambda x: torch.randn(x.shape), 0, 1, (-7, 7)),
    (lambda x: torch.randn_like(x), 0, 1, (-7, 7)),
    (lambda x: x.clone().normal_(3, 2), 3, 4, (-11, 17)),
    (lambda x: torch.randint(10, x.shape), 4.5, 8.25, (0, 10)),
    (lambda x: torch.randint(-3, 2, x.shape), -1, 2, (-3, 2)),
    (lambda x: torch.bernoulli(x), 0.25, 0.1875, (0, 2)),
    (lambda x: x.clone().bernoulli_(0.9), 0.9, 0.09, (0, 2)),
    (lambda x: x.clone().bernoulli_(2 * x), 0.5, 0.25, (0, 2)),
    (lambda x: F.dropout(x, 0.75), 0.25, 0.1875, (0, 2)),
]


def test_distributions(usage):
    compiled = pliant.torch.jit(lambda x: [draw(x) for draw, *_ in DRAWS])
    x = torch.full((COUNT,), 0.25)
    samples = torch.stack([sample.double() for sample in compiled(x) + compiled(x)])
    for sample, (_, mean, variance, (low, high)) in zip(samples, DRAWS * 2, strict=True):
        assert sample.mean() == pytest.approx(mean, abs=5 * (variance / COUNT) ** 0.5)
        assert sample.var() == pytest.approx(variance, rel=0.04)
        assert low <= sample.min() <= sample.max() < high
    correlations = samples.corrcoef() - torch.eye(len(samples))
    assert correlations.abs().max() < 5 / COUNT**0.5
    assert (usage.compiles, usage.fallback_ops) == (1, 0)


def draw_twice(function, other):
    x, results = torch.ones(64), []
    for draw in (function, other):
        torch.manual_seed(3)
        results.append(draw(x))
    return results


def noisy(x):
    return F.dropout(x, 0.5) + torch.randn_like(x)


def test_the_seed_repeats_the_numbers(usage):
    compiled = pliant.torch.jit(noisy)
    assert torch.equal(*draw_twice(compiled, compiled))


@pytest.mark.filterwarnings("ignore::pliant.torch.FallbackWarning")
def test_fallback_random_gives_eagers_numbers(usage):
    compiled = torch.compile(noisy, backend="pliant", options={"fallback_random": True})
    assert_close(*draw_twice(compiled, noisy))
    assert usage.fallback_ops == 2


@pytest.mark.filterwarnings("ignore::pliant.torch.FallbackWarning")
@pytest.mark.parametrize("recomputed", [False, True])
def test_dropout_has_one_mask_forward_and_backward(usage, recomputed):
    def block(x):
        return F.dropout(x.exp(), 0.5)

    function = (lambda x: checkpoint(block, x, use_reentrant=False)) if recomputed else block
    x = torch.randn(200, requires_grad=True)
    y = pliant.torch.jit(function)(x)
    y.sum().backward()
    assert_close(x.grad, y)
    assert 60 < y.count_nonzero() < 140
