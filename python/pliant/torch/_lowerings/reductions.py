"""Sums, extremes and other reductions."""

import math
from collections.abc import Sequence
from typing import Any

from ..._binding.graph import Value
from .registry import Builder, Operand, axis_of, lowers

Dims = int | Sequence[int] | None


def axes_of(x: Value, dims: Dims) -> list[int]:
    """No axes means all of them."""
    dims = [dims] if isinstance(dims, int) else dims
    return sorted({axis_of(x, dim) for dim in dims} if dims and x.rank else range(x.rank))


def reduce(b: Builder, name: str, x: Value, axes: Sequence[int]) -> Value:
    """The axes stay, with size 1. Neighbours are reduced as one, which leaves one loop to fuse."""
    kept = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    starts = [axis for axis in axes if axis - 1 not in axes]
    ends = [axis for axis in axes if axis + 1 not in axes]
    for start, end in reversed(list(zip(starts, ends, strict=True))):
        x = b.graph.op(name, b.ops.flatten(x, start, end), start)
    result: Value = b.ops.reshape(x, kept)
    return result


def count_of(b: Builder, x: Value, axes: Sequence[int]) -> Value:
    return b.cast(math.prod(x.shape[axis] for axis in axes), x.dtype)


def mean_of(b: Builder, x: Value, axes: Sequence[int]) -> Value:
    return reduce(b, "sum", x, axes) / count_of(b, x, axes)


def _require_entries(b: Builder, x: Value, dims: Dims) -> None:
    for axis in axes_of(x, dims):
        b.require(x.shape[axis] > 0, f"axis {axis} is empty, so it has no greatest or least entry")


def _reduction(op: str, *names: str, needs_entries: bool = False) -> None:
    def lowering(b: Builder, x: Value, dims: Dims = None, *_: Any, **__: Any) -> Any:
        if needs_entries:
            _require_entries(b, x, dims)
        return b.ops.reshape(reduce(b, op, b.wide(x), axes_of(x, dims)), b.shape)

    lowers(*names)(lowering)


_reduction("sum", "sum", "sum.dim_IntList")
_reduction("prod", "prod", "prod.dim_int")
_reduction("amax", "amax", "max", needs_entries=True)
_reduction("amin", "amin", "min", needs_entries=True)


def _truth(op: str, *names: str) -> None:
    def lowering(b: Builder, x: Value, dims: Dims = None, keepdim: bool = False) -> Any:
        axes = [] if dims == [] else axes_of(x, dims)  # for these two, no axes means none
        return b.ops.reshape(reduce(b, op, b.cast(x, "bool"), axes), b.shape)

    lowers(*names)(lowering)


_truth("amax", "any", "any.dim", "any.dims")
_truth("amin", "all", "all.dim", "all.dims")


@lowers("mean", "mean.dim")
def mean(b: Builder, x: Value, dims: Dims = None, *_: Any, **__: Any) -> Any:
    return b.ops.reshape(mean_of(b, b.wide(x), axes_of(x, dims)), b.shape)


@lowers("var_mean.correction")
def var_mean(
    b: Builder, x: Value, dims: Dims = None, *, correction: Operand | None = None, **_: Any
) -> tuple[Any, Any]:
    x, axes = b.wide(x), axes_of(x, dims)
    average = mean_of(b, x, axes)
    freedom = b.ops.max(count_of(b, x, axes) - b.wide(1 if correction is None else correction), 0)
    variance = reduce(b, "sum", (x - average) * (x - average), axes) / freedom
    return b.ops.reshape(variance, b.shape), b.ops.reshape(average, b.shape)


@lowers("var.correction")
def var(b: Builder, *arguments: Any, **named: Any) -> Any:
    return var_mean(b, *arguments, **named)[0]


@lowers("std.correction")
def std(b: Builder, *arguments: Any, **named: Any) -> Any:
    return b.ops.sqrt(var(b, *arguments, **named))


def _extreme(name: str) -> None:
    def place(b: Builder, x: Value, dim: int | None = None, keepdim: bool = False) -> Any:
        _require_entries(b, x, dim)
        if dim is None or x.rank == 0:
            x, dim = b.ops.reshape(x, [-1]), 0
        return b.ops.reshape(b.graph.op(f"arg{name}", x, dim), b.shape)

    def value_and_place(b: Builder, x: Value, dim: int, keepdim: bool = False) -> tuple[Any, Any]:
        value = reduce(b, f"a{name}", b.wide(x), axes_of(x, dim))
        return b.ops.reshape(value, b.shape), place(b, x, dim)

    lowers(f"arg{name}")(place)
    lowers(f"{name}.dim")(value_and_place)


_extreme("max")
_extreme("min")


@lowers("cumsum")
def cumsum(b: Builder, x: Value, dim: int, **_: Any) -> Any:
    return b.ops.cumsum(b.wide(x), dim) if x.rank else x
