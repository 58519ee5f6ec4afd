"""What the PyTorch entrants share."""

from pathlib import Path
from typing import Any

import torch

import pliant

VERSION = f"PyTorch {torch.__version__}"
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}


def compiled(function: Any, backend: str | None, **options: Any) -> Any:
    if backend is None:
        return function
    # By name it is found only in an installed package, and not in a working tree.
    chosen = pliant.torch.backend if backend == "pliant" else backend
    return torch.compile(function, backend=chosen, **options)


def graphs() -> int:
    from torch._dynamo.utils import counters

    return int(counters["stats"]["unique_graphs"])


def load_model(folder: Path, weights: str, kind: str = "AutoModelForCausalLM") -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return getattr(transformers, kind).from_pretrained(folder, dtype=DTYPES[weights])
