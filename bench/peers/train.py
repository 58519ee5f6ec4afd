"""The train workload, and fine-tuning: AdamW on batches of eight rows, of log-normal lengths."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import pliant

from .contest import (
    EAGER,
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
    seconds_for,
)
from .models import make_once, model_folder, pliant_compiles, random_ids

ROWS, EPOCH_BATCHES, FINE_TUNING_BATCHES, LEARNING_RATE, RANK = 8, 40, 3, 5e-5, 8
SORTED, JAX_PADDED, JAX_BUCKETS = "PyTorch eager, sorted", "JAX", "JAX, power-of-two buckets"
AUTOCAST = "PyTorch bf16, sorted"
KINDS = {"full": "full", "lora": "LoRA"}
# Adam's first update moves each weight by the rate. Weights start as bf16, so mixed precision would
# round away part of a rate that is no multiple of their spacing. An adapter needs a larger rate,
# for the loss to fall by more than bf16's noise.
FINE_TUNING_RATES = {"full": 2**-12, "lora": 2**-9}
# These apply to a batch's loss and to its fall after an update, a small difference of two losses.
# bf16 moves a gradient by a few percent, and rounding the weights to 4 bits by tens of percent.
TOLERANCES = {"f32": 2e-3, "bf16": 0.05, "quantised": 0.3}

Rows = list[list[int]]

SORTED_F32 = Entrant(SORTED, "eager", "train_torch.enter", {"backend": None, "sort": True})
SORTED_BF16 = Entrant(
    AUTOCAST,
    "autocast",
    "train_torch.enter",
    SORTED_F32.arguments | {"mixed": True},
    stoppable=True,
)


def lengths(batches: int) -> list[int]:
    drawn = np.random.default_rng(0).lognormal(4.2, 0.7, batches * ROWS)
    return [int(length) for length in drawn.clip(2, 512)]


def records(folder: Path, batches: int) -> Rows:
    return [random_ids(folder, length, row) for row, length in enumerate(lengths(batches))]


def batched(rows: Rows) -> list[Rows]:
    return [rows[first : first + ROWS] for first in range(0, len(rows), ROWS)]


def entry(train: Callable[[Rows], list[float]], rows: Rows, sort: bool = False) -> Entry:
    """`train` gives each batch's loss. The check trains on one batch twice, since the fall in its
    loss depends on the gradients and the update."""

    def outputs() -> dict[str, list[float]]:
        losses = train(rows[:ROWS] * 2)
        return {"loss": losses[:1], "fall": [losses[0] - losses[1]]}

    def timings(_measure: str) -> Timings:
        ordered = sorted(rows, key=len) if sort else rows
        while True:
            yield seconds_for(lambda: train(ordered))

    return Entry(outputs, timings)


def with_pliant(
    folder: Path, adapter: Path | None, batches: int, weights: str, rate: float = LEARNING_RATE
) -> Entry:
    """bf16 stands for mixed precision."""
    model = pliant.lm.load(folder, weights=weights, compute="bf16" if weights == "bf16" else "auto")
    if adapter:
        model.load_adapter(adapter)
    trainer = model.trainer(learning_rate=rate)

    def train(rows: Rows) -> list[float]:
        return [trainer.step(batch).loss for batch in batched(rows)]

    return replace(entry(train, records(folder, batches)), compiles=pliant_compiles)


def adapter_for(folder: Path) -> Path:
    def save(path: Path) -> None:
        model = pliant.lm.load(folder)
        model.add_adapter(RANK)
        model.save(path)

    return make_once(folder.parent / "adapter", save)


def measure(batches: int, targets: list[Target]) -> Measure:
    return Measure(f"{batches} batches", "tokens/s", sum(lengths(batches)), targets)


def ours(name: str, weights: str) -> Entrant:
    return Entrant(name, "pliant", "train.with_pliant", {"weights": weights})


def contests(settings: Settings) -> Iterator[Contest]:
    entrants = [ours(PLIANT, "f32"), *pytorch_entrants("train_torch.enter", slow=True)]
    entrants += [
        SORTED_F32,
        Entrant(JAX_PADDED, "jax-padded", "train_jax.enter", {"buckets": False}, slow=True),
        Entrant(JAX_BUCKETS, "jax", "train_jax.enter", {"buckets": True}, slow=True),
    ]
    targets = [Target(3, [EAGER, INDUCTOR, JAX_PADDED, JAX_BUCKETS]), Target(1.5, [SORTED])]
    folder = model_folder(settings.files, "small")
    arguments = {"folder": folder, "adapter": None, "batches": EPOCH_BATCHES}
    measures, memory = [measure(EPOCH_BATCHES, targets)], [Target(4, [EAGER, SORTED])]
    yield Contest("train", entrants, measures, TOLERANCES["f32"], arguments, memory=memory)


def fine_tuning_contests(settings: Settings) -> Iterator[Contest]:
    """Mixed precision races PyTorch in f32 too, which is the faster on a CPU with no bf16. With
    quantised weights Pliant has no peer, and runs beside its own LoRA in bf16."""
    folder = model_folder(settings.files, settings.shape)
    chosen = settings.weights or ["bf16", "int4"]
    for kind in [key for key in settings.only if key in KINDS] or KINDS:
        adapter = adapter_for(folder) if kind == "lora" else None
        arguments: dict[str, Any] = {
            "folder": folder,
            "adapter": adapter,
            "batches": FINE_TUNING_BATCHES,
        }
        arguments["rate"] = FINE_TUNING_RATES[kind]
        quantised = [
            replace(ours(f"{PLIANT} {weights}", weights), tolerance=TOLERANCES["quantised"])
            for weights in ("int8", "int4")
            if adapter and weights in chosen
        ]
        lineups = {"f32": [ours(PLIANT, "f32"), SORTED_F32]} if "f32" in chosen else {}
        if "bf16" in chosen:
            lineups["bf16"] = [ours(PLIANT, "bf16"), *quantised, SORTED_F32, SORTED_BF16]
        elif quantised:
            lineups["quantised"] = quantised
        for weights, entrants in lineups.items():
            factor = 1.5 if weights == "f32" else 4 if settings.matrix_unit else 2
            name = f"fine-tune, {settings.shape}, {weights}, {KINDS[kind]}"
            measures = [measure(FINE_TUNING_BATCHES, [Target(factor)])]
            yield Contest(name, entrants, measures, TOLERANCES[weights], arguments)
