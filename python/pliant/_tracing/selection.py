"""Arrays whose length depends on data, such as x[mask]."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NoReturn, ParamSpec

from .._binding.graph import Value
from .._errors import TracingError
from .array import Array, is_number
from .operands import asarray, plain
from .trace import Trace, user_line

_Parameters = ParamSpec("_Parameters")


class Selection(Array):
    """It has room for the greatest length, and zeros from `count` on. Its `value` is refused, so
    no function that does not know of selections can take those zeros for elements."""

    def __init__(self, trace: Trace, padded: Value, count: Value) -> None:
        super().__init__(trace, padded)
        self.count = count

    def _refuse(self) -> NoReturn:
        raise TracingError(
            f"{user_line()}: this needs a length, and that of a selection depends on data; "
            "use pliant.where"
        )

    @property
    def value(self) -> Value:
        self._refuse()

    def __len__(self) -> int:
        self._refuse()

    def __setitem__(self, key: Any, updates: Any) -> None:  # type: ignore[override]
        """Only as `selection += y` does it."""
        if key is not Ellipsis or not isinstance(updates, Selection):
            self._refuse()
        self.require_length(updates.count)
        self._value = asarray(updates.padded, self.dtype).value

    @property
    def padded(self) -> Array:
        return Array(self.trace, self._value)

    @property
    def shape(self) -> tuple[Any, ...]:
        return (Array(self.trace, self.count), *self.padded.shape[1:])

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    def require_length(self, count: Value) -> None:
        if count is not self.count:
            what = f"{user_line()}: the lengths of two selections differ by"
            self.trace.op("check", self.count - count, 0, 1, what)

    def chosen(self, x: Value, fill: Any = 0) -> Value:
        """x in the rows that are real, and `fill` in the others."""
        op, rows = self.trace.op, self._value.shape[0]
        places = op("reshape", op("arange", 0, rows), [rows] + [1] * (max(x.rank, 1) - 1))
        return op("where", places < self.count, x, op("cast", fill, x.dtype))

    def like(self, x: Array) -> Selection:
        """A selection of this length, from an array with as much room."""
        return Selection(self.trace, self.chosen(x.value), self.count)


def keeping_selections(function: Callable[_Parameters, Array]) -> Callable[_Parameters, Array]:
    """Lets an elementwise function take selections of one length, with arrays that broadcast to
    one of their rows."""

    @functools.wraps(function)
    def call(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> Array:
        first = next((x for x in args if type(x) is Selection), None)
        if first is None:
            return function(*args, **kwargs)

        def unwrapped(x: Any) -> Any:
            if isinstance(x, str) or is_number(x):
                return x
            if isinstance(x, Selection) and x.ndim == first.ndim:
                first.require_length(x.count)
                return x.padded
            row = asarray(x).value
            if row.rank >= first.ndim:
                first._refuse()
            # Masking the row keeps what the function makes of the padding out of its gradient.
            shape = [1] * (first.ndim - row.rank) + list(row.shape)
            return Array(first.trace, first.chosen(first.trace.op("reshape", row, shape)))

        on_arrays: Callable[..., Array] = function
        return first.like(on_arrays(*(unwrapped(plain(x)) for x in args), **kwargs))

    return call
