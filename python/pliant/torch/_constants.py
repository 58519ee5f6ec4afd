"""Which of a graph's inputs the `constant` option selects."""

import dataclasses
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from .._calls.constants import Precision
from ._internals import input_place, source_of, traced_frame
from ._nodes import aten, is_view

Selection = bool | str | Collection[str] | Callable[[str, torch.Tensor], bool]

_PRODUCTS = {"matmul", "mm", "mv", "addmm", "addmv", "linear", "einsum", "tensordot", "embedding"}
_KEEP_A_MATRIX = {"getattr", "t", "transpose", "permute", "contiguous", "detach", "to", "type_as"}
_KEEP_A_MATRIX |= {"float", "half", "bfloat16"}


@dataclasses.dataclass(frozen=True)
class ConstantInputs:
    """Those of one graph of Dynamo's, for all of its forward and backward programs."""

    names: dict[int, str]  # by place among that graph's inputs
    precision: Precision
    axes: dict[str, int] = dataclasses.field(default_factory=dict)

    def name_of(self, node: fx.Node) -> str | None:
        """For a node of one of AOTAutograd's graphs."""
        place = input_place(node)
        return None if place is None else self.names.get(place)

    def keep_unsaved(self, joint: fx.GraphModule) -> None:
        """Has the backward pass start from each constant itself, and so from its packed copy. It
        would otherwise be handed a transpose, or the cast that autocast makes."""
        pending = [node for node in joint.graph.nodes if self.name_of(node)]
        while pending:
            for user in pending.pop().users:
                if is_view(user) or user.target is aten._to_copy.default:
                    user.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
                    pending.append(user)


def _dotted(source: str) -> str:
    """L['self']._modules['head']._parameters['weight'] is self.head.weight."""
    path = re.sub(r"\._(?:modules|parameters|buffers)(?=\[)", "", source)
    return re.sub(r"^[LG]\.", "", re.sub(r"\['?([^]']*)'?\]", r".\1", path))


def _modules_in(frame: Any) -> dict[str, torch.nn.Module]:
    """The module that is being compiled, by its path: the first argument, which a decorator may
    take in *args, or `fn` in the wrapper that torch.nn's own modules get."""
    first = next(iter(frame.f_code.co_varnames), "")
    found = {name: frame.f_locals.get(name) for name in (first, "self", "fn")}
    if isinstance(found[first], tuple) and found[first]:
        found[f"{first}.0"] = found[first][0]
    return {path: x for path, x in found.items() if isinstance(x, torch.nn.Module)}


def _check_name(name: str, frame: Any) -> None:
    """Dynamo names a tensor by the function that it traces, so no name can cross a graph break."""
    first, *rest = name.split(".")
    code, variables = frame.f_code, {**frame.f_globals, **frame.f_locals}
    if first in (*variables, *code.co_varnames, *code.co_cellvars, *code.co_freevars):
        places = [(variables.get(first), rest)]
    else:
        places = [(module, [first, *rest]) for module in _modules_in(frame).values()]
    for owner, steps in places:
        while steps and isinstance(owner, torch.nn.Module) and hasattr(owner, steps[0]):
            owner, steps = getattr(owner, steps[0]), steps[1:]
        if not (steps and isinstance(owner, torch.nn.Module)):
            return
    raise ValueError(
        f"constant names {name!r}, which is neither a variable of {code.co_name} nor a part of its "
        "module. If the graph breaks inside another function, pass True or a function instead"
    )


def _name_of(node: fx.Node) -> str:
    return "" if node.op == "placeholder" else getattr(node.target, "__name__", str(node.target))


def _origin(node: fx.Node) -> fx.Node:
    while _name_of(node) in _KEEP_A_MATRIX and node.all_input_nodes:
        node = node.all_input_nodes[0]
    return node


def _check_products(
    module: fx.GraphModule, chosen: set[fx.Node], plain: dict[fx.Node, str]
) -> None:
    """A plain tensor may be a weight or an activation, and only the user can say which."""
    for node in module.graph.nodes:
        operands = [_origin(x) for x in node.all_input_nodes] if _name_of(node) in _PRODUCTS else []
        names = [plain[x] for x in operands if x in plain]
        if names and chosen.isdisjoint(operands):
            raise ValueError(
                f"weights and compute apply to constants, and {_name_of(node)} of "
                f"{' and '.join(names)} has none, since only an nn.Parameter is one by default; "
                "give the option `constant` the weights' names, or a function that selects them"
            )


def find_constants(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    selection: Selection,
    precision: Precision,
    is_default: bool,
) -> ConstantInputs:
    if selection is False:
        return ConstantInputs({}, precision)
    frame = traced_frame()
    listed = [selection] if isinstance(selection, str) else selection
    for name in listed if isinstance(listed, Collection) else ():
        _check_name(name, frame)

    def is_selected(paths: list[str], tensor: torch.Tensor) -> bool:
        if isinstance(listed, Collection):
            return any(f"{path}.".startswith(f"{name}.") for path in paths for name in listed)
        return (
            listed(paths[-1], tensor)
            if callable(listed)
            else isinstance(tensor, torch.nn.Parameter)
        )

    names: dict[int, str] = {}
    plain: dict[fx.Node, str] = {}
    prefixes = [f"{path}." for path in _modules_in(frame)]
    placeholders = module.graph.find_nodes(op="placeholder")
    for place, (node, tensor) in enumerate(zip(placeholders, inputs, strict=True)):
        source = source_of(node)
        if not (source and isinstance(tensor, torch.Tensor) and tensor.dim() == 2):
            continue
        path = _dotted(source)
        paths = [path, *(path.removeprefix(x) for x in prefixes if path.startswith(x))]
        # A GPU reads a matrix as fast where it lies.
        gains = tensor.is_floating_point() and (precision.rounds or not tensor.is_cuda)
        if gains and is_selected(paths, tensor):
            names[place] = paths[-1] if paths[-1] not in names.values() else source
        elif gains:
            plain[node] = paths[-1]
    if selection is True and precision.rounds and (is_default or not names):
        _check_products(module, {placeholders[place] for place in names}, plain)
    return ConstantInputs(names, precision)
