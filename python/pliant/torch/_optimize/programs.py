"""The programs that run a trace on packed rows, as nodes of PyTorch's autograd graph."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..._binding.graph import Graph, Value
from ..._errors import ArgumentError, UnsupportedError
from .._errors import as_in_eager
from .._threads import shorten_openmp_spin
from .lowering import Lowering
from .recorder import Node
from .refusal import Options
from .split import SAVED, split
from .trace import Trace
from .weights import Storage, Weights

_MOST_PROGRAMS = 32

Feed = Callable[[str], Any]
"""Gives a program's argument by its name."""
Tensors = tuple[torch.Tensor, ...]
Run = Callable[[Feed], Tensors]


class Library:
    """What the traces of one module share. A new trace is often the same graph as an older one."""

    def __init__(self, options: Options) -> None:
        self.options, self.weights = options, Weights()
        self._code: dict[bytes, Any] = {}

    def code_of(self, graph: Graph) -> Any:
        key = hashlib.sha256(graph.text().encode()).digest()
        if key not in self._code:
            latest = dict([*self._code.items()][-_MOST_PROGRAMS:])
            self._code = latest | {key: graph.build(device="cpu")}
        return self._code[key]


class _Program:
    """A graph over packed rows. It declares each argument when that is first used."""

    def __init__(self, trace: Trace, library: Library, storage: Storage) -> None:
        self._trace, self._library = trace, library
        self.graph = Graph()
        self.lowering = Lowering(trace, self.graph, self, storage)
        self._inputs: dict[str, Value] = {}
        self._keys = 0
        self.tokens = self.graph.symbol("tokens", 1)
        self.graph.symbol("offsets", 2)
        self.declare("query_offsets", "i64", ["offsets"])
        self.input("columns", "i64", [])

    def declare(self, name: str, dtype: str, shape: Sequence[Any]) -> Value:
        if name not in self._inputs:
            self._inputs[name] = self.graph.input(name, dtype, shape)
        return self._inputs[name]

    def input(self, name: str, dtype: str, shape: Sequence[Any]) -> Value:
        return self.declare(name, dtype, ["tokens", *shape])

    def attend(self, layer: int, q: Value, k: Value, v: Value, options: dict[str, Any]) -> Value:
        rows = {x: self.declare(x, "i64", ["offsets"]) for x in ("query_offsets", "key_offsets")}
        return self.graph.value("attention", q, k, v, options | rows)

    def dropout(self, rate: float) -> tuple[Value, Value]:
        self._keys += 1
        key = self.graph.value("random_bits", self.declare("seed", "i64", []), self._keys)
        return self.declare("drops", "f32", []) * rate, key

    def head_input(self) -> Value:
        """For the tokens that the argument "kept" lists."""
        (hidden,) = self.lowering.run([self._trace.head_input], self.tokens, {})
        return self.graph.value("gather", hidden, 0, self.declare("kept", "i64", ["kept_tokens"]))

    def outputs(self) -> list[Value]:
        trace, lowering = self._trace, self.lowering
        if not trace.gives_only_logits:
            return lowering.run(trace.outputs, self.tokens, {})
        hidden = self.head_input()
        return lowering.run(trace.outputs, hidden.shape[0], {trace.head_input: hidden})

    def gradients(self, outputs: list[Value], seeds: list[Value], of: list[Node]) -> list[Value]:
        values = self.lowering.values
        leaves = [self._inputs[x.args[0]] if x.op == "input" else values[x] for x in of]
        return self.graph.vjp(outputs, seeds, leaves) if of else []

    def finished(self, results: list[Value]) -> Graph:
        for value in results:
            self.graph.output(value)
        return self.graph

    def compiled(self, graph: Graph) -> Run:
        """`graph` is this one, or a part of it."""
        lock, weights, uses = self._library.options.lock, self._library.weights, self.lowering.uses
        program = graph.link(self._library.code_of(graph), torch.Tensor, stores=[weights.pointer])
        names = list(graph.parameters)

        def run(feed: Feed) -> Tensors:
            shorten_openmp_spin()
            with lock:
                weights.refresh(uses)
                arguments = [*map(feed, names)]
                try:
                    return tuple(program(*arguments))
                except ArgumentError as refusal:
                    raise as_in_eager(refusal) from None

        return run


