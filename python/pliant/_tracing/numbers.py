"""Range checks for Python's numbers, so that a dtype never wraps a number that it cannot hold."""

from __future__ import annotations

from typing import Any

from .._binding.graph import Value
from .array import Array, Scalar
from .trace import Trace, user_line

LIMITS = {f"i{bits}": (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (8, 16, 32, 64)}
LIMITS |= {f"u{bits}": (0, 2**bits - 1) for bits in (8, 16, 32, 64)}


def refuse_unless(condition: Any, error: type[Exception], message: str) -> None:
    """Raises `error` if the condition is false now, or has the program check it at each call."""
    if not isinstance(condition, Array):
        if not condition:
            raise error(f"{user_line()}: {message}")
        return
    trace, holds = condition.trace, condition.value
    if holds.size_text is None:
        trace.op("check", trace.op("where", holds, 0, 1), 0, 1, f"{user_line()}: {message}:")
    elif trace.graph.prove(holds) is False:
        raise error(f"{user_line()}: {message}")
    else:
        trace.op("require", holds, f"{user_line()}: {message}")


def check_fits(trace: Trace, number: Any, dtype: str) -> None:
    """Checks a number, or an int64 value of rank 0, that is about to become this dtype."""
    if dtype not in LIMITS or isinstance(number, bool):
        return
    low, high = LIMITS[dtype]
    if isinstance(number, Value):
        number = Scalar(trace, number, "a value")
    if isinstance(number, Scalar) and number.kind is int and dtype == "i64":
        return
    message = f"{number!r} is out of bounds for {dtype}"
    if isinstance(number, float):
        refuse_unless((number >= float(low)) & (number < float(high + 1)), OverflowError, message)
    else:
        refuse_unless(number >= low, OverflowError, message)
        refuse_unless(number <= high, OverflowError, message)
