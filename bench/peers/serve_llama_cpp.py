"""llama-server as a peer of the serve workload."""

import asyncio
import ctypes
import json
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import gguf
from gguf.scripts.gguf_new_metadata import MetadataDetails, copy_with_new_metadata

from .contest import Entry
from .generate import CHECKED_STEPS, PROMPT, checked_ids
from .generate_llama_cpp import native_features
from .models import read_config
from .serve import STREAMS, ask, streaming_timings

PR_SET_PDEATHSIG = 1
# Its usual samplers sort or filter all the logits before they take the greatest.
GREEDY = {"samplers": ["top_k"], "top_k": 1}


def write_with_vocabulary(path: Path, source: Path, folder: Path) -> None:
    """The server refuses a model that has none, so each token gets a word or a byte."""
    first = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    words = [f"▁{i}" for i in range(len(first), read_config(folder).vocabulary)]
    kinds, keys, reader = gguf.GGUFValueType, gguf.Keys.Tokenizer, gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(path, reader.fields[gguf.Keys.General.ARCHITECTURE].contents())
    added = {
        keys.MODEL: MetadataDetails(kinds.STRING, "llama"),
        keys.LIST: MetadataDetails(kinds.ARRAY, first + words),
    }
    copy_with_new_metadata(reader, writer, added, [])


def start(program: Path, options: list[object]) -> tuple[subprocess.Popen[bytes], int]:
    """Returns once it answers, on a free port of loopback. It dies with this process."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    process = subprocess.Popen(
        [program, *map(str, options), "--host", "127.0.0.1", "--port", str(port)],
        preexec_fn=lambda: ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL),
    )
    while process.poll() is None:
        try:
            if b'"ok"' in asyncio.run(ask(port, "GET /health")):
                return process, port
        except ConnectionError:
            pass
        time.sleep(0.1)
    sys.exit(f"llama-server ended with status {process.returncode}")


def enter(folder: Path, program: Path, path: Path, threads: int, flash: bool) -> Entry:
    """Each stream has a slot with a cache of its own, and no prompt is saved for later."""
    options: list[object] = ["--model", path, "--threads", threads, "--parallel", STREAMS]
    options += ["--ctx-size", STREAMS * (PROMPT + 2 * CHECKED_STEPS), "--no-kv-unified"]
    options += ["--flash-attn", "on" if flash else "off", "--cache-ram", 0]
    options += ["--offline", "--no-ui", "--verbosity", 1]
    process, port = start(program, options)

    def logprob_of_last(ids: list[int]) -> Any:
        """A bias forces the token, whose probability is reported from before the bias."""
        asked = {"prompt": ids[:-1], "n_predict": 1, "n_probs": 1, "logit_bias": [[ids[-1], 1e4]]}
        reply = json.loads(asyncio.run(ask(port, "POST /completion", **asked, **GREEDY)))
        return reply["completion_probabilities"][0]["logprob"]

    def outputs() -> dict[str, Any]:
        ids = checked_ids(folder)
        return {"logprobs": [logprob_of_last(ids[: at + 1]) for at in range(PROMPT, len(ids))]}

    timings = streaming_timings(port, folder, **GREEDY)
    return Entry(outputs, timings, version=native_features(), process=process.pid)
