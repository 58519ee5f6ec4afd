"""Calls that pass Dynamo's guards but that the compiled graph would get wrong. PyTorch runs them.

AOTAutograd orders reads and writes by how the arguments overlapped while it traced, and knows
nothing of tangents that they carry later.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from ._copies import written_inputs
from ._internals import has_storage, has_tangents, storage_address
from ._partition import report_fallback


def _extent(x: torch.Tensor) -> tuple[int, int]:
    reach = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    start = x.storage_offset() * x.element_size()
    return start, start + (reach + 1) * x.element_size() if x.numel() else start


def _overlaps(tensors: Sequence[torch.Tensor], written: Sequence[int]) -> list[tuple[int, ...]]:
    """Which written tensor may overlap which other, and where the two start."""
    storages = list(map(storage_address, tensors))
    if len(set(storages)) == len(storages):
        return []
    shared = {storages[i] for i in written}
    extents = {i: _extent(x) for i, x in enumerate(tensors) if storages[i] in shared}
    return [
        (i, j, extents[i][0], start)
        for i in written
        for j, (start, end) in extents.items()
        if i != j and storages[i] == storages[j] and start < extents[i][1] and extents[i][0] < end
    ]


def _overlap_finder(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any] | None:
    places = [i for i, x in enumerate(inputs) if isinstance(x, torch.Tensor) and has_storage(x)]
    targets = written_inputs(module.graph)
    written = [i for i, place in enumerate(places) if place in targets]
    if not written or len(places) < 2:
        return None
    tensors = operator.itemgetter(*places)
    return lambda arguments: _overlaps(tensors(arguments), written)


def checked(
    compiled: Callable[..., Any], module: fx.GraphModule, inputs: Sequence[Any]
) -> Callable[..., Any]:
    find_overlaps = _overlap_finder(module, inputs)
    traced = find_overlaps and find_overlaps(inputs)

    def run(*arguments: Any) -> Any:
        if has_tangents():
            report_fallback("a whole graph", "Pliant has no forward-mode differentiation")
        elif find_overlaps and find_overlaps(arguments) != traced:
            report_fallback("a whole graph", "its arguments overlap otherwise than when traced")
        else:
            return compiled(*arguments)
        return module(*arguments)

    return run
