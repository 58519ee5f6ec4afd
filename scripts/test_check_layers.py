"""Shows that the layer check passes what is allowed, and fails each kind of breach."""

import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

HEADERS = [
    "cli/console.h",
    "include/pliant.h",
    "include/pliant_lm.h",
    "include/pliant_nn.h",
    "src/base/text.h",
    "src/graph/node.h",
    "src/lm/hub/http.h",
    "src/nn/kv/cache.h",
]

ALLOWED = [
    ("src/graph/a.c", '"node.h"'),
    ("src/passes/a.c", '"graph/node.h"'),
    ("src/base/a.c", '"pliant.h"'),
    ("src/base/a.c", "<stdio.h>"),
    ("src/lm/models/a.c", '"lm/hub/http.h"'),
    ("src/lm/train/a.c", '"pliant_nn.h"'),
    ("src/nn/kv/a.c", '"base/text.h"'),
    ("src/kernels/isa_avx2.c", "<immintrin.h>"),
    ("cli/a.c", '"console.h"'),
    ("examples/a.c", '"pliant_lm.h"'),
]

FORBIDDEN = [
    ("src/runtime/a.c", '"graph/node.h"'),
    ("src/runtime/a.h", "<graph/node.h>"),
    ("src/runtime/a.c", '"../graph/node.h"'),
    ("src/compile/a.c", '"pliant_nn.h"'),
    ("src/lm/common/a.c", '"lm/hub/http.h"'),
    ("src/nn/layers/a.c", '"nn/kv/cache.h"'),
    ("src/nn/kv/a.c", '"graph/node.h"'),
    ("src/nn/kv/a.c", '"pliant_lm.h"'),
    ("src/lm/train/a.c", '"nn/kv/cache.h"'),
    ("src/kernels/matmul.c", "<immintrin.h>"),
    ("src/kernels/microkernels.h", "<arm_neon.h>"),
    ("src/unlisted/a.c", "<stdio.h>"),
    ("cli/a.c", '"base/text.h"'),
    ("examples/a.c", '"../cli/console.h"'),
]


def check_tree_with(source: str, header: str) -> subprocess.CompletedProcess[str]:
    with tempfile.TemporaryDirectory() as root:
        for name, text in {**dict.fromkeys(HEADERS, ""), source: f"#include {header}\n"}.items():
            Path(root, name).parent.mkdir(parents=True, exist_ok=True)
            Path(root, name).write_text(text)
        command = [sys.executable, str(Path(__file__).with_name("check_layers.py")), root]
        return subprocess.run(command, capture_output=True, text=True, check=False)


class LayerCheck(unittest.TestCase):
    def test_allowed_includes_pass(self) -> None:
        for source, header in ALLOWED:
            with self.subTest(source=source, header=header):
                result = check_tree_with(source, header)
                self.assertEqual((result.returncode, result.stderr), (0, ""))

    def test_forbidden_includes_fail_and_name_the_file(self) -> None:
        for source, header in FORBIDDEN:
            with self.subTest(source=source, header=header):
                result = check_tree_with(source, header)
                self.assertEqual(result.returncode, 1)
                self.assertTrue(result.stderr.startswith(f"{source}:"), result.stderr)
