"""What a call returns, and what it writes to its arguments' containers and to the outside, as one
template that native/dispatcher.c fills in."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._binding.interop import is_array
from .._errors import TracingError
from .._outside.aliasing import Distinct, checked, eager_sources, require_distinct
from .._outside.containers import are_same, refill
from .._outside.frames import Outside
from .._outside.objects import held_types
from .._outside.slots import Change
from .._tracing.array import Array, Scalar
from .._tracing.operands import asarray
from .._tracing.reads import Op, is_atom
from .._tracing.selection import Selection
from .._tracing.stand_in import StandIn, Unfollowable, original
from .._tracing.trace import Trace
from .._tracing.tree import Kind, Node, split
from .call import Layout


def build(node: Node, results: Sequence[Any], cells: Sequence[Any]) -> Any:
    """Fills in a template, as native/dispatcher.c does."""
    if node[0] == Kind.CALL:
        return node[1](tuple([build(child, results, cells) for child in node[2]]))
    if node[0] == Kind.STATIC:
        return node[1]
    return (results if node[0] == Kind.LEAF else cells)[node[1]]


def cells_in(node: Node) -> list[int]:
    if node[0] == Kind.CALL:
        return [cell for child in node[2] for cell in cells_in(child)]
    return [node[1]] if node[0] == Kind.ARGUMENT else []


def _spread(function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    return function(*arguments)


def _last(items: Sequence[Any]) -> Any:
    return items[-1]


def _trimmed(parts: Sequence[Any]) -> Any:
    padded, count = parts
    return padded[: int(count)]


def _contents(container: Any) -> Any:
    level, items = split(container)
    return items if level.kind == Kind.SEQUENCE else dict(zip(level.keys, items, strict=True))


class Results:
    """Builds the template. Make it before the function runs. `parts` are the leaves and containers
    of the function's arguments, and `own` lists the parts that the caller never sees, such as the
    dict of **kwargs."""

    def __init__(self, trace: Trace, outside: Outside, parts: list[Any], own: list[Any]) -> None:
        self._trace, self._outside, self._parts = trace, outside, parts
        self._places = {id(x): i for i, x in enumerate(parts) if not is_atom(x)}
        for x in own:
            self._places.pop(id(x), None)
        self._before = {
            i: _contents(parts[i]) for i in self._places.values() if split(parts[i])[0].kind
        }
        self._values = {i: x.value for i, x in enumerate(parts) if type(x) is Array}
        self.arrays: list[Array] = []  # that the program computes
        self.given: dict[int, int] = {}  # the cell of each part that is needed

    def cell_for(self, place: int, name: str = "") -> int:
        if place not in self.given:
            self.given[place] = self._outside.tape.add(Op.GIVEN, (), None, self._parts[place], name)
        return self.given[place]

    def add_roots(self, function: Any, layout: Layout) -> None:
        """The function, and the arguments that are compiled in, lead to all that it can read."""
        for place, name in layout.objects(self._parts):
            self._outside.add_root(self._parts[place], name, self.cell_for(place, name))
        self._outside.add_root(function, getattr(function, "__name__", "self"))

    def template(self, returned: Any, changes: list[Change]) -> Node:
        changes = changes + [
            Change(
                f"a {type(self._parts[place]).__name__} argument", self.cell_for(place), refill, now
            )
            for place, before in self._before.items()
            if not are_same(before, now := _contents(self._parts[place]))
        ]
        self.written = [change.name for change in changes]
        self.distinct = self._check_aliases([change.holder for change in changes])
        result = self._node(returned, "")
        writes = [
            (
                Kind.CALL,
                functools.partial(_spread, change.make),
                ((Kind.ARGUMENT, change.holder), self._node(change.value, change.name)),
            )
            for change in changes
        ]
        return (Kind.CALL, _last, (*writes, result)) if writes else result

    def _check_aliases(self, holders: list[int]) -> list[Distinct]:
        """`holders` has the cells of the containers that the function writes."""
        outside, parts = self._outside, self._parts
        compared = set(map(id, outside.compared))
        holders += [self.cell_for(i) for i in self._before if id(parts[i]) in compared]
        kinds = {type(parts[place]) for place, cell in self.given.items() if cell in holders}
        arguments = [self.cell_for(i) for i in self._before if type(parts[i]) in kinds]
        found = [require_distinct(outside, holders, arguments)]
        if sources := eager_sources(outside):
            updated = [i for i, before in self._values.items() if parts[i].value is not before]
            found.append(checked(outside.tape, list(map(self.cell_for, updated)), sources))
        return found

    def _node(self, x: Any, target: str) -> Node:
        """`target` names the place that x is written to, unless it is returned."""
        outside = self._outside
        place = self._places.get(id(x))
        is_number = isinstance(x, int | float)  # which a program gives back as a Python one
        if place is not None and (target or not is_number):
            return Kind.ARGUMENT, self.cell_for(place)
        if is_atom(x):
            return Kind.STATIC, x
        cell = outside.eager.cell_of(x)
        if cell is None:
            cell = outside.known.get(id(x))
        is_data = isinstance(x, Array) or (is_array(x) and not isinstance(x, np.generic))
        if cell is not None and (target or not is_data):
            return Kind.ARGUMENT, cell
        level, items = split(x)
        if level.kind != Kind.LEAF and not hasattr(x, "default_factory"):
            return level.template([self._node(item, target) for item in items])
        if isinstance(x, Array) or (is_data and not target):
            return self._computed(x)
        held = held_types(original(x), set(outside.known))
        if StandIn in held and outside.follows_arrays:
            raise Unfollowable
        if held & {Array, Scalar}:
            raise TracingError(
                f"{target or 'the result'}: a {type(x).__name__} cannot hold traced values; use "
                "tuples, lists, dicts and dataclasses"
            )
        if target and not isinstance(x, np.generic):  # no two calls may share it
            outside.tape.unrepeatable = f"it makes a new {type(x).__name__} for {target}"
        return Kind.STATIC, original(x)

    def _computed(self, x: Any) -> Node:
        if isinstance(x, Array) and x.trace is not self._trace:
            raise TracingError(f"the result {x!r} has outlived the tracing of its function")
        if isinstance(x, Selection):
            count = Scalar(x.trace, x.count, "a length")
            return Kind.CALL, _trimmed, (self._computed(x.padded), self._computed(count))
        x = x if isinstance(x, Array) else asarray(x)
        earlier = [i for i, result in enumerate(self.arrays) if result is x]
        if not earlier:
            self.arrays.append(x)
        return Kind.LEAF, earlier[0] if earlier else len(self.arrays) - 1
