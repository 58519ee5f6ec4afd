"""Random numbers from explicit keys. A key is an int, or an integer array, and the same key always
gives the same numbers."""

from __future__ import annotations

from typing import Any

from ._numpy.elementwise import elementwise
from ._tracing.array import Array, sizes_of
from ._tracing.operands import apply, asarray, optional_value

__all__ = ["categorical", "fold_in", "normal", "uniform"]


def fold_in(key: Any, counter: Any) -> Array:
    """A new key for each pair: 64 random bits."""
    return elementwise("random_bits", asarray(key, "i64"), counter)


def _draw(op: str, key: Any, shape: Any, counter: Any, dtype: Any) -> Array:
    return asarray(apply(op, optional_value(key), optional_value(counter), sizes_of(shape)), dtype)


def uniform(key: Any, shape: Any = (), *, counter: Any = 0) -> Array:
    """f32 in [0, 1). Element i depends on `key` and `counter + i` alone."""
    return _draw("random_uniform", key, shape, counter, "f32")


def normal(key: Any, shape: Any = (), dtype: Any = "f32", *, counter: Any = 0) -> Array:
    """Standard normal. Element i depends on `key` and `counter + i` alone."""
    return _draw("random_normal", key, shape, counter, dtype)


def categorical(
    key: Any,
    logits: Any,
    *,
    temperature: Any = None,
    top_k: Any = None,
    top_p: Any = None,
    min_p: Any = None,
    typical_p: Any = None,
) -> Array:
    """An index into the last axis, drawn with the probabilities softmax(logits / temperature).

    The key and each option are scalars, or have an entry for each row. A temperature of 0 is
    greedy, and a top_k of 0 keeps all. The options apply in the order that they are listed.
    """
    given = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    given |= {"min_p": min_p, "typical_p": typical_p}
    options = {name: optional_value(x) for name, x in given.items()}
    return apply("sample", asarray(logits).value, optional_value(key), options)
