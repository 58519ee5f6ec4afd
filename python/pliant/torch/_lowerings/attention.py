"""The operators that stand in for scaled_dot_product_attention, on Pliant's attention kernels."""

from typing import Any

from ..._binding.c import ffi
from ..._binding.graph import Value
from .. import _attention  # noqa: F401 (defines the operators)
from .registry import Builder, lowers


def _attended(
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
    return b.ops.attention(*(b.ops.transpose(x, -2, -3) for x in (q, k, v)), options)


@lowers("pliant::attention")
def attention(b: Builder, *arguments: Any) -> tuple[Any, Any]:
    attended = _attended(b, *arguments)
    result = b.ops.transpose(b.ops.attention_unrounded(attended), -2, -3)
    return result, b.ops.attention_log_sums(attended)


@lowers("pliant::attention_backward")
def attention_backward(
    b: Builder, gradient: Value, of_mask: bool, result: Value, log_sums: Value, *arguments: Any
) -> list[Value]:
    # Each operand needs a node of its own, or one tensor used as both k and v would get the sum of
    # the two gradients, twice.
    operands = [b.ops.distinct(x) for x in arguments[: 4 if of_mask else 3]]
    attended = _attended(b, *operands, *arguments[len(operands) :])
    result, gradient = (b.ops.transpose(x, -2, -3) for x in (result, gradient))
    gradients = ffi.new("pli_value *[]", len(operands))
    b.ops.attention_vjp(attended, result, log_sums, gradient, operands, gradients)
    return [b.graph.wrap(x) for x in gradients]
