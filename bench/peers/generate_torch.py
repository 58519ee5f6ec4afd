"""transformers as a decoder. Eager has a growing cache; compiled, it has the static one that
transformers recommends, so that prefill and decode are each one graph of fixed sizes."""

import inspect
from pathlib import Path
from typing import Any

import torch
import torch._inductor.config
import transformers

from . import pytorch
from .contest import Entry
from .generate import peer_entry
from .models import read_config


class Transformers:
    def __init__(self, folder: Path, weights: str, backend: str | None) -> None:
        torch.set_grad_enabled(False)
        torch._inductor.config.freezing = True  # lets Inductor fold and pack the weights
        self.model = pytorch.load_model(folder, weights).eval().requires_grad_(False)
        self.shape, self.static = read_config(folder), backend is not None
        self.forward = pytorch.compiled(self.logits, backend, dynamic=False, fullgraph=True)
        self.cache: Any = None
        renamed = "cache" in inspect.signature(self.model.forward).parameters
        self.cache_argument = "cache" if renamed else "past_key_values"

    def logits(self, ids: Any, positions: Any, mask: Any, cache: Any) -> Any:
        given = {"position_ids": positions, "attention_mask": mask, self.cache_argument: cache}
        return self.model(ids, **given, logits_to_keep=1).logits[:, -1].float()

    def reset(self, rows: int, capacity: int) -> None:
        config = self.model.config
        if not self.static:
            self.cache = transformers.DynamicCache(config=config)
        elif self.cache is None:  # every measure that it takes part in has the same sizes
            self.cache = transformers.StaticCache(config=config, max_cache_len=capacity)
            heads, size = self.shape.kv_heads, self.shape.head_size
            self.cache.early_initialization(rows, heads, size, self.model.dtype, "cpu")
        else:
            self.cache.reset()

    def prefill(self, prompts: list[list[int]]) -> Any:
        self.longest, self.steps = max(map(len, prompts)), 0
        self.padding = torch.tensor([[self.longest - len(prompt)] for prompt in prompts])
        self.padded = bool(self.padding.any())
        return self.run([[0] * (self.longest - len(prompt)) + prompt for prompt in prompts], 0)

    def run(self, ids: list[list[int]], start: int) -> Any:
        end = start + len(ids[0])
        mask = torch.arange(end) >= self.padding if self.padded else None
        positions = (torch.arange(start, end) - self.padding).clamp(min=0)
        return self.forward(torch.tensor(ids), positions, mask, self.cache).numpy()

    def step(self, tokens: list[int]) -> Any:
        self.steps += 1
        return self.run([[token] for token in tokens], self.longest + self.steps - 1)

    def rewind(self) -> None:
        self.cache.crop(-self.steps)
        self.steps = 0


def enter(folder: Path, weights: str, backend: str | None) -> Entry:
    version = f"{pytorch.VERSION}, transformers {transformers.__version__}"
    return peer_entry(Transformers(folder, weights, backend), folder, version, pytorch.graphs)
