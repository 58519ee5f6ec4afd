"""JAX's arrays on their way into a program and out of it, with no copy."""

import functools
import mmap
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from .._binding.interop import dtype_name
from .._errors import UnsupportedError
from . import _private

Memory = np.ndarray[Any, Any]

_host = functools.cache(_private.Host)


def is_key(aval: Any) -> bool:
    return bool(jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key))


def is_real(x: Any) -> bool:
    """Whether an array or a Python number is floating-point."""
    return bool(jax.dtypes.issubdtype(jax.typeof(x).dtype, np.inexact))


@functools.cache
def graph_dtype(dtype: Any) -> str:
    """A key is one u64, with JAX's first word in its high half."""
    if jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        if str(dtype) != "key<fry>":
            raise UnsupportedError(f"of JAX's random keys Pliant has threefry2x32, and not {dtype}")
        return "u64"
    try:
        return "bool" if dtype == jax.dtypes.float0 else dtype_name(dtype)
    except TypeError as error:
        raise UnsupportedError(str(error)) from None


def memory_of(leaf: Any, aval: Any) -> Memory:
    """What a program reads for a value. A key has a last axis for its two words."""
    if isinstance(aval.dtype, np.dtype):
        return np.asarray(leaf, aval.dtype)
    return np.asarray(_private.words_of(leaf))


class Wrapper:
    """Makes JAX arrays of one type."""

    def __init__(self, aval: Any) -> None:
        self._key_dtype = aval.dtype if is_key(aval) else None
        self._aval = jax.core.ShapedArray((*aval.shape, 2), np.uint32) if is_key(aval) else aval
        self._is_float0 = aval.dtype == jax.dtypes.float0

    def __call__(self, memory: Memory) -> Any:
        if self._is_float0:
            return np.zeros(memory.shape, jax.dtypes.float0)
        array = _lend(self._aval, memory)
        return array if self._key_dtype is None else _private.keys_of(self._key_dtype, array)


def _lend(aval: Any, memory: Memory) -> Any:
    """JAX holds a view of the memory, and nothing else does. So once the array lets go of it, the
    view is gone, unless a NumPy array or a computation that is still running reads it."""
    view = memory.view()
    array = _host().array(aval, view)
    array._pliant_view = weakref.ref(view), array.unsafe_buffer_pointer()
    return array


def _lent_view(array: Any) -> Memory | None:
    view, pointer = getattr(array, "_pliant_view", (None, None))
    return view() if view and pointer == array.unsafe_buffer_pointer() else None


def _aligned_copy(source: Memory) -> Memory:
    """JAX would copy memory again unless it starts on a cache line."""
    spare = bytearray(source.nbytes + 64)
    offset = -np.frombuffer(spare, np.uint8).ctypes.data % 64
    copy = np.ndarray(source.shape, source.dtype, memoryview(spare), offset)
    copy[...] = source
    return copy


@functools.lru_cache(maxsize=4096)
def _placeholder(aval: Any) -> Memory:
    """Pages that are never touched, and so take no memory."""
    pages = mmap.mmap(-1, max(aval.size * aval.dtype.itemsize, 1), prot=mmap.PROT_READ)
    return np.ndarray(aval.shape, aval.dtype, pages)


class Donation:
    """Takes the memory of donated leaves for a `with` block, and then deletes them as jax.jit does.
    If the block raises, the call has written nothing, and they get their memory back.

    Memory is copied if no earlier call made it, or if something still reads it."""

    def __init__(self, leaves: Sequence[Any], avals: Sequence[Any]) -> None:
        self._leaves, self._avals = leaves, avals
        self._taken: dict[int, tuple[Any, int]] = {}  # each array by its id, with its place
        self._memory: list[Memory] = []
        self._placeholders: dict[Any, Any] = {}  # one for each type, since all end together

    def __enter__(self) -> list[Memory]:
        try:
            watched = list(map(self._take, self._leaves, self._avals))
            _private.release_memory()
            for place, view in enumerate(watched):
                if view and view() is not None:
                    self._memory[place] = _aligned_copy(self._memory[place])
        except BaseException:
            self._give_back()
            raise
        return self._memory

    def _take(self, leaf: Any, aval: Any) -> weakref.ref[Memory] | None:
        array = leaf if isinstance(aval.dtype, np.dtype) else _private.words_of(leaf)
        if id(array) in self._taken:
            self._memory.append(_aligned_copy(self._memory[self._taken[id(array)][1]]))
            return None
        if type(array) is not _private.Array:
            self._memory.append(_aligned_copy(np.asarray(array, aval.dtype)))
            return None
        view, own = _lent_view(array), array.aval
        self._memory.append(_aligned_copy(np.asarray(array)) if view is None else view.view())
        self._taken[id(array)] = array, len(self._memory) - 1
        if own not in self._placeholders:
            self._placeholders[own] = _host().array(own, _placeholder(own))
        _private.replace(array, self._placeholders[own])
        return None if view is None else weakref.ref(view)

    def _give_back(self) -> None:
        for array, place in self._taken.values():
            _private.replace(array, _lend(array.aval, self._memory[place]))

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind and issubclass(kind, Exception):  # and not Ctrl-C, which comes after the writes
            self._give_back()
            return
        for array, _place in self._taken.values():
            array.delete()
