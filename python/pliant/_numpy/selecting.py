"""NumPy's functions whose results have a length that depends on data."""

from __future__ import annotations

from typing import Any

from .._binding.c import ffi
from .._binding.graph import Value
from .._tracing.array import Array
from .._tracing.operands import asarray, value_of
from .._tracing.selection import Selection
from .._tracing.trace import current, user_line


def _counted(op: str, *operands: Value) -> Selection:
    trace, count = current(), ffi.new("pli_value **")
    padded = trace.op(op, *operands, count)
    return Selection(trace, padded, trace.graph.wrap(count[0]))


def select(x: Array, mask: Array) -> Selection:
    """x[mask], for a mask of the leading axes."""
    for size, other in zip(x.value.shape, mask.value.shape, strict=False):
        x.trace.assume_equal(size, other)
    return _counted("compress", x.value, mask.value)


def spread(updates: Selection, mask: Value) -> Value:
    """The inverse of `select`, with any of the updates where the mask is false."""
    op = updates.trace.op
    flat = op("reshape", mask, [-1])
    updates.require_length(op("sum", flat, 0))
    places = op("max", op("cumsum", flat, 0) - 1, 0)
    return op("gather", updates.padded.value, 0, op("reshape", places, list(mask.shape)))


def argwhere(x: Any) -> Array:
    """The indices of the elements that are not zero, a row for each."""
    return _counted("nonzero", value_of(x))


def nonzero(x: Any) -> tuple[Array, ...]:
    """The same indices, as an array for each axis."""
    if asarray(x).ndim == 0:
        raise ValueError(f"{user_line()}: nonzero needs an array with an axis")
    rows = _counted("nonzero", value_of(x))
    columns = [rows.padded[:, axis].value for axis in range(asarray(x).ndim)]
    return tuple(Selection(rows.trace, column, rows.count) for column in columns)


def flatnonzero(x: Any) -> Array:
    return nonzero(asarray(x).ravel())[0]
