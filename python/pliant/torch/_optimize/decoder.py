"""A trace over the paged cache: as a model of pliant.lm, which has the scheduler, and as a program
that gives logits to a loop in Python."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from ..._binding.c import address, ffi, lib, own, sized
from ..._binding.graph import Graph, Value
from ..._calls.store import Path, path_of
from ..._errors import UnsupportedError
from ...lm._custom import DefinedModel
from ...lm._loading import model_options
from .._lowerings.registry import DTYPES
from .batch import POSITIONS
from .lowering import Lowering
from .programs import Library
from .recorder import MASK, Node
from .refusal import Unpackable
from .trace import Trace
from .weights import Storage, Use, Weights


class _Step:
    """Some more tokens of any number of rows, whose earlier ones are in a paged cache."""

    def __init__(self, graph: Graph, kv: Any, ids: Value, positions: Value) -> None:
        self.graph, self._kv, self.ids, self._positions = graph, kv, ids, positions

    @classmethod
    def of(cls, step: Any) -> "_Step":
        """From a pli_model_step."""
        graph = Graph(step.graph)
        return cls(graph, step.kv, graph.wrap(step.ids), graph.wrap(step.positions))

    def input(self, name: str, dtype: str, shape: Sequence[Any]) -> Value:
        if name == MASK:
            return self.graph.value("full", 1, dtype, self.ids.shape)
        if name not in ("input_ids", POSITIONS, "columns"):
            raise Unpackable("it counts its positions along the row, and takes no position_ids")
        return self.graph.value("cast", self.ids if name == "input_ids" else self._positions, dtype)

    def attend(self, layer: int, q: Value, k: Value, v: Value, options: dict[str, Any]) -> Value:
        return self.graph.value("kv_attention", self._kv, f"layer{layer}", q, k, v, options)

    def dropout(self, rate: float) -> NoReturn:
        raise Unpackable("it is in training mode, and has dropout")


def _cache_dtype(trace: Trace, storage: Storage) -> str:
    """That of the keys, or with rounded weights that of a built-in model's cache."""
    if storage.weights in ("int8", "int4", "f16") and storage.compute != "f32":
        return "f16"
    dtypes = {DTYPES[node.args[1].example.dtype] for node in trace.live if node.op == "attention"}
    if "f64" in dtypes:
        raise Unpackable("the scheduler's logits are float32, and its keys are float64")
    if storage.weights == "bf16" and storage.compute != "f32":
        return "bf16"
    return dtypes.pop() if len(dtypes) == 1 else "f32"


class Decoder(DefinedModel):
    """It generates, scores and serves. Its weights are PyTorch's, which trains and saves them."""

    def __init__(
        self,
        trace: Trace,
        weights: Weights,
        storage: Storage,
        context: int,
        folder: Path | None = None,
    ) -> None:
        if not trace.is_causal:
            raise Unpackable("its attention is not causal")
        logits, cut = trace.fields["logits"], trace.head_input
        vocabulary, uses = logits.example.shape[-1], dict[str, Use]()
        self._weights, self._uses = weights, uses
        is_listing = True  # the library's first graph only lists the weights that it is to load

        def lowered(rows: _Step, node: Node, tokens: Value, given: dict[Node, Value]) -> Any:
            if is_listing:
                return rows.graph.value("full", 0, "f32", [tokens, vocabulary]).pointer
            lowering = Lowering(trace, rows.graph, rows, storage)
            (result,) = lowering.run([node], tokens, given)
            weights.refresh(lowering.uses)
            uses.update(lowering.uses)
            return rows.graph.value("flatten", result, 1, -1).pointer

        def trunk(step: Any, *_: Any) -> Any:
            rows = _Step.of(step)
            return lowered(rows, cut, rows.ids.shape[0], {})

        def head(step: Any, hidden: Any, _: Any) -> Any:
            rows = _Step.of(step)
            x = rows.graph.value("cast", rows.graph.wrap(hidden), DTYPES[cut.example.dtype])
            return lowered(rows, logits, x.shape[0], {cut: x})

        # The library looks up an embedding for every model. The trace has its own, so this one is a
        # single column, which nothing reads.
        fields = {"embedding": ffi.new("char[]", b"unread"), "width": 1, "store": weights.pointer}
        fields |= {"vocabulary": vocabulary, "context": context}
        path = ffi.NULL if folder is None else path_of(folder)
        with model_options(
            None, "auto", _cache_dtype(trace, storage), None, "cpu", True, 0
        ) as options:
            super().__init__({"forward": trunk, "logits": head}, fields, path, options)
        is_listing = False
        self.prepare()

    def refresh(self) -> None:
        """Takes in tensors that have been replaced, and packs again those that have changed."""
        self._weights.refresh(self._uses)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise UnsupportedError("this model's weights are PyTorch's; train, adapt and save it there")

    train = trainer = save = add_adapter = load_adapter = merge_adapter = _refuse


class Stepper:
    def __init__(self, trace: Trace, library: Library, storage: Storage) -> None:
        graph, cut = Graph(), trace.head_input
        ops: Any = graph.ops
        graph.symbol("offsets", 2)
        ids, offsets = (
            graph.input("ids", "i64", ["tokens"]),
            graph.input("offsets", "i64", ["offsets"]),
        )
        kv = ops.kv_new(lib.PLI_KV_CALLER_OWNED, {"dtype": _cache_dtype(trace, storage)})
        positions = ops.kv_advance(kv, ids, 0, {"offsets": offsets})
        lowering = Lowering(trace, graph, _Step(graph, kv, ids, positions), storage)
        (hidden,) = lowering.run([cut], ids.shape[0], {})
        last = ops.gather(hidden, 0, ops.slice(offsets, 0, 1, None, 1) - 1)
        (logits,) = lowering.run([trace.fields["logits"]], last.shape[0], {cut: last})
        graph.output(ops.cast(logits, "f32"))
        self._weights, self._uses = library.weights, lowering.uses
        self._program = graph.link(
            library.code_of(graph), torch.Tensor, stores=[self._weights.pointer]
        )

    def start(self, rows: int) -> Callable[[list[list[int]]], torch.Tensor]:
        """A function that appends tokens to each row of a new cache, and gives its last logits."""
        self._weights.refresh(self._uses)
        cache = own(
            lib.pli_kv_cache_new(sized("pli_kv_cache_options", rows=rows)), lib.pli_kv_cache_free
        )

        def step(tokens: list[list[int]]) -> torch.Tensor:
            counts = ffi.new("int64_t[]", [*map(len, tokens)])
            call = sized("pli_kv_call", row_tokens=counts)
            ids = torch.tensor([token for row in tokens for token in row])
            offsets = torch.tensor([0, *counts]).cumsum(0)
            return self._program.run_with_cache(address(cache), address(call), (ids, offsets))[0]

        return step
