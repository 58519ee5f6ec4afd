"""JAX functions, compiled once for every size of their data. See docs/reference/jax.md."""

from ._attention import attention
from ._cache import DecodeCache
from ._jit import jit
from ._nnx import nnx_jit
from ._scan import scan

__all__ = ["DecodeCache", "attention", "jit", "nnx_jit", "scan"]
