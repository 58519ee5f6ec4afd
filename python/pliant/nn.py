"""Layers. Each function is an ordinary graph, and each class a dataclass of its weights, which can
be an argument, be closed over, or go into a TrainState."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from ._binding.c import ffi, lib
from ._binding.interop import dtype_name
from ._tracing.array import Array, size_of
from ._tracing.operands import apply, asarray, expanded, optional_value, stretched, value_of
from ._tracing.trace import current

__all__ = [
    "Conv",
    "Embedding",
    "LayerNorm",
    "Linear",
    "RMSNorm",
    "attention",
    "avg_pool",
    "causal_conv",
    "conv",
    "conv_transpose",
    "cross_entropy",
    "ctc_loss",
    "dropout",
    "embedding",
    "gelu",
    "gru",
    "layer_norm",
    "linear",
    "linear_attention",
    "linear_cross_entropy",
    "log_softmax",
    "lstm",
    "max_pool",
    "one_hot",
    "relu",
    "rms_norm",
    "rope",
    "silu",
    "softmax",
]

Seed = int | np.random.Generator


def linear(x: Any, weight: Any, bias: Any = None) -> Array:
    """x [..., in] times the transpose of weight [out, in], plus bias [out]."""
    operands = value_of(x), value_of(weight)
    product = apply("linear", *operands, None)
    if getattr(bias, "ndim", None) != 1:
        return product if bias is None else product + bias
    # The library adds it before it rounds a product of 16-bit floats.
    return apply("linear", *operands, stretched(current(), value_of(bias), product.value.shape))


def embedding(ids: Any, table: Any) -> Array:
    """Rows of the table. An id outside it, a negative one too, refuses the call."""
    return apply("gather", value_of(table), 0, value_of(ids))


def relu(x: Any) -> Array:
    return apply("relu", value_of(x))


def silu(x: Any) -> Array:
    return apply("silu", value_of(x))


def gelu(x: Any, *, approximate: bool = False) -> Array:
    """With erf, or else with the tanh that GPT-2 uses."""
    if isinstance(approximate, str):  # PyTorch's "none" would count as true
        raise TypeError(f"approximate is True or False, not {approximate!r}")
    return apply("gelu_tanh" if approximate else "gelu", value_of(x))


def softmax(x: Any, axis: int = -1) -> Array:
    return apply("softmax", value_of(x), axis)


def log_softmax(x: Any, axis: int = -1) -> Array:
    return apply("log_softmax", value_of(x), axis)


def layer_norm(x: Any, weight: Any = None, bias: Any = None, *, epsilon: float = 1e-5) -> Array:
    scale, shift = optional_value(weight), optional_value(bias)
    return apply("layer_norm", value_of(x), scale, shift, float(epsilon))


def rms_norm(x: Any, weight: Any = None, *, epsilon: float = 1e-6) -> Array:
    return apply("rms_norm", value_of(x), optional_value(weight), float(epsilon))


def rope(x: Any, positions: Any, frequencies: Any = None, *, base: float = 10000.0) -> Array:
    """Rotates elements i and i + d/2 of each head of x [..., heads, d] by positions [...] times
    frequencies [d/2], which are base ** (-2i / d) by default."""
    heads = asarray(x)
    if frequencies is None:
        pairs = apply("arange", 0, size_of(heads.shape[-1] // 2)).astype("f64")
        frequencies = (base ** (-2 * pairs / heads.shape[-1])).astype("f32")
    places = expanded(heads.trace, value_of(positions), heads.value.shape[:-2])
    return apply("rope", heads.value, places, value_of(frequencies))


def dropout(x: Any, rate: Any, key: Any) -> Array:
    """`key` is a scalar, or has the leading axes of x, so that a row's result is its own."""
    return apply("dropout", value_of(x), optional_value(rate), optional_value(key))


