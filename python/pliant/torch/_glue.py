"""The Python function that runs a graph: it calls the programs, and PyTorch between them.

Views and arithmetic on sizes are made here only when something outside a program needs them. So a
transposed weight is never copied, and results share memory just as they do in PyTorch.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import sympy
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from ._internals import PythonPrinter
from ._layout import is_identity
from ._nodes import asks_for_layout, aten, example, leaves

# Quicker to call than the operators. A view becomes a reshape because an operator's real strides
# may differ from the traced ones.
_METHODS = {
    aten.view.default: "reshape",
    aten._unsafe_view.default: "reshape",
    aten._local_scalar_dense.default: "item",
    aten.detach.default: "detach",
    aten.permute.default: "permute",
    aten.select.int: "select",
    aten.t.default: "t",
    aten.transpose.int: "transpose",
    aten.unsqueeze.default: "unsqueeze",
}


def _hollow_tensor(shape: list[int], strides: list[int], offset: int) -> torch.Tensor:
    return torch.empty(2**56, device="meta").as_strided(shape, strides, offset)


class Glue:
    def __init__(self, module: fx.GraphModule) -> None:
        self._module = module
        self._graph = fx.Graph()
        self._made: dict[fx.Node, Any] = {}
        self._sources: dict[sympy.Expr, Callable[[], fx.Node]] = {}
        self._numbers: dict[sympy.Expr, Any] = {}

    def copy(self, node: fx.Node) -> None:
        """Runs the node in PyTorch, at this point."""
        if node.target in _METHODS:
            arguments = fx.map_arg(node.args, self.value)
            self._made[node] = self._graph.call_method(_METHODS[node.target], arguments)
        else:
            self._made[node] = self._graph.node_copy(node, self.value)
        self._note_sizes(example(node), self._made[node])

    def measure(self, view: fx.Node) -> None:
        """PyTorch gives x[k:] a new symbol for its length when it will not assume k's sign. The
        same view of a tensor with no data tells that length before x is computed."""
        if all(map(self.knows, free_unbacked_symbols(example(view)))):
            return
        tensor, *rest = view.args
        x = example(tensor)
        layout = (list(x.shape), list(x.stride()), x.storage_offset())
        numbers = [*layout, *fx.map_arg(rest, example)]
        if all(self.knows(n.node.expr) for n in leaves(numbers) if isinstance(n, torch.SymInt)):
            values = fx.node.map_aggregate(
                numbers, lambda n: self.number(n.node.expr) if isinstance(n, torch.SymInt) else n
            )
            hollow = self.call(_hollow_tensor, *values[:3])
            self._note_sizes(example(view), self.call(view.target, hollow, *values[3:]))

    def call(self, function: Callable[..., Any], *arguments: Any) -> fx.Node:
        return self._graph.call_function(function, arguments)

    def item(self, results: fx.Node, index: int) -> fx.Node:
        return self.call(operator.getitem, results, index)

    def permuted(self, tensor: fx.Node, order: Sequence[int]) -> fx.Node:
        if is_identity(order):
            return tensor
        return self._graph.call_method("permute", (tensor, tuple(order)))

    def define(self, node: fx.Node, value: fx.Node) -> None:
        self._made[node] = value

    def value(self, node: fx.Node) -> Any:
        if node not in self._made:
            if self.needs_no_tensor(node):
                size = example(node)
                return size if isinstance(size, int) else self.number(size.node.expr)
            self.copy(node)
        return self._made[node]

    def needs_no_tensor(self, node: fx.Node) -> bool:
        """Whether it asks for a size or stride that follows from known ones."""
        size = example(node)
        return asks_for_layout(node) and (isinstance(size, int) or self.knows(size.node.expr))

    def knows(self, expression: sympy.Expr) -> bool:
        return expression in self._sources or self.knows_symbols(expression)

    def knows_symbols(self, expression: sympy.Expr) -> bool:
        return all(symbol in self._sources for symbol in expression.free_symbols)

    def number(self, expression: sympy.Expr) -> Any:
        if expression not in self._numbers:
            self._numbers[expression] = self._compute(expression)
        return self._numbers[expression]

    def finish(self) -> Callable[..., Any]:
        function: Callable[..., Any] = fx.GraphModule(self._module, self._graph).forward
        return function

    def _compute(self, expression: sympy.Expr) -> Any:
        if expression in self._sources:
            return self._sources[expression]()
        if expression.is_Integer:
            return int(expression)
        symbols = sorted(expression.free_symbols, key=str)
        text = f"lambda {', '.join(map(str, symbols))}: {PythonPrinter().doprint(expression)}"
        formula = eval(text, {"__name__": __name__, "math": math, "torch": torch})
        formula.__name__ = "formula"
        return self.call(formula, *map(self.number, symbols))

    def _note_sizes(self, value: Any, made: fx.Node) -> None:
        if isinstance(value, torch.SymInt | torch.SymFloat):
            self._note(value, lambda: made)
        elif isinstance(value, torch.Tensor) and value.layout == torch.strided:
            for method, numbers in (("size", value.shape), ("stride", value.stride())):
                for axis, number in enumerate(numbers):
                    self._note(number, partial(self._graph.call_method, method, (made, axis)))
            offset = partial(self._graph.call_method, "storage_offset", (made,))
            self._note(value.storage_offset(), offset)

    def _note(self, number: Any, source: Callable[[], fx.Node]) -> None:
        if not isinstance(number, int) and not self.knows(number.node.expr):
            self._sources[number.node.expr] = source
