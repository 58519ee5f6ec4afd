"""Tracing a repeated layer once.

A layer's nodes are copied for a later one, with that layer's own tensors, if running it would note
the same: its modules and attributes are alike, its other arguments are the same, and nothing else
in the model has changed. Any other layer is run."""

import contextlib
import dataclasses
import functools
import operator
import sys
from collections.abc import Iterator
from typing import Any

import torch

from .. import _internals
from .._nodes import aten
from .recorder import Node, Recorder, mapped
from .snapshot import PLAIN, Snapshot

_MOST_TEMPLATES = 4  # for each list of layers, so that unlike layers are not all compared


class _WatchedName(str):
    """As a key of a module's attributes, it is compared whenever that attribute is looked up."""

    was_read = False
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        self.was_read = True
        return str.__eq__(self, other)


def _rename(attributes: dict[str, Any], names: list[str]) -> None:
    renamed = dict(zip(names, attributes.values(), strict=True))
    attributes.clear()
    attributes.update(renamed)


@contextlib.contextmanager
def _unread_numbers(layer: torch.nn.Module) -> Iterator[set[tuple[int, str]]]:
    """Afterwards, the int attributes that went unread, as a layer's index mostly does. Each is its
    module's id and its name."""
    unread: set[tuple[int, str]] = set()
    tables = {id(module): vars(module) for module in layer.modules()}
    for table in tables.values():
        _rename(
            table, [_WatchedName(name) if type(x) is int else name for name, x in table.items()]
        )
    try:
        yield unread
    finally:
        for owner, table in tables.items():
            unread |= {(owner, str(x)) for x in table if not getattr(x, "was_read", True)}
            _rename(table, [sys.intern(str(name)) for name in table])


def _type_of(x: torch.Tensor) -> Any:
    return x.dtype, x.shape, x.stride(), x.requires_grad


def _same(a: list[Any], b: list[Any]) -> bool:
    return len(a) == len(b) and all(map(operator.is_, a, b))


@dataclasses.dataclass
class _Template:
    layer: torch.nn.Module
    conditions: Any
    state: list[Any]
    unread: set[tuple[int, str]]
    input: Node
    nodes: list[Node]
    output: Node
    result: Any  # a tensor, or a tuple of one and any Nones


