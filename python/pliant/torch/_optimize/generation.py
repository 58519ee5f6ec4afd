"""transformers' `generate`, with Pliant's scheduler in place of its loop."""

import collections
from collections.abc import Callable
from typing import Any

import torch
import transformers
from transformers import generation as hf

from ..._calls.store import Path
from ...lm._generator import Generator
from .._segment import draw_seed
from . import check
from .batch import POSITIONS, Call
from .decoder import Decoder
from .forward import Optimized
from .packed import Packed
from .recorder import MASK
from .refusal import Unpackable
from .weights import Storage, Weights

# The logits processors that the scheduler has too: its option, and the setting that makes each.
_PROCESSORS = {
    hf.RepetitionPenaltyLogitsProcessor: ("repetition_penalty", "repetition_penalty"),
    hf.NoRepeatNGramLogitsProcessor: ("no_repeat_ngram_size", "no_repeat_ngram_size"),
    hf.NoBadWordsLogitsProcessor: ("bad_words_ids", "bad_words_ids"),
    hf.SuppressTokensLogitsProcessor: ("suppress_tokens", "suppress_tokens"),
    hf.TemperatureLogitsWarper: ("temperature", "temperature"),
    hf.TopKLogitsWarper: ("top_k", "top_k"),
    hf.TopPLogitsWarper: ("top_p", "top_p"),
    hf.MinPLogitsWarper: ("min_p", "min_p"),
    hf.TypicalLogitsWarper: ("typical_p", "typical_p"),
}
_LENGTH_PROCESSORS = (hf.MinLengthLogitsProcessor, hf.MinNewTokensLengthLogitsProcessor)
_OWN_LOOP = ("logits_processor", "assistant_model", "custom_generate", "synced_gpus", "cache")
_OWN_LOOP += ("past_key_values", "cache_implementation", POSITIONS)
_POSITIONAL = ("inputs", "generation_config", "logits_processor", "stopping_criteria")
_EXTRAS = ("output_scores", "output_logits", "output_attentions", "output_hidden_states")
_LEFT_TO_US = {MASK, POSITIONS, "logits_to_keep", "use_cache", "cache", "past_key_values"}
_CHECKED_TOKENS, _CHECKED_CHUNK = 3, 2
_MOST_ROWS = 256  # at once
_ANY_CONTEXT = 2**31 - 1


def generate(optimized: Optimized, *args: Any, **kwargs: Any) -> Any:
    own = optimized.own("generate")
    if check.runs_padded.get():
        return own(*args, **kwargs)
    with optimized.options.lock:
        try:
            if len(args) > len(_POSITIONAL):
                raise Unpackable(f"it has more than {len(_POSITIONAL)} arguments by position")
            return _on_scheduler(optimized, dict(zip(_POSITIONAL, args, strict=False)) | kwargs)
        except Unpackable as why:
            optimized.options.refuse(optimized.model, "generate", why)
        with check.set_to_true(check.runs_padded):
            return own(*args, **kwargs)


def _on_scheduler(optimized: Optimized, arguments: dict[str, Any]) -> Any:
    """transformers reads the settings and prepares the inputs as usual, and then calls `decode`."""
    model = optimized.model
    if model.config.is_encoder_decoder:
        raise Unpackable("it is an encoder and a decoder")
    if type(model).generate is not transformers.GenerationMixin.generate:
        raise Unpackable("its class has a `generate` of its own")
    for name in _OWN_LOOP:
        given = arguments.get(name)
        if given is not None and given is not False and not (isinstance(given, list) and not given):
            raise _needs_own_loop(name)
    # transformers gives neither of these to a loop that is not its own.
    streamer, tokenizer = arguments.pop("streamer", None), arguments.pop("tokenizer", None)
    configs = arguments.get("generation_config"), model.generation_config
    found = (arguments.get("stop_strings"), *(getattr(x, "stop_strings", None) for x in configs))
    if tokenizer is not None and (stops := next(filter(None, found), None)):
        criteria = [
            *(arguments.get("stopping_criteria") or ()),
            hf.StopStringCriteria(tokenizer, stops),
        ]
        arguments |= {"stop_strings": None, "stopping_criteria": hf.StoppingCriteriaList(criteria)}

    def decode(
        _: Any,
        input_ids: torch.Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **inputs: Any,
    ) -> Any:
        config = generation_config
        for name in inputs.keys() - _LEFT_TO_US:
            if inputs[name] is not None and inputs[name] is not False:
                raise _needs_own_loop(name)
        call = Call({"input_ids": input_ids}, {}, inputs.get(MASK))
        if not (input_ids.numel() and call.real[:, -1].all()) or call.has_gaps:
            raise Unpackable("a prompt is empty, or has padding that is not on its left")
        sampling = _sampling(config, logits_processor, call)
        limiting = (hf.MaxLengthCriteria, hf.EosTokenCriteria)
        if not all(_is_usual(x, config) for x in stopping_criteria if isinstance(x, limiting)):
            raise Unpackable("stopping_criteria replace its max_length or its end tokens")
        decoder = _decoder_for(optimized, call, config.max_length)
        if config.do_sample:
            sampling["seed"] = draw_seed()
        prompts = [row[real].tolist() for row, real in zip(input_ids, call.real, strict=True)]
        limits = {"batch_size": min(len(prompts), _MOST_ROWS), "context": config.max_length}
        if not streamer and all(_is_usual(x, config) for x in stopping_criteria):
            ids = _at_once(decoder, prompts, input_ids, config, limits | sampling)
        elif config.num_beams > 1:
            raise Unpackable("a beam search has a streamer, or stopping criteria of its own")
        else:
            with decoder.generator(**limits) as generator:
                columns = _columns(generator, prompts, sampling, _padding_token(config))
                ids = _by_steps(columns, input_ids, stopping_criteria, streamer)
        return (
            hf.GenerateDecoderOnlyOutput(sequences=ids) if config.return_dict_in_generate else ids
        )

    return optimized.own("generate")(**arguments | {"custom_generate": decode})


