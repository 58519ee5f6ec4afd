"""What a trace asks about its symbolic dimensions.

JAX answers `n == 1` with False unless it is always true. JAX's core is written for that, but a
user's `if` would silently take the wrong branch. So outside JAX, `==` gets the example's answer
and leaves a guard. Inside JAX, an equality that the example has is noted, as it may explain the
error that follows. Dimensions of any other scope, such as jax.export's, behave as before."""

from __future__ import annotations

import contextlib
import numbers
import operator
import sys
from collections.abc import Callable, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.errors import InconclusiveDimensionOperation

from . import _private
from ._formulas import evaluate

Site = tuple[CodeType, int]
_OURS = "jax", "jaxlib", "pliant"
_BRANCHING = "array_equal", "cov"  # of jax.numpy, whose results depend on the answer
_RELATIONS = {"==": operator.eq, "!=": operator.ne, ">=": operator.ge}


class Guard(NamedTuple):
    """`formula relation 0`."""

    formula: str
    relation: str

    def holds(self, sizes: dict[str, int]) -> bool:
        try:
            return bool(_RELATIONS[self.relation](evaluate(self.formula, sizes), 0))
        except ZeroDivisionError:
            return False

    def __str__(self) -> str:
        return f"{self.formula} {self.relation} 0"


class Scope(jax.export.SymbolicScope):  # type: ignore[misc]
    """The dimensions of one attempt to trace, with the sizes that they have in the example."""

    def __init__(self, constraints: Sequence[str], example: dict[str, int]) -> None:
        self.is_open, self.example = False, example
        self.hashes: dict[int, int] = {}
        super().__init__(tuple(constraints))
        self.guards: dict[Guard, None] = {}
        self.denied: tuple[Site, str] | None = None  # the latest, and its difference
        self.undecided: tuple[BaseException, str] | None = None  # and what is >= 0 in the example


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


def is_users(frame: FrameType) -> bool:
    """Flax and Optax count as the user's, since they were not written for symbolic dimensions."""
    return _package(frame) not in _OURS and _package(frame) not in sys.stdlib_module_names


def _asker(frame: FrameType) -> FrameType:
    """Python's own library asks on behalf of its caller, as does a ShapeDtypeStruct's `==`."""
    while frame.f_back and (
        _package(frame) in sys.stdlib_module_names
        or (frame.f_code.co_name in ("__eq__", "__ne__") and not is_users(frame))
    ):
        frame = frame.f_back
    return frame


def _is_watched(dim: Any, other: Any = 0) -> bool:
    scope = dim.scope
    if type(scope) is not Scope or not scope.is_open:
        return False
    return other.scope is scope if type(other) is _Dim else isinstance(other, numbers.Integral)


def _is_equal(dim: Any, other: Any, caller: FrameType) -> bool:
    if _equal(dim, other):
        return True
    if isinstance(other, float) and other.is_integer():
        other = int(other)
    if not _is_watched(dim, other):
        return False
    scope, difference = dim.scope, dim - other
    if type(difference) is not _Dim:
        return False
    formula = str(difference)
    answer = bool(evaluate(formula, scope.example) == 0)
    if is_users(_asker(caller)) or caller.f_code.co_name in _BRANCHING:
        scope.guards[Guard(formula, "==" if answer else "!=")] = None
        return answer
    if answer:
        while caller.f_back and not is_users(caller):
            caller = caller.f_back
        scope.denied = (caller.f_code, caller.f_lineno), formula
    return False


def _equality(is_wanted: bool) -> Callable[[Any, Any], Any]:
    def compare(dim: Any, other: Any) -> Any:
        caller = sys._getframe(1)
        is_array = isinstance(other, jax.Array | np.ndarray)
        if is_array and _is_watched(dim) and is_users(_asker(caller)):
            return (jnp.equal if is_wanted else jnp.not_equal)(dim, other)
        return _is_equal(dim, other, caller) == is_wanted

    return compare


def _power_of(dim: Any, base: Any, modulo: Any = None) -> Any:
    if isinstance(base, int) and _is_watched(dim):
        raise InconclusiveDimensionOperation(f"{base} ** {dim} would overflow JAX's integers")
    return _power(dim, base, modulo)


def _ordering(name: str, sign: int, strict: int) -> Callable[[Any, Any], bool]:
    """The comparison is `sign * (dim - other) - strict >= 0`."""
    original = getattr(_Dim, name)

    def compare(dim: Any, other: Any) -> bool:
        try:
            return bool(original(dim, other))
        except InconclusiveDimensionOperation as error:
            if _is_watched(dim, other):
                margin = sign * (dim - other) - strict
                holds = evaluate(str(margin), dim.scope.example) >= 0
                dim.scope.undecided = error, str(margin if holds else -margin - 1)
            raise

    return compare


def _hash_of(dim: Any) -> int:
    """Dimensions that the example has equal hash alike, so that JAX's sets of them ask too."""
    scope, plain = dim.scope, int(_hash(dim))
    if type(scope) is not Scope:
        return plain
    # A user's set or dict would miss the size that it holds. Flax hashes shapes only to cache.
    asker = _asker(sys._getframe(1))
    if scope.is_open and is_users(asker) and _package(asker) != "flax":
        raise InconclusiveDimensionOperation(f"the size {dim} is looked up in a set or a dict")
    if plain not in scope.hashes:
        scope.hashes[plain] = plain  # in case it divides by zero
        with contextlib.suppress(ZeroDivisionError):
            scope.hashes[plain] = hash((scope, evaluate(str(dim), scope.example)))
    return int(scope.hashes[plain])


_Dim: Any = type(jax.export.symbolic_shape("n")[0])
_equal, _hash, _power = _Dim.__eq__, _Dim.__hash__, _Dim.__rpow__
_Dim.__eq__, _Dim.__ne__, _Dim.__rpow__ = _equality(True), _equality(False), _power_of
_Dim.__bool__ = lambda dim: not (_is_watched(dim) and _is_equal(dim, 0, sys._getframe(1)))
_Dim.__hash__ = _hash_of
_Dim.__ge__, _Dim.__gt__ = _ordering("__ge__", 1, 0), _ordering("__gt__", 1, 1)
_Dim.__le__, _Dim.__lt__ = _ordering("__le__", -1, 0), _ordering("__lt__", -1, 1)
_private.allow_symbolic_padding(lambda x: type(x) is _Dim and _is_watched(x))
