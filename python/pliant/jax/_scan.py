"""A scan that stops early and has gradients, which jax.lax has only one at a time. It is two while
loops of JAX, so custom derivatives in the body hold, and it runs under jax.jit too."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from ._arrays import is_real
from ._cache import DecodeCache

Leaves = list[Any]


def _is_cache(x: Any) -> bool:
    return isinstance(x, DecodeCache)


def _caches(tree: Any) -> list[DecodeCache]:
    return list(filter(_is_cache, jax.tree.leaves(tree, _is_cache)))


def _item(stack: Any, index: Any) -> Any:
    return lax.dynamic_index_in_dim(stack, index, keepdims=False, allow_negative_indices=False)


def _with_item(stack: Any, item: Any, index: Any) -> Any:
    return lax.dynamic_update_index_in_dim(stack, item, index, 0, allow_negative_indices=False)


def _stack_for(x: Any, length: Any) -> Any:
    return jnp.zeros((length, *x.shape), x.dtype)


def _replaced(leaves: Sequence[Any], places: Sequence[int], values: Sequence[Any]) -> Leaves:
    given = dict(zip(places, values, strict=True))
    return [given.get(i, x) for i, x in enumerate(leaves)]


@dataclass(eq=False)
class _Loop:
    """A body over flat lists. The first leaf of the carry is the flags."""

    jaxpr: Any  # (carry..., x...) -> (carry..., y...)
    length: Any
    carried: int
    saved: list[int]  # the other leaves are only appended to, so their last value serves each step

    def step(self, constants: Leaves, carry: Leaves, x: Leaves) -> tuple[Leaves, Leaves]:
        results = jax.core.eval_jaxpr(self.jaxpr, constants, *carry, *x)
        return results[: self.carried], results[self.carried :]

    def forward(self, constants: Leaves, carry: Leaves, xs: Leaves, saved: Sequence[int]) -> Any:
        def iterate(state: Any) -> Any:
            i, carry, ys, history = state
            history = [
                _with_item(h, carry[leaf], i) for h, leaf in zip(history, saved, strict=True)
            ]
            carry, y = self.step(constants, carry, [_item(x, i) for x in xs])
            return i + 1, carry, [_with_item(*pair, i) for pair in zip(ys, y, strict=True)], history

        ys = [_stack_for(var.aval, self.length) for var in self.jaxpr.outvars[self.carried :]]
        start = jnp.int32(0), carry, ys, [_stack_for(carry[leaf], self.length) for leaf in saved]
        return lax.while_loop(lambda s: (s[0] < self.length) & ~s[1][0].all(), iterate, start)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _run(loop: _Loop, constants: Leaves, carry: Leaves, xs: Leaves) -> tuple[Leaves, Leaves]:
    _, carry, ys, _ = loop.forward(constants, carry, xs, [])
    return carry, ys


def _run_forward(loop: _Loop, *primals: Leaves) -> Any:
    constants, carry, xs = ([x.value for x in group] for group in primals)
    count, carry, ys, history = loop.forward(constants, carry, xs, loop.saved)
    # These go by a dict's keys, which are static.
    wanted = [
        {i: None for i, x in enumerate(group) if x.perturbed and is_real(x.value)}
        for group in (primals[0], primals[2])
    ]
    return (carry, ys), (count, constants, carry, xs, history, *wanted)


def _run_backward(loop: _Loop, residuals: Any, cotangents: tuple[Leaves, Leaves]) -> Any:
    """Goes over the steps that ran, last first, and computes each again."""
    count, constants, last, xs, history, wanted_constants, wanted_xs = residuals
    reals = [i for i, x in enumerate(last) if is_real(x)]
    scored = [
        i for i, y in enumerate(cotangents[1]) if not isinstance(y, SymbolicZero) and is_real(y)
    ]
    places = list(wanted_constants), reals, list(wanted_xs)

    def iterate(state: Any) -> Any:
        i, sums, carried, stacks = state
        carry = _replaced(last, loop.saved, [_item(h, i) for h in history])
        inputs = constants, carry, [_item(x, i) for x in xs]

        def step(*chosen: Leaves) -> tuple[Leaves, Leaves]:
            carry, y = loop.step(*map(_replaced, inputs, places, chosen))
            return [carry[leaf] for leaf in reals], [y[leaf] for leaf in scored]

        chosen = ([group[leaf] for leaf in own] for group, own in zip(inputs, places, strict=True))
        seeds = carried, [_item(cotangents[1][leaf], i) for leaf in scored]
        terms, carried, items = jax.vjp(step, *chosen)[1](seeds)
        sums = [total + term for total, term in zip(sums, terms, strict=True)]
        return (
            i - 1,
            sums,
            carried,
            [_with_item(*pair, i) for pair in zip(stacks, items, strict=True)],
        )

    def dense(leaf: int) -> Any:
        given = cotangents[0][leaf]
        return jnp.zeros_like(last[leaf]) if isinstance(given, SymbolicZero) else given

    sums = [
        jnp.zeros(constants[i].shape, jnp.promote_types(constants[i].dtype, "float32"))
        for i in places[0]
    ]
    start = count - 1, sums, list(map(dense, reals)), [jnp.zeros_like(xs[i]) for i in places[2]]
    _, sums, carried, stacks = lax.while_loop(lambda state: state[0] >= 0, iterate, start)
    sums = [total.astype(constants[i].dtype) for total, i in zip(sums, places[0], strict=True)]
    groups = zip((constants, last, xs), places, (sums, carried, stacks), strict=True)
    return tuple(_replaced([None] * len(group), own, found) for group, own, found in groups)


_run.defvjp(_run_forward, _run_backward, symbolic_zeros=True)


def _unless(finished: Any, kept: Any, new: Any) -> Any:
    """Keeps the rows that had finished. A cache goes on, since nothing reads those rows."""
    if _is_cache(new) or not finished.ndim or jnp.ndim(new) < finished.ndim:
        return new
    flags = finished.reshape(finished.shape + (1,) * (new.ndim - finished.ndim))
    return lax.select(jnp.broadcast_to(flags, new.shape), kept.astype(new.dtype), new)


def _prepared(f: Callable[..., Any], init: Any, xs: Any) -> Any:
    """Gives the caches the layers that the body uses, and each weakly typed number its dtype."""
    after = jax.eval_shape(lambda carry: f(carry, jax.tree.map(lambda x: x[0], xs))[0], init)
    if jax.tree.structure(init, _is_cache) != jax.tree.structure(after, _is_cache):
        raise TypeError(
            "the body of a scan must return a carry like the one that it gets, but "
            f"{jax.tree.structure(init, _is_cache)} became {jax.tree.structure(after, _is_cache)}"
        )

    def prepare(x: Any, like: Any) -> Any:
        if not _is_cache(x):
            return jnp.asarray(x, like.dtype) if jax.typeof(x).weak_type else jnp.asarray(x)
        empty = jax.tree.map(lambda part: jnp.zeros(part.shape, part.dtype), like)
        empty.layers |= x.layers
        return empty

    return jax.tree.map(prepare, init, after, is_leaf=_is_cache)


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: Any = None,
    *,
    until: Callable[[Any], Any] | None = None,
) -> tuple[Any, Any]:
    """As jax.lax.scan, but it ends once `until(carry)` is true, forward and backward.

    `until` gives a flag, or one for each row. A row that has finished keeps its carry and has zeros
    for y, as do all rows in steps that do not run. Each array of the carry and of y then begins
    with the flags' axes, or has fewer axes. The carry may hold a DecodeCache."""
    items, items_tree = jax.tree.flatten(jax.tree.map(jnp.asarray, xs))
    lengths = [x.shape[:1] for x in items] + ([] if length is None else [(length,)])
    if not lengths or not all(lengths):
        raise ValueError("scan needs a length, or arrays with an axis to run along")
    # JAX checks that they are equal, which tells pliant.jax.jit so too.
    (length,) = jax.eval_shape(lambda: jnp.stack([jnp.zeros(x) for x in lengths])[0]).shape
    init = _prepared(f, init, xs)

    def flags(carry: Any) -> Any:
        return jnp.asarray(False if until is None else until(carry), bool)

    carry, carry_tree = jax.tree.flatten((flags(init), init))
    appended: set[int] = set()

    def body(*leaves: Any) -> Any:
        finished, old = carry_tree.unflatten(leaves[: len(carry)])
        kept = jax.tree.map(lambda x: x, old)  # since the body changes its caches
        new, y = f(old, items_tree.unflatten(leaves[len(carry) :]))
        for before, after in zip(_caches(kept), _caches(new), strict=True):
            for layer, origin in zip(before.layers.values(), after.origins(), strict=False):
                if all(map(operator.is_, layer, origin)):
                    parts = id(layer.keys), id(layer.values)
                    appended.update(i for i, leaf in enumerate(leaves) if id(leaf) in parts)
        new = jax.tree.map(functools.partial(_unless, finished), kept, new, is_leaf=_is_cache)
        y = jax.tree.map(lambda y: _unless(finished, jnp.zeros_like(y), jnp.asarray(y)), y)
        return (finished | flags(new), new), y

    slices = [jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in items]
    closed, (_, y) = jax.make_jaxpr(body, return_shape=True)(*carry, *slices)
    constants = list(map(jnp.asarray, closed.consts))
    saved = [leaf for leaf in range(len(carry)) if leaf not in appended]
    carry, ys = _run(_Loop(closed.jaxpr, length, len(carry), saved), constants, carry, items)
    return carry_tree.unflatten(carry)[1], jax.tree.structure(y).unflatten(ys)
