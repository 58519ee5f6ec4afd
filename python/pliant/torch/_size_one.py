"""Size-oblivious tracing, with the guards that PyTorch leaves out of it.

That tracing takes a symbolic size for something other than 1, mostly where it makes no difference.
It does to squeeze, and to what attention and indexing broadcast. Comparing two sizes here makes a
guard, and a graph that is already wrong for this call is refused, to be traced again.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from ._attention import attention
from ._copies import copy_that_matters
from ._internals import is_size_oblivious
from ._nodes import aten, call_name, leaves, traced

_SQUEEZES = {"squeeze", "squeeze_", "squeeze_copy"}


class SizeOneMatters(RuntimeError):
    """Size-oblivious tracing gave a graph that is wrong for a size of 1."""


def _insist(condition: Any, node: fx.Node) -> None:
    if not free_unbacked_symbols(condition) and not condition:
        raise SizeOneMatters(f"{node.target} was traced as if a size of 1 were larger")


def _is_symbolic(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and bool(size.node.expr.free_symbols)


def _guard_squeeze(node: fx.Node, in_place: bool) -> None:
    named = [node.kwargs[name] for name in ("input", "dim") if name in node.kwargs]
    x, *dims = leaves(fx.map_arg([*node.args, *named], traced))
    only_some = dims and x.dim() and not in_place  # in place, x's axes have moved already
    for size in filter(_is_symbolic, [x.shape[dim] for dim in dims] if only_some else x.shape):
        _insist(size != 1, node)


def _guard_broadcast(x: torch.Tensor, shape: Sequence[Any], node: fx.Node) -> None:
    for size, wanted in zip(reversed(x.shape), reversed(shape), strict=False):
        if _is_symbolic(size):
            _insist(size == wanted, node)


def _guard_mask(node: fx.Node) -> None:
    q, k, _, mask = map(traced, node.args[:4])
    if mask is not None:
        _guard_broadcast(mask, (*q.shape[:-1], k.shape[-2]), node)


def _guard_indexing(node: fx.Node) -> None:
    x, indices, *rest = fx.map_arg(node.args, traced)
    given = [index for index in indices if index is not None]
    if any(index.dtype in (torch.bool, torch.uint8) for index in given):
        return
    common = torch.broadcast_shapes(*(index.shape for index in given))
    for index in given:
        _guard_broadcast(index, common, node)
    if rest:
        with x.fake_mode:
            _guard_broadcast(rest[0], aten.index(x, indices).shape, node)


def guard_sizes_of_one(module: fx.GraphModule) -> None:
    """For Dynamo's graph, and for the forward ATen graph."""
    if not is_size_oblivious():
        return
    graphs = [part.graph for part in module.modules() if isinstance(part, fx.GraphModule)]
    for node in (node for graph in graphs for node in graph.nodes):
        if call_name(node) in _SQUEEZES:
            _guard_squeeze(node, in_place=call_name(node) == "squeeze_")
        elif node.target is attention:
            _guard_mask(node)
        elif node.target in (aten.index.Tensor, aten.index_put.default):
            _guard_indexing(node)
    for node in filter(None, map(copy_that_matters, graphs)):
        raise SizeOneMatters(f"{node.target} was traced as a copy, and a write would show that")
