"""Running a function under sys.settrace, to record all that it reads and writes outside."""

from __future__ import annotations

import contextlib
import gc
import inspect
import itertools
import os
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from .._errors import Error
from .._tracing.stand_in import Unfollowable
from .._tracing.tree import leaves_like, split
from .frames import Outside
from .libraries import is_library_name, reads_objects
from .slots import Change

_T = TypeVar("_T")

_TAKE_TREES_APART = (split.__code__, leaves_like.__code__)
# The hook sees only its own thread.
_STARTS_THREADS = {"threading": "start", "concurrent.futures.thread": "submit"}
_NEVER_IGNORED = (split.__module__, "importlib._bootstrap", *_STARTS_THREADS)


class _Tracing:
    lock = threading.RLock()


def _unlock() -> None:
    _Tracing.lock = threading.RLock()


os.register_at_fork(after_in_child=_unlock)


def tracing_lock() -> contextlib.AbstractContextManager[Any]:
    """One thread traces at a time, since tracing puts stand-ins where other threads may look."""
    return _Tracing.lock


def _handles_a_signal(frame: types.FrameType) -> bool:
    """Python calls a handler with the signal's number and the frame that was interrupted."""
    code, values = frame.f_code, frame.f_locals
    arguments = [values.get(name) for name in code.co_varnames[: code.co_argcount]]
    if code.co_flags & inspect.CO_VARARGS:
        rest = values.get(code.co_varnames[code.co_argcount + code.co_kwonlyargcount])
        arguments += rest if type(rest) is tuple else ()
    return any(type(a) is int and b is frame.f_back for a, b in itertools.pairwise(arguments))


class _Hook:
    """Python calls `function` as each function is entered. A debugger's hook is called too."""

    def __init__(self, outside: Outside) -> None:
        self._outside = outside
        self.function: Any = self._on_call
        self.previous: Any = sys.gettrace()
        self._ignored: set[int] = set()  # the namespaces of libraries, by id
        self._aside: types.FrameType | None = None  # a running import or signal handler
        self._collector: int | None = None  # the thread that is collecting garbage

    @contextlib.contextmanager
    def ignoring_collections(self) -> Iterator[None]:
        """Finalizers and gc.callbacks may run at any time, unrelated to the trace."""

        def start(phase: str, info: dict[str, int]) -> None:
            if phase == "start":
                self._collector = threading.get_ident()

        def stop(phase: str, info: dict[str, int]) -> None:
            if phase == "stop":
                self._collector = None

        gc.callbacks.insert(0, start)
        gc.callbacks.append(stop)
        try:
            yield
        finally:
            gc.callbacks[:] = [f for f in gc.callbacks if f is not start and f is not stop]

    def _on_call(self, frame: types.FrameType, event: str, argument: Any) -> Any:
        if id(frame.f_globals) in self._ignored or self._collector == threading.get_ident():
            return None
        module, code = frame.f_globals.get("__name__") or "", frame.f_code
        if not self._aside and _STARTS_THREADS.get(module) == code.co_name:
            self._outside.tape.unrepeatable = "it runs code in another thread"
        if module == "importlib._bootstrap" and not self._aside:
            self._aside = frame
        elif not is_library_name(module) or reads_objects(module):
            if not self._aside and _handles_a_signal(frame):
                self._aside = frame
            if not self._aside:
                self._outside.enter(frame, not is_library_name(module))
        elif code is _TAKE_TREES_APART[0] or code is _TAKE_TREES_APART[1]:
            self._outside.reflect_on(frame.f_locals["tree"])
        elif self.previous is None and module not in _NEVER_IGNORED:
            self._ignored.add(id(frame.f_globals))
        if self.previous is None:
            return self._on_event_aside if frame is self._aside else None
        local = self.previous(frame, event, argument)
        sys.settrace(self.function)  # coverage's hook reinstalls itself
        return self._on_event_aside if frame is self._aside else local

    def _on_event_aside(self, frame: types.FrameType, event: str, argument: Any) -> Any:
        """What a module does as it loads, or a handler on a signal, is not repeated by a call."""
        if event == "return":
            self._aside = None
            if isinstance(argument, types.ModuleType):
                self._outside.add_module(argument.__name__, {})
        return self._on_event_aside


@contextlib.contextmanager
def following(outside: Outside, changes: list[Change]) -> Iterator[None]:
    """Afterwards the outside is as it was, and `changes` has what the function wrote there."""
    hook = _Hook(outside)
    previous = hook.previous
    try:
        with outside.eager.watching_torch(), hook.ignoring_collections():
            sys.settrace(hook.function)
            try:
                yield
            finally:
                if sys.gettrace() is hook.function:
                    sys.settrace(previous)
                elif sys.gettrace() is not None:
                    outside.tape.unrepeatable = "a debugger took over"
    finally:
        hook.function = None  # a cycle, which would keep replaced arrays alive
        changes += outside.restore()
        outside.check_states()


def attempt(record: Callable[[Outside], _T]) -> _T:
    """Some code takes only a real array. Then the function is traced again, with no stand-ins."""
    torch = sys.modules.get("torch")
    if torch and "torch._dynamo" in sys.modules:
        record = torch.compiler.disable(record)
    with tracing_lock():
        outside = Outside(follows_arrays=True)
        try:
            recorded = record(outside)
            if not (outside.tests_types and outside.has_stand_ins):
                return recorded
        except (Exception, Unfollowable) as error:
            if isinstance(error, Error) or not outside.has_stand_ins:
                raise
        return record(Outside(follows_arrays=False))
