"""A Python loss function as an objective of the C library."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._binding.c import Callbacks, encode, ffi, lib, own, sized
from .._binding.graph import INT64_MAX, INT64_MIN, Graph, Value, type_text
from .._calls.call import Call, Signature
from .._calls.results import Results, build, cells_in
from .._calls.stats import count
from .._calls.store import tensor_of
from .._errors import ArgumentError, TracingError
from .._native import Buffer
from .._numpy.symbolic_builtins import call_traced
from .._outside.following import attempt, following, tracing_lock
from .._outside.frames import Outside
from .._outside.objects import held_types
from .._outside.slots import Change
from .._tracing.array import Array, Scalar
from .._tracing.operands import asarray, optional_value
from .._tracing.reads import Miss, types_of
from .._tracing.trace import Trace, current
from .._tracing.tree import Node, Structure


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

    def _step_op(self, name: str, *arguments: Any) -> Any:
        graph = self._trace.graph
        if not isinstance(graph, _StepGraph):  # the text of a dry run must show all of the step
            for x in arguments:
                if isinstance(x, Value):
                    graph.output(x)
            return None
        return self._trace.op(f"step_{name}", graph.step, *arguments)

    def _key(self, name: str) -> Array:
        key = self._step_op(name)
        return Array(self._trace, self._trace.op("state", name, "i64") if key is None else key)

    @property
    def batch_key(self) -> Array:
        """A random key that differs for each micro-batch."""
        return self._key("batch_key")

    @property
    def key(self) -> Array:
        """A random key that stays the same throughout a step. Folded with records' numbers, it
        gives keys that do not depend on the batching."""
        return self._key("key")

    def statistic(self, name: str, x: Any) -> None:
        """Returns an array in the step's result."""
        self._step_op("statistic", name, asarray(x).value)


def current_step() -> Step:
    """Inside a loss function that a TrainState is tracing."""
    step: Step | None = current().memo.get(Step)
    if step is None:
        raise TracingError("there is a current step only inside a TrainState's loss function")
    return step


class Objective:
    """A loss for one layout of batches, under one set of guards.

    The library wants all fields before it asks for a graph. So the loss is first traced in a dry
    run, which shows what it reads from outside and what it assumes.
    """

    def __init__(
        self, loss: Callable[..., Any], skeleton: Skeleton, call: Call, training: bool
    ) -> None:
        self._loss, self._skeleton, self._training = loss, skeleton, training
        self._signature, self.layout, self._example = call.signature, call.layout, call.example
        for form in self.layout.forms:
            if form.kind == "object":
                raise ArgumentError(f"{form.path}: a batch holds only arrays and numbers")
        self._dry_run, results, self._writes, outside = attempt(self._trace_dry)
        self._given = results.given
        tape, captured = outside.tape, self._dry_run.captured
        self._reads = tape.finish([*captured, *cells_in(self._writes)])
        self._is_repeatable, call.cells = not tape.unrepeatable, tape.values
        for place, cell in self._given.items():
            call.cells[cell] = call.parts[place]
        for distinct in results.distinct:
            distinct.refuse_aliases(call.cells)
        self._outside_types = types_of(call.cells[cell] for cell in captured)
        self.exported = False
        """In an export, arrays from outside become state."""
        self.callbacks = Callbacks()
        build = self.callbacks.wrap("pli_loss_function", self._build, ffi.NULL)
        self.pointer = own(lib.pli_objective_new(build, ffi.NULL), lib.pli_objective_free)

    def takes(self, call: Call) -> bool:
        """Whether this objective holds for a call. If so, it fills in the call's cells."""
        dry_run = self._dry_run
        if self.layout != call.layout or dry_run.broken_guard(call.example):
            return False
        given = {cell: call.parts[place] for place, cell in self._given.items()}
        found = self._reads.replay(given, dry_run.captured, self._outside_types)
        if isinstance(found, Miss) or not self._is_repeatable:
            return False
        call.cells = found
        return True

    def share_programs(self, others: Sequence[Objective]) -> None:
        """Reuses the programs of an objective that differs only in how it reads the outside."""
        text = self._dry_run.graph.text()
        for other in others:
            if other.layout == self.layout and other._dry_run.graph.text() == text:
                self.pointer, self.callbacks = other.pointer, other.callbacks
                return

    def write_outside(self, call: Call) -> None:
        build(self._writes, (), call.cells)

    def _trace_dry(self, outside: Outside) -> tuple[Trace, Results, Node, Outside]:
        trace = Trace(Graph(), self._example)
        value, results, writes = self._record(trace, outside)
        trace.graph.output(value)
        return trace, results, writes, outside

    def _build(self, step: Any, _: Any) -> Any:
        trace = Trace(_StepGraph(step), self._example)
        with tracing_lock():
            loss, _, _ = self._record(trace, Outside(self._follows_arrays))
        if self.exported:
            for name, value in zip(trace.captured_names, trace.captured_values, strict=True):
                trace.graph.make_inout(name, value)
        return loss.pointer

    def _record(self, trace: Trace, outside: Outside) -> tuple[Value, Results, Node]:
        count("traces")
        trace.outside, self._follows_arrays = outside, outside.follows_arrays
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

        parts, changes = self.layout.parts(bound.arguments.values()), list[Change]()
        results = Results(trace, outside, parts, self._signature.collectors(bound))
        with trace.activated():
            params = self._skeleton.build(read)
            with following(outside, changes):
                results.add_roots(self._loss, self.layout)
                for leaf in self._skeleton.leaves:
                    if not isinstance(leaf, Parameter):
                        outside.add_root(leaf, "params")
                result = call_traced(self._loss, params, *bound.args, **bound.kwargs)
            for change in changes:
                if held_types(change.value, set(outside.known)) & {Array, Scalar}:
                    raise TracingError(
                        f"a loss cannot write traced values to {change.name}; return them with "
                        "current_step().statistic, or keep them in the state's `model_state`"
                    )
            writes = results.template(None, changes)
            if results.arrays:
                raise TracingError("a batch is read-only. Write to a copy of its list or dict")
            total, targets = result if isinstance(result, tuple) else (result, 1)
            step._step_op("set_targets", optional_value(targets))
            for array, before in changeable:
                if array.value is not before:
                    step._step_op("update", array.name, array.value)
            value = asarray(total).value
        if trace.graph.stores:
            raise TracingError("a loss cannot read a Store; make its tensors frozen parameters")
        trace.finish()
        return value, results, writes

    def captured(self, call: Call) -> dict[str, Any]:
        """The arrays that the loss reads from outside."""
        return {
            name: call.cells[cell]
            for name, cell in zip(self._dry_run.captured_names, self._dry_run.captured, strict=True)
        }

    def batch(self, call: Call) -> tuple[Any, list[Any]]:
        """A pli_batch, and what must stay alive with it."""
        fields = self.captured(call)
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
    """The signature of the loss's parameters after the first."""
    return Signature(functools.partial(loss, None))
