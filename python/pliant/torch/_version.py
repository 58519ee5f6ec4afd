"""The versions of PyTorch that the backend is tested with. It relies on PyTorch's internals, which
change with each release, so any other is refused. pyproject.toml declares the same range."""

import re

import torch

OLDEST, NEWEST = (2, 12), (2, 14)


def check_version(text: str) -> None:
    if not OLDEST <= tuple(map(int, re.findall(r"\d+", text)[:2])) <= NEWEST:
        oldest, newest = (".".join(map(str, version)) for version in (OLDEST, NEWEST))
        raise ImportError(
            f"pliant.torch needs PyTorch {oldest} to {newest}, and this is {text}; "
            "`pip install 'pliant[torch]'` installs one in that range"
        )


check_version(torch.__version__)
