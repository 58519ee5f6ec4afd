"""Primitives that work element by element."""

import functools
import math
from collections.abc import Callable
from typing import Any

from jax import lax

from ..._binding.graph import Value
from .builder import Builder, lowering

_SAME_NAME = (
    "abs acos acosh add and asin asinh atan atan2 atanh cbrt ceil clz cos cosh digamma eq erf erfc "
    "exp exp2 expm1 floor ge gt le lgamma log log1p log2 lt max min ne neg nextafter not or pow "
    "rsqrt shift_left shift_right_arithmetic shift_right_logical sign sin sinh sqrt sub tan tanh "
    "xor"
)
_RENAMED = {
    "add_any": "add",
    "erf_inv": "erfinv",
    "is_finite": "isfinite",
    "logistic": "sigmoid",
    "population_count": "popcount",
}


def _apply(name: str, b: Builder, *operands: Value) -> Any:
    return b.graph.op(name, *operands)


for _theirs, _ours in ({name: name for name in _SAME_NAME.split()} | _RENAMED).items():
    lowering(_theirs)(functools.partial(_apply, _ours))


def is_real(x: Value) -> bool:
    return "f" in x.dtype


def widened(b: Builder, x: Value) -> Value:
    """For a formula whose 16-bit result is rounded once."""
    return b.graph.value("cast", x, "f32") if x.dtype in ("f16", "bf16") else x


def _formula(name: str, function: Callable[..., Value]) -> None:
    lowering(name)(lambda b, *operands: function(b.ops, *(widened(b, x) for x in operands)))


_formula("square", lambda ops, x: x * x)
_formula("one_minus_square", lambda ops, x: (1 + x) * (1 - x))
_formula("fmuladd", lambda ops, x, y, z: x * y + z)
_formula("log2p1", lambda ops, x: ops.log1p(x) / math.log(2))
_formula("exp2m1", lambda ops, x: ops.expm1(x * math.log(2)))
_formula("clamp", lambda ops, low, x, high: ops.min(ops.max(x, low), high))


@lowering("sinpi")
def _sinpi(b: Builder, x: Value) -> Any:
    x = widened(b, x)
    whole = b.ops.round(x)  # taken off first, so that each integer gives exactly 0
    return b.ops.sin((x - whole) * math.pi) * (1 - 2 * (whole % 2))


@lowering("cospi")
def _cospi(b: Builder, x: Value) -> Any:
    x = widened(b, x)
    whole = b.ops.round(x)
    return b.ops.sin((0.5 - abs(x - whole)) * math.pi) * (1 - 2 * (whole % 2))


@lowering("polynomial")
def _polynomial(b: Builder, x: Value, *coefficients: Value) -> Any:
    terms = [widened(b, c) for c in reversed(coefficients)]
    return b.ops.expand(functools.reduce(lambda total, c: total * x + c, terms), b.shape)


@lowering("mul")
def _mul(b: Builder, x: Value, y: Value, *, out_dtype: Any = None) -> Value:
    return x * y if out_dtype is None else b.ops.cast(x, b.dtype) * b.ops.cast(y, b.dtype)


def _remainder(b: Builder, x: Value, y: Value) -> Any:
    """It has the sign of x. XLA defines x % 0 as x."""
    rest = x % y
    return b.ops.where(y.eq(0), x, b.ops.where(rest.ne(0) & ((x < 0) ^ (y < 0)), rest - y, rest))


@lowering("rem")
def _rem(b: Builder, x: Value, y: Value) -> Any:
    return b.ops.fmod(x, y) if is_real(x) else _remainder(b, x, y)


