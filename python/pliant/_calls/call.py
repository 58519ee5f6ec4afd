"""One call of a jitted function, taken apart: what is symbolic, what is compiled in, and which
numbers it has. Only a call that the dispatcher cannot match comes here."""

from __future__ import annotations

import abc
import enum
import inspect
import operator
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from .._binding.cached import cached_attribute
from .._binding.graph import INT64_MAX, INT64_MIN, Program, Value, type_text
from .._binding.interop import check_subclass, dtype_name, is_array, is_jax, is_torch
from .._errors import ArgumentError, TracingError
from .._native import Buffer
from .._numpy.symbolic_builtins import namespace_of
from .._tracing.annotations import Dim, Spec, read_annotation
from .._tracing.array import Array, Scalar
from .._tracing.operands import is_jax_tracer
from .._tracing.reads import is_atom
from .._tracing.trace import Example, Trace
from .._tracing.tree import Kind, Leaf, Node, Structure, flatten

_BY_VALUE = (
    type(None),
    type(...),
    bool,
    str,
    bytes,
    enum.Enum,
    np.dtype,
    np.bool_,
    range,
    frozenset,
)
_Parameter = inspect.Parameter


class Resource:
    """An object of Pliant's that a traced function uses as it is, such as a Store."""


class PerCall(abc.ABC):
    """An argument that runs the program itself: a KVCache. One program takes any instance."""

    @property
    @abc.abstractmethod
    def _setting(self) -> Any:
        """The setting that is compiled in."""

    @classmethod
    @abc.abstractmethod
    def _declare(cls, trace: Trace, setting: Any) -> PerCall:
        """Makes the object that the traced function receives."""

    @abc.abstractmethod
    def _needs(self) -> Value:
        """The size to pass to `_run`. Ask the object from `_declare`, after tracing."""

    @abc.abstractmethod
    def _run(self, program: Program, size: int, arguments: Sequence[Any]) -> tuple[Any, ...]: ...


def _defaults_of(function: Any) -> tuple[Any, ...]:
    function = inspect.unwrap(function)
    named = getattr(function, "__kwdefaults__", None) or getattr(function, "keywords", None)
    return getattr(function, "__defaults__", None), *(named.values() if type(named) is dict else ())


class Signature:
    def __init__(
        self,
        function: Callable[..., Any],
        static: Collection[str] = (),
        constant: Collection[str] = (),
    ) -> None:
        self.python = inspect.signature(function)
        self._defaults = _defaults_of(function)
        namespace = dict(namespace_of(function))
        self.specs = {
            name: read_annotation(name, parameter.annotation, namespace)
            for name, parameter in self.python.parameters.items()
        }
        for mark, names in ("static", static), ("constant", constant):
            for name in names:
                if name not in self.specs:
                    raise TypeError(f"{mark} names {name!r}, which is not a parameter")
                setattr(self.specs[name], mark, True)
        self.dims = {
            dim.name or name: dim for name, spec in self.specs.items() for dim in spec.dims
        }

    def is_current(self, function: Any) -> bool:
        return all(map(operator.is_, self._defaults, _defaults_of(function)))

    def constants(self, layout: Layout) -> list[int]:
        """The leaves that are constant arrays."""
        specs = [
            spec
            for spec, structure in zip(self.specs.values(), layout.structures, strict=True)
            for _ in structure.names()
        ]
        return [
            i for i, form in enumerate(layout.forms) if form.kind == "array" and specs[i].constant
        ]

    def collectors(self, bound: inspect.BoundArguments) -> list[Any]:
        """The tuple of *args and the dict of **kwargs."""
        kinds = _Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD
        return [bound.arguments[x.name] for x in self.python.parameters.values() if x.kind in kinds]

    def bind(self, layout: Layout, leaves: list[Any]) -> inspect.BoundArguments:
        pending = iter(leaves)
        trees: Any = dict(
            zip(self.specs, [s.build(pending) for s in layout.structures], strict=True)
        )
        return inspect.BoundArguments(self.python, trees)


