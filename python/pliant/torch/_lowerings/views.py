"""Views, copies, and joining."""

from collections.abc import Callable, Sequence
from typing import Any

from ..._binding.graph import Value
from .registry import Builder, Operand, Size, Unsupported, axis_of, lowers


def from_start(b: Builder, index: Size, size: Size) -> Any:
    """A negative index counts from the end."""
    if isinstance(index, int):
        return index + size if index < 0 else index
    return b.ops.where(index < 0, index + size, index)


def slice_start(b: Builder, start: Size | None, size: Size) -> Any:
    """Past the end it is left as it is, since the slice is then empty."""
    return 0 if start is None else b.ops.max(from_start(b, start, size), 0)


def sliced(b: Builder, x: Value, dim: int, start: Size | None, length: Size, step: int) -> Any:
    span = length if step == 1 else b.ops.max((length - 1) * step + 1, 0)
    part = b.ops.narrow(x, dim, slice_start(b, start, x.shape[dim]), span)
    return (
        part
        if step == 1
        else b.ops.narrow(b.ops.slice(part, dim, None, None, step), dim, 0, length)
    )


def selected(b: Builder, x: Value, dim: int, index: Size) -> Any:
    return b.ops.squeeze(b.ops.narrow(x, dim, from_start(b, index, x.shape[dim]), 1), dim)


def without_leading_ones(b: Builder, x: Value, rank: int) -> Any:
    return b.ops.reshape(x, list(x.shape[x.rank - rank :])) if x.rank > rank else x


def constant_step(step: Size) -> int:
    if isinstance(step, Value):
        raise Unsupported("the step is not a constant")
    return step


@lowers("alias", "detach", "clone", "lift_fresh_copy", "expand", "_to_copy")
@lowers("prims::convert_element_type")
def same(b: Builder, x: Value, *_: Any, **__: Any) -> Value:
    return x


@lowers("copy")
def copy(b: Builder, x: Value, source: Operand, non_blocking: bool = False) -> Operand:
    return source


@lowers("view", "_unsafe_view", "unsqueeze", "squeeze", "squeeze.dim", "squeeze.dims")
@lowers("squeeze_copy.dim")
def reshape(b: Builder, x: Value, *_: Any) -> Any:
    return b.ops.reshape(x, b.shape)


@lowers("permute")
def permute(b: Builder, x: Value, dims: Sequence[int]) -> Value:
    return b.permute(x, [axis_of(x, dim) for dim in dims])


@lowers("transpose.int", "t")
def transpose(b: Builder, x: Value, first: int = 0, second: int = -1) -> Value:
    swap = {axis_of(x, first): axis_of(x, second), axis_of(x, second): axis_of(x, first)}
    return b.permute(x, [swap.get(axis, axis) for axis in range(x.rank)])


@lowers("slice.Tensor")
def slice_(
    b: Builder, x: Value, dim: int = 0, start: Size | None = None, end: Any = None, step: Size = 1
) -> Any:
    return sliced(b, x, dim, start, b.shape[dim], constant_step(step))


@lowers("select.int")
def select(b: Builder, x: Value, dim: int, index: Size) -> Any:
    return selected(b, x, dim, index)


class _Pieces:
    """The results of a split, by position. Each is built if it is used."""

    def __init__(self, make: Callable[[int], Any]) -> None:
        self._make = make

    def __getitem__(self, index: int) -> Any:
        return self._make(index)


@lowers("split.Tensor")
def split(b: Builder, x: Value, length: Size, dim: int = 0) -> _Pieces:
    def piece(index: int) -> Any:
        start = index * length
        return b.ops.narrow(x, dim, start, b.ops.min(length, x.shape[dim] - start))

    return _Pieces(piece)


@lowers("split_with_sizes")
def split_with_sizes(b: Builder, x: Value, lengths: Sequence[Size], dim: int = 0) -> _Pieces:
    return _Pieces(lambda index: b.ops.narrow(x, dim, sum(lengths[:index]), lengths[index]))


@lowers("unbind.int")
def unbind(b: Builder, x: Value, dim: int = 0) -> _Pieces:
    return _Pieces(lambda index: selected(b, x, dim, index))


@lowers("flip")
def flip(b: Builder, x: Value, dims: Sequence[int]) -> Value:
    for dim in dims if x.rank else ():
        x = b.ops.slice(x, dim, None, None, -1)
    return x


@lowers("repeat")
def repeat(b: Builder, x: Value, repeats: Sequence[Size]) -> Any:
    x = b.ops.reshape(x, [*[1] * (len(repeats) - x.rank), *x.shape])
    for axis, times in enumerate(repeats):
        if times != 1:
            shape = [*x.shape[:axis], times, *x.shape[axis:]]
            x = b.ops.flatten(b.ops.expand(b.ops.unsqueeze(x, axis), shape), axis, axis + 1)
    return x


@lowers("cat")
def cat(b: Builder, tensors: Sequence[Value], dim: int = 0) -> Any:
    # A tensor of shape [0] may join tensors of any shape.
    parts = [b.cast(x, b.dtype) for x in tensors if x.shape != (0,)]
    return b.ops.concat(dim, parts) if parts else 0


@lowers("stack")
def stack(b: Builder, tensors: Sequence[Value], dim: int = 0) -> Any:
    return b.ops.concat(dim, [b.ops.unsqueeze(b.cast(x, b.dtype), dim) for x in tensors])


@lowers("constant_pad_nd")
def pad(b: Builder, x: Value, amounts: Sequence[Size], fill: Operand = 0) -> Value:
    for i, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True)):
        axis = x.rank - 1 - i
        if before != 0 or after != 0:  # a negative amount cuts
            x = b.ops.pad(x, axis, b.ops.max(before, 0), b.ops.max(after, 0), b.cast(fill, b.dtype))
            x = b.ops.narrow(x, axis, b.ops.max(-before, 0), b.shape[axis])
    return x
