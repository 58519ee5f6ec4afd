"""The embed workload: its texts, and how Pliant and a peer's encoder are driven."""

import json
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import pliant

from .contest import Entry, Timings, seconds_for
from .models import pliant_compiles, read_weights

LONGEST, CHECKED_TEXTS = 256, 32
CLS, SEP, FIRST_WORD, VOCABULARY = 101, 102, 1000, 30522  # of BERT's uncased tokenizer
BATCH_TOKENS = (256, 768, 2304)  # the sizes of a padded batch that each peer tries
TRIAL_SHARE = 8  # a trial runs one batch in this many

# From ids and a mask, both i64 [rows, longest], to the last hidden states in f32.
Forward = Callable[[Any, Any], Any]
# Makes a Forward for `streams` callers at once, each with `threads` threads.
Encoder = Callable[[int, int], Forward]


@dataclass(frozen=True)
class Task:
    """`model` is a BERT on the hub. A reranker gives a logit, and any other the mean state."""

    model: str
    count: int
    reranks: bool = False

    def texts(self) -> list[list[int]]:
        """Lengths are log-normal, with a median of 45 tokens."""
        random = np.random.default_rng(0)
        lengths = random.lognormal(math.log(45), 0.7, self.count).astype(int).clip(3, LONGEST)
        return [
            [CLS, *random.integers(FIRST_WORD, VOCABULARY, n - 2).tolist(), SEP] for n in lengths
        ]

    def checked(self, results: Any) -> dict[str, Any]:
        """All texts' results share a large part, which would hide an error in the rest."""
        results = np.asarray(results, np.float64).reshape(len(results), -1)
        if not self.reranks:
            results /= np.linalg.norm(results, axis=1, keepdims=True)
        return {"results": results - results.mean(0)}


def bert_weights(folder: Path) -> dict[str, Any]:
    """In f32, under the names that a BertModel has today."""
    endings = {"gamma": "weight", "beta": "bias"}
    parts = ((name.removeprefix("bert.").rpartition("."), x) for name, x in read_weights(folder))
    return {f"{module}.{endings.get(ending, ending)}": x for (module, _, ending), x in parts}


def bert_config(folder: Path) -> Any:
    return json.loads((folder / "config.json").read_text())


def head_of(task: Task, folder: Path) -> Callable[[Any, Any], Any]:
    """From hidden states and a mask to each row's result."""
    if not task.reranks:
        return lambda states, mask: np.einsum(
            "rt,rtw->rw", (mask / mask.sum(1, keepdims=True)).astype(np.float32), states
        )
    weights = bert_weights(folder)

    def linear(x: Any, module: str) -> Any:
        return np.einsum("rw,ow->ro", x, weights[f"{module}.weight"]) + weights[f"{module}.bias"]

    return lambda states, _: linear(np.tanh(linear(states[:, 0], "pooler.dense")), "classifier")


@dataclass(frozen=True)
class Batch:
    places: list[int]  # of its rows among the texts
    ids: Any
    mask: Any


def sorted_batches(texts: list[list[int]], tokens: int) -> list[Batch]:
    """Longest first. Each has as many rows as fit in `tokens` with their padding."""
    order, batches = sorted(range(len(texts)), key=lambda i: -len(texts[i])), []
    while order:
        longest = len(texts[order[0]])
        rows = max(1, tokens // longest)
        places, order = order[:rows], order[rows:]
        ids = np.array([texts[i] + [0] * (longest - len(texts[i])) for i in places])
        batches.append(Batch(places, ids, (ids != 0).astype(np.int64)))
    return batches


class Peer:
    """An encoder on `streams` batches at once, which share the threads."""

    def __init__(self, forward: Forward, head: Callable[[Any, Any], Any], streams: int) -> None:
        self.forward, self.head, self.streams = forward, head, streams
        self.pool = ThreadPoolExecutor(streams)

    def run(self, batches: list[Batch]) -> list[Any]:
        def one(batch: Batch) -> Any:
            return self.head(self.forward(batch.ids, batch.mask), batch.mask)

        results = (self.pool.map if self.streams > 1 else map)(one, batches)
        rows = zip((i for b in batches for i in b.places), np.concatenate([*results]), strict=True)
        return [result for _, result in sorted(rows, key=lambda row: row[0])]

    def trial_rate(self, batches: list[Batch]) -> float:
        """Real tokens a second, from an even sample of the batches with as many for each stream.
        The padding is that of all batches, since the few longest have most of it."""
        count = self.streams * math.ceil(len(batches) / TRIAL_SHARE / self.streams)
        sample = [batches[(2 * i + 1) * len(batches) // (2 * count)] for i in range(count)]
        self.run(sample)  # some peers prepare their kernels for each new shape
        real = float(np.concatenate([batch.mask.ravel() for batch in batches]).mean())
        return real * sum(int(b.ids.size) for b in sample) / seconds_for(lambda: self.run(sample))


def peer_entry(encoder: Encoder, task: Task, folder: Path, threads: int, version: str) -> Entry:
    """The peer is timed with the streams and the size of batch that are fastest in short trials.
    Its sorting and padding are not timed."""
    texts, head = task.texts(), head_of(task, folder)
    peers = [Peer(encoder(n, threads // n), head, n) for n in sorted({1, threads})]
    batchings = {tokens: sorted_batches(texts, tokens) for tokens in BATCH_TOKENS}

    def outputs() -> dict[str, Any]:
        return task.checked(peers[-1].run(sorted_batches(texts[:CHECKED_TEXTS], BATCH_TOKENS[1])))

    def timings(_measure: str) -> Timings:
        peer = max(peers, key=lambda peer: peer.trial_rate(batchings[BATCH_TOKENS[1]]))
        tokens = max(batchings, key=lambda tokens: peer.trial_rate(batchings[tokens]))
        entry.version = f"{version}; streams: {peer.streams}, tokens in a batch: {tokens}"
        peer.run(batchings[tokens])
        while True:
            yield seconds_for(partial(peer.run, batchings[tokens]))

    entry = Entry(outputs, timings, version=version)
    return entry


def with_pliant(task: Task, folder: Path, weights: str) -> Entry:
    """The texts go in as they come, with the default settings."""
    model, texts = pliant.lm.load(folder, weights=weights), task.texts()

    def run(texts: list[list[int]]) -> Any:
        return model.rerank(None, texts) if task.reranks else model.embed(texts)

    def timings(_measure: str) -> Timings:
        while True:
            yield seconds_for(lambda: run(texts))

    version = "{isa}, with activations in {compute}; {weight_bytes} bytes".format(**model.info)
    return Entry(
        lambda: task.checked(run(texts[:CHECKED_TEXTS])), timings, pliant_compiles, version
    )
