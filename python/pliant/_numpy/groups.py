"""Sorting rows into groups, and multiplying each group by its own matrix."""

from __future__ import annotations

from typing import Any

from .._binding.c import ffi
from .._tracing.array import Array, size_of
from .._tracing.operands import apply, value_of
from .._tracing.trace import current


def group_by(indices: Any, groups: Any) -> tuple[Array, Array, Array]:
    """Sorts the entries of `indices`, each below `groups`, and gives (order, offsets, inverse).
    `order` is the stable argsort of the flattened indices, and group g is its part from offsets[g]
    to offsets[g + 1]. `inverse`, shaped like `indices`, gives each entry's place in `order`."""
    trace, operands = current(), (value_of(indices), size_of(groups))
    found = ffi.new("pli_value *[3]")
    with trace.building() as graph:
        graph.op("group_by", *operands, found, found + 1, found + 2)
    order, offsets, inverse = (Array(trace, graph.wrap(pointer)) for pointer in found)
    return order, offsets, inverse


def grouped_matmul(x: Any, weights: Any, offsets: Any) -> Array:
    """Multiplies x[offsets[g]:offsets[g + 1]] by the transpose of group g's matrix. x is
    [rows, in], and `weights` is the matrices one after another, [groups * out, in]. The result is
    [rows, out] in f32, or f64 if an operand is. Rows past the last offset give zeros."""
    return apply("grouped_matmul", value_of(x), value_of(weights), value_of(offsets))
