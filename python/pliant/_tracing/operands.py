"""From what a user passes to values of the graph: conversion, promotion and broadcasting."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._binding.graph import INT64_MAX, INT64_MIN, Value
from .._binding.interop import NUMPY_DTYPES, check_subclass, dtype_name, is_array, is_jax, is_torch
from .._errors import TracingError
from .._native import Buffer
from .array import REALS, Array, Scalar, View, is_number
from .numbers import check_fits
from .reads import contents_of
from .stand_in import StandIn, original
from .trace import Trace, active, current, user_line


def plain(x: Any) -> Any:
    """NumPy's scalars count as Python's."""
    if type(x) is StandIn and isinstance(x, np.floating) and (trace := active()):
        return _outside_number(trace, x)
    return x.item() if isinstance(x, np.generic) else x


def _outside_number(trace: Trace, x: Any) -> Scalar:
    """A float that each call computes from outside arrays, such as `w.sum()`."""
    array, value = _outside_array(trace, x), functools.cache(x.item)
    return Scalar(trace, trace.op("cast", array.value, "f64"), array.name, lambda _: value())


def is_jax_tracer(x: object) -> bool:
    return is_jax(x) and isinstance(x, sys.modules["jax"].core.Tracer)


def _watch(trace: Trace, array: Any) -> None:
    """Refuses a later write to the array, since the program reads only its final contents."""

    def state() -> Any:
        if is_torch(array):
            return array.is_inference() or array._version
        return contents_of(array) if isinstance(array, np.ndarray) else None

    line, before = user_line(), state()

    def check() -> None:
        if state() != before:
            raise TracingError(f"{line}: an array that is used here is changed later")

    trace.finishers.append(check)


def _capture(trace: Trace, cell: int) -> tuple[Array, list[int]]:
    """An array from outside is read where it lies at each call, like one more argument.
    Gives it with its axes in the order of memory, and the permutation that restores them."""
    tape, eager = trace.outside.tape, trace.outside.eager
    array, name = tape.values[cell], tape.names[cell]
    if is_jax_tracer(array):
        raise TracingError(f"{user_line()}: pass a value that JAX is tracing as an argument")
    check_subclass(array, name or user_line())
    buffer = Buffer(array, name or user_line())
    if cell not in eager.roots:
        _watch(trace, array)
    order = sorted(range(len(buffer.shape)), key=lambda axis: -buffer.strides[axis])
    is_transposed = min(buffer.shape, default=0) > 1 and min(buffer.strides) > 0
    if is_transposed and order != sorted(order) and not is_jax(array):
        cell = tape.call(functools.partial(_transposed, order), cell)
    else:
        order = sorted(order)
    port = f"outside array {len(trace.captured) + 1}"
    value = trace.declare_outside(port, buffer.dtype, [buffer.shape[i] for i in order], cell)
    captured = Array(trace, value)
    captured.frozen = f"{name or 'it'} is from outside. Pass it as an argument, or write to a copy"
    return captured, [order.index(axis) for axis in range(len(order))]


def _transposed(order: list[int], array: Any) -> Any:
    return array.permute(order) if is_torch(array) else np.transpose(array, order)


def _outside_array(trace: Trace, x: Any) -> Array:
    tape, eager = trace.outside.tape, trace.outside.eager
    cell = eager.cell_of(x)
    if cell is None:
        cell = trace.outside.known.get(id(original(x)), trace.memo.get(id(original(x))))
    if cell is None:  # the function has made it, or the tape cannot reach it
        cell = trace.memo[id(original(x))] = tape.constant(original(x))
    flips = False
    # Transposing in the graph costs a call nothing.
    while (source := tape.transpose_of(cell)) is not None:
        cell, flips = source, not flips
    if ("captured", cell) not in trace.memo:
        with eager.paused():
            trace.memo["captured", cell] = _capture(trace, cell)
    captured, order = trace.memo["captured", cell]
    array = permuted(captured, order[::-1] if flips else order)
    array.name = tape.names[cell]
    return array


def permuted(x: Array, axes: Sequence[int]) -> Array:
    trace, order = x.trace, list(axes)
    value = trace.op("permute", x.value, order)
    back = [[axis % x.ndim for axis in order].index(axis) for axis in range(x.ndim)]
    view = View(
        x,
        lambda whole: trace.op("permute", whole, order),
        lambda shown: trace.op("permute", shown, back),
        lambda indices: [indices[axis] for axis in back],
        lambda strides: [strides[axis] for axis in order],
    )
    return Array(trace, value, view)


def asarray(x: Any, dtype: Any = None) -> Array:
    """An Array for a number, a nested list, or another library's array.

    An array from outside is not copied: each call reads what it then holds.
    """
    trace = current()
    if isinstance(x, np.generic):
        x, dtype = plain(x), original(x).dtype if dtype is None else dtype
    if is_number(x):
        default = "bool" if isinstance(x, bool) else "i64" if isinstance(x, int) else "f32"
        return Array(trace, number_as(trace, x, dtype_name(default if dtype is None else dtype)))
    if isinstance(x, list | tuple | range):
        x = _from_items(trace, x, dtype)
    elif not isinstance(x, Array):
        if not is_array(x):
            raise TypeError(f"{user_line()}: expected an array or a number, got {type(x).__name__}")
        x = _outside_array(trace, x)
    array: Array = x
    if array.trace is not trace:
        raise TracingError(f"{user_line()}: {array!r} has outlived the tracing of its function")
    if dtype is None or dtype_name(dtype) == array.value.dtype:
        return array
    return Array(trace, trace.op("cast", array.value, dtype_name(dtype)))


def _is_traced(item: Any) -> bool:
    return any(map(_is_traced, item)) if isinstance(item, list | tuple) else isinstance(item, Array)


def _from_items(trace: Trace, items: Sequence[Any], dtype: Any) -> Array:
    if _is_traced(items):
        rows = [trace.op("unsqueeze", asarray(item, dtype).value, 0) for item in items]
        return Array(trace, trace.op("concat", 0, rows))
    array = np.array(items, None if dtype is None else NUMPY_DTYPES[dtype_name(dtype)])
    narrows = dtype is None and array.dtype == np.float64
    return Array(trace, asarray(array.astype(np.float32) if narrows else array).value)


def scalar_value(trace: Trace, number: Any) -> Value:
    return number.value if isinstance(number, Scalar) else trace.graph.literal(number)


def number_as(trace: Trace, number: Any, dtype: str) -> Value:
    check_fits(trace, number, dtype)
    if dtype == "u64" and type(number) is int and number > INT64_MAX:
        number -= 2**64  # which has the same bits
    return trace.op("cast", scalar_value(trace, within_64_bits(number)), dtype)


def within_64_bits(number: Any) -> Any:
    return float(number) if type(number) is int and not INT64_MIN <= number <= INT64_MAX else number


def cast_to(x: Any, dtype: str) -> Value:
    """The value that a number or an array becomes when it is stored as this dtype."""
    trace, x = current(), plain(x)
    if is_number(x):
        return number_as(trace, x, dtype)
    return asarray(x, dtype).value


def value_of(x: Any) -> Value:
    return asarray(x).value


def optional_value(x: Any) -> Value | None:
    """The value of an optional operand. A number keeps its full precision."""
    x = plain(x)
    return None if x is None else scalar_value(current(), x) if is_number(x) else value_of(x)


def apply(name: str, *arguments: Any) -> Array:
    trace = current()
    return Array(trace, trace.op(name, *arguments))


def _as_one_integer_dtype(trace: Trace, items: Sequence[Any]) -> list[Any]:
    """Integers promote as in NumPy, but that an int64 scalar yields to arrays, as a size does."""
    integers = [x for x in items if isinstance(x, Value) and x.dtype != "bool"]
    yielding = [x for x in integers if (x.dtype, x.rank) == ("i64", 0)]
    if not any(x.rank for x in integers):
        yielding = []
    dtypes = [NUMPY_DTYPES[x.dtype] for x in integers if x not in yielding]
    dtype = dtype_name(np.result_type(*dtypes)) if dtypes else "i64"

    def convert(x: Any) -> Any:
        if isinstance(x, bool) or (isinstance(x, Value) and x.dtype == "bool"):
            return x
        if not isinstance(x, Value):
            return number_as(trace, x, dtype)
        if x in yielding:
            check_fits(trace, x, dtype)
        return trace.op("cast", x, dtype)

    return [convert(x) for x in items]


def promoted(trace: Trace, operands: Sequence[Any], exact: bool = True) -> list[Value]:
    """Promotes operands. Python's numbers are weakly typed: they take the arrays' dtypes. If the
    result is `exact`, an int must fit the integer dtype that it takes."""
    items = [x if is_number(x) else value_of(x) for x in map(plain, operands)]
    dtypes = {x.dtype for x in items if isinstance(x, Value)}
    if exact and dtypes.isdisjoint(REALS) and not any(isinstance(x, float) for x in items):
        items = _as_one_integer_dtype(trace, items)
    reals = [x for x in items if isinstance(x, Value) and x.dtype in REALS]
    widest = max((x.dtype for x in reals), key=REALS.index, default="f32")
    yields_by_itself = any(x.rank for x in reals)

    def convert(x: Any) -> Value:
        if isinstance(x, Scalar) and x.kind is float and not yields_by_itself:
            return trace.op("cast", x.value, widest)
        return x if isinstance(x, Value) else scalar_value(trace, within_64_bits(x))

    return [convert(x) for x in items]


def _example_of(trace: Trace, size: Value | int) -> int | None:
    return trace.example.size(size) if isinstance(size, Value) else size


def stretched(trace: Trace, x: Value, targets: Sequence[Any], into_empty: bool = True) -> Value:
    """Only a literal 1 broadcasts, so a symbol that broadcasts in the example gets a guard and
    becomes 1. Any other symbol is taken to equal its target, which the operation then requires."""
    shape = list(x.shape)
    for back, (size, target) in enumerate(zip(x.shape[::-1], targets[::-1], strict=False), 1):
        if size == target or size == 1 or target is None:
            continue
        wanted = _example_of(trace, target)
        stretches = wanted != 1 and (into_empty or wanted != 0)
        if isinstance(size, Value) and stretches and trace.example.size(size) == 1:
            bool(Scalar(trace, size) == 1)
            shape[-back] = 1
        else:
            trace.assume_equal(size, target)
    return x if tuple(shape) == x.shape else trace.op("reshape", x, shape)


def broadcast_shape(trace: Trace, shapes: Sequence[Sequence[Any]]) -> list[Any]:
    def rank(size: Any) -> tuple[bool, bool, bool]:
        return size != 1, _example_of(trace, size) != 1, isinstance(size, int)

    return [
        max((shape[-back] for shape in shapes if len(shape) >= back), key=rank)
        for back in range(max(map(len, shapes)), 0, -1)
    ]


def broadcastable(trace: Trace, values: Sequence[Value], kept_axes: int = 0) -> list[Value]:
    """The values, ready to be broadcast together in all but their last `kept_axes`."""
    shape = broadcast_shape(trace, [x.shape[: max(x.rank - kept_axes, 0)] for x in values])
    return [stretched(trace, x, shape + [None] * kept_axes) for x in values]


def expanded(trace: Trace, x: Value, shape: Sequence[Any], into_empty: bool = True) -> Value:
    return trace.op("expand", stretched(trace, x, shape, into_empty), list(shape))
