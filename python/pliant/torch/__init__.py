"""Pliant as a backend of torch.compile. See docs/reference/pytorch.md."""

from . import _version  # noqa: F401 (checks it before any of its internals are imported)
from ._backend import backend
from ._jit import jit
from ._partition import FallbackWarning

__all__ = ["FallbackWarning", "backend", "jit"]
