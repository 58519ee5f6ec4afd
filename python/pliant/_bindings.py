"""The global and enclosing variables that a traced function reads. What they held was compiled in,
so a program is of no use once one of them is bound to something else."""

from __future__ import annotations

import dis
import functools
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from ._elementwise import SYMBOLIC_BUILTINS
from ._rebinding import namespace_of

_BY_VALUE = (int, float, str)


class Binding(NamedTuple):
    """native/dispatcher.c checks these too, by position."""

    place: dict[str, Any] | types.CellType
    name: str
    value: Any

    def holds(self) -> bool:
        now = _read(self.place, self.name)
        is_alike = type(now) is type(self.value) and type(now) in _BY_VALUE
        return now is self.value or (is_alike and repr(now) == repr(self.value))


def _read(place: dict[str, Any] | types.CellType, name: str) -> Any:
    """Binding itself if the variable is unbound."""
    if isinstance(place, dict):
        return place.get(name, Binding)
    try:
        return place.cell_contents
    except ValueError:
        return Binding


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _code_behind(value: Any) -> list[Any]:
    if isinstance(value, functools.partial):
        return [value.func]
    if isinstance(value, types.MethodType):
        return [value.__func__]
    return [vars(value)["__wrapped__"]] if "__wrapped__" in getattr(value, "__dict__", ()) else []


def bindings_of(function: Any) -> tuple[Binding, ...]:
    """Those of a function, and of the functions of its module that it reaches by name. A variable
    that one of them assigns, such as a count of tracings, is left out."""
    module = namespace_of(function)
    found: dict[tuple[int, str], Binding] = {}
    assigned, visited, pending = set(), set(), [function]
    while pending:
        value = pending.pop()
        if id(value) in visited or not callable(value):
            continue
        visited.add(id(value))
        pending += _code_behind(value)
        if not isinstance(value, types.FunctionType) or value.__globals__ is not module:
            continue
        cells = dict(zip(value.__code__.co_freevars, value.__closure__ or (), strict=True))
        places: list[tuple[Any, str]] = [(cell, name) for name, cell in cells.items()]
        for instruction in _instructions(value.__code__):
            name = instruction.argval
            if instruction.opname == "LOAD_GLOBAL":
                places.append((module, name))
            elif instruction.opname in ("STORE_GLOBAL", "STORE_DEREF"):
                is_global = instruction.opname == "STORE_GLOBAL"
                assigned.add((id(module if is_global else cells.get(name)), name))
        for place, name in places:
            bound = _read(place, name)
            is_builtin = bound is SYMBOLIC_BUILTINS.get(name, Binding)  # while another is traced
            if not (bound is Binding or is_builtin or isinstance(bound, types.ModuleType)):
                found[id(place), name] = Binding(place, name, bound)
                pending.append(bound)
    return tuple(binding for key, binding in found.items() if key not in assigned)
