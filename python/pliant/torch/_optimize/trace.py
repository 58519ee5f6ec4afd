"""A model's `forward` as a function of each token, and of attention among them."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

import torch

from .._lowerings import LOWERINGS
from .._lowerings.registry import DTYPES
from . import mixing
from .interfaces import recorded
from .layers import traced_once
from .recorder import MASK, Node, Recorder, mapped, sources
from .refusal import Unpackable
from .snapshot import Snapshot

IGNORED = -100
ITEM_COUNT = "num_items_in_batch"

_SHORTEST = 11
_MEAN, _SUM = 1, 2
_KEEP_VALUES = {"view", "_unsafe_view", "alias", "clone", "_to_copy"}
_FIT_FLOAT32 = (torch.float16, torch.bfloat16, torch.float32)
_PRODUCTS = {"mm", "addmm", "bmm"}


class Loss(NamedTuple):
    """The cross-entropy of the logits, summed, and divided by the number of targets."""

    shift: int  # 1 if each position predicts the next one's label
    takes_count: bool  # the caller's count stands for that number
    dtype: torch.dtype


def unused_length(model: torch.nn.Module, snapshot: Snapshot) -> int:
    """A prime that divides no size of the model."""
    sizes = {size for tensor in snapshot.tensors for size in tensor.shape}
    for module in model.modules():
        for owner in module, vars(module).get("config", module):
            sizes |= {x for x in vars(owner).values() if type(x) is int and x < 2**13}
    return next(
        n
        for n in itertools.count(_SHORTEST)
        if all(n % factor for factor in range(2, n)) and all(size % n for size in sizes if size)
    )


def same_values(node: Node) -> Node:
    """What the node is a reshaped, copied or cast form of."""
    while node.name in _KEEP_VALUES or (
        node.name == "slice" and node.example.shape == node.args[0].example.shape
    ):
        node = node.args[0]
    return node


class Trace:
    """`forward` is called once, on `sample`: a row of `length` tokens."""

    def __init__(
        self,
        model: torch.nn.Module,
        forward: Callable[..., Any],
        snapshot: Snapshot,
        sample: dict[str, Any],
        length: int,
    ) -> None:
        self.length, self.needs_gradients = length, torch.is_grad_enabled()
        recorder = Recorder(snapshot.names, length)
        for name, tensor in sample.items():
            if isinstance(tensor, torch.Tensor):
                recorder.note(tensor, "input", name)
                recorder.read(tensor).passes_gradients = tensor.requires_grad
        with traced_once(model, recorder, snapshot), recorded(model, recorder):
            result = forward(**sample)
        if not isinstance(result, Mapping):
            raise Unpackable(f"it returns a {type(result).__name__}, and not a ModelOutput")
        self.result_type: Any = type(result)
        self.fields: dict[str, Any] = mapped(torch.Tensor, recorder.read, dict(result))
        self.guards, self._nodes = recorder.guards, recorder.nodes
        loss = self.fields.pop("loss", None)
        self.loss = loss and self._recognise(loss, recorder, sample)
        returned: list[Node] = []
        for name, value in self.fields.items():
            parts = [x for x in (value if isinstance(value, tuple) else [value]) if x is not None]
            if not all(isinstance(part, Node) for part in parts):
                raise Unpackable(f"its result {name} is neither a tensor nor a tuple of them")
            returned += parts
        self.outputs: list[Node] = []
        """What Pliant computes, for each token."""
        self.pooling: list[Node] = []
        """What PyTorch computes from those, starting from the first column."""
        self._find_outputs(returned)
        self.gives_only_logits = self.outputs == [self.fields.get("logits")]
        self.live = self.needed_for(self.outputs)
        for node in self.live:
            self._check(node)
        attention = [node.kwargs for node in self.live if node.op == "attention"]
        self.is_causal = all(options["causal"] for options in attention)
        self.recomputes = any(node.op == "recompute" for node in self.live)
        self.counts_columns = any(mixing.counts_columns(node, length) for node in self.live)
        self.windows = {options["window"] for options in attention if options["window"]}
        self.has_windows = bool(self.windows)
        counts = [node for node in self.live if mixing.counts_tokens(node, length)]
        self.counts_ids = any(
            x.op == "input" and x.args[0] != MASK for y in counts for x in sources(y)
        )

    def has_tokens(self, node: Node) -> bool:
        return bool(mixing.token_axes(node, self.length))

    def needed_for(self, results: Iterable[Node], given: Collection[Node] = ()) -> list[Node]:
        """The nodes that compute these results from those given, in order."""
        needed = set(results)
        for node in reversed(self._nodes):
            if node in needed and node not in given:
                needed.update(node.operands)
        return [node for node in self._nodes if node in needed and node not in given]

    def trained(self, results: Iterable[Node]) -> list[Node]:
        """The weights and inputs that a gradient of these results reaches."""
        reached = set(results) if self.needs_gradients else set()
        for node in reversed(self._nodes):
            if node in reached and node.passes_gradients and node.name != "detach":
                reached.update(x for x in node.operands if _is_float(x))
        leaves = (node for node in self._nodes if node.op in ("weight", "input"))
        return [node for node in leaves if node in reached and node.passes_gradients]

    def _is_a_row(self, node: Node) -> bool:
        shape = tuple(node.example.shape)
        return shape[:2] == (1, self.length) or shape[:1] == (self.length,)

    def _find_outputs(self, returned: list[Node]) -> None:
        pending, pooling = returned[::-1], set()
        while pending:
            node = pending.pop()
            if self.has_tokens(node):
                if not self._is_a_row(node):
                    raise Unpackable(f"it returns {node}, which has no entry for each token")
                self.outputs += [] if node in self.outputs else [node]
            elif node not in pooling:
                takes_first = node.name == "select" and node.args[1:] == (1, 0)
                if not takes_first and (why := mixing.how_it_mixes(node, self.length)):
                    raise Unpackable(f"{node} {why}")
                pooling.add(node)
                pending += node.operands
        self.pooling = [node for node in self._nodes if node in pooling]

    def _check(self, node: Node) -> None:
        if node.op == "input" and node.args[0] in ("labels", ITEM_COUNT):
            raise Unpackable(f"more than its loss depends on {node.args[0]}")
        if isinstance(node.example, torch.Tensor) and node.example.dtype not in DTYPES:
            raise Unpackable(f"{node} gives {node.example.dtype}, which Pliant lacks")
        if why := mixing.how_it_mixes(node, self.length):
            raise Unpackable(f"{node} {why}")
        if isinstance(node.op, str):
            return
        if torch.Tag.nondeterministic_seeded in node.op.tags:
            raise Unpackable(f"{node} is random, and is not dropout")
        if node.op not in LOWERINGS:
            raise Unpackable(f"Pliant lacks {node}")

    # ---- The head and the loss ----

    def _recognise(self, loss: Node, recorder: Recorder, sample: dict[str, Any]) -> Loss:
        refusal = Unpackable("its loss is more than the cross-entropy of its logits")
        dtype, loss = loss.example.dtype, same_values(loss)
        takes_count = loss.name == "div" and ITEM_COUNT in sample
        if takes_count:
            if loss.args[1] is not recorder.read(sample[ITEM_COUNT]):
                raise refusal
            loss = loss.args[0]
        if loss.op != "item" or loss.args[0].name != "nll_loss_forward":
            raise refusal
        log_probs, targets, *options = loss.args[0].args
        if options != [None, _SUM if takes_count else _MEAN, IGNORED]:
            raise refusal
        if log_probs.name != "_log_softmax" or not isinstance(self.fields.get("logits"), Node):
            raise refusal
        logits, labels = same_values(log_probs.args[0]), sample["labels"][0]
        if logits.name == "slice" and logits.args[1:3] == (1, 0):
            logits = same_values(logits.args[0])
        reads = {x.args[0] for x in sources(targets) if x.op in ("input", "weight")}
        if logits is not same_values(self.fields["logits"]) or reads != {"labels"}:
            raise refusal
        found = [x for x in recorder.tensor_of(targets).tolist() if x != IGNORED]
        for shift in 0, 1:
            if found == labels[shift:].tolist():
                return Loss(shift, takes_count, dtype)
        raise refusal

    @functools.cached_property
    def head_input(self) -> Node:
        """The last value before the head's product from which alone the logits follow. The rest
        can be computed for some tokens only."""
        logits: Node = self.fields["logits"]
        needed, has_product = {logits}, False
        for node in reversed(self.live):
            if node not in needed:
                continue
            if has_product and needed == {node} and self._is_a_row(node):
                return node
            if node.op in ("attention", "input") or node.name in ("arange", "cumsum"):
                break
            has_product |= node.name in _PRODUCTS
            needed.remove(node)
            needed.update(filter(self.has_tokens, node.operands))
        return logits

    @functools.cached_property
    def tail_inputs(self) -> list[Node]:
        """The last attention's result, and the other values from which alone the logits follow. A
        prompt needs the rest for its last token only."""
        needed = self.needed_for([self.fields["logits"]])
        inputs = [node for node in needed if node.op == "attention"][-1:]
        tail = set(inputs)
        for node in needed:
            if not tail.isdisjoint(node.operands):
                tail.add(node)
                inputs += (x for x in node.operands if x not in tail and self.has_tokens(x))
        counts = any(mixing.counts_tokens(node, self.length) for node in tail)
        if counts or not (inputs and all(map(self._is_a_row_of_floats, inputs))):
            return [self.head_input]
        return [*dict.fromkeys(inputs)]

    def _is_a_row_of_floats(self, node: Node) -> bool:
        return getattr(node.example, "dtype", None) in _FIT_FLOAT32 and self._is_a_row(node)


def _is_float(node: Node) -> bool:
    return not isinstance(node.example, torch.Tensor) or node.example.is_floating_point()
