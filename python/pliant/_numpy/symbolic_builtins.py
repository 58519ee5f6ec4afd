"""Versions of max, min and len that keep sizes symbolic. Python's own force a bool or an int, so
these replace them in a function's module while it is traced."""

from __future__ import annotations

import builtins
import contextlib
import functools
import inspect
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

from .._tracing.array import Array, is_number
from .._tracing.numbers import refuse_unless
from .._tracing.operands import apply, plain
from .elementwise import elementwise, is_real, isnan, maximum, minimum, where


def _first_extreme(op: str, x: Array) -> Array:
    """Python starts from the first item, and passes over any later NaN."""
    refuse_unless(x.shape[0] > 0, ValueError, f"{op} of nothing")
    return apply(f"a{op}", (where(isnan(x), x[0], x) if is_real(x) else x).value, 0)


def _extreme(builtin: Callable[..., Any], op: str, beats: str) -> Callable[..., Any]:
    def function(*args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs:
            if isinstance(args[0], Array) and args[0].ndim == 1:
                return _first_extreme(op, args[0])
            args = (list(args[0]),)
        items = [] if kwargs else [plain(x) for x in (args[0] if len(args) == 1 else args)]
        scalars = all(is_number(x) or (isinstance(x, Array) and x.ndim == 0) for x in items)
        if not (scalars and any(isinstance(x, Array) for x in items)):
            return builtin(*args, **kwargs)
        best = items[0]
        for item in items[1:]:
            if is_real(item) or is_real(best):  # Python keeps the first of two that NaN is among
                best = where(elementwise(beats, item, best), item, best)
            else:
                best = (maximum if op == "max" else minimum)(best, item)
        return best

    return function


def _length(x: Any) -> Any:
    return x.shape[0] if isinstance(x, Array) and x.ndim else builtins.len(x)


SYMBOLIC_BUILTINS: dict[str, Callable[..., Any]] = {
    "max": _extreme(builtins.max, "max", "gt"),
    "min": _extreme(builtins.min, "min", "lt"),
    "len": _length,
}


_lock = threading.RLock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)
_users: dict[int, int] = {}  # for each namespace, how many tracings are in it


def namespace_of(function: Any) -> dict[str, Any]:
    function = inspect.unwrap(function)
    if isinstance(function, functools.partial):
        return namespace_of(function.func)
    found = getattr(function, "__globals__", None)
    return found or getattr(type(function).__call__, "__globals__", {})


@contextlib.contextmanager
def _rebound(namespace: dict[str, Any]) -> Iterator[None]:
    key = id(namespace)
    with _lock:
        _users[key] = _users.get(key, 0) + 1
    try:
        for name, function in SYMBOLIC_BUILTINS.items():
            namespace.setdefault(name, function)
        yield
    finally:
        with _lock:
            _users[key] -= 1
            if not _users[key]:
                del _users[key]
                for name, function in SYMBOLIC_BUILTINS.items():
                    if namespace.get(name) is function:
                        del namespace[name]


def call_traced(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    namespace = namespace_of(function)
    is_ours = namespace.get("__name__", "").partition(".")[0] == "pliant"
    with _rebound({} if is_ours else namespace):
        return function(*args, **kwargs)
