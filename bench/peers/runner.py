"""Runs a contest. Each entrant has its own process, so that its peak memory is measured alone. The
process is paused between turns, so that no idle thread pool spins during another entrant's turn."""

import math
import multiprocessing
import os
import re
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from .contest import Contest, Entrant, EntrantError, Entry, Expectation, Measure, Timings
from .models import named

EXIT_SECONDS, SHORT_TURN_SECONDS = 5, 1
OUT_OF_THE_RACE = 2  # times the fastest rival's first round; rates move by a quarter
HOPELESS = 4  # times the fastest peer's time for the same request


class TooSlowError(EntrantError):
    pass


class Session:
    """The entrant's side: the runner calls these methods through a pipe."""

    entry: Entry
    timings: Timings | None = None

    def load(self, function: str, arguments: dict[str, Any]) -> None:
        self.entry = named(function)(**arguments)

    def start(self) -> tuple[dict[str, Any], float]:
        start = time.perf_counter()
        outputs = self.entry.outputs()
        return outputs, time.perf_counter() - start

    def begin(self, measure: str) -> None:
        if self.timings:
            self.timings.close()
        self.timings = self.entry.timings(measure)

    def time(self) -> float:
        assert self.timings
        return next(self.timings)

    def facts(self) -> dict[str, Any]:
        status = Path(f"/proc/{self.entry.process or 'self'}/status").read_text()
        return {
            "version": self.entry.version,
            "compiles": self.entry.compiles() if self.entry.compiles else 0,
            "peak_mib": int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1024,
        }


def serve(pipe: Connection, compiled: Path) -> None:
    # The runner ends this process. A paused one is sent SIGHUP when the shell that began it exits.
    for number in signal.SIGINT, signal.SIGHUP:
        signal.signal(number, signal.SIG_IGN)
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["JAX_COMPILATION_CACHE_DIR"] = str(compiled)
    session = Session()
    while True:
        try:
            method, *arguments = pipe.recv()
        except EOFError:
            return
        pipe.send(getattr(session, method)(*arguments))


class Worker:
    def __init__(self, entrant: Entrant, compiled: Path) -> None:
        context = multiprocessing.get_context("spawn")
        self.entrant = entrant
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, compiled))
        self.process.start()
        theirs.close()

    def signal(self, number: int) -> None:
        if self.process.pid and self.process.is_alive():
            os.kill(self.process.pid, number)

    def ask(self, *request: Any, limit: float | None = None) -> Any:
        self.signal(signal.SIGCONT)
        try:
            self.pipe.send(request)
            if not self.pipe.poll(limit):
                self.process.kill()
                raise TooSlowError(f"{self.entrant.name} was stopped after {limit:.0f} s")
            answer = self.pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join(EXIT_SECONDS)
            where = f"{self.entrant.name} ended with status {self.process.exitcode}"
            raise EntrantError(f"{where}, in {request[0]}") from None
        self.signal(signal.SIGSTOP)
        return answer

    def close(self) -> None:
        self.pipe.close()
        self.signal(signal.SIGCONT)
        self.process.join(EXIT_SECONDS)
        self.process.kill()
        self.process.join()


def difference(outputs: dict[str, Any], expected: dict[str, Any]) -> float:
    """The worst array's root-mean-square difference, over the spread of its expected values."""
    errors = []
    for name, values in expected.items():
        wanted, got = np.asarray(values, np.float64), np.asarray(outputs[name], np.float64)
        if got.shape != wanted.shape:
            return float("inf")
        spread = wanted.std() or np.abs(wanted).max() or 1
        errors.append(np.sqrt(np.mean((got - wanted) ** 2)) / spread)
    return float(np.max(errors))


@contextmanager
def compiled_folder(kept: Path | None) -> Iterator[Path]:
    if kept:
        kept.mkdir(parents=True, exist_ok=True)
        yield kept
    else:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            yield Path(folder)


