"""The loops that generate: the scheduler's, and one that transformers' processors steer."""

import collections
from collections.abc import Callable
from typing import Any

import torch

from ...lm._generator import Generator
from ...lm._model import Model
from .settings import end_tokens, padding_token

Prompts = list[list[int]]
NextColumn = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
"""From the ids so far, and which rows are to get padding, to each row's next token."""


def at_once(model: Model, prompts: Prompts, ids: torch.Tensor, config: Any, options: Any) -> Any:
    """transformers has repeated each prompt for each of its beams or samples."""
    beams, wanted, padding = config.num_beams, config.num_return_sequences, padding_token(config)
    if beams > 1:
        search = {"length_penalty": config.length_penalty, "early_stopping": config.early_stopping}
        options = options | search | {"beams": beams, "num_return_sequences": wanted}
        prompts, ids = prompts[::beams], ids[::beams].repeat_interleave(wanted, 0)
        padding = padding or [*end_tokens(config), 0][0]  # as transformers' search treats a 0
    found = model.generate(prompts, **options)
    results = [x for each in found for x in (each if isinstance(each, list) else [each])]
    rows = [torch.tensor(result.ids, dtype=ids.dtype) for result in results]
    return torch.cat([ids, torch.nn.utils.rnn.pad_sequence(rows, True, padding)], 1)


def scheduled(generator: Generator, prompts: Prompts, options: Any) -> NextColumn:
    """In the scheduler, rows may run ahead of each other."""
    waiting: dict[int, collections.deque[int]] = {}
    for row, prompt in enumerate(prompts):
        seed = {"seed": options["seed"] + row} if "seed" in options else {}
        waiting[generator.submit(prompt, **options | seed)] = collections.deque()
    unfinished = set(waiting)

    def next_token(request: int, is_done: bool) -> int:
        if is_done:
            if request in unfinished:
                unfinished.remove(request)
                generator.cancel(request)
            return 0
        while not waiting[request]:
            for update in generator.step():
                if update.error:
                    raise RuntimeError(update.error)
                waiting[update.request] += update.ids
                if update.result:
                    unfinished.remove(update.request)
        return waiting[request].popleft()

    return lambda _, done: torch.tensor([*map(next_token, waiting, done.tolist())])


def processed(
    step: Callable[[Prompts], torch.Tensor],
    prompts: Prompts,
    processors: Any,
    samples: bool,
    kept: dict[str, Any],
) -> NextColumn:
    """`step` appends tokens to each row, and gives its last logits. If `kept` has "logits" or
    "scores", each step's are added to them."""
    is_first = True

    def next_column(ids: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
        nonlocal is_first
        logits, is_first = step(prompts if is_first else ids[:, -1:].tolist()), False
        scores = processors(ids, logits)
        for name in kept:
            kept[name] += (logits if name == "logits" else scores,)
        return torch.multinomial(scores.softmax(-1), 1)[:, 0] if samples else scores.argmax(-1)

    return next_column


def by_columns(
    next_column: NextColumn,
    ids: torch.Tensor,
    config: Any,
    is_over: Callable[[torch.Tensor], Any],
    streamer: Any,
) -> torch.Tensor:
    is_done = torch.zeros(len(ids), dtype=torch.bool)
    # With no end token, transformers goes on with a row that has met a criterion.
    pads, padding = bool(end_tokens(config)), padding_token(config)
    if streamer:
        streamer.put(ids)
    while not is_done.all():
        column = next_column(ids, is_done & pads).masked_fill(is_done & pads, padding).to(ids.dtype)
        ids = torch.cat([ids, column[:, None]], 1)
        if streamer:
            streamer.put(column)
        is_done |= is_over(ids)
    if streamer:
        streamer.end()
    return ids
