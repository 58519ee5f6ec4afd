"""Convolution and pooling."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from ..._binding.graph import Value
from .builder import Builder, Size, lowering
from .elementwise import widened


def _options(
    b: Builder, strides: Any, padding: Any, dilations: Any, spacing: Any
) -> dict[str, Any]:
    return {
        "strides": list(map(int, strides)),
        "padding_before": b.sizes(before for before, _ in padding),
        "padding_after": b.sizes(after for _, after in padding),
        "dilations": list(map(int, dilations)),
        "input_dilations": list(map(int, spacing)),
    }


def _inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


@lowering("conv_general_dilated")
def _convolution(
    b: Builder,
    x: Value,
    kernel: Value,
    *,
    window_strides: Any,
    padding: Any,
    lhs_dilation: Any,
    rhs_dilation: Any,
    dimension_numbers: Any,
    feature_group_count: Any,
    batch_group_count: Any,
) -> Any:
    (batch, channels, *spatial), (outputs, inputs, *taps), (rows, features, *places) = (
        dimension_numbers
    )
    options = _options(b, window_strides, padding, rhs_dilation, lhs_dilation)
    options |= {"groups": int(feature_group_count), "batch_groups": int(batch_group_count)}
    if b.dtype != x.dtype:
        x, kernel = b.ops.cast(x, b.dtype), b.ops.cast(kernel, b.dtype)
    x = b.ops.permute(x, [batch, *spatial, channels])
    result = b.ops.convolution(x, b.ops.permute(kernel, [*taps, inputs, outputs]), None, options)
    return b.ops.reshape(b.ops.permute(result, _inverse([rows, *places, features])), b.shape)


class _Pool:
    """JAX has a window along every axis. Those of one element are left out, and the others moved
    last."""

    def __init__(
        self,
        b: Builder,
        window_dimensions: Any,
        window_strides: Any,
        padding: Any,
        base_dilation: Any = None,
        window_dilation: Any = None,
    ) -> None:
        ones = [1] * len(window_dimensions)
        columns = window_strides, padding, window_dilation or ones, base_dilation or ones
        rows = list(zip(window_dimensions, *columns, strict=True))
        pooled = [axis for axis, row in enumerate(rows) if row != (1, 1, (0, 0), 1, 1)]
        pooled = pooled or [len(rows) - 1]
        self._b, self._kept = b, len(rows) - len(pooled)
        self._order = [axis for axis in range(len(rows)) if axis not in pooled] + pooled
        self._sizes: list[Size] = b.sizes(window_dimensions[axis] for axis in pooled)
        self._options = _options(b, *([column[axis] for axis in pooled] for column in columns))

    def arranged(self, x: Value) -> Value:
        return self._b.graph.value("permute", x, self._order)

    def restored(self, y: Value, like: Sequence[Size]) -> Any:
        shape = [like[axis] for axis in self._order]
        return self._b.ops.permute(self._b.ops.reshape(y, shape), _inverse(self._order))

    def reduce(self, name: str, x: Value) -> Value:
        return self._b.graph.value(f"{name}_pool", self.arranged(x), self._sizes, self._options)

    def flat(self, y: Value) -> Any:
        """An arranged array, with its pooled axes as one."""
        return self._b.ops.reshape(y, [*y.shape[: self._kept], math.prod(y.shape[self._kept :])])

    def choices(self, select_prim: Any, x: Value) -> Any:
        return self.flat(self.reduce("argmax" if select_prim.name == "ge" else "argmin", x))


def _reduce_window(name: str, b: Builder, x: Value, **window: Any) -> Any:
    pool = _Pool(b, **window)
    return pool.restored(pool.reduce(name, widened(b, x)), b.shape)


for _name in "sum", "max", "min":
    lowering(f"reduce_window_{_name}")(functools.partial(_reduce_window, _name))


@lowering("select_and_scatter_add")
def _pool_gradient(b: Builder, source: Value, x: Value, *, select_prim: Any, **window: Any) -> Any:
    pool = _Pool(b, **window)
    chosen, terms = pool.choices(select_prim, x), pool.flat(pool.arranged(widened(b, source)))
    zeros = b.ops.full(0, terms.dtype, list(pool.flat(pool.arranged(x)).shape))
    total = b.ops.scatter_add(zeros, -1, b.ops.max(chosen, 0), b.ops.where(chosen >= 0, terms, 0))
    return pool.restored(total, b.shape)


@lowering("select_and_gather_add")
def _pool_tangent(b: Builder, tangents: Value, x: Value, *, select_prim: Any, **window: Any) -> Any:
    pool = _Pool(b, **window)
    chosen = pool.choices(select_prim, x)
    found = b.ops.gather_along(pool.flat(pool.arranged(tangents)), -1, b.ops.max(chosen, 0))
    return pool.restored(b.ops.where(chosen >= 0, found, 0), b.shape)
