"""The operators that stand in for scaled_dot_product_attention, on Pliant's attention kernels."""

from typing import Any

from ..._binding.graph import Value
from .. import _attention  # noqa: F401 (defines the operators)
from .registry import Builder, lowers


@lowers("pliant::attention")
def attention(
    b: Builder,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    key: Value | None,
    dropout: float,
    causal: bool,
    scale: float | None,
) -> Any:
    options: dict[str, Any] = {"scale": scale}
    if mask is not None:
        options["mask" if mask.dtype == "bool" else "bias"] = mask
    if key is not None:
        options.update(dropout=dropout, dropout_key=key)
    queries, keys = q.shape[-2], k.shape[-2]
    if causal and queries == keys:
        options["causal"] = True
    elif causal:  # PyTorch lines up the first query with the first key, and Pliant the last ones
        seen = b.iota(keys) <= b.iota(queries, 1)
        options["mask"] = options["mask"] & seen if "mask" in options else seen
    result = b.ops.attention(*(b.ops.transpose(x, -2, -3) for x in (q, k, v)), options)
    return b.ops.transpose(result, -2, -3)


@lowers("pliant::attention_backward")
def attention_backward(b: Builder, gradient: Value, of_mask: bool, *arguments: Any) -> list[Value]:
    # Each operand needs a node of its own, or one tensor used as both k and v would get the sum of
    # the two gradients, twice.
    operands = [b.ops.distinct(x) for x in arguments[: 4 if of_mask else 3]]
    result = attention(b, *operands, *arguments[len(operands) :])
    return b.graph.vjp([result], [gradient], operands)
