"""Following paths such as `config.sizes["width"]` through the real objects, onto the tape.

Every lookup on the way becomes an operation of the tape. The object at the end of a path has
escaped, as in escape analysis: code may do anything with it. So all items of such a container count
as read, and so does every attribute of such an instance that any running code names."""

from __future__ import annotations

import functools
import gc
import operator
import os
import time
import types
from typing import Any

from .._binding.interop import is_array
from .._numpy.symbolic_builtins import SYMBOLIC_BUILTINS
from .._tracing.array import Array, Scalar
from .._tracing.reads import MISSING, Check, Op, is_atom
from .._tracing.stand_in import StandIn, mapped, original
from .bytecode import Access, Use, uses_of
from .libraries import is_library, is_users
from .memoized import cached_results, call_with_keywords, is_memoized
from .objects import (
    attributes_of,
    contents_reader,
    has_dict,
    held_types,
    is_iterator,
    is_read_by_c,
    owner_of,
    random_state_of,
)
from .slots import Slots

Path = tuple[Access, ...]

_CONTAINERS = (dict, list, tuple)


class Lookups(Slots):
    def __init__(self, follows_arrays: bool) -> None:
        super().__init__(follows_arrays)
        self._pending: list[int] = []  # cells that have escaped
        self._escaped: set[int] = set()
        self._instances: list[int] = []
        self._unrooted: dict[str, set[tuple[Path, bool]]] = {}  # by their first attribute
        self._reflects = self.calls_next = False
        self._tests_values = False
        self._in_memoized = False
        self._memoized: dict[Any, Any] = {}  # by function and arguments, what the call gave
        self._special_methods: dict[types.CodeType, tuple[type, str]] = {}
        self._typed: set[int] = set()  # the instances whose class is checked
        self._iterators: list[int] = []
        self._reflected: set[int] = set()
        self._entered: set[Any] = set()
        self._functions: dict[types.CodeType, dict[Any, None]] = {}
        self._classes: set[type] = set()

    def add_root(self, value: Any, name: str, cell: int | None = None) -> None:
        """Starts from the function itself, or from a static argument in the given cell."""
        if cell is None:
            self._escape(self.root(value, name))
        else:
            self.admit(cell, placeable=False)
            if (
                self.tape.operations[cell].check == Check.SAME
            ):  # the call's own is known to be equal
                self.tape.expect(cell, Check.TYPE, type(value))
            self._escape(self.first_cell(cell))
        self._settle()

    def reflect_on(self, value: Any) -> None:
        """Notes that all attributes of an object are about to be read."""
        if (cell := self.known.get(id(value))) is not None:
            self._escape(cell)
            self._open_attributes(cell)
            self._settle()

    def _start_reflecting(self) -> None:
        if not self._reflects:
            self._reflects = True
            for cell in list(self._instances):
                self._open_attributes(cell)

    def _read_variable(self, holder: int, op: Op, key: str, use: Use) -> None:
        is_write = use.writes and not use.path
        cell = self.slot(holder, op, key, use.name, writes=is_write)
        if not is_write:
            self._follow(cell, use.path, use.writes)

    def _read_function(self, function: types.FunctionType) -> None:
        code = function.__code__
        self.slot(self.root(function, code.co_name), Op.ATTRIBUTE, "__code__", code.co_name)
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        for use in uses_of(code).paths:
            if use.root == "variable" and use.name in cells:
                self._read_variable(
                    self.root(cells[use.name], ""), Op.ATTRIBUTE, "cell_contents", use
                )

    # ---- Paths ----

    def _add_unrooted(self, path: Path, writes: bool) -> None:
        """Tries a path on every escaped instance, since the code does not show which is meant."""
        for start, access in enumerate(path):
            known = self._unrooted.setdefault(access.key, set()) if access.is_attribute else None
            if known is not None and (path[start:], writes) not in known:
                known.add((path[start:], writes))
                for cell in list(self._instances):
                    self._try_path(cell, path[start:], writes)

    def _try_path(self, cell: int, path: Path, writes: bool) -> None:
        value, name = self.tape.values[cell], path[0].key
        is_stored = writes and len(path) == 1
        if is_stored or name in attributes_of(value) or owner_of(value, name):
            self._follow(cell, path, writes)

    def _follow(self, cell: int, path: Path, writes: bool) -> None:
        for i, access in enumerate(path):
            value = self.tape.values[cell]
            if is_atom(value) or cell in self.eager.roots:
                return
            if type(value) is list and access == (True, "append"):
                self.note_appends(cell)
                return
            read = self._attribute if access.is_attribute else self._item
            found = read(cell, access.key, writes and i == len(path) - 1)
            if found is None:
                break
            cell = found
        else:
            if writes:
                return
        self._escape(cell)
        if is_iterator(self.tape.values[cell]):
            self._take_from(cell)

    def _take_from(self, iterator: int) -> None:
        self.tape.unrepeatable = f"it takes items from {self.tape.names[iterator]}"

    def _item(self, cell: int, key: Any, writes: bool) -> int | None:
        """The cell of an item, or None if the lookup runs code."""
        value = self.tape.values[cell]
        if type(value) in (list, tuple):
            is_plain = type(key) is int and -len(value) <= key < len(value) and not writes
        else:
            is_plain = type(value) is dict
        name = f"{self.tape.names[cell]}[{key!r}]"
        return self.slot(cell, Op.ITEM, key, name, writes=writes) if is_plain else None

    def _attribute(self, cell: int, key: str, writes: bool) -> int | None:
        value, name = self.tape.values[cell], f"{self.tape.names[cell]}.{key}"
        if is_library(value):
            found = attributes_of(value).get(key)
            return (
                self.root(found, name)
                if not writes and isinstance(value, types.ModuleType)
                else None
            )
        owner = owner_of(value, key)
        member = vars(owner)[key] if owner else None
        if isinstance(value, type):
            return self._class_attribute(cell, value, value if writes else owner, key, writes)
        if isinstance(member, types.MemberDescriptorType) and key != "__dict__":
            return self.slot(cell, Op.ATTRIBUTE, key, name, writes=writes)
        if (has_dict(value) and not hasattr(type(member), "__set__")) or key == "__dict__":
            own = self.slot(cell, Op.ATTRIBUTE, "__dict__", self.tape.names[cell] + ".")
            if key == "__dict__":
                return own
            found = self.slot(own, Op.ITEM, key, name, writes=writes)
            if writes and any("__setattr__" in vars(x) for x in type(value).__mro__[:-1]):
                self._escape(cell)
            if writes or self.tape.values[found] is not MISSING:
                return found
        if owner and is_users(owner):
            if cell not in self._typed:  # since __class__ can be assigned
                self._typed.add(cell)
                self.tape.pin(cell, type)
            kind = self.root(type(value), self.tape.names[cell])
            return self._class_attribute(kind, type(value), owner, key, False)
        return None

    def _class_attribute(
        self, cell: int, kind: type, owner: type | None, key: str, writes: bool
    ) -> int | None:
        member, name = vars(owner).get(key) if owner else None, f"{self.tape.names[cell]}.{key}"
        is_code = isinstance(member, types.FunctionType | staticmethod | classmethod | property)
        is_code |= is_memoized(member)
        if owner is None or (hasattr(type(member), "__get__") and not is_code):
            return None
        found = self.slot(self.root(owner, owner.__name__), Op.ATTRIBUTE, key, name, writes=writes)
        if owner is not kind and not isinstance(member, classmethod):
            # The subclass may gain an attribute of its own later.
            inherited = self.tape.add(Op.ATTRIBUTE, (cell,), key, self.tape.values[found], name)
            self.tape.expect(inherited, Check.ALIAS, found)
        if is_code:
            self._escape(found)
        return None if is_code else found

    # ---- Objects that have escaped ----

    def _escape(self, cell: int) -> None:
        if cell not in self._escaped and not is_atom(self.tape.values[cell]):
            self._escaped.add(cell)
            self._pending.append(cell)

    def _settle(self) -> None:
        while self._pending:
            cell = self._pending.pop()
            if cell not in self.eager.roots:
                self._look_into(cell, self.tape.values[cell], self.tape.names[cell])
        if self.calls_next and self._iterators:
            self._take_from(self._iterators[0])

    def _look_into(self, cell: int, value: Any, name: str) -> None:
        if isinstance(value, _CONTAINERS):
            for item in self.open(cell):
                self._escape(item)
        elif contents := contents_reader(value):
            self._escape(self.read_state(cell, contents))
        elif state := random_state_of(value):
            self.watch(functools.partial(state, value), f"it draws random numbers from {name}")
        elif isinstance(value, types.FunctionType):
            self._add_function(value, name)
        elif is_iterator(value):
            self._iterators.append(cell)
        elif isinstance(value, operator.attrgetter | operator.methodcaller):
            self._start_reflecting()
        elif isinstance(value, types.BuiltinFunctionType | types.MethodWrapperType):
            self._add_builtin(value, name)
        elif isinstance(value, types.MethodType):
            self._escape(self.slot(cell, Op.ATTRIBUTE, "__func__", name))
            self._escape(
                self.slot(cell, Op.ATTRIBUTE, "__self__", name.rpartition(".")[0] or "self")
            )
        elif isinstance(value, functools.partial):
            for key in "func", "args", "keywords":
                self._escape(self.slot(cell, Op.ATTRIBUTE, key, f"{name}.{key}"))
        elif is_memoized(value):
            self._add_memoized(cell, value, name)
        if type(value) in _CONTAINERS or is_library(value):
            return
        if (wrapped := attributes_of(value).get("__wrapped__")) is not None:
            self._escape(self.root(wrapped, name))
        if type(value).__module__.startswith("pliant._"):
            return
        self._add_class(value if isinstance(value, type) else type(value))
        if callable(value) and is_users(type(value)):
            self._follow(cell, (Access(True, "__call__"),), False)
        self._instances.append(cell)
        is_compared = self._tests_values and isinstance(value, types.SimpleNamespace)
        if self._reflects or is_compared or is_read_by_c(value):
            self._open_attributes(cell)
        for paths in list(self._unrooted.values()):
            for path, writes in list(paths):
                self._try_path(cell, path, writes)

    def _open_attributes(self, cell: int) -> None:
        value = self.tape.values[cell]
        is_code = isinstance(value, types.FunctionType | types.MethodType)
        if cell in self._reflected or is_code or is_library(value) or cell in self.eager.roots:
            return
        self._reflected.add(cell)
        if isinstance(value, types.ModuleType):  # where tracing adds names
            names = list(vars(value))
        else:
            kind = value if isinstance(value, type) else type(value)
            names = [name for owner in kind.__mro__ if is_users(owner) for name in vars(owner)]
            names += ["__dict__"] * has_dict(value)
        for name in names:
            if name == "__dict__" or not (name.startswith("__") or name in SYMBOLIC_BUILTINS):
                self._follow(cell, (Access(True, name),), False)

    def _add_class(self, kind: type) -> None:
        """Notes all methods, since operators and properties run methods that no code names."""
        for owner in kind.__mro__:
            if owner not in self._classes and is_users(owner):
                self._classes.add(owner)
                for name, member in list(vars(owner).items()):
                    parts = "__func__", "fget", "fset", "func", "__wrapped__"
                    if not hasattr(type(member), "__get__"):
                        continue
                    for x in member, *(getattr(member, part, None) for part in parts):
                        if isinstance(x, types.FunctionType):
                            self._add_function(x, name)
                            if x is member and name.startswith("__"):
                                self._special_methods[x.__code__] = owner, name
                        elif is_users(type(x)) if x is member else is_memoized(x):
                            self._escape(self.root(x, name))

    def _add_function(self, function: types.FunctionType, name: str) -> None:
        known = self._functions.setdefault(function.__code__, {})
        if function in known:
            return
        known[function] = None
        if function is os.getenv:
            self._escape(self.root(os.environ, "os.environ"))
        if not is_users(function):  # a library's decorator may hold a function of the user's
            for variable in function.__closure__ or ():
                for held in gc.get_referents(variable):
                    if callable(held):
                        self._escape(self.root(held, name))
            return
        for key in "__defaults__", "__kwdefaults__":  # they are bound before it is entered
            if getattr(function, key):
                self.open(self.slot(self.root(function, name), Op.ATTRIBUTE, key, f"{name}.{key}"))
        if (function.__code__, id(function.__globals__)) in self._entered:
            self._read_function(function)

    def _add_builtin(self, function: Any, name: str) -> None:
        owner = function.__self__
        if owner is time and function is not time.sleep:
            self.tape.unrepeatable = f"it calls {name}"
        elif type(owner) is list and function.__name__ == "append":
            self.note_appends(self.root(owner, name))
        elif not isinstance(owner, types.ModuleType):
            self._escape(self.root(original(owner), name))

    def _add_memoized(self, cell: int, function: Any, name: str) -> None:
        """Where no proxy can take the function's place, any result in its cache may be read."""
        if cell in self._shown:
            return
        self.caches.append(function)
        self.misses.append((function, function.cache_info().misses, name))
        for x in cached_results(function):
            is_container = isinstance(x, dict | list | tuple | types.SimpleNamespace)
            if is_container or is_array(x) or is_users(type(x)):
                self._escape(self.root(x, f"{name}()"))

    def _call_memoized(self, cell: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The call becomes a lookup on the tape, so what the function's body reads is not noted."""
        tape, function = self.tape, self.tape.values[cell]
        if not self.eager.is_recording:
            return function(*args, **kwargs)
        names = tuple(kwargs)
        given = [
            x if id(x) in self.known else mapped(_concrete, x) for x in (*args, *kwargs.values())
        ]
        with self.eager.paused():
            self._in_memoized = True
            try:
                result = call_with_keywords(names, function, *given)
                key = cell, names, *given, *map(type, given)
                if key in self._memoized:
                    return self._memoized[key]
            finally:
                self._in_memoized = False
        if held_types([result, given], set(self.known)) & {Array, Scalar, StandIn}:
            self.caches.append(function)
            return result
        operands = [self.known[id(x)] if id(x) in self.known else tape.constant(x) for x in given]
        call = functools.partial(call_with_keywords, names)
        found = tape.add(Op.CALL, (cell, *operands), call, result, f"{tape.names[cell]}()")
        shown = self._memoized[key] = self.admit(found, placeable=True)
        self._escape(self.first_cell(found))
        self._settle()
        return shown


def _concrete(x: Any) -> Any:
    return x.item() if isinstance(x, Scalar) else x
