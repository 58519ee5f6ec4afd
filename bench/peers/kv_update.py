"""The kv-update workload: ids become keys, which are written into a cache at the next positions."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from ml_dtypes import bfloat16

import pliant

from .contest import (
    BACKEND,
    INDUCTOR,
    PLIANT,
    Contest,
    Entrant,
    Entry,
    Measure,
    Settings,
    Target,
    Timings,
    pytorch_entrants,
    repeat,
)
from .models import pliant_compiles

VOCABULARY, WIDTH, HEADS, HEAD_SIZE, PROMPT, STEPS = 50000, 5120, 8, 128, 1024, 32
CAPACITY = PROMPT + STEPS
DTYPES = {"f32": np.float32, "bf16": bfloat16}
FACTORS = {"f32": (1.1, 1.5), "bf16": (1.3, 2.5)}


def arrays(weights: str) -> tuple[Any, Any, Any]:
    """The table, the projection and the cache. Rows repeat only at different offsets."""
    noise = (0.1 * np.random.default_rng(0).standard_normal(1_000_003)).astype(DTYPES[weights])
    table = np.resize(noise, (VOCABULARY, WIDTH))
    projection = np.resize(noise[::-1], (HEADS * HEAD_SIZE, WIDTH))
    return table, projection, np.zeros((1, HEADS, CAPACITY, HEAD_SIZE), noise.dtype)


def entry(update: Callable[..., Any], convert: Callable[[Any], Any], cache: Any) -> Entry:
    """`update(ids, seen)` writes to memory that the NumPy array `cache` shares."""
    ids = np.arange(CAPACITY)[None] * 7919 % VOCABULARY
    prompt = convert(ids[:, :PROMPT].copy())
    singles = [convert(np.array([[token]])) for token in ids[0, PROMPT:]]

    def prefill() -> Any:
        return update(prompt, 0)

    def steps() -> Any:
        seen = PROMPT
        for token in singles:
            seen, positions, offset = update(token, seen)
        return [seen, int(positions[0]), offset]

    def outputs() -> dict[str, Any]:
        seen, positions, offset = prefill()
        numbers = [seen, offset, *positions.tolist(), *steps()]
        assert numbers == [PROMPT, 0, *range(PROMPT), CAPACITY, CAPACITY - 1, 0]
        return {"prompt": cache[:, :, :PROMPT], "steps": cache[:, :, PROMPT:]}

    def timings(measure: str) -> Timings:
        return repeat(prefill if measure == "prefill" else steps, 0.4)

    return Entry(outputs, timings)


def with_pliant(weights: str) -> Entry:
    table, projection, cache = arrays(weights)
    store = pliant.Store({"table": table, "projection": projection})

    @pliant.jit(strict=True)
    def update(ids: Any, seen: int, cache: Any) -> Any:
        n = ids.shape[1]
        keys = store["table"][ids] @ store["projection"].T
        positions = pliant.arange(seen, seen + n)
        cache[:, :, positions] = keys.reshape(1, n, HEADS, HEAD_SIZE).transpose(0, 2, 1, 3)
        return seen + n, positions, max(seen - CAPACITY + 1, 0)

    found = entry(lambda ids, seen: update(ids, seen, cache), np.asarray, cache)
    return replace(found, compiles=pliant_compiles)


def with_pytorch(weights: str, backend: str | None, **settings: Any) -> Entry:
    import torch

    from . import pytorch

    given = arrays(weights)
    dtype = pytorch.DTYPES[weights]
    table, projection, cache = (torch.from_numpy(x.view(np.uint8)).view(dtype) for x in given)

    def update(ids: Any, seen: int) -> Any:
        n = ids.shape[1]
        keys = torch.nn.functional.linear(torch.nn.functional.embedding(ids, table), projection)
        positions = torch.arange(seen, seen + n)
        cache.index_copy_(2, positions, keys.view(1, n, HEADS, HEAD_SIZE).transpose(1, 2))
        return seen + n, positions, max(seen - CAPACITY + 1, 0)

    found = entry(pytorch.compiled(update, backend, **settings), torch.from_numpy, given[2])
    return replace(found, compiles=pytorch.graphs, version=pytorch.VERSION)


def contests(settings: Settings) -> Iterator[Contest]:
    entrants = [Entrant(PLIANT, "pliant", "kv_update.with_pliant")]
    entrants += pytorch_entrants("kv_update.with_pytorch")
    packed = {"backend": "pliant", "options": {"constant": ["projection"]}}
    entrants.append(Entrant(f"{BACKEND}, packed", "backend", "kv_update.with_pytorch", packed))
    for weights in (name for name in settings.weights or DTYPES if name in DTYPES):
        prefill, step = (Target(factor, [INDUCTOR]) for factor in FACTORS[weights])
        yield Contest(
            f"kv-update, {weights}",
            entrants,
            [Measure("prefill", "ms", 1, [prefill]), Measure("step", "us", STEPS, [step])],
            tolerance=1e-5 if weights == "f32" else 5e-3,
            arguments={"weights": weights},
            first_call=[Target(10, [INDUCTOR])],
        )
