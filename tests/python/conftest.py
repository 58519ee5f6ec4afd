import functools

import pytest
from hypothesis import HealthCheck, settings

from pliant._graph import Graph

settings.register_profile(
    "default",
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("default")


@pytest.fixture
def interpreted(monkeypatch):
    """For tests of many graphs: the same passes and loops, without waiting for the C compiler."""
    monkeypatch.setattr(Graph, "build", functools.partialmethod(Graph.build, "interpreter"))
