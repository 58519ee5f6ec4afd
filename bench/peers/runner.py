"""Runs a contest. Each entrant has a process of its own, so that its threads and its peak memory
are its own, and is stopped between its turns, so that no idle pool spins during another's."""

import importlib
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

from .contest import Contest, Entrant, Entry, Timings

EXIT_SECONDS = 5


class EntrantError(Exception):
    pass


class Session:
    """The entrant's side: the runner calls these methods through a pipe."""

    entry: Entry
    timings: Timings | None = None

    def start(self, function: str, arguments: dict[str, Any]) -> tuple[dict[str, Any], float]:
        module, name = function.rsplit(".", 1)
        self.entry = getattr(importlib.import_module(f".{module}", __package__), name)(**arguments)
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
        status = Path("/proc/self/status").read_text()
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

    def ask(self, *request: Any) -> Any:
        self.signal(signal.SIGCONT)
        try:
            self.pipe.send(request)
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


def run(contest: Contest, rounds: int, kept: Path | None) -> dict[str, Any]:
    """Facts about each entrant, and its seconds for each measure. One that fails to start, or
    whose outputs differ from Pliant's, is not timed. `kept` holds peers' compiled code."""
    entrants: dict[str, dict[str, Any]] = {}
    failures: list[str] = []
    with ExitStack() as stack:
        workers: list[Worker] = []
        expected = None
        for entrant in contest.entrants:
            print(f"{contest.name}: starting {entrant.name}", file=sys.stderr)
            reuses = kept and not contest.first_call and not entrant.ours
            own = re.sub(r"\W+", "-", f"{contest.name} {entrant.name}")
            folder = stack.enter_context(compiled_folder(kept / own if kept and reuses else None))
            cached = any(folder.iterdir())
            worker = Worker(entrant, folder)
            stack.callback(worker.close)
            try:
                arguments = contest.arguments | entrant.arguments
                outputs, seconds = worker.ask("start", entrant.function, arguments)
                expected = expected or outputs
                if not (error := difference(outputs, expected)) <= contest.tolerance:
                    raise EntrantError(f"{entrant.name} differs from Pliant by {error:.2g}")
            except EntrantError as failure:
                if not workers:
                    raise
                failures.append(str(failure))
                continue
            workers.append(worker)
            entrants[entrant.name] = {
                "ours": entrant.ours,
                "difference": error,
                "first_call_seconds": seconds,
                "reused_compiled_code": cached,
                "seconds": {},
            }
        for measure in contest.measures if rounds else ():
            taking = [w for w in workers if measure.name in (w.entrant.measures or [measure.name])]
            for worker in taking:
                worker.ask("begin", measure.name)
            for number in range(rounds):
                for worker in taking[:: -1 if number % 2 else 1]:  # so that drift favours nobody
                    seconds = entrants[worker.entrant.name]["seconds"]
                    seconds.setdefault(measure.name, []).append(worker.ask("time"))
        for worker in workers:
            entrants[worker.entrant.name] |= worker.ask("facts")
    return {"name": contest.name, "entrants": entrants, "failures": failures}
