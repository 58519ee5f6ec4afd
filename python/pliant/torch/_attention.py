"""Keeps scaled_dot_product_attention in one piece while AOTAutograd traces.

On a CPU, PyTorch turns a bool mask into a bias, and with dropout or a trained bias it spells the
whole thing out in matmuls and a softmax. Two operators of ours stand in for it.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.experimental.symbolic_shapes import (
    free_unbacked_symbols,
    statically_known_true,
    sym_eq,
)

from ._control import RUNNERS
from ._internals import HigherOrderOperator, call_composite, composite_replaced
from ._layout import inverse, memory_order
from ._nodes import aten, example
from ._operators import FLOATS, can_take, define, differentiate, wide

_SDPA = aten.scaled_dot_product_attention.default

# AOTAutograd inlines the first three. The bodies of other higher-order operators run in PyTorch.
_COMPILED = {"tag_activation_checkpoint", "autograd_function_apply", "wrap", *RUNNERS}

_OPERANDS = (
    "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? key, float dropout, bool causal, "
    "float? scale"
)


def _heads_inside_tokens(like: Tensor, width: int) -> Tensor:
    *batch, heads, tokens, _ = like.shape
    return like.new_empty((*batch, tokens, heads, width)).transpose(-2, -3)


def _results_like(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    """The backward pass needs the result unrounded, and the log of each softmax's denominator."""
    q = q.to(wide(q.dtype))
    return _heads_inside_tokens(q, v.shape[-1]), q.new_empty(q.transpose(-2, -3).shape[:-1])


def _gradients_like(gradient: Tensor, of_mask: bool, *saved: Any) -> list[Tensor]:
    _, _, q, k, v, mask, *_ = saved
    gradients = [_heads_inside_tokens(x, x.shape[-1]) for x in (q, k, v)]
    return [*gradients, mask.new_empty(mask.shape)] if of_mask else gradients


attention = define(f"attention({_OPERANDS}) -> (Tensor, Tensor)", _results_like)
attention_backward = define(
    "attention_backward(Tensor gradient, bool of_mask, Tensor result, Tensor log_sums, "
    f"{_OPERANDS}) -> Tensor[]",
    _gradients_like,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*output, *inputs[:5])
    ctx.settings = inputs[5:]


def _differentiate(ctx: Any, gradient: Tensor, _: Any) -> Any:
    return attention_backward(gradient, ctx.needs_input_grad[3], *ctx.saved_tensors, *ctx.settings)


differentiate(attention, _save, _differentiate)


def _same(a: Any, b: Any) -> bool:
    return bool(statically_known_true(sym_eq(a, b)))


def _match(a: Any, b: Any) -> bool:
    """Adds a guard. Sizes that depend on the data are checked by the program instead."""
    equal = sym_eq(a, b)
    return bool(free_unbacked_symbols(equal) or equal)


def _suits_kernel(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, grouped: bool) -> bool:
    tensors = [q, k, v] if mask is None else [q, k, v, mask]
    return (
        can_take(tensors)
        and all(x.dim() <= q.dim() for x in tensors)
        and q.dtype in FLOATS
        and 3 <= q.dim() == k.dim() <= 6
        and _match(k.shape[:-1], v.shape[:-1])
        and _match(q.shape[:-3], k.shape[:-3])
        and (grouped or _match(q.shape[-3], k.shape[-3]))
    )


def _laid_out_like(x: Tensor, model: Tensor) -> Tensor:
    order = memory_order(model)
    if order == memory_order(x):
        return x
    return x.permute(order).clone(memory_format=torch.contiguous_format).permute(inverse(order))


def _has_opaque_bodies(module: fx.GraphModule) -> bool:
    return any(
        isinstance(node.target, HigherOrderOperator) and node.target.name() not in _COMPILED
        for part in module.modules()
        if isinstance(part, fx.GraphModule)
        for node in part.graph.nodes
    )


@contextlib.contextmanager
def attention_kept_whole(module: fx.GraphModule, fallback_random: bool) -> Iterator[None]:
    def stand_in(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **named: Any,
    ) -> Tensor:
        def pytorch_own() -> Tensor:
            return call_composite(_SDPA, q, k, v, attn_mask, dropout_p, is_causal, **named)

        grouped = named.get("enable_gqa", False)
        if (dropout_p and fallback_random) or not _suits_kernel(q, k, v, attn_mask, grouped):
            return pytorch_own()
        key = torch.randint(2**62, (), device="cpu") if dropout_p else None
        result, _ = attention(q, k, v, attn_mask, key, dropout_p, is_causal, named.get("scale"))
        with disable_proxy_modes_tracing():  # the caller's views count on PyTorch's strides
            model = pytorch_own()
        return _laid_out_like(result.to(q.dtype), model)

    if _has_opaque_bodies(module):
        yield
        return
    with composite_replaced(_SDPA, stand_in):
        yield


def _without_whole_slices(node: fx.Node) -> fx.Node:
    while node.target is aten.slice.Tensor and _same(
        example(node).shape, example(node.args[0]).shape
    ):
        node = node.args[0]
    return node


def _before_repeating(node: fx.Node) -> list[fx.Node] | None:
    """For x[:, :, None].expand(...).reshape(...), which repeats each head: the chain back to x."""
    chain = [node]
    views = (aten.view.default, aten._unsafe_view.default)
    for targets in (views, [aten.clone.default], [aten.expand.default], [aten.unsqueeze.default]):
        if chain[-1].target not in targets:
            return None
        chain.append(_without_whole_slices(chain[-1].args[0]))
    repeated, _, expanded, _, source = (example(link).shape for link in chain)
    repeats_heads = (
        len(source) == len(repeated) == 4
        and chain[3].args[1] in (2, -3)
        and _same((*expanded[:2], *expanded[3:]), tuple(source))
        and _same((repeated[0], *repeated[2:]), (source[0], *source[2:]))
    )
    return chain if repeats_heads else None


def share_repeated_heads(graph: fx.Graph) -> None:
    """Grouped-query models repeat their keys and values, which would copy the cache each step."""
    for node in graph.find_nodes(op="call_function", target=attention):
        keys, values = map(_before_repeating, node.args[1:3])
        if keys and values and _same(example(keys[-1]).shape[1], example(values[-1]).shape[1]):
            node.update_arg(1, keys[-1])
            node.update_arg(2, values[-1])