def _attention_options(scores: list[Any], window: Any, **values: Any) -> dict[str, Any]:
    """`scores` is the shape that a mask and a bias broadcast to, with None where it is unknown."""
    options: dict[str, Any] = {name: optional_value(x) for name, x in values.items()}
    for name in "mask", "bias":
        if options.get(name) is not None:
            options[name] = stretched(current(), options[name], scores)
    return options | {"window": None if window is None else size_of(window)}


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool = False,
    window: Any = None,
    scale: Any = None,
    mask: Any = None,
    bias: Any = None,
    soft_cap: Any = None,
    position_bias: Any = None,
    query_offsets: Any = None,
    key_offsets: Any = None,
    key_lengths: Any = None,
    page_table: Any = None,
    key_scales: Any = None,
    value_scales: Any = None,
    dropout: Any = None,
    dropout_key: Any = None,
) -> Array:
    """q is [..., queries, heads, d], and k and v are [..., keys, kv heads, d]. `mask` (true to
    attend) and `bias` broadcast to [..., heads, queries, keys]. With `causal`, the last query lines
    up with the last key. Masked keys have no effect, even if they hold NaN.

    A query sees only keys less than `window` positions from it. A scaled score s becomes
    soft_cap * tanh(s / soft_cap), before any bias. Entry reach + i of `position_bias`
    [heads, 2 * reach + 1] is added for a key i positions after the query, and farther keys take the
    first or the last. See pliant.h for ragged rows, paged caches, and k and v of int8."""
    queries, keys = value_of(q), value_of(k)
    key_count = keys.shape[-3:-2] if page_table is None else [None]
    options = _attention_options(
        [*queries.shape[:-3], *queries.shape[-2:-4:-1], *key_count],
        window,
        scale=scale,
        mask=mask,
        bias=bias,
        soft_cap=soft_cap,
        position_bias=position_bias,
        query_offsets=query_offsets,
        key_offsets=key_offsets,
        key_lengths=key_lengths,
        page_table=page_table,
        key_scales=key_scales,
        value_scales=value_scales,
        dropout=dropout,
        dropout_key=dropout_key,
    )
    return apply("attention", queries, keys, value_of(v), options | {"causal": bool(causal)})


def _apply_recurrent(name: str, *arguments: Any) -> tuple[Array, Array]:
    """For a constructor whose last parameter receives the state that continues each row."""
    state = ffi.new("pli_value **")
    result = apply(name, *arguments, state)
    return result, Array(result.trace, result.trace.graph.wrap(state[0]))


def causal_conv(
    x: Any, taps: Any, *, offsets: Any = None, history: Any = None
) -> tuple[Array, Array]:
    """A depthwise convolution of x [tokens, channels] with taps [channels, width]. The last tap
    meets the token itself. Row r has tokens offsets[r] to offsets[r + 1], and by default there is
    one row. `history` [rows, width - 1, channels] holds the inputs before each row, which are
    otherwise zeros. Gives the result, and the history that continues each row."""
    return _apply_recurrent("causal_conv", *map(optional_value, (x, taps, offsets, history)))


def linear_attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    log_decay: Any = None,
    beta: Any = None,
    offsets: Any = None,
    states: Any = None,
    read_slots: Any = None,
    write_slots: Any = None,
) -> tuple[Array, Array]:
    """Gated linear attention and, with `beta`, the gated delta rule.

    q and k are [tokens, key heads, dk], v is [tokens, heads, dv], and `log_decay` and `beta`
    broadcast to [tokens, heads]. Each head of a row starts from its S in `states`
    [rows, heads, dk, dv], or from zeros. For each token,

        S *= exp(log_decay);  S += outer(k, beta * (v - k @ S));  result = q @ S

    Without `beta` it adds outer(k, v). Gives the results and the final states. See
    docs/reference/recurrent.md for ragged rows and pools of states."""
    values = value_of(v)
    options = {
        "offsets": optional_value(offsets),
        "states": optional_value(states),
        "read_slots": optional_value(read_slots),
        "write_slots": optional_value(write_slots),
    }
    for name, gate in ("log_decay", optional_value(log_decay)), ("beta", optional_value(beta)):
        options[name] = None if gate is None else stretched(current(), gate, values.shape[:2])
    return _apply_recurrent("linear_attention", value_of(q), value_of(k), values, options)


