"""PyTorch's idle threads do not spin beside Pliant's, unless the user has asked for that."""

import os
import subprocess
import sys

import pytest

SCRIPT = """
import ctypes, torch, pliant.torch

pliant.torch.jit(lambda x: x + 1)(torch.ones(3))
print(ctypes.CDLL(None).kmp_get_blocktime())
"""


@pytest.mark.parametrize(("chosen", "milliseconds"), [({}, 1), ({"KMP_BLOCKTIME": "50"}, 50)])
def test_how_long_openmp_spins_after_a_call(chosen, milliseconds):
    others = {k: v for k, v in os.environ.items() if k not in ("KMP_BLOCKTIME", "OMP_WAIT_POLICY")}
    settings = others | chosen | {"PLIANT_CC": "no-compiler"}
    found = subprocess.check_output([sys.executable, "-c", SCRIPT], env=settings)
    assert int(found) == milliseconds
