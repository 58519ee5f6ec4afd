"""Training a step at a time, with a weight for each token or a loss of the caller's own."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._binding.c import Callbacks, CallLock, check, ffi, lib, sized
from .._calls.store import Path, path_of
from .._errors import ArgumentError
from .._training.ranks import Communicator, before_collective, lock_of
from .._transforms.autodiff import value_and_grad
from ._closing import Closable
from ._tables import rows_of
from ._text import Data, Records, data_of
from ._training import TrainProgress, optional, progress_of

Loss = Callable[..., Any]


@dataclass(frozen=True, kw_only=True)
class TrainerResult(TrainProgress):
    logprobs: list[list[float]] = dataclasses.field(repr=False)
    """For each record, of each token but the first, from before the update."""


def _array(pointer: Any, count: int, dtype: Any) -> Any:
    """A view of C's memory."""
    return np.frombuffer(ffi.buffer(pointer, count * np.dtype(dtype).itemsize), dtype)


def _lists_of(scored: Any) -> list[list[float]]:
    offsets = _array(scored.offsets, scored.records + 1, np.int64)
    values = _array(scored.logprobs, offsets[-1], np.float32)
    return [values[start:end].tolist() for start, end in itertools.pairwise(offsets)]


def _read(records: Records) -> tuple[Any, list[Mapping[str, Any]]]:
    """The records' pli_data, without their weights, and the fields of those that are in memory."""
    given = records if isinstance(records, Data) else Data(records)
    if isinstance(given.records, str | os.PathLike):
        return data_of(given), []
    rows = list(rows_of(given.records))
    bare = [
        {name: row[name] for name in row if name != "weights"} if isinstance(row, Mapping) else row
        for row in rows
    ]
    fields = [row if isinstance(row, Mapping) else {} for row in rows]
    return data_of(dataclasses.replace(given, records=bare)), fields


def _numbers(fields: Mapping[str, Any], name: str, index: int) -> Any:
    if fields.get(name) is None:
        raise ArgumentError(f"the loss takes `{name}`, and record {index} has none")
    try:
        return np.array(fields[name], np.float32)
    except (TypeError, ValueError):
        raise ArgumentError(f"record {index}: `{name}` must hold numbers") from None


def _weights_of(fields: Mapping[str, Any], index: int) -> Any:
    if fields.get("weights") is None:
        return None
    weights = _numbers(fields, "weights", index)
    if weights.ndim != 1:
        raise ArgumentError(f"record {index}: `weights` must be a list, with a number for a token")
    return ffi.new("float[]", weights.tolist())


def _column(records: Sequence[Mapping[str, Any]], name: str, real: Any, mask: Any) -> Any:
    """A field of every record: a vector of its numbers, or its lists as rows like the mask's."""
    if len(records) != len(mask):
        raise ArgumentError(f"the loss takes `{name}`, so each record must be a dict in memory")
    values = [_numbers(fields, name, index) for index, fields in enumerate(records)]
    if all(each.ndim == 0 for each in values):
        return np.stack(values)
    column = np.zeros(mask.shape, np.float32)
    for index, each in enumerate(values):
        tokens, targets = int(real[index].sum()), int(mask[index].sum())
        if each.shape not in ((tokens,), (targets,)):
            raise ArgumentError(
                f"record {index}: `{name}` has the shape {each.shape}, and needs a number for each "
                f"of the {targets} targets, or for each of the {tokens} tokens after the first"
            )
        column[index, (real if len(each) == tokens else mask)[index]] = each
    return column


class _CompiledLoss:
    """A loss with its gradient, as one program for any number of records of any lengths."""

    def __init__(self, loss: Loss) -> None:
        self.parameters = [
            parameter
            for parameter in list(inspect.signature(loss).parameters.values())[1:]
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        ]
        self._run = value_and_grad(lambda logprobs, fields: loss(logprobs, **fields))

    def takes(self, name: str) -> bool:
        return any(parameter.name == name for parameter in self.parameters)

    def differentiate(
        self, records: Sequence[Mapping[str, Any]], _: Any, scored: Any, value: Any, gradient: Any
    ) -> int:
        lengths = np.diff(_array(scored.offsets, scored.records + 1, np.int64))
        real, count = np.arange(lengths.max()) < lengths[:, None], int(lengths.sum())
        logprobs, mask = np.zeros(real.shape, np.float32), np.zeros(real.shape, bool)
        logprobs[real] = _array(scored.logprobs, count, np.float32)
        mask[real] = _array(scored.targets, count, bool)
        fields = {}
        for parameter in self.parameters:
            name = parameter.name
            if name == "mask":
                fields[name] = mask.astype(np.float32)
            elif parameter.default is parameter.empty or any(name in each for each in records):
                fields[name] = _column(records, name, real, mask)
        loss, slopes = self._run(logprobs, fields)
        value[0] = float(loss)
        _array(gradient, count, np.float32)[:] = np.asarray(slopes)[real]
        return int(lib.PLI_OK)


