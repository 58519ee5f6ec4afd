"""The Python in the README and the docs that needs JAX."""

import jax
import numpy as np
import pytest
from snippets import NEED_JAX, covered_by, run, runs

pytestmark = pytest.mark.filterwarnings("error::pliant.RecompileWarning")


def test_each_block_has_a_test():
    assert covered_by(globals()) == NEED_JAX


@runs("speed-up-jax: Train a linen model")
def test_linen(request):
    found = run(request, __name__=__name__)
    assert found["loss"] < 0.1 and found["train_step"].compiles == 1


@runs("speed-up-jax: Train an nnx model")
def test_nnx(request):
    found = run(request)
    assert found["loss"] < 1e-6 and found["optimizer"].step[...] == 19


@runs("jax: A loop that stops early")
def test_the_loop(request):
    found = run(request, __name__=__name__)
    slopes = np.concatenate([x.ravel() for x in jax.tree.leaves(found["gradients"])])
    assert abs(found["value"]) < 100 and np.isfinite(slopes).all() and slopes.any()
