"""A function traced for one layout of arguments, under one set of guards, and its program."""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

from .._binding.graph import Graph, Value
from .._binding.interop import wrapper_for
from .._errors import ArgumentError, TracingError
from .._native import Buffer
from .._numpy.symbolic_builtins import call_traced
from .._outside.following import attempt, following
from .._outside.frames import Outside
from .._outside.slots import Change
from .._tracing.array import Array, Scalar
from .._tracing.operands import is_jax_tracer
from .._tracing.reads import Miss, types_of
from .._tracing.trace import Example, Trace
from .call import Call, Layout, PerCall, Signature
from .constants import Constants, Format, Precision, with_constants
from .results import Results, build, cells_in
from .stats import count


class Recording:
    """One run of the function on symbolic arguments. It adds no outputs to the graph, and leaves
    the outside as it was."""

    def __init__(
        self,
        function: Callable[..., Any],
        signature: Signature,
        layout: Layout,
        example: Example,
        precision: Precision,
        outside: Outside,
    ) -> None:
        count("traces")
        self.trace = trace = Trace(Graph(), example)
        trace.outside = outside
        with trace.activated():
            self.leaves = layout.declare(trace)
        self.arrays = {i: x.value for i, x in enumerate(self.leaves) if type(x) is Array}
        self.constants = signature.constants(layout)
        for i in self.constants:
            self.leaves[i].frozen = "it is declared constant"
            trace.constants[self.arrays[i]] = precision
        bound, changes = signature.bind(layout, self.leaves), list[Change]()
        parts = layout.parts(bound.arguments.values())
        results = Results(trace, outside, parts, signature.collectors(bound))
        with trace.activated():
            with following(outside, changes):
                results.add_roots(function, layout)
                returned = call_traced(function, *bound.args, **bound.kwargs)
            self.template = results.template(returned, changes)
            self.results, self.given = results.arrays, results.given
            self.result_values = [x.value for x in self.results]
        self.updated = [
            i for i, before in self.arrays.items() if self.leaves[i].value is not before
        ]
        self.written, self.distinct = results.written, results.distinct
        self.unrepeatable = outside.tape.unrepeatable
        self.cells = outside.tape.values
        self.reads = outside.tape.finish([*trace.captured, *cells_in(self.template)])
        trace.finish()
        self.text = trace.graph.text()

    def specialized(self) -> Graph:
        pinned = self.trace.pinned()
        return self.trace.graph.specialize(pinned) if pinned else self.trace.graph


