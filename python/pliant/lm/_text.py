"""Tokenizers, and the records that a model reads."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from .._c import check, encode, ffi, lib, own, sized
from .._errors import ArgumentError

Record = str | Sequence[int] | Mapping[str, Any]
"""Text, token ids, or a dict like a line of a data file: {"prompt": ..., "completion": ...}."""

Records = Iterable[Record] | os.PathLike[str]
"""Or a pathlib.Path to a JSON Lines file."""


def resolve(name: str | os.PathLike[str], revision: str | None, skip_weights: bool = False) -> Any:
    """The folder of a model, downloaded if need be."""
    text = None if revision is None else ffi.new("char[]", encode(revision))
    options = sized("pli_hub_options", revision=text, skip_weights=skip_weights)
    return own(lib.pli_hub_resolve(encode(os.fspath(name)), options), lib.pli_text_free)


def text_at(pointer: Any, length: int) -> str:
    return str(ffi.unpack(pointer, length).decode(errors="replace")) if length else ""


def _add(data: Any, record: Any) -> int:
    if isinstance(record, Mapping) and set(record) == {"prompt", "completion"}:
        prompt, completion = record["prompt"].encode(), record["completion"].encode()
        return int(
            lib.pli_data_add_completion(data, prompt, len(prompt), completion, len(completion))
        )
    if isinstance(record, Mapping):
        if set(record) not in ({"text"}, {"ids"}):
            raise ArgumentError(
                f"a record has text, ids, or prompt and completion; not {list(record)}"
            )
        (record,) = record.values()
    if isinstance(record, str):
        text = record.encode()
        return int(lib.pli_data_add_text(data, text, len(text)))
    ids = [operator.index(token) for token in record]
    return int(lib.pli_data_add_ids(data, ids, len(ids)))


def data_of(records: Records) -> Any:
    if isinstance(records, os.PathLike):
        return own(lib.pli_data_open(encode(os.fspath(records)), ffi.NULL), lib.pli_data_free)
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
        data = text.encode()
        with ffi.gc(ffi.new("pli_tokens *"), lib.pli_tokens_free) as tokens:
            check(lib.pli_tokenizer_encode(self._pointer, data, len(data), post_process, tokens))
            return [tokens.ids[i] for i in range(tokens.count)]

    def decode(self, ids: Iterable[int]) -> str:
        """Special tokens give no text."""
        pieces, text, length = [], ffi.new("char **"), ffi.new("size_t *")
        with own(lib.pli_detokenizer_new(self._pointer), lib.pli_detokenizer_free) as decoder:
            for token in ids:
                check(lib.pli_detokenizer_push(decoder, operator.index(token), text, length))
                pieces.append(text_at(text[0], length[0]))
            check(lib.pli_detokenizer_finish(decoder, text, length))
            return "".join(pieces) + text_at(text[0], length[0])
