"""Pliant as a backend of torch.compile, and for transformers' models. See docs/reference/pytorch.md
and docs/reference/optimize.md."""

from . import _version  # noqa: F401 (checks it before any of its internals are imported)
from ._backend import backend
from ._jit import jit
from ._optimize import language_model, optimize
from ._partition import FallbackWarning

__all__ = ["FallbackWarning", "backend", "jit", "language_model", "optimize"]
