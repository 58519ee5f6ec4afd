"""Reductions, running reductions and sorting."""

import functools
from collections.abc import Sequence
from typing import Any

from ..._binding.graph import Value
from .builder import Builder, lowering
from .elementwise import widened
from .shapes import flipped

_REDUCTIONS = {"sum": "sum", "prod": "prod", "max": "amax", "min": "amin"}
_REDUCTIONS |= {name: f"reduce_{name}" for name in ("and", "or", "xor")}
_RUNNING = {name: name for name in ("cumsum", "cumprod", "cummax", "cummin")}
_RUNNING["cumlogsumexp"] = "logcumsumexp"


def _reduce(name: str, b: Builder, x: Value, *, axes: Sequence[int]) -> Value:
    """Neighbouring axes are reduced as one, which leaves one reduction to fuse."""
    x, pending = widened(b, x), sorted(map(int, axes))
    while pending:
        first = last = pending.pop()
        while pending and pending[-1] == first - 1:
            first = pending.pop()
        x = b.graph.value(name, b.ops.flatten(x, first, last), first)
    return x


def _run(name: str, b: Builder, x: Value, *, axis: int, reverse: bool) -> Value:
    result = b.graph.value(name, flipped(b, x, axis) if reverse else x, axis)
    return flipped(b, result, axis) if reverse else result


def _position(name: str, b: Builder, x: Value, *, axes: Sequence[int]) -> Value:
    return b.graph.value(name, x, int(axes[0]))


for _theirs, _ours in _REDUCTIONS.items():
    lowering(f"reduce_{_theirs}")(functools.partial(_reduce, _ours))
for _theirs, _ours in _RUNNING.items():
    lowering(_theirs)(functools.partial(_run, _ours))
for _name in "argmax", "argmin":
    lowering(_name)(functools.partial(_position, _name))


@lowering("sort")
def _sort(b: Builder, *operands: Value, dimension: int, num_keys: int) -> list[Value]:
    """Stable sorts by each key in turn, from the least significant."""
    order = b.ops.argsort(operands[num_keys - 1], dimension, False)
    for key in reversed(operands[: num_keys - 1]):
        step = b.ops.argsort(b.ops.gather_along(key, dimension, order), dimension, False)
        order = b.ops.gather_along(order, dimension, step)
    return [b.ops.gather_along(x, dimension, order) for x in operands]


def _best(b: Builder, x: Value, axis: int, greatest: bool) -> list[Value]:
    order = b.ops.top_k(x, axis, b.shape[axis], greatest)
    return [b.ops.gather_along(x, axis, order), order]


@lowering("top_k")
def _top_k(b: Builder, x: Value, *, k: Any, axis: int) -> list[Value]:
    return _best(b, x, axis, True)


@lowering("approx_top_k")
def _approx_top_k(
    b: Builder, x: Value, *, reduction_dimension: int, is_max_k: bool, **others: Any
) -> list[Value]:
    """It is exact, as on XLA's CPU."""
    return _best(b, x, reduction_dimension, is_max_k)
