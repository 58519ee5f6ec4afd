"""A Llama in plain JAX, on the weights of a model's folder."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .models import Config


def logits_of(config: Config, weights: Any, ids: Any, cache: Any = None, kv: Any = float) -> Any:
    """Of every token, or with a pliant.jax.DecodeCache of the last. Attention is in `kv`."""
    positions = jnp.arange(ids.shape[1]) + (0 if cache is None else cache.length)

    def norm(x: Any, module: str) -> Any:
        scale = jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + config.epsilon)
        return x * scale * weights[f"model.{module}.weight"]

    def linear(x: Any, module: str) -> Any:
        return x @ weights[f"model.{module}.weight"].T

    def rotate(x: Any) -> Any:
        frequencies = config.rope_base ** -(np.arange(0, config.head_size, 2) / config.head_size)
        angles = jnp.outer(positions, frequencies)[:, None]
        cos, sin, (a, b) = jnp.cos(angles), jnp.sin(angles), jnp.split(x, 2, -1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

    x = weights["model.embed_tokens.weight"][ids]
    for layer in (f"layers.{i}" for i in range(config.layers)):
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = (
            linear(h, f"{layer}.self_attn.{name}_proj").reshape(*ids.shape, -1, config.head_size)
            for name in "qkv"
        )
        attend = jax.nn.dot_product_attention if cache is None else cache.attention_fn(layer)
        attended = attend(*(y.astype(kv) for y in (rotate(q), rotate(k), v)), is_causal=True)
        x += linear(attended.reshape(*ids.shape, -1), f"{layer}.self_attn.o_proj")
        h = norm(x, f"{layer}.post_attention_layernorm")
        h = jax.nn.silu(linear(h, f"{layer}.mlp.gate_proj")) * linear(h, f"{layer}.mlp.up_proj")
        x += linear(h, f"{layer}.mlp.down_proj")
    head = "lm_head.weight" if "lm_head.weight" in weights else "model.embed_tokens.weight"
    return norm(x if cache is None else x[:, -1], "norm") @ weights[head].T
