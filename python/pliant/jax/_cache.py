"""A KV cache that lives inside one traced call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

from .._binding.graph import Value
from .._errors import ArgumentError, TracingError
from ._attention import attend, check_unused, dropout_of
from ._lowerings import Builder, lowering
from ._primitives import define

_OVERFLOW = "the DecodeCache is too small for its tokens"


def _refuse_overflow(count: Any, capacity: Any) -> Any:
    if np.any(count > capacity):
        raise ArgumentError(f"{_OVERFLOW}: {np.max(count)}, with a capacity of {np.max(capacity)}")
    return np.asarray(count)


def _check_in_jax(count: Any, capacity: Any) -> list[Any]:
    if not isinstance(count, jax.core.Tracer):
        return [jnp.asarray(_refuse_overflow(count, capacity))]

    def refuse() -> Any:
        kind = jax.ShapeDtypeStruct(count.shape, count.dtype)
        return jax.pure_callback(_refuse_overflow, kind, count, capacity, vmap_method="expand_dims")

    return [jax.lax.cond(jnp.any(count > capacity), refuse, lambda: count)]


_check = define(
    "pliant_check", _check_in_jax, lambda count, _: [jax.core.ShapedArray(count.shape, count.dtype)]
)


@lowering("pliant_check")
def _check_in_pliant(b: Builder, count: Value, capacity: Value) -> Value:
    b.ops.check(b.ops.max(count - capacity, 0), 0, 1, f"{_OVERFLOW}: the excess")
    return count


class Layer(NamedTuple):
    keys: Any  # [..., capacity, heads, features], as are the values
    values: Any
    length: Any


@jax.tree_util.register_pytree_node_class
class DecodeCache:
    """Keys and values for up to `capacity` tokens of each row. Make one inside the jitted function,
    and carry it through `pliant.jax.scan`. It takes its shapes from its first use, and a token too
    many refuses the call."""

    def __init__(self, capacity: Any) -> None:
        self.capacity = capacity
        self.layers: dict[Hashable, Layer] = {}
        self._trace = get_opaque_trace_state()

    def tree_flatten(self) -> tuple[tuple[Any], Any]:
        return (self.layers,), self.capacity

    @classmethod
    def tree_unflatten(cls, capacity: Any, children: tuple[Any]) -> DecodeCache:
        cache = cls(capacity)
        (cache.layers,) = children
        return cache

    @property
    def length(self) -> Any:
        """The number of tokens that every layer has: before a step, its first token's position."""
        lengths = [layer.length for layer in self.layers.values()]
        return functools.reduce(jnp.minimum, lengths) if lengths else jnp.int32(0)

    def _append(self, name: Hashable, key: Any, value: Any) -> Layer:
        if get_opaque_trace_state() != self._trace:
            raise TracingError(
                "a DecodeCache is used inside a loop or a transformation that it was made outside "
                "of, so its tokens would be lost; pass it in as an argument, and return it"
            )
        if name not in self.layers:
            shapes = [(*x.shape[:-3], self.capacity, *x.shape[-2:]) for x in (key, value)]
            empty = map(jnp.zeros, shapes, (key.dtype, value.dtype))
            self.layers[name] = Layer(next(empty), next(empty), jnp.int32(0))
        old, tokens = self.layers[name], key.shape[-3]
        (length,) = _check(old.length + jnp.int32(tokens), jnp.int32(self.capacity))
        # Through the checked length, so that the check is never dead code.
        positions = length - jnp.int32(tokens) + jnp.arange(tokens, dtype=jnp.int32)
        keys, values = (
            stored.at[..., positions, :, :].set(new, mode="clip", unique_indices=True)
            for stored, new in ((old.keys, key), (old.values, value))
        )
        self.layers[name] = Layer(keys, values, length)
        return self.layers[name]

    def attention_fn(self, name: Hashable) -> Callable[..., Any]:
        """The `attention_fn` for one layer, which any name tells from the others. It appends its
        keys and values, and each query attends to the tokens up to its own. A mask or a bias has
        `capacity` entries along its last axis."""

        def attention(
            query: Any,
            key: Any,
            value: Any,
            bias: Any = None,
            mask: Any = None,
            broadcast_dropout: bool = True,
            dropout_rng: Any = None,
            dropout_rate: float = 0.0,
            deterministic: bool = False,
            dtype: Any = None,
            precision: Any = None,
            module: Any = None,
            is_causal: bool = True,
        ) -> Any:
            check_unused(module=module)
            keys, values, length = self._append(name, key, value)
            dropout = dropout_of(dropout_rate, dropout_rng, broadcast_dropout, deterministic)
            result = attend(
                query, keys, values, bias, mask, lengths=length, is_causal=True, dropout=dropout
            )
            return result.astype(dtype or result.dtype)

        return attention
