"""Keeping PyTorch's idle threads off the cores while a program runs."""

import ctypes
import os

import torch  # noqa: F401 (it loads the OpenMP library)

_SPIN_MILLISECONDS = 1
_is_chosen = "KMP_BLOCKTIME" in os.environ or "OMP_WAIT_POLICY" in os.environ
_set_blocktime = None if _is_chosen else getattr(ctypes.PyDLL(None), "kmp_set_blocktime", None)


def shorten_openmp_spin() -> None:
    """LLVM's and Intel's workers spin for 200 ms after an operator, and GNU's only briefly. The
    setting is the calling thread's own."""
    if _set_blocktime:
        _set_blocktime(_SPIN_MILLISECONDS)
