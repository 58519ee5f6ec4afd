"""Constant, counting and random tensors."""

from typing import Any

from ..._binding.graph import Value
from .registry import Builder, Operand, Size, Unsupported, is_real, lowers

_SIGNIFICANT_BITS = {"bf16": 8, "f16": 11}


@lowers("zeros", "zeros_like", "new_zeros", "zero", "_efficientzerotensor")
@lowers("empty.memory_format", "empty_like", "empty_strided", "empty_permuted")
@lowers("new_empty", "new_empty_strided")
def zeros(b: Builder, *_: Any, **__: Any) -> int:
    return 0


@lowers("ones", "ones_like", "new_ones")
def ones(b: Builder, *_: Any, **__: Any) -> int:
    return 1


@lowers("full", "full_like", "new_full", "fill.Scalar")
def full(b: Builder, *arguments: Any, **_: Any) -> Any:
    return b.fitting(arguments[-1])


@lowers("scalar_tensor", "fill.Tensor")
def converted(b: Builder, *arguments: Any, **_: Any) -> Any:
    return arguments[-1]


@lowers("arange", "arange.start", "arange.start_step")
def arange(b: Builder, *bounds: Operand, **_: Any) -> Value:
    start = bounds[0] if len(bounds) > 1 else 0
    step = bounds[2] if len(bounds) > 2 else 1
    dtype = "f64" if is_real(b.dtype) else "i64"
    counts = b.cast(b.iota(b.shape[0]), dtype)
    steps = counts if step == 1 else counts * b.cast(step, dtype)
    return steps if start == 0 else steps + b.cast(start, dtype)


@lowers("eye", "eye.m")
def eye(b: Builder, *_: Any, **__: Any) -> Value:
    return b.iota(b.shape[0], 1).eq(b.iota(b.shape[1]))


@lowers("tril")
def tril(b: Builder, x: Value, diagonal: Size = 0) -> Any:
    kept = b.iota(x.shape[-1]) - b.iota(x.shape[-2], 1) <= diagonal
    return b.ops.where(kept, x, b.cast(0, b.dtype))


@lowers("triu")
def triu(b: Builder, x: Value, diagonal: Size = 0) -> Any:
    kept = b.iota(x.shape[-1]) - b.iota(x.shape[-2], 1) >= diagonal
    return b.ops.where(kept, x, b.cast(0, b.dtype))


# ---- Random numbers ----


def _key(b: Builder, generator: Any = None) -> Value:
    if generator is not None:
        raise Unsupported("it has a generator of its own")
    return b.random_key()


def _fraction(b: Builder, generator: Any = None) -> Any:
    return b.ops.random_uniform(_key(b, generator), 0, b.shape)


@lowers("rand", "rand_like")
def rand(b: Builder, *_: Any, generator: Any = None, **__: Any) -> Any:
    fraction = _fraction(b, generator)
    if b.dtype == "f64":
        return b.wide(fraction) + b.wide(_fraction(b)) * 2.0**-24
    if b.dtype in _SIGNIFICANT_BITS:  # rounding would reach 1
        steps = 2.0 ** _SIGNIFICANT_BITS[b.dtype]
        return b.ops.floor(fraction * steps) / steps
    return fraction


@lowers("uniform")
def uniform(b: Builder, x: Value, low: float = 0, high: float = 1, *, generator: Any = None) -> Any:
    if low > high:
        raise Unsupported("the range is empty")
    return rand(b, generator=generator) * (high - low) + low


@lowers("randn", "randn_like")
def randn(b: Builder, *_: Any, **__: Any) -> Any:
    return b.ops.random_normal(_key(b), 0, b.shape)


@lowers("normal_functional")
def normal(b: Builder, x: Value, mean: float = 0, std: float = 1, *, generator: Any = None) -> Any:
    return b.wide(b.ops.random_normal(_key(b, generator), 0, b.shape), "f64") * std + mean


@lowers("randint", "randint.low")
def randint(b: Builder, *arguments: Any, **_: Any) -> Any:
    low, high = (0, *arguments[:-1])[-2:]
    b.require(low < high, "the range is empty")
    count: Size = 1
    for size in b.shape:
        count = count * size
    bits = b.ops.random_bits(_key(b), b.ops.reshape(b.iota(count), b.shape))
    return bits % (high - low) + low


@lowers("bernoulli", "bernoulli.p", "bernoulli.Tensor")
def bernoulli(b: Builder, x: Value, p: Operand | None = None, *, generator: Any = None) -> Any:
    chance = b.cast(x if p is None else p, "f32")
    b.refuse_where(~((chance >= 0) & (chance <= 1)), "a probability is not between 0 and 1")
    return _fraction(b, generator) < chance


@lowers("native_dropout")
def dropout(b: Builder, x: Value, rate: float, train: bool | None) -> tuple[Any, Any]:
    if train is False:
        return x, True
    kept = _fraction(b) >= rate
    return dropout_backward(b, x, kept, 0 if rate == 1 else 1 / (1 - rate)), kept


@lowers("native_dropout_backward")
def dropout_backward(b: Builder, gradient: Value, kept: Value, scale: float) -> Value:
    return b.wide(gradient) * b.wide(kept) * scale
