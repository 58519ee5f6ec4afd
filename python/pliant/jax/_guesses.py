"""First guesses at the axes, from the arguments alone. A wrong one costs time and never changes a
result: an axis that turns out to differ becomes a symbol, with one more compile."""

import collections
import re
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ._arrays import is_real

_PACKAGES = "flax.nnx", "optax", "equinox"
_NAMES = frozenset(
    {"params", "parameters", "batch_stats", "opt_state", "kernel", "embedding"}
)  # fmt: skip
_MANY, _LAYERS = 6, 3


def _holds_parameters(node: Any) -> bool:
    return any(kind.__module__.startswith(_PACKAGES) for kind in type(node).__mro__)


def _key_name(key: Any) -> Any:
    return getattr(key, "key", getattr(key, "name", None))


def parameter_flags(name: str, argument: Any) -> Iterator[bool]:
    """For each leaf of an argument, whether it is a parameter or an optimizer's state.

    Flax and Optax show that by their names and types. So does a tree of many float arrays that have
    no batch axis in common."""
    arrays = [x for x in jax.tree.leaves(argument) if jnp.ndim(x) and is_real(x)]
    unbatched = len(arrays) >= _MANY and len({jnp.shape(x)[0] for x in arrays}) > 1
    for path, node in jax.tree.leaves_with_path(argument, is_leaf=_holds_parameters):
        is_named = not _NAMES.isdisjoint([name, *map(_key_name, path)])
        for leaf in jax.tree.leaves(node):
            yield _holds_parameters(node) or ((is_named or unbatched) and is_real(leaf))


def repeated_leaves(paths: Sequence[str], shapes: Sequence[Any]) -> Iterator[list[int]]:
    """Leaves of one shape whose paths differ only in numbers, as in each layer's cache. To find
    that they agree would take a trace for each of their axes."""
    groups = collections.defaultdict[Any, list[int]](list)
    for leaf, (path, shape) in enumerate(zip(paths, shapes, strict=True)):
        name, rest = re.split(r"(?=[.\[]|$)", path, maxsplit=1)
        groups[name, re.sub(r"\d+", "", rest), shape].append(leaf)
    return (group for group in groups.values() if len(group) >= _LAYERS)
