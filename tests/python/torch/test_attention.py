"""scaled_dot_product_attention reaches the kernel, whichever way PyTorch would have run it."""

import pytest
import torch
import torch.nn.functional as F
from opinfo_harness import Case, check
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import pliant.torch

attend = F.scaled_dot_product_attention


def trained(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def repeated(x):
    batch, heads, tokens, width = x.shape
    return (
        x[:, :, None, :, :].expand(batch, heads, 2, tokens, width).reshape(batch, -1, tokens, width)
    )


def test_every_form_reaches_the_kernel(usage):
    q, k, v = trained(2, 4, 5, 8), trained(2, 4, 7, 8), trained(2, 4, 7, 8)
    few_k, few_v = trained(2, 2, 7, 8), trained(2, 2, 7, 8)
    mask = torch.rand(2, 1, 5, 7) > 0.4
    mask[0, 0, 2] = False  # a query that sees nothing
    cases = [
        Case(attend, q, k, v, mask),
        Case(attend, q, k, v, torch.zeros(mask.shape).masked_fill(~mask, -torch.inf)),
        Case(attend, q, k, v, trained(4, 5, 7), scale=1.0),
        Case(attend, q, k, v, is_causal=True),
        Case(attend, k, q, q, is_causal=True),
        Case(attend, q, k, trained(2, 4, 7, 3)),
        Case(attend, q, few_k, few_v, mask, enable_gqa=True),
        Case(lambda q, k, v: attend(q, repeated(k), repeated(v)), q, few_k, few_v),
        Case(lambda x: attend(x, x, x, is_causal=True), q),
        Case(lambda x: attend(x, x * 2, x.sin()), trained(3, 5, 8, dtype=torch.float64)),
        Case(lambda x: attend(x, x, x), trained(2, 3, 2, 5, 8, dtype=torch.bfloat16)),
        Case(attend, q, k[:, :, :0], v[:, :, :0]),
    ]
    operators = check(cases, "native")
    assert torch.ops.pliant.attention_backward.default in operators
    assert torch.ops.aten.bmm.default not in operators
    assert usage.fallback_ops == 0


def test_decoding_from_caches_whose_sizes_are_unrelated_symbols(usage):
    def step(q, keys, values):
        keys, values = torch.cat([keys, q], 2), torch.cat([values, q], 2)
        return attend(q, keys, values)

    compiled = pliant.torch.jit(step)
    for rows, seen in [(1, 3), (2, 1), (1, 300)]:
        arguments = torch.randn(rows, 2, 1, 8), *torch.randn(2, rows, 2, seen, 8).clone()
        assert_close(compiled(*arguments), step(*arguments))
    assert (usage.compiles, usage.fallback_ops) == (usage.traces, 0)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_repeated_heads_are_not_copied(usage, mode):
    compiled = pliant.torch.jit(lambda q, k, v: attend(q, repeated(k), repeated(v)))
    q, k, v = torch.randn(1, 4, 1, 8), torch.randn(1, 2, 9, 8), torch.randn(1, 2, 9, 8)
    with mode():
        assert_close(compiled(q, k, v), attend(q, k, v, enable_gqa=True))
        pliant.torch.jit(lambda q, k, v: attend(q, k, v, enable_gqa=True))(q, k, v)
    repeating, grouped = (program.info["steps"] for program in usage.programs)
    assert repeating == grouped


def test_dropout_is_the_same_forward_and_backward(usage):
    """With one-hot values, the result is the matrix of probabilities, and so gives v's gradient."""
    q, k = torch.zeros(2, 2, 32, 32), torch.zeros(2, 2, 32, 32)
    v = torch.eye(32).repeat(2, 2, 1, 1).requires_grad_()
    compiled = pliant.torch.jit(lambda q, k, v: attend(q, k, v, dropout_p=0.25))
    probabilities = compiled(q, k, v)
    cotangent = torch.randn_like(probabilities)
    probabilities.backward(cotangent)
    assert_close(v.grad, probabilities.mT @ cotangent)
    assert_close(probabilities.unique(), torch.tensor([0, 1 / 32 / 0.75]))
    assert (probabilities == 0).float().mean() == pytest.approx(0.25, abs=0.03)
    assert not torch.equal(compiled(q, k, v), probabilities)
    assert usage.fallback_ops == 0


@pytest.mark.parametrize(
    "wrap", [lambda f, x: f(x), lambda f, x: checkpoint(f, x, use_reentrant=False)]
)
def test_pytorchs_own_transformer_layer(usage, wrap):
    layer = nn.TransformerEncoderLayer(16, 2, 24, dropout=0, batch_first=True)
    compiled = torch.compile(lambda x: wrap(layer, x), backend="pliant")
    x, cotangent = trained(2, 5, 16), torch.randn(2, 5, 16)
    results = [
        (y, torch.autograd.grad(y, [x, *layer.parameters()], cotangent))
        for y in (compiled(x), layer(x))
    ]
    assert_close(*results, rtol=1e-4, atol=1e-5)
    assert (usage.compiles, usage.fallback_ops) == (2, 0)


@pytest.mark.filterwarnings("ignore::pliant.torch.FallbackWarning")
@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.func.grad(lambda x: attend(x, x, x).square().sum())(x),
        lambda x: torch.cond(x.sum() > 0, lambda x: attend(x, x, x), lambda x: x * 2, (x.abs(),)),
        lambda x: attend(x, x[:1], x[:1]),
    ],
    ids=["torch.func", "cond", "broadcast"],
)
def test_where_pytorch_keeps_its_own_attention(usage, function):
    x = torch.randn(2, 2, 3, 4)
    assert_close(torch.compile(function, backend="pliant", fullgraph=True)(x), function(x))
