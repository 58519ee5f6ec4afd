"""Whether NumPy's reshape gives a view or a copy, which depends on an array's strides.

The question arises only once a write would show the difference, so other functions get no guard."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from .._tracing.array import Array


def row_major(shape: Sequence[Any]) -> list[Any]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _strides_of(x: Array) -> list[Any]:
    """The strides in elements. An argument is taken to be row-major, and any other is refused."""
    if view := x.view():
        return view.strides(_strides_of(view.parent))
    if x.port:
        x.trace.graph.row_major.add(x.port)
    return row_major(x.shape)


def _runs(shape: Sequence[Any], strides: Sequence[Any]) -> list[tuple[Any, Any]]:
    """The size and stride of each group of axes that can be walked as one, the innermost first."""
    runs: list[tuple[Any, Any]] = []
    for size, stride in zip(shape[::-1], strides[::-1], strict=True):
        if runs and runs[-1][0] * runs[-1][1] == stride:
            runs[-1] = runs[-1][0] * size, runs[-1][1]
        elif size != 1:
            runs.append((size, stride))
    return runs


def reshaped_strides(
    before: Sequence[Any], strides: Sequence[Any], after: Sequence[Any]
) -> list[Any] | None:
    """The strides of a reshaped view, or None if a new axis would span two runs."""
    runs, covered, found = _runs(before, strides) or [(1, 1)], 1, []
    for size in after[::-1]:
        if len(runs) > 1 and covered == runs[0][0]:
            runs, covered = runs[1:], 1
        found.append(covered * runs[0][1])
        covered *= size
        if len(runs) > 1 and covered > runs[0][0]:
            return None
    return found[::-1]


def only_splits(x: Array, shape: Sequence[Any]) -> bool:
    """Whether no call merges two axes, so that any strides will do."""

    def cuts(sizes: Sequence[Any]) -> list[tuple[Any, Any]]:
        return [(math.prod(sizes[:i]), math.prod(sizes[i:])) for i in range(len(sizes) + 1)]

    return all(
        any((before == left) is True or (after == right) is True for left, right in cuts(shape))
        for before, after in cuts(x.shape)
    )


def reshape_is_view(x: Array, shape: Sequence[Any]) -> bool:
    if only_splits(x, shape):
        return True
    strides = _strides_of(x)
    if _is_row_major(x, strides) or x.size == 0:
        return True
    return reshaped_strides(x.shape, strides, shape) is not None


def ravel_is_view(x: Array) -> bool:
    strides = _strides_of(x)
    if _is_row_major(x, strides) or x.size <= 1:
        return True
    runs = _runs(x.shape, strides)
    return len(runs) == 1 and bool(runs[0][1] == 1)


def _is_row_major(x: Array, strides: Sequence[Any]) -> bool:
    """Whether the strides are row-major at every size."""
    return all((a == b) is True for a, b in zip(strides, row_major(x.shape), strict=True))
