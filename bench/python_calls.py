"""The cost of a warm call from Python, beside the same function run eagerly."""

import timeit
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import pliant

CALLS = 20_000


def increment(x: Any) -> Any:
    return x + 1


def append(x: Any, seen: int, cache: Any) -> tuple[Any, int, int]:
    cache[seen : seen + len(x)] = x * 2
    return cache, seen + len(x), max(seen - 3, 0)


def microseconds(function: Callable[..., Any], arguments: tuple[Any, ...]) -> float:
    function(*arguments)
    return min(timeit.repeat(lambda: function(*arguments), number=CALLS, repeat=9)) / CALLS * 1e6


if __name__ == "__main__":
    print(f"{'us a call':18} {'pliant':>7} {'eager':>7}")
    libraries: list[Any] = [np, torch]
    for library in libraries:
        x, cache = library.ones(4), library.zeros(16)
        cases: list[tuple[Any, tuple[Any, ...]]] = [(increment, (x,)), (append, (x, 1, cache))]
        for function, arguments in cases:
            ours, eager = (microseconds(f, arguments) for f in (pliant.jit(function), function))
            print(f"{library.__name__:6} {function.__name__:11} {ours:7.2f} {eager:7.2f}")
