"""A Python loss function as an objective of the C library."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ._array import Array
from ._bindings import bindings_of
from ._c import Callbacks, encode, ffi, lib, own, sized
from ._call import Call, Signature
from ._errors import ArgumentError, TracingError
from ._graph import INT64_MAX, INT64_MIN, Graph, Value, type_text
from ._native import Buffer
from ._operands import asarray, optional_value
from ._rebinding import call_traced
from ._stats import count
from ._store import tensor_of
from ._trace import Trace, current
from ._tree import Structure


class Parameter(NamedTuple):
    name: str
    type: str
    is_model_state: bool


class Skeleton(NamedTuple):
    """A state's tree of parameters: at each leaf a Parameter, or what is compiled in."""

    structure: Structure
    leaves: tuple[Any, ...]

    def build(self, read: Callable[[Parameter], Any]) -> Any:
        tied = functools.cache(read)
        return self.structure.build(tied(x) if isinstance(x, Parameter) else x for x in self.leaves)


class _StepGraph(Graph):
    """The graph of a step, in which an argument is a field of the batch."""

    def __init__(self, step: Any) -> None:
        super().__init__(lib.pli_step_graph(step))
        self.step = step

    def input(self, name: str, dtype: str, shape: Sequence[object]) -> Value:
        return self.value("step_field", self.step, name, type_text(dtype, shape))

    def size(self, name: str, low: int = INT64_MIN, high: int = INT64_MAX) -> Value:
        return self.value("step_size_field", self.step, name, low, high)

    def real(self, name: str) -> Value:
        return self.input(name, "f64", [])


class Step:
    """The step whose loss is being traced: see `current_step`."""

    def __init__(self, trace: Trace, training: bool) -> None:
        self._trace = trace
        self.training = training
        """False in `TrainState.evaluate`."""

    def _tell(self, name: str, *arguments: Any) -> Any:
        graph = self._trace.graph
        if not isinstance(graph, _StepGraph):
            return None
        return self._trace.op(f"step_{name}", graph.step, *arguments)

    def _key(self, name: str) -> Array:
        key = self._tell(name)
        return Array(self._trace, self._trace.op("state", name, "i64") if key is None else key)

    @property
    def batch_key(self) -> Array:
        """A random key that differs for each micro-batch."""
        return self._key("batch_key")

    @property
    def key(self) -> Array:
        """One that stays the same throughout a step. Folded with records' numbers, it gives keys
        that do not depend on the batching."""
        return self._key("key")

    def statistic(self, name: str, x: Any) -> None:
        """Returns an array in the step's result."""
        self._tell("statistic", name, asarray(x).value)


def current_step() -> Step:
    """Inside a loss function that a TrainState is tracing."""
    step: Step | None = current().memo.get(Step)
    if step is None:
        raise TracingError("there is a current step only inside a TrainState's loss function")
    return step


class Objective:
    """A loss for one layout of batches, under one set of guards.

    The library wants all fields before it asks for a graph. So the loss is first traced on a graph
    of its own, which shows what it reads from outside and what it assumes.
    """

    def __init__(
        self, loss: Callable[..., Any], skeleton: Skeleton, call: Call, training: bool
    ) -> None:
        self._loss, self._skeleton, self._training = loss, skeleton, training
        self._signature, self.layout, self._example = call.signature, call.layout, call.example
        for form in self.layout.forms:
            if form.kind == "object":
                raise ArgumentError(f"{form.path}: a batch holds only arrays and numbers")
        self.rehearsal = Trace(Graph(), call.example)
        self._record(self.rehearsal)
        self._bindings = bindings_of(loss)
        self.exported = False
        """If so, arrays from outside become state."""
        self.callbacks = Callbacks()
        build = self.callbacks.wrap("pli_loss_function", self._build, ffi.NULL)
        self.pointer = own(lib.pli_objective_new(build, ffi.NULL), lib.pli_objective_free)

    def takes(self, call: Call) -> bool:
        fits = self.layout == call.layout and not self.rehearsal.broken_guard(call.example)
        return fits and all(binding.holds() for binding in self._bindings)

    def _build(self, step: Any, _: Any) -> Any:
        trace = Trace(_StepGraph(step), self._example)
        loss = self._record(trace)
        if self.exported:
            for name, value in zip(trace.captured_names, trace.captured_values, strict=True):
                trace.graph.make_inout(name, value)
        return loss.pointer

    def _record(self, trace: Trace) -> Value:
        count("traces")
        step = trace.memo[Step] = Step(trace, self._training)
        leaves = self.layout.declare(trace)
        for leaf in leaves:
            if isinstance(leaf, Array):
                leaf.frozen = "a batch is read-only. Write to a copy"
        bound = self._signature.bind(self.layout, leaves)
        changeable: list[tuple[Array, Value]] = []

        def read(parameter: Parameter) -> Array:
            array = Array(trace, trace.op("state", parameter.name, parameter.type))
            array.name = parameter.name
            if parameter.is_model_state:
                changeable.append((array, array.value))
            else:
                array.frozen = "a loss can write only to the state's `model_state`"
            return array

        with trace.activated():
            result = call_traced(
                self._loss, self._skeleton.build(read), *bound.args, **bound.kwargs
            )
            total, targets = result if isinstance(result, tuple) else (result, 1)
            step._tell("set_targets", optional_value(targets))
            for array, before in changeable:
                if array.value is not before:
                    step._tell("update", array.name, array.value)
            value = asarray(total).value
        if trace.graph.stores:
            raise TracingError("a loss cannot read a Store; make its tensors frozen parameters")
        trace.finish()
        return value

    @property
    def captured(self) -> dict[str, Any]:
        """The arrays that the loss reads from outside."""
        return dict(zip(self.rehearsal.captured_names, self.rehearsal.captured, strict=True))

    def batch(self, call: Call) -> tuple[Any, list[Any]]:
        """A pli_batch, and what must stay alive with it."""
        fields = self.captured
        for form, value in zip(self.layout.forms, call.values, strict=True):
            if form.kind != "static":
                dtype = {"int": np.int64, "float": np.float64}.get(form.kind)
                fields[form.port] = value if dtype is None else np.array(value, dtype)
        names = [ffi.new("char[]", encode(name)) for name in fields]
        buffers = [Buffer(value, name) for name, value in fields.items()]
        items = [(name, tensor_of(buffer)[0]) for name, buffer in zip(names, buffers, strict=True)]
        array = ffi.new("pli_field[]", items)
        return sized("pli_batch", field_count=len(items), fields=array), [names, buffers, array]


def signature_of_batch(loss: Callable[..., Any]) -> Signature:
    """That of the loss's parameters after the first."""
    return Signature(functools.partial(loss, None))
