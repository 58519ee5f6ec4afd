"""Checking that objects which were distinct when a function was traced are still distinct.

The tape lets a list, a dict or an array be replaced by another. Two names may then come to mean one
object, which matters if the function writes to it or compares with `is`."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from .._errors import TracingError
from .._tracing.reads import Check, Op, Tape
from .frames import Outside
from .slots import is_replaceable


def _have_no_alias(count: int, *objects: Any) -> bool:
    """Whether each of the first `count` objects occurs once."""
    first = set(map(id, objects[:count]))
    return len(first) == count and first.isdisjoint(map(id, objects[count:]))


class Distinct(NamedTuple):
    unique: list[int]  # the cells whose objects no other of these cells may have
    others: list[int]

    def refuse_aliases(self, cells: list[Any]) -> None:
        """The function is traced on copies of its arguments, which hide the caller's aliases."""
        objects = [cells[cell] for cell in self.unique + self.others]
        for x in objects[: len(self.unique)]:
            if sum(x is other for other in objects) > 1:
                raise TracingError(
                    f"an argument ({type(x).__name__}) is written or compared with `is`, but is "
                    "also passed a second time or read from outside; use it by one name only"
                )


def _is_fixed(tape: Tape, cell: int) -> bool:
    """Whether a cell has the same object in every call, or that object's `__dict__`."""
    operation = tape.operations[cell]
    if operation.op == Op.ATTRIBUTE and operation.key == "__dict__":
        return _is_fixed(tape, operation.operands[0])
    return operation.op == Op.CONSTANT or operation.check == Check.SAME


def require_distinct(outside: Outside, sensitive: list[int], arguments: list[int]) -> Distinct:
    """Adds the check to the tape. `sensitive` has the cells of the containers that must have no
    alias, and `arguments` those of the arguments' containers that may alias them."""
    tape = outside.tape
    is_read = [x.op == Op.CONSTANT or not x.optional for x in tape.operations]
    candidates = [
        cell
        for cell in dict.fromkeys(outside.known.values())
        if is_read[cell] and (is_replaceable(tape.values[cell]) or cell in outside.eager.roots)
    ]
    unique = dict.fromkeys(cell for cell in sensitive if not _is_fixed(tape, cell))
    if outside.tests_identity:
        unique |= dict.fromkeys(candidates)
    kinds = {type(tape.values[cell]) for cell in unique}
    others = [
        cell
        for cell in dict.fromkeys(candidates + arguments)
        if cell not in unique and type(tape.values[cell]) in kinds
    ]
    distinct = checked(tape, list(unique), others)
    return distinct if arguments else Distinct([], [])


def eager_sources(outside: Outside) -> list[int]:
    """The outside arrays that the tape computes from, which it does before the program writes."""
    calls = [x for x in outside.tape.operations if x.op == Op.CALL and x.check == Check.TYPE]
    return sorted({cell for call in calls for cell in call.operands} & outside.eager.roots)


def checked(tape: Tape, unique: list[int], others: list[int]) -> Distinct:
    if unique and len(unique) + len(others) > 1:
        check = functools.partial(_have_no_alias, len(unique))
        cell = tape.add(Op.CALL, (*unique, *others), check, True, "the aliasing of its variables")
        tape.expect(cell, Check.EQUAL, True)
    return Distinct(unique, others)
