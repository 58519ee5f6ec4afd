"""The places outside a traced function that it reads or writes: variables, attributes and items.

While the function runs, each place with an array holds a stand-in. Afterwards every place is
restored, and the function's writes become a list of changes, which each call then makes."""

from __future__ import annotations

import abc
import collections
import dataclasses
import functools
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .._binding.interop import is_array, is_torch
from .._errors import TracingError
from .._tracing.array import Array, Scalar
from .._tracing.reads import MISSING, Check, Op, Tape, contents_of, is_atom
from .._tracing.stand_in import StandIn, original, takes_stand_in
from .containers import are_same, get, items_of, put, refill
from .eager import Eager, write_refused
from .memoized import Proxy, cached_results, takes_proxy
from .objects import held_types


@dataclass
class _Slot:
    cell: int
    holder: Any
    shown: Any  # what the function finds there
    is_read: bool = False
    is_written: bool = False


class Change(NamedTuple):
    """A write to the outside. It is made by `make(the object in the cell holder, value)`."""

    name: str
    holder: int
    make: Callable[[Any, Any], None]
    value: Any


def _setter(op: Op, key: Any) -> Callable[[Any, Any], None]:
    return lambda holder, value: put(holder, op, key, value)


def is_replaceable(value: Any) -> bool:
    """Whether another object with the same contents would do as well."""
    kinds = dict, list, tuple, types.SimpleNamespace, types.MethodType, functools.partial
    return isinstance(value, kinds) or dataclasses.is_dataclass(type(value))