@lowering("div")
def _div(b: Builder, x: Value, y: Value) -> Any:
    if is_real(x):
        return x / y
    rounded_down = (x % y).ne(0) & ((x < 0) ^ (y < 0))
    return b.ops.where(y.eq(0), b.number(-1, x.dtype), x // y + b.ops.cast(rounded_down, x.dtype))


@lowering("integer_pow")
def _integer_pow(b: Builder, x: Value, *, y: Any) -> Any:
    exponent, square, factors = abs(int(y)), widened(b, x), []
    while exponent:
        factors += [square] * (exponent & 1)
        square, exponent = square * square, exponent >> 1
    if not factors:
        return b.ops.full(1, b.dtype, b.shape)
    power = functools.reduce(b.ops.mul, factors)
    return 1 / power if y < 0 else power


@lowering("round")
def _round(b: Builder, x: Value, *, rounding_method: Any) -> Any:
    to_even = rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN
    return b.ops.round(x) if to_even else b.ops.round_away(x)


@lowering("select_n")
def _select_n(b: Builder, which: Value, *cases: Value) -> Any:
    chosen = cases[0]
    for number, case in enumerate(cases[1:], 1):
        chosen = b.ops.where(which if which.dtype == "bool" else which >= number, case, chosen)
    return chosen


@lowering("convert_element_type")
def _convert(b: Builder, x: Value) -> Any:
    return b.ops.cast(x, b.dtype)


def _width(dtype: str) -> int:
    return int(dtype.lstrip("biuf"))


@lowering("bitcast_convert_type")
def _bitcast(b: Builder, x: Value) -> Any:
    """Between two widths, a last axis holds the narrow parts, the least significant first."""
    old, new = _width(x.dtype), _width(b.dtype)
    if old == new:
        return b.ops.bitcast(x, b.dtype)
    wide = f"u{max(old, new)}"
    shifts = b.ops.cast(b.ops.arange(0, max(old, new) // min(old, new)) * min(old, new), wide)
    bits = b.ops.cast(b.ops.bitcast(x, f"u{old}"), wide)
    if old > new:
        bits = b.ops.shift_right_logical(b.ops.unsqueeze(bits, -1), shifts)
    else:
        bits = b.ops.sum(b.ops.shift_left(bits, shifts), -1)
    return b.ops.bitcast(b.ops.cast(bits, f"u{new}"), b.dtype)


def _total_order(b: Builder, x: Value) -> Value:
    """Integers that order floats as XLA does: -NaN, -inf, ..., -0, 0, ..., inf, NaN."""
    if not is_real(x):
        return x
    bits = b.graph.value("bitcast", x, f"i{_width(x.dtype)}")
    return b.graph.value("where", bits < 0, bits ^ (2 ** (_width(x.dtype) - 1) - 1), bits)


def _compare_totally(name: str, b: Builder, x: Value, y: Value) -> Any:
    return b.graph.op(name, _total_order(b, x), _total_order(b, y))


for _name in "eq", "le", "lt":
    lowering(f"{_name}_to")(functools.partial(_compare_totally, _name))


@lowering("reduce_precision")
def _reduce_precision(b: Builder, x: Value, *, exponent_bits: int, mantissa_bits: int) -> Any:
    """jax.checkpoint asks for a value's own precision, only so that XLA rounds it."""
    own = {"f16": (5, 10), "bf16": (8, 7), "f32": (8, 23), "f64": (11, 52)}[x.dtype]
    if exponent_bits >= own[0] and mantissa_bits >= own[1]:
        return x
    dtype, y = f"u{_width(x.dtype)}", x
    if (dropped := own[1] - mantissa_bits) > 0:  # to nearest, and ties to even
        bits = b.ops.bitcast(x, dtype)
        bits = bits + (b.ops.shift_right_logical(bits, dropped) & 1) + (2 ** (dropped - 1) - 1)
        y = b.ops.bitcast(bits & -(2**dropped), x.dtype)
    if exponent_bits < own[0]:  # there are no subnormal numbers
        bias = 2 ** (exponent_bits - 1) - 1
        y = b.ops.where(abs(y) >= 2.0 ** (bias + 1), y * math.inf, y)
        y = b.ops.where(abs(y) < 2.0 ** (1 - bias), y * 0, y)
    return b.ops.where(b.ops.isnan(x), x, y)
