"""All that a trace took from outside, as steps that each call repeats in native/reads.c.

A step looks up an item or an attribute, or calls a function, and keeps the result in its cell. Its
check says what the trace relies on. An array's cell is passed to the program, so that it is current
at each call; a number, which was compiled in, must be equal."""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .. import _native

MISSING: Any = object()

_ATOMS = (type(None), type(...), bool, int, float, complex, str, bytes, range)


class Op(enum.IntEnum):
    GIVEN = 0  # a part of the call's arguments
    CONSTANT = 1
    ITEM = 2
    ATTRIBUTE = 3
    CALL = 4


class Check(enum.IntEnum):
    NONE = 0
    SAME = 1
    EQUAL = 2
    TYPE = 3
    ALIAS = 4  # of an earlier cell
    ITEMS = 5


def is_atom(x: Any) -> bool:
    """Whether it cannot change, and any equal one would do as well."""
    kind = type(x)
    if issubclass(kind, np.generic | np.dtype):
        return not issubclass(kind, np.floating | np.void)
    return kind in _ATOMS or x is MISSING


def contents_of(array: Any) -> tuple[Any, ...]:
    """Equal for NumPy arrays with equal elements."""
    plain = np.ascontiguousarray(array)
    data = plain.tobytes() if plain.dtype.hasobject else plain.reshape(-1).view(np.uint8)
    mask = np.ma.getmask(array).tobytes() if hasattr(array, "mask") else None
    return np.shape(array), plain.dtype, _native.digest(data), mask


@dataclass
class _Step:
    op: Op
    operands: tuple[int, ...]
    key: Any
    check: Check = Check.NONE
    expected: Any = None
    optional: bool = False  # left out unless its cell is used


class Tape:
    """The steps, while a function is traced."""

    def __init__(self) -> None:
        self.steps: list[_Step] = []
        self.values: list[Any] = []  # of each cell, in the call that is traced
        self.names: list[str] = []
        self.unrepeatable = ""  # why the trace holds for this call alone

    def add(self, op: Op, operands: tuple[int, ...], key: Any, value: Any, name: str) -> int:
        self.steps.append(_Step(op, operands, key))
        self.values.append(value)
        self.names.append(name)
        return len(self.steps) - 1

    def constant(self, value: Any, name: str = "") -> int:
        cell = self.add(Op.CONSTANT, (), value, value, name)
        self.steps[cell].optional = True
        return cell

    def call(self, function: Callable[..., Any], cell: int) -> int:
        return self.add(Op.CALL, (cell,), function, function(self.values[cell]), self.names[cell])

    def transpose_of(self, cell: int) -> int | None:
        """The cell whose `.T` this is."""
        step = self.steps[cell]
        return step.operands[0] if step.optional and step.op == Op.CALL else None

    def expect(self, cell: int, check: Check, expected: Any = None) -> None:
        self.steps[cell].check, self.steps[cell].expected = check, expected

    def pin(self, cell: int, function: Callable[[Any], Any] = contents_of) -> int:
        """Has each call check that a function of a cell gives what it does now."""
        found = self.call(function, cell)
        self.expect(found, Check.EQUAL, self.values[found])
        return found

    def finish(self, used: Collection[int]) -> Reads:
        needed, steps = set(used), []
        for cell, step in reversed(list(enumerate(self.steps))):
            if step.optional and cell not in needed:
                step = _Step(Op.CONSTANT, (), None)
            needed.update(step.operands, [step.expected] if step.check == Check.ALIAS else [])
            steps.append((step.op, step.operands, step.key, step.check, step.expected))
        return Reads(tuple(steps[::-1]), self.names)


class Miss(NamedTuple):
    name: str  # of what has changed
    may_return: bool  # as a flag may, and an object that has been replaced will not


def types_of(arrays: Iterable[Any]) -> list[tuple[str, tuple[int, ...], bool]]:
    buffers = (_native.Buffer(array, "an array from outside") for array in arrays)
    return [(buffer.dtype, buffer.shape, buffer.on_gpu) for buffer in buffers]


class Reads:
    def __init__(self, steps: tuple[tuple[Any, ...], ...], names: list[str]) -> None:
        self.native, self.names, self._steps = _native.Reads(steps, MISSING), names, steps

    def replay(
        self, given: dict[int, Any], arrays: list[int], types: list[Any]
    ) -> list[Any] | Miss:
        """The cells for a call. Those listed in `arrays` must have these `types_of`."""
        cells = self.native.replay(given)
        if len(cells) < len(self._steps):
            check = self._steps[len(cells)][3]
            return Miss(self.names[len(cells)].removesuffix("."), check != Check.SAME)
        for cell, then, now in zip(arrays, types, types_of(cells[i] for i in arrays), strict=True):
            if then != now:
                return Miss(self.names[cell], True)
        return cells
