"""Running a model's own Python once, on one short row, and noting each operator as a pure node."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.nn import functional

from .. import _internals
from .._decompositions import decompositions
from .._layout import inverse
from .._lowerings import LOWERINGS
from .._nodes import aten
from .lengths import Guards
from .refusal import Unpackable, model_line

MASK = "attention_mask"

_CONTAINERS = (tuple, list, dict)
_READS_VALUES = {torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__}
_RESHAPES = {"view", "_unsafe_view", "unsqueeze", "squeeze", "alias"}


@dataclasses.dataclass(eq=False)
class Node:
    """`op` is an ATen operator, with nodes for its tensors, or one of these:

    input(name), weight(name, tensor), constant(tensor), mask(pattern), item(node, index),
    attention(q, k, v, ...), expert_linear(x, weights, choices), dropout(x, rate),
    recompute(y, inputs)."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    example: Any  # a tensor with no data, or a list of them
    line: str = ""
    passes_gradients: bool = True

    def __post_init__(self) -> None:
        self.name: str = self.op if isinstance(self.op, str) else self.op.overloadpacket.__name__
        self.operands: list[Node] = []
        mapped(Node, self.operands.append, (self.args, self.kwargs))

    def __str__(self) -> str:
        return f"{self.name} at {self.line}"


def mapped(kind: type, function: Callable[[Any], Any], x: Any) -> Any:
    """x, with the function applied to each part of it that is of this kind."""
    if isinstance(x, kind):
        return function(x)
    if not isinstance(x, _CONTAINERS):
        return x
    if isinstance(x, dict):
        return {name: mapped(kind, function, item) for name, item in x.items()}
    items = [mapped(kind, function, item) for item in x]
    return items if isinstance(x, list) else tuple(items)


def sources(node: Node) -> set[Node]:
    """The node, and all that it is computed from."""
    found, pending = {node}, [node]
    while pending:
        new = set(pending.pop().operands) - found
        found |= new
        pending += new
    return found