class Form(NamedTuple):
    """What two calls must agree on, leaf by leaf, to share a program."""

    path: str
    kind: Literal["array", "int", "float", "static", "object"]
    detail: Any = None  # an array's dtype and sizes; an int's symbol; a static value's key
    declared: bool = False  # static because the user said so

    @property
    def port(self) -> str:
        """Its name in the graph."""
        return str(self.detail) if self.kind == "int" else self.path

    def __str__(self) -> str:
        if self.kind == "array":
            dtype, sizes = self.detail
            return type_text(dtype, sizes) if self.declared else f"{dtype} of rank {len(sizes)}"
        if self.kind == "static":
            return repr(self.detail.value)
        if self.kind == "object":
            return f"a {self.detail[0].__name__}" + (
                f" of {self.detail[1]}" if self.detail[1] else ""
            )
        return "an int" if self.kind == "int" else "a float"


@dataclass(frozen=True)
class _StaticKey:
    value: Any
    spelling: Any  # which sets 1 apart from True, and 0.0 from -0.0

    def __eq__(self, other: Any) -> bool:
        is_float = isinstance(self.value, float)
        return bool(self.spelling == other.spelling and (is_float or self.value == other.value))

    def __hash__(self) -> int:
        return hash(self.spelling)


class Layout(NamedTuple):
    """The part of a call that is the same for all the variants that might take it."""

    structures: tuple[Structure, ...]  # of each parameter
    forms: tuple[Form, ...]
    symbols: tuple[tuple[str, int, int, int], ...]  # name, lowest, highest, divisor

    def parts(self, trees: Iterable[Any]) -> list[Any]:
        """The leaves and containers of all arguments."""
        pairs = zip(self.structures, trees, strict=True)
        return [part for structure, tree in pairs for part in structure.parts(tree)]

    def objects(self, parts: list[Any]) -> list[tuple[int, str]]:
        """The place among the parts, and the name, of each static leaf that may have attributes."""
        names = {id(x.detail.value): x.path for x in self.forms if x.kind == "static"}
        places = enumerate(parts)
        return [(i, names[id(x)]) for i, x in places if id(x) in names and not is_atom(x)]

    def declare(self, trace: Trace) -> list[Any]:
        """Declares the program's arguments, and gives what the function gets for each leaf."""
        graph, leaves = trace.graph, list[Any]()
        numbers = {form.detail for form in self.forms if form.kind == "int"}
        pending, sizes = {name: bounds for name, *bounds in self.symbols}, {}

        def declare_through(wanted: str) -> None:  # in the example's order
            while wanted in pending:
                name = next(iter(pending))
                low, high, divisor = pending.pop(name)
                if name not in numbers:
                    graph.symbol(name, low, high, divisor)
                    continue
                sizes[name] = graph.size(name, low, high)
                graph.op("require", (sizes[name] % divisor).eq(0), name)

        for path, kind, detail, _ in self.forms:
            used = detail[1] if kind == "array" else [detail] if kind == "int" else []
            for name in re.findall(r"\w+", " ".join(used)):
                declare_through(name)
            if kind == "array":
                leaves.append(Array(trace, graph.input(path, *detail)))
                leaves[-1].name = leaves[-1].port = path
            elif kind == "int":
                leaves.append(Scalar(trace, sizes[detail]))
            elif kind == "float":
                leaves.append(_float_argument(trace, path, detail))
            else:
                leaves.append(None if kind == "object" else detail.value)
        # Last, as they have symbols of their own, which must come after all of the example's.
        for i, (_, kind, detail, _) in enumerate(self.forms):
            if kind == "object":
                leaves[i] = detail[0]._declare(trace, detail[1])
        return leaves


def _float_argument(trace: Trace, path: str, name: str) -> Scalar:
    return Scalar(trace, trace.graph.real(path), name, lambda example: example.reals[name])


