"""Store: named tensors that Pliant keeps, in whichever layout its kernels read fastest."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import _native
from .._binding.c import address, check, choice, decode, dtype_code, encode, ffi, lib, own, sized
from .._binding.formats import compute_code, compute_name, quantizations
from .._binding.graph import type_text
from .._binding.interop import dtype_name, to_numpy
from .._errors import ArgumentError, TracingError
from .._tracing.array import Array
from .._tracing.trace import Trace, active
from .call import Resource

Path = str | os.PathLike[str]

_numbers = itertools.count(1)


def tensor_of(buffer: _native.Buffer) -> Any:
    """A pli_tensor that is valid as long as the buffer is."""
    return ffi.cast("pli_tensor *", buffer.tensor_address)


def adopted(tensor: Any) -> Any:
    """A NumPy array that takes over a tensor from the library."""
    return to_numpy(_native.adopt(address(tensor)))


def path_of(path: Path) -> bytes:
    return encode(os.fspath(path))


def write_tensors(path: Path, arrays: Mapping[str, Any]) -> None:
    names = [ffi.new("char[]", encode(name)) for name in arrays]
    buffers = [_native.Buffer(array, name) for name, array in arrays.items()]
    tensors = [tensor_of(buffer)[0] for buffer in buffers]
    check(lib.pli_tensor_file_write(path_of(path), len(names), names, tensors))


def _weight_options(quantization: str, output_axis: int, compute: str) -> Any:
    return sized(
        "pli_weight_options",
        quantization=choice("quantization", quantization, quantizations()),
        output_axis=output_axis,
        compute=compute_code(compute),
    )


@dataclass(frozen=True)
class StoredTensor:
    dtype: str  # as functions see it
    shape: tuple[int, ...]
    nbytes: int
    quantization: str | None = None  # such as "int4" or "Q4_K"; the rest is None if this is
    output_axis: int | None = None
    compute: str | None = None


class Store(Mapping[str, Any], Resource):
    """Weights, caches and counters that stay inside Pliant. A matrix that programs only multiply by
    or gather from is repacked in place, which makes a product with few rows faster.

    Outside a traced function, reading a name gives a NumPy copy and setting one copies an array in.
    Inside, reading gives an Array, and writing to that updates the store at each call.
    """

    __hash__ = object.__hash__
    __eq__ = object.__eq__

    def __init__(self, tensors: Mapping[str, Any] | None = None, *, dtype: Any = None) -> None:
        self._pointer = own(lib.pli_store_new(), lib.pli_store_free)
        self._prefix = f"store{next(_numbers)}/"  # a program finds state in all its stores by name
        for name, array in (tensors or {}).items():
            self.set(name, array, dtype=dtype)

    @classmethod
    def _viewing(cls, pointer: Any, owner: object) -> Store:
        store = cls.__new__(cls)
        store._pointer, store._prefix = ffi.gc(pointer, lambda _: owner), ""
        return store

    @classmethod
    def load(cls, path: Path, *, dtype: Any = None) -> Store:
        """The tensors of a safetensors file."""
        store, view = cls(), ffi.new("pli_tensor *")
        with own(lib.pli_tensor_file_open(path_of(path)), lib.pli_tensor_file_free) as file:
            for index in range(lib.pli_tensor_file_count(file)):
                name = lib.pli_tensor_file_name(file, index)
                check(lib.pli_tensor_file_get(file, name, view))
                store._put(decode(name), view, dtype)
                lib.pli_tensor_file_evict(file, name)
        return store

    def save(self, path: Path) -> None:
        """Writes a safetensors file, whole or not at all. A quantised matrix is written as f32."""
        write_tensors(path, {name: self._copy(name) for name in self})

    def _key(self, name: str) -> bytes:
        return encode(self._prefix + name)

    def _put(self, name: str, tensor: Any, dtype: Any) -> None:
        code = 0 if dtype is None else dtype_code(dtype_name(dtype))
        check(lib.pli_store_set(self._pointer, self._key(name), tensor, code))

    def set(self, name: str, array: Any, *, dtype: Any = None) -> None:
        buffer = _native.Buffer(array, name)
        self._put(name, tensor_of(buffer), dtype)

    def quantize(
        self,
        name: str,
        weight: Any,
        quantization: str,
        *,
        output_axis: int = 0,
        compute: str = "auto",
    ) -> None:
        """Keeps a matrix as "int8" or "int4", which functions see as f32 with the rounded values.
        Its outputs are along axis 0 in `x @ weight.T`, and along axis 1 in `x @ weight`. The
        activations that meet it are rounded to int8, unless `compute` is "f32"."""
        buffer = _native.Buffer(weight, name)
        options = _weight_options(quantization, output_axis, compute)
        check(lib.pli_store_quantize(self._pointer, self._key(name), tensor_of(buffer), options))

    def set_int8(self, name: str, weight: Any, *, output_axis: int = 0) -> None:
        """The same as `quantize` to "int8", with a `compute` of "f32"."""
        self.quantize(name, weight, "int8", output_axis=output_axis, compute="f32")

    def set_blocks(
        self,
        name: str,
        blocks: Any,
        shape: Sequence[int],
        quantization: str,
        *,
        output_axis: int = 0,
        compute: str = "auto",
    ) -> None:
        """Keeps a matrix of a GGUF type, such as "Q4_K", with its exact values. `blocks` has its
        bytes as they are in such a file, one output after another."""
        if len(shape) != 2:
            raise ArgumentError(f"{name}: expected the shape of a matrix, got {tuple(shape)}")
        options = _weight_options(quantization, output_axis, compute)
        data = ffi.from_buffer(np.ascontiguousarray(memoryview(blocks)))
        key, sizes = self._key(name), list(shape)
        check(lib.pli_store_set_blocks(self._pointer, key, sizes, data, len(data), options))

    def describe(self, name: str) -> StoredTensor:
        """What the store holds under a name, without copying it."""
        if name not in self:
            raise KeyError(name)
        info = sized("pli_weight_info")
        check(lib.pli_store_get_weight_info(self._pointer, self._key(name), info))
        dtype, shape = self._dtype_and_shape(name)
        if not info.quantization:
            return StoredTensor(dtype, shape, info.bytes)
        quantization = decode(lib.pli_quantization_name(info.quantization))
        compute = compute_name(info.compute)
        return StoredTensor(dtype, shape, info.bytes, quantization, info.output_axis, compute)

    def zeros(self, name: str, shape: Sequence[int], dtype: Any = "f32") -> None:
        code = dtype_code(dtype_name(dtype))
        check(lib.pli_store_zeros(self._pointer, self._key(name), code, len(shape), list(shape)))

    def __setitem__(self, name: str, array: Any) -> None:
        if active():
            self[name][...] = array
        else:
            self.set(name, array)

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(name)
        trace = active()
        return self._state(trace, name) if trace else self._copy(name)

    def _copy(self, name: str) -> Any:
        copy = ffi.new("pli_tensor *")
        check(lib.pli_store_get(self._pointer, self._key(name), copy))
        return adopted(copy)

    def _dtype_and_shape(self, name: str) -> tuple[str, tuple[int, ...]]:
        found = ffi.new("pli_tensor *")
        check(lib.pli_store_describe(self._pointer, self._key(name), found))
        return decode(lib.pli_dtype_name(found.dtype)), tuple(found.shape[0 : found.rank])

    def _type(self, name: str) -> str:
        return type_text(*self._dtype_and_shape(name))

    def _state(self, trace: Trace, name: str) -> Array:
        key, kind = self._prefix + name, self._type(name)
        if (self, name) not in trace.memo:
            if not self._prefix and trace.memo.setdefault(Store, self) is not self:
                raise TracingError("a function can read the store of only one TrainState")
            state = trace.use_store(self._pointer, key, kind)
            array = trace.memo[self, name] = Array(trace, state, outermost=True)
            array.name = name
            trace.assume(f"{name!r} is {kind}", lambda _: self._type(name) == kind)

            def assign() -> None:
                if array.value is not state:
                    trace.writes_state = True
                    trace.op("assign", state, array.value)

            trace.finishers.append(assign)
        found: Array = trace.memo[self, name]
        return found

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and bool(lib.pli_store_has(self._pointer, self._key(name)))

    def __iter__(self) -> Iterator[str]:
        names = (decode(lib.pli_store_name(self._pointer, i)) for i in range(len(self)))
        return (name.removeprefix(self._prefix) for name in names)

    def __len__(self) -> int:
        return int(lib.pli_store_count(self._pointer))

    @property
    def nbytes(self) -> int:
        return int(lib.pli_store_bytes(self._pointer))

    def __repr__(self) -> str:
        return f"<pliant.Store of {len(self)} tensors, {self.nbytes} bytes>"
