"""Which entries of a tree of parameters are one parameter, judged by the memory that they use."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np

from .._binding.c import address
from .._binding.interop import NUMPY_DTYPES, is_jax
from .._calls.store import tensor_of
from .._errors import ArgumentError
from .._native import Buffer


@dataclass
class Tied:
    """One parameter, with all the names and arrays that stand for it."""

    name: str
    buffer: Buffer
    footprint: np.ndarray[Any, Any] | None
    entries: list[tuple[str, Any]] = field(default_factory=list)


def _footprint(array: Any, buffer: Buffer) -> np.ndarray[Any, Any] | None:
    """A NumPy array at the same addresses. It is never read, since they may be a GPU's. Returns
    None where addresses say nothing, as JAX's immutable arrays share memory freely."""
    if is_jax(array) or 0 in buffer.shape:
        return None
    size = NUMPY_DTYPES[buffer.dtype].itemsize
    tensor = tensor_of(buffer)
    strides = (
        tuple(tensor.strides[i] * size for i in range(tensor.rank)) if tensor.strides else None
    )
    layout = {"shape": buffer.shape, "strides": strides, "typestr": f"|V{size}", "version": 3}
    place = {"data": (address(tensor.data), True)}
    return np.asarray(SimpleNamespace(__array_interface__=layout | place))


def _identity(array: Any, tied: Tied) -> Hashable:
    if (x := tied.footprint) is None:
        return id(array)
    strides = tuple(stride for stride, size in zip(x.strides, x.shape, strict=True) if size > 1)
    return x.ctypes.data, tied.buffer.dtype, x.shape, strides


def tie(entries: Iterable[tuple[str, Any]]) -> list[Tied]:
    """Groups named arrays, in their order. Each group goes by its first name."""
    by_object: dict[int, Tied] = {}
    by_memory: dict[Hashable, Tied] = {}
    for name, array in entries:
        if id(array) not in by_object:
            buffer = Buffer(array, name)
            alone = Tied(name, buffer, _footprint(array, buffer))
            by_object[id(array)] = by_memory.setdefault(_identity(array, alone), alone)
        by_object[id(array)].entries.append((name, array))
    return list(by_memory.values())


def _bounds(x: np.ndarray[Any, Any]) -> tuple[int, int]:
    spans = [stride * (size - 1) for stride, size in zip(x.strides, x.shape, strict=True)]
    low = x.ctypes.data + sum(span for span in spans if span < 0)
    return low, low + sum(map(abs, spans)) + x.itemsize


def refuse_overlaps(ties: Sequence[Tied], changes: Sequence[bool]) -> None:
    """Refuses arrays that overlap in part, since a change to one would have to reach the other."""
    spans = [(*_bounds(x.footprint), i) for i, x in enumerate(ties) if x.footprint is not None]
    reaching: list[tuple[int, int]] = []  # the end and the index of those that began earlier
    for low, high, i in sorted(spans):
        reaching = [(end, j) for end, j in reaching if end > low]
        for _, j in reaching:
            one, other = ties[min(i, j)], ties[max(i, j)]
            if (changes[i] or changes[j]) and np.shares_memory(one.footprint, other.footprint):
                raise ArgumentError(
                    f"{one.name} and {other.name} share memory, but not element for element; "
                    "pass one and derive the other in the loss, or copy one to train them apart"
                )
        reaching.append((high, i))
