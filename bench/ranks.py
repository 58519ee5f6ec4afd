"""The train workload on several ranks of one thread each, against one such rank.

Each round also runs as many separate processes at once, which is the most that the machine allows.
"""

import argparse
import json
import random
import re
import shutil
import statistics
import subprocess
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
MPIRUN = HERE.parent / "scripts/mpirun-here.sh"
TARGET = 0.85


def write_workload(folder: Path) -> None:
    shutil.copy(HERE / "shapes/small.json", folder / "config.json")
    vocabulary = json.loads((folder / "config.json").read_text())["vocab_size"]
    lengths = re.findall(r"\d+", (HERE / "train_lengths.inc").read_text().split("*/")[1])
    ids = random.Random(0)
    records = ({"ids": ids.choices(range(vocabulary), k=int(length))} for length in lengths)
    (folder / "data.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


def train(
    command: list[str], folder: Path, options: list[str], copies: int = 1
) -> tuple[float, list[float]]:
    """The tokens a second of all copies together, and the losses of one."""
    words = [*command, "train", str(folder), "--data", str(folder / "data.jsonl"), *options]
    words += ["--from-scratch", "--no-shuffle", "--threads=1", "--json"]
    rate, losses = 0.0, []
    with tempfile.TemporaryDirectory() as out:
        runs = [
            subprocess.Popen(
                [*words, f"--out={out}/{copy}"], stdout=subprocess.PIPE, stderr=subprocess.PIPE
            )
            for copy in range(copies)
        ]
        for run in runs:
            printed, messages = run.communicate()
            if run.returncode:
                raise SystemExit(messages.decode())
            *steps, last = map(json.loads, printed.splitlines())
            rate += last["summary"]["tokens_per_second"]
            losses = [step["loss"] for step in steps]
    return rate, losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pliant", default=str(HERE.parent / "build/pliant"))
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    launched = [str(MPIRUN), "-n", str(given.ranks), given.pliant]
    contestants = {
        "ranks": (launched, [], 1),
        "ranks, sharded": (launched, ["--shard-optimizer"], 1),
        "separate processes": ([given.pliant], [], given.ranks),
    }
    alone: list[float] = []
    shares: dict[str, list[float]] = {name: [] for name in contestants}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_workload(folder)
        for _ in range(given.rounds):
            rate, wanted = train([given.pliant], folder, [])
            alone.append(rate)
            for name, (command, options, copies) in contestants.items():
                together, losses = train(command, folder, options, copies)
                if any(abs(a - b) > 1e-4 * b for a, b in zip(losses, wanted, strict=True)):
                    raise SystemExit(f"{name}: the losses are not those of one rank")
                shares[name].append(together / (given.ranks * rate))
    print(f"one rank: {statistics.median(alone):.0f} target tokens/s")
    print(f"shares of {given.ranks} times that; the target for ranks is {TARGET:.0%}")
    for name, found in shares.items():
        spread = f"{min(found):.0%} to {max(found):.0%}"
        print(f"  {given.ranks} {name:<20} {statistics.median(found):.1%} ({spread})")


if __name__ == "__main__":
    main()
