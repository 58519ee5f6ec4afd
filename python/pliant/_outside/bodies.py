"""Refusing Python's side effects in the body of a loop or a branch.

A body is traced once, so a write would happen once in each call, however often the body runs. Only
filling a cache gives the same result either way."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from .._errors import TracingError
from .._tracing.array import Array, Scalar
from .._tracing.reads import MISSING, Op, is_atom
from .._tracing.stand_in import original
from .._tracing.trace import user_line
from .containers import get, items_of
from .frames import Outside
from .libraries import is_users
from .objects import has_dict, held_types


class _Write(NamedTuple):
    """A place that may have been written."""

    name: str
    key: Any
    before: Any
    after: Any


def _item_writes(name: str, before: Any, after: Any) -> Iterator[_Write]:
    if isinstance(before, dict):
        for key in before | after:
            place = f"{name}{key}" if name.endswith(".") else f"{name}[{key!r}]"
            yield _Write(place, key, before.get(key, MISSING), after.get(key, MISSING))
    else:
        yield _Write(name, None, len(before), len(after))
        yield from (_Write(name, None, *pair) for pair in zip(before, after, strict=False))


def _outside_writes(outside: Outside) -> Callable[[], Iterator[_Write]]:
    """Takes a snapshot. A place that is first seen later held what the tape then found there."""
    values, names = outside.tape.values, outside.tape.names

    def written_slots() -> dict[tuple[int, Op, Any], Any]:
        slots = outside.slots.items()
        return {place: get(slot.holder, *place[1:]) for place, slot in slots if slot.is_written}

    slots = written_slots()
    holders = [holder for holder, op, _ in slots if op == Op.ITEM]
    items = {cell: items_of(values[cell]) for cell in (*outside.opened, *outside.lengths, *holders)}

    def writes() -> Iterator[_Write]:
        for (holder, op, key), after in written_slots().items():
            slot = outside.slots[holder, op, key]
            first = get(items[holder], op, key) if op == Op.ITEM and holder in items else slot.shown
            yield _Write(names[slot.cell], key, slots.get((holder, op, key), first), after)
        appended = {cell: values[cell][:length] for cell, length in outside.lengths.items()}
        for cell, first in (outside.opened | appended).items():
            yield from _item_writes(names[cell], items.get(cell, first), items_of(values[cell]))

    return writes


def _local_writes(outside: Outside, functions: tuple[Any, ...]) -> Callable[[], Iterator[_Write]]:
    """Takes a snapshot of what the traced function has made and the body closes over."""
    variables, containers = [], []
    seen, pending = set(outside.known), [("self", x) for x in functions]
    while pending:
        name, x = pending.pop()
        if id(x) in seen or is_atom(x):
            continue
        seen.add(id(x))
        if isinstance(x, types.FunctionType):
            for inner, cell in zip(x.__code__.co_freevars, x.__closure__ or (), strict=True):
                value = get(cell, Op.ATTRIBUTE, "cell_contents")
                variables += [(inner, cell, value)] * is_users(x)
                pending += [(inner, value)] * (is_users(x) or callable(value))
        elif isinstance(x, types.MethodType):
            pending += [(name, x.__func__), (name, x.__self__)]
        elif isinstance(x, functools.partial):
            pending += [(name, part) for part in (x.func, *x.args, *x.keywords.values())]
        elif isinstance(x, dict | list | tuple):
            items = items_of(x)
            containers.append((name, x, items))
            inside = items.values() if isinstance(x, dict) else items
            pending += [(name.removesuffix("."), item) for item in inside]
        elif (is_users(type(x)) or isinstance(x, types.SimpleNamespace)) and has_dict(x):
            pending.append((f"{name}.", vars(x)))

    def writes() -> Iterator[_Write]:
        for name, cell, before in variables:
            yield _Write(name, name, before, get(cell, Op.ATTRIBUTE, "cell_contents"))
        for name, container, before in containers:
            yield from _item_writes(name, before, items_of(container))

    return writes


def _is_harmless(outside: Outside, write: _Write) -> bool:
    before, after = original(write.before), original(write.after)
    if before is after or outside.known.get(id(before), -1) == outside.known.get(id(after)):
        return True
    if is_atom(before) and type(before) is type(after) and before == after:
        return True
    # A number or a flag that is new may be the start of a count, so it does not pass for a cache.
    is_cache = not is_atom(after) or write.key in outside.cached_properties
    was_empty = before is None or before is MISSING
    return was_empty and is_cache and not held_types(after, set(outside.known)) & {Array, Scalar}


@contextlib.contextmanager
def refusing_writes(outside: Outside, functions: tuple[Any, ...]) -> Iterator[None]:
    snapshots = _outside_writes(outside), _local_writes(outside, functions)
    states = [state() for state, _, _ in outside.watched]
    yield
    writes = (write for snapshot in snapshots for write in snapshot())
    effects = [f"it changes {x.name}" for x in writes if not _is_harmless(outside, x)]
    for i, (state, first, reason) in enumerate(outside.watched):
        effects += [reason] * (state() != (states[i] if i < len(states) else first))
    if effects:
        raise TracingError(
            f"{user_line()}: the body of a loop or a branch is traced once, but {effects[0]}. "
            "Do that before or after it, or pass the value in the carry or the result"
        )
