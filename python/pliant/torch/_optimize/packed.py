"""Running one trace on padded batches."""

import contextvars
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from .._segment import draw_seed
from .batch import Call, Packing, unpack
from .programs import Feed, Library, Programs
from .recorder import MASK, Node, mapped
from .refusal import Unpackable
from .trace import IGNORED, Trace
from .weights import Storage

PREDICTED_AT_PADDING = f"a label is predicted at a position of padding; set it to {IGNORED}"

is_checking = contextvars.ContextVar("is_checking", default=False)
"""Results are being compared with PyTorch's, so nothing is dropped out or rounded."""


class Packed:
    def __init__(
        self, trace: Trace, library: Library, is_sdpa: bool, on_padding_read: Callable[[], None]
    ) -> None:
        self.trace, self._on_padding_read = trace, on_padding_read
        self._exact = self._rounded = Programs(trace, library, Storage())
        if library.options.storage.weights and not trace.needs_gradients:
            self._rounded = Programs(trace, library, library.options.storage)
        self.checked: dict[Any, Unpackable | None] = {}
        """The result of the check of each layout, with and without the fused loss."""
        self.computes_blind = trace.is_causal and is_sdpa
        """A causal loss reads the padding just before a row's first token. In sdpa that position
        attends to nothing, which is cheap to repeat. In eager attention it attends to all."""
        self.cache_windows: set[int] | None = None
        self.decoders: dict[tuple[type, Storage], Any] = {}

    @property
    def _programs(self) -> Programs:
        return self._exact if is_checking.get() else self._rounded

    def blind(self, call: Call) -> torch.Tensor:
        blind = torch.zeros_like(call.real)
        if self.computes_blind:
            blind[:, :-1] = call.starts[:, 1:] & ~call.real[:, :-1]
        return blind

    def _targets(self, call: Call) -> torch.Tensor:
        """The label that each position predicts."""
        assert call.labels is not None and self.trace.loss
        shift = self.trace.loss.shift
        targets = functional.pad(call.labels[:, shift:], (0, shift), value=IGNORED)
        is_target = targets != IGNORED
        if (is_target & ~call.real & ~self.blind(call)).any():
            raise Unpackable(PREDICTED_AT_PADDING)
        if (is_target & (targets < 0)).any():
            raise IndexError(f"Target {int(targets[is_target].min())} is out of bounds.")
        return targets

    def _feed(self, call: Call, packing: Packing, **others: torch.Tensor) -> Feed:
        """Packs the inputs now, so that a backward pass sees them as they were."""
        if not len(packing.places):
            raise Unpackable("the batch has no token to compute")
        tokens = {**call.tokens, MASK: call.real.long()}
        given = {name: packing.pack(x).clone() for name, x in tokens.items()} | others
        given["drops"] = torch.tensor(0.0 if is_checking.get() else 1.0)

        @functools.cache
        def feed(name: str) -> Any:
            if name == "seed":
                return torch.tensor(draw_seed())
            return given[name] if name in given else getattr(packing, name)

        return feed

    def _count(self, call: Call, targets: torch.Tensor) -> torch.Tensor:
        assert self.trace.loss
        count = call.item_count if self.trace.loss.takes_count else (targets != IGNORED).sum()
        dtype = torch.promote_types(self.trace.fields["logits"].example.dtype, torch.float32)
        return torch.as_tensor(count).to(dtype).reshape(())

    def loss(self, call: Call) -> torch.Tensor:
        """With the fused head. Under causal attention, tokens after the last target are left out,
        whether or not the mask calls them padding."""
        targets = self._targets(call)
        is_target = targets != IGNORED
        computed = call.real
        if self.trace.is_causal and (is_target & computed).any():
            computed = computed & (is_target.flip(1).cumsum(1).flip(1) > 0)
        packing = Packing(call, computed, self.blind(call) & is_target)
        kept = packing.pack(is_target).nonzero()[:, 0]
        scored = {"kept": kept, "targets": packing.pack(targets)[kept]}
        feed = self._feed(call, packing, count=self._count(call, targets), **scored)
        assert self.trace.loss
        return self._programs.loss(feed).to(self.trace.loss.dtype)

    def fields(self, call: Call) -> dict[str, Any]:
        """All that the model returns."""
        trace, programs = self.trace, self._programs
        targets = self._targets(call) if trace.loss else None
        packing = Packing(call, call.real, self.blind(call))
        rows, width = call.shape
        kept_width = min(call.logits_to_keep or width, width)
        first = width - kept_width if trace.gives_only_logits else 0
        kept = (packing.columns >= first).nonzero()[:, 0]
        places = packing.places[kept]
        places = places - (places // width + 1) * first
        results = programs.outputs(self._feed(call, packing, kept=kept))
        values: dict[Node, Any] = {}
        for node, packed in zip(trace.outputs, results, strict=True):
            padded = unpack(packed, places, (rows, width - first))
            if padded.requires_grad and not (packing.is_whole or is_checking.get()):
                padded.register_hook(functools.partial(self._watch, packing.covered[:, first:]))
            values[node] = padded if node.example.shape[0] == 1 else padded.flatten(0, 1)
        for node in trace.pooling:
            values[node] = _replay(
                node, *mapped(Node, values.__getitem__, (node.args, node.kwargs))
            )
        fields: dict[str, Any] = mapped(Node, values.__getitem__, trace.fields)
        if kept_width < width - first:
            fields["logits"] = fields["logits"][:, -kept_width:]
        if trace.loss and targets is not None:
            count = self._count(call, targets)
            logits = results[trace.outputs.index(trace.fields["logits"])].to(count.dtype)
            total = functional.cross_entropy(logits, packing.pack(targets), reduction="sum")
            fields = {"loss": (total / count).to(trace.loss.dtype), **fields}
        return fields

    def _watch(self, covered: torch.Tensor, gradient: torch.Tensor | None) -> None:
        if gradient is not None and gradient[~covered].any():
            self._on_padding_read()


def _replay(node: Node, args: Any, kwargs: dict[str, Any]) -> Any:
    if node.op in ("weight", "constant"):
        return args[-1]
    if node.op == "item":
        return args[0][args[1]]
    if node.op == "dropout":
        return functional.dropout(*args)
    return node.op(*args, **kwargs)
