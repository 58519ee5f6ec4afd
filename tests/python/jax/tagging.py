"""A tagging task at 20 shapes, for the tests of Flax models."""

import numpy as np
import optax
import pytest

VOCABULARY, WIDTH, TAGS, LONGEST = 23, 16, 5, 40
# Rows and tokens. The first are equal by chance, and each is 1 somewhere.
SHAPES = [(3, 3), (1, 1), (2, 7), (4, 1), (1, 9), (5, 16), (2, 17), (3, 40), (6, 2), (2, 2)]
SHAPES += [(2 + i % 3, 4 + 3 * i) for i in range(10)]
# Each shape costs jax.jit a compile, so the quick run has few of them.
RUNS = [pytest.param(SHAPES[:3], id="3"), pytest.param(SHAPES, id="20", marks=pytest.mark.long)]


def batch_of(rows, tokens):
    rng = np.random.default_rng([rows, tokens])
    lengths = rng.integers(1, tokens + 1, rows)
    return {
        "ids": rng.integers(VOCABULARY, size=(rows, tokens)),
        "tags": rng.integers(TAGS, size=(rows, tokens)),
        "mask": np.arange(tokens) < lengths[:, None],
    }


def masked_loss(logits, batch):
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["tags"])
    return (losses * batch["mask"]).sum() / batch["mask"].sum()


def optimizer():
    """Adam would blow up the rounding in a gradient that is 0, as that of a key's bias is."""
    rate = optax.warmup_cosine_decay_schedule(1e-3, 1e-2, 3, 20)
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate, eps=1e-4))
