import gc
import logging

import pytest
import torch

import pliant
import pliant.torch
from pliant.torch import _backend, _partition

# pytest gives each logger that does not propagate a handler, and PyTorch then prints every graph.
logging.getLogger("torch.__trace").propagate = True


def pytest_collection_finish():
    """The collector would otherwise scan PyTorch's million objects again and again."""
    gc.freeze()
    gc.set_threshold(50_000)


class Usage:
    """What Pliant has done since the test began."""

    def __init__(self):
        self.before = pliant.stats()
        self.programs = []

    def __getattr__(self, name):
        return pliant.stats()[name] - self.before[name]


@pytest.fixture
def usage(monkeypatch):
    torch.compiler.reset()
    torch.manual_seed(0)
    monkeypatch.setattr(_partition, "_warned", set())
    usage = Usage()

    def compile_and_keep(*arguments):
        compiled = _partition.compile_graph(*arguments)
        usage.programs += compiled.programs
        return compiled

    monkeypatch.setattr(_backend, "compile_graph", compile_and_keep)
    return usage
