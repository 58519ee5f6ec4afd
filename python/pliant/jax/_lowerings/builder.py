"""Walks a jaxpr, and builds the graph of each equation that a result needs."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend.core import DropVar, Literal

from ..._binding.graph import Graph, Value
from ..._errors import UnsupportedError
from .. import _private
from .._arrays import graph_dtype, is_key, memory_of
from .._formulas import evaluate
from .keys import key_from_words
from .numbers import Numbers

Size = Value | int
_Function = TypeVar("_Function", bound=Callable[..., Any])

# Each takes the builder, the operands, and by name the parameters that it needs.
LOWERINGS: dict[str, tuple[Callable[..., Any], frozenset[str] | None]] = {}

# These say how XLA should compute, or are already in the types of the results.
_WITHOUT_EFFECT = {"accuracy", "precision", "unroll", "sharding", "out_sharding"}
_WITHOUT_EFFECT |= {"indices_are_sorted", "is_stable", "unique_indices"}
_WITHOUT_EFFECT |= {"dtype", "index_dtype", "new_dtype", "preferred_element_type", "weak_type"}


def lowering(*names: str) -> Callable[[_Function], _Function]:
    """A parameter that the function does not name is refused, unless it takes `**others`."""

    def register(function: _Function) -> _Function:
        spec = inspect.getfullargspec(function)
        for name in names:
            LOWERINGS[name] = function, None if spec.varkw else frozenset(spec.kwonlyargs)
        return function

    return register


def needed_equations(jaxpr: Any) -> list[Any]:
    """Dead code is dropped, so that it need not be supported."""
    live = {var for var in jaxpr.outvars if not isinstance(var, Literal)}
    kept = []
    for equation in reversed(jaxpr.eqns):
        if equation.effects or not live.isdisjoint(equation.outvars):
            live.update(var for var in equation.invars if not isinstance(var, Literal))
            kept.append(equation)
    return kept[::-1]


class Builder:
    def __init__(self, graph: Graph, symbols: dict[str, Value]) -> None:
        self.graph, self.ops, self._symbols = graph, graph.ops, symbols
        self.constants: list[Any] = []  # which follow the leaves among the program's arguments
        self._known: dict[int, tuple[Any, Value]] = {}
        self._sizes: dict[str, Size] = {}
        self._numbers = Numbers(graph)
        self.equation: Any = None  # the one being built

    # ---- Sizes and types ----

    def size(self, dim: Any) -> Size:
        if not jax.export.is_symbolic_dim(dim):
            return int(dim)
        formula = str(dim)
        if formula not in self._sizes:
            self._sizes[formula] = evaluate(formula, self._symbols, self.ops.min, self.ops.max)
        return self._sizes[formula]

    def sizes(self, dims: Iterable[Any]) -> list[Size]:
        return list(map(self.size, dims))

    @property
    def shape(self) -> list[Size]:
        """Of the equation's first result, as is `dtype`."""
        return self.sizes(self.equation.outvars[0].aval.shape)

    @property
    def dtype(self) -> str:
        return graph_dtype(self.equation.outvars[0].aval.dtype)

    def same(self, a: Size, b: Size) -> bool:
        """Whether two sizes are equal at every call."""
        return a == b or bool(self.graph.prove(self.ops.eq(a, b)))

    def iota(self, length: Size, rank: int, axis: int) -> Value:
        shape = [length if i == axis else 1 for i in range(rank)]
        return self.graph.value("reshape", self.ops.arange(0, length), shape)

    def zeros(self, aval: Any) -> Value:
        return self.graph.value("full", 0, graph_dtype(aval.dtype), self.sizes(aval.shape))

    def refuse(self, what: str) -> UnsupportedError:
        place = _private.source_line(self.equation)
        return UnsupportedError(f"{place}: Pliant does not have JAX's {what}".removeprefix(": "))

    # ---- Values from outside ----

    def port(self, name: str, aval: Any, is_updated: bool = False) -> Value:
        shape = [*self.sizes(aval.shape), *[2] * is_key(aval)]
        declare = self.graph.inout if is_updated else self.graph.input
        return declare(name, "u32" if is_key(aval) else graph_dtype(aval.dtype), shape)

    def number(self, number: Any, dtype: str) -> Value:
        if isinstance(number, np.generic | np.ndarray):
            number = float(number) if "f" in dtype else number.item()
        if isinstance(number, int) and number >= 2**63:
            number -= 2**64  # a literal is an i64, and wraps
        return self.graph.value("cast", number, dtype)

    def constant(self, array: Any, aval: Any) -> Value:
        """A scalar is compiled in, and any other array becomes an argument."""
        if aval.dtype == jax.dtypes.float0:
            return self.zeros(aval)
        if aval.ndim == 0 and not is_key(aval):
            value = self.number(np.asarray(array, aval.dtype), graph_dtype(aval.dtype))
            if aval.weak_type:
                self._numbers.literals[value] = float(array)
            return value
        if id(array) not in self._known:
            memory = memory_of(array, aval)
            # A NumPy array may change, and jax.jit keeps what it had at the trace.
            self.constants.append(memory if isinstance(array, jax.Array) else memory.copy())
            self._known[id(array)] = array, self.port(f"constant{len(self._known)}", aval)
        port = self._known[id(array)][1]
        return key_from_words(port) if is_key(aval) else port

    # ---- Jaxprs ----

    def call(self, closed: Any, operands: Sequence[Value]) -> list[Value]:
        frame = Frame(self, closed)
        frame.bind(frame.inputs, operands)
        return frame.run()

    def build(self, equation: Any, operands: Sequence[Value]) -> list[Value]:
        outer, self.equation, name = self.equation, equation, equation.primitive.name
        if name not in LOWERINGS:
            raise self.refuse(f"primitive {name}")
        function, known = LOWERINGS[name]
        parameters = {k: v for k, v in equation.params.items() if known is None or k in known}
        for key, value in equation.params.items():
            if key not in parameters and key not in _WITHOUT_EFFECT and value is not None:
                raise self.refuse(f"{name} with {key}={value}")
        results = function(self, *operands, **parameters)
        self.equation = outer
        typed = []
        pairs = zip(
            results if isinstance(results, list) else [results], equation.outvars, strict=True
        )
        for result, var in pairs:
            value, dtype = self.graph.literal(result), graph_dtype(var.aval.dtype)
            value = value if value.dtype == dtype else self.ops.cast(value, dtype)
            if not isinstance(results, list):
                value = self._numbers.refined(equation, operands, result, value)
            typed.append(value)
        return typed


