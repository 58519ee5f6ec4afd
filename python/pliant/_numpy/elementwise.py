"""NumPy's elementwise functions. On numbers alone they give a number."""

from __future__ import annotations

import builtins
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._binding.graph import INT64_MAX, INT64_MIN, Value
from .._binding.interop import dtype_name
from .._tracing.array import REALS, Array, Scalar, is_number
from .._tracing.numbers import LIMITS, check_fits, refuse_unless
from .._tracing.operands import (
    apply,
    asarray,
    broadcastable,
    plain,
    promoted,
    scalar_value,
    value_of,
    within_64_bits,
)
from .._tracing.selection import Selection, keeping_selections
from .._tracing.trace import Example, Trace, current, user_line

_GIVE_REALS = {"div", "pow", "sqrt", "rsqrt", "exp", "log", "sin", "cos", "tanh", "erf", "sigmoid"}
_GIVE_REALS |= {"tan", "sinh", "cosh", "exp2", "log2", "log10", "log1p", "expm1", "logaddexp"}
_GIVE_REALS |= {"asin", "acos", "atan", "atan2", "asinh", "acosh", "atanh", "cbrt", "nextafter"}
_GIVE_REALS |= {"erfc", "lgamma"}

# What each op does to the example call's numbers, and how to write it.
_ON_NUMBERS: dict[str, tuple[Callable[..., Any], str]] = {
    "add": (np.add, "{} + {}"),
    "sub": (np.subtract, "{} - {}"),
    "mul": (np.multiply, "{} * {}"),
    "div": (np.divide, "{} / {}"),
    "floor_div": (np.floor_divide, "{} // {}"),
    "mod": (np.remainder, "{} % {}"),
    "pow": (np.float_power, "{} ** {}"),
    "eq": (np.equal, "{} == {}"),
    "ne": (np.not_equal, "{} != {}"),
    "lt": (np.less, "{} < {}"),
    "le": (np.less_equal, "{} <= {}"),
    "gt": (np.greater, "{} > {}"),
    "ge": (np.greater_equal, "{} >= {}"),
    "and": (np.bitwise_and, "{} & {}"),
    "or": (np.bitwise_or, "{} | {}"),
    "xor": (np.bitwise_xor, "{} ^ {}"),
    "not": (np.invert, "~{}"),
    "neg": (np.negative, "-{}"),
    "min": (np.minimum, "min({}, {})"),
    "max": (np.maximum, "max({}, {})"),
    "where": (np.where, "where({}, {}, {})"),
    "erf": (math.erf, "erf({})"),
    "erfc": (math.erfc, "erfc({})"),
    "lgamma": (lambda x: math.inf if x <= 0 and x % 1 == 0 else math.lgamma(x), "lgamma({})"),
    "rsqrt": (lambda x: 1 / np.sqrt(x), "rsqrt({})"),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), "sigmoid({})"),
}
_LONGEST_TEXT = 200


def _on_numbers(trace: Trace, op: str, numbers: Sequence[Any]) -> Any:
    function, form = _ON_NUMBERS.get(op) or (
        getattr(np, op),
        f"{op}({', '.join(['{}'] * len(numbers))})",
    )
    if op in _GIVE_REALS or any(isinstance(x, float) for x in numbers):
        numbers = [within_64_bits(x) for x in numbers]
    values = [scalar_value(trace, x) for x in numbers]
    if op in _GIVE_REALS or any(x.dtype in REALS for x in values):
        first = int(op == "where")
        values[first:] = [trace.op("cast", x, "f64") for x in values[first:]]
    result = trace.op(op, *values)
    if result.constant is not None:
        return bool(result.constant) if result.dtype == "bool" else result.constant
    known: list[tuple[Example | None, Any]] = [(None, None)]  # else shared parts are redone

    def compute(example: Example) -> Any:
        latest, found = known[0]
        if latest is not example:
            items = [x.evaluate(example) if isinstance(x, Scalar) else x for x in numbers]
            if result.dtype != "bool":
                items = [x + 0 if isinstance(x, bool) else x for x in items]
            with np.errstate(all="ignore"):
                found = None if None in items else function(*items)
            known[0] = example, found
        return found

    texts = [x.text if isinstance(x, Scalar) else repr(x) for x in numbers]
    text = form.format(*(f"({t})" if " " in t and result.dtype != "bool" else t for t in texts))
    if result.size_text is not None and result.dtype != "bool":
        text = result.size_text
    return Scalar(trace, result, text[:_LONGEST_TEXT], compute)


