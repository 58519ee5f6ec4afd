"""Loops and conditions that are part of the program. A body is traced once, whatever the number of
iterations, and gradients pass through the iterations that run."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from .._binding.graph import Value, type_text
from .._binding.interop import is_array
from .._numpy.symbolic_builtins import call_traced
from .._outside.bodies import refusing_writes
from .._tracing.array import Array, Scalar, is_number, size_of
from .._tracing.operands import asarray
from .._tracing.trace import Block, Trace, current, user_line
from .._tracing.tree import flatten, leaves_like, tree_leaves, tree_map


def _is_data(x: Any) -> bool:
    return is_number(x) or isinstance(x, Array) or is_array(x)


@contextlib.contextmanager
def _inside(trace: Trace, bound: Value | int, *functions: Any) -> Iterator[None]:
    trace.blocks.append(Block(bound))
    try:
        with refusing_writes(trace.outside, functions):
            yield
    finally:
        trace.blocks.pop()


class _Variables:
    """A tree that outlives a block: a variable for each array and number. The rest is fixed."""

    def __init__(self, trace: Trace, tree: Any, what: str, make: Callable[[Value], Any]) -> None:
        self._trace, self._what = trace, what
        self._leaves, self._structure = flatten(tree, what)
        self._types = {
            i: asarray(leaf.value).value
            for i, leaf in enumerate(self._leaves)
            if _is_data(leaf.value) and not leaf.static
        }
        self._variables = {i: make(value) for i, value in self._types.items()}

    def read(self) -> Any:
        found = {
            i: Array(self._trace, self._trace.op("read", v)) for i, v in self._variables.items()
        }
        return self._structure.build(found.get(i, x.value) for i, x in enumerate(self._leaves))

    def write(self, tree: Any, row_axes: int | None = None) -> None:
        """With `row_axes`, an array of at least that rank is left unchanged in finished rows."""
        given = leaves_like(self._structure, tree, f"{user_line()}: {self._what}")
        for i, (leaf, x) in enumerate(zip(self._leaves, given, strict=True)):
            model = self._types.get(i)
            if model is None or not _is_data(x):
                if _is_data(x) != _is_data(leaf.value) or (x is not leaf.value and x != leaf.value):
                    raise TypeError(
                        f"{user_line()}: {leaf.path} changes, from {leaf.value!r} to {x!r}"
                    )
                continue
            keeps_its_value = is_number(x) and (not isinstance(x, float) or "f" in model.dtype)
            value = asarray(x, model.dtype if keeps_its_value else None).value
            if (value.dtype, value.rank) != (model.dtype, model.rank):
                before, after = (type_text(v.dtype, v.shape) for v in (model, value))
                raise TypeError(f"{user_line()}: {leaf.path} changes from {before} to {after}")
            by_rows = row_axes and value.rank >= row_axes
            self._trace.op("write_rows" if by_rows else "write", self._variables[i], value)


def _new_variable(value: Value) -> Any:
    return current().op("variable_new", value)


def _truth(x: Any) -> Value:
    return asarray(x, bool).value


def scan(
    body: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: Any = None,
    *,
    until: Callable[[Any], Any] | None = None,
) -> tuple[Any, Any]:
    """Runs `carry, y = body(carry, x)` for each x along the first axis of the arrays in `xs`; with
    no `xs`, for each x in range(length). Returns the last carry, and each iteration's y, stacked.

    The carry is a tree that keeps its dtypes and shapes. The body may write to it in place.

    `until(carry)` gives a flag, or one for each row, and the loop ends once all are set. A row that
    has finished keeps its carry and has zeros for y, as do all rows in iterations that do not run.
    Each array of the carry and of y then begins with the flags' axes, or has fewer axes.
    """
    trace = current()
    sequences = tree_map(asarray, xs)
    lengths = [x.value.shape[:1] for x in tree_leaves(sequences) if isinstance(x, Array)]
    lengths += [] if length is None else [(size_of(length),)]
    if not lengths or not all(lengths):
        raise TypeError(f"{user_line()}: scan needs a length, or arrays with an axis to run along")
    (bound,), *others = lengths
    for (other,) in others:
        trace.op("require", trace.op("eq", bound, other), f"{user_line()}: scan: lengths")

    carry = _Variables(trace, init, "carry", _new_variable)
    flags = None if until is None else _truth(call_traced(until, carry.read()))
    finished = None if flags is None else _new_variable(flags)
    index = Scalar(trace, trace.op("loop_begin", bound, finished), "the loop's index")
    with _inside(trace, bound, body, until):
        item = index if xs is None else tree_map(lambda x: x[index].copy(), sequences)
        result = call_traced(body, carry.read(), item)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise TypeError(f"{user_line()}: the body of a scan must return a pair: carry, y")
        ys = _Variables(trace, result[1], "y", lambda y: trace.op("collect", y))
        carry.write(result[0], None if flags is None else flags.rank)
        if until is not None:
            trace.op("write", finished, _truth(call_traced(until, carry.read())))
    trace.op("loop_end")
    return carry.read(), ys.read()


def while_loop(
    condition: Callable[[Any], Any], body: Callable[[Any], Any], init: Any, max_steps: Any
) -> Any:
    """Runs `carry = body(carry)` while `condition(carry)`, at most `max_steps` times. A condition
    with a flag for each row lets each row stop by itself: see `scan`."""

    def until(carry: Any) -> Array:
        return ~asarray(call_traced(condition, carry), bool)

    def iteration(carry: Any, _: Any) -> tuple[Any, None]:
        return call_traced(body, carry), None

    return scan(iteration, init, length=max_steps, until=until)[0]


def cond(
    predicate: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any
) -> Any:
    """`if_true(*operands)` or `if_false(*operands)`; the other does not run. Both give trees of the
    same dtypes and shapes, and may write to the operands' copies that they receive."""
    trace, flag = current(), _truth(predicate)

    def branch(function: Callable[..., Any]) -> Any:
        copies = tree_map(lambda x: x.copy() if isinstance(x, Array) else x, operands)
        return call_traced(function, *copies)

    anchor = _new_variable(flag)  # the results' types are known only inside the branch

    def make(model: Value) -> Any:
        zeros = trace.op("full", 0, model.dtype, list(model.shape))
        return trace.op("variable_beside", anchor, zeros)

    trace.op("if", flag)
    with _inside(trace, 1, if_true):
        first = branch(if_true)
        results = _Variables(trace, first, "result", make)
        results.write(first)
    trace.op("else")
    with _inside(trace, 1, if_false):
        results.write(branch(if_false))
    trace.op("if_end")
    return results.read()
