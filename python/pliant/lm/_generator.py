"""A continuous batch, which requests join and leave between steps."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self, TypedDict, Unpack

from .._binding.c import (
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
from ._text import Tokenizer, text_at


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
    seed: int  # without one, each call has a new one
    beams: int
    length_penalty: float
    early_stopping: bool | Literal["never"]
    num_return_sequences: int


_EARLY_STOPPING = {
    name: getattr(lib, f"PLI_EARLY_STOPPING_{name.upper()}") for name in ("True", "False", "never")
}


def request_options(sampling: Sampling) -> tuple[Any, list[Any]]:
    """A pli_request_options, and what must stay alive with it."""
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
            case "suppress_tokens":
                return {name: token_lists([value])}
            case "bad_words_ids":
                return {name: token_lists(value), "bad_word_count": len(value)}
            case "seed":
                return {name: value, "has_seed": True}
            case "early_stopping":
                return {name: choice(name, str(value), _EARLY_STOPPING)}
            case "beams" | "num_return_sequences":
                return positive(**{name: value})
            case "ignore_eos":
                return {name: value}
        return {name: (True, value)}

    fields: dict[str, Any] = {}
    for name, value in sampling.items():
        if value is not None:
            fields |= fields_for(name, value)
    return sized("pli_request_options", **fields), held


@dataclass(frozen=True)
class Generation:
    ids: list[int]  # the new tokens, with the one that stopped them
    text: str | None  # None with no tokenizer
    stop: str  # "eos", "text", "length" or "context"
    seed: int | None = None  # gives these tokens again for its prompt; None if it was not sampled


def generation_of(result: Any) -> Generation:
    ids = [result.ids[i] for i in range(result.count)]
    text = text_at(result.text, result.text_length) if result.text else None
    stop = decode(lib.pli_stop_reason_name(result.stop))
    return Generation(ids, text, stop, result.seed if result.sampled else None)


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


def _update_of(news: Any) -> Update:
    return Update(
        news.request,
        [news.ids[i] for i in range(news.count)],
        text_at(news.text, news.text_length),
        generation_of(news.result) if news.result else None,
        decode(news.error) if news.error else None,
        news.sequence,
    )


class Generator:
    """Made by `Model.generator`. Iterating over it takes steps until no request is left."""

    def __init__(
        self, model: Any, lock: CallLock, tokenizer: Tokenizer | None, options: Any
    ) -> None:
        self._call_lock, self._tokenizer = lock, tokenizer
        with lock.held():
            pointer = self._pointer = lib.pli_generator_new(model, options)
        if not pointer:
            raise last_error()
        self._free = weakref.finalize(self, lambda _: lib.pli_generator_free(pointer), model)
        self._free.atexit = False

    def close(self) -> None:
        with self._call_lock.held():
            self._free()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open(self) -> Any:
        if not self._free.alive:
            raise ValueError("the generator is closed")
        return self._pointer

    def submit(self, prompt: str | Sequence[int], **sampling: Unpack[Sampling]) -> int:
        """Queues a request, and returns its number."""
        if isinstance(prompt, str):
            if self._tokenizer is None:
                raise ValueError("the model has no tokenizer, so a prompt must be token ids")
            prompt = self._tokenizer.encode(prompt)
        ids, request = [operator.index(token) for token in prompt], ffi.new("int64_t *")
        options, _held = request_options(sampling)
        with self._call_lock.held():
            check(lib.pli_generator_submit(self._open(), ids, len(ids), options, request))
        return int(request[0])

    def cancel(self, request: int) -> None:
        with self._call_lock.held():
            check(lib.pli_generator_cancel(self._open(), request))

    def step(self) -> list[Update]:
        """One call of the model: a token for each decoding request, and a chunk of prompts."""
        updates = []
        with self._call_lock.held():
            check(lib.pli_generator_step(self._open()))
            while news := lib.pli_generator_next_update(self._pointer):
                updates.append(_update_of(news))
        return updates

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
