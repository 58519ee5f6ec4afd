"""A trace as part of a Pliant graph, for any number of tokens."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from ..._binding.c import ffi, lib
from ..._binding.formats import quantizations
from ..._binding.graph import Graph, Value, type_text
from ..._errors import ArgumentError, TracingError, UnsupportedError
from .._lowerings import LOWERINGS
from .._lowerings.registry import DTYPES, Builder, Unsupported
from . import mixing
from .recorder import Node, mapped
from .refusal import Unpackable
from .trace import Trace, same_values
from .weights import Storage, Use

_LEAST_PACKED = 32  # a narrower matrix, such as an adapter's or a router's, is not worth rounding
# The most bytes of matrices that are copied unasked. Such a model stays in the CPU's caches, so no
# wait for memory hides the cost of transposing a row-major matrix.
_MOST_COPIED = 32 << 20
_HEAD_FORMATS = {"int4": "int8"}  # the head's error goes straight into the logits


class Rows(Protocol):
    """Where a graph's tokens come from, and which of them attend to each other."""

    def input(self, name: str, dtype: str, shape: Sequence[Any]) -> Value:
        """An argument of the model, or "columns", with an entry for each token."""

    def attend(self, layer: int, q: Value, k: Value, v: Value, options: dict[str, Any]) -> Value:
        """All are [tokens, heads, size]."""

    def dropout(self, rate: float) -> tuple[Value, Value]:
        """The rate to use, and a new key."""


def matrix_behind(node: Node) -> tuple[Node, bool] | None:
    """The weight that a node is a cast of, and whether it is transposed."""
    is_transposed = False
    while node.name in ("t", "_to_copy") or (node.name == "transpose" and node.example.dim() == 2):
        is_transposed ^= node.name != "_to_copy"
        node = node.args[0]
    return (node, is_transposed) if node.op == "weight" else None


