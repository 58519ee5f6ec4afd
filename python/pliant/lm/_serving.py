"""A model behind OpenAI's API. Options left as None have the defaults of pliant_lm.h."""

from __future__ import annotations

import math
import os
import time
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Self, TypedDict

from .._binding.c import CallLock, encode, ffi, last_error, lib, positive, read_info, sized
from .._calls.store import Path
from ._text import resolve

_SECONDS_BETWEEN_SIGNAL_CHECKS = 0.1


class _HttpOptions(TypedDict, total=False):
    host: str | None
    port: int | None  # 0 takes any free one
    api_key: str | None
    name: str | None
    allowed_hosts: Sequence[str]
    adapters: Mapping[str, Path]  # by the name that a request gives as its model
    truncate: bool
    max_requests: int | None
    idle_seconds: int | None
    max_body_bytes: int | None


class ServeOptions(_HttpOptions, total=False):
    """The fields of pli_server_options, and these, which are as for `Model.generator`."""

    batch_size: int | None
    chunk: int | None
    context: int | None
    cache_bytes: int | None
    prefix_cache_bytes: int | None
    speculate: Any
    draft_tokens: int | None


HTTP_OPTIONS = frozenset(_HttpOptions.__annotations__)


def _options_of(given: ServeOptions, generator: Any) -> tuple[Any, list[Any]]:
    """A pli_server_options, and what must stay alive with it."""
    held: list[Any] = []

    def array(ctype: str, items: Any) -> Any:
        held.append(ffi.new(f"{ctype}[]", items))
        return held[-1]

    def string(text: str | None) -> Any:
        return None if text is None else array("char", encode(text))

    hosts, port = given.get("allowed_hosts", ()), given.get("port")
    names = [string(host) for host in ([hosts] if isinstance(hosts, str) else hosts)]
    adapters = [
        (string(name), array("char", resolve(folder, None)))
        for name, folder in given.get("adapters", {}).items()
    ]
    options = sized(
        "pli_server_options",
        host=string(given.get("host")),
        port=None if port is None else (True, port),
        api_key=string(given.get("api_key")),
        name=string(given.get("name")),
        allowed_hosts=array("char *", names),
        allowed_host_count=len(names),
        adapters=array("pli_served_adapter", adapters),
        adapter_count=len(adapters),
        generator=generator,
        truncate=given.get("truncate", False),
        **positive(
            max_requests=given.get("max_requests"),
            idle_seconds=given.get("idle_seconds"),
            max_body_bytes=given.get("max_body_bytes"),
        ),
    )
    return options, held


def _release(pointer: Any, locks: Sequence[CallLock], process: int, _models: object) -> None:
    if os.getpid() != process:  # a forked child has none of the server's threads
        return
    lib.pli_server_free(pointer)
    for lock in locks:
        lock.refusal = None


class Server:
    """Made by `Model.serve`. It answers on threads of its own, until it is closed or dropped."""

    def __init__(
        self, models: Sequence[tuple[Any, CallLock]], generator: Any, given: ServeOptions
    ) -> None:
        """`models` has the model, and then any draft model."""
        options, _held = _options_of(given, generator)
        locks = [lock for _, lock in models]
        with locks[0].held():
            pointer = self._pointer = lib.pli_server_start(models[0][0], options)
            if not pointer:
                raise last_error()
            for lock in locks:
                lock.refusal = "the model is being served; close its server first"
        self._lock = CallLock("a Server")
        self._free = weakref.finalize(self, _release, pointer, locks, os.getpid(), models)
        self.url: str = self.info["url"]
        """As in "http://127.0.0.1:8000". The API is under /v1."""

    @property
    def info(self) -> dict[str, Any]:
        """See pli_server_info."""
        with self._lock.held():
            if not self._free.alive:
                raise ValueError("the server is closed")
            return read_info("pli_server_info", lib.pli_server_get_info, self._pointer)

    def wait(self) -> None:
        """Returns once another thread has closed the server. Ctrl-C interrupts it."""
        while self._free.alive:
            time.sleep(_SECONDS_BETWEEN_SIGNAL_CHECKS)

    def _has_drained(self, seconds: float) -> bool:
        with self._lock.held():
            return not self._free.alive or lib.pli_server_drain(self._pointer, seconds)

    def close(self, timeout: float = math.inf) -> None:
        """Lets the open requests finish, for up to `timeout` seconds or until Ctrl-C, and stops."""
        end = time.monotonic() + timeout
        try:
            while (left := end - time.monotonic()) > 0:
                if self._has_drained(min(left, _SECONDS_BETWEEN_SIGNAL_CHECKS)):
                    break
        finally:
            with self._lock.held():
                self._free()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
