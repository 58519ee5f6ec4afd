"""Communicator: the processes that train one model together."""

from __future__ import annotations

import atexit
import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._binding.c import CallLock, check, ffi, last_error, lib
from .._errors import ArgumentError

_open: list[Communicator] = []


class Communicator:
    """The ranks of an mpi4py communicator. `pliant.world()` gives all ranks, with no mpi4py.

    Every rank makes the same collective calls, in the same order; making a Communicator is one. It
    lasts until the process exits.
    """

    def __init__(self, mpi: Any) -> None:
        if not hasattr(mpi, "py2f"):
            raise ArgumentError(f"expected an mpi4py communicator, got {type(mpi).__name__}")
        self._adopt(lib.pli_communicator_from_mpi(mpi.py2f()))

    def _adopt(self, pointer: Any) -> Communicator:
        if not pointer:
            raise last_error()
        self._pointer, self._call_lock = pointer, CallLock("a Communicator")
        self.rank: int = lib.pli_communicator_rank(pointer)
        self.ranks: int = lib.pli_communicator_ranks(pointer)
        self.threads: int | None = lib.pli_communicator_threads(pointer) or None
        """This rank's share of the CPUs, if others may use the same ones."""
        _open.append(self)
        return self

    @contextlib.contextmanager
    def _held(self) -> Iterator[None]:
        with self._call_lock.held():
            if not self._pointer:
                raise RuntimeError("the Communicator was closed as the process began to exit")
            yield

    @contextlib.contextmanager
    def _before_collective(self) -> Iterator[None]:
        """An exception here keeps this rank from the call, so the others are told."""
        try:
            yield
        except Exception as error:
            text = f"{type(error).__name__}: {error}".encode(errors="replace")
            failure = lib.pli_fail(lib.PLI_ERROR_ARGUMENT, b"%s", ffi.new("char[]", text))
            lib.pli_communicator_agree(self._pointer, failure)
            raise

    def sum(self, values: Any) -> Any:
        """A number or an array, summed over the ranks in float64. Collective."""
        with self._held():
            with self._before_collective():
                sums = np.array(values, np.float64, order="C")
            data = ffi.cast("double *", sums.ctypes.data)
            check(lib.pli_communicator_sum(self._pointer, sums.size, data))
        return sums if sums.ndim else float(sums)

    def __repr__(self) -> str:
        return f"<pliant.Communicator: rank {self.rank} of {self.ranks}>"


@functools.cache
def world() -> Communicator:
    """All the ranks that mpirun or srun started, or else this process alone. The first call is
    collective."""
    return Communicator.__new__(Communicator)._adopt(lib.pli_communicator_world())


def unless_alone(communicator: Communicator | None) -> Communicator | None:
    """The communicator, or None for a single process, which needs no collective calls."""
    if communicator is not None and not isinstance(communicator, Communicator):
        kind = type(communicator).__name__
        raise ArgumentError(f"communicator: expected a pliant.Communicator, got {kind}")
    return communicator if communicator and communicator.ranks > 1 else None


def lock_of(ranks: Communicator | None) -> contextlib.AbstractContextManager[None]:
    return ranks._held() if ranks else contextlib.nullcontext()


def before_collective(ranks: Communicator | None) -> contextlib.AbstractContextManager[None]:
    return ranks._before_collective() if ranks else contextlib.nullcontext()


@atexit.register
def _leave() -> None:
    # After an uncaught exception the rank just exits, and the launcher then ends the whole job.
    while _open and not hasattr(sys, "last_value"):
        communicator = _open.pop()
        pointer, communicator._pointer = communicator._pointer, ffi.NULL
        lib.pli_communicator_free(pointer)
