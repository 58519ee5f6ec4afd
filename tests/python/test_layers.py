"""Each private subpackage imports only those before it."""

import ast
import pathlib

import pliant

LAYERS = ["_binding", "_tracing", "_numpy", "nn", "_outside", "_calls", "_bridges", "_transforms"]
LAYERS += ["_training", "lm", "torch"]


def test_no_subpackage_imports_a_later_one():
    root = pathlib.Path(pliant.__file__).parent
    files = list(root.glob("_*/*.py"))
    assert {path.parent.name for path in files} == {name for name in LAYERS if name[0] == "_"}
    for path in files:
        later = LAYERS[LAYERS.index(path.parent.name) + 1 :]
        for node in ast.parse(path.read_text("utf-8")).body:
            if isinstance(node, ast.ImportFrom) and node.level == 2:
                names = [node.module] if node.module else [alias.name for alias in node.names]
                assert not {name.partition(".")[0] for name in names} & set(later), path
