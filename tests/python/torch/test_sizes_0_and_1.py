"""pliant.torch.jit at sizes 0 and 1, whichever comes first."""

import pytest
import torch
import torch.nn.functional as F
from agreement import agree, interpreted


def mean_or_zero(x):
    return x.mean() if x.numel() else x.sum()


def sizes_alone(x):
    return x[1:].shape[0], len(x) > 0, min(len(x), 1)


@pytest.mark.parametrize("sizes", [(0, 1, 5, 2, 0), (5, 0, 1, 2), (1, 0, 2, 5)], ids=str)
@pytest.mark.parametrize(
    "function",
    [mean_or_zero, sizes_alone, lambda x: (x[:-1] * 2, x.roll(1))],
    ids=["if", "size", "ops"],
)
def test_an_empty_tensor_has_its_own_graph_and_all_others_share_one(usage, function, sizes):
    agree(function, *[(torch.randn(n),) for n in sizes], compiler=interpreted)
    assert usage.traces <= 2
    assert usage.fallback_ops == 0


def test_an_argument_that_is_always_empty_costs_no_graph(usage):
    calls = [(torch.randn(0, 3), torch.randn(n, 3)) for n in (1, 4, 2)]
    agree(lambda past, new: torch.cat([past, new]) * 2, *calls, compiler=interpreted)
    assert usage.traces == 1


def columns():
    """Though they have gaps, eager flattens both with no copy."""
    return [(torch.randn(n, 7)[:, :m],) for n, m in [(1, 4), (2, 1)]]


def write_to_the_result(x):
    x.flatten().mul_(2)


def write_to_the_source(x):
    flat = x.reshape(-1)
    x += 1
    return flat * 2


@pytest.mark.parametrize("function", [write_to_the_result, write_to_the_source])
def test_a_copy_is_a_view_where_eager_makes_one(usage, function):
    agree(function, *columns(), compiler=interpreted)


def test_a_copy_that_no_write_shows_costs_no_graph(usage):
    def function(cache, new):
        cache.index_copy_(0, torch.arange(len(new)), new)
        return cache.T.flatten() * 2

    calls = [(torch.randn(5, 4), torch.randn(n, 4)) for n in (3, 1)]
    agree(function, *calls, compiler=interpreted)
    assert usage.traces == 1


@pytest.mark.parametrize("sizes", [(3, 1), (1, 3)], ids=str)
def test_indices_and_values_of_size_1_broadcast(usage, sizes):
    def function(x, rows, columns, values):
        x[rows, 0] = values
        return x[rows, columns]

    x, rows = torch.randn(4, 4), torch.tensor([0, 2, 3])
    calls = [(x, rows, torch.arange(n), torch.randn(m)) for n, m in [sizes, (3, 3), sizes[::-1]]]
    agree(function, *calls, compiler=interpreted)


def test_the_mean_loss_of_nothing_has_a_gradient(usage):
    def function(x):
        losses = F.mse_loss, F.huber_loss, F.smooth_l1_loss
        return sum(loss(x[1:], x[:-1].detach()) for loss in losses)

    compiled = interpreted(function)
    for n in 3, 1, 0:
        x = torch.randn(n, requires_grad=True)
        torch.testing.assert_close(*(torch.autograd.grad(f(x), x) for f in (compiled, function)))
