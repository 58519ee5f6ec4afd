"""The train workload, and fine-tuning: AdamW on batches of eight rows, of log-normal lengths."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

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
from .models import made, model_folder, pliant_compiles, random_ids

ROWS, EPOCH_BATCHES, FINE_TUNING_BATCHES, LEARNING_RATE, RANK = 8, 40, 3, 5e-5, 8
SORTED, JAX_PADDED, JAX_BUCKETS = "PyTorch eager, sorted", "JAX", "JAX, power-of-two buckets"

Rows = list[list[int]]


def lengths(batches: int) -> list[int]:
    drawn = np.random.default_rng(0).lognormal(4.2, 0.7, batches * ROWS)
    return [int(length) for length in drawn.clip(2, 512)]


def records(folder: Path, batches: int) -> Rows:
    return [random_ids(folder, length, row) for row, length in enumerate(lengths(batches))]


def batched(rows: Rows) -> list[Rows]:
    return [rows[first : first + ROWS] for first in range(0, len(rows), ROWS)]


def entry(train: Callable[[Rows], list[float]], rows: Rows, sort: bool = False) -> Entry:
    """`train` gives each batch's loss. One batch is checked twice over, since the fall of its loss
    shows the gradients and the update."""

    def outputs() -> dict[str, list[float]]:
        losses = train(rows[:ROWS] * 2)
        return {"loss": losses[:1], "fall": [losses[0] - losses[1]]}

    def timings(_measure: str) -> Timings:
        ordered = sorted(rows, key=len) if sort else rows
        while True:
            yield seconds_for(lambda: train(ordered))

    return Entry(outputs, timings)


def with_pliant(folder: Path, adapter: Path | None, batches: int) -> Entry:
    model, rows = pliant.lm.load(folder, weights="f32"), records(folder, batches)
    if adapter:
        model.load_adapter(adapter)

    compiles_of_a_run: list[int] = []

    def train(rows: Rows) -> list[float]:
        losses: list[float] = []
        before = pliant_compiles()
        model.train(
            rows,
            batch_size=ROWS,
            shuffle=False,
            learning_rate=LEARNING_RATE,
            on_step=lambda step: losses.append(step.loss),
        )
        compiles_of_a_run.append(pliant_compiles() - before)
        return losses

    def timings(_measure: str) -> Timings:
        """Each call of `train` compiles its own step, which no peer's time includes."""
        while True:
            before = pliant.stats()["compile_seconds"]
            seconds = seconds_for(lambda: train(rows))
            yield seconds - (pliant.stats()["compile_seconds"] - before)

    return replace(entry(train, rows), timings=timings, compiles=lambda: max(compiles_of_a_run))


def contest(
    name: str, peers: list[Entrant], targets: list[Target], batches: int, **arguments: Path | None
) -> Contest:
    measure = Measure(f"{batches} batches", "tokens/s", sum(lengths(batches)), targets)
    entrants = [Entrant(PLIANT, "pliant", "train.with_pliant"), *peers]
    return Contest(name, entrants, [measure], 2e-3, arguments | {"batches": batches})


def contests(settings: Settings) -> Iterator[Contest]:
    peers = pytorch_entrants("train_torch.enter", slow=True)
    peers += [
        Entrant(SORTED, "eager", "train_torch.enter", {"backend": None, "sort": True}),
        Entrant(JAX_PADDED, "jax-padded", "train_jax.enter", {"buckets": False}, slow=True),
        Entrant(JAX_BUCKETS, "jax", "train_jax.enter", {"buckets": True}, slow=True),
    ]
    targets = [Target(3, [EAGER, INDUCTOR, JAX_PADDED, JAX_BUCKETS]), Target(1.4, [SORTED])]
    folder = model_folder(settings.files, "small")
    found = contest("train", peers, targets, EPOCH_BATCHES, folder=folder, adapter=None)
    yield replace(found, memory=[Target(4, [EAGER, SORTED])])


def fine_tuning_contests(settings: Settings) -> Iterator[Contest]:
    folder = model_folder(settings.files, settings.shape)

    def save_adapter(path: Path) -> None:
        model = pliant.lm.load(folder)
        model.add_adapter(RANK)
        model.save(path)

    eager = pytorch_entrants("train_torch.enter")[:1]
    for kind, adapter in ("full", None), ("LoRA", made(folder.parent / "adapter", save_adapter)):
        name = f"fine-tune, {settings.shape}, {kind}"
        yield contest(name, eager, [], FINE_TUNING_BATCHES, folder=folder, adapter=adapter)
