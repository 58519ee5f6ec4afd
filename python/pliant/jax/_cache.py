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
    """In the order that the kernel reads fastest."""

    keys: Any  # [..., heads, features, capacity]
    values: Any  # [..., heads, capacity, features]
    length: Any


@jax.tree_util.register_pytree_node_class
class DecodeCache:
    """Keys and values for up to `capacity` tokens of each row. Make one inside the jitted function,
    and carry it through `pliant.jax.scan`. It takes its shapes from its first use, and a token too
    many refuses the call."""

    def __init__(self, capacity: Any) -> None:
        self.capacity = capacity
        self.layers: dict[Hashable, Layer] = {}
        self._appends: dict[Hashable, tuple[Layer, Layer]] = {}  # before and after a run of them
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
        key, value = jnp.moveaxis(key, -3, -1), jnp.moveaxis(value, -3, -2)
        if name not in self.layers:
            self.layers[name] = Layer(
                jnp.zeros((*key.shape[:-1], self.capacity), key.dtype),
                jnp.zeros((*value.shape[:-2], self.capacity, value.shape[-1]), value.dtype),
                jnp.int32(0),
            )
        old, tokens = self.layers[name], key.shape[-1]
        (length,) = _check(old.length + jnp.int32(tokens), jnp.int32(self.capacity))
        # Through the checked length, so that the check is never dead code.
        positions = length - jnp.int32(tokens) + jnp.arange(tokens, dtype=jnp.int32)
        keys = old.keys.at[..., positions].set(key, mode="clip", unique_indices=True)
        values = old.values.at[..., positions, :].set(value, mode="clip", unique_indices=True)
        first = self._before_appends(name)
        self.layers[name] = Layer(keys, values, length)
        self._appends[name] = first, self.layers[name]
        return self.layers[name]

    def _before_appends(self, name: Hashable) -> Layer:
        first, last = self._appends.get(name, (None, None))
        return first if first and last is self.layers[name] else self.layers[name]

    def origins(self) -> list[Layer]:
        """For each layer, the one that it has come from by appending alone."""
        return list(map(self._before_appends, self.layers))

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
            keys, values = jnp.moveaxis(keys, -1, -3), jnp.moveaxis(values, -2, -3)
            dropout = dropout_of(dropout_rate, dropout_rng, broadcast_dropout, deterministic)
            result = attend(
                query, keys, values, bias, mask, lengths=length, is_causal=True, dropout=dropout
            )
            return result.astype(dtype or result.dtype)

        return attention
