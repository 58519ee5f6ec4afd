"""Which operators treat each token on its own.

The traced row's length is a prime that divides none of the model's sizes, so an axis holds tokens
exactly if its size is a multiple of that length. If every operator but attention leaves that axis
alone, the trace is right for any number of tokens, of any rows."""

from typing import Any

import torch

from .. import _internals
from .recorder import Node

# These act on all axes alike, or on axes that cannot hold tokens unless the result loses them.
_NO_AXIS = {
    *("view", "_unsafe_view", "unsqueeze", "squeeze", "permute", "transpose", "t", "expand"),
    *("alias", "detach", "clone", "copy", "_to_copy", "convert_element_type", "repeat", "stack"),
    *("masked_fill", "fill", "zero", "mm", "bmm", "addmm", "baddbmm", "mv", "native_layer_norm"),
    *("zeros_like", "ones_like", "empty_like", "full_like", "floor_divide", "gelu", "rsub"),
    *("item", "dropout", "recompute", "attention", "expert_linear", "input"),
}
_FILLS = {
    *("zeros", "ones", "empty", "full", "new_zeros", "new_ones", "new_empty", "new_full"),
    *("expand", "repeat"),
}
_LARGEST_SIZE = 2**13


def token_axes(node: Node, length: int) -> list[int]:
    example = node.example if isinstance(node.example, torch.Tensor) else node.example[0]
    return [axis for axis, size in enumerate(example.shape) if size and size % length == 0]


def arguments_of(node: Node) -> dict[str, Any]:
    return _internals.named_arguments(node.op, node.args, node.kwargs)


def is_along_tokens(node: Node, length: int) -> bool:
    """Whether the operator's `dim` or `dims` is an axis of tokens, in an operand or the result."""
    named = arguments_of(node)
    dims = named.get("dim", named.get("dims"))
    ranked = node.operands[0]
    rank = max(ranked.example.dim(), 1)
    along = {dim % rank for dim in ([dims] if isinstance(dims, int) else dims or range(rank))}
    return not along.isdisjoint(token_axes(ranked, length))


def counts_columns(node: Node, length: int) -> bool:
    """Whether it is `arange(length)` or `table[start : start + length]`. Each token then takes the
    entry for its own column."""
    if node.name not in ("arange", "slice") or any(token_axes(x, length) for x in node.operands):
        return False
    if node.name == "arange":
        return bool(node.example.shape[0] == length)
    named = arguments_of(node)
    is_plain = named["step"] == 1 and (named["start"] or 0) >= 0
    return bool(is_plain and node.example.shape[named["dim"]] == length)


def counts_tokens(node: Node, length: int) -> bool:
    """Whether it is a running count along a row, as some models make their positions."""
    return (
        node.name == "cumsum"
        and node.example.shape == (1, length)
        and not node.example.is_floating_point()
        and is_along_tokens(node, length)
    )


def _leaves_tokens_alone(node: Node, length: int) -> bool:
    if node.name in _NO_AXIS or torch.Tag.pointwise in node.op.tags:
        return True
    axes, named = token_axes(node.operands[0], length), arguments_of(node)
    if node.name == "embedding":
        return not axes
    if node.name in ("index", "index_put"):
        indices = [*named["indices"], *[None] * node.operands[0].example.dim()]
        return all(indices[axis] is None for axis in axes)
    if node.name == "constant_pad_nd":
        rank = node.example.dim()
        return not any(any(named["pad"][2 * (rank - 1 - axis) :][:2]) for axis in axes)
    if node.name in ("slice", "slice_scatter") and node.operands[-1].example.shape == (
        node.example.shape
    ):
        return True
    return ("dim" in named or "dims" in named) and not is_along_tokens(node, length)


def _has_length_as_operand(node: Node, length: int) -> bool:
    """As in `x / x.shape[1]`. A larger number is more likely a limit of its type, or a hash's."""
    is_arithmetic = torch.Tag.pointwise in getattr(node.op, "tags", ())
    numbers = [abs(x) for x in node.args if type(x) is int] if is_arithmetic else []
    return any(0 < x < _LARGEST_SIZE and x % length == 0 for x in numbers)


def how_it_mixes(node: Node, length: int) -> str | None:
    """Why a token's part of the result may depend on other tokens, or on its place among them."""
    axes = token_axes(node, length)
    reads_tokens = any(token_axes(x, length) for x in node.operands)
    if len(axes) > 1:
        return "relates all pairs of tokens outside transformers' attention interface"
    if _has_length_as_operand(node, length):
        return "depends on the number of tokens"
    if node.name in _FILLS or node.op == "input" or not (axes or reads_tokens):
        return None
    if counts_columns(node, length) or counts_tokens(node, length):
        return None
    if not reads_tokens:
        return "depends on the number of tokens"
    if axes and _leaves_tokens_alone(node, length):
        return None
    return "mixes tokens outside attention"
