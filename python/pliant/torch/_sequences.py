"""Recurrent layers, packed sequences and the CTC loss, in forms that trace once for every length.

PyTorch unrolls a recurrent layer over its steps, and Dynamo leaves the other two to eager.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import rnn

from ._decompositions import MEAN
from ._internals import assert_async, check
from ._nodes import aten
from ._operators import FLOATS, can_take, define, differentiate, wide

# ---- One recurrent layer, with the operands of pli_rnn ----

_LAYER = (
    "Tensor inputs, Tensor weight, Tensor? bias, Tensor? projection, Tensor hidden, "
    "Tensor? memory, Tensor places, str cell"
)


def _layer_results_like(inputs: Tensor, weight: Tensor, *rest: Any) -> list[Tensor]:
    """The outputs and the last states, and then the history for the backward pass."""
    _, _, hidden, memory, places, _ = rest
    states = [hidden] if memory is None else [hidden, memory]
    tokens, directions, gates = inputs.shape
    steps = places.shape[0] * torch.sym_min(tokens, 1)
    shapes = [(tokens, directions, hidden.shape[2]), *(x.shape for x in states)]
    shapes += [(steps, *hidden.shape[:2], gates), *((steps, *x.shape) for x in states)]
    return [inputs.new_empty(shape, dtype=wide(inputs.dtype)) for shape in shapes]


def _layer_gradients_like(cotangents: Any, history: Any, *operands: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in operands[:6] if x is not None]


recurrent = define(f"recurrent({_LAYER}) -> Tensor[]", _layer_results_like)
recurrent_backward = define(
    f"recurrent_backward(Tensor[] cotangents, Tensor[] history, {_LAYER}) -> Tensor[]",
    _layer_gradients_like,
)


def _save_layer(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    history = output[len(output) // 2 :]
    ctx.mark_non_differentiable(*history)
    ctx.save_for_backward(*inputs[:-1], *history)
    ctx.cell = inputs[-1]


def _differentiate_layer(ctx: Any, cotangents: list[Tensor]) -> list[Tensor | None]:
    operands, history = ctx.saved_tensors[:7], ctx.saved_tensors[7:]
    found = iter(recurrent_backward(cotangents[: len(history)], history, *operands, ctx.cell))
    return [None if x is None else next(found) for x in operands[:6]]


differentiate(recurrent, _save_layer, _differentiate_layer)


# ---- aten.lstm and its kin ----


def _layer(
    cell: str, x: Tensor, places: Tensor, states: Sequence[Tensor], own: Any, has_biases: bool
) -> list[Tensor]:
    """`own` has each direction's weights: two matrices, any two biases, and any projection."""
    directions = len(own)
    of_input, of_hidden, *rest = (torch.stack(same) for same in zip(*own, strict=True))
    input_bias, bias = rest[:2] if has_biases else (None, None)
    projection = rest[-1] if len(rest) % 2 else None
    inputs = nn.functional.linear(
        x, of_input.flatten(0, 1), None if input_bias is None else input_bias.flatten()
    )
    inputs = inputs.view(x.shape[0], directions, of_input.shape[1])
    hidden, memory = (*states, None)[:2]
    results = recurrent(
        inputs, of_hidden.to(inputs.dtype), bias, projection, hidden, memory, places, cell
    )
    return [result.to(x.dtype) for result in results[: 1 + len(states)]]


def _layers(
    cell: str, x: Tensor, places: Tensor, hx: Any, weights: Sequence[Tensor], *settings: Any
) -> Any:
    """x is [tokens, features]."""
    has_biases, count, dropout, train, bidirectional = settings
    states, directions = (hx if cell == "lstm" else [hx]), 2 if bidirectional else 1
    each = len(weights) // (count * directions)
    by_direction = [weights[start : start + each] for start in range(0, len(weights), each)]
    last_states = []
    for layer in range(count):
        part = slice(layer * directions, (layer + 1) * directions)
        x = torch.dropout(x, dropout, train) if layer and dropout else x
        own_states = [state[part] for state in states]
        x, *last = _layer(cell, x, places, own_states, by_direction[part], has_biases)
        x = x.flatten(1)
        last_states.append(last)
    return x, *(torch.cat(same) for same in zip(*last_states, strict=True))


