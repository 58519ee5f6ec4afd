"""JAX's threefry generator, bit for bit."""

import math
from collections.abc import Sequence
from typing import Any

import jax

from ..._binding.graph import Value
from .builder import Builder, Size, lowering
from .keys import halves, joined, key_from_words, words_of_key


@lowering("random_wrap")
def _wrap(b: Builder, words: Value, *, impl: Any) -> Value:
    return key_from_words(words)


@lowering("random_unwrap")
def _unwrap(b: Builder, key: Value) -> Value:
    return words_of_key(key)


@lowering("random_seed")
def _seed(b: Builder, seed: Value, *, impl: Any) -> Any:
    return seed if seed.dtype.endswith("64") else b.ops.cast(seed, "u32")


@lowering("random_fold_in")
def _fold_in(b: Builder, key: Value, data: Value) -> Any:
    return b.ops.threefry(key, b.ops.cast(b.ops.cast(data, "u32"), "u64"))


def _stream(b: Builder, key: Value, shape: Sequence[Size]) -> Value:
    """64 bits for each position in `shape`, from each key."""
    if not jax.config.jax_threefry_partitionable:
        raise b.refuse("random numbers with jax_threefry_partitionable=False")
    counters = b.ops.reshape(b.ops.cast(b.ops.arange(0, math.prod(shape)), "u64"), list(shape))
    keys = b.ops.reshape(key, [*key.shape, *[1] * len(shape)]) if key.rank else key
    return b.graph.value("threefry", keys, counters)


@lowering("random_split")
def _split(b: Builder, key: Value, *, shape: Any) -> Value:
    return _stream(b, key, b.sizes(shape))


@lowering("random_bits")
def _bits(b: Builder, key: Value, *, bit_width: int, shape: Any, num_streams: int = 1) -> Value:
    if num_streams != 1:
        raise b.refuse(f"random_bits with num_streams={num_streams}")
    bits = _stream(b, key, b.sizes(shape))
    high, low = halves(bits)
    return bits if bit_width == 64 else high ^ low


@lowering("threefry2x32")
def _threefry(b: Builder, *words: Value) -> list[Value]:
    return halves(b.ops.threefry(joined(*words[:2]), joined(*words[2:])))
