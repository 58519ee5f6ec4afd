"""Finding Pliant's functions by their names, or by NumPy's."""

import importlib
from typing import Any

from .._errors import TracingError
from .trace import user_line


def function_named(name: str) -> Any:
    """The functions build on this module, so it finds them late."""
    module, _, function = name.rpartition(".")
    return getattr(importlib.import_module(module or ".", "pliant"), function)


_NUMPY_NAMES = {"absolute": "abs", "rint": "round", "amax": "max", "amin": "min"}
_NUMPY_NAMES |= {"add.at": "add_at", "empty_like": "zeros_like", "around": "round"}
# Those that become "" choose among ways to the same result.
_NUMPY_KEYWORDS = {"a_min": "min", "a_max": "max", "kind": "", "stable": "", "optimize": ""}


def numpy_function(name: str) -> Any:
    name = _NUMPY_NAMES.get(name, name)
    try:
        function = function_named(name.removeprefix("linalg."))
    except (AttributeError, ImportError):
        raise TracingError(f"{user_line()}: numpy.{name} cannot be traced") from None

    def call(*args: Any, **kwargs: Any) -> Any:
        kept = {_NUMPY_KEYWORDS.get(key, key): value for key, value in kwargs.items()}
        kept.pop("", None)
        return function(*args, **kept)

    return call
