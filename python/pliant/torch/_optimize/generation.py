"""transformers' `generate`, with Pliant's scheduler and paged cache in place of its loop."""

from typing import Any, TypeVar

import torch
import transformers
from transformers import generation as hf

from ..._calls.store import Path
from .. import _internals
from .._segment import draw_seed
from .._threads import shorten_openmp_spin
from . import check, loops
from .batch import POSITIONS, Call
from .decoder import ANY_CONTEXT, Decoder, Stepper
from .forward import Optimized
from .packed import Packed
from .programs import Library
from .recorder import MASK
from .refusal import Unpackable
from .settings import is_from_settings, scheduler_options
from .weights import Storage

_POSITIONAL = ("inputs", "generation_config", "logits_processor", "stopping_criteria")
_CACHES = ("cache", "past_key_values")
_OWN_LOOP = ["assistant_model", "custom_generate", "synced_gpus", "cache_implementation"]
_OWN_LOOP += [*_CACHES, POSITIONS]
_PREPARED = {MASK, POSITIONS, "logits_to_keep", "use_cache", *_CACHES}  # by transformers itself
_MODES = (hf.GenerationMode.GREEDY_SEARCH, hf.GenerationMode.SAMPLE, hf.GenerationMode.BEAM_SEARCH)
_CHECKED_TOKENS = 3
_MOST_ROWS = 256  # at once

Kind = TypeVar("Kind", Decoder, Stepper)


def generate(optimized: Optimized, *args: Any, **kwargs: Any) -> Any:
    own = optimized.own("generate")
    if check.runs_padded.get():
        return own(*args, **kwargs)
    shorten_openmp_spin()
    with optimized.options.lock:
        try:
            if len(args) > len(_POSITIONAL):
                raise Unpackable(f"it has more than {len(_POSITIONAL)} arguments by position")
            return _packed(optimized, dict(zip(_POSITIONAL, args, strict=False)) | kwargs)
        except Unpackable as why:
            optimized.options.refuse(optimized.model, "generate", why)
        with check.set_to_true(check.runs_padded):
            return own(*args, **kwargs)


def _needs_own_loop(what: str) -> Unpackable:
    return Unpackable(f"{what} needs transformers' own loop")


def _is_given(argument: Any) -> bool:
    return not (argument is None or argument is False or (type(argument) is dict and not argument))


def _packed(optimized: Optimized, arguments: dict[str, Any]) -> Any:
    """transformers reads the settings and prepares the inputs as usual, and then calls `decode`."""
    model = optimized.model
    if model.config.is_encoder_decoder:
        raise Unpackable("it is an encoder and a decoder")
    if _internals.hooks_of(model):
        raise _needs_own_loop("a hook on the model")
    if type(model).generate is not transformers.GenerationMixin.generate:
        raise Unpackable("its class has a `generate` of its own")
    preparer = getattr(model.prepare_inputs_for_generation, "__self__", None)
    if getattr(getattr(preparer, "active_peft_config", None), "is_prompt_learning", False):
        raise _needs_own_loop("peft's prompt learning")
    for name in _OWN_LOOP:
        if _is_given(arguments.get(name)):
            raise _needs_own_loop(name)
    # transformers gives neither of these to a loop that is not its own.
    streamer, tokenizer = arguments.pop("streamer", None), arguments.pop("tokenizer", None)
    configs = arguments.get("generation_config"), model.generation_config
    given, default = (getattr(config, "stop_strings", None) for config in configs)
    stops = arguments.get("stop_strings", given or default)
    if tokenizer is not None and stops:
        criteria = hf.StoppingCriteriaList(arguments.get("stopping_criteria") or ())
        criteria.append(hf.StopStringCriteria(tokenizer, stops))
        arguments |= {"stop_strings": None, "stopping_criteria": criteria}

    def decode(
        _: Any,
        input_ids: torch.Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **inputs: Any,
    ) -> Any:
        call = _admitted(input_ids, generation_config, inputs)
        options = scheduler_options(generation_config, logits_processor, stopping_criteria, call)
        options = "logits_processor" if arguments.get("logits_processor") else options
        steering = logits_processor, stopping_criteria, streamer
        fields = _decode(optimized, call, generation_config, options, *steering)
        if generation_config.return_dict_in_generate:
            return hf.GenerateDecoderOnlyOutput(**fields)
        return fields["sequences"]

    return optimized.own("generate")(**arguments | {"custom_generate": decode})


def _admitted(ids: torch.Tensor, config: Any, inputs: dict[str, Any]) -> Call:
    if (mode := config.get_generation_mode()) not in _MODES:
        raise _needs_own_loop(mode.value)
    settings = {"token_healing": config.token_healing}
    settings["cache_implementation"] = config.cache_implementation not in (None, "dynamic")
    if config.return_dict_in_generate:
        settings |= {x: getattr(config, x) for x in ("output_attentions", "output_hidden_states")}
    for name, value in (inputs | settings).items():
        if name not in _PREPARED and _is_given(value):
            raise _needs_own_loop(name)
    call = Call({"input_ids": ids}, {}, inputs.get(MASK))
    if not ids.numel() or (call.mask is not None and (call.has_gaps or not call.real[:, -1].all())):
        raise Unpackable("a prompt is empty, or has padding that is not on its left")
    return call


def _unpadded(ids: torch.Tensor, real: torch.Tensor) -> loops.Prompts:
    """The padding is on the left."""
    return [row[-count:] for row, count in zip(ids.tolist(), real.sum(1).tolist(), strict=True)]