class Patience:
    """Stops a stoppable peer once a request has taken `seconds`, and also several times what it
    took another peer. A peer that could be the fastest at that request is never stopped."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.fastest: dict[str, tuple[float, str]] = {}

    def ask(self, worker: Worker, what: str, *request: Any) -> Any:
        entrant, (best, holder) = worker.entrant, self.fastest.get(what, (math.inf, ""))
        limited = entrant.stoppable and holder not in ("", entrant.name)
        start = time.perf_counter()
        try:
            limit = max(self.seconds, HOPELESS * best) if limited else None
            answer = worker.ask(*request, limit=limit)
        except TooSlowError as error:
            raise TooSlowError(f"{error} of {what}, which took {holder} {best:.1f} s") from None
        if not entrant.ours:
            self.fastest[what] = min((best, holder), (time.perf_counter() - start, entrant.name))
        return answer


def contenders(measure: Measure, seconds: dict[str, float]) -> set[str]:
    """The entrants worth more rounds: quick ones, and any that may be a target's fastest rival."""
    found = {name for name, taken in seconds.items() if taken < SHORT_TURN_SECONDS}
    for target in measure.targets:
        if target.subject in seconds and (rivals := target.rivals_among(seconds)):
            limit = OUT_OF_THE_RACE * min(seconds[name] for name in rivals)
            found |= {name for name in rivals if seconds[name] <= limit}
    return found


class Race:
    def __init__(self, contest: Contest, patience: Patience, stack: ExitStack) -> None:
        self.contest, self.patience, self.stack = contest, patience, stack
        self.workers: list[Worker] = []
        self.first_outputs: dict[str, Any] = {}
        self.entrants: dict[str, dict[str, Any]] = {}
        self.failures: list[str] = []
        self.stopped: list[str] = []

    def admit(self, entrant: Entrant, kept: Path | None) -> None:
        contest, expected = self.contest, entrant.prepare and entrant.prepare()
        print(f"{contest.name}: starting {entrant.name}", file=sys.stderr)
        reuses = kept and not contest.first_call and not entrant.ours
        own = re.sub(r"\W+", "-", f"{contest.name} {entrant.name}")
        folder = self.stack.enter_context(compiled_folder(kept / own if kept and reuses else None))
        cached = any(folder.iterdir())
        worker = Worker(entrant, folder)
        self.stack.callback(worker.close)
        worker.ask("load", entrant.function, contest.arguments | entrant.arguments)
        outputs, seconds = self.patience.ask(worker, "its first call", "start")
        self.first_outputs = self.first_outputs or outputs
        expected = expected or Expectation(
            self.first_outputs, entrant.tolerance or contest.tolerance
        )
        if not (error := difference(outputs, expected.outputs)) <= expected.tolerance:
            beyond = f"{error:.2g}, where {expected.tolerance:.2g} is tolerated"
            raise EntrantError(f"{entrant.name} differs from what is expected by {beyond}")
        self.workers.append(worker)
        self.entrants[entrant.name] = {
            "ours": entrant.ours,
            "difference": error,
            "tolerance": expected.tolerance,
            "first_call_seconds": seconds,
            "reused_compiled_code": cached,
            "seconds": {},
        } | worker.ask("facts")

    def turn(self, worker: Worker, measure: Measure) -> None:
        facts = self.entrants[worker.entrant.name]
        try:
            seconds = self.patience.ask(worker, measure.name, "time")
        except TooSlowError as error:
            self.stopped.append(str(error))
            self.workers.remove(worker)
            return
        facts["seconds"].setdefault(measure.name, []).append(seconds)
        facts |= worker.ask("facts")

    def time(self, measure: Measure, rounds: int) -> None:
        taking = [w for w in self.workers if measure.name in (w.entrant.measures or [measure.name])]
        for worker in taking:
            worker.ask("begin", measure.name)
            self.turn(worker, measure)
        taking = [worker for worker in taking if worker in self.workers]
        names = (worker.entrant.name for worker in taking)
        close = contenders(
            measure, {n: self.entrants[n]["seconds"][measure.name][0] for n in names}
        )
        # A compiler's first round may not be like its others.
        taking = [w for w in taking if w.entrant.ours or w.entrant.slow or w.entrant.name in close]
        for number in range(1, rounds):
            for worker in taking[:: -1 if number % 2 else 1]:  # so that drift favours nobody
                if worker in self.workers:
                    self.turn(worker, measure)


def run(contest: Contest, rounds: int, kept: Path | None, patience: float) -> dict[str, Any]:
    """Facts about each entrant, and its seconds for each measure. An entrant that fails to start,
    or whose outputs are not as expected, is not timed. `kept` holds peers' compiled code."""
    with ExitStack() as stack:
        race = Race(contest, Patience(patience), stack)
        for entrant in contest.entrants:
            try:
                race.admit(entrant, kept)
            except TooSlowError as error:
                race.stopped.append(str(error))
            except EntrantError as error:
                if not race.workers and not entrant.prepare:  # its outputs are the reference
                    raise
                race.failures.append(str(error))
        for measure in contest.measures if rounds else ():
            race.time(measure, rounds)
    found = {"entrants": race.entrants, "failures": race.failures, "stopped": race.stopped}
    return {"name": contest.name} | found
