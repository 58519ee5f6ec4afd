"""The PyTorch entrants' own code, with the one line that optimizes the model."""

from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import pliant.torch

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


def generating(folder: Path, weights: str, packs: bool) -> Entry:
    """A measure times a whole call of `generate`. That of decoding has a prompt of one token."""
    model = pytorch.load_model(folder, weights if weights in pytorch.DTYPES else "f32").eval()
    pliant.torch.optimize(model, weights=weights if packs else None, strict=True)

    def generate(prompts: list[list[int]], count: int) -> None:
        ids = torch.tensor(prompts)
        limits = {"max_new_tokens": count, "min_new_tokens": count}
        model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **limits)

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def outputs() -> dict[str, Any]:
        ids = torch.tensor([checked_ids(folder)])
        generate(prompts_for(folder, EMPTY), 1)
        logits = model(ids).logits[0, :-1].float()
        return {"logprobs": logits.log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].numpy()}

    def timings(measure: str) -> Timings:
        prompts = prompts_for(folder, MIDDLE if measure == PREFILL else EMPTY)
        while True:
            yield seconds_for(lambda: generate(prompts, 1 if measure == PREFILL else STEPS))

    return Entry(outputs, timings, pliant_compiles, pytorch.VERSION)
