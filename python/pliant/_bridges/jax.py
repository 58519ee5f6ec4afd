"""A jitted function inside jax.jit, jax.grad and jax.vmap: a callback with its own gradient."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._binding.graph import Value
from .._binding.interop import NUMPY_DTYPES
from .._calls.call import Call
from .._calls.variant import Variant
from .._errors import ArgumentError
from .._tracing.array import Scalar
from .._tracing.operands import is_jax_tracer


def _callback(
    program: Callable[..., tuple[Any, ...]],
    arguments: Sequence[Any],
    traced: dict[int, Any],
    types: dict[int, Any],
) -> list[Any]:
    """The program's results at the keys of `types`, with `traced` in place of those arguments."""
    positions = list(traced)

    def run(*arrays: Any) -> list[Any]:
        given = dict(enumerate(arguments)) | dict(
            zip(positions, map(np.asarray, arrays), strict=True)
        )
        results = program(*(given[i] for i in range(len(given))))
        return [np.asarray(results[i], wanted.dtype) for i, wanted in types.items()]

    jax = sys.modules["jax"]
    return list(
        jax.pure_callback(run, list(types.values()), *traced.values(), vmap_method="sequential")
    )


def call(variant: Variant, call: Call) -> Any:
    jax, recording, example = sys.modules["jax"], variant.recording, call.example
    if recording.updated or variant.trace.writes_state:
        paths = [call.layout.forms[i].path for i in recording.updated] or ["a Store or a KVCache"]
        raise ArgumentError(f"{paths[0]}: is updated in place, which JAX cannot follow")

    def type_of(value: Value, sizes: Sequence[Any]) -> Any:
        shape = [example.size(size) if isinstance(size, Value) else size for size in sizes]
        return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(NUMPY_DTYPES[value.dtype]))

    numbers = {
        i: x.evaluate(example) for i, x in enumerate(recording.results) if isinstance(x, Scalar)
    }
    values = recording.result_values
    types = {
        i: type_of(value, variant.result_shapes[i])
        for i, value in enumerate(values)
        if numbers.get(i) is None
    }
    arguments = variant.arguments(call)
    tracers = {i: x for i, x in enumerate(arguments) if is_jax_tracer(x)}
    fixed = [None if i in tracers else x for i, x in enumerate(arguments)]
    positions = list(tracers)
    wanted = tuple(i for i, x in tracers.items() if jax.numpy.issubdtype(x.dtype, np.floating))

    def forward(*arrays: Any) -> list[Any]:
        traced = dict(zip(positions, arrays, strict=True))
        return _callback(variant.program("numpy"), fixed, traced, types)

    def backward(arrays: Sequence[Any], cotangents: Sequence[Any]) -> tuple[Any, ...]:
        traced = dict(zip(positions, arrays, strict=True))
        by_result = dict(zip(types, cotangents, strict=True))
        seeds = {
            place: by_result[i] for place, i in enumerate(variant.differentiable(), len(fixed))
        }
        shapes = [jax.ShapeDtypeStruct(traced[i].shape, traced[i].dtype) for i in wanted]
        program = variant.pullback(wanted, "numpy")
        gradients = _callback(program, fixed, traced | seeds, dict(enumerate(shapes)))
        found = dict(zip(wanted, gradients, strict=True))
        return tuple(found.get(i) for i in positions)

    function = jax.custom_vjp(forward)
    function.defvjp(lambda *arrays: (function(*arrays), arrays), backward)
    results = numbers | dict(zip(types, function(*tracers.values()), strict=True))
    return variant.assemble([results[i] for i in range(len(values))], call)
