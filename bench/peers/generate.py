"""The generate workload: what is measured, and how a peer's decoder is driven."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

import pliant

from .contest import (
    BACKEND,
    EAGER,
    INDUCTOR,
    PLIANT,
    Contest,
    Entrant,
    Entry,
    Measure,
    Settings,
    Target,
    Timings,
    pytorch_entrants,
    seconds_for,
)
from .models import model_folder, pliant_compiles, random_ids, read_config

PROMPT, STEPS, CHECKED_STEPS = 512, 64, 16
PREFILL, EMPTY, MIDDLE = "prefill 512", "decode", "decode at 512"
DEEP, ROWS = "decode at 4096", "decode of 16 rows"
PROMPT_LENGTHS = {EMPTY: [1], MIDDLE: [PROMPT], DEEP: [4096], ROWS: list(range(16, 512, 32))}

FACTORS = {
    "f32": {PREFILL: 1.2},
    "bf16": {PREFILL: 1.4, EMPTY: 1.6, MIDDLE: 1.6, DEEP: 2},
    "int8": {PREFILL: 1.2, EMPTY: 1.4, MIDDLE: 1.4},
}
# Peers round activations or cached keys to the weights' precision, or to 16 bits.
TOLERANCES = {"f32": 0.005, "bf16": 0.05, "int8": 0.12}


class Decoder(Protocol):
    """`prefill` and `step` give the logits of each row's last token."""

    def reset(self, rows: int, capacity: int) -> None: ...
    def prefill(self, prompts: list[list[int]]) -> Any: ...
    def step(self, tokens: list[int]) -> Any: ...
    def rewind(self) -> None:
        """Forgets the steps, and keeps the prompts."""


def prompts_for(folder: Path, measure: str) -> list[list[int]]:
    return [random_ids(folder, count, row) for row, count in enumerate(PROMPT_LENGTHS[measure])]


def peer_entry(
    decoder: Decoder, folder: Path, version: str, compiles: Callable[[], int] | None = None
) -> Entry:
    def outputs() -> dict[str, Any]:
        ids = random_ids(folder, PROMPT + CHECKED_STEPS)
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


def with_pliant(folder: Path, weights: str) -> Entry:
    model = pliant.lm.load(folder, weights=weights)

    def outputs() -> dict[str, Any]:
        ids = random_ids(folder, PROMPT + CHECKED_STEPS)
        return {"logprobs": model.score([ids])[0][-CHECKED_STEPS:]}

    def prefill() -> Timings:
        prompts = prompts_for(folder, MIDDLE)
        while True:
            seconds = seconds_for(lambda: model.generate(prompts, max_tokens=1))
            assert model.throughput["prefill_tokens"] == PROMPT
            yield seconds

    def decode(prompts: list[list[int]]) -> Timings:
        """All prompts go in one step, so that the timed steps have every row. A lone prompt is
        computed once, since the generator remembers it."""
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

    return Entry(outputs, timings, pliant_compiles)


def contests(settings: Settings) -> Iterator[Contest]:
    folder, short = model_folder(settings.files, settings.shape), [PREFILL, EMPTY, MIDDLE]
    threads = {"threads": settings.threads}
    for weights in settings.weights:
        entrants = [Entrant(PLIANT, "pliant", "generate.with_pliant")]
        entrants += [
            Entrant(name, "llama.cpp", "generate_llama_cpp.enter", threads | {"flash": flash})
            for name, flash in (("llama.cpp", False), ("llama.cpp, flash attention", True))
        ]
        if weights != "bf16" and read_config(folder).family != "gpt2":
            one_row = [*short, DEEP]
            entrants.append(
                Entrant("ONNX Runtime", "onnx", "generate_onnx.enter", threads, one_row)
            )
        eager, *compiled = pytorch_entrants("generate_torch.enter", slow=True, measures=short)
        if weights != "int8":
            entrants.append(replace(eager, measures=None) if settings.long else eager)
        if weights == "f32" or (weights == "bf16" and settings.long):
            entrants += compiled
        measures = []
        for name in [*short, DEEP, ROWS] if settings.long or weights == "bf16" else short:
            tokens = PROMPT if name == PREFILL else STEPS * len(PROMPT_LENGTHS[name])
            targets = [Target(FACTORS[weights].get(name, 1)), Target(1, [EAGER, INDUCTOR], BACKEND)]
            measures.append(Measure(name, "tokens/s", tokens, targets))
        name = f"generate, {settings.shape}, {weights}"
        arguments = {"folder": folder, "weights": weights}
        yield Contest(name, entrants, measures, TOLERANCES[weights], arguments)
