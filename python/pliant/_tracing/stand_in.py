"""StandIn: the proxy that a traced function finds in place of an outside NumPy or JAX array."""

from __future__ import annotations

import copy
import functools
import operator
import sys
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from .._binding.interop import is_jax
from .array import Array

if TYPE_CHECKING:
    from .._outside.eager import Eager

IN_PLACE = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor"]
IN_PLACE += ["lshift", "rshift"]


class Unfollowable(BaseException):
    """The function must be traced with the arrays themselves."""


def mapped(function: Callable[[Any], Any], x: Any) -> Any:
    """Applies a function to all that the arguments of a call hold."""
    if type(x) in (tuple, list):
        return type(x)(mapped(function, item) for item in x)
    if type(x) is dict:
        return {key: mapped(function, item) for key, item in x.items()}
    if type(x) is slice:
        return slice(*mapped(function, (x.start, x.stop, x.step)))
    return function(x)


def leaves(x: Any) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, x)
    return found


def _call_method(name: str, array: Any, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(array, name)(*args, **kwargs)


def read_only(array: Any) -> Any:
    if not isinstance(array, np.ndarray):
        return array
    view = array.view()
    view.flags.writeable = False
    return view


def takes_stand_in(x: Any) -> bool:
    if issubclass(type(x), np.ndarray | np.floating):
        return not x.dtype.hasobject
    return is_jax(x) and not isinstance(x, sys.modules["jax"].core.Tracer)


def original(x: Any) -> Any:
    return x._array if type(x) is StandIn else x


class StandIn:
    """Acts as an array of NumPy or JAX, and tells the tape what is done with it. To another thread,
    and after the trace, it is merely that array."""

    __slots__ = ("__weakref__", "_array", "_cell", "_eager")
    __array_priority__ = 500

    def __init__(self, eager: Eager, cell: int, array: Any) -> None:
        for name, value in ("_eager", eager), ("_cell", cell), ("_array", array):
            object.__setattr__(self, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self._array)

    def _is_followed(self) -> bool:
        eager: Eager = self._eager
        if eager.tape and eager.thread != threading.get_ident():
            eager.tape.unrepeatable = f"another thread read {eager.tape.names[self._cell]}"
        return eager.is_recording

    def _run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_followed():
            return self._eager.run(function, args, kwargs)
        given, named = mapped(original, (args, kwargs))
        return function(*given, **named)

    def _traced(self) -> Array:
        from .operands import asarray  # late, since operands imports this module

        return asarray(self)

    def _method(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if any(type(x) is Array for x in leaves((args, kwargs))):
            return getattr(self._traced(), name)(*args, **kwargs)
        return self._run(functools.partial(_call_method, name), self, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # such as __array_interface__, which would hand out the memory
            raise AttributeError(name)
        if callable(getattr(self._array, name)):
            return functools.partial(self._method, name)
        found = self._run(operator.attrgetter(name), self)
        if name == "T" and type(found) is StandIn:
            self._eager._tape.operations[found._cell].optional = True
        return found

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_followed():
            raise Unfollowable
        setattr(self._array, name, value)

    def _memory(self) -> Any:
        if not self._is_followed():
            return self._array
        self._eager.expose(self._cell)
        return read_only(self._array if self._cell in self._eager.roots else copy.copy(self._array))

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(self._memory(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        if self._is_followed():
            raise Unfollowable
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._array.__dlpack_device__()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return copy.copy(self._memory()).__reduce_ex__(protocol)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(x, Array) for x in leaves((args, kwargs))):
            return NotImplemented
        if method == "at" and self._is_followed():  # ufunc.at ignores the read-only flag
            raise Unfollowable
        return self._run(ufunc if method == "__call__" else getattr(ufunc, method), *args, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if any(issubclass(kind, Array) for kind in types):
            return NotImplemented
        if not any(type(x) is StandIn for x in leaves((args, kwargs))):  # as in a deque
            raise Unfollowable
        return self._run(function, *args, **kwargs)

    def __getitem__(self, key: Any) -> Any:
        return self._method("__getitem__", key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._method("__setitem__", key, value)

    def __iter__(self) -> Iterator[Any]:
        items: list[Any] = self._run(list, self)
        return iter(items)

    def __repr__(self) -> str:
        return repr(self._array)  # a print is no reason to trace again

    def __str__(self) -> str:
        return str(self._array)

    def __format__(self, spec: str) -> Any:
        return self._run(format, self, spec) if spec else format(self._array)


def _forwarded(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args: self._run(function, self, *args)


def _operator(name: str, reflected: bool = False, in_place: bool = False) -> Callable[..., Any]:
    function = divmod if name == "divmod" else getattr(operator, f"__{'i' * in_place}{name}__")

    def apply(self: StandIn, other: Any) -> Any:
        if isinstance(other, Array):
            updates = in_place and isinstance(self._array, np.ndarray)
            return function(self._traced(), other) if updates else NotImplemented
        result = self._run(function, *((other, self) if reflected else (self, other)))
        return self if type(result) is StandIn and result._array is self._array else result

    return apply


for _name in (*IN_PLACE, "divmod", "lt", "le", "gt", "ge", "eq", "ne"):
    setattr(StandIn, f"__{_name}__", _operator(_name))
for _name in (*IN_PLACE, "divmod"):
    setattr(StandIn, f"__r{_name}__", _operator(_name, reflected=True))
for _name in IN_PLACE:
    setattr(StandIn, f"__i{_name}__", _operator(_name, in_place=True))
for _function in (
    *(abs, bool, int, float, complex, len, hash, round, copy.copy),
    *(operator.neg, operator.pos, operator.invert, operator.index, operator.contains),
):
    setattr(StandIn, f"__{_function.__name__}__", _forwarded(_function))
