"""NumPy's indexing, for reading and for writing."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from numpy.lib.array_utils import normalize_axis_index

from .._binding.graph import Value
from .._errors import TracingError
from .._tracing.array import REALS, Array, Scalar, View, is_number, size_of
from .._tracing.operands import (
    apply,
    asarray,
    broadcast_shape,
    broadcastable,
    cast_to,
    expanded,
    plain,
)
from .._tracing.selection import Selection
from .._tracing.trace import Trace, user_line
from .elementwise import maximum, minimum, multiply, where
from .selecting import select, spread

_WHOLE = slice(None)


def _is_whole(item: Any) -> bool:
    return isinstance(item, slice) and item.start is item.stop is item.step is None


def _items_of(key: Any) -> list[Any]:
    """The items of a key. Each is None, Ellipsis, a slice, an int or an Array."""
    items = [plain(item) for item in (key if isinstance(key, tuple) else [key])]
    is_basic = [x is None or x is Ellipsis or isinstance(x, slice) or is_number(x) for x in items]
    return [x if basic else asarray(x) for x, basic in zip(items, is_basic, strict=True)]


def _is_tensor(item: Any) -> bool:
    return isinstance(item, Array) and not isinstance(item, Scalar)


def _is_mask(item: Any) -> bool:
    return _is_tensor(item) and item.dtype == bool


def _expanded_key(x: Array, items: list[Any]) -> list[Any]:
    """Expands a key to have an item for every axis."""
    for item in items:
        if _is_mask(item) or isinstance(item, bool):
            raise TracingError(f"{user_line()}: a mask must be the only index; use pliant.where")
        if isinstance(item, float) or (_is_tensor(item) and item.value.dtype in REALS):
            raise IndexError(f"{user_line()}: {item!r} is not an integer, so it cannot index")
    gaps = [i for i, item in enumerate(items) if item is Ellipsis]
    missing = x.ndim - sum(item is not None and item is not Ellipsis for item in items)
    if missing < 0 or len(gaps) > 1:
        raise IndexError(f"{user_line()}: too many indices for {x!r}")
    gap = gaps[0] if gaps else len(items)
    return items[:gap] + [_WHOLE] * missing + items[gap + 1 :]


def _from_the_end(trace: Trace, index: Value | int, size: Value | int) -> Value:
    """Wraps a negative index. An index below -size is kept, so that the error can name it."""
    op = trace.op
    wrapped = op("add", index, size)
    return op("where", op("and", op("lt", index, 0), op("ge", wrapped, 0)), wrapped, index)


def _wrapped(trace: Trace, index: Value | int, size: Value | int) -> Value:
    """Wraps a negative index that is a symbolic size, so that the result is a size too."""
    return trace.op("lt", index, 0) * size + index


def _sliced_index(
    trace: Trace, index: Value, start: Value | int | None, stride: int, size: Value | int
) -> Value:
    """Where an element of a slice is along the whole axis."""
    last = trace.op("sub", size, 1)
    if start is None:
        first = trace.graph.literal(0) if stride > 0 else last
    else:
        first = trace.op(
            "max" if stride > 0 else "min", _wrapped(trace, start, size), 0 if stride > 0 else last
        )
    moved = index if stride == 1 else index * stride
    return moved if first.constant == 0 else moved + first


def _basic_view(x: Array, items: Sequence[Any]) -> Array:
    trace = x.trace
    if all(map(_is_whole, items)):
        return x
    selectors: list[Any] = []  # each is None, an index, or a slice's start, stop and stride
    for item in items:
        if isinstance(item, slice):
            bounds = [
                None if bound is None else size_of(bound) for bound in (item.start, item.stop)
            ]
            selectors.append((*bounds, 1 if item.step is None else operator.index(item.step)))
        else:
            selectors.append(None if item is None else size_of(item))

    def select_from(value: Value) -> Value:
        axis = 0
        for selector in selectors:
            if selector is None:
                value = trace.op("unsqueeze", value, axis)
            elif isinstance(selector, tuple):
                value = trace.op("slice", value, axis, *selector)
            else:
                index = _wrapped(trace, selector, value.shape[axis])
                value = trace.op("squeeze", trace.op("narrow", value, axis, index, 1), axis)
                continue
            axis += 1
        return value

    def locate(indices: list[Value]) -> list[Value]:
        pending, sizes, found = iter(indices), iter(x.value.shape), []
        for selector in selectors:
            if selector is None:
                next(pending)
            elif isinstance(selector, tuple):
                found.append(
                    _sliced_index(trace, next(pending), selector[0], selector[2], next(sizes))
                )
            else:
                found.append(_wrapped(trace, selector, next(sizes)))
        return found

    def strides(whole: list[Any]) -> list[Any]:
        pending = iter(whole)
        each = [(selector, 0 if selector is None else next(pending)) for selector in selectors]
        return [
            s * (selector[2] if selector else 1)
            for selector, s in each
            if isinstance(selector, tuple | None)
        ]

    return Array(trace, select_from(x.value), View(x, select_from, None, locate, strides))


def _positions(trace: Trace, size: Value | int, axes_after: int) -> Value:
    return trace.op("reshape", trace.op("arange", 0, size), [size] + [1] * axes_after)


def _coordinates(x: Array, key: list[Any]) -> tuple[Array, list[Value] | None]:
    """A view for the basic part of a key, and for the rest an index into each of its axes."""
    trace, items = x.trace, _expanded_key(x, key)
    if not any(map(_is_tensor, items)):
        return _basic_view(x, items), None
    is_index = [is_number(item) or _is_tensor(item) for item in items]
    view = _basic_view(x, [_WHOLE if i else item for i, item in zip(is_index, items, strict=True)])
    sizes = view.value.shape
    axes = [axis for axis, flag in enumerate(is_index) if flag]
    indices = broadcastable(trace, [asarray(items[axis]).value for axis in axes])
    index_rank = max(index.rank for index in indices)

    # The indices' axes stand where the indices did if those are neighbours, and else first.
    places = [i for i, item in enumerate(key) if is_number(item) or _is_tensor(item)]
    place = axes[0] if places[-1] - places[0] == len(places) - 1 else 0
    others = [axis for axis in range(view.ndim) if axis not in axes]
    coordinates = {
        axis: _positions(trace, sizes[axis], len(others) - 1 - i + index_rank * (i < place))
        for i, axis in enumerate(others)
    }
    for axis, index in zip(axes, indices, strict=True):
        if index not in trace.non_negative:
            index = _from_the_end(trace, trace.op("cast", index, "i64"), sizes[axis])
        coordinates[axis] = trace.op("reshape", index, [*index.shape] + [1] * (len(others) - place))
    return view, [coordinates[axis] for axis in range(view.ndim)]


def getitem(x: Array, key: Any) -> Array:
    x, items = asarray(x), _items_of(key)
    if len(items) == 1 and _is_mask(items[0]):
        return select(x, items[0])
    if items and all(isinstance(item, Selection) and item.ndim == 1 for item in items):
        for item in items:
            items[0].require_length(item.count)
        gathered: Array = items[0].like(getitem(x, tuple(item.padded for item in items)))
        return gathered
    view, coordinates = _coordinates(x, items)
    if coordinates is not None:
        return apply("gather_nd", view.value, coordinates)
    is_element = view.ndim == 0 and not any(item is Ellipsis for item in items)
    return Array(x.trace, view.value) if is_element else view


def scatter_through(
    view: Array, indices: list[Value] | None, updates: Value, op: str = "scatter_nd"
) -> None:
    """Writes at these indices of a view, or at all, straight into the array that it aliases."""
    trace, sizes = view.trace, view.value.shape
    if indices is None:
        indices = [_positions(trace, size, len(sizes) - 1 - i) for i, size in enumerate(sizes)]
    elif view.view():  # an index outside the view may still be inside its parent
        for index, size in zip(indices, sizes, strict=True):
            trace.op("check", index, 0, size, f"{user_line()}: index")
    while not view.frozen and (alias := view.view()):
        with trace.building():
            indices = alias.locate(indices)
        view = alias.parent
    whole = view.value if view.ndim else trace.op("unsqueeze", view.value, 0)
    spread = [
        trace.op("expand", index, list(updates.shape))
        for index in indices or [trace.graph.literal(0)]
    ]
    written = whole if view.frozen else trace.op(op, whole, spread, updates)
    view.write(written if view.ndim else trace.op("squeeze", written, 0))


def _broadcast_updates(x: Array, updates: Any, shape: Sequence[Any]) -> Value:
    trace = x.trace
    value = cast_to(updates, x.value.dtype)
    if value.rank > len(shape):  # NumPy lets leading axes of size 1 go
        value = expanded(trace, value, [1] * (value.rank - len(shape)) + list(shape))
        value = trace.op("reshape", value, list(shape))
    # Broadcasting one row into no rows is refused, or a full cache would lose a token unnoticed.
    return expanded(trace, value, shape, into_empty=False)


def setitem(x: Array, key: Any, updates: Any) -> None:
    items = _items_of(key)
    if len(items) == 1 and _is_mask(items[0]):
        mask = items[0]
        leading = expanded(x.trace, mask.value, x.value.shape[: mask.ndim])
        rest = x.value.shape[mask.ndim :]
        if isinstance(updates, Selection) and updates.ndim == 1 + len(rest):
            filler = _broadcast_updates(x, Array(x.trace, spread(updates, leading)), x.value.shape)
        else:
            filler = _broadcast_updates(x, updates, rest)
        chosen = Array(x.trace, leading)[(..., *[None] * len(rest))]
        x.write(where(chosen, Array(x.trace, filler), x).value)
        return
    view, coordinates = _coordinates(x, items)
    if coordinates is not None:
        shape = broadcast_shape(x.trace, [index.shape for index in coordinates])
        scatter_through(view, coordinates, _broadcast_updates(x, updates, shape))
    elif not (isinstance(updates, Array) and updates.value is view.value):  # as after x[i] += y
        view.write(_broadcast_updates(x, updates, view.value.shape))


def take(x: Any, indices: Any, axis: int | None = None) -> Array:
    array = asarray(x)
    if axis is None:
        array, axis = array.ravel(), 0
    return array[(*[_WHOLE] * normalize_axis_index(axis, array.ndim), asarray(indices))]


def _key_along(x: Array, indices: Any, axis: int) -> tuple[Array, ...]:
    index, axis = asarray(indices), normalize_axis_index(axis, x.ndim)
    if index.ndim != x.ndim:
        raise ValueError(f"{user_line()}: {index!r} must have the rank of {x!r}")
    grids = [_positions(x.trace, size, x.ndim - 1 - i) for i, size in enumerate(x.value.shape)]
    x.trace.non_negative.update(grids)
    return tuple(index if i == axis else Array(x.trace, grid) for i, grid in enumerate(grids))


def take_along_axis(x: Any, indices: Any, axis: int = -1) -> Array:
    array = asarray(x)
    return array[_key_along(array, indices, axis)]


def put_along_axis(x: Array, indices: Any, values: Any, axis: int) -> None:
    x[_key_along(x, indices, axis)] = values


def _combine_at(
    op: str, function: Callable[[Any, Any], Array], x: Array, key: Any, updates: Any
) -> None:
    view, coordinates = _coordinates(x, _items_of(key))
    if coordinates is None:
        view[...] = function(view, updates)
        return
    shape = broadcast_shape(x.trace, [index.shape for index in coordinates])
    scatter_through(view, coordinates, _broadcast_updates(x, updates, shape), f"scatter_{op}_nd")


def add_at(x: Array, key: Any, updates: Any) -> None:
    """x[key] += updates in place, where an index that repeats adds each time: numpy.add.at."""
    _combine_at("add", operator.iadd, x, key, updates)


multiply_at = functools.partial(_combine_at, "mul", multiply)
minimum_at = functools.partial(_combine_at, "min", minimum)
maximum_at = functools.partial(_combine_at, "max", maximum)