class Variant:
    def __init__(
        self,
        function: Callable[..., Any],
        call: Call,
        precision: Precision,
        device: str | None = None,
    ) -> None:
        self.layout = layout = call.layout
        self.takes_gpu_arrays = call.on_gpu
        self._record = functools.partial(
            attempt,
            functools.partial(Recording, function, call.signature, layout, call.example, precision),
        )
        self.recording = recording = self._record()
        self._spare: Recording | None = None
        self.trace = trace = recording.trace
        graph = trace.graph
        call.cells, recording.cells = recording.cells, []
        for place, cell in recording.given.items():
            call.cells[cell] = call.parts[place]
        for distinct in recording.distinct:
            distinct.refuse_aliases(call.cells)
        self._outside_types = types_of(self.captured(call))
        for i in recording.updated:
            state = graph.make_inout(layout.forms[i].path, recording.arrays[i])
            graph.assign(state, recording.leaves[i].value)
        for result, value in zip(recording.results, recording.result_values, strict=True):
            graph.output(value, number=isinstance(result, Scalar))
        self.result_shapes = [value.shape for value in recording.result_values]

        # Where each leaf goes among the arguments. Arrays from outside follow, and lastly a cache.
        order = {name: position for position, name in enumerate(graph.parameters)}
        self.positions = {
            i: len(order) if form.kind == "object" else order[form.port]
            for i, form in enumerate(layout.forms)
            if form.kind != "static"
        }
        self.graph = recording.specialized()
        self._on_gpu = call.on_gpu or any(on_gpu for *_, on_gpu in self._outside_types)
        if self._on_gpu and device == "cpu":
            raise ArgumentError("the device is cpu, but an array is on the GPU")
        self._device = "cuda" if self._on_gpu else device
        self._precision = precision
        self._axes: dict[str, int] = {}
        self._constants = {
            layout.forms[i].path: layout.forms[i].detail[0] for i in recording.constants
        }
        if not precision.rounds and any(
            not is_jax_tracer(call.values[i]) and Buffer(call.values[i], "an array").on_gpu
            for i in recording.constants
        ):
            self._constants = {}  # a GPU reads a matrix as fast where it lies
        self._arity = len(self.graph.parameters)
        self._linker = with_constants(self.graph, self._constants, precision, self._axes)
        self._formats: dict[str, Format] = {}
        if isinstance(self._linker, Constants):
            self.graph, self._formats = self._linker.graph, self._linker.formats
        if precision.rounds and not self._formats:
            raise ArgumentError(
                "weights and compute apply to constant matrices that a matmul, a gather of rows or "
                "linear_cross_entropy reads whole, and this function has none"
            )
        self._constants = {name: self._constants[name] for name in self._formats}
        self._code: Any = None
        self._programs: dict[str, Callable[..., Any]] = {}
        self._pullbacks: dict[tuple[tuple[int, ...], str], Callable[..., tuple[Any, ...]]] = {}

    def miss(self, call: Call) -> Miss | None:
        """Returns what has changed outside. If nothing has, it fills in the call's cells."""
        recording = self.recording
        given = {cell: call.parts[place] for place, cell in recording.given.items()}
        found = recording.reads.replay(given, self.trace.captured, self._outside_types)
        if isinstance(found, Miss):
            return found
        call.cells = found
        return None

    def captured(self, call: Call) -> list[Any]:
        return [call.cells[cell] for cell in self.trace.captured]

    def has_program_of(self, other: Variant) -> bool:
        def key(x: Variant) -> Any:
            numbers = [isinstance(result, Scalar) for result in x.recording.results]
            return (
                x.layout,
                x._device,
                x.graph.stores,
                numbers,
                list(x._constants),
                x.graph.row_major,
            )

        return key(self) == key(other) and self.graph.text() == other.graph.text()

    def compile(self, twin: Variant | None) -> None:
        """`twin` is a variant with the same program, whose code is then shared."""
        if twin:
            self._code, self._linker, self._axes = twin._code, twin._linker, twin._axes
            self._pullbacks = twin._pullbacks
        else:
            self._code = self.graph.build(device=self._device)
        self.program("numpy")  # the last use of the graph that two threads could not share

    def program(self, library: str) -> Callable[..., tuple[Any, ...]]:
        if library not in self._programs:
            wrap = wrapper_for(library, self._on_gpu)
            program = self._linker.link(self._code, wrap, exclusive=True, on_gpu=self._on_gpu)
            caches = [x for x in self.recording.leaves if isinstance(x, PerCall)]
            self._programs[library] = self._with_cache(program, caches[0]) if caches else program
        return self._programs[library]

    def _with_cache(self, program: Any, traced: PerCall) -> Callable[..., Any]:
        size, setting = traced._needs(), traced._setting
        if self.trace.example.size(size) is None:
            raise TracingError("the number of tokens that a KVCache gets must not vary by step")
        places: dict[str, tuple[int, int | None]] = {}  # an argument and an axis, for each symbol
        for i, form in enumerate(self.layout.forms):
            if form.kind == "int":
                places[form.detail] = self.positions[i], None
            for axis, name in enumerate(form.detail[1] if form.kind == "array" else ()):
                places[name] = self.positions[i], axis
        symbols = self.trace.example.symbols
        used = {name: places[name] for name in re.findall(r"\w+", str(size)) if name in symbols}

        def run(*arguments: Any) -> tuple[Any, ...]:
            *rest, cache = arguments
            found = {}
            for name, (position, axis) in used.items():
                shape = () if axis is None else Buffer(rest[position], name).shape
                if axis is not None and axis >= len(shape):
                    raise ArgumentError(f"{name}: there is no such axis")
                found[name] = operator.index(rest[position]) if axis is None else shape[axis]
            if cache._setting != setting:
                raise ArgumentError("the cache has another dtype")
            result: tuple[Any, ...] = cache._run(
                program, max(Example(symbols | found).size(size) or 0, 0), rest
            )
            return result

        return run

    def arguments(self, call: Call) -> list[Any]:
        """The arguments to pass to the program."""
        ordered = [call.values[i] for i in sorted(self.positions, key=self.positions.__getitem__)]
        first = self._arity - len(self.trace.captured)
        return ordered[:first] + self.captured(call) + ordered[first:]

    def route(self, call: Call) -> tuple[Any, ...]:
        """The items of a route that precede the program: see native/dispatcher.c."""
        recording, captured = self.recording, self.trace.captured
        feeds = enumerate(captured, self._arity - len(captured))
        return (
            *call.patterns(self.positions, recording.given),
            len(self.positions) + len(captured),
            recording.reads.native,
            tuple(index for pair in feeds for index in pair),
        )

    @property
    def updated(self) -> list[int]:
        """Which of the program's arguments it writes."""
        return [self.positions[i] for i in self.recording.updated]

    def assemble(self, results: Sequence[Any], call: Call) -> Any:
        """Makes the function's writes, and gives what it returns."""
        return build(self.recording.template, results, call.cells)

    # ---- For other libraries' gradients ----

    def differentiable(self, recording: Recording | None = None) -> dict[int, Value]:
        """The float arrays among the results, followed by the updated arguments, by index."""
        recording = recording or self.recording
        arrays = [*recording.results, *(recording.leaves[i] for i in recording.updated)]
        values = [*recording.result_values, *(x.value for x in arrays[len(recording.results) :])]
        return {
            i: value
            for i, (x, value) in enumerate(zip(arrays, values, strict=True))
            if type(x) is Array and value.dtype in ("f16", "bf16", "f32", "f64")
        }

    def prepare_pullback(self) -> None:
        """Traces for the backward pass now, while the outside is as the forward pass has it."""
        if not (self._pullbacks or self._spare or self.trace.writes_state):
            self._spare = self._record()

    def pullback(self, wanted: tuple[int, ...], library: str) -> Callable[..., tuple[Any, ...]]:
        """Takes the program's arguments and a cotangent for each of `differentiable`, and gives the
        gradients of the arguments in these positions. It repeats the forward pass as needed."""
        if self.trace.writes_state:
            raise TracingError(
                "a function that writes a Store or a KVCache has no gradient outside"
            )
        if (wanted, library) not in self._pullbacks:
            recording, self._spare = self._spare or self._record(), None
            if recording.text != self.recording.text:
                raise TracingError(
                    "the function cannot be traced for its gradient as it was for its result: "
                    + (recording.unrepeatable or "what it reads from outside has changed")
                )
            graph = recording.trace.graph
            inputs = {self.positions[i]: value for i, value in recording.arrays.items()}
            inputs.update(enumerate(recording.trace.captured_values, len(self.positions)))
            outputs = list(self.differentiable(recording).values())
            seeds = [graph.input(f"cotangent {i}", y.dtype, y.shape) for i, y in enumerate(outputs)]
            for gradient in graph.vjp(outputs, seeds, [inputs[position] for position in wanted]):
                graph.output(gradient)
            linker = with_constants(
                recording.specialized(), self._constants, self._precision, self._axes
            )
            code = linker.build(device=self._device)
            wrap = wrapper_for(library, self._on_gpu)
            self._pullbacks[wanted, library] = linker.link(code, wrap, on_gpu=self._on_gpu)
        return self._pullbacks[wanted, library]

    # ---- For `explain` ----

    def explain(self) -> list[str]:
        example, pinned = self.trace.example, {str(k): v for k, v in self.trace.pinned().items()}

        def size_text(size: str) -> str:
            return str(pinned.get(size, example.spell(size)))

        lines = []
        for i, form in enumerate(self.layout.forms):
            text = f"static {form}" if form.kind == "static" else str(form)
            if form.kind == "array":
                text = f"{form.detail[0]}[{', '.join(map(size_text, form.detail[1]))}]"
            elif form.kind == "int" and form.detail in pinned:
                text = f"an int, pinned to {pinned[form.detail]}"
            note = ", updated in place" if i in self.recording.updated else ""
            if form.path in self._formats:
                note = f", constant, stored as {self._formats[form.path]}"
            elif i in self.recording.constants:
                note = ", constant, read where it lies"
            lines.append(f"{form.path}: {text}{note}")
        lines += [f"guard at {g.line}: {example.spell(g.text)}" for g in self.trace.guards.values()]
        info = self.graph.link(self._code).info
        lines.append(
            f"{info['steps']} kernel launches, {info['kernels']} generated functions, "
            f"{info['state_copies']} copies of state"
        )
        return lines
