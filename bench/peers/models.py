"""Model folders, made once: with random weights from bench/shapes, or from the hub."""

import hashlib
import importlib
import json
import multiprocessing
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import pliant

from .contest import EntrantError

SHAPES = Path(__file__).resolve().parent.parent / "shapes"


def make_once(path: Path, make: Callable[[Path], object]) -> Path:
    """Makes a file or a folder unless it exists. It appears whole or not at all."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            make(Path(scratch) / path.name)
            (Path(scratch) / path.name).rename(path)
    return path


def named(function: str) -> Any:
    """Imports "module.function" from this package."""
    module, name = function.rsplit(".", 1)
    return getattr(importlib.import_module(f".{module}", __package__), name)


def call_named(function: str, *arguments: Any) -> None:
    named(function)(*arguments)


def make_in_subprocess(path: Path, function: str, *arguments: Any) -> Path:
    """As `make_once`, but runs `function(path, *arguments)` in a subprocess. That keeps peers'
    libraries and threads out of the runner, and the work out of every entrant's peak memory."""

    def make(draft: Path) -> None:
        print(f"making {path}", file=sys.stderr)
        context = multiprocessing.get_context("spawn")
        process = context.Process(target=call_named, args=(function, draft, *arguments))
        process.start()
        process.join()
        if process.exitcode:
            raise EntrantError(f"making {path} ended with status {process.exitcode}")

    return make_once(path, make)


def gguf_path(folder: Path, file_type: str) -> Path:
    return folder.parent / f"{file_type}.gguf"


def model_folder(files: Path, shape: str) -> Path:
    """Weights are stored as bf16, so that every precision starts from the same numbers."""
    config = SHAPES / f"{shape}.json"

    def make(folder: Path) -> None:
        shutil.copy(config, folder.parent / "config.json")
        pliant.lm.load(folder.parent, from_scratch=True, weights="bf16").save(folder)

    digest = hashlib.sha256(config.read_bytes()).hexdigest()[:8]
    return make_once(files / f"{shape}-{digest}" / "model", make)


def download(folder: Path, name: str) -> None:
    os.environ.pop("HF_HUB_OFFLINE", None)  # which only the entrants need
    from huggingface_hub import snapshot_download

    wanted = ["*.json", "vocab.txt", "model.safetensors"]
    shutil.copytree(snapshot_download(name, allow_patterns=wanted), folder)


def hub_folder(files: Path, name: str) -> Path:
    return make_in_subprocess(files / name.split("/")[1] / "model", "models.download", name)


@dataclass(frozen=True)
class Config:
    family: str
    vocabulary: int
    positions: int
    layers: int
    width: int
    mlp: int
    heads: int
    kv_heads: int
    head_size: int
    epsilon: float
    rope_base: float
    keys: dict[str, Any]  # all of config.json


def read_config(folder: Path) -> Config:
    """With transformers' defaults. GPT-2 has other keys."""
    keys = json.loads((folder / "config.json").read_text())
    width = keys.get("hidden_size") or keys["n_embd"]
    heads = keys.get("num_attention_heads") or keys["n_head"]
    return Config(
        family=keys["model_type"],
        vocabulary=keys["vocab_size"],
        positions=keys.get("max_position_embeddings") or keys["n_positions"],
        layers=keys.get("num_hidden_layers") or keys["n_layer"],
        width=width,
        mlp=keys.get("intermediate_size", 4 * width),
        heads=heads,
        kv_heads=keys.get("num_key_value_heads", heads),
        head_size=keys.get("head_dim", width // heads),
        epsilon=1e-5 if keys["model_type"] in ("gpt2", "lfm2") else keys.get("rms_norm_eps", 1e-6),
        rope_base=keys.get("rope_theta", 10000.0),
        keys=keys,
    )


def read_weights(folder: Path) -> Iterable[tuple[str, Any]]:
    return pliant.Store.load(folder / "model.safetensors", dtype="f32").items()


def random_ids(folder: Path, count: int, seed: int = 0) -> list[int]:
    ids = np.random.default_rng(seed).integers(read_config(folder).vocabulary, size=count)
    return [int(token) for token in ids]


def pliant_compiles() -> int:
    return int(pliant.stats()["compiles"])
