"""A KV cache update that is compiled once and then runs at every length.

Token ids index an embedding table, a projection turns them into keys, and the keys are written into
a cache at the next positions: first a prompt of 1024 tokens, then one token at a time.
"""

from typing import Any

import numpy as np
from ml_dtypes import bfloat16

import pliant

VOCABULARY, WIDTH, HEADS, HEAD_SIZE, CAPACITY, PROMPT = 50000, 5120, 8, 128, 1056, 1024

weights = pliant.Store()
weights.zeros("table", [VOCABULARY, WIDTH], "bf16")
weights.zeros("projection", [HEADS * HEAD_SIZE, WIDTH], "bf16")


@pliant.jit
def draw_weights() -> None:
    for key, name in enumerate(weights):
        weights[name] = 0.1 * pliant.random.normal(key, weights[name].shape)


@pliant.jit(strict=True)
def update(ids: Any, seen: int, cache: Any) -> tuple[int, Any, int, Any]:
    n = ids.shape[1]
    keys = weights["table"][ids] @ weights["projection"].T
    keys = keys.reshape(1, n, HEADS, HEAD_SIZE).transpose(0, 2, 1, 3)
    positions = pliant.arange(seen, seen + n)
    cache[:, :, positions] = keys
    return seen + n, positions, max(seen - CAPACITY + 1, 0), keys


def main() -> None:
    draw_weights()
    cache, seen = np.zeros((1, HEADS, CAPACITY, HEAD_SIZE), bfloat16), 0
    tokens = np.arange(CAPACITY + 1)[None] * 7919 % VOCABULARY
    written = []
    for n in [PROMPT] + [1] * (CAPACITY - PROMPT):
        seen, positions, offset, keys = update(tokens[:, seen : seen + n], seen, cache)
        assert positions.tolist() == list(range(seen - n, seen)) and offset == 0
        written.append(keys)

    refusal = None
    try:
        update(tokens[:, seen:], seen, cache)
    except pliant.ArgumentError as error:
        refusal = error
    assert refusal and cache.any() and (cache == np.concatenate(written, axis=2)).all()
    assert update.stats.compiles == 1
    print(update.explain())
    print(f"One token too many is refused: {refusal}")


if __name__ == "__main__":
    main()
