"""Arithmetic, comparisons, logic and activations."""

import math
from collections.abc import Callable
from typing import Any

import torch

from ..._binding.graph import Value
from .._errors import DIVISION_BY_ZERO
from .registry import DTYPES, Builder, Operand, Unsupported, is_real, lowers

_LARGEST_UNROLLED_POWER = 4
_OF_ITS_TYPE = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}


def formula(names: str, function: Callable[..., Any]) -> None:
    """Lowers operators whose arguments are all operands. `function` takes Pliant's ops, and then
    the operands in the dtype of the arithmetic."""
    lowers(*names.split())(lambda b, *operands: function(b.ops, *map(b.wide, operands)))


def _op(name: str) -> Callable[..., Any]:
    return lambda ops, *operands: getattr(ops, name)(*operands)


def _silu_backward(ops: Any, gradient: Value, x: Value) -> Any:
    gate = ops.sigmoid(x)
    return gradient * gate * (1 + x * (1 - gate))


_PLIANTS_OWN = "neg abs floor ceil round sqrt rsqrt exp log sin cos tanh erf sigmoid"
_PLIANTS_OWN += " trunc log1p expm1 log2 log10 exp2 tan"
for _name in _PLIANTS_OWN.split():
    formula(_name, _op(_name))
formula("mul.Tensor mul.Scalar", _op("mul"))
formula("div.Tensor div.Scalar", _op("div"))
formula("minimum clamp_max.Tensor", _op("min"))
formula("maximum clamp_min.Tensor", _op("max"))
formula("sign sgn", lambda ops, x: ops.where(x.eq(x), ops.sign(x), 0))
formula("reciprocal", lambda ops, x: 1 / x)
formula("prims::fma", lambda ops, x, y, z: x * y + z)
formula("relu", lambda ops, x: ops.max(x, 0))
formula("silu", lambda ops, x: x * ops.sigmoid(x))
formula("silu_backward", _silu_backward)
formula("sigmoid_backward", lambda ops, gradient, y: gradient * (1 - y) * y)
formula("tanh_backward", lambda ops, gradient, y: gradient * (1 - y * y))
formula("threshold_backward", lambda ops, gradient, x, limit: ops.where(x <= limit, 0, gradient))
formula("bitwise_not", lambda ops, x: ~x)


def _scaled(b: Builder, x: Operand, alpha: Operand) -> Value:
    return b.wide(x) if alpha == 1 else b.wide(x) * b.wide(alpha)


@lowers("add.Tensor", "add.Scalar")
def add(b: Builder, x: Operand, y: Operand, alpha: Operand = 1) -> Value:
    return b.wide(x) + _scaled(b, y, alpha)


@lowers("sub.Tensor", "sub.Scalar")
def sub(b: Builder, x: Operand, y: Operand, alpha: Operand = 1) -> Value:
    return b.wide(x) - _scaled(b, y, alpha)


@lowers("rsub.Tensor", "rsub.Scalar")
def rsub(b: Builder, x: Operand, y: Operand, alpha: Operand = 1) -> Value:
    return sub(b, y, x, alpha)


def _divisor(b: Builder, y: Operand) -> Value:
    wide = b.wide(y)  # a multiple of 256 may wrap to 0
    if not is_real(b.dtype) and (isinstance(y, Value) or y % 256 == 0):
        b.refuse_where(wide.eq(0), DIVISION_BY_ZERO)
    return wide


@lowers("remainder.Tensor", "remainder.Scalar", "remainder.Scalar_Tensor")
def remainder(b: Builder, x: Operand, y: Operand) -> Value:
    return b.wide(x) % _divisor(b, y)


@lowers("fmod.Tensor", "fmod.Scalar")
def fmod(b: Builder, x: Operand, y: Operand) -> Any:
    return b.ops.fmod(b.wide(x), _divisor(b, y))


@lowers("floor_divide", "div.Tensor_mode", "div.Scalar_mode")
def divide(b: Builder, x: Operand, y: Operand, *, rounding_mode: str | None = "floor") -> Any:
    x, y = b.wide(x), _divisor(b, y)
    if rounding_mode == "floor":
        return x // y
    if rounding_mode is None:
        return x / y
    if is_real(b.dtype):
        return b.ops.trunc(b.cast(x / y, b.dtype))
    return (x - b.ops.fmod(x, y)) // y


