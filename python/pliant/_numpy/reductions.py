"""NumPy's reductions. `axis` is None for all, an int, or a tuple of ints."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from .._binding.graph import ALL_AXES
from .._binding.interop import dtype_name
from .._tracing.array import REALS, Array
from .._tracing.numbers import LIMITS, refuse_unless
from .._tracing.operands import apply, asarray, value_of
from .._tracing.selection import Selection
from .._tracing.trace import current, user_line
from .elementwise import (
    as_real,
    astype,
    is_real,
    maximum,
    minimum,
    sqrt,
)
from .indexing import take_along_axis

Axes = int | Sequence[int] | None


def _axes_of(x: Array, axis: Axes) -> list[int]:
    return sorted(range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim))


# What the padding of a selection becomes, so that it has no effect. An integer saturates.
_IDENTITIES = {"sum": 0, "prod": 1, "amax": -math.inf, "amin": math.inf, "logsumexp": -math.inf}


def _reduce_selection(op: str, x: Selection, axis: Axes, keepdims: bool) -> Array:
    if 0 not in _axes_of(x, axis):
        return x.like(_reduce(op, x.padded, axis, keepdims))
    padded = as_real(x.padded) if op == "logsumexp" else x.padded.value
    fill = _IDENTITIES[op] > 0 if padded.dtype == "bool" else _IDENTITIES[op]
    return _reduce(op, Array(x.trace, x.chosen(padded, fill)), axis, keepdims)


def _reduce(op: str, x: Array, axis: Axes, keepdims: bool, *more: Any) -> Array:
    if isinstance(x, Selection) and op in _IDENTITIES:
        return _reduce_selection(op, x, axis, keepdims)
    trace, value, axes = x.trace, x.value, _axes_of(x, axis)
    if len(axes) == x.ndim:
        result = trace.op(op, value, ALL_AXES, *more)
    elif not axes:
        result = trace.op(op, trace.op("unsqueeze", value, 0), 0, *more)
    else:  # as one axis, in the place of the first
        rest = [i for i in range(x.ndim) if i not in axes]
        gathered = trace.op("permute", value, rest[: axes[0]] + axes + rest[axes[0] :])
        result = trace.op(
            op, trace.op("flatten", gathered, axes[0], axes[0] + len(axes) - 1), axes[0], *more
        )
    if keepdims:
        result = trace.op(
            "reshape", result, [1 if i in axes else s for i, s in enumerate(value.shape)]
        )
    return Array(trace, result)


def sum(x: Any, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Array:
    return asarray(_reduce("sum", asarray(x, dtype), axis, keepdims), dtype)


def prod(x: Any, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Array:
    return asarray(_reduce("prod", asarray(x, dtype), axis, keepdims), dtype)


def mean(x: Any, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Array:
    if dtype is not None and dtype_name(dtype) not in REALS:
        raise TypeError(f"{user_line()}: a mean is a float, and cannot be {dtype}")
    array = asarray(x, dtype)
    if isinstance(array, Selection):
        count = math.prod(array.shape[i] for i in _axes_of(array, axis))
        total = sum(astype(array, "f64"), axis, keepdims=keepdims)
        return astype(total / count, array.dtype if is_real(array) else "f32")
    if array.value.dtype in LIMITS:  # whose sum float32 cannot hold
        return asarray(_reduce("mean", asarray(array, "f64"), axis, keepdims), "f32")
    return _reduce("mean", Array(current(), as_real(array)), axis, keepdims)


def _extreme(name: str, op: str, x: Any, axis: Axes, keepdims: bool, initial: Any = None) -> Array:
    array = asarray(x)
    for i in _axes_of(array, axis) if initial is None else ():
        refuse_unless(array.shape[i] > 0, ValueError, f"{name} of nothing")
    result = _reduce(op, array, axis, keepdims)
    if initial is None:
        return result
    return (maximum if name == "max" else minimum)(result, asarray(initial, array.dtype))


def max(x: Any, axis: Axes = None, *, keepdims: bool = False, initial: Any = None) -> Array:
    """An empty axis is refused, unless there is an `initial` value."""
    return _extreme("max", "amax", x, axis, keepdims, initial)


def min(x: Any, axis: Axes = None, *, keepdims: bool = False, initial: Any = None) -> Array:
    return _extreme("min", "amin", x, axis, keepdims, initial)


def argmax(x: Any, axis: int | None = None, *, keepdims: bool = False) -> Array:
    return _extreme("argmax", "argmax", x, axis, keepdims)


def argmin(x: Any, axis: int | None = None, *, keepdims: bool = False) -> Array:
    return _extreme("argmin", "argmin", x, axis, keepdims)


def count_nonzero(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Array:
    return sum(astype(x, bool, copy=False), axis, keepdims=keepdims)


def any(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Array:
    return count_nonzero(x, axis, keepdims=keepdims) > 0


def all(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Array:
    return ~any(~astype(x, bool, copy=False), axis, keepdims=keepdims)


def var(x: Any, axis: Axes = None, *, ddof: Any = 0, keepdims: bool = False) -> Array:
    return _reduce("variance", asarray(x), axis, keepdims, value_of(ddof))


def std(x: Any, axis: Axes = None, *, ddof: Any = 0, keepdims: bool = False) -> Array:
    return sqrt(var(x, axis, ddof=ddof, keepdims=keepdims))


def norm(x: Any, *, axis: Axes = None, keepdims: bool = False) -> Array:
    """The square root of the sum of squares."""
    array = Array(current(), as_real(x))
    return sqrt(sum(array * array, axis, keepdims=keepdims))


def logsumexp(x: Any, axis: Axes = None, *, keepdims: bool = False) -> Array:
    return _reduce("logsumexp", asarray(x), axis, keepdims)


def _along(x: Any, axis: int | None) -> tuple[Array, int]:
    array = Array(current(), value_of(x))
    return (array.ravel(), 0) if axis is None else (array, normalize_axis_index(axis, array.ndim))


def cumsum(x: Any, axis: int | None = None) -> Array:
    array, axis = _along(x, axis)
    return apply("cumsum", array.value, axis)


def cumprod(x: Any, axis: int | None = None) -> Array:
    array, axis = _along(x, axis)
    return apply("cumprod", array.value, axis)


def cummax(x: Any, axis: int | None = None) -> Array:
    array, axis = _along(x, axis)
    return apply("cummax", array.value, axis)


def cummin(x: Any, axis: int | None = None) -> Array:
    array, axis = _along(x, axis)
    return apply("cummin", array.value, axis)


def logcumsumexp(x: Any, axis: int | None = None) -> Array:
    array, axis = _along(x, axis)
    return apply("logcumsumexp", array.value, axis)


def _bitwise(op: str) -> Callable[..., Array]:
    return lambda x, axis=0, *, keepdims=False: _reduce(op, asarray(x), axis, keepdims)


reduce_and, reduce_or, reduce_xor = map(_bitwise, ("reduce_and", "reduce_or", "reduce_xor"))


def argsort(x: Any, axis: int | None = -1, *, descending: bool = False) -> Array:
    """Stable, with NaN last."""
    array, axis = _along(x, axis)
    return apply("argsort", array.value, axis, bool(descending))


def sort(x: Any, axis: int | None = -1, *, descending: bool = False) -> Array:
    array, axis = _along(x, axis)
    return take_along_axis(array, argsort(array, axis, descending=descending), axis)
