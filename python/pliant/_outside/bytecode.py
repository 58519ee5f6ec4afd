"""What a function's code may read, as paths such as `config.sizes["width"]`.

An instruction that is not recognised ends a path, and the object at its end then counts as read
whole. So a newer Python can make this less exact, and not wrong."""

from __future__ import annotations

import dis
import functools
import itertools
import re
import types
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
_BY_NAME = {"getattr", "hasattr", "setattr", "delattr", "vars", "dir", "attrgetter", "methodcaller"}
_BY_NAME |= {"__dict__", "__getattribute__", "__setattr__", "__reduce_ex__", "format_map"}
_BY_VALUE = {"str", "repr", "format", "eq", "ne", "index", "count"}
_FIELD_WITH_ATTRIBUTE = re.compile(r"\{[^{}:!]*\.")


class Access(NamedTuple):
    is_attribute: bool
    key: Any


class Use(NamedTuple):
    root: Literal["global", "variable", "unknown"]
    name: str
    path: tuple[Access, ...]
    writes: bool  # to the end of the path


class Uses(NamedTuple):
    paths: frozenset[Use]
    imports: frozenset[str]
    compared: frozenset[str]  # the variables that are operands of `is`
    reflects: bool  # it may read attributes whose names it computes
    tests_identity: bool  # it may use `is` on two objects
    tests_values: bool  # it may compare two objects, or turn one into text


def _instructions(code: types.CodeType) -> Iterator[tuple[str, Any]]:
    """The instructions, with a blank before each jump target, and with fused ones taken apart."""
    for x in dis.get_instructions(code):
        if x.is_jump_target:
            yield "", None
        if x.opname.startswith(("LOAD_FAST", "STORE_FAST")) and isinstance(x.argval, tuple):
            yield x.opname, x.argval[0]
            yield "STORE_FAST" if x.opname.endswith("STORE_FAST") else "LOAD_FAST", x.argval[1]
        elif x.opname == "BINARY_OP" and x.argrepr == "[]":
            yield "BINARY_SUBSCR", None
        elif x.opname != "EXTENDED_ARG":
            yield x.opname, x.argval


def _path_at(listing: list[tuple[str, Any]], at: int) -> tuple[tuple[Access, ...], bool, int]:
    """The accesses from an instruction on, whether the last is written, and where they end."""
    path = []
    while True:
        (op, argument), (then, _) = listing[at : at + 2]
        if op in (*_ATTRIBUTES, "STORE_ATTR", "DELETE_ATTR"):
            path.append(Access(True, argument))
            at += 1
        elif op in _CONSTANTS and then.endswith("_SUBSCR") and type(argument) in (int, str):
            path.append(Access(False, argument))
            at, op = at + 2, then
        else:
            return tuple(path), False, at
        if op.startswith(("STORE", "DELETE")):
            return tuple(path), True, at


def _spell_out_getattr(listing: list[tuple[str, Any]], assigned: set[str]) -> None:
    """Rewrites `getattr(a.b, "c", None)` and the like as `a.b.c`, which names what it reads."""
    for at, (op, name) in enumerate(listing):
        if op != "LOAD_GLOBAL" or name not in ("getattr", "hasattr"):
            continue
        root, variable = listing[at + 1]
        if not root.startswith(("LOAD_GLOBAL", "LOAD_FAST", "LOAD_DEREF")) or variable in assigned:
            continue
        end = _path_at(listing, at + 2)[2]
        rest = [op for op, _ in listing[end : end + 3]]
        rest = rest[2:] if rest[1] in _CONSTANTS else rest[1:]
        if listing[end][0] == "LOAD_CONST" and rest[0] in ("PRECALL", "CALL"):
            listing[at], listing[end] = ("", None), ("LOAD_ATTR", listing[end][1])


@functools.lru_cache(maxsize=4096)
def uses_of(code: types.CodeType) -> Uses:
    """A "variable" is a parameter or an enclosing variable, with the value that it has on entry."""
    listing: list[tuple[str, Any]] = [*_instructions(code), ("", None), ("", None)]
    stores = ("STORE_FAST", "DELETE_FAST", "STORE_DEREF", "DELETE_DEREF")
    assigned = {name for op, name in listing if op.startswith(stores)} - set(code.co_freevars)
    _spell_out_getattr(listing, assigned)
    paths, at = set(), 0
    while at < len(listing) - 2:
        op, name = listing[at]
        end = at + 1
        if op in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
            path, writes, end = _path_at(listing, end)
            paths.add(Use("global", name, path, writes))
        elif op.startswith(("LOAD_FAST", "LOAD_DEREF", "LOAD_CLASSDEREF")) and name not in assigned:
            path, writes, end = _path_at(listing, end)
            paths.add(Use("variable", name, path, writes))
        elif op in (*_ATTRIBUTES, "STORE_ATTR", "DELETE_ATTR"):
            path, writes, end = _path_at(listing, at)
            paths.add(Use("unknown", "", path, writes))
        elif op == "IMPORT_FROM":
            paths.add(Use("unknown", "", (Access(True, name),), False))
        elif op in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            paths.add(Use("global", name, (), True))
        elif op in ("STORE_DEREF", "DELETE_DEREF") and name in code.co_freevars:
            paths.add(Use("variable", name, (), True))
        at = end
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):  # it reaches enclosing variables through this code
            passed_on = set(inner.co_freevars) & set(code.co_freevars)
            paths |= {
                x for x in uses_of(inner).paths if x.root == "variable" and x.name in passed_on
            }
    imports = frozenset(name for op, name in listing if op == "IMPORT_NAME")
    return Uses(
        frozenset(paths), imports, frozenset(_operands_of_is(listing)), *_hidden_reads(listing)
    )


def _operands_of_is(listing: list[tuple[str, Any]]) -> Iterator[str]:
    for at, (op, _) in enumerate(listing):
        if op == "IS_OP" and listing[at - 1][0] not in _CONSTANTS:
            loads = ("LOAD_FAST", "LOAD_DEREF")
            yield from (name for op, name in listing[at - 2 : at] if op.startswith(loads))


def _hidden_reads(listing: list[tuple[str, Any]]) -> tuple[bool, bool, bool]:
    """The flags of Uses, for reads that happen in C and so appear in no path."""
    reflects = tests_identity = tests_values = False
    for (before, operand), (op, argument) in itertools.pairwise([("", None), *listing]):
        name = argument if op in (*_ATTRIBUTES, "LOAD_GLOBAL", "LOAD_NAME") else None
        follows_constant = before in (*_CONSTANTS, "LOAD_COMMON_CONSTANT")
        reflects |= op == "MATCH_CLASS" or name in _BY_NAME
        if name == "format" and op in _ATTRIBUTES:
            reflects |= not follows_constant or bool(_FIELD_WITH_ATTRIBUTE.search(str(operand)))
        tests_identity |= name in ("id", "is_", "is_not") or (
            op == "IS_OP" and not follows_constant
        )
        compares = op == "CONTAINS_OP" or (op == "COMPARE_OP" and argument in ("==", "!="))
        tests_values |= name in _BY_VALUE or op.startswith("FORMAT_")
        tests_values |= compares and not follows_constant
    return reflects, tests_identity, tests_values
