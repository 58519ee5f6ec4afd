"""Recording what NumPy, JAX and PyTorch compute from outside arrays while a function is traced.
Each call replays it from the tape on the current arrays, as plain Python would.

PyTorch reports its operations to a mode. The others have no such hook, so the function gets a
StandIn for each of their arrays."""

from __future__ import annotations

import contextlib
import copy
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from .._binding.interop import is_torch
from .._errors import TracingError
from .._tracing.array import Array, Scalar
from .._tracing.reads import MISSING, Check, Op, Tape, is_atom
from .._tracing.stand_in import (
    IN_PLACE,
    StandIn,
    Unfollowable,
    leaves,
    mapped,
    original,
    read_only,
    takes_stand_in,
)

_COMPARABLE = ("dtype", "device", "layout", "Size")  # PyTorch's


class _Operand(NamedTuple):
    place: int


def _with_operands(function: Callable[..., Any], call: Any, *operands: Any) -> Any:
    args, kwargs = mapped(lambda x: operands[x.place] if type(x) is _Operand else x, call)
    return function(*args, **kwargs)


def _is_comparable(x: Any) -> bool:
    return is_atom(x) or (type(x).__module__ == "torch" and type(x).__name__ in _COMPARABLE)


def write_refused(name: str) -> TracingError:
    return TracingError(
        f"{name} cannot be written: it is from outside. Pass it as an argument, or write to a copy"
    )


