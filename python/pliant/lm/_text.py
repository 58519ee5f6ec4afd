"""Tokenizers, and the records that a model reads."""

from __future__ import annotations

import json
import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from .._c import check, encode, ffi, lib, own, sized
from .._errors import ArgumentError

Record = str | Sequence[int] | Mapping[str, Any]
"""Text, token ids, or a dict like a line of a data file: {"prompt": ..., "completion": ...}."""


@dataclass(frozen=True)
class Data:
    """Records, and how to read them: see pli_data_options and pli_chat_options.

    `format` ("json", "jsonl", "text", "csv" or "tsv") and `columns` are for a file. With `chat`,
    texts and prompts are the user's turns.
    """

    records: Iterable[Record] | os.PathLike[str]
    _: KW_ONLY
    format: str | None = None
    columns: str | None = None
    chat: bool = False
    system: str | None = None
    variables: Mapping[str, Any] | None = None


Records = Iterable[Record] | os.PathLike[str] | Data
"""Or a pathlib.Path to a data file."""

_FORMATS = {
    None: lib.PLI_DATA_DEFAULT,
    "json": lib.PLI_DATA_JSON,
    "jsonl": lib.PLI_DATA_JSON,
    "text": lib.PLI_DATA_TEXT,
    "csv": lib.PLI_DATA_CSV,
    "tsv": lib.PLI_DATA_TSV,
}


def _string(text: str | None) -> Any:
    return None if text is None else ffi.new("char[]", encode(text))


def resolve(name: str | os.PathLike[str], revision: str | None, skip_weights: bool = False) -> Any:
    """The folder of a model, downloaded if need be."""
    text = _string(revision)
    options = sized("pli_hub_options", revision=text, skip_weights=skip_weights)
    return own(lib.pli_hub_resolve(encode(os.fspath(name)), options), lib.pli_text_free)


def text_at(pointer: Any, length: int) -> str:
    return str(ffi.unpack(pointer, length).decode(errors="replace")) if length else ""


def _add(data: Any, record: Any) -> int:
    if isinstance(record, Mapping) and "messages" in record:
        line = json.dumps(dict(record)).encode()
        return int(lib.pli_data_add_json(data, line, len(line)))
    if isinstance(record, Mapping) and set(record) == {"prompt", "completion"}:
        prompt, completion = record["prompt"].encode(), record["completion"].encode()
        return int(
            lib.pli_data_add_completion(data, prompt, len(prompt), completion, len(completion))
        )
    if isinstance(record, Mapping):
        if set(record) not in ({"text"}, {"ids"}):
            raise ArgumentError(
                f"a record has text, ids, messages, or prompt and completion; not {list(record)}"
            )
        (record,) = record.values()
    if isinstance(record, str):
        text = record.encode()
        return int(lib.pli_data_add_text(data, text, len(text)))
    ids = [operator.index(token) for token in record]
    return int(lib.pli_data_add_ids(data, ids, len(ids)))


def data_of(records: Records) -> Any:
    given = records if isinstance(records, Data) else Data(records)
    if not given.chat and (given.system is not None or given.variables is not None):
        raise ArgumentError("system and variables need chat=True")
    data = _open(given)
    if given.chat:
        system, variables = _string(given.system), _string(json.dumps(dict(given.variables or {})))
        options = sized("pli_chat_options", system=system, variables=variables)
        check(lib.pli_data_set_chat(data, options))
    return data


def _open(given: Data) -> Any:
    records, columns = given.records, _string(given.columns)
    if given.format not in _FORMATS:
        raise ArgumentError(f"format must be json, jsonl, text, csv or tsv, not {given.format!r}")
    if isinstance(records, os.PathLike):
        options = sized("pli_data_options", format=_FORMATS[given.format], columns=columns)
        return own(lib.pli_data_open(encode(os.fspath(records)), options), lib.pli_data_free)
    if given.format or given.columns:
        raise ArgumentError("format and columns are for a pathlib.Path to a file")
    if isinstance(records, str):
        raise TypeError("expected a list of records, or a pathlib.Path to a file of them")
    data = own(lib.pli_data_new(), lib.pli_data_free)
    for record in records:
        check(_add(data, record))
    return data


class Tokenizer:
    """From a tokenizer.json, a folder that holds one, or the name of a model on the hub."""

    def __init__(self, name: str | os.PathLike[str], *, revision: str | None = None) -> None:
        path = encode(os.fspath(name)) if os.path.isfile(name) else resolve(name, revision, True)
        self._pointer = own(lib.pli_tokenizer_load(path), lib.pli_tokenizer_free)

    @classmethod
    def _viewing(cls, pointer: Any, owner: object) -> Tokenizer:
        tokenizer = cls.__new__(cls)
        tokenizer._pointer = ffi.gc(pointer, lambda _: owner)
        return tokenizer

    def encode(self, text: str, *, post_process: bool = True) -> list[int]:
        """`post_process` adds what the file asks for, such as BOS."""
        data, tokens = text.encode(), ffi.new("pli_tokens *")
        try:
            check(lib.pli_tokenizer_encode(self._pointer, data, len(data), post_process, tokens))
            return list(ffi.unpack(tokens.ids, tokens.count)) if tokens.count else []
        finally:
            lib.pli_tokens_free(tokens)

    def render_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        add_generation_prompt: bool = True,
        **variables: Any,
    ) -> str:
        """The text of a chat, by the model's template. Encode it with post_process=False."""
        chat, length = json.dumps({"messages": messages, **variables}).encode(), ffi.new("size_t *")
        text = lib.pli_tokenizer_render_chat(self._pointer, chat, add_generation_prompt, length)
        with own(text, lib.pli_text_free) as held:
            return text_at(held, length[0])

    def decode(self, ids: Iterable[int]) -> str:
        """Special tokens give no text."""
        pieces, text, length = [], ffi.new("char **"), ffi.new("size_t *")
        with own(lib.pli_detokenizer_new(self._pointer), lib.pli_detokenizer_free) as decoder:
            for token in ids:
                check(lib.pli_detokenizer_push(decoder, operator.index(token), text, length))
                pieces.append(text_at(text[0], length[0]))
            check(lib.pli_detokenizer_finish(decoder, text, length))
            return "".join(pieces) + text_at(text[0], length[0])
