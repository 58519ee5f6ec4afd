"""The state of one tracing: a graph for all calls, and the one example call that it follows."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from .. import _native
from .._binding.c import decode, ffi, lib, sized
from .._binding.graph import Graph, Value
from .._errors import ArgumentError, Error, TracingError

_OURS = tuple(os.path.dirname(path) + os.sep for path in (os.path.dirname(__file__), np.__file__))
_NAME = re.compile(r"[A-Za-z_]\w*")
_RELATIONS: dict[str, Callable[[int, int], bool]] = {
    "==": lambda a, b: a == b,
    "!=": lambda a, b: a != b,
    "<=": lambda a, b: a <= b,
    "multiple_of": lambda a, b: b != 0 and a % b == 0,
}


def user_line() -> str:
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith((*_OURS, contextlib.__file__)):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else "?"


@dataclass
class Example:
    """The sizes and the numeric arguments of one call."""

    symbols: dict[str, int] = field(default_factory=dict)  # in the order of their declaration
    reals: dict[str, float] = field(default_factory=dict)
    sources: dict[str, str] = field(default_factory=dict)  # each name as the user would write it
    _array: Any = None

    def size(self, size: Value) -> int | None:
        """Evaluates a size. Returns None if it depends on more than the call's arguments."""
        if self._array is None:
            self._array = ffi.new("int64_t[]", list(self.symbols.values()))
        result = ffi.new("int64_t *")
        known = lib.pli_evaluate_size(size.pointer, len(self._array), self._array, result)
        return result[0] if known else None

    def spell(self, text: str) -> str:
        return _NAME.sub(lambda name: self.sources.get(name[0], name[0]), text)

    def legend(self, text: str) -> str:
        """The values of the names in a text."""
        values = self.symbols | self.reals
        names = dict.fromkeys(name for name in _NAME.findall(text) if name in values)
        return ", ".join(f"{self.spell(name)} = {values[name]}" for name in names)


class Guard(NamedTuple):
    """Something that tracing assumed. A call for which it is false needs another variant."""

    text: str
    line: str
    holds: Callable[[Example], bool]


class Requirement(NamedTuple):
    what: str
    left: Value
    relation: str
    right: Value
    unless_zero: Value


@dataclass(eq=False)
class Block:
    """A loop or a branch that is being built."""

    max_iterations: Value | int


class _Current(threading.local):
    trace: Trace | None = None


_current = _Current()


def active() -> Trace | None:
    return _current.trace


def current() -> Trace:
    if _current.trace is None:
        raise TracingError("Pliant's operations run only inside a function under pliant.jit")
    return _current.trace


def _recording_gradients() -> contextlib.AbstractContextManager[Any]:
    """A view of a PyTorch weight that is made in tracing must pass gradients on in any later
    call."""
    torch = sys.modules.get("torch")
    # Which also enables gradients.
    return torch.inference_mode(False) if torch else contextlib.nullcontext()


class Trace:
    def __init__(self, graph: Graph, example: Example) -> None:
        self.graph, self.example = graph, example
        self.guards: dict[str, Guard] = {}
        self.requirements: list[Requirement] = []
        self.outside: Any = None  # the Outside, while the function runs
        self.captured: list[int] = []  # the cells of the arrays from outside
        self.captured_names: list[str] = []
        self.captured_values: list[Value] = []
        self.memo: dict[Any, Any] = {}  # what stands for an object from outside
        self.finishers: list[Callable[[], None]] = []  # to run when the function has returned
        self.blocks: list[Block] = []  # the loops and branches being built
        self.non_negative: set[Value] = set()  # indices that are never negative
        self.writes_state = False
        self.constants: dict[Value, Any] = {}  # the Precision of each constant argument

    @contextlib.contextmanager
    def activated(self) -> Iterator[None]:
        outer = _current.trace
        try:
            _current.trace = self
            _native.set_tracing(True)
            with _recording_gradients():
                yield
        finally:
            _current.trace = outer
            _native.set_tracing(outer is not None)

    @contextlib.contextmanager
    def building(self) -> Iterator[Graph]:
        """Makes the errors of what is built inside, now or at a call, begin with the user's
        line."""
        if _current.trace is not self:
            raise TracingError("this value has outlived the tracing of its function")
        try:
            with self.graph.scope(user_line()):
                yield self.graph
        except Error as error:
            raise self._worded(error) from None
        self._check_requirements()

    def op(self, name: str, *arguments: Any) -> Value:
        with self.building() as graph:
            return graph.value(name, *arguments)

    def declare_outside(self, name: str, dtype: str, shape: list[int], cell: int) -> Value:
        self.captured.append(cell)
        self.captured_names.append(name)
        self.captured_values.append(self.graph.input(name, dtype, shape))
        return self.captured_values[-1]

    def use_store(self, store: Any, name: str, kind: str) -> Value:
        if store not in self.graph.stores:
            self.graph.stores.append(store)
        return self.op("state", name, kind)

    def _worded(self, error: Error) -> Error:
        legend = self.example.legend(str(error))
        return type(error)(self.example.spell(str(error)) + (f"\n  ({legend})" if legend else ""))

    def _check_requirements(self) -> None:
        """Raises now what the program would refuse the example for."""
        graph = self.graph
        for index in range(len(self.requirements), lib.pli_requirement_count(graph.pointer)):
            found = sized("pli_requirement")
            graph.op("requirement_get", index, found)
            sizes = [graph.wrap(size) for size in (found.left, found.right, found.count)]
            rule = Requirement(decode(found.what), sizes[0], decode(found.relation), *sizes[1:])
            self.requirements.append(rule)
            left, right, count = map(self.example.size, sizes)
            if left is None or right is None or not count or _RELATIONS[rule.relation](left, right):
                continue
            message = f"{rule.what}: {rule.left} {rule.relation} {rule.right} does not hold"
            raise self._worded(ArgumentError(message))

    def finish(self) -> None:
        with self.activated():
            for finisher in self.finishers:
                finisher()
        # Drop all references to outside arrays, so that an array that is replaced can be freed.
        self.outside, self.finishers = None, []

    def assume(self, text: str, holds: Callable[[Example], bool]) -> None:
        """Notes a guard. The caller sees to it that the program refuses a call that breaks it."""
        self.guards.setdefault(text, Guard(text, user_line(), holds))

    def broken_guard(self, example: Example) -> Guard | None:
        return next((guard for guard in self.guards.values() if not guard.holds(example)), None)

    def assume_equal(self, a: Value | int, b: Value | int) -> None:
        """Notes a guard that two sizes are equal."""
        equal = self.op("eq", a, b)
        if self.graph.prove(equal) is None and self.example.size(equal):
            self.assume(f"{a} == {b}", lambda example: bool(example.size(equal)))

    def pinned(self) -> dict[Value, int]:
        """The symbols that the requirements leave only one value."""
        equations = [
            (side, str(other))
            for rule in self.requirements
            if rule.relation == "==" and rule.unless_zero.constant
            for side, other in ((rule.left, rule.right), (rule.right, rule.left))
            if str(side) in self.example.symbols
        ]
        found: dict[str, Value] = {}
        while new := {
            str(side): side
            for side, other in equations
            if str(side) not in found and set(_NAME.findall(other)) <= {"min", "max", *found}
        }:
            found |= new
        return {symbol: self.example.symbols[name] for name, symbol in found.items()}
