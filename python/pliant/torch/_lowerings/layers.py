"""Matrix products, softmax, layer norm and the classification losses, with their backward ops."""

import math
from collections.abc import Sequence
from typing import Any

from ..._binding.graph import Value
from .._layout import memory_order
from .reductions import axes_of, mean_of, reduce
from .registry import Builder, Operand, Size, Unsupported, lowers, widened

_NO_REDUCTION, _MEAN = 0, 1
_LEAST_LOG = -100


@lowers("mm", "bmm", "mv", "dot")
def matmul(b: Builder, x: Value, y: Value) -> Value:
    if x.dtype == y.dtype == "bf16":
        return b.graph.value("matmul_bf16", x, y)
    return b.wide(x) @ b.wide(y)  # the kernel reads 16-bit operands as they are stored


@lowers("addmm", "baddbmm", "addmv")
def add_matmul(
    b: Builder, bias: Value, x: Value, y: Value, *, beta: Operand = 1, alpha: Operand = 1
) -> Value:
    product = matmul(b, x, y) * b.wide(alpha)
    scaled = b.ops.expand(b.wide(bias) * b.wide(beta), list(product.shape))
    if isinstance(beta, Value):  # a beta of 0 hides NaN
        scaled = b.ops.where(beta.eq(0), 0, scaled)
    return product if beta == 0 else product + scaled


def _by_groups_of_rows(b: Builder, x: Value, y: Value, offsets: Value, y_as_stored: bool) -> Any:
    """x [rows, k] times y [groups, k, n]. Pliant reads each matrix as [n, k], and its gradient
    reads it as [k, n], so one of the two takes y with no copy."""
    if not y_as_stored:
        return b.ops.grouped_matmul(x, b.ops.flatten(b.permute(y, [0, 2, 1]), 0, 1), offsets)
    result = b.ops.full(0, x.dtype, [x.shape[0], y.shape[2]])
    return b.pullback(lambda r: b.ops.grouped_matmul(r, b.ops.flatten(y, 0, 1), offsets), result, x)


@lowers("_grouped_mm")
def grouped_matmul(
    b: Builder, x: Value, y: Value, ends: Value | None = None, bias: Any = None, dtype: Any = None
) -> Any:
    """`ends` cut the axis that a matrix has in place of the groups."""
    if bias is not None or b.dtype != x.dtype:
        raise Unsupported("it has a bias, or a dtype of its own")
    if ends is None:
        return matmul(b, x, y)
    offsets = b.ops.pad(ends, 0, 1, 0, 0)
    if y.rank == 3:
        return _by_groups_of_rows(b, x, y, offsets, memory_order(b.examples[1])[-1] == 2)
    if x.rank == 3:
        swapped = b.permute(y, [1, 0]), b.permute(x, [0, 2, 1])
        by_rows = _by_groups_of_rows(b, *swapped, offsets, memory_order(b.examples[0])[-1] == 1)
        return b.permute(by_rows, [1, 0])
    weights = b.ops.full(0, y.dtype, [b.shape[0] * b.shape[1], b.shape[2]])
    sums = b.pullback(lambda w: b.ops.grouped_matmul(y, w, offsets), weights, b.permute(x, [1, 0]))
    return b.ops.reshape(sums, b.shape)


# ---- Softmax ----


def _along(b: Builder, op: str, x: Value, dim: int) -> Any:
    rows = b.wide(x) if x.rank else b.ops.reshape(b.wide(x), [1])
    return b.ops.reshape(b.graph.op(op, rows, dim), b.shape)


@lowers("_softmax")
def softmax(b: Builder, x: Value, dim: int, half_to_float: bool) -> Any:
    return _along(b, "softmax", x, dim)


@lowers("_log_softmax")
def log_softmax(b: Builder, x: Value, dim: int, half_to_float: bool) -> Any:
    return _along(b, "log_softmax", x, dim)


@lowers("_safe_softmax")
def safe_softmax(b: Builder, x: Value, dim: int, dtype: Any = None) -> Any:
    all_masked = reduce(b, "amax", b.wide(x), axes_of(x, dim)).eq(-math.inf)
    return b.ops.where(all_masked, 0, _along(b, "softmax", x, dim))


@lowers("_softmax_backward_data")
def softmax_backward(b: Builder, gradient: Value, y: Value, dim: int, dtype: Any) -> Value:
    gradient, y = b.wide(gradient, y.dtype), b.wide(y, y.dtype)
    return y * (gradient - reduce(b, "sum", gradient * y, axes_of(y, dim)))


@lowers("_log_softmax_backward_data")
def log_softmax_backward(b: Builder, gradient: Value, y: Value, dim: int, dtype: Any) -> Any:
    gradient, y = b.wide(gradient, y.dtype), b.wide(y, y.dtype)
    return gradient - b.ops.exp(y) * reduce(b, "sum", gradient, axes_of(y, dim))


# ---- Layer norm. Its weights may be wider than its input. ----


