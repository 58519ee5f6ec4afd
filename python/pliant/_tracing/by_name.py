"""Finding Pliant's functions by their names, or by NumPy's."""

import operator
import sys
from typing import Any

from .._errors import TracingError
from .trace import user_line


def function_named(name: str) -> Any:
    """The functions import this module, so it looks them up in the package at each use."""
    return operator.attrgetter(name)(sys.modules["pliant"])


_NUMPY_NAMES = {"absolute": "abs", "rint": "round", "amax": "max", "amin": "min"}
_NUMPY_NAMES |= {"add.at": "add_at", "empty_like": "zeros_like", "around": "round"}
_NUMPY_NAMES |= {"gammaln": "lgamma", "psi": "digamma"}  # SciPy's
_NUMPY_NAMES |= {
    f"{op}.at": f"_numpy.indexing.{op}_at" for op in ("multiply", "minimum", "maximum")
}
_NUMPY_NAMES |= {
    f"bitwise_{op}.reduce": f"_numpy.reductions.reduce_{op}" for op in ("and", "or", "xor")
}
_ACCUMULATIONS = {"add": "cumsum", "multiply": "cumprod", "logaddexp": "logcumsumexp"}
_ACCUMULATIONS |= {"maximum": "cummax", "minimum": "cummin"}
# The keywords that map to "" are dropped, since they do not affect the result.
_NUMPY_KEYWORDS = {"a_min": "min", "a_max": "max", "kind": "", "stable": "", "optimize": ""}


def numpy_function(name: str) -> Any:
    if accumulate := name.endswith(".accumulate") and _ACCUMULATIONS.get(name.split(".")[0]):
        return lambda x, axis=0: function_named(accumulate)(x, axis)
    name = _NUMPY_NAMES.get(name, name)
    try:
        function = function_named(name.removeprefix("linalg."))
    except AttributeError:
        raise TracingError(f"{user_line()}: numpy.{name} cannot be traced") from None

    def call(*args: Any, **kwargs: Any) -> Any:
        kept = {_NUMPY_KEYWORDS.get(key, key): value for key, value in kwargs.items()}
        kept.pop("", None)
        if name == "where" and len(args) == 1:
            return function_named("nonzero")(*args)
        return function(*args, **kept)

    return call
