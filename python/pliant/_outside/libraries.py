"""Telling a user's code from a library's. A library's own variables are taken to be fixed."""

from __future__ import annotations

import functools
import os
import sys
import types
from typing import Any

_LIBRARIES = {"pliant", "numpy", "ml_dtypes", "torch", "jax", "jaxlib", "cffi"}
_IS_DEFINED_IN_PYTHON = 1 << 9  # Py_TPFLAGS_HEAPTYPE
_STANDARD = os.path.dirname(os.__file__) + os.sep

# What these modules do with an object does not affect a result.
_INERT = {"abc", "contextlib", "enum", "importlib", "inspect", "logging", "threading", "typing"}
_INERT |= {"annotationlib", "warnings", "re"}


@functools.cache
def is_library_name(module: str) -> bool:
    package = module.partition(".")[0]
    if package not in sys.stdlib_module_names:
        return package in _LIBRARIES
    return (getattr(sys.modules.get(package), "__file__", None) or _STANDARD).startswith(_STANDARD)


@functools.cache
def reads_objects(module: str) -> bool:
    """Whether a library's code reads a user's objects on the user's behalf, as a layer does."""
    package = module.partition(".")[0]
    if package in _LIBRARIES:
        return f"{module}.".startswith(("pliant.nn.", "torch.nn."))
    return package not in _INERT


def is_users(x: type | types.FunctionType) -> bool:
    if isinstance(x, type) and x.__module__ == "builtins":  # as under exec, with no __name__
        return bool(x.__flags__ & _IS_DEFINED_IN_PYTHON)
    module = x.__module__ if isinstance(x, type) else x.__globals__.get("__name__")
    return not (isinstance(module, str) and is_library_name(module))


def is_library(x: Any) -> bool:
    """Whether x is a library's module, class or function, or an object that affects no result."""
    if isinstance(x, types.ModuleType):
        return is_library_name(x.__name__)
    if isinstance(x, type | types.FunctionType):
        return not is_users(x) and "__wrapped__" not in vars(x)
    if type(x).__module__ == "numpy":
        return not type(x).__flags__ & _IS_DEFINED_IN_PYTHON
    return isinstance(x, types.BuiltinFunctionType) or type(x).__module__ == "logging"
