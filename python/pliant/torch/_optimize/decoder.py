"""A trace as a model of pliant.lm, which has the scheduler and the paged cache."""

from collections.abc import Sequence
from typing import Any, NoReturn

from ..._binding.c import ffi
from ..._binding.graph import Graph, Value
from ..._calls.store import Path, path_of
from ..._errors import UnsupportedError
from ...lm._custom import DefinedModel
from ...lm._loading import model_options
from .._lowerings.registry import DTYPES
from .batch import POSITIONS
from .lowering import Lowering
from .recorder import MASK, Node
from .refusal import Unpackable
from .trace import Trace
from .weights import Storage, Use, Weights


class _Step:
    """The rows of one call of the scheduler's."""

    def __init__(self, step: Any) -> None:
        self.graph, self._kv = Graph(step.graph), step.kv
        self.ids, self._positions = self.graph.wrap(step.ids), self.graph.wrap(step.positions)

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
            rows = _Step(step)
            return lowered(rows, cut, rows.ids.shape[0], {})

        def head(step: Any, hidden: Any, _: Any) -> Any:
            rows = _Step(step)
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
