"""pliant.jax.jit: from a call to the program for it."""

from __future__ import annotations

import functools
import threading
import types
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import jax

from .._errors import RecompileWarning, UnsupportedError, user_stacklevel
from . import _private
from ._axes import Sizes
from ._program import Compiled, Launch, Trace
from ._signature import Signature, Statics
from ._variants import Variant, Variants

_MAX_VARIANTS, _MAX_LAUNCHES = 64, 4096
_thread = threading.local()


def _avals(leaves: list[Any]) -> tuple[Any, ...]:
    """Asking isinstance of jax.Array would take most of a call's time."""
    return tuple([x.aval if type(x) is _private.Array else jax.typeof(x) for x in leaves])


class Jit:
    """A function that is compiled at its first call. Only `jit` makes one."""

    def __init__(self, function: Callable[..., Any], signature: Signature) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._signature = function, signature
        self._name = getattr(function, "__name__", type(function).__name__)
        self._lock = threading.RLock()
        self.clear_cache()

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str:
        return str(getattr(self, "__qualname__", self._name))  # by name, like any function

    def __repr__(self) -> str:
        return f"<pliant.jax.jit of {self._name}>"

    def clear_cache(self) -> None:
        self._launches: dict[Hashable, Launch] = {}
        self._variants: dict[Hashable, Variants] = {}
        self._inlined: dict[Hashable, Callable[..., Any]] = {}
        self.compiles = 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _private.is_tracing():
            return self._inline(args, kwargs)
        statics, args, kwargs = self._signature.split(args, kwargs)
        leaves, structure = jax.tree.flatten((args, kwargs))
        avals = _avals(leaves)
        key = structure, statics, _private.settings(), avals
        launch = self._launches.get(key)
        if launch is None:
            with self._lock:
                launch = self._launch_for(key, args, kwargs)
                if len(self._launches) >= _MAX_LAUNCHES:
                    self._launches.clear()
                self._launches[key] = launch
        return launch(leaves)

    def _inline(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._signature.precision.rounds:
            raise UnsupportedError(f"{self._name} has weights or compute, so it must be outermost")
        if not getattr(_thread, "depth", 0):
            warnings.warn(
                f"{self._name} runs on XLA, since it is called inside a transformation of JAX; "
                "put pliant.jax.jit outermost, as in pliant.jax.jit(jax.grad(f))",
                RecompileWarning,
                stacklevel=user_stacklevel(),
            )
        statics, args, kwargs = self._signature.split(args, kwargs)
        leaves, structure = jax.tree.flatten((args, kwargs))
        if (structure, statics) not in self._inlined:
            self._inlined[structure, statics] = jax.jit(self._flat(structure, statics))
        return self._inlined[structure, statics](*leaves)

    def _flat(self, structure: Any, statics: Statics) -> Callable[..., Any]:
        def flat(*leaves: Any) -> Any:
            args, kwargs = statics.restore(*structure.unflatten(leaves))
            return self._function(*args, **kwargs)

        flat.__name__ = flat.__qualname__ = self._name  # for JAX's errors
        return flat

    def _launch_for(self, key: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Launch:
        structure, statics, settings, avals = key
        form = structure, statics, settings, tuple((x.dtype, x.ndim, x.weak_type) for x in avals)
        variants = self._variants.get(form) or Variants(self._signature, args, kwargs)
        sizes = Sizes([aval.shape for aval in avals])
        variant = variants.find(sizes)
        if variant is None:
            _thread.depth = getattr(_thread, "depth", 0) + 1
            try:
                axes, trace = variants.trace(self._flat(structure, statics), avals, sizes)
            finally:
                _thread.depth -= 1
            compiled = self._compiled_like(trace)
            if compiled is None:
                if variants.items:
                    self._report(variants, sizes)
                compiled = Compiled(trace, self._signature.precision)
                self.compiles += 1
            variant = Variant(axes, trace, compiled)
            variants.items = [variant, *variants.items[: _MAX_VARIANTS - 1]]
            self._variants[form] = variants
        return Launch(variant.trace, variant.compiled, avals, sizes)

    def _compiled_like(self, trace: Trace) -> Compiled | None:
        """Traces often differ only in what a graph does not have, such as a weak type."""
        known = (variant for variants in self._variants.values() for variant in variants.items)
        return next((variant.compiled for variant in known if variant.trace.key == trace.key), None)

    def _report(self, variants: Variants, sizes: Sizes) -> None:
        """A first compile is never reported, since parameters often allow an axis just one size."""
        latest = variants.items[0]
        fixed = latest.axes.fixed
        name = next((name for name in latest.axes.reasons if sizes[name] != fixed[name]), None)
        if name:
            message = (
                f"compiles for each value of {variants.spell(name)}, which JAX cannot trace as a "
                f"symbol: {latest.axes.reasons[name]}"
            )
        else:
            message = (
                f"compiles again: it had to assume {variants.spell(str(latest.misfit(sizes)))}"
            )
        warnings.warn(f"{self._name} {message}", RecompileWarning, stacklevel=user_stacklevel())

    def explain(self, *, kernels: bool = False) -> str:
        """Each variant's symbolic axes, and what it assumes. `kernels` adds what `pliant explain`
        shows: its steps, what was fused into each, and its memory."""
        lines = [f"{self._name}: {self.compiles} compiled"]
        for variants in self._variants.values():
            for variant in reversed(variants.items):
                details = variant.describe(variants.paths)
                details += variant.compiled.graph.explanation().splitlines() if kernels else []
                lines += ["variant", *(f"  {variants.spell(line)}" for line in details)]
        return "\n".join(lines)


def jit(fun: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """As jax.jit, but one compile serves every size of the data.

    Parameters keep their shapes, each other axis is a symbol, and axes that must be equal are
    found. An axis that JAX cannot trace as a symbol is compiled in, and its second value gives a
    warning that says why.

    It takes `static_argnums`, `static_argnames`, `donate_argnums` and `donate_argnames`. Donated
    arrays are updated in place. The matrices in `constant_argnums` or `constant_argnames` are
    packed once for each array, with the `weights` and `compute` of pliant.jit."""

    def decorate(function: Callable[..., Any]) -> Jit:
        return Jit(function, Signature(function, **options))

    return decorate if fun is None else decorate(fun)
