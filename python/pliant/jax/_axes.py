"""What a trace assumes of a call's axes. Each axis starts as a symbol of its own, "a3_1" for axis 1
of leaf 3, and facts then tie symbols together, bound them or fix them."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax

from ._comparisons import Guard, Scope
from ._formulas import evaluate, symbols_in

Shapes = Sequence[tuple[int, ...]]


def axis_name(leaf: int, axis: int) -> str:
    return f"a{leaf}_{axis}"


class Sizes(dict[str, int]):
    """A call's axes by name. "a3_1_by2" is half of that axis, rounded up."""

    def __init__(self, shapes: Shapes) -> None:
        super().__init__(
            (axis_name(leaf, axis), size)
            for leaf, shape in enumerate(shapes)
            for axis, size in enumerate(shape)
        )

    def __missing__(self, name: str) -> int:
        whole, by, divisor = name.rpartition("_by")
        if not by:
            raise KeyError(name)
        return -(-self[whole] // int(divisor))


class Dimensions(dict[str, Any]):
    """JAX's dimension for each name, made when it is first asked for."""

    def __init__(self, axes: Axes, scope: Any) -> None:
        super().__init__(axes.fixed)
        self._tied, self.scope = axes.tied, scope
        self.symbols: list[str] = []

    def __missing__(self, name: str) -> Any:
        if not symbols_in(name):
            raise KeyError(name)
        if name in self._tied:
            self[name] = self.of(self._tied[name])
        else:
            (self[name],) = jax.export.symbolic_shape(name, scope=self.scope)
            self.symbols.append(name)
        return self[name]

    def of(self, formula: str) -> Any:
        return evaluate(formula, self, jax.core.min_dim, jax.core.max_dim)


@dataclass(frozen=True)
class Axes:
    fixed: dict[str, int] = field(default_factory=dict)
    tied: dict[str, str] = field(default_factory=dict)  # to a formula of other symbols
    margins: tuple[str, ...] = ()  # formulas that are 0 or more
    reasons: dict[str, str] = field(default_factory=dict)  # for the fixed that JAX needs as numbers

    def guards(self) -> list[Guard]:
        """What a call must have, besides the fixed sizes."""
        ties = [Guard(f"{name} - ({formula})", "==") for name, formula in self.tied.items()]
        return ties + [Guard(margin, ">=") for margin in self.margins]

    def carried_over(self, sizes: Sizes) -> Axes:
        """What is still true of another call, to spare the search for it."""
        fixed = {
            n: sizes[n] for n, old in self.fixed.items() if n in self.reasons or sizes[n] == old
        }
        tied = {n: f for n, f in self.tied.items() if Guard(f"{n} - ({f})", "==").holds(sizes)}
        margins = tuple(margin for margin in self.margins if Guard(margin, ">=").holds(sizes))
        return Axes(fixed, tied, margins, self.reasons)

    def fixing(self, names: Sequence[str], sizes: Sizes, reason: str | None = None) -> Axes:
        reasons = self.reasons | dict.fromkeys(names, reason) if reason else self.reasons
        return replace(self, fixed=self.fixed | {n: sizes[n] for n in names}, reasons=reasons)

    def dimensions(self, sizes: Sizes) -> Dimensions:
        plain = Dimensions(self, jax.export.SymbolicScope())
        margins = filter(jax.export.is_symbolic_dim, map(plain.of, self.margins))
        return Dimensions(self, Scope([f"{margin} >= 0" for margin in margins], sizes))

    def bounding(self, *margins: str) -> Axes | None:
        """None here and below means that there is nothing new to assume."""
        new = [margin for margin in margins if margin not in self.margins]
        return replace(self, margins=(*self.margins, *new)) if new else None

    def equating(self, difference: str, sizes: Sizes) -> Axes | None:
        """Assumes what makes the formula 0 in a way that JAX can see."""
        plain = Dimensions(self, jax.export.SymbolicScope())
        return (
            self._choosing_sides(difference, sizes, plain)
            or self._dividing(difference, sizes)
            or self._solving(difference, sizes, plain)
        )

    def _choosing_sides(self, formula: str, sizes: Sizes, plain: Dimensions) -> Axes | None:
        """Resolves each min and max, such as that of `table[:n]`, as the example does."""
        margins = []

        def ordered(a: Any, b: Any) -> tuple[Any, Any]:
            excess = evaluate(str(b - a), sizes)
            # On a tie, a symbol is taken to be within its limit, and not beyond it.
            if excess < 0 or (excess == 0 and not jax.export.is_symbolic_dim(a)):
                a, b = b, a
            margins.append(str(b - a))
            return a, b

        evaluate(formula, plain, lambda a, b: ordered(a, b)[0], lambda a, b: ordered(a, b)[1])
        return self.bounding(*filter(symbols_in, margins))

    def _dividing(self, formula: str, sizes: Sizes) -> Axes | None:
        """Keeps the example's remainder of an axis, by the least divisor that ends a division."""

        def divisions(text: str) -> int:
            return text.count("mod(") + text.count("floordiv(")

        if not divisions(formula):
            return None
        numbers = set(map(int, re.findall(r"\b\d+", formula)))
        divisors = {d for n in numbers for d in (n, *range(2, min(n, 256))) if n > 1 and n % d == 0}
        for divisor, name in itertools.product(sorted(divisors), symbols_in(formula)):
            multiple = f"{divisor}*{name}_by{divisor} - {-sizes[name] % divisor}"
            axes = replace(self, tied=self.tied | {name: multiple})
            rest = Dimensions(axes, jax.export.SymbolicScope()).of(formula)
            if divisions(str(rest)) < divisions(formula):
                return axes
        return None

    def _solving(self, formula: str, sizes: Sizes, plain: Dimensions) -> Axes | None:
        difference, solutions = plain.of(formula), {}
        for name in reversed(symbols_in(formula)):
            for sign in 1, -1:
                value = str(plain[name] - sign * difference)
                if name not in symbols_in(value):
                    solutions[name] = value
        if not solutions:  # such as `4*n - 32`, which has one root
            names = symbols_in(formula)
            return self.fixing(names, sizes) if len(names) == 1 and "(" not in formula else None
        # `n = m + 1` is positive by itself, and `m = n - 1` only under a further assumption.
        name = min(solutions, key=lambda name: "-" in solutions[name])
        if not symbols_in(solutions[name]):
            return replace(self, fixed=self.fixed | {name: int(solutions[name])})
        margins = (f"{name} - 1",) if "-" in solutions[name] else ()
        return replace(
            self, tied=self.tied | {name: solutions[name]}, margins=self.margins + margins
        )
