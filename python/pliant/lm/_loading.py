"""Loading a model by its name, and converting or merging one into a new folder."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

from .._binding.c import (
    check,
    choice,
    compile_options,
    decode,
    dtype_code,
    ffi,
    lib,
    own,
    sized,
)
from .._binding.interop import dtype_name
from .._calls.store import Path, path_of
from ._model import Model
from ._text import resolve
from ._training import COMPUTES, Compute


def _weight_fields(weights: Any) -> dict[str, int]:
    """The fields of pli_model_options for a dtype, or for the name of a quantization."""
    if weights is None:
        return {}
    for code in count(1):
        if not (name := lib.pli_quantization_name(code)):
            break
        if isinstance(weights, str) and weights == decode(name):
            return {"quantization": code}
    return {"weights": dtype_code(dtype_name(weights))}


@contextmanager
def model_options(
    weights: Any,
    compute: Compute,
    kv: Any,
    threads: int | None,
    device: str | None,
    from_scratch: bool,
    seed: int,
) -> Iterator[Any]:
    """A pli_model_options, which is valid within the block."""
    compiling = compile_options(device)
    yield sized(
        "pli_model_options",
        compile=compiling,
        **_weight_fields(weights),
        compute=choice("compute", compute, COMPUTES),
        kv=None if kv is None else dtype_code(dtype_name(kv)),
        threads=threads,
        from_scratch=from_scratch,
        seed=seed,
    )


def load(
    name: Path,
    *,
    revision: str | None = None,
    weights: Any = None,
    compute: Compute = "auto",
    kv: Any = None,
    threads: int | None = None,
    device: str | None = None,
    from_scratch: bool = False,
    seed: int = 0,
) -> Model:
    """A model from a Hugging Face folder, a GGUF file, or the hub by name. `weights` and `kv` are
    dtypes: both may be "int8", and `weights` "int4". With `compute="f32"` no activation is rounded.
    `device` is "cpu" or "cuda". With `from_scratch` its weights start at random."""
    folder = resolve(name, revision, skip_weights=from_scratch)
    with model_options(weights, compute, kv, threads, device, from_scratch, seed) as options:
        return Model(own(lib.pli_model_load(folder, options), lib.pli_model_free))


def convert(
    name: Path,
    folder: Path,
    *,
    revision: str | None = None,
    weights: Any = None,
    threads: int | None = None,
    from_scratch: bool = False,
    seed: int = 0,
) -> None:
    """Saves a model as `load` holds it with these options, in a new or empty folder. Quantised
    weights stay packed, so that loading the folder need not round them again."""
    source = resolve(name, revision, skip_weights=from_scratch)
    options = sized(
        "pli_model_options",
        **_weight_fields(weights),
        threads=threads,
        from_scratch=from_scratch,
        seed=seed,
    )
    check(lib.pli_convert(source, path_of(folder), options))


def merge(
    name: Path,
    folder: Path,
    *,
    adapter: Path | None = None,
    revision: str | None = None,
    weights: Any = None,
    threads: int | None = None,
) -> None:
    """Saves a whole model in a new or empty folder: the adapter `name` added to its model, or
    `adapter` added to the model `name`. The sums are f32, unless `weights` rounds them."""
    options = sized("pli_model_options", **_weight_fields(weights), threads=threads)
    added = ffi.NULL if adapter is None else resolve(adapter, None)
    check(lib.pli_merge(resolve(name, revision), added, path_of(folder), options))