class Frame:
    """One run through a jaxpr, open or closed."""

    def __init__(self, builder: Builder, closed: Any) -> None:
        jaxpr = getattr(closed, "jaxpr", closed)
        self._builder, self._outputs = builder, jaxpr.outvars
        self._pending = needed_equations(jaxpr)
        self._values: dict[Any, Value] = {}
        self._constants = dict(zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True))
        self.inputs: list[Any] = list(jaxpr.invars)

    def bind(self, variables: Sequence[Any], values: Sequence[Value]) -> None:
        pairs = zip(variables, values, strict=True)
        self._values.update(pair for pair in pairs if not isinstance(pair[0], DropVar))

    def _read(self, atom: Any) -> Value:
        if isinstance(atom, Literal):
            return self._builder.constant(atom.val, atom.aval)
        if atom in self._constants:
            return self._builder.constant(self._constants[atom], atom.aval)
        return self._values[atom]

    def _build(self, equation: Any) -> None:
        operands = list(map(self._read, equation.invars))
        self.bind(equation.outvars, self._builder.build(equation, operands))

    def hoist(self, may_move: Callable[[Any], bool]) -> None:
        """Builds now what depends only on the inputs that are bound so far."""
        pending = []
        for equation in self._pending:
            atoms = (x for x in equation.invars if not isinstance(x, Literal))
            if all(x in self._values or x in self._constants for x in atoms) and may_move(equation):
                self._build(equation)
            else:
                pending.append(equation)
        self._pending = pending

    def run(self) -> list[Value]:
        for equation in self._pending:
            self._build(equation)
        return list(map(self._read, self._outputs))
