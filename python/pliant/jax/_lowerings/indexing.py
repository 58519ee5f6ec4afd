"""Gathers, scatters and dynamic slices. JAX never refuses an index: it clamps it, or leaves out
what is outside."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.lax import GatherScatterMode

from ..._binding.graph import Value
from .._arrays import is_key
from .builder import Builder, Size, lowering
from .elementwise import is_real


def _clamped(b: Builder, start: Value, last: Size) -> Value:
    wide = b.ops.min(start, 2**62) if start.dtype == "u64" else start
    return b.graph.value("max", b.ops.min(b.ops.cast(wide, "i64"), last), 0)


@lowering("dynamic_slice")
def _dynamic_slice(b: Builder, x: Value, *starts: Value, slice_sizes: Any) -> Value:
    for axis, (start, length) in enumerate(zip(starts, b.shape, strict=True)):
        if not b.same(length, x.shape[axis]):
            first = _clamped(b, start, x.shape[axis] - length)
            x = b.ops.gather(x, axis, b.ops.arange(0, length) + first)
    return x


@lowering("dynamic_update_slice")
def _dynamic_update_slice(b: Builder, x: Value, update: Value, *starts: Value) -> Any:
    positions = [b.iota(length, x.rank, axis) for axis, length in enumerate(update.shape)]
    partial = [a for a in range(x.rank) if not b.same(update.shape[a], x.shape[a])]
    for axis in partial:
        positions[axis] += _clamped(b, starts[axis], x.shape[axis] - update.shape[axis])
    return b.ops.scatter_nd(x, positions, update) if partial else update


class _Windows:
    """Where each element of a gather's result, or of a scatter's updates, lies in the operand.

    `shape` is that array's. Its `window_axes` run within a window, over the operand's axes that are
    not `collapsed`, and its other axes over those of `indices`. The last axis of `indices` has a
    start for each of the operand's `indexed` axes."""

    def __init__(
        self,
        b: Builder,
        x: Value,
        indices: Value,
        shape: Sequence[Size],
        axes: tuple[Sequence[int], Sequence[int], Sequence[int]],
        batching: tuple[Sequence[int], Sequence[int]],
    ) -> None:
        window_axes, collapsed, self.indexed = axes
        rank, outer = len(shape), [axis for axis in range(len(shape)) if axis not in window_axes]
        spanned = [axis for axis in range(x.rank) if axis not in (*collapsed, *batching[0])]
        runs = dict(zip(spanned, window_axes, strict=True))
        lengths = {axis: shape[own] for axis, own in runs.items()}
        runs |= {axis: outer[paired] for axis, paired in zip(*batching, strict=True)}
        self.count = math.prod(shape[axis] for axis in outer)
        self.positions = [
            b.iota(shape[runs[axis]], rank, runs[axis]) if axis in runs else b.graph.literal(0)
            for axis in range(x.rank)
        ]
        self.is_inside = b.graph.literal(True)
        spread = [shape[axis] if axis in outer else 1 for axis in range(rank)]
        for entry, axis in enumerate(self.indexed):
            start = b.ops.reshape(b.ops.narrow(indices, -1, entry, 1), spread)
            first = _clamped(b, start, x.shape[axis] - lengths.get(axis, 1))
            self.is_inside &= first.eq(b.ops.cast(start, "i64"))
            self.positions[axis] += first
        if self.positions:  # so that they broadcast to the whole shape
            self.positions[0] = b.ops.expand(self.positions[0], list(shape))


def _has_no_place(b: Builder, axes: Sequence[int]) -> bool:
    """Whether one of these axes of the operand is empty. If that depends on the call, JAX's
    comparison raises, and the trace is made for one of the two cases."""
    return any(b.equation.invars[0].aval.shape[axis] < 1 for axis in axes)


@lowering("gather")
def _gather(
    b: Builder,
    x: Value,
    indices: Value,
    *,
    dimension_numbers: Any,
    slice_sizes: Any,
    mode: Any,
    fill_value: Any,
) -> Any:
    numbers = dimension_numbers
    axes = numbers.offset_dims, numbers.collapsed_slice_dims, numbers.start_index_map
    batching = numbers.operand_batching_dims, numbers.start_indices_batching_dims
    if 0 in b.shape:
        return b.ops.full(0, b.dtype, b.shape)
    windows = _Windows(b, x, indices, b.shape, axes, batching)
    found = b.ops.expand(b.ops.gather_nd(x, windows.positions), b.shape)
    if mode not in (GatherScatterMode.FILL_OR_DROP, GatherScatterMode.ONE_HOT):
        return found
    fill = fill_value if mode == GatherScatterMode.FILL_OR_DROP else 0
    if is_key(b.equation.outvars[0].aval):  # the fill is that of each word
        fill = int(fill) * (2**32 + 1)
    return b.ops.where(windows.is_inside, found, b.number(fill, x.dtype))


def _neutral(b: Builder, kind: str) -> Any:
    """The update that changes nothing."""
    dtype = b.equation.outvars[0].aval.dtype
    if kind in ("add", "mul"):
        return -0.0 if kind == "add" else 1
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.iinfo(dtype).max if kind == "min" else jnp.iinfo(dtype).min
    return kind == "min" if b.dtype == "bool" else math.inf if kind == "min" else -math.inf


def _set_or_drop(b: Builder, x: Value, windows: _Windows, updates: Value) -> Any:
    positions = list(windows.positions)
    if windows.count == 1:
        kept = b.ops.where(windows.is_inside, updates, b.ops.gather_nd(x, positions))
        return b.ops.scatter_nd(x, positions, kept)
    # An old value that is written back could undo another update, so a spare slice takes those.
    axis = windows.indexed[0]
    positions[axis] = b.ops.where(windows.is_inside, positions[axis], x.shape[axis])
    spare = b.ops.pad(x, axis, 0, 1, b.number(0, x.dtype))
    return b.ops.narrow(b.ops.scatter_nd(spare, positions, updates), axis, 0, x.shape[axis])


def _scatter(
    kind: str,
    b: Builder,
    x: Value,
    indices: Value,
    updates: Value,
    *,
    dimension_numbers: Any,
    mode: Any,
    update_jaxpr: Any,
    update_consts: Any,
) -> Any:
    if kind == "set" and update_jaxpr is not None:
        raise b.refuse("scatter with a function of the user's")
    if 0 in updates.shape or _has_no_place(b, dimension_numbers.inserted_window_dims):
        return x
    numbers = dimension_numbers
    axes = (
        numbers.update_window_dims,
        numbers.inserted_window_dims,
        numbers.scatter_dims_to_operand_dims,
    )
    batching = numbers.operand_batching_dims, numbers.scatter_indices_batching_dims
    windows = _Windows(b, x, indices, updates.shape, axes, batching)
    drops = mode != GatherScatterMode.CLIP and bool(windows.indexed)
    if kind == "set":
        if drops:
            return _set_or_drop(b, x, windows, updates)
        return b.ops.scatter_nd(x, windows.positions, updates)
    if kind == "sub":
        kind, updates = "add", -updates
    if drops:
        neutral = _neutral(b, kind)
        updates = b.ops.where(
            windows.is_inside, updates, b.number(neutral if is_real(x) else int(neutral), x.dtype)
        )
    return b.graph.op(f"scatter_{kind}_nd", x, windows.positions, updates)


lowering("scatter")(functools.partial(_scatter, "set"))
for _kind in "add", "sub", "mul", "min", "max":
    lowering(f"scatter-{_kind}", f"scatter_{_kind}")(functools.partial(_scatter, _kind))
