"""A continuous batch, which requests join and leave between steps."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypedDict, Unpack

from .._c import Turn, check, decode, encode, ffi, last_error, lib, positive, read_info, sized
from ._text import Tokenizer, text_at


class Sampling(TypedDict, total=False):
    """How to continue a prompt. What is left out follows the model's generation_config.json."""

    max_tokens: int
    temperature: float  # 0 is greedy
    top_k: int
    top_p: float
    repetition_penalty: float
    stop: str | Sequence[str]
    ignore_eos: bool
    seed: int
    beams: int


def sampling_fields(sampling: Sampling) -> tuple[dict[str, Any], list[Any]]:
    """For an options struct, and what must stay alive with it."""
    if unknown := set(sampling) - set(Sampling.__annotations__):
        raise TypeError(f"{min(unknown)} is not an option of generation")
    positive(beams=sampling.get("beams"))
    fields: dict[str, Any] = {
        name: value if name in ("ignore_eos", "seed", "beams", "stop") else (True, value)
        for name, value in sampling.items()
        if value is not None
    }
    if "stop" not in fields:
        return fields, []
    stop = fields.pop("stop")
    texts = [
        ffi.new("char[]", encode(text)) for text in ([stop] if isinstance(stop, str) else stop)
    ]
    return fields | {"stops": ffi.new("char *[]", texts), "stop_count": len(texts)}, texts


@dataclass(frozen=True)
class Generation:
    ids: list[int]  # the new tokens, with the one that stopped them
    text: str | None  # None with no tokenizer
    stop: str  # "eos", "text", "length" or "context"


def generation_of(result: Any) -> Generation:
    ids = [result.ids[i] for i in range(result.count)]
    text = text_at(result.text, result.text_length) if result.text else None
    return Generation(ids, text, decode(lib.pli_stop_reason_name(result.stop)))


@dataclass(frozen=True)
class Update:
    """What is new of a request. Its last update has a result or an error."""

    request: int
    ids: list[int]
    text: str
    result: Generation | None
    error: str | None


def _update_of(news: Any) -> Update:
    return Update(
        news.request,
        [news.ids[i] for i in range(news.count)],
        text_at(news.text, news.text_length),
        generation_of(news.result) if news.result else None,
        decode(news.error) if news.error else None,
    )


class Generator:
    """Made by `Model.generator`. Iterating over it takes steps until no request is left."""

    def __init__(self, model: Any, turn: Turn, tokenizer: Tokenizer | None, options: Any) -> None:
        self._turn, self._tokenizer = turn, tokenizer
        with turn.taken():
            pointer = self._pointer = lib.pli_generator_new(model, options)
        if not pointer:
            raise last_error()
        self._free = weakref.finalize(self, lambda _: lib.pli_generator_free(pointer), model)
        self._free.atexit = False

    def close(self) -> None:
        with self._turn.taken():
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
        fields, _held = sampling_fields(sampling)
        options = sized("pli_request_options", **fields)
        with self._turn.taken():
            check(lib.pli_generator_submit(self._open(), ids, len(ids), options, request))
        return int(request[0])

    def cancel(self, request: int) -> None:
        with self._turn.taken():
            check(lib.pli_generator_cancel(self._open(), request))

    def step(self) -> list[Update]:
        """One call of the model: a token for each decoding request, and a chunk of prompts."""
        updates = []
        with self._turn.taken():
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
        with self._turn.taken():
            return read_info("pli_generator_info", lib.pli_generator_get_info, self._open())
