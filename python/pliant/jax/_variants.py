"""The programs for calls that agree in everything but the sizes of their leaves."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from .._calls.stats import count
from ._axes import Axes, Dimensions, Sizes, axis_name
from ._comparisons import Guard
from ._formulas import renamed, symbols_in
from ._guesses import parameter_flags, repeated_leaves
from ._program import Compiled, Trace
from ._search import Search
from ._signature import Signature


@dataclass
class Variant:
    axes: Axes
    trace: Trace
    compiled: Compiled

    def misfit(self, sizes: Sizes) -> str | None:
        """What it assumes and the call lacks."""
        for name, size in self.axes.fixed.items():
            if sizes[name] != size:
                return f"{name} == {size}"
        positive = [Guard(f"{name} - 1", ">=") for name in self.trace.symbols]
        guards = [*positive, *self.axes.guards(), *self.trace.guards]
        return next((str(guard) for guard in guards if not guard.holds(sizes)), None)

    def describe(self, paths: Sequence[str]) -> list[str]:
        shapes = [f"[{', '.join(shape)}]" for shape in self.trace.shapes]
        lines = [
            f"{p}: {shape}" for p, shape in zip(paths, shapes, strict=True) if symbols_in(shape)
        ]
        lines += [
            f"{name} is {self.axes.fixed[name]}: {why}" for name, why in self.axes.reasons.items()
        ]
        assumed = [Guard(margin, ">=") for margin in self.axes.margins] + self.trace.guards
        lines += [f"assumes {guard}" for guard in assumed]
        lines += [
            f"{paths[leaf]}: constant, stored as {x}" for leaf, x in self.compiled.formats.items()
        ]
        info = self.compiled.program.info
        return [
            *lines,
            f"{info['steps']} kernel launches, {len(self.trace.in_place)} results in donated "
            f"memory, {info['state_copies']} of them through a copy",
        ]


class Variants:
    def __init__(self, signature: Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.items: list[Variant] = []  # the latest first
        self.paths: list[str] = []
        self.names: dict[str, str] = {}  # of each axis, as the user would write it
        self._donated: list[int] = []
        self._constant: list[int] = []
        self._fixed: dict[str, int] = {}
        for place, argument in signature.arguments(args, kwargs):
            name = signature.name(place)
            flags = parameter_flags(name, argument)
            for (path, leaf), is_fixed in zip(
                jax.tree.leaves_with_path(argument), flags, strict=True
            ):
                if signature.is_donated(place, args):
                    self._donated.append(len(self.paths))
                if signature.is_constant(place, args):
                    self._constant.append(len(self.paths))
                    is_fixed = True
                self._add_leaf(name + jax.tree_util.keystr(path), jax.typeof(leaf).shape, is_fixed)

    def _first_guess(self, avals: Sequence[Any]) -> Axes:
        tied = {
            axis_name(leaf, axis): axis_name(first, axis)
            for first, *others in repeated_leaves(self.paths, [aval.shape for aval in avals])
            for leaf in others
            for axis in range(avals[leaf].ndim)
        }
        return Axes(self._fixed, {name: x for name, x in tied.items() if name not in self._fixed})

    def _add_leaf(self, path: str, shape: tuple[int, ...], is_fixed: bool) -> None:
        for axis, size in enumerate(shape):
            name = axis_name(len(self.paths), axis)
            self.names[name] = f"{path}.shape[{axis}]"
            if is_fixed:
                self._fixed[name] = size
        self.paths.append(path)

    def spell(self, text: str) -> str:
        return renamed(text, self.names)

    def find(self, sizes: Sizes) -> Variant | None:
        return next((variant for variant in self.items if not variant.misfit(sizes)), None)

    def trace(
        self, function: Callable[..., Any], avals: Sequence[Any], sizes: Sizes
    ) -> tuple[Axes, Trace]:
        def attempt(dimensions: Dimensions) -> Trace:
            # JAX keeps a function's traces, and would not run a known one for its guards.
            return Trace(
                functools.partial(function), avals, self._donated, self._constant, dimensions
            )

        known = self.items[0].axes if self.items else self._first_guess(avals)
        empty = [name for name, size in sizes.items() if size == 0]  # JAX's symbols are 1 or more
        count("traces")
        return Search(attempt, sizes, self.names).run(
            known.carried_over(sizes).fixing(empty, sizes)
        )
