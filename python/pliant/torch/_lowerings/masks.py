"""Reading and writing by a mask. A result's size is the count that `_masks.py` has an earlier
program make."""

import math
from collections.abc import Sequence
from typing import Any

from ..._binding.c import ffi
from ..._binding.graph import ALL_AXES, Value
from .registry import Builder, Size, lowers
from .views import without_leading_ones


def lone_mask(b: Builder, x: Value, indices: Sequence[Value | None]) -> tuple[int, Value] | None:
    """The first axis that it covers, and the mask."""
    (axis, mask), *others = ((i, index) for i, index in enumerate(indices) if index is not None)
    if others or mask.dtype != "bool":
        return None
    for size, wanted in zip(mask.shape, x.shape[axis:], strict=False):
        b.require(b.ops.eq(size, wanted), "the mask's shape does not match the tensor's")
    return axis, mask


def _check_count(b: Builder, count: Any, low: Size, high: Size) -> None:
    b.ops.check(count, low, high + 1, f"{b.operator}: the number of entries that the mask selects")


def _nonzero(b: Builder, mask: Value, expected: Size) -> Any:
    count = ffi.new("pli_value **")
    places = b.ops.nonzero(mask, count)
    _check_count(b, b.graph.wrap(count[0]), expected, expected)
    return b.ops.narrow(places, 0, 0, expected)


@lowers("nonzero")
def nonzero(b: Builder, x: Value) -> Any:
    return _nonzero(b, x, b.shape[0])


def select_by_mask(b: Builder, x: Value, axis: int, mask: Value) -> Any:
    places = b.ops.squeeze(_nonzero(b, b.ops.reshape(mask, [-1]), b.shape[axis]), 1)
    shape = [*x.shape[:axis], math.prod(mask.shape), *x.shape[axis + mask.rank :]]
    return b.ops.gather(b.ops.reshape(x, shape), axis, places)


def _in_order(b: Builder, source: Value, axis: int, mask: Value, step: Size = 1) -> Any:
    """The mask's axes replace `axis`, and each of its true entries gets the next of the source."""
    ranks = b.ops.reshape(b.ops.cumsum(b.ops.reshape(mask, [-1]), 0), list(mask.shape))
    places = b.ops.min(b.ops.max(ranks - 1, 0) * step, source.shape[axis])
    return b.ops.gather(b.ops.pad(source, axis, 0, 1, 0), axis, places)


def _count(b: Builder, mask: Value) -> Any:
    return b.ops.sum(mask, ALL_AXES)


@lowers("masked_scatter")
def masked_scatter(b: Builder, x: Value, mask: Value, source: Value) -> Any:
    mask, source = b.ops.expand(mask, b.shape), b.ops.reshape(source, [-1])
    _check_count(b, _count(b, mask), 0, source.shape[0])
    return b.ops.where(mask, _in_order(b, source, 0, mask), x)


@lowers("masked_scatter_backward")
def masked_scatter_backward(b: Builder, gradient: Value, mask: Value, sizes: Any) -> Value:
    mask, source = b.ops.expand(mask, list(gradient.shape)), b.ops.full(0, b.dtype, b.shape)
    reached = b.ops.where(mask, gradient, 0)
    return b.pullback(lambda x: _in_order(b, b.ops.reshape(x, [-1]), 0, mask), source, reached)


def put_by_mask(b: Builder, x: Value, axis: int, mask: Value, updates: Value, adds: bool) -> Any:
    trailing = x.rank - axis - mask.rank
    updates = without_leading_ones(b, b.cast(updates, x.dtype), axis + 1 + trailing)
    updates = b.ops.reshape(updates, [*[1] * (axis + 1 + trailing - updates.rank), *updates.shape])
    given = updates.shape[axis]
    if given == 1:
        updates = b.ops.reshape(
            updates, [*updates.shape[:axis], *[1] * mask.rank, *updates.shape[axis + 1 :]]
        )
    else:
        broadcasts = b.ops.eq(given, 1)
        _check_count(b, b.ops.where(broadcasts, 1, _count(b, mask)), given, given)
        updates = _in_order(b, updates, axis, mask, b.ops.where(broadcasts, 0, 1))
    mask = b.ops.reshape(mask, [*mask.shape, *[1] * trailing])
    return b.ops.where(mask, b.cast(x + updates, x.dtype) if adds else updates, x)
