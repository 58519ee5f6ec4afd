"""The rollout workload: a decoder whose output vector is its next input, as one call."""

from collections.abc import Iterator
from typing import Any

import numpy as np

import pliant
from pliant import nn

from .contest import PLIANT, Contest, Entrant, Entry, Measure, Settings, Target, repeat
from .models import pliant_compiles

WIDTH, LAYERS, HEADS, MLP, CLASSES, STEPS, EPSILON = 128, 2, 4, 512, 16, 32, 1e-6
ON_PLIANT = f"Flax on {PLIANT}"
QUERY = np.sin(np.arange(WIDTH, dtype=np.float32)).reshape(1, 1, WIDTH)


def draw_weights() -> dict[str, Any]:
    """Each is [inputs, outputs]."""
    layer = dict.fromkeys(["query", "key", "value", "out"], (WIDTH, WIDTH))
    layer |= {"up": (WIDTH, MLP), "down": (MLP, WIDTH)}
    shapes = {f"{name}{i}": shape for i in range(LAYERS) for name, shape in layer.items()}
    shapes["stop"] = WIDTH, CLASSES
    rng = np.random.default_rng(0)
    return {n: rng.standard_normal(s, np.float32) / float(s[0]) ** 0.5 for n, s in shapes.items()}


def with_pliant() -> Entry:
    store = pliant.Store({name: weight.T for name, weight in draw_weights().items()})

    def norm(x: Any) -> Any:
        return nn.layer_norm(x, epsilon=EPSILON)

    def linear(x: Any, name: str) -> Any:
        return nn.linear(x, store[name])

    @pliant.jit(strict=True)
    def rollout(query: Any, key: int, steps: int) -> Any:
        cache = pliant.KVCache(capacity=steps)

        def step(x: Any, index: int) -> Any:
            cache.advance(x)
            for i in range(LAYERS):
                h, heads = norm(x), (*x.shape[:2], HEADS, WIDTH // HEADS)
                qkv = [linear(h, f"{name}{i}").reshape(heads) for name in ("query", "key", "value")]
                x = x + linear(cache.attention(f"layer{i}", *qkv).reshape(x.shape), f"out{i}")
                x = x + linear(nn.gelu(linear(norm(x), f"up{i}"), approximate=True), f"down{i}")
            x = norm(x)
            logits = linear(x[:, 0], "stop")
            token = pliant.random.categorical(pliant.random.fold_in(key, index), logits)
            return x, (x, logits, token)

        return pliant.scan(step, query, length=steps)[1]

    def run() -> dict[str, Any]:
        vectors, logits, _tokens = rollout(QUERY, 0, STEPS)
        return {"vectors": vectors, "logits": logits}

    return Entry(run, lambda _: repeat(run, 0.4), pliant_compiles)


def contests(_settings: Settings) -> Iterator[Contest]:
    entrants = [Entrant(PLIANT, "pliant", "rollout.with_pliant")]
    entrants.append(Entrant(ON_PLIANT, "jax", "rollout_flax.enter", {"compiler": "pliant"}))
    entrants.append(Entrant("Flax", "jax", "rollout_flax.enter", {"compiler": "xla"}))
    measures = [Measure("step", "us", STEPS, [Target(3), Target(3, subject=ON_PLIANT)])]
    yield Contest("rollout", entrants, measures, 1e-3, first_call=[Target(1)])
