"""The attention, mask and experts functions that a model calls while it is traced."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from transformers.integrations.moe import ExpertsInterface

from . import private
from .recorder import MASK, Recorder, sources
from .refusal import Unpackable, model_line

_NAME = "pliant"
_FAR = 2**20  # a position beyond any window
# A mask that looks at the row's tokens cannot be probed beyond them.
_PROBE_FAILURES = (IndexError, RuntimeError, TypeError)
# sdpa and eager attention take the window from the mask, and leave the rest to others.
_UNUSED = {"sliding_window", "position_ids", "cache_position", "labels", "shift_labels"}
_UNUSED |= {"num_items_in_batch", "token_type_ids"}
_OTHER_PATTERN = "its attention mask is neither causal, nor full, nor a sliding window"
_OTHER_MASK = f"some of its attention does not follow {MASK}"

_recorder: contextvars.ContextVar[Recorder] = contextvars.ContextVar("recorder")


def _pattern_of(function: Callable[..., Any]) -> tuple[bool, int | None] | None:
    """Whether a mask function is causal, and its window. None for any other pattern."""

    def visible(queries: torch.Tensor, keys: torch.Tensor) -> Any:
        zero = torch.zeros((1, 1), dtype=torch.long)
        found = function(zero, zero, queries[:, None], keys[None, :])
        return found.expand(len(queries), len(keys))

    with contextlib.suppress(*_PROBE_FAILURES):
        reach = int(visible(torch.tensor([_FAR - 1]), torch.arange(_FAR)).sum())
        window = reach if reach < _FAR else None
        near = torch.arange(-3, 4) + torch.tensor([3, reach, 2 * reach])[:, None]
        places = near.flatten().clamp(min=0)
        found, distances = visible(places, places), places[:, None] - places
        within = distances.abs() < (window or 3 * _FAR)
        for causal, wanted in (True, within & (distances >= 0)), (False, within):
            if torch.equal(found, wanted):
                return causal, window
    return None


def _mask(
    *, q_length: int, kv_length: int, mask_function: Any, attention_mask: Any = None, **_: Any
) -> torch.Tensor:
    """Its node has the pattern, or why that cannot be packed. Packing leaves out the call's
    padding, so that must be just what the mask hides."""
    recorder = _recorder.get()
    origins = () if attention_mask is None else sources(recorder.read(attention_mask))
    hides_padding = {x.args[0] for x in origins if x.op in ("input", "weight")} == {MASK}
    with recorder.paused():
        pattern = (_pattern_of(mask_function) or _OTHER_PATTERN) if hides_padding else _OTHER_MASK
        mask = torch.zeros((1, 1, q_length, kv_length))
    return recorder.note(mask, "mask", pattern)


def _attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    *,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """q, k and v are [1, heads, tokens, size], and the result is [1, tokens, heads, size]."""
    recorder = _recorder.get()
    for name, given in others.items():
        if isinstance(given, torch.Tensor) and name not in _UNUSED:
            raise Unpackable(f"its attention at {model_line()} takes {name}")
    if others.get("output_attentions") or getattr(module, "output_attentions", False):
        raise Unpackable("output_attentions asks for every pair of positions")
    if attention_mask is None:
        raise Unpackable(_OTHER_MASK)
    if (mask := recorder.read(attention_mask)).op != "mask":
        raise Unpackable(f"its attention at {model_line()} has a mask or a bias of its own")
    if isinstance(mask.args[0], str):  # refused only here, since some masks go unused
        raise Unpackable(mask.args[0])
    causal, window = mask.args[0]
    batch, heads, tokens, _ = query.shape
    if batch != 1 or not tokens == key.shape[2] == recorder.guards.traced:
        raise Unpackable(f"its attention at {model_line()} is not among the tokens of one row")
    options = {"causal": bool(causal), "window": window, "dropout": dropout}
    options |= {"scale": scaling, "soft_cap": softcap or None}
    result = recorder.stand_in(query, 1, tokens, heads, value.shape[3])
    if torch.is_autocast_enabled("cpu"):
        dtype = torch.get_autocast_dtype("cpu")
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
        result = recorder.stand_in(query, *result.shape)
    return recorder.note(result, "attention", query, key, value, **options), None


def _experts(experts: Any, x: torch.Tensor, choices: torch.Tensor, shares: torch.Tensor) -> Any:
    """x is [tokens, width]. `choices` and `shares` are [tokens, experts for each]."""
    recorder = _recorder.get()
    if getattr(experts, "has_post_expert_norm", False):
        raise Unpackable("its experts have a norm of their own")

    def linear(name: str, x: torch.Tensor) -> torch.Tensor:
        weights = getattr(experts, name)
        weights = weights.transpose(1, 2) if experts.is_transposed else weights
        x = x.to(weights.dtype)
        y = recorder.stand_in(x, *choices.shape, weights.shape[1])
        y = recorder.note(y, "expert_linear", x, weights, choices)
        return y + getattr(experts, f"{name}_bias")[choices] if experts.has_bias else y

    inner = linear("gate_up_proj" if experts.has_gate else "up_proj", x.unsqueeze(1))
    y = linear("down_proj", private.experts_activation(experts)(inner))
    return (y * shares.unsqueeze(-1)).sum(1).to(x.dtype)


transformers.AttentionInterface.register(_NAME, _attention)
transformers.AttentionMaskInterface.register(_NAME, _mask)
ExpertsInterface.register(_NAME, _experts)


@contextlib.contextmanager
def recorded(model: torch.nn.Module, recorder: Recorder) -> Iterator[None]:
    """Within it, a call of the model is recorded."""
    found = (vars(module).get("config") for module in model.modules())
    configs = [x for x in found if isinstance(x, transformers.PreTrainedConfig)]
    for name in map(private.attention_implementation, configs):
        if name not in ("eager", "sdpa"):
            raise Unpackable(f"its attention implementation is {name}, and not sdpa or eager")
    token = _recorder.set(recorder)
    try:
        with (
            private.implementations_replaced(configs, _NAME),
            private.checkpoints_replaced(model, recorder.checkpoint),
            recorder.recording(),
        ):
            yield
    finally:
        _recorder.reset(token)
