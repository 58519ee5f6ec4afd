"""Tokenizers, and the records that a model reads."""

from __future__ import annotations

import itertools
import json
import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Protocol

from .._binding.c import check, encode, ffi, lib, own, sized
from .._errors import ArgumentError
from ._tables import json_of, rows_of

Record = str | Sequence[int] | Mapping[str, Any]
"""Text, token ids, or a dict like a line of a data file: {"prompt": ..., "completion": ...}."""


class ArrowTable(Protocol):
    def __arrow_c_stream__(self, requested_schema: object = None) -> object: ...


Source = Iterable[Record] | ArrowTable | os.PathLike[str] | Iterable[os.PathLike[str]]
"""Records; a table from `datasets`, pandas or Arrow; or pathlib.Paths of files or folders."""


@dataclass(frozen=True)
class Data:
    """Records, and how to read them: see pli_data_options and pli_chat_options.

    `format` (as for the command), `encoding` and `mix_splits` are for files. With `chat`, texts
    and prompts are the user's turns.
    """

    records: Source
    _: KW_ONLY
    format: str | None = None
    encoding: str | None = None
    mix_splits: bool = False
    columns: str | None = None
    chat: bool = False
    system: str | None = None
    variables: Mapping[str, Any] | None = None
    template_as_is: bool = False
    """Train on chats even if the template leaves out part of a turn, or never ends one."""


Records = Source | Data

