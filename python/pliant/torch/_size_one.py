"""Adds the guards that size-oblivious tracing leaves out.

That tracing takes a symbolic size for something other than 1, mostly where it makes no difference.
It does to squeeze, and to attention's mask. Comparing two sizes here makes a guard, and a graph
that is already wrong for this call is refused, to be traced again.
"""

from typing import Any

import torch
from torch import fx
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._pytree import tree_leaves

from ._attention import attention
from ._nodes import example

_SQUEEZES = {"squeeze", "squeeze_", "squeeze_copy"}


class SizeOneMatters(RuntimeError):
    """Size-oblivious tracing gave a graph that is wrong for a size of 1."""


def _insist(condition: Any, node: fx.Node) -> None:
    if not free_unbacked_symbols(condition) and not condition:
        raise SizeOneMatters(f"{node.target} was traced as if a size of 1 were larger")


def _traced(node: Any) -> Any:
    return node.meta.get("example_value", example(node)) if isinstance(node, fx.Node) else node


def _is_symbolic(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and bool(size.node.expr.free_symbols)


def _guard_squeeze(node: fx.Node, in_place: bool) -> None:
    named = [node.kwargs[name] for name in ("input", "dim") if name in node.kwargs]
    x, *dims = tree_leaves(fx.map_arg([*node.args, *named], _traced))
    only_some = dims and x.dim() and not in_place  # in place, x's axes have moved already
    for size in filter(_is_symbolic, [x.shape[dim] for dim in dims] if only_some else x.shape):
        _insist(size != 1, node)


def _guard_mask(node: fx.Node) -> None:
    q, k, _, mask = map(_traced, node.args[:4])
    scores = (*q.shape[:-1], k.shape[-2])
    for axis in range(-mask.dim(), 0) if mask is not None else ():
        if _is_symbolic(mask.shape[axis]):
            _insist(mask.shape[axis] == scores[axis], node)


def guard_sizes_of_one(module: fx.GraphModule) -> None:
    """For Dynamo's graph, and for the forward ATen graph."""
    if not shape_config.backed_size_oblivious:
        return
    graphs = [part.graph for part in module.modules() if isinstance(part, fx.GraphModule)]
    for node in (node for graph in graphs for node in graph.nodes):
        name = str(getattr(node.target, "__name__", node.target)).partition(".")[0]
        if node.op in ("call_function", "call_method") and name in _SQUEEZES:
            _guard_squeeze(node, in_place=name == "squeeze_")
        elif node.target is attention:
            _guard_mask(node)
