"""One train state, any number of compiled steps.

A small network learns to remove a distortion from sensor traces of many lengths. It is trained
three times: padded to 8 buckets, padded to the largest alone, and with no buckets.
"""

from typing import Any

import numpy as np

import pliant
from pliant import nn

CHANNELS, WIDTH, ROWS, LONGEST, STEPS = 16, 512, 8, 800, 16


def restoration_loss(layers: list[nn.Linear], clean: Any, real: Any) -> tuple[Any, Any]:
    """The squared error summed over the real samples of each trace, and their number."""
    h = pliant.tanh(clean)  # what the sensor reports
    h = layers[2](nn.gelu(layers[1](nn.gelu(layers[0](h)))))
    return pliant.where(real, ((h - clean) ** 2).mean(-1), 0).sum(), real.sum()


def train(title: str, bucket_count: int) -> tuple[list[float], int, int]:
    rng = np.random.default_rng(1)
    lengths = rng.integers(1, LONGEST, STEPS).tolist()
    buckets = pliant.choose_buckets(lengths, bucket_count) if bucket_count else None
    sizes = [(CHANNELS, WIDTH), (WIDTH, WIDTH), (WIDTH, CHANNELS)]
    state = pliant.TrainState(
        [nn.Linear.create(inputs, outputs, rng, bias=False) for inputs, outputs in sizes],
        pliant.optim.AdamW(1e-3),
        cache=pliant.StepCache(per_shape=buckets is not None),
    )

    losses = []
    for longest in lengths:
        rows = [longest - longest * row // (4 * ROWS) for row in range(ROWS)]
        traces = [rng.uniform(-1, 1, (n, CHANNELS)).astype(np.float32) for n in rows]
        size = pliant.bucket_for(buckets, longest) if buckets else longest
        losses.append(state.step(restoration_loss, *pliant.pad_records(traces, [ROWS, size])).loss)

    programs, held = state.cache.info["programs"], state.info["bytes"]
    print(f"{title:11} {programs:8} {held / 1e6:6.1f} MB   {losses[0]:.4f} to {losses[-1]:.4f}")
    return losses, programs, held


def main() -> None:
    print("            compiles     state   loss")
    many, one, none = train("8 buckets", 8), train("1 bucket", 1), train("no buckets", 0)
    assert (many[1], one[1], none[1]) == (8, 1, 1), "a compile for each bucket, or one for all"
    assert many[2] == one[2] == none[2], "one copy of the state"
    assert many[0][-1] < many[0][0] / 4, "the loss falls"
    np.testing.assert_allclose([many[0], one[0]], [none[0], none[0]], rtol=1e-4)


if __name__ == "__main__":
    main()
