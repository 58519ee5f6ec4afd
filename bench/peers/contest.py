"""What a workload tells the runner: who takes part, what is measured, and what is aimed for."""

import time
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

PLIANT = "Pliant"
EAGER = "PyTorch eager"
INDUCTOR = "torch.compile"
BACKEND = "torch.compile on Pliant"

# Yields the seconds of each round. Preparation before the first round is not timed.
Timings = Generator[float, None, None]


class EntrantError(Exception):
    pass


@dataclass(frozen=True)
class Settings:
    threads: int
    shape: str
    encoders: Sequence[str]
    weights: Sequence[str]  # empty for the workload's default
    only: Sequence[str]  # the measures to run; empty for the default
    matrix_unit: bool
    long: bool
    files: Path  # where models and peers' compiled code are kept between runs


@dataclass
class Entry:
    """What an entrant's function returns, in the entrant's own process."""

    outputs: Callable[[], dict[str, Any]]  # the first call, whose arrays are checked
    timings: Callable[[str], Timings]  # of the measure with that name
    compiles: Callable[[], int] | None = None
    version: str = ""
    process: int | None = None  # whose memory counts, if the work is done in another


@dataclass(frozen=True)
class Expectation:
    outputs: dict[str, Any]
    tolerance: float  # on the RMS difference, as a share of the outputs' standard deviation


@dataclass(frozen=True)
class Entrant:
    name: str
    peer: str  # as --peers names it
    function: str  # "module.function" in this package, so that only its process imports the peer
    arguments: dict[str, Any] = field(default_factory=dict)
    measures: Sequence[str] | None = None  # default: all
    slow: bool = False  # it compiles for minutes
    stoppable: bool = False  # on some CPUs it is too slow to wait for: see runner.Patience
    # Makes its files, and returns its expected outputs. Default: the first entrant's outputs.
    prepare: Callable[[], Expectation] | None = None
    tolerance: float | None = None  # for that default, in place of the contest's

    @property
    def ours(self) -> bool:
        return PLIANT in self.name


@dataclass(frozen=True)
class Target:
    """`subject` is to be `factor` times as fast as the fastest of `rivals` (default: all peers)."""

    factor: float
    rivals: Sequence[str] | None = None
    subject: str = PLIANT

    def rivals_among(self, names: Iterable[str]) -> list[str]:
        return [n for n in names if (n in self.rivals if self.rivals else PLIANT not in n)]


@dataclass(frozen=True)
class Measure:
    name: str
    unit: str  # "ms" or "us" for each piece of work, or else work per second
    work: float = 1
    targets: Sequence[Target] = ()
    sweep: str | None = None  # measures of one sweep are reported together
    size: int = 0  # its place in the sweep


@dataclass(frozen=True)
class Contest:
    name: str
    entrants: Sequence[Entrant]  # Pliant is first
    measures: Sequence[Measure]
    tolerance: float  # of the outputs' difference from the first entrant's: see Expectation
    arguments: dict[str, Any] = field(default_factory=dict)  # for every entrant
    first_call: Sequence[Target] = ()  # if any, peers get no compiled code to reuse
    memory: Sequence[Target] = ()


def seconds_for(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def repeat(function: Callable[[], object], seconds: float = 0.2) -> Timings:
    """The mean time of a short call, over enough calls to fill about `seconds`."""
    calls = 1

    def batch() -> None:
        for _ in range(calls):
            function()

    function()
    while (taken := seconds_for(batch)) < seconds / 8:
        calls *= 4
    calls = max(1, round(calls * seconds / taken))
    while True:
        function()  # wakes the threads and fills the caches, after the other entrants' turns
        yield seconds_for(batch) / calls


def pytorch_entrants(function: str, slow: bool = False, **more: Any) -> list[Entrant]:
    """The same PyTorch code: eager, and under each backend of torch.compile."""
    return [
        Entrant(EAGER, "eager", function, {"backend": None}, **more),
        Entrant(INDUCTOR, "inductor", function, {"backend": "inductor"}, slow=slow, **more),
        Entrant(BACKEND, "backend", function, {"backend": "pliant"}, **more),
    ]
