"""Python forces a bool inside max and min, and an int from len. While a function is traced, those
names in its module stand for versions that keep symbols, and that otherwise do the same."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

from ._elementwise import SYMBOLIC_BUILTINS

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
    is_ours = namespace.get("__package__") == __package__
    with _rebound({} if is_ours else namespace):
        return function(*args, **kwargs)