class Trainer(Closable):
    """Made by `Model.trainer`. It keeps its optimizer and its programs from step to step, and
    locks its folder, until it is closed."""

    def __init__(
        self, model: Any, lock: CallLock, ranks: Communicator | None, options: Any
    ) -> None:
        self._ranks = ranks
        self._compiled = functools.lru_cache(maxsize=16)(_CompiledLoss)
        with lock.held(), lock_of(ranks):
            pointer = lib.pli_trainer_new(model, options)
        super().__init__(pointer, lib.pli_trainer_free, lock, model, ranks)

    @contextmanager
    def _held(self) -> Iterator[Any]:
        with self._call_lock.held(), lock_of(self._ranks):
            yield self._open()

    @property
    def steps(self) -> int:
        """How many it has taken, resumed ones included."""
        with self._held() as pointer:
            return int(lib.pli_trainer_steps(pointer))

    def step(
        self, records: Records, loss: Loss | None = None, *, learning_rate: float | None = None
    ) -> TrainerResult:
        """One update from all the records, which run `batch_size` at a time.

        With no `loss`, it lowers the mean cross-entropy of the targets. A record may have
        `weights`, one for each token but the first, which scale that token's cross-entropy.

        `loss(logprobs, ...)` is traced, and returns a scalar. `logprobs` has a row for each record,
        padded with zeros. A parameter named `mask` gets 1 for each target and 0 elsewhere. Any
        other gets the records' field of its name: a vector of numbers, or lists as rows like those
        of `logprobs`. Define a loss once and not in the loop, since each one is compiled.
        """
        options = sized("pli_trainer_step_options", learning_rate=optional(learning_rate))
        callbacks, result = Callbacks(), ffi.new("pli_trainer_result **")
        with lock_of(self._ranks), before_collective(self._ranks):
            data, fields = _read(records)
            compiled = None if loss is None else self._compiled(loss)
            is_for_loss = compiled and compiled.takes("weights")
            weights = [] if is_for_loss else [_weights_of(x, i) for i, x in enumerate(fields)]
        listed = ffi.new(
            "pli_token_weights[]", [(ffi.NULL, 0) if x is None else (x, len(x)) for x in weights]
        )
        if any(each is not None for each in weights):
            options.weights, options.weight_count = listed, len(listed)
        if compiled:
            function = functools.partial(compiled.differentiate, fields)
            options.loss = callbacks.wrap(
                ffi.typeof(options.loss), function, lib.PLI_ERROR_ARGUMENT
            )
        with self._held() as pointer:
            callbacks.finish(lib.pli_trainer_step(pointer, data, options, result))
            progress, logprobs = progress_of(result[0].progress), _lists_of(result[0].records)
        return TrainerResult(**dataclasses.asdict(progress), logprobs=logprobs)

    def logprobs(self, records: Records, *, reference: bool = False) -> list[list[float]]:
        """Those of a step, with no dropout and no update. `reference` turns the adapter off."""
        with lock_of(self._ranks), before_collective(self._ranks):
            data, _ = _read(records)
        policy = lib.PLI_POLICY_REFERENCE if reference else lib.PLI_POLICY_CURRENT
        scored = ffi.new("pli_record_logprobs **")
        with self._held() as pointer:
            check(lib.pli_trainer_logprobs(pointer, data, policy, scored))
            return _lists_of(scored[0])

    def save(self, folder: Path | None = None) -> None:
        """Writes the model or its adapter, and a checkpoint from which `Model.trainer(folder=...,
        resume=True)` goes on. The default is the folder that the trainer last had."""
        with self._held() as pointer:
            check(lib.pli_trainer_save(pointer, ffi.NULL if folder is None else path_of(folder)))
