"""Calls, loops and conditions."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

from ..._binding.graph import Value
from .builder import Builder, Frame, lowering
from .shapes import flipped

_ENDLESS = 2**62


@lowering("jit", "closed_call", "custom_jvp_call", "custom_vjp_call")
def _call(b: Builder, *operands: Value, **others: Any) -> list[Value]:
    """JAX has applied each custom derivative already."""
    return b.call(others.get("jaxpr") or others["call_jaxpr"], operands)


@lowering("remat2", "checkpoint")
def _remat(
    b: Builder, *operands: Value, jaxpr: Any, differentiated: bool, prevent_cse: Any, **others: Any
) -> list[Value]:
    """Equal nodes are one, so the second pass would otherwise reuse, and so keep, the first."""
    if differentiated and prevent_cse:
        return b.call(jaxpr, [b.ops.distinct(x) if x.rank else x for x in operands])
    return b.call(jaxpr, operands)


@lowering("call_hi_primitive")
def _expand(b: Builder, *operands: Value, **others: Any) -> list[Value]:
    """A primitive that JAX itself defines by others."""
    expand = functools.partial(b.equation.primitive.to_lojax, **others)
    return b.call(jax.make_jaxpr(expand)(*(var.aval for var in b.equation.invars)), operands)


@lowering("platform_index")
def _platform_index(b: Builder, *, platforms: Sequence[Any]) -> int:
    """The default branch has no calls into XLA's libraries."""
    if None in platforms:
        return list(platforms).index(None)
    return next(i for i, names in enumerate(platforms) if "cpu" in names)


def _may_move(equation: Any) -> bool:
    """Whether it does no harm to run once before a loop, which may have no iterations. A check
    could refuse the call then, and a while might never end."""
    if equation.effects or equation.primitive.name in ("pliant_check", "while"):
        return False
    return all(_may_move(x) for inner in jaxprs_in_params(equation.params) for x in inner.eqns)


def _body(b: Builder, closed: Any, invariants: Sequence[Value]) -> Frame:
    """Builds what no iteration changes, such as a weight's cast, before the loop begins."""
    frame = Frame(b, closed)
    frame.bind(frame.inputs[: len(invariants)], invariants)
    frame.inputs = frame.inputs[len(invariants) :]
    frame.hoist(_may_move)
    return frame


def _iterate(frame: Frame, operands: Sequence[Value]) -> list[Value]:
    frame.bind(frame.inputs, operands)
    return frame.run()


def _variables(b: Builder, values: Sequence[Value]) -> list[Any]:
    return [b.ops.variable_new(value) for value in values]


def _read(b: Builder, variables: Sequence[Any]) -> list[Value]:
    return list(map(b.ops.read, variables))


def _write(b: Builder, variables: Sequence[Any], values: Sequence[Value]) -> None:
    for variable, value in zip(variables, values, strict=True):
        b.ops.write(variable, value)


@lowering("scan")
def _scan(
    b: Builder, *operands: Value, jaxpr: Any, length: Any, reverse: bool, **others: Any
) -> list[Value]:
    if "ft_in" in others:
        invariant, carried, _ = map(len, others["ft_in"].unpack())
    else:
        invariant, carried = others["num_consts"], others["num_carry"]
    bound, initial = b.size(length), operands[invariant : invariant + carried]
    if bound == 0:
        return [*initial, *(b.zeros(var.aval) for var in b.equation.outvars[carried:])]
    body, carry = _body(b, jaxpr, operands[:invariant]), _variables(b, initial)
    step = b.ops.loop_begin(bound, None)
    index = bound - 1 - step if reverse else step
    items = [
        b.ops.squeeze(b.ops.narrow(x, 0, index, 1), 0) for x in operands[invariant + carried :]
    ]
    results = _iterate(body, [*_read(b, carry), *items])
    stacks = [b.ops.collect(y) for y in results[carried:]]
    _write(b, carry, results[:carried])
    b.ops.loop_end()
    return [*_read(b, carry), *(flipped(b, y, 0) if reverse else y for y in _read(b, stacks))]


@lowering("while")
def _while(
    b: Builder,
    *operands: Value,
    cond_jaxpr: Any,
    cond_nconsts: int,
    body_jaxpr: Any,
    body_nconsts: int,
) -> list[Value]:
    """Under vmap the condition has a flag for each row, and a row that has finished is kept."""
    first = cond_nconsts + body_nconsts

    def goes_on(values: Sequence[Value]) -> Value:
        return b.call(cond_jaxpr, [*operands[:cond_nconsts], *values])[0]

    body, carry = (
        _body(b, body_jaxpr, operands[cond_nconsts:first]),
        _variables(b, operands[first:]),
    )
    finished = b.ops.variable_new(~goes_on(operands[first:]))
    b.ops.loop_begin(_ENDLESS, finished)
    write = b.ops.write_rows if b.ops.read(finished).rank else b.ops.write
    for variable, value in zip(carry, _iterate(body, _read(b, carry)), strict=True):
        write(variable, value)
    b.ops.write(finished, ~goes_on(_read(b, carry)))
    b.ops.loop_end()
    return _read(b, carry)


@lowering("cond")
def _cond(b: Builder, index: Value, *operands: Value, branches: Any, **others: Any) -> list[Value]:
    """JAX has clamped the index."""
    if "branches_platforms" in others:
        return b.call(
            branches[_platform_index(b, platforms=others["branches_platforms"])], operands
        )
    results = _variables(b, [b.zeros(var.aval) for var in b.equation.outvars])
    for number, branch in enumerate(branches):
        b.graph.op("if", index.eq(number))
        _write(b, results, b.call(branch, operands))
        b.ops.if_end()
    return _read(b, results)
