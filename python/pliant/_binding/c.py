"""The C API as cffi presents it, and the conversions that every binding needs."""

import contextlib
import logging
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from .. import _errors, _native
from .._ffi import ffi as ffi
from . import interop

lib: Any = ffi.dlopen(_native.__file__)

_EXCEPTIONS: dict[int, type[_errors.Error]] = {
    lib.PLI_ERROR_ARGUMENT: _errors.ArgumentError,
    lib.PLI_ERROR_MEMORY: _errors.OutOfMemoryError,
    lib.PLI_ERROR_IO: _errors.FileError,
    lib.PLI_ERROR_FORMAT: _errors.FormatError,
    lib.PLI_ERROR_UNSUPPORTED: _errors.UnsupportedError,
    lib.PLI_ERROR_COMPILER: _errors.CompilerError,
    lib.PLI_ERROR_DEVICE: _errors.DeviceError,
}


def version() -> str:
    number = lib.pli_version_number()
    return f"{number // 1000000}.{number // 1000 % 1000}.{number % 1000}"


def decode(string: Any) -> str:
    text: str = ffi.string(string).decode(errors="replace")
    return text


def encode(text: str) -> bytes:
    if "\0" in text:
        raise _errors.ArgumentError(f"{text!r} has a NUL character")
    return text.encode(errors="surrogateescape")


def last_error() -> _errors.Error:
    return _EXCEPTIONS.get(lib.pli_last_status(), _errors.Error)(decode(lib.pli_last_error()))


def check(status: int) -> None:
    if status != lib.PLI_OK:
        raise last_error()


def own(pointer: Any, free: Callable[[Any], None]) -> Any:
    """Frees what a constructor returned with its last reference. Raises if it returned NULL."""
    if not pointer:
        raise last_error()
    return ffi.gc(pointer, free)


def address(pointer: Any) -> int:
    return int(ffi.cast("uintptr_t", pointer))


def sized(ctype: str, **fields: Any) -> Any:
    """A struct that starts with its size. The caller keeps alive what its fields point to."""
    given = {name: value for name, value in fields.items() if value is not None}
    return ffi.new(f"{ctype} *", {"size": ffi.sizeof(ctype), **given})


def positive(**numbers: Any) -> dict[str, Any]:
    """Fields for `sized`. C would take a 0 for the default, which in Python is None."""
    for name, value in numbers.items():
        if value is not None and value == 0:
            raise _errors.ArgumentError(f"{name} must be above 0, or None for the default")
    return numbers


def fields_of(struct: Any) -> dict[str, Any]:
    """The numbers and texts of a struct that the library has filled."""
    found = {}
    for name, field in ffi.typeof(struct).item.fields:
        value = getattr(struct, name)
        if field.type.cname == "char *":
            found[name] = decode(value) if value else None
        elif name != "size" and field.type.kind in ("primitive", "enum"):
            found[name] = value
    return found


def read_info(ctype: str, get: Callable[[Any, Any], int], handle: Any) -> dict[str, Any]:
    info = sized(ctype)
    check(get(handle, info))
    return fields_of(info)


def choice(what: str, name: str, options: dict[str, int]) -> int:
    if name not in options:
        raise _errors.ArgumentError(f"{what}: expected one of {', '.join(options)}, got {name!r}")
    return options[name]


def compile_options(device: str | None, **fields: Any) -> Any:
    devices = {"cpu": lib.PLI_DEVICE_CPU, "cuda": lib.PLI_DEVICE_CUDA}
    code = None if device is None else choice("device", device, devices)
    return sized("pli_compile_options", device=code, **fields)


def dtype_code(dtype: str) -> int:
    code: int = lib.pli_dtype_from_name(encode(dtype))
    if not code:
        raise _errors.ArgumentError(f"{dtype!r} is not a dtype")
    return code


class Callbacks:
    """Python functions for C to call. A function that raises, even for Ctrl-C, returns its value
    for failure, and `finish` raises the first such exception."""

    def __init__(self) -> None:
        self.error: BaseException | None = None
        self._held: list[Any] = []

    def _keep(self, kind: Any, error: BaseException, traceback: Any) -> None:
        self.error = self.error or error.with_traceback(traceback)

    def wrap(self, ctype: Any, function: Callable[..., Any], on_failure: Any) -> Any:
        self._held.append(ffi.callback(ctype, function, error=on_failure, onerror=self._keep))
        return self._held[-1]

    def finish(self, status: int) -> None:
        error, self.error = self.error, None
        if error:
            raise error
        check(status)


class CallLock:
    """Lets an object take one call at a time. Other threads wait, and reentry is refused."""

    def __init__(self, what: str) -> None:
        self._what, self._lock = what, threading.RLock()
        self._in_call = self._abandoned = False
        self.refusal: str | None = None  # why no call may begin, while C's threads use the object
        _call_locks[id(self)] = self

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        if self._abandoned:
            raise RuntimeError(f"{self._what} was in use when this process was forked")
        with self._lock:
            if self.refusal:
                raise RuntimeError(self.refusal)
            if self._in_call:
                raise RuntimeError(f"{self._what} cannot be used from inside its own call")
            try:
                self._in_call = True
                yield
            finally:
                self._in_call = False

    @contextlib.contextmanager
    def lent(self) -> Iterator[None]:
        """Lets a callback use the object, where the call in progress allows that."""
        try:
            self._in_call = False
            yield
        finally:
            self._in_call = True


_call_locks = weakref.WeakValueDictionary[int, CallLock]()


def _abandon_locks() -> None:
    """A child has only the thread that forked, so a lock that is held now is never released."""
    for lock in list(_call_locks.values()):
        if lock._lock.acquire(blocking=False):
            lock._lock.release()
        else:
            lock._abandoned = True


os.register_at_fork(after_in_child=_abandon_locks)


def _log(_: Any, level: int, message: Any) -> None:
    severity = logging.WARNING if level == lib.PLI_LOG_WARNING else logging.INFO
    logging.getLogger("pliant").log(severity, "%s", decode(message))


_log_callback = ffi.callback("pli_log_callback", _log)
lib.pli_set_log_callback(_log_callback, ffi.NULL)
_native.set_hooks(last_error, interop.adapt, interop.resolve)
