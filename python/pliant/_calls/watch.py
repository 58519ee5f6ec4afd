"""Telling whether an array has changed since it was copied, without reading all of it."""

from __future__ import annotations

import contextlib
import os
import weakref
from typing import Any

import numpy as np

from .. import _native
from .._binding.interop import is_jax, is_torch
from .._errors import ArgumentError


def _thaw(frozen: dict[int, weakref.ref[Any]], owner: int) -> None:
    """A view can be writable only once the array that owns its memory is."""
    for key in sorted(frozen, key=lambda key: key != owner):
        if (array := frozen[key]()) is not None:
            with contextlib.suppress(ValueError):  # NumPy refuses for another library's memory
                array.flags.writeable = True


class _Freeze:
    """Keeps a NumPy array, and those of its views that are watched, read-only while it lives."""

    def __init__(self, owner: np.ndarray[Any, Any]) -> None:
        self._frozen: dict[int, weakref.ref[Any]] = {}
        self._version = 0
        self._thaw = weakref.finalize(self, _thaw, self._frozen, id(owner))

    def version(self, *arrays: np.ndarray[Any, Any]) -> int:
        """An array that has been made writable again counts as changed."""
        for array in arrays:
            if array.flags.writeable:
                array.flags.writeable = False
                self._version += 1
                self._remember(array)
        return self._version

    def _remember(self, array: np.ndarray[Any, Any]) -> None:
        frozen, key = self._frozen, id(array)
        frozen[key] = weakref.ref(array, lambda _: frozen.pop(key, None))


_freezes: weakref.WeakValueDictionary[int, _Freeze] = weakref.WeakValueDictionary()


def _owner_of(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def _tensor_version(tensor: Any) -> tuple[int, Any]:
    """`tensor.data = other` keeps the counter, and a later storage may have the first's address."""
    return tensor._version, weakref.ref(tensor.untyped_storage())


class Watch:
    """Follows one array, and holds no reference to it."""

    def __init__(self, array: Any, name: str) -> None:
        self._name = name
        self._freeze: _Freeze | None = None
        if isinstance(array, np.ndarray):
            owner = _owner_of(array)
            self._freeze = _freezes.setdefault(id(owner), _Freeze(owner))
        elif is_torch(array) and array.is_inference():
            raise ArgumentError(
                f"{name}: is constant, but was made in inference mode, where PyTorch does not "
                "count changes; make it outside, or under torch.no_grad()"
            )
        elif not (is_torch(array) or is_jax(array)):
            raise ArgumentError(
                f"{name}: is constant, but changes to a {type(array).__name__} cannot be seen; "
                "pass an array of NumPy, PyTorch or JAX"
            )
        self._is_tensor = is_torch(array)
        self._seen = self._look(array)
        hashes = os.environ.get("PLIANT_HASH_CONSTANTS") != "0"
        self._memory = None if is_jax(array) else _native.Memory(array, name, hashes)

    def _look(self, array: Any) -> tuple[Any, ...]:
        version: Any = None
        if self._is_tensor:
            version = _tensor_version(array)
        elif self._freeze:
            owner = _owner_of(array)
            version = self._freeze.version(owner, array)
            lender: Any = owner.base  # a tensor, after tensor.numpy()
            if is_torch(lender) and not lender.is_inference():
                version = version, lender._version
        return version, _native.fingerprint(array, self._name)

    def sees_change(self, array: Any, page_faults: int) -> bool:
        if self._look(array) != self._seen:
            return True
        # No version counts a write through `.data`, or through a view from before the freeze.
        return self._memory is not None and self._memory.has_changed(page_faults)
