"""NumPy's functions that rearrange, join and split arrays."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from .._binding.graph import Value
from .._tracing.array import Array, View, is_number, size_of, sizes_of
from .._tracing.numbers import refuse_unless
from .._tracing.operands import apply, asarray, cast_to, expanded, optional_value, permuted
from .._tracing.trace import current, user_line
from .layouts import ravel_is_view, reshape_is_view, reshaped_strides, row_major


def _reshaped(
    x: Array, sizes: Sequence[Value | int], is_view: Callable[[Any], bool] | None = None
) -> Array:
    """`is_view` says, given the new shape, whether NumPy would make a view."""
    trace, before = x.trace, list(x.value.shape)
    value = trace.op("reshape", x.value, list(sizes))
    shape = Array(trace, value).shape

    def locate(indices: list[Value]) -> list[Value]:
        given = [(i, size) for i, size in zip(indices, value.shape, strict=True) if size != 1]
        zero = trace.graph.literal(0)
        if [size for _, size in given] == [size for size in before if size != 1]:
            return [zero if size == 1 else given.pop(0)[0] for size in before]
        flat, found = zero, list[Value]()
        for index, size in given:
            flat = flat * size + index
        for size in reversed(before):
            divisor = trace.op("max", size, 1)
            flat, found = flat // divisor, [flat % divisor, *found]
        return found

    view = View(
        x,
        lambda whole: trace.op("reshape", whole, list(sizes)),
        lambda shown: trace.op("reshape", shown, before),
        locate,
        lambda strides: reshaped_strides(x.shape, strides, shape) or row_major(shape),
        functools.partial(is_view, shape) if is_view else None,
    )
    return Array(trace, value, view)


def reshape(x: Any, shape: Any) -> Array:
    """One size may be -1. The result is a view where NumPy's is."""
    array = asarray(x)
    given = shape if isinstance(shape, Sequence | np.ndarray) else [shape]
    known = array.trace.example
    sizes = [  # an int argument may be the -1
        -1 if isinstance(size, Value) and known.size(size) is not None and item == -1 else size
        for item, size in zip(given, sizes_of(given), strict=True)
    ]
    return _reshaped(array, sizes, functools.partial(reshape_is_view, array))


def ravel(x: Any) -> Array:
    array = asarray(x)
    return _reshaped(array, [size_of(array.size)], lambda _: ravel_is_view(array))


def expand_dims(x: Any, axis: int | Sequence[int]) -> Array:
    array = asarray(x)
    sizes = list(array.value.shape)
    added = len(axis) if isinstance(axis, Sequence) else 1
    for place in sorted(normalize_axis_tuple(axis, array.ndim + added)):
        sizes.insert(place, 1)
    return _reshaped(array, sizes)


def squeeze(x: Any, axis: int | Sequence[int] | None = None) -> Array:
    """With no axis given, whether each size is 1 becomes a guard."""
    array = asarray(x)
    if axis is None:
        axis = [i for i, size in enumerate(array.shape) if size == 1]
    axes = normalize_axis_tuple(axis, array.ndim)
    for i in axes:
        array.trace.op("require", array.trace.op("eq", array.value.shape[i], 1), "squeeze")
    return _reshaped(array, [size for i, size in enumerate(array.value.shape) if i not in axes])


def transpose(x: Any, axes: Sequence[int] | None = None) -> Array:
    array = asarray(x)
    order = range(array.ndim)[::-1] if axes is None else normalize_axis_tuple(axes, array.ndim)
    return permuted(array, order)


def swapaxes(x: Any, axis1: int, axis2: int) -> Array:
    array = asarray(x)
    order = list(range(array.ndim))
    first, second = (normalize_axis_index(axis, array.ndim) for axis in (axis1, axis2))
    order[first], order[second] = second, first
    return permuted(array, order)


def moveaxis(x: Any, source: int | Sequence[int], destination: int | Sequence[int]) -> Array:
    array = asarray(x)
    moved, places = (normalize_axis_tuple(axes, array.ndim) for axes in (source, destination))
    order = [axis for axis in range(array.ndim) if axis not in moved]
    for place, axis in sorted(zip(places, moved, strict=True)):
        order.insert(place, axis)
    return permuted(array, order)


def broadcast_to(x: Any, shape: Any) -> Array:
    array, sizes = asarray(x), sizes_of(shape)

    def select(whole: Value) -> Value:
        return expanded(array.trace, whole, sizes)

    def strides(whole: list[Any]) -> list[Any]:
        kept = [0 if size == 1 else stride for size, stride in zip(array.shape, whole, strict=True)]
        return [0] * (len(sizes) - len(kept)) + kept

    result = Array(array.trace, select(array.value), View(array, select, None, list, strides))
    result.frozen = "it is a broadcast. Write to a copy"  # so `locate` never runs
    return result