def _rnn(cell: int, inputs: Any, weight: Any, lengths: Any, **options: Any) -> list[Array]:
    """The outputs, and the last states that the cell has."""
    trace, x = current(), value_of(inputs)
    if x.rank != 4:
        raise ValueError(f"inputs must be [rows, steps, directions, gates * width], not {x}")
    rows, steps = x.shape[:2]
    step = trace.op("unsqueeze", trace.op("arange", 0, steps), 1)
    places = trace.op("arange", 0, rows) * steps + step
    if lengths is not None:
        trace.op("check", value_of(lengths), 0, steps + 1, "a row's length")
        places = trace.op("where", step < value_of(lengths), places, -1)
    given = {name: optional_value(value) for name, value in options.items()} | {"cell": cell}
    last = ffi.new("pli_value *[2]")
    y = trace.op(
        "rnn", trace.op("flatten", x, 0, 1), value_of(weight), places, given, last, last + 1
    )
    y = trace.op("reshape", y, [rows, steps, y.shape[1] * y.shape[2]])
    return [Array(trace, value) for value in (y, *map(trace.graph.wrap, filter(None, last)))]


def lstm(
    inputs: Any, weight: Any, *, lengths: Any = None, hidden: Any = None, memory: Any = None
) -> tuple[Array, Array, Array]:
    """`inputs` [rows, steps, directions, 4 * width] have been through a linear layer already, and
    `weight` is [directions, 4 * width, width]. A second direction runs backward, from each row's
    length. Gives the outputs [rows, steps, directions * width], with zeros past a row's length,
    and the last hidden state and memory. Those, like the first, are [directions, rows, width]."""
    y, hidden, memory = _rnn(
        lib.PLI_CELL_LSTM, inputs, weight, lengths, hidden=hidden, memory=memory
    )
    return y, hidden, memory


def gru(
    inputs: Any, weight: Any, bias: Any = None, *, lengths: Any = None, hidden: Any = None
) -> tuple[Array, Array]:
    """As `lstm`, with three gates and no memory. `bias` is added to the product with `weight`."""
    y, hidden = _rnn(lib.PLI_CELL_GRU, inputs, weight, lengths, bias=bias, hidden=hidden)
    return y, hidden


def ctc_loss(
    log_probs: Any, lengths: Any, targets: Any, target_lengths: Any, *, blank: Any = 0
) -> Array:
    """Each row's CTC loss, from log_probs [rows, steps, classes]. `targets` is [rows, longest], or
    all rows' labels in one vector. A row with too few steps gives infinity, and no gradient."""
    by_steps = current().op("transpose", value_of(log_probs), 0, 1)
    counts = map(value_of, (lengths, targets, target_lengths))
    return apply("ctc_loss", by_steps, *counts, size_of(blank))


def _for_each_axis(given: Any, count: int, name: str) -> list[Any]:
    entries = list(given) if isinstance(given, list | tuple) else [given] * count
    if len(entries) != count:
        raise ValueError(f"{name} has {len(entries)} entries, for {count} spatial axes")
    return entries


def _margins(padding: Any, length: Any, span: Any, stride: int) -> tuple[Any, Any]:
    """The padding before and after one axis, for a window that spans so many entries."""
    if not isinstance(padding, str):
        before, after = padding if isinstance(padding, Sequence) else (padding, padding)
        return size_of(before), size_of(after)
    if padding == "valid":
        return 0, 0
    if padding == "causal":
        return span - 1, 0
    if padding != "same":
        raise ValueError(f"padding is 'valid', 'same', 'causal' or numbers, not {padding!r}")
    total = current().op("max", span - 1 - (length - 1) % stride, 0)
    return total // 2, total - total // 2


