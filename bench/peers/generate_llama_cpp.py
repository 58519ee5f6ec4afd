"""llama.cpp as a decoder, through its C interface."""

import sys
from pathlib import Path
from typing import Any

import llama_cpp as llama
import numpy as np

from .contest import Entry
from .generate import peer_entry
from .gguf_files import start_llama_cpp
from .models import read_config

# What /proc/cpuinfo calls an instruction set, and what llama.cpp does.
INSTRUCTION_SETS = {"avx2": "AVX2", "fma": "FMA", "f16c": "F16C", "avx512f": "AVX512"}
INSTRUCTION_SETS |= {"avx512_bf16": "AVX512_BF16", "avx512_vnni": "AVX512_VNNI"}
INSTRUCTION_SETS |= {"avx_vnni": "AVX_VNNI", "amx_int8": "AMX_INT8"}
INSTRUCTION_SETS |= {"asimd": "NEON", "asimddp": "DOTPROD"}


def native_features() -> str:
    """A build for an older CPU is several times slower, and so no fair peer."""
    features: str = llama.llama_print_system_info().decode()
    flags = set(Path("/proc/cpuinfo").read_text().split())
    for flag, name in INSTRUCTION_SETS.items():
        if flag in flags and f" {name} = 1" not in features:
            sys.exit(f"llama.cpp was built without {name}, which this CPU has: {features}")
    return features.strip(" |")


class LlamaCpp:
    def __init__(self, path: Path, vocabulary: int, threads: int, flash: bool) -> None:
        start_llama_cpp()
        options = llama.llama_model_default_params()
        self.model = llama.llama_model_load_from_file(bytes(path), options)
        assert self.model, f"llama.cpp cannot load {path}"
        self.options = llama.llama_context_default_params()
        self.options.n_threads = self.options.n_threads_batch = threads
        self.options.flash_attn_type = int(flash)
        self.vocabulary, self.sizes = vocabulary, (0, 0)
        self.context: Any = None

    def reset(self, rows: int, capacity: int) -> None:
        if self.sizes != (rows, capacity):
            if self.context:
                llama.llama_free(self.context)
                llama.llama_batch_free(self.batch)
            self.sizes, self.options.n_seq_max = (rows, capacity), rows
            self.options.n_ctx = self.options.n_batch = rows * capacity
            self.context = llama.llama_init_from_model(self.model, self.options)
            assert self.context, "llama.cpp cannot make a context"
            self.batch: Any = llama.llama_batch_init(rows * capacity, 0, 1)
        llama.llama_memory_clear(llama.llama_get_memory(self.context), False)
        self.lengths = [0] * rows

    def run(self, rows: list[list[int]]) -> Any:
        batch, at = self.batch, 0
        for row, tokens in enumerate(rows):
            for token in tokens:
                batch.token[at], batch.pos[at], batch.logits[at] = token, self.lengths[row], False
                batch.n_seq_id[at], batch.seq_id[at][0] = 1, row
                self.lengths[row] += 1
                at += 1
            batch.logits[at - 1] = True
        batch.n_tokens = at
        status = llama.llama_decode(self.context, batch)
        assert status == 0, f"llama_decode gave {status}"
        logits = llama.llama_get_logits(self.context)
        return np.ctypeslib.as_array(logits, (len(rows), self.vocabulary))

    def prefill(self, prompts: list[list[int]]) -> Any:
        self.prompts = prompts
        return self.run(prompts)

    def step(self, tokens: list[int]) -> Any:
        return self.run([[token] for token in tokens])

    def rewind(self) -> None:
        self.lengths, memory = list(map(len, self.prompts)), llama.llama_get_memory(self.context)
        if not all(llama.llama_memory_seq_rm(memory, *row, -1) for row in enumerate(self.lengths)):
            self.reset(*self.sizes)  # a recurrent state cannot go back
            self.run(self.prompts)


def enter(folder: Path, path: Path, threads: int, flash: bool) -> Entry:
    decoder = LlamaCpp(path, read_config(folder).vocabulary, threads, flash)
    return peer_entry(decoder, folder, f"llama-cpp-python {llama.__version__}; {native_features()}")
