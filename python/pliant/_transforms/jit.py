"""pliant.jit. A warm call stays in native/dispatcher.c, which matches it against routes: cached
patterns of arguments, each with its program. This module takes the calls that match no route."""

from __future__ import annotations

import functools
import os
import threading
import time
import types
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, overload

from .. import _native
from .._binding.cached import cached_attribute
from .._binding.interop import is_array
from .._bridges import jax as jax_bridge
from .._bridges import torch as torch_bridge
from .._calls.call import Call, Layout, Signature
from .._calls.constants import Precision
from .._calls.export import export
from .._calls.store import Path
from .._calls.variant import Variant
from .._errors import (
    ArgumentError,
    GuardError,
    RecompileWarning,
    TracingError,
    UnsupportedError,
    user_stacklevel,
)
from .._numpy.symbolic_builtins import call_traced
from .._outside.following import tracing_lock
from .._tracing.array import Array, is_number
from .._tracing.operands import is_jax_tracer
from .._tracing.reads import Miss
from .._tracing.trace import Trace, active
from .._tracing.tree import flatten

_P = ParamSpec("_P")

MAX_VARIANTS = 64
_MAX_ROUTES = 4 * MAX_VARIANTS


@dataclass(frozen=True)
class JitStats:
    calls: int
    compiles: int
    compile_seconds: float  # tracing included
    variants: int  # held now
    misses: tuple[str, ...]  # why the latest variants after the first were needed


def _difference(old: Layout, new: Layout) -> tuple[str, bool]:
    """How a call differs from an earlier one, and whether the user declared that it compiles."""
    if old.structures != new.structures:
        odd = {form.path for form in old.forms} ^ {form.path for form in new.forms}
        return f"the arguments are nested differently{f' at {min(odd)}' if odd else ''}", False
    for before, now in zip(old.forms, new.forms, strict=True):
        if str(before) != str(now) or (before.kind == "static" and before != now):
            return f"{now.path} is {now}, and was {before}", now.declared
    return "the arguments differ", False


