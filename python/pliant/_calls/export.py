"""A traced function as a shared library or C source, with its weights in a file beside it."""

from __future__ import annotations

import os

from .._binding.c import check, encode, ffi, lib, sized
from .._errors import UnsupportedError
from .call import Call
from .store import Path, Store, path_of, write_tensors
from .variant import Variant


def state_path_of(path: Path) -> str:
    """The suffix is not plain ".safetensors", since "model.safetensors" may be the user's own."""
    return os.path.splitext(path)[0] + ".state.safetensors"


def export(variant: Variant, call: Call, path: Path, isa: str | None) -> None:
    """Turns the variant's outside arrays into state, so the variant is of no use afterwards."""
    trace, recording = variant.trace, variant.recording
    if recording.written or recording.unrepeatable:
        reason = recording.unrepeatable or f"it writes {recording.written[0]}"
        raise UnsupportedError(f"an export cannot do what the function does: {reason}")
    weights = dict(zip(trace.captured_names, variant.captured(call), strict=True))
    for name, value in zip(trace.captured_names, trace.captured_values, strict=True):
        trace.graph.make_inout(name, value)
    for key in trace.memo:
        if isinstance(key, tuple) and isinstance(key[0], Store):
            store, name = key
            weights[store._prefix + name] = store._copy(name)
    text = None if isa is None else ffi.new("char[]", encode(isa))
    graph = variant.recording.specialized()
    check(lib.pli_export(graph.pointer, path_of(path), sized("pli_export_options", isa=text)))
    if weights:
        write_tensors(state_path_of(path), weights)
