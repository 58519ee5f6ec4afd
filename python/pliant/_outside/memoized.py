"""Functions under functools.lru_cache, which can return an object without running any code."""

from __future__ import annotations

import functools
import gc
import types
from collections.abc import Callable
from typing import Any

from .libraries import is_users


def is_memoized(x: Any) -> bool:
    return isinstance(x, functools._lru_cache_wrapper)


def takes_proxy(x: Any) -> bool:
    wrapped = x.__wrapped__ if is_memoized(x) else None
    return isinstance(wrapped, types.FunctionType) and is_users(wrapped)


def cached_results(function: Any) -> list[Any]:
    """All that a memoized function holds, which includes its results."""
    held = gc.get_referents(function)
    return [x for part in held for x in (part.values() if type(part) is dict else [part])]


def call_with_keywords(names: tuple[str, ...], function: Any, *arguments: Any) -> Any:
    """The last arguments are passed by these names."""
    count = len(arguments) - len(names)
    return function(*arguments[:count], **dict(zip(names, arguments[count:], strict=True)))


class Proxy:
    """Takes a memoized function's place during tracing, so that the tape can repeat its calls."""

    __slots__ = ("_call", "_function")

    def __init__(self, function: Any, call: Callable[[tuple[Any, ...], dict[str, Any]], Any]):
        self._function, self._call = function, call

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(args, kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._function, name)
