"""transformers' BERT as an encoder, and as the reference for all encoders."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from . import pytorch
from .contest import Entry
from .embed import CHECKED_TEXTS, Forward, Task, peer_entry


def write_reference(path: Path, task: Task, folder: Path) -> None:
    """In f32, a text at a time."""
    kind = "AutoModelForSequenceClassification" if task.reranks else "AutoModel"
    model = pytorch.load_model(folder, "f32", kind).eval().requires_grad_(False)
    results = (model(torch.tensor([ids]))[0][0] for ids in task.texts()[:CHECKED_TEXTS])
    np.save(path, [(x if task.reranks else x.mean(0)).numpy() for x in results])


class Trunk(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, folder: Path, weights: str) -> None:
        super().__init__()
        self.bert = pytorch.load_model(folder, weights, "AutoModel").eval().requires_grad_(False)
        self.bert.pooler = None

    def forward(self, ids: Any, mask: Any) -> Any:
        return self.bert(ids, attention_mask=mask, use_cache=False)[0].float()


def enter(task: Task, folder: Path, threads: int, weights: str) -> Entry:
    trunk = Trunk(folder, weights)

    def encoder(_streams: int, threads: int) -> Forward:
        def forward(ids: Any, mask: Any) -> Any:
            if torch.get_num_threads() != threads:  # each calling thread has its own setting
                torch.set_num_threads(threads)
            with torch.inference_mode():
                return trunk(torch.from_numpy(ids), torch.from_numpy(mask)).numpy()

        return forward

    version = f"{pytorch.VERSION}, transformers {transformers.__version__}"
    return peer_entry(encoder, task, folder, threads, version)
