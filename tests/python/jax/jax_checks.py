"""Comparing pliant.jax.jit with jax.jit."""

import jax
import jax.numpy as jnp
import numpy as np

import pliant


def compiles():
    return pliant.stats()["compiles"]


def numbers(x):
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return np.asarray(jax.random.key_data(x))
    return np.asarray(x, np.float64) if jnp.issubdtype(x.dtype, jnp.floating) else np.asarray(x)


def assert_same(ours, theirs, tolerance=1e-5):
    """Integers and keys must be equal. 16-bit floats may be two of their steps apart."""
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    failures = []
    for (path, a), b in zip(jax.tree.leaves_with_path(ours), jax.tree.leaves(theirs), strict=True):
        try:
            assert isinstance(a, jax.Array) == isinstance(b, jax.Array)
            assert jax.typeof(a) == jax.typeof(b), f"{jax.typeof(a)} is not {jax.typeof(b)}"
            if jnp.issubdtype(b.dtype, jnp.floating):
                limit = max(tolerance, 2 * float(jnp.finfo(b.dtype).eps))
                np.testing.assert_allclose(numbers(a), numbers(b), rtol=limit, atol=limit)
            elif b.dtype != jax.dtypes.float0:
                np.testing.assert_array_equal(numbers(a), numbers(b))
        except AssertionError as error:
            failures.append(f"{jax.tree_util.keystr(path)}: {str(error)[:600]}")
    assert not failures, "\n".join(failures)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)
