"""A policy head in Flax, trained by policy gradient through its own loop.

From a query, a linen decoder emits vectors, each its next input, until a stop head samples STOP.
It learns to stop when the query says. One compile serves any number of agents and of steps.
"""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState

import pliant.jax
from pliant.jax import DecodeCache

WIDTH, HEADS, LAYERS, TOKENS, STOP = 32, 2, 2, 4, 0


class Decoder(nn.Module):  # type: ignore[misc]
    dtype: Any = jnp.bfloat16

    @nn.compact  # type: ignore[untyped-decorator]
    def __call__(self, x: Any, cache: DecodeCache) -> tuple[Any, Any]:
        """x is [agents, tokens, WIDTH]. Gives the next vectors, and the stop head's logits."""
        dense = functools.partial(nn.Dense, dtype=self.dtype)
        norm = functools.partial(nn.RMSNorm, dtype=self.dtype)
        for layer in range(LAYERS):
            attend = cache.attention_fn(layer)
            x = x + nn.MultiHeadAttention(HEADS, dtype=self.dtype, attention_fn=attend)(norm()(x))
            h = dense(WIDTH)(nn.gelu(dense(2 * WIDTH)(norm()(x))))
            x = x + nn.Dropout(0.1, deterministic=False)(h)
        return (x := norm()(x)), nn.Dense(TOKENS)(x)


def rollout(params: Any, queries: Any, keys: Any) -> tuple[Any, Any, Any]:
    """Takes a step for each key, at most. Gives vectors and log-probabilities as [steps, agents,
    ...], with zeros after an agent's STOP, and each agent's number of steps."""

    def step(carry: Any, key: Any) -> Any:
        dropout, sample = jax.random.split(key)
        x, logits = Decoder().apply(params, carry["x"], carry["cache"], rngs={"dropout": dropout})
        token = jax.random.categorical(sample, logits[:, 0])
        score = -optax.softmax_cross_entropy_with_integer_labels(logits[:, 0], token)
        changes = {"x": x, "stopped": token == STOP, "steps": carry["steps"] + 1}
        return carry | changes, (x[:, 0], score)

    none = jnp.zeros(queries.shape[0], int)
    start = {"x": queries[:, None].astype(jnp.bfloat16), "stopped": none > 0, "steps": none}
    start["cache"] = DecodeCache(capacity=keys.shape[0])
    last, (vectors, scores) = pliant.jax.scan(step, start, keys, until=lambda c: c["stopped"])
    return vectors, scores, last["steps"]


@pliant.jax.jit(donate_argnums=0)  # type: ignore[untyped-decorator]
def train_step(state: TrainState, queries: Any, wanted: Any, keys: Any) -> tuple[TrainState, Any]:
    def loss(params: Any) -> tuple[Any, Any]:
        _, scores, steps = rollout(params, queries, keys)
        reward = (steps == wanted).astype(float)
        return ((reward.mean() - reward) * scores.sum(0)).mean(), reward.mean()

    gradients, reward = jax.grad(loss, has_aux=True)(state.params)
    return state.apply_gradients(grads=gradients), reward


rng = np.random.default_rng(0)
cues = rng.standard_normal((3, WIDTH), np.float32)
params = jax.jit(Decoder().init)(jax.random.key(0), cues[:, None], DecodeCache(capacity=1))
state, rewards = TrainState.create(apply_fn=None, params=params, tx=optax.adam(2e-3)), []
for update in range(60):
    tasks = rng.integers(3, size=rng.integers(48, 96))
    keys = jax.random.split(jax.random.key(update), int(rng.integers(4, 9)))
    state, reward = train_step(state, cues[tasks], tasks + 1, keys)
    rewards.append(float(reward))
print(f"The reward rose from {rewards[0]:.2f} to {np.mean(rewards[-10:]):.2f}")
assert rewards[0] < 0.4 and np.mean(rewards[-10:]) > 0.8
