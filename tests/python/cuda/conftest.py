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
