"""transformers' settings of generation as the scheduler's options."""

from typing import Any

import torch
from transformers import generation as hf

from .batch import Call
from .refusal import Unpackable

# The logits processors that the scheduler has too, each with the setting that makes it.
_PROCESSORS = {
    hf.RepetitionPenaltyLogitsProcessor: "repetition_penalty",
    hf.NoRepeatNGramLogitsProcessor: "no_repeat_ngram_size",
    hf.NoBadWordsLogitsProcessor: "bad_words_ids",
    hf.SuppressTokensLogitsProcessor: "suppress_tokens",
    hf.TemperatureLogitsWarper: "temperature",
    hf.TopKLogitsWarper: "top_k",
    hf.TopPLogitsWarper: "top_p",
    hf.MinPLogitsWarper: "min_p",
    hf.TypicalLogitsWarper: "typical_p",
}
_READ_PROMPT = ("repetition_penalty", "no_repeat_ngram_size", "bad_words_ids")
_LENGTH_PROCESSORS = (hf.MinLengthLogitsProcessor, hf.MinNewTokensLengthLogitsProcessor)
_LIMITS = (hf.MaxLengthCriteria, hf.EosTokenCriteria)


def end_tokens(config: Any) -> list[int]:
    ends = config.eos_token_id
    return [] if ends is None else torch.as_tensor(ends).flatten().tolist()


def padding_token(config: Any) -> int:
    return int([*end_tokens(config), 0][0] if config.pad_token_id is None else config.pad_token_id)


def is_from_settings(criterion: Any, config: Any) -> bool:
    """Whether it is the limit of the length, or the end tokens, that the settings name."""
    if type(criterion) is hf.EosTokenCriteria:
        return bool(criterion.eos_token_id.flatten().tolist() == end_tokens(config))
    return type(criterion) is hf.MaxLengthCriteria and criterion.max_length == config.max_length


def scheduler_options(
    config: Any, processors: Any, criteria: Any, call: Call
) -> dict[str, Any] | str:
    """The options, or the name of something that the scheduler lacks. All the processors must have
    been made from the settings."""
    if not end_tokens(config) and any(hasattr(x, "eos_token_id") for x in criteria):
        raise Unpackable("only stopping_criteria has end tokens; give them as eos_token_id")
    for name in ("output_scores", "output_logits") if config.return_dict_in_generate else ():
        if getattr(config, name):
            return name
    if config.return_dict_in_generate and config.num_beams > 1:
        return "return_dict_in_generate"
    if not all(is_from_settings(x, config) for x in criteria if isinstance(x, _LIMITS)):
        return "a limit in stopping_criteria"
    width = call.shape[1]
    options: dict[str, Any] = {"temperature": float(bool(config.do_sample)), "top_k": 0}
    options |= {"max_tokens": config.max_length - width, "end_tokens": end_tokens(config)}
    for kind in map(type, processors):
        if kind in _LENGTH_PROCESSORS:
            options["min_tokens"] = min(max(config.min_length - width, 0), options["max_tokens"])
        elif kind in _PROCESSORS:
            options[_PROCESSORS[kind]] = getattr(config, _PROCESSORS[kind])
        else:
            return str(kind.__name__)
    for name in () if call.real.all() else _READ_PROMPT:
        if name in options:
            return f"{name}, which counts padding,"
    return options
