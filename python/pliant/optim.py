"""Optimizers for a TrainState. The rules are PyTorch's, and changing a number never compiles.

A state may take several optimizers of one kind. Each trained parameter goes to the first whose
`where(name, array)` is true, or that has no `where`.
"""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

__all__ = ["SGD", "AdamW"]


@dataclass(frozen=True)
class AdamW:
    learning_rate: float = 5e-5
    _: KW_ONLY
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8
    weight_decay: float = 0.0
    where: Callable[[str, Any], bool] | None = None


@dataclass(frozen=True)
class SGD:
    learning_rate: float = 5e-5
    _: KW_ONLY
    momentum: float = 0.0
    weight_decay: float = 0.0
    where: Callable[[str, Any], bool] | None = None
