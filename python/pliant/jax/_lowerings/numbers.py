"""Python's arithmetic on sizes. With numbers for sizes, `1e12 / n**3` is computed in doubles before
JAX sees it. With symbols it becomes weakly typed equations of 32 bits, which round and overflow."""

from collections.abc import Sequence
from typing import Any

from ..._binding.graph import Graph, Value

_ARITHMETIC = "add", "sub", "mul", "div", "pow", "neg"


class Numbers:
    """The wide twin of each such value."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.literals: dict[Value, Any] = {}
        self._of_sizes: dict[Value, Any] = {}

    def refined(self, equation: Any, operands: Sequence[Value], result: Any, typed: Value) -> Value:
        """`typed` is an equation's `result` in its dtype."""
        name, aval = equation.primitive.name, equation.outvars[0].aval
        if name == "dim_as_value":
            self._of_sizes[typed] = result
        if aval.ndim or "f" not in typed.dtype or self._of_sizes.keys().isdisjoint(operands):
            return typed
        wide = [self._of_sizes.get(x, self.literals.get(x)) for x in operands]
        if any(x is None for x in wide):
            return typed
        if name == "convert_element_type":
            exact = wide[0]
        elif name in _ARITHMETIC and aval.weak_type:
            exact = self._graph.op(name, *(self._graph.ops.cast(x, "f64") for x in wide))
        else:
            return typed
        typed = self._graph.value("cast", exact, typed.dtype)
        self._of_sizes[typed] = exact
        return typed
