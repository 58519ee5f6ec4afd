"""Padding batches to a few sizes, for steps that are compiled per shape."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from .._binding.c import check, ffi, last_error, lib
from .._calls.store import adopted, tensor_of
from .._errors import ArgumentError
from .._native import Buffer


def choose_buckets(lengths: Iterable[int], limit: int) -> list[int]:
    """The `limit` or fewer sizes, ascending, that pad these lengths least in total."""
    given = [int(length) for length in lengths]
    buckets, count = ffi.new("int64_t[]", max(limit, 1)), ffi.new("int *")
    check(lib.pli_choose_buckets(len(given), given, limit, buckets, count))
    return list(buckets[0 : count[0]])


def bucket_for(buckets: Sequence[int], length: int) -> int:
    """The smallest of the buckets that holds `length`."""
    found: int = lib.pli_bucket_for(len(buckets), list(buckets), length)
    if found < 0:
        raise last_error()
    return found


def _pad(pad: Any, sizes: Sequence[int | None], rank: int, fill: float) -> tuple[Any, Any]:
    if len(sizes) > rank:
        raise ArgumentError(f"{len(sizes)} sizes were given for rank {rank}")
    given = [lib.PLI_KEEP_SIZE if size is None else size for size in sizes]
    padded, mask = ffi.new("pli_tensor *"), ffi.new("pli_tensor *")
    check(pad(given + [lib.PLI_KEEP_SIZE] * (rank - len(sizes)), fill, padded, mask))
    return adopted(padded), adopted(mask)


def pad_to(x: Any, sizes: Sequence[int | None], fill: float = 0) -> tuple[Any, Any]:
    """x with the end of each leading axis padded to its size (None keeps it), and a mask over the
    padded axes that is true where x was. Both are NumPy arrays."""
    buffer = Buffer(x, "x")
    return _pad(
        lambda *rest: lib.pli_pad_tensor(tensor_of(buffer), *rest), sizes, len(buffer.shape), fill
    )


def pad_records(
    records: Sequence[Any], sizes: Sequence[int | None], fill: float = 0
) -> tuple[Any, Any]:
    """As `pad_to`, for arrays of different shapes, stacked along a new first axis of size
    sizes[0]."""
    buffers = [Buffer(record, f"records[{i}]") for i, record in enumerate(records)]
    tensors = [tensor_of(buffer)[0] for buffer in buffers]
    rank = 1 + max((len(buffer.shape) for buffer in buffers), default=0)
    return _pad(lambda *rest: lib.pli_pad_records(len(tensors), tensors, *rest), sizes, rank, fill)
