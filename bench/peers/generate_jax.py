"""A Llama that is written in JAX, as a decoder under pliant.jax.jit with packed weights."""

from pathlib import Path
from typing import Any

import jax
import numpy as np

import pliant.jax

from .contest import Entry
from .generate import OneRowDecoder, peer_entry
from .llama_jax import logits_of
from .models import pliant_compiles, read_config, read_weights


class Llama(OneRowDecoder):
    def __init__(self, folder: Path, weights: str) -> None:
        config = read_config(folder)
        kv = "bfloat16" if weights == "bf16" else float  # as the built-in model has it

        def forward(params: Any, ids: Any, cache: Any) -> Any:
            return logits_of(config, params, ids, cache, kv), cache

        self.params = jax.device_put(dict(read_weights(folder)))
        self.forward = pliant.jax.jit(
            forward, constant_argnums=0, donate_argnums=2, weights=weights
        )

    def reset(self, rows: int, capacity: int) -> None:
        self.cache, self.length = pliant.jax.DecodeCache(capacity), 0

    def step(self, tokens: list[int]) -> Any:
        logits, self.cache = self.forward(self.params, np.array([tokens], np.int32), self.cache)
        self.length += len(tokens)
        return np.asarray(logits)

    def rewind(self) -> None:
        super().rewind()
        for name, layer in self.cache.layers.items():
            self.cache.layers[name] = layer._replace(length=np.int32(self.length))


def enter(folder: Path, weights: str) -> Entry:
    return peer_entry(Llama(folder, weights), folder, f"JAX {jax.__version__}", pliant_compiles)
