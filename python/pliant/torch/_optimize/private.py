"""All that `optimize` uses of PyTorch's and transformers' private names."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode"]

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def named_arguments(op: Any, args: Iterable[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """An operator's arguments by the names in its schema, with the defaults of those left out."""
    formals = op._schema.arguments
    defaults = {formal.name: formal.default_value for formal in formals}
    return defaults | dict(zip((formal.name for formal in formals), args, strict=False)) | kwargs


def is_mutating(op: Any) -> bool:
    return bool(op._schema.is_mutable)


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)


def has_custom_gradient(tensor: torch.Tensor) -> bool:
    """Whether it is the result of an autograd.Function."""
    return isinstance(tensor.grad_fn, torch.autograd.function.BackwardCFunction)


def is_transformed() -> bool:
    """Whether a transform of torch.func, or forward-mode differentiation, is under way."""
    return bool(
        torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    )


def hooks_of(module: torch.nn.Module) -> list[Callable[..., Any]]:
    return [hook for kind in _HOOKS for hook in getattr(module, kind).values()]


def has_global_hooks() -> bool:
    return any(getattr(torch.nn.modules.module, f"_global{kind}") for kind in _HOOKS)


def tensor_slots(module: torch.nn.Module) -> dict[str, Any]:
    """A module's own parameters, buffers and other attributes."""
    return {**vars(module), **module._parameters, **module._buffers}


@contextlib.contextmanager
def _replaced(owners: Iterable[Any], name: str, value: Any) -> Iterator[None]:
    saved = {id(x): (vars(x), vars(x)[name]) for x in owners if name in vars(x)}.values()
    try:
        for attributes, _ in saved:
            attributes[name] = value
        yield
    finally:
        for attributes, old in saved:
            attributes[name] = old


def attention_implementation(config: Any) -> str:
    return config._attn_implementation or "eager"


@contextlib.contextmanager
def implementations_replaced(configs: list[Any], name: str) -> Iterator[None]:
    """Has the model call the attention, mask and experts functions of this name."""
    with (
        _replaced(configs, "_attn_implementation_internal", name),
        _replaced(configs, "_experts_implementation_internal", name),
    ):
        yield


def checkpoints_replaced(model: torch.nn.Module, checkpoint: Callable[..., Any]) -> Any:
    """A context in which each layer with gradient checkpointing calls `checkpoint(f, *args)`."""
    return _replaced(model.modules(), "_gradient_checkpointing_func", checkpoint)


def experts_activation(experts: Any) -> Any:
    return experts._apply_gate if experts.has_gate else experts.act_fn
