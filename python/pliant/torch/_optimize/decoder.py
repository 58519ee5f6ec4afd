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
from .weights import Storage, Use

ANY_CONTEXT = 2**31 - 1


class _Step:
    """Some more tokens of any number of rows, whose earlier ones are in a paged cache."""

    def __init__(self, graph: Graph, kv: Any, ids: Value, positions: Value) -> None:
        self.graph, self._kv, self.ids = graph, kv, ids
        self.inputs = {"input_ids": ids, POSITIONS: positions, "columns": positions}

    @classmethod
    def of(cls, step: Any) -> "_Step":
        """From a pli_model_step."""
        graph = Graph(step.graph)
        return cls(graph, step.kv, graph.wrap(step.ids), graph.wrap(step.positions))

    def zeros(self, *shape: Any) -> Any:
        return self.graph.value("full", 0, "f32", shape).pointer

    def input(self, name: str, dtype: str, shape: Sequence[Any]) -> Value:
        if name == MASK:
            return self.graph.value("full", 1, dtype, self.ids.shape)
        if name not in self.inputs:
            raise Unpackable("it counts its positions along the row, and takes no position_ids")
        return self.graph.value("cast", self.inputs[name], dtype)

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
        library: Library,
        storage: Storage,
        context: int = ANY_CONTEXT,
        folder: Path | None = None,
    ) -> None:
        logits, cut, weights = trace.fields["logits"], trace.tail_inputs, library.weights
        vocabulary, uses = logits.example.shape[-1], dict[str, Use]()
        self._weights, self._uses = weights, uses
        is_listing = True  # the library's first graph only lists the weights that it is to load

        def width_of(node: Node) -> int:
            return int(node.example.numel()) // trace.length

        def lowered(rows: _Step, nodes: list[Node], tokens: Value, given: dict[Node, Value]) -> Any:
            """The nodes' values side by side, as the one matrix that the library passes on."""
            ops: Any = rows.graph.ops
            lowering = Lowering(trace, rows.graph, rows, storage)
            values = zip(lowering.run(nodes, tokens, given), map(width_of, nodes), strict=True)
            parts = [ops.cast(ops.reshape(x, [tokens, width]), "f32") for x, width in values]
            weights.refresh(lowering.uses)
            uses.update(lowering.uses)
            return ops.concat(1, parts).pointer

        def trunk(step: Any, *_: Any) -> Any:
            rows = _Step.of(step)
            if is_listing:
                return rows.zeros(rows.ids.shape[0], 1)
            return lowered(rows, cut, rows.ids.shape[0], {})

        def head(step: Any, hidden: Any, _: Any) -> Any:
            rows, given, start = _Step.of(step), {}, 0
            graph, joined = rows.graph, rows.graph.wrap(hidden)
            if is_listing:
                return rows.zeros(joined.shape[0], vocabulary)
            for node in cut:
                part = graph.value("narrow", joined, 1, start, width_of(node))
                given[node] = graph.value("cast", part, DTYPES[node.example.dtype])
                start += width_of(node)
            return lowered(rows, [logits], joined.shape[0], given)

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

    def log_probs(self, prompts: list[list[int]], new: torch.Tensor, _: torch.Tensor) -> Any:
        """Of each row's new tokens. Rows go in chunks, so that later tokens read the cache."""
        rows = [prompt + row for prompt, row in zip(prompts, new.tolist(), strict=True)]
        scores = self.score(rows, chunk=2)
        return torch.stack([torch.from_numpy(row[-new.shape[1] :]) for row in scores])

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise UnsupportedError("this model's weights are PyTorch's; train, adapt and save it there")

    train = trainer = save = add_adapter = load_adapter = merge_adapter = _refuse


class Stepper:
    """It runs some more tokens of each row, and gives the logits of the last."""

    def __init__(self, trace: Trace, library: Library, storage: Storage) -> None:
        graph, cut = Graph(), trace.tail_inputs
        ops: Any = graph.ops
        graph.symbol("offsets", 2)
        ids, offsets = (
            graph.input("ids", "i64", ["tokens"]),
            graph.input("offsets", "i64", ["offsets"]),
        )
        kv = ops.kv_new(lib.PLI_KV_CALLER_OWNED, {"dtype": _cache_dtype(trace, storage)})
        positions = ops.kv_advance(kv, ids, 0, {"offsets": offsets})
        rows = _Step(graph, kv, ids, positions)
        rows.inputs["columns"] = positions + graph.input("padding", "i64", ["tokens"])
        lowering = Lowering(trace, graph, rows, storage)
        lasts = ops.slice(offsets, 0, 1, None, 1) - 1
        kept = [ops.gather(x, 0, lasts) for x in lowering.run(cut, ids.shape[0], {})]
        given = dict(zip(cut, kept, strict=True))
        (logits,) = lowering.run([trace.fields["logits"]], lasts.shape[0], given)
        graph.output(ops.cast(logits, "f32"))
        self._weights, self._uses = library.weights, lowering.uses
        self._program = graph.link(
            library.code_of(graph), torch.Tensor, stores=[self._weights.pointer]
        )

    def refresh(self) -> None:
        self._weights.refresh(self._uses)

    def log_probs(self, prompts: list[list[int]], new: torch.Tensor, padding: torch.Tensor) -> Any:
        step = self.start(padding)
        logits = torch.stack([*map(step, [prompts, *new.T[:-1, :, None].tolist()])], 1)
        return logits.log_softmax(-1).gather(2, new[..., None])[..., 0]

    def start(self, padding: torch.Tensor) -> Callable[[list[list[int]]], torch.Tensor]:
        """A function that appends tokens to each row of a new cache, and gives its last logits.
        `padding` counts the columns before each row."""
        rows = len(padding)
        cache = own(
            lib.pli_kv_cache_new(sized("pli_kv_cache_options", rows=rows)), lib.pli_kv_cache_free
        )

        def step(tokens: list[list[int]]) -> torch.Tensor:
            counts = ffi.new("int64_t[]", [*map(len, tokens)])
            call = sized("pli_kv_call", row_tokens=counts)
            ids = torch.tensor([token for row in tokens for token in row])
            sizes = torch.tensor([0, *counts])
            arguments = ids, sizes.cumsum(0), padding.repeat_interleave(sizes[1:])
            return self._program.run_with_cache(address(cache), address(call), arguments)[0]

        return step