class Eager:
    def __init__(self, tape: Tape) -> None:
        self.tape: Tape | None = tape  # until the function has returned
        self.thread = threading.get_ident()
        self._exposed: set[int] = set()
        self.roots: set[int] = set()  # cells with arrays from outside, and not with results
        self.tensors: dict[int, int] = {}  # by id, the cell of each that is followed
        self._local: dict[int, Any] = {}  # tensors that depend on nothing from outside
        self._unnamed: list[Any] = []  # tensors of unknown origin
        self._tape = tape
        self._paused = False

    def cell_of(self, x: Any) -> int | None:
        if type(x) is StandIn:
            return x._cell if x._eager is self else None
        return self.tensors.get(id(x))

    @property
    def is_recording(self) -> bool:
        return self.tape is not None and not self._paused and self.thread == threading.get_ident()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Stops recording, as when Pliant itself inspects a tensor."""
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def _shown(self, cell: int) -> Any:
        """What the function gets for a result."""
        tape, value = self._tape, self._tape.values[cell]
        if is_torch(value) or takes_stand_in(value):
            tape.expect(cell, Check.TYPE, type(value))
            if not is_torch(value):
                return StandIn(self, cell, value)
            self.tensors.setdefault(id(value), cell)
            return value
        if all(map(_is_comparable, leaves(value))):
            tape.expect(cell, Check.EQUAL, mapped(lambda x: x, value))
            return value
        if not isinstance(value, tuple | list):
            raise Unfollowable
        tape.expect(cell, Check.ITEMS, (type(value), *[MISSING] * len(value)))
        name = tape.names[cell]
        items = [self._shown(tape.add(Op.ITEM, (cell,), i, x, name)) for i, x in enumerate(value)]
        return getattr(type(value), "_make", type(value))(items)

    def _record(self, function: Callable[..., Any], call: Any, result: Any) -> int:
        tape, cells = self._tape, list[int]()

        def operand(x: Any) -> Any:
            if (cell := self.cell_of(x)) is not None:
                cells.append(cell)
                return _Operand(len(cells) - 1)
            if isinstance(x, Scalar):
                return x.item()
            x = original(x)  # the function may change its own array later
            return x.clone() if is_torch(x) else copy.copy(x) if isinstance(x, np.ndarray) else x

        args, kwargs = mapped(operand, call)
        name = tape.names[cells[0]]
        if kwargs or sum(type(x) is _Operand for x in args) < len(cells):
            function = functools.partial(_with_operands, function, (args, kwargs))
        else:
            cells = [cells[x.place] if type(x) is _Operand else tape.constant(x) for x in args]
        return tape.add(Op.CALL, tuple(cells), function, result, name)

    # ---- NumPy and JAX ----

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Runs and records a call. Only earlier results are writable, so any other write fails."""

        def passed(x: Any) -> Any:
            if isinstance(x, Scalar):
                return x.item()
            cell = self.cell_of(x)
            return read_only(original(x)) if cell is None or cell in self.roots else x._array

        given, named = mapped(passed, (args, kwargs))
        with self.paused():
            result = original(function(*given, **named))
            return self._shown(self._record(function, (args, kwargs), result))

    def expose(self, cell: int) -> None:
        """Pins an array whose memory is handed out, since its further use cannot be followed."""
        if cell not in self.roots or not isinstance(self._tape.values[cell], np.ndarray):
            self._tape.pin(cell)  # each time, since a result may have been written in between
        elif cell not in self._exposed:
            self._exposed.add(cell)
            self._tape.pin_array(cell)

    # ---- PyTorch ----

    def watching_torch(self) -> contextlib.AbstractContextManager[Any]:
        torch = sys.modules.get("torch")
        if torch is None:
            return contextlib.nullcontext()
        self._autocast = _autocast_state()
        mode: contextlib.AbstractContextManager[Any] = _mode_class()(self)
        return mode

    def add_tensor(self, tensor: Any, cell: int) -> None:
        self.tensors.setdefault(id(tensor), cell)
        self.roots.add(cell)

    def _check_write(self, target: Any) -> None:
        """Only a result of the tape is made anew by each call, and so can be written by it."""

        def overlaps(x: Any) -> bool:
            return is_torch(x) and x.layout == target.layout and _memory_of(x) == _memory_of(target)

        for cell in self.roots:
            if overlaps(self._tape.values[cell]):
                raise write_refused(self._tape.names[cell])
        if any(map(overlaps, [*self._local.values(), *self._unnamed])):
            self._tape.unrepeatable = "it writes values from outside to a tensor of its own"

    def run_torch(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        operands = leaves((args, kwargs))
        name = getattr(function, "__name__", "")
        prints = name == "__repr__" or (name == "__format__" and args[1] == "")
        if self._paused or prints or any(type(x) is Array for x in operands):
            return function(*args, **kwargs)
        torch, tape = sys.modules["torch"], self._tape
        for x in operands:
            if is_torch(x) and id(x) not in self._local and id(x) not in self.tensors:
                self.tensors[id(x)] = tape.constant(x, "a tensor")
                self._unnamed.append(x)
        follows = any(self.cell_of(x) is not None for x in operands)
        for target in filter(is_torch, leaves(_written(name, args, kwargs))) if follows else ():
            self._check_write(target)
        generator = kwargs.get("generator") or torch.default_generator
        # A generator that the function seeds repeats at each call. Outside watches the others.
        state = generator.get_state() if follows or generator is torch.default_generator else None
        given, named = mapped(original, (args, kwargs))
        result = function(*given, **named)
        if result is NotImplemented:
            return result
        if state is not None and not state.equal(generator.get_state()):
            tape.unrepeatable = f"torch's {name} draws random numbers"
        if not follows:
            self._local.update((id(x), x) for x in leaves(result) if is_torch(x))
            return result
        if _autocast_state() != self._autocast:
            tape.unrepeatable = "it changes torch.autocast"
        if not torch.is_grad_enabled():
            function = torch.no_grad()(function)
        cell = self._record(function, (args, kwargs), result)
        try:
            shown = self._shown(cell)
        except Unfollowable:
            tape.unrepeatable = f"it uses the result of {name} on {tape.names[cell]}"
            return result
        tape.operations[cell].optional = function == torch.Tensor.T.__get__
        return shown


def _memory_of(tensor: Any) -> Any:
    return tensor.untyped_storage()._cdata


def _autocast_state() -> list[Any]:
    torch = sys.modules["torch"]
    return [torch.is_autocast_enabled(x) and torch.get_autocast_dtype(x) for x in ("cpu", "cuda")]


def _written(name: str, args: Any, kwargs: Any) -> Any:
    """The arguments that an operation of PyTorch writes."""
    is_method = name.endswith("_") and not name.endswith("__")
    is_operator = name in ("__setitem__", "__set__", *(f"__i{op}__" for op in IN_PLACE))
    if is_method or is_operator or kwargs.get("inplace"):
        return args[:1] or list(kwargs.values())[:1]
    return kwargs.get("out")


@functools.cache
def _mode_class() -> Any:
    class Mode(sys.modules["torch"].overrides.TorchFunctionMode):  # type: ignore[misc]
        def __init__(self, eager: Eager) -> None:
            super().__init__()
            self._eager = eager

        def __torch_function__(
            self, function: Any, _: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            return self._eager.run_torch(function, args, kwargs or {})

    return Mode
