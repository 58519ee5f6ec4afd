"""A policy head for reinforcement learning, trained through its own loop.

From a query, a decoder emits vectors, each its next input, until a discrete head samples STOP. A
rollout is one call, with a cache that lives for that call. It learns to stop when the query says.
"""

from typing import Any

import numpy as np

import pliant
from pliant import KVCache, nn
from pliant.random import categorical, fold_in

WIDTH, HEADS, HEAD_SIZE, TOKENS, STOP = 32, 2, 8, 4, 0
SIZES = {"qkv": (WIDTH, 3 * HEADS * HEAD_SIZE), "out": (HEADS * HEAD_SIZE, WIDTH)}
SIZES |= {"up": (WIDTH, 64), "down": (64, WIDTH), "head": (WIDTH, TOKENS)}


def decode(policy: Any, x: Any, cache: KVCache, keys: Any) -> tuple[Any, Any, Any]:
    """x is [envs, agents, tokens, WIDTH]. Gives vectors, logits, and a key for each token."""
    keys = fold_in(keys[..., None], cache.advance(x, axis=2))
    qkv = policy["qkv"](nn.rms_norm(x)).reshape(*x.shape[:3], 3 * HEADS, HEAD_SIZE)
    seen = cache.attention("layer", *pliant.split(qkv, 3, axis=3))
    x = x + policy["out"](seen.reshape(*x.shape[:3], HEADS * HEAD_SIZE))
    x = nn.rms_norm(x + nn.dropout(policy["down"](nn.gelu(policy["up"](x))), 0.1, keys))
    return x, policy["head"](x), fold_in(keys, 1)


@pliant.jit(strict=True)
def rollout(policy: Any, query: Any, keys: Any, most: int) -> tuple[Any, Any, Any, Any]:
    """Vectors, tokens and log-probabilities as [most, envs, agents, ...], and lengths."""
    cache = KVCache(capacity=most)

    def step(carry: Any, _: int) -> Any:
        x, logits, key = (y[:, :, 0] for y in decode(policy, carry[0][:, :, None], cache, keys))
        token = categorical(key, logits)
        return (x, token == STOP, carry[2] + 1), (x, token, -nn.cross_entropy(logits, token))

    start = query, pliant.zeros(keys.shape, bool), pliant.zeros(keys.shape, int)
    last, (vectors, tokens, scores) = pliant.scan(step, start, length=most, until=lambda c: c[1])
    return vectors, tokens, scores, last[2]


@pliant.jit
def rescore(policy: Any, query: Any, keys: Any, vectors: Any, tokens: Any) -> Any:
    """The log-probabilities of stored actions, in one pass with no cache."""
    inputs = pliant.moveaxis(pliant.concatenate([query[None], vectors])[:-1], 0, 2)
    logits = decode(policy, inputs, KVCache.uncached(), keys)[1]
    return -nn.cross_entropy(pliant.moveaxis(logits, 2, 0), tokens)


def loss(policy: Any, query: Any, keys: Any, wanted: Any) -> tuple[Any, Any]:
    _, _, scores, lengths = rollout(policy, query, keys, 6)
    reward = (lengths == wanted).astype("f32")
    pliant.current_step().statistic("reward", reward.mean())
    return ((reward.mean() - reward) * scores.sum(0)).sum(), reward.size


rng = np.random.default_rng(0)
cues = rng.standard_normal((3, WIDTH), np.float32)
initial = {name: nn.Linear.create(*sizes, rng) for name, sizes in SIZES.items()}
state, rewards = pliant.TrainState(initial, pliant.optim.AdamW(3e-3)), []
for _ in range(200):
    tasks, keys = rng.integers(3, size=(16, 4)), rng.integers(2**62, size=(16, 4))
    rewards.append(state.step(loss, cues[tasks], keys, tasks + 1).statistics["reward"])
print(f"The reward rose from {np.mean(rewards[:10]):.2f} to {np.mean(rewards[-10:]):.2f}")
assert np.mean(rewards[:10]) < 0.4 and np.mean(rewards[-10:]) > 0.8

for envs, most in (1, 1), (5, 8), (16, 3):  # with one compile
    given = state.params, cues[tasks[:envs]], keys[:envs]
    vectors, tokens, scores, lengths = rollout(*given, most)
    assert np.array_equal(vectors, rollout(*given, most)[0]), "nothing is carried over"
    taken = np.arange(most)[:, None, None] < lengths
    np.testing.assert_allclose(rescore(*given, vectors, tokens) * taken, scores, atol=1e-4)
