"""The rollout in Flax, under jit and scan, with the cache of Flax's own attention."""

from typing import Any

import flax
import jax
import jax.numpy as jnp
from flax import linen

import pliant.jax

from .contest import Entry, repeat
from .models import pliant_compiles
from .rollout import EPSILON, HEADS, LAYERS, QUERY, STEPS, WIDTH, draw_weights

HEAD = HEADS, WIDTH // HEADS
KERNELS = dict.fromkeys(["query", "key", "value"], (WIDTH, *HEAD)) | {"out": (*HEAD, WIDTH)}


def enter(compiler: str) -> Entry:
    attention = linen.MultiHeadDotProductAttention(HEADS, use_bias=False, decode=True)
    layer_norm = linen.LayerNorm(EPSILON, use_bias=False, use_scale=False)

    def norm(x: Any) -> Any:
        return layer_norm.apply({}, x)

    def rollout(weights: Any, query: Any, key: Any) -> Any:
        def step(carry: Any, key: Any) -> Any:
            x, caches = carry[0], list(carry[1])
            for i in range(LAYERS):
                params = {n: {"kernel": weights[f"{n}{i}"].reshape(s)} for n, s in KERNELS.items()}
                variables = {"params": params, **caches[i]}
                attended, caches[i] = attention.apply(variables, norm(x), mutable=["cache"])
                x += attended
                x += linen.gelu(norm(x) @ weights[f"up{i}"]) @ weights[f"down{i}"]
            x = norm(x)
            logits = x[:, 0] @ weights["stop"]
            return (x, caches), (x, logits, jax.random.categorical(key, logits))

        empty = {"cache": attention.init(key, jnp.zeros((1, STEPS, WIDTH)))["cache"]}
        return jax.lax.scan(step, (query, [empty] * LAYERS), jax.random.split(key, STEPS))[1]

    compiled = (pliant.jax.jit if compiler == "pliant" else jax.jit)(rollout)
    given = jax.device_put((draw_weights(), QUERY, jax.random.key(0)))

    def run() -> dict[str, Any]:
        vectors, logits, _tokens = jax.block_until_ready(compiled(*given))
        return {"vectors": vectors, "logits": logits}

    version = f"Flax {flax.__version__}, JAX {jax.__version__}"
    compiles = pliant_compiles if compiler == "pliant" else compiled._cache_size
    return Entry(run, lambda _: repeat(run, 0.4), compiles, version)