@keeping_selections
def elementwise(op: str, *operands: Any) -> Array:
    trace, items = current(), [plain(x) for x in operands]
    if all(map(is_number, items)):
        result: Array = _on_numbers(trace, op, items)
        return result
    return apply(op, *broadcastable(trace, promoted(trace, items, op != "div")))


def _comparison(op: str) -> Callable[[Any, Any], Array]:
    """An integer is compared by its value, whatever the other side's dtype can hold."""

    @keeping_selections
    def compare(a: Any, b: Any) -> Array:
        items = [x if is_number(x) else asarray(x) for x in map(plain, (a, b))]
        integers = [x for x in items if not is_number(x) and x.value.dtype in LIMITS]
        if any(x.value.dtype == "u64" for x in integers) and not any(map(is_real, items)):
            return _compare_with_u64(op, *items)
        if any(type(x) is int and not INT64_MIN <= x <= INT64_MAX for x in items):
            beyond = [type(x) is int and abs(x) > 2**62 for x in items]
            if not any(map(is_real, items)):
                items = [
                    math.inf * (1 if x > 0 else -1) if far else x
                    for x, far in zip(items, beyond, strict=True)
                ]
        if integers and any(map(is_real, items)):
            items = [asarray(x, "f64") for x in items]
        elif integers and not all(_fits(x, integers[0].value.dtype) for x in items):
            items = [x if is_number(x) else asarray(x, "i64") for x in items]
        return elementwise(op, *items)

    return compare


def _fits(x: Any, dtype: str) -> bool:
    if is_number(x):
        return not isinstance(x, Scalar) and LIMITS[dtype][0] <= x <= LIMITS[dtype][1]
    return x.value.dtype in ("bool", dtype)


def _compare_with_u64(op: str, a: Any, b: Any) -> Array:
    """No dtype holds both sides, so they are compared by range, and within one range by bits."""

    def split(x: Any) -> tuple[Any, Array]:
        if type(x) is int:
            return asarray((x >= 2**64) - (x < 0)), asarray(x % 2**64, "u64")
        array = Array(x.trace, x.value) if isinstance(x, Scalar) else asarray(x)
        return -asarray(array < 0 if array.dtype.kind == "i" else 0, "i64"), asarray(array, "u64")

    ranges, bits = zip(split(a), split(b), strict=True)
    return where(elementwise("eq", *ranges), elementwise(op, *bits), elementwise(op, *ranges))


def _unary(op: str) -> Callable[[Any], Array]:
    return lambda x: elementwise(op, x)


def _binary(op: str) -> Callable[[Any, Any], Array]:
    return lambda a, b: elementwise(op, a, b)


def _arithmetic(op: str, on_bools: str) -> Callable[[Any, Any], Array]:
    def function(a: Any, b: Any) -> Array:
        is_logical = not (is_number(a) and is_number(b)) and _is_bool(a) and _is_bool(b)
        return elementwise(on_bools if is_logical else op, a, b)

    return function


def _is_bool(x: Any) -> bool:
    return isinstance(x, bool) if is_number(x) else asarray(x).dtype == np.bool_


def is_real(x: Any) -> bool:
    return isinstance(x, float) if is_number(x) else dtype_name(asarray(x).dtype) in REALS


def _truth(x: Any) -> Any:
    return x if _is_bool(x) else not_equal(x, 0)


negative, abs, sign, invert = map(_unary, ("neg", "abs", "sign", "not"))
floor, ceil, sqrt, rsqrt = map(_unary, ("floor", "ceil", "sqrt", "rsqrt"))
exp, log, sin, cos = map(_unary, ("exp", "log", "sin", "cos"))
tanh, erf, sigmoid = map(_unary, ("tanh", "erf", "sigmoid"))
arcsin, arccos, arctan, cbrt = map(_unary, ("asin", "acos", "atan", "cbrt"))
arcsinh, arccosh, arctanh = map(_unary, ("asinh", "acosh", "atanh"))
erfc, lgamma = map(_unary, ("erfc", "lgamma"))
arctan2, nextafter, fmod = map(_binary, ("atan2", "nextafter", "fmod"))
add, multiply = _arithmetic("add", "or"), _arithmetic("mul", "and")
minimum, maximum = _arithmetic("min", "and"), _arithmetic("max", "or")
subtract, divide, floor_divide, remainder = map(_binary, ("sub", "div", "floor_div", "mod"))
equal, not_equal, less, less_equal = map(_comparison, ("eq", "ne", "lt", "le"))
greater, greater_equal = map(_comparison, ("gt", "ge"))
bitwise_and, bitwise_or, bitwise_xor = map(_binary, ("and", "or", "xor"))


