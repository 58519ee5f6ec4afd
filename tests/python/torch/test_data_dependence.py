"""Sizes and control flow that depend on the data, and the reports of what stays in eager."""

import warnings

import pytest
import torch
from agreement import agree, agree_with_gradients, interpreted
from torch.nn import functional

import pliant.torch

no_fallback = pytest.mark.filterwarnings("error::pliant.torch.FallbackWarning")


def plainly(function):
    options = {"backend": "interpreter"}
    return torch.compile(function, backend="pliant", dynamic=True, options=options)


@no_fallback
@pytest.mark.parametrize(
    "compiler",
    [interpreted, plainly],
    ids=["jit", "compile"],
)
def test_masks_that_select_some_none_and_all(usage, compiler):
    def function(x, limit):
        rows, y = x[:, 0] > limit, x.clone()
        y[rows] = x[rows].exp()
        columns = x[:, x[0] > limit]
        y = y.masked_scatter(x < limit, x.cos())
        return y, columns, (x > limit).nonzero(), x.masked_select(rows[:, None]) * 2

    calls = [
        (torch.randn(n, n + 2, requires_grad=True), torch.tensor(limit))
        for n, limit in [(5, 0.0), (3, 9.0), (4, -9.0)]
    ]
    agree_with_gradients(function, *calls, compiler=compiler)
    assert (usage.traces, usage.fallback_ops) == (1, 0)


@no_fallback
def test_updates_must_match_their_mask(usage):
    def function(x, mask, updates):
        x[mask] = updates

    x, mask = torch.zeros(3), torch.tensor([True, False, True])
    agree(function, (x, mask, torch.rand(2)), (x, mask, torch.rand(1)), compiler=interpreted)
    with pytest.raises(RuntimeError, match="the mask selects 2"):
        interpreted(function)(x, mask, torch.ones(3))
    assert not x.any()


@no_fallback
def test_cond_with_gradients_and_attention(usage):
    def attend(x):
        return functional.scaled_dot_product_attention(x @ weight, keys, keys.cos()).contiguous()

    def scale(x):
        return x.cos() * x.shape[2]

    keys, weight = torch.randn(2, 2, 6, 4), torch.randn(4, 4)
    calls = [(torch.rand(2, 2, n, 4).mul(sign).requires_grad_(),) for n, sign in [(3, 1), (5, -1)]]
    agree_with_gradients(
        lambda x: torch.cond(x.sum() > 0, attend, scale, (x * 2,)) + 1,
        *calls,
        compiler=interpreted,
        eager=lambda x: (attend if x.sum() > 0 else scale)(x * 2) + 1,
    )
    assert (usage.traces, usage.fallback_ops) == (1, 0)


@no_fallback
def test_while_loop_with_gradients(usage):
    def function(x, weight, count):
        def body(i, x):
            return i + 1, (x @ weight).tanh()

        return torch.while_loop(lambda i, x: i < count, body, (torch.tensor(0), x))[1]

    def unrolled(x, weight, count):
        for _ in range(count):
            x = (x @ weight).tanh()
        return x

    weight = torch.randn(4, 4, requires_grad=True)
    calls = [(torch.randn(n, 4, requires_grad=True), weight, torch.tensor(n - 1)) for n in (5, 2)]
    agree_with_gradients(function, *calls, compiler=interpreted, eager=unrolled)
    assert (usage.traces, usage.fallback_ops) == (1, 0)
    with torch.no_grad():
        x = calls[0][0]
        assert torch.equal(interpreted(function)(x, weight, torch.tensor(0)), x)


def reports_of(function, *calls):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        agree(function, *calls, compiler=lambda f: torch.compile(f, backend="pliant"))
    return [str(w.message) for w in caught if w.category is pliant.torch.FallbackWarning]


@torch.compiler.disable
def untraced(x):
    return x.cos()


def breaks(x):
    return untraced(x) + 1


def breaks_in_a_loop(x):
    for _ in range(2):
        x = x + 1 if x.sum() > 0 else x - 1
    return x


def only_reads_values(x):
    print("a graph break")
    return x * x.sum().item() if x.sum() > 0 else x


class Reader(torch.nn.Module):
    def forward(self, x):
        return x + 1 if x.sum().item() > 0 else x


def test_code_that_dynamo_leaves_to_eager_is_reported(usage):
    x = (torch.ones(3),)
    assert reports_of(only_reads_values, x) == []
    (report,) = reports_of(breaks, x)
    line = breaks.__code__.co_firstlineno + 1
    assert f"the line at test_data_dependence.py:{line} runs in PyTorch" in report
    (report,) = reports_of(breaks_in_a_loop, x)
    assert "the function breaks_in_a_loop" in report
    layers = torch.nn.Sequential(Reader(), torch.nn.Tanh())
    (report,) = reports_of(lambda x: layers(x), x)
    assert "Tensor.item()" in report
    assert usage.fallback_ops == 3


def test_the_limit_on_graphs_is_reported(usage):
    with torch._dynamo.config.patch(recompile_limit=1):
        (report,) = reports_of(lambda x: x + 1, (torch.ones(2),), (torch.ones(2, 2),))
    assert "recompile limit" in report
