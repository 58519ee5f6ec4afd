"""How PyTorch lays a tensor out. Pliant's tensors are row-major, so others cross permuted.

Nothing here compares symbolic sizes, which would add guards.
"""

from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

Point = dict[sympy.Symbol, Any]

_STEP = 16


def _formulas(numbers: Sequence[int | torch.SymInt]) -> list[sympy.Expr]:
    return [sympy.Integer(n) if isinstance(n, int) else n.node.expr for n in numbers]


def _traced_point(tensor: torch.Tensor) -> Point:
    """Each symbol's value in the traced call. One that depends on the data gets a likely value."""
    nodes = [n.node for n in (*tensor.shape, *tensor.stride()) if not isinstance(n, int)]
    return {
        symbol: node.shape_env.backed_var_to_val.get(symbol, sympy.Integer(_STEP))
        for node in nodes
        for symbol in node.expr.free_symbols
    }


def _at(point: Point, formula: sympy.Expr) -> int:
    try:
        return int(formula.xreplace(point))
    except (AssertionError, ZeroDivisionError):  # it is not defined there
        return -1


def _away_from_one(sizes: Sequence[sympy.Expr], point: Point) -> Point:
    """A nearby point with fewer sizes of 0 and 1, since those make different strides equal."""

    def score(point: Point) -> int:
        return sum(min(_at(point, size), 2) for size in sizes)

    for symbol in sorted(point, key=str):
        steps = (0, _STEP) if symbol.is_nonnegative else (0, _STEP, -_STEP)
        point = max(({**point, symbol: point[symbol] + step} for step in steps), key=score)
    return point


def memory_order(tensor: torch.Tensor) -> list[int]:
    """The axes from outermost to innermost. An axis whose size is always 1 keeps its place."""
    sizes, strides = _formulas(tensor.shape), _formulas(tensor.stride())
    moving = [axis for axis, size in enumerate(sizes) if size != 1 and strides[axis] != 0]
    traced = _traced_point(tensor)
    points = [_away_from_one(sizes, traced)]
    if all(_at(traced, strides[axis]) > 0 for axis in moving):
        points.insert(0, traced)
    by_stride = iter(sorted(moving, key=lambda axis: [-_at(p, strides[axis]) for p in points]))
    return [next(by_stride) if axis in moving else axis for axis in range(len(sizes))]


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def is_identity(order: Sequence[int]) -> bool:
    return all(place == axis for place, axis in enumerate(order))


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether it is row-major once its axes are in the order of memory."""
    sizes, strides = _formulas(tensor.shape), _formulas(tensor.stride())
    point, expected = _away_from_one(sizes, _traced_point(tensor)), 1
    for axis in reversed(memory_order(tensor)):
        size = _at(point, sizes[axis])
        if size != 1 and _at(point, strides[axis]) != expected:
            return False
        expected *= size
    return True


def is_reachable(tensor: torch.Tensor) -> bool:
    """Whether it is on the CPU or the first GPU."""
    return tensor.device.type == "cpu" or (tensor.is_cuda and not tensor.device.index)


def fills_storage(tensor: torch.Tensor) -> bool:
    filled = tensor.numel() * tensor.element_size()
    return bool(statically_known_true(tensor.untyped_storage().nbytes() == filled))
