"""The code in the README and the docs, as it stands there."""

import pathlib
import re
from typing import NamedTuple

ROOT = pathlib.Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*/*.md"))]

_BLOCK = re.compile(r"^#+ ([^\n]*)$|^```(\w*)\n(.*?)^```$|^\n((?: {4}[^\n]*\n)+)", re.M | re.S)


class Block(NamedTuple):
    page: str
    heading: str
    language: str  # empty for commands and their output
    text: str


def blocks_of(page):
    heading = ""
    for found in _BLOCK.finditer(page.read_text("utf-8")):
        heading = found[1] or heading
        if found[3] or found[4]:
            text = found[3] or re.sub(r"^ {4}", "", found[4], flags=re.M)
            yield Block(page.stem, heading, found[2] or "", text)


PYTHON = {
    f"{block.page}: {block.heading}": block.text
    for page in PAGES
    for block in blocks_of(page)
    if block.language == "python"
}
NEED_TORCH = {name for name, text in PYTHON.items() if "torch" in text}
NEED_JAX = {name for name, text in PYTHON.items() if "import pliant.jax" in text}


def runs(name):
    """Marks the test of the block under this page and heading."""

    def mark(test):
        test.block = name
        return test

    return mark


def run(request, **given):
    """Runs the test's block with what it takes for granted, and gives its variables."""
    name = request.function.block
    exec(compile(PYTHON[name], name, "exec"), given)
    return given


def covered_by(module_variables):
    tests = [x for name, x in module_variables.items() if name.startswith("test_")]
    return {test.block for test in tests if hasattr(test, "block")}
