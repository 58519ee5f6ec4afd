"""The serve workload: 16 streams over HTTP on loopback, from their requests to their ends."""

import asyncio
import itertools
import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pliant

from .contest import (
    PLIANT,
    Contest,
    Entrant,
    Entry,
    Expectation,
    Measure,
    Settings,
    Target,
    Timings,
    seconds_for,
)
from .generate import CHECKED_STEPS, checked_ids
from .generate_contests import PRECISIONS, Lineup
from .llama_server_build import PACKAGE
from .models import gguf_path, make_in_subprocess, model_folder, pliant_compiles, random_ids

STREAMS, PROMPT, NEW_TOKENS = 16, 32, 128
GENERATE, UNCACHED = f"{PLIANT} generate", f"{PLIANT}, no prefix cache"
COMPLETIONS = "POST /v1/completions"

Prompts = list[list[int]]


def timings_of(run: Callable[[Prompts], object], folder: Path) -> Callable[[str], Timings]:
    def timings(_measure: str) -> Timings:
        """Each round has new prompts, so that none is cached."""
        for first in itertools.count(0, STREAMS):
            prompts = [random_ids(folder, PROMPT, first + row) for row in range(STREAMS)]
            yield seconds_for(partial(run, prompts))

    return timings


async def ask(port: int, line: str, **fields: Any) -> bytes:
    """The clients undo no chunks and parse no events, so they take little of the server's cores."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    body = json.dumps(fields) if fields else ""
    headers = f"Connection: close\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    writer.write(f"{line} HTTP/1.0\r\n{headers}\r\n\r\n{body}".encode())
    reply = await reader.read()
    writer.close()
    return reply.partition(b"\r\n\r\n")[2]


def streaming_timings(port: int, folder: Path, **more: Any) -> Callable[[str], Timings]:
    options: dict[str, Any] = {"temperature": 0, "ignore_eos": True, "max_tokens": NEW_TOKENS}
    options |= {"stream": True, "stream_options": {"include_usage": True}, **more}

    async def stream_all(prompts: Prompts) -> None:
        streams = (ask(port, COMPLETIONS, prompt=ids, **options) for ids in prompts)
        for reply in await asyncio.gather(*streams):
            assert b'"completion_tokens":%d,' % NEW_TOKENS in reply, reply[-1000:]

    return timings_of(lambda prompts: asyncio.run(stream_all(prompts)), folder)


def with_server(folder: Path, path: Path, weights: str, **more: Any) -> Entry:
    server = pliant.lm.load(path, weights=weights).serve(port=0, batch_size=STREAMS, **more)

    def outputs() -> dict[str, Any]:
        asked = {"prompt": checked_ids(folder), "echo": True, "logprobs": 0, "max_tokens": 0}
        reply = json.loads(asyncio.run(ask(server.info["port"], COMPLETIONS, **asked)))
        return {"logprobs": reply["choices"][0]["logprobs"]["token_logprobs"][1:]}

    return Entry(outputs, streaming_timings(server.info["port"], folder), pliant_compiles)


def with_generate(folder: Path, path: Path, weights: str) -> Entry:
    model = pliant.lm.load(path, weights=weights)
    run = partial(model.generate, max_tokens=NEW_TOKENS, ignore_eos=True, batch_size=STREAMS)
    return Entry(
        lambda: {"logprobs": model.score([checked_ids(folder)])[0]},
        timings_of(run, folder),
        pliant_compiles,
    )


def llama_server(lineup: Lineup, file_type: str) -> list[Entrant]:
    settings, source = lineup.settings, gguf_path(lineup.folder, file_type)
    path = source.with_stem(f"{file_type}-with-vocabulary")
    program = settings.files / f"llama-server-{version(PACKAGE)}"

    def prepare() -> Expectation:
        expected = lineup.expect_of_file(file_type, -CHECKED_STEPS)
        make_in_subprocess(path, "serve_llama_cpp.write_with_vocabulary", source, lineup.folder)
        make_in_subprocess(program, "llama_server_build.write", settings.threads)
        return expected

    given = {"program": program, "path": path, "threads": settings.threads}
    return [
        Entrant(name, "llama.cpp", "serve_llama_cpp.enter", given | more, prepare=prepare)
        for name, more in (
            (f"llama-server {file_type}", {"flash": False}),
            (f"llama-server {file_type}, flash", {"flash": True}),
        )
    ]


def contests(settings: Settings) -> Iterator[Contest]:
    folder = model_folder(settings.files, settings.shape)
    for weights in [name for name in settings.weights or ["bf16", "int8"] if name in PRECISIONS]:
        lineup = Lineup(settings, folder, weights, PRECISIONS[weights])
        ours = replace(lineup.pliant(), function="serve.with_server")
        entrants = [
            ours,
            # A prefix cache takes new memory in each round, until it is full.
            replace(ours, name=UNCACHED, arguments=ours.arguments | {"prefix_cache_bytes": 0}),
            replace(lineup.pliant(), name=GENERATE, function="serve.with_generate"),
            *llama_server(lineup, lineup.precision.file_types[0]),
        ]
        targets = [Target(0.9, [GENERATE]), Target(0.9, [GENERATE], UNCACHED), Target(2)]
        measure = Measure(f"{STREAMS} streams", "tokens/s", STREAMS * NEW_TOKENS, targets)
        name = f"serve, {settings.shape}, {weights}"
        yield Contest(name, entrants, [measure], lineup.precision.tolerance, {"folder": folder})
