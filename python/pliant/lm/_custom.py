"""A decoder that the user writes as a Python function."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NoReturn

from .._binding.c import Callbacks, CallLock, choice, encode, ffi, lib, own, sized
from .._binding.graph import Graph
from .._calls.kv import KVCache
from .._calls.stats import count
from .._calls.store import Path
from .._errors import TracingError
from .._numpy.symbolic_builtins import call_traced
from .._outside.following import tracing_lock
from .._tracing.array import Array
from .._tracing.operands import value_of
from .._tracing.trace import Example, Trace, user_line
from ._loading import model_options
from ._model import Model
from ._text import resolve
from ._training import Compute

_STARTS = {name: getattr(lib, f"PLI_START_{name.upper()}") for name in ("random", "ones", "zeros")}


class _NoOutside:
    """The library calls a model's program itself, so nothing can be passed in from Python."""

    def __getattr__(self, name: str) -> NoReturn:
        raise TracingError(
            f"{user_line()}: a model's function cannot read an array from outside; make it a "
            "parameter, or compute it in the function"
        )


class _RelayingLock(CallLock):
    """Any call of the model may trace the user's function, and raises what that raised."""

    def __init__(self, forward: Callbacks) -> None:
        super().__init__("a Model")
        self._forward = forward

    @contextmanager
    def held(self) -> Iterator[None]:
        with super().held():
            try:
                yield
            finally:
                self._forward.finish(lib.PLI_OK)


class DefinedModel(Model):
    """`functions` and `fields` are those of a pli_model_definition."""

    def __init__(
        self, functions: dict[str, Any], fields: dict[str, Any], folder: Any, options: Any
    ) -> None:
        callbacks, types = Callbacks(), dict(ffi.typeof("pli_model_definition").fields)
        wrapped = {
            name: callbacks.wrap(types[name].type, function, ffi.NULL)
            for name, function in functions.items()
        }
        definition = sized("pli_model_definition", **wrapped, **fields)
        pointer = lib.pli_model_define(definition, folder, options)
        callbacks.finish(lib.PLI_OK if pointer else lib.pli_last_status())
        held = callbacks, fields  # the library uses them as long as the model lives
        super().__init__(ffi.gc(own(pointer, lib.pli_model_free), lambda _: held))
        self._call_lock = _RelayingLock(callbacks)


class ModelStep:
    """One call of a model: some more tokens of any number of rows, with no padding."""

    def __init__(self, trace: Trace, step: Any) -> None:
        self._trace, self._step = trace, step
        self.ids, self.positions, self.offsets = (
            Array(trace, trace.graph.wrap(value))
            for value in (step.ids, step.positions, step.offsets)
        )
        self.cache = KVCache.__new__(KVCache)
        """It has been advanced. Tokens may mix only through it."""
        self.cache._trace, self.cache._kv = trace, step.kv

    def _op(self, name: str, *arguments: Any) -> Array:
        return Array(self._trace, self._trace.op(f"model_{name}", self._step, *arguments))

    def linear(self, module: str, x: Any, out: int, *, bias: bool = False) -> Array:
        """x times MODULE.weight [out, in], which may be quantised and takes LoRA."""
        return self._op("linear", module, value_of(x), out, bias)

    def look_up(self, module: str, shape: tuple[int, int], indices: Any) -> Array:
        """Rows of the table MODULE.weight."""
        return self._op("look_up", module, *shape, value_of(indices))

    def parameter(
        self, name: str, shape: Sequence[int], start: Literal["random", "ones", "zeros"] = "random"
    ) -> Array:
        """Any other weight. `start` is for `from_scratch`."""
        sizes = ffi.new("int64_t[]", list(shape))
        return self._op("parameter", name, len(sizes), sizes, choice("start", start, _STARTS))

    def dropout(self, x: Any) -> Array:
        """At the model's rate, in training only."""
        return self._op("dropout", value_of(x))


def define(
    forward: Callable[[ModelStep, Array], Any],
    folder: Path | None = None,
    *,
    vocabulary: int,
    width: int,
    context: int,
    embedding: str = "embedding",
    head: str | None = "head",
    tied: bool = False,
    eos: int | None = None,
    dropout: float = 0.0,
    weights: Any = None,
    compute: Compute = "auto",
    kv: Any = None,
    threads: int | None = None,
    device: str | None = None,
    from_scratch: bool = False,
    seed: int = 0,
) -> Model:
    """A model whose layers are `forward(step, x)`, from the tokens' embeddings [tokens, width] to
    the head's input, or with `head=None` to the logits. Its weights and any tokenizer come from
    `folder`, which `from_scratch` does not need. The other options are those of `load`."""

    def trace_forward(step: Any, x: Any, _: Any) -> Any:
        count("traces")
        trace = Trace(Graph(step.graph), Example())
        trace.outside = _NoOutside()
        with tracing_lock(), trace.activated():
            embedded = Array(trace, trace.graph.wrap(x))
            return value_of(call_traced(forward, ModelStep(trace, step), embedded)).pointer

    names = {
        key: ffi.new("char[]", encode(name))
        for key, name in (("embedding", embedding), ("head", head))
        if name is not None
    }
    sizes = {"vocabulary": vocabulary, "width": width, "context": context}
    settings = {"tied": tied, "eos": None if eos is None else (True, eos), "dropout": dropout}
    path = ffi.NULL if folder is None else resolve(folder, None, skip_weights=from_scratch)
    with model_options(weights, compute, kv, threads, device, from_scratch, seed) as options:
        return DefinedModel({"forward": trace_forward}, names | sizes | settings, path, options)
