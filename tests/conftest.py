"""Keeps the tests, and the programs that they start, out of the user's own program cache."""

import os
import tempfile


def pytest_configure(config):
    folder = tempfile.TemporaryDirectory(prefix="pliant-test-")
    config.add_cleanup(folder.cleanup)
    os.environ["PLIANT_CACHE_DIR"] = folder.name
    os.environ.pop("PLIANT_CACHE_SIZE", None)
