"""The optimize workload: transformers' own models through pliant.torch.optimize, beside the same
models built in, and beside padded training in PyTorch."""

from collections.abc import Iterator
from pathlib import Path

from . import train
from .contest import EAGER, PLIANT, Contest, Entrant, Measure, Settings, Target
from .generate import EMPTY, PREFILL, tokens_in
from .models import model_folder

OPTIMIZED = "Pliant through optimize"
TOLERANCES = {"f32": 1e-3, "bf16": 0.1, "int8": 0.1, "int4": 0.5}
WITHIN_A_FIFTH = Target(0.8, [PLIANT], OPTIMIZED)
TRAIN_BATCHES = train.EPOCH_BATCHES // 4  # since eager PyTorch takes half a minute for them all


def generating(folder: Path, weights: str) -> Contest:
    entrants = [
        Entrant(PLIANT, "pliant", "generate.with_pliant", {"path": folder}),
        Entrant(OPTIMIZED, "pliant", "optimize_torch.generating"),
    ]
    targets = [WITHIN_A_FIFTH]
    measures = [Measure(name, "tokens/s", tokens_in(name), targets) for name in (PREFILL, EMPTY)]
    arguments = {"folder": folder, "weights": weights}
    name = f"optimize, generate, {weights}"
    return Contest(name, entrants, measures, TOLERANCES[weights], arguments)


def training(folder: Path) -> Contest:
    entrants = [
        Entrant(OPTIMIZED, "pliant", "optimize_torch.training"),
        Entrant(EAGER, "eager", "train_torch.enter", {"backend": None}),
    ]
    measures = [train.measure(TRAIN_BATCHES, [Target(2.5, [EAGER], OPTIMIZED)])]
    arguments = {"folder": folder, "adapter": None, "batches": TRAIN_BATCHES}
    return Contest("optimize, train", entrants, measures, train.TOLERANCES["f32"], arguments)


def adapting(folder: Path, weights: str) -> Contest:
    entrants = [
        train.ours(PLIANT, weights),
        Entrant(OPTIMIZED, "pliant", "optimize_torch.training", {"mixed": weights == "bf16"}),
    ]
    batches = train.FINE_TUNING_BATCHES
    arguments = {
        "folder": folder,
        "adapter": train.adapter_for(folder),
        "batches": batches,
        "rate": train.FINE_TUNING_RATES["lora"],
    }
    measures, name = [train.measure(batches, [WITHIN_A_FIFTH])], f"optimize, LoRA, {weights}"
    return Contest(name, entrants, measures, train.TOLERANCES[weights], arguments)


def contests(settings: Settings) -> Iterator[Contest]:
    """`--only` may name `decode` for generating, `full` for the train workload, and `lora`."""
    folder = model_folder(settings.files, settings.shape)
    parts, chosen = settings.only or ["decode", "full", "lora"], settings.weights or ["f32", "bf16"]
    if "decode" in parts:
        yield from (generating(folder, weights) for weights in chosen if weights in TOLERANCES)
    if "full" in parts:
        yield training(model_folder(settings.files, "small"))
    if "lora" in parts:
        yield from (adapting(folder, weights) for weights in chosen if weights in train.TOLERANCES)
