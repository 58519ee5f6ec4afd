"""The generate workload: what is measured, and how a peer's decoder is driven."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import numpy as np

import pliant

from .contest import Entry, Timings, seconds_for
from .models import pliant_compiles, random_ids

PROMPT, STEPS, CHECKED_STEPS = 512, 64, 16
PREFILL, EMPTY, MIDDLE = "prefill 512", "decode", "decode at 512"
DEEP, ROWS = "decode at 4096", "decode of 16 rows"
PROMPT_LENGTHS = {EMPTY: [1], MIDDLE: [PROMPT], DEEP: [4096], ROWS: list(range(16, 512, 32))}


class Decoder(Protocol):
    """`prefill` and `step` give the logits of each row's last token."""

    def reset(self, rows: int, capacity: int) -> None: ...
    def prefill(self, prompts: list[list[int]]) -> Any: ...
    def step(self, tokens: list[int]) -> Any: ...
    def rewind(self) -> None:
        """Forgets the steps, and keeps the prompts."""


class OneRowDecoder(Decoder):
    """A decoder of one row. Its `step` takes any number of tokens, and adds them to `length`."""

    length = prompt_length = 0

    def prefill(self, prompts: list[list[int]]) -> Any:
        (prompt,) = prompts
        self.prompt_length = len(prompt)
        return self.step(prompt)

    def rewind(self) -> None:
        self.length = self.prompt_length


def tokens_in(measure: str) -> int:
    return PROMPT if measure == PREFILL else STEPS * len(PROMPT_LENGTHS[measure])


def checked_ids(folder: Path) -> list[int]:
    return random_ids(folder, PROMPT + CHECKED_STEPS)


def prompts_for(folder: Path, measure: str) -> list[list[int]]:
    return [random_ids(folder, count, row) for row, count in enumerate(PROMPT_LENGTHS[measure])]


def peer_entry(
    decoder: Decoder, folder: Path, version: str, compiles: Callable[[], int] | None = None
) -> Entry:
    def outputs() -> dict[str, Any]:
        ids = checked_ids(folder)
        decoder.reset(1, PROMPT + STEPS)
        rows = [np.array(decoder.prefill([ids[:PROMPT]])[0], np.float64)]
        decoder.step([0])
        decoder.rewind()
        rows += [np.array(decoder.step([token])[0], np.float64) for token in ids[PROMPT:-1]]
        chosen = zip(rows, ids[PROMPT:], strict=True)
        return {"logprobs": [row[token] - np.logaddexp.reduce(row) for row, token in chosen]}

    def prefill() -> Timings:
        prompts = prompts_for(folder, MIDDLE)
        while True:
            decoder.reset(1, PROMPT + STEPS)
            yield seconds_for(lambda: decoder.prefill(prompts).argmax(-1))

    def decode(prompts: list[list[int]]) -> Timings:
        decoder.reset(len(prompts), max(PROMPT, *map(len, prompts)) + STEPS)
        first = decoder.prefill(prompts).argmax(-1).tolist()
        decoder.step(first)

        def steps() -> None:
            tokens = first
            for _ in range(STEPS):
                tokens = decoder.step(tokens).argmax(-1).tolist()

        while True:
            decoder.rewind()
            yield seconds_for(steps)

    def timings(measure: str) -> Timings:
        return prefill() if measure == PREFILL else decode(prompts_for(folder, measure))

    return Entry(outputs, timings, compiles, version)


def with_pliant(folder: Path, path: Path, weights: str | None) -> Entry:
    model = pliant.lm.load(path, weights=weights)

    def outputs() -> dict[str, Any]:
        return {"logprobs": model.score([checked_ids(folder)])[0]}

    def prefill() -> Timings:
        prompts = prompts_for(folder, MIDDLE)
        while True:
            seconds = seconds_for(lambda: model.generate(prompts, max_tokens=1))
            assert model.throughput["prefill_tokens"] == PROMPT
            yield seconds

    def decode(prompts: list[list[int]]) -> Timings:
        """All prompts go in one step, so that the timed steps have every row. A lone prompt is
        computed once, since it stays in the prefix cache."""
        chunk = sum(map(len, prompts)) if len(prompts) > 1 else None
        with model.generator(chunk=chunk) as batch:

            def steps() -> None:
                for _ in range(STEPS):
                    batch.step()

            while True:
                before = batch.info["decode_tokens"]
                for prompt in prompts:
                    batch.submit(prompt, max_tokens=STEPS + 1, ignore_eos=True)
                while not batch.step():
                    pass
                seconds = seconds_for(steps)
                assert batch.info["decode_tokens"] - before == STEPS * len(prompts)
                yield seconds

    def timings(measure: str) -> Timings:
        return prefill() if measure == PREFILL else decode(prompts_for(folder, measure))

    version = "{isa}, with activations in {compute}; {weight_bytes} bytes".format(**model.info)
    return Entry(outputs, timings, pliant_compiles, version)
