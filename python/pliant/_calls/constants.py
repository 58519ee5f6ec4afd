"""Arguments that are declared constant. The library rewrites a graph to read them from stores; this
keeps a copy of each array there, for as long as both the array and a program that reads it live."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._binding.c import check, choice, decode, dtype_code, encode, ffi, lib, own, sized
from .._binding.formats import compute_code, quantizations
from .._binding.graph import Graph, Program
from .._errors import ArgumentError
from .._native import Buffer, page_faults
from .store import tensor_of
from .watch import Watch

_MOST_LINKS = 1024


@dataclass(frozen=True)
class Precision:
    """What `weights` and `compute` ask for."""

    weights: str | None = None
    compute: str = "auto"

    def __post_init__(self) -> None:
        if self.weights is not None:
            choice(
                "weights", self.weights, dict.fromkeys(("f32", "f16", "bf16", "int8", "int4"), 0)
            )
        compute_code(self.compute)

    @property
    def rounds(self) -> bool:
        """Whether results may differ from those with no constants."""
        return self.weights is not None or self.compute == "bf16"

    def options(self, axes: Any) -> Any:
        quantization = quantizations().get(self.weights or "")
        return sized(
            "pli_constant_options",
            dtype=dtype_code(self.weights) if self.weights and not quantization else None,
            quantization=quantization,
            compute=compute_code(self.compute),
            output_axes=axes,
        )


class Format(NamedTuple):
    """Programs share the copy of an array if they agree on all of this."""

    state: str
    declared: str  # the array's dtype
    dtype: int
    quantization: int
    output_axis: int
    compute: int

    def __str__(self) -> str:
        if not self.quantization:
            return decode(lib.pli_dtype_name(self.dtype))
        name = decode(lib.pli_quantization_name(self.quantization))
        return f"{name} with outputs along axis {self.output_axis}"


class _Group:
    """A store of copies that were made together. No copy is added to it later."""

    _numbers = itertools.count()

    def __init__(self, states: Sequence[str]) -> None:
        self.pointer = own(lib.pli_store_new(), lib.pli_store_free)
        self.states = frozenset(states)
        _groups.add(self)
        # A runner takes a state from the first store that has its name. Stores of one copy go
        # first, since they shadow nothing else. Newer stores go next, since they usually replace
        # part of an older one.
        self.rank = len(states) > 1, -next(self._numbers)


_groups: weakref.WeakSet[_Group] = weakref.WeakSet()


def stored_bytes() -> int:
    return sum(lib.pli_store_bytes(group.pointer) for group in list(_groups))


def _empty(group: _Group, state: str) -> None:
    lib.pli_store_zeros(group.pointer, encode(state), lib.PLI_F32, 1, [0])


class _Copy:
    def __init__(self, array: Any, watch: Watch, group: _Group, state: str) -> None:
        self.array, self.watch, self.group = weakref.ref(array), watch, group
        self.holders: weakref.WeakSet[Constants] = weakref.WeakSet()
        weakref.finalize(self, _empty, group, state).atexit = False

    def is_of(self, array: Any, faults: int) -> bool:
        return self.array() is array and not self.watch.sees_change(array, faults)


_Key = tuple[int, Format]  # with the id of an array

_copies: weakref.WeakValueDictionary[_Key, _Copy] = weakref.WeakValueDictionary()


class Constants:
    """A graph that reads some of its arguments from stores.

    `dtypes` has the constants' names. `axes` has the axis that each is quantised along in the
    programs that belong with this one, and gains those that this one chooses.
    """

    def __init__(
        self, graph: Graph, dtypes: Mapping[str, str], precision: Precision, axes: dict[str, int]
    ) -> None:
        names = [ffi.new("char[]", encode(name)) for name in dtypes]
        known = ffi.new("int[]", [axes.get(name, -1) for name in dtypes])
        pointer = self._pointer = own(
            lib.pli_constants_new(graph.pointer, len(names), names, precision.options(known)),
            lib.pli_constants_free,
        )
        self.formats: dict[str, Format] = {}  # of the constants that are stored
        dropped = set()
        for name, dtype in dtypes.items():
            info = sized("pli_constant_info")
            check(lib.pli_constants_get_info(pointer, encode(name), info))
            if info.state:
                fields = info.dtype, info.quantization, info.output_axis, info.compute
                self.formats[name] = Format(decode(info.state), dtype, *fields)
                axes[name] = info.output_axis
            if not info.is_input:
                dropped.add(name)
        places = {name: place for place, name in enumerate(graph.parameters)}
        self.passed = [place for name, place in places.items() if name not in dropped]
        self._stored = [(places[name], name, form) for name, form in self.formats.items()]
        self.graph = graph.rewritten(ffi.gc(lib.pli_constants_graph(pointer), lambda _: pointer))
        self.graph.parameters = {k: v for k, v in graph.parameters.items() if k not in dropped}
        self._held: dict[_Key, tuple[_Copy, weakref.ref[Any]]] = {}
        self._links: dict[tuple[Any, ...], Program] = {}

    def build(self, *args: Any, **kwargs: Any) -> Any:
        return self.graph.build(*args, **kwargs)

    def link(self, code: Any, wrap: Any = None, **settings: Any) -> ConstantProgram:
        """As Graph.link. The program takes the arguments of the graph as it was."""
        return ConstantProgram(self, code, wrap, settings)

    def bind(self, caller: ConstantProgram, arguments: Sequence[Any]) -> tuple[Program, Any]:
        """The program with the stores for these arguments, and what must outlive its call."""
        faults = page_faults()
        copies = [self._current(arguments[place], form, faults) for place, _, form in self._stored]
        program = self._links.get((caller.token, *copies))
        if program is None:
            stores = self._complete(copies, arguments)
            if len(self._links) >= _MOST_LINKS:
                self._links.clear()
            program = self._links[caller.token, *copies] = caller.with_stores(stores)
        return program, copies

    def _current(self, array: Any, form: Format, faults: int) -> _Copy | None:
        key = id(array), form
        held = self._held.get(key)
        copy = held[0] if held else _copies.get(key)
        if copy and copy.is_of(array, faults):
            return copy if held else self._hold(array, form, copy)
        # Free the old copy before a new one is made.
        for holder in list(copy.holders if copy else ()):
            holder._drop(key)
        return None

    def _hold(self, array: Any, form: Format, copy: _Copy) -> _Copy:
        key, holder = (id(array), form), weakref.ref(self)

        def let_go(_: Any) -> None:
            if constants := holder():
                constants._drop(key)

        copy.holders.add(self)
        self._held[key] = copy, weakref.ref(array, let_go)
        return copy

    def _drop(self, key: _Key) -> None:
        self._held.pop(key, None)
        self._links.clear()

    def _complete(self, copies: list[_Copy | None], arguments: Sequence[Any]) -> list[Any]:
        """Makes the copies that are missing, and gives the stores in their order of attachment."""

        def groups() -> list[_Group]:
            return sorted({copy.group for copy in copies if copy}, key=lambda group: group.rank)

        def make(indices: list[int]) -> None:
            group = _Group([self._stored[i][2].state for i in indices])
            for i in indices:
                place, name, form = self._stored[i]
                copies[i] = self._copy(arguments[place], name, form, group)

        if missing := [i for i, copy in enumerate(copies) if not copy]:
            make(missing)
        order = groups()
        for i, (copy, (_, _, form)) in enumerate(zip(copies, self._stored, strict=True)):
            if copy and next(x for x in order if form.state in x.states) is not copy.group:
                make([i])  # another array's copy shadows it
                self._links.clear()
        return [group.pointer for group in groups()]

    def _copy(self, array: Any, name: str, form: Format, group: _Group) -> _Copy:
        buffer = Buffer(array, name)
        if buffer.on_gpu:
            raise ArgumentError(f"{name}: is constant, and packed from the host, but is on the GPU")
        watch = Watch(array, name)
        check(lib.pli_constants_set(self._pointer, group.pointer, encode(name), tensor_of(buffer)))
        copy = _copies[id(array), form] = _Copy(array, watch, group, form.state)
        return self._hold(array, form, copy)


def with_constants(
    graph: Graph, dtypes: Mapping[str, str], precision: Precision, axes: dict[str, int]
) -> Graph | Constants:
    """Returns what to build and link, which is the graph itself if no constant is stored."""
    constants = Constants(graph, dtypes, precision, axes) if dtypes else None
    return constants if constants and constants.formats else graph


class ConstantProgram:
    """Stands for a Program, and finds the stores anew for each call's constants."""

    def __init__(self, constants: Constants, code: Any, wrap: Any, settings: Any) -> None:
        self._constants, self._code, self._wrap, self._settings = constants, code, wrap, settings
        self.token = object()  # a key that does not keep this alive
        self.info = self.with_stores([]).info

    def with_stores(self, stores: Sequence[Any]) -> Program:
        return self._constants.graph.link(self._code, self._wrap, stores=stores, **self._settings)

    def __call__(self, *arguments: Any) -> tuple[Any, ...]:
        program, _copies_in_use = self._constants.bind(self, arguments)
        return program(*[arguments[place] for place in self._constants.passed])

    def run_with_cache(self, cache: int, call: int, arguments: Sequence[Any]) -> tuple[Any, ...]:
        program, _copies_in_use = self._constants.bind(self, arguments)
        passed = tuple(arguments[place] for place in self._constants.passed)
        return program.run_with_cache(cache, call, passed)
