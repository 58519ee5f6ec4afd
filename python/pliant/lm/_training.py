"""What training needs: its options, its reports, and a way to stop in time."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

from .._binding.c import choice, ffi, fields_of, lib, positive, sized
from .._calls.store import Path, path_of
from .._training.ranks import Communicator, unless_alone
from .._training.train import OUTCOMES

Compute = Literal["auto", "f32", "bf16"]

COMPUTES = {name: getattr(lib, f"PLI_COMPUTE_{name.upper()}") for name in ("auto", "f32", "bf16")}
SCHEDULES = {
    name: getattr(lib, f"PLI_SCHEDULE_{name.upper()}") for name in ("constant", "linear", "cosine")
}
BATCHINGS = {"ragged": lib.PLI_BATCHING_RAGGED, "buckets": lib.PLI_BATCHING_BUCKETS}
OPTIMIZERS = {"adamw": lib.PLI_ADAMW, "sgd": lib.PLI_SGD}
TASKS = {
    "lm": lib.PLI_TRAIN_LANGUAGE_MODEL,
    "classify": lib.PLI_TRAIN_CLASSIFIER,
    "embed": lib.PLI_TRAIN_EMBEDDER,
}
PROBLEM_TYPES = {
    "single-label": lib.PLI_PROBLEM_SINGLE_LABEL,
    "multi-label": lib.PLI_PROBLEM_MULTI_LABEL,
    "regression": lib.PLI_PROBLEM_REGRESSION,
}


@dataclass(frozen=True)
class TrainProgress:
    step: int  # from 1
    steps: int
    outcome: str
    loss: float  # the mean over the step's targets, before the update
    learning_rate: float
    gradient_norm: float
    tokens: int  # a language model's targets, and else the same as record_tokens
    record_tokens: int
    seconds: float
    targets: int = 0


def progress_of(progress: Any) -> TrainProgress:
    numbers: dict[str, Any] = fields_of(progress)
    numbers["outcome"] = OUTCOMES[progress.outcome]
    return TrainProgress(**numbers)


class TrainOptions(TypedDict, total=False):
    """What `Model.train` and `Model.trainer` both take. None is the default of pliant_lm.h."""

    steps: int | None
    batch_size: int | None
    accumulate: int | None
    shuffle: bool | None
    seed: int | None
    optimizer: Literal["adamw", "sgd"] | None
    learning_rate: float | None
    momentum: float | None
    weight_decay: float | None
    clip_norm: float | None
    schedule: Literal["constant", "linear", "cosine"] | None
    warmup: int | None
    dropout: float | None
    recompute: bool | None
    compute: Compute
    max_length: int | None
    truncate: bool | None
    folder: Path | None
    save_every: int | None
    resume: bool
    communicator: Communicator | None
    shard_optimizer: bool | None


def optional(value: float | None) -> tuple[bool, float] | None:
    return None if value is None else (True, value)


def train_options(shared: TrainOptions, **own: Any) -> tuple[Any, Any]:
    """A pli_train_options, with `own` as further fields, and what must stay alive with it."""
    if unknown := set(shared) - set(TrainOptions.__annotations__):
        raise TypeError(f"{min(unknown)} is not an option here")
    fields: dict[str, Any] = {name: value for name, value in shared.items() if value is not None}
    for name in ("steps", "learning_rate", "momentum", "clip_norm", "dropout"):
        fields[name] = optional(fields.get(name))
    positive(**{x: fields.get(x) for x in ("batch_size", "accumulate", "max_length", "save_every")})
    for name, codes in (("optimizer", OPTIMIZERS), ("schedule", SCHEDULES), ("compute", COMPUTES)):
        if name in fields:
            fields[name] = choice(name, fields[name], codes)
    if fields.get("optimizer") == lib.PLI_SGD and shared.get("momentum"):
        fields["optimizer"] = lib.PLI_SGD_MOMENTUM
    if "shuffle" in fields:
        fields["keep_order"] = not fields.pop("shuffle")
    if "folder" in fields:
        fields["folder"] = ffi.new("char[]", path_of(fields["folder"]))
    ranks = unless_alone(shared.get("communicator"))
    fields |= own | {"communicator": ranks and ranks._pointer}
    # These bits tell a zero from an option that was left out.
    bits = [getattr(lib, f"PLI_GIVEN_{x.upper()}", 0) for x in fields if fields[x] is not None]
    return sized("pli_train_options", given=sum(bits), **fields), fields


@contextlib.contextmanager
def signals_deferred(wanted: bool) -> Iterator[list[int]]:
    """Lists each SIGTERM or SIGHUP that would have ended the process, and lets it do so afterwards.
    Only the main thread can catch signals."""
    arrived, process = list[int](), os.getpid()

    def note(number: int, _: object) -> None:
        arrived.append(number)
        if os.getpid() != process:  # a child that a callback forked has no run to save
            end_deferring()

    def end_deferring() -> None:
        for number in caught:
            if signal.getsignal(number) is note:
                signal.signal(number, signal.SIG_DFL)
        for each in arrived:
            os.kill(os.getpid(), each)

    can_catch = wanted and threading.current_thread() is threading.main_thread()
    ending = (signal.SIGTERM, signal.SIGHUP) if can_catch else ()
    caught = [number for number in ending if signal.getsignal(number) == signal.SIG_DFL]
    try:
        for number in caught:
            signal.signal(number, note)
        yield arrived
    finally:
        end_deferring()
