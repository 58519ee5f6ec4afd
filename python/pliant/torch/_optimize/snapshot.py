"""Everything about a model that a trace of it depends on, and whether that has changed."""

import contextlib
import dis
import functools
import inspect
import operator
import site
import sysconfig
from collections.abc import Iterator
from itertools import chain
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from .. import _internals
from . import private
from .refusal import Unpackable

ATTRIBUTE = "_pliant"  # where a module keeps its optimized form
PLAIN = (type(None), bool, int, float, str, bytes)

_UNREAD = {ATTRIBUTE, "generation_config", "_forward_hooks_with_kwargs", "_state_dict_hooks"}
_UNREAD |= {"_forward_pre_hooks_with_kwargs", "_forward_hooks_always_called"}
_UNREAD |= {"_state_dict_pre_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"}
_UNREAD |= {"_require_grads_hook", "_require_grads_hooks"}
_MOST_NESTED_OBJECTS = 3
_OPAQUE = _MOST_NESTED_OBJECTS + 1  # the depth at which only identity counts
_WRAP_THE_TRACE = ("forward", "generate", "prepare_inputs_for_generation")  # on the model itself
_LIBRARIES = ("logging", "torch.", "transformers.", "pliant.")
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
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


def _globals_read(code: CodeType) -> Iterator[str]:
    yield from (x.argval for x in dis.get_instructions(code) if x.opname == "LOAD_GLOBAL")
    for inner in code.co_consts:
        yield from _globals_read(inner) if isinstance(inner, CodeType) else ()


def _home_of(function: Any) -> str:
    """The module that has its code. A wrapper's `__module__` is that of what it wraps."""
    return str(getattr(function, "__globals__", {}).get("__name__"))


def _contents_of(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # its variable has yet to be set
        return None


def _parts_of(function: FunctionType) -> tuple[Any, ...]:
    """A notebook that reloads a module gives its functions new code."""
    enclosed = map(_contents_of, function.__closure__ or ())
    return function.__code__, function.__defaults__, function.__kwdefaults__, *enclosed


class Snapshot:
    """Two snapshots with equal keys are of a model that computes the same function of its tensors'
    values: it has the same modules, tensors, attributes, configuration, hooks and code."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self.tensors: list[torch.Tensor] = []
        self.shared: set[int] = set()
        """The ids of the objects that it refers to more than once."""
        self._containers: list[Any] = []
        self._leaves: list[Any] = []  # holding them keeps their ids from being used again
        self._key: list[Any] = []
        self._seen: dict[int, int] = {}
        self._names: list[tuple[Any, str]] = []
        self._classes: set[type] = set()
        self._functions: list[FunctionType] = []
        self._modules: list[torch.nn.Module] = []
        self._visit(model, 0)
        self._items = [x.values() if isinstance(x, dict) else x for x in self._containers]
        self._contents = self.contents_now()
        self._types = [*map(_type_of, self.tensors)]
        self.key = (*self._key, *self._types)

    def _visit(self, x: Any, depth: int) -> None:
        if type(x) in PLAIN:
            self._key.append(x if x is None else (type(x), repr(x)))
        elif isinstance(x, dict | list | set | tuple):
            self._visit_container(x, depth)
        elif isinstance(x, MethodType):  # each lookup makes a new one
            self._leaves.append(x)
            depth = _OPAQUE if _home_of(x.__func__).startswith("pliant.") else depth
            self._visit(x.__func__, depth)
            self._visit(x.__self__, depth)
        elif depth == _OPAQUE:
            self._leaves.append(x)
            self._key.append(id(x))
        elif id(x) in self._seen:
            self.shared.add(id(x))
            self._key.append(self._seen[id(x)])
        else:
            self._seen[id(x)] = len(self._seen)
            self._leaves.append(x)
            self._key.append((id(x), type(x)))
            self._visit_object(x, depth)

    def _visit_container(self, x: Any, depth: int) -> None:
        if x and id(x) in self._seen:
            self.shared.add(id(x))
            self._key.append(self._seen[id(x)])
            return
        if x:
            self._seen[id(x)] = len(self._seen)
        self._containers.append(x)
        wrappers = _WRAP_THE_TRACE if x is vars(self._model) else ()
        x = private.without_checkpointing_state(x) if isinstance(x, dict) else x
        self._key.append(tuple(x) if isinstance(x, dict) else len(x))
        for name, item in x.items() if isinstance(x, dict) else enumerate(x):
            if name not in _UNREAD:
                # What runs outside the trace may keep any state.
                is_outside = name in wrappers or private.is_table_of_hooks(name)
                self._visit(item, _OPAQUE if is_outside else depth)

    def _visit_object(self, x: Any, depth: int) -> None:
        if isinstance(x, torch.Tensor):
            self.tensors.append(x)
        elif isinstance(x, torch.nn.Module):
            self._visit_module(x)
        elif isinstance(x, FunctionType):
            self._visit_function(x, depth)
        elif isinstance(x, functools.partial):
            self._visit((x.func, x.args, x.keywords), depth)
        elif depth < _MOST_NESTED_OBJECTS and not isinstance(x, type | ModuleType):
            is_library = type(x).__module__.startswith(("logging", "torch."))
            if hasattr(x, "__dict__") and not is_library:
                self._visit_container(vars(x), depth + 1)

    def _visit_module(self, module: torch.nn.Module) -> None:
        self._modules.append(module)
        self._visit_container(vars(module), 0)
        if optimized := vars(module).get(ATTRIBUTE):
            self._visit(optimized.replaced["forward"], 0)
        if type(module) not in self._classes:
            self._classes.add(type(module))
            for namespace, name in _names_read(type(module)):
                self._visit_name(namespace, name, _MOST_NESTED_OBJECTS - 1)

    def _visit_name(self, namespace: Any, name: str, depth: int) -> None:
        self._names.append((namespace, name))
        self._visit(namespace.get(name), depth)

    def _visit_function(self, function: FunctionType, depth: int) -> None:
        """An installed package's globals are mostly its caches, so only the user's are followed."""
        if _home_of(function).startswith(_LIBRARIES):
            self._visit(getattr(function, "__wrapped__", None), depth)
            return
        self._functions.append(function)
        for x in _parts_of(function):
            self._visit(x, depth)
        if not function.__code__.co_filename.startswith(_INSTALLED):
            for name in _globals_read(function.__code__):
                self._visit_name(function.__globals__, name, depth)

    def contents_now(self) -> list[Any]:
        named = [namespace.get(name) for namespace, name in self._names]
        parts = chain(self._items, map(_parts_of, self._functions))
        return [*chain.from_iterable(parts), *named, *map(type, self._modules)]

    def is_current(self) -> bool:
        """A quick test by identity. If it fails, a new snapshot may still have the same key."""
        now = self.contents_now()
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
