"""What Dynamo's graph writes, and the copies in it that a write would tell from views.

reshape and contiguous copy only if the strides leave no choice. Size-oblivious tracing copies
whenever it cannot tell, though a size of 1, or a slice that takes everything, gives eager a view.
"""

import itertools
from typing import Any

import torch
from torch import fx
from torch.multiprocessing.reductions import StorageWeakRef

from ._internals import has_storage, version_of
from ._nodes import call_name, leaves, traced

_MAY_COPY = {"contiguous", "flatten", "ravel", "reshape", "reshape_as"}


def _tensors(nodes: Any) -> list[torch.Tensor]:
    values = leaves(fx.map_arg(nodes, traced))
    return [x for x in values if isinstance(x, torch.Tensor) and has_storage(x)]


def _memory(tensors: list[torch.Tensor]) -> set[StorageWeakRef]:
    return {StorageWeakRef(x.untyped_storage()) for x in tensors}


def _written_by(node: fx.Node) -> set[StorageWeakRef]:
    """A write returns its target or nothing, and raises the target's version."""
    result, operands = traced(node), _tensors(node.all_input_nodes)
    if node.op == "output":
        return set()
    if call_name(node) == "setitem":
        operands = operands[:1]
    targets = [x for x in operands if result is None or x is result]
    return _memory([x for x in targets if x.is_inference() or version_of(x)])


def written_inputs(graph: fx.Graph) -> set[int]:
    """The places of the inputs that Dynamo's graph may write."""
    written = {memory for node in graph.nodes for memory in _written_by(node)}
    inputs = graph.find_nodes(op="placeholder")
    return {place for place, node in enumerate(inputs) if written & _memory(_tensors([node]))}


def copy_that_matters(graph: fx.Graph) -> fx.Node | None:
    """In Dynamo's graph, one after which either side is written and the other then read."""
    writes: dict[StorageWeakRef, list[int]] = {}
    last_reads: dict[StorageWeakRef, int] = {}
    for place, node in enumerate(graph.nodes):
        last_reads.update(dict.fromkeys(_memory(_tensors(node.all_input_nodes)), place))
        for memory in _written_by(node):
            writes.setdefault(memory, []).append(place)
    for memory in _memory(_tensors(graph.find_nodes(op="placeholder"))):
        last_reads[memory] = len(graph.nodes)  # by the caller

    for place, node in enumerate(graph.nodes):
        if call_name(node) not in _MAY_COPY:
            continue
        sides = _memory(_tensors([node, *node.all_input_nodes[:1]]))
        for written, read in itertools.permutations(sides, 2):
            if any(place < at <= last_reads.get(read, 0) for at in writes.get(written, ())):
                return node
    return None
