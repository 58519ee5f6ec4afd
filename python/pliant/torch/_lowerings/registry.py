"""The table of lowerings, and what they build with.

A lowering takes a Builder and then the operator's own arguments, with Values for tensors and for
symbolic numbers. Its result is cast and broadcast to the type that PyTorch inferred, so it may be
wider, or a scalar.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from ..._binding.graph import Graph, Value
from .._errors import FLAG
from .._layout import inverse

Size = int | Value
Operand = bool | int | float | Value
Lowering = TypeVar("Lowering", bound=Callable[..., Any])

MAX_RANK = 8
DTYPES = {
    torch.bool: "bool",
    torch.uint8: "u8",
    torch.uint16: "u16",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
}
NARROW_INTEGERS = ("u8", "u16", "i8", "i16")
_NARROW_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_RANGES = {
    **{f"i{bits}": (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (8, 16, 32)},
    **{f"u{bits}": (1 - 2**bits, 2**bits - 1) for bits in (8, 16)},  # eager wraps a negative one
    **{DTYPES[t]: (torch.finfo(t).min, torch.finfo(t).max) for t in _NARROW_FLOATS},
}
LOWERINGS: dict[Any, Callable[..., Any]] = {}


class Unsupported(Exception):
    """These arguments are beyond the lowering, and the operator runs in PyTorch."""


def lowers(*names: str) -> Callable[[Lowering], Lowering]:
    """Names are like "add.Tensor", "neg" for a default overload, or "prims::iota"."""

    def register(lowering: Lowering) -> Lowering:
        for name in names:
            namespace, _, name = name.rpartition("::")
            name, _, overload = name.partition(".")
            packet = getattr(getattr(torch.ops, namespace or "aten"), name)
            LOWERINGS[getattr(packet, overload or "default")] = lowering
        return lowering

    return register


def is_real(dtype: str) -> bool:
    return "f" in dtype


def widened(dtype: str) -> str:
    """The dtype that arithmetic is done in."""
    return "f32" if dtype in ("f16", "bf16") else dtype


def axis_of(x: Value, dim: int) -> int:
    return dim % max(x.rank, 1)


class Patch(NamedTuple):
    """base[indices] = updates, or +=, with one index for each axis."""

    base: Value
    indices: Sequence[Size]
    updates: Value
    adds: bool


class Builder:
    """One program's graph. `dtype` and `shape` are those of the current operator's first result,
    and `examples` are its arguments as PyTorch traced them."""

    def __init__(self, graph: Graph, make_seed: Callable[[], Value]) -> None:
        self.graph = graph
        self.ops: Any = graph.ops
        self.operator = ""
        self.dtype = "f32"
        self.shape: list[Size] = []
        self.examples: Sequence[Any] = ()
        self.patches: dict[Value, Patch] = {}
        self._permuted: dict[Value, tuple[Value, list[int]]] = {}
        self._make_seed = make_seed
        self._seed: Value | None = None
        self._keys = 0

    def cast(self, x: Operand, dtype: str) -> Value:
        if not isinstance(x, Value):
            x = self.graph.literal(float(x) if is_real(dtype) else x)
        if dtype in NARROW_INTEGERS and is_real(x.dtype):
            x = self.ops.cast(x, "i32")  # eager wraps where Pliant's own cast saturates
        result: Value = x if x.dtype == dtype else self.ops.cast(x, dtype)
        return result

    def wide(self, x: Operand, dtype: str | None = None) -> Value:
        """An operand of arithmetic whose result has this dtype. As in PyTorch, a tensor is rounded
        to that first, and a scalar is not."""
        dtype = dtype or self.dtype
        if isinstance(x, Value) and x.rank > 0:
            x = self.cast(x, dtype)
        return self.cast(x, widened(dtype))

    def require(self, condition: bool | Value, why: str) -> None:
        """Refuses the calls in which a comparison of sizes is false."""
        self.ops.require(condition, f"{self.operator}: {why}")

    def refuse_where(self, wrong: Value, why: str) -> None:
        """Refuses the calls in which an entry is true, unless the operator's result is empty."""
        is_empty = self.graph.literal(math.prod(self.shape)).eq(0)
        limit = self.ops.where(is_empty, 2, 1)
        self.ops.check(self.cast(wrong, "i64"), 0, limit, f"{self.operator}: {why}{FLAG}")

    def fitting(self, x: Operand) -> Operand:
        """A number that eager converts to the result's dtype, which it refuses to overflow."""
        if self.dtype not in _RANGES or (isinstance(x, Value) and x.rank):
            return x
        low, high = _RANGES[self.dtype]
        if isinstance(x, Value):
            wide = self.cast(x, "f64")
            outside = ((wide < low) | (wide > high)) & abs(wide).ne(math.inf)
            self.refuse_where(
                outside, f"a number cannot be converted to {self.dtype} without overflow"
            )
        elif not low <= x <= high and (math.isfinite(x) or not is_real(self.dtype)):
            raise Unsupported(f"{x} overflows {self.dtype}")
        return x

    def iota(self, length: Size, trailing: int = 0) -> Value:
        """0 to length - 1, followed by some axes of size 1."""
        result: Value = self.ops.reshape(self.ops.arange(0, length), [length, *[1] * trailing])
        return result

    def random_key(self) -> Value:
        """A key that differs from one call to the next, and from the program's other keys."""
        if self._seed is None:
            self._seed = self._make_seed()
        self._keys += 1
        key: Value = self.ops.random_bits(self._seed, self._keys)
        return key

    def pullback(self, function: Callable[[Value], Any], x: Value, cotangent: Value) -> Value:
        """The gradient of x, given that of function(x). Only what it needs is computed."""
        own = self.ops.distinct(x)
        return self.graph.vjp([function(own)], [cotangent], [own])[0]

    def permute(self, x: Value, order: Sequence[int]) -> Value:
        source, first = self._permuted.get(x, (x, list(range(x.rank))))
        combined = [first[axis] for axis in order]
        result: Value = self.ops.permute(source, combined)
        if result != source:
            self._permuted[result] = (source, combined)
        return result

    def patched(self, patch: Patch) -> Value:
        """The scatter is done on the tensor as it is stored, where it can be in place."""
        if patch.base in self._permuted:
            source, order = self._permuted[patch.base]
            indices = [patch.indices[axis] for axis in inverse(order)]
            result = self.permute(self.patched(patch._replace(base=source, indices=indices)), order)
        elif patch.adds and patch.base.dtype == "bool":
            counts = self.ops.cast(patch.base, "i64")
            result = self.ops.scatter_add_nd(counts, list(patch.indices), patch.updates).ne(0)
        else:
            scatter = self.ops.scatter_add_nd if patch.adds else self.ops.scatter_nd
            result = scatter(patch.base, list(patch.indices), patch.updates)
        self.patches[result] = patch
        return result