def _decode(
    optimized: Optimized,
    call: Call,
    config: Any,
    options: dict[str, Any] | str,
    processors: Any,
    criteria: Any,
    streamer: Any,
) -> dict[str, Any]:
    """`options` are the scheduler's, or name what it lacks."""
    packed, ids = _traced(optimized, call, config.max_length), call.tokens["input_ids"]
    if packed.trace.counts_columns and not call.real.all():
        options = "a position that counts the padding before it"
    is_watched = streamer or not all(is_from_settings(x, config) for x in criteria)
    if config.num_beams > 1 and (is_watched or isinstance(options, str)):
        lacking = options if isinstance(options, str) else "a streamer or stopping_criteria"
        raise _needs_own_loop(f"{lacking} in a beam search")
    prompts = _unpadded(ids, call.real)
    if isinstance(options, str):
        names = ("scores", "logits") if config.return_dict_in_generate else ()
        kept: dict[str, Any] = {name: () for name in names if getattr(config, f"output_{name}")}
        step = _checked(optimized, packed, Stepper, call).start((~call.real).sum(1))
        columns = loops.processed(step, prompts, processors, config.do_sample, kept)
        ids = loops.by_columns(
            columns, ids, config, lambda x: criteria(x, kept.get("scores")), streamer
        )
        return {"sequences": ids, **kept}
    options = options | ({"seed": draw_seed()} if config.do_sample else {})
    limits = {"batch_size": min(len(prompts), _MOST_ROWS), "context": config.max_length}
    decoder = _checked(optimized, packed, Decoder, call)
    if not is_watched:
        return {"sequences": loops.at_once(decoder, prompts, ids, config, limits | options)}
    with decoder.generator(**limits) as generator:
        columns = loops.scheduled(generator, prompts, options)
        return {
            "sequences": loops.by_columns(
                columns, ids, config, lambda x: criteria(x, None), streamer
            )
        }


# ---- The decoder, and its check ----


def _one_token(*names: str) -> Call:
    return Call({name: torch.zeros(1, 1, dtype=torch.long) for name in ("input_ids", *names)}, {})


def _traced(optimized: Optimized, call: Call, length: int) -> Packed:
    """The trace, if it holds for these prompts and up to this length."""
    # transformers gives positions to each model that takes them.
    traced = _one_token(POSITIONS) if POSITIONS in optimized.parameters else _one_token()
    with torch.no_grad():
        packed = optimized.traced(optimized.variant(), traced)
    if packed.trace.fields.get("logits") not in packed.trace.outputs:
        raise Unpackable("it gives no logits for each token")
    if not packed.trace.is_causal:
        raise Unpackable("its attention is not causal")
    for each in max(call.shape[1], 2), length:
        packed.trace.guards.require(each)
    if packed.cache_windows is None:
        packed.cache_windows = _cache_windows(optimized.model.config)
    for window in packed.cache_windows - packed.trace.windows:
        if window < length:
            raise Unpackable(f"its cache keeps {window} tokens, but no mask has such a window")
    return packed


def _cache_windows(config: Any) -> set[int]:
    """transformers' cache forgets the tokens before these windows, whatever the masks say."""
    layers = transformers.DynamicCache(config=config).layers
    return {window for layer in layers if (window := getattr(layer, "sliding_window", None))}


def _checked(optimized: Optimized, packed: Packed, kind: type[Kind], call: Call) -> Kind:
    """The trace as a Decoder or a Stepper, once that has passed its check on such prompts."""
    storage = optimized.options.storage

    def made(storage: Storage) -> Kind:
        if (kind, storage) not in packed.decoders:
            packed.decoders[kind, storage] = kind(packed.trace, optimized.library, storage)
        decoder: Kind = packed.decoders[kind, storage]
        return decoder

    def compare(layout: str) -> None:
        def run() -> None:
            _compare(optimized, made(storage.unrounded), layout)

        check.remembered(packed.checked, (kind, layout), run)

    try:
        compare("left")  # which covers rows with no padding too
    except Unpackable:
        if not call.real.all():
            raise
        compare("whole")
    made(storage).refresh()
    return made(storage)


def _compare(optimized: Optimized, decoder: Decoder | Stepper, layout: str) -> None:
    """Compares the log-probabilities of the tokens that the model's own `generate` gives."""
    model, sample = optimized.model, _one_token().sample_of(layout, *optimized.token_ids())
    ids, real = sample.tokens["input_ids"], sample.real
    settings = {"max_new_tokens": _CHECKED_TOKENS, "pad_token_id": 0, "attention_mask": sample.mask}
    settings |= {"output_logits": True, "return_dict_in_generate": True}
    with check.checking(model), torch.no_grad(), check.set_to_true(check.runs_padded):
        model.generation_config = transformers.GenerationConfig()  # until the check ends
        own = optimized.own("generate")(ids, **settings)
        new, logits = own.sequences[:, -_CHECKED_TOKENS:], torch.stack(own.logits, 1)
        decoder.refresh()
        found = decoder.log_probs(_unpadded(ids, real), new, (~real).sum(1))
        wanted = logits.log_softmax(-1).gather(2, new[..., None])[..., 0]
        spread = float(logits[logits > torch.finfo(torch.float16).min].std())
        error = float((found - wanted).square().mean().sqrt())
        tolerance = check.tolerance_for([*model.parameters()])
        check.require_close("a generated token's log-probability", error, spread, tolerance)


def language_model(optimized: Optimized, folder: Path) -> Decoder:
    """A decoder of its own, with the tokenizer and the settings in a folder."""
    config, options = optimized.model.config.get_text_config(), optimized.options
    context = getattr(config, "max_position_embeddings", None) or ANY_CONTEXT
    with options.lock:
        packed = _traced(optimized, _one_token(), context)
        _checked(optimized, packed, Decoder, _one_token())
        return Decoder(packed.trace, Library(options), options.storage, context, folder)
