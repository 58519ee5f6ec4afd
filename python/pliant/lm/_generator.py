"""A continuous batch, which requests join and leave between steps."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict, Unpack

import numpy as np
from numpy.typing import NDArray

from .._binding.c import (
    Callbacks,
    CallLock,
    check,
    choice,
    decode,
    encode,
    ffi,
    last_error,
    lib,
    positive,
    read_info,
    sized,
)
from .._calls.store import Path
from ._closing import Closable
from ._text import Tokenizer, resolve, text_at


@dataclass(frozen=True)
class MaskQuery:
    """What a `token_mask` is asked before each token of a sequence, in order, and only once."""

    request: int  # or the index of the record
    sequence: int
    ids: list[int]  # the new tokens so far
    # Token i may come next if bit i % 32 of mask[i // 32] is set, as all are at first.
    mask: NDArray[np.int32]

    def allow_only(self, tokens: Sequence[int]) -> None:
        allowed = np.zeros(32 * len(self.mask), bool)
        allowed[list(tokens)] = True
        self.mask[:] = np.packbits(allowed, bitorder="little").view(np.int32)


class Sampling(TypedDict, total=False):
    """How to continue a prompt. What is left out follows the model's generation_config.json."""

    max_tokens: int
    min_tokens: int
    temperature: float  # 0 is greedy
    top_k: int
    top_p: float
    min_p: float
    typical_p: float
    repetition_penalty: float
    no_repeat_ngram_size: int
    suppress_tokens: Sequence[int]
    bad_words_ids: Sequence[Sequence[int]]
    stop: str | Sequence[str]
    ignore_eos: bool
    end_tokens: Sequence[int]  # in place of the model's
    seed: int  # without one, each call has a new one
    beams: int
    length_penalty: float
    early_stopping: bool | Literal["never"]
    num_return_sequences: int
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float]
    logprobs: bool
    prompt_logprobs: bool
    top_logprobs: int  # alternatives for each of those log-probabilities
    token_mask: Callable[[MaskQuery], object]  # changes the query's mask in place
    cache_salt: str  # only requests with the same one share prefixes


_EARLY_STOPPING = {
    name: getattr(lib, f"PLI_EARLY_STOPPING_{name.upper()}") for name in ("True", "False", "never")
}


