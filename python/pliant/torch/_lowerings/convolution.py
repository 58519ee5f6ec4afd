"""Convolution and pooling, with their backward operators."""

import math
from collections.abc import Sequence
from typing import Any

from ..._binding.graph import Value
from .reductions import reduce
from .registry import Builder, Size, lowers
from .views import constant_step


def _for_each(given: Sequence[Any] | int, axes: int) -> list[Any]:
    entries = [given] if isinstance(given, int) else list(given)
    return entries * axes if len(entries) == 1 else entries


# ---- Convolution ----


class _Convolution:
    """A convolution from long tensors to short ones, in PyTorch's layouts. Its weight is
    [short channels, long channels / groups, spatial...]. A transposed one goes the other way."""

    def __init__(self, b: Builder, weight: Value, *settings: Any, groups: Size) -> None:
        self._b, self._axes, self._groups = b, weight.rank - 2, constant_step(groups)
        strides, self._padding, dilations = (_for_each(given, self._axes) for given in settings)
        self._strides = [constant_step(stride) for stride in strides]
        self._dilations = [constant_step(dilation) for dilation in dilations]

    def _run(self, x: Value, kernel: Value, bias: Value | None, **options: Any) -> Value:
        b, spatial = self._b, range(2, self._axes + 2)
        options.update(dilations=self._dilations, groups=self._groups)
        kernel = b.permute(kernel, [*spatial, 1, 0])
        y = b.ops.convolution(b.permute(x, [0, *spatial, 1]), kernel, bias, options)
        return b.permute(y, [0, self._axes + 1, *range(1, self._axes + 1)])

    def shorten(self, x: Value, weight: Value, bias: Value | None, shape: Sequence[Size]) -> Value:
        margins = {"padding_before": self._padding, "padding_after": self._padding}
        y = self._run(x, weight, bias, strides=self._strides, **margins)
        for axis in range(2, y.rank):  # the output padding of a transposed one may add windows
            y = self._b.ops.narrow(y, axis, 0, shape[axis])
        return y

    def lengthen(self, x: Value, weight: Value, bias: Value | None, shape: Sequence[Size]) -> Value:
        ops, before, after = self._b.ops, [], []
        grouped = ops.unflatten(weight, 0, [self._groups, weight.shape[0] // self._groups])
        kernel = ops.flatten(ops.transpose(grouped, 1, 2), 0, 1)
        for i, axis in enumerate(range(2, x.rank)):
            kernel = ops.slice(kernel, axis, None, None, -1)
            before.append((weight.shape[axis] - 1) * self._dilations[i] - self._padding[i])
            spread = ops.max((x.shape[axis] - 1) * self._strides[i] + 1, 0)
            after.append(shape[axis] + self._padding[i] - spread)
        margins = {"padding_before": before, "padding_after": after}
        return self._run(x, kernel, bias, input_dilations=self._strides, **margins)


@lowers("convolution")
def convolution(b: Builder, x: Value, weight: Value, bias: Value | None, *settings: Any) -> Value:
    *steps, transposed, _, groups = settings
    layer = _Convolution(b, weight, *steps, groups=groups)
    return (layer.lengthen if transposed else layer.shorten)(x, weight, bias, b.shape)


@lowers("convolution_backward")
def convolution_backward(
    b: Builder, gradient: Value, x: Value, weight: Value, bias_shape: Any, *settings: Any
) -> tuple[Value, Value, Any]:
    *steps, transposed, _, groups, _ = settings
    layer = _Convolution(b, weight, *steps, groups=groups)
    long, short = (gradient, x) if transposed else (x, gradient)
    of_x = (layer.shorten if transposed else layer.lengthen)(gradient, weight, None, x.shape)
    of_weight = b.pullback(lambda w: layer.shorten(long, w, None, short.shape), weight, short)
    of_bias = reduce(b, "sum", b.wide(gradient), [0, *range(2, x.rank)])
    return of_x, of_weight, b.ops.reshape(of_bias, [gradient.shape[1]])


# ---- Padding with the tensor's own entries ----


def _padded(b: Builder, x: Value, amounts: Sequence[Size], reflects: bool) -> Value:
    for i, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True)):
        last = x.shape[-1 - i] - 1
        places = b.iota(before + last + 1 + after) - before
        places = last - abs(last - abs(places)) if reflects else b.ops.min(places, last)
        x = b.ops.gather(x, -1 - i, b.ops.max(places, 0))
    return x


def _pads(kind: str) -> None:
    names, reflects = [f"{kind}_pad{axes}d" for axes in (1, 2, 3)], kind == "reflection"
    lowers(*names)(lambda b, x, amounts: _padded(b, x, amounts, reflects))

    @lowers(*(f"{name}_backward" for name in names))
    def backward(b: Builder, gradient: Value, x: Value, amounts: Sequence[Size]) -> Value:
        return b.pullback(lambda x: _padded(b, x, amounts, reflects), b.wide(x), gradient)


