"""ATen operators as Pliant's ops. Each module registers one family."""

from . import (
    attention,
    convolution,
    creation,
    elementwise,
    indexing,
    layers,
    masks,
    reductions,
    sequences,
    views,
)
from .registry import LOWERINGS

__all__ = [
    "LOWERINGS",
    "attention",
    "convolution",
    "creation",
    "elementwise",
    "indexing",
    "layers",
    "masks",
    "reductions",
    "sequences",
    "views",
]
