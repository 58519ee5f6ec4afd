"""KVCache: keys, values and recurrent states, kept by the caller or for the length of one call."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any, Self

from numpy.lib.array_utils import normalize_axis_index

from .._binding.c import (
    CallLock,
    address,
    check,
    ffi,
    last_error,
    lib,
    own,
    positive,
    read_info,
    sized,
)
from .._binding.graph import Program, Value
from .._binding.interop import dtype_name
from .._errors import TracingError
from .._tracing.array import Array, size_of
from .._tracing.operands import optional_value, value_of
from .._tracing.trace import Trace, active, current, user_line
from ..nn import _attention_options
from .call import PerCall
from .store import Path, path_of


def _checked(number: int) -> int:
    if number < 0:
        raise last_error()
    return number


class KVCache(PerCall):
    """Model code calls `advance` once for new tokens, and then in each layer `attention`,
    `causal_conv`, `linear_attention`, or `state` and `set_state`. It is the same for each of a
    cache's three lifetimes:

    - Made outside a traced function, a cache is the caller's. Pass it as an argument. It has `rows`
      sequences of their own lengths, in pages that rows may share. `capacity` limits a row, and
      takes no memory. A window keeps `rewind_margin` more tokens than it needs.
    - Made inside, it lasts for one call, holds `capacity` tokens a row, and has gradients.
    - `KVCache.uncached()` keeps nothing, to score or train whole rows in one pass.

    Keys and values are rounded to `dtype`, if it is given: a float, or int8 with a scale for each
    token and head.
    """

    def __init__(
        self, rows: int = 1, *, capacity: Any = None, dtype: Any = None, rewind_margin: int = 0
    ) -> None:
        self._dtype = None if dtype is None else dtype_name(dtype)
        self._kv: Any = None
        self._selection: list[int] | None = None
        if trace := active():
            size = None if capacity is None else size_of(capacity)
            self._begin(trace, lib.PLI_KV_CALL_SCOPED, size)
            return
        options = sized(
            "pli_kv_cache_options",
            rows=rows,
            rewind_margin=rewind_margin,
            **positive(capacity=capacity),
        )
        self._pointer = own(lib.pli_kv_cache_new(options), lib.pli_kv_cache_free)
        self._call_lock = CallLock("a KVCache")

    def _begin(self, trace: Trace, lifetime: int, capacity: Value | int | None = None) -> None:
        self._trace, self._appended = trace, trace.graph.literal(0)
        self._kv = trace.op("kv_new", lifetime, {"capacity": capacity, "dtype": self._dtype})

    @classmethod
    def uncached(cls, *, dtype: Any = None) -> Self:
        cache = cls.__new__(cls)
        cache._dtype = None if dtype is None else dtype_name(dtype)
        cache._begin(current(), lib.PLI_KV_UNCACHED)
        return cache

    # ---- As an argument ----

    @property
    def _setting(self) -> str | None:
        return self._dtype

    @classmethod
    def _declare(cls, trace: Trace, setting: Any) -> Self:
        cache = cls.__new__(cls)
        cache._dtype, trace.writes_state = setting, True
        cache._begin(trace, lib.PLI_KV_CALLER_OWNED)
        return cache

    def _needs(self) -> Value:
        return self._appended

    def _run(self, program: Program, tokens: int, arguments: Sequence[Any]) -> tuple[Any, ...]:
        chosen = self._selection
        rows = None if chosen is None else ffi.new("int[]", chosen)
        call = sized("pli_kv_call", tokens=tokens, rows=rows, count=len(chosen or ()))
        with self._call_lock.held():
            return program.run_with_cache(address(self._pointer), address(call), tuple(arguments))

    def select(self, rows: Sequence[int]) -> Self:
        """The same cache, for calls whose batch is just these rows, in this order."""
        view = copy.copy(self)
        view._selection = [int(row) for row in rows]
        return view

    # ---- In a traced function ----

    def _op(self, name: str, *arguments: Any) -> Any:
        if self._kv is None:
            raise TracingError(f"{user_line()}: pass a KVCache to a jitted function as an argument")
        return self._trace.op(f"kv_{name}", self._kv, *arguments)

    def advance(self, x: Any, axis: int = 1, *, counts: Any = None, offsets: Any = None) -> Array:
        """Appends the tokens along an axis of x [batch..., tokens, ...] to each row, and gives
        their positions, [batch..., tokens]. Only x's shape is used.

        `counts` [batch...] says how many of a row's tokens are real; the rest are padding. For
        ragged rows, x is [tokens, ...], `axis` is 0 and `offsets` is [rows + 1].
        """
        value = value_of(x)
        options = {"counts": optional_value(counts), "offsets": optional_value(offsets)}
        positions = self._op("advance", value, axis, options)
        most = value.shape[normalize_axis_index(axis, value.rank)]
        for block in self._trace.blocks:
            most = self._trace.op("mul", most, block.max_iterations)
        self._appended += most
        return Array(self._trace, positions)

    def attention(
        self,
        layer: str | int,
        q: Any,
        k: Any,
        v: Any,
        *,
        window: Any = None,
        scale: Any = None,
        mask: Any = None,
        bias: Any = None,
        dropout: Any = None,
        dropout_key: Any = None,
        soft_cap: Any = None,
        position_bias: Any = None,
    ) -> Array:
        """Keeps k and v under the layer's name, and gives causal attention of q over that layer's
        keys so far. All three are [batch..., tokens, heads, size]. For a mask or a bias, see
        `key_positions`."""
        queries = value_of(q)
        scores = [*queries.shape[:-3], *queries.shape[-2:-4:-1], None]
        options = _attention_options(
            scores,
            window,
            scale=scale,
            mask=mask,
            bias=bias,
            dropout=dropout,
            dropout_key=dropout_key,
            soft_cap=soft_cap,
            position_bias=position_bias,
        )
        return Array(
            current(), self._op("attention", str(layer), queries, value_of(k), value_of(v), options)
        )

    def key_positions(self, window: Any = None) -> Array:
        """For each new token, the position of each key that a layer with this window holds:
        [batch..., tokens, keys]. A key that the token cannot see has -1."""
        return Array(
            current(), self._op("key_positions", None if window is None else size_of(window))
        )

    def history(
        self, layer: str | int, k: Any, v: Any, *, window: Any = None
    ) -> tuple[Array, Array]:
        """For attention of your own: keeps k and v, and gives the layer's keys and values so far,
        [batch..., keys, heads, size], in the order of `key_positions`."""
        trace, found = current(), ffi.new("pli_value *[]", 2)
        size = None if window is None else size_of(window)
        self._op("history", str(layer), value_of(k), value_of(v), size, found, found + 1)
        return Array(trace, trace.graph.wrap(found[0])), Array(trace, trace.graph.wrap(found[1]))

    def state(self, layer: str | int, shape: Sequence[Any], dtype: Any = "float32") -> Array:
        """Begins a recurrent layer of your own, and gives each row's state before the new tokens:
        [batch..., *shape], or [rows, *shape] if ragged. An empty row has zeros."""
        sizes = [size_of(size) for size in shape]
        return Array(current(), self._op("state", str(layer), dtype_name(dtype), sizes))

    def set_state(self, layer: str | int, state: Any) -> None:
        """Ends that layer, with each row's state after its real tokens. A row that has none keeps
        its state."""
        self._op("set_state", str(layer), value_of(state))

    def causal_conv(self, layer: str | int, x: Any, taps: Any) -> Array:
        """The depthwise causal convolution of x [batch..., tokens, channels] with taps [channels,
        width], which goes on from the layer's earlier tokens."""
        return Array(current(), self._op("causal_conv", str(layer), value_of(x), value_of(taps)))

    def linear_attention(
        self, layer: str | int, q: Any, k: Any, v: Any, *, log_decay: Any = None, beta: Any = None
    ) -> Array:
        """`pliant.nn.linear_attention` of q, k and v [batch..., tokens, heads, size], which goes on
        from the layer's state. The gates broadcast to [batch..., tokens, value heads]."""
        operands = value_of(q), value_of(k), value_of(v)
        gates = {"log_decay": optional_value(log_decay), "beta": optional_value(beta)}
        return Array(current(), self._op("linear_attention", str(layer), *operands, gates))

    # ---- Between calls. None of this compiles. ----

    def _ask(self, question: Callable[[Any], Any]) -> Any:
        if self._kv is not None or active():
            raise TracingError(f"{user_line()}: a KVCache's rows are managed between calls")
        with self._call_lock.held():
            return question(self._pointer)

    def _do(self, function: Callable[..., int], *arguments: Any) -> None:
        self._ask(lambda cache: check(function(cache, *arguments)))

    @property
    def lengths(self) -> list[int]:
        """The length of each row, which is also its next position."""

        def read(cache: Any) -> list[int]:
            return [lib.pli_kv_cache_length(cache, i) for i in range(lib.pli_kv_cache_rows(cache))]

        return list(self._ask(read))

    @property
    def info(self) -> dict[str, int]:
        """`layers`, `recurrent_layers`, `tokens`, `live_bytes`, `bytes` and `state_bytes`."""
        return dict(
            self._ask(
                lambda cache: read_info("pli_kv_cache_info", lib.pli_kv_cache_get_info, cache)
            )
        )

    def reset(self, row: int | None = None) -> None:
        """Empties one row, or all."""
        if row is not None:
            self.rewind_limit(row)  # refuses -1, which to C means all
        self._do(lib.pli_kv_cache_reset, lib.PLI_ALL_ROWS if row is None else row)

    def rewind(self, row: int, length: int) -> None:
        """Keeps a row's first tokens: none, or at least `rewind_limit(row)`. With recurrent
        layers, the length must be that of a snapshot."""
        self._do(lib.pli_kv_cache_rewind, row, length)

    def rewind_limit(self, row: int) -> int:
        return _checked(self._ask(lambda cache: lib.pli_kv_cache_rewind_limit(cache, row)))

    def rewind_point(self, row: int, most: int) -> int:
        """The greatest length, up to `most`, that a row can rewind to."""
        return _checked(self._ask(lambda cache: lib.pli_kv_cache_rewind_point(cache, row, most)))

    def snapshot(self, row: int) -> None:
        """Keeps a row's recurrent states, so that it can rewind to its present length."""
        self._do(lib.pli_kv_cache_snapshot, row)

    def drop_snapshot(self, row: int, length: int) -> None:
        self._do(lib.pli_kv_cache_drop_snapshot, row, length)

    def add_rows(self, count: int = 1) -> None:
        self._do(lib.pli_kv_cache_add_rows, count)

    def drop_row(self, row: int) -> None:
        """Later rows move down by one."""
        self._do(lib.pli_kv_cache_drop_row, row)

    def fork(self, row: int, into: int | None = None) -> int:
        """Makes a row, by default a new one, a copy that shares this one's pages. Returns it."""
        into = len(self.lengths) if into is None else into
        self._do(lib.pli_kv_cache_fork, row, into)
        return into

    def reorder(self, sources: Sequence[int]) -> None:
        """Row i becomes what row sources[i] was."""
        self._do(lib.pli_kv_cache_reorder, len(sources), [int(row) for row in sources])

    def trim(self) -> None:
        """Gives unused pages back to the system."""
        self._do(lib.pli_kv_cache_trim)

    def save(self, path: Path) -> None:
        self._do(lib.pli_kv_cache_save, path_of(path), ffi.NULL)

    def load(self, path: Path) -> None:
        """Replaces all rows. It refuses a file with other layers, but cannot tell other weights."""
        self._do(lib.pli_kv_cache_load, path_of(path), ffi.NULL)
