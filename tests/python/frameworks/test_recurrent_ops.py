"""The recurrent ops and their gradients, against PyTorch in f64 on one row at a time."""

import itertools

import pytest
import torch
from torch.nn import functional

import pliant
from pliant import nn

pytestmark = pytest.mark.usefixtures("interpreted")

OFFSETS = torch.tensor([0, 41, 41, 43, 60])
TOKENS, ROWS = 60, 4


def assert_follows(ours, theirs, operands, tolerance):
    """Both give a result for each token and a state for each row."""
    exact = [x.double().requires_grad_() for x in operands]
    spans = enumerate(itertools.pairwise(OFFSETS.tolist()))
    rows = [theirs(row, slice(*span), *exact) for row, span in spans]
    expected = torch.cat([y for y, _ in rows]), torch.stack([state for _, state in rows])
    cotangents = tuple(torch.randn(x.shape).to(operands[0].dtype) for x in expected)
    gradients = torch.autograd.grad(expected, exact, [x.double() for x in cotangents])

    @pliant.jit
    def with_gradients(operands, cotangents):
        results, pull_back = pliant.vjp(ours, *operands)
        return *results, *pull_back(cotangents)

    for found, right in zip(
        with_gradients(operands, cotangents), (*expected, *gradients), strict=True
    ):
        assert found.dtype == operands[0].dtype
        assert (found - right).abs().max() <= tolerance * right.abs().max()


def test_causal_conv():
    def theirs(row, tokens, x, taps, history):
        inputs = torch.cat([history[row], x[tokens]])
        padded = functional.pad(inputs.T, (0, 1))  # PyTorch refuses to give no outputs
        return functional.conv1d(padded, taps[:, None], groups=len(taps)).T[:-1], inputs[-3:]

    def ours(x, taps, history):
        return nn.causal_conv(x, taps, offsets=OFFSETS, history=history)

    torch.manual_seed(0)
    operands = torch.randn(TOKENS, 21), torch.randn(21, 4), torch.randn(ROWS, 3, 21)
    assert_follows(ours, theirs, operands, 1e-6)


@pytest.mark.parametrize(
    ("dtype", "dk", "dv", "tolerance"),
    [(torch.float32, 128, 128, 2e-6), (torch.float32, 7, 75, 2e-6), (torch.float64, 3, 2, 1e-13)],
)
def test_the_gated_delta_rule(dtype, dk, dv, tolerance):
    def theirs(row, tokens, q, k, v, log_decay, beta, states):
        state, results = states[row], [v[:0]]
        for t in range(tokens.start, tokens.stop):
            query, key = (x[t].repeat_interleave(2, 0)[:, None] for x in (q, k))
            state = state * log_decay[t].exp()[:, None, None]
            state = state + key.mT * beta[t, :, None, None] * (v[t, :, None] - key @ state)
            results.append((query @ state).transpose(0, 1))
        return torch.cat(results), state

    def ours(q, k, v, log_decay, beta, states):
        return nn.linear_attention(
            q, k, v, log_decay=log_decay, beta=beta, offsets=OFFSETS, states=states
        )

    torch.manual_seed(0)
    q, k = functional.normalize(torch.randn(2, TOKENS, 2, dk), dim=-1)
    log_decay = -torch.rand(TOKENS, 4) * torch.tensor([0.01, 0.3, 5, 200])  # the last underflows
    v, beta, states = (
        torch.randn(TOKENS, 4, dv),
        torch.rand(TOKENS, 4),
        torch.randn(ROWS, 4, dk, dv),
    )
    assert_follows(
        ours, theirs, [x.to(dtype) for x in (q, k, v, log_decay, beta, states)], tolerance
    )