@lowers("pow.Tensor_Scalar", "pow.Tensor_Tensor", "pow.Scalar")
def power(b: Builder, base: Operand, exponent: Operand) -> Any:
    x = b.wide(base)
    if not isinstance(exponent, Value) and (exponent >= 0 or is_real(b.dtype)):
        if abs(exponent) == 0.5:
            return b.ops.sqrt(x) if exponent > 0 else b.ops.rsqrt(x)
        largest = _LARGEST_UNROLLED_POWER if is_real(b.dtype) else 64
        if abs(exponent) <= largest and exponent == int(exponent):
            product = math.prod([x] * abs(int(exponent)), start=b.wide(1))
            return product if exponent >= 0 else 1 / product
    if not is_real(b.dtype):
        raise Unsupported("an integer's exponent is not a constant from 0 to 64")
    return b.ops.pow(x, b.wide(exponent))


@lowers("clamp.Tensor")
def clamp(b: Builder, x: Value, low: Operand | None = None, high: Operand | None = None) -> Value:
    x = b.wide(x) if low is None else b.ops.max(b.wide(x), b.wide(low))
    return x if high is None else b.ops.min(x, b.wide(high))


@lowers("clamp", "clamp_min")
def clamp_to_numbers(b: Builder, x: Value, *bounds: Operand | None) -> Value:
    return clamp(b, x, *(None if bound is None else b.fitting(bound) for bound in bounds))


@lowers("clamp_max")
def clamp_max(b: Builder, x: Value, high: Operand) -> Value:
    return clamp_to_numbers(b, x, None, high)


@lowers("where.self")
def where(b: Builder, condition: Value, x: Operand, y: Operand) -> Any:
    return b.ops.where(b.cast(condition, "bool"), b.cast(x, b.dtype), b.cast(y, b.dtype))


@lowers("masked_fill.Scalar", "masked_fill.Tensor")
def masked_fill(b: Builder, x: Value, mask: Value, fill: Operand) -> Any:
    return where(b, mask, b.fitting(fill), x)


# ---- GELU ----

_ROOT_2_OVER_PI = math.sqrt(2 / math.pi)
_CUBIC = 0.044715


def _normal_cdf(ops: Any, x: Value, approximate: str) -> Any:
    if approximate == "tanh":
        return 0.5 * (1 + ops.tanh(_ROOT_2_OVER_PI * (x + _CUBIC * (x * x * x))))
    return 0.5 * (1 + ops.erf(x * math.sqrt(0.5)))


@lowers("gelu")
def gelu(b: Builder, x: Value, *, approximate: str = "none") -> Any:
    return b.wide(x) * _normal_cdf(b.ops, b.wide(x), approximate)


@lowers("gelu_backward")
def gelu_backward(b: Builder, gradient: Value, x: Value, *, approximate: str = "none") -> Any:
    x = b.wide(x)
    cdf = _normal_cdf(b.ops, x, approximate)
    if approximate == "tanh":
        density = 2 * cdf * (1 - cdf) * (_ROOT_2_OVER_PI * (1 + 3 * _CUBIC * (x * x)))
    else:
        density = b.ops.exp(-0.5 * (x * x)) * (_ROOT_2_OVER_PI / 2)
    return b.wide(gradient) * (cdf + x * density)


# ---- Comparisons and logic ----


def _comparison(name: str) -> Callable[..., Any]:
    def compare(b: Builder, x: Value, y: Operand) -> Any:
        common = torch.result_type(*(_OF_ITS_TYPE.get(type(x), x) for x in b.examples))
        return b.graph.op(name, b.cast(x, DTYPES[common]), b.cast(y, DTYPES[common]))

    return compare


def _logic(name: str) -> Callable[..., Any]:
    return lambda b, x, y: b.graph.op(name, b.cast(x, b.dtype), b.cast(y, b.dtype))


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    lowers(f"{_name}.Tensor", f"{_name}.Scalar")(_comparison(_name))
for _name in ("and", "or", "xor"):
    lowers(f"logical_{_name}", f"bitwise_{_name}.Tensor", f"bitwise_{_name}.Scalar")(_logic(_name))


@lowers("logical_not")
def logical_not(b: Builder, x: Value) -> Value:
    return ~b.cast(x, "bool")


@lowers("isnan")
def isnan(b: Builder, x: Value) -> Any:
    return b.ops.isnan(x)


@lowers("isinf")
def isinf(b: Builder, x: Value) -> Any:
    return b.ops.isinf(x)
