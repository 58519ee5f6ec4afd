"""PyTorch's symbolic sizes as Pliant's."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .._binding.graph import Graph, Value
from ._errors import DIVISION_BY_ZERO
from ._glue import Glue
from ._internals import size_functions as functions
from ._lowerings.registry import Size, Unsupported

_LOWEST, _HIGHEST = -(2**63), 2**63 - 1


class Sizes:
    """Symbols become integer arguments, as does any formula that Pliant's sizes cannot express."""

    def __init__(self, graph: Graph, glue: Glue, feed: Callable[[Callable[[], Any]], None]) -> None:
        self._graph = graph
        self._glue = glue
        self._feed = feed
        self._values: dict[sympy.Expr, Size] = {}
        self._folds: list[tuple[Any, Callable[[Any, Any], Any]]] = [
            (sympy.Add, operator.add),
            (sympy.Mul, operator.mul),
            (functions.FloorDiv, operator.floordiv),
            ((functions.Mod, functions.PythonMod, sympy.Mod), operator.mod),
            ((functions.Max, sympy.Max), graph.ops.max),
            ((functions.Min, sympy.Min), graph.ops.min),
        ]

    def of(self, size: int | torch.SymInt) -> Size:
        if isinstance(size, int):
            return size
        expression = size.node.expr
        if expression not in self._values:
            # Only a literal 1 broadcasts, and a guard can pin a formula to 1 without replacing it.
            pinned = size.node.hint == 1 and statically_known_true(size == 1)
            self._values[expression] = 1 if pinned else self._make(expression, size.node.shape_env)
        return self._values[expression]

    def _part(self, expression: sympy.Expr, shapes: Any) -> Size:
        if expression not in self._values:
            self._values[expression] = self._make(expression, shapes)
        return self._values[expression]

    def _make(self, expression: sympy.Expr, shapes: Any) -> Size:
        if expression.is_Integer:
            return int(expression)
        parts = expression.args
        if self._glue.knows_symbols(expression) and all(part.is_integer for part in parts):
            if expression.is_Pow and expression.exp.is_Integer and expression.exp > 0:
                expression = sympy.Mul(*[expression.base] * int(expression.exp), evaluate=False)
            for kinds, fold in self._folds:
                if isinstance(expression, kinds):
                    values = [self._part(part, shapes) for part in expression.args]
                    if fold in (operator.floordiv, operator.mod):
                        self._graph.ops.require(self._graph.ops.ne(values[1], 0), DIVISION_BY_ZERO)
                    result: Size = functools.reduce(fold, values)
                    return result
        return self._argument(expression, shapes)

    def _argument(self, expression: sympy.Expr, shapes: Any) -> Value:
        if not self._glue.knows(expression):
            raise Unsupported(f"the size {expression} follows from no argument")
        name = str(expression) if expression.is_Symbol else f"size_{len(self._values)}"
        low = 0 if shapes.bound_sympy(expression).lower >= 0 else _LOWEST
        self._feed(lambda: self._glue.number(expression))
        return self._graph.size(name, low, _HIGHEST)
