"""Finding all that a traced function reads from outside its arguments, as it runs.

Just before a function's body runs, each path in its code is followed through the real objects, and
every lookup on the way becomes a step of the tape. An object at the end of a path has escaped: code
may do anything with it. All items of such a container count as read, and of an instance every
attribute that any running code names."""

from __future__ import annotations

import builtins
import functools
import gc
import operator
import os
import sys
import time
import types
from typing import Any

from .._numpy.symbolic_builtins import SYMBOLIC_BUILTINS
from .._tracing.reads import MISSING, Check, Op, is_atom
from .._tracing.stand_in import original
from .bytecode import Step, Use, uses_of
from .libraries import is_library, is_users
from .objects import (
    attributes_of,
    contents_reader,
    has_dict,
    is_iterator,
    owner_of,
    random_state_of,
)
from .slots import Slots, cached_results

Path = tuple[Step, ...]

_CONTAINERS = (dict, list, tuple)


class Outside(Slots):
    def __init__(self, follows_arrays: bool) -> None:
        super().__init__(follows_arrays)
        self._pending: list[int] = []  # cells that have escaped
        self._escaped: set[int] = set()
        self._instances: list[int] = []
        self._floating: dict[str, set[tuple[Path, bool]]] = {}  # by their first attribute
        self._reflects = self.calls_next = False
        self.tests_types = False  # in a way that a stand-in would fail
        self._iterators: list[int] = []
        self._reflected: set[int] = set()
        self._entered: set[Any] = set()
        self._functions: dict[types.CodeType, dict[Any, None]] = {}
        self._classes: set[type] = set()

    def add_root(self, value: Any, name: str, cell: int | None = None) -> None:
        """The function itself, or in a given cell an argument that is compiled in."""
        if cell is None:
            self._escape(self.root(value, name))
        else:
            self.admit(cell, placeable=False)
            if self.tape.steps[cell].check == Check.SAME:  # the call's own is known to be equal
                self.tape.expect(cell, Check.TYPE, type(value))
            self._escape(self.first_cell(cell))
        self._settle()

    def reflect_on(self, value: Any) -> None:
        """All of its attributes are about to be read."""
        if (cell := self.known.get(id(value))) is not None:
            self._escape(cell)
            self._open_attributes(cell)
            self._settle()

    # ---- Code that is about to run ----

    def enter(self, frame: types.FrameType, is_users_code: bool) -> None:
        code, variables = frame.f_code, frame.f_locals
        count = code.co_argcount + code.co_kwonlyargcount
        passed = [variables.get(name) for name in code.co_varnames[:count]]
        known = [self.known[id(x)] for x in passed if id(x) in self.known]
        if not (known or is_users_code):
            return
        uses = uses_of(code)
        if (code, id(frame.f_globals)) not in self._entered:
            self._entered.add((code, id(frame.f_globals)))
            self._enter_first(code, frame.f_globals if is_users_code else None)
        for cell in known:
            self._escape(cell)
            if uses.reflects and not is_users_code:
                self._open_attributes(cell)
        variables = frame.f_locals
        for use in uses.paths:
            if use.root == "variable" and (use.path or not use.writes):
                self._read_local(variables.get(use.name), use)
        self._settle()
        frame.f_locals  # noqa: B018 (else Python 3.11 would put enclosing variables back as they were)

    def _read_local(self, value: Any, use: Use) -> None:
        if id(value) in self.known:
            self._follow(self.known[id(value)], use.path, use.writes)
        elif use.path and is_users(type(value)):  # the function has made it, but not its class
            kind = self.root(type(value), type(value).__name__)
            self._escape(kind)
            if use.path[0].is_attribute and not (use.writes and len(use.path) == 1):
                self._try_path(kind, use.path, use.writes)

    def _enter_first(self, code: types.CodeType, namespace: dict[str, Any] | None) -> None:
        uses = uses_of(code)
        for use in uses.paths:
            is_ours = use.root == "global" and self._read_global(namespace, use)
            if use.root != "global" or is_ours:
                self._float(use.path[use.root != "unknown" :], use.writes)
        if namespace is None:
            return
        for function in self._functions.get(code, ()):
            self._read_function(function)
        for name in uses.imports:
            self.add_module(name, namespace)
        if uses.reflects:
            self._start_reflecting()
        self.calls_next |= "next" in code.co_names
        self.tests_types |= {"type", "ndarray"} <= set(code.co_names)

    def _start_reflecting(self) -> None:
        if not self._reflects:
            self._reflects = True
            for cell in list(self._instances):
                self._open_attributes(cell)

    def add_module(self, name: str, namespace: dict[str, Any]) -> None:
        """One that is imported inside a function, perhaps from its own package."""
        for prefix in name, name.partition(".")[0], f"{namespace.get('__package__')}.{name}":
            if module := sys.modules.get(prefix.rstrip(".")):
                self._escape(self.root(module, module.__name__))
        self._settle()

    def _read_global(self, namespace: dict[str, Any] | None, use: Use) -> bool:
        """Returns whether it is the user's."""
        if namespace is None:
            return False
        value = namespace.get(use.name, MISSING)
        if value is MISSING and use.name == "globals":
            self.tape.unrepeatable = "it calls globals()"
        is_builtin = value is MISSING and not use.writes and hasattr(builtins, use.name)
        if is_builtin or value is SYMBOLIC_BUILTINS.get(use.name, self):
            return value is MISSING
        self._read_variable(self.root(namespace, ""), Op.ITEM, use.name, use)
        return not is_library(value)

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

    def _float(self, path: Path, writes: bool) -> None:
        """For attributes of what cannot be told from the code: any instance may be meant."""
        for start, step in enumerate(path):
            known = self._floating.setdefault(step.key, set()) if step.is_attribute else None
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
        for i, step in enumerate(path):
            value = self.tape.values[cell]
            if is_atom(value) or cell in self.eager.roots:
                return
            if type(value) is list and step == (True, "append"):
                self.note_appends(cell)
                return
            read = self._attribute if step.is_attribute else self._item
            found = read(cell, step.key, writes and i == len(path) - 1)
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
        """None if the lookup runs code."""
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
            kind = self.root(type(value), self.tape.names[cell])
            return self._class_attribute(kind, type(value), owner, key, False)
        return None

    def _class_attribute(
        self, cell: int, kind: type, owner: type | None, key: str, writes: bool
    ) -> int | None:
        member, name = vars(owner).get(key) if owner else None, f"{self.tape.names[cell]}.{key}"
        is_code = isinstance(member, types.FunctionType | staticmethod | classmethod | property)
        if owner is None or (hasattr(type(member), "__get__") and not is_code):
            return None
        found = self.slot(self.root(owner, owner.__name__), Op.ATTRIBUTE, key, name, writes=writes)
        if owner is not kind and not isinstance(
            member, classmethod
        ):  # which may come to have one of its own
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
        elif isinstance(value, functools._lru_cache_wrapper):
            self._add_cached(value, name)
        if type(value) in _CONTAINERS or is_library(value):
            return
        if (wrapped := attributes_of(value).get("__wrapped__")) is not None:
            self._escape(self.root(wrapped, name))
        if type(value).__module__.startswith("pliant._"):
            return
        self._add_class(value if isinstance(value, type) else type(value))
        if callable(value) and is_users(type(value)):
            self._follow(cell, (Step(True, "__call__"),), False)
        self._instances.append(cell)
        if self._reflects or type(value).__module__ == "numpy":  # whose code is not followed
            self._open_attributes(cell)
        for paths in list(self._floating.values()):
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
                self._follow(cell, (Step(True, name),), False)

    def _add_class(self, kind: type) -> None:
        """Operators and properties run methods that no code names."""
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
                        elif x is member and is_users(type(x)):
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

    def _add_cached(self, function: Any, name: str) -> None:
        """It may return an object with no code run."""
        self.caches.append(function)
        for x in cached_results(function):
            if isinstance(x, dict | list | types.SimpleNamespace) or is_users(type(x)):
                self._escape(self.root(x, f"{name}()"))
