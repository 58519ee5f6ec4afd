"""All that `optimize` uses of transformers' private names, and of those of a module's hooks."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType
from typing import Any

import torch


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


def without_checkpointing_state(items: dict[Any, Any]) -> dict[Any, Any]:
    """A module's attributes or hooks, less what is new each time that checkpointing is turned on,
    as TRL does in every step. A trace calls another function, and needs no such hook."""
    return {
        name: bool(x) if name == "_gradient_checkpointing_func" else x
        for name, x in items.items()
        if not (type(x) is FunctionType and x.__name__ == "make_inputs_require_grads")
    }


def is_table_of_hooks(attribute: Any) -> bool:
    return isinstance(attribute, str) and attribute.endswith("_hooks")


def experts_activation(experts: Any) -> Any:
    return experts._apply_gate if experts.has_gate else experts.act_fn
