"""What `Model.train` needs: the names of its options, its reports, and a way to stop in time."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from .._binding.c import lib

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


def given(**options: Any) -> dict[str, Any]:
    """Fields of pli_train_options, with the bits that tell a zero from an option left out."""
    names = [name.upper() for name, value in options.items() if value is not None]
    return options | {"given": sum(getattr(lib, f"PLI_GIVEN_{name}") for name in names)}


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