def _suits_layers(x: Tensor, hx: Any, weights: Sequence[Tensor]) -> bool:
    """Eager refuses mixed dtypes, unless autocast is on."""
    tensors = [x, *(hx if isinstance(hx, Sequence) else [hx]), *weights]
    dtypes = {tensor.dtype for tensor in tensors}
    is_mixed = len(dtypes) > 1 and not torch.is_autocast_enabled(x.device.type)
    return can_take(tensors) and dtypes <= set(FLOATS) and not is_mixed


def _over_padded(cell: str, x: Tensor, hx: Any, weights: Any, *settings: Any) -> Any:
    if not _suits_layers(x, hx, weights):
        return NotImplemented
    *settings_of_layers, batch_first = settings
    if cell == "lstm" and torch.is_autocast_enabled(x.device.type) and x.dtype == torch.float32:
        x = x.to(torch.get_autocast_dtype(x.device.type))  # as for eager's fused kernel
    x = x.transpose(0, 1) if batch_first else x
    steps, rows, _ = x.shape
    places = torch.arange(steps * rows, device=x.device).view(steps, rows)
    y, *last = _layers(cell, x.flatten(0, 1), places, hx, weights, *settings_of_layers)
    y = y.view(steps, rows, y.shape[1])
    return y.transpose(0, 1) if batch_first else y, *last


def _places(batch_sizes: Tensor, rows: Tensor) -> Tensor:
    """Where a packed sequence has each step of these rows, or -1."""
    sizes = batch_sizes.unsqueeze(1)
    return torch.where(rows < sizes, sizes.cumsum(0) - sizes + rows, -1)


def _over_packed(
    cell: str, x: Tensor, batch_sizes: Tensor, hx: Any, weights: Any, *rest: Any
) -> Any:
    if not _suits_layers(x, hx, weights):
        return NotImplemented
    rows = torch.arange((hx[0] if cell == "lstm" else hx).shape[1], device=batch_sizes.device)
    return _layers(cell, x, _places(batch_sizes, rows), hx, weights, *rest)


# ---- Packed sequences. Dynamo traces these, and PyTorch's own functions run in eager. ----


def _rows_of(sequence: rnn.PackedSequence) -> Any:
    _, batch_sizes, order, _ = sequence  # PyTorch 2.12 cannot trace its fields by name
    if order is not None:
        return order.shape[0]
    rows = batch_sizes[0].item()
    check(rows > 0)
    return rows


def _pack(
    input: Tensor, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True
) -> rnn.PackedSequence:
    x = input.transpose(0, 1) if batch_first else input
    if not isinstance(lengths, Tensor):
        lengths = torch.tensor(lengths, device="cpu")
    lengths, order = lengths.to(torch.int64).sort(descending=True, stable=True)
    rows = torch.arange(x.shape[1], device="cpu")
    check(lengths.shape[0] == x.shape[1])
    is_sorted = (order == rows).all()
    fits = ((lengths > 0) & (lengths <= x.shape[0])).all()
    live = torch.arange(x.shape[0], device="cpu").unsqueeze(1) < lengths
    batch_sizes, inverse = live.sum(1), order.argsort()
    places = live.nonzero()
    assert_async(fits, "pack_padded_sequence: each length must be from 1 to that of the input")
    if enforce_sorted:
        assert_async(is_sorted, "pack_padded_sequence: lengths must be sorted in decreasing order")
    longest = lengths[0].item()
    check(longest > 0)
    check(longest <= x.shape[0])
    check(places.shape[0] > 0)
    data = x[places[:, 0], order[places[:, 1]]]
    orders = () if enforce_sorted else (order.to(x.device), inverse.to(x.device))
    return rnn.PackedSequence(data, batch_sizes.narrow(0, 0, longest), *orders)


def _pad(
    sequence: rnn.PackedSequence,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: int | None = None,
) -> tuple[Tensor, Tensor]:
    data, batch_sizes, _, rows = sequence
    rows = torch.arange(_rows_of(sequence), device="cpu") if rows is None else rows.cpu()
    if total_length is not None:
        check(total_length >= batch_sizes.shape[0])
        batch_sizes = nn.functional.pad(batch_sizes, (0, total_length - batch_sizes.shape[0]))
    places = _places(batch_sizes, rows)
    lengths = (places >= 0).sum(0)
    places = (places.T.contiguous() if batch_first else places).to(data.device)
    is_padding = (places < 0).view(*places.shape, *[1] * (data.dim() - 1))
    return data[places.clamp(min=0)].masked_fill(is_padding, padding_value), lengths