_pads("reflection")
_pads("replication")


# ---- Pooling, over the last two or three axes ----


class _Windows:
    """`counts` are the pooled sizes. With ceil_mode, the last window may overhang the padding."""

    def __init__(
        self, x: Value, counts: Sequence[Size], size: Any, stride: Any, padding: Any, dilation: Any
    ) -> None:
        self.axes = len(counts)
        self.lengths, self.counts = x.shape[-self.axes :], counts
        self.sizes, self.strides, self.padding, self.dilations = (
            _for_each(given, self.axes) for given in (size, stride or size, padding, dilation)
        )

    def options(self, ceil_mode: bool) -> dict[str, Any]:
        after = list(self.padding)
        for i in range(self.axes if ceil_mode else 0):
            last = (self.counts[i] - 1) * self.strides[i] + (self.sizes[i] - 1) * self.dilations[i]
            after[i] = last + 1 - self.lengths[i] - self.padding[i]
        steps = {"strides": self.strides, "dilations": self.dilations}
        return {**steps, "padding_before": self.padding, "padding_after": after}

    def areas(self, b: Builder, counts_padding: bool) -> Any:
        area: Size = 1
        for i, padding in enumerate(self.padding):
            margin = padding if counts_padding else 0
            start = b.iota(self.counts[i], self.axes - 1 - i) * self.strides[i] - padding
            end = b.ops.min(start + self.sizes[i], self.lengths[i] + margin)
            area = area * (end - b.ops.max(start, -margin))
        return area


def _average(
    b: Builder,
    x: Value,
    counts: Sequence[Size],
    size: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Any:
    windows = _Windows(x, counts, size, stride, padding, 1)
    total = b.ops.sum_pool(x, windows.sizes, windows.options(ceil_mode))
    is_even = not ceil_mode and (counts_padding or not any(windows.padding))
    area = divisor or (math.prod(windows.sizes) if is_even else windows.areas(b, counts_padding))
    return total / area if "f" in x.dtype else (total - b.ops.fmod(total, area)) // area


def _planes(b: Builder, x: Value, axes: int) -> Any:
    return b.ops.flatten(x, -axes, -1)


def _pools(axes: int) -> None:
    @lowers(f"max_pool{axes}d_with_indices")
    def max_pool(
        b: Builder,
        x: Value,
        size: Any,
        stride: Any = (),
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
    ) -> tuple[Any, Any]:
        windows = _Windows(x, b.shape[-axes:], size, stride, padding, dilation)
        arguments = x, windows.sizes, windows.options(ceil_mode)
        return b.ops.max_pool(*arguments), b.ops.argmax_pool(*arguments)

    @lowers(f"adaptive_max_pool{axes}d")
    def adaptive_max_pool(b: Builder, x: Value, counts: Any) -> tuple[Any, Any]:
        places = b.ops.adaptive_argmax_pool(x, b.shape[-axes:])
        values = b.ops.gather_along(_planes(b, x, axes), -1, _planes(b, places, axes))
        return b.ops.reshape(values, b.shape), places

    @lowers(f"max_pool{axes}d_with_indices_backward", f"adaptive_max_pool{axes}d_backward")
    def max_pool_backward(b: Builder, gradient: Value, x: Value, *rest: Any) -> Any:
        places, updates = _planes(b, rest[-1], axes), _planes(b, b.wide(gradient), axes)
        zeros = _planes(b, b.ops.full(0, updates.dtype, b.shape), axes)
        updates = b.ops.where(places < 0, 0, updates)  # a window may hold padding alone
        return b.ops.reshape(b.ops.scatter_add(zeros, -1, b.ops.max(places, 0), updates), b.shape)

    @lowers(f"avg_pool{axes}d")
    def avg_pool(b: Builder, x: Value, *settings: Any) -> Any:
        return _average(b, b.wide(x), b.shape[-axes:], *settings)

    @lowers(f"avg_pool{axes}d_backward")
    def avg_pool_backward(b: Builder, gradient: Value, x: Value, *settings: Any) -> Value:
        counts = gradient.shape[-axes:]
        return b.pullback(lambda x: _average(b, x, counts, *settings), b.wide(x), gradient)

    @lowers(f"_adaptive_avg_pool{axes}d")
    def adaptive_avg_pool(b: Builder, x: Value, counts: Any) -> Any:
        return b.ops.adaptive_mean_pool(x, b.shape[-axes:])

    @lowers(f"_adaptive_avg_pool{axes}d_backward")
    def adaptive_avg_pool_backward(b: Builder, gradient: Value, x: Value) -> Value:
        counts = gradient.shape[-axes:]
        return b.pullback(lambda x: b.ops.adaptive_mean_pool(x, counts), b.wide(x), gradient)


_pools(2)
_pools(3)
