"""Graphs and values as pliant.h has them. Each C constructor is `graph.ops.NAME`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from typing import Any, NoReturn

from .. import _native
from .._errors import ArgumentError, TracingError
from .c import (
    address,
    check,
    choice,
    compile_options,
    decode,
    dtype_code,
    encode,
    ffi,
    lib,
    own,
    read_info,
    sized,
)
from .cached import cached_attribute
from .interop import gpu_allocator_for

INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1
ALL_AXES = 2**31 - 1

_BACKENDS = {
    "native": lib.PLI_BACKEND_NATIVE,
    "interpreter": lib.PLI_BACKEND_INTERPRETER,
    "reference": lib.PLI_BACKEND_REFERENCE,
}
_VALUE, _GRAPH = ffi.typeof("pli_value *"), ffi.typeof("pli_graph *")


class Role(IntEnum):
    """How a program takes an argument. native/program.c has the same numbers."""

    ARRAY = 0
    INT = 1
    FLOAT = 2
    UPDATED = 3


def _operator(name: str, reflected: bool = False) -> Callable[[Value, Any], Value]:
    def apply(self: Value, other: Any) -> Value:
        result: Value = self.graph.op(name, *((other, self) if reflected else (self, other)))
        return result

    return apply


class Value:
    """A node of a graph. Nodes are interned, so equal ones are the same object."""

    def __init__(self, graph: Graph, pointer: Any) -> None:
        self.graph, self.pointer = graph, pointer
        self.dtype = decode(lib.pli_dtype_name(lib.pli_dtype_of(pointer)))
        self.rank: int = lib.pli_rank(pointer)

    @cached_attribute
    def shape(self) -> tuple[Any, ...]:
        """An int where a size is constant, and a Value elsewhere."""
        sizes = [self.graph.op("dim", self, axis) for axis in range(self.rank)]
        return tuple(size if size.constant is None else size.constant for size in sizes)

    @property
    def constant(self) -> int | None:
        result = ffi.new("int64_t *")
        return result[0] if lib.pli_constant_size(self.pointer, result) else None

    @cached_attribute
    def size_text(self) -> str | None:
        """A size as it is written in a type; None for any other value."""
        text = lib.pli_size_text(self.pointer)
        return decode(text) if text else None

    def __repr__(self) -> str:
        return self.size_text or type_text(self.dtype, self.shape)

    def __bool__(self) -> NoReturn:
        raise TracingError(f"{self} has no value until its program runs")

    def __neg__(self) -> Value:
        return self.graph.value("neg", self)

    def __abs__(self) -> Value:
        return self.graph.value("abs", self)

    def __invert__(self) -> Value:
        return self.graph.value("not", self)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __floordiv__, __rfloordiv__ = _operator("floor_div"), _operator("floor_div", True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __and__, __rand__ = _operator("and"), _operator("and", True)
    __or__, __ror__ = _operator("or"), _operator("or", True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", True)
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("lt", "le", "gt", "ge"))
    __matmul__, eq, ne = map(_operator, ("matmul", "eq", "ne"))


def type_text(dtype: str, shape: Sequence[object]) -> str:
    return f"{dtype}[{','.join(map(str, shape))}]" if shape else dtype


class Program(_native.Program):
    """Compiled code. Call it with the graph's arguments, for a tuple of its results."""

    info: dict[str, int]


class _Ops:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return functools.partial(self._graph.op, name)