class Slots(abc.ABC):
    def __init__(self, follows_arrays: bool) -> None:
        self.tape = Tape()
        self.eager = Eager(self.tape)
        self.known: dict[int, int] = {}  # by id, the first cell that has an object
        self.has_stand_ins = False
        self.follows_arrays = follows_arrays
        self._shown: dict[int, Any] = {}  # by cell, where that is not the object itself
        self.slots: dict[tuple[int, Op, Any], _Slot] = {}
        self._keys: dict[int, list[Any]] = collections.defaultdict(list)  # of items with slots
        self.opened: dict[int, Any] = {}  # by cell, a container's items as the function finds them
        self.lengths: dict[int, int] = {}  # of lists that are appended to
        self._copies: dict[int, Any] = {}  # of arrays that have no stand-in
        self.caches: list[Any] = []  # functions under functools.lru_cache
        self.misses: list[tuple[Any, int, str]] = []  # of those caches that have no proxy
        self.watched: list[tuple[Callable[[], Any], Any, str]] = []

    # ---- Reading ----

    def first_cell(self, cell: int) -> int:
        return self.known.get(id(self.tape.values[cell]), cell)

    def root(self, value: Any, name: str) -> int:
        """The cell of an object that is the same in every call."""
        value = original(value)
        if id(value) in self.known and not is_replaceable(value):
            return self.known[id(value)]
        if (-1, Op.CONSTANT, id(value)) not in self.slots:
            is_new = id(value) not in self.known
            cell = self.tape.constant(value, name)
            self.slots[-1, Op.CONSTANT, id(value)] = _Slot(cell, None, value)
            self.admit(cell, placeable=False)
            self.tape.operations[cell].optional = is_new
        return self.first_cell(self.slots[-1, Op.CONSTANT, id(value)].cell)

    def admit(self, cell: int, placeable: bool) -> Any:
        """Gives a new cell its check, and returns what the function should find in its place."""
        tape, value = self.tape, self.tape.values[cell]
        if is_atom(value):
            tape.expect(cell, Check.EQUAL, value)
            return value
        first = self.known.setdefault(id(value), cell)
        if first != cell:
            tape.expect(cell, Check.ALIAS, first)
            if not placeable and first in self._shown:
                self._pin_arrays(first)
            return self._shown.get(first, value)
        tape.expect(cell, Check.TYPE, type(value))
        if is_torch(value):
            if (earlier := self.eager.tensors.get(id(value))) is not None:
                tape.expect(cell, Check.ALIAS, earlier)
            self.eager.add_tensor(value, cell)
        elif takes_stand_in(value):
            self.eager.roots.add(cell)
            if placeable and self.follows_arrays:
                self._shown[cell], self.has_stand_ins = StandIn(self.eager, cell, value), True
            else:
                self._pin_arrays(cell)
        elif isinstance(value, tuple):
            self._admit_tuple(cell, value, placeable)
        elif placeable and takes_proxy(value):
            tape.expect(cell, Check.SAME, value)
            self._shown[cell] = Proxy(value, functools.partial(self._call_memoized, cell))
            self.known[id(self._shown[cell])] = cell
        elif not is_replaceable(value):
            is_method = isinstance(value, types.BuiltinFunctionType | types.MethodWrapperType)
            tape.expect(cell, Check.EQUAL if is_method else Check.SAME, value)
            if not isinstance(value, np.ndarray | type) and _is_buffer(value):
                self.watch(functools.partial(_bytes_of, value), f"it writes {tape.names[cell]}")
                tape.pin(cell, _bytes_of)
        return self._shown.get(cell, value)

    @abc.abstractmethod
    def _call_memoized(self, cell: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    def _admit_tuple(self, cell: int, value: tuple[Any, ...], placeable: bool) -> None:
        """A tuple cannot be given stand-ins in place, so the function gets a new tuple."""
        placeable &= not hasattr(value, "__dict__") and (
            type(value) is tuple or hasattr(value, "_make")
        )
        for i, item in enumerate(items_of(value)):
            if not is_atom(item):
                self.slot(
                    cell,
                    Op.ITEM,
                    i,
                    _item_name(self.tape.names[cell], value, i),
                    placeable=placeable,
                )
        self.open(cell)
        if not are_same(items_of(value), self.opened[cell]) and placeable:
            self._shown[cell] = tuple.__new__(type(value), self.opened[cell])
            self.known[id(self._shown[cell])] = cell

    def _pin_arrays(self, cell: int) -> None:
        """Makes any change to these arrays a miss, since their use cannot be followed."""
        value = self.tape.values[cell]
        if isinstance(value, tuple):
            for item in value:
                if (found := self.known.get(id(item))) in self._shown:
                    self._pin_arrays(found)
        elif isinstance(value, np.generic):
            self.tape.pin(cell)
        elif cell not in self._copies:
            self.tape.expect(cell, Check.SAME, value)  # the program may hold a view of it
            if isinstance(value, np.ndarray):
                self.tape.pin_array(cell)
                self._copies[cell] = value.copy() if value.flags.writeable else None

    def slot(
        self, holder: int, op: Op, key: Any, name: str, writes: bool = False, placeable: bool = True
    ) -> int:
        """The first cell of the object in a place."""
        slot = self.slots.get((holder, op, key))
        if slot is None:
            container = self.tape.values[holder]
            found = self._found(holder, op, key)
            cell = self.tape.add(op, (holder,), key, original(found), name)
            slot = self.slots[holder, op, key] = _Slot(cell, container, found)
            self._keys[holder] += [key] * (op == Op.ITEM)
            placeable &= not isinstance(container, types.MethodType) and holder not in self._copies
            # A class may hold a descriptor, such as a staticmethod, that gives another object.
            placeable &= not isinstance(container, type) or vars(container).get(key) is found
            shown = self.admit(cell, placeable)
            if shown is not self.tape.values[cell] and placeable:
                slot.shown = shown
                if not (op == Op.ITEM and isinstance(container, tuple)):
                    self._show(holder, op, key, found, shown)
        slot.is_read |= not writes
        slot.is_written |= writes
        return self.first_cell(slot.cell)

    def _found(self, holder: int, op: Op, key: Any) -> Any:
        """What was there before the function wrote to it."""
        return get(
            self.opened.get(holder, self.tape.values[holder])
            if op == Op.ITEM
            else self.tape.values[holder],
            op,
            key,
        )

    def _show(self, holder: int, op: Op, key: Any, found: Any, shown: Any) -> None:
        container = self.tape.values[holder]
        if op == Op.ITEM and holder in self.opened:
            self.opened[holder][key] = shown
        if get(container, op, key) is found:
            put(container, op, key, shown)

    def open(self, cell: int) -> list[int]:
        """Reads all items of a dict, a list or a tuple. Gives the cells of all but atoms."""
        value, name = self.tape.values[cell], self.tape.names[cell]
        is_dict = isinstance(value, dict)
        if cell not in self.opened:
            items = items_of(value)
            if is_dict:
                for key in self._keys[cell]:
                    put(items, Op.ITEM, key, self.slots[cell, Op.ITEM, key].shown)
            elif isinstance(value, tuple):
                slots = (self.slots.get((cell, Op.ITEM, i)) for i in range(len(items)))
                items = [slot.shown if slot else x for slot, x in zip(slots, items, strict=True)]
            else:
                del items[self.lengths.pop(cell, len(items)) :]
            self.opened[cell] = items
            self._expect_items(cell, items)
        items = self.opened[cell]
        pairs = list(items.items() if is_dict else enumerate(items))
        keys = [self.root(key, name) for key, _ in pairs if not is_atom(key)]
        return keys + [
            self.slot(cell, Op.ITEM, key, _item_name(name, value, key))
            for key, item in pairs
            if not is_atom(item)
        ]

    def _expect_items(self, cell: int, items: Any) -> None:
        value = self.tape.values[cell]
        wanted = [
            x if is_atom(x) else MISSING
            for x in (items.values() if isinstance(items, dict) else items)
        ]
        if isinstance(items, dict):
            wanted = [x for pair in zip(items, wanted, strict=True) for x in pair]
        self.tape.expect(cell, Check.ITEMS, (type(value), *wanted))
        if isinstance(value, collections.OrderedDict) and len(value) > 1:
            self.tape.pin(cell, tuple)

    def read_state(self, cell: int, contents: Callable[[Any], Any]) -> int:
        """Reads an object through its `contents` function, and gives the cell of the result."""
        value, found = self.tape.values[cell], self.tape.call(contents, cell)
        self._copies[found] = None  # a stand-in in this copy would have no effect
        self.admit(found, placeable=False)

        def state() -> Any:
            now = contents(value)
            if any(isinstance(x, Array) for x in now):
                raise TracingError(
                    f"{self.tape.names[cell]} cannot hold traced values; return them"
                )
            return list(map(id, now))

        self.watch(state, f"it changes {self.tape.names[cell]}")
        return found

    def note_appends(self, cell: int) -> None:
        if cell not in self.opened:
            self.lengths.setdefault(cell, len(self.tape.values[cell]))

    def watch(self, state: Callable[[], Any], reason: str) -> None:
        """Watches state that only the function can change. A change makes each call trace again."""
        self.watched.append((state, state(), reason))

    # ---- When the function has returned ----

    def restore(self) -> list[Change]:
        tape, changes = self.tape, list[Change]()
        self.eager.tape = None
        for cache in self.caches:
            held = held_types(cached_results(cache), set(self.known))
            if held & {StandIn, Array, Scalar}:
                cache.cache_clear()
        for (holder, op, key), slot in self.slots.items():
            isopened = op == Op.ITEM and holder in self.opened
            if slot.is_written and not isopened:
                now = get(slot.holder, op, key)
                if now is not slot.shown:
                    changes.append(Change(tape.names[slot.cell], holder, _setter(op, key), now))
                    put(slot.holder, op, key, slot.shown)
                    if not slot.is_read and self.first_cell(slot.cell) == slot.cell:
                        tape.operations[slot.cell].optional = True
        for cell, before in self.opened.items():
            changes += self._restore_items(cell, before)
        for cell, length in self.lengths.items():
            if added := tape.values[cell][length:]:
                changes.append(Change(tape.names[cell], cell, list.extend, added))
                del tape.values[cell][length:]
        for (_, op, key), slot in self.slots.items():
            is_fixed = op == Op.CONSTANT or (op == Op.ITEM and isinstance(slot.holder, tuple))
            was_replaced = not is_fixed and slot.shown is not tape.values[slot.cell]
            if was_replaced and get(slot.holder, op, key) is slot.shown:
                put(slot.holder, op, key, tape.values[slot.cell])
        return changes

    def _restore_items(self, cell: int, before: Any) -> list[Change]:
        container, name = self.tape.values[cell], self.tape.names[cell]
        now = items_of(container)
        if isinstance(container, tuple) or are_same(before, now):
            return []
        refill(container, before)
        return [Change(name.removesuffix("."), cell, refill, now)]

    def check_states(self) -> None:
        """Refuses a write to an array, which the program would read too late."""
        for cell, copy in self._copies.items():
            array = self.tape.values[cell]
            if copy is not None and contents_of(copy) != contents_of(array):
                array[...] = copy
                raise write_refused(self.tape.names[cell])
        for state, before, reason in self.watched:
            if state() != before:
                self.tape.unrepeatable = reason
        for cache, before, name in self.misses:  # the next trace finds the new results there
            if cache.cache_info().misses > before:
                self.tape.unrepeatable = f"it adds to the cache of {name}"


def _is_buffer(value: Any) -> bool:
    return not hasattr(type(value), "__dlpack__") and is_array(value)


def _bytes_of(value: Any) -> Any:
    return contents_of(memoryview(value))


def _item_name(name: str, container: Any, key: Any) -> str:
    if name.endswith("."):  # an object's __dict__
        return f"{name}{key}"
    fields = getattr(type(container), "_fields", None)
    return f"{name}.{fields[key]}" if fields else f"{name}[{key!r}]"
