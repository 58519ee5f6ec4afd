"""The cost of a warm call from Python: of a trivial function, and of one that updates a cache."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import pliant

from .contest import PLIANT, Contest, Entrant, Entry, Measure, Settings, pytorch_entrants, repeat
from .models import pliant_compiles


def increment(x: Any) -> Any:
    return x + 1


def append(x: Any, seen: int, cache: Any) -> tuple[Any, int, int]:
    cache[seen : seen + len(x)] = x * 2
    return cache, seen + len(x), max(seen - 3, 0)


def entry(wrap: Any, library: Any) -> Entry:
    x, cache = library.arange(4, dtype=library.float32), library.zeros(16, dtype=library.float32)
    calls = {"increment": partial(wrap(increment), x), "append": partial(wrap(append), x, 1, cache)}

    def outputs() -> dict[str, Any]:
        _, *numbers = calls["append"]()
        return {"sum": calls["increment"]().tolist(), "cache": cache.tolist(), "numbers": numbers}

    return Entry(outputs, lambda name: repeat(calls[name]))


def with_pliant() -> Entry:
    return replace(entry(pliant.jit, np), compiles=pliant_compiles)


def with_pliant_on_tensors() -> Entry:
    import torch

    return replace(entry(pliant.jit, torch), compiles=pliant_compiles)


def with_pytorch(backend: str | None) -> Entry:
    import torch

    from . import pytorch

    found = entry(partial(pytorch.compiled, backend=backend), torch)
    return replace(found, compiles=pytorch.graphs, version=pytorch.VERSION)


def contests(_settings: Settings) -> Iterator[Contest]:
    entrants = [
        Entrant(PLIANT, "pliant", "overhead.with_pliant"),
        Entrant(f"{PLIANT}, on PyTorch's tensors", "eager", "overhead.with_pliant_on_tensors"),
        *pytorch_entrants("overhead.with_pytorch"),
    ]
    yield Contest("overhead", entrants, [Measure("increment", "us"), Measure("append", "us")], 0)
