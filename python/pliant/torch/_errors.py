"""A program's refusals, as the exceptions that code written for eager catches."""

import re

from .._errors import ArgumentError

DIVISION_BY_ZERO = "ZeroDivisionError: integer division or remainder by zero"

# A program can only check that integers lie in a range, so a condition is checked as a flag of 0.
FLAG = "; its flag"
_FLAG_IS_SET = re.compile(rf"{FLAG} 1( \(entry \d+\)) is outside \[0, 1\)")


class OperatorError(ArgumentError, IndexError, RuntimeError):
    """Eager raises an IndexError for some operators and a RuntimeError for others."""


class DivisionError(ArgumentError, ZeroDivisionError, RuntimeError):
    """Eager raises a ZeroDivisionError for ints and a RuntimeError for tensors."""


def as_in_eager(refusal: ArgumentError) -> ArgumentError:
    message = _FLAG_IS_SET.sub(r"\1", str(refusal))
    return (DivisionError if DIVISION_BY_ZERO in message else OperatorError)(message)
