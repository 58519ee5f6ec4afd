"""Embedding, reranking and classifying. Options left as None have the defaults of pliant_lm.h."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable
from typing import Any, NamedTuple, TypedDict, Unpack

import numpy as np
from numpy.typing import NDArray

from .._binding.c import (
    Callbacks,
    CallLock,
    check,
    decode,
    encode,
    ffi,
    fields_of,
    lib,
    positive,
    sized,
)
from ._tables import rows_of
from ._text import Data, Records, data_of


class EncodeOptions(TypedDict, total=False):
    """See pli_encode_options."""

    truncate: bool
    max_length: int | None
    prompt: str | None
    prompt_name: str | None
    batch_size: int | None
    batch_tokens: int | None


class Classification(NamedTuple):
    """For a list of records, `label` is an array of names and `logits` has a row for each."""

    label: Any
    logits: NDArray[np.float32]


def _as_record(record: Any) -> Any:
    is_pair = isinstance(record, tuple | list | np.ndarray) and len(record) == 2
    if is_pair and all(isinstance(text, str) for text in record):
        return {"text": str(record[0]), "text_pair": str(record[1])}
    return record


def encoder_data_of(records: Records) -> Any:
    """As `data_of`, and a record may also be a pair of texts."""
    given = records if isinstance(records, Data) else Data(records)
    if isinstance(given.records, str | os.PathLike):
        return data_of(given)
    return data_of(dataclasses.replace(given, records=map(_as_record, rows_of(given.records))))


def _options_of(given: EncodeOptions, **more: Any) -> tuple[Any, object]:
    """The struct, and the strings that must outlive it."""
    if unknown := given.keys() - EncodeOptions.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    texts = {"prompt": given.get("prompt"), "prompt_name": given.get("prompt_name")}
    held = {key: ffi.new("char[]", encode(text)) for key, text in texts.items() if text is not None}
    limits = positive(
        max_length=given.get("max_length"),
        batch_size=given.get("batch_size"),
        batch_tokens=given.get("batch_tokens"),
    )
    truncate = given.get("truncate", False)
    return sized("pli_encode_options", truncate=truncate, **held, **limits, **more), held


class Encoding:
    """The methods of a Model that give one result for each whole text."""

    _pointer: Any
    _call_lock: CallLock
    throughput: dict[str, Any]

    def _encode(
        self, task: int, run: Callable[..., int], records: str | Records, options: Any
    ) -> NDArray[np.float32]:
        data = encoder_data_of([records] if isinstance(records, str) else records)
        info, throughput = sized("pli_encoder_info"), sized("pli_throughput")
        callbacks, values = Callbacks(), bytearray()

        def take_result(_: Any, result: Any) -> int:
            values.extend(ffi.buffer(result.values, 4 * result.count))
            return int(lib.PLI_OK)

        ctype = ffi.typeof(options.on_result)
        options.on_result = callbacks.wrap(ctype, take_result, lib.PLI_ERROR_ARGUMENT)
        with self._call_lock.held():
            check(lib.pli_model_get_encoder_info(self._pointer, task, options, info))
            callbacks.finish(run(self._pointer, data, options, throughput))
        self.throughput = fields_of(throughput)
        rows = np.frombuffer(values, np.float32).reshape(-1, info.count)
        return rows[0] if isinstance(records, str) else rows

    def embed(
        self,
        records: str | Records,
        *,
        dimensions: int | None = None,
        normalize: bool = False,
        **options: Unpack[EncodeOptions],
    ) -> NDArray[np.float32]:
        """A vector for a text, or a matrix with a row for each record, as SentenceTransformer's
        `encode` gives them. A text that is too long is refused, unless `truncate` is set."""
        struct, _held = _options_of(options, normalize=normalize, **positive(dimensions=dimensions))
        return self._encode(lib.PLI_TASK_EMBED, lib.pli_embed, records, struct)

    def rerank(
        self, query: str | None, records: str | Records, **options: Unpack[EncodeOptions]
    ) -> NDArray[np.float32]:
        """Each text's score for the query, in order, as CrossEncoder's `predict` gives it. If
        `query` is None, each record is a pair of a query and a text."""
        struct, _held = _options_of(options)
        text = None if query is None else query.encode()

        def run(model: Any, *arguments: Any) -> int:
            given = ffi.NULL if text is None else text
            return int(lib.pli_rerank(model, given, len(text or b""), *arguments))

        scores = self._encode(lib.PLI_TASK_RERANK, run, records, struct)
        return scores[..., 0] if scores.shape[-1] == 1 else scores

    def classify(self, records: str | Records, **options: Unpack[EncodeOptions]) -> Classification:
        """The label and the logits of a text, or of each text or pair of texts."""
        struct, _held = _options_of(options)
        logits = self._encode(lib.PLI_TASK_CLASSIFY, lib.pli_classify, records, struct)
        labels = np.array(self.labels)[logits.argmax(-1)]
        return Classification(labels if logits.ndim > 1 else str(labels), logits)

    @property
    def labels(self) -> list[str]:
        """The names of a classifier's labels, in the order of its logits."""
        names: list[str] = []
        while name := lib.pli_model_label(self._pointer, len(names)):
            names.append(decode(name))
        return names