def _needs_own_loop(what: str) -> Unpackable:
    return Unpackable(f"{what} needs transformers' own loop")


def _is_usual(criterion: Any, config: Any) -> bool:
    """Whether the scheduler's own options say the same."""
    if type(criterion) is hf.EosTokenCriteria:
        return bool(criterion.eos_token_id.flatten().tolist() == _end_tokens(config))
    return type(criterion) is hf.MaxLengthCriteria and criterion.max_length == config.max_length


def _end_tokens(config: Any) -> list[int]:
    ends = config.eos_token_id
    return [] if ends is None else torch.as_tensor(ends).flatten().tolist()


def _padding_token(config: Any) -> int:
    return int([*_end_tokens(config), 0][0] if config.pad_token_id is None else config.pad_token_id)


def _sampling(config: Any, processors: Any, call: Call) -> dict[str, Any]:
    """The scheduler's options for transformers' settings."""
    mode, width = config.get_generation_mode(), call.shape[1]
    modes = hf.GenerationMode
    if mode not in (modes.GREEDY_SEARCH, modes.SAMPLE, modes.BEAM_SEARCH):
        raise _needs_own_loop(mode.value)
    if config.token_healing:
        raise _needs_own_loop("token_healing")
    for name in _EXTRAS if config.return_dict_in_generate else ():
        if getattr(config, name):
            raise _needs_own_loop(name)
    if config.cache_implementation not in (None, "dynamic"):
        raise _needs_own_loop("cache_implementation")
    options = {"temperature": float(bool(config.do_sample)), "top_k": 0}
    options |= {"max_tokens": config.max_length - width, "end_tokens": _end_tokens(config)}
    for kind in map(type, processors):
        if kind in _LENGTH_PROCESSORS:
            options["min_tokens"] = min(max(config.min_length - width, 0), options["max_tokens"])
        elif kind in _PROCESSORS:
            options[_PROCESSORS[kind][0]] = getattr(config, _PROCESSORS[kind][1])
        else:
            raise _needs_own_loop(kind.__name__)
    if "no_repeat_ngram_size" in options and not call.real.all():
        raise Unpackable("no_repeat_ngram_size counts the padding among a row's tokens")
    return options


def _at_once(
    decoder: Decoder, prompts: list[list[int]], ids: torch.Tensor, config: Any, options: Any
) -> torch.Tensor:
    """transformers has repeated each prompt for each of its beams or samples."""
    beams, wanted = config.num_beams, config.num_return_sequences
    if beams > 1:
        search = {"length_penalty": config.length_penalty, "early_stopping": config.early_stopping}
        options = options | search | {"beams": beams, "num_return_sequences": wanted}
        prompts, ids = prompts[::beams], ids[::beams].repeat_interleave(wanted, 0)
    found = decoder.generate(prompts, **options)
    results = [x for each in found for x in (each if isinstance(each, list) else [each])]
    rows = [torch.tensor(result.ids, dtype=ids.dtype) for result in results]
    return torch.cat([ids, torch.nn.utils.rnn.pad_sequence(rows, True, _padding_token(config))], 1)


def _columns(
    generator: Generator, prompts: list[list[int]], sampling: dict[str, Any], padding: int
) -> Callable[[list[bool]], list[int]]:
    """A function that gives each row's next token, and is told which rows are done. In the
    scheduler, rows may run ahead of each other."""
    waiting: dict[int, collections.deque[int]] = {}
    for row, prompt in enumerate(prompts):
        seed = {"seed": sampling["seed"] + row} if "seed" in sampling else {}
        waiting[generator.submit(prompt, **sampling | seed)] = collections.deque()
    unfinished = set(waiting)

    def next_token(request: int, is_done: bool) -> int:
        # With no end token, transformers goes on with a row that has met a criterion.
        if is_done and sampling["end_tokens"]:
            if request in unfinished:
                unfinished.remove(request)
                generator.cancel(request)
            return padding
        while not waiting[request]:
            for update in generator.step():
                if update.error:
                    raise RuntimeError(update.error)
                waiting[update.request] += update.ids
                if update.result:
                    unfinished.remove(update.request)
        return waiting[request].popleft()

    return lambda done: [next_token(*row) for row in zip(waiting, done, strict=True)]