_FORMATS = {
    None: lib.PLI_DATA_DEFAULT,
    "json": lib.PLI_DATA_JSON,
    "jsonl": lib.PLI_DATA_JSON,
    "text": lib.PLI_DATA_TEXT,
    "csv": lib.PLI_DATA_CSV,
    "tsv": lib.PLI_DATA_TSV,
    "parquet": lib.PLI_DATA_PARQUET,
    "unquoted": lib.PLI_DATA_UNQUOTED,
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


def _add(data: Any, index: int, record: Any) -> int:
    if isinstance(record, Mapping):
        line = json_of(record)
        return int(lib.pli_data_add_json(data, line, len(line)))
    if isinstance(record, str):
        text = record.encode()
        return int(lib.pli_data_add_text(data, text, len(text)))
    try:
        ids = [operator.index(token) for token in record]
    except TypeError:
        raise TypeError(
            f"record {index} must be text, token ids or a dict, not {record!r:.80}"
        ) from None
    return int(lib.pli_data_add_ids(data, ids, len(ids)))


def data_of(records: Records) -> Any:
    given = records if isinstance(records, Data) else Data(records)
    if not given.chat and (given.system is not None or given.variables is not None):
        raise ArgumentError("system and variables need chat=True")
    data = _open(given)
    if given.template_as_is:
        check(lib.pli_data_take_template_as_is(data))
    if given.chat:
        system, variables = _string(given.system), _string(json.dumps(dict(given.variables or {})))
        options = sized("pli_chat_options", system=system, variables=variables)
        check(lib.pli_data_set_chat(data, options))
    return data


def _open_files(paths: Sequence[os.PathLike[str]], given: Data) -> Any:
    if given.format not in _FORMATS:
        names = ", ".join(filter(None, _FORMATS))
        raise ArgumentError(f"format must be one of {names}, not {given.format!r}")
    if not all(isinstance(path, os.PathLike) for path in paths):
        raise TypeError("expected either records or pathlib.Paths, not both")
    held = [_string(os.fspath(path)) for path in paths]
    columns, encoding = _string(given.columns), _string(given.encoding)
    options = sized(
        "pli_data_options",
        format=_FORMATS[given.format],
        columns=columns,
        encoding=encoding,
        mix_splits=given.mix_splits,
    )
    return own(lib.pli_data_open_files(held, len(held), options), lib.pli_data_free)


def _open(given: Data) -> Any:
    records = given.records
    if isinstance(records, str):
        raise TypeError("expected a list of records, or a pathlib.Path to a file of them")
    rows = iter([records] if isinstance(records, os.PathLike) else rows_of(records))
    first = list(itertools.islice(rows, 1))
    if first and isinstance(first[0], os.PathLike):
        return _open_files([*first, *rows], given)
    if given.format or given.encoding:
        raise ArgumentError("format and encoding are for a pathlib.Path to a file")
    data = own(lib.pli_data_new(), lib.pli_data_free)
    if given.columns is not None:
        check(lib.pli_data_set_columns(data, encode(given.columns)))
    for index, record in enumerate(itertools.chain(first, rows)):
        if given.columns is not None and not isinstance(record, Mapping):
            raise ArgumentError(
                "columns are for a pathlib.Path, a table, or records that are dicts"
            )
        check(_add(data, index, record))
    return data


@dataclass(frozen=True)
class Example:
    """A record as training takes it. `targets` says of each id whether it is learned."""

    ids: list[int]
    targets: list[bool]


@dataclass(frozen=True)
class Tokenized:
    """An encoder's input. `full_length` is the number of ids before truncation."""

    ids: list[int]
    type_ids: list[int]
    full_length: int


def _list_of(tokens: Any) -> list[int]:
    return list(ffi.unpack(tokens.ids, tokens.count)) if tokens.count else []


class Tokenizer:
    """From a tokenizer.json or vocab.txt, a folder that holds one, or a model on the hub."""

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
            return _list_of(tokens)
        finally:
            lib.pli_tokens_free(tokens)

    def encode_pair(
        self,
        first: str,
        second: str | None = None,
        *,
        max_length: int | None = None,
        lowercase: bool = False,
        post_process: bool = True,
    ) -> Tokenized:
        """One text or two, as an encoder takes them: see pli_pair_options."""
        if max_length is not None and max_length < 1:
            raise ArgumentError(f"max_length must be at least 1, not {max_length}")
        options = sized(
            "pli_pair_options",
            max_length=max_length or 0,
            lowercase=lowercase,
            no_post_process=not post_process,
        )
        data, other = first.encode(), b"" if second is None else second.encode()
        texts = data, len(data), ffi.NULL if second is None else other, len(other)
        ids, types, length = ffi.new("pli_tokens *"), ffi.new("pli_tokens *"), ffi.new("size_t *")
        try:
            check(lib.pli_tokenizer_encode_pair(self._pointer, *texts, options, ids, types, length))
            return Tokenized(_list_of(ids), _list_of(types), length[0])
        finally:
            lib.pli_tokens_free(ids)
            lib.pli_tokens_free(types)

    @property
    def max_length(self) -> int | None:
        """The `model_max_length` of the tokenizer's settings."""
        return int(lib.pli_tokenizer_max_length(self._pointer)) or None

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

    def targets(self, records: Records) -> list[Example]:
        """The tokens that `train` would take from each record, and which of them it would learn."""
        data, place, examples = data_of(records), ffi.new("pli_record **"), list[Example]()
        while True:
            check(lib.pli_data_next_with_targets(data, self._pointer, place))
            if not (record := place[0]):
                return examples
            columns = record.ids, record.targets
            examples.append(Example(*(list(x[0 : record.count]) if x else [] for x in columns)))

    def decode(self, ids: Iterable[int], *, keep_special: bool = False) -> str:
        """Special tokens give no text, unless they are kept."""
        pieces, text, length = [], ffi.new("char **"), ffi.new("size_t *")
        with own(lib.pli_detokenizer_new(self._pointer), lib.pli_detokenizer_free) as decoder:
            if keep_special:
                lib.pli_detokenizer_keep_special(decoder)
            for token in ids:
                check(lib.pli_detokenizer_push(decoder, operator.index(token), text, length))
                pieces.append(text_at(text[0], length[0]))
            check(lib.pli_detokenizer_finish(decoder, text, length))
            return "".join(pieces) + text_at(text[0], length[0])