class Jit(_native.Dispatcher, Generic[_P]):
    """A function that is compiled at its first call. Only `jit` makes one."""

    def __init__(
        self,
        function: Callable[_P, Any],
        static: Collection[str],
        strict: bool,
        device: str | None,
        constant: Collection[str],
        precision: Precision,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._strict, self._device = function, strict, device
        self._name = getattr(function, "__name__", type(function).__name__)
        self._static = [static] if isinstance(static, str) else static
        self._constant = [constant] if isinstance(constant, str) else constant
        self._precision = precision
        self._variants: list[Variant] = []  # the latest first
        self._locks: dict[int, threading.RLock] = {}
        self._misses: list[str] = []
        self._slow_calls = self._compiles = 0
        self._seconds = 0.0
        self._latest_change = "", 0  # why it was last traced for the outside, and the hits by then

    if TYPE_CHECKING:

        def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> Any: ...

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str:
        return str(getattr(self, "__qualname__", self._name))  # by name, like any function

    def __repr__(self) -> str:
        return f"<pliant.jit of {self._name}>"

    @cached_attribute
    def _signature(self) -> Signature:  # lazy, since annotations may name later definitions
        return Signature(self._function, self._static, self._constant)

    @property
    def stats(self) -> JitStats:
        calls, misses = self._hits + self._slow_calls, tuple(self._misses)
        return JitStats(calls, self._compiles, self._seconds, len(self._variants), misses)

    def explain(self, *, graph: bool = False, kernels: bool = False) -> str:
        """Each variant's arguments and guards. `graph` adds its graph as text, and `kernels` what
        `pliant explain` shows: its steps, what was fused into each, and its memory."""
        lines = [f"{self._name}: {len(self._variants)} compiled"]
        for number, variant in enumerate(reversed(self._variants), 1):
            details = variant.explain() + (variant.graph.text().splitlines() if graph else [])
            details += variant.graph.explanation().splitlines() if kernels else []
            lines += [f"variant {number}", *(f"  {line}" for line in details)]
        return "\n".join(lines + [f"miss: {reason}" for reason in self._misses])

    def export(
        self,
        path: Path,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        isa: str | None = None,
    ) -> None:
        """Writes the program for calls like this one, at all sizes, to run with no compiler: C
        source if `path` ends in ".c", and else a shared library. Beside "f.so" go a header, and
        "f.state.safetensors" with the arrays from outside and the Store tensors that it uses."""
        if self._precision.rounds:
            raise UnsupportedError(
                f"{self._name}: an export takes constants as plain arguments, so it cannot honour "
                "weights or compute; keep the matrices in a Store"
            )
        call = Call(self._signature, tuple(args), dict(kwargs or {}))
        export(Variant(self._function, call, self._precision), call, path, isa)

    # ---- A call with no route ----

    def _miss(self, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Any:
        if trace := active():
            self._check_inlining(trace, args, kwargs or {})
            return call_traced(self._function, *args, **kwargs or {})
        if not self._signature.is_current(self._function):
            vars(self).pop("_signature", None)
        call = Call(self._signature, args, kwargs or {})
        variant = self._variant_for(call)
        self._slow_calls += 1
        arguments = variant.arguments(call)
        try:
            if any(map(is_jax_tracer, arguments)):
                return jax_bridge.call(variant, call)
            if torch_bridge.records_gradients(arguments):
                return torch_bridge.call(variant, call)
            library = call.library(variant.captured(call))
            admit, after = torch_bridge.hooks(arguments, variant.updated)
            results = variant.program(library)(*arguments)
        except ArgumentError as error:
            raise ArgumentError(call.example.spell(str(error))) from None
        if after:
            after[0](tuple(arguments[i] for i in after[1]))
        self._add_route(call, variant, library, (admit, after))
        return variant.assemble(results, call)

    def _check_inlining(self, trace: Trace, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Only the outermost function has arguments, so only it can store them."""
        if not self._precision.rounds:
            return
        bound = self._signature.python.bind(*args, **kwargs)
        bound.apply_defaults()
        for name, argument in bound.arguments.items():
            for path, x, _ in (
                flatten(argument, name)[0] if self._signature.specs[name].constant else ()
            ):
                if is_number(x) or not (isinstance(x, Array) or is_array(x)):
                    continue
                if not isinstance(x, Array) or trace.constants.get(x.root.value) != self._precision:
                    raise TracingError(
                        f"{self._name} is called inside another jitted function, which must take "
                        f"{path} as a constant too, with the same weights and compute"
                    )

    def _add_route(
        self, call: Call, variant: Variant, library: str, hooks: tuple[Any, Any]
    ) -> None:
        if not variant.recording.unrepeatable:
            rest = variant.program(library), variant.recording.template, *hooks, variant
            self._routes.insert(0, (*variant.route(call), *rest))
            del self._routes[_MAX_ROUTES:]

    def _alike(self, call: Call) -> list[Variant]:
        return [
            v
            for v in list(self._variants)
            if v.layout == call.layout
            and v.takes_gpu_arrays == call.on_gpu
            and not v.trace.broken_guard(call.example)
        ]

    def _find(self, call: Call) -> Variant | None:
        repeatable = (v for v in self._alike(call) if not v.recording.unrepeatable)
        return next((v for v in repeatable if not v.miss(call)), None)

    def _variant_for(self, call: Call) -> Variant:
        # Each process has its own lock, since a fork may copy a lock that another thread holds.
        return self._find(call) or self._compile(
            call, self._locks.setdefault(os.getpid(), threading.RLock())
        )

    def _compile(self, call: Call, lock: threading.RLock) -> Variant:
        with lock:
            start = time.perf_counter()
            with tracing_lock():
                if found := self._find(call):
                    return found
                alike = self._alike(call)
                misses = {v: v.miss(call) for v in alike if not v.recording.unrepeatable}
                variant = Variant(self._function, call, self._precision, self._device)
            twin = next((v for v in alike if variant.has_program_of(v)), None)
            if alike:
                self._report_change(variant, alike[0], misses.get(alike[0]), compiles=not twin)
            elif self._variants:
                self._report_miss(call)
            variant.compile(twin)
            self._seconds += time.perf_counter() - start
            self._compiles += not twin
            spent = [v for v in alike if not ((miss := misses.get(v)) and miss.may_return)]
            current = [v for v in self._variants if v not in spent]
            self._variants = [variant, *current[: MAX_VARIANTS - 1]]
            self._routes[:] = [route for route in list(self._routes) if route[-1] in self._variants]
            return variant

    def _report_change(self, new: Variant, old: Variant, miss: Miss | None, compiles: bool) -> None:
        """Reports a call that is traced again because of something outside."""
        reason = old.recording.unrepeatable
        if miss:
            reason = f"{miss.name} has changed; pass what changes as an argument"
        earlier, self._latest_change = self._latest_change, (reason, self._hits)
        if compiles:
            self._report(reason)
        elif earlier == self._latest_change or (new.recording.unrepeatable and not miss):
            message = f"{self._name} is traced at every call: {reason}"
            warnings.warn(message, RecompileWarning, stacklevel=user_stacklevel())

    def _report_miss(self, call: Call) -> None:
        nearest = next((v for v in self._variants if v.layout == call.layout), self._variants[0])
        if nearest.layout != call.layout:
            self._report(*_difference(nearest.layout, call.layout))
        elif guard := nearest.trace.broken_guard(call.example):
            legend = call.example.legend(guard.text)
            reason = f"{guard.line} assumed {call.example.spell(guard.text)}"
            self._report(reason + (f", but {legend}" if legend else ""))
        else:
            self._report("the arrays are on another device")

    def _report(self, reason: str, expected: bool = False) -> None:
        if self._strict:
            raise GuardError(f"{self._name} is strict, and would have to compile again: {reason}")
        if not expected:
            warnings.warn(
                f"{self._name} compiles again: {reason}",
                RecompileWarning,
                stacklevel=user_stacklevel(),
            )
        self._misses = [*self._misses[1 - MAX_VARIANTS :], reason]


@overload
def jit(
    function: Callable[_P, Any],
    /,
    *,
    static: Collection[str] = (),
    strict: bool = False,
    device: str | None = None,
    constant: Collection[str] = (),
    weights: str | None = None,
    compute: str = "auto",
) -> Jit[_P]: ...
@overload
def jit(
    *,
    static: Collection[str] = (),
    strict: bool = False,
    device: str | None = None,
    constant: Collection[str] = (),
    weights: str | None = None,
    compute: str = "auto",
) -> Callable[[Callable[_P, Any]], Jit[_P]]: ...
def jit(
    function: Callable[..., Any] | None = None,
    /,
    *,
    static: Collection[str] = (),
    strict: bool = False,
    device: str | None = None,
    constant: Collection[str] = (),
    weights: str | None = None,
    compute: str = "auto",
) -> Any:
    """Compiles a NumPy-style function once, for every size.

    Arguments are arrays (NumPy, PyTorch, JAX, or anything with DLPack or the buffer protocol) and
    numbers, in tuples, lists, dicts and dataclasses. Every axis, int and float is symbolic, except
    in the parameters that `static` names or that are annotated `Static`.

    What tracing has to assume becomes a guard. A call that breaks one compiles a variant and warns
    why; with `strict`, it raises GuardError.

    `device` is "cpu" or "cuda". By default it is the GPU if an array is there, and else
    PLIANT_DEVICE or the CPU. Results stay on the GPU only if an array was there.

    The matrices in parameters that `constant` names, or that are annotated `Constant`, are copied
    and packed once for each array, and again when it changes. A NumPy array is read-only meanwhile.
    `weights` ("f32", "f16", "bf16", "int8" or "int4") is the format of those copies, and `compute`
    ("auto", "f32" or "bf16") says how the activations that meet them are rounded.
    """
    precision = Precision(weights, compute)

    def decorate(function: Callable[_P, Any]) -> Jit[_P]:
        return Jit(function, static, strict, device, constant, precision)

    return decorate if function is None else decorate(function)
