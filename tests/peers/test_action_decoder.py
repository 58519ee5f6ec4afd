"""The action decoder example's rollout and gradients, against an unrolled one with no cache."""

import subprocess
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file

EXAMPLE = Path(__file__).resolve().parents[2] / "build" / "examples" / "action_decoder"
HEADS, HEAD, LAYERS, LONGEST, STOP = 2, 8, 2, 5, 0


def norm(x):
    return F.rms_norm(x, x.shape[-1:], eps=1e-6)


def rotate(x):
    angles = torch.arange(x.shape[-2])[:, None] * 0.25 ** torch.arange(HEAD // 2)
    low, high = x.chunk(2, -1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


def transform(w, x):
    for layer in range(LAYERS):
        q, k, v = (
            F.linear(norm(x), w[f"{layer}.{name}"]).unflatten(-1, (HEADS, HEAD)).transpose(-2, -3)
            for name in "qkv"
        )
        mixed = F.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
        x = x + F.linear(mixed.transpose(-2, -3).flatten(-2), w[f"{layer}.out"])
        x = x + F.linear(F.gelu(F.linear(norm(x), w[f"{layer}.up"])), w[f"{layer}.down"])
    return norm(x)


def test_gradients_through_the_loop_match_the_unrolled_ones(tmp_path):
    subprocess.run([EXAMPLE, tmp_path / "step"], check=True)
    saved = load_file(tmp_path / "step")
    w = {
        name: saved[name].double().requires_grad_() for name in saved if f"{name}.gradient" in saved
    }
    query, tokens = w["query"], saved["tokens"]
    inputs, log_probs = [query], []
    for chosen in tokens.unbind(2):
        h = transform(w, torch.stack(inputs, 2))[:, :, -1]
        inputs.append(F.linear(h, w["vector"]).tanh())
        log_probs.append(F.linear(h, w["token"]).log_softmax(-1).gather(-1, chosen[..., None]))
    stops = (tokens == STOP).long()
    taken = stops.cumsum(2) - stops == 0
    vectors = torch.stack(inputs[1:], 2) * taken[..., None]
    log_probs = torch.cat(log_probs, 2) * taken
    lengths = taken.sum(2)

    wanted = query[..., 1 : 1 + LONGEST].argmax(2) + 1
    error = ((vectors[..., 0] - query[..., :1]) * taken).square().sum(2) / lengths
    rewards = -((lengths - wanted).abs() + error.detach())
    (error - (rewards - rewards.mean(1, keepdim=True)) * log_probs.sum(2)).sum().backward()

    assert lengths.min() == 1 and lengths.max() == tokens.shape[2]
    assert torch.equal(saved["lengths"], lengths)
    torch.testing.assert_close(saved["vectors"], vectors.float())
    torch.testing.assert_close(saved["log_probs"], log_probs.float())
    assert len(w) == 6 * LAYERS + 3
    for name, tensor in w.items():
        difference = saved[f"{name}.gradient"] - tensor.grad
        assert difference.norm() < 1e-5 * tensor.grad.norm(), name
