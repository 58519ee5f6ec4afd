"""Primitives that make arrays, or only move their elements."""

import itertools
from collections.abc import Sequence
from typing import Any

from ..._binding.graph import Value
from .builder import Builder, lowering


@lowering("copy", "device_put", "name", "optimization_barrier", "random_clone")
@lowering("sharding_constraint", "stop_gradient")
def _identity(b: Builder, *operands: Value, **others: Any) -> list[Value]:
    """JAX has taken all gradients already, and there is one device."""
    return list(operands)


@lowering("dim_as_value")
def _dim_as_value(b: Builder, *, dim: Any) -> Any:
    return b.size(dim)


@lowering("iota")
def _iota(b: Builder, *, shape: Any, dimension: int) -> Any:
    sizes = b.shape
    return b.ops.expand(b.ops.cast(b.iota(sizes[dimension], len(sizes), dimension), b.dtype), sizes)


@lowering("empty", "empty2")
def _empty(b: Builder, **others: Any) -> Any:
    return b.ops.full(0, b.dtype, b.shape)


@lowering("broadcast_in_dim")
def _broadcast(b: Builder, x: Value, *, shape: Any, broadcast_dimensions: Sequence[int]) -> Any:
    own = dict(zip(broadcast_dimensions, x.shape, strict=True))
    spread = b.ops.reshape(x, [own.get(axis, 1) for axis in range(len(shape))])
    return b.ops.expand(spread, b.shape)


@lowering("reshape")
def _reshape(b: Builder, x: Value, *, new_sizes: Any, dimensions: Sequence[int] | None) -> Any:
    return b.ops.reshape(x if dimensions is None else b.ops.permute(x, list(dimensions)), b.shape)


@lowering("squeeze")
def _squeeze(b: Builder, x: Value, *, dimensions: Any) -> Any:
    return b.ops.reshape(x, b.shape)


@lowering("transpose")
def _transpose(b: Builder, x: Value, *, permutation: Sequence[int]) -> Any:
    return b.ops.permute(x, list(map(int, permutation)))


def flipped(b: Builder, x: Value, axis: int) -> Value:
    return b.graph.value("slice", x, axis, None, None, -1)


@lowering("rev")
def _rev(b: Builder, x: Value, *, dimensions: Sequence[int]) -> Value:
    for axis in dimensions:
        x = flipped(b, x, axis)
    return x


@lowering("slice")
def _slice(b: Builder, x: Value, *, start_indices: Any, limit_indices: Any, strides: Any) -> Value:
    for axis, (start, length) in enumerate(zip(b.sizes(start_indices), b.shape, strict=True)):
        step = 1 if strides is None else b.size(strides[axis])
        if step == 1:
            x = b.ops.narrow(x, axis, start, length)
        else:
            x = b.ops.gather(x, axis, b.ops.arange(0, length) * step + start)
    return x


@lowering("split")
def _split(b: Builder, x: Value, *, sizes: Any, axis: int) -> list[Value]:
    lengths = b.sizes(sizes)
    starts = itertools.accumulate(lengths, initial=0)
    return [b.ops.narrow(x, axis, *part) for part in zip(starts, lengths, strict=False)]


@lowering("concatenate")
def _concatenate(b: Builder, *parts: Value, dimension: int) -> Any:
    return b.ops.concat(dimension, list(parts))


@lowering("stack")
def _stack(b: Builder, *parts: Value, axis: int) -> Any:
    return b.ops.concat(axis, [b.ops.unsqueeze(part, axis) for part in parts])


@lowering("unstack")
def _unstack(b: Builder, x: Value, *, axis: int) -> list[Value]:
    return [b.ops.squeeze(b.ops.narrow(x, axis, i, 1), axis) for i in range(x.shape[axis])]


@lowering("tile")
def _tile(b: Builder, x: Value, *, reps: Any) -> Value:
    for axis, count in enumerate(b.sizes(reps)):
        if count != 1:
            copies = b.ops.expand(
                b.ops.unsqueeze(x, axis), [*x.shape[:axis], count, *x.shape[axis:]]
            )
            x = b.ops.flatten(copies, axis, axis + 1)
    return x


@lowering("pad")
def _pad(b: Builder, x: Value, fill: Value, *, padding_config: Any) -> Any:
    for axis, (before, after, between) in enumerate(padding_config):
        x = b.ops.pad_dilated(x, axis, b.size(before), b.size(after), int(between) + 1, fill)
    return b.ops.reshape(x, b.shape)
