"""A run of operators that becomes one Pliant program."""

import functools
from collections.abc import Callable, Container
from typing import Any

import torch
from torch import fx

from .._binding.graph import Graph, Value
from .._calls.constants import with_constants
from .._errors import ArgumentError
from ._constants import ConstantInputs
from ._errors import as_in_eager
from ._glue import Glue
from ._layout import inverse, memory_order
from ._lowerings import LOWERINGS
from ._lowerings.registry import DTYPES, Builder
from ._nodes import describe, example, is_assignment, is_item, leaves
from ._sizes import Sizes
from ._threads import shorten_openmp_spin


def draw_seed() -> int:
    """From PyTorch's generator, so that torch.manual_seed governs Pliant's random numbers."""
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_())


class Segment:
    def __init__(
        self, glue: Glue, lazy_views: Container[fx.Node], constants: ConstantInputs
    ) -> None:
        self.nodes: dict[fx.Node, None] = {}
        self._glue = glue
        self._lazy_views = lazy_views
        self._constants = constants
        self._constant_dtypes: dict[str, str] = {}
        self._graph = Graph()
        self._arguments: list[Callable[[], Any]] = []
        self._sizes = Sizes(self._graph, glue, self._arguments.append)
        self._builder = Builder(self._graph, self._seed)
        self._values: dict[fx.Node, Any] = {}
        self._states: dict[fx.Node, Value] = {}

    def add(self, node: fx.Node) -> None:
        """Lowers the node. If that fails, the segment is of no further use."""
        self._values[node] = self._assign(node) if is_assignment(node) else self._lower(node)
        self.nodes[node] = None

    def finish(self, results: list[fx.Node], backend: str) -> Any:
        """Compiles the program, and has the glue call it."""
        orders = [memory_order(example(node)) for node in results]
        for node, order in zip(results, orders, strict=True):
            self._graph.output(self._builder.permute(self._values[node], order))
        tensors = leaves([example(node) for node in self._values])
        chosen = self._constants
        linker = with_constants(self._graph, self._constant_dtypes, chosen.precision, chosen.axes)
        if any(isinstance(x, torch.Tensor) and x.is_cuda for x in tensors):
            stays = [example(node).is_cuda for node in results]
            program = linker.link(linker.build(backend, device="cuda"), torch.Tensor, on_gpu=stays)
        else:
            program = linker.link(linker.build(backend), torch.Tensor)

        def run_program(*arguments: Any) -> Any:
            shorten_openmp_spin()
            try:
                return program(*arguments)
            except ArgumentError as refusal:
                raise as_in_eager(refusal) from None

        outputs = self._glue.call(run_program, *(make() for make in self._arguments))
        for index, (node, order) in enumerate(zip(results, orders, strict=True)):
            output = self._glue.item(outputs, index)
            self._glue.define(node, self._glue.permuted(output, inverse(order)))
        for node in filter(is_assignment, self.nodes):
            self._glue.define(node, self._glue.value(node.args[0]))
        return program

    def _lower(self, node: fx.Node) -> Any:
        if is_item(node):
            return self._conform(self._value(node.args[0])[node.args[1]], example(node))
        arguments, keywords = fx.map_arg((node.args, node.kwargs), self._value)
        result = example(node)
        first = next((x for x in leaves(result) if x is not None), None)
        if first is not None:
            self._builder.dtype, self._builder.shape = DTYPES[first.dtype], self._shape(first)
        self._builder.examples = fx.map_arg(node.args, example)
        self._builder.operator = describe(node)
        with self._graph.scope(self._builder.operator):
            value = LOWERINGS[node.target](self._builder, *arguments, **keywords)
            return self._conform(value, result) if first is result else value

    def _assign(self, node: fx.Node) -> Value:
        target, source = node.args[:2]
        self._value(target)
        new = self._conform(self._value(source), example(target))
        stored = self._builder.permute(new, memory_order(example(target)))
        self._graph.assign(self._states[target], stored)
        return new

    def _conform(self, value: Any, tensor: torch.Tensor) -> Value:
        """Gives the value the dtype and the very sizes that PyTorch inferred."""
        cast = self._builder.cast(value, DTYPES[tensor.dtype])
        result: Value = self._graph.ops.expand(cast, self._shape(tensor))
        return result

    def _shape(self, tensor: torch.Tensor) -> list[Any]:
        return [self._sizes.of(size) for size in tensor.shape]

    def _value(self, node: fx.Node) -> Any:
        if node not in self._values:
            self._values[node] = self._lower(node) if node in self._lazy_views else self._take(node)
        return self._values[node]

    def _take(self, node: fx.Node) -> Any:
        """A value from outside the program."""
        value = example(node)
        fetch = functools.partial(self._glue.value, node)
        if isinstance(value, torch.Tensor):
            return self._take_tensor(node, value)
        if isinstance(value, torch.SymInt):
            return self._sizes.of(value)
        if isinstance(value, torch.SymBool):
            self._arguments.append(lambda: self._glue.call(int, fetch()))
            return self._graph.size(node.name, 0, 1).ne(0)
        if isinstance(value, torch.SymFloat):
            if value.node.expr.is_number:
                return float(value.node.expr)
            self._arguments.append(fetch)
            return self._graph.real(node.name)
        return value

    def _take_tensor(self, node: fx.Node, tensor: torch.Tensor) -> Value:
        constant = self._constants.name_of(node)
        # A constant is known by its identity, which a permuted view of it would not have.
        order = [0, 1] if constant else memory_order(tensor)
        shape = [self._sizes.of(tensor.shape[axis]) for axis in order]
        self._arguments.append(lambda: self._glue.permuted(self._glue.value(node), order))
        if any(is_assignment(user) and user.args[0] is node for user in node.users):
            if constant:
                raise ValueError(f"{constant}: is declared constant, but is updated in place")
            stored = self._graph.inout(node.name, DTYPES[tensor.dtype], shape)
            self._states[node] = stored
        elif constant:
            stored = self._graph.input(constant, DTYPES[tensor.dtype], shape)
            self._constant_dtypes[constant] = DTYPES[tensor.dtype]
        else:
            stored = self._graph.input(node.name, DTYPES[tensor.dtype], shape)
        return self._builder.permute(stored, inverse(order))

    def _seed(self) -> Value:
        self._arguments.append(lambda: self._glue.call(draw_seed))
        return self._graph.size("random_seed", 0, 2**63 - 1)
