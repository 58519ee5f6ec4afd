"""Runs Pliant and its peers in turn, checks that their outputs agree, and prints the ratios."""

import argparse
import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pliant._binding.c import decode, lib, own

from . import (
    chart,
    embed_contests,
    flax_epoch,
    generate_contests,
    grpo,
    kv_update,
    matmul,
    optimize,
    overhead,
    report,
    rollout,
    runner,
    sequences,
    serve,
    train,
)
from .contest import Contest, EntrantError, Settings
from .embed_contests import ENCODERS
from .generate_contests import MEASURES, WEIGHTS
from .models import SHAPES

WORKLOADS: dict[str, Callable[[Settings], Iterator[Contest]]] = {
    "kv-update": kv_update.contests,
    "generate": generate_contests.contests,
    "serve": serve.contests,
    "embed": embed_contests.contests,
    "train": train.contests,
    "flax-epoch": flax_epoch.contests,
    "rollout": rollout.contests,
    "overhead": overhead.contests,
    "matmul": matmul.contests,
    "fine-tune": train.fine_tuning_contests,
    "optimize": optimize.contests,
    "sequences": sequences.contests,
    "grpo": grpo.contests,
}
# These run only if they are asked for.
BY_NAME = ["serve", "fine-tune", "optimize", "grpo", "sequences"]
PEERS = ["eager", "inductor", "backend", "autocast", "jax", "jax-padded"]
PEERS += ["llama.cpp", "onnx", "openvino", "ctranslate2", "blas"]
PARTS = [*MEASURES, *train.KINDS]
CACHE_HOME = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")


def some_of(choices: Sequence[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        if not set(text.split(",")) <= set(choices):
            raise argparse.ArgumentTypeError(f"{text!r} is not among {','.join(choices)}")
        return text.split(",")

    return parse


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.peers", description=__doc__)
    add, cpus = parser.add_argument, len(os.sched_getaffinity(0))
    shapes = sorted(path.stem for path in SHAPES.glob("*.json"))
    add("workloads", nargs="*", type=some_of([*WORKLOADS]), help=", ".join(WORKLOADS))
    add("--peers", type=some_of(PEERS), default=PEERS, help=f"some of {','.join(PEERS)}")
    add("--weights", type=some_of(WEIGHTS), default=[], help=f"some of {','.join(WEIGHTS)}")
    add("--only", type=some_of(PARTS), default=[], help=f"some of {','.join(PARTS)}")
    add("--shape", choices=shapes, default="smollm2", help="of generate and fine-tune")
    add("--encoders", type=some_of([*ENCODERS]), default=["minilm"], help=", ".join(ENCODERS))
    add("--threads", type=int, default=cpus)
    add("--rounds", type=int, default=3, help="0 checks outputs and fills the caches")
    add("--patience", type=float, default=30, help="seconds that a hopelessly slow peer is given")
    add("--quick", action="store_true", help="leave out peers that compile for minutes")
    add("--cold", action="store_true", help="give peers no compiled code from earlier runs")
    add("--long", action="store_true", help="the slow measures of generate at every precision")
    add("--files", type=Path, default=CACHE_HOME / "pliant-bench-files", help="what is kept")
    add("--json", type=Path, default=Path("build/peers.json"), help="the chart goes beside it")
    arguments = parser.parse_args()
    if not 1 <= arguments.threads <= cpus or arguments.rounds < 0:
        parser.error(f"--threads is from 1 to {cpus}, and --rounds at least 0")
    return arguments


def prepare_environment(threads: int) -> None:
    """Entrants inherit this. XLA has no setting for its threads, but follows the affinity."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    for name in ("PLIANT_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ[name] = str(threads)
    os.environ |= {
        "PLIANT_CACHE_SIZE": "0",  # Pliant's compiles are always timed
        "JAX_PLATFORMS": "cpu",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "ORT_DISABLE_TELEMETRY": "1",
    }


def ceilings(threads: int) -> dict[str, float]:
    with own(lib.pli_ceilings_new(threads), lib.pli_ceilings_free) as machine:
        flops, bandwidth = lib.pli_measure_flops(machine), lib.pli_measure_bandwidth(machine)
        matrix = lib.pli_measure_matrix_flops(machine)
    return {"gflops": flops / 1e9, "matrix_gflops": matrix / 1e9, "gb_per_second": bandwidth / 1e9}


def main() -> None:
    arguments = parse_arguments()
    threads, files = arguments.threads, arguments.files.resolve()
    prepare_environment(threads)
    settings = Settings(
        threads=threads,
        shape=arguments.shape,
        encoders=arguments.encoders,
        weights=arguments.weights,
        only=arguments.only,
        matrix_unit=decode(lib.pli_isa()) == "amx",
        long=arguments.long,
        files=files,
    )
    chosen = [name for names in arguments.workloads for name in names]
    results: dict[str, Any] = {"version": 1, "isa": decode(lib.pli_isa()), "threads": threads}
    results |= {"integer_isa": decode(lib.pli_integer_isa())}
    results |= {"rounds": arguments.rounds, "contests": []}
    print(f"{results['isa']}, {threads} threads; medians of {arguments.rounds} rounds, and ranges")
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    for workload in chosen or [name for name in WORKLOADS if name not in BY_NAME]:
        for contest in WORKLOADS[workload](settings):
            entrants = [e for e in contest.entrants if e.peer in ("pliant", *arguments.peers)]
            entrants = [e for e in entrants if not (e.slow and arguments.quick)]
            if entrants != list(contest.entrants) and all(e.peer == "pliant" for e in entrants):
                continue
            kept = None if arguments.cold else files / "compiled"
            chosen_contest = replace(contest, entrants=entrants)
            result = runner.run(chosen_contest, arguments.rounds, kept, arguments.patience)
            result["ceilings"] = ceilings(threads)
            result["targets"] = report.judge(contest, result["entrants"])
            report.show(contest, result)
            results["contests"].append(result)
            arguments.json.write_text(json.dumps(results, indent=1) + "\n")
            arguments.json.with_suffix(".svg").write_text(chart.draw([results]))
    if failures := [text for result in results["contests"] for text in result["failures"]]:
        sys.exit("not timed: " + "; ".join(failures))


if __name__ == "__main__":
    try:
        main()
    except EntrantError as error:
        sys.exit(str(error))
