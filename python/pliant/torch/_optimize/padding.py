"""Results at positions of padding, which are zeros unless the caller may be reading them.

Whether a loss reads them shows only in its backward pass, when it is too late to change them. So
a trace's first step gets the model's own results there, and its later steps follow what that
showed."""

import contextvars
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .. import _internals
from .batch import Call
from .deferred import Moment
from .packed import Packed
from .recorder import Node, mapped

IS_READ = "the loss depends on positions of padding"

is_noise = contextvars.ContextVar("is_noise", default=False)
"""A check is under way of whether a head reads them."""

Fields = Mapping[str, Any]
Tensors = Sequence[torch.Tensor]


class Padding:
    """That of one call. Its lists have an entry for each result that has floats for each token."""

    def __init__(self, packed: Packed, call: Call) -> None:
        self._trace, self._call = packed.trace, call
        self._places = ~(call.real | packed.blind(call))
        self.exists = bool(self._places.any())

    def _parts(self, fields: Fields) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Each such result, with a mask of its padding that broadcasts to it."""
        nodes: list[Node] = []
        tensors: list[torch.Tensor] = []
        mapped(Node, nodes.append, self._trace.fields)
        mapped(torch.Tensor, tensors.append, [fields[name] for name in self._trace.fields])
        parts = []
        for node, x in zip(nodes, tensors, strict=True):
            if node in self._trace.outputs and x.is_floating_point():
                has_rows = node.example.shape[0] == 1
                mask = self._places[:, -x.shape[1] :] if has_rows else self._places.flatten()
                parts.append((x, mask.reshape(*mask.shape, *[1] * (x.dim() - mask.dim()))))
        return parts

    def _replaced(self, fields: Fields, new: Tensors) -> dict[str, Any]:
        by_id = {id(x): y for (x, _), y in zip(self._parts(fields), new, strict=True)}
        return {
            name: mapped(torch.Tensor, lambda x: by_id.get(id(x), x), fields[name])
            for name in fields
        }

    def with_noise(self, fields: Fields) -> dict[str, Any]:
        noisy = [torch.randn_like(x).mul(10).where(mask, x) for x, mask in self._parts(fields)]
        return self._replaced(fields, noisy)

    def with_own(
        self,
        fields: Fields,
        moment: Moment,
        forward: Callable[..., Fields],
        report: Callable[[bool], None],
    ) -> dict[str, Any]:
        """With the results of `forward`, the model's own. A backward pass reports whether they are
        read, and only then differentiates them, so no activation is kept for it."""
        call = self._call
        arguments = dataclasses.replace(call, labels=None).arguments()
        arguments = mapped(torch.Tensor, lambda x: x.detach().clone(), arguments)
        trained = self._trace.trained(self._trace.outputs)
        weights = [x.args[1] for x in trained if x.op == "weight"]
        inputs = [x.args[0] for x in trained if x.op == "input"]
        ours, masks = zip(*self._parts(fields), strict=True)

        def own(grad_mode: bool) -> Tensors:
            with moment.again(), torch.set_grad_enabled(grad_mode):
                return [x for x, _ in self._parts(forward(**arguments))]

        def pull_back(cotangents: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
            pairs = {i: (x, masks[i]) for i, x in enumerate(cotangents) if x is not None}
            read = {i: x.where(mask, 0) for i, (x, mask) in pairs.items()}
            read = {i: x for i, x in read.items() if x.any()}
            if read or any(x.any() for x, _ in pairs.values()):
                report(bool(read))
            leaves = weights + [arguments[name].requires_grad_() for name in inputs]
            gradients: Sequence[Any] = [None] * len(leaves)
            if read:
                moment.require_same_model("the gradient at padding")
                results = own(True)
                with _internals.gradient_hooks_suspended(weights):
                    gradients = torch.autograd.grad(
                        [results[i] for i in read], leaves, [*read.values()], allow_unused=True
                    )
            rest = {i: x.masked_fill(mask, 0) for i, (x, mask) in pairs.items()}
            return [*map(rest.get, range(len(masks))), *gradients]

        filled = functools.partial(map, torch.where, masks, own(False), ours)
        leaves = weights + [call.tokens[name] for name in inputs]
        return self._replaced(fields, _Filled.apply(filled, pull_back, *ours, *leaves))


class _Filled(torch.autograd.Function):  # type: ignore[misc]
    """It saves no tensor, so a caller's checkpoint may repeat the call without it."""

    @staticmethod
    def forward(context: Any, results: Any, pull_back: Any, *_: torch.Tensor) -> Any:
        context.set_materialize_grads(False)
        context.pull_back = pull_back
        return tuple(results())

    @staticmethod
    def backward(context: Any, *cotangents: torch.Tensor | None) -> Any:
        return None, None, *context.pull_back(cotangents)