def _check_power(base: Any, exponent: Any) -> None:
    """Where Python has no float for an answer."""
    if (exponent >= 0) is not True:
        refuse_unless(
            logical_not((base == 0) & (exponent < 0)), ZeroDivisionError, "a negative power of zero"
        )
    if (exponent % 1 == 0) is not True and (base >= 0) is not True:
        refuse_unless(
            logical_not((base < 0) & (exponent % 1 > 0)), ValueError, "a power is complex"
        )


@keeping_selections
def _shifted(op: str, x: Any, count: Any) -> Array:
    if is_real(x) or is_real(count):
        raise TypeError(f"{user_line()}: only integers can be shifted, and only by integers")
    trace = current()
    values = promoted(trace, [asarray(x) if is_number(x) and is_number(count) else x, count])
    is_unsigned = any(value.dtype[0] == "u" for value in values)
    name = "shift_right_logical" if is_unsigned and op != "shift_left" else op
    return apply(name, *broadcastable(trace, values))


def left_shift(x: Any, count: Any) -> Array:
    return _shifted("shift_left", x, count)


def right_shift(x: Any, count: Any) -> Array:
    return _shifted("shift_right_arithmetic", x, count)


def shift_left(x: Array, bits: Any) -> Any:
    """The operator, which on numbers alone follows Python."""
    if is_number(x) and is_number(bits):
        return x * (1 << operator.index(bits))
    return left_shift(x, bits)


def shift_right(x: Array, bits: Any) -> Any:
    if is_number(x) and is_number(bits):
        return x // (1 << operator.index(bits))
    return right_shift(x, bits)


def bitwise_count(x: Any) -> Array:
    """How many bits of the absolute value are set."""
    return asarray(apply("popcount", value_of(abs(asarray(x)))), "u8")