class _Stack:
    """The layers of one list."""

    def __init__(self, recorder: Recorder, snapshot: Snapshot) -> None:
        self._recorder, self._snapshot = recorder, snapshot
        self._templates: list[_Template] = []

    def forward(self, layer: Any, *args: Any, **kwargs: Any) -> Any:
        if not (args and isinstance(args[0], torch.Tensor)):
            return type(layer).forward(layer, *args, **kwargs)
        # The alias tells the layer's input from any other use of the same tensor.
        x, others = aten.alias.default(args[0]), (args[1:], kwargs)
        run = functools.partial(type(layer).forward, layer, x, *args[1:], **kwargs)
        conditions, state = self._conditions(x, others), self._snapshot.contents_now()
        inner = (module for module in layer.modules() if module is not layer)
        if conditions is None or any(map(_internals.hooks_of, inner)):
            return run()
        for template in self._templates:
            twins: dict[int, torch.Tensor] = {}
            if template.conditions == conditions and _same(template.state, state):
                with self._recorder.paused():
                    is_alike = self._is_alike(template, template.layer, layer, twins)
                if is_alike:
                    return self._repeat(template, x, twins)
        source, first = self._recorder.read(x), len(self._recorder.nodes)
        with _unread_numbers(layer) as unread:
            result = run()
        output = self._only_output(result, first)
        wrote = self._recorder.read(x) is not source or self._conditions(x, others) != conditions
        if output and not wrote and _same(state, self._snapshot.contents_now()):
            nodes = self._recorder.nodes[first:]
            new = _Template(layer, conditions, state, unread, source, nodes, output, result)
            self._templates = [new, *self._templates][:_MOST_TEMPLATES]
        return result

    def _conditions(self, x: torch.Tensor, others: tuple[Any, dict[str, Any]]) -> Any:
        """What a call depends on, or None if an argument could carry something between layers."""
        found: list[Any] = []
        pending = [*others[0], *others[1].items()]
        while pending:
            item = pending.pop()
            if type(item) is tuple:
                found.append((tuple, len(item)))
                pending += item
            elif type(item) in PLAIN:
                found.append((type(item), repr(item)))
            elif isinstance(item, torch.Tensor) and self._recorder.knows(item):
                found.append(self._recorder.read(item))
            else:
                return None
        autocast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
        with self._recorder.paused():
            return found, _type_of(x), torch.is_grad_enabled(), autocast

    def _only_output(self, result: Any, first: int) -> Node | None:
        """The node of a result that is one tensor, whose memory the layer has made."""
        parts = [x for x in (result if type(result) is tuple else [result]) if x is not None]
        if len(parts) != 1 or not isinstance(parts[0], torch.Tensor):
            return None
        output, owner = self._recorder.read(parts[0]), self._recorder.owner_of(parts[0])
        is_new = owner.op != "weight" and owner in self._recorder.nodes[first:]
        return output if is_new and output.example.is_contiguous() else None

    def _is_alike(self, template: _Template, a: Any, b: Any, twins: dict[int, Any]) -> bool:
        """Compares parts of two layers, and notes which tensor stands for which."""
        if a is b or type(a) is not type(b):
            return a is b
        if type(a) in PLAIN:
            return repr(a) == repr(b)
        if id(a) in self._snapshot.shared:  # it may be reached from outside the layer too
            return False
        if type(a) is functools.partial:
            a, b = ((x.func, x.args, x.keywords) for x in (a, b))
        if isinstance(a, list | tuple):
            a, b = dict(enumerate(a)), dict(enumerate(b))
        if isinstance(a, torch.Tensor):
            twins[id(a)] = b
            return _type_of(a) == _type_of(b) and self._is_alike(template, vars(a), vars(b), twins)
        if isinstance(a, torch.nn.Module):
            owner, ours = id(a), ("forward",) if a is template.layer else ()
            a, b = (
                {
                    name: type(x) if name in ours or (owner, name) in template.unread else x
                    for name, x in vars(module).items()
                }
                for module in (a, b)
            )
        if isinstance(a, dict):
            return [*a] == [*b] and all(self._is_alike(template, a[x], b[x], twins) for x in a)
        return isinstance(a, set) and a == b

    def _repeat(self, template: _Template, x: torch.Tensor, twins: dict[int, Any]) -> Any:
        recorder = self._recorder
        copies = {template.input: recorder.read(x)}

        def copy_of(node: Node) -> Node:
            if node.op == "weight" and id(node.args[1]) in twins:
                return recorder.read(twins[id(node.args[1])])
            return copies.get(node, node)

        for node in template.nodes:
            if node.op != "weight":
                args, kwargs = mapped(Node, copy_of, (node.args, node.kwargs))
                copies[node] = recorder.add(dataclasses.replace(node, args=args, kwargs=kwargs))
        with recorder.paused():
            result = mapped(torch.Tensor, torch.clone, template.result)
        mapped(torch.Tensor, lambda y: recorder.hold(y, copies[template.output]), result)
        return result


def _lists_in(module: torch.nn.Module, snapshot: Snapshot) -> Iterator[torch.nn.ModuleList]:
    """The outermost ones. None is within a module that the model refers to twice, since a layer
    could then reach another's tensors."""
    if id(module) in snapshot.shared:
        return
    if isinstance(module, torch.nn.ModuleList):
        yield module
    else:
        for child in module.children():
            yield from _lists_in(child, snapshot)


@contextlib.contextmanager
def traced_once(model: torch.nn.Module, recorder: Recorder, snapshot: Snapshot) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for layers in _lists_in(model, snapshot):
            stack = _Stack(recorder, snapshot)
            for layer in layers.children():
                if "forward" not in vars(layer):
                    forward = functools.partial(stack.forward, layer)
                    vars(layer)["forward"] = functools.wraps(layer.forward)(forward)
                    undo.callback(vars(layer).pop, "forward")
        yield
