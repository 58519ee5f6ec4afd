"""The serve workload: 16 streams over HTTP on loopback, from their requests to their last tokens.

llama-server is not built. llama.cpp's library runs the same batch with no server, tokenizer or
sampler around it, which is at least as fast."""

import asyncio
import itertools
import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pliant

from .contest import PLIANT, Contest, Entry, Measure, Settings, Target, Timings, seconds_for
from .generate import checked_ids, peer_entry
from .generate_contests import PRECISIONS, Lineup
from .models import model_folder, pliant_compiles, random_ids, read_config

STREAMS, PROMPT, NEW_TOKENS = 16, 32, 128
GENERATE = f"{PLIANT} generate"

Prompts = list[list[int]]


def timings_of(run: Callable[[Prompts], object], folder: Path) -> Callable[[str], Timings]:
    def timings(_measure: str) -> Timings:
        """Each round has new prompts, so that none is cached."""
        for first in itertools.count(0, STREAMS):
            prompts = [random_ids(folder, PROMPT, first + row) for row in range(STREAMS)]
            yield seconds_for(partial(run, prompts))

    return timings


async def complete(port: int, **fields: Any) -> bytes:
    """HTTP/1.0 has no chunks to undo, so the clients take little of the server's cores."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    body = json.dumps(fields)
    writer.write(
        f"POST /v1/completions HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
    )
    reply = await reader.read()
    writer.close()
    return reply.partition(b"\r\n\r\n")[2]


def with_server(folder: Path, path: Path, weights: str) -> Entry:
    server = pliant.lm.load(path, weights=weights).serve(port=0, batch_size=STREAMS)
    options = {"temperature": 0, "ignore_eos": True, "max_tokens": NEW_TOKENS, "stream": True}

    def outputs() -> dict[str, Any]:
        asked = {"prompt": checked_ids(folder), "echo": True, "logprobs": 0, "max_tokens": 0}
        (choice,) = json.loads(asyncio.run(complete(server.info["port"], **asked)))["choices"]
        return {"logprobs": choice["logprobs"]["token_logprobs"][1:]}

    async def stream_all(prompts: Prompts) -> None:
        port = server.info["port"]
        replies = await asyncio.gather(*(complete(port, prompt=ids, **options) for ids in prompts))
        assert all(reply.endswith(b'"length"}]}\n\ndata: [DONE]\n\n') for reply in replies)

    timings = timings_of(lambda prompts: asyncio.run(stream_all(prompts)), folder)
    return Entry(outputs, timings, pliant_compiles)


def with_generate(folder: Path, path: Path, weights: str) -> Entry:
    model = pliant.lm.load(path, weights=weights)
    run = partial(model.generate, max_tokens=NEW_TOKENS, ignore_eos=True, batch_size=STREAMS)
    return Entry(
        lambda: {"logprobs": model.score([checked_ids(folder)])[0]},
        timings_of(run, folder),
        pliant_compiles,
    )


def with_llama_cpp(folder: Path, path: Path, threads: int, flash: bool) -> Entry:
    from . import generate_llama_cpp  # only in its own process

    decoder = generate_llama_cpp.LlamaCpp(path, read_config(folder).vocabulary, threads, flash)

    def run(prompts: Prompts) -> None:
        decoder.reset(STREAMS, PROMPT + NEW_TOKENS)
        tokens = decoder.prefill(prompts).argmax(-1).tolist()
        for _ in range(NEW_TOKENS - 1):
            tokens = decoder.step(tokens).argmax(-1).tolist()

    entry = peer_entry(decoder, folder, generate_llama_cpp.native_features())
    return replace(entry, timings=timings_of(run, folder))


def contests(settings: Settings) -> Iterator[Contest]:
    folder = model_folder(settings.files, settings.shape)
    for weights in [name for name in settings.weights or ["bf16", "int8"] if name in PRECISIONS]:
        lineup = Lineup(settings, folder, weights, PRECISIONS[weights])
        entrants = [
            replace(lineup.pliant(), function="serve.with_server"),
            replace(lineup.pliant(), name=GENERATE, function="serve.with_generate"),
        ]
        for peer in lineup.llama_cpp(lineup.precision.file_types[0]):
            entrants.append(replace(peer, function="serve.with_llama_cpp"))
        targets = [Target(0.9, [GENERATE]), Target(2)]
        measure = Measure(f"{STREAMS} streams", "tokens/s", STREAMS * NEW_TOKENS, targets)
        name = f"serve, {settings.shape}, {weights}"
        yield Contest(name, entrants, [measure], lineup.precision.tolerance, {"folder": folder})
