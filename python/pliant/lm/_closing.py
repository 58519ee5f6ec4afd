"""A C object that works on a model, and is freed when it is closed or dropped."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, Self

from .._binding.c import CallLock, last_error


class Closable:
    def __init__(
        self, pointer: Any, free: Callable[[Any], None], lock: CallLock, *outliving: object
    ) -> None:
        """A NULL `pointer` raises the latest error. `outliving` are kept until it is freed."""
        if not pointer:
            raise last_error()
        self._pointer, self._call_lock = pointer, lock
        self._free = weakref.finalize(self, lambda _: free(pointer), outliving)
        self._free.atexit = False

    def close(self) -> None:
        """Frees what it holds. The model keeps its weights."""
        with self._call_lock.held():
            self._free()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open(self) -> Any:
        if not self._free.alive:
            raise ValueError(f"the {type(self).__name__.lower()} is closed")
        return self._pointer
