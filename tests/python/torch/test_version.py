"""The range of PyTorch's versions."""

import importlib
import re
import sys
import tomllib
from pathlib import Path

import pytest
import torch

import pliant.torch
from pliant.torch._version import NEWEST, OLDEST, check_version

ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize("version", ["2.11.0+cpu", "2.2.2", "2.15.0.dev20270101", "3.0.0"])
def test_another_version_is_refused_by_name(monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", version)
    for name in "pliant.torch", "pliant.torch._version":
        monkeypatch.delitem(sys.modules, name)
    with pytest.raises(ImportError, match=r"needs PyTorch 2\.12 to 2\.14, and this is [23]\."):
        importlib.import_module("pliant.torch")


def test_any_build_in_the_range_is_taken():
    for version in "2.12.0a0+git1234", "2.14.1+cu130":
        check_version(version)


def test_the_package_the_docs_and_the_tests_name_the_same_range():
    oldest, newest = (f"{major}.{minor}" for major, minor in (OLDEST, NEWEST))
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    assert extras["torch"] == [f"torch>={oldest},<{NEWEST[0]}.{NEWEST[1] + 1}"]
    assert f"PyTorch {oldest} to {newest}" in (ROOT / "docs/reference/pytorch.md").read_text()
    for end, version in ("oldest", oldest), ("newest", newest):
        assert f"torch=={version}.*" in (Path(__file__).parent / f"{end}.txt").read_text()


def test_one_file_uses_pytorchs_private_names():
    private = re.compile(r"\btorch(\.\w+)*\._(?!_)|^from torch\S* import .*\b_", re.MULTILINE)
    package = Path(pliant.torch.__file__).parent
    users = {path.name for path in package.rglob("*.py") if private.search(path.read_text())}
    assert users == {"_internals.py"}
