"""torch.compile with the settings that give one compile."""

import functools
from collections.abc import Callable, Mapping
from types import CodeType
from typing import Any, TypeVar, overload

import torch
from torch import fx

from . import _backend, _internals
from ._frames import trace_frame

Function = TypeVar("Function", bound=Callable[..., Any])

# Dynamo's 8 is soon spent by a model that meets sizes of 1 on several axes, in training and out.
_MOST_GRAPHS = 64

# Before PyTorch 2.13, all compiled forms of one function share its graphs, and that limit.
_OWN_GRAPHS: dict[str, Any] = {"isolate_recompiles": True} if torch.__version__ >= (2, 13) else {}


def _pliant_jit(module: fx.GraphModule, example_inputs: Any, **settings: Any) -> Any:
    """The same backend, by which Dynamo tells the frames of `jit` from those of torch.compile."""
    return _backend.backend(module, example_inputs, **settings)


def _trace_frame(trace: _internals.Trace, code: CodeType) -> Any:
    with _internals.sizes_apart():
        return trace_frame(trace, code, oblivious=True)


_internals.trace_frames_with(_pliant_jit, _trace_frame)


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
    _backend.read_options(options)
    if function is None:
        return functools.partial(jit, options=options)
    settings = {"options": dict(options or {}), "recompile_limit": _MOST_GRAPHS, **_OWN_GRAPHS}
    return torch.compile(function, backend=_pliant_jit, dynamic=True, **settings)