@keeping_selections
def power(base: Any, exponent: Any) -> Array:
    base, exponent = plain(base), plain(exponent)
    if is_real(base) or is_real(exponent):
        if is_number(base) and is_number(exponent):
            _check_power(base, exponent)
        return elementwise("pow", base, exponent)
    if not is_number(exponent):  # an exponent has 63 bits
        bits = asarray(exponent)
        base = add(base, bits * 0)
        result: Array = base * 0 + 1
        current().op("check", bits.value, 0, 2**63 - 1, "an integer's exponent")
        for _ in range(63):
            result = where(bits % 2 == 1, multiply(result, base), result)
            base, bits = multiply(base, base), bits // 2
        return result
    count = int(exponent)
    check_fits(
        current(), count, "i64" if is_number(base) or _is_bool(base) else value_of(base).dtype
    )
    if count < 0:
        if not is_number(base):
            raise ValueError(f"{user_line()}: integers have no negative powers; convert to floats")
        return power(base, float(count))
    if count < 2:
        return add(multiply(base, count), 1 - count)
    half = power(base, count // 2)
    return half * half * base if count % 2 else half * half


@keeping_selections
def where(condition: Any, a: Any, b: Any) -> Array:
    """`a` where the condition holds, and `b` elsewhere."""
    trace, items = current(), [_truth(plain(condition)), plain(a), plain(b)]
    if all(map(is_number, items)):
        return elementwise("where", *items)
    values = promoted(trace, items[:1]) + promoted(trace, items[1:])
    return apply("where", *broadcastable(trace, values))


def logical_and(a: Any, b: Any) -> Array:
    return bitwise_and(_truth(a), _truth(b))


def logical_or(a: Any, b: Any) -> Array:
    return bitwise_or(_truth(a), _truth(b))


def logical_xor(a: Any, b: Any) -> Array:
    return bitwise_xor(_truth(a), _truth(b))


def logical_not(x: Any) -> Array:
    return equal(x, False)


def round(x: Any, decimals: int = 0) -> Array:
    """Halves go to the even neighbour."""
    if not decimals or (decimals > 0 and not is_real(x)):
        return elementwise("round", x)
    if not (is_real(x) or is_number(x)):
        return asarray(round(asarray(x, "f64"), decimals), asarray(x).dtype)
    if decimals < 0:
        return elementwise("round", divide(x, 10.0**-decimals)) * 10.0**-decimals
    return elementwise("round", multiply(x, 10.0**decimals)) / 10.0**decimals


def trunc(x: Any) -> Array:
    return elementwise("trunc", x)


def _bounded(extreme: Any, number: Any, limit: int) -> Any:
    if isinstance(number, Scalar):
        return elementwise(extreme.__name__, number, limit)
    return extreme(number, limit)


def clip(x: Any, min: Any = None, max: Any = None) -> Array:
    x, min, max = map(plain, (x, min, max))
    if not is_number(x) and (limits := LIMITS.get(dtype_name(asarray(x).dtype))):
        # A bound that no element can pass has no effect, even if the dtype cannot hold it.
        min = _bounded(builtins.max, min, limits[0]) if isinstance(min, int) else min
        max = _bounded(builtins.min, max, limits[1]) if isinstance(max, int) else max
    x = x if min is None else maximum(x, min)
    return copy(x) if max is None else minimum(x, max)


def square(x: Any) -> Array:
    return multiply(x, x)


def reciprocal(x: Any) -> Array:
    if not (is_real(x) or is_number(x)):
        raise TypeError(f"{user_line()}: NumPy truncates the reciprocal of an integer; write 1 / x")
    return divide(1, x)


def tan(x: Any) -> Array:
    return elementwise("tan", x)


def sinh(x: Any) -> Array:
    return elementwise("sinh", x)


def cosh(x: Any) -> Array:
    return elementwise("cosh", x)


def exp2(x: Any) -> Array:
    return elementwise("exp2", x)


def log2(x: Any) -> Array:
    return elementwise("log2", x)


def log10(x: Any) -> Array:
    return elementwise("log10", x)


def log1p(x: Any) -> Array:
    return elementwise("log1p", x)


def expm1(x: Any) -> Array:
    return elementwise("expm1", x)


@keeping_selections
def erfinv(x: Any) -> Array:
    return apply("erfinv", value_of(x))


@keeping_selections
def digamma(x: Any) -> Array:
    return apply("digamma", value_of(x))


def isnan(x: Any) -> Array:
    return elementwise("isnan", x)


def isinf(x: Any) -> Array:
    return elementwise("isinf", x)


def isfinite(x: Any) -> Array:
    return elementwise("isfinite", x)


def logaddexp(a: Any, b: Any) -> Array:
    return elementwise("logaddexp", a, b)


def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8) -> Array:
    a, b = (x if is_number(x) or is_real(x) else asarray(x, "f64") for x in map(plain, (a, b)))
    is_near = less_equal(abs(subtract(a, b)), atol + rtol * abs(b))
    return bitwise_or(equal(a, b), bitwise_and(isfinite(b), is_near))


def nan_to_num(x: Any, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Array:
    array = asarray(x)
    if not is_real(array):
        return array.copy()
    largest = float(np.nextafter(*np.array([math.inf, 0], array.dtype)))
    high, low = largest if posinf is None else posinf, -largest if neginf is None else neginf
    finite = where(array == math.inf, high, where(array == -math.inf, low, array))
    return where(isnan(array), nan, finite)


def astype(x: Any, dtype: Any, *, copy: bool = True) -> Array:
    """A float becomes an integer by truncation, saturating; NaN becomes 0."""
    if isinstance(x, Selection):
        return x.like(asarray(x.padded, dtype))
    array = asarray(x, dtype_name(dtype))
    return array.copy() if copy else array


@keeping_selections
def copy(x: Any) -> Array:
    return x if is_number(x) else Array(current(), value_of(x))


@keeping_selections
def stop_gradient(x: Any) -> Array:
    return apply("stop_gradient", value_of(x))


def as_real(x: Any) -> Value:
    value = value_of(x)
    return value if value.dtype in REALS else current().op("cast", value, "f32")