def _without_data(x: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(x.size(), x.stride(), dtype=x.dtype, device="meta")


@dataclasses.dataclass(eq=False)
class _Held:
    """A tensor and its present value. A view's value is made again when its base's has changed."""

    tensor: torch.Tensor
    node: Node
    base: "_Held | None" = None

    def current(self, add: Callable[[Node], Node]) -> Node:
        if self.base:
            is_item = self.node.op == "item"
            view = self.node.args[0] if is_item else self.node
            if (base := self.base.current(add)) is not view.args[0]:
                view = add(dataclasses.replace(view, args=(base, *view.args[1:])))
                item_args = (view, *self.node.args[1:])
                self.node = add(dataclasses.replace(self.node, args=item_args)) if is_item else view
        return self.node


class Recorder:
    def __init__(self, names: Mapping[int, str], length: int) -> None:
        self.nodes: list[Node] = []
        self.guards = Guards(length)
        self._names = names
        self._held: dict[int, _Held] = {}
        self._is_paused = False
        self._needs_gradients = torch.is_grad_enabled()

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with _Functions(self), _Operators(self):
            yield

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        was_paused, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was_paused

    def add(self, node: Node) -> Node:
        self.nodes.append(node)
        return node

    def _node(self, op: Any, args: Any, kwargs: Any, result: Any) -> Node:
        with self.paused():
            example = mapped(torch.Tensor, _without_data, result)
        return self.add(Node(op, args, kwargs, example, model_line(), torch.is_grad_enabled()))

    def note(self, result: torch.Tensor, op: str, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Takes a tensor for the result of one of the nodes that are not ATen's."""
        args, kwargs = mapped(torch.Tensor, self.read, (args, kwargs))
        self.hold(result, self._node(op, args, kwargs, result))
        return result

    def hold(self, tensor: torch.Tensor, node: Node) -> None:
        self._held[id(tensor)] = _Held(tensor, node)

    def knows(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._held or id(tensor) in self._names

    def owner_of(self, tensor: torch.Tensor) -> Node:
        """The value of the tensor that this one is, or is a view of."""
        held = self._held[id(tensor)]
        while held.base:
            held = held.base
        return held.node

    def stand_in(self, like: torch.Tensor, *shape: int) -> torch.Tensor:
        """A result for `note`. No branch depends on values, so any will do."""
        with self.paused():
            return torch.ones(shape, dtype=like.dtype) * like.flatten()[0]

    def read(self, tensor: torch.Tensor) -> Node:
        if id(tensor) not in self._held:
            if id(tensor) not in self._names:
                raise Unpackable(f"{model_line()} reads a tensor that is not the model's")
            node = self._node("weight", (self._names[id(tensor)], tensor), {}, tensor)
            node.passes_gradients = tensor.requires_grad
            self.hold(tensor, node)
        if self._needs_gradients and _internals.has_custom_gradient(tensor):
            name = type(tensor.grad_fn).__name__
            raise Unpackable(f"{model_line()} reads a tensor whose gradient is {name}'s own code")
        return self._held[id(tensor)].current(self.add)

    def tensor_of(self, node: Node) -> torch.Tensor:
        """A node's value in the traced call."""
        return next(held.tensor for held in self._held.values() if held.node is node)

    # ---- Operators ----

    def run_operator(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._is_paused:
            return op(*args, **kwargs)
        if op is aten.lift_fresh.default:
            with self.paused():
                node = self._node("constant", (args[0].clone(),), {}, args[0])
            self.hold(args[0], node)
            return args[0]
        if op not in LOWERINGS and op in decompositions():
            with _Operators(self):
                if (result := decompositions()[op](*args, **kwargs)) is not NotImplemented:
                    return result
        operands, named = mapped(torch.Tensor, self.read, (args, kwargs))
        if _internals.is_mutating(op):
            self._write(args[0], self._node(_pure_form(op), operands, named, args[0]))
            return op(*args, **kwargs)
        result = op(*args, **kwargs)
        if not isinstance(result, torch.Tensor | list | tuple):
            _check_constant(op, operands[0])
            return result
        if op is aten.detach.default and not args[0].requires_grad:  # as each new tensor is
            op = aten.alias.default
        node = self._node(op, operands, named, result)
        base = self._held[id(args[0])] if op.is_view else None
        if isinstance(result, torch.Tensor):
            self._held[id(result)] = _Held(result, node, base)
            return result
        for index, item in enumerate(result):
            if isinstance(item, torch.Tensor):
                self._held[id(item)] = _Held(
                    item, self._node("item", (node, index), {}, item), base
                )
        return result

    def _write(self, tensor: torch.Tensor, value: Node) -> None:
        held = self._held[id(tensor)]
        args: tuple[Node, ...]
        while outer := held.base:
            view, base = held.node, outer.node
            where = view.args[1:]
            if view.name in ("slice", "select"):
                op, args = getattr(aten, f"{view.name}_scatter").default, (base, value)
            elif view.name in ("transpose", "t"):
                op, args = view.op, (value,)
            elif view.name == "permute":
                op, args = view.op, (value,)
                where = (inverse([axis % view.example.dim() for axis in where[0]]),)
            elif view.name in _RESHAPES:
                op, args = aten.view.default, (value,)
            else:
                raise Unpackable(f"{model_line()} writes through the view {view}")
            held, value = outer, self._node(op, args + where, {}, outer.tensor)
        if held.node.op in ("weight", "input"):
            raise Unpackable(f"{model_line()} writes to {held.node.args[0]}")
        held.node = value

    # ---- Functions that PyTorch would spell out in a form that cannot be packed ----

    def run_function(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._is_paused:
            return function(*args, **kwargs)
        if function in _READS_VALUES:
            raise Unpackable(f"{model_line()} reads a tensor's values in Python")
        if function is functional.dropout:
            return self._dropout(*args, **kwargs)
        if function is functional.one_hot and (classes := _class_count(*args, **kwargs)) > 0:
            return (args[0].unsqueeze(-1) == torch.arange(classes)).long()
        result = function(*args, **kwargs)
        if type(result) is torch.Size:
            return torch.Size(map(self.guards.wrap, result))
        if function is torch.Tensor.__len__:
            return int(self.guards.wrap(result))
        is_size = function is torch.Tensor.size or function is torch.Tensor.numel
        return self.guards.wrap(result) if is_size else result

    def _dropout(self, x: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
        if not (training and p):
            return x
        if not 0 < p < 1:
            raise Unpackable(f"{model_line()} has a dropout rate of {p}")
        dropped = self.note(self.stand_in(x, *x.shape), "dropout", x, p)
        return x.copy_(dropped) if inplace else dropped

    def checkpoint(self, layer: Callable[..., Any], *args: Any) -> Any:
        inputs = [x for x in args if isinstance(x, torch.Tensor) and x.is_floating_point()]
        result = layer(*args)
        y = result[0] if isinstance(result, tuple) else result
        y = self.note(self.stand_in(y, *y.shape), "recompute", y, inputs)
        return (y, *result[1:]) if isinstance(result, tuple) else y


def _class_count(classes: Any, num_classes: int = -1) -> int:
    return num_classes


def _pure_form(op: Any) -> Any:
    """add for add_, and so on."""
    name, _, overload = op.__name__.partition(".")
    pure = getattr(getattr(aten, name.removesuffix("_"), None), overload, None)
    if pure is None or pure is op or torch.Tag.inplace_view in op.tags:
        raise Unpackable(f"{model_line()} calls {op}, which Pliant lacks")
    return pure


def _check_constant(op: Any, node: Node) -> None:
    """Python may use a value only if every packed call would give the same."""
    if node.op is aten.lt.Scalar and node.args[0].name == "rand" and node.args[1] <= 0:
        return  # LayerDrop at a rate of 0
    varies = (
        x.op == "weight"
        or (x.op == "input" and x.args[0] != MASK)  # a packed row has no padding
        or x.name in ("sum", "cumsum", "arange")
        or torch.Tag.nondeterministic_seeded in getattr(x.op, "tags", ())
        for x in sources(node)
    )
    if op is not aten._local_scalar_dense.default or any(varies):
        raise Unpackable(f"{model_line()} branches on a tensor's value")


class _Operators(_internals.TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._recorder.run_operator(op, args, kwargs or {})


class _Functions(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._recorder.run_function(function, args, kwargs or {})
