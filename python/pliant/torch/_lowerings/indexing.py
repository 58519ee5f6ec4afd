"""Reading and writing by index. Every write is a Patch."""

import math
from collections.abc import Sequence
from typing import Any

from ..._binding.graph import Value
from .._layout import memory_order
from .masks import lone_mask, put_by_mask, select_by_mask
from .registry import Builder, Operand, Patch, Size, Unsupported, axis_of, lowers
from .views import constant_step, from_start, selected, slice_start, sliced, without_leading_ones

Indices = Sequence[Value | None]


def _at_least_1d(b: Builder, x: Value) -> Any:
    return x if x.rank else b.ops.reshape(x, [1])


def _along(b: Builder, shape: Sequence[Size], axis: int, index: Value) -> list[Value]:
    """`index` for one axis, while each other axis indexes itself."""
    last = len(shape) - 1
    return [index if i == axis else b.iota(size, last - i) for i, size in enumerate(shape)]


def _slices_at(b: Builder, x: Value, axis: int, index: Value) -> list[Value]:
    """The indices of whole slices of x."""
    return _along(b, x.shape, axis, b.ops.reshape(index, [-1, *[1] * (x.rank - 1 - axis)]))


def _advanced(b: Builder, x: Value, indices: Indices) -> list[Value]:
    """NumPy's rule: the index tensors broadcast together, and their axes stand where the indexed
    axes stood if those are neighbours, or else first."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(index.dtype == "bool" for index in given.values()):
        raise Unsupported("a mask is not the only index")
    whole = [axis for axis in range(x.rank) if axis not in given]
    before = min(given) if max(given) - min(given) < len(given) else 0
    index_rank = max(index.rank for index in given.values())
    places = {}
    for axis, index in given.items():
        index = from_start(b, b.cast(index, "i64"), x.shape[axis])
        places[axis] = b.ops.reshape(index, [*index.shape, *[1] * (len(whole) - before)])
    for i, axis in enumerate(whole):
        places[axis] = b.iota(x.shape[axis], len(whole) - 1 - i + (index_rank if i < before else 0))
    return [places[axis] for axis in range(x.rank)]


def _write(b: Builder, x: Value, indices: Sequence[Size], updates: Operand, adds: bool) -> Value:
    return b.patched(Patch(x, indices, b.cast(updates, x.dtype), adds))


# ---- Reading ----


@lowers("embedding")
def embedding(b: Builder, table: Value, ids: Value, *_: Any) -> Any:
    return b.ops.gather(table, 0, ids)


@lowers("index_select")
def index_select(b: Builder, x: Value, dim: int, index: Value) -> Any:
    return b.ops.reshape(b.ops.gather(_at_least_1d(b, x), dim, index), b.shape)


@lowers("gather")
def gather(b: Builder, x: Value, dim: int, index: Value, *, sparse_grad: bool = False) -> Any:
    if 0 in index.shape:
        return 0
    elements = b.ops.gather_along(_at_least_1d(b, x), dim, _at_least_1d(b, index))
    return b.ops.reshape(elements, b.shape)


@lowers("sort", "sort.stable")
def sort(
    b: Builder, x: Value, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> tuple[Any, Any]:
    order = b.ops.reshape(b.ops.argsort(_at_least_1d(b, x), dim, descending), b.shape)
    return gather(b, x, dim, order), order


@lowers("topk")
def top_k(
    b: Builder, x: Value, k: Size, dim: int = -1, largest: bool = True, is_sorted: bool = True
) -> tuple[Any, Any]:
    order = b.ops.reshape(
        b.ops.top_k(_at_least_1d(b, x), dim, k if x.rank else 1, largest), b.shape
    )
    return gather(b, x, dim, order), order


@lowers("index.Tensor", "_unsafe_index.Tensor")
def index_(b: Builder, x: Value, indices: Indices) -> Any:
    if masked := lone_mask(b, x, indices):
        return select_by_mask(b, x, *masked)
    return b.ops.gather_nd(x, _advanced(b, x, indices))


def _diagonal_places(b: Builder, x: Value, length: Size, offset: int, *dims: int) -> list[Value]:
    """The other axes come first, and the diagonal last."""
    first, second = (axis_of(x, dim) for dim in dims)
    others = [axis for axis in range(x.rank) if axis not in (first, second)]
    places = {axis: b.iota(x.shape[axis], len(others) - i) for i, axis in enumerate(others)}
    places[first] = b.iota(length) + max(-offset, 0)
    places[second] = b.iota(length) + max(offset, 0)
    return [places[axis] for axis in range(x.rank)]


@lowers("diagonal")
def diagonal(b: Builder, x: Value, offset: int = 0, first: int = 0, second: int = 1) -> Any:
    return b.ops.gather_nd(x, _diagonal_places(b, x, b.shape[-1], offset, first, second))


@lowers("unfold")
def unfold(b: Builder, x: Value, dim: int, length: Size, step: Size) -> Any:
    if x.rank == 0:
        return x
    axis = axis_of(x, dim)
    windows = b.ops.gather(x, axis, b.iota(b.shape[axis], 1) * step + b.iota(length))
    return b.permute(windows, [*range(axis + 1), *range(axis + 2, x.rank + 1), axis + 1])


@lowers("as_strided")
def as_strided(
    b: Builder, x: Value, sizes: Sequence[Size], strides: Sequence[Size], start: Size | None = None
) -> Any:
    """Only an x that fills its storage gets here."""
    places = b.cast(0 if start is None else start, "i64")
    for axis, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
        places = places + b.iota(size, len(sizes) - 1 - axis) * stride
    storage = b.ops.reshape(b.permute(x, memory_order(b.examples[0])), [-1])
    return b.ops.gather(storage, 0, places)


# ---- Writing ----


@lowers("index_put", "_unsafe_index_put")
def index_put(b: Builder, x: Value, indices: Indices, updates: Value, adds: bool = False) -> Any:
    if masked := lone_mask(b, x, indices):
        return put_by_mask(b, x, *masked, updates, adds)
    places = _advanced(b, x, indices)
    rank = max(place.rank for place in places)
    return _write(b, x, places, without_leading_ones(b, updates, rank), adds)


def _write_slices(b: Builder, x: Value, dim: int, index: Value, updates: Value, adds: bool) -> Any:
    x = _at_least_1d(b, x)
    places = _slices_at(b, x, axis_of(x, dim), index)
    return b.ops.reshape(_write(b, x, places, updates, adds), b.shape)


def _require_slices(b: Builder, x: Value, dim: int, index: Value, source: Value) -> None:
    """A slice of x for each index, with no broadcasting."""
    shape, given = list(x.shape or [1]), source.shape or (1,)
    shape[axis_of(x, dim)] = math.prod(index.shape)
    b.require(len(given) == len(shape), "the source and the destination differ in rank")
    for size, wanted in zip(given, shape, strict=True):
        b.require(b.ops.eq(size, wanted), "the source must have a whole slice for each index")


@lowers("index_fill.int_Scalar", "index_fill.int_Tensor")
def index_fill(b: Builder, x: Value, dim: int, index: Value, fill: Operand) -> Any:
    index = from_start(b, b.cast(index, "i64"), x.shape[dim] if x.rank else 1)
    return _write_slices(b, x, dim, index, b.cast(b.fitting(fill), b.dtype), False)


@lowers("index_copy")
def index_copy(b: Builder, x: Value, dim: int, index: Value, source: Value) -> Any:
    _require_slices(b, x, dim, index, source)
    return _write_slices(b, x, dim, index, source, False)


@lowers("index_add")
def index_add(
    b: Builder, x: Value, dim: int, index: Value, source: Value, *, alpha: Operand = 1
) -> Any:
    _require_slices(b, x, dim, index, source)
    scaled = source if alpha == 1 else b.wide(source) * b.wide(alpha)
    return _write_slices(b, x, dim, index, scaled, True)


@lowers("embedding_dense_backward")
def embedding_backward(
    b: Builder, gradient: Value, ids: Value, rows: Size, padding: Size, by_frequency: bool
) -> Any:
    gradient = b.wide(gradient)
    if by_frequency:
        counts = b.ops.index_add(b.ops.full(0, gradient.dtype, [rows]), 0, ids, 1)
        gradient = gradient / b.ops.unsqueeze(b.ops.gather(counts, 0, ids), -1)
    if padding != -1:
        gradient = b.ops.where(b.ops.unsqueeze(ids.eq(padding), -1), 0, gradient)
    return b.ops.index_add(b.ops.full(0, gradient.dtype, b.shape), 0, ids, gradient)


def _write_elements(b: Builder, x: Value, dim: int, index: Value, source: Any, adds: bool) -> Any:
    if 0 in index.shape:
        return x
    x, index = _at_least_1d(b, x), _at_least_1d(b, index)
    for axis in range(source.rank if isinstance(source, Value) else 0):
        source = b.ops.narrow(source, axis, 0, index.shape[axis])
    places = _along(b, index.shape, axis_of(x, dim), index)
    return b.ops.reshape(_write(b, x, places, source, adds), b.shape)


@lowers("scatter.src", "scatter.value")
def scatter(b: Builder, x: Value, dim: int, index: Value, source: Operand) -> Any:
    return _write_elements(b, x, dim, index, source, False)


@lowers("scatter_add")
def scatter_add(b: Builder, x: Value, dim: int, index: Value, source: Value) -> Any:
    return _write_elements(b, x, dim, index, source, True)


# ---- Writing through a view ----
#
# `cache[layer, :, a:b] = k` arrives as a patch of a slice of the cache, put back level by level.
# Each level extends the patch's indices, so that one scatter of k remains.


def _patch_of(b: Builder, new: Value, old: Value) -> Patch:
    """`new` as a change to `old`, which at worst replaces everything."""
    patch = b.patches.get(new)
    if patch and patch.base == old:
        return patch
    everywhere = [b.iota(size, old.rank - 1 - axis) for axis, size in enumerate(old.shape)]
    return Patch(old, everywhere, b.cast(new, old.dtype), False)


@lowers("select_scatter")
def select_scatter(b: Builder, x: Value, new: Value, dim: int, index: Size) -> Value:
    patch = _patch_of(b, new, selected(b, x, dim, index))
    indices = list(patch.indices)
    indices.insert(axis_of(x, dim), from_start(b, index, x.shape[dim]))
    return b.patched(patch._replace(base=x, indices=indices))


@lowers("slice_scatter")
def slice_scatter(
    b: Builder,
    x: Value,
    new: Value,
    dim: int = 0,
    start: Size | None = None,
    end: Any = None,
    step: Size = 1,
) -> Value:
    old = sliced(b, x, dim, start, new.shape[dim], constant_step(step))
    if old == x:
        return new
    patch = _patch_of(b, new, old)
    indices = list(patch.indices)
    # Picking from the slice's own positions keeps the check that an index lies inside the slice.
    positions = b.iota(old.shape[dim]) * step + slice_start(b, start, x.shape[dim])
    whole = b.iota(old.shape[dim], x.rank - 1 - axis_of(x, dim))
    if indices[dim] == whole:
        indices[dim] = b.ops.reshape(positions, list(whole.shape))
    else:
        indices[dim] = b.ops.gather(positions, 0, indices[dim])
    return b.patched(patch._replace(base=x, indices=indices))


@lowers("diagonal_scatter")
def diagonal_scatter(
    b: Builder, x: Value, new: Value, offset: int = 0, first: int = 0, second: int = 1
) -> Value:
    return _write(b, x, _diagonal_places(b, x, new.shape[-1], offset, first, second), new, False)


@lowers("slice_backward")
def slice_backward(b: Builder, gradient: Value, sizes: Any, *where: Any) -> Value:
    return slice_scatter(b, b.ops.full(0, b.dtype, b.shape), gradient, *where)


@lowers("select_backward")
def select_backward(b: Builder, gradient: Value, sizes: Any, dim: int, index: Size) -> Any:
    places = b.iota(b.shape[dim], gradient.rank - dim % len(b.shape))
    chosen = places.eq(from_start(b, index, b.shape[dim]))
    return b.ops.where(chosen, b.ops.unsqueeze(gradient, dim), b.cast(0, b.dtype))
