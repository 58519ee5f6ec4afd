"""A jitted function as one node of PyTorch's autograd graph."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._binding.interop import is_torch
from .._calls.call import Call
from .._calls.variant import Variant


def _are_plain(tensors: Sequence[Any]) -> bool:
    """Whether a call needs nothing of these tensors but their memory."""
    torch = sys.modules["torch"]
    records, forward_ad = torch.is_grad_enabled(), torch.autograd.forward_ad
    if forward_ad._current_level >= 0 and any(
        forward_ad.unpack_dual(x).tangent is not None for x in tensors
    ):
        raise NotImplementedError("a tensor has a tangent, and Pliant has no forward-mode AD")
    for tensor in tensors:  # noqa: SIM110 (a generator is slower)
        if (records and tensor.requires_grad) or tensor.is_neg():
            return False
    return True


def records_gradients(arguments: Sequence[Any]) -> bool:
    tensors = [x for x in arguments if is_torch(x)]
    if any(tensor.is_neg() for tensor in tensors):
        raise TypeError("a tensor is a negated view, which DLPack cannot say; call resolve_neg()")
    return bool(tensors) and not _are_plain(tensors)


def hooks(arguments: Sequence[Any], updated: Sequence[int]) -> tuple[Any, Any]:
    """A route's hooks. One declines calls that need gradients, and one tells autograd of writes."""
    tensors = tuple(i for i, x in enumerate(arguments) if is_torch(x))
    written = tuple(i for i in updated if i in tensors)
    admit = (_are_plain, tensors) if tensors else None
    if not written:
        return admit, None
    return admit, (sys.modules["torch"].autograd.graph.increment_version, written)


def _forward(context: Any, variant: Variant, *arguments: Any) -> tuple[Any, ...]:
    updated = variant.updated
    # The backward program starts from the arguments as they were.
    kept = list(arguments)
    for i in updated:
        kept[i] = kept[i].clone() if is_torch(kept[i]) else np.array(kept[i])
    results = variant.program("torch")(*arguments)
    outputs = (*results, *(arguments[i] if is_torch(arguments[i]) else None for i in updated))
    context.mark_dirty(*(x for x in outputs[len(results) :] if x is not None))
    context.save_for_backward(*(x if is_torch(x) else None for x in kept))
    context.others = [None if is_torch(x) else x for x in kept]
    context.variant, context.result_count = variant, len(results)
    return outputs


def _backward(context: Any, *cotangents: Any) -> tuple[Any, ...]:
    variant: Variant = context.variant
    saved = zip(context.saved_tensors, context.others, strict=True)
    arguments = [other if tensor is None else tensor for tensor, other in saved]
    wanted = tuple(i for i, needed in enumerate(context.needs_input_grad[1:]) if needed)
    seeds = [cotangents[i] for i in variant.differentiable()]
    for place, i in enumerate(variant.differentiable()):
        if seeds[place] is None:  # of an updated array that is not a tensor
            seeds[place] = np.zeros_like(arguments[variant.updated[i - context.result_count]])
    found = dict(zip(wanted, variant.pullback(wanted, "torch")(*arguments, *seeds), strict=True))
    return None, *(found.get(i) for i in range(len(arguments)))


@functools.cache
def _function_class() -> Any:
    autograd = sys.modules["torch"].autograd
    backward = autograd.function.once_differentiable(_backward)
    members = {"forward": staticmethod(_forward), "backward": staticmethod(backward)}
    return type("PliantJit", (autograd.Function,), members)


def call(variant: Variant, call: Call) -> Any:
    arguments = variant.arguments(call)
    variant.prepare_pullback()
    for i in variant.recording.updated:
        x = call.values[i]
        if is_torch(x) and x.is_leaf and x.requires_grad:
            raise RuntimeError(
                f"{call.layout.forms[i].path}: is a leaf that requires a gradient, and is updated "
                "in place; call this under torch.no_grad()"
            )
    return variant.assemble(_function_class().apply(variant, *arguments), call)
