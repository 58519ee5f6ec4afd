"""Operators of Pliant's own, which stand in for PyTorch's in traced graphs. They exist nowhere
else, and `_lowerings/` gives them their meaning."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from ._internals import is_traceable_wrapper_subclass, is_transformed
from ._layout import is_reachable

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

_library = torch.library.Library("pliant", "FRAGMENT")


def define(schema: str, results_like: Callable[..., Any]) -> Any:
    op = getattr(torch.ops.pliant, _library.define(schema)).default
    torch.library.register_fake(op, results_like, lib=_library)
    return op


def differentiate(op: Any, save: Callable[..., None], backward: Callable[..., Any]) -> None:
    """`backward` gives the gradients of the first arguments. The others have none."""

    def padded(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        found = [*backward(ctx, *cotangents), *[None] * len(ctx.needs_input_grad)]
        return tuple(
            x if need else None for x, need in zip(found, ctx.needs_input_grad, strict=False)
        )

    torch.library.register_autograd(op, padded, setup_context=save, lib=_library)


def can_take(tensors: Iterable[torch.Tensor]) -> bool:
    """Such an operator cannot fall back, and has no rules for torch.func or forward mode."""
    return not is_transformed() and all(
        is_reachable(x) and not x.is_nested and not is_traceable_wrapper_subclass(x)
        for x in tensors
    )


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
