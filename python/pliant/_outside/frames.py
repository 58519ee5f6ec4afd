"""Finding all that a traced function reads from outside its arguments, as it runs.

Just before the body of each Python function runs, the paths in its bytecode are followed from its
globals, its enclosing variables and its parameters."""

from __future__ import annotations

import builtins
import functools
import sys
import types
from typing import Any

from .._numpy.symbolic_builtins import SYMBOLIC_BUILTINS
from .._tracing.reads import MISSING, Check, Op
from .bytecode import Access, Use, uses_of
from .libraries import is_library, is_users
from .lookups import Lookups


class Outside(Lookups):
    def __init__(self, follows_arrays: bool) -> None:
        super().__init__(follows_arrays)
        self.tests_types = False  # in a way that a stand-in would fail
        self.tests_identity = False
        self.compared: list[Any] = []  # the parameters and enclosing variables that `is` gets
        self.cached_properties: set[str | None] = set()  # the names of those that have run
        self._builtins: set[tuple[int, str]] = set()  # by the id of the namespace that lacks each

    def enter(self, frame: types.FrameType, is_users_code: bool) -> None:
        if self._in_memoized:
            return
        code, variables = frame.f_code, frame.f_locals
        count = code.co_argcount + code.co_kwonlyargcount
        passed = [variables.get(name) for name in code.co_varnames[:count]]
        if passed and type(passed[0]) is functools.cached_property:
            self.cached_properties.add(passed[0].attrname)
        known = [self.known[id(x)] for x in passed if id(x) in self.known]
        if not (known or is_users_code):
            return
        if known and not is_users_code and code.co_qualname == "Module.__getattr__":
            self._read_torch_member(known[0], passed[1])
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
        self.compared += map(variables.get, uses.compared)
        for use in uses.paths:
            if use.root == "variable" and (use.path or not use.writes):
                self._read_local(variables.get(use.name), use)
        self._settle()
        frame.f_locals  # noqa: B018 (else Python 3.11 would put enclosing variables back as they were)

    def _read_torch_member(self, module: int, name: Any) -> None:
        """PyTorch finds it through `__dict__`, which would make every attribute count as read."""
        for table in "_parameters", "_buffers", "_modules":
            self._follow(module, (Access(True, table), Access(False, name)), False)
        self._settle()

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
                self._add_unrooted(use.path[use.root != "unknown" :], use.writes)
        if namespace is None:
            return
        for function in self._functions.get(code, ()):
            self._read_function(function)
        for name in uses.imports:
            self.add_module(name, namespace)
        if uses.reflects:
            self._start_reflecting()
        if code in self._special_methods:
            owner, name = self._special_methods[code]
            self.slot(self.root(owner, ""), Op.ATTRIBUTE, name, f"{owner.__name__}.{name}")
        if uses.tests_values and not self._tests_values:
            self._tests_values = True
            for cell in list(self._instances):
                if isinstance(self.tape.values[cell], types.SimpleNamespace):
                    self._open_attributes(cell)
        self.tests_identity |= uses.tests_identity
        self.calls_next |= "next" in code.co_names
        self.tests_types |= {"type", "ndarray"} <= set(code.co_names)

    def add_module(self, name: str, namespace: dict[str, Any]) -> None:
        """Notes a module that a function imports, perhaps from its own package."""
        for prefix in name, name.partition(".")[0], f"{namespace.get('__package__')}.{name}":
            if module := sys.modules.get(prefix.rstrip(".")):
                self._escape(self.root(module, module.__name__))
        self._settle()

    def _read_global(self, namespace: dict[str, Any] | None, use: Use) -> bool:
        """Reads a global, and returns whether its value is the user's."""
        if namespace is None:
            return False
        value = namespace.get(use.name, MISSING)
        if value is MISSING and use.name == "globals":
            self.tape.unrepeatable = "it calls globals()"
        is_builtin = value is MISSING and not use.writes and hasattr(builtins, use.name)
        if is_builtin or value is SYMBOLIC_BUILTINS.get(use.name, self):
            self._read_builtin(namespace, use)
            return value is MISSING
        self._read_variable(self.root(namespace, ""), Op.ITEM, use.name, use)
        return not is_library(value)

    def _read_builtin(self, namespace: dict[str, Any], use: Use) -> None:
        """The module may gain a global of that name, and a program may add to the builtins."""
        if (id(namespace), use.name) not in self._builtins:
            self._builtins.add((id(namespace), use.name))
            cell = self.tape.add(Op.ITEM, (self.root(namespace, ""),), use.name, MISSING, use.name)
            self.tape.expect(cell, Check.EQUAL, MISSING)
        if not is_library(getattr(builtins, use.name)):
            self._read_variable(self.root(vars(builtins), ""), Op.ITEM, use.name, use)
