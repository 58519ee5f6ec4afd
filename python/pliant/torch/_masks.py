"""Results whose size is the number of entries that a mask selects.

A program knows all its sizes when it starts. So one program counts the entries, and the next takes
that count as an argument.
"""

from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from ._nodes import aten, example, leaves


def _call(graph: fx.Graph, op: Any, *arguments: Any) -> fx.Node:
    node = graph.call_function(op, arguments)
    node.meta["val"] = op(*fx.map_arg(arguments, example))
    return node


def _selection(node: fx.Node) -> tuple[fx.Node, int] | None:
    """The mask, and the result's axis that counts its entries."""
    if node.target is aten.nonzero.default:
        return node.args[0], 0
    if node.target is aten.index.Tensor:
        given = [(index, axis) for axis, index in enumerate(node.args[1]) if index is not None]
        if len(given) == 1 and example(given[0][0]).dtype == torch.bool:
            return given[0]
    return None


def count_selections(graph: fx.Graph) -> None:
    known: set[Any] = set()
    for node in graph.nodes:
        sizes = [x for x in leaves(example(node)) if isinstance(x, torch.Tensor | torch.SymInt)]
        symbols = set(free_unbacked_symbols(sizes))
        if symbols - known and (selection := _selection(node)):
            mask, axis = selection
            with graph.inserting_before(node):
                total = _call(graph, aten.sum.default, _call(graph, aten.ne.Scalar, mask, 0))
                count = graph.call_function(aten._local_scalar_dense.default, (total,))
            count.meta["val"] = example(node).shape[axis]
        known |= symbols