def _by_steps(
    next_column: Callable[[list[bool]], list[int]], ids: torch.Tensor, criteria: Any, streamer: Any
) -> torch.Tensor:
    is_done = torch.zeros(len(ids), dtype=torch.bool)
    if streamer:
        streamer.put(ids)
    while not is_done.all():
        column = torch.tensor(next_column(is_done.tolist()), dtype=ids.dtype)
        ids = torch.cat([ids, column[:, None]], 1)
        if streamer:
            streamer.put(column)
        is_done |= criteria(ids, None)
    if streamer:
        streamer.end()
    return ids


# ---- The decoder, and its check ----


def _traced(optimized: Optimized) -> Packed:
    """transformers gives positions to each model that takes them."""
    names = ("input_ids", POSITIONS) if POSITIONS in optimized.parameters else ("input_ids",)
    call = Call({name: torch.zeros(1, 1, dtype=torch.long) for name in names}, {})
    with torch.no_grad():
        packed = optimized.traced(optimized.variant(), call)
    if packed.trace.fields.keys() != {"logits"}:
        raise Unpackable(f"its configuration asks for {', '.join(packed.trace.fields)}")
    return packed


def _decoder_for(optimized: Optimized, call: Call, length: int) -> Decoder:
    packed, library = _traced(optimized), optimized.library
    trace, storage = packed.trace, optimized.options.storage
    for each in max(call.shape[1], 2), length:
        if line := trace.guards.broken_at(each):
            raise Unpackable(f"{line} branches on the length, and goes another way for {each}")

    def decoder_in(storage: Storage) -> Decoder:
        if storage not in packed.decoders:
            packed.decoders[storage] = Decoder(trace, library.weights, storage, _ANY_CONTEXT)
        decoder: Decoder = packed.decoders[storage]
        decoder.refresh()
        return decoder

    # Rows with padding are checked first, since that covers the others too.
    def compare(layout: str) -> None:
        check.remembered(
            packed.checked,
            ("generate", layout),
            lambda: _check(optimized, decoder_in(storage.unrounded), layout),
        )

    try:
        compare("left")
    except Unpackable:
        if not call.real.all():
            raise
        compare("whole")
    return decoder_in(storage)


def _check(optimized: Optimized, decoder: Decoder, layout: str) -> None:
    """Compares the log-probabilities of the tokens that the model's own `generate` gives."""
    model = optimized.model
    with check.checking(model), torch.no_grad(), check.set_to_true(check.runs_padded):
        call = Call({"input_ids": torch.zeros(1, 1, dtype=torch.long)}, {})
        sample = call.sample_of(layout, *optimized.token_ids())
        ids, real = sample.tokens["input_ids"], sample.real
        config = transformers.GenerationConfig(
            max_new_tokens=_CHECKED_TOKENS,
            min_new_tokens=_CHECKED_TOKENS,
            do_sample=False,
            num_beams=1,
            num_return_sequences=1,
            output_logits=True,
            return_dict_in_generate=True,
            pad_token_id=0,
        )
        saved, model.generation_config = model.generation_config, transformers.GenerationConfig()
        try:
            own = optimized.own("generate")(
                ids, generation_config=config, attention_mask=sample.mask
            )
        finally:
            model.generation_config = saved
        new, logits = own.sequences[:, -_CHECKED_TOKENS:], torch.stack(own.logits, 1)
        rows = [[*x[kept].tolist(), *y.tolist()] for x, kept, y in zip(ids, real, new, strict=True)]
        scores = decoder.score(rows, chunk=_CHECKED_CHUNK)
        found = torch.stack([torch.from_numpy(row[-_CHECKED_TOKENS:]) for row in scores])
        wanted = logits.log_softmax(-1).gather(2, new[..., None])[..., 0]
        spread = float(logits[logits > torch.finfo(torch.float16).min].std())
        tolerance = check.tolerance_for([*model.parameters()])
        error = float((found - wanted).square().mean().sqrt())
        check.require_close("a generated token's log-probability", error, spread, tolerance)


def language_model(optimized: Optimized, folder: Path) -> Decoder:
    """A decoder of its own, with the tokenizer and the settings in a folder."""
    config = optimized.model.config.get_text_config()
    context = getattr(config, "max_position_embeddings", None) or _ANY_CONTEXT
    with optimized.options.lock:
        _decoder_for(
            optimized, Call({"input_ids": torch.zeros(1, 1, dtype=torch.long)}, {}), context
        )
        return Decoder(
            _traced(optimized).trace, Weights(), optimized.options.storage, context, folder
        )
