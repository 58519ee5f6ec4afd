"""One trace of a function, as a graph and then as a program, for all calls that meet its guards."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from typing import Any

import jax

from .._binding.graph import Graph, Program, Value
from .._errors import UnsupportedError
from ._arrays import Donation, Wrapper, graph_dtype, is_key, memory_of
from ._axes import Dimensions, Sizes, axis_name
from ._formulas import evaluate
from ._lowerings import Builder, key_from_words, words_of_key


def _type_of(aval: Any) -> tuple[Any, ...]:
    return tuple(map(str, aval.shape)), aval.dtype


def _pair_donations(
    donated: Sequence[int], inputs: Sequence[Any], outputs: Sequence[Any]
) -> dict[int, int]:
    """Gives each output the first donated input that is left of its type, as XLA does."""
    spare = collections.defaultdict[Any, collections.deque[int]](collections.deque)
    for leaf in donated:
        spare[_type_of(inputs[leaf])].append(leaf)
    return {
        i: spare[kind].popleft() for i, kind in enumerate(map(_type_of, outputs)) if spare[kind]
    }


class Trace:
    """The program takes a value for each symbol, then the leaves, then the trace's constants."""

    def __init__(
        self,
        function: Callable[..., Any],
        avals: Sequence[Any],
        donated: Sequence[int],
        dimensions: Dimensions,
    ) -> None:
        specs = [
            jax.ShapeDtypeStruct(
                [dimensions[axis_name(leaf, axis)] for axis in range(aval.ndim)],
                aval.dtype,
                weak_type=aval.weak_type,
            )
            for leaf, aval in enumerate(avals)
        ]
        closed, results = jax.make_jaxpr(function, return_shape=True)(*specs)
        if any(isinstance(x, jax.core.Tracer) for x in closed.consts):
            raise UnsupportedError("the function uses a tracer of a transformation that has ended")
        self.structure = jax.tree.structure(results)
        self.symbols = sorted(dimensions.symbols)
        self.in_place = _pair_donations(donated, closed.in_avals, closed.out_avals)
        self.results = [(*_type_of(aval), aval.weak_type) for aval in closed.out_avals]
        self.graph = Graph()
        self.constants = self._build(closed)
        self.text = self.graph.text()
        self.shapes = [list(map(str, aval.shape)) for aval in closed.in_avals]
        self.guards = list(dimensions.scope.guards)

    def _build(self, closed: Any) -> list[Any]:
        graph, updated = self.graph, set(self.in_place.values())
        builder = Builder(graph, {name: graph.size(name, 1) for name in self.symbols})
        ports = [
            builder.port(f"leaf{leaf}", aval, leaf in updated)
            for leaf, aval in enumerate(closed.in_avals)
        ]
        operands = [
            key_from_words(port) if is_key(aval) else port
            for port, aval in zip(ports, closed.in_avals, strict=True)
        ]
        values: list[Value] = builder.call(closed, operands)
        for i, (value, aval) in enumerate(zip(values, closed.out_avals, strict=True)):
            stored = (
                words_of_key(value)
                if is_key(aval)
                else graph.ops.cast(value, graph_dtype(aval.dtype))
            )
            if i in self.in_place:
                graph.assign(ports[self.in_place[i]], stored)
            else:
                graph.output(stored)
        return builder.constants


class Launch:
    """A trace's program, for calls whose leaves have exactly these types."""

    def __init__(self, trace: Trace, program: Program, avals: Sequence[Any], sizes: Sizes) -> None:
        self._trace, self._program, self._avals = trace, program, avals
        self._symbols = [sizes[name] for name in trace.symbols]
        self._donated = list(trace.in_place.values())
        self._read = sorted(set(range(len(avals))) - set(self._donated))
        self._wrappers = [
            Wrapper(jax.core.ShapedArray([evaluate(x, sizes) for x in shape], dtype, weak))
            for shape, dtype, weak in trace.results
        ]

    def __call__(self, leaves: list[Any]) -> Any:
        trace, avals, memory = self._trace, self._avals, list(leaves)
        # First, since a donated array that is also read here must then be copied.
        for leaf in self._read:
            memory[leaf] = memory_of(leaves[leaf], avals[leaf])
        if not self._donated:
            return self._finish(self._program(*self._symbols, *memory, *trace.constants))
        donation = Donation([leaves[i] for i in self._donated], [avals[i] for i in self._donated])
        for leaf, taken in zip(self._donated, donation.memory, strict=True):
            memory[leaf] = taken
        try:
            fresh = iter(self._program(*self._symbols, *memory, *trace.constants))
        except BaseException:
            donation.undo()
            raise
        places = map(trace.in_place.get, range(len(self._wrappers)))
        return self._finish([next(fresh) if leaf is None else memory[leaf] for leaf in places])

    def _finish(self, results: Sequence[Any]) -> Any:
        arrays = [wrap(x) for wrap, x in zip(self._wrappers, results, strict=True)]
        return self._trace.structure.unflatten(arrays)