def _mask_callback(token_mask: Callable[[MaskQuery], object], callbacks: Callbacks) -> Any:
    def ask(_: Any, query: Any) -> Any:
        words = np.frombuffer(ffi.buffer(query.mask, (query.vocabulary + 31) // 32 * 4), np.int32)
        mask = words.copy()  # which the function may keep
        try:
            ids = ffi.unpack(query.ids, query.count)
            token_mask(MaskQuery(query.request, query.sequence, ids, mask))
        except BaseException as error:
            message = ffi.new("char[]", f"the token mask raised {error!r}".encode(errors="replace"))
            lib.pli_fail(lib.PLI_ERROR_ARGUMENT, b"%s", message)
            raise
        words[:] = mask
        return lib.PLI_OK

    return callbacks.wrap("pli_status(void *, pli_mask_query *)", ask, lib.PLI_ERROR_ARGUMENT)


def request_options(sampling: Sampling, callbacks: Callbacks) -> tuple[Any, list[Any]]:
    """A pli_request_options, and what must stay alive with it, as must `callbacks`."""
    if unknown := set(sampling) - set(Sampling.__annotations__):
        raise TypeError(f"{min(unknown)} is not an option of generation")
    held: list[Any] = []

    def array(ctype: str, items: Any) -> Any:
        held.append(ffi.new(f"{ctype}[]", items))
        return held[-1]

    def token_lists(lists: Sequence[Sequence[int]]) -> Any:
        rows = [[operator.index(token) for token in row] for row in lists]
        return array("pli_tokens", [(array("int32_t", row), len(row)) for row in rows])

    def fields_for(name: str, value: Any) -> dict[str, Any]:
        match name:
            case "stop":
                texts = [value] if isinstance(value, str) else value
                stops = array("char *", [array("char", encode(text)) for text in texts])
                return {"stops": stops, "stop_count": len(stops)}
            case "suppress_tokens" | "end_tokens":
                return {name: token_lists([value])}
            case "bad_words_ids":
                return {name: token_lists(value), "bad_word_count": len(value)}
            case "seed":
                return {name: value, "has_seed": True}
            case "early_stopping":
                return {name: choice(name, str(value), _EARLY_STOPPING)}
            case "beams" | "num_return_sequences":
                return positive(**{name: value})
            case "logit_bias":
                biases = [(operator.index(token), bias) for token, bias in value.items()]
                return {name: array("pli_logit_bias", biases), "logit_bias_count": len(biases)}
            case "token_mask":
                return {name: _mask_callback(value, callbacks)}
            case "cache_salt":
                return {name: array("char", encode(value))}
            case "ignore_eos" | "logprobs" | "prompt_logprobs":
                return {name: bool(value)}
            case "presence_penalty" | "frequency_penalty" | "top_logprobs":
                return {name: value}
        return {name: (True, value)}

    fields: dict[str, Any] = {}
    for name, value in sampling.items():
        if value is not None:
            fields |= fields_for(name, value)
    return sized("pli_request_options", **fields), held


TopLogprobs = list[dict[int, float]]
"""For each token, the likeliest in its place with their log-probabilities, best first."""


def _values(logprobs: Any) -> list[float]:
    return list(ffi.unpack(logprobs.values, logprobs.count)) if logprobs.count else []


def _alternatives(logprobs: Any) -> TopLogprobs:
    top, width = logprobs.top, logprobs.top_count
    return [
        {top[k].id: top[k].logprob for k in range(i * width, (i + 1) * width)}
        for i in range(logprobs.count if width else 0)
    ]


@dataclass(frozen=True)
class Generation:
    ids: list[int]  # the new tokens, with the one that stopped them
    text: str | None  # None with no tokenizer
    stop: str  # "eos", "text", "length" or "context"
    seed: int | None = None  # gives these tokens again for its prompt; None if it was not sampled

    # These four are empty unless they were asked for.
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: TopLogprobs = field(default_factory=list)
    prompt_logprobs: list[float] = field(default_factory=list)  # of each token but the first
    prompt_top_logprobs: TopLogprobs = field(default_factory=list)

    cached_tokens: int = field(default=0, compare=False)  # of the prompt, from the prefix cache


def generation_of(result: Any) -> Generation:
    ids = [result.ids[i] for i in range(result.count)]
    text = text_at(result.text, result.text_length) if result.text else None
    stop = decode(lib.pli_stop_reason_name(result.stop))
    return Generation(
        ids,
        text,
        stop,
        result.seed if result.sampled else None,
        _values(result.logprobs),
        _alternatives(result.logprobs),
        _values(result.prompt_logprobs),
        _alternatives(result.prompt_logprobs),
        result.cached_tokens,
    )


def add_result(results: list[Any], result: Any) -> None:
    """Keeps one item for each record: a Generation, or a list of them if it has several."""
    if result.sequences == 1:
        results.append(generation_of(result))
    elif result.sequence == 0:
        results.append([generation_of(result)])
    else:
        results[-1].append(generation_of(result))


@dataclass(frozen=True)
class Update:
    """A request's new output. The last update of each sequence has a result or an error."""

    request: int
    ids: list[int]
    text: str
    result: Generation | None
    error: str | None
    sequence: int = 0  # with num_return_sequences, they come one after another
    logprobs: list[float] = field(default_factory=list)  # of `ids`, if they were asked for
    top_logprobs: TopLogprobs = field(default_factory=list)


def _update_of(news: Any) -> Update:
    return Update(
        news.request,
        [news.ids[i] for i in range(news.count)],
        text_at(news.text, news.text_length),
        generation_of(news.result) if news.result else None,
        decode(news.error) if news.error else None,
        news.sequence,
        _values(news.logprobs),
        _alternatives(news.logprobs),
    )


class Speculation:
    """The fields that `speculate` and `draft_tokens` stand for, and any draft model's lock."""

    def __init__(self, speculate: Any, draft_tokens: int | None, target: Any) -> None:
        self.fields = positive(max_draft_tokens=draft_tokens)
        self._lock: CallLock | None = None
        if hasattr(speculate, "_pointer"):
            self.fields["draft_model"] = speculate._pointer
            self._lock = None if speculate is target else speculate._call_lock
        elif speculate == "lookup":
            self.fields["prompt_lookup"] = True
        elif speculate is not None:
            raise TypeError(f'speculate must be "lookup" or a loaded Model, not {speculate!r}')

    def held(self) -> AbstractContextManager[None]:
        return self._lock.held() if self._lock else nullcontext()


@dataclass(frozen=True, eq=False)
class Adapter:
    """Made by `Generator.load_adapter`, for that generator's requests."""

    _generator: Generator = field(repr=False)
    _pointer: Any = field(repr=False)


class Generator(Closable):
    """Made by `Model.generator`. Iterating over it takes steps until no request is left."""

    def __init__(
        self,
        model: Any,
        lock: CallLock,
        tokenizer: Tokenizer | None,
        speculation: Speculation,
        options: Any,
    ) -> None:
        self._tokenizer = tokenizer
        self._masks: dict[int, Callbacks] = {}  # of the unfinished requests that have one
        with lock.held(), speculation.held():
            pointer = lib.pli_generator_new(model, options)
        super().__init__(pointer, lib.pli_generator_free, lock, model, speculation)

    def load_adapter(self, folder: Path, *, revision: str | None = None) -> Adapter:
        """A LoRA adapter that requests may name, from a folder or the hub. It compiles now."""
        found = resolve(folder, revision)
        with self._call_lock.held():
            pointer = lib.pli_generator_load_adapter(self._open(), found)
        if not pointer:
            raise last_error()
        return Adapter(self, pointer)

    def _encode(self, text: str, adapter: Adapter | None) -> list[int]:
        with self._call_lock.held():  # an adapter's tokenizer lasts only while it is open
            self._open()
            tokenizer = self._tokenizer
            if adapter:
                found = lib.pli_adapter_tokenizer(adapter._pointer)
                tokenizer = Tokenizer._viewing(found, self) if found else None
            if tokenizer is None:
                raise ValueError("the model has no tokenizer, so a prompt must be token ids")
            return tokenizer.encode(text)

    def submit(
        self,
        prompt: str | Sequence[int],
        *,
        adapter: Adapter | None = None,
        **sampling: Unpack[Sampling],
    ) -> int:
        """Queues a request, and returns its number."""
        if adapter is not None and not (
            isinstance(adapter, Adapter) and adapter._generator is self
        ):
            raise ValueError("adapter must come from this generator's load_adapter")
        if isinstance(prompt, str):
            prompt = self._encode(prompt, adapter)
        ids, request = [operator.index(token) for token in prompt], ffi.new("int64_t *")
        callbacks = Callbacks()
        options, _held = request_options(sampling, callbacks)
        options.adapter = adapter._pointer if adapter else ffi.NULL
        with self._call_lock.held():
            check(lib.pli_generator_submit(self._open(), ids, len(ids), options, request))
            if options.token_mask:
                self._masks[request[0]] = callbacks
        return int(request[0])

    def cancel(self, request: int) -> None:
        with self._call_lock.held():
            check(lib.pli_generator_cancel(self._open(), request))
            self._masks.pop(request, None)

    def step(self) -> list[Update]:
        """One call of the model: a token for each decoding request, and a chunk of prompts."""
        updates = []
        with self._call_lock.held():
            check(lib.pli_generator_step(self._open()))
            self._raise_interruption()
            while news := lib.pli_generator_next_update(self._pointer):
                updates.append(_update_of(news))
                if news.error or (news.result and news.sequence + 1 == news.result.sequences):
                    self._masks.pop(news.request, None)
        return updates

    def _raise_interruption(self) -> None:
        """An ordinary exception in a mask ends only its request, but Ctrl-C must get through."""
        for callbacks in self._masks.values():
            error, callbacks.error = callbacks.error, None
            if error and not isinstance(error, Exception):
                raise error

    def __iter__(self) -> Iterator[Update]:
        while True:
            updates = self.step()
            yield from updates
            if not (updates or self.info["running"] or self.info["waiting"]):
                return

    @property
    def info(self) -> dict[str, Any]:
        """See pli_generator_info."""
        with self._call_lock.held():
            return read_info("pli_generator_info", lib.pli_generator_get_info, self._open())
