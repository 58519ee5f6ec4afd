"""Noticing where a model's Python branches on the length of its input."""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any

from .refusal import Unpackable, model_line

Formula = Callable[[int], Any]


@dataclasses.dataclass
class Guards:
    """The comparisons that a trace made, by their lines. The trace is right for a length at which
    each gives what it gave then."""

    traced: int
    conditions: dict[tuple[str, str, float], Formula] = dataclasses.field(default_factory=dict)

    def wrap(self, size: int) -> int:
        """A size of a tensor in the traced call."""
        if not size or size % self.traced:
            return size
        factor = size // self.traced
        return Length.of(lambda length: factor * length, self)

    def require(self, length: int) -> None:
        for (line, _, _), holds in self.conditions.items():
            if holds(length) != holds(self.traced):
                raise Unpackable(
                    f"{line} branches on the length, and goes another way for {length}"
                )


class Length(int):
    """An int that is a formula of the length."""

    formula: Formula
    guards: Guards

    @classmethod
    def of(cls, formula: Formula, guards: Guards) -> int:
        length = cls(formula(guards.traced))
        length.formula, length.guards = formula, guards
        return length

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (self.real,)

    def __int__(self) -> int:
        """What becomes of a plain number cannot be followed, so it holds for this length alone."""
        self.guards.conditions[model_line(), "int", 0] = self.formula
        return self.real

    def __float__(self) -> float:
        return float(int(self))

    def __truediv__(self, other: Any) -> Any:
        return float(self) / other

    def __rtruediv__(self, other: Any) -> Any:
        return other / float(self)

    def __pow__(self, other: Any, modulus: Any = None) -> Any:
        return pow(int(self), other, modulus)

    def combined(self, other: float, function: Callable[[Any, Any], Any]) -> Formula:
        if isinstance(other, Length):
            return lambda length: function(self.formula(length), other.formula(length))
        return lambda length: function(self.formula(length), other)


def _arithmetic(function: Callable[[Any, Any], Any]) -> Callable[[Length, Any], Any]:
    def apply(self: Length, other: Any) -> Any:
        if isinstance(other, float):
            return function(float(self), other)
        if not isinstance(other, int):
            return NotImplemented
        return Length.of(self.combined(other, function), self.guards)

    return apply


def _comparison(function: Callable[[Any, Any], bool]) -> Callable[[Length, Any], Any]:
    def compare(self: Length, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        # An equal plain int is the same size, which has passed through code in C.
        holds = self.combined(self if other.real == self.real else other, function)
        self.guards.conditions[model_line(), function.__name__, other.real] = holds
        return holds(self.guards.traced)

    return compare


def _reflected(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda x, y: function(y, x)


for _name in ("add", "sub", "mul", "floordiv", "mod"):
    setattr(Length, f"__{_name}__", _arithmetic(getattr(operator, _name)))
    setattr(Length, f"__r{_name}__", _arithmetic(_reflected(getattr(operator, _name))))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Length, f"__{_name}__", _comparison(getattr(operator, _name)))
