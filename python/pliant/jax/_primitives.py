"""Primitives of Pliant's own. Each has a definition in JAX, so that the same code also runs eagerly
and under jax.jit."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir


def define(
    name: str, definition: Callable[..., list[Any]], types: Callable[..., list[Any]]
) -> Callable[..., list[Any]]:
    """All operands and results have the same batch axes in front, in any number."""
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(definition)
    primitive.def_abstract_eval(types)
    mlir.register_lowering(primitive, mlir.lower_fun(definition, multiple_results=True))

    def batched(axis: Any, operands: Any, axes: Any, **parameters: Any) -> Any:
        if all(own is None for own in axes):
            results = primitive.bind(*operands, **parameters)
            return results, [None] * len(results)
        in_front = functools.partial(_in_front, axis.size)
        results = primitive.bind(*map(in_front, operands, axes), **parameters)
        return results, [0] * len(results)

    batching.fancy_primitive_batchers[primitive] = batched
    bind: Callable[..., list[Any]] = primitive.bind
    return bind


def _in_front(size: Any, x: Any, axis: int | None) -> Any:
    return jax.lax.broadcast(x, (size,)) if axis is None else jax.numpy.moveaxis(x, axis, 0)