def _sliced(x: Array, axis: int, part: slice) -> Array:
    return x[(*[slice(None)] * normalize_axis_index(axis, x.ndim), part)]


def flip(x: Any, axis: int | Sequence[int] | None = None) -> Array:
    array = asarray(x)
    for i in range(array.ndim) if axis is None else normalize_axis_tuple(axis, array.ndim):
        array = _sliced(array, i, slice(None, None, -1))
    return array


def concatenate(arrays: Sequence[Any], axis: int | None = 0) -> Array:
    parts = [(ravel if axis is None else asarray)(x).value for x in arrays]
    if not parts:
        raise ValueError(f"{user_line()}: there is nothing to concatenate")
    return apply("concat", operator.index(axis or 0), parts)


def stack(arrays: Sequence[Any], axis: int = 0) -> Array:
    return concatenate([expand_dims(x, axis) for x in arrays], axis)


def hstack(arrays: Sequence[Any]) -> Array:
    parts = [x if x.ndim else x[None] for x in map(asarray, arrays)]
    return concatenate(parts, int(any(x.ndim > 1 for x in parts)))


def vstack(arrays: Sequence[Any]) -> Array:
    return concatenate([expand_dims(x, range(max(2 - x.ndim, 0))) for x in map(asarray, arrays)])


def split(x: Any, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    """Into a number of equal parts, or at a list of indices."""
    array, cuts = asarray(x), indices_or_sections
    axis = normalize_axis_index(axis, array.ndim)
    if not is_number(cuts):
        edges = itertools.pairwise([None, *cuts, None])
        return [_sliced(array, axis, slice(*edge)) for edge in edges]
    count, shape = operator.index(cuts), array.value.shape
    is_even = count > 0 and array.shape[axis] % count == 0
    refuse_unless(is_even, ValueError, f"the axis does not split into {count} equal parts")
    parts = _reshaped(
        array, [*shape[:axis], count, size_of(array.shape[axis] // count), *shape[axis + 1 :]]
    )
    return [parts[(*[slice(None)] * axis, i, ...)] for i in range(count)]


def _repeated(x: Array, axis: int, count: Any, each: bool) -> Array:
    trace, shape = x.trace, list(x.value.shape)
    shape.insert(axis + each, size_of(count))
    spread = trace.op("expand", trace.op("unsqueeze", x.value, axis + each), shape)
    return apply("flatten", spread, axis, axis + 1)


def repeat(x: Any, repeats: Any, axis: int | None = None) -> Array:
    """Each element the same number of times."""
    array = ravel(x) if axis is None else asarray(x)
    return _repeated(array, normalize_axis_index(axis or 0, array.ndim), repeats, each=True)


def tile(x: Any, reps: Any) -> Array:
    counts = list(reps) if isinstance(reps, Sequence) else [reps]
    array = asarray(x)
    array = expand_dims(array, range(max(len(counts) - array.ndim, 0))).copy()
    for axis, count in enumerate(counts, array.ndim - len(counts)):
        array = _repeated(array, axis, count, each=False)
    return array


def roll(x: Any, shift: Any, axis: int | None = None) -> Array:
    array = asarray(x)
    if axis is None:
        return reshape(roll(ravel(array), shift, 0), array.shape)
    trace, size = array.trace, array.value.shape[normalize_axis_index(axis, array.ndim)]
    moved = trace.op("sub", trace.op("arange", 0, size), optional_value(shift))
    return apply("gather", array.value, axis, trace.op("mod", moved, trace.op("max", size, 1)))


def pad(x: Any, pad_width: Any, *, constant_values: Any = 0) -> Array:
    """`pad_width` is a number, a pair (before, after), or such a pair for each axis."""
    trace, value = current(), asarray(x).value
    widths = [pad_width] if is_number(pad_width) or is_number(pad_width[0]) else list(pad_width)
    if len(widths) not in (1, value.rank):
        raise ValueError(f"{user_line()}: {len(widths)} widths were given for rank {value.rank}")
    fill = cast_to(constant_values, value.dtype)
    for axis in range(value.rank):
        pair = sizes_of(widths[axis % len(widths)])
        if pair[0] != 0 or pair[-1] != 0:
            value = trace.op("pad", value, axis, pair[0], pair[-1], fill)
    return Array(trace, value)


def diff(x: Any, n: int = 1, axis: int = -1) -> Array:
    array = asarray(x)
    refuse_unless(n >= 0, ValueError, "the order of diff is negative")
    for _ in range(n):
        later, earlier = (_sliced(array, axis, part) for part in (slice(1, None), slice(-1)))
        array = later != earlier if array.dtype == bool else later - earlier
    return array
