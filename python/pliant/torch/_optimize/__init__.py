"""`optimize`: a transformers model, traced once and run without padding.

`recorder` notes the operators of one short row, and `layers` copies those of a repeated layer.
`mixing` shows that only attention relates the row's tokens. `lowering` then builds the operators
for any number of tokens, in the `programs` that `packed` runs for `forward`, and in the `decoder`
that `generation` drives. The modules that need transformers are imported at their first use."""

import functools
import tempfile
from types import MethodType
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from ..._calls.constants import Precision
from ..._errors import ArgumentError, UnsupportedError
from .refusal import Options, Unpackable
from .snapshot import ATTRIBUTE
from .weights import Storage

if TYPE_CHECKING:
    from ...lm import Model

Module = TypeVar("Module", bound=torch.nn.Module)


def _models_in(module: Any) -> list[Any]:
    """The outermost models of transformers', as peft and sentence-transformers hold them."""
    import transformers

    if isinstance(module, transformers.PreTrainedModel):
        return [module]
    children = module.children() if isinstance(module, torch.nn.Module) else ()
    return [model for child in children for model in _models_in(child)]


def _install(model: Any, options: Options) -> None:
    from .forward import Optimized
    from .generation import generate

    old = vars(model).get(ATTRIBUTE)
    own = old.replaced if old else {name: vars(model).get(name) for name in ("forward", "generate")}
    setattr(model, ATTRIBUTE, Optimized(model, options, own))
    if old:
        return
    # These find their state through `self`, so that a copy of the model has its own.
    for name, function in ("forward", Optimized.forward), ("generate", generate):
        if hasattr(type(model), name):

            @functools.wraps(getattr(type(model), name))
            def method(self: Any, *args: Any, _function: Any = function, **kwargs: Any) -> Any:
                return _function(getattr(self, ATTRIBUTE), *args, **kwargs)

            setattr(model, name, MethodType(method, model))


def optimize(
    model: Module, *, weights: str | None = None, compute: str = "auto", strict: bool = False
) -> Module:
    """Has a transformers model compute only its real tokens, in `forward` and in `generate`. It
    changes the model, or the one that peft or sentence-transformers holds, and returns it.

    Both read PyTorch's tensors where they lie, except that `generate` packs a copy of a model of up
    to 32 MiB, and of what autocast rounds. With `weights="shared"` it never does. With "f32",
    "f16", "bf16", "int8" or "int4", every call that needs no gradients reads copies in that format,
    and `compute` is as for `pliant.jit`.

    A call that cannot be packed runs the model's own code, with a FallbackWarning that says why.
    With `strict` it raises an UnsupportedError instead.
    """
    rounding = Precision(None if weights == "shared" else weights, compute)
    if rounding.weights is None and compute != "auto":
        raise ArgumentError("compute applies to rounded weights, so `weights` must name a format")
    options = Options(Storage(weights != "shared", rounding.weights, compute), strict)
    models = _models_in(model)
    if not models:
        raise TypeError(
            f"optimize takes a model of transformers', or a module that holds one, and not a "
            f"{type(model).__name__}; pliant.torch.jit compiles any module"
        )
    for each in models:
        _install(each, options)
        if each.base_model is not each:
            _install(each.base_model, options)
    return model


def language_model(model: torch.nn.Module, tokenizer: Any) -> "Model":
    """An optimized causal language model as one of `pliant.lm`'s, to serve, generate or score with
    text. It has this tokenizer and the model's generation settings as they are now. Do not change
    the model's weights while it is in use."""
    from . import generation

    found = [vars(each).get(ATTRIBUTE) for each in _models_in(model)]
    if len(found) != 1 or not found[0] or not found[0].model.can_generate():
        raise TypeError("language_model takes a causal language model that `optimize` has changed")
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        found[0].model.generation_config.to_json_file(f"{folder}/generation_config.json")
        try:
            return generation.language_model(found[0], folder)
        except Unpackable as why:
            raise UnsupportedError(
                f"{type(found[0].model).__name__} cannot run packed: {why}"
            ) from why
