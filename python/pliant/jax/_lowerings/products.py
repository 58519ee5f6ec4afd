"""Matrix products."""

import math
from collections.abc import Sequence
from typing import Any

from ..._binding.graph import Value
from .builder import Builder, lowering
from .elementwise import is_real


def _matrices(
    b: Builder, x: Value, batch: Sequence[int], rows: list[int], columns: list[int]
) -> Any:
    """x as [batch..., rows, columns]. Each group of axes is merged where it lies, so that the
    product reads x in place if it can."""
    swaps = bool(rows and columns and columns[0] < rows[0])
    groups = (columns, rows) if swaps else (rows, columns)
    sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
    ordered = b.ops.permute(x, [*batch, *groups[0], *groups[1]])
    merged = b.ops.reshape(ordered, [*(x.shape[axis] for axis in batch), *sizes])
    return b.ops.transpose(merged, -1, -2) if swaps else merged


def _product(b: Builder, x: Value, y: Value) -> Any:
    """Sums are at least as wide as the result."""
    if x.dtype == y.dtype == "bf16" and b.dtype != "f64":
        return b.ops.matmul_bf16(x, y)
    if x.dtype == y.dtype == "bool":
        return b.ops.matmul(b.ops.cast(x, "i32"), b.ops.cast(y, "i32"))
    is_narrow = b.dtype in ("f16", "bf16") or (is_real(x) and "f" not in b.dtype)
    dtype = "f32" if is_narrow else b.dtype
    # The kernels widen a 16-bit right operand as they read it.
    return b.ops.matmul(b.ops.cast(x, dtype), y if is_real(y) else b.ops.cast(y, dtype))


@lowering("dot_general")
def _dot_general(b: Builder, x: Value, y: Value, *, dimension_numbers: Any) -> Any:
    contracted, batch = ([list(map(int, axes)) for axes in pair] for pair in dimension_numbers)
    free = [
        [axis for axis in range(operand.rank) if axis not in contracted[side] + batch[side]]
        for side, operand in enumerate((x, y))
    ]
    pairs = sorted(zip(*contracted, strict=True))
    left = _matrices(b, x, batch[0], free[0], [axis for axis, _ in pairs])
    right = _matrices(b, y, batch[1], [axis for _, axis in pairs], free[1])
    return b.ops.reshape(b.ops.cast(_product(b, left, right), b.dtype), b.shape)


@lowering("ragged_dot_general")
def _ragged_dot(
    b: Builder, x: Value, y: Value, group_sizes: Value, *, ragged_dot_dimension_numbers: Any
) -> Any:
    """The forms of jax.lax.ragged_dot and of its two gradients."""
    numbers = ragged_dot_dimension_numbers
    (left, right), batch = numbers.dot_dimension_numbers
    form = (
        x.rank,
        y.rank,
        *left,
        *right,
        *numbers.lhs_ragged_dimensions,
        *numbers.rhs_group_dimensions,
    )
    offsets = b.ops.pad(b.ops.cumsum(group_sizes, 0), 0, 1, 0, 0)
    offsets = b.ops.min(offsets, x.shape[0])
    if not any(batch) and form in ((2, 3, 1, 1, 0, 0), (2, 3, 1, 2, 0, 0)):
        stack = b.ops.transpose(y, 1, 2) if right[0] == 1 else y
        return b.ops.grouped_matmul(x, b.ops.flatten(stack, 0, 1), offsets)
    if not any(batch) and form == (2, 2, 0, 0, 0):
        groups, inputs, outputs = b.shape
        stack = b.ops.distinct(b.ops.full(0, y.dtype, [groups * outputs, inputs]))
        product = b.ops.grouped_matmul(x, stack, offsets)
        (gradient,) = b.graph.vjp([product], [b.ops.cast(y, product.dtype)], [stack])
        return b.ops.transpose(b.ops.reshape(gradient, [groups, outputs, inputs]), 1, 2)
    raise b.refuse(f"ragged_dot_general with {numbers}")