class _Differentiated(torch.autograd.Function):  # type: ignore[misc]
    """`forward()` gives the results, and the tensors that `backward(saved, cotangents)` needs."""

    @staticmethod
    def forward(context: Any, forward: Any, backward: Any, *leaves: torch.Tensor) -> Any:
        results, saved = forward()
        # The backward pass reads the leaves again, so autograd must refuse it if they have changed.
        context.save_for_backward(*saved, *leaves)
        context.set_materialize_grads(False)
        context.pull_back = backward
        return results

    @staticmethod
    def backward(context: Any, *cotangents: torch.Tensor) -> Any:
        if torch.is_grad_enabled():
            raise UnsupportedError(
                "an optimized model has first derivatives only, so create_graph must be False"
            )
        return None, None, *context.pull_back(context.saved_tensors, cotangents)


class Programs:
    """Each is compiled when it is first needed."""

    def __init__(self, trace: Trace, library: Library, storage: Storage) -> None:
        self._trace = trace
        self._start = functools.partial(_Program, trace, library, storage)
        self._trained = trace.trained(trace.outputs)
        self._floats = [i for i, x in enumerate(trace.outputs) if x.example.is_floating_point()]

    @functools.cached_property
    def _outputs(self) -> Run:
        program = self._start()
        return program.compiled(program.finished(program.outputs()))

    @functools.cached_property
    def _passes(self) -> tuple[Run, Run]:
        """Forward and backward."""
        program = self._start()
        outputs = program.outputs()
        floats = {f"cotangent{i}": outputs[i] for i in self._floats}
        seeds = [program.declare(name, y.dtype, y.shape) for name, y in floats.items()]
        gradients = program.gradients([*floats.values()], seeds, self._trained)
        forward, backward = split(program.finished(outputs + gradients), floats, len(outputs))
        return program.compiled(forward), program.compiled(backward)

    @functools.cached_property
    def _loss(self) -> Run:
        """The gradients come with the loss, so that no activation outlives the call."""
        program = self._start()
        hidden = program.head_input()
        targets = program.declare("targets", "i64", ["kept_tokens"])
        total = program.lowering.summed_loss(hidden, targets)
        count = program.declare("count", total.dtype, [])
        # With no target the loss is NaN, as in PyTorch, and the gradients are zeros.
        share = program.graph.value("where", count.eq(0), 0, 1 / count)
        gradients = program.gradients([total], [share], self._trained)
        return program.compiled(program.finished([total / count, *gradients]))

    def _differentiated(self, feed: Feed, forward: Any, backward: Any) -> Tensors:
        leaves = [feed(x.args[0]) if x.op == "input" else x.args[1] for x in self._trained]
        results: Tensors = _Differentiated.apply(forward, backward, *leaves)
        return results

    def outputs(self, feed: Feed) -> Tensors:
        outputs = self._trace.outputs
        zeros: list[Callable[[], torch.Tensor]] = []

        def forward() -> tuple[Tensors, Tensors]:
            results = self._passes[0](feed)
            zeros[:] = [functools.partial(torch.zeros, x.shape, dtype=x.dtype) for x in results]
            return results[: len(outputs)], results[len(outputs) :]

        def backward(saved: Tensors, cotangents: Sequence[Any]) -> list[Any]:
            used = [i for i in self._floats if cotangents[i] is not None]
            given = {f"{SAVED}{place}": x for place, x in enumerate(saved)}
            for i in self._floats:
                given[f"cotangent{i}"] = cotangents[i] if i in used else zeros[i]()
            gradients = self._passes[1](lambda name: given[name] if name in given else feed(name))
            if len(used) == len(self._floats):
                return list(gradients)
            # An optimizer would decay a weight whose gradient is zeros, and not None.
            reached = set(self._trace.trained(outputs[i] for i in used))
            pairs = zip(self._trained, gradients, strict=True)
            return [x if leaf in reached else None for leaf, x in pairs]

        return (
            self._differentiated(feed, forward, backward) if self._trained else self._outputs(feed)
        )

    def loss(self, feed: Feed) -> torch.Tensor:
        held: list[torch.Tensor] = []

        def forward() -> tuple[Tensors, Tensors]:
            loss, *held[:] = self._loss(feed)
            return (loss,), ()

        def backward(_: Tensors, cotangents: Sequence[Any]) -> list[Any]:
            if cotangents[0] is None:  # only the deferred logits were used
                return [None] * len(self._trained)
            if not held:  # an earlier backward pass has taken them
                forward()
            # Autograd adopts a gradient that nothing else holds, and copies any other.
            (scale,), gradients, held[:] = cotangents, held[:], []
            return gradients if scale == 1 else [x.mul_(scale) for x in gradients]

        return (
            self._differentiated(feed, forward, backward) if self._trained else self._loss(feed)
        )[0]
