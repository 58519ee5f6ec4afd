"""NumPy's functions that make arrays. Sizes may be symbolic, and floats are f32 by default."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from .._binding.interop import dtype_name
from .._tracing.array import Array, Scalar, size_of, sizes_of
from .._tracing.numbers import refuse_unless
from .._tracing.operands import asarray, expanded, plain
from .._tracing.trace import current, user_line
from .elementwise import where


def array(x: Any, dtype: Any = None) -> Array:
    """As `asarray`, but always a copy, which can be written."""
    return asarray(x, dtype).copy()


def full(shape: Any, fill_value: Any, dtype: Any = None) -> Array:
    trace = current()
    return Array(trace, expanded(trace, asarray(fill_value, dtype).value, sizes_of(shape)))


def zeros(shape: Any, dtype: Any = "f32") -> Array:
    return full(shape, 0, dtype_name(dtype))


def ones(shape: Any, dtype: Any = "f32") -> Array:
    return full(shape, 1, dtype_name(dtype))


def full_like(x: Any, fill_value: Any, dtype: Any = None) -> Array:
    model = asarray(x)
    return full(model.shape, fill_value, model.dtype if dtype is None else dtype)


def zeros_like(x: Any, dtype: Any = None) -> Array:
    return full_like(x, 0, dtype)


def ones_like(x: Any, dtype: Any = None) -> Array:
    return full_like(x, 1, dtype)


def arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Array:
    trace = current()
    start, stop, step = map(plain, (0, start, step) if stop is None else (start, stop, step))
    if any(isinstance(x, float) for x in (start, stop, step)):
        steps = arange(math.ceil((stop - start) / step), dtype="f64")
        return asarray(start + steps * step, "f32" if dtype is None else dtype)
    if isinstance(step, Scalar) or step != 1:
        return asarray(start + arange(-((start - stop) // step)) * step, dtype)
    value = trace.op("arange", size_of(start), size_of(stop))
    if trace.graph.prove(trace.op("ge", size_of(start), 0)):
        trace.non_negative.add(value)
    return asarray(Array(trace, value), dtype)


def linspace(
    start: Any, stop: Any, num: Any = 50, endpoint: bool = True, *, dtype: Any = "f32"
) -> Array:
    refuse_unless(num >= 0, ValueError, "the number of samples is negative")
    gaps = where(num > 1, num - 1, 1) if endpoint else num
    return asarray(start + arange(num, dtype="f64") * (stop - start) / gaps, dtype)


def _diagonals(rows: Any, columns: Any) -> Array:
    return arange(rows if columns is None else columns) - arange(rows)[:, None]


def _offset(k: Any) -> Any:
    if isinstance(plain(k), float):
        raise TypeError(f"{user_line()}: a diagonal is given by an int, and not by {k!r}")
    return k


def eye(rows: Any, columns: Any = None, k: Any = 0, dtype: Any = "f32") -> Array:
    for size in rows, rows if columns is None else columns:
        refuse_unless(size >= 0, ValueError, "a size is negative")
    return asarray(_diagonals(rows, columns) == _offset(k), dtype)


def _triangle(x: Any, keeps: Callable[[Array], Array]) -> Array:
    """A vector stands for each row of a square."""
    matrix = asarray(x)
    if not matrix.ndim:
        raise ValueError(f"{user_line()}: {matrix!r} has no triangle")
    rows, columns = (matrix.shape[-1], *matrix.shape)[-2:]
    return where(keeps(_diagonals(rows, columns)), matrix, asarray(0, matrix.dtype))


def tril(x: Any, k: Any = 0) -> Array:
    return _triangle(x, lambda diagonals: diagonals <= _offset(k))


def triu(x: Any, k: Any = 0) -> Array:
    return _triangle(x, lambda diagonals: diagonals >= _offset(k))
