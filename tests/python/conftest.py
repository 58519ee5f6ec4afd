import functools
import signal

import pytest
from hypothesis import HealthCheck, settings

from pliant._binding.graph import Graph

settings.register_profile(
    "default",
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("default")

# A shell starts a background job with Ctrl-C ignored, and Python then leaves it so.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def interpreted(monkeypatch):
    """Runs the same passes and loops with no C compiler, for tests that build many graphs."""
    monkeypatch.setattr(Graph, "build", functools.partialmethod(Graph.build, "interpreter"))
