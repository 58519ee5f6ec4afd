"""pliant.jax.nnx_jit: as flax.nnx.jit, under which modules and optimizers change in place."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax

from .._errors import UnsupportedError
from ._jit import Jit
from ._signature import Signature


@jax.tree_util.register_dataclass
@dataclass
class _Split:
    """Stands for one object of a call. All are split together, since they may share variables."""

    state: Any
    number: int = field(metadata={"static": True})
    graph: Any = field(metadata={"static": True})  # of all the objects; only the first has it
    is_donated: bool = field(metadata={"static": True})


def _is_split(x: Any) -> bool:
    return isinstance(x, _Split)


def _values(nnx: Any, state: Any) -> dict[Any, Any]:
    return {path: jax.tree.leaves(x) for path, x in nnx.to_flat_state(state)}


def _pure(nnx: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """The function over split objects. It also returns the variables that it has changed."""

    @functools.wraps(function)
    def pure(*args: Any, **kwargs: Any) -> Any:
        splits = [x for x in jax.tree.leaves((args, kwargs), _is_split) if _is_split(x)]
        if not splits:
            return function(*args, **kwargs), nnx.State({})
        state = nnx.State({x.number: x.state for x in splits})
        objects, before = nnx.merge(splits[0].graph, state, copy=True), _values(nnx, state)

        def merged(argument: Any) -> Any:
            if not any(map(_is_split, jax.tree.leaves(argument, _is_split))):
                return argument
            return jax.tree.map(
                lambda x: objects[x.number] if _is_split(x) else x, argument, is_leaf=_is_split
            )

        result = function(*map(merged, args), **{name: merged(x) for name, x in kwargs.items()})
        graph, state = nnx.split(objects)
        if graph != splits[0].graph:
            raise UnsupportedError(
                "nnx_jit follows changes to variables, but the function adds, removes or sets an "
                "attribute of a module; do that outside, or return the value"
            )
        after = _values(nnx, state)
        changed = [
            (path, x)
            for path, x in nnx.to_flat_state(state)
            if splits[path[0]].is_donated
            or list(map(id, after[path])) != list(map(id, before[path]))
        ]
        return result, nnx.from_flat_state(changed)

    return pure


def nnx_jit(fun: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """As flax.nnx.jit, and otherwise as `jit`: changes to the arguments' variables are kept."""
    from flax import nnx

    def is_object(x: Any) -> bool:
        return isinstance(x, nnx.Pytree | nnx.Variable)

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        signature = Signature(function, **options)
        jitted = Jit(_pure(nnx, function), signature)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            statics, args, kwargs = signature.split(args, kwargs)
            leaves, structure = jax.tree.flatten((args, kwargs), is_object)
            gifts = [
                signature.is_donated(place, args)
                for place, argument in signature.arguments(args, kwargs)
                for _ in jax.tree.leaves(argument, is_object)
            ]
            places = [place for place, leaf in enumerate(leaves) if is_object(leaf)]
            objects = [leaves[place] for place in places]
            graph, state = nnx.split(objects)
            for number, place in enumerate(places):
                own = state.get(number, {})
                leaves[place] = _Split(own, number, None if number else graph, gifts[place])
            given, named = statics.restore(*structure.unflatten(leaves))
            result, changed = jitted(*given, **named)
            nnx.update(objects, changed)
            return result

        vars(call).update(explain=jitted.explain, clear_cache=jitted.clear_cache)
        return call

    return decorate if fun is None else decorate(fun)
