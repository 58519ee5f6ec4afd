"""The train workload: `pliant train` and eager PyTorch in turn, from the same weights.

Each runs in a process of its own, so that its peak memory is its own. The losses must agree before
any time counts. Rates are real tokens per second over the steps, without loading or compiling.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ROWS = 8
VOCABULARY = 4096
LOSS_TOLERANCE = 1e-3
PEERS = {"padded": "PyTorch eager, padded", "sorted": "PyTorch eager, sorted by length"}


@dataclass
class Run:
    losses: list[float]
    seconds: float
    peak_mib: float


def write_workload(folder: Path) -> None:
    import numpy as np
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        hidden_size=256,
        num_hidden_layers=4,
        num_attention_heads=4,
        intermediate_size=768,
        vocab_size=VOCABULARY,
        tie_word_embeddings=True,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "model")
    rng = np.random.default_rng(0)
    lengths = np.clip(rng.lognormal(4.2, 0.7, 40 * ROWS).astype(int), 2, 512)
    records = [{"ids": rng.integers(VOCABULARY, size=n).tolist()} for n in lengths]
    (folder / "data.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))


def read_rows(folder: Path) -> list[list[int]]:
    return [json.loads(line)["ids"] for line in (folder / "data.jsonl").read_text().splitlines()]


def train_with_pytorch(folder: Path, threads: int, sort: bool) -> None:
    """Prints what `pliant train --json` does. Padding is on the right, so causal needs no mask."""
    import torch
    import transformers

    torch.set_num_threads(threads)
    model = transformers.LlamaForCausalLM.from_pretrained(folder / "model").train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, weight_decay=0, fused=True)
    rows = [torch.tensor(row) for row in read_rows(folder)]
    if sort:
        rows.sort(key=len)
    start = time.perf_counter()
    for first in range(0, len(rows), ROWS):
        labels = torch.nn.utils.rnn.pad_sequence(rows[first : first + ROWS], True, -100)
        loss = model(input_ids=labels.clamp(min=0), labels=labels, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        print(json.dumps({"loss": loss.item()}))
    rate = sum(len(row) - 1 for row in rows) / (time.perf_counter() - start)
    print(json.dumps({"summary": {"tokens_per_second": rate}}))


def measure(command: list[str], targets: int) -> Run:
    with tempfile.TemporaryFile("w+") as log:
        child = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True)
        assert child.stdout
        lines = [json.loads(line) for line in child.stdout]
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            log.seek(0)
            sys.exit(f"{command[0]} failed:\n{log.read()}")
    seconds = targets / lines[-1]["summary"]["tokens_per_second"]
    return Run([line["loss"] for line in lines[:-1]], seconds, usage.ru_maxrss / 1024)


def report(runs: dict[str, list[Run]], tokens: int) -> None:
    for name, own in runs.items():
        rate = tokens / statistics.median(run.seconds for run in own)
        peak = max(run.peak_mib for run in own)
        line = f"{PEERS.get(name, name):32} {rate:6.0f} tokens/s {peak:5.0f} MiB"
        if name in PEERS:
            ratios = [a.seconds / b.seconds for a, b in zip(own, runs["Pliant"], strict=True)]
            line += f"  Pliant is {statistics.median(ratios):.2f}x"
            line += f" ({min(ratios):.2f} to {max(ratios):.2f})"
        print(line)


def compare(folder: Path, threads: int, rounds: int) -> None:
    itself = [sys.executable, __file__, "--threads", str(threads), "--folder", str(folder)]
    subprocess.run([*itself, "--job", "write"], check=True, stderr=subprocess.DEVNULL)
    rows = read_rows(folder)
    tokens = sum(map(len, rows))
    pliant = [str(ROOT / "build/pliant"), "train", str(folder / "model"), "--no-shuffle", "--json"]
    pliant += ["--data", str(folder / "data.jsonl"), "--threads", str(threads)]
    runs: dict[str, list[Run]] = {name: [] for name in ("Pliant", *PEERS)}
    for number in range(rounds):
        ours = measure([*pliant, "--out", str(folder / f"out{number}")], tokens - len(rows))
        runs["Pliant"].append(ours)
        for name in PEERS:
            runs[name].append(measure([*itself, "--job", name], tokens - len(rows)))
        pairs = zip(ours.losses, runs["padded"][-1].losses, strict=True)
        if not all(abs(a - b) <= LOSS_TOLERANCE for a, b in pairs):
            sys.exit("the losses differ from PyTorch's")
    print(f"train: {tokens} real tokens, {threads} threads; medians of {rounds} rounds")
    report(runs, tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--job", choices=["write", *PEERS], help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.job == "write":
        write_workload(arguments.folder)
    elif arguments.job:
        train_with_pytorch(arguments.folder, arguments.threads, arguments.job == "sorted")
    else:
        with tempfile.TemporaryDirectory() as folder:
            compare(Path(folder), arguments.threads, arguments.rounds)


if __name__ == "__main__":
    main()