def _window_options(
    lengths: Sequence[Any], window: Sequence[Any], stride: Any, padding: Any, dilation: Any
) -> dict[str, Any]:
    count = len(window)
    strides = _for_each_axis(stride, count, "stride")
    dilations = _for_each_axis(dilation, count, "dilation")
    spans = [(size - 1) * step + 1 for size, step in zip(window, dilations, strict=True)]
    paddings = _for_each_axis(padding, count, "padding")
    margins = list(map(_margins, paddings, lengths, spans, strides))
    return {
        "strides": strides,
        "dilations": dilations,
        "padding_before": [before for before, _ in margins],
        "padding_after": [after for _, after in margins],
    }


def conv(
    x: Any,
    kernel: Any,
    bias: Any = None,
    *,
    stride: Any = 1,
    padding: Any = "valid",
    dilation: Any = 1,
    groups: int = 1,
) -> Array:
    """Convolves x [batch, spatial..., channels] with kernel [spatial..., channels / groups,
    outputs]. `stride`, `padding` and `dilation` are for all spatial axes, or are lists with one for
    each. Padding is "valid", "same", "causal", a number for both ends, or in a list a pair."""
    inputs, taps = value_of(x), value_of(kernel)
    options = _window_options(inputs.shape[1:-1], taps.shape[:-2], stride, padding, dilation)
    return apply("convolution", inputs, taps, optional_value(bias), options | {"groups": groups})


