"""All that a trace read from outside, as a tape that each call replays in native/reads.c.

An operation of the tape looks up an item or an attribute, or calls a function, and keeps the result
in a numbered cell. Its check says what the trace relies on. The program gets the array in a cell
at each call, so the array is always current; a number was compiled in, and so must be equal."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .. import _native

MISSING: Any = object()

_FEWEST_TRACKED = 64 << 10  # fewer bytes are hashed sooner than their pages are checked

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
    """Whether an object is immutable, so that any equal object would do as well."""
    kind = type(x)
    if issubclass(kind, np.generic | np.dtype):
        return not issubclass(kind, np.floating | np.void)
    return kind in _ATOMS or x is MISSING


def contents_of(array: Any) -> tuple[Any, ...]:
    """A digest that is equal for NumPy arrays with equal elements."""
    plain = np.ascontiguousarray(array)
    data = plain.tobytes() if plain.dtype.hasobject else plain.reshape(-1).view(np.uint8)
    mask = np.ma.getmask(array).tobytes() if hasattr(array, "mask") else None
    return np.shape(array), plain.dtype, _native.digest(data), mask


def _tracked_state(memory: Any, array: Any) -> tuple[Any, ...]:
    """Changes when `contents_of` does, but reads the array only if its pages were written."""
    return array.shape, array.strides, array.dtype, memory.has_changed(_native.page_faults())


@dataclass
class _Operation:
    op: Op
    operands: tuple[int, ...]
    key: Any
    check: Check = Check.NONE
    expected: Any = None
    optional: bool = False  # left out unless its cell is used


class Tape:
    """The operations, while a function is traced."""

    def __init__(self) -> None:
        self.operations: list[_Operation] = []
        self.values: list[Any] = []  # of each cell, in the call that is traced
        self.names: list[str] = []
        self.unrepeatable = ""  # why the trace holds for this call alone

    def add(self, op: Op, operands: tuple[int, ...], key: Any, value: Any, name: str) -> int:
        self.operations.append(_Operation(op, operands, key))
        self.values.append(value)
        self.names.append(name)
        return len(self.operations) - 1

    def constant(self, value: Any, name: str = "") -> int:
        cell = self.add(Op.CONSTANT, (), value, value, name)
        self.operations[cell].optional = True
        return cell

    def call(self, function: Callable[..., Any], cell: int) -> int:
        return self.add(Op.CALL, (cell,), function, function(self.values[cell]), self.names[cell])

    def transpose_of(self, cell: int) -> int | None:
        """The cell whose `.T` this is."""
        operation = self.operations[cell]
        return operation.operands[0] if operation.optional and operation.op == Op.CALL else None

    def expect(self, cell: int, check: Check, expected: Any = None) -> None:
        self.operations[cell].check, self.operations[cell].expected = check, expected

    def pin(self, cell: int, function: Callable[[Any], Any] = contents_of) -> int:
        """Has each call check that a function of a cell gives what it does now."""
        found = self.call(function, cell)
        self.expect(found, Check.EQUAL, self.values[found])
        return found

    def pin_array(self, cell: int) -> None:
        """Has each call check that a cell has this very NumPy array, with the same elements."""
        array = self.values[cell]
        self.expect(cell, Check.SAME, array)
        if type(array) is np.ndarray and array.flags.forc and array.nbytes >= _FEWEST_TRACKED:
            memory = _native.Memory(array.reshape(-1, order="A").view(np.bool_), "", True)
            self.pin(cell, functools.partial(_tracked_state, memory))
        else:
            self.pin(cell)

    def finish(self, used: Collection[int]) -> Reads:
        needed, operations = set(used), []
        for cell, operation in reversed(list(enumerate(self.operations))):
            if operation.optional and cell not in needed:
                operation = _Operation(Op.CONSTANT, (), None)
            needed.update(
                operation.operands, [operation.expected] if operation.check == Check.ALIAS else []
            )
            operations.append(
                (
                    operation.op,
                    operation.operands,
                    operation.key,
                    operation.check,
                    operation.expected,
                )
            )
        return Reads(tuple(operations[::-1]), self.names)


class Miss(NamedTuple):
    name: str  # of what has changed
    may_return: bool  # the old value may come back, as a flag's does


def types_of(arrays: Iterable[Any]) -> list[tuple[str, tuple[int, ...], bool]]:
    buffers = (_native.Buffer(array, "an array from outside") for array in arrays)
    return [(buffer.dtype, buffer.shape, buffer.on_gpu) for buffer in buffers]


class Reads:
    def __init__(self, operations: tuple[tuple[Any, ...], ...], names: list[str]) -> None:
        self.native, self.names, self._operations = (
            _native.Reads(operations, MISSING),
            names,
            operations,
        )

    def replay(
        self, given: dict[int, Any], arrays: list[int], types: list[Any]
    ) -> list[Any] | Miss:
        """The cells for a call. The cells listed in `arrays` must have these `types`."""
        cells = self.native.replay(given)
        if len(cells) < len(self._operations):
            check = self._operations[len(cells)][3]
            return Miss(self.names[len(cells)].removesuffix("."), check != Check.SAME)
        for cell, then, now in zip(arrays, types, types_of(cells[i] for i in arrays), strict=True):
            if then != now:
                return Miss(self.names[cell], True)
        return cells
