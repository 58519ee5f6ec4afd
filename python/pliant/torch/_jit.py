"""torch.compile with the settings that give one compile."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, overload

import torch
import torch._dynamo
from torch.fx.experimental import _config as shape_config

from ._backend import backend, read_options
from ._size_one import size_oblivious

Function = TypeVar("Function", bound=Callable[..., Any])

# Dynamo's 8 is soon spent by a model that meets sizes of 1 on several axes, in training and out.
_MOST_GRAPHS = 64

# Before PyTorch 2.13, all compiled forms of one function share its graphs, and that limit.
_OWN_GRAPHS: dict[str, Any] = {"isolate_recompiles": True} if torch.__version__ >= (2, 13) else {}


class _SizeObliviousFirst:
    """Wraps Dynamo's tracing of a frame. Nothing of the frame has run by then, so a failed attempt
    leaves no side effect, and a warm call never comes here."""

    def __init__(self, trace: Callable[..., Any]) -> None:
        self._torchdynamo_orig_backend = trace  # the name by which Dynamo finds the backend

    def __call__(self, *frame_and_caches: Any) -> Any:
        trace = self._torchdynamo_orig_backend
        with shape_config.patch(use_duck_shape=False):
            try:
                with size_oblivious(), torch._dynamo.error_on_graph_break(True):
                    return trace(*frame_and_caches)
            except Exception:
                pass  # an error that is real comes again
            return trace(*frame_and_caches)


@overload
def jit(function: Function, *, options: Mapping[str, Any] | None = None) -> Function: ...
@overload
def jit(*, options: Mapping[str, Any] | None = None) -> Callable[[Function], Function]: ...
def jit(function: Any = None, *, options: Mapping[str, Any] | None = None) -> Any:
    """Compiles a PyTorch function or module with every size, int and float symbolic.

    Sizes of 1, and sizes that are equal by chance, cause no second compile, unless the code itself
    tells them apart. An empty argument gets a graph of its own. `options` are those of
    `torch.compile(backend="pliant")`.
    """
    read_options(options)
    if function is None:
        return functools.partial(jit, options=options)
    context = torch._dynamo.optimize(
        torch._TorchCompileWrapper(backend, None, options, True),
        dynamic=True,
        recompile_limit=_MOST_GRAPHS,
        **_OWN_GRAPHS,
    )
    if hasattr(context, "callback"):  # unless Dynamo is switched off
        context.callback = _SizeObliviousFirst(context.callback)
    return context(function)
