"""Pliant as a backend of torch.compile. See docs/pytorch.md."""

from ._backend import backend
from ._jit import jit
from ._partition import FallbackWarning

__all__ = ["FallbackWarning", "backend", "jit"]