@lowers("native_layer_norm")
def layer_norm(
    b: Builder,
    x: Value,
    shape: Sequence[Size],
    weight: Value | None,
    bias: Value | None,
    epsilon: float,
) -> tuple[Value, Value, Value]:
    x, axes = b.wide(x), range(x.rank - len(shape), x.rank)
    mean = mean_of(b, x, axes)
    centred = x - mean
    scale = b.ops.rsqrt(mean_of(b, centred * centred, axes) + epsilon)
    y = centred * scale
    y = y if weight is None else y * b.cast(weight, x.dtype)
    return (y if bias is None else y + b.cast(bias, x.dtype)), mean, scale


@lowers("native_layer_norm_backward")
def layer_norm_backward(
    b: Builder,
    gradient: Value,
    x: Value,
    shape: Sequence[Size],
    mean: Value,
    scale: Value,
    weight: Value | None,
    *_: Any,
) -> tuple[Value, Value, Value]:
    dtype = widened(x.dtype)
    gradient, x, mean, scale = (b.cast(value, dtype) for value in (gradient, x, mean, scale))
    rows, axes = range(x.rank - len(shape)), range(x.rank - len(shape), x.rank)
    unit = (x - mean) * scale
    of_unit = gradient if weight is None else gradient * b.cast(weight, dtype)
    of_x = scale * (of_unit - mean_of(b, of_unit, axes) - unit * mean_of(b, of_unit * unit, axes))
    of_weight = b.ops.reshape(reduce(b, "sum", gradient * unit, rows), list(shape))
    return of_x, of_weight, b.ops.reshape(reduce(b, "sum", gradient, rows), list(shape))


# ---- Binary cross-entropy ----


@lowers("binary_cross_entropy")
def binary_cross_entropy(
    b: Builder, x: Value, target: Value, weight: Value | None = None, reduction: int = _MEAN
) -> Any:
    x, target = b.wide(x), b.wide(target)
    for name, p in ("input", x), ("target", target):
        b.refuse_where(~((p >= 0) & (p <= 1)), f"all elements of {name} should be between 0 and 1")
    of_no, of_yes = (b.ops.max(log, _LEAST_LOG) for log in (b.ops.log1p(-x), b.ops.log(x)))
    losses = ((target - 1) * of_no - target * of_yes) * b.wide(1 if weight is None else weight)
    if reduction == _NO_REDUCTION:
        return losses
    axes = range(losses.rank)
    total = mean_of(b, losses, axes) if reduction == _MEAN else reduce(b, "sum", losses, axes)
    return b.ops.reshape(total, [])


# ---- Negative log likelihood ----


def _classes(b: Builder, x: Value, target: Value, ignored: Size) -> tuple[Value, Value]:
    """Which rows count, and their classes, both with an axis of size 1 for the classes."""
    target = b.ops.reshape(b.cast(target, "i64"), [*x.shape[:-1], 1])
    counts = target.ne(ignored)
    return counts, b.ops.where(counts, target, 0)


def _weights(b: Builder, weight: Value | None, classes: Value) -> Value:
    return b.wide(1 if weight is None else b.ops.gather(weight, 0, classes))


@lowers("nll_loss_forward")
def nll_loss(
    b: Builder, x: Value, target: Value, weight: Value | None, reduction: int, ignored: Size
) -> tuple[Any, Any]:
    counts, classes = _classes(b, x, target, ignored)
    weights = b.ops.where(counts, _weights(b, weight, classes), 0)
    losses = b.ops.where(counts, -b.wide(b.ops.gather_along(x, -1, classes)) * weights, 0)
    if reduction == _NO_REDUCTION and x.rank > 1:
        return b.ops.reshape(losses, b.shape), 0
    loss, total = (b.ops.reshape(reduce(b, "sum", v, range(x.rank)), []) for v in (losses, weights))
    return (loss / total if reduction == _MEAN else loss), total


@lowers("nll_loss_backward")
def nll_loss_backward(
    b: Builder,
    gradient: Value,
    x: Value,
    target: Value,
    weight: Value | None,
    reduction: int,
    ignored: Size,
    total: Value,
) -> Any:
    counts, classes = _classes(b, x, target, ignored)
    gradient = b.wide(gradient) / b.wide(total) if reduction == _MEAN else b.wide(gradient)
    of_row = -b.ops.unsqueeze(gradient, -1) * _weights(b, weight, classes)
    return b.ops.where(counts & classes.eq(b.iota(x.shape[-1])), of_row, 0)


@lowers("nll_loss2d_forward")
def nll_loss2d(b: Builder, x: Value, *rest: Any) -> tuple[Any, Any]:
    return nll_loss(b, b.permute(x, [0, 2, 3, 1]), *rest)


@lowers("nll_loss2d_backward")
def nll_loss2d_backward(b: Builder, gradient: Value, x: Value, *rest: Any) -> Value:
    classes_last = nll_loss_backward(b, gradient, b.permute(x, [0, 2, 3, 1]), *rest)
    return b.permute(classes_last, [0, 3, 1, 2])
