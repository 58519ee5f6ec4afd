"""CTranslate2 as an encoder, from its own converter."""

from pathlib import Path
from typing import Any

import ctranslate2
import numpy as np

from .contest import Entry
from .embed import Forward, Task, peer_entry

TYPES = {"f32": "float32", "int8": "int8_float32"}


def write(path: Path, _task: Task, folder: Path, weights: str) -> None:
    converter = ctranslate2.converters.TransformersConverter(str(folder))
    converter.convert(str(path), quantization=TYPES[weights])


def enter(task: Task, folder: Path, threads: int, path: Path) -> Entry:
    def encoder(streams: int, threads: int) -> Forward:
        model = ctranslate2.Encoder(str(path), inter_threads=streams, intra_threads=threads)

        def forward(ids: Any, mask: Any) -> Any:
            rows = [row[:length].tolist() for row, length in zip(ids, mask.sum(1), strict=True)]
            return np.asarray(model.forward_batch(rows).last_hidden_state)

        return forward

    return peer_entry(encoder, task, folder, threads, f"CTranslate2 {ctranslate2.__version__}")
