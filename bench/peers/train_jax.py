"""Training a Llama in JAX with Optax. Every padded length is compiled before any timing."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

from .contest import Entry
from .llama_jax import logits_of
from .models import read_config, read_weights
from .train import LEARNING_RATE, Rows, batched, entry, records


def padded(rows: Rows, buckets: bool) -> Any:
    inputs = max(map(len, rows)) - 1
    labels = np.full((len(rows), 1 + (1 << (inputs - 1).bit_length() if buckets else inputs)), -1)
    for target, row in zip(labels, rows, strict=True):
        target[: len(row)] = row
    return labels.astype(np.int32)


def enter(folder: Path, adapter: None, batches: int, buckets: bool) -> Entry:
    config, weights = read_config(folder), jax.device_put(dict(read_weights(folder)))
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(LEARNING_RATE))
    state, rows = (weights, optimizer.init(weights)), records(folder, batches)
    programs: dict[tuple[int, ...], Any] = {}

    def loss_of(weights: Any, labels: Any) -> Any:
        ids, real = labels.clip(0), labels[:, 1:] >= 0
        logits = logits_of(config, weights, ids[:, :-1])
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1:])
        return (losses * real).sum() / real.sum()

    def update(state: Any, labels: Any) -> Any:
        loss, gradients = jax.value_and_grad(loss_of)(state[0], labels)
        changes, moments = optimizer.update(gradients, state[1])
        return (optax.apply_updates(state[0], changes), moments), loss

    def program_for(labels: Any) -> Any:
        if labels.shape not in programs:
            traced = jax.jit(update, donate_argnums=0).lower(state, labels)
            programs[labels.shape] = traced.compile()
        return programs[labels.shape]

    def step(rows: Rows) -> float:
        nonlocal state
        labels = padded(rows, buckets)
        state, loss = program_for(labels)(state, labels)
        return float(loss)

    found = entry(lambda rows: [*map(step, batched(rows))], rows)

    def outputs() -> dict[str, Any]:
        for batch in batched(rows):
            program_for(padded(batch, buckets))
        return found.outputs()

    version = f"JAX {jax.__version__}"
    return replace(found, outputs=outputs, compiles=lambda: len(programs), version=version)
