"""A linen transformer with dropout, trained by Optax, as its users write it."""

import functools
from typing import Any

import flax
import jax
import numpy as np
import optax
from flax import linen
from flax.training.train_state import TrainState

import pliant.jax

from .contest import Entry, Timings, seconds_for
from .train import EPOCH_BATCHES, ROWS, lengths

VOCABULARY, WIDTH, LAYERS, HEADS, MLP, LONGEST = 4096, 256, 4, 4, 1024, 512


class Transformer(linen.Module):  # type: ignore[misc]
    attention_fn: Any

    @linen.compact  # type: ignore[untyped-decorator]
    def __call__(self, ids: Any) -> Any:
        dropout = functools.partial(linen.Dropout, 0.1, deterministic=False)
        positions = self.param("positions", linen.initializers.normal(), (LONGEST, WIDTH))
        x = linen.Embed(VOCABULARY, WIDTH)(ids) + positions[: ids.shape[1]]
        mask = linen.make_causal_mask(ids)
        for _ in range(LAYERS):
            attention = linen.MultiHeadAttention(HEADS, attention_fn=self.attention_fn)
            x = x + dropout()(attention(linen.LayerNorm()(x), mask=mask))
            h = linen.gelu(linen.Dense(MLP)(linen.LayerNorm()(x)))
            x = x + dropout()(linen.Dense(WIDTH)(h))
        return linen.Dense(VOCABULARY)(linen.LayerNorm()(x))


def train_step(state: TrainState, batch: dict[str, Any], key: Any) -> tuple[TrainState, Any]:
    def loss_of(params: Any) -> Any:
        rngs = {"dropout": jax.random.fold_in(key, state.step)}
        logits = state.apply_fn(params, batch["ids"], rngs=rngs)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"])
        return (losses * batch["mask"]).sum() / batch["mask"].sum()

    loss, gradients = jax.value_and_grad(loss_of)(state.params)
    return state.apply_gradients(grads=gradients), loss


def draw_batches() -> list[dict[str, Any]]:
    """Tokens follow Zipf's law, so that the loss falls."""
    rng, batches = np.random.default_rng(0), []
    for rows in np.reshape(lengths(EPOCH_BATCHES), (-1, ROWS)):
        tokens = (rng.zipf(1.5, (ROWS, rows.max())) % VOCABULARY).astype(np.int32)
        mask = np.arange(1, rows.max()) < rows[:, None]
        batches.append({"ids": tokens[:, :-1], "labels": tokens[:, 1:], "mask": mask})
    return batches


def enter(compiler: str, fused: bool = False) -> Entry:
    model = Transformer(pliant.jax.attention if fused else linen.dot_product_attention)
    batches, key = draw_batches(), jax.random.key(0)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(3e-4))

    def create(key: Any) -> TrainState:
        params = model.init(key, batches[0]["ids"])
        return TrainState.create(apply_fn=model.apply, params=params, tx=optimizer)

    state = jax.jit(create)(key)
    step = (pliant.jax.jit if compiler == "pliant" else jax.jit)(train_step, donate_argnums=0)

    def epoch() -> dict[str, Any]:
        nonlocal state
        losses = []
        for batch in batches:
            state, loss = step(state, batch, key)
            losses.append(loss)
        return {"losses": np.array(losses)}

    def timings(_measure: str) -> Timings:
        while True:
            yield seconds_for(epoch)

    def compiles() -> int:
        return int(step.compiles if compiler == "pliant" else step._cache_size())

    return Entry(epoch, timings, compiles, f"Flax {flax.__version__}, JAX {jax.__version__}")
