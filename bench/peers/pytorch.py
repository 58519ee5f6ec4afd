"""What the PyTorch entrants share."""

import ctypes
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


def keep_freed_memory() -> None:
    """As with tcmalloc, which PyTorch recommends. By default glibc unmaps each large tensor that is
    freed, and the next one faults its pages in again."""
    trim_threshold, most_mappings = -1, -4
    ctypes.CDLL(None).mallopt(trim_threshold, -1)
    ctypes.CDLL(None).mallopt(most_mappings, 0)


def load_model(folder: Path, weights: str, kind: str = "AutoModelForCausalLM") -> Any:
    import transformers

    keep_freed_memory()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return getattr(transformers, kind).from_pretrained(folder, dtype=DTYPES[weights])
