"""Other libraries' arrays and dtypes, where the extension cannot read or make them by itself."""

import sys
from collections.abc import Callable
from typing import Any, cast

import ml_dtypes
import numpy as np

from .._native import Buffer

NUMPY_DTYPES: dict[str, np.dtype[Any]] = {
    "bool": np.dtype(np.bool_),
    "i8": np.dtype(np.int8),
    "i16": np.dtype(np.int16),
    "i32": np.dtype(np.int32),
    "i64": np.dtype(np.int64),
    "u8": np.dtype(np.uint8),
    "u16": np.dtype(np.uint16),
    "u32": np.dtype(np.uint32),
    "u64": np.dtype(np.uint64),
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "f32": np.dtype(np.float32),
    "f64": np.dtype(np.float64),
}
_NAMES = {dtype: name for name, dtype in NUMPY_DTYPES.items()}
_BF16 = NUMPY_DTYPES["bf16"]
_DLPACK_CUDA, _LEGACY_STREAM = 2, 1


def dtype_name(dtype: Any) -> str:
    """Pliant's name for a dtype, given that name or a dtype of NumPy, JAX or PyTorch."""
    if isinstance(dtype, str) and dtype in NUMPY_DTYPES:
        return dtype
    spelled = str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else dtype
    name = _NAMES.get(np.dtype(spelled))
    if name is None:
        raise TypeError(f"Pliant has no dtype {dtype}; it has {', '.join(NUMPY_DTYPES)}")
    return name


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, getattr(torch, "Tensor", ()))


def is_jax(value: object) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(value, getattr(jax, "Array", ()))


def is_array(value: object) -> bool:
    if hasattr(type(value), "__dlpack__") or is_jax(value):
        return True
    if isinstance(value, str | bytes | np.str_ | np.bytes_):
        return False
    try:
        return isinstance(value, np.generic) or memoryview(value) is not None  # type: ignore[arg-type]
    except TypeError:
        return False


def check_subclass(array: Any, name: str) -> None:
    """Refuses a subclass with arithmetic of its own, since a traced function has plain arrays."""
    kind = type(array)
    if isinstance(array, np.ndarray):
        base, hooks = np.ndarray, ["__array_ufunc__", "__array_function__", "__mul__"]
    elif is_torch(array):
        base, hooks = sys.modules["torch"].Tensor, ["__torch_dispatch__"]
    else:
        return
    if any(getattr(kind, hook) is not getattr(base, hook) for hook in hooks):
        raise TypeError(
            f"{name}: a {kind.__name__} has arithmetic of its own, which Pliant would ignore; "
            "convert it to a plain array"
        )


def resolve(array: Any, name: str) -> Any:
    """Returns an array whose memory holds its values, with no lazy negation and no mask."""
    if type(array) is np.ndarray:
        return array
    if is_torch(array):
        check_subclass(array, name)
        return array.resolve_neg() if array.is_neg() else array
    if isinstance(array, np.ndarray) and np.ma.is_masked(array):
        raise TypeError(f"{name}: has masked elements, and Pliant has no masks; call filled()")
    return array


def adapt(value: Any, name: str, stream: int) -> tuple[Any, bool]:
    """A capsule or a buffer for an array, and whether its f16 stands for bf16. An array on the GPU
    is made ready for this CUDA stream."""
    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value)
        if array.dtype == _BF16:
            return array.view(np.float16), True
        if array.dtype.newbyteorder("=") not in _NAMES:
            raise TypeError(f"{name}: Pliant has no dtype {array.dtype}")
        readable = array.astype(array.dtype.newbyteorder("="))  # swapped, or in a packed record
        readable.flags.writeable = False
        return readable, False
    if not hasattr(value, "__dlpack__"):
        raise TypeError(f"{name}: expected an array of a supported dtype, got {type(value)}")
    source = value.detach() if is_torch(value) else value
    try:
        place = source.__dlpack_device__() if hasattr(source, "__dlpack_device__") else (None,)
        order = {"stream": stream or _LEGACY_STREAM} if place[0] == _DLPACK_CUDA else {}
        try:
            return source.__dlpack__(max_version=(1, 0), **order), False
        except TypeError:
            return source.__dlpack__(**order), False
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise TypeError(f"{name}: its memory cannot be read: {error}") from error


def to_numpy(buffer: Buffer) -> np.ndarray[Any, Any]:
    if buffer.dtype == "bf16":
        return np.ndarray(buffer.shape, _BF16, cast(Any, buffer))
    return np.asarray(buffer)


def wrapper_for(library: str, on_gpu: bool = False) -> Callable[[Buffer], Any]:
    """The function that turns a result into an array of "numpy", "torch" or "jax", without a copy.
    NumPy has no GPU arrays, so there the result stays an object with DLPack."""
    wrap: Callable[[Buffer], Any] = to_numpy
    if library == "torch":
        torch = sys.modules["torch"]
        exchanges = hasattr(torch.Tensor, "__dlpack_c_exchange_api__")
        wrap = torch.Tensor if exchanges else torch.from_dlpack
    elif on_gpu:
        wrap = sys.modules["jax"].numpy.from_dlpack if library == "jax" else lambda buffer: buffer
    elif library == "jax":
        device_put = sys.modules["jax"].device_put
        return lambda buffer: device_put(to_numpy(buffer))
    return wrap


def gpu_allocator_for(wrap: Any) -> Callable[[tuple[int, ...], str], tuple[Any, int]] | None:
    """A function that allocates a GPU result of a shape and a dtype, and also gives its address.
    PyTorch's record_stream protects only the memory of PyTorch's own allocator."""
    torch = sys.modules.get("torch")
    if torch is None or wrap not in (torch.Tensor, torch.from_dlpack):
        return None
    dtypes = {name: getattr(torch, dtype.name) for name, dtype in NUMPY_DTYPES.items()}
    device = torch.device("cuda", 0)

    def allocate(shape: tuple[int, ...], dtype: str) -> tuple[Any, int]:
        tensor = torch.empty(shape, dtype=dtypes[dtype], device=device)
        return tensor, tensor.data_ptr()

    return allocate
