"""Everything about a model that a trace of it depends on, and whether that has changed."""

import contextlib
import functools
import inspect
import operator
from collections.abc import Iterator
from itertools import chain
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch

from .. import _internals
from .refusal import Unpackable

ATTRIBUTE = "_pliant"  # where a module keeps its optimized form

_PLAIN = (type(None), bool, int, float, str, bytes)
_UNREAD = {ATTRIBUTE, "generation_config", "_forward_hooks_with_kwargs", "_state_dict_hooks"}
_UNREAD |= {"_forward_pre_hooks_with_kwargs", "_forward_hooks_always_called"}
_UNREAD |= {"_state_dict_pre_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"}
_MOST_NESTED_OBJECTS = 3
_type_of = operator.attrgetter("dtype", "shape", "requires_grad", "is_cpu")


def _names_read(cls: type) -> Iterator[tuple[Any, str]]:
    """The globals and class attributes that a class's `forward` reads, directly or through other
    functions, each with its namespace. Those of PyTorch itself are taken not to change."""
    classes = [vars(base) for base in cls.__mro__ if base not in (torch.nn.Module, object)]
    yield from ((namespace, "forward") for namespace in classes)
    pending, seen = [namespace.get("forward") for namespace in classes], set()
    while pending:
        function = pending.pop()
        function = inspect.unwrap(function) if isinstance(function, FunctionType) else None
        if not isinstance(function, FunctionType) or function in seen:
            continue
        seen.add(function)
        if str(function.__module__).startswith("torch."):
            continue
        # A decorator may hide what a function calls. A script's own globals change all the time.
        if function.__name__ == "forward" and function.__module__ != "__main__":
            functions = (x for x in function.__globals__.items() if type(x[1]) is FunctionType)
            yield from ((function.__globals__, name) for name, _ in functions)
        for name in function.__code__.co_names:
            for namespace in (function.__globals__, *classes):
                if name in namespace:
                    yield namespace, name
                    if getattr(namespace[name], "__module__", None) == function.__module__:
                        pending.append(namespace[name])


class Snapshot:
    """Two snapshots with equal keys are of a model that computes the same function of its tensors'
    values: it has the same modules, tensors, attributes, configuration, hooks and code."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self.tensors: list[torch.Tensor] = []
        self._containers: list[Any] = []
        self._leaves: list[Any] = []  # holding them keeps their ids from being used again
        self._key: list[Any] = []
        self._seen: dict[int, int] = {}
        self._names: list[tuple[Any, str]] = []
        self._classes: set[type] = set()
        self._visit(model, 0)
        self._items = [x.values() if isinstance(x, dict) else x for x in self._containers]
        self._contents = self._contents_now()
        self._types = [*map(_type_of, self.tensors)]
        self.key = (*self._key, *self._types)

    def _visit(self, x: Any, depth: int) -> None:
        if type(x) in _PLAIN:
            self._key.append(x if x is None else (type(x), repr(x)))
        elif isinstance(x, dict | list | set | tuple):
            self._visit_container(x, depth)
        elif isinstance(x, MethodType):  # each lookup makes a new one
            self._leaves.append(x)
            self._key.append((id(x.__func__), id(x.__self__)))
        elif id(x) in self._seen:
            self._key.append(self._seen[id(x)])
        else:
            self._seen[id(x)] = len(self._seen)
            self._leaves.append(x)
            self._key.append((id(x), type(x)))
            self._visit_object(x, depth)

    def _visit_container(self, x: Any, depth: int) -> None:
        if x and id(x) in self._seen:
            self._key.append(self._seen[id(x)])
            return
        if x:
            self._seen[id(x)] = len(self._seen)
        self._key.append(tuple(x) if isinstance(x, dict) else len(x))
        self._containers.append(x)
        for name, item in x.items() if isinstance(x, dict) else enumerate(x):
            if name not in _UNREAD:
                self._visit(item, depth)

    def _visit_object(self, x: Any, depth: int) -> None:
        if isinstance(x, torch.Tensor):
            self.tensors.append(x)
        elif isinstance(x, torch.nn.Module):
            self._visit_container(vars(x), 0)
            if type(x) not in self._classes:
                self._classes.add(type(x))
                for namespace, name in _names_read(type(x)):
                    self._names.append((namespace, name))
                    self._visit(namespace.get(name), _MOST_NESTED_OBJECTS - 1)
        elif depth < _MOST_NESTED_OBJECTS and not (callable(x) or isinstance(x, ModuleType)):
            is_library = type(x).__module__.startswith(("logging", "torch."))
            if hasattr(x, "__dict__") and not is_library:
                self._visit_container(vars(x), depth + 1)

    def _contents_now(self) -> list[Any]:
        named = [namespace.get(name) for namespace, name in self._names]
        return [*chain.from_iterable(self._items), *named]

    def is_current(self) -> bool:
        """A quick test by identity. If it fails, a new snapshot may still have the same key."""
        now = self._contents_now()
        return (
            len(now) == len(self._contents)
            and all(map(operator.is_, now, self._contents))
            and [*map(_type_of, self.tensors)] == self._types
        )

    def has_changed(self) -> bool:
        return not self.is_current() and Snapshot(self._model).key != self.key

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Undoes what a call does to the model's attributes and buffers. BigBird, for one, replaces
        its attention for good when it meets a short row."""
        containers = [(x, x.copy()) for x in self._containers if not isinstance(x, tuple)]
        buffers = [(x, x.clone()) for x in self.tensors if not isinstance(x, torch.nn.Parameter)]
        try:
            yield
        finally:
            for container, copy in () if self.is_current() else containers:
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(copy)
            for buffer, values in buffers:
                if not torch.equal(buffer, values):
                    buffer.data.copy_(values)

    @functools.cached_property
    def names(self) -> dict[int, str]:
        """A name for each tensor, by its id, which is the same in every process."""
        names = {id(x): f"tensor{place}" for place, x in enumerate(self.tensors)}
        for path, module in reversed([*self._model.named_modules()]):
            for name, x in _internals.tensor_slots(module).items():
                if id(x) in names:
                    names[id(x)] = f"{path}.{name}".removeprefix(".")
        return names

    @functools.cached_property
    def has_trained_tensors(self) -> bool:
        return any(x.requires_grad for x in self.tensors)

    def check_traceable(self) -> None:
        for x in self.tensors:
            if not x.is_cpu:
                raise Unpackable(f"{self.names[id(x)]} is on the device {x.device}, not the CPU")
            if type(x) not in (torch.Tensor, torch.nn.Parameter) or x.layout != torch.strided:
                raise Unpackable(f"{self.names[id(x)]} is a {type(x).__name__}, not a plain tensor")
        # transformers' own hooks collect results, and act only within the call.
        for path, module in self._model.named_modules():
            for hook in _internals.hooks_of(module) if path else ():
                if not str(getattr(hook, "__module__", "")).startswith("transformers."):
                    raise Unpackable(f"{path} has a hook, which a program would not call")