class Call:
    def __init__(self, signature: Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.signature, self.args, self.kwargs = signature, args, kwargs
        bound = signature.python.bind(*args, **kwargs)
        self._given = set(bound.arguments)
        bound.apply_defaults()
        self.example = Example()
        self.on_gpu = False  # whether any array is
        self._cache_path = ""
        self._symbols: dict[str, tuple[str, int, int, int]] = {}
        self._reserved = {"min", "max"} | {
            name
            for spec in signature.specs.values()
            for name in re.findall(r"\w+", " ".join(spec.sizes or []))
        }
        self.values: list[Any] = []  # of each leaf
        self.cells: list[Any] = []  # of the reads from outside, once a variant has taken the call
        self._trees = bound.arguments
        structures, forms = [], []
        for name, argument in bound.arguments.items():
            spec = signature.specs[name]
            leaves, structure = flatten(argument, name, spec.static)
            structures.append(structure)
            forms += [self._form(leaf, spec, leaf.path == name) for leaf in leaves]
            self.values += [leaf.value for leaf in leaves]
        self.layout = Layout(tuple(structures), tuple(forms), tuple(self._symbols.values()))

    @cached_attribute
    def parts(self) -> list[Any]:
        return self.layout.parts(self._trees.values())

    # ---- Leaves ----

    def _form(self, leaf: Leaf, spec: Spec, is_whole: bool) -> Form:
        path, value, static = leaf
        if isinstance(value, Array):
            raise TracingError(f"{path}: {value!r} has outlived the tracing of its function")
        is_int = isinstance(value, int | np.integer) and not isinstance(value, _BY_VALUE)
        is_real = isinstance(value, float | np.floating)
        if not (is_int or is_real or isinstance(value, _BY_VALUE)) and is_array(value):
            return self._array_form(leaf, spec)
        if spec.type_text() and value is not None:
            raise TypeError(f"{path}: expected an array {spec.type_text()}, got {value!r}")
        if not static and (is_real or (is_int and spec.is_float)):
            name = self._new_name(path, path)
            self.example.reals[name] = float(value)
            return Form(path, "float", name)
        if not static and is_int:
            return Form(path, "int", self._int_symbol(path, operator.index(value), spec, is_whole))
        if isinstance(value, PerCall):
            if self._cache_path:
                raise ArgumentError(f"{path}: a call takes one KVCache, and has {self._cache_path}")
            self._cache_path = path
            return Form(path, "object", (type(value), value._setting))
        is_known = isinstance(value, (*_BY_VALUE, Resource)) or type(value).__module__ == "torch"
        if not (static or is_known or callable(value) or path == "self"):
            raise TypeError(
                f"{path}: a {type(value).__name__} cannot be traced. Pass arrays and numbers, in "
                "tuples, lists, dicts and dataclasses, or declare the argument pliant.Static"
            )
        if type(value).__hash__ is None:
            raise TypeError(f"{path}: a static {type(value).__name__} could change: it has no hash")
        spelling = type(value), float(value).hex() if is_real else hash(value)
        return Form(path, "static", _StaticKey(value, spelling), static or path == "self")

    def _new_name(self, wish: str, source: str) -> str:
        name = re.sub(r"[^A-Za-z0-9]+", "_", wish).strip("_")
        name = name if name[:1].isalpha() else f"n{name}"
        while name in self._reserved or name in self.example.sources:
            name += "_"
        self.example.sources[name] = source
        return name

    def _bind(self, path: str, name: str, value: int, dim: Dim, lowest: int) -> str:
        low = lowest if dim.min is None else dim.min
        shown = self.example.spell(name)
        if self.example.symbols.setdefault(name, value) != value:
            raise ArgumentError(
                f"{path}: {shown} is {value} here, and {self.example.symbols[name]} before"
            )
        if not low <= value <= dim.max:
            raise ArgumentError(f"{path}: {shown} = {value} is outside {low} to {dim.max}")
        if value % dim.multiple_of:
            raise ArgumentError(f"{path}: {shown} = {value} is not a multiple of {dim.multiple_of}")
        self._symbols.setdefault(name, (name, low, dim.max, dim.multiple_of))
        return name

    def _int_symbol(self, path: str, value: int, spec: Spec, is_whole: bool) -> str:
        if not INT64_MIN <= value <= INT64_MAX:
            raise OverflowError(f"{path}: expected an int of 64 bits, got {value}")
        dim = spec.dims[0] if spec.dims else Dim()
        name = dim.name or path
        names_an_axis = is_whole and name in self._reserved - {"min", "max"}
        name = name if names_an_axis else self._new_name(path, path)
        return self._bind(
            path, name, value, self.signature.dims.get(name, dim), 0 if names_an_axis else INT64_MIN
        )

    def _array_form(self, leaf: Leaf, spec: Spec) -> Form:
        path, value, static = leaf
        if is_jax_tracer(value):
            dtype, shape = dtype_name(value.dtype), value.shape
        else:
            check_subclass(value, path)
            buffer = Buffer(value, path)
            dtype, shape = buffer.dtype, buffer.shape
            self.on_gpu |= buffer.on_gpu
        wanted = ["_"] * len(shape) if spec.sizes is None else spec.sizes
        fits = spec.dtype in (None, dtype) and len(wanted) == len(shape)
        if not fits or any(w.isdigit() and int(w) != s for w, s in zip(wanted, shape, strict=True)):
            raise ArgumentError(
                f"{path}: expected {spec.type_text()}, got {type_text(dtype, shape)}"
            )
        sizes = []
        for axis, (text, size) in enumerate(zip(wanted, shape, strict=True)):
            if text == "_" and static:
                text = str(size)
            elif text == "_":
                text = self._new_name(f"{path}_dim{axis}", f"{path}.shape[{axis}]")
            if text.isidentifier():
                self._bind(path, text, size, self.signature.dims.get(text, Dim()), 0)
            sizes.append(text)
        return Form(path, "array", (dtype, tuple(sizes)), static)

    # ---- For routes ----

    def library(self, captured: list[Any]) -> str:
        """The library whose array type the results get."""
        for arrays in self.values, captured:
            for x in arrays:
                if is_torch(x) or is_jax(x):
                    return "torch" if is_torch(x) else "jax"
        return "numpy"

    def patterns(self, positions: dict[int, int], cells: dict[int, int]) -> tuple[Any, ...]:
        """The patterns for these args, kwargs and omitted parameters, followed by the defaults.
        `positions` says where among the program's arguments a leaf goes, and `cells` which cell
        gets a part."""
        leaves: Iterator[Node] = (
            (Kind.LEAF, type(value), positions[i]) if i in positions else (Kind.STATIC, value)
            for i, value in enumerate(self.values)
        )
        kept = map(cells.get, range(len(self.parts)))
        by_position: list[Node] = []
        by_name: dict[str, Node] = {}
        omitted: dict[str, Node] = {}
        parameters = self.signature.python.parameters.values()
        for parameter, structure in zip(parameters, self.layout.structures, strict=True):
            node = structure.pattern(leaves, kept)
            if parameter.kind == _Parameter.VAR_POSITIONAL:
                by_position += node[2]
            elif parameter.kind == _Parameter.VAR_KEYWORD:
                by_name.update(zip(node[3], node[2], strict=True))
            elif parameter.name in self._given:
                by_position.append(node)
                by_name[parameter.name] = node
            else:
                omitted[parameter.name] = node
        return (
            (Kind.SEQUENCE, tuple, tuple(by_position[: len(self.args)])),
            (Kind.DICT, dict, tuple(by_name[name] for name in self.kwargs), tuple(self.kwargs)),
            (Kind.SEQUENCE, tuple, tuple(omitted.values())),
            tuple(self._trees[name] for name in omitted),
        )
