"""Counters for the whole process."""

from .._binding.c import lib
from .constants import stored_bytes

_counts = {"traces": 0, "fallback_ops": 0}


def count(name: str, amount: int = 1) -> None:
    _counts[name] += amount


def stats() -> dict[str, float]:
    """What has happened since the process began.

    `traces` counts functions traced, `compiles` programs built (in `compile_seconds`), and
    `fallback_ops` operators handed back to PyTorch. `constant_bytes` is what the copies of constant
    arguments take now.
    """
    return {
        **_counts,
        "compiles": lib.pli_compile_count(),
        "compile_seconds": lib.pli_compile_seconds(),
        "constant_bytes": stored_bytes(),
    }
