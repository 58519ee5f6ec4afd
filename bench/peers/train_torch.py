"""Training a transformers model. Padding is on the right, so causal attention needs no mask."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from . import pytorch
from .contest import Entry
from .train import LEARNING_RATE, Rows, batched, entry, records

IGNORED = -100


def enter(
    folder: Path,
    adapter: Path | None,
    batches: int,
    backend: str | None,
    sort: bool = False,
    mixed: bool = False,
    rate: float = LEARNING_RATE,
) -> Entry:
    """In mixed precision, frozen weights are bf16, and those that are trained stay f32."""
    model = pytorch.load_model(folder, "bf16" if mixed and adapter else "f32")
    if adapter:
        import peft

        model = peft.PeftModel.from_pretrained(model, adapter, is_trainable=True)
    trained = [weight for weight in model.train().parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=rate, weight_decay=0, fused=True)

    def loss_of(labels: Any) -> Any:
        with torch.autocast("cpu", torch.bfloat16, enabled=mixed):
            return model(input_ids=labels.clamp(min=0), labels=labels, use_cache=False).loss

    forward = pytorch.compiled(loss_of, backend)

    def step(rows: Rows) -> float:
        labels = torch.nn.utils.rnn.pad_sequence([*map(torch.tensor, rows)], True, IGNORED)
        if backend:
            torch._dynamo.mark_dynamic(labels, 1)
        loss = forward(labels)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.item())

    found = entry(lambda rows: [*map(step, batched(rows))], records(folder, batches), sort)
    return replace(found, compiles=pytorch.graphs, version=pytorch.VERSION)
