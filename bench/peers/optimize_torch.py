"""The PyTorch entrants' own code, with the one line that optimizes the model."""

from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import pliant.torch
from pliant.torch._optimize import loops

from . import pytorch, train_torch
from .contest import Entry, Timings, seconds_for
from .generate import EMPTY, MIDDLE, PREFILL, STEPS, checked_ids, prompts_for
from .models import pliant_compiles


def training(**arguments: Any) -> Entry:
    load = pytorch.load_model

    def load_optimized(*given: Any) -> Any:
        return pliant.torch.optimize(load(*given), strict=True)

    with mock.patch.object(pytorch, "load_model", load_optimized):
        return replace(train_torch.enter(backend=None, **arguments), compiles=pliant_compiles)


def generating(folder: Path, weights: str) -> Entry:
    """A measure times a whole call of `generate`. That of decoding has a prompt of one token."""
    rounds = weights not in pytorch.DTYPES
    model = pytorch.load_model(folder, "f32" if rounds else weights).eval()
    pliant.torch.optimize(model, weights=weights if rounds else None, strict=True)

    def generate(prompts: list[list[int]], count: int) -> None:
        ids = torch.tensor(prompts)
        limits = {"max_new_tokens": count, "min_new_tokens": count}
        model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **limits)

    def outputs() -> dict[str, Any]:
        """The scores come from the very program that `generate` gives to the scheduler."""
        with mock.patch.object(loops, "at_once", wraps=loops.at_once) as scheduled:
            generate(prompts_for(folder, EMPTY), 1)
        return {"logprobs": scheduled.call_args.args[0].score([checked_ids(folder)])[0]}

    def timings(measure: str) -> Timings:
        prompts = prompts_for(folder, MIDDLE if measure == PREFILL else EMPTY)
        while True:
            yield seconds_for(lambda: generate(prompts, 1 if measure == PREFILL else STEPS))

    return Entry(outputs, timings, pliant_compiles, pytorch.VERSION)
