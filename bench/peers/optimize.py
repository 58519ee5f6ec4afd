"""The optimize workload: transformers' own models through pliant.torch.optimize, beside the same
models built in, and beside padded training in PyTorch."""

from collections.abc import Iterator
from pathlib import Path

import pliant

from . import train
from .contest import EAGER, PLIANT, Contest, Entrant, Measure, Settings, Target
from .generate import EMPTY, PREFILL, tokens_in
from .models import make_once, model_folder

OPTIMIZED, PACKED = "Pliant through optimize", "Pliant through optimize, packed"
TOLERANCES = {"f32": 1e-3, "bf16": 0.1, "int8": 0.1, "int4": 0.5}
WITHIN_A_FIFTH = 0.8


def generating(folder: Path, weights: str) -> Contest:
    """Without `weights`, optimize reads PyTorch's tensors where they lie."""
    ours = {PACKED: True} if weights.startswith("int") else {OPTIMIZED: False, PACKED: True}
    entrants = [Entrant(PLIANT, "pliant", "generate.with_pliant", {"path": folder})]
    entrants += [
        Entrant(name, "pliant", "optimize_torch.generating", {"packs": packs})
        for name, packs in ours.items()
    ]
    targets = [Target(WITHIN_A_FIFTH, [PLIANT], name) for name in ours]
    measures = [Measure(name, "tokens/s", tokens_in(name), targets) for name in (PREFILL, EMPTY)]
    arguments = {"folder": folder, "weights": weights}
    name = f"optimize, generate, {weights}"
    return Contest(name, entrants, measures, TOLERANCES[weights], arguments)


def training(folder: Path) -> Contest:
    entrants = [
        Entrant(OPTIMIZED, "pliant", "optimize_torch.training"),
        Entrant(EAGER, "eager", "train_torch.enter", {"backend": None}),
    ]
    measures = [train.measure(train.EPOCH_BATCHES, [Target(2.5, [EAGER], OPTIMIZED)])]
    arguments = {"folder": folder, "adapter": None, "batches": train.EPOCH_BATCHES}
    return Contest("optimize, train", entrants, measures, train.TOLERANCES["f32"], arguments)


def adapting(folder: Path) -> Contest:
    def save_adapter(path: Path) -> None:
        model = pliant.lm.load(folder)
        model.add_adapter(train.RANK)
        model.save(path)

    entrants = [train.ours(PLIANT, "f32"), Entrant(OPTIMIZED, "pliant", "optimize_torch.training")]
    batches, targets = train.FINE_TUNING_BATCHES, [Target(WITHIN_A_FIFTH, [PLIANT], OPTIMIZED)]
    arguments = {
        "folder": folder,
        "adapter": make_once(folder.parent / "adapter", save_adapter),
        "batches": batches,
        "rate": train.FINE_TUNING_RATES["lora"],
    }
    measures = [train.measure(batches, targets)]
    return Contest("optimize, LoRA", entrants, measures, train.TOLERANCES["f32"], arguments)


def contests(settings: Settings) -> Iterator[Contest]:
    """`--only` may name `decode` for generating, `full` for the train workload, and `lora`."""
    folder, parts = model_folder(settings.files, settings.shape), settings.only
    for weights in (settings.weights or ["f32", "int8"]) if not parts or "decode" in parts else ():
        if weights in TOLERANCES:
            yield generating(folder, weights)
    if not parts or "full" in parts:
        yield training(model_folder(settings.files, "small"))
    if not parts or "lora" in parts:
        yield adapting(folder)
