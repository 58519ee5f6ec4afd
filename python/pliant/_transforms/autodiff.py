"""Gradients of traced functions, as more values of the same program."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from .._binding.graph import Value
from .._binding.interop import is_array
from .._numpy.symbolic_builtins import call_traced
from .._tracing.array import REALS, Array, Scalar, is_number
from .._tracing.operands import asarray, expanded, plain
from .._tracing.trace import current, user_line
from .._tracing.tree import Leaf, flatten, leaves_like, tree_leaves
from .jit import jit


def _real_value(x: Any) -> Value | None:
    """The value of a leaf that has a gradient."""
    x = plain(x)
    if is_number(x):
        return asarray(x, "f64").value if isinstance(x, float) else None
    value = asarray(x).value if isinstance(x, Array) or is_array(x) else None
    return value if value is not None and value.dtype in REALS else None


def _like(model: Any, value: Value) -> Array:
    """Wraps a value as a Scalar if the model is a number, and else as an Array."""
    trace, model = current(), plain(model)
    return (
        Scalar(trace, value, "a number with a gradient")
        if is_number(model)
        else Array(trace, value)
    )


def _primal_for(leaf: Leaf, value: Value) -> Array:
    x = plain(leaf.value)
    if isinstance(x, Scalar):
        return Scalar(x.trace, value, x.text, x.evaluate)
    return Scalar(current(), value, repr(x), lambda _: x) if is_number(x) else _like(x, value)


def vjp(function: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Inside a traced function: `function(*primals)`, and a function from cotangents of that result
    to a tuple of gradients, one for each primal.

    With `has_aux`, the function returns a pair, whose second item comes back as a third result.
    A leaf that is not a float has None for its gradient.
    """
    trace = current()
    leaves, structure = flatten(primals)
    reals = [None if leaf.static else _real_value(leaf.value) for leaf in leaves]
    targets = {i: trace.op("distinct", x) for i, x in enumerate(reals) if x is not None}
    passed = [_primal_for(x, targets[i]) if i in targets else x.value for i, x in enumerate(leaves)]
    result = call_traced(function, *structure.build(passed))
    for i, target in targets.items():
        if passed[i].value is not target:
            asarray(leaves[i].value).write(passed[i].value)
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError(f"{user_line()}: with has_aux, the function must return a pair")
    result, *aux = result if has_aux else [result]
    result_leaves, result_structure = flatten(result)
    outputs = [_real_value(leaf.value) for leaf in result_leaves]

    def pull_back(cotangents: Any) -> tuple[Any, ...]:
        given = leaves_like(result_structure, cotangents, f"{user_line()}: the cotangents")
        seeds = [
            (y, expanded(trace, asarray(seed, y.dtype).value, y.shape))
            for y, seed in zip(outputs, given, strict=True)
            if y is not None and seed is not None
        ]
        if not seeds:
            raise TypeError(f"{user_line()}: the function returns no float to differentiate")
        with trace.building() as graph:
            found = graph.vjp([y for y, _ in seeds], [s for _, s in seeds], list(targets.values()))
        gradients = {i: _like(leaves[i].value, x) for i, x in zip(targets, found, strict=True)}
        built: tuple[Any, ...] = structure.build(
            gradients.get(i, leaf.value if leaf.static else None) for i, leaf in enumerate(leaves)
        )
        return built

    return result, pull_back, *aux


def value_and_grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, *, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """A function that gives the scalar result of `function`, and its gradient with respect to the
    argument at `argnums` (or a tuple of gradients, for several). It is jitted.

    With `has_aux`, the function returns (loss, anything), and the result is that pair.
    """
    positions = [argnums] if isinstance(argnums, int) else list(argnums)
    signature = inspect.signature(function)

    @functools.wraps(function, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        arguments = list(bound.args)
        if not all(-len(arguments) <= position < len(arguments) for position in positions):
            raise TypeError(f"argnums is {argnums}, but the call has {len(arguments)} by position")

        def of_chosen(*chosen: Any) -> Any:
            for position, argument in zip(positions, chosen, strict=True):
                arguments[position] = argument
            return call_traced(function, *arguments, **bound.kwargs)

        primals = [arguments[position] for position in positions]
        for position, primal in zip(positions, primals, strict=True):
            if all(_real_value(leaf) is None for leaf in tree_leaves(primal)):
                raise TypeError(f"argument {position} has no float to differentiate by")
        loss, pull_back, *aux = vjp(of_chosen, *primals, has_aux=has_aux)
        if not (is_number(loss) or getattr(loss, "ndim", None) == 0):
            raise TypeError(f"a gradient needs a scalar result, not {loss!r}")
        gradients = pull_back(1.0)
        value = (loss, *aux) if has_aux else loss
        return value, gradients[0] if isinstance(argnums, int) else gradients

    return jit(differentiated)


def grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, *, has_aux: bool = False
) -> Callable[..., Any]:
    """As `value_and_grad`, for the gradient alone; with `has_aux`, for (gradient, anything)."""
    both = value_and_grad(function, argnums, has_aux=has_aux)

    @functools.wraps(function, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        value, gradient = both(*args, **kwargs)
        return (gradient, value[1]) if has_aux else gradient

    return jit(differentiated)


def recompute(function: Callable[..., Any]) -> Callable[..., Any]:
    """The same function, which a gradient runs again and keeps nothing of: less memory, for the
    time of a second pass."""

    @functools.wraps(function, updated=())
    def marked(*args: Any, **kwargs: Any) -> Any:
        trace = current()
        arrays = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Array)]
        inputs = [x.value for x in arrays if not isinstance(x, Scalar)]
        leaves, structure = flatten(call_traced(function, *args, **kwargs))
        return structure.build(
            Array(trace, trace.op("recompute", x.value, inputs))
            if inputs and type(x) is Array and x.value.dtype in REALS
            else x
            for _, x, _ in leaves
        )

    return marked
