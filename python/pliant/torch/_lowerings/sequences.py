"""The operators that stand in for recurrent layers and the CTC loss."""

import math
from collections.abc import Sequence
from typing import Any

from ..._binding.c import ffi, lib
from ..._binding.graph import Value
from .. import _sequences  # noqa: F401 (defines the operators)
from .registry import Builder, lowers

_CELLS = {
    "lstm": lib.PLI_CELL_LSTM,
    "gru": lib.PLI_CELL_GRU,
    "rnn_tanh": lib.PLI_CELL_TANH,
    "rnn_relu": lib.PLI_CELL_RELU,
}
_OPERANDS = "inputs", "weight", "bias", "projection", "hidden", "memory"


def _layer(inputs: Value, weight: Value, *rest: Any) -> tuple[Any, ...]:
    *optional, places, cell = rest
    options = dict(zip(_OPERANDS[2:], optional, strict=True))
    return inputs, weight, places, {**options, "cell": _CELLS[cell]}


def _fields(b: Builder, struct: Any) -> dict[str, Value]:
    found = {name: getattr(struct, name) for name, _ in ffi.typeof(struct).item.fields}
    return {name: b.graph.wrap(pointer) for name, pointer in found.items() if pointer}


@lowers("pliant::recurrent")
def recurrent(b: Builder, *operands: Any) -> list[Value]:
    results, history = ffi.new("pli_rnn_results *"), ffi.new("pli_rnn_history *")
    b.ops.rnn_forward(*_layer(*operands), results, history)
    return [*_fields(b, results).values(), *_fields(b, history).values()]


@lowers("pliant::recurrent_backward")
def recurrent_backward(
    b: Builder, cotangents: Sequence[Value], history: Sequence[Value], *operands: Any
) -> list[Value]:
    gradients = ffi.new("pli_rnn_gradients *")
    b.ops.rnn_backward(
        *_layer(*operands),
        ffi.new("pli_rnn_history *", [x.pointer for x in history]),
        ffi.new("pli_rnn_results *", [x.pointer for x in cotangents]),
        gradients,
    )
    found = _fields(b, gradients)
    return [found[name] for name, x in zip(_OPERANDS, operands, strict=False) if x is not None]


@lowers("pliant::ctc_losses")
def ctc_losses(b: Builder, *operands: Any) -> Any:
    return b.ops.ctc_loss(*operands[:-1])


@lowers("pliant::ctc_backward")
def ctc_backward(b: Builder, gradient: Value, losses: Value, x: Value, *settings: Any) -> Any:
    """Eager adds each class's probability, which the gradient of log_softmax takes away again."""
    *rest, zero_infinity = settings
    gradient, losses, lengths = (b.ops.unsqueeze(v, 1) for v in (gradient, losses, rest[0]))
    true = b.pullback(lambda x: b.ops.unsqueeze(b.ops.ctc_loss(x, *rest), 1), x, gradient)
    found = b.ops.where(
        losses.eq(math.inf), 0 if zero_infinity else math.nan, true + b.ops.exp(x) * gradient
    )
    return b.ops.where(b.iota(x.shape[0], 2) < lengths, found, 0)