def conv_transpose(
    x: Any,
    kernel: Any,
    bias: Any = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Array:
    """Each entry of x adds its product with the kernel to the result, `stride` places after the
    entry before it. Shapes are as for `conv`. `padding` is numbers, and is cut from the result."""
    inputs, taps = value_of(x), value_of(kernel)
    window = taps.shape[:-2]
    if any(isinstance(entry, str) for entry in _for_each_axis(padding, len(window), "padding")):
        raise ValueError(f"the padding of a transposed convolution is numbers, not {padding!r}")
    given = _window_options(inputs.shape[1:-1], window, stride, padding, dilation)
    options = {"input_dilations": given["strides"], "dilations": given["dilations"]}
    for end in "padding_before", "padding_after":
        axes = zip(window, given["dilations"], given[end], strict=True)
        options[end] = [(size - 1) * step - cut for size, step, cut in axes]
    for axis in range(len(window)):
        taps = current().op("slice", taps, axis, None, None, -1)
    return apply("convolution", inputs, taps, optional_value(bias), options | {"groups": groups})


def _pool(name: str, x: Any, window: Any, stride: Any, padding: Any, dilation: Any) -> Array:
    inputs = value_of(x)
    lengths = inputs.shape[1:-1]
    window = [size_of(size) for size in _for_each_axis(window, len(lengths), "window")]
    if stride is None and not all(isinstance(size, int) for size in window):
        raise ValueError("a window whose size varies needs a stride, which is a constant")
    strides = window if stride is None else stride
    options = _window_options(lengths, window, strides, padding, dilation)
    for option, entries in options.items():  # the channels have windows of one entry
        entries.append(0 if option.startswith("padding") else 1)
    return apply(name, inputs, [*window, 1], options)


def max_pool(
    x: Any, window: Any, *, stride: Any = None, padding: Any = "valid", dilation: Any = 1
) -> Array:
    """The greatest entry of each window of x [batch, spatial..., channels]. Options are as for
    `conv`, but the stride is the window by default. The gradient goes to the first such entry."""
    return _pool("max_pool", x, window, stride, padding, dilation)


def avg_pool(
    x: Any, window: Any, *, stride: Any = None, padding: Any = "valid", dilation: Any = 1
) -> Array:
    """As `max_pool`, for the mean. Padding is not counted."""
    inputs = asarray(x)
    wide = inputs if inputs.value.dtype == "f64" else inputs.astype("f32")
    ones = apply("full", 1, wide.value.dtype, [1, *inputs.value.shape[1:-1], 1])
    total, count = (_pool("sum_pool", y, window, stride, padding, dilation) for y in (wide, ones))
    mean: Array = total / count
    return mean.astype(inputs.dtype) if inputs.value.dtype in ("f16", "bf16") else mean


def one_hot(ids: Any, classes: Any, dtype: Any = "f32") -> Array:
    return apply("one_hot", value_of(ids), size_of(classes), dtype_name(dtype))


def cross_entropy(logits: Any, targets: Any) -> Array:
    """-log softmax(logits)[target] for each token; 0 for one whose target is negative."""
    return apply("cross_entropy", value_of(logits), value_of(targets))


def linear_cross_entropy(
    x: Any, weight: Any, targets: Any, *, bias: Any = None, token_weights: Any = None
) -> Array:
    """The sum of cross_entropy(linear(x, weight, bias), targets), each times its token's weight,
    with logits for only a few hundred tokens at a time."""
    operands = map(optional_value, (x, weight, bias, targets, token_weights))
    return apply("linear_cross_entropy", *operands)


@dataclass
class Linear:
    weight: Any
    bias: Any = None

    @classmethod
    def create(cls, inputs: int, outputs: int, seed: Seed, *, bias: bool = True) -> Self:
        """Uniform within 1 / sqrt(inputs), as in PyTorch."""
        rng, bound = np.random.default_rng(seed), 1 / math.sqrt(max(inputs, 1))
        weight = (2 * rng.random((outputs, inputs), np.float32) - 1) * bound
        return cls(weight, (2 * rng.random(outputs, np.float32) - 1) * bound if bias else None)

    def __call__(self, x: Any) -> Array:
        return linear(x, self.weight, self.bias)


@dataclass
class Conv:
    kernel: Any
    bias: Any = None
    stride: Any = field(default=1, metadata={"static": True})
    padding: Any = field(default="same", metadata={"static": True})
    dilation: Any = field(default=1, metadata={"static": True})
    groups: int = field(default=1, metadata={"static": True})

    @classmethod
    def create(
        cls,
        inputs: int,
        outputs: int,
        window: int | Sequence[int],
        seed: Seed,
        *,
        bias: bool = True,
        groups: int = 1,
        **options: Any,
    ) -> Self:
        """`window` has a size for each spatial axis, and `options` are those of `conv`. The weights
        are drawn as those of a Linear over one window."""
        shape = (*np.atleast_1d(window), inputs // groups)
        flat = Linear.create(math.prod(shape), outputs, seed, bias=bias)
        return cls(
            flat.weight.T.reshape(*shape, outputs).copy(), flat.bias, groups=groups, **options
        )

    def __call__(self, x: Any) -> Array:
        options = {"stride": self.stride, "padding": self.padding, "dilation": self.dilation}
        return conv(x, self.kernel, self.bias, groups=self.groups, **options)


@dataclass
class Embedding:
    weight: Any

    @classmethod
    def create(cls, count: int, width: int, seed: Seed, *, deviation: float = 1.0) -> Self:
        rng = np.random.default_rng(seed)
        return cls(rng.standard_normal((count, width), np.float32) * deviation)

    def __call__(self, ids: Any) -> Array:
        return embedding(ids, self.weight)


@dataclass
class LayerNorm:
    weight: Any
    bias: Any = None
    epsilon: float = field(default=1e-5, metadata={"static": True})

    @classmethod
    def create(cls, width: int, *, epsilon: float = 1e-5) -> Self:
        return cls(np.ones(width, np.float32), np.zeros(width, np.float32), epsilon)

    def __call__(self, x: Any) -> Array:
        return layer_norm(x, self.weight, self.bias, epsilon=self.epsilon)


@dataclass
class RMSNorm:
    weight: Any
    epsilon: float = field(default=1e-6, metadata={"static": True})

    @classmethod
    def create(cls, width: int, *, epsilon: float = 1e-6) -> Self:
        return cls(np.ones(width, np.float32), epsilon)

    def __call__(self, x: Any) -> Array:
        return rms_norm(x, self.weight, epsilon=self.epsilon)