class Graph:
    """A graph being built. The first failure raises, and the graph is of no use from then on."""

    def __init__(self, pointer: Any = None) -> None:
        self.pointer = pointer or own(lib.pli_graph_new(), lib.pli_graph_free)
        self.ops = _Ops(self)
        self.parameters: dict[str, Role] = {}
        self.stores: list[Any] = []  # pointers to the stores in which its program finds state
        self.row_major: set[str] = set()  # arguments that are refused in any other layout
        self._is_number = bytearray()
        self._values: dict[Any, Value] = {}

    # ---- Any constructor ----

    def op(self, name: str, *arguments: Any) -> Any:
        """Calls pli_NAME. A list stands for a count and its items, and a dict for options."""
        function = getattr(lib, f"pli_{name}")
        ctypes = list(ffi.typeof(function).args)
        passed, held = [], list[Any]()
        if ctypes[0] is _GRAPH:
            passed.append(self.pointer)
        for argument in arguments:
            if isinstance(argument, list | tuple) and ctypes[len(passed)].cname == "int":
                passed.append(len(argument))
            passed.append(self._convert(argument, ctypes[len(passed)], held))
        result = function(*passed)
        check(lib.pli_graph_status(self.pointer))
        return self.wrap(result) if ffi.typeof(function).result is _VALUE else result

    def value(self, name: str, *arguments: Any) -> Value:
        result: Value = self.op(name, *arguments)
        return result

    def _convert(self, argument: Any, ctype: Any, held: list[Any]) -> Any:
        if argument is None:
            return ffi.NULL if ctype.kind == "pointer" else 0
        if ctype is _VALUE:
            return self.literal(argument).pointer
        if ctype.cname == "pli_dtype":
            return dtype_code(argument)
        if isinstance(argument, str):
            held.append(ffi.new("char[]", encode(argument)))
        elif isinstance(argument, list | tuple):
            items = [self._convert(item, ctype.item, held) for item in argument]
            held.append(ffi.new(ffi.getctype(ctype.item, "[]"), items))
        elif isinstance(argument, dict):
            types = dict(ctype.item.fields)
            fields = {k: self._convert(v, types[k].type, held) for k, v in argument.items()}
            held.append(sized(ctype.item.cname, **fields))
        else:
            return argument
        return held[-1]

    def wrap(self, pointer: Any) -> Value:
        if not pointer:
            check(lib.pli_graph_status(self.pointer))
            raise ArgumentError("an operand is missing")
        if pointer not in self._values:
            self._values[pointer] = Value(self, pointer)
        return self._values[pointer]

    def literal(self, number: Value | bool | int | float) -> Value:
        if isinstance(number, Value):
            return number
        if isinstance(number, bool):
            return self.value("eq", int(number), 1)
        if isinstance(number, int):
            return self.wrap(lib.pli_int(self.pointer, number))
        return self.wrap(lib.pli_float(self.pointer, number))

    @contextlib.contextmanager
    def scope(self, text: str) -> Iterator[None]:
        """Prefixes the errors of what is built inside, whether it fails now or at a call."""
        lib.pli_scope_push(self.pointer, b"%s", ffi.new("char[]", encode(text)))
        try:
            yield
        finally:
            lib.pli_scope_pop(self.pointer)

    def prove(self, condition: Value | bool) -> bool | None:
        return {lib.PLI_YES: True, lib.PLI_NO: False}.get(self.op("prove", condition))

    def vjp(
        self, outputs: Sequence[Value], cotangents: Sequence[Value], values: Sequence[Value]
    ) -> list[Value]:
        if len(outputs) != len(cotangents):
            raise ArgumentError(f"{len(outputs)} outputs have {len(cotangents)} cotangents")
        gradients = ffi.new("pli_value *[]", len(values))
        check(self.op("vjp", list(outputs), list(cotangents), list(values), gradients))
        return [self.wrap(gradient) for gradient in gradients]

    # ---- Arguments and results ----

    def symbol(self, name: str, low: int = 0, high: int = INT64_MAX, divisor: int = 1) -> Value:
        return self.value("symbol", name, low, high, divisor)

    def input(self, name: str, dtype: str, shape: Sequence[object]) -> Value:
        return self._declare(name, Role.ARRAY, self.op("input", name, type_text(dtype, shape)))

    def inout(self, name: str, dtype: str, shape: Sequence[object]) -> Value:
        """An argument that `assign` updates in place."""
        return self._declare(name, Role.UPDATED, self.op("state", name, type_text(dtype, shape)))

    def make_inout(self, name: str, value: Value) -> Value:
        """Turns an input into an argument that `assign` updates in place."""
        self.parameters[name] = Role.UPDATED
        return self.value("input_to_state", value)

    def size(self, name: str, low: int = INT64_MIN, high: int = INT64_MAX) -> Value:
        return self._declare(name, Role.INT, self.op("size", name, low, high))

    def real(self, name: str) -> Value:
        return self._declare(name, Role.FLOAT, self.op("input", name, "f64"))

    def _declare(self, name: str, role: Role, value: Value) -> Value:
        if name in self.parameters:
            raise ArgumentError(f"the argument {name} already exists")
        self.parameters[name] = role
        return value

    def assign(self, state: Value, value: Value) -> None:
        self.op("assign", state, value)

    def output(self, value: Value | bool | int | float, number: bool = False) -> int:
        """The next result: an array, or with `number` a Python bool, int or float."""
        value = self.literal(value)
        if number and value.dtype in ("f16", "bf16"):
            value = self.op("cast", value, "f32")
        self.op("output", f"result{len(self._is_number)}", value)
        self._is_number.append(number)
        return len(self._is_number) - 1

    # ---- Programs ----

    def text(self) -> str:
        return decode(own(lib.pli_graph_print(self.pointer), lib.pli_text_free))

    def explanation(self) -> str:
        found = own(lib.pli_explain(self.pointer), lib.pli_explanation_free)
        text = lib.pli_explanation_print(found, lib.PLI_EXPLAIN_TEXT)
        return decode(own(text, lib.pli_text_free))

    def specialize(self, fixed: dict[Value, int]) -> Graph:
        """A copy, to compile or print, in which these symbols are constants."""
        sizes = [size.pointer for size in fixed]
        pointer = lib.pli_graph_specialize(self.pointer, len(sizes), sizes, list(fixed.values()))
        return self.rewritten(own(pointer, lib.pli_graph_free))

    def rewritten(self, pointer: Any) -> Graph:
        """Wraps a copy that the library has made of this graph."""
        copy = Graph(pointer)
        copy.parameters, copy.stores, copy._is_number = (
            self.parameters,
            self.stores,
            self._is_number,
        )
        copy.row_major = self.row_major
        return copy

    def build(self, backend: str = "native", *, device: str | None = None) -> Any:
        options = compile_options(device, backend=choice("backend", backend, _BACKENDS))
        return own(lib.pli_compile(self.pointer, options), lib.pli_program_free)

    def link(
        self,
        code: Any,
        wrap: Any = None,
        exclusive: bool = False,
        on_gpu: bool | list[bool] = False,
        stores: Sequence[Any] = (),
    ) -> Program:
        """Makes built code callable. `wrap` is a function of a Buffer, or a type such as
        torch.Tensor. With `exclusive`, an updated argument may overlap no other. With `on_gpu`,
        arguments may be on the GPU, and arrays that it returns stay there: all, or as listed.
        State is looked up in `stores` too."""
        stores = (*self.stores, *stores)
        stays = [not number for number in self._is_number] if on_gpu is True else on_gpu
        program = Program(
            address(code),
            tuple((name, role, name in self.row_major) for name, role in self.parameters.items()),
            bytes(self._is_number),
            tuple(map(address, stores)),
            wrap,
            exclusive,
            (code, *stores),
            None if stays is False else bytes(stays),
            None if stays is False else gpu_allocator_for(wrap),
        )
        program.info = read_info("pli_program_info", lib.pli_program_get_info, code)
        return program

    def compile(self, wrap: Any = None, backend: str = "native") -> Program:
        return self.link(self.build(backend), wrap)
