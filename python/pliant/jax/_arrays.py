"""JAX's arrays on their way into a program and out of it, with no copy."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from .._binding.interop import dtype_name
from .._errors import UnsupportedError
from . import _private

Memory = np.ndarray[Any, Any]

# JAX holds a view of each result's memory, and nothing else does. So once an array is deleted, its
# view is gone, unless a NumPy array or a computation that is still running reads it.
_views = weakref.WeakValueDictionary[int, Memory]()
_host = functools.cache(_private.Host)


def is_key(aval: Any) -> bool:
    return bool(jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key))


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

    def __call__(self, memory: Memory) -> Any:
        if self._aval.dtype == jax.dtypes.float0:
            return np.zeros(memory.shape, jax.dtypes.float0)
        array = _lend(self._aval, memory)
        return array if self._key_dtype is None else _private.keys_of(self._key_dtype, array)


def _lend(aval: Any, memory: Memory) -> Any:
    view = memory.view()
    array = _host().array(aval, view)
    _views[array.unsafe_buffer_pointer()] = view
    return array


def _aligned_copy(source: Memory) -> Memory:
    """JAX would copy memory again unless it starts on a cache line."""
    spare = bytearray(source.nbytes + 64)
    offset = -np.frombuffer(spare, np.uint8).ctypes.data % 64
    copy = np.ndarray(source.shape, source.dtype, memoryview(spare), offset)
    copy[...] = source
    return copy


class Donation:
    """Takes the memory of donated leaves, and deletes them as jax.jit does. It copies one that an
    earlier call did not make or that something still reads, since that memory is not its own."""

    def __init__(self, leaves: Sequence[Any], avals: Sequence[Any]) -> None:
        arrays = [
            _private.words_of(x) if is_key(a) else x for x, a in zip(leaves, avals, strict=True)
        ]
        self._deleted: list[tuple[Any, Any, int]] = []
        self.memory: list[Memory] = []
        try:
            self._take(arrays, avals)
        except BaseException:
            self.undo()
            raise

    def _take(self, arrays: list[Any], avals: Sequence[Any]) -> None:
        pointers = [self._pointer(array) for array in arrays]
        if len(set(filter(None, pointers))) < len(list(filter(None, pointers))):
            # An array that is donated twice must be read each time before it is deleted.
            arrays = [
                np.array(x) if pointers.count(p) > 1 else x
                for x, p in zip(arrays, pointers, strict=True)
            ]
        watched = []
        for place, (array, pointer, aval) in enumerate(zip(arrays, pointers, avals, strict=True)):
            is_jax = isinstance(array, jax.Array)
            if is_jax and pointer in _views:
                self.memory.append(np.asarray(_views[pointer].base))
                watched.append((place, pointer))
            else:
                dtype = None if is_jax else aval.dtype
                self.memory.append(_aligned_copy(np.asarray(array, dtype)))
            if is_jax:
                self._deleted.append((array, array.aval, place))
                array.delete()
        _private.release_memory()
        for place, pointer in watched:
            if pointer in _views:
                self.memory[place] = _aligned_copy(self.memory[place])

    @staticmethod
    def _pointer(array: Any) -> int:
        return int(array.unsafe_buffer_pointer()) if isinstance(array, jax.Array) else 0

    def undo(self) -> None:
        """After a refused call, which has written nothing, the arrays are as they were."""
        for array, aval, place in self._deleted:
            _private.revive(array, _lend(aval, self.memory[place]))