class Lowering:
    def __init__(self, trace: Trace, graph: Graph, rows: Rows, storage: Storage) -> None:
        self.uses: dict[str, Use] = {}
        """The tensors that the graph reads, by the names of their states."""
        self.values: dict[Node, Any] = {}
        self._trace, self._graph, self._rows, self._storage = trace, graph, rows, storage
        self._ops: Any = graph.ops
        self._builder = Builder(graph, lambda: rows.dropout(0)[1])
        self._tokens: Any = None
        self._layers = 0
        self._packed = self._choose_packed() if storage.packs else {}

    def run(self, results: list[Node], tokens: Value, given: dict[Node, Value]) -> list[Value]:
        """The results for this many tokens, as [tokens, ...]. `given` values have that form too."""
        self._tokens = tokens
        for node, value in given.items():
            self.values[node] = self._ops.reshape(value, self._shape(node.example))
        for node in self._trace.needed_for(results, given):
            try:
                self.values[node] = self._lower(node)
            except (Unsupported, ArgumentError, TracingError, UnsupportedError) as error:
                raise Unpackable(f"Pliant cannot take {node}: {error}") from error
        return [self.by_token(node, self.values[node]) for node in results]

    def by_token(self, node: Node, value: Value) -> Value:
        if not self._trace.has_tokens(node) or node.example.shape[0] != 1:
            return value
        result: Value = self._ops.squeeze(value, 0)
        return result

    def _shape(self, example: torch.Tensor) -> list[Any]:
        length = self._trace.length
        return [n if not n or n % length else self._tokens * (n // length) for n in example.shape]

    def _lower(self, node: Node) -> Any:
        b, length = self._builder, self._trace.length
        is_tensor = isinstance(node.example, torch.Tensor)
        first = node.example if is_tensor else node.example[0]
        b.dtype, b.shape, b.operator = DTYPES[first.dtype], self._shape(first), str(node)
        if mixing.counts_columns(node, length):
            lowering: Callable[..., Any] | None = self._at_columns
        elif mixing.counts_tokens(node, length):
            lowering = self._running_count
        else:
            lowering = getattr(self, f"_lower_{node.name}", None)
        args, kwargs = mapped(Node, self.values.__getitem__, (node.args, node.kwargs))
        b.examples = mapped(Node, lambda x: x.example, node.args)
        with self._graph.scope(b.operator):
            value = lowering(node, *args, **kwargs) if lowering else NotImplemented
            if value is NotImplemented:
                value = LOWERINGS[node.op](b, *args, **kwargs)
            if not is_tensor:
                return value
            if not (isinstance(value, Value) and value.dtype == b.dtype and value.rank):
                value = b.cast(value, b.dtype)
            if list(value.shape) != b.shape:
                value = self._ops.expand(value, b.shape)
        is_cut = node.name == "detach" or not (node.passes_gradients or not node.operands)
        stops = is_cut and self._trace.needs_gradients and first.is_floating_point()
        return self._ops.stop_gradient(value) if stops else value

    # ---- Leaves ----

    def _state(self, name: str, use: Use, dtype: str, shape: Sequence[int]) -> Value:
        self.uses[name] = use
        return self._graph.value("state", name, type_text(dtype, shape))

    def _lower_input(self, node: Node, name: str) -> Any:
        b = self._builder
        return self._ops.unsqueeze(self._rows.input(name, b.dtype, b.shape[2:]), 0)

    def _lower_weight(self, node: Node, name: str, tensor: torch.Tensor) -> Value:
        return self._state(name, Use(tensor), self._builder.dtype, tensor.shape)

    def _lower_constant(self, node: Node, tensor: torch.Tensor) -> Any:
        if tensor.numel() == 1:
            return tensor.item()
        digest = hashlib.sha256(repr((tensor.dtype, tensor.tolist())).encode()).hexdigest()
        return self._lower_weight(node, f"constant/{digest[:32]}", tensor)

    def _lower_item(self, node: Node, results: Any, index: int) -> Any:
        return results[index]

    # ---- Places within a row ----

    def _at_columns(self, node: Node, *args: Any, **_: Any) -> Any:
        named, columns = mixing.arguments_of(node), self._rows.input("columns", "i64", [])
        places = columns * named.get("step", 1) + (named.get("start") or 0)
        return places if node.name == "arange" else self._ops.gather(args[0], named["dim"], places)

    def _running_count(self, node: Node, x: Value, *_: Any, **__: Any) -> Any:
        sums = self._ops.cumsum(self._builder.cast(x, "i64"), 1)
        return sums - self._ops.gather(sums - x, 1, self._rows.input("row_starts", "i64", []))

    # ---- Layers ----

    def _lower_attention(self, node: Node, *operands: Value, dropout: float, **options: Any) -> Any:
        if dropout:
            options["dropout"], options["dropout_key"] = self._rows.dropout(dropout)
        q, k, v = (self._ops.squeeze(self._builder.permute(x, [0, 2, 1, 3]), 0) for x in operands)
        self._layers += 1
        return self._ops.unsqueeze(self._rows.attend(self._layers - 1, q, k, v, options), 0)

    def _lower_dropout(self, node: Node, x: Value, rate: float) -> Any:
        return self._ops.dropout(self._builder.wide(x), *self._rows.dropout(rate))

    def _lower_recompute(self, node: Node, y: Value, inputs: list[Value]) -> Any:
        return self._ops.recompute(y, inputs)

    def _lower_cat(self, node: Node, parts: list[Value], dim: int = 0) -> Any:
        """Two halves of the last axis, as in RoPE, become a choice, which needs no buffer."""
        b, ops = self._builder, self._ops
        half = [*b.shape[:-1], node.example.shape[-1] // 2]
        if len(parts) != 2 or any(list(x.shape) != half or x.dtype != b.dtype for x in parts):
            return NotImplemented
        is_first = ops.unsqueeze(ops.arange(self._graph.literal(0), 2).eq(0), 1)
        return ops.flatten(ops.where(is_first, *(ops.unsqueeze(x, -2) for x in parts)), -2, -1)

    def _lower_relu(self, node: Node, x: Value) -> Any:
        return self._ops.where(x <= 0, 0, x)  # PyTorch's gradient at 0 is 0

    def _lower_embedding(
        self, node: Node, table: Value, ids: Value, padding: int = -1, *options: bool
    ) -> Any:
        if any(options) and self._trace.needs_gradients:
            raise Unsupported("its gradient is sparse, or scaled by frequency")
        rows = self._ops.gather(table, 0, ids)
        if padding < 0 or not self._trace.needs_gradients:
            return rows
        is_padding = self._ops.unsqueeze(ids.eq(padding), -1)
        return self._ops.where(is_padding, self._ops.stop_gradient(rows), rows)

    def _lower_expert_linear(self, node: Node, x: Value, weights: Value, choices: Value) -> Any:
        """x is [tokens, 1 or choices, in], and the weights are [experts, out, in]."""
        ops, (experts, _, width) = self._ops, weights.shape
        groups = ffi.new("pli_value *[3]")
        ops.group_by(choices, experts, groups, groups + 1, groups + 2)
        order, offsets, inverse = map(self._graph.wrap, groups)
        shares_rows = x.shape[1] == 1
        rows = ops.gather(
            ops.reshape(x, [-1, width]), 0, order // choices.shape[1] if shares_rows else order
        )
        stack = self._packed_operand(node.args[1])
        if stack is None:
            stack = ops.flatten(weights, 0, 1)
        return ops.gather(
            ops.grouped_matmul(self._rounded(rows, stack), stack, offsets), 0, inverse
        )

    # ---- Packed weights ----

    def _choose_packed(self) -> dict[Node, Use]:
        """Each large matrix that is multiplied by, with its outputs' axis in the first product."""
        chosen: dict[Node, Use] = {}
        trace, narrowed = self._trace, set[Node]()
        logits = trace.fields.get("logits")
        head = trace.needed_for([logits], [trace.head_input]) if logits else []
        for node in trace.live:
            operand = {"mm": 1, "addmm": 2, "expert_linear": 1}.get(node.name)
            if operand and (found := matrix_behind(node.args[operand])):
                (name, tensor), is_transposed = found[0].args, found[1]
                axis = 0 if is_transposed or tensor.dim() == 3 else 1
                form = self._storage.weights or DTYPES[node.args[operand].example.dtype]
                form = _HEAD_FORMATS.get(form, form) if node in head else form
                is_large = min(tensor.shape[-2:]) >= _LEAST_PACKED and "lora_" not in name
                if is_large and node.example.dtype != torch.float64:
                    chosen.setdefault(found[0], Use(tensor, form, axis, self._storage.compute))
                if node.args[operand].example.itemsize < tensor.itemsize:
                    narrowed.add(found[0])
        if self._storage.weights or sum(x.tensor.nbytes for x in chosen.values()) <= _MOST_COPIED:
            return chosen
        # Autocast would round these anew for each token.
        return {node: x for node, x in chosen.items() if node in narrowed}

    def _packed_operand(self, node: Node) -> Value | None:
        found = matrix_behind(node)
        if not (found and (use := self._packed.get(found[0]))):
            return None
        dtype = "f32" if use.format in quantizations() else str(use.format)
        shape = [use.tensor.shape[:-1].numel(), use.tensor.shape[-1]]
        matrix = self._state(f"{use.format}/{found[0].args[0]}", use, dtype, shape)
        return self._builder.permute(matrix, [1, 0]) if found[1] else matrix

    def _rounded(self, x: Value, weight: Value) -> Value:
        """The activations that meet a weight, in the dtype of the arithmetic."""
        compute = self._storage.compute if self._storage.weights else "bf16"
        rounds = compute == "bf16" or (compute == "auto" and lib.pli_has_matrix_unit())
        dtype = "bf16" if rounds and weight.dtype == "bf16" else "f32"
        return x if x.dtype == "f64" else self._builder.cast(x, dtype)

    def _lower_mm(self, node: Node, x: Value, _: Value) -> Any:
        weight = self._packed_operand(node.args[-1])
        if weight is None:
            return NotImplemented
        x = self._rounded(x, weight)
        return self._ops.matmul_bf16(x, weight) if x.dtype == "bf16" else x @ weight

    def _lower_addmm(self, node: Node, bias: Value, x: Value, y: Value, **scales: Any) -> Any:
        product = NotImplemented if scales else self._lower_mm(node, x, y)
        return product if product is NotImplemented else product + self._builder.wide(bias)

    # ---- The loss ----

    def summed_loss(self, hidden: Value, targets: Value) -> Value:
        """The cross-entropy of the logits of some tokens, from the head's input for them. If the
        head is one product, perhaps scaled, the logits never exist all at once."""
        trace, count, scale = self._trace, hidden.shape[0], 1.0
        given, product = {trace.head_input: hidden}, same_values(trace.fields["logits"])
        if product.name in ("mul", "div") and isinstance(product.args[1], int | float):
            scale = product.args[1] if product.name == "mul" else 1 / product.args[1]
            product = same_values(product.args[0])
        operands = list(product.args)
        is_plain = product.name == "mm" or (product.name == "addmm" and scale == 1)
        if not is_plain or product.kwargs or product is same_values(trace.head_input):
            (logits,) = self.run([trace.fields["logits"]], count, given)
            log_probs = self._ops.log_probs(self._builder.cast(logits, _wide(logits)), targets)
            return -self._graph.value("sum", log_probs, 0)
        *bias, x, weight = self.run(operands, count, given)
        if (packed := self._packed_operand(operands[-1])) is not None:
            x, weight = self._rounded(x, packed), packed
        x = x if scale == 1 else x * scale
        weight = self._builder.permute(weight, [1, 0])
        bias_value = bias[0] if bias else None
        return self._graph.value("linear_cross_entropy", x, weight, bias_value, targets, None)


def _wide(x: Value) -> str:
    return "f64" if x.dtype == "f64" else "f32"
