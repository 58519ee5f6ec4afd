"""Pliant: compile a tensor program once, and run it at every size."""

from ._errors import (
    ArgumentError,
    CompilerError,
    Error,
    FileError,
    FormatError,
    OutOfMemoryError,
    UnsupportedError,
)
from ._stats import stats

__all__ = [
    "ArgumentError",
    "CompilerError",
    "Error",
    "FileError",
    "FormatError",
    "OutOfMemoryError",
    "UnsupportedError",
    "stats",
]
