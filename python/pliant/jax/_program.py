"""One trace of a function, as a graph and then as a program, for all calls that meet its guards."""

from __future__ import annotations

import collections
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax

from .._binding.graph import Graph, Value
from .._binding.interop import to_numpy
from .._calls.constants import ConstantProgram, Constants, Precision, with_constants
from .._errors import ArgumentError, UnsupportedError
from ._arrays import Donation, Wrapper, graph_dtype, is_key, memory_of
from ._axes import Dimensions, Sizes, axis_name
from ._formulas import evaluate, symbols_in
from ._lowerings import Builder, key_from_words, words_of_key


def _port_name(leaf: int) -> str:
    return f"leaf{leaf}"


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
    """The program takes a value for each symbol, then the leaves, then the captured arrays."""

    def __init__(
        self,
        function: Callable[..., Any],
        avals: Sequence[Any],
        donated: Sequence[int],
        constant: Sequence[int],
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
        if not set(self.symbols).isdisjoint(symbols_in(str(self.structure))):
            raise TypeError("a size is in a static field of the result")
        self.in_place = _pair_donations(donated, closed.in_avals, closed.out_avals)
        self.results = [(*_type_of(aval), aval.weak_type) for aval in closed.out_avals]
        self.graph = Graph()
        self.captured = self._build(closed)
        self.constant = {
            leaf: graph_dtype(avals[leaf].dtype) for leaf in constant if not is_key(avals[leaf])
        }
        self.key = self.graph.text(), self.constant
        self.shapes = [list(map(str, aval.shape)) for aval in closed.in_avals]
        self.guards = list(dimensions.scope.guards)

    def _build(self, closed: Any) -> list[Any]:
        graph, updated = self.graph, set(self.in_place.values())
        builder = Builder(graph, {name: graph.size(name, 1) for name in self.symbols})
        ports = [
            builder.port(_port_name(leaf), aval, leaf in updated)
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


class Compiled:
    """A trace's program, which reads the constant matrices that it can from packed copies."""

    def __init__(self, trace: Trace, precision: Precision) -> None:
        leaves = {_port_name(leaf): leaf for leaf in trace.constant}
        dtypes = {name: trace.constant[leaf] for name, leaf in leaves.items()}
        linker = with_constants(trace.graph, dtypes, precision, {})
        formats = linker.formats if isinstance(linker, Constants) else {}
        if precision.rounds and not formats:
            raise ArgumentError(
                "weights and compute apply to constant matrices that a product or a gather of rows "
                "reads whole, and this function has none; name them in constant_argnums"
            )
        self.formats = {leaves[name]: form for name, form in formats.items()}
        self.graph = linker.graph if isinstance(linker, Constants) else trace.graph
        self.program = linker.link(linker.build(), to_numpy)
        self._linker = linker
        self._bound: tuple[list[weakref.ref[Any]], Any] = [], None
        self._places = [len(trace.symbols) + leaf for leaf in self.formats]

    def __call__(self, *arguments: Any) -> tuple[Any, ...]:
        """JAX's arrays never change, so the same ones as last time need no second look."""
        if not isinstance(self._linker, Constants):
            return self.program(*arguments)
        arrays, (known, program) = [arguments[place] for place in self._places], self._bound
        if not known or not all(map(operator.is_, arrays, map(operator.call, known))):
            if not all(isinstance(x, jax.Array) for x in arrays):
                raise TypeError("constant matrices must be JAX arrays; use jax.device_put once")
            program = self._linker.bind(cast(ConstantProgram, self.program), arguments)[0]
            self._bound = list(map(weakref.ref, arrays)), program
        return tuple(program(*[arguments[place] for place in self._linker.passed]))


class Launch:
    """A trace's program, for calls whose leaves have exactly these types."""

    def __init__(
        self, trace: Trace, compiled: Compiled, avals: Sequence[Any], sizes: Sizes
    ) -> None:
        self._trace, self._program, self._avals = trace, compiled, avals
        self._symbols = [sizes[name] for name in trace.symbols]
        self._donated = list(trace.in_place.values())
        # A constant goes as it is, since its packed copy is found by its identity.
        self._read = sorted(set(range(len(avals))) - {*self._donated, *compiled.formats})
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
            return self._finish(self._program(*self._symbols, *memory, *trace.captured))
        gifts = [leaves[i] for i in self._donated], [avals[i] for i in self._donated]
        with Donation(*gifts) as taken:
            for leaf, own in zip(self._donated, taken, strict=True):
                memory[leaf] = own
            fresh = iter(self._program(*self._symbols, *memory, *trace.captured))
        places = map(trace.in_place.get, range(len(self._wrappers)))
        return self._finish([next(fresh) if leaf is None else memory[leaf] for leaf in places])

    def _finish(self, results: Sequence[Any]) -> Any:
        arrays = [wrap(x) for wrap, x in zip(self._wrappers, results, strict=True)]
        return self._trace.structure.unflatten(arrays)
