"""These tests need a GPU, or the stand-in on LD_LIBRARY_PATH, as the Makefile puts it."""

import numpy as np
import pytest

from pliant._binding.graph import Graph
from pliant._binding.interop import dtype_name, to_numpy


def _copy(x, dtype, to_gpu):
    graph = Graph()
    graph.output(graph.input("x", dtype, list(x.shape)))
    return graph.link(graph.build(device="cuda"), on_gpu=[to_gpu])(x)[0]


@pytest.fixture
def to_gpu():
    """A copy on the GPU, as an object with DLPack."""
    return lambda x: _copy(np.asarray(x), dtype_name(np.asarray(x).dtype), True)


@pytest.fixture
def to_host():
    return lambda x: to_numpy(_copy(x, x.dtype, False))


@pytest.fixture
def cached_devices(monkeypatch, tmp_path):
    """Makes CUDA the default. Gives the devices of the programs that have been compiled since."""
    monkeypatch.setenv("PLIANT_DEVICE", "cuda")
    monkeypatch.setenv("PLIANT_CACHE_DIR", str(tmp_path))
    return lambda: {
        "cpu" if path.read_bytes().startswith(b"\x7fELF") else "cuda"
        for path in tmp_path.rglob("?" * 32)
    }
