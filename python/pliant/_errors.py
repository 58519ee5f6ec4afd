"""Pliant's exceptions. Each is also the built-in exception that its cause suggests."""

import sys


class Error(Exception):
    """The base of Pliant's own exceptions."""


class ArgumentError(Error, ValueError):
    """A wrong shape, dtype, name, index or option. A refused call has changed nothing."""


class OutOfMemoryError(Error, MemoryError):
    """There is not enough memory."""


class FileError(Error, OSError):
    """A file or a download is missing or unreadable."""


class FormatError(Error, ValueError):
    """A file or a text is damaged."""


class UnsupportedError(Error, NotImplementedError):
    """Valid, but beyond what Pliant implements."""


class CompilerError(Error, RuntimeError):
    """The system's C compiler, or NVRTC, failed."""


class DeviceError(Error, RuntimeError):
    """A GPU or its driver failed. State on it may be lost."""


class TracingError(Error, TypeError):
    """Python asked for something that only exists once the program runs."""


class GuardError(Error, ValueError):
    """A strict function would have had to compile again."""


class RecompileWarning(UserWarning):
    """A jitted function compiles another variant."""


for _kind in Error, *Error.__subclasses__(), RecompileWarning:
    _kind.__module__ = "pliant"  # the name in tracebacks and pickles


def user_stacklevel() -> int:
    """The stacklevel, for this function's caller, of the nearest frame that is not Pliant's."""
    frame, depth, ours = sys._getframe(1), 1, ("pliant._", "pliant.jax._")
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(ours):
        frame, depth = frame.f_back, depth + 1
    return depth
