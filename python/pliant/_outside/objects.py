"""Looking into any Python object without running its code."""

from __future__ import annotations

import collections
import contextvars
import dataclasses
import gc
import io
import random
import sys
import threading
import time
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .._tracing.reads import contents_of, is_atom
from .libraries import is_users

# How to see into objects that keep their state in C.
_CONTENTS: dict[type, Callable[[Any], Any]] = {
    set: tuple,
    frozenset: tuple,
    collections.deque: tuple,
    types.MappingProxyType: dict,
    type({}.keys()): tuple,
    type({}.values()): tuple,
    type({}.items()): dict,
    slice: lambda x: (x.start, x.stop, x.step),
    weakref.ref: lambda x: (x(),),
    contextvars.ContextVar: lambda x: (x.get(None),),
    np.ndarray: lambda x: tuple(x.flat),  # of objects
}
_RANDOM_STATES: dict[type, Callable[[Any], Any]] = {
    random.Random: lambda x: (
        time.monotonic_ns() if type(x) is random.SystemRandom else x.getstate()
    ),
    np.random.Generator: lambda x: repr(x.bit_generator.state),
    np.random.RandomState: lambda x: repr(x.get_state(legacy=False)),
}


def _row_for(table: dict[type, Any], value: Any) -> Any:
    return next((row for kind, row in table.items() if issubclass(type(value), kind)), None)


def random_state_of(value: Any) -> Any:
    if type(value) is getattr(sys.modules.get("torch"), "Generator", None):
        return lambda x: contents_of(x.get_state().numpy())
    return _row_for(_RANDOM_STATES, value)


def contents_reader(value: Any) -> Any:
    return _row_for(_CONTENTS, value)


def is_iterator(value: Any) -> bool:
    """Whether it is an iterator with hidden state. A file is taken to be written, as by `print`."""
    return isinstance(value, Iterator) and not (
        is_users(type(value)) or isinstance(value, io.IOBase)
    )


def is_read_by_c(value: Any) -> bool:
    """Whether a library's C code reads its attributes, as JAX does for a registered dataclass."""
    if type(value).__module__ == "numpy":
        return True
    jax = sys.modules.get("jax")
    return bool(jax and dataclasses.is_dataclass(value) and not jax.tree_util.all_leaves([value]))


def _may_have_dict(value: Any) -> bool:
    return bool(type(value).__dictoffset__) or isinstance(value, threading.local)


def attributes_of(value: Any) -> Any:
    return getattr(value, "__dict__", {}) if _may_have_dict(value) else {}


def owner_of(value: Any, name: str) -> type | None:
    """The class that has an attribute."""
    kind = value if isinstance(value, type) else type(value)
    return next((owner for owner in kind.__mro__ if name in vars(owner)), None)


def has_dict(value: Any) -> bool:
    return _may_have_dict(value) and type(getattr(value, "__dict__", None)) is dict


def held_types(x: Any, seen: set[int]) -> set[type]:
    """The types of all that an object holds, but for what is `seen` or in a library's objects."""
    kinds, pending = set(), [x]
    while pending:
        x = pending.pop()
        if id(x) in seen or is_atom(x):
            continue
        seen.add(id(x))
        kinds.add(type(x))
        is_plain = type(x).__module__ in ("builtins", "types", "collections", "functools")
        if isinstance(x, types.FunctionType):
            pending += x.__closure__ or ()
        elif (is_plain or is_users(type(x))) and not isinstance(x, type | types.ModuleType):
            pending += gc.get_referents(x)
    return kinds
