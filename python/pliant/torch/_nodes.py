"""What kind of thing a node of an ATen graph is."""

import operator
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from ._internals import OperatorBase

aten = torch.ops.aten

_ASK_FOR_LAYOUT = (
    aten.sym_size.int,
    aten.sym_numel.default,
    aten.sym_stride.int,
    aten.sym_storage_offset.default,
)


def leaves(nested: Any) -> list[Any]:
    """What nested tuples, lists and dicts hold."""
    found: list[Any] = []
    map_aggregate(nested, found.append)
    return found


def example(node: Node) -> Any:
    """The node's value while tracing: a tensor with no data, a symbolic number, or a list."""
    return node.meta.get("val")


def traced(node: Any) -> Any:
    """The same in Dynamo's graphs too, and for any argument."""
    return node.meta.get("example_value", example(node)) if isinstance(node, Node) else node


def call_name(node: Node) -> str | None:
    """One name for a method, its function and each overload of its operator."""
    if node.op not in ("call_function", "call_method"):
        return None
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def is_operator(node: Node) -> bool:
    return isinstance(node.target, OperatorBase)


def is_item(node: Node) -> bool:
    """Whether it picks one of several results."""
    return node.target is operator.getitem


def asks_for_layout(node: Node) -> bool:
    return node.target in _ASK_FOR_LAYOUT


def is_arithmetic(node: Node) -> bool:
    """Whether it is Python's own arithmetic on sizes and other numbers."""
    return asks_for_layout(node) or (
        node.op == "call_function"
        and not is_operator(node)
        and not is_item(node)
        and isinstance(example(node), int | float | torch.SymInt | torch.SymFloat | torch.SymBool)
    )


def is_view(node: Node) -> bool:
    """Whether it shares memory with its first argument."""
    if is_item(node):
        return is_view(node.args[0])
    return node.target is aten._unsafe_view.default or getattr(node.target, "is_view", False)


def is_assignment(node: Node) -> bool:
    """Whether it writes an input's new value. The rest of the graph is pure."""
    return bool(node.target is aten.copy_.default and node.args[0].op == "placeholder")


def base_of(node: Node) -> Node:
    while is_view(node):
        node = node.args[0]
    return node


def readers(node: Node) -> Iterator[Node]:
    """The nodes that use this one, directly or through views."""
    for user in node.users:
        yield user
        if is_view(user):
            yield from readers(user)


def operator_name(node: Node) -> str:
    packet = getattr(node.target, "overloadpacket", None)
    return str(packet or getattr(node.target, "__name__", node.target))


def describe(node: Node) -> str:
    """The operator, and the line that called it."""
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    if not frames:
        return operator_name(node)
    path, line = frames[-1]
    return f"{operator_name(node)} at {Path(path).name}:{line}"