def _forward(self: Any, input: Any, hx: Any = None) -> Any:
    """PyTorch's own reads the number of rows from the data several times, as unrelated sizes."""
    is_lstm = self.mode == "LSTM"
    if not isinstance(input, rnn.PackedSequence):
        module: Any = nn.LSTM if is_lstm else nn.GRU if self.mode == "GRU" else nn.RNN
        return module.forward(self, input, hx)
    data, batch_sizes, order, inverse = input
    self.check_input(data, batch_sizes)
    shape = self.num_layers * (2 if self.bidirectional else 1), _rows_of(input)
    widths = [self.proj_size or self.hidden_size, self.hidden_size][: 2 if is_lstm else 1]
    if hx is None:
        states = [data.new_zeros(*shape, width) for width in widths]
    else:
        hx = self.permute_hidden(hx, order)
        states = list(hx) if is_lstm else [hx]
    for state, width in zip(states, widths, strict=True):
        for size, wanted in zip(state.shape, (*shape, width), strict=True):
            check(size == wanted)
    weights = [weight for own in self.all_weights for weight in own]
    settings = self.bias, self.num_layers, self.dropout, self.training, self.bidirectional
    layers = getattr(torch, self.mode.lower())
    y, *last = layers(data, batch_sizes, states if is_lstm else states[0], weights, *settings)
    hidden = self.permute_hidden(tuple(last) if is_lstm else last[0], inverse)
    return rnn.PackedSequence(y, batch_sizes, order, inverse), hidden


# ---- CTC ----

_CTC = (
    "Tensor log_probs, Tensor lengths, Tensor targets, Tensor target_lengths, int blank, "
    "bool zero_infinity"
)
ctc_losses = define(f"ctc_losses({_CTC}) -> Tensor", lambda x, *_: x.new_empty(x.shape[1]))
ctc_backward = define(
    f"ctc_backward(Tensor gradient, Tensor losses, {_CTC}) -> Tensor",
    lambda gradient, losses, x, *_: x.new_empty(x.shape),
)


def _save_ctc(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(output, *inputs[:4])
    ctx.settings = inputs[4:]


differentiate(
    ctc_losses, _save_ctc, lambda ctx, dy: [ctc_backward(dy, *ctx.saved_tensors, *ctx.settings)]
)


def _ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: int = MEAN,
    zero_infinity: bool = False,
) -> Any:
    counts = [torch.as_tensor(x).reshape(-1) for x in (lengths, target_lengths)]
    if (
        log_probs.dtype not in (torch.float32, torch.float64)
        or any(x.dtype not in (torch.int32, torch.int64) for x in (targets, *counts))
        or not can_take([log_probs, targets, *counts])
    ):
        return NotImplemented
    batched = log_probs if log_probs.dim() == 3 else log_probs.unsqueeze(1)
    losses = ctc_losses(batched, counts[0], targets, counts[1], blank, zero_infinity)
    if zero_infinity:
        losses = losses.masked_fill(losses == math.inf, 0)
    if reduction == MEAN:
        return (losses / counts[1].clamp(min=1).to(losses.device)).mean()
    return losses.sum() if reduction else losses.view(log_probs.shape[1:-1])


COMPOSITES: dict[Any, Callable[..., Any]] = {
    aten.ctc_loss.Tensor: _ctc_loss,
    aten.ctc_loss.IntList: _ctc_loss,
}
for _cell in "lstm", "gru", "rnn_tanh", "rnn_relu":
    COMPOSITES[getattr(aten, _cell).input] = functools.partial(_over_padded, _cell)
    COMPOSITES[getattr(aten, _cell).data] = functools.partial(_over_packed, _cell)

FUNCTIONS: dict[Any, Callable[..., Any]] = {
    rnn.pack_padded_sequence: _pack,
    rnn.pad_packed_sequence: _pad,
    nn.LSTM.forward: _forward,
    nn.GRU.forward: _forward,
    nn.RNN.forward: _forward,
}
